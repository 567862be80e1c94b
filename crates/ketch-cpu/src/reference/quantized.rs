//! Quantising, dequantising and unpacking, a few elements at a time so that large weights are never widened whole.

use std::ops::Range;

use half::{bf16, f16};
use ketch_ir::{Blocks, DType, Encoding, Result, Tensor};

use super::layout::strides;
use super::number::Number;

/// Some elements of a tensor of any type.
fn numbers(tensor: &Tensor, range: Range<usize>) -> Result<Vec<f64>> {
    match tensor.dtype() {
        dtype if dtype.is_float() || dtype.is_narrow() => f64::read_range(tensor, range),
        _ => Ok(i128::read_range(tensor, range)?.into_iter().map(|whole| whole as f64).collect()),
    }
}

/// A zero point or a scale, and where each element of the tensor that it belongs to finds its own.
struct Parameter {
    values: Vec<f64>,
    /// For each axis, the positions that share a value, and the distance to the next value.
    axes: Vec<(usize, usize)>,
}

impl Parameter {
    fn new(tensor: &Tensor, blocks: Option<Blocks>) -> Result<Self> {
        let axis = |(axis, stride): (usize, usize)| {
            let sharing = blocks.filter(|blocks| blocks.axis == axis).map_or(1, |blocks| blocks.size);
            (sharing, if tensor.shape()[axis] == 1 { 0 } else { stride })
        };
        Ok(Self { values: tensor.to_f64()?, axes: strides(tensor.shape()).into_iter().enumerate().map(axis).collect() })
    }

    /// The values for some elements of a tensor of this shape.
    fn spread(&self, shape: &[usize], elements: Range<usize>) -> Vec<f64> {
        let (width, (sharing, stride)) = shape.last().copied().zip(self.axes.last().copied()).unwrap_or((1, (1, 0)));
        let mut spread = Vec::with_capacity(elements.len());
        while let Some(next) = elements.clone().nth(spread.len()) {
            let (mut rest, mut start) = (next / width, 0);
            for (size, (sharing, stride)) in shape.iter().zip(&self.axes).rev().skip(1) {
                (rest, start) = (rest / size, start + rest % size / sharing * stride);
            }
            let columns = (next % width..width).take(elements.end - next);
            match stride {
                0 => spread.extend(columns.map(|_| self.values[start])),
                _ => spread.extend(columns.map(|column| self.values[start + column / sharing * stride])),
            }
        }
        spread
    }
}

/// Fills `out` with a function of each element, its zero point and its scale, which is one if there is none.
fn with_parameters(
    inputs: &[&Tensor],
    blocks: Option<Blocks>,
    out: &mut Tensor,
    function: impl Fn(f64, f64, f64) -> f64,
) -> Result<()> {
    const AT_ONCE: usize = 2048;
    let (x, zero) = (inputs[0], Parameter::new(inputs[1], blocks)?);
    let scale = inputs.get(2).map(|scale| Parameter::new(scale, blocks)).transpose()?;
    for start in (0..x.len()).step_by(AT_ONCE) {
        let range = start..x.len().min(start + AT_ONCE);
        let zeros = zero.spread(x.shape(), range.clone());
        let scales =
            scale.as_ref().map_or_else(|| vec![1.0; range.len()], |scale| scale.spread(x.shape(), range.clone()));
        let mut values = numbers(x, range.clone())?;
        values.iter_mut().zip(zeros).zip(scales).for_each(|((x, zero), scale)| *x = function(*x, zero, scale));
        if out.dtype().is_narrow() {
            let mask = out.dtype().code_mask();
            out.bytes_mut()[range].iter_mut().zip(values).for_each(|(code, value)| *code = value as i64 as u8 & mask);
        } else {
            f64::write_at(&values, out, start)?;
        }
    }
    Ok(())
}

fn single(value: f64) -> f64 {
    (value as f32).into()
}

pub(super) fn quantize(blocks: Option<Blocks>, saturates: bool, inputs: &[&Tensor], out: &mut Tensor) -> Result<()> {
    let (real, codes) = (inputs[0].dtype(), out.dtype());
    // A quotient of 16-bit floats is the same whether or not it is rounded to float32 on the way.
    let quotient = |x: f64, scale: f64| match real {
        DType::F16 => f16::from_f32((x / scale) as f32).to_f64(),
        DType::Bf16 => bf16::from_f32((x / scale) as f32).to_f64(),
        DType::F32 => single(x / scale),
        _ => x / scale,
    };
    if let Some(Encoding::Float(float)) = codes.encoding() {
        return with_parameters(inputs, blocks, out, |x, zero, scale| {
            let sum = if zero == 0.0 { quotient(x, scale) } else { quotient(x, scale) + zero };
            float.encode(if real == DType::F64 { sum } else { single(sum) }, saturates).into()
        });
    }
    let (least, most) = codes.integer_range().unwrap_or_default();
    with_parameters(inputs, blocks, out, |x, zero, scale| {
        (quotient(x, scale).round_ties_even() + zero).clamp(least, most)
    })
}

pub(super) fn dequantize(blocks: Option<Blocks>, inputs: &[&Tensor], out: &mut Tensor) -> Result<()> {
    with_parameters(inputs, blocks, out, |code, zero, scale| ((code as f32 - zero as f32) * scale as f32).into())
}

pub(super) fn unpack(axis: usize, bits: usize, bytes: &Tensor, out: &mut Tensor) {
    let (inner, per_byte, is_signed) = (strides(bytes.shape())[axis], 8 / bits, out.dtype().is_signed());
    for (row, codes) in out.bytes_mut().chunks_mut(inner).enumerate() {
        let above = 8 - bits * (row % per_byte + 1);
        for (code, byte) in codes.iter_mut().zip(&bytes.bytes()[row / per_byte * inner..]) {
            let highest = byte << above;
            *code = if is_signed { (highest as i8 >> (8 - bits)) as u8 } else { highest >> (8 - bits) };
        }
    }
}
