//! Convolutions of images whose elements are repeated.

use ketch_device::Device;
use ketch_gpu::{Precision, legalized};
use ketch_ir::{DType, Op};
use ketch_testing::Case;

use crate::{optimized, run, settings};

on_every_device!(a_convolution_of_repeated_elements_is_transposed_where_that_pays);

/// An image of 16 by 17 grows by the factors, and is then convolved. `more` may read the result `%y`.
fn upsampled([down, across]: [usize; 2], size: usize, before: usize, more: &str) -> Case {
    let (rows, columns) = (16 * down, 17 * across);
    let [made_rows, made_columns] = [rows, columns].map(|length| length + 2 * before + 1 - size);
    let [single, repeated] = [1, down].map(|count| if down == 1 { String::new() } else { format!("{count},") });
    Case::with_weights(&format!(
        r#"%x = input "x" : f32[1,16,16,17]
        %w = input "w" : f32[32,16,{size},{size}]
        %a = reshape %x : f32[1,16,16,{single}17,1]
        %b = broadcast %a : f32[1,16,16,{repeated}17,{across}]
        %c = reshape %b : f32[1,16,{rows},{columns}]
        %y = conv %c, %w size=[{size},{size}] strides=[1,1] dilations=[1,1] before=[{before},{before}] groups=1 : f32[1,32,{made_rows},{made_columns}]
        output "y" = %y
        {}"#,
        more.replace("TYPE", &format!("f32[1,32,{made_rows},{made_columns}]"))
    ))
}

fn a_convolution_of_repeated_elements_is_transposed_where_that_pays(device: &Device) {
    for (case, is_transposed) in [
        (upsampled([2, 2], 3, 1, ""), true),
        (upsampled([2, 2], 3, 0, ""), true),
        (upsampled([1, 4], 5, 2, ""), true),
        // The phases would differ in their taps, or have as many as before.
        (upsampled([1, 3], 3, 1, ""), false),
        (upsampled([2, 2], 1, 0, ""), false),
        // What decides something is computed as it is written.
        (upsampled([2, 2], 3, 1, "%f = floor %y : TYPE\noutput \"f\" = %f"), false),
    ] {
        let graph = optimized(&case.graph);
        let legal = legalized(&graph, &settings(device, Precision::F32)).unwrap();
        assert_eq!(
            legal.values().any(|value| matches!(legal[value].op, Op::ConvTranspose { .. })),
            is_transposed,
            "{legal}"
        );
        if is_transposed {
            case.check(|case| run(device, &graph, case, Precision::F32));
            case.stored_as(DType::F16).check(|case| run(device, &graph, case, Precision::F16));
        }
    }
}
