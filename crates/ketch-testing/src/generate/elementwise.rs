//! Elementwise steps.

use ketch_ir::{Binary, Compare, DType, Op, Result, Shape, TensorType, Unary, Value};

use super::{Builder, suits};

pub fn step(b: &mut Builder) -> Result<Value> {
    let x = b.any()?;
    let (dtype, shape) = (b.graph.dtype(x), b.shape(x));
    match b.rng.usize(..16) {
        0..3 => unary(b, x),
        3..9 => {
            use Binary::*;
            let rare = b.choose(&[Div, Rem, Mod, Pow, And, Or, Xor, ShiftLeft, ShiftRight]);
            let binary = b.choose(&[Add, Add, Add, Mul, Mul, Sub, Max, Min, rare, rare, rare]);
            let (mut x, mut y) = (x, b.broadcastable(dtype, &shape)?);
            if b.one_in(3) {
                (x, y) = (y, x);
            }
            match binary {
                Div if dtype.is_float() => y = positive(b, y)?,
                Pow if dtype.is_float() => x = positive(b, x)?,
                _ => {}
            }
            b.graph.binary(binary, x, y)
        }
        9 => {
            let (binary, scalar) = b.choose(&[
                (Binary::Mul, 1.0),
                (Binary::Mul, 0.0),
                (Binary::Add, 0.0),
                (Binary::Div, 2.0),
                (Binary::Pow, 2.0),
                (Binary::And, 1.0),
                (Binary::Or, 1.0),
            ]);
            b.with_scalar(binary, x, scalar)
        }
        10 => activation(b, x),
        11 | 12 => {
            let condition = condition(b, x)?;
            if b.one_in(4) {
                return Ok(condition);
            }
            let other = b.broadcastable(dtype, &shape)?;
            if b.rng.bool() { b.graph.select(condition, x, other) } else { b.graph.select(condition, other, x) }
        }
        13 => {
            let axis = b.axis(x)?;
            let positions =
                if b.one_in(3) { b.graph.size(&shape[axis])? } else { b.graph.iota(shape[axis].clone())? };
            let line = Shape::of(&vec![1; shape.len()]).with(axis, b.graph.shape(positions).count());
            let positions = b.graph.reshape(positions, line)?;
            let positions = b.graph.cast(positions, dtype)?;
            b.graph.binary(Binary::Min, x, positions)
        }
        14 if dtype.is_integer() => {
            let ty = TensorType::new(b.choose(DType::ALL), shape);
            suits(ty.dtype.is_integer())?;
            b.graph.push(Op::Bitcast, &[x], ty)
        }
        _ => {
            let to = b.dtype();
            b.graph.cast(x, to)
        }
    }
}

fn unary(b: &mut Builder, x: Value) -> Result<Value> {
    use Unary::*;
    if !b.graph.dtype(x).is_float() {
        let unary = b.choose(&[Neg, Abs, Sign, Not]);
        return b.graph.unary(unary, x);
    }
    let rare = b.choose(&[Sign, Floor, Ceil, Round, Expm1, Log1p, Sin, Cos, Tan, Asin, Acos, Atan]);
    let hyperbolic = b.choose(&[Sinh, Cosh, Asinh, Acosh, Atanh]);
    let unary = b.choose(&[Neg, Abs, Sqrt, Exp, Log, Tanh, Erf, Sigmoid, rare, rare, rare, rare, hyperbolic]);
    let x = match unary {
        Sqrt | Log | Log1p | Acosh => positive(b, x)?,
        Asin | Acos | Atanh | Tan => b.with_scalar(Binary::Mul, x, 0.25)?,
        _ => x,
    };
    b.graph.unary(unary, x)
}

/// `|x| + 1.5`
fn positive(b: &mut Builder, x: Value) -> Result<Value> {
    let size = b.graph.unary(Unary::Abs, x)?;
    b.with_scalar(Binary::Add, size, 1.5)
}

/// Booleans that broadcast to the shape of `x`.
fn condition(b: &mut Builder, x: Value) -> Result<Value> {
    if b.one_in(3) {
        return b.broadcastable(DType::Bool, &b.shape(x));
    }
    let other = b.broadcastable(b.graph.dtype(x), &b.shape(x))?;
    let compare = b.choose(&[Compare::Equal, Compare::Less, Compare::LessOrEqual]);
    let condition = b.graph.compare(compare, x, other)?;
    if b.one_in(3) { b.graph.unary(Unary::Not, condition) } else { Ok(condition) }
}

fn activation(b: &mut Builder, x: Value) -> Result<Value> {
    let kind = b.rng.usize(..4);
    activate(b, x, kind)
}

/// ReLU, SiLU, GELU or ReLU6 for kinds below four, and otherwise nothing.
pub fn activate(b: &mut Builder, x: Value, kind: usize) -> Result<Value> {
    match kind {
        0 => b.with_scalar(Binary::Max, x, 0.0),
        1 => {
            let gate = b.graph.unary(Unary::Sigmoid, x)?;
            b.graph.binary(Binary::Mul, x, gate)
        }
        2 => {
            let scaled = b.with_scalar(Binary::Div, x, std::f64::consts::SQRT_2)?;
            let erf = b.graph.unary(Unary::Erf, scaled)?;
            let gate = b.with_scalar(Binary::Add, erf, 1.0)?;
            let doubled = b.graph.binary(Binary::Mul, x, gate)?;
            b.with_scalar(Binary::Mul, doubled, 0.5)
        }
        3 => {
            let rectified = activate(b, x, 0)?;
            b.with_scalar(Binary::Min, rectified, 6.0)
        }
        _ => Ok(x),
    }
}

/// Perhaps a bias, and perhaps a batch norm, along one axis.
pub fn scale_and_shift(b: &mut Builder, mut x: Value, axis: usize) -> Result<Value> {
    use Binary::{Add, Div, Mul, Sub};
    let steps: &[Binary] = b.choose(&[&[][..], &[Add], &[Add], &[Add], &[Mul, Add], &[Add, Sub, Div, Mul, Add]]);
    for &binary in steps {
        let constant = b.per_channel(x, axis)?;
        let constant = if binary == Div { positive(b, constant)? } else { constant };
        x = b.graph.binary(binary, x, constant)?;
    }
    Ok(x)
}
