//! Finds attention in the forms that exporters write it.

use ketch_ir::{Binary, Compare, DType, Graph, Node, Op, Result, Shape, SoftmaxGuard, Unary, Value};

use crate::Exactness;
use crate::matching::{Matching, require};
use crate::rewriter::{Rewriter, Rewritten};

/// The most steps looked for between the first GEMM and the softmax.
const MOST_STEPS: usize = 6;

/// The factors that exporters put on queries and keys: one over the root of a head's size, or the root of that. Any
/// other may be there to bring its operand into range, and stays.
const USUAL_SCALES: std::ops::RangeInclusive<f64> = 1.0 / 32.0..=1.0;

/// One thing done to the scores before the softmax.
#[derive(Clone, Copy)]
enum Step {
    Reshape,
    Scale(f64),
    Add(Value),
    /// Replaces the scores by `fill` where the condition is `hides`.
    Mask {
        condition: Value,
        hides: bool,
        fill: f64,
    },
}

/// A matrix product, and each step after it with its result.
struct Scores {
    product: Value,
    steps: Vec<(Step, Value)>,
}

/// A softmax's result.
struct Weights {
    softmax: Value,
    /// What goes into the softmax.
    logits: Value,
    guard: SoftmaxGuard,
    /// Whether anything but the second GEMM reads it.
    is_shared: bool,
}

/// softmax(scale * q kᵀ + bias) v = attention(q, k, v, bias)
pub fn attention(r: &mut Rewriter, node: &Node) -> Rewritten {
    let dtype = node.ty.dtype;
    require!(node.op == Op::MatMul && dtype.is_float());
    require!(let Some(Weights { softmax, logits, guard, is_shared }) = softmax_weights(r, node.inputs[0]));
    let scores = match find_scores(r, logits, MOST_STEPS) {
        _ if is_shared => return refuse(node, "its weights have other readers"),
        _ if dtype == DType::F64 => return refuse(node, "it is in float64"),
        Some(Scores { product, .. }) if [&r[product], &r[softmax], node].iter().any(|part| part.origin.keeps_fp32) => {
            return refuse(node, "a part of it keeps float32");
        }
        _ if r.present_value(Exactness::is_exact_product) => return refuse(node, "its operands must not be rounded"),
        Some(scores) if r.dtype(r[scores.product].inputs[0]) == dtype => scores,
        Some(_) => return refuse(node, "its two GEMMs differ in type"),
        None => {
            let steps = "scales, sums, masks and reshapes that each have one reader";
            return refuse(node, &format!("its scores do not come from a GEMM by up to {MOST_STEPS} {steps}"));
        }
    };

    // Reshapes only regroup the batch. The finest grouping keeps a mask that repeats over heads a broadcast.
    let shapes = scores.steps.iter().map(|step| step.1).chain([scores.product]).map(|value| r.shape(value));
    require!(let Some([batch @ .., m, n]) = shapes.max_by_key(|shape| shape.len()).map(|shape| &shape[..]));
    let (heads, outer) = batch.split_last().map_or((1.into(), batch), |(heads, outer)| (heads.clone(), outer));
    let stack = Shape(vec![outer.iter().product(), heads, m.clone(), n.clone()]);

    let (q, k, v) = (r[scores.product].inputs[0], r[scores.product].inputs[1], node.inputs[1]);
    let matrices = |r: &Rewriter, x: Value| Shape([&stack[..2], &r.shape(x)[r.shape(x).len() - 2..]].concat());
    if ![k, v].iter().all(|&x| matrices(r, x).count().equals(r.shape(x).count())) {
        return refuse(node, "its keys or values are not one matrix for each head");
    }
    let mut scale = 1.0;
    let (q, k) = (unscaled(r, q, &mut scale), unscaled(r, k, &mut scale));
    let rank = r.shape(k).len();
    let k = r.transpose(k, (0..rank - 2).chain([rank - 1, rank - 2]).collect())?;
    let k = unscaled(r, k, &mut scale);
    let (bias, keep) = (bias(r, &scores.steps, &mut scale)?, kept(r, &scores.steps)?);
    if !(scale as f32).is_normal() {
        return refuse(node, "its scale is out of float32's range");
    }

    let inputs = [q, k, v].into_iter().chain(bias).chain(keep);
    let inputs = inputs.map(|x| r.reshape(x, &matrices(r, x))).collect::<Result<Vec<_>>>()?;
    let shape = stack.with(3, &r.shape(inputs[2])[3]);
    let result = r.shaped(Op::Attention { scale: (scale as f32).to_bits(), guard, mask: None }, &inputs, shape)?;
    r.reshape(result, &node.ty.shape).map(Some)
}

