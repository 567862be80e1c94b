//! Products of quantised integers.

use ketch_ir::DType;

use super::Rule::{self, One};
use super::convolution::{add_bias, convolve};
use super::matrix::matmul;
use super::quantize::quantize;
use crate::Result;
use crate::call::Call;
use crate::term::Term;

pub(super) const RULES: &[(&str, Rule)] = &[
    ("ConvInteger", One(|c| integer_conv(c, [0, 2], [1, 3]))),
    ("MatMulInteger", One(|c| integer_matmul(c, [0, 2], [1, 3]))),
    ("QLinearConv", One(quantized_conv)),
    ("QLinearMatMul", One(quantized_matmul)),
];

/// Lays a vector of parameters along an axis of `x`, counted from the end if negative.
fn along<'a>(parameter: Term<'a>, x: Term<'a>, axis: i64) -> Result<Term<'a>> {
    match parameter.rank() {
        _ if parameter.shape().count().equals(1) => parameter.to_scalar(),
        1 => parameter.along(x.axis(axis)?, x.rank()),
        _ => Ok(parameter),
    }
}

/// An 8-bit input less its zero point, which runs along `axis` if it is a vector.
fn centered<'a>(c: &Call<'a>, [input, zero]: [usize; 2], axis: i64) -> Result<Term<'a>> {
    let x = c.input(input)?;
    c.optional(zero).map_or(Ok(x), |zero| x.cast(DType::I16)?.sub(along(zero, x, axis)?.cast(DType::I16)?))
}

fn integer_matmul<'a>(c: &Call<'a>, left: [usize; 2], right: [usize; 2]) -> Result<Term<'a>> {
    matmul(centered(c, left, -2)?, centered(c, right, -1)?, DType::I32)
}

fn integer_conv<'a>(c: &Call<'a>, input: [usize; 2], weights: [usize; 2]) -> Result<Term<'a>> {
    convolve(c, centered(c, input, 1)?, centered(c, weights, 0)?, DType::I32)
}

/// Brings int32 sums to the result's scale. The operands' scales run along these axes of the sums.
fn requantize<'a>(c: &Call<'a>, sums: Term<'a>, [left, right]: [i64; 2]) -> Result<Term<'a>> {
    let scale = |input, axis| along(c.input(input)?, sums, axis)?.cast(DType::F32);
    let factor = scale(1, left)?.mul(scale(4, right)?)?.div(scale(6, left)?)?;
    quantize(sums.cast(DType::F32)?.mul(factor)?, along(c.input(7)?, sums, left)?)
}

fn quantized_matmul<'a>(c: &Call<'a>) -> Result<Term<'a>> {
    requantize(c, integer_matmul(c, [0, 2], [3, 5])?, [-2, -1])
}

fn quantized_conv<'a>(c: &Call<'a>) -> Result<Term<'a>> {
    requantize(c, add_bias(integer_conv(c, [0, 2], [3, 5])?, c.optional(8))?, [1, 1])
}
