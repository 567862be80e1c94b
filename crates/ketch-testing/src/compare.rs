//! How near a result must be to the reference's.

use ketch_ir::{DType, Tensor};

/// What [`compare`] should allow a well-conditioned graph whose narrowest float is `dtype`.
pub fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::Bf16 => 8e-2,
        DType::F16 => 1e-2,
        DType::F32 => 1e-5,
        _ => 1e-12,
    }
}

/// The position and size of the largest error. Each is relative to the expected element plus a typical one, since
/// a small sum of large terms cannot be more exact than they are.
pub(crate) fn worst_error(actual: &[f64], expected: &[f64]) -> (usize, f64) {
    let squares: f64 = expected.iter().filter(|value| value.abs() < 1e4).map(|value| value * value).sum();
    let typical = (squares / expected.len() as f64).sqrt().max(0.1);
    let error = |(&a, &b): (&f64, &f64)| match (a - b).abs() / (b.abs() + typical) {
        _ if a == b || (a.is_nan() && b.is_nan()) => 0.0,
        error if error.is_nan() => f64::INFINITY,
        error => error,
    };
    actual.iter().zip(expected).map(error).enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or((0, 0.0))
}

/// Checks that the types agree, that integers are equal, and that every float is within the tolerance.
pub fn compare(actual: &Tensor, expected: &Tensor, tolerance: f64) -> Result<(), String> {
    if actual.ty() != expected.ty() {
        return Err(format!("it is {}, not {}", actual.ty(), expected.ty()));
    }
    let [a, b] = [actual, expected].map(|tensor| tensor.to_f64().map_err(|error| error.to_string()));
    let (a, b) = (a?, b?);
    let wrong = if expected.dtype().is_float() {
        Some(worst_error(&a, &b)).filter(|worst| worst.1 > tolerance).map(|worst| worst.0)
    } else {
        actual.bytes().iter().zip(expected.bytes()).position(|(a, b)| a != b).map(|at| at / expected.dtype().bytes())
    };
    wrong.map_or(Ok(()), |at| Err(format!("element {at} of {} is {}, not {}", expected.ty(), a[at], b[at])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_element_is_found() {
        let floats = |last: f32| Tensor::new(&[1000], &[vec![1.0; 999], vec![last]].concat()).unwrap();
        assert!(compare(&floats(1.000001), &floats(1.0), 1e-5).is_ok());
        assert!(compare(&floats(f32::NAN), &floats(f32::NAN), 1e-5).is_ok());
        for wrong in [1.001, f32::NAN, f32::INFINITY] {
            assert!(compare(&floats(wrong), &floats(1.0), 1e-5).unwrap_err().contains("element 999"));
            assert!(compare(&floats(1.0), &floats(wrong), 1e-5).is_err());
        }
        assert!(compare(&Tensor::scalar(i64::MAX), &Tensor::scalar(i64::MAX - 1), 1.0).is_err());
    }
}
