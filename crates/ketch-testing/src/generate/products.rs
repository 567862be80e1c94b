//! Steps that multiply matrices: linear layers, convolutions and attention.

use ketch_ir::{
    Binary, Compare, DType, Dim, KeyMask, Op, PadMode, Result, Scoring, Shape, SoftmaxGuard, Tail, TensorType, Unary,
    Value,
};

use super::elementwise::{activate, scale_and_shift};
use super::movement::pad_axes;
use super::{Builder, suits};

fn is_number(dtype: DType) -> bool {
    dtype != DType::Bool
}

/// Adds one product of `x`, or a few alike, each with weights, and perhaps a bias, an activation and a residual.
/// `shapes` gives those of the weights and the result, for a number of channels; each sum has `depth` terms.
fn layers(b: &mut Builder, x: Value, op: &Op, depth: &Dim, shapes: impl Fn(usize) -> [Shape; 2]) -> Result<Value> {
    let from = b.graph.dtype(x);
    let widens = from.is_integer() && from.bytes() == 1 && !b.one_in(4);
    let (weight_type, dtype) = if widens { (b.choose(&[DType::I8, DType::U8]), DType::I32) } else { (from, from) };
    let (activation, mut siblings) = (b.rng.usize(..if dtype.is_float() { 7 } else { 1 }), b.choose(&[1, 1, 1, 2, 3]));
    loop {
        let [weights, shape] = shapes(b.size());
        let (bound, constant) = (2.0 / (depth.hint().max(1) as f64).sqrt(), !b.one_in(5));
        let weights = b.random(weight_type, &weights, bound, constant)?;
        let mut y = b.graph.push(op.clone(), &[x, weights], TensorType::new(dtype, shape.clone()))?;
        y = scale_and_shift(b, y, if *op == Op::MatMul { shape.len() - 1 } else { 1 })?;
        if b.one_in(6) {
            let residual = b.operand(dtype, &shape)?;
            y = b.graph.binary(Binary::Add, y, residual)?;
        }
        y = activate(b, y, activation)?;
        siblings -= 1;
        if siblings == 0 {
            return Ok(y);
        }
        b.accept(y)?;
    }
}

pub fn matmul(b: &mut Builder) -> Result<Value> {
    let x = b.pick(&[2, 3, 3, 4], is_number)?;
    let shape = b.shape(x);
    let (last, k) = (shape.len() - 1, &shape[shape.len() - 1]);
    match b.rng.usize(..6) {
        0 => {
            // Two activations, the second perhaps broadcast over the batch.
            let stack = if b.rng.bool() { shape.clone() } else { shape.with(0, 1) };
            let n = if b.rng.bool() { shape[last - 1].clone() } else { b.dim() };
            let other = b.operand(b.graph.dtype(x), &stack.with(last - 1, n))?;
            let other = swap_last_axes(b, other)?;
            b.graph.matmul(x, other, b.graph.dtype(x))
        }
        1 => {
            let left = Shape(vec![b.size().into(), shape[last - 1].clone()]);
            let left = b.random(b.graph.dtype(x), &left, 0.25, true)?;
            b.graph.matmul(left, x, b.graph.dtype(x))
        }
        _ => layers(b, x, &Op::MatMul, k, |n| [Shape(vec![k.clone(), n.into()]), shape.with(last, n)]),
    }
}

fn swap_last_axes(b: &mut Builder, x: Value) -> Result<Value> {
    let rank = b.shape(x).len();
    b.graph.transpose(x, &(0..rank - 2).chain([rank - 1, rank - 2]).collect::<Vec<_>>())
}

/// An image, its number of channels and a number of groups that divides it.
fn image(b: &mut Builder) -> Result<(Value, usize, usize)> {
    let x = b.pick(&[3, 4, 4, 4, 4, 5], is_number)?;
    let channels = b.shape(x)[1].as_fixed().unwrap_or(0) as usize;
    suits(channels > 0)?;
    let divisor = b.choose(&(1..=channels).filter(|&groups| channels.is_multiple_of(groups)).collect::<Vec<_>>());
    Ok((x, channels, b.choose(&[1, 1, 1, channels, divisor])))
}

/// The output channels in each group, which stay few when the groups are many.
fn share(size: usize, groups: usize) -> usize {
    if groups == 1 { size } else { [1, 1, 2, size.min(8)][size % 4] }
}

