//! Rewrites that spare kernels where a model takes one step at a time, and so waits mostly for their latency.

use ketch_ir::{Binary, Combine, Compare, DType, Graph, Node, Op, Result, Shape, Source, TensorType, Unary, Value};

use crate::fuse::twins::is_vector_product;

/// `(x g / r) W = (x g W) / r`, where `r` is the root mean square of the vector `x`.
///
/// The sum of squares is written as a product of the same size, which makes it a twin in the same kernel.
pub fn with_norm_deferred(graph: &mut Graph, product: Value) -> Result<Option<Value>> {
    let Node { inputs, ty, .. } = graph[product].clone();
    let (normalized, gain) = match graph[inputs[0]].clone() {
        Node { op: Op::Binary(Binary::Mul), inputs, .. } if matches!(graph[inputs[0]].op, Op::Normalize { .. }) => {
            (inputs[0], Some(inputs[1]))
        }
        Node { op: Op::Binary(Binary::Mul), inputs, .. } => (inputs[1], Some(inputs[0])),
        _ => (inputs[0], None),
    };
    let Op::Normalize { ref axes, center: false, epsilon } = graph[normalized].op else { return Ok(None) };
    if !is_vector_product(graph, product) || axes.last() != Some(&(ty.shape.len() - 1)) {
        return Ok(None);
    }
    let (x, matrix) = (graph[normalized].inputs[0], graph.shape(inputs[1]).clone());
    let column = shared(graph, Op::Reshape, &[x], TensorType::new(ty.dtype, matrix.with(1, 1)))?;
    let columns = shared(graph, Op::Broadcast, &[column], TensorType::new(ty.dtype, matrix.clone()))?;
    let left = gain.map_or(Ok(x), |gain| shared(graph, Op::Binary(Binary::Mul), &[x, gain], graph[x].ty.clone()))?;
    let sums = graph.push(Op::MatMul, &[left, inputs[1]], ty.clone())?;
    let squares = shared(graph, Op::MatMul, &[x, columns], ty)?;
    let count = graph.size(&matrix[0]).and_then(|count| graph.cast(count, DType::F32))?;
    let (mean, epsilon) = (graph.binary(Binary::Div, squares, count)?, f32::from_bits(epsilon));
    let epsilon = graph.scalar_like(x, epsilon.into());
    let root = graph.binary(Binary::Add, mean, epsilon).and_then(|sum| graph.unary(Unary::Sqrt, sum))?;
    graph.binary(Binary::Div, sums, root).map(Some)
}

/// Adds a node, unless a recent one is equal.
fn shared(graph: &mut Graph, op: Op, inputs: &[Value], ty: TensorType) -> Result<Value> {
    const RECENT: usize = 256;
    let is_equal = |&value: &Value| graph[value].inputs == inputs && graph[value].op == op && graph[value].ty == ty;
    graph.values().rev().take(RECENT).find(is_equal).map_or_else(|| graph.push(op, inputs, ty), Ok)
}

/// Putting one step into a cache that has just grown, and so is copied anyway, is a choice for each element.
pub fn scatter_as_choice(graph: &mut Graph, node: &Node, inputs: &[Value]) -> Result<Option<Value>> {
    let (Op::Scatter(sources, Combine::Replace), &[data, step, index]) = (&node.op, inputs) else { return Ok(None) };
    let shape = &node.ty.shape;
    let Some(axis) = sources.iter().position(|&source| source == Source::Index(0)) else { return Ok(None) };
    let is_in_order = (0..shape.len()).all(|other| other == axis || sources[other] == Source::Axis(other));
    if !matches!(graph[data].op, Op::Pad { .. }) || !is_in_order || *graph.shape(step) != shape.with(axis, 1) {
        return Ok(None);
    }
    // Looking the index up checks it, and counts a negative one from the end.
    let places = graph.iota(shape[axis].clone())?;
    let place = graph.push_shaped(Op::Gather(vec![Source::Index(0)]), &[places, index], graph.shape(index).clone())?;
    let places = graph.reshape(places, Shape::default().with_rank(shape.len()).with(axis, &shape[axis]))?;
    let is_new = graph.compare(Compare::Equal, places, place)?;
    graph.select(is_new, step, data).map(Some)
}
