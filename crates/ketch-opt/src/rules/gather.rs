//! Gathers that are simpler than they look.

use ketch_ir::{Coordinate, Dim, Graph, Node, Op, Shape, Value};

use crate::matching::{Matching, require};
use crate::rewriter::{Rewriter, Rewritten};

/// gather(x, broadcast(i)) = gather(x, i), since indices broadcast by themselves.
pub fn unbroadcast_indices(r: &mut Rewriter, node: &Node) -> Rewritten {
    let first_index = match node.op {
        Op::Gather(_) => 1,
        Op::Scatter(..) => 2,
        _ => return Ok(None),
    };
    let mut inputs = node.inputs.clone();
    inputs[first_index..].iter_mut().for_each(|index| *index = r.unbroadcast(*index));
    require!(inputs != node.inputs);
    r.with_inputs(node, &inputs).map(Some)
}

/// The coordinate `start + i * step`, where `i` is the position on an axis of the result, or zero.
pub(super) struct Progression {
    pub start: Dim,
    pub step: i64,
    pub along: Option<usize>,
}

impl Progression {
    /// Its length, given the shape of a gather's result or of a scatter's updates.
    pub fn count(&self, walked: &Shape) -> Dim {
        self.along.map_or(1.into(), |along| walked[along].clone())
    }
}

/// One for each axis of the data, if each steps evenly and stays in range.
pub(super) fn progressions(
    graph: &Graph,
    sources: &[Coordinate],
    data: Value,
    indices: &[Value],
) -> Option<Vec<Progression>> {
    let coordinate = |(source, size): (&Coordinate, &Dim)| match *source {
        Coordinate::Axis(axis) => Some(Progression { start: 0.into(), step: 1, along: Some(axis) }),
        Coordinate::Index(operand) => progression(graph, indices[operand], size),
    };
    sources.iter().zip(graph.shape(data).iter()).map(coordinate).collect()
}

/// How many of them step along an axis.
pub(super) fn walkers(axes: &[Progression], axis: usize) -> usize {
    axes.iter().filter(|coordinate| coordinate.along == Some(axis)).count()
}

/// A gather whose every coordinate steps evenly along an axis of its own = a view.
pub fn as_view(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(let Op::Gather(sources) = &node.op);
    let (data, shape) = (node.inputs[0], &node.ty.shape);
    require!(let Some(axes) = progressions(r, sources, data, &node.inputs[1..]));
    require!((0..shape.len()).all(|axis| walkers(&axes, axis) <= 1));

    let sizes = axes.iter().map(|axis| axis.count(shape)).collect();
    let (starts, steps) = axes.iter().map(|axis| (axis.start.clone(), axis.step)).unzip();
    let sliced = r.slice(data, starts, steps, sizes)?;
    let mut order: Vec<usize> = (0..axes.len()).collect();
    order.sort_by_key(|&axis| axes[axis].along);
    let ordered = r.transpose(sliced, order)?;
    let walked: Shape =
        (0..shape.len()).map(|i| if walkers(&axes, i) == 1 { shape[i].clone() } else { 1.into() }).collect();
    let placed = r.reshape(ordered, &walked)?;
    r.broadcast(placed, shape).map(Some)
}

/// What an index operand amounts to on an axis of this size, if it steps evenly and stays in range.
fn progression(graph: &Graph, index: Value, size: &Dim) -> Option<Progression> {
    let shape = graph.shape(index);
    let mut varying = (0..shape.len()).filter(|&axis| shape[axis] != 1);
    let (along, None) = (varying.next(), varying.next()) else { return None };
    if graph[graph.operands(index, &Op::Reshape).map_or(index, |[x]| x)].op == Op::Iota {
        let length = shape.count();
        return (!length.equals(1) && !size.less_than(length)).then(|| Progression { start: 0.into(), step: 1, along });
    }
    let values = graph.as_constant(index)?.to_f64().ok()?;
    let (first, last) = (*values.first()?, *values.last()?);
    let step = values.get(1).map_or(1.0, |second| second - first);
    let even = step != 0.0 && (first < 0.0) == (last < 0.0) && values.windows(2).all(|pair| pair[1] - pair[0] == step);
    let in_range = |index: f64| Dim::fixed(if index < 0.0 { -1.0 - index } else { index } as i64).less_than(size);
    let start = if first < 0.0 { size + first as i64 } else { Dim::fixed(first as i64) };
    (even && in_range(first) && in_range(last)).then_some(Progression { start, step: step as i64, along })
}
