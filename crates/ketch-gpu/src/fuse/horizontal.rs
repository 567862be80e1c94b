//! Horizontal fusion: finds the *siblings*, small independent anchors that one kernel can do side by side. They are
//! GEMVs, a few rows times 4-bit weights, or appends to KV caches.

use std::collections::HashSet;

use ketch_ir::{Combine, Coordinate, Graph, Op, Value};

use crate::codes::Codes;
use crate::cost::few_rows::ALWAYS_FEW;
use crate::gemm_shape::GemmShape;

/// Each takes registers for its own operands.
pub const MOST_SIBLINGS: usize = 3;

/// Whether the value is computed from constants alone, in a few steps.
pub fn is_weights(graph: &Graph, value: Value) -> bool {
    const MOST_NODES: usize = 128;
    let (mut pending, mut seen) = (vec![value], HashSet::new());
    for _ in 0..MOST_NODES {
        let Some(node) = pending.pop().map(|value| &graph[value]) else { return true };
        if matches!(node.op, Op::Input(_)) || super::is_anchor(&node.op) {
            return false;
        }
        pending.extend(node.inputs.iter().filter(|&&input| seen.insert(input)));
    }
    false
}

/// Whether the node is one row times a matrix that is as quick to read down its columns as across them.
pub fn is_gemv(graph: &Graph, value: Value) -> bool {
    let node = &graph[value];
    let (Op::MatMul, &[_, b], [rows @ .., _]) = (&node.op, &node.inputs[..], &node.ty.shape[..]) else {
        return false;
    };
    node.ty.dtype.is_float()
        && rows.iter().all(|size| *size == 1)
        && graph.shape(b).len() == 2
        && (repeats_a_column(graph, b) || is_weights(graph, b))
}

/// Whether the node is a product whose kernel can take several matrices.
pub fn takes_siblings(graph: &Graph, value: Value) -> bool {
    let rows = || GemmShape::of(graph, value).m.hint() as usize;
    is_gemv(graph, value) || (Codes::of(graph, value).is_some() && rows() <= ALWAYS_FEW)
}

fn repeats_a_column(graph: &Graph, matrix: Value) -> bool {
    graph[matrix].op == Op::Broadcast && graph.shape(graph[matrix].inputs[0])[1] == 1
}

/// Whether alike anchors can share a kernel. That for 4-bit weights takes one operand, and beside those only a sum of squares.
pub fn suit_one_kernel(graph: &Graph, anchors: &[Value]) -> bool {
    let (packed, others): (Vec<Value>, Vec<Value>) =
        anchors.iter().partition(|&&anchor| Codes::of(graph, anchor).is_some());
    let match_up = |&[a, b]: &[Value; 2]| {
        let formats = Codes::of(graph, a).zip(Codes::of(graph, b));
        graph[a].inputs[0] == graph[b].inputs[0] && formats.is_some_and(|(a, b)| a.has_format_of(b))
    };
    let are_squares =
        || others.len() <= 1 && others.iter().all(|&other| repeats_a_column(graph, graph[other].inputs[1]));
    packed.is_empty() || (packed.array_windows().all(match_up) && are_squares())
}

/// The axis along which the node replaces one slice of its data, as a step does in a cache.
pub fn appended_axis(graph: &Graph, value: Value) -> Option<usize> {
    let node = &graph[value];
    let (Op::Scatter(sources, Combine::Replace), &[_, slice, _]) = (&node.op, &node.inputs[..]) else { return None };
    let axis = sources.iter().position(|&source| source == Coordinate::Index(0))?;
    let is_in_order = (0..sources.len()).all(|other| other == axis || sources[other] == Coordinate::Axis(other));
    (is_in_order && *graph.shape(slice) == node.ty.shape.with(axis, 1)).then_some(axis)
}

/// Whether two such anchors do the same, with the same sizes.
pub fn are_alike(graph: &Graph, a: Value, b: Value) -> bool {
    let [a, b] = [a, b].map(|value| (&graph[value].op, &graph[value].ty, graph.shape(graph[value].inputs[1])));
    a == b
}
