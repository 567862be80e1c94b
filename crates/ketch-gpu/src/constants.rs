//! Makes constants from others along one axis, for the passes that rewrite weights. The results may be deferred.

use ketch_cpu::fold;
use ketch_ir::{Dim, Op, Result, Tensor, TensorType};

/// A primitive's result, which has the type of `shape_of` but for the size of one axis.
pub fn applied(op: Op, operands: &[&Tensor], shape_of: &Tensor, (axis, size): (usize, usize)) -> Result<Tensor> {
    fold(&op, operands, &TensorType::new(shape_of.dtype(), shape_of.ty().shape.with(axis, size)))
}

pub fn part(tensor: &Tensor, axis: usize, start: usize, size: usize) -> Result<Tensor> {
    let (mut starts, steps) = (vec![Dim::fixed(0); tensor.shape().len()], vec![1; tensor.shape().len()]);
    starts[axis] = start.into();
    applied(Op::Slice { starts, steps }, &[tensor], tensor, (axis, size))
}
