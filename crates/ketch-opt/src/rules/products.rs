//! Gives matrix products and convolutions the operands that targets handle best.

use ketch_ir::{Dim, Node, Op, PadMode, Pool, Shape};

use super::constants::{Known, all_elements};
use crate::matching::{Matching, require};
use crate::rewriter::{Rewriter, Rewritten};

/// A product with the same matrix throughout the batch = a product with one shared matrix.
pub fn shared_matrix(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(let (Op::MatMul, &[a, b]) = (&node.op, &node.inputs[..]));
    let (source, batch) = (r.unbroadcast(b), r.shape(b).len() - 2);
    let is_worth_it = source != b || r.as_constant(b).is_some();
    require!(batch > 0 && is_worth_it && r.shape(source)[..batch].iter().all(|size| *size == 1));
    let [stored, whole] = [source, b].map(|value| Shape(r.shape(value)[batch..].to_vec()));
    let matrix = r.reshape(source, &stored)?;
    let matrix = r.broadcast(matrix, &whole)?;
    r.with_inputs(node, &[a, matrix]).map(Some)
}

/// Weights that are a broadcast constant = that constant in full, which a target can pack.
pub fn dense_weights(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(let (Op::MatMul | Op::Conv { .. } | Op::ConvTranspose { .. }, &[x, weights]) = (&node.op, &node.inputs[..]));
    require!(r.as_constant(weights).is_none() && (node.op != Op::MatMul || r.shape(weights).len() == 2));
    require!(let Some(known) = Known::find(r, weights));
    require!(r.may_grow(known.peak().saturating_mul(r.dtype(weights).bytes())));
    let weights = r.emit_as_is(Op::Constant(known.expand()?), Vec::new(), r[weights].ty.clone())?;
    r.with_inputs(node, &[x, weights]).map(Some)
}

/// conv(pad(x, 0)) = conv(x) with more padding, and so for a summing pool.
pub fn absorb_padding(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(matches!(node.op, Op::Conv { .. } | Op::Pool(Pool::Sum, _)));
    require!(let Node { op: Op::Pad { before, mode: PadMode::Constant }, inputs: padded, ty, .. } = &r[node.inputs[0]]);
    require!(r.scalar(padded[1]) == Some(0.0) && r.shape(padded[0])[..2] == ty.shape[..2]);
    let (mut op, mut inputs) = (node.op.clone(), node.inputs.clone());
    require!(let (Op::Conv { window, .. } | Op::Pool(_, window)) = &mut op);
    window.before.iter_mut().zip(&before[2..]).for_each(|(own, more)| *own = &*own + more);
    inputs[0] = padded[0];
    r.emit(op, &inputs, node.ty.clone()).map(Some)
}

/// A convolution without the outer taps that only ever meet padding, as a wide dilation's do on a small image.
pub fn drop_idle_taps(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(let (Op::Conv { window, groups }, &[x, weights]) = (&node.op, &node.inputs[..]));
    let (mut window, mut shape) = (window.clone(), r.shape(weights).clone());
    let mut starts = vec![Dim::fixed(0); shape.len()];
    for axis in 0..window.size.len() {
        let sizes = [&r.shape(x)[axis + 2], &node.ty.shape[axis + 2], &window.before[axis]].map(Dim::as_fixed);
        let [Some(size), Some(results @ 1..), Some(before @ 0..)] = sizes else { continue };
        let (stride, dilation) = (window.strides[axis] as i64, window.dilations[axis] as i64);
        // The last result's taps reach furthest in, and the first one's stay in the longest.
        let first = ((before - (results - 1) * stride + dilation - 1).div_euclid(dilation)).clamp(0, before / dilation);
        let last = ((size - 1 + before) / dilation).min(window.size[axis] as i64 - 1);
        if first <= last {
            (window.size[axis], window.before[axis]) =
                ((last - first + 1) as usize, (before - first * dilation).into());
            (starts[axis + 2], shape[axis + 2]) = (first.into(), window.size[axis].into());
        }
    }
    // An infinite weight would make NaN of the padding.
    require!(
        shape != *r.shape(weights) && r.as_constant(weights).is_some() && all_elements(r, weights, f64::is_finite)
    );
    let weights = r.slice(weights, starts, vec![1; shape.len()], shape)?;
    r.emit(Op::Conv { window, groups: *groups }, &[x, weights], node.ty.clone()).map(Some)
}
