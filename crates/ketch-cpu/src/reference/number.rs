//! The two kinds of number that the reference computes with, and their arithmetic.

use std::ops::Range;

use half::{bf16, f16};
use ketch_ir::{Binary, DType, Element, Error, Result, Tensor, Unary};

/// `f64` holds any float element, and `i128` any integer or boolean.
pub(super) trait Number: Copy + Default + PartialOrd + Send + Sync {
    /// Some of a tensor's elements.
    fn read_range(tensor: &Tensor, range: Range<usize>) -> Result<Vec<Self>>;

    /// Rounds or wraps values into a tensor's elements from `start` on.
    fn write_at(values: &[Self], tensor: &mut Tensor, start: usize) -> Result<()>;

    fn from_count(count: usize) -> Self;

    /// The lowest and the highest value of an element type.
    fn limits(dtype: DType) -> (Self, Self);

    fn unary(self, unary: Unary, dtype: DType) -> Self;

    fn binary(self, binary: Binary, other: Self, dtype: DType) -> Self;

    /// `self + a * b`.
    fn add_product(self, a: Self, b: Self) -> Self;

    fn read(tensor: &Tensor) -> Result<Vec<Self>> {
        Self::read_range(tensor, 0..tensor.len())
    }

    fn write(values: &[Self], tensor: &mut Tensor) -> Result<()> {
        Self::write_at(values, tensor, 0)
    }

    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

/// `count` zeros, or an error if memory does not hold them.
pub(super) fn zeros<N: Number>(count: usize) -> Result<Vec<N>> {
    let mut values = Vec::new();
    let too_large = |_| Error::TooLarge(format!("{count} intermediate values do not fit in memory"));
    values.try_reserve_exact(count).map_err(too_large)?;
    values.resize(count, N::default());
    Ok(values)
}

fn load<T: Element, N: Number>(tensor: &Tensor, range: Range<usize>, widen: impl Fn(T) -> N) -> Result<Vec<N>> {
    let mut values = zeros(range.len())?;
    let bytes = &tensor.bytes()[range.start * size_of::<T>()..range.end * size_of::<T>()];
    let elements: &[T] = bytemuck::checked::try_cast_slice(bytes).map_err(|error| Error::Invalid(error.to_string()))?;
    values.iter_mut().zip(elements).for_each(|(value, &element)| *value = widen(element));
    Ok(values)
}

fn store<T: bytemuck::Pod, N: Copy>(values: &[N], tensor: &mut Tensor, start: usize, narrow: impl Fn(N) -> T) {
    let elements: &mut [T] = bytemuck::cast_slice_mut(tensor.bytes_mut());
    elements[start..].iter_mut().zip(values).for_each(|(element, &value)| *element = narrow(value));
}

/// Rounds to the odd neighbour, so that rounding again to fewer bits is the same as rounding once.
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if value.is_nan() || f64::from(nearest) == value {
        return nearest;
    }
    let truncated = nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs());
    f32::from_bits(truncated | 1)
}

impl Number for f64 {
    fn read_range(tensor: &Tensor, range: Range<usize>) -> Result<Vec<Self>> {
        match tensor.dtype() {
            DType::F16 => load(tensor, range, f16::to_f64),
            DType::Bf16 => load(tensor, range, bf16::to_f64),
            DType::F32 => load(tensor, range, f32::to_f64),
            DType::F64 => load(tensor, range, f64::to_f64),
            dtype if dtype.is_narrow() => load(tensor, range, |code| dtype.decode(code)),
            dtype => Err(Error::Invalid(format!("{dtype} is not a float"))),
        }
    }

    fn write_at(values: &[Self], tensor: &mut Tensor, start: usize) -> Result<()> {
        match tensor.dtype() {
            DType::F16 => store(values, tensor, start, |v| f16::from_f32(round_to_odd(v))),
            DType::Bf16 => store(values, tensor, start, |v| bf16::from_f32(round_to_odd(v))),
            DType::F32 => store(values, tensor, start, |v| v as f32),
            DType::F64 => store(values, tensor, start, |v| v),
            DType::Bool => store(values, tensor, start, |v| u8::from(v != 0.0)),
            DType::U64 => store(values, tensor, start, |v| v as u64),
            _ => i128::write_at(&values.iter().map(|&v| i128::from(v as i64)).collect::<Vec<_>>(), tensor, start)?,
        }
        Ok(())
    }

    fn from_count(count: usize) -> Self {
        count as Self
    }

    fn limits(_: DType) -> (Self, Self) {
        (Self::NEG_INFINITY, Self::INFINITY)
    }

    #[inline]
    fn unary(self, unary: Unary, _: DType) -> Self {
        match unary {
            Unary::Neg => -self,
            Unary::Abs => self.abs(),
            Unary::Sign if self == 0.0 => 0.0,
            Unary::Sign => self.signum(),
            Unary::Floor => self.floor(),
            Unary::Ceil => self.ceil(),
            Unary::Round => self.round_ties_even(),
            Unary::Sqrt => self.sqrt(),
            Unary::Exp => self.exp(),
            Unary::Expm1 => self.exp_m1(),
            Unary::Log => self.ln(),
            Unary::Log1p => self.ln_1p(),
            Unary::Sin => self.sin(),
            Unary::Cos => self.cos(),
            Unary::Tan => self.tan(),
            Unary::Asin => self.asin(),
            Unary::Acos => self.acos(),
            Unary::Atan => self.atan(),
            Unary::Sinh => self.sinh(),
            Unary::Cosh => self.cosh(),
            Unary::Tanh => self.tanh(),
            Unary::Asinh => libm::asinh(self),
            Unary::Acosh => libm::acosh(self),
            Unary::Atanh => libm::atanh(self),
            Unary::Erf => libm::erf(self),
            Unary::Sigmoid => 1.0 / (1.0 + (-self).exp()),
            Unary::Not => unreachable!("the verifier refuses {unary:?} of floats"),
        }
    }

