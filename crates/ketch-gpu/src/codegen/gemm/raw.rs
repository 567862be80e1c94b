//! Finds the raw tensor that an operand is computed from, so that the main loop can copy that and transform it in registers.

use std::collections::HashSet;

use ketch_ir::{DType, Op, Value};

use super::{Gemm, Side};
use crate::codegen::{Codegen, vector_width};
use crate::cost::gemm_tile::Transform;
use crate::emit::Piece;
use crate::fuse::is_elementwise;
use crate::index::Index;
use crate::index::views::operand_coordinates;
use crate::weights::chunk_of;

/// A transform loads its other operands word by word, so the raw tensor must be this many times as large as each.
const LEAST_RATIO: i64 = 8;
/// A row of a K tile is from a quarter to twice as wide as the elements that it becomes.
const ROW_BYTES: std::ops::RangeInclusive<usize> = 32..=256;
/// Bounds the search, which follows every path.
const MOST_NODES: usize = 256;

/// A value in memory, and the views that lead to it from an operand.
#[derive(Clone)]
pub struct Leaf {
    pub value: Value,
    views: Vec<Value>,
}

/// The tensor that is copied in an operand's place.
#[derive(Clone)]
pub struct Raw {
    pub leaf: Leaf,
    /// Where each chunk of it lies.
    pub pieces: Vec<Piece>,
    /// The neighbours along K that each of its elements serves: two, for bytes of 4-bit codes.
    pub repeats: usize,
    pub cost: Transform,
}

impl Raw {
    pub fn storage(&self) -> DType {
        self.pieces[0].location.dtype
    }
}

impl Leaf {
    /// Its coordinates, for these of the operand.
    pub fn coordinates(&self, gemm: &Gemm<'_>, at: &[Index]) -> Vec<Index> {
        self.views.iter().fold(at.to_vec(), |at, &view| operand_coordinates(gemm.graph, view, &at))
    }
}

impl Codegen<'_> {
    /// The one large tensor that an operand is an elementwise function of, if whole chunks of that lie along K.
    pub(super) fn raw(&mut self, gemm: &Gemm<'_>, side: Side, element: DType) -> Option<Raw> {
        let (graph, operand) = (self.graph, gemm.operand(side).0);
        let count = |leaf: &Leaf| graph.shape(leaf.value).count().hint();
        let mut others = self.leaves(operand)?;
        others.sort_by_key(count);
        let leaf = others.pop()?;
        if others.last().is_some_and(|other| count(other) * LEAST_RATIO > count(&leaf)) {
            return None;
        }
        let stored = self.memory.locate(leaf.value, &vec![Index::from(0); graph.shape(leaf.value).len()]);
        let storage = match stored {
            Some(location) => location.dtype,
            None if graph.as_constant(leaf.value).is_some() => graph.dtype(leaf.value),
            None => self.memory.storage_type(leaf.value),
        };
        // A word of a fragment of floats is one element, and a lane loads no less than a word.
        if element == DType::F32 && storage.bytes() != 4 {
            return None;
        }
        let (pieces, repeats) = [1, 2].into_iter().find_map(|repeats| {
            let width = chunk_of(storage) * repeats;
            let fits =
                ROW_BYTES.contains(&row_bytes(storage, repeats, element)) && (repeats == 1 || storage.bytes() == 1);
            let (at, inside) =
                (fits && vector_width(&gemm.k_run(), width) == width).then(|| gemm.vector_at(side, width))?;
            Some((
                self.kernel(&[]).raw_chunks(leaf.value, &leaf.coordinates(gemm, &at), &inside, storage, repeats)?,
                repeats,
            ))
        })?;

        // A lane keeps what it has loaded for a K tile: little if that depends only on the line, and most if on K too.
        let lines = if side == Side::A { &gemm.m } else { &gemm.n };
        let registers = |other: &Leaf| match count(other) {
            count if count == gemm.k.hint() => 16,
            count if count == lines.hint() => 4,
            _ => 32,
        };
        let cost = Transform {
            row_bytes: row_bytes(storage, repeats, element),
            element_bytes: element.bytes(),
            instructions: self.memory.fusion.costs[operand.index()] + if gemm.taps() == 1 { 1 } else { 4 },
            registers: others.iter().map(registers).sum(),
        };
        Some(Raw { leaf, pieces, repeats, cost })
    }

    /// What fused code for a value loads, if it gets there by views and elementwise nodes alone.
    fn leaves(&self, operand: Value) -> Option<Vec<Leaf>> {
        let (mut leaves, mut seen) = (Vec::new(), HashSet::new());
        let mut pending = vec![Leaf { value: operand, views: Vec::new() }];
        while let Some(Leaf { value, views }) = pending.pop() {
            let node = &self.graph[value];
            if !seen.insert((value, views.clone())) || node.ty.shape.count() == 1 {
                continue;
            }
            match node.op {
                _ if seen.len() > MOST_NODES => return None,
                _ if self.memory.fusion.stored[value.index()] => leaves.push(Leaf { value, views }),
                Op::Constant(_) | Op::Concat(_) | Op::Pad { .. } => leaves.push(Leaf { value, views }),
                Op::Iota => {}
                ref op if op.is_view() => {
                    pending.push(Leaf { value: node.inputs[0], views: [views, vec![value]].concat() })
                }
                ref op if is_elementwise(op) => {
                    pending.extend(node.inputs.iter().map(|&value| Leaf { value, views: views.clone() }));
                }
                _ => return None,
            }
        }
        Some(leaves)
    }
}

/// The raw bytes that become a K tile's 128 bytes of a line.
fn row_bytes(storage: DType, repeats: usize, element: DType) -> usize {
    crate::weights::K_TILE_ROW_BYTES / element.bytes() * storage.bytes() / repeats
}
