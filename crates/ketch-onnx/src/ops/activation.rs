//! Activation functions, softmax and dropout.

use std::f64::consts::{FRAC_2_PI, SQRT_2};

use ketch_ir::{DType, Op, Unary};

use super::Rule::{self, Many, One};
use super::random::fractions;
use crate::Result;
use crate::call::Call;
use crate::error::unsupported;
use crate::term::Term;

pub(super) const RULES: &[(&str, Rule)] = &[
    ("Celu", One(celu)),
    ("Dropout", Many(dropout)),
    ("Elu", One(|c| elu(c.input(0)?, c.float_or("alpha", 1.0)?))),
    ("GeGLU", One(|c| gated(c, |x| gelu(x, by_tanh(c)?)))),
    ("Gelu", One(|c| gelu(c.input(0)?, by_tanh(c)?))),
    ("HardSigmoid", One(|c| hard_sigmoid(c.input(0)?, c.float_or("alpha", 0.2)?, c.float_or("beta", 0.5)?))),
    ("HardSwish", One(|c| c.input(0)?.mul(hard_sigmoid(c.input(0)?, 1.0 / 6.0, 0.5)?))),
    ("Hardmax", One(|c| along_axis(c, hardmax))),
    ("LeakyRelu", One(|c| leaky(c.input(0)?, c.input(0)?.like(c.float_or("alpha", 0.01)?)))),
    ("LogSoftmax", One(|c| along_axis(c, |_, x, axis| x.apply(Op::Softmax { axis, log: true })))),
    ("Mish", One(|c| c.input(0)?.mul(softplus(c.input(0)?)?.unary(Unary::Tanh)?))),
    ("PRelu", One(|c| leaky(c.input(0)?, c.input(1)?))),
    ("Relu", One(|c| c.input(0)?.max(0.0))),
    ("Selu", One(|c| elu(c.input(0)?, c.float_or("alpha", 1.673_263_2)?)?.mul(c.float_or("gamma", 1.050_701)?))),
    ("Shrink", One(shrink)),
    ("Sigmoid", One(|c| c.input(0)?.unary(Unary::Sigmoid))),
    ("Softmax", One(|c| along_axis(c, |_, x, axis| x.apply(Op::Softmax { axis, log: false })))),
    ("Softplus", One(|c| softplus(c.input(0)?))),
    ("Softsign", One(|c| softsign(c.input(0)?))),
    ("SwiGLU", One(|c| gated(c, |x| swish(x, c.float_or("alpha", 1.0)?)))),
    ("Swish", One(|c| swish(c.input(0)?, c.float_or("alpha", 1.0)?))),
    ("Tanh", One(|c| c.input(0)?.unary(Unary::Tanh))),
    ("ThresholdedRelu", One(|c| c.input(0)?.greater(c.float_or("alpha", 1.0)?)?.select(c.input(0)?, 0.0))),
    ("com.microsoft.BiasGelu", One(|c| gelu(c.input(0)?.add(c.input(1)?)?, false))),
    ("com.microsoft.BiasSplitGelu", One(bias_split_gelu)),
    ("com.microsoft.FastGelu", One(|c| gelu(c.input(0)?.add_optional(c.optional(1))?, true))),
    ("com.microsoft.Gelu", One(|c| gelu(c.input(0)?, false))),
    ("com.microsoft.QuickGelu", One(|c| swish(c.input(0)?, c.float_or("alpha", 1.702)?))),
];

/// The activation that ONNX Runtime's optimiser has fused into a node, with its two parameters.
pub(super) fn fused<'a>(c: &Call<'a>, x: Term<'a>, [alpha, beta]: [Option<f64>; 2]) -> Result<Term<'a>> {
    match c.text("activation")?.unwrap_or_default() {
        "" => Ok(x),
        "Clip" => x.max(alpha.unwrap_or(f64::NEG_INFINITY))?.min(beta.unwrap_or(f64::INFINITY)),
        "Elu" => elu(x, alpha.unwrap_or(1.0)),
        "HardSigmoid" => hard_sigmoid(x, alpha.unwrap_or(0.2), beta.unwrap_or(0.5)),
        "HardSwish" => x.mul(hard_sigmoid(x, 1.0 / 6.0, 0.5)?),
        "LeakyRelu" => leaky(x, x.like(alpha.unwrap_or(0.01))),
        "Relu" => x.max(0.0),
        "Sigmoid" => x.unary(Unary::Sigmoid),
        "Softplus" => softplus(x),
        "Softsign" => softsign(x),
        "Tanh" => x.unary(Unary::Tanh),
        other => Err(unsupported!("the activation {other:?}")),
    }
}

/// The first half of the last axis, gated by the second.
fn bias_split_gelu<'a>(c: &Call<'a>) -> Result<Term<'a>> {
    let x = c.input(0)?.add(c.input(1)?)?;
    let (last, half) = (x.axis(-1)?, x.dim(x.axis(-1)?)?.floor_div(2));
    x.narrow(last, 0, &half)?.mul(gelu(x.narrow(last, &half, &half)?, false)?)
}

