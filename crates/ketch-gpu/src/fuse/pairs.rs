//! Finds the GEMMs whose epilogues take neighbouring columns in pairs, as those of [gated layers](crate::gates) do.
//!
//! Such a GEMM's only readers are the slices of its even and its odd columns. Its epilogue starts from those two, and works
//! on vectors half as wide as the kernel's.

use ketch_ir::{Graph, Op, Value};

use super::{Group, Uses};
use crate::gates::column_axis;

/// Whether the node takes the even columns of a GEMM, which gives 0, or the odd ones.
fn parity(graph: &Graph, slice: Value) -> Option<usize> {
    let node = &graph[slice];
    let Op::Slice { starts, steps } = &node.op else { return None };
    let axis = column_axis(graph, node.inputs[0])?;
    let takes_every_other = *graph.shape(node.inputs[0]) == node.ty.shape.with(axis, &node.ty.shape[axis] * 2)
        && steps.iter().enumerate().all(|(own, &step)| step == if own == axis { 2 } else { 1 });
    starts[axis].as_fixed().filter(|_| takes_every_other).map(|start| start as usize)
}

/// The even columns of an anchor, if they and the odd ones are all that reads it.
pub(super) fn even_columns(graph: &Graph, uses: &Uses, anchor: Value) -> Option<Value> {
    let &[first, second] = &uses.users[anchor.index()][..] else { return None };
    match (parity(graph, first)?, parity(graph, second)?) {
        _ if uses.outputs.contains(&anchor) => None,
        (0, 1) => Some(first),
        (1, 0) => Some(second),
        _ => None,
    }
}

impl Group {
    /// The root's even and its odd columns, if the epilogue starts from those.
    pub fn paired_columns(&self, graph: &Graph) -> Option<[Value; 2]> {
        let find = |wanted| self.epilogue.iter().copied().find(|&member| parity(graph, member) == Some(wanted));
        find(0).zip(find(1)).map(Into::into)
    }

    /// How many of the root's columns each result takes.
    pub fn columns_per_result(&self, graph: &Graph) -> usize {
        if self.paired_columns(graph).is_some() { 2 } else { 1 }
    }
}
