//! Attention and its caches.

use ketch_ir::{
    AttentionOperands, Combine, DType, Dim, KeyMask, Op, Reduce, Scoring, Shape, SoftmaxGuard, Tail, Unary, Value,
};

use super::Rule::{self, Many, One};
use crate::import::builder::{Term, indexed_along};
use crate::import::call::Call;
use crate::import::stop::{Result, ensure, invalid};

pub(super) const RULES: &[(&str, Rule)] = &[
    ("Attention", Many(attention)),
    ("TensorScatter", One(tensor_scatter)),
    ("ai.onnx.preview.FlexAttention", One(flex_attention)),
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

/// Cuts the last axis into three parts.
pub(super) fn split_three<'a>(x: Term<'a>, [a, b, c]: &[Dim; 3]) -> Result<[Term<'a>; 3]> {
    let last = x.axis(-1)?;
    ensure!((a + b + c).equals(x.dim(last)?), "{} does not split into {a}, {b} and {c}", x.shape());
    Ok([x.span(last, 0, a)?, x.span(last, a, b)?, x.span(last, a + b, c)?])
}

/// A bias or a mask with its last axis cut or filled to this many keys.
pub(super) fn with_keys<'a>(x: Term<'a>, keys: &Dim) -> Result<Term<'a>> {
    let last = x.axis(-1)?;
    let given = x.dim(last)?;
    if given.less_than(keys) { x.pad(last, 0.into(), keys - given, 0.0) } else { x.span(last, 0, keys) }
}

/// The attribute `scale` of ONNX Runtime's operators, in which zero stands for the default.
pub(super) fn custom_scale(c: &Call<'_>) -> Result<Option<f64>> {
    Ok(c.float("scale")?.filter(|&scale| scale != 0.0))
}

/// A cache of `[batch, heads, room, size]` with new steps written at these places.
pub(super) fn write_steps<'a>(cache: Term<'a>, new: Term<'a>, places: Term<'a>) -> Result<Term<'a>> {
    let fits =
        cache.dtype() == new.dtype() && cache.rank() == 4 && cache.shape().with(2, new.dim(2)?).equals(&new.shape());
    ensure!(fits, "steps of {} do not fit a cache of {}{}", new.shape(), cache.dtype(), cache.shape());
    let op = Op::Scatter(indexed_along(2, 4), Combine::Replace);
    cache.builder.push(op, &[cache, new, places], new.dtype(), cache.shape())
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
    let (bias, hiding) = (given_bias(c, q, &k.dim(2)?)?, hiding(c, q)?);
    let scores = Scores { scale: c.float("scale")?, cap: c.float_or("softcap", 0.0)?, bias, hiding };
    let joined = |y| if is_packed { join_heads(y) } else { Ok(y) };
    if !c.wants(3) {
        return Ok(vec![joined(scores.attend([q, k, v])?)?, k, v]);
    }
    let (steps, mode) = (scores.each_step(q, k)?, c.int_or("qk_matmul_output_mode", 0)?);
    let shown = steps.get(mode as usize).ok_or_else(|| invalid!("qk_matmul_output_mode is {mode}"))?;
    Ok(vec![joined(weighted_values(steps[3], v)?.cast(q.dtype())?)?, k, v, shown.cast(q.dtype())?])
}

/// What the input `attn_mask` adds to the scores. It hides the keys past its end.
fn given_bias<'a>(c: &Call<'a>, q: Term<'a>, keys: &Dim) -> Result<Option<Term<'a>>> {
    let Some(mask) = c.optional(3) else { return Ok(None) };
    let last = mask.axis(-1)?;
    let padded = |fill| mask.pad(last, 0.into(), keys - mask.dim(last)?, fill);
    match mask.dtype() {
        DType::Bool => padded(0.0)?.select(q.like(0.0), f64::NEG_INFINITY).map(Some),
        _ => padded(f64::NEG_INFINITY)?.cast(q.dtype()).map(Some),
    }
}

