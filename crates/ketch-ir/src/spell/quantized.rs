//! `Quantize`, `Dequantize` and `Unpack` as elementwise arithmetic.

use super::Narrowing;
use crate::Binary::{Add, And, Div, Max, Min, Mul, ShiftRight, Sub};
use crate::{Blocks, Coordinate, DType, Dim, Error, Graph, Op, Result, Shape, Tensor, Unary, Value};

/// The arithmetic that takes codes out of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnpackBy {
    /// Shifts and masks, which give bytes. A GPU rounds floats at an eighth of their rate.
    Shifts,
    /// Multiplications and floors, which are exact and give float32. They suit a target that fuses only floats.
    Floors,
}

impl Graph {
    /// Floats that are whole numbers, as the nearest integers that a type has.
    pub fn saturate(&mut self, x: Value, dtype: DType) -> Result<Value> {
        let (least, most) = dtype.integer_range().ok_or_else(|| Error::Invalid(format!("{dtype} is no integer")))?;
        let clamped = self.with_numbers(x, &[(Max, least), (Min, most)])?;
        self.convert(clamped, dtype)
    }

    /// `x / scale`, rounded to their type on every target. Only a cast makes one round to 16 bits.
    pub fn rounded_quotient(&mut self, x: Value, scale: Value) -> Result<Value> {
        let (dtype, quotient) = (self.dtype(x), self.binary(Div, x, scale)?);
        let wide = if dtype.bytes() == 2 { self.cast(quotient, DType::F32)? } else { quotient };
        self.cast(wide, dtype)
    }

    /// What [`Op::Quantize`] gives for `x` and its `parameters`.
    pub fn spell_quantize(
        &mut self,
        x: Value,
        parameters: &[Value],
        blocks: Option<Blocks>,
        saturates: bool,
    ) -> Result<Value> {
        let codes = self.dtype(parameters[0]);
        let wide = if self.dtype(x) == DType::F64 { DType::F64 } else { DType::F32 };
        let zero = self.convert(parameters[0], wide)?;
        self.with_parameters(x, zero, parameters.get(1).copied(), blocks, |graph, x, zero, scale| {
            let scaled = scale.map_or(Ok(x), |scale| graph.rounded_quotient(x, scale))?;
            let scaled = graph.cast(scaled, wide)?;
            if codes.integer_range().is_some() {
                let rounded = graph.unary(Unary::Round, scaled)?;
                let moved = graph.binary(Add, rounded, zero)?;
                return graph.saturate(moved, codes);
            }
            // Subtracting the negated zero point keeps the sign of a zero.
            let negated = graph.subtracted_from(0.0, zero)?;
            let moved = graph.binary(Sub, scaled, negated)?;
            graph.convert_with(moved, codes, Narrowing { saturates, ..Narrowing::default() })
        })
    }

    /// What [`Op::Dequantize`] gives for `codes`, which may have become float32 already, and their `parameters`.
    pub fn spell_dequantize(&mut self, codes: Value, parameters: &[Value], blocks: Option<Blocks>) -> Result<Value> {
        let scale = parameters.get(1).copied();
        let dtype = if scale.is_some() { DType::F32 } else { DType::I16 };
        let zero = self.convert(parameters[0], dtype)?;
        self.with_parameters(codes, zero, scale, blocks, |graph, codes, zero, scale| {
            let numbers = graph.convert(codes, dtype)?;
            let differences = graph.binary(Sub, numbers, zero)?;
            scale.map_or(Ok(differences), |scale| graph.binary(Mul, differences, scale))
        })
    }

    /// Calls `apply` with `x` and its parameters in shapes that broadcast together.
    fn with_parameters(
        &mut self,
        x: Value,
        zero: Value,
        scale: Option<Value>,
        blocks: Option<Blocks>,
        apply: impl FnOnce(&mut Self, Value, Value, Option<Value>) -> Result<Value>,
    ) -> Result<Value> {
        let Some(Blocks { axis, size }) = blocks else { return apply(self, x, zero, scale) };
        let shape = self.shape(x).clone();
        let whole_runs = shape[axis].exact_div(size);
        let spread = |graph: &mut Self, parameter: Value| match &whole_runs {
            Some(_) => graph.split_axis(parameter, axis, &[graph.shape(parameter)[axis].clone(), 1.into()]),
            None if graph.shape(parameter)[axis].equals(1) => Ok(parameter),
            None => graph.repeat_along(parameter, axis, size, &shape[axis]),
        };
        let (zero, scale) = (spread(self, zero)?, scale.map(|scale| spread(self, scale)).transpose()?);
        let x = whole_runs.map_or(Ok(x), |runs| self.split_axis(x, axis, &[runs, size.into()]))?;
        let result = apply(self, x, zero, scale)?;
        self.reshape(result, shape)
    }

    /// Repeats each position of an axis so many times, up to a length.
    fn repeat_along(&mut self, x: Value, axis: usize, times: usize, length: &Dim) -> Result<Value> {
        let (shape, positions) = (self.shape(x).with(axis, length), self.iota(length.clone())?);
        let sources = self.with_number(Div, positions, times as f64)?;
        let sources = self.reshape(sources, Shape::default().with_rank(shape.len()).with(axis, length))?;
        let coordinate = |own| if own == axis { Coordinate::Index(0) } else { Coordinate::Axis(own) };
        self.push_shaped(Op::Gather((0..shape.len()).map(coordinate).collect()), &[x, sources], shape)
    }

    /// Puts several axes in the place of one.
    pub fn split_axis(&mut self, x: Value, axis: usize, sizes: &[Dim]) -> Result<Value> {
        let shape = self.shape(x);
        self.reshape(x, Shape([&shape[..axis], sizes, &shape[axis + 1..]].concat()))
    }

    /// The codes that [`Op::Unpack`] finds in each byte, along an axis on which the bytes have size one.
    pub fn spell_unpack(
        &mut self,
        bytes: Value,
        axis: usize,
        bits: usize,
        signed: bool,
        how: UnpackBy,
    ) -> Result<Value> {
        let bytes = self.bitcast(bytes, DType::U8)?;
        let (shifts, radix) = ((0..8u8).step_by(bits), f64::from(1 << bits));
        let along = Shape::default().with_rank(self.shape(bytes).len()).with(axis, shifts.len()).hints();
        if how == UnpackBy::Shifts {
            let shifts = self.constant(Tensor::new(&along, &shifts.collect::<Vec<_>>())?);
            let shifted = self.binary(ShiftRight, bytes, shifts)?;
            let codes = self.with_number(And, shifted, radix - 1.0)?;
            return if signed { self.sign_extended(codes, bits) } else { Ok(codes) };
        }
        let factors: Vec<_> = shifts.map(|shift| 0.5f32.powi(shift.into())).collect();
        let (whole, factors) = (self.cast(bytes, DType::F32)?, self.constant(Tensor::new(&along, &factors)?));
        let shifted = self.binary(Mul, whole, factors)?;
        let shifted = self.unary(Unary::Floor, shifted)?;
        // Signed codes are the remainders from `-radix / 2` on.
        let raised = if signed { self.with_number(Add, shifted, radix / 2.0)? } else { shifted };
        let above = self.with_number(Mul, raised, radix.recip())?;
        let above = self.unary(Unary::Floor, above)?;
        let above = self.with_number(Mul, above, radix)?;
        self.binary(Sub, shifted, above)
    }
}
