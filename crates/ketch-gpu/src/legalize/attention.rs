//! Attention that neither of its kernels takes, or takes well, as it is.

use ketch_ir::{Binary, Compare, DType, Graph, Op, PadMode, Result, Scoring, SoftmaxGuard, Unary, Value};

use crate::codegen::attention::{flash, simt};
use crate::cost::attention::AttentionSizes;
use crate::settings::Settings;

/// Up to this size, a value's sums leave a warp enough registers for any tile.
const NARROW_VALUE: usize = 128;
/// They take 64 MiB. With more, memory would grow with the square of a sequence's length.
const MOST_STORED_SCORES: i64 = 1 << 24;
/// The cost model leaves out the keys that flash attention skips, and that its halves run side by side.
const LEAST_GAIN_APART: f64 = 1.5;

/// What to compute in its place, if anything.
pub fn replacement(
    graph: &mut Graph,
    inputs: &[Value],
    scoring: Scoring,
    settings: &Settings,
) -> Result<Option<Value>> {
    if simt::suits(graph, inputs, settings) {
        return Ok(None);
    }
    if flash::has_kernel(graph, inputs, settings) {
        return for_wide_heads(graph, inputs, scoring, settings);
    }
    let mut padded = inputs.to_vec();
    for operand in &mut padded[..3] {
        *operand = in_whole_chunks(graph, *operand)?;
    }
    if !flash::has_kernel(graph, &padded, settings) {
        return as_gemms(graph, inputs, scoring).map(Some);
    }
    let result = attend(graph, &padded, scoring)?;
    graph.slice(result, 3, 0.into(), 1, graph.shape(inputs[2])[3].clone()).map(Some)
}

fn attend(graph: &mut Graph, inputs: &[Value], scoring: Scoring) -> Result<Value> {
    let shape = graph.shape(inputs[0]).with(3, &graph.shape(inputs[2])[3]);
    graph.push_shaped(Op::Attention { scoring, mask: None }, inputs, shape)
}

/// A wide head leaves few tiles that fit. Its values may then go in halves, so that the scores are worked out twice but by
/// better tiles. Or a few megabytes of scores may go through memory.
fn for_wide_heads(graph: &mut Graph, inputs: &[Value], scoring: Scoring, settings: &Settings) -> Result<Option<Value>> {
    let (sizes, methods) = (AttentionSizes::of(graph, inputs), flash::methods(graph, inputs, settings));
    let (size, half) = (sizes.value_size, sizes.value_size.div_ceil(2).next_multiple_of(flash::CHUNK as usize));
    if size <= NARROW_VALUE {
        return Ok(None);
    }
    let whole = sizes.microseconds(settings, methods);
    let in_halves = 2.0 * AttentionSizes { value_size: half, ..sizes.clone() }.microseconds(settings, methods);
    if LEAST_GAIN_APART * sizes.microseconds_apart(settings, methods) < whole.min(in_halves)
        && (&sizes.heads * &sizes.queries * &sizes.keys).less_than(MOST_STORED_SCORES + 1)
    {
        return as_gemms(graph, inputs, scoring).map(Some);
    } else if whole <= in_halves {
        return Ok(None);
    }
    let mut results = Vec::new();
    for (start, length) in [(0, half), (half, size - half)] {
        let values = graph.slice(inputs[2], 3, start.into(), 1, length.into())?;
        results.push(attend(graph, &[&inputs[..2], &[values], &inputs[3..]].concat(), scoring)?);
    }
    graph.concat(&results, 3).map(Some)
}

/// Queries and keys of no elements have dot products of zero, so the bias alone weighs the values.
pub fn without_empty_heads(graph: &mut Graph, inputs: &[Value], scoring: Scoring) -> Result<Value> {
    let mut inputs = inputs.to_vec();
    for heads in &mut inputs[..2] {
        let zero = graph.scalar_like(*heads, 0.0);
        *heads = graph.broadcast(zero, &graph.shape(*heads).with(3, 1))?;
    }
    as_gemms(graph, &inputs, scoring)
}

