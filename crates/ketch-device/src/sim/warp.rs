//! The instructions that a warp's lanes run together, with PTX's fragment layouts.

use std::array;

use super::meeting::Meeting;
use super::tensor_core::{Adder, ElementType, Lines, Panel, Sums};
use super::thread::Thread;

pub const LANES: usize = 32;

/// Carries out a meeting at which every lane has stopped.
pub fn execute(meeting: Meeting, lanes: &[Thread<'_>]) -> Result<(), String> {
    let Ok(lanes) = lanes.try_into() else {
        return Err(format!("reaches {} in a warp of only {} threads", meeting.name(), lanes.len()));
    };
    // SAFETY: at each kind of meeting, the prelude passes as many words as its function here uses.
    unsafe {
        match meeting {
            Meeting::Shuffle => shuffle(lanes),
            Meeting::Matrices | Meeting::Transposed => load_matrices(lanes, meeting == Meeting::Transposed)?,
            _ => multiply_add(lanes, meeting),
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
    // SAFETY: a load has four words.
    unsafe {
        for ((row, [low, high]), lane) in rows.iter_mut().zip(gather(lanes)).zip(lanes) {
            let address = (u64::from(high) << 32 | u64::from(low)) as usize;
            *row = lane.load_chunk(address).map_err(|what| format!("{what}, in load_matrices"))?;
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

/// Eight lines of a fragment. Each lies in four lanes, whose two words are 16 bytes apart.
pub fn lines_of(words: impl Fn(usize) -> [u32; 2]) -> Lines {
    array::from_fn(|line| array::from_fn(|word| words(4 * line + word % 4)[word / 4]))
}

/// `mma.m16n8k16`, or `mma.m16n8k32` for 8 bits. Takes four sums, four words of A, two of B, and one whose two lowest bits
/// say whether A's and B's bytes are signed; gives the sums.
unsafe fn multiply_add(lanes: &[Thread<'_>; LANES], meeting: Meeting) {
    // SAFETY: a product has eleven words.
    let words = unsafe { gather::<11>(lanes) };
    let [a, b] = [1, 2].map(|sign| match meeting {
        Meeting::ProductF16 => ElementType::F16,
        Meeting::ProductBf16 => ElementType::Bf16,
        Meeting::ProductFp8 => ElementType::E4M3,
        _ if words[0][10] & sign != 0 => ElementType::I8,
        _ => ElementType::U8,
    });
    let columns = Panel::columns(b, &lines_of(|lane| [words[lane][8], words[lane][9]]));
    let sums = [0, 1].map(|half| {
        let rows = Panel::rows(a, &lines_of(|lane| [words[lane][4 + half], words[lane][6 + half]]));
        let mut sums: Sums =
            array::from_fn(|row| array::from_fn(|column| words[4 * row + column / 2][2 * half + column % 2]));
        Adder::of_mma(lanes[0].grid.arch, a).multiply_add(&rows, &columns, &mut sums);
        sums
    });
    // SAFETY: as above.
    unsafe { scatter::<4>(lanes, |lane| array::from_fn(|i| sums[i / 2][lane / 4][lane % 4 * 2 + i % 2])) };
}
