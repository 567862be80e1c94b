//! Steps that combine the elements of lanes and windows.

use ketch_ir::{Binary, DType, Op, Pool, Reduce, Result, TensorType, Unary, Value};

use super::elementwise::scale_and_shift;
use super::{Builder, suits};

pub fn reduce(b: &mut Builder) -> Result<Value> {
    let x = b.any()?;
    let axes = b.axes(x)?;
    let kind =
        b.choose(&[Reduce::Sum, Reduce::Sum, Reduce::Mean, Reduce::Mean, Reduce::Max, Reduce::Min, Reduce::Product]);
    // Targets may sum integers in their own width, so their mean is left out.
    suits(kind != Reduce::Mean || b.graph.dtype(x).is_float())?;
    b.graph.reduce(kind, x, &axes)
}

pub fn order(b: &mut Builder) -> Result<Value> {
    let x = b.any()?;
    let (axis, shape, forwards) = (b.axis(x)?, b.shape(x), b.rng.bool());
    let (op, length) = match b.rng.usize(..3) {
        0 => (Op::ArgReduce { axis, largest: forwards, last: b.rng.bool() }, 1),
        1 => (Op::ArgSort { axis, descending: forwards }, b.rng.i64(1..=shape[axis].hint().max(1))),
        _ => {
            let kind = b.choose(&[Reduce::Sum, Reduce::Sum, Reduce::Product, Reduce::Max, Reduce::Min]);
            return b.graph.push_like(Op::Scan(kind, axis), x);
        }
    };
    b.graph.push(op, &[x], TensorType::new(DType::I64, shape.with(axis, length)))
}

pub fn softmax(b: &mut Builder) -> Result<Value> {
    let x = b.float()?;
    let op = Op::Softmax { axis: b.axis(x)?, log: b.one_in(4) };
    b.graph.push_like(op, x)
}

pub fn normalize(b: &mut Builder) -> Result<Value> {
    let x = b.float()?;
    let (axes, center, epsilon) = (b.axes(x)?, !b.one_in(3), 1.0f32 / 1024.0);
    let last = axes[axes.len() - 1];
    let normal = if b.rng.bool() {
        b.graph.push_like(Op::Normalize { axes, center, epsilon: epsilon.to_bits() }, x)?
    } else {
        let mut d = x;
        if center {
            let mean = b.graph.reduce(Reduce::Mean, x, &axes)?;
            d = b.graph.binary(Binary::Sub, x, mean)?;
        }
        let square = b.with_scalar(Binary::Pow, d, 2.0)?;
        // Other axes make something that only looks like a norm.
        let axes = if b.one_in(8) { b.axes(x)? } else { axes };
        let variance = b.graph.reduce(Reduce::Mean, square, &axes)?;
        let radicand = b.with_scalar(Binary::Add, variance, epsilon.into())?;
        if b.rng.bool() {
            let root = b.graph.unary(Unary::Sqrt, radicand)?;
            b.graph.binary(Binary::Div, d, root)?
        } else {
            let inverse = b.with_scalar(Binary::Pow, radicand, -0.5)?;
            b.graph.binary(Binary::Mul, inverse, d)?
        }
    };
    scale_and_shift(b, normal, last)
}

pub fn pool(b: &mut Builder) -> Result<Value> {
    let x = b.pick(&[3, 4, 4, 4, 5], |dtype| dtype != DType::Bool)?;
    let ((window, positions), kind) = (b.window(x)?, b.choose(&[Pool::Sum, Pool::Max]));
    let shape = b.shape(x)[..2].iter().chain(&positions).collect();
    b.graph.push_shaped(Op::Pool(kind, window), &[x], shape)
}
