//! Multiplies by packed matrices with the `gemm` library's microkernels.
//!
//! The library's own driver packs its operands on every call. Here weights are packed once, the left operand is read
//! where it lies, and the caller gets each tile back while it is in cache.

use std::sync::LazyLock;

use gemm_common::microkernel::MicroKernelFn;
use gemm_f32::microkernel as library;

use super::formula::gather;
use super::output::{Cuts, Tile};
use super::{Kernel, Output};
use crate::memory::{Buffer, Floats, Memory};
use crate::view::{View, advance};

/// The most terms summed in one call, so that their part of a panel stays in the second cache.
const DEPTH: usize = 512;

/// One instruction set's microkernels. `kernels[v][r]` computes `v + 1` vectors of columns for `r + 1` rows.
pub struct Microkernels {
    lanes: usize,
    kernels: Vec<&'static [MicroKernelFn<f32>]>,
}

pub static MICROKERNELS: LazyLock<Microkernels> = LazyLock::new(|| Microkernels::supported().swap_remove(0));

impl Microkernels {
    /// Those that this processor can run, the fastest first.
    fn supported() -> Vec<Self> {
        fn of<const ROWS: usize>(lanes: usize, table: &'static [[MicroKernelFn<f32>; ROWS]]) -> Microkernels {
            Microkernels { lanes, kernels: table.iter().map(|row| &row[..]).collect() }
        }
        let sets = [
            #[cfg(target_arch = "x86_64")]
            is_x86_feature_detected!("avx512f").then(|| of(16, &library::avx512f::f32::UKR)),
            #[cfg(target_arch = "x86_64")]
            is_x86_feature_detected!("fma").then(|| of(8, &library::fma::f32::UKR)),
            Some(of(1, &library::scalar::f32::UKR)),
        ];
        sets.into_iter().flatten().collect()
    }

    /// The columns of a whole panel.
    pub fn width(&self) -> usize {
        self.lanes * self.kernels.len()
    }

    /// The rows that one call computes.
    pub fn height(&self) -> usize {
        self.kernels[0].len()
    }

    /// The floats of a packed `[k, n]`: panels of `[k, width]`, the last only as many whole vectors wide as needed.
    pub fn packed_length(&self, k: usize, n: usize) -> usize {
        k * n.next_multiple_of(self.lanes)
    }

    /// Writes one panel, whose element `(row, column)` is at `start` plus those many `strides`.
    fn pack(&self, floats: &[f32], start: usize, strides: [isize; 2], columns: usize, panel: &mut [f32]) {
        for (index, row) in panel.chunks_mut(columns.next_multiple_of(self.lanes)).enumerate() {
            gather(floats, advance(start, index, strides[0]), strides[1], &mut row[..columns], |value| value);
            row[columns..].fill(0.0);
        }
    }

    /// Sets a tile to `left` times the panels that `packed` starts with.
    pub fn multiply(&self, left: Rows, k: usize, packed: &[f32], tile: &mut Tile) {
        let (rows, columns) = tile.shape();
        let (out, out_stride) = tile.raw();
        let ends = [left.start, advance(left.start, rows - 1, left.stride)];
        assert!(ends.iter().all(|&start| start <= left.floats.len() && k <= left.floats.len() - start));
        assert!(self.packed_length(k, columns) <= packed.len());
        let depth = k.div_ceil(k.div_ceil(DEPTH));
        for first in (0..k).step_by(depth) {
            for column in (0..columns).step_by(self.width()) {
                let width = self.width().min(columns - column);
                let (vectors, padded) = (width.div_ceil(self.lanes), width.next_multiple_of(self.lanes));
                let panel = packed[column * k + first * padded..].as_ptr();
                for row in (0..rows).step_by(self.height()) {
                    let height = self.height().min(rows - row);
                    let terms = left.floats.as_ptr().wrapping_add(advance(left.start, row, left.stride) + first);
                    // The library sees the transposed product, and adds to the tile from the second depth on.
                    // SAFETY: the processor has the kernel's instructions. It writes `height` rows of `width` in the
                    // tile, and reads that many rows of `left` and one panel, whose bounds are asserted above.
                    unsafe {
                        self.kernels[vectors - 1][height - 1](
                            width,
                            height,
                            depth.min(k - first),
                            out.add(row * out_stride + column),
                            panel,
                            terms,
                            out_stride as isize,
                            1,
                            padded as isize,
                            1,
                            left.stride,
                            1.0,
                            1.0,
                            u8::from(first > 0),
                            false,
                            false,
                            false,
                            panel,
                        );
                    }
                }
            }
        }
    }
}

