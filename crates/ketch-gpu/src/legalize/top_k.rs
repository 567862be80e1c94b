//! Finds a few of very many elements without sorting them all.
//!
//! Cut a row into parts. Its k largest elements lie in the k parts whose own largest are the largest, so only those are sorted.

use ketch_ir::{Binary, Coordinate, DType, Dim, Graph, Node, Op, Reduce, Result, TensorType, Value};

use super::long_rows::in_parts;
use crate::emit::identity;

/// With fewer elements, sorting them all is as quick as the further launches.
const MANY: i64 = 1 << 19;
/// Shorter parts would leave most of the sorting to do.
const SHORTEST_PART: usize = 16;

/// What to compute in place of a descending sort of `x` along an axis, if few of its positions are wanted.
pub fn among_best_parts(graph: &mut Graph, node: &Node, x: Value, axis: usize) -> Result<Option<Value>> {
    let (shape, wanted) = (graph.shape(x).clone(), node.ty.shape[axis].clone());
    let (Some(length @ 1..), Some(k @ 1..)) = (shape[axis].as_fixed(), wanted.as_fixed()) else { return Ok(None) };
    // Both sorts then have about as many elements.
    let part = 1 << ((length / k).max(1).ilog2() / 2);
    if shape.count().hint() < MANY || part < SHORTEST_PART {
        return Ok(None);
    }
    let sort = |graph: &mut Graph, x: Value, descending: bool| {
        graph.push(
            Op::ArgSort { axis, descending },
            &[x],
            TensorType::new(DType::I64, graph.shape(x).with(axis, &wanted)),
        )
    };
    // Takes positions along the axis, and all of any axis that `at` has only one of.
    let pick = |graph: &mut Graph, x: Value, at: Value| {
        let shape = graph.shape(x).with(axis, &wanted);
        let source = |own| if own == axis { Coordinate::Index(0) } else { Coordinate::Axis(own) };
        graph.push_shaped(Op::Gather((0..shape.len()).map(source).collect()), &[x, at], shape)
    };
    let lowest = graph.constant(identity(Reduce::Max, graph.dtype(x)));
    let parts = in_parts(graph, x, axis, part, Some(lowest))?;
    let peaks = graph.reduce(Reduce::Max, parts, &[axis + 1])?;
    let best = sort(graph, peaks, true)?;
    // They go back into the row's order, which decides between equal elements.
    let order = sort(graph, best, false)?;
    let best = pick(graph, best, order)?;
    let candidates = pick(graph, parts, best)?;
    let candidates = graph.reshape(candidates, shape.with(axis, &wanted * part))?;
    let winners = sort(graph, candidates, true)?;

    let (best, size) = (graph.reshape(best, node.ty.shape.clone())?, graph.size(&Dim::from(part))?);
    let [which, within] = [Binary::Div, Binary::Rem].map(|binary| graph.binary(binary, winners, size));
    let number = pick(graph, best, which?)?;
    let start = graph.binary(Binary::Mul, number, size)?;
    graph.binary(Binary::Add, start, within?).map(Some)
}
