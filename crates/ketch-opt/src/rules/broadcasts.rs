//! Moves work in front of broadcasts, where there is less of it.

use ketch_ir::{Dim, Node, Op, Result, Shape, TensorType};

use crate::matching::{Matching, collapsed, require};
use crate::rewriter::{Rewriter, Rewritten};

/// f(broadcast(a), broadcast(b)) = broadcast(f(a, b)), along the axes on which every operand repeats.
pub fn elementwise_first(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(node.op.is_elementwise() && node.inputs.iter().all(|&input| r[input].op == Op::Broadcast));
    let repeats: Vec<_> = node.inputs.iter().map(|&input| r.repeats(input)).collect();
    let common: Vec<_> = (0..node.ty.shape.len()).map(|axis| repeats.iter().all(|repeats| repeats[axis])).collect();
    let small = collapsed(&node.ty.shape, &common);
    require!(small != node.ty.shape);
    let inputs: Vec<_> = node.inputs.iter().map(|&x| r.broadcast(r.unbroadcast(x), &small)).collect::<Result<_>>()?;
    let result = r.emit(node.op.clone(), &inputs, TensorType::new(node.ty.dtype, small))?;
    r.broadcast(result, &node.ty.shape).map(Some)
}

/// view(broadcast(x)) = broadcast(view(x))
pub fn view_first(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(node.op.is_view());
    require!(let Some([x]) = r.operands(node.inputs[0], &Op::Broadcast));
    let repeats = r.repeats(node.inputs[0]);
    let small = match &node.op {
        Op::Transpose(order) => r.transpose(x, order.clone())?,
        Op::Slice { starts, steps } => {
            let start = |(start, &repeats): (&Dim, &bool)| if repeats { 0.into() } else { start.clone() };
            let starts = starts.iter().zip(&repeats).map(start).collect();
            r.slice(x, starts, steps.clone(), collapsed(&node.ty.shape, &repeats))?
        }
        Op::Reshape => {
            require!(let Some(repeats) = repeats_after_reshape(r.shape(node.inputs[0]), &repeats, &node.ty.shape));
            r.reshape(x, &collapsed(&node.ty.shape, &repeats))?
        }
        _ => x,
    };
    r.broadcast(small, &node.ty.shape).map(Some)
}

/// Which axes of `to` repeat, unless one of them mixes axes of `from` that repeat with axes that do not.
fn repeats_after_reshape(from: &Shape, repeats: &[bool], to: &Shape) -> Option<Vec<bool>> {
    let axes: Vec<(&Dim, bool)> = from.iter().zip(repeats.iter().copied()).filter(|(size, _)| **size != 1).collect();
    let mut result = Vec::new();
    for run in axes.chunk_by(|a, b| a.1 == b.1) {
        let (wanted, mut taken): (Dim, Dim) = (run.iter().map(|axis| axis.0).product(), 1.into());
        while taken != wanted {
            taken = taken * to.get(result.len())?;
            result.push(run[0].1);
        }
    }
    to[result.len()..].iter().all(|size| *size == 1).then(|| {
        result.resize(to.len(), false);
        result
    })
}