/// Leaves a softmax's GEMM as it is, and logs why.
fn refuse(node: &Node, reason: &str) -> Rewritten {
    tracing::debug!("{} is not fused as attention: {reason}", node.origin);
    Ok(None)
}

/// The softmax that gives these weights, if one does.
fn softmax_weights(r: &Rewriter, mut weights: Value) -> Option<Weights> {
    let (mut readers, mut guard, mut is_shared) = (1, SoftmaxGuard::None, false);
    for _ in 0..MOST_STEPS {
        is_shared |= r.readers(weights) > readers;
        let node = &r[weights];
        (weights, readers) = match node.op {
            Op::Softmax { axis, log: false } if axis + 1 == node.ty.shape.len() => {
                let widened = r.operands(node.inputs[0], &Op::Cast).filter(|_| node.ty.dtype == DType::F32);
                return Some(Weights {
                    softmax: weights,
                    logits: widened.map_or(node.inputs[0], |[x]| x),
                    guard,
                    is_shared,
                });
            }
            Op::Cast if r.dtype(node.inputs[0]) == DType::F32 => (node.inputs[0], 1),
            Op::Reshape if keeps_matrices(r, weights) => (node.inputs[0], 1),
            _ => {
                guard = SoftmaxGuard::Nan;
                // The test for NaN is a second reader.
                (without_nan_guard(r, weights)?, 2)
            }
        };
    }
    None
}

/// `x`, if the value is `select(x == x, x, 0)`: what gives zeros for a row that is wholly masked.
fn without_nan_guard(graph: &Graph, value: Value) -> Option<Value> {
    let [condition, x, zero] = graph.operands(value, &Op::Select)?;
    (graph.operands(condition, &Op::Compare(Compare::Equal)) == Some([x, x]) && graph.scalar(zero) == Some(0.0))
        .then_some(x)
}

/// Whether a reshape leaves the last two axes alone.
fn keeps_matrices(graph: &Graph, reshaped: Value) -> bool {
    let (from, to) = (graph.shape(graph[reshaped].inputs[0]), graph.shape(reshaped));
    from.len() >= 2 && to.len() >= 2 && from[from.len() - 2..] == to[to.len() - 2..]
}

fn find_scores(r: &Rewriter, value: Value, steps_left: usize) -> Option<Scores> {
    (!r.is_shared(value)).then_some(())?;
    let after = |operand: Value, step: Step| {
        let mut scores = find_scores(r, operand, steps_left.checked_sub(1)?)?;
        scores.steps.push((step, value));
        Some(scores)
    };
    match (&r[value].op, &r[value].inputs[..]) {
        (Op::MatMul, _) => Some(Scores { product: value, steps: Vec::new() }),
        (Op::Reshape, &[x]) if keeps_matrices(r, value) => after(x, Step::Reshape),
        (Op::Binary(Binary::Add), &[a, b]) => after(a, Step::Add(b)).or_else(|| after(b, Step::Add(a))),
        (Op::Select, &[condition, a, b]) => [(a, b, false), (b, a, true)]
            .into_iter()
            .find_map(|(x, fill, hides)| after(x, Step::Mask { condition, hides, fill: r.scalar(fill)? })),
        _ => scaled(r, value).and_then(|(x, factor)| after(x, Step::Scale(factor))),
    }
}

/// `x` and a positive factor, if the value is their product.
fn scaled(graph: &Graph, value: Value) -> Option<(Value, f64)> {
    let (x, factor) = match (&graph[value].op, &graph[value].inputs[..]) {
        (Op::Binary(Binary::Mul), &[x, factor]) => (x, graph.scalar(factor)?),
        (Op::Binary(Binary::Div), &[x, divisor]) => (x, graph.scalar(divisor)?.recip()),
        _ => return None,
    };
    (factor > 0.0 && factor.is_finite()).then_some((x, factor))
}

/// The value without its factor, which goes into `scale`, if that saves a pass over it and keeps it in range.
fn unscaled(graph: &Graph, value: Value, scale: &mut f64) -> Value {
    let is_worth_it = |&(x, factor): &(Value, f64)| USUAL_SCALES.contains(&factor) && !is_view_of_input(graph, x);
    let (x, factor) = scaled(graph, value).filter(is_worth_it).unwrap_or((value, 1.0));
    *scale *= factor;
    x
}

