//! Chooses each value's layout: row-major, with one axis moved innermost.
//!
//! For images that axis is the channels. No transposes are inserted, since kernels address by coordinates.

use std::collections::HashSet;

use ketch_ir::{Coordinate, Dim, Graph, Op, Value};

use super::{Fusion, enlarges};

/// The axes along which a value's elements are neighbours in memory.
#[derive(Clone, Copy)]
pub struct InnerAxes {
    /// In the value itself.
    pub inner: usize,
    /// In what it is computed from.
    pub natural: usize,
}

/// For each value, by index.
///
/// A stored value follows the wish of a GEMM or pool that reads it, and otherwise its operands.
pub fn inner_axes(graph: &Graph, fusion: &Fusion) -> Vec<InnerAxes> {
    let wishes = wishes(graph, fusion);
    let outputs: HashSet<_> = graph.outputs().iter().map(|output| output.1).collect();
    let mut axes: Vec<InnerAxes> = Vec::with_capacity(graph.len());
    for value in graph.values() {
        let (node, shape) = (&graph[value], graph.shape(value));
        let last = shape.iter().rposition(|size| *size != 1).unwrap_or(0);
        let is_port = outputs.contains(&value);
        let natural = match &node.op {
            Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Pool(..) => Some(1),
            Op::MatMul | Op::Attention { .. } | Op::Scatter(..) => None,
            Op::Gather(sources) => match sources.get(axes[node.inputs[0].index()].inner) {
                Some(&Coordinate::Axis(axis)) => Some(axis),
                _ => None,
            },
            Op::Transpose(order) => order.iter().position(|&axis| axis == axes[node.inputs[0].index()].inner),
            Op::Reshape => same_axis(graph.shape(node.inputs[0]), axes[node.inputs[0].index()].inner, shape),
            _ => {
                let alike = node.inputs.iter().filter(|&&input| graph.shape(input).len() == shape.len());
                let weight = |input: Value| (is_adaptable(graph, input), -graph.shape(input).count().hint());
                alike.min_by_key(|&&input| weight(input)).map(|input| axes[input.index()].inner)
            }
        };
        let wish = wishes[value.index()].filter(|_| fusion.stored[value.index()] && !node.inputs.is_empty());
        let usable = |axis: &usize| shape.get(*axis).is_some_and(|size| *size != 1);
        let natural = natural.filter(usable).unwrap_or(last);
        axes.push(InnerAxes { inner: if is_port { last } else { wish.filter(usable).unwrap_or(natural) }, natural });
    }
    axes
}

/// Whether the value is about as quick to read in any order.
fn is_adaptable(graph: &Graph, value: Value) -> bool {
    matches!(graph[value].op, Op::Constant(_) | Op::Broadcast)
}

fn wishes(graph: &Graph, fusion: &Fusion) -> Vec<Option<usize>> {
    let (mut wishes, mut is_in_output) = (vec![None; graph.len()], vec![false; graph.len()]);
    graph.outputs().iter().for_each(|output| is_in_output[output.1.index()] = true);
    for value in graph.values().rev() {
        let (node, rank) = (&graph[value], graph.shape(value).len());
        let inherited = wishes[value.index()].filter(|_| !fusion.stored[value.index()]);
        for (position, &input) in node.inputs.iter().enumerate() {
            let from = graph.shape(input);
            let wish = match (&node.op, position) {
                (Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Pool(..), 0) => Some(1),
                (Op::MatMul, 0) | (Op::Attention { .. }, 0..3) => Some(from.len() - 1),
                (Op::MatMul, _) => Some(from.len() - 2),
                (Op::Transpose(order), _) => inherited.map(|axis: usize| order[axis]),
                (Op::Reshape, _) => inherited.and_then(|axis| same_axis(&node.ty.shape, axis, from)),
                // The small side is the one to transpose.
                (Op::Gather(_), 0)
                    if is_in_output[value.index()]
                        && enlarges(graph, value, input)
                        && from.len() == rank
                        && matches!(graph[input].op, Op::Binary(_)) =>
                {
                    Some(rank - 1)
                }
                (Op::Gather(_), _) => None,
                _ => inherited.filter(|_| from.len() == rank),
            };
            is_in_output[input.index()] |=
                is_in_output[value.index()] && node.op.is_elementwise() && !fusion.stored[input.index()];
            wishes[input.index()] = wish.or(wishes[input.index()]);
        }
    }
    wishes
}

/// The axis of `to` that moves by one where `axis` of `from` does, when both hold the same elements.
fn same_axis(from: &[Dim], axis: usize, to: &[Dim]) -> Option<usize> {
    let step = |shape: &[Dim], axis: usize| shape.iter().skip(axis + 1).map(Dim::hint).product::<i64>();
    (0..to.len()).find(|&other| to[other] != 1 && step(to, other) == step(from, axis))
}

/// The axes from outermost to innermost.
pub fn axis_order(rank: usize, inner: usize) -> Vec<usize> {
    (0..rank).filter(|&axis| axis != inner).chain((inner < rank).then_some(inner)).collect()
}
