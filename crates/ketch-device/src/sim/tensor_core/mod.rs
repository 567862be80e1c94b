//! The arithmetic of NVIDIA's tensor cores, which is the same for `mma` and `wgmma`.
//!
//! Products of floats are exact. A few of them and the accumulator are aligned to the largest of their exponents, and
//! each is cut off after a fixed number of fractional bits. Those are added exactly, and the sum is cut off to a float32.
//! The sums of 8-bit floats keep no more fractional bits than their terms.
//! A product's exponent is the sum of its factors', even where its significand reaches 2. NVIDIA documents none of this:
//! it is as measured for Microsoft's MMA-Sim and for Khattak and Mikaitis's "Accurate Models of NVIDIA Tensor Cores".

#[cfg(target_arch = "x86_64")]
mod avx2;

use std::array;

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use ketch_ir::DType;

use crate::Arch;

/// The type of an operand. `hopper.h` has its twin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum ElementType {
    F16,
    Bf16,
    I8,
    U8,
    E4M3,
}

/// Eight rows of A or columns of B, each with 32 bytes of K.
pub type Lines = [[u32; 8]; 8];
/// The bits of eight rows of eight accumulators.
pub type Sums = [[u32; 8]; 8];

/// The 16-bit elements of a line.
const DEPTH: usize = 16;
/// What stands for the exponent of each of these. A sum of two still tells the product's kind.
const ZERO: i32 = -10_000;
const INFINITE: i32 = 100_000;
const NAN: i32 = 1_000_000;
/// The bounds on the largest exponent of some terms that tell what those are.
const ONLY_ZEROS: i32 = ZERO / 2;
const SOME_INFINITE: i32 = INFINITE / 2;
const LEAST_E4M3_EXPONENT: i32 = -6;
/// The one NaN that tensor cores give.
const NAN_BITS: u32 = 0x7fff_ffff;

/// How a generation of tensor cores adds floats.
#[derive(Clone, Copy)]
pub struct Adder {
    /// The products that it adds at once.
    terms: usize,
    fraction_bits: i32,
}

/// The floats of some [`Lines`]. A's are in the order of lines and then K, and B's the other way round.
pub struct Floats {
    values: [f32; 8 * DEPTH],
    exponents: [i32; 8 * DEPTH],
}

/// [`Lines`], ready to be multiplied.
#[allow(clippy::large_enum_variant, reason = "it is short-lived, and made for every instruction")]
pub enum Panel {
    Floats(Floats),
    Bytes([[i16; 2 * DEPTH]; 8]),
    /// Each with its exponent.
    Fp8([[(f32, i32); 2 * DEPTH]; 8]),
}

/// Subnormal numbers of a type have its `least` exponent.
fn exponent(value: f32, least: i32) -> i32 {
    match (value.to_bits() & 0x7fff_ffff).cast_signed() {
        0 => ZERO,
        0x7f80_0000 => INFINITE,
        0x7f80_0001.. => NAN,
        size => least.max((size >> 23) - 127),
    }
}

impl Floats {
    fn new(element: ElementType, bits: &[u16]) -> Self {
        let mut floats = Self { values: [0.0; _], exponents: [0; _] };
        let least = if element == ElementType::F16 {
            bits.reinterpret_cast::<f16>().convert_to_f32_slice(&mut floats.values);
            f16::MIN_EXP - 1
        } else {
            bits.reinterpret_cast::<bf16>().convert_to_f32_slice(&mut floats.values);
            bf16::MIN_EXP - 1
        };
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has the feature.
            unsafe { avx2::find_exponents(&mut floats, least) };
            return floats;
        }
        floats.exponents = floats.values.map(|value| exponent(value, least));
        floats
    }
}

impl Panel {
    pub fn rows(element: ElementType, lines: &Lines) -> Self {
        Self::new(element, lines, |halves| Floats::new(element, halves.as_flattened()))
    }

    pub fn columns(element: ElementType, lines: &Lines) -> Self {
        Self::new(element, lines, |halves| {
            let by_k: [[u16; 8]; DEPTH] = array::from_fn(|k| array::from_fn(|line| halves[line][k]));
            Floats::new(element, by_k.as_flattened())
        })
    }

    fn new(element: ElementType, lines: &Lines, floats: impl Fn(&[[u16; DEPTH]; 8]) -> Floats) -> Self {
        // Like a GPU, every host that the simulator runs on is little-endian.
        match element {
            ElementType::F16 | ElementType::Bf16 => Self::Floats(floats(bytemuck::cast_ref(lines))),
            ElementType::I8 => Self::Bytes(lines.map(|line| bytemuck::cast::<_, [i8; 32]>(line).map(i16::from))),
            ElementType::U8 => Self::Bytes(lines.map(|line| bytemuck::cast::<_, [u8; 32]>(line).map(i16::from))),
            ElementType::E4M3 => {
                let numbers =
                    |line| bytemuck::cast::<_, [u8; 32]>(line).map(|code| DType::F8E4M3Fn.decode(code) as f32);
                Self::Fp8(lines.map(|line| numbers(line).map(|value| (value, exponent(value, LEAST_E4M3_EXPONENT)))))
            }
        }
    }
}

