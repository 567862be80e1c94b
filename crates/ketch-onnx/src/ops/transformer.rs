//! ONNX Runtime's fused attention and embedding layers, which its optimiser and model builder write.

use ketch_ir::{Combine, DType, Dim, Op, Reduce, Shape};

use super::Rule::{self, Many};
use super::attention::{Scores, join_heads, split_heads};
use super::matrix::matmul;
use super::normalization::normalize;
use super::rotary::{positions, rotate};
use crate::Result;
use crate::call::Call;
use crate::error::{ensure, invalid, unsupported};
use crate::term::{Term, indexed_along};

pub(super) const RULES: &[(&str, Rule)] = &[
    ("com.microsoft.Attention", Many(projected_attention)),
    ("com.microsoft.EmbedLayerNormalization", Many(embed_and_normalize)),
    ("com.microsoft.GroupQueryAttention", Many(group_query_attention)),
    ("com.microsoft.MultiHeadAttention", Many(multi_head_attention)),
];

fn refuse_flags(c: &Call<'_>, names: &[&str]) -> Result<()> {
    names.iter().try_for_each(|name| if c.flag(name, false)? { Err(unsupported!("{name}")) } else { Ok(()) })
}

/// Cuts the last axis into three parts.
fn split_three<'a>(x: Term<'a>, [a, b, c]: &[Dim; 3]) -> Result<[Term<'a>; 3]> {
    let last = x.axis(-1)?;
    ensure!((a + b + c).equals(x.dim(last)?), "{} does not split into {a}, {b} and {c}", x.shape());
    Ok([x.narrow(last, 0, a)?, x.narrow(last, a, b)?, x.narrow(last, a + b, c)?])
}

/// The queries, the new keys and the new values, as heads.
fn group_query_heads<'a>(c: &Call<'a>) -> Result<[Term<'a>; 3]> {
    let (x, heads, shared) = (c.input(0)?, c.required("num_heads", Call::int)?, c.required("kv_num_heads", Call::int)?);
    let [q, k, v] = match c.optional(1) {
        Some(k) => [x, k, c.input(2)?],
        None => {
            let size = x.dim(2)?.floor_div(Dim::fixed(shared) * 2 + heads);
            split_three(x, &[&size * heads, &size * shared, &size * shared])?
        }
    };
    let normalized = |x: Term<'a>, weights: usize, epsilon: &str| {
        let epsilon = c.float(epsilon)?.unwrap_or(c.float_or("qk_norm_epsilon", 1e-6)?);
        c.optional(weights).map_or(Ok(x), |weights| normalize(x, 3, false, epsilon)?.mul(weights))
    };
    let (q, k) = (split_heads(q, heads)?, split_heads(k, shared)?);
    Ok([normalized(q, 14, "q_norm_epsilon")?, normalized(k, 15, "k_norm_epsilon")?, split_heads(v, shared)?])
}

/// The steps that the caches have room for afterwards, and how many of them to look at. If the total is data, its
/// value decides nothing for as long as the caches have room.
fn cache_lengths(total: Term<'_>, room: Dim) -> Result<(Dim, Dim)> {
    let total = total.to_scalar()?.cast(DType::I64)?;
    let grows = !total.builder.size(&room, DType::I64)?.less(total)?.to_dim()?.equals(0);
    let looked_at = if grows || !total.varies() { total.to_dim()? } else { room.clone() };
    Ok((if grows { looked_at.clone() } else { room }, looked_at))
}