pub(super) fn leaky<'a>(x: Term<'a>, slope: Term<'a>) -> Result<Term<'a>> {
    x.less(0.0)?.select(x.mul(slope)?, x)
}

pub(super) fn elu(x: Term<'_>, alpha: f64) -> Result<Term<'_>> {
    x.less(0.0)?.select(x.unary(Unary::Expm1)?.scaled(alpha)?, x)
}

fn celu<'a>(c: &Call<'a>) -> Result<Term<'a>> {
    let (x, alpha) = (c.input(0)?, c.float_or("alpha", 1.0)?);
    x.max(0.0)?.add(x.div(alpha)?.unary(Unary::Expm1)?.scaled(alpha)?.min(0.0)?)
}

fn gated<'a>(c: &Call<'a>, gate: impl Fn(Term<'a>) -> Result<Term<'a>>) -> Result<Term<'a>> {
    gate(c.input(0)?.widened()?)?.mul(c.input(1)?.widened()?)?.cast(c.input(0)?.dtype())
}

fn by_tanh(c: &Call<'_>) -> Result<bool> {
    c.choice("approximate", &[("none", false), ("tanh", true)])
}

/// In the order of steps that exporters write, so that one pattern finds both.
fn gelu(input: Term<'_>, by_tanh: bool) -> Result<Term<'_>> {
    let x = input.widened()?;
    let curve = if by_tanh {
        x.add(x.mul(x)?.mul(x)?.mul(0.044715)?)?.mul(FRAC_2_PI.sqrt())?.unary(Unary::Tanh)?
    } else {
        x.div(SQRT_2)?.unary(Unary::Erf)?
    };
    x.mul(curve.add(1.0)?)?.mul(0.5)?.cast(input.dtype())
}

pub(super) fn hard_sigmoid(x: Term<'_>, alpha: f64, beta: f64) -> Result<Term<'_>> {
    x.mul(alpha)?.add(beta)?.max(0.0)?.min(1.0)
}

/// `log(1 + exp(x))`, in a form that cannot overflow.
pub(super) fn softplus(x: Term<'_>) -> Result<Term<'_>> {
    x.max(0.0)?.add(x.unary(Unary::Abs)?.unary(Unary::Neg)?.unary(Unary::Exp)?.unary(Unary::Log1p)?)
}

pub(super) fn softsign(x: Term<'_>) -> Result<Term<'_>> {
    x.div(x.unary(Unary::Abs)?.add(1.0)?)
}

pub(super) fn swish(x: Term<'_>, alpha: f64) -> Result<Term<'_>> {
    x.mul(x.scaled(alpha)?.unary(Unary::Sigmoid)?)
}

fn shrink<'a>(c: &Call<'a>) -> Result<Term<'a>> {
    let (input, bias, lambda) = (c.input(0)?, c.float_or("bias", 0.0)?, c.float_or("lambd", 0.5)?);
    let x = if input.dtype().is_float() { input } else { input.cast(DType::F64)? };
    let above = x.greater(lambda)?.select(x.sub(bias)?, 0.0)?;
    x.less(-lambda)?.select(x.add(bias)?, above)?.cast(input.dtype())
}

/// Before opset 13, softmax and its kin take all the axes from `axis` on as one.
fn along_axis<'a>(c: &Call<'a>, apply: fn(&Call<'a>, Term<'a>, usize) -> Result<Term<'a>>) -> Result<Term<'a>> {
    let x = c.input(0)?;
    let axis = x.axis(c.int_or("axis", if c.opset < 13 { 1 } else { -1 })?)?;
    if c.opset >= 13 || axis + 1 == x.rank() {
        return apply(c, x, axis);
    }
    apply(c, x.flatten(axis)?, 1)?.reshape_to(x.shape())
}

fn hardmax<'a>(c: &Call<'a>, x: Term<'a>, axis: usize) -> Result<Term<'a>> {
    if x.dim(axis)?.equals(0) {
        return Ok(x);
    }
    let op = Op::ArgReduce { axis, largest: true, last: false };
    let best = c.builder.push(op, &[x], DType::I64, x.shape().with(axis, 1))?;
    c.builder.iota(&x.dim(axis)?)?.along(axis, x.rank())?.equal(best)?.cast(x.dtype())
}

fn dropout<'a>(c: &Call<'a>) -> Result<Vec<Term<'a>>> {
    let x = c.input(0)?;
    if c.optional(2).map_or(Ok(0.0), Term::to_float)? == 0.0 {
        let kept = c.builder.scalar(if c.opset < 10 { x.dtype() } else { DType::Bool }, 1.0);
        return Ok(vec![x, kept.broadcast(&x.shape())?]);
    }
    let wide = x.widened()?;
    let ratio = c.optional(1).unwrap_or(wide.like(0.5)).to_scalar()?.cast(wide.dtype())?;
    let draws = fractions(c, c.int("seed")?.map(|seed| seed as f64), &x.shape(), wide.dtype())?;
    let kept = draws.less(ratio)?.unary(Unary::Not)?;
    Ok(vec![kept.select(wide.div(ratio.like(1.0).sub(ratio)?)?, 0.0)?.cast(x.dtype())?, kept])
}
