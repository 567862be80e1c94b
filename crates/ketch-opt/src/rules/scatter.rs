//! Scatters that are simpler than they look.

use ketch_ir::{Binary, Combine, DType, Dim, Node, Op, PadMode, Result, Shape, Tensor, TensorType, Value};

use super::gather::{Progression, progressions, walkers};
use crate::matching::require;
use crate::rewriter::{Rewriter, Rewritten};

/// A scatter into a slice, as PyTorch writes `x[a:b:c] = y`, = a choice between the data and the padded updates.
///
/// That fuses, where a scatter takes a copy and a kernel. An input is left to the scatter, which may change it in place.
pub fn as_selection(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(let (Op::Scatter(sources, combine), &[data, updates, ref indices @ ..]) = (&node.op, &node.inputs[..]));
    require!(!matches!(r[data].op, Op::Input(_)) && !r.shape(updates).count().equals(0));
    require!(let Some(axes) = progressions(r, sources, data, indices));
    let walked = r.shape(updates).clone();
    require!(axes.iter().all(|axis| axis.step > 0));
    // No two updates meet.
    require!(
        (0..walked.len()).all(|axis| walkers(&axes, axis) == 1 || (walkers(&axes, axis) == 0 && walked[axis] == 1))
    );

    let mut order: Vec<usize> = (0..walked.len()).collect();
    order.sort_by_key(|&own| axes.iter().position(|axis| axis.along == Some(own)));
    let counts: Shape = axes.iter().map(|axis| axis.count(&walked)).collect();
    let ordered = r.transpose(updates, order)?;
    let mut spread = r.reshape(ordered, &counts)?;
    let mut is_updated = None;
    for (axis, positions) in axes.iter().enumerate().filter(|&(axis, _)| counts[axis] != node.ty.shape[axis]) {
        spread = at_positions(r, spread, axis, positions, &node.ty.shape[axis])?;
        let line = Shape(vec![1.into(); axes.len()]).with(axis, &counts[axis]);
        let marks = r.filled(&TensorType::new(DType::Bool, line), 1.0)?;
        let marks = at_positions(r, marks, axis, positions, &node.ty.shape[axis])?;
        let own = r.broadcast(marks, &node.ty.shape)?;
        is_updated = Some(is_updated.map_or(Ok(own), |others| r.binary(Binary::And, others, own))?);
    }
    let updated = match *combine {
        Combine::Replace => spread,
        Combine::With(binary) => r.binary(binary, data, spread)?,
    };
    is_updated.map_or(Ok(updated), |chosen| r.emit(Op::Select, &[chosen, updated, data], node.ty.clone())).map(Some)
}

/// Moves the elements along an axis to these positions among `size`, and puts zeros at the others.
fn at_positions(r: &mut Rewriter, mut x: Value, axis: usize, positions: &Progression, size: &Dim) -> Result<Value> {
    let (shape, zero) = (r.shape(x).clone(), r.constant(Tensor::zeros(r.dtype(x), &[])?)?);
    let pad = |r: &mut Rewriter, x: Value, before: &Dim, padded: Shape| {
        let before = Shape(vec![0.into(); padded.len()]).with(axis, before).0;
        r.shaped(Op::Pad { before, mode: PadMode::Constant }, &[x, zero], padded)
    };
    if positions.step > 1 {
        let mut single = shape.clone();
        single.insert(axis + 1, 1.into());
        x = r.reshape(x, &single)?;
        x = pad(r, x, &0.into(), single.with(axis + 1, positions.step))?;
        x = r.reshape(x, &shape.with(axis, &shape[axis] * positions.step))?;
        let span = (&shape[axis] - 1) * positions.step + 1;
        x = r.slice(x, vec![0.into(); shape.len()], vec![1; shape.len()], shape.with(axis, span))?;
    }
    pad(r, x, &positions.start, shape.with(axis, size))
}
