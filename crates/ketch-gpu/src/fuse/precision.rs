//! Chooses which float32 values are stored in 16 bits. Arithmetic inside a kernel is always float32.
//!
//! Narrow storage pays on the way from one product to the next, and is risky for masks, sums and coordinates.
//! Those arise before the first product, after the last, and around reductions, so values there stay wide.
//! A single vector times weights counts as a reduction, since its few elements are not worth rounding.

use ketch_ir::{DType, Graph, Op};

use super::twins::is_vector_product;
use super::{is_anchor, is_product};

/// For each value, by index, the type that it has if it is stored.
pub fn storage_types(graph: &Graph, narrow: Option<DType>) -> Vec<DType> {
    let mut follows_product = vec![false; graph.len()];
    for value in graph.values() {
        let node = &graph[value];
        let is_statistic = matches!(node.op, Op::Reduce(..) | Op::Scan(..)) || is_vector_product(graph, value);
        let inherits = node.inputs.iter().any(|input| follows_product[input.index()]);
        follows_product[value.index()] = !is_statistic && (is_product(&node.op) || inherits);
    }

    let mut needs = vec![Needs::default(); graph.len()];
    for value in graph.values().rev() {
        let (node, own) = (&graph[value], needs[value.index()]);
        let only_moves = node.op.is_view() || matches!(node.op, Op::Concat(_) | Op::Pad { .. });
        for (position, input) in node.inputs.iter().enumerate() {
            let is_mask = matches!(node.op, Op::Attention { .. }) && position == 3;
            let is_operand = is_product(&node.op) && !is_mask;
            let wants_range =
                is_mask || (is_anchor(&node.op) && !matches!(node.op, Op::Normalize { .. } | Op::Pool(..)));
            let needs = &mut needs[input.index()];
            needs.is_multiplied |=
                (is_operand && !is_vector_product(graph, value)) || (only_moves && own.is_multiplied);
            needs.leads_to_product |= is_operand || (!wants_range && own.leads_to_product);
        }
    }

    let is_narrow =
        |index: usize| needs[index].is_multiplied || (follows_product[index] && needs[index].leads_to_product);
    let storage = |value| match graph.dtype(value) {
        DType::F32 if is_narrow(value.index()) => narrow.unwrap_or(DType::F32),
        declared => declared,
    };
    graph.values().map(storage).collect()
}

#[derive(Clone, Copy, Default)]
struct Needs {
    /// A product reads the elements as they are, and would round them anyway.
    is_multiplied: bool,
    /// A product depends on the value, with no reduction or softmax between.
    leads_to_product: bool,
}