fn joined(leading: [Dim; 2], spatial: impl IntoIterator<Item = impl Into<Dim>>) -> Shape {
    leading.into_iter().chain(spatial.into_iter().map(Into::into)).collect()
}

pub fn conv(b: &mut Builder) -> Result<Value> {
    let (mut x, channels, groups) = image(b)?;
    if b.one_in(6) {
        let mode = b.choose(&[PadMode::Constant, PadMode::Constant, PadMode::Reflect]);
        x = pad_axes(b, x, &(2..b.shape(x).len()).collect::<Vec<_>>(), mode)?;
    }
    let ((window, positions), images) = (b.window(x)?, b.shape(x)[0].clone());
    let depth = channels / groups * window.size.iter().product::<usize>();
    layers(b, x, &Op::Conv { window: window.clone(), groups }, &depth.into(), |size| {
        let outputs = Dim::from(share(size, groups) * groups);
        let weights = joined([outputs.clone(), (channels / groups).into()], window.size.clone());
        [weights, joined([images.clone(), outputs], &positions)]
    })
}

pub fn conv_transpose(b: &mut Builder) -> Result<Value> {
    let (x, channels, groups) = image(b)?;
    let ((window, _), shape) = (b.window(x)?, b.shape(x));
    let mut size = |axis: usize| {
        let reach = (&shape[axis + 2] - 1) * window.strides[axis] + (window.size[axis] - 1) * window.dilations[axis];
        reach - &window.before[axis] + b.rng.usize(..3)
    };
    let sizes: Vec<Dim> = (0..window.size.len()).map(&mut size).collect();
    let depth = channels / groups * window.size.iter().product::<usize>();
    layers(b, x, &Op::ConvTranspose { window: window.clone(), groups }, &depth.into(), |size| {
        let weights = joined([channels.into(), share(size, groups).into()], window.size.clone());
        [weights, joined([shape[0].clone(), (share(size, groups) * groups).into()], &sizes)]
    })
}

pub fn attention(b: &mut Builder) -> Result<Value> {
    let spelled_out = b.rng.bool();
    let q = b.pick(if spelled_out { &[3, 4, 4] } else { &[4] }, DType::is_float)?;
    let (shape, dtype) = (b.shape(q), b.graph.dtype(q));
    let (last, scale) = (shape.len() - 1, 1.0 / (shape[shape.len() - 1].hint().max(1) as f64).sqrt());
    let keys = if b.rng.bool() { shape[last - 1].clone() } else { b.dim() };
    let mut memory = shape.with(last - 1, &keys);
    if b.one_in(3) {
        let halved = shape[last - 2].exact_div(2).filter(|_| !spelled_out);
        memory[last - 2] = halved.unwrap_or(1.into());
    }
    let width = if b.one_in(4) { b.size().into() } else { shape[last].clone() };
    let (k, v) = (b.operand(dtype, &memory)?, b.operand(dtype, &memory.with(last, &width))?);
    let scores = shape.with(last, keys);
    if spelled_out {
        return spell_attention(b, [q, k, v], &scores, scale);
    }
    let mut inputs = vec![q, k, v];
    if !b.one_in(3) {
        let bias = bias(b, dtype, &scores)?;
        inputs.push(b.graph.broadcast(bias, &scores)?);
        if b.one_in(3) {
            let keep = b.broadcastable(DType::Bool, &scores)?;
            inputs.push(b.graph.broadcast(keep, &scores)?);
        }
    }
    let mut guard = b.choose(&[SoftmaxGuard::Masked, SoftmaxGuard::Masked, SoftmaxGuard::Nan, SoftmaxGuard::None]);
    let mask = if b.one_in(3) { key_mask(b) } else { None };
    if inputs.len() == 5 && mask.is_none() && b.rng.bool() {
        guard = SoftmaxGuard::Kept;
    }
    let cap = b.one_in(4).then_some(2f32.to_bits());
    let floor = b.choose(&[None, None, Some(-1f32), Some(-16384.0)]).filter(|_| guard != SoftmaxGuard::Masked);
    let scoring = Scoring { cap, floor: floor.map(f32::to_bits), ..Scoring::new(scale as f32, guard) };
    // The first query's key, and perhaps the lengths.
    for _ in 0..mask.map_or(0, |mask| 1 + usize::from(mask.tail.is_some())) {
        let (sequences, most) = (if b.rng.bool() { shape[0].clone() } else { 1.into() }, scores[last].hint());
        inputs.push(b.leaf(DType::I64, &Shape(vec![sequences]), false, |rng| rng.i64(0..=most) as f64)?);
    }
    b.graph.push_shaped(Op::Attention { scoring, mask }, &inputs, shape.with(last, width))
}

