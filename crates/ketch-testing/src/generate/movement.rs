//! Steps that move elements.

use ketch_ir::{Binary, Combine, Coordinate, DType, Dim, Op, PadMode, Result, Shape, Value};

use super::{Builder, suits};

pub fn view(b: &mut Builder) -> Result<Value> {
    let x = b.any()?;
    let mut shape = b.shape(x);
    match b.rng.usize(..8) {
        0 | 1 => {
            let mut order: Vec<usize> = (0..shape.len()).collect();
            b.rng.shuffle(&mut order);
            b.graph.transpose(x, &order)
        }
        2 | 3 => {
            let sliced = slice(b, x)?;
            if b.one_in(3) { slice(b, sliced) } else { Ok(sliced) }
        }
        4 => {
            // A new axis that repeats, perhaps merged with a neighbour as tiling and nearest resizing do.
            let axis = b.rng.usize(..=shape.len());
            shape.insert(axis, 1.into());
            let x = b.graph.reshape(x, shape.clone())?;
            let repeats = if b.one_in(3) { b.dim() } else { 2.into() };
            let repeated = b.graph.broadcast(x, &shape.with(axis, repeats))?;
            if b.rng.bool() { merge_axes(b, repeated) } else { Ok(repeated) }
        }
        5 => merge_axes(b, x),
        _ => {
            let x = if b.one_in(3) { merge_axes(b, x)? } else { x };
            let (axis, mut shape) = (b.axis(x)?, b.shape(x));
            let factors: Vec<usize> = (1..=16).filter(|&factor| shape[axis].exact_div(factor).is_some()).collect();
            let factor = b.choose(&factors);
            shape[axis] = shape[axis].floor_div(factor);
            shape.insert(axis + b.rng.usize(..2), factor.into());
            b.graph.reshape(x, shape)
        }
    }
}

fn merge_axes(b: &mut Builder, x: Value) -> Result<Value> {
    let (axis, mut shape) = (b.axis(x)?, b.shape(x));
    suits(axis > 0)?;
    let inner = shape.remove(axis);
    b.graph.reshape(x, shape.with(axis - 1, &shape[axis - 1] * inner))
}

/// A place to cut an axis, often a multiple of eight.
fn cut(b: &mut Builder, size: &Dim) -> i64 {
    let position = b.rng.i64(0..size.hint().max(1));
    if b.rng.bool() { position } else { position / 8 * 8 }
}

fn slice(b: &mut Builder, x: Value) -> Result<Value> {
    let axis = b.axis(x)?;
    let size = b.shape(x)[axis].clone();
    let (skipped, step) = (cut(b, &size), b.choose(&[1i64, 1, 1, 1, 2, 3, -1, -2]));
    let most = (&size - skipped).ceil_div(step.abs());
    let length = if b.rng.bool() { &most - cut(b, &most) } else { most };
    b.graph.slice(x, axis, if step > 0 { skipped.into() } else { size - 1 - skipped }, step, length)
}

pub fn pad(b: &mut Builder) -> Result<Value> {
    let x = b.any()?;
    let axes = b.axes(x)?;
    let mode = b.choose(&[PadMode::Constant, PadMode::Constant, PadMode::Edge, PadMode::Reflect, PadMode::Wrap]);
    pad_axes(b, x, &axes, mode)
}

pub fn pad_axes(b: &mut Builder, x: Value, axes: &[usize], mode: PadMode) -> Result<Value> {
    let mut shape = b.shape(x);
    let mut before = vec![Dim::fixed(0); shape.len()];
    for &axis in axes {
        before[axis] = b.rng.usize(..4).into();
        shape[axis] = &shape[axis] + &before[axis] + b.rng.usize(..4);
    }
    let mut inputs = vec![x];
    if mode == PadMode::Constant {
        let zero = b.rng.bool();
        inputs.push(if zero { b.graph.scalar_like(x, 0.0) } else { b.operand(b.graph.dtype(x), &Shape::default())? });
    }
    b.graph.push_shaped(Op::Pad { before, mode }, &inputs, shape)
}

