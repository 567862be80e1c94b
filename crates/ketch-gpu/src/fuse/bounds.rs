//! Finds the values that cannot be NaN, since they follow from integers by steps that stay far from overflow. Quantising those
//! needs no test for it.

use ketch_ir::{Binary, Graph, Op, Unary, Value};
use ketch_opt::Matching;

/// A constant with more elements is not looked through.
const MOST_ELEMENTS: usize = 1 << 16;
const LARGEST: f64 = 1e30;

/// For each value, by index. It does no work for a graph that quantises nothing.
pub fn are_finite(graph: &Graph) -> Vec<bool> {
    if !graph.values().any(|value| matches!(graph[value].op, Op::Quantize { .. })) {
        return vec![false; graph.len()];
    }
    let mut bounds: Vec<Option<f64>> = Vec::with_capacity(graph.len());
    for value in graph.values() {
        let bound = bound_of(graph, value, &|operand| bounds[graph[value].inputs[operand].index()]);
        bounds.push(bound.filter(|&bound| bound <= LARGEST));
    }
    bounds.iter().map(Option::is_some).collect()
}

/// The least and the greatest magnitude of a small constant, or of one that is broadcast.
fn magnitudes(graph: &Graph, value: Value) -> Option<(f64, f64)> {
    let all = graph.stored(value).filter(|tensor| tensor.len() <= MOST_ELEMENTS)?.computed().ok()?.to_f64().ok()?;
    all.iter()
        .try_fold((f64::MAX, 0f64), |(least, most), x| x.is_finite().then(|| (least.min(x.abs()), most.max(x.abs()))))
}

/// A bound on a value's magnitude, from those of its operands.
fn bound_of(graph: &Graph, value: Value, of: &dyn Fn(usize) -> Option<f64>) -> Option<f64> {
    let node = &graph[value];
    let greatest =
        |first: usize| (first..node.inputs.len()).try_fold(0f64, |most, operand| Some(most.max(of(operand)?)));
    match node.op {
        _ if node.ty.dtype.is_narrow() => None,
        _ if !node.ty.dtype.is_float() => Some(2f64.powi(8 * node.ty.dtype.bytes() as i32)),
        // It may round to infinity.
        _ if node.ty.dtype.bytes() < 4 => None,
        Op::Constant(_) => Some(magnitudes(graph, value)?.1),
        Op::Dequantize { .. } => Some((of(0)? + of(1)?) * of(2)?),
        Op::Binary(Binary::Add | Binary::Sub) => Some(of(0)? + of(1)?),
        Op::Binary(Binary::Mul) => Some(of(0)? * of(1)?),
        Op::Binary(Binary::Div) => Some(of(0)? / magnitudes(graph, node.inputs[1])?.0),
        Op::Binary(Binary::Max | Binary::Min) => greatest(0),
        Op::Select => greatest(1),
        Op::Unary(Unary::Sigmoid | Unary::Tanh | Unary::Erf) => of(0).map(|_| 1.0),
        Op::Cast | Op::Unary(Unary::Neg | Unary::Abs) | Op::Gather(_) => of(0),
        ref op if op.only_moves() => greatest(0),
        _ => None,
    }
}
