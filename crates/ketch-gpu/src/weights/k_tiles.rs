//! Lays a GEMM's weights out as K tiles.

use std::cmp::Reverse;
use std::ops::Range;

use half::bf16;
use ketch_ir::{DType, Result, Tensor, strides};

use super::converted;

/// The bytes of K in one row of a K tile.
pub const K_TILE_ROW_BYTES: usize = 128;
/// What one asynchronous copy moves.
pub const CHUNK_BYTES: usize = 16;

/// The elements of one such copy.
pub fn chunk_of(element: DType) -> usize {
    CHUNK_BYTES / element.bytes()
}

/// Columns are shuffled within bands of this many.
pub const BAND: usize = 32;

/// Reads all of a tensor as a stack of matrices. Each axis is a size and a stride in elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct WeightMatrix {
    pub batch: (usize, usize),
    pub columns: (usize, usize),
    /// K runs over these two axes, in row-major order.
    pub k_axes: [(usize, usize); 2],
}

/// How a band of columns lies in a K tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KTileOrder {
    /// A swizzled row for each column, in the order of `shuffled_column`.
    Rows,
    /// The same with the columns in order, so that each small group of a convolution has whole blocks of accumulators.
    RowsInOrder,
    /// As `Rows`, for float32 that is split. Each 16 floats become their 16 high parts, and then their 16 low ones.
    SplitRows {
        /// As in `split.cuh`.
        corrects_apart: bool,
    },
    /// A row for each K, with the columns in order.
    Bands,
}

impl KTileOrder {
    fn column(self, position: usize) -> usize {
        if matches!(self, Self::Bands | Self::RowsInOrder) { position } else { shuffled_column(position) }
    }
}

/// What the positions in a row are exclusive-ored with, as in `OperandTile::position`.
fn swizzle(row: usize, tile_k: usize) -> usize {
    row % 8 * tile_k / 8
}

/// The high and the low part of a float. `split_pair` in `split.cuh` is its twin.
fn split(value: f32, corrects_apart: bool) -> [bf16; 2] {
    let most = if corrects_apart && value.is_infinite() { f32::INFINITY } else { bf16::MAX.to_f32() };
    let high = bf16::from_f32(value.clamp(-most, most));
    [high, bf16::from_f32(value - high.to_f32())]
}

/// A word of each part pairs floats that are eight apart, as `split_fragments` does with A.
fn split_row(words: &mut [u32], swizzle: usize, corrects_apart: bool) {
    for first in (0..words.len()).filter(|k| k % 16 < 8) {
        let places = [first ^ swizzle, (first + 8) ^ swizzle];
        let [a, b] = places.map(|place| split(f32::from_bits(words[place]), corrects_apart));
        for (part, place) in places.into_iter().enumerate() {
            words[place] = u32::from(a[part].to_bits()) | u32::from(b[part].to_bits()) << 16;
        }
    }
}

/// The column that lies in a K tile's row. A thread's accumulators come from rows 2t and 2t + 1 of every eight, and this
/// order makes those eight neighbouring columns. `shuffled_column` in `gemm/k_tiles.cuh` is its twin.
pub(super) fn shuffled_column(row: usize) -> usize {
    row / BAND * BAND + row % 8 / 2 * 8 + row % BAND / 8 * 2 + row % 2
}

impl WeightMatrix {
    pub(super) fn k(&self) -> usize {
        self.k_axes[0].0 * self.k_axes[1].0
    }

    /// Some of a tensor, given ranges of the batch, the two axes of K and the columns. Also gives their strides in it.
    fn read(&self, tensor: &Tensor, ranges: [Range<usize>; 4]) -> Result<(Tensor, [usize; 4])> {
        let (axes, mut order) = ([self.batch, self.k_axes[0], self.k_axes[1], self.columns], [0, 1, 2, 3]);
        order.sort_by_key(|&axis| Reverse(axes[axis].1));
        let part = tensor.reshaped(&order.map(|axis| axes[axis].0))?.slice(&order.map(|axis| ranges[axis].clone()))?;
        let mut by_axis = [0; 4];
        order.into_iter().zip(strides(part.shape())).for_each(|(axis, stride)| by_axis[axis] = stride);
        Ok((part, by_axis))
    }

    /// Packs some bands of some K tiles of some matrices. `T` is as wide as `dtype`.
    pub(super) fn pack<T: bytemuck::Pod>(
        &self,
        tensor: &Tensor,
        dtype: DType,
        order: KTileOrder,
        cells: &[Range<usize>],
    ) -> Result<Tensor> {
        let (batches, k_tiles, bands) = (&cells[0], &cells[1], &cells[2]);
        let (tile_k, rows, inner) = (K_TILE_ROW_BYTES / size_of::<T>(), bands.len() * BAND, self.k_axes[1].0);
        let mut packed = Tensor::zeros(dtype, &[batches.len(), k_tiles.len(), rows, tile_k])?;
        let columns = bands.start * BAND..self.columns.0.min(bands.end * BAND);
        let (mut first, end) = (k_tiles.start * tile_k, self.k().min(k_tiles.end * tile_k));
        while first < end {
            // A range of K is up to three slices: the end of one run of the inner axis, whole runs, and the start of one.
            let (outer, from) = (first / inner, first % inner);
            let (runs, length) =
                (if from == 0 { ((end - first) / inner).max(1) } else { 1 }, (inner - from).min(end - first));
            let ranges = [batches.clone(), outer..outer + runs, from..from + length, columns.clone()];
            let (part, [batch_stride, outer_stride, inner_stride, column_stride]) = self.read(tensor, ranges)?;
            let part = converted(part, dtype)?;
            let (part, to): (&[T], &mut [T]) =
                (bytemuck::cast_slice(part.bytes()), bytemuck::cast_slice_mut(packed.bytes_mut()));
            for (number, k_tile) in to.chunks_mut(rows * tile_k).enumerate() {
                let (batch, start) = (number / k_tiles.len(), (k_tiles.start + number % k_tiles.len()) * tile_k);
                let offset = |k: usize| batch * batch_stride + k / length * outer_stride + k % length * inner_stride;
                let depths = first.max(start)..(first + runs * length).min(start + tile_k);
                let offsets: Vec<_> = depths.map(|k| (k - start, offset(k - first))).collect();
                for (row, column) in (0..rows).map(|row| (row, order.column(row))).filter(|at| at.1 < columns.len()) {
                    let from = &part[column * column_stride..];
                    match order {
                        KTileOrder::Bands => {
                            let band = &mut k_tile[row / BAND * BAND * tile_k + row % BAND..];
                            offsets.iter().for_each(|&(k, offset)| band[k * BAND] = from[offset]);
                        }
                        KTileOrder::Rows | KTileOrder::RowsInOrder | KTileOrder::SplitRows { .. } => {
                            let (elements, swizzle) = (&mut k_tile[row * tile_k..], swizzle(row, tile_k));
                            offsets.iter().for_each(|&(k, offset)| elements[k ^ swizzle] = from[offset]);
                        }
                    }
                }
            }
            first += runs * length;
        }
        if let KTileOrder::SplitRows { corrects_apart } = order {
            let rows = bytemuck::cast_slice_mut(packed.bytes_mut()).chunks_exact_mut(tile_k);
            rows.enumerate().for_each(|(row, words)| split_row(words, swizzle(row, tile_k), corrects_apart));
        }
        Ok(packed)
    }
}
