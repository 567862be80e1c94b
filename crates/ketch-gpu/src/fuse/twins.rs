//! Finds the products of a vector and a matrix that one kernel can sum side by side.

use std::collections::HashSet;

use ketch_ir::{Graph, Op, Value};

/// Each takes registers for its own operands.
pub const MOST_TWINS: usize = 3;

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
pub fn is_vector_product(graph: &Graph, value: Value) -> bool {
    let node = &graph[value];
    let (Op::MatMul, &[_, right], [rows @ .., _]) = (&node.op, &node.inputs[..], &node.ty.shape[..]) else {
        return false;
    };
    let repeats_a_column = || graph[right].op == Op::Broadcast && graph.shape(graph[right].inputs[0])[1] == 1;
    node.ty.dtype.is_float()
        && rows.iter().all(|size| *size == 1)
        && graph.shape(right).len() == 2
        && (repeats_a_column() || is_weights(graph, right))
}

/// Whether two such products have the same sizes.
pub fn are_alike(graph: &Graph, a: Value, b: Value) -> bool {
    graph[a].ty == graph[b].ty && graph.shape(graph[a].inputs[1]) == graph.shape(graph[b].inputs[1])
}
