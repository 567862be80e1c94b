//! Constant tables of indices, such as a Resize's.

use ketch_ir::{DType, Dim, Graph, Op, Result, Tensor, Value};
use ketch_opt::{Rewriter, Rewritten};

/// A larger table is not worth looking through.
const MOST_INDICES: usize = 1 << 16;

/// The table as int32, in which it takes half the loads and registers, if it is one that has no negative index.
pub fn narrowed(r: &mut Rewriter, indices: Value) -> Rewritten {
    let Some(table) = r.as_constant(indices).filter(|table| table.dtype() == DType::I64 && table.len() <= MOST_INDICES)
    else {
        return Ok(None);
    };
    let table = table.computed()?;
    let narrow = table.elements::<i64>()?.iter().map(|&index| i32::try_from(index).ok().filter(|&index| index >= 0));
    let narrow = narrow.collect::<Option<Vec<_>>>().map(|narrow| Tensor::new(table.shape(), &narrow)).transpose()?;
    narrow.map(|narrow| r.emit(Op::Constant(narrow.clone()), &[], narrow.ty())).transpose()
}

/// Whether these are such a table, and need no check along an axis of this size.
pub fn are_surely_below(graph: &Graph, indices: Value, size: &Dim) -> bool {
    let (Some(table), Some(size)) = (graph.as_constant(indices), size.as_fixed()) else { return false };
    let fit = |part: &Tensor| -> Result<bool> {
        Ok(part.elements::<i32>()?.iter().all(|&index| (0..size).contains(&index.into())))
    };
    table.len() <= MOST_INDICES && table.all(&mut |part| fit(part).unwrap_or(false)).unwrap_or(false)
}