/// Rows of adjacent floats.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub floats: &'a [f32],
    pub start: usize,
    pub stride: isize,
}

impl<'a> Rows<'a> {
    pub fn dense(floats: &'a [f32], width: usize) -> Self {
        Self { floats, start: 0, stride: width as isize }
    }

    /// The rows of a stack of matrices from this one on, which count through the whole stack.
    pub fn of(memory: &'a Memory, stack: &View, row: usize) -> Self {
        let axis = stack.shape.len() - 2;
        Self { floats: memory.floats(stack.buffer), start: stack.offset_of(row, axis + 1), stride: stack.strides[axis] }
    }
}

/// A stack of packed matrices.
pub enum Panels {
    Constant(Floats),
    Computed(Buffer),
}

impl Panels {
    pub fn buffer(&self) -> Option<Buffer> {
        if let Self::Computed(buffer) = self { Some(*buffer) } else { None }
    }

    /// The panels from the start of one matrix on.
    pub fn matrix<'a>(&'a self, memory: &'a Memory, index: usize, k: usize, n: usize) -> &'a [f32] {
        let all = match self {
            Self::Constant(floats) => floats.get(),
            Self::Computed(buffer) => memory.floats(*buffer),
        };
        &all[index * MICROKERNELS.packed_length(k, n)..]
    }
}

/// Packs a stack of matrices.
pub struct Pack(pub View);

impl Pack {
    /// The number of matrices, and the rows and columns of each.
    fn sizes(&self) -> [usize; 3] {
        let (stack, matrix) = self.0.shape.split_at(self.0.shape.len() - 2);
        [stack.iter().product(), matrix[0], matrix[1]]
    }

    pub fn length(&self) -> usize {
        let [count, k, n] = self.sizes();
        count * MICROKERNELS.packed_length(k, n)
    }
}

impl Kernel for Pack {
    fn reads(&self) -> Vec<Buffer> {
        vec![self.0.buffer]
    }

    fn run(&self, memory: &Memory, out: Output) {
        let (view, [count, k, n], micro) = (&self.0, self.sizes(), &*MICROKERNELS);
        let (outer, panel) = (view.shape.len() - 2, k * micro.width());
        let strides = [view.strides[outer], view.strides[outer + 1]];
        let panels = Cuts::new(1, micro.packed_length(k, n), panel, panel);
        out.fill(Cuts::new(count, 1, 1, 1), panels, &|matrix, position, tile| {
            let start = advance(view.offset_of(matrix, outer), position / k, strides[1]);
            micro.pack(memory.floats(view.buffer), start, strides, micro.width().min(n - position / k), tile.row(0));
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The other tests reach only the fastest set.
    #[test]
    fn every_instruction_set_multiplies() {
        let (m, k, n) = (13, DEPTH + 3, 85);
        let [a, b] = [m * k, k * n].map(|count| (0..count).map(|i| (i * i % 7) as f32 - 3.0).collect::<Vec<_>>());
        let expected: Vec<f32> =
            (0..m * n).map(|at| (0..k).map(|i| a[at / n * k + i] * b[i * n + at % n]).sum()).collect();
        for micro in Microkernels::supported() {
            let (mut packed, mut product) = (vec![f32::NAN; micro.packed_length(k, n)], vec![f32::NAN; m * n]);
            for (panel, column) in packed.chunks_mut(k * micro.width()).zip((0..n).step_by(micro.width())) {
                micro.pack(&b, column, [n as isize, 1], micro.width().min(n - column), panel);
            }
            micro.multiply(Rows::dense(&a, k), k, &packed, &mut Tile::dense(&mut product, n));
            assert_eq!(product, expected, "{} lanes", micro.lanes);
        }
    }
}
