//! Removes and merges views.

use ketch_ir::{Node, Op};

use crate::matching::{Matching, require};
use crate::rewriter::{Rewriter, Rewritten};

/// f(x) = x, for a cast, view, padding or reduction that has nothing to do.
pub fn changes_nothing(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(let Some(&x) = node.inputs.first());
    let idle_if_same_type = match &node.op {
        Op::Cast | Op::Bitcast | Op::Reshape | Op::Broadcast | Op::Pad { .. } | Op::Concat(_) | Op::Reduce(..) => true,
        Op::Transpose(order) => order.is_sorted(),
        Op::Slice { starts, .. } => starts.iter().all(|start| *start == 0),
        _ => false,
    };
    Ok((idle_if_same_type && r[x].ty == node.ty).then_some(x))
}

/// Two reshapes, transpositions or slices = one.
pub fn chain(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(node.op.is_view());
    let inner = &r[node.inputs[0]];
    let op = match (&inner.op, &node.op) {
        (Op::Reshape, Op::Reshape) => Op::Reshape,
        (Op::Transpose(first), Op::Transpose(second)) => Op::Transpose(second.iter().map(|&i| first[i]).collect()),
        (Op::Slice { starts: origins, steps: strides }, Op::Slice { starts, steps }) => Op::Slice {
            starts: (0..starts.len()).map(|axis| &origins[axis] + &starts[axis] * strides[axis]).collect(),
            // A step that saturates is never taken, since its axis holds one element at most.
            steps: strides.iter().zip(steps).map(|(a, b)| a.saturating_mul(*b)).collect(),
        },
        _ => return Ok(None),
    };
    let x = inner.inputs[0];
    r.emit(op, &[x], node.ty.clone()).map(Some)
}

/// A transposition that moves only axes of size one = a reshape.
pub fn transpose_of_ones(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(let Op::Transpose(order) = &node.op);
    require!(order.iter().zip(node.ty.shape.iter()).filter(|(_, size)| **size != 1).is_sorted_by_key(|axis| axis.0));
    r.reshape(node.inputs[0], &node.ty.shape).map(Some)
}

/// reshape(f(reshape(x))) = f(x) where the shape comes back, as in a rotary embedding that unbinds and stacks its pairs.
pub fn around_function(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(let (Op::Reshape, &[result]) = (&node.op, &node.inputs[..]));
    require!(let (&Op::Unary(function), &[operand]) = (&r[result].op, &r[result].inputs[..]));
    require!(let Some([x]) = r.operands(operand, &Op::Reshape));
    require!(*r.shape(x) == node.ty.shape && !r.is_shared(result));
    let origin = r[result].origin.clone();
    r.with_origin(&origin, |r| r.emit(Op::Unary(function), &[x], node.ty.clone())).map(Some)
}