    #[inline]
    fn binary(self, binary: Binary, other: Self, _: DType) -> Self {
        match binary {
            Binary::Add => self + other,
            Binary::Sub => self - other,
            Binary::Mul => self * other,
            Binary::Div => self / other,
            Binary::Rem => self % other,
            Binary::Mod => match self % other {
                0.0 => 0f64.copysign(other),
                rest if (rest < 0.0) != (other < 0.0) => rest + other,
                rest => rest,
            },
            Binary::Pow => self.powf(other),
            Binary::Max | Binary::Min if self.is_nan() || other.is_nan() => Self::NAN,
            Binary::Max => self.max(other),
            Binary::Min => self.min(other),
            Binary::And | Binary::Or | Binary::Xor | Binary::ShiftLeft | Binary::ShiftRight => {
                unreachable!("the verifier refuses {binary:?} of floats")
            }
        }
    }

    #[inline]
    fn add_product(self, a: Self, b: Self) -> Self {
        self + a * b
    }
}

impl Number for i128 {
    fn read_range(tensor: &Tensor, range: Range<usize>) -> Result<Vec<Self>> {
        match tensor.dtype() {
            DType::Bool | DType::U8 => load::<u8, _>(tensor, range, Self::from),
            DType::U16 => load::<u16, _>(tensor, range, Self::from),
            DType::U32 => load::<u32, _>(tensor, range, Self::from),
            DType::U64 => load::<u64, _>(tensor, range, Self::from),
            DType::I8 => load::<i8, _>(tensor, range, Self::from),
            DType::I16 => load::<i16, _>(tensor, range, Self::from),
            DType::I32 => load::<i32, _>(tensor, range, Self::from),
            DType::I64 => load::<i64, _>(tensor, range, Self::from),
            dtype => Err(Error::Invalid(format!("{dtype} is not an integer"))),
        }
    }

    fn write_at(values: &[Self], tensor: &mut Tensor, start: usize) -> Result<()> {
        match tensor.dtype() {
            DType::Bool => store(values, tensor, start, |v| u8::from(v != 0)),
            DType::I8 | DType::U8 => store(values, tensor, start, |v| v as u8),
            DType::I16 | DType::U16 => store(values, tensor, start, |v| v as u16),
            DType::I32 | DType::U32 => store(values, tensor, start, |v| v as u32),
            DType::I64 | DType::U64 => store(values, tensor, start, |v| v as u64),
            DType::F32 => store(values, tensor, start, |v| v as f32),
            _ => f64::write_at(&values.iter().map(|&v| v as f64).collect::<Vec<_>>(), tensor, start)?,
        }
        Ok(())
    }

    fn from_count(count: usize) -> Self {
        count as Self
    }

    fn limits(dtype: DType) -> (Self, Self) {
        let bits = dtype.bytes() * 8;
        match dtype {
            DType::Bool => (0, 1),
            _ if dtype.is_signed() => (-1 << (bits - 1), (1 << (bits - 1)) - 1),
            _ => (0, (1 << bits) - 1),
        }
    }

    #[inline]
    fn unary(self, unary: Unary, dtype: DType) -> Self {
        match unary {
            Unary::Neg => -self,
            Unary::Abs => self.abs(),
            Unary::Sign => self.signum(),
            Unary::Not if dtype == DType::Bool => self ^ 1,
            Unary::Not => !self,
            _ => unreachable!("the verifier refuses {unary:?} of integers"),
        }
    }

    #[inline]
    fn binary(self, binary: Binary, other: Self, dtype: DType) -> Self {
        let shifts_all_out = !(0..dtype.bytes() as Self * 8).contains(&other);
        match binary {
            Binary::Add => self.wrapping_add(other),
            Binary::Sub => self.wrapping_sub(other),
            Binary::Mul => self.wrapping_mul(other),
            Binary::Div | Binary::Rem | Binary::Mod if other == 0 => 0,
            Binary::Div => self / other,
            Binary::Rem => self % other,
            Binary::Mod => (self % other + other) % other,
            Binary::Pow => integer_power(self, other),
            Binary::Max => self.max(other),
            Binary::Min => self.min(other),
            Binary::And => self & other,
            Binary::Or => self | other,
            Binary::Xor => self ^ other,
            Binary::ShiftLeft if shifts_all_out => 0,
            Binary::ShiftLeft => self << other,
            Binary::ShiftRight if shifts_all_out => self >> 127,
            Binary::ShiftRight => self >> other,
        }
    }

    #[inline]
    fn add_product(self, a: Self, b: Self) -> Self {
        self.wrapping_add(a.wrapping_mul(b))
    }
}

fn integer_power(base: i128, exponent: i128) -> i128 {
    if exponent < 0 && base.abs() != 1 {
        return 0;
    }
    let exponent = exponent.unsigned_abs();
    let (high, low) = ((exponent >> 32) as u32, exponent as u32);
    base.wrapping_pow(high).wrapping_pow(1 << 16).wrapping_pow(1 << 16).wrapping_mul(base.wrapping_pow(low))
}