/// What causality, the window and the sequences' lengths hide.
fn hiding<'a>(c: &Call<'a>, q: Term<'a>) -> Result<Option<Hiding<'a>>> {
    let (integer, lengths) = (|dim: &Dim| c.builder.size(dim, DType::I64), c.optional(6));
    // Queries are the last steps of their sequence if there is a cache, and otherwise the first.
    let first = match (c.optional(4), lengths) {
        (Some(past), _) => integer(&past.dim(2)?)?,
        (None, Some(lengths)) => lengths.sub(integer(&q.dim(2)?)?)?,
        (None, None) => integer(&0.into())?,
    };
    let ahead = if c.flag("is_causal", false)? { 0 } else { c.int_or("right_window_size", -1)? };
    let limits = [c.int_or("left_window_size", -1)?, ahead].map(|most| (most >= 0).then_some(most));
    Hiding::new(limits, first, lengths.map(|lengths| (lengths, Tail::Padding)))
}

/// A [`KeyMask`] with its operands.
#[derive(Clone, Copy)]
pub(super) struct Hiding<'a> {
    mask: KeyMask,
    first: Term<'a>,
    lengths: Option<Term<'a>>,
}

impl<'a> Hiding<'a> {
    /// `None` if it would hide nothing. The first query stands at the key `first`.
    pub(super) fn new(
        [behind, ahead]: [Option<i64>; 2],
        first: Term<'a>,
        lengths: Option<(Term<'a>, Tail)>,
    ) -> Result<Option<Self>> {
        let (lengths, tail) = lengths.unzip();
        let Some(mask) = KeyMask::new(behind, ahead, tail) else { return Ok(None) };
        let vector = |x: Term<'a>| x.along(0, 1);
        Ok(Some(Self { mask, first: vector(first)?, lengths: lengths.map(vector).transpose()? }))
    }

    /// Whether each query sees each key.
    pub(super) fn visible(self, q: Term<'a>, k: Term<'a>) -> Result<Term<'a>> {
        q.builder.build(|graph| graph.visible_keys(self.mask, operands([q, k, k], None, Some(self))))
    }
}

fn operands([q, k, v]: [Term<'_>; 3], bias: Option<Term<'_>>, hiding: Option<Hiding<'_>>) -> AttentionOperands<Value> {
    let [bias, first, lengths] =
        [bias.map(|x| x.value), hiding.map(|x| x.first.value), hiding.and_then(|x| Some(x.lengths?.value))];
    AttentionOperands { q: q.value, k: k.value, v: v.value, bias, keep: None, first, lengths }
}

/// How the products of queries and keys become scores.
#[derive(Clone, Copy)]
pub(super) struct Scores<'a> {
    /// By default, one over the root of a head's size.
    pub(super) scale: Option<f64>,
    /// If it is positive, the bound that a hyperbolic tangent keeps them within.
    pub(super) cap: f64,
    pub(super) bias: Option<Term<'a>>,
    pub(super) hiding: Option<Hiding<'a>>,
}

impl<'a> Scores<'a> {
    fn scale_for(&self, q: Term<'a>) -> Result<f64> {
        let [_, _, _, size] = q.dims()?;
        Ok(self.scale.unwrap_or_else(|| (size.pin() as f64).sqrt().recip()))
    }