/// A float32 input has its whole range, and must be converted anyway if it is to be multiplied in 16 bits.
fn is_view_of_input(graph: &Graph, value: Value) -> bool {
    let operand = |&value: &Value| graph[value].op.is_view().then(|| graph[value].inputs[0]);
    let mut views = std::iter::successors(Some(value), operand).take(MOST_STEPS);
    graph.dtype(value) == DType::F32 && views.any(|value| matches!(graph[value].op, Op::Input(_)))
}

/// Where no mask replaces the score, if there are masks.
fn kept(r: &mut Rewriter, steps: &[(Step, Value)]) -> Result<Option<Value>> {
    let mut kept = None;
    for &(step, result) in steps {
        let earlier = kept.map(|kept| r.reshape(kept, &r.shape(result).clone())).transpose()?;
        kept = match step {
            Step::Mask { condition, hides, .. } => {
                let ty = r[condition].ty.clone();
                let own = if hides { r.emit(Op::Unary(Unary::Not), &[condition], ty)? } else { condition };
                Some(earlier.map_or(Ok(own), |earlier| r.binary(Binary::And, earlier, own))?)
            }
            _ => earlier,
        };
    }
    Ok(kept)
}

/// What the steps make of scores that are all zero, if anything. Their factors go into `scale`.
fn bias(r: &mut Rewriter, steps: &[(Step, Value)], scale: &mut f64) -> Result<Option<Value>> {
    let mut bias = None;
    for &(step, result) in steps {
        let node = r[result].clone();
        if let Step::Scale(factor) = step {
            *scale *= factor;
        }
        bias = Some(match (step, bias) {
            (Step::Reshape | Step::Scale(_), None) => continue,
            (Step::Reshape | Step::Scale(_), Some(bias)) => {
                r.with_inputs(&node, &[&[bias], &node.inputs[1..]].concat())?
            }
            (Step::Add(term), None) => term,
            (Step::Add(term), Some(bias)) => r.binary(Binary::Add, bias, term)?,
            (Step::Mask { condition, hides, fill }, _) => {
                let (kept, fill) = (bias.map_or_else(|| r.filled(&node.ty, 0.0), Ok)?, r.filled(&node.ty, fill)?);
                r.with_inputs(&node, &if hides { [condition, fill, kept] } else { [condition, kept, fill] })?
            }
        });
    }
    Ok(bias)
}

/// attention(q, k, v, 0) = attention(q, k, v) and attention(q, k, v, bias, true) = attention(q, k, v, bias)
pub fn idle_mask(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(let (Op::Attention { mask: None, .. }, Some((&last, others))) = (&node.op, node.inputs.split_last()));
    require!(matches!((others.len(), r.scalar(last)), (3, Some(0.0)) | (4, Some(1.0))));
    r.with_inputs(node, others).map(Some)
}

/// Attention to keys and values whose heads are repeated = attention to each head once.
pub fn shared_heads(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(matches!(node.op, Op::Attention { .. }));
    let mut inputs = node.inputs.clone();
    require!(let [Some((k, k_shape)), Some((v, v_shape))] = [1, 2].map(|operand| distinct_heads(r, inputs[operand])));
    require!(k_shape[1] == v_shape[1]);
    (inputs[1], inputs[2]) = (r.reshape(k, &k_shape)?, r.reshape(v, &v_shape)?);
    r.with_inputs(node, &inputs).map(Some)
}

/// What holds each head once and its shape as `[b, g, n, d]`, if the value repeats each head in place.
fn distinct_heads(graph: &Graph, value: Value) -> Option<(Value, Shape)> {
    let shape = graph.shape(value);
    let repeated = graph.operands(value, &Op::Reshape).map_or(value, |[x]| x);
    let [source] = graph.operands(repeated, &Op::Broadcast)?;
    let heads = match &graph.shape(repeated)[..] {
        [_, _, _, _] if repeated == value => 1.into(),
        [b, g, _, n, d] if [b, n, d] == [&shape[0], &shape[2], &shape[3]] => g.clone(),
        _ => return None,
    };
    let rank = graph.shape(repeated).len();
    graph
        .repeats(repeated)
        .into_iter()
        .eq((0..rank).map(|axis| axis == rank - 3))
        .then(|| (source, shape.with(1, heads)))
}
