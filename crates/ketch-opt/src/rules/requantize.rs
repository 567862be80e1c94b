//! Keeps quantised activations as codes through the nodes that only choose among their elements.

use ketch_ir::{DType, Graph, Node, Op, Pool, Shape, TensorType, Value};

use crate::matching::{Matching, require};
use crate::rewriter::{Rewriter, Rewritten};

/// Within these, neither a code times its scale nor that over the scale leaves float32's normal range.
const SCALES: std::ops::Range<f64> = 1e-30..1e30;
/// How many nodes may lie between dequantising and quantising.
const MOST_MOVES: usize = 6;
/// A slice or a gather must keep this share of its operand, all of which is then quantised.
const LEAST_SHARE: f64 = 0.25;

/// The zero point and the scale, if a node quantises or dequantises a whole tensor of bytes with one of each.
fn parameters(graph: &Graph, node: &Node) -> Option<[f64; 2]> {
    let &[x, zero, scale] = &node.inputs[..] else { return None };
    let types = [graph.dtype(x), node.ty.dtype];
    let suits = node.op.is_unblocked_quantization() && types.contains(&DType::F32);
    let (zero, scale) = suits.then(|| graph.scalar(zero).zip(graph.scalar(scale)))??;
    // An infinite code would come back finite.
    let comes_back = |codes: &DType| match codes {
        DType::F8E4M3Fn | DType::F8E4M3Fnuz => zero == 0.0,
        _ => matches!(codes, DType::I8 | DType::U8),
    };
    (types.iter().any(comes_back) && SCALES.contains(&scale)).then_some([zero, scale])
}

/// quantize(dequantize(codes)) = codes, if both have the same parameters.
pub fn round_trip(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(let (Op::Quantize { .. }, Some(own)) = (&node.op, parameters(r, node)));
    let inner = &r[node.inputs[0]];
    require!(matches!(inner.op, Op::Dequantize { .. }) && parameters(r, inner) == Some(own));
    Ok(Some(inner.inputs[0]).filter(|&codes| r.dtype(codes) == node.ty.dtype))
}

/// How many of a node's first operands its elements are chosen from. A maximum counts, since quantising keeps their order.
fn chosen_from(graph: &Graph, node: &Node) -> usize {
    let keeps_most =
        || node.ty.shape.count().hint() as f64 >= LEAST_SHARE * graph.shape(node.inputs[0]).count().hint() as f64;
    match node.op {
        Op::Reshape | Op::Transpose(_) | Op::Broadcast | Op::Pool(Pool::Max, _) => 1,
        Op::Slice { .. } | Op::Gather(_) => keeps_most().into(),
        Op::Concat(_) => node.inputs.len(),
        _ => 0,
    }
}

/// `budget` counts the nodes that may still be looked at.
fn comes_from_codes(graph: &Graph, value: Value, moves: usize, budget: &mut usize) -> bool {
    let node = &graph[value];
    if matches!(node.op, Op::Dequantize { .. }) {
        return parameters(graph, node).is_some();
    }
    let sources = &node.inputs[..chosen_from(graph, node)];
    *budget = budget.saturating_sub(sources.len());
    moves > 0
        && *budget > 0
        && !sources.is_empty()
        && sources.iter().all(|&source| comes_from_codes(graph, source, moves - 1, budget))
}

/// quantize(move(x)) = move(quantize(x)), if `x` was codes. Whatever makes those then requantises them, if need be.
pub fn before_moves(r: &mut Rewriter, node: &Node) -> Rewritten {
    const MOST_NODES: usize = 64;
    require!(matches!(node.op, Op::Quantize { .. }) && parameters(r, node).is_some());
    let moved = r[node.inputs[0]].clone();
    let (count, mut inputs) = (chosen_from(r, &moved), moved.inputs.clone());
    // No primitive compares 8-bit floats.
    require!(node.ty.dtype.is_integer() || !matches!(moved.op, Op::Pool(..)));
    require!(count > 0 && comes_from_codes(r, node.inputs[0], MOST_MOVES, &mut { MOST_NODES }));
    for source in &mut inputs[..count] {
        let ty = TensorType::new(node.ty.dtype, r.shape(*source).clone());
        let ones = Shape::default().with_rank(ty.shape.len());
        let (zero, scale) = (r.reshape(node.inputs[1], &ones)?, r.reshape(node.inputs[2], &ones)?);
        *source = r.emit(node.op.clone(), &[*source, zero, scale], ty)?;
    }
    r.with_origin(&moved.origin, |r| r.emit(moved.op.clone(), &inputs, node.ty.clone())).map(Some)
}

/// requantize(slice(codes)) = slice(requantize(codes)), if those are computed. Their kernel then does that too, and slices that
/// are concatenated again become one.
pub fn before_slices(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(matches!(node.op, Op::Quantize { .. }) && parameters(r, node).is_some());
    let numbers = r[node.inputs[0]].clone();
    require!(matches!(numbers.op, Op::Dequantize { .. }) && parameters(r, &numbers).is_some());
    let slice = r[numbers.inputs[0]].clone();
    require!(matches!(slice.op, Op::Slice { .. }) && chosen_from(r, &slice) > 0);
    require!(matches!(r[slice.inputs[0]].op, Op::Quantize { .. }));
    let mut whole = slice.inputs[0];
    for step in [&numbers, node] {
        let ty = TensorType::new(step.ty.dtype, r.shape(whole).clone());
        whole =
            r.with_origin(&step.origin, |r| r.emit(step.op.clone(), &[whole, step.inputs[1], step.inputs[2]], ty))?;
    }
    r.with_origin(&slice.origin, |r| r.emit(slice.op.clone(), &[whole], node.ty.clone())).map(Some)
}
