//! Finds attention in the forms that exporters write it.

mod operands;
mod scores;
mod weights;

use ketch_ir::{DType, Graph, Node, Op, Result, Shape, Value};

pub use self::operands::{idle_mask, shared_heads};
use self::scores::{MOST_STEPS, Scores, scaled};
use self::weights::Weights;
use crate::Exactness;
use crate::matching::require;
use crate::rewriter::{Rewriter, Rewritten};

/// The factors that exporters put on queries and keys: one over the root of a head's size, or the root of that. Any
/// other may be there to bring its operand into range, and stays.
const USUAL_SCALES: std::ops::RangeInclusive<f64> = 1.0 / 32.0..=1.0;

/// softmax(scale * q kᵀ + bias) v = attention(q, k, v, bias)
pub fn attention(r: &mut Rewriter, node: &Node) -> Rewritten {
    let dtype = node.ty.dtype;
    require!(node.op == Op::MatMul && dtype.is_float());
    require!(let Some(weights) = Weights::find(r, node.inputs[0]));
    let scores = match Scores::find(r, weights.logits, weights.logits_readers) {
        _ if weights.is_shared => return refuse(node, "its weights have other readers"),
        _ if dtype == DType::F64 => return refuse(node, "it is in float64"),
        Some(Scores { product, .. })
            if [&r[product], &r[weights.softmax], node].iter().any(|part| part.origin.keeps_fp32) =>
        {
            return refuse(node, "a part of it keeps float32");
        }
        _ if r.present_value(Exactness::is_exact_product) => return refuse(node, "its operands must not be rounded"),
        Some(scores) if weights.zeroing.is_some_and(|mask| !scores.end_with(mask)) => {
            return refuse(node, "its weights and its scores have different masks");
        }
        Some(scores) if r.dtype(r[scores.product].inputs[0]) == dtype => scores,
        Some(_) => return refuse(node, "its two GEMMs differ in type"),
        None => {
            let steps = "scales, sums, masks, bounds and reshapes that each have one reader";
            return refuse(node, &format!("its scores do not come from a GEMM by up to {MOST_STEPS} {steps}"));
        }
    };

    // Reshapes only regroup the batch. The finest grouping keeps a mask that repeats over heads a broadcast.
    let shapes = scores.values().map(|value| r.shape(value));
    require!(let Some([batch @ .., m, n]) = shapes.max_by_key(|shape| shape.len()).map(|shape| &shape[..]));
    let (heads, outer) = batch.split_last().map_or((1.into(), batch), |(heads, outer)| (heads.clone(), outer));
    let stack = Shape(vec![outer.iter().product(), heads, m.clone(), n.clone()]);

    let (q, k, v) = (r[scores.product].inputs[0], r[scores.product].inputs[1], node.inputs[1]);
    let matrices = |r: &Rewriter, x: Value| Shape([&stack[..2], &r.shape(x)[r.shape(x).len() - 2..]].concat());
    let is_shared = |r: &Rewriter, x: Value| !matrices(r, x).count().equals(r.shape(x).count());
    if [k, v].iter().any(|&x| is_shared(r, x) && r.as_constant(x).is_some()) {
        return refuse(node, "its keys or values are a layer's weights");
    }
    let mut scale = 1.0;
    let (q, k) = (unscaled(r, q, &mut scale), unscaled(r, k, &mut scale));
    let rank = r.shape(k).len();
    let k = r.transpose(k, (0..rank - 2).chain([rank - 1, rank - 2]).collect())?;
    let k = unscaled(r, k, &mut scale);
    let Some(scoring) = scores.scoring(scale, weights.guard) else {
        return refuse(node, "its scale is out of float32's range");
    };

    let mut for_each_head = |x: Value| {
        let each = matrices(r, x);
        // In multi-query attention, all heads have one matrix.
        let own = if is_shared(r, x) { each.with(0, 1).with(1, 1) } else { each.clone() };
        r.reshape(x, &own).and_then(|x| r.broadcast(x, &each))
    };
    let (k, v) = (for_each_head(k)?, for_each_head(v)?);
    let inputs = [scores.scale_rows(r, q)?, k, v].into_iter().chain(scores.masks(r, weights.guard)?);
    let inputs = inputs.map(|x| r.reshape(x, &matrices(r, x))).collect::<Result<Vec<_>>>()?;
    let shape = stack.with(3, &r.shape(v)[3]);
    let result = r.shaped(Op::Attention { scoring, mask: None }, &inputs, shape)?;
    r.reshape(result, &node.ty.shape).map(Some)
}

/// Leaves a softmax's GEMM as it is, and logs why.
fn refuse(node: &Node, reason: &str) -> Rewritten {
    tracing::debug!("{} is not fused as attention: {reason}", node.origin);
    Ok(None)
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