/// With zeros after each head, which add nothing to a dot product.
fn in_whole_chunks(graph: &mut Graph, heads: Value) -> Result<Value> {
    let shape = graph.shape(heads).clone();
    let Some(size) = shape[3].as_fixed().filter(|size| size % flash::CHUNK != 0) else { return Ok(heads) };
    let (pad, zero) = (Op::Pad { before: vec![0.into(); 4], mode: PadMode::Constant }, graph.scalar_like(heads, 0.0));
    graph.push_shaped(pad, &[heads, zero], shape.with(3, size + flash::CHUNK - size % flash::CHUNK))
}

/// Two GEMMs around a softmax.
fn as_gemms(graph: &mut Graph, inputs: &[Value], Scoring { scale, cap, floor, guard }: Scoring) -> Result<Value> {
    let (dtype, queries, keys) =
        (graph.dtype(inputs[0]), graph.shape(inputs[0]).clone(), graph.shape(inputs[1]).clone());
    // The queries of all heads that share their keys are one matrix.
    let in_groups = queries.with(1, &keys[1]).with(2, &queries[2] * queries[1].floor_div(&keys[1]));
    let (rows, columns) = (graph.reshape(inputs[0], in_groups.clone())?, graph.transpose(inputs[1], &[0, 1, 3, 2])?);
    let products = graph.matmul(rows, columns, dtype)?;
    let products = graph.reshape(products, queries.with(3, &keys[2]))?;
    // Scores in 16 bits could overflow, or swallow a mask.
    let wide = if dtype == DType::F64 { dtype } else { DType::F32 };
    let products = graph.cast(products, wide)?;
    let with_number = |graph: &mut Graph, binary: Binary, x: Value, bits: u32| {
        let number = graph.scalar_like(x, f32::from_bits(bits).into());
        graph.binary(binary, x, number)
    };
    let mut scores = with_number(graph, Binary::Mul, products, scale)?;
    if let Some(cap) = cap {
        let tangents = graph.push_like(Op::Unary(Unary::Tanh), scores)?;
        scores = with_number(graph, Binary::Mul, tangents, cap)?;
    }
    let zero = graph.scalar_like(scores, 0.0);
    if let Some(&keep) = inputs.get(4) {
        scores = graph.select(keep, scores, zero)?;
    }
    let mut is_masked = None;
    if let Some(&bias) = inputs.get(3) {
        let bias = graph.cast(bias, wide)?;
        if guard == SoftmaxGuard::Masked {
            let minus_infinity = graph.scalar_like(scores, f64::NEG_INFINITY);
            let masked = graph.compare(Compare::Equal, bias, minus_infinity)?;
            (scores, is_masked) = (graph.select(masked, zero, scores)?, Some(masked));
        }
        scores = graph.binary(Binary::Add, scores, bias)?;
    }
    if let Some(floor) = floor {
        scores = with_number(graph, Binary::Max, scores, floor)?;
    }
    let mut weights = graph.push_like(Op::Softmax { axis: 3, log: false }, scores)?;
    if let Some(is_masked) = is_masked {
        // Zero also where all keys are masked, and the softmax gives NaN.
        weights = graph.select(is_masked, zero, weights)?;
    } else if guard == SoftmaxGuard::Nan {
        let is_number = graph.compare(Compare::Equal, weights, weights)?;
        weights = graph.select(is_number, weights, zero)?;
    } else if guard == SoftmaxGuard::Kept {
        let factors = graph.cast(inputs[4], wide)?;
        weights = graph.binary(Binary::Mul, weights, factors)?;
    }
    weights = graph.cast(weights, dtype)?;
    weights = graph.reshape(weights, in_groups.with(3, &keys[2]))?;
    let sums = graph.matmul(weights, inputs[2], dtype)?;
    graph.reshape(sums, queries.with(3, &graph.shape(inputs[2])[3]))
}
