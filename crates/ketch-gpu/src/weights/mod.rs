//! Rearranges and narrows constants into the form that kernels read, a chunk at a time.

mod code_tiles;
mod k_tiles;

use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use ketch_ir::{DType, Result, Tensor, slice_start, slices};

pub use self::code_tiles::STRIP;
pub use self::k_tiles::{BAND, CHUNK_BYTES, K_TILE_ROW_BYTES, KTileOrder, WeightMatrix, chunk_of};

/// The elements in a chunk, which stay in cache while they are packed.
const CHUNK: usize = 1 << 18;

/// A form of a constant in memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Packing {
    /// Row-major, with one axis moved innermost.
    Dense {
        /// The type of the packed elements.
        dtype: DType,
        /// The axis.
        inner: usize,
    },
    /// B of a GEMM kernel, exactly as it will lie in shared memory: `[batch][k_tile][band]`, padded with zeros.
    KTiles {
        /// The type of the packed elements.
        dtype: DType,
        /// How a band is laid out.
        order: KTileOrder,
        /// Where B lies in the constant.
        matrix: WeightMatrix,
    },
    /// Bytes of 4-bit codes, from `[K / 2, N]`, as `[band][tile]`.
    CodeTiles {
        /// Whether they are in two's complement, and so are to be raised.
        is_signed: bool,
    },
    /// Their scales or zero points, from `[blocks, N]`, as `[band][group of blocks]`.
    CodeParameters {
        /// The type of the packed elements.
        dtype: DType,
        /// The blocks in a group.
        blocks: usize,
    },
    /// Copies of a scalar.
    Repeated {
        /// The scalar's type.
        dtype: DType,
        /// How many there are.
        count: usize,
    },
}

/// A constant and the form that it is wanted in. Nothing holds that form on the host.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Weights {
    /// The constant, which may be deferred.
    pub tensor: Tensor,
    /// The form.
    pub packing: Packing,
}

/// An unbroken part of some weights' packed form.
pub(crate) struct Chunk<'a> {
    weights: &'a Weights,
    /// The bytes before it.
    pub offset: usize,
    /// On each axis of [`Weights::grid`].
    ranges: Vec<Range<usize>>,
}

impl Packing {
    /// The element type of the packed form.
    pub fn dtype(&self) -> DType {
        match *self {
            Self::Dense { dtype, .. }
            | Self::KTiles { dtype, .. }
            | Self::CodeParameters { dtype, .. }
            | Self::Repeated { dtype, .. } => dtype,
            Self::CodeTiles { .. } => DType::U8,
        }
    }
}

impl Weights {
    /// The element type of the packed form.
    pub fn dtype(&self) -> DType {
        self.packing.dtype()
    }

    /// The packed form as a row-major grid of cells that can be packed by themselves, and the elements in each.
    fn grid(&self) -> (Vec<usize>, usize) {
        let by_bands = |rows: usize| {
            (vec![self.tensor.shape()[1].div_ceil(BAND), self.tensor.shape()[0].div_ceil(rows)], BAND * rows)
        };
        match &self.packing {
            Packing::CodeTiles { .. } => by_bands(code_tiles::TILE_BYTES),
            Packing::CodeParameters { blocks, .. } => by_bands(*blocks),
            Packing::Dense { inner, .. } => {
                let shape = self.tensor.shape();
                (moved_innermost(shape.len(), *inner).into_iter().map(|axis| shape[axis]).collect(), 1)
            }
            Packing::KTiles { dtype, matrix, .. } => {
                let tile_k = K_TILE_ROW_BYTES / dtype.bytes();
                (vec![matrix.batch.0, matrix.k().div_ceil(tile_k), matrix.columns.0.div_ceil(BAND)], BAND * tile_k)
            }
            Packing::Repeated { count, .. } => (Vec::new(), *count),
        }
    }

    /// The size of the packed form.
    pub fn bytes(&self) -> usize {
        let (grid, cell) = self.grid();
        grid.iter().product::<usize>() * cell * self.dtype().bytes()
    }

    /// The chunks that make up the packed form, in order.
    pub(crate) fn chunks(&self) -> impl Iterator<Item = Chunk<'_>> {
        let (grid, cell) = self.grid();
        slices(&grid, CHUNK / cell.max(1)).map(move |ranges| {
            let offset = slice_start(&grid, &ranges) * cell * self.dtype().bytes();
            Chunk { weights: self, offset, ranges }
        })
    }
}

impl Chunk<'_> {
    /// Its bytes.
    pub fn pack(&self) -> Result<Tensor> {
        let Weights { tensor, packing } = self.weights;
        match packing {
            Packing::Dense { dtype, inner } => {
                let (order, mut ranges) = (moved_innermost(self.ranges.len(), *inner), self.ranges.clone());
                order.iter().zip(&self.ranges).for_each(|(&axis, range)| ranges[axis] = range.clone());
                converted(tensor.slice(&ranges)?, *dtype)?.transposed(&order)
            }
            &Packing::KTiles { dtype, order, ref matrix } => match dtype.bytes() {
                1 => matrix.pack::<u8>(tensor, dtype, order, &self.ranges),
                2 => matrix.pack::<u16>(tensor, dtype, order, &self.ranges),
                _ => matrix.pack::<u32>(tensor, dtype, order, &self.ranges),
            },
            Packing::CodeTiles { is_signed } => code_tiles::pack_codes(tensor, *is_signed, &self.ranges),
            &Packing::CodeParameters { dtype, blocks } => match dtype.bytes() {
                1 => code_tiles::pack_parameters::<u8>(tensor, dtype, blocks, &self.ranges),
                2 => code_tiles::pack_parameters::<u16>(tensor, dtype, blocks, &self.ranges),
                _ => code_tiles::pack_parameters::<u32>(tensor, dtype, blocks, &self.ranges),
            },
            Packing::Repeated { dtype, count } => Tensor::from_bytes(*dtype, &[*count], &tensor.bytes().repeat(*count)),
        }
    }
}

