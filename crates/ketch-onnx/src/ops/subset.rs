//! Operators that keep as many elements as their data decides.

use ketch_ir::{Combine, DType, Op, Reduce, Shape, Source};

use super::{Counted, Rule};
use crate::Result;
use crate::call::Call;
use crate::term::Term;

pub(super) const RULES: &[(&str, Rule)] = &[("NonZero", Rule::Counted(non_zero))];

/// The positions at which a vector of booleans is true, in order and followed by zeros, and how many there are.
pub(super) fn true_positions<'a>(c: &Call<'a>, kept: Term<'a>) -> Result<(Term<'a>, Term<'a>)> {
    let ([length], ones) = (kept.dims()?, kept.cast(DType::I64)?);
    // What is not kept lands in one extra place at the end.
    let places = ones.apply(Op::Scan(Reduce::Sum, 0))?.sub(1.0)?;
    let places = kept.select(places, c.builder.size(&length, DType::I64)?)?;
    let room = ones.like(0.0).broadcast(&Shape(vec![&length + 1]))?;
    let scatter = Op::Scatter(vec![Source::Index(0)], Combine::Replace);
    let positions = c.builder.push(scatter, &[room, c.builder.iota(&length)?, places], DType::I64, room.shape())?;
    Ok((positions.narrow(0, 0, length)?, ones.reduce(Reduce::Sum, &[0])?.to_scalar()?))
}

fn non_zero<'a>(c: &Call<'a>) -> Result<Counted<'a>> {
    let x = c.input(0)?;
    // ONNX Runtime takes a scalar as a vector of one element.
    let shape = x.shape().with_rank(1);
    let (positions, count) = true_positions(c, x.cast(DType::Bool)?.reshape([shape.count()])?)?;
    let strides: Vec<_> = (1..=shape.len()).map(|inner| shape[inner..].iter().product()).collect();
    let coordinates = positions.div(c.builder.sizes(&strides)?.unsqueeze(1)?)?;
    Ok(Counted { padded: vec![(coordinates.modulo(c.builder.sizes(&shape)?.unsqueeze(1)?)?, Some(1))], count })
}