/// Each sequence has its own length, which is data. New steps are written behind it, in caches that either have room
/// already or grow to the total length.
fn group_query_attention<'a>(c: &Call<'a>) -> Result<Vec<Term<'a>>> {
    refuse_flags(c, &["sliding_window_cache", "qk_output"])?;
    if c.optional(12).or(c.optional(13)).is_some() {
        return Err(unsupported!("a quantised cache"));
    }
    let [mut q, mut k, v] = group_query_heads(c)?;
    let lengths = c.input(5)?.cast(DType::I64)?.along(0, 4)?.add(1.0)?;
    // Where each of these steps lies in its sequence. A first prompt may be padded behind its end.
    let places = |x: Term<'a>| {
        let steps = x.dim(2)?;
        let count = c.optional(16).map_or(c.builder.size(&steps, DType::I64), |counts| counts.along(0, 4))?;
        lengths.sub(count.cast(DType::I64)?)?.max(0.0)?.add(c.builder.iota(&steps)?.along(2, 4)?)
    };
    if c.flag("do_rotary", false)? {
        let turned = |x: Term<'a>| {
            let at = c.optional(9).map_or_else(|| places(x)?.flatten(1), |given| positions(given, &x.dim(2)?))?;
            rotate(x, [c.input(7)?.take(0, at)?, c.input(8)?.take(0, at)?], c.flag("rotary_interleaved", false)?)
        };
        (q, k) = (turned(q)?, turned(k)?);
    }
    let (room, keys) = cache_lengths(c.input(6)?, c.optional(3).map_or(Ok(0.into()), |past| past.dim(2))?)?;
    let written = |new: Term<'a>, past: usize| {
        let cache = match c.optional(past) {
            Some(past) => past.pad(2, 0.into(), &room - past.dim(2)?, 0.0)?,
            None => new.like(0.0).broadcast(&new.shape().with(2, &room))?,
        };
        let fits = cache.dtype() == new.dtype() && cache.shape().with(2, new.dim(2)?).equals(&new.shape());
        ensure!(fits, "steps of {} do not fit a cache of {}{}", new.shape(), cache.dtype(), cache.shape());
        let op = Op::Scatter(indexed_along(2, 4), Combine::Replace);
        c.builder.push(op, &[cache, new, places(new)?], new.dtype(), cache.shape())
    };
    let (present_k, present_v, key) = (written(k, 3)?, written(v, 4)?, c.builder.iota(&keys)?);
    // What lies behind a sequence's end may be NaN, which no weight of zero would hide.
    let used = |cache: Term<'a>| key.along(2, 4)?.less(lengths)?.select(cache.narrow(2, 0, &keys)?, 0.0);
    let (mut k, mut v, behind) = (used(present_k)?, used(present_v)?, places(q)?.sub(key)?);
    let mut allowed = key.less(lengths)?;
    if c.flag("causal", true)? {
        allowed = allowed.and(behind.greater(-1.0)?)?;
    }
    if let window @ 0.. = c.int_or("local_window_size", -1)? {
        allowed = allowed.and(behind.less(window as f64)?)?;
    }
    let given = c.optional(10).map(|bias| with_keys(bias, &keys)).transpose()?;
    let mut bias = allowed.select(given.unwrap_or(q.like(0.0)), f64::NEG_INFINITY)?;
    if c.optional(11).is_some() || c.flag("smooth_softmax", false)? {
        // A sink is one more key, which has a score of its own and a value of zero.
        let scores = q.shape().with(3, &keys);
        let sink = c.optional(11).unwrap_or(q.like(0.0)).along(1, 4)?.broadcast(&scores.with(3, 1))?;
        bias = c.builder.concat(&[bias.broadcast(&scores)?, sink], 3)?;
        (k, v) = (k.pad(2, 0.into(), 1.into(), 0.0)?, v.pad(2, 0.into(), 1.into(), 0.0)?);
    }
    let scores = Scores { scale: scale(c)?, cap: c.float_or("softcap", 0.0)?, bias: Some(bias) };
    Ok(vec![join_heads(scores.attend([q, k, v])?)?, present_k, present_v])
}

/// A bias with its last axis cut or filled to this many keys.
fn with_keys<'a>(bias: Term<'a>, keys: &Dim) -> Result<Term<'a>> {
    let given = bias.dim(3)?;
    if given.less_than(keys) { bias.pad(3, 0.into(), keys - given, 0.0) } else { bias.narrow(3, 0, keys) }
}

fn scale(c: &Call<'_>) -> Result<Option<f64>> {
    Ok(c.float("scale")?.filter(|&scale| scale != 0.0))
}

/// Which keys count, from zeros and ones, from each sequence's end, or from all the ends and then all the starts.
fn unmasked<'a>(mask: Term<'a>, batch: &Dim, keys: &Dim) -> Result<Term<'a>> {
    let key = mask.builder.iota(keys)?.cast(mask.dtype())?;
    let bound = |start: &Dim| mask.narrow(0, start, batch)?.along(0, 4);
    match mask.rank() {
        1 if mask.dim(0)?.equals(batch * 2) => key.less(bound(&0.into())?)?.and(key.add(1.0)?.greater(bound(batch)?)?),
        1 => key.less(bound(&0.into())?),
        2 => mask.greater(0.0)?.unsqueeze(1)?.unsqueeze(1),
        3 => mask.greater(0.0)?.unsqueeze(1),
        _ => Err(unsupported!("a mask of {}", mask.shape())),
    }
}

