//! The narrow types, and their conversions.

use ketch_ir::{DType, Encoding, Tensor};
use ketch_onnx::testing::{Sketch, tensor};

use crate::{open, run};

/// With the number that ONNX gives each.
const TYPES: [(DType, i64); 12] = [
    (DType::F8E4M3Fn, 17),
    (DType::F8E4M3Fnuz, 18),
    (DType::F8E5M2, 19),
    (DType::F8E5M2Fnuz, 20),
    (DType::U4, 21),
    (DType::I4, 22),
    (DType::F4E2M1, 23),
    (DType::F8E8M0, 24),
    (DType::U2, 25),
    (DType::I2, 26),
    (DType::F6E2M3, 27),
    (DType::F6E3M2, 28),
];

fn cast(x: &Tensor, attributes: &str) -> Tensor {
    let sketch = Sketch::new(28, &format!("y = Cast x {attributes}; output y")).weights("x", x);
    run(&open(&sketch), &[]).unwrap().remove(0)
}

#[test]
fn each_type_has_its_published_range() {
    let largest = [448.0, 240.0, 57344.0, 57344.0, 15.0, 7.0, 6.0, 2f64.powi(127), 3.0, 1.0, 7.5, 28.0];
    let smallest = [-9, -10, -16, -17, 0, 0, -1, -127, 0, 0, -3, -4].map(|exponent| 2f64.powi(exponent));
    for (position, (dtype, _)) in TYPES.into_iter().enumerate() {
        let positive =
            || (0..=u8::MAX).map(|code| dtype.decode(code)).filter(|&value| value > 0.0 && value.is_finite());
        let range = (positive().fold(f64::NAN, f64::min), positive().fold(f64::NAN, f64::max));
        assert_eq!(range, (smallest[position], largest[position]), "{dtype}");
    }
}

#[test]
fn every_code_survives_a_trip_through_float32() {
    for (dtype, number) in TYPES {
        let codes: Vec<_> = (0..=dtype.code_mask()).filter(|&code| !dtype.decode(code).is_nan()).collect();
        let x = Tensor::from_bytes(dtype, &[codes.len()], &codes).unwrap();
        assert_eq!(cast(&cast(&x, "to=1"), &format!("to={number} saturate=0")), x);
    }
}

#[test]
fn every_float16_gets_the_nearest_code_both_in_a_graph_and_on_the_host() {
    let bits: Vec<u16> = (0..=u16::MAX).collect();
    let halves = Tensor::from_bytes(DType::F16, &[bits.len()], bytemuck::cast_slice(&bits)).unwrap();
    let values = halves.to_f64().unwrap();
    for (dtype, number) in TYPES {
        let finite: Vec<_> = (0..=dtype.code_mask()).map(|code| dtype.decode(code)).filter(|v| v.is_finite()).collect();
        for x in [halves.clone(), cast(&halves, "to=11")] {
            let narrowed = cast(&x, &format!("to={number}")).to_f64().unwrap();
            for (&value, got) in values.iter().zip(narrowed) {
                let on_host = dtype.decode(dtype.encode(value));
                assert!(got == on_host || got.is_nan() && on_host.is_nan(), "{value} as {dtype}: {got}, {on_host}");
                if matches!(dtype.encoding(), Some(Encoding::Float(_))) && value.is_finite() {
                    assert!(finite.iter().all(|other| (got - value).abs() <= (other - value).abs()), "{value}: {got}");
                }
            }
        }
    }
}

#[test]
fn a_power_rounds_and_saturates_as_it_is_told() {
    let x = tensor("f64[5] 2.5 3 4 0 1e300");
    for (attributes, expected) in [
        ("round_mode=up", [129, 129, 129, 0, 254]),
        ("round_mode=down", [128, 128, 129, 0, 254]),
        ("round_mode=nearest saturate=0", [128, 129, 129, 255, 255]),
    ] {
        assert_eq!(cast(&x, &format!("to=24 {attributes}")).bytes(), expected, "{attributes}");
    }
}

#[test]
fn narrow_elements_move_but_take_no_arithmetic() {
    let model = |node: &str| open(&Sketch::new(23, &format!("const x i4[2,2] 1 -2 3 -4; {node}; output y")));
    assert_eq!(run(&model("t = Transpose x; y = Concat t t axis=0"), &[]).unwrap(), [tensor("i4[4,2] 1 3 -2 -4")]);
    let error = run(&model("y = Add x x"), &[]).unwrap_err();
    assert_eq!(error.message, "Add \"y\": elements of i4 can only be moved, cast and dequantised");
}