impl Adder {
    /// Hopper's `mma` widens 8-bit floats to 16 bits.
    pub fn of_mma(arch: Arch, element: ElementType) -> Self {
        match (arch, element) {
            (Arch::Nvidia { capability: 120.., .. }, ElementType::E4M3) => Self { terms: 32, fraction_bits: 25 },
            (Arch::Nvidia { capability: 90.., .. }, _) => Self { terms: 16, fraction_bits: 25 },
            (_, ElementType::E4M3) => Self { terms: 16, fraction_bits: 13 },
            _ => Self { terms: 8, fraction_bits: 24 },
        }
    }

    pub fn of_wgmma(element: ElementType) -> Self {
        match element {
            ElementType::E4M3 => Self { terms: 32, fraction_bits: 13 },
            _ => Self { terms: 16, fraction_bits: 25 },
        }
    }

    /// Adds the product of some rows and columns, which are of one kind. Sums of bytes wrap.
    pub fn multiply_add(self, rows: &Panel, columns: &Panel, sums: &mut Sums) {
        match (rows, columns) {
            (Panel::Floats(a), Panel::Floats(b)) => {
                #[cfg(target_arch = "x86_64")]
                if is_x86_feature_detected!("avx2") {
                    // SAFETY: the processor has the feature.
                    return unsafe { avx2::multiply_add(self, a, b, sums) };
                }
                self.add_floats(a, b, sums);
            }
            (Panel::Bytes(rows), Panel::Bytes(columns)) => {
                for (sums, a) in sums.iter_mut().zip(rows) {
                    for (sum, b) in sums.iter_mut().zip(columns) {
                        let terms = a.iter().zip(b).map(|(&a, &b)| i32::from(a) * i32::from(b));
                        *sum = sum.wrapping_add_signed(terms.sum());
                    }
                }
            }
            (Panel::Fp8(rows), Panel::Fp8(columns)) => {
                for (index, sum) in sums.as_flattened_mut().iter_mut().enumerate() {
                    for (a, b) in rows[index / 8].chunks(self.terms).zip(columns[index % 8].chunks(self.terms)) {
                        *sum = self.add_factors(a.iter().zip(b).map(|(&a, &b)| [a, b]), *sum);
                    }
                }
            }
            _ => unreachable!("the dialect has no product of different kinds"),
        }
    }

    fn add_floats(self, a: &Floats, b: &Floats, sums: &mut Sums) {
        for (index, sum) in sums.as_flattened_mut().iter_mut().enumerate() {
            for first in (0..DEPTH).step_by(self.terms) {
                *sum = self.add_terms(a, b, [index / 8, index % 8, first], *sum);
            }
        }
    }

    /// Adds one group of a row's and a column's products, from some K on, to a sum.
    fn add_terms(self, a: &Floats, b: &Floats, [row, column, first]: [usize; 3], sum: u32) -> u32 {
        let places = (first..first + self.terms).map(|k| (row * DEPTH + k, k * 8 + column));
        self.add_factors(places.map(|(i, j)| [(a.values[i], a.exponents[i]), (b.values[j], b.exponents[j])]), sum)
    }

    /// The same, given each factor with its exponent.
    fn add_factors(self, factors: impl Iterator<Item = [(f32, i32); 2]> + Clone, sum: u32) -> u32 {
        let (exponents, sum) = (factors.clone().map(|[a, b]| a.1 + b.1), f32::from_bits(sum));
        let largest = exponents.fold(exponent(sum, f32::MIN_EXP - 1), i32::max);
        let terms = factors.map(|[a, b]| f64::from(a.0) * f64::from(b.0)).chain([sum.into()]);
        let total = match largest {
            ..ONLY_ZEROS => 0.0,
            ONLY_ZEROS..SOME_INFINITE => {
                let scale = f64::from_bits(((self.fraction_bits - largest + 1023) as u64) << 52);
                terms.map(|term| (term * scale) as i64).sum::<i64>() as f64 / scale
            }
            _ => terms.sum(),
        };
        let nearest = total as f32;
        let is_rounded_away = f64::from(nearest).abs() > total.abs() && total.abs() < 2f64.powi(f32::MAX_EXP);
        let kept = u32::MAX << (f32::MANTISSA_DIGITS - 1).saturating_sub(self.fraction_bits as u32);
        if total.is_nan() { NAN_BITS } else { (nearest.to_bits() - u32::from(is_rounded_away)) & kept }
    }
}
