//! Foresees a value's layout, which is chosen only after legalization.

use ketch_ir::{Graph, Op, Value};

use crate::fuse::is_elementwise;

/// How far back it looks.
const MOST_NODES: usize = 32;

/// Whether axis 1 will be innermost, as it is after a convolution, or after a transpose that has brought the last axis there.
pub fn has_channels_last(graph: &Graph, value: Value) -> bool {
    let mut found = vec![value];
    (0..MOST_NODES).any(|position| {
        let Some(node) = found.get(position).map(|&value| &graph[value]) else { return false };
        match &node.op {
            Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Pool(..) => return true,
            Op::Transpose(order) => return order.len() > 2 && order[1] == order.len() - 1,
            Op::Reshape if node.ty.shape.len() > 2 && graph.shape(node.inputs[0]).starts_with(&node.ty.shape[..2]) => {
                found.extend(&node.inputs)
            }
            op if is_elementwise(op) || matches!(op, Op::Concat(_)) => found.extend(&node.inputs),
            _ => {}
        }
        false
    })
}