/// Attends to the past and the new steps, and gives the result and all the keys and values.
fn masked_attention<'a>(
    c: &Call<'a>,
    [q, k, v]: [Term<'a>; 3],
    past: Option<[Term<'a>; 2]>,
    mask: Option<Term<'a>>,
) -> Result<[Term<'a>; 3]> {
    let (k, v, earlier) = match past {
        Some([keys, values]) => (c.builder.concat(&[keys, k], 2)?, c.builder.concat(&[values, v], 2)?, keys.dim(2)?),
        None => (k, v, 0.into()),
    };
    let (keys, mut bias) = (k.dim(2)?, c.optional(5));
    if let Some(mask) = mask {
        let penalty = unmasked(mask, &q.dim(0)?, &keys)?.select(q.like(0.0), c.float_or("mask_filter_value", -1e4)?)?;
        bias = Some(penalty.add_optional(bias)?);
    }
    if c.flag("unidirectional", false)? {
        let place = c.builder.iota(&q.dim(2)?)?.unsqueeze(1)?.add(c.builder.size(&earlier, DType::I64)?)?;
        let is_ahead = c.builder.iota(&keys)?.greater(place)?;
        bias = Some(is_ahead.select(q.like(f64::NEG_INFINITY), bias.unwrap_or(q.like(0.0)))?);
    }
    Ok([join_heads(Scores { scale: scale(c)?, cap: 0.0, bias }.attend([q, k, v])?)?, k, v])
}

fn multi_head_attention<'a>(c: &Call<'a>) -> Result<Vec<Term<'a>>> {
    if c.optional(8).or(c.optional(9)).is_some() {
        return Err(unsupported!("a cache that past and present share"));
    }
    let (query, heads) = (c.input(0)?, c.required("num_heads", Call::int)?);
    let part = |packed: Term<'a>, position| packed.element(3, position)?.move_axis(2, 1);
    let headed = |x: Term<'a>| if x.rank() == 4 { Ok(x) } else { split_heads(x, heads) };
    let mut parts = match c.optional(1) {
        None => [part(query, 0)?, part(query, 1)?, part(query, 2)?],
        Some(key) if key.rank() == 5 => [headed(query)?, part(key, 0)?, part(key, 1)?],
        Some(key) => [headed(query)?, headed(key)?, headed(c.input(2)?)?],
    };
    if let Some(bias) = c.optional(3) {
        let [a, b, d] = parts.map(|x| x.dim(3).map(|size| size * heads));
        // Keys and values that come as heads are from an earlier call, which added their bias.
        let biased = if c.optional(1).is_some_and(|key| key.rank() == 4) { 1 } else { 3 };
        for (x, bias) in parts.iter_mut().zip(split_three(bias, &[a?, b?, d?])?).take(biased) {
            *x = x.add(bias.reshape([heads.into(), 1.into(), x.dim(3)?])?)?;
        }
    }
    let past = c.optional(6).map(|keys| c.input(7).map(|values| [keys, values])).transpose()?;
    Ok(masked_attention(c, parts, past, c.optional(4))?.to_vec())
}

/// One product gives the queries, keys and values. The past and the present stack the keys on the values.
fn projected_attention<'a>(c: &Call<'a>) -> Result<Vec<Term<'a>>> {
    refuse_flags(c, &["do_rotary", "past_present_share_buffer"])?;
    let (x, weights, heads) = (c.input(0)?, c.input(1)?, c.required("num_heads", Call::int)?);
    let third = weights.dim(1)?.floor_div(3);
    let widths = match c.ints("qkv_hidden_sizes")? {
        Some(&[q, k, v]) => [q, k, v].map(Dim::fixed),
        Some(sizes) => return Err(invalid!("qkv_hidden_sizes is {sizes:?}")),
        None => [third.clone(), third.clone(), third],
    };
    let [q, k, v] = split_three(matmul(x, weights, x.dtype())?.add_optional(c.optional(2))?, &widths)?;
    let parts = [split_heads(q, heads)?, split_heads(k, heads)?, split_heads(v, heads)?];
    let past = c.optional(4).map(|past| Ok::<_, crate::Error>([past.element(0, 0)?, past.element(0, 1)?]));
    let [y, k, v] = masked_attention(c, parts, past.transpose()?, c.optional(3))?;
    Ok(if c.wants(1) { vec![y, c.builder.concat(&[k.unsqueeze(0)?, v.unsqueeze(0)?], 0)?] } else { vec![y] })
}

/// Also gives each sequence's length, and the sum before it is normalised.
fn embed_and_normalize<'a>(c: &Call<'a>) -> Result<Vec<Term<'a>>> {
    let words = c.input(0)?;
    let [batch, steps] = words.dims()?;
    let places = c.optional(8).map_or_else(|| c.builder.iota(&steps), Ok)?;
    let segments = c.optional(1).map(|segments| c.input(4)?.take(0, segments)).transpose()?;
    let sum = c.input(2)?.take(0, words)?.add(c.input(3)?.take(0, places)?)?.add_optional(segments)?;
    let y = normalize(sum, 2, true, c.float_or("epsilon", 1e-12)?)?.mul(c.input(5)?)?.add(c.input(6)?)?;
    let lengths = match c.optional(7) {
        Some(mask) => mask.equal(1.0)?.cast(DType::I32)?.reduce(Reduce::Sum, &[1])?.squeeze(1)?,
        None => c.builder.scalar(DType::I32, 0.0).broadcast(&Shape(vec![batch]))?,
    };
    Ok(vec![y, lengths, sum])
}
