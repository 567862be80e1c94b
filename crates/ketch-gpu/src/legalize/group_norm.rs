//! Lets a group norm between convolutions keep their layout.
//!
//! It is written as a norm of `[images, groups, rest]`, and any layout of that shape has the channels first.

use ketch_ir::{Graph, Op, Shape, TensorType, Value};
use ketch_opt::{Matching, Rewriter, Rewritten};

use super::channels_last::has_channels_last;

/// The same norm of `[images, positions..., groups, members]`, whose row-major order has the channels last.
pub fn with_channels_last(r: &mut Rewriter, old: &Graph, norm: Value) -> Rewritten {
    let (node, grouped) = (&old[norm], old.shape(norm));
    let (Op::Normalize { axes, center, epsilon }, Op::Reshape) = (&node.op, &old[node.inputs[0]].op) else {
        return Ok(None);
    };
    let image = old[node.inputs[0]].inputs[0];
    let ([count, channels, positions @ ..], [same_count, groups, ..]) = (&old.shape(image)[..], &grouped[..]) else {
        return Ok(None);
    };
    let Some(members) = groups.as_fixed().filter(|&groups| groups > 0).and_then(|groups| channels.exact_div(groups))
    else {
        return Ok(None);
    };
    let is_group_norm = count == same_count && axes.iter().copied().eq(2..grouped.len()) && !positions.is_empty();
    if !is_group_norm || !has_channels_last(old, image) {
        return Ok(None);
    }

    let (last, x, graph) = (positions.len() + 1, r.copy_of(image), r.graph_mut());
    let pixels = graph.transpose(x, &[0].into_iter().chain(2..=last).chain([1]).collect::<Vec<_>>())?;
    let split = Shape([std::slice::from_ref(count), positions, &[groups.clone(), members]].concat());
    let x = graph.reshape(pixels, split.clone())?;
    let op = Op::Normalize { axes: (1..last).chain([last + 1]).collect(), center: *center, epsilon: *epsilon };
    let y = graph.push(op, &[x], TensorType::new(node.ty.dtype, split))?;
    let y = graph.reshape(y, graph.shape(pixels).clone())?;
    let y = graph.transpose(y, &[0, last].into_iter().chain(1..last).collect::<Vec<_>>())?;
    graph.reshape(y, grouped.clone()).map(Some)
}

/// A reshape that undoes the one before it, as the model's own does after such a norm. Exporters apply one number in between.
pub fn without_round_trip(r: &mut Rewriter, operand: Value, shape: &Shape) -> Rewritten {
    let original = |r: &Rewriter, value: Value| {
        r[value].inputs.first().copied().filter(|&x| r[value].op == Op::Reshape && r.shape(x) == shape)
    };
    let node = r[operand].clone();
    let (Op::Binary(binary), &[x, number]) = (node.op, &node.inputs[..]) else { return Ok(original(r, operand)) };
    let stored = r.unbroadcast(number);
    let (Some(x), true) = (original(r, x), r.shape(stored).count() == 1) else { return Ok(None) };
    r.with_origin(&node.origin, |r| {
        let number = r.graph_mut().reshape(stored, Shape::default().with_rank(shape.len()))?;
        r.graph_mut().binary(binary, x, number).map(Some)
    })
}
