//! The instructions that an AMD wave's lanes run together, with the fragment layouts of MFMA and WMMA.

use std::array;

use half::{bf16, f16};

use super::calls::Meeting;
use super::thread::Thread;
use crate::Arch;
use crate::arch::AmdMatrices;

/// A lane's sums, then its parts of the two operands, each with room for the most that any instruction takes.
type Operands = [[u32; 8]; 3];

/// Carries out a meeting at which every lane has stopped. The last wave of a block may have too few.
pub fn execute(gfx: u32, meeting: Meeting, lanes: &[Thread<'_>]) -> Result<(), String> {
    let width = Arch::Amd { gfx }.lanes();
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
            Meeting::ProductF16 | Meeting::ProductBf16 if lanes.len() == width => {
                let mut words: Vec<Operands> = lanes.iter().map(|lane| *lane.words.get().cast()).collect();
                multiply_add(AmdMatrices::of(gfx), meeting == Meeting::ProductBf16, &mut words)?;
                lanes.iter().zip(words).for_each(|(lane, [sums, ..])| *lane.words.get().cast() = sums);
            }
            _ => return Err(format!("reaches {} in a wave of {} threads", meeting.name(), lanes.len())),
        }
    }
    Ok(())
}

/// `C += A B`, each 16 x 16. A lane has elements of row `lane % 16` of A, and of that column of B and C.
fn multiply_add(matrices: AmdMatrices, bfloat: bool, lanes: &mut [Operands]) -> Result<(), String> {
    // For a lane of group `g = lane / 16`: the depth of its operands' elements, and the row of its sums.
    type Place = (usize, fn(usize, usize) -> usize);
    let ((elements, depth), (sums, row)): (Place, Place) = match matrices {
        AmdMatrices::Mfma => ((4, |g, i| 4 * g + i), (4, |g, i| 4 * g + i)),
        AmdMatrices::Wmma11 => ((16, |_, i| i), (8, |g, i| 2 * i + g)),
        AmdMatrices::Wmma12 => ((8, |g, i| 8 * g + i), (8, |g, i| 8 * g + i)),
        AmdMatrices::Packed => return Err("uses a matrix instruction that this GPU lacks".to_owned()),
    };
    if matrices == AmdMatrices::Wmma11 && (0..16).any(|lane| lanes[lane][1..] != lanes[lane + 16][1..]) {
        return Err("gives WMMA operands that differ between the halves of the wave".to_owned());
    }
    let (mut a, mut b) = ([[0f32; 16]; 16], [[0f32; 16]; 16]);
    for (lane, [_, a_words, b_words]) in lanes.iter().enumerate() {
        for i in 0..elements {
            let element = |words: &[u32; 8]| match (words[i / 2] >> (i % 2 * 16)) as u16 {
                bits if bfloat => bf16::from_bits(bits).to_f32(),
                bits => f16::from_bits(bits).to_f32(),
            };
            let k = depth(lane / 16, i);
            (a[lane % 16][k], b[k][lane % 16]) = (element(a_words), element(b_words));
        }
    }
    let add_row = |sums: [f32; 16], (a, b): (&f32, &[f32; 16])| array::from_fn(|column| sums[column] + a * b[column]);
    let product = a.map(|a| a.iter().zip(&b).fold([0.0; 16], add_row));
    for (lane, [own, ..]) in lanes.iter_mut().enumerate() {
        for (i, sum) in own[..sums].iter_mut().enumerate() {
            *sum = (f32::from_bits(*sum) + product[row(lane / 16, i)][lane % 16]).to_bits();
        }
    }
    Ok(())
}
