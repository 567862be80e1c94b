//! Attention, for a few queries of one head at a time, whose scores stay in cache.

use ketch_ir::{Scoring, SoftmaxGuard};

use super::formula::gather;
use super::gemm::{MICROKERNELS, Panels, Rows};
use super::lanes::{largest, softmax};
use super::math;
use super::output::{Cuts, Kernel, Output};
use super::tile::Tile;
use super::vector::{vectorized, with_workspace};
use crate::buffers::Buffers;
use crate::view::{Buffer, View, advance};

const QUERIES: usize = 48;

/// Writes `[batch, queries, heads, width]`.
pub struct Attention {
    pub queries: View,
    /// For each key head, `[depth, length]`.
    pub keys: Panels,
    /// For each key head, `[length, width]`.
    pub values: Panels,
    pub bias: Option<View>,
    /// Booleans, which are false where the score is the bias alone.
    pub keep: Option<View>,
    pub scoring: Scoring,
    pub key_heads: usize,
    pub length: usize,
    pub width: usize,
}

impl Kernel for Attention {
    fn reads(&self) -> Vec<Buffer> {
        let views = self.bias.iter().chain(&self.keep).chain([&self.queries]).map(|view| view.buffer);
        views.chain(self.keys.buffer()).chain(self.values.buffer()).collect()
    }

    fn run(&self, buffers: &Buffers, out: Output) {
        let [batch, heads, m, depth] = [0, 1, 2, 3].map(|axis| self.queries.shape[axis]);
        let (&Self { length, width, key_heads, .. }, micro) = (self, &*MICROKERNELS);
        let (rows, columns) = (Cuts::new(batch, m, QUERIES, micro.height()), Cuts::new(heads, width, width, 1));
        out.fill(rows, columns, &|row, column, tile| {
            let (item, head) = (row / m, column / width);
            let (query, key_head) =
                ((item * heads + head) * m + row % m, item * key_heads + head / (heads / key_heads));
            with_workspace((tile.shape().0 + 1) * length, |workspace| {
                let (bias, scores) = workspace.split_at_mut(length);
                let keys = self.keys.matrix(buffers, key_head, depth, length);
                micro.multiply(Rows::of(buffers, &self.queries, query), depth, keys, &mut Tile::dense(scores, length));
                vectorized!(self.weigh(buffers, query, bias, scores));
                let values = self.values.matrix(buffers, key_head, length, width);
                micro.multiply(Rows::dense(scores, length), length, values, tile);
            });
        });
    }
}

impl Attention {
    /// Turns the scores of the queries from `first` on into weights. `bias` is room for one row.
    #[inline(always)]
    fn weigh(&self, buffers: &Buffers, first: usize, bias: &mut [f32], scores: &mut [f32]) {
        let Scoring { scale, cap, floor, guard } = self.scoring;
        let mut scale = f32::from_bits(scale);
        if let Some(cap) = cap {
            for score in &mut *scores {
                *score = math::tanh(*score * scale);
            }
            scale = f32::from_bits(cap);
        }
        bias.fill(0.0);
        for (row, scores) in scores.chunks_mut(self.length).enumerate() {
            if let Some(view) = &self.bias {
                gather(buffers.floats(view.buffer), view.offset_of(first + row, 3), view.strides[3], bias, |x| x);
            }
            self.where_not_kept(buffers, first + row, scores, |_| 0.0);
            let masks = guard == SoftmaxGuard::Masked;
            for (score, &bias) in scores.iter_mut().zip(&*bias) {
                *score = if masks && bias == f32::NEG_INFINITY { bias } else { score.mul_add(scale, bias) };
            }
            if let Some(floor) = floor.map(f32::from_bits) {
                for score in &mut *scores {
                    *score = if *score < floor { floor } else { *score };
                }
            }
            match (largest(scores), guard) {
                (f32::NEG_INFINITY, SoftmaxGuard::Masked) => scores.fill(0.0),
                (largest, SoftmaxGuard::Nan) if !largest.is_finite() => scores.fill(0.0),
                (largest, _) => softmax(scores, largest),
            }
            if guard == SoftmaxGuard::Kept {
                self.where_not_kept(buffers, first + row, scores, |weight| 0.0 * weight);
            }
        }
    }

    #[inline(always)]
    fn where_not_kept(&self, buffers: &Buffers, query: usize, row: &mut [f32], change: impl Fn(f32) -> f32) {
        let Some(view) = &self.keep else { return };
        let (keep, start) = (buffers.bytes(view.buffer), view.offset_of(query, 3));
        for (key, x) in row.iter_mut().enumerate() {
            *x = if keep[advance(start, key, view.strides[3])] == 0 { change(*x) } else { *x };
        }
    }
}