/// Between float32 and a 16-bit float, in either direction.
pub fn converted(tensor: Tensor, dtype: DType) -> Result<Tensor> {
    if tensor.dtype() == dtype {
        return Ok(tensor);
    }
    let mut result = Tensor::zeros(dtype, tensor.shape())?;
    match (tensor.dtype(), dtype) {
        (DType::F16, _) => tensor.elements::<f16>()?.convert_to_f32_slice(result.elements_mut()?),
        (DType::Bf16, _) => tensor.elements::<bf16>()?.convert_to_f32_slice(result.elements_mut()?),
        (_, DType::Bf16) => result.elements_mut::<bf16>()?.convert_from_f32_slice(tensor.elements()?),
        _ => result.elements_mut::<f16>()?.convert_from_f32_slice(tensor.elements()?),
    }
    Ok(result)
}

/// The axes in order, but with one of them last.
fn moved_innermost(rank: usize, inner: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..rank).collect();
    order.sort_by_key(|&axis| axis == inner);
    order
}

#[cfg(test)]
mod tests {
    use super::k_tiles::shuffled_column;
    use super::*;

    fn numbered(shape: &[usize]) -> Tensor {
        let count: usize = shape.iter().product();
        Tensor::new(shape, &(0..count).map(|i| (i * 7919 % 2039) as f32 + 1.0).collect::<Vec<_>>()).unwrap()
    }

    fn packed(weights: &Weights) -> Vec<f32> {
        let mut all = Vec::new();
        for chunk in weights.chunks() {
            assert_eq!(chunk.offset, 2 * all.len());
            all.extend(chunk.pack().unwrap().elements::<f16>().unwrap().iter().map(|x| x.to_f32()));
        }
        assert_eq!(weights.bytes(), 2 * all.len());
        all
    }

    #[test]
    fn chunks_of_k_tiles_put_each_weight_in_its_place() {
        let cases = [
            // A GEMM whose K tiles are each several chunks, and a batch of small ones.
            ([1, 70, 9000, 1], (1, 630_000), (9000, 1), [(1, 1), (70, 9000)]),
            ([5, 70, 40, 1], (5, 2800), (40, 1), [(1, 1), (70, 40)]),
            // Grouped convolutions with K in either order, and a transposed one.
            ([2, 300, 130, 9], (2, 351_000), (300, 1170), [(9, 1), (130, 9)]),
            ([2, 300, 130, 9], (2, 351_000), (300, 1170), [(130, 9), (9, 1)]),
            ([1, 500, 170, 4], (1, 340_000), (170, 4), [(4, 1), (500, 680)]),
        ];
        for (shape, batch, columns, k_axes) in cases {
            let (tensor, matrix) = (numbered(&shape), WeightMatrix { batch, columns, k_axes });
            let (elements, rows) = (tensor.elements::<f32>().unwrap().to_vec(), columns.0.next_multiple_of(BAND));
            let (k_tiles, all_k) = (matrix.k().div_ceil(64), matrix.k());
            let found = packed(&Weights {
                tensor,
                packing: Packing::KTiles { dtype: DType::F16, order: KTileOrder::Rows, matrix },
            });
            let expected = (0..batch.0 * k_tiles * rows * 64).map(|at| {
                let (tile, row) = (at / 64 / rows, at / 64 % rows);
                let (k, column) = (tile % k_tiles * 64 + ((at % 64) ^ (row % 8 * 8)), shuffled_column(row));
                let offset = tile / k_tiles * batch.1 + k / k_axes[1].0 * k_axes[0].1 + k % k_axes[1].0 * k_axes[1].1;
                if k < all_k && column < columns.0 { elements[offset + column * columns.1] } else { 0.0 }
            });
            assert!(expected.eq(found), "{shape:?} with K along {k_axes:?}");
        }
    }

    #[test]
    fn dense_chunks_move_one_axis_innermost() {
        let (shape, strides) = ([70, 600, 9], [5400, 9, 1]);
        for (inner, [a, b]) in [[1, 2], [0, 2], [0, 1]].into_iter().enumerate() {
            let weights = Weights { tensor: numbered(&shape), packing: Packing::Dense { dtype: DType::F16, inner } };
            let elements = weights.tensor.elements::<f32>().unwrap();
            let expected = (0..elements.len()).map(|at| {
                let (row, last) = (at / shape[inner], at % shape[inner]);
                elements[row / shape[b] * strides[a] + row % shape[b] * strides[b] + last * strides[inner]]
            });
            assert!(weights.chunks().count() > 1 && expected.eq(packed(&weights)), "axis {inner}");
        }
    }
}
