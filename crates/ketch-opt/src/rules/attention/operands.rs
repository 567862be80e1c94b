//! Simplifies the operands of attention.

use ketch_ir::{Graph, Node, Op, Shape, SoftmaxGuard, Value};

use crate::matching::{Matching, require};
use crate::rewriter::{Rewriter, Rewritten};

/// attention(q, k, v, 0) = attention(q, k, v) and attention(q, k, v, bias, true) = attention(q, k, v, bias)
pub fn idle_mask(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(let (&Op::Attention { mut scoring, mask: None }, Some((&last, others))) = (&node.op, node.inputs.split_last()));
    require!(matches!((others.len(), r.scalar(last)), (3, Some(0.0)) | (4, Some(1.0))));
    if scoring.guard == SoftmaxGuard::Kept {
        scoring.guard = SoftmaxGuard::None;
    }
    r.emit(Op::Attention { scoring, mask: None }, others, node.ty.clone()).map(Some)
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
