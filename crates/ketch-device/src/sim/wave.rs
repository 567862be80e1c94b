//! The instructions that an AMD wave's lanes run together, with the fragment layouts of MFMA and WMMA.

use std::array;

use half::{bf16, f16};

use super::meeting::Meeting;
use super::thread::Thread;
use crate::Arch;
use crate::arch::AmdMatrices;

/// A lane's sums, its parts of the two operands, and whether each of those has signed bytes. Each has room for the
/// most that any instruction takes, and is zero past what this one does.
type Operands = [[u32; 8]; 4];

/// Carries out a meeting at which every lane has stopped. The last wave of a block may have too few.
pub fn execute(gfx: u32, meeting: Meeting, lanes: &[Thread<'_>]) -> Result<(), String> {
    let width = Arch::Amd { gfx }.typical().lanes;
    // SAFETY: at each kind of meeting the prelude passes this many words, on the stack of a suspended fiber.
    unsafe {
        match meeting {
            Meeting::Warp => {}
            Meeting::Shuffle => {
                let mut words = [[u32::MAX; 2]; 64];
                words.iter_mut().zip(lanes).for_each(|(words, lane)| *words = *lane.words.get().cast());
                for (lane, [_, source]) in lanes.iter().zip(words) {
                    *lane.words.get() = words[source as usize % width][0];
                }
            }
            Meeting::ProductF16 | Meeting::ProductBf16 | Meeting::ProductBytes | Meeting::ProductFp8
                if lanes.len() == width =>
            {
                let mut words: Vec<Operands> = lanes.iter().map(|lane| *lane.words.get().cast()).collect();
                multiply_add(gfx, meeting, &mut words)?;
                lanes.iter().zip(words).for_each(|(lane, [sums, ..])| *lane.words.get().cast() = sums);
            }
            _ => return Err(format!("reaches {} in a wave of {} threads", meeting.name(), lanes.len())),
        }
    }
    Ok(())
}

/// `C += A B`, where C is 16 x 16. Lane `16 g + r` has the `g`th part of the depth of A's row `r` and of B's column
/// `r`, and some of C's column `r`.
fn multiply_add(gfx: u32, meeting: Meeting, lanes: &mut [Operands]) -> Result<(), String> {
    let matrices = AmdMatrices::of(gfx);
    // The parts of the depth, and the row of a lane's sum `i`.
    let (parts, row): (usize, fn(usize, usize) -> usize) = match matrices {
        AmdMatrices::Mfma => (4, |g, i| 4 * g + i),
        AmdMatrices::Wmma11 => (1, |g, i| 2 * i + g),
        AmdMatrices::Wmma12 => (2, |g, i| 8 * g + i),
        AmdMatrices::Packed => return Err("uses a matrix instruction that this GPU lacks".to_owned()),
    };
    if matrices == AmdMatrices::Wmma11 && (0..16).any(|lane| lanes[lane][1..] != lanes[lane + 16][1..]) {
        return Err("gives WMMA operands that differ between the halves of the wave".to_owned());
    }
    let line = |operand: usize, r: usize| -> [u32; 8] {
        array::from_fn(|word| lanes[word / (8 / parts) * 16 + r][1 + operand][word % (8 / parts)])
    };
    let product = if matches!(meeting, Meeting::ProductBytes | Meeting::ProductFp8) {
        let fp8 =
            Arch::Amd { gfx }.typical().mma.and_then(|mma| mma.fp8_type.filter(|_| meeting == Meeting::ProductFp8));
        product::<32>(|operand, r| {
            let (bytes, is_signed) = (line(operand, r).map(u32::to_le_bytes), lanes[0][3][operand] != 0);
            array::from_fn(|k| bytes[k / 4][k % 4]).map(|byte| match fp8 {
                Some(fp8) => fp8.decode(byte) as f32,
                None if is_signed => byte.cast_signed().into(),
                None => byte.into(),
            })
        })
    } else {
        let widen = |bits| {
            if meeting == Meeting::ProductBf16 { bf16::from_bits(bits).to_f32() } else { f16::from_bits(bits).to_f32() }
        };
        product::<16>(|operand, r| {
            let words = line(operand, r);
            array::from_fn(|k| widen((words[k / 2] >> (k % 2 * 16)) as u16))
        })
    };
    let count = 256 / lanes.len();
    for (lane, [sums, ..]) in lanes.iter_mut().enumerate() {
        for (i, sum) in sums[..count].iter_mut().enumerate() {
            let term = product[row(lane / 16, i)][lane % 16];
            *sum = match meeting {
                // Thirty-two products of bytes are exact in a float.
                Meeting::ProductBytes => sum.wrapping_add_signed(term as i32),
                _ => (f32::from_bits(*sum) + term).to_bits(),
            };
        }
    }
    Ok(())
}

/// `line(0, r)` gives a row of A, and `line(1, r)` a column of B.
fn product<const DEPTH: usize>(line: impl Fn(usize, usize) -> [f32; DEPTH]) -> [[f32; 16]; 16] {
    let columns: [_; 16] = array::from_fn(|column| line(1, column));
    let b: [[f32; 16]; DEPTH] = array::from_fn(|k| array::from_fn(|column| columns[column][k]));
    let add_row = |sums: [f32; 16], (a, b): (&f32, &[f32; 16])| array::from_fn(|column| sums[column] + a * b[column]);
    array::from_fn(|row| line(0, row).iter().zip(&b).fold([0.0; 16], add_row))
}