pub fn concat(b: &mut Builder) -> Result<Value> {
    let x = b.any()?;
    let (axis, shape, dtype) = (b.axis(x)?, b.shape(x), b.graph.dtype(x));
    let mut parts = vec![x];
    if b.one_in(4) {
        let cut = cut(b, &shape[axis]);
        let front = b.graph.slice(x, axis, 0.into(), 1, cut.into())?;
        parts = vec![front, b.graph.slice(x, axis, cut.into(), 1, &shape[axis] - cut)?];
    }
    for _ in 0..b.rng.usize(1..4) {
        let fits =
            |&value: &Value| b.graph.dtype(value) == dtype && b.shape(value).with(axis, 1) == shape.with(axis, 1);
        let fitting: Vec<Value> = b.pool.iter().copied().filter(fits).collect();
        let size = b.dim();
        let part = if b.one_in(3) { b.operand(dtype, &shape.with(axis, size))? } else { b.choose(&fitting) };
        parts.insert(b.rng.usize(..=parts.len()), part);
    }
    b.graph.concat(&parts, axis)
}

/// Indices into an axis of this size, from either end.
fn indices(b: &mut Builder, shape: &Shape, size: &Dim) -> Result<Value> {
    let (size, dtype, constant) = (size.hint(), b.choose(&[DType::I32, DType::I64]), b.rng.bool());
    suits(size > 0)?;
    if b.one_in(4) {
        let (mut next, step) = (b.rng.i64(-size..size), b.choose(&[1, 1, 2, -1]));
        return b.leaf(dtype, shape, true, |_| {
            next += step;
            (next - step) as f64
        });
    }
    b.leaf(dtype, shape, constant, |rng| rng.i64(-size..size) as f64)
}

pub fn gather(b: &mut Builder) -> Result<Value> {
    let data = b.any()?;
    let (axes, from) = (b.axes(data)?, b.shape(data));
    let mut sources: Vec<Coordinate> = (0..from.len()).map(Coordinate::Axis).collect();
    let (mut shape, mut inputs) = (from.clone(), vec![data]);
    axes.iter().for_each(|&axis| shape[axis] = b.rng.usize(1..10).into());
    if b.one_in(4) {
        // Indices of a higher rank, as in looking up embeddings.
        shape.insert(0, b.rng.usize(1..4).into());
        sources = (1..=from.len()).map(Coordinate::Axis).collect();
    }
    let (added, whole) = (shape.len() - from.len(), b.one_in(3));
    for (operand, &axis) in axes.iter().enumerate() {
        let size = |i: usize| if whole || i < added || i == axis + added { shape[i].clone() } else { 1.into() };
        sources[axis] = Coordinate::Index(operand);
        inputs.push(indices(b, &(0..shape.len()).map(size).collect(), &from[axis])?);
    }
    b.graph.push_shaped(Op::Gather(sources), &inputs, shape)
}

pub fn scatter(b: &mut Builder) -> Result<Value> {
    let data = b.any()?;
    let (axis, shape) = (b.axis(data)?, b.shape(data));
    let size = shape[axis].hint();
    suits(size > 0)?;
    let walked = shape.with(axis, b.rng.i64(1..=size));
    let updates = b.operand(b.graph.dtype(data), &walked)?;
    let binary = b.choose(&[Binary::Add, Binary::Add, Binary::Mul, Binary::Max, Binary::Min]);
    let line = Shape::of(&vec![1; shape.len()]).with(axis, &walked[axis]);
    let (combine, index) = if b.one_in(4) {
        // A slice, which may be strided.
        let gaps = walked[axis].hint() - 1;
        let step = b.rng.i64(1..=((size - 1) / gaps.max(1)).max(1));
        let mut places = (b.rng.i64(0..size - gaps * step)..).step_by(step as usize);
        let combine = b.choose(&[Combine::Replace, Combine::With(binary)]);
        (combine, b.leaf(DType::I64, &line, true, |_| places.next().unwrap_or(0) as f64)?)
    } else if b.rng.bool() {
        (Combine::With(binary), indices(b, &walked, &shape[axis])?)
    } else {
        // Replacing has no fixed order, so no place is named twice.
        let mut places: Vec<i64> = (0..size).collect();
        b.rng.shuffle(&mut places);
        let constant = b.rng.bool();
        (Combine::Replace, b.leaf(DType::I64, &line, constant, |_| places.pop().unwrap_or(0) as f64)?)
    };
    let sources =
        (0..shape.len()).map(|i| if i == axis { Coordinate::Index(0) } else { Coordinate::Axis(i) }).collect();
    b.graph.push_shaped(Op::Scatter(sources, combine), &[data, updates, index], shape)
}
