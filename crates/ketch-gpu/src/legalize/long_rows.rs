//! Spreads a few very long reductions over the GPU. A kernel gives each row one block at most, so they go in two stages.

use ketch_ir::{Binary, Coordinate, DType, Dim, Graph, Node, Op, PadMode, Reduce, Result, TensorType, Unary, Value};

use super::channels_last::has_channels_last;
use crate::emit::identity;
use crate::settings::Settings;

/// From this many terms on, one block takes several times as long as the launches that splitting adds.
const LONG: usize = 1 << 17;
/// The same for rows that lie side by side, of which a block reads only a few bytes at each place.
const LONG_SPREAD: usize = 3000;
/// An extreme is split sooner where that needs no padding, since dynamic quantisation has one before each GEMM.
const LONG_EXTREME: usize = 1 << 14;
/// An axis of fewer positions leaves too few parts.
const FEW: usize = 16;
/// The fewest terms in a part.
const SHORTEST_PART: usize = 1 << 11;
const SHORTEST_SPREAD_PART: usize = 1 << 6;
/// The parts that each multiprocessor should get.
const PARTS_EACH: usize = 8;

/// What to compute in place of a reduction, a search or a softmax of `x`, if its rows are long and few.
pub fn in_stages(graph: &mut Graph, node: &Node, x: Value, settings: &Settings) -> Result<Option<Value>> {
    let is_long = |axes: &[usize]| is_long(graph, x, axes, settings);
    match node.op {
        Op::Reduce(reduce @ (Reduce::Max | Reduce::Min), ref axes) if ends_with_many(graph, x, axes) => {
            let partial = graph.reduce(reduce, x, &axes[axes.len() - 1..])?;
            graph.reduce(reduce, partial, axes).map(Some)
        }
        Op::Reduce(reduce, ref axes) if is_long(axes) && (reduce != Reduce::Mean || node.ty.dtype.is_float()) => {
            let terms = widened(graph, x)?;
            let result = reduction(graph, reduce, terms, axes, settings)?;
            graph.cast(result, node.ty.dtype).map(Some)
        }
        Op::ArgReduce { axis, largest, last } if is_long(&[axis]) => {
            search(graph, x, axis, (largest, last), settings).map(Some)
        }
        Op::Softmax { axis, log } if is_long(&[axis]) => softmax(graph, x, axis, log, settings).map(Some),
        _ => Ok(None),
    }
}

/// The terms of a row, and the rows.
fn counts(graph: &Graph, x: Value, axes: &[usize]) -> (usize, usize) {
    let sizes = graph.shape(x).hints();
    let terms: usize = axes.iter().map(|&axis| sizes[axis]).product();
    (terms, sizes.iter().product::<usize>() / terms)
}

fn is_long(graph: &Graph, x: Value, axes: &[usize], settings: &Settings) -> bool {
    let (terms, rows) = counts(graph, x, axes);
    match is_spread(graph, x, axes) {
        true => terms >= LONG_SPREAD && rows <= PARTS_EACH * settings.multiprocessors(),
        false => terms >= LONG && rows <= settings.multiprocessors(),
    }
}

/// Whether neighbours in memory are likely to be in different rows.
fn is_spread(graph: &Graph, x: Value, axes: &[usize]) -> bool {
    let sizes = graph.shape(x).hints();
    let inner =
        if has_channels_last(graph, x) && sizes[1] > 1 { Some(1) } else { sizes.iter().rposition(|&size| size > 1) };
    inner.is_some_and(|inner| !axes.contains(&inner) && sizes[inner] >= FEW)
}

/// Whether the last of the axes alone makes a good first stage.
fn ends_with_many(graph: &Graph, x: Value, axes: &[usize]) -> bool {
    let ((terms, rows), sizes) = (counts(graph, x, axes), graph.shape(x).hints());
    terms > LONG_EXTREME && rows <= FEW && axes.last().is_some_and(|&last| (FEW..=terms / FEW).contains(&sizes[last]))
}

/// A partial result must not be rounded to 16 bits.
fn widened(graph: &mut Graph, x: Value) -> Result<Value> {
    if matches!(graph.dtype(x), DType::F16 | DType::Bf16) { graph.cast(x, DType::F32) } else { Ok(x) }
}

/// Cuts an axis in two: its parts, and the positions in each. `fill` pads the last part, or else its last element does.
pub(super) fn in_parts(graph: &mut Graph, x: Value, axis: usize, part: usize, fill: Option<Value>) -> Result<Value> {
    let shape = graph.shape(x).clone();
    let parts = shape[axis].ceil_div(part);
    let padded = if &parts * part == shape[axis] {
        x
    } else {
        let mode = if fill.is_some() { PadMode::Constant } else { PadMode::Edge };
        let (pad, operands) = (Op::Pad { before: vec![0.into(); shape.len()], mode }, [x].into_iter().chain(fill));
        graph.push_shaped(pad, &operands.collect::<Vec<_>>(), shape.with(axis, &parts * part))?
    };
    graph.split_axis(padded, axis, &[parts, part.into()])
}