fn key_mask(b: &mut Builder) -> Option<KeyMask> {
    let (behind, ahead) = (b.choose(&[None, None, Some(0), Some(3)]), b.choose(&[None, Some(0), Some(0), Some(2)]));
    let mask = KeyMask::new(behind, ahead, b.choose(&[None, Some(Tail::Padding), Some(Tail::Unwritten)]))?;
    let (fill, replaces) = (b.choose(&[f32::NEG_INFINITY, f32::NEG_INFINITY, -16384.0]), b.one_in(3));
    // Added to a row's every score, so low a number would swallow bits that the reference keeps in float64.
    let fill = if fill.is_finite() && !replaces { -8.0 } else { fill };
    Some(KeyMask { fill: fill.to_bits(), replaces, ..mask })
}

/// Ordinary numbers, or a mask of zero and minus infinity that may hide whole rows.
fn bias(b: &mut Builder, dtype: DType, scores: &Shape) -> Result<Value> {
    if b.rng.bool() {
        return b.broadcastable(dtype, scores);
    }
    let zero = b.leaf(dtype, &Shape::default(), true, |_| 0.0)?;
    let mask = (b.broadcastable(DType::Bool, scores)?, b.one_in(4));
    masked(b, zero, mask, f64::NEG_INFINITY)
}

/// `fill` where the condition is `hides`.
fn masked(b: &mut Builder, x: Value, (condition, hides): (Value, bool), fill: f64) -> Result<Value> {
    let fill = b.graph.scalar_like(x, fill);
    if hides { b.graph.select(condition, fill, x) } else { b.graph.select(condition, x, fill) }
}

/// Attention as exporters write it.
fn spell_attention(b: &mut Builder, [q, k, v]: [Value; 3], shape: &Shape, scale: f64) -> Result<Value> {
    let dtype = b.graph.dtype(q);
    let [on_q, on_k, on_scores] =
        b.choose(&[[scale, 1.0, 1.0], [1.0, scale, 1.0], [scale.sqrt(), scale.sqrt(), 1.0], [1.0, 1.0, scale]]);
    let k = swap_last_axes(b, k)?;
    let (q, k) = (b.with_scalar(Binary::Mul, q, on_q)?, b.with_scalar(Binary::Mul, k, on_k)?);
    let mut scores = b.graph.matmul(q, k, dtype)?;
    scores = b.with_scalar(Binary::Div, scores, 1.0 / on_scores)?;
    if b.one_in(4) {
        let heads = Shape::of(&vec![1; shape.len()]).with(shape.len() - 3, &shape[shape.len() - 3]);
        let factors = b.leaf(dtype, &heads, true, |rng| rng.u8(1..=6) as f64 / 4.0)?;
        scores = b.graph.binary(Binary::Mul, scores, factors)?;
    }
    if b.one_in(4) {
        let tangents = b.graph.push_like(Op::Unary(Unary::Tanh), scores)?;
        scores = b.with_scalar(Binary::Mul, tangents, 2.0)?;
    }
    if b.rng.bool() {
        let bias = bias(b, dtype, shape)?;
        scores = b.graph.binary(Binary::Add, scores, bias)?;
    }
    let mut mask = None;
    if b.one_in(3) {
        let (condition, fill) = (b.broadcastable(DType::Bool, shape)?, b.choose(&[f64::NEG_INFINITY, -16384.0]));
        let hides = b.one_in(4);
        (scores, mask) = (masked(b, scores, (condition, hides), fill)?, Some((condition, hides)));
    }
    if b.one_in(6) {
        scores = b.with_scalar(Binary::Max, scores, -16384.0)?;
    }
    let mut weights = b.graph.push_like(Op::Softmax { axis: shape.len() - 1, log: false }, scores)?;
    if let Some(mask) = mask.filter(|_| b.rng.bool()) {
        weights = masked(b, weights, mask, 0.0)?;
    } else if b.rng.bool() {
        let (is_number, zero) = (b.graph.compare(Compare::Equal, weights, weights)?, b.graph.scalar_like(q, 0.0));
        weights = b.graph.select(is_number, weights, zero)?;
    }
    b.graph.matmul(weights, v, dtype)
}
