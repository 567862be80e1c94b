//! Turns products of dequantised tensors of at most 8 bits into products of their codes, whose sums are then scaled.

use ketch_ir::{Binary, DType, Graph, Op, Result, Shape, TensorType, Value};

use crate::matching::{Matching, is_half, require};
use crate::rewriter::{Rewriter, Rewritten};
use crate::rules::codes::{byte_type, packed};
use crate::rules::constants::Known;

/// The most terms whose products of two 9-bit differences surely fit an int32.
const DEEPEST: i64 = i32::MAX as i64 / (255 * 255);

/// `(s A) (t B) = s t (A B)`, if `s` is one number and `t` is one for each output channel.
///
/// It matches on the old graph, since in the new one dequantised weights are folded already.
pub fn product_of_codes(r: &mut Rewriter, old: &Graph, value: Value) -> Rewritten {
    let node = &old[value];
    require!(let (Op::MatMul | Op::Conv { .. }, &[a, b]) = (&node.op, &node.inputs[..]));
    require!(let (Some((a, s)), Some((b, t))) = (dequantized(r, old, a)?, dequantized(r, old, b)?));
    let (weights, rank) = (r.shape(b).clone(), node.ty.shape.len());
    let (channels, axis, depth) = match node.op {
        Op::MatMul => (weights.len() - 1, rank - 1, weights[weights.len() - 2].clone()),
        _ => (0, 1, weights[1..].iter().product()),
    };
    let (s, t) = (r.unbroadcast(s), r.unbroadcast(t));
    let count = r.shape(t).count();
    require!(r.shape(s).count() == 1 && count == r.shape(t)[channels]);
    let sums_type = match [a, b].map(|operand| r.dtype(operand).is_fp8()) {
        [false, false] if depth.less_than(DEEPEST + 1) => DType::I32,
        // Two activations stay floats, which attention can take.
        [true, true] if Known::find(r, b).is_some() => DType::F32,
        _ => return Ok(None),
    };
    let along = Shape::default().with_rank(rank).with(axis, count);
    let (s, t) = (r.reshape(s, &along.with(axis, 1))?, r.reshape(t, &along)?);
    let s = r.broadcast(s, &along)?;
    let scale = r.binary(Binary::Mul, s, t)?;
    let of_type = |dtype| TensorType::new(dtype, node.ty.shape.clone());
    let sums = r.emit(node.op.clone(), &[a, b], of_type(sums_type))?;
    let scaled = if sums_type == DType::F32 {
        let scale = r.broadcast(scale, &node.ty.shape)?;
        r.binary(Binary::Mul, sums, scale)?
    } else {
        let zero = r.filled(&of_type(sums_type), 0.0)?;
        r.emit(Op::Dequantize { blocks: None }, &[sums, zero, scale], of_type(DType::F32))?
    };
    r.emit(Op::Cast, &[scaled], node.ty.clone()).map(Some)
}

/// A value as int16 differences or as 8-bit floats, and their scale, both of its shape.
fn dequantized(r: &mut Rewriter, old: &Graph, value: Value) -> Result<Option<(Value, Value)>> {
    let (views, source) = behind_views(old, value);
    // A model in 16 bits narrows what it dequantises.
    let source = old.operands(source, &Op::Cast).filter(|_| is_half(old.dtype(source))).map_or(source, |[wide]| wide);
    require!(let Some(operands) = old.operands(source, &Op::Dequantize { blocks: None }));
    let ([codes, zero, scale], shape) = (operands.map(|operand| r.copy_of(operand)), old.shape(source));
    let factors = match r.dtype(codes).is_fp8() {
        true => Some(codes).filter(|_| r.scalar(zero) == Some(0.0)),
        false => differences(r, codes, zero)?,
    };
    require!(let Some(factors) = factors);
    let scale = r.broadcast(scale, shape)?;
    Ok(Some((viewed(r, old, &views, factors)?, viewed(r, old, &views, scale)?)))
}

/// Integer codes less their zero point, in int16.
fn differences(r: &mut Rewriter, codes: Value, zero: Value) -> Rewritten {
    require!(let Some(dtype) = byte_type(r.dtype(codes)));
    let shape = r.shape(codes).clone();
    // A zero point that the model leaves out has another type.
    let zero = match r.scalar(zero) {
        Some(0.0) => r.filled(&TensorType::new(dtype, shape.clone()), 0.0)?,
        _ if r.dtype(zero) == r.dtype(codes) => r.graph_mut().convert(zero, dtype)?,
        _ => return Ok(None),
    };
    let codes = packed(r, codes, None)?.map_or_else(|| r.graph_mut().convert(codes, dtype), Ok)?;
    r.emit(Op::Dequantize { blocks: None }, &[codes, zero], TensorType::new(DType::I16, shape)).map(Some)
}

/// A few views that lead to the value, the last one first, and what they start from.
fn behind_views(graph: &Graph, mut value: Value) -> (Vec<Value>, Value) {
    const LONGEST: usize = 8;
    let mut views = Vec::new();
    while graph[value].op.is_view() && views.len() < LONGEST {
        views.push(value);
        value = graph[value].inputs[0];
    }
    (views, value)
}

fn viewed(r: &mut Rewriter, old: &Graph, views: &[Value], x: Value) -> Result<Value> {
    views.iter().rev().try_fold(x, |x, &view| r.shaped(old[view].op.clone(), &[x], old.shape(view).clone()))
}
