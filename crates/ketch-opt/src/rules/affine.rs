//! Folds the constant scales and shifts that follow a product, such as a batch norm, into its weights and one bias.
//!
//! This changes rounding, so it is done only after products whose sums have no fixed order anyway, and only where the
//! result decides nothing. Constants of 16 bits are left alone, since combining them would round them again.

use ketch_ir::{Binary, DType, Derivation, Graph, Node, Op, Result, Shape, Tensor, Unary, Value, slices};

use super::constants::{Known, all_elements};
use crate::Exactness;
use crate::matching::{FLOAT16_NORMAL, Matching, fixed_count, is_half, require};
use crate::rewriter::{Rewriter, Rewritten};

/// Larger constants are masks or tricks of rounding, and smaller ones might vanish when they are combined.
fn is_tame(graph: &Graph, constant: Value) -> bool {
    all_elements(graph, constant, |value| value == 0.0 || (1e-15..=65536.0).contains(&value.abs()))
}

/// `x` and `c`, if the node is `x op c` with a constant for each channel, and `x` is `p`, `p * s`, `p + t` or
/// `p * s + t` for a product `p`.
fn after_product(r: &Rewriter, node: &Node, binary: Binary) -> Option<[Value; 2]> {
    (node.op == Op::Binary(binary) && node.ty.dtype.is_float() && !is_half(node.ty.dtype)).then_some(())?;
    let (x, c) = (node.inputs[0], node.inputs[1]);
    let (mut product, mut constants) = (x, vec![c]);
    for step in [Binary::Add, Binary::Mul] {
        if let Some([operand, constant]) = r.as_binary(product, step) {
            product = operand;
            constants.push(constant);
        }
    }
    let axis = r.channel_axis(product)?;
    let suits = constants.iter().all(|&c| r.per_channel(c, axis).is_some() && is_tame(r, c));
    (suits && r.present_value(Exactness::may_approximate)).then_some([x, c])
}

/// x - t = x + (-t) and x / s = x * (1 / s)
pub fn as_scale_or_shift(r: &mut Rewriter, node: &Node) -> Rewritten {
    if let Some([x, shift]) = after_product(r, node, Binary::Sub) {
        let negated = r.emit(Op::Unary(Unary::Neg), &[shift], node.ty.clone())?;
        return r.binary(Binary::Add, x, negated).map(Some);
    }
    require!(let Some([x, divisor]) = after_product(r, node, Binary::Div));
    let one = r.filled(&node.ty, 1.0)?;
    let reciprocal = r.binary(Binary::Div, one, divisor)?;
    require!(is_tame(r, reciprocal));
    r.binary(Binary::Mul, x, reciprocal).map(Some)
}

/// (x + t) + u = x + (t + u)
pub fn shift(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(let Some([shifted, u]) = after_product(r, node, Binary::Add));
    require!(let (false, Some([x, t])) = (r.is_shared(shifted), r.as_binary(shifted, Binary::Add)));
    let sum = r.binary(Binary::Add, t, u)?;
    r.binary(Binary::Add, x, sum).map(Some)
}

/// (x + t) * s = x * s + t * s, (x * u) * s = x * (u * s) and product(x, w) * s = product(x, w * s)
pub fn scale(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(let Some([operand, s]) = after_product(r, node, Binary::Mul));
    require!(!r.is_shared(operand));
    let inner = r[operand].clone();
    let (x, constant) = (inner.inputs[0], inner.inputs[1]);
    match inner.op {
        Op::Binary(binary) => {
            let scaled = r.binary(Binary::Mul, constant, s)?;
            let x = if binary == Binary::Add { r.binary(Binary::Mul, x, s)? } else { x };
            r.binary(binary, x, scaled).map(Some)
        }
        _ => {
            let is_plain = |weights: &Tensor| {
                weights.dtype().is_float() && !weights.derivation().is_some_and(Derivation::is_encoded)
            };
            require!(r.as_constant(constant).is_some_and(is_plain) && fixed_count(r.shape(constant)) != Some(0));
            r.with_origin(&inner.origin, |r| {
                let weights = scale_weights(r, &inner.op, constant, r.unbroadcast(s))?;
                require!(keeps_range(r, constant, weights)?);
                r.with_inputs(&inner, &[x, weights]).map(Some)
            })
        }
    }
}

/// Whether float16 holds each scaled weight about as well as it held the old one. A GPU may store weights so.
fn keeps_range(graph: &Graph, old: Value, scaled: Value) -> Result<bool> {
    /// A weight below the normal range may lose two more bits.
    const LEAST_SCALE: f32 = 0.25;
    let (Some(old), Some(scaled)) = (graph.as_constant(old), Known::find(graph, scaled)) else { return Ok(false) };
    if old.dtype() == DType::F64 {
        return Ok(true);
    }
    let keeps = |(old, new): (&f32, &f32)| {
        FLOAT16_NORMAL.contains(&new.abs().into())
            || (LEAST_SCALE * old.abs()..=old.abs().max(1.0)).contains(&new.abs())
    };
    let scaled = scaled.expand()?;
    for ranges in slices(old.shape(), 1 << 16) {
        if !old.slice(&ranges)?.elements::<f32>()?.iter().zip(scaled.slice(&ranges)?.elements::<f32>()?).all(keeps) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Multiplies the weights of each output channel by its scale.
fn scale_weights(r: &mut Rewriter, product: &Op, weights: Value, scales: Value) -> Result<Value> {
    let shape = r.shape(weights).clone();
    let (groups, axis) = match *product {
        Op::Conv { .. } => (1, 0),
        Op::ConvTranspose { groups, .. } => (groups, 1),
        _ => (1, shape.len() - 1),
    };
    // No axes are merged, so that a slice of the scaled weights needs only that slice of the old ones.
    let mut grouped = shape.with(0, shape[0].floor_div(groups));
    grouped.insert(0, groups.into());
    let ones = Shape::of(&vec![1; grouped.len()]);
    let by_channel = ones.with(0, groups).with(axis + 1, &shape[axis]);
    let scales = r.reshape(scales, if r.shape(scales).count() == 1 { &ones } else { &by_channel })?;
    let (weights, scales) = (r.reshape(weights, &grouped)?, r.broadcast(scales, &grouped)?);
    let scaled = r.binary(Binary::Mul, weights, scales)?;
    r.reshape(scaled, &shape)
}
