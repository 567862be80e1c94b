//! Functions of floats without branches or calls, so that loops over them become vector code.

/// The polynomial with these coefficients, lowest first.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[N - 1];
    for power in (0..N - 1).rev() {
        sum = sum.mul_add(x, coefficients[power]);
    }
    sum
}

#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this rounds to an integer, which is then in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    // Results that vanish are not computed, since some processors are slow to underflow.
    let vanishes = x < -104.0;
    let x = if vanishes {
        0.0
    } else if x > 89.0 {
        89.0
    } else {
        x
    };
    let shifted = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let (n, exponent) = (shifted - ROUNDER, shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32);
    let rest = n.mul_add(-LN_2_LOW, n.mul_add(-LN_2_HIGH, x));
    let series = polynomial(rest, [1.0, 1.0, 0.5, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0]);
    // Two factors reach the powers that are too small or too large for one.
    let power = |exponent: i32| f32::from_bits((exponent.wrapping_add(127) << 23) as u32);
    let result = series * power(exponent >> 1) * power(exponent - (exponent >> 1));
    if vanishes { 0.0 } else { result }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    let small = exp(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

/// From least-squares fits of `erf(x) / x` below 1, and of `ln(erfc(x))` from 1 to 4.
#[inline(always)]
#[allow(clippy::approx_constant, reason = "the coefficients are fitted")]
pub fn erf(x: f32) -> f32 {
    let near = x * polynomial(
        x * x,
        [1.1283791, -0.37612626, 0.11283597, -0.026854329, 0.005189312, -0.0008018855, 7.8824974e-05],
    );
    let beyond = x.abs().clamp(1.0, 4.0) - 1.0;
    let far = 1.0
        - exp(polynomial(
            beyond,
            [-1.8496056, -2.6389654, -0.8431367, -0.041419223, 0.009741133, -0.0017085726, 0.00015327828],
        ));
    if x.abs() >= 1.0 { far.copysign(x) } else { near }
}

/// Near zero, from a least-squares fit of `tanh(x) / x`.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let near = x * polynomial(x * x, [1.0, -0.33333284, 0.13331705, -0.05376992, 0.020757476, -0.005856428]);
    let far = 1.0 - 2.0 / (exp(2.0 * x.abs()) + 1.0);
    if x.abs() >= 0.6 { far.copysign(x) } else { near }
}

/// NaN if either is.
#[inline(always)]
pub fn max(a: f32, b: f32) -> f32 {
    if a > b || a.is_nan() { a } else { b }
}

/// NaN if either is.
#[inline(always)]
pub fn min(a: f32, b: f32) -> f32 {
    if a < b || a.is_nan() { a } else { b }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_accurate(name: &str, ours: fn(f32) -> f32, exact: fn(f64) -> f64) {
        let special = [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 88.7, 88.8, -103.0];
        for x in (0..=u32::MAX).step_by(4099).map(f32::from_bits).chain(special) {
            let (actual, expected) = (ours(x), exact(x.into()) as f32);
            let units_apart = actual.to_bits().abs_diff(expected.to_bits());
            assert!(
                units_apart <= 3 || (actual.is_nan() && expected.is_nan()),
                "{name}({x}) = {actual}, not {expected}"
            );
        }
    }

    #[test]
    fn functions_are_within_three_units_in_the_last_place() {
        assert_accurate("exp", exp, f64::exp);
        assert_accurate("sigmoid", sigmoid, |x| 1.0 / (1.0 + (-x).exp()));
        assert_accurate("erf", erf, libm::erf);
        assert_accurate("tanh", tanh, f64::tanh);
    }
}
