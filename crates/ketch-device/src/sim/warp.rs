//! The instructions that a warp's lanes run together, with PTX's fragment layouts.

use std::array;

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use super::calls::Meeting;
use super::thread::Thread;

pub const LANES: usize = 32;

/// Carries out a meeting at which every lane has stopped.
pub fn execute(meeting: Meeting, lanes: &[Thread<'_>]) -> Result<(), String> {
    if matches!(meeting, Meeting::Block | Meeting::Warp | Meeting::Arrive | Meeting::Cluster) {
        return Ok(());
    }
    let Ok(lanes) = lanes.try_into() else {
        return Err(format!("reaches {} in a warp of only {} threads", meeting.name(), lanes.len()));
    };
    // SAFETY: at each kind of meeting, the prelude passes as many words as its function here uses.
    unsafe {
        match meeting {
            Meeting::Shuffle => shuffle(lanes),
            Meeting::Matrices | Meeting::Transposed => load_matrices(lanes, meeting == Meeting::Transposed)?,
            Meeting::ProductBytes => multiply_bytes(lanes),
            _ => multiply_add(lanes, meeting == Meeting::ProductBf16),
        }
    }
    Ok(())
}

/// # Safety
/// Each lane has stopped with at least `N` words.
unsafe fn gather<const N: usize>(lanes: &[Thread<'_>; LANES]) -> [[u32; N]; LANES] {
    // SAFETY: the words lie on the stack of a suspended fiber.
    array::from_fn(|lane| unsafe { lanes[lane].words.get().cast::<[u32; N]>().read() })
}

/// # Safety
/// As [`gather`].
unsafe fn scatter<const N: usize>(lanes: &[Thread<'_>; LANES], words: impl Fn(usize) -> [u32; N]) {
    for (lane, thread) in lanes.iter().enumerate() {
        // SAFETY: the words lie on the stack of a suspended fiber.
        unsafe { thread.words.get().cast::<[u32; N]>().write(words(lane)) };
    }
}

/// Takes a value and the lane to read; gives that lane's value.
unsafe fn shuffle(lanes: &[Thread<'_>; LANES]) {
    // SAFETY: a shuffle has two words.
    unsafe {
        let words = gather::<2>(lanes);
        scatter(lanes, |lane| [words[words[lane][1] as usize % LANES][0]]);
    }
}

/// Takes a row's address; gives, of each matrix, elements `2 * (lane % 4)` and the next of row `lane / 4`.
unsafe fn load_matrices(lanes: &[Thread<'_>; LANES], transposed: bool) -> Result<(), String> {
    let mut rows = [[0u16; 8]; LANES];
    // SAFETY: a load has four words, and each row is checked before it is read.
    unsafe {
        for (row, [low, high]) in rows.iter_mut().zip(gather(lanes)) {
            let address = (u64::from(high) << 32 | u64::from(low)) as usize;
            lanes[0].check_shared(address, 16).map_err(|what| format!("{what} in load_matrices"))?;
            *row = (address as *const [u16; 8]).read();
        }
        let element = |matrix: usize, row: usize, column: usize| {
            u32::from(if transposed { rows[8 * matrix + column][row] } else { rows[8 * matrix + row][column] })
        };
        scatter::<4>(lanes, |lane| {
            let (row, column) = (lane / 4, lane % 4 * 2);
            array::from_fn(|matrix| element(matrix, row, column) | element(matrix, row, column + 1) << 16)
        });
    }
    Ok(())
}

/// `mma.m16n8k16`. Takes four sums, four words of A and two of B; gives the sums.
unsafe fn multiply_add(lanes: &[Thread<'_>; LANES], bfloat: bool) {
    // SAFETY: a product has eleven words.
    let words = unsafe { gather::<10>(lanes) };
    let (mut a, mut b, mut sums) = ([[0u16; 16]; 16], [[0u16; 8]; 16], [[0f32; 8]; 16]);
    for (lane, words) in words.iter().enumerate() {
        let (group, pair) = (lane / 4, lane % 4 * 2);
        for i in 0..2 {
            let half = |word: usize| (words[word] >> (16 * i)) as u16;
            for j in 0..2 {
                sums[group + 8 * j][pair + i] = f32::from_bits(words[2 * j + i]);
                a[group + 8 * j][pair + i] = half(4 + j);
                a[group + 8 * j][pair + 8 + i] = half(6 + j);
                b[pair + 8 * j + i][group] = half(8 + j);
            }
        }
    }
    let (a, b) = (widen(&a, bfloat), widen(&b, bfloat));
    for (sums, a) in sums.iter_mut().zip(a) {
        *sums = a.iter().zip(&b).fold(*sums, |sums, (a, b)| array::from_fn(|column| sums[column] + a * b[column]));
    }
    let fragment = |lane: usize| array::from_fn(|i| sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2].to_bits());
    // SAFETY: as above.
    unsafe { scatter::<4>(lanes, fragment) };
}

/// `mma.m16n8k32`. Takes the same words, and then one whose two lowest bits say whether A and B are signed.
unsafe fn multiply_bytes(lanes: &[Thread<'_>; LANES]) {
    // SAFETY: a product has eleven words.
    let words = unsafe { gather::<11>(lanes) };
    // A row of A or a column of B lies in four lanes, whose second words are sixteen elements further on.
    let line = |group: usize, [first, second]: [usize; 2], sign: u32| -> [i32; 32] {
        array::from_fn(|k| {
            let byte = (words[4 * group + k % 16 / 4][if k < 16 { first } else { second }] >> (k % 4 * 8)) as u8;
            if words[0][10] & sign == 0 { byte.into() } else { byte.cast_signed().into() }
        })
    };
    let a: [_; 16] = array::from_fn(|row| line(row % 8, [4 + row / 8, 6 + row / 8], 1));
    let b: [_; 8] = array::from_fn(|column| line(column, [8, 9], 2));
    let sum = |lane: usize, i: usize| {
        let terms = a[lane / 4 + i / 2 * 8].iter().zip(&b[lane % 4 * 2 + i % 2]);
        words[lane][i].wrapping_add_signed(terms.map(|(a, b)| a * b).sum())
    };
    // SAFETY: as above.
    unsafe { scatter::<4>(lanes, |lane| array::from_fn(|i| sum(lane, i))) };
}

fn widen<const COLUMNS: usize>(bits: &[[u16; COLUMNS]; 16], bfloat: bool) -> [[f32; COLUMNS]; 16] {
    let mut wide = [[0.0; COLUMNS]; 16];
    if bfloat {
        bits.as_flattened().reinterpret_cast::<bf16>().convert_to_f32_slice(wide.as_flattened_mut());
    } else {
        bits.as_flattened().reinterpret_cast::<f16>().convert_to_f32_slice(wide.as_flattened_mut());
    }
    wide
}