    pub(super) fn attend(self, heads @ [q, k, v]: [Term<'a>; 3]) -> Result<Term<'a>> {
        if q.dtype() != v.dtype() {
            let (scores, [q, k, v]) = self.with_hiding_as_bias(heads)?;
            return weighted_values(scores.each_step(q, k)?[3], v)?.cast(q.dtype());
        }
        let (cap, mask) = ((self.cap > 0.0).then_some(self.cap), self.hiding.map(|hiding| hiding.mask));
        let uncapped = Scoring::new((self.scale_for(q)? / cap.unwrap_or(1.0)) as f32, SoftmaxGuard::Masked);
        let scoring = Scoring { cap: cap.map(|cap| (cap as f32).to_bits()), ..uncapped };
        let all_pairs = q.shape().with(3, k.dim(2)?);
        let bias = self.bias.map(|bias| bias.broadcast(&all_pairs)).transpose()?;
        let (inputs, shape) = (operands(heads, bias, self.hiding).to_vec(), q.shape().with(3, v.dim(3)?));
        q.builder.build(|graph| graph.push_shaped(Op::Attention { scoring, mask }, &inputs, shape))
    }

    /// For what the primitive cannot do. The keys and values that come with it hold nothing unwritten.
    pub(super) fn with_hiding_as_bias(self, heads: [Term<'a>; 3]) -> Result<(Self, [Term<'a>; 3])> {
        let Some(Hiding { mask, first: Term { builder, .. }, .. }) = self.hiding else { return Ok((self, heads)) };
        let spelled = builder.build_all(|graph| graph.spell_key_mask(mask, operands(heads, self.bias, self.hiding)))?;
        let bias = spelled.bias.map(|bias| builder.term(bias));
        Ok((Self { bias, hiding: None, ..self }, [spelled.q, spelled.k, spelled.v].map(|x| builder.term(x))))
    }

    fn products(&self, q: Term<'a>, k: Term<'a>) -> Result<Term<'a>> {
        let (scale, q) = (self.scale_for(q)?, q.widened()?);
        q.matmul(share_heads(k, &q.dim(1)?)?.cast(q.dtype())?.move_axis(3, 2)?, q.dtype())?.mul(scale)
    }

    /// The scaled products, those capped, those with the bias, and the weights.
    pub(super) fn each_step(&self, q: Term<'a>, k: Term<'a>) -> Result<[Term<'a>; 4]> {
        let (Self { cap, bias, .. }, [q, k, _]) = self.with_hiding_as_bias([q, k, k])?;
        let products = self.products(q, k)?;
        let capped = if cap > 0.0 { products.div(cap)?.unary(Unary::Tanh)?.mul(cap)? } else { products };
        let biased = capped.add_optional(bias.map(|bias| bias.cast(capped.dtype())).transpose()?)?;
        let is_blind = biased.reduce(Reduce::Max, &[3])?.equal(f64::NEG_INFINITY)?;
        let weights = is_blind.select(biased.like(0.0), biased.apply(Op::Softmax { axis: 3, log: false })?)?;
        Ok([products, capped, biased, weights])
    }
}

fn weighted_values<'a>(weights: Term<'a>, v: Term<'a>) -> Result<Term<'a>> {
    weights.matmul(share_heads(v, &weights.dim(1)?)?.cast(weights.dtype())?, weights.dtype())
}

/// Attention whose scores and weights each pass through a subgraph.
fn flex_attention<'a>(c: &Call<'a>) -> Result<Term<'a>> {
    let (q, k, v) = (c.input(0)?, c.input(1)?, c.input(2)?);
    let scores = Scores { scale: c.float("scale")?, cap: 0.0, bias: None, hiding: None };
    if c.graph("score_mod")?.or(c.graph("prob_mod")?).is_none() {
        return scores.attend([q, k, v]);
    }
    let modified = |x: Term<'a>, name: &str| {
        let Some(body) = c.graph(name)? else { return Ok(x) };
        let outputs: Vec<_> = c.frame.inline(body, &[Some(x)])?.into_iter().map(|y| c.builder.term(y)).collect();
        match outputs[..] {
            [y] if y.dtype() == x.dtype() && y.shape().equals(&x.shape()) => Ok(y),
            _ => Err(invalid!("{name} does not give one {}{}", x.dtype(), x.shape())),
        }
    };
    let products = scores.products(q, k)?;
    let products = products.cast(c.dtype("softmax_precision")?.unwrap_or(products.dtype()))?;
    let weights = modified(products, "score_mod")?.apply(Op::Softmax { axis: 3, log: false })?;
    weighted_values(modified(weights, "prob_mod")?, v)?.cast(q.dtype())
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
