//! The same sums, for eight columns at once. Left to itself, the compiler vectorizes along K and takes thrice as long.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Adder, DEPTH, Floats, INFINITE, NAN, NAN_BITS, ONLY_ZEROS, Sums, ZERO};

/// The bounds on the largest exponent within which float32 arithmetic can neither overflow nor lose a bit that counts.
const LEAST_ORDINARY: i32 = -100;
const GREATEST_ORDINARY: i32 = 120;

#[target_feature(enable = "avx2")]
fn exponents(values: __m256, least: i32) -> __m256i {
    let (size, infinity) =
        (_mm256_and_si256(cast(values), _mm256_set1_epi32(i32::MAX)), _mm256_set1_epi32(0x7f80_0000));
    let stored = _mm256_sub_epi32(_mm256_srli_epi32::<23>(size), _mm256_set1_epi32(127));
    let mut exponents = _mm256_max_epi32(stored, _mm256_set1_epi32(least));
    for (is_special, stand_in) in [
        (_mm256_cmpeq_epi32(size, _mm256_setzero_si256()), ZERO),
        (_mm256_cmpeq_epi32(size, infinity), INFINITE),
        (_mm256_cmpgt_epi32(size, infinity), NAN),
    ] {
        exponents = _mm256_blendv_epi8(exponents, _mm256_set1_epi32(stand_in), is_special);
    }
    exponents
}

#[target_feature(enable = "avx2")]
pub fn find_exponents(floats: &mut Floats, least: i32) {
    for (to, &values) in floats.exponents.as_chunks_mut::<8>().0.iter_mut().zip(floats.values.as_chunks::<8>().0) {
        *to = cast(exponents(cast(values), least));
    }
}

#[target_feature(enable = "avx2")]
pub fn multiply_add(adder: Adder, a: &Floats, b: &Floats, sums: &mut Sums) {
    if adder.terms == DEPTH {
        add_terms::<DEPTH>(adder, a, b, 0, sums);
    } else {
        (0..DEPTH).step_by(8).for_each(|first| add_terms::<8>(adder, a, b, first, sums));
    }
}

#[target_feature(enable = "avx2")]
fn add_terms<const TERMS: usize>(adder: Adder, a: &Floats, b: &Floats, first: usize, sums: &mut Sums) {
    let b_values = &b.values.as_chunks::<8>().0[first..][..TERMS];
    let b_exponents = &b.exponents.as_chunks::<8>().0[first..][..TERMS];
    // The rows go through each step together, since one row's steps only wait for each other.
    let mut largest = sums.map(|sums| exponents(cast(sums), f32::MIN_EXP - 1));
    for (k, &right) in (first..).zip(b_exponents) {
        for (row, largest) in largest.iter_mut().enumerate() {
            let left = _mm256_set1_epi32(a.exponents[row * DEPTH + k % DEPTH]);
            *largest = _mm256_max_epi32(*largest, _mm256_add_epi32(left, cast(right)));
        }
    }
    for (row, (sums, largest)) in sums.iter_mut().zip(largest).enumerate() {
        let above = |bound: i32| _mm256_cmpgt_epi32(largest, _mm256_set1_epi32(bound));
        let ordinary = _mm256_max_epi32(largest, _mm256_set1_epi32(LEAST_ORDINARY));
        let power = _mm256_sub_epi32(_mm256_set1_epi32(adder.fraction_bits + 127), ordinary);
        let scale: __m256 = cast(_mm256_slli_epi32::<23>(power));
        let cut = |terms| _mm256_cvttps_epi32(_mm256_mul_ps(terms, scale));
        let mut total = _mm256_setzero_si256();
        for (&left, &right) in a.values[row * DEPTH + first..][..TERMS].iter().zip(b_values) {
            total = _mm256_add_epi32(total, cut(_mm256_mul_ps(_mm256_set1_ps(left), cast(right))));
        }
        let before = *sums;
        let after = _mm256_div_ps(add_towards_zero(total, cut(cast(before))), scale);
        // Memory that was never written is NaN, and is often multiplied for results that are not stored.
        let is_nan = above(NAN / 2);
        *sums = cast(_mm256_blendv_epi8(cast(after), _mm256_set1_epi32(NAN_BITS.cast_signed()), is_nan));

        let is_tiny = _mm256_andnot_si256(above(LEAST_ORDINARY - 1), above(ONLY_ZEROS));
        let is_extreme = _mm256_or_si256(is_tiny, _mm256_andnot_si256(is_nan, above(GREATEST_ORDINARY)));
        let extremes = _mm256_movemask_ps(cast(is_extreme));
        if extremes != 0 {
            for column in (0..8).filter(|column| extremes >> column & 1 != 0) {
                sums[column] = adder.add_terms(a, b, [row, column, first], before[column]);
            }
        }
    }
}

/// Through float64, since the sum may need a 33rd bit.
#[target_feature(enable = "avx2")]
fn add_towards_zero(a: __m256i, b: __m256i) -> __m256 {
    let kept: __m256d = cast([u64::MAX << (f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS); 4]);
    let add = |a, b| _mm256_cvtpd_ps(_mm256_and_pd(_mm256_add_pd(_mm256_cvtepi32_pd(a), _mm256_cvtepi32_pd(b)), kept));
    let high = add(_mm256_extracti128_si256::<1>(a), _mm256_extracti128_si256::<1>(b));
    _mm256_set_m128(high, add(_mm256_castsi256_si128(a), _mm256_castsi256_si128(b)))
}

#[cfg(test)]
mod tests {
    use std::array;

    use super::super::{ElementType, Panel, exponent};
    use super::*;

    #[test]
    fn vectors_give_the_plain_bits() {
        let mut random = fastrand::Rng::with_seed(0);
        for round in 0..4000 {
            // Exponents that are near each other, anywhere in the range; and some zeros, infinities and NaNs.
            let (element, bits, least) = [(ElementType::F16, 10, -14), (ElementType::Bf16, 7, -126)][round % 2];
            let (spread, odd) = (1 << (bits + random.u32(..4)), random.u8(..4));
            let mut floats = |panel: fn(ElementType, &_) -> Panel| {
                let middle = random.u16(..);
                let mut half = || match random.u8(..) {
                    rare if rare < 20 * odd => 0,
                    255 if odd == 3 => 0x7fff >> bits << bits,
                    _ => u32::from(middle.wrapping_add(random.u16(..spread)) ^ random.u16(..) << 15),
                };
                let lines = array::from_fn(|_| array::from_fn(|_| half() | half() << 16));
                let Panel::Floats(floats) = panel(element, &lines) else { unreachable!() };
                assert_eq!(floats.exponents, floats.values.map(|value| exponent(value, least)));
                floats
            };
            let (a, b) = (floats(Panel::rows), floats(Panel::columns));
            let adder = Adder::of_mma(["sm_80", "sm_90"][round / 2 % 2].parse().unwrap(), ElementType::F16);
            let (mut plain, panels) = (Sums::default(), [&a, &b].map(|floats| Panel::Floats(Floats { ..*floats })));
            let mut quick = plain;
            for _ in 0..3 {
                adder.add_floats(&a, &b, &mut plain);
                adder.multiply_add(&panels[0], &panels[1], &mut quick);
                assert_eq!(quick, plain, "round {round}");
            }
        }
    }
}