/// The terms in a part that fills the GPU.
fn part_terms(graph: &Graph, x: Value, axes: &[usize], settings: &Settings) -> usize {
    if is_spread(graph, x, axes) {
        return counts(graph, x, axes).0.isqrt().max(SHORTEST_SPREAD_PART).next_power_of_two();
    }
    let all = graph.shape(x).count().hint() as usize;
    1 << (all / (PARTS_EACH * settings.multiprocessors())).max(SHORTEST_PART).ilog2()
}

fn reduction(graph: &mut Graph, reduce: Reduce, x: Value, axes: &[usize], settings: &Settings) -> Result<Value> {
    let (shape, dtype) = (graph.shape(x).clone(), graph.dtype(x));
    let combine = if reduce == Reduce::Mean { Reduce::Sum } else { reduce };
    // The longest axis is cut, and the first stage takes all of the others.
    let axis = axes.iter().copied().rev().max_by_key(|&axis| shape[axis].hint()).unwrap_or(0);
    let others = counts(graph, x, axes).0 / shape[axis].hint() as usize;
    let part = 1 << (part_terms(graph, x, axes, settings) / others).clamp(1, shape[axis].hint() as usize).ilog2();
    let fill = graph.constant(identity(combine, dtype));
    let parts = in_parts(graph, x, axis, part, Some(fill))?;
    let within: Vec<_> = axes.iter().map(|&own| own + usize::from(own >= axis)).collect();
    let partial = graph.reduce(combine, parts, &within)?;
    let total = graph.reduce(combine, partial, &[axis])?;
    let total = graph.reshape(total, axes.iter().fold(shape.clone(), |shape, &axis| shape.with(axis, 1)))?;
    if reduce != Reduce::Mean {
        return Ok(total);
    }
    let count = graph.size(&axes.iter().map(|&axis| &shape[axis]).product::<Dim>())?;
    let count = graph.cast(count, dtype)?;
    graph.binary(Binary::Div, total, count)
}

/// Finds each part's winner, and then the winner among those. Ties go the same way in both.
fn search(
    graph: &mut Graph,
    x: Value,
    axis: usize,
    (largest, last): (bool, bool),
    settings: &Settings,
) -> Result<Value> {
    let find = |graph: &mut Graph, x: Value, axis: usize| {
        let ty = TensorType::new(DType::I64, graph.shape(x).with(axis, 1));
        graph.push(Op::ArgReduce { axis, largest, last }, &[x], ty)
    };
    let pick = |graph: &mut Graph, x: Value, axis: usize, at: Value| {
        let source = |own| if own == axis { Coordinate::Index(0) } else { Coordinate::Axis(own) };
        let shape = graph.shape(at).clone();
        graph.push_shaped(Op::Gather((0..shape.len()).map(source).collect()), &[x, at], shape)
    };
    let (shape, part) = (graph.shape(x).clone(), part_terms(graph, x, &[axis], settings));
    let parts = in_parts(graph, x, axis, part, None)?;
    let within = find(graph, parts, axis + 1)?;
    let winners = pick(graph, parts, axis + 1, within)?;
    let best_part = find(graph, winners, axis)?;
    let (offset, part) = (pick(graph, within, axis, best_part)?, graph.size(&part.into())?);
    let start = graph.binary(Binary::Mul, best_part, part)?;
    let (position, end) = (graph.binary(Binary::Add, start, offset)?, graph.size(&(&shape[axis] - 1))?);
    // The padding repeats the last element, and so stands for it.
    let position = graph.binary(Binary::Min, position, end)?;
    graph.reshape(position, shape.with(axis, 1))
}

fn softmax(graph: &mut Graph, input: Value, axis: usize, log: bool, settings: &Settings) -> Result<Value> {
    let x = widened(graph, input)?;
    let most = reduction(graph, Reduce::Max, x, &[axis], settings)?;
    let shifted = graph.binary(Binary::Sub, x, most)?;
    let powers = graph.unary(Unary::Exp, shifted)?;
    let sum = reduction(graph, Reduce::Sum, powers, &[axis], settings)?;
    let result = if log {
        let logarithm = graph.unary(Unary::Log, sum)?;
        graph.binary(Binary::Sub, shifted, logarithm)?
    } else {
        graph.binary(Binary::Div, powers, sum)?
    };
    graph.cast(result, graph.dtype(input))
}
