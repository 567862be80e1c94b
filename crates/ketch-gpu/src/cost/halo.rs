//! Cuts a convolution's results into patches, each of which reads one halo of the image. `gemm/halo.cuh` explains the terms.

use serde::{Deserialize, Serialize};

use crate::weights::{CHUNK_BYTES, K_TILE_ROW_BYTES};

const K_TILE_CHUNKS: usize = K_TILE_ROW_BYTES / CHUNK_BYTES;
/// The rows that `ldmatrix` reads at once. They are in different banks if they are neighbours.
const BANK_ROWS: usize = 8;
/// Loading a position takes as long as multiplying this many rows at one tap.
const POSITION_ROWS: f64 = 3.0;
/// How much longer a tap takes if all of its reads have a bank conflict.
const CONFLICT_TIME: f64 = 0.4;

/// How a window moves along one axis. The images of a batch are an axis with one tap.
#[derive(Clone, Copy, Debug)]
pub struct Sliding {
    pub results: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
}

impl Sliding {
    /// The positions that so many neighbouring results read, and those between.
    pub fn extent(&self, results: usize) -> usize {
        (results - 1) * self.stride + (self.taps - 1) * self.dilation + 1
    }
}

/// The share of a fragment's reads that span two of a patch's lines.
pub fn conflicts(patch: &[usize]) -> f64 {
    let width = patch[patch.len() - 1];
    let is_aligned = width.is_multiple_of(BANK_ROWS) || patch.iter().product::<usize>() == width;
    if is_aligned { 0.0 } else { (BANK_ROWS as f64 / width as f64).min(1.0) }
}

/// The sizes of the patch of at most so many results that makes the least work.
pub fn best_patch(axes: &[Sliding], rows: usize) -> Vec<usize> {
    let taps: usize = axes.iter().map(|axis| axis.taps).product();
    let work = |patch: &Vec<usize>| {
        let each = || axes.iter().zip(patch);
        let patches: f64 = each().map(|(axis, &size)| axis.results.div_ceil(size) as f64).product();
        let positions: f64 = each().map(|(axis, &size)| axis.extent(size) as f64).product();
        patches * ((rows * taps) as f64 * (1.0 + CONFLICT_TIME * conflicts(patch)) + POSITION_ROWS * positions)
    };
    patches(axes, rows).into_iter().min_by(|a, b| work(a).total_cmp(&work(b))).unwrap_or_default()
}

fn patches(axes: &[Sliding], rows: usize) -> Vec<Vec<usize>> {
    let Some((axis, outer)) = axes.split_last() else { return vec![Vec::new()] };
    let evened = |most: usize| axis.results.div_ceil(axis.results.div_ceil(most));
    let powers = (0..=rows.ilog2()).map(|power| 1 << power).filter(|_| !outer.is_empty());
    let mut sizes: Vec<_> = powers.chain([rows]).flat_map(|most| [evened(most), most]).collect();
    sizes.retain(|&size| {
        size <= axis.results.next_multiple_of(BANK_ROWS)
            && (size > 1 || axis.results == 1 || rows < 4 || outer.is_empty())
    });
    sizes.sort_unstable();
    sizes.dedup();
    let with = |size: usize| patches(outer, rows / size).into_iter().map(move |patch| [patch, vec![size]].concat());
    sizes.into_iter().flat_map(with).collect()
}

/// What the choice of a tile depends on, for one size of patch and of stage.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct HaloSizes {
    /// The tile's M.
    pub rows: usize,
    /// The patches that have the same weights.
    pub patches: usize,
    pub positions: usize,
    pub taps: usize,
    /// The chunks of channels in a stage, and those of them that one column multiplies at each tap.
    pub chunks: usize,
    pub tap_chunks: usize,
    /// As [`conflicts`].
    pub conflicts: f64,
    /// For each chunk, if the halo is computed and not copied.
    pub instructions: usize,
}

impl HaloSizes {
    /// The positions from one plane to the next. One holds zeros, and neighbouring threads fill planes in different banks.
    pub fn pitch(&self) -> usize {
        let shift = K_TILE_CHUNKS / self.chunks % K_TILE_CHUNKS;
        (self.positions + 1).saturating_sub(shift).next_multiple_of(K_TILE_CHUNKS) + shift
    }

    /// The K tiles that follow it start where the swizzle does.
    pub fn bytes(&self) -> usize {
        (self.chunks * self.pitch() * CHUNK_BYTES).next_multiple_of(BANK_ROWS * K_TILE_ROW_BYTES)
    }

    /// The groups of a convolution that share a tile.
    pub fn groups(&self) -> usize {
        self.chunks / self.tap_chunks
    }

    /// The fragments along a stage's K.
    pub fn fragments(&self) -> usize {
        (self.taps * self.tap_chunks).div_ceil(2)
    }

    pub fn k_tiles(&self) -> usize {
        (self.taps * self.tap_chunks).div_ceil(K_TILE_CHUNKS)
    }

    /// The share of those that is not padding.
    pub fn filled_share(&self) -> f64 {
        2.0 * self.fragments() as f64 / (K_TILE_CHUNKS * self.k_tiles()) as f64
    }

    /// What is loaded for each K tile, counted in rows of a K tile.
    pub fn loaded_rows(&self) -> f64 {
        (self.positions * self.chunks) as f64 / (K_TILE_CHUNKS * self.k_tiles()) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_fits_its_image() {
        let axis = |results, taps| Sliding { results, taps, stride: 1, dilation: 1 };
        let best = |images, side, rows| best_patch(&[axis(images, 1), axis(side, 3), axis(side, 3)], rows);
        assert_eq!(best(1, 256, 256), [1, 16, 16]);
        assert_eq!(best(1, 40, 64), [1, 8, 8]);
        assert_eq!(best(32, 7, 128), [2, 7, 8]);
        assert_eq!(best_patch(&[axis(1, 1), axis(9000, 11)], 128), [1, 127]);
    }
}
