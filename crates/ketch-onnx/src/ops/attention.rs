//! Attention, and the operators that language models use around it.

use ketch_ir::{Combine, Compare, DType, Dim, Op, Reduce, Shape, Unary};

use super::Rule::{self, Many, One};
use crate::Result;
use crate::call::Call;
use crate::error::{ensure, invalid};
use crate::term::{Term, indexed_along};

pub(super) const RULES: &[(&str, Rule)] = &[
    ("Attention", Many(attention)),
    ("RotaryEmbedding", One(rotary_embedding)),
    ("TensorScatter", One(tensor_scatter)),
];

/// From `[batch, steps, heads * size]` to `[batch, heads, steps, size]`.
pub(super) fn split_heads(x: Term<'_>, heads: i64) -> Result<Term<'_>> {
    let [batch, steps, width] = x.dims()?;
    ensure!(heads > 0 && width.is_multiple_of(heads), "{} does not split into {heads} heads", x.shape());
    x.reshape([batch, steps, heads.into(), width.floor_div(heads)])?.move_axis(2, 1)
}

pub(super) fn join_heads(x: Term<'_>) -> Result<Term<'_>> {
    let [batch, heads, steps, size] = x.dims()?;
    x.move_axis(1, 2)?.reshape([batch, steps, heads * size])
}

/// Repeats each head, so that there are `heads`.
pub(super) fn share_heads<'a>(x: Term<'a>, heads: &Dim) -> Result<Term<'a>> {
    ensure!(heads.is_multiple_of(x.dim(1)?), "{heads} heads cannot share those of {}", x.shape());
    let factors = Shape::default().with_rank(x.rank()).with(1, heads.floor_div(x.dim(1)?));
    super::shape::repeat(x, &factors, true)
}

fn attention<'a>(c: &Call<'a>) -> Result<Vec<Term<'a>>> {
    let is_packed = c.input(0)?.rank() == 3;
    let headed = |position: usize, heads: &str| match c.input(position)? {
        x if is_packed => split_heads(x, c.required(heads, Call::int)?),
        x => Ok(x),
    };
    let with_past = |new, position| c.optional(position).map_or(Ok(new), |past| c.builder.concat(&[past, new], 2));
    let q = headed(0, "q_num_heads")?;
    let (k, v) = (with_past(headed(1, "kv_num_heads")?, 4)?, with_past(headed(2, "kv_num_heads")?, 5)?);
    let ([batch, heads, queries, size], [_, _, keys, _]) = (q.dims()?, k.dims()?);
    let scale = c.float("scale")?.unwrap_or_else(|| (size.pin() as f64).sqrt().recip());
    let bias = attention_bias(c, q, &keys)?;
    let (y, scores) = if c.wants(3) || c.float_or("softcap", 0.0)? > 0.0 || q.dtype() != v.dtype() {
        let (y, scores) = attention_in_steps(c, [q, share_heads(k, &heads)?, share_heads(v, &heads)?], scale, bias)?;
        (y, Some(scores))
    } else {
        let all_pairs = Shape(vec![batch, heads, queries, keys]);
        let bias = bias.map(|bias| bias.broadcast(&all_pairs)).transpose()?;
        let operands: Vec<_> = [q, k, v].into_iter().chain(bias).collect();
        let op = Op::Attention { scale: (scale as f32).to_bits() };
        (c.builder.push(op, &operands, q.dtype(), q.shape().with(3, v.dim(3)?))?, None)
    };
    Ok([if is_packed { join_heads(y)? } else { y }, k, v].into_iter().chain(scores).collect())
}

/// What the mask, causality, the window and the sequences' lengths add to the scores.
fn attention_bias<'a>(c: &Call<'a>, q: Term<'a>, keys: &Dim) -> Result<Option<Term<'a>>> {
    let integer = |dim: &Dim| c.builder.size(dim, DType::I64);
    let at_most = |a: Term<'a>, b: Term<'a>| a.compare(Compare::LessOrEqual, b.into());
    let (queries, key) = (q.dim(2)?, c.builder.iota(keys)?);
    let lengths = c.optional(6).map(|lengths| lengths.along(0, 4)).transpose()?;
    // Queries are the last steps of their sequence if there is a cache, and otherwise the first.
    let first = match (c.optional(4), lengths) {
        (Some(past), _) => integer(&past.dim(2)?)?,
        (None, Some(lengths)) => lengths.sub(integer(&queries)?)?,
        (None, None) => key.like(0.0),
    };
    let ahead = key.sub(c.builder.iota(&queries)?.unsqueeze(1)?.add(first)?)?;
    let most_ahead = if c.flag("is_causal", false)? { 0 } else { c.int_or("right_window_size", -1)? };
    let (most_behind, mut conditions, mut bias) = (c.int_or("left_window_size", -1)?, Vec::new(), None);
    if most_ahead >= 0 {
        conditions.push(at_most(ahead, integer(&most_ahead.into())?)?);
    }
    if most_behind >= 0 {
        conditions.push(at_most(integer(&(-most_behind).into())?, ahead)?);
    }
    conditions.extend(lengths.map(|lengths| key.less(lengths)).transpose()?);
    if let Some(mask) = c.optional(3) {
        let last = mask.axis(-1)?;
        let padded = |fill| mask.pad(last, 0.into(), keys - mask.dim(last)?, fill);
        match mask.dtype() {
            DType::Bool => conditions.push(padded(0.0)?),
            _ => bias = Some(padded(f64::NEG_INFINITY)?.cast(q.dtype())?),
        }
    }
    let hide =
        |bias: Option<Term<'a>>, allowed: Term<'a>| allowed.select(bias.unwrap_or(q.like(0.0)), f64::NEG_INFINITY);
    conditions.into_iter().try_fold(bias, |bias, allowed| hide(bias, allowed).map(Some))
}

/// The result, and the scores at the step that the node asks for.
fn attention_in_steps<'a>(
    c: &Call<'a>,
    [q, k, v]: [Term<'a>; 3],
    scale: f64,
    bias: Option<Term<'a>>,
) -> Result<(Term<'a>, Term<'a>)> {
    let (dtype, cap) = (q.widened()?.dtype(), c.float_or("softcap", 0.0)?);
    let products = q.cast(dtype)?.matmul(k.cast(dtype)?.move_axis(3, 2)?, dtype)?.mul(scale)?;
    let capped = if cap > 0.0 { products.div(cap)?.unary(Unary::Tanh)?.mul(cap)? } else { products };
    let biased = capped.add_optional(bias.map(|bias| bias.cast(dtype)).transpose()?)?;
    let is_blind = biased.reduce(Reduce::Max, &[3])?.equal(f64::NEG_INFINITY)?;
    let weights = is_blind.select(biased.like(0.0), biased.apply(Op::Softmax { axis: 3, log: false })?)?;
    let mode = c.int_or("qk_matmul_output_mode", 0)?;
    let shown = [products, capped, biased, weights].get(mode as usize).copied();
    let shown = shown.ok_or_else(|| invalid!("qk_matmul_output_mode is {mode}"))?;
    Ok((weights.matmul(v.cast(dtype)?, dtype)?.cast(q.dtype())?, shown.cast(q.dtype())?))
}

/// Turns pairs of each head's first elements, which are neighbours or half the span apart.
fn rotary_embedding<'a>(c: &Call<'a>) -> Result<Term<'a>> {
    let input = c.input(0)?;
    let x = if input.rank() == 3 { split_heads(input, c.required("num_heads", Call::int)?)? } else { input };
    let [_, _, _, size] = x.dims()?;
    let span = c.int("rotary_embedding_dim")?.filter(|&span| span != 0).map_or(size.clone(), Dim::fixed);
    let table = |position| {
        let table = c.input(position)?;
        c.optional(3).map_or(Ok(table), |steps| table.take(0, steps))?.unsqueeze(1)
    };
    let (cos, sin, half, interleaved) = (table(1)?, table(2)?, span.floor_div(2), c.flag("interleaved", false)?);
    let (second, step, pair_axis) = if interleaved { (Dim::fixed(1), 2, 4) } else { (half.clone(), 1, 3) };
    let (a, b) = (x.slice(3, 0.into(), step, half.clone())?, x.slice(3, second, step, half)?);
    let turned =
        [a.mul(cos)?.sub(b.mul(sin)?)?.unsqueeze(pair_axis)?, a.mul(sin)?.add(b.mul(cos)?)?.unsqueeze(pair_axis)?];
    let mut y = c.builder.concat(&turned, pair_axis)?.reshape_to(x.shape().with(3, &span))?;
    if !span.equals(&size) {
        y = c.builder.concat(&[y, x.narrow(3, &span, size - &span)?], 3)?;
    }
    if input.rank() == 3 { join_heads(y) } else { Ok(y) }
}

/// Writes new steps into a cache, from a position for each sequence.
fn tensor_scatter<'a>(c: &Call<'a>) -> Result<Term<'a>> {
    let (cache, update) = (c.input(0)?, c.input(1)?);
    let (axis, rank) = (cache.axis(c.int_or("axis", -2)?)?, cache.rank());
    let starts = c.optional(2).map(|starts| starts.along(0, rank)).transpose()?;
    let mut positions = c.builder.iota(&update.dim(axis)?)?.along(axis, rank)?.add_optional(starts)?;
    if c.choice("mode", &[("linear", false), ("circular", true)])? {
        positions = positions.modulo(c.builder.size(&cache.dim(axis)?, DType::I64)?)?;
    }
    let op = Op::Scatter(indexed_along(axis, rank), Combine::Replace);
    let stored = cache.dtype().storage();
    ensure!(update.dtype() == cache.dtype(), "the cache holds {}, not {}", cache.dtype(), update.dtype());
    let operands = [cache.bitcast(stored)?, update.bitcast(stored)?, positions];
    c.builder.push(op, &operands, stored, cache.shape())?.bitcast(cache.dtype())
}
