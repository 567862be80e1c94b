//! GEMMs whose operands are copied raw, and transformed in registers.

use ketch_device::Device;
use ketch_gpu::plan::{Choices, Step};
use ketch_gpu::{Precision, lower_with_alternatives};
use ketch_ir::DType;
use ketch_testing::Case;
use rayon::prelude::*;

use crate::decoding::gated_layer_in_blocks;
use crate::layers::layer;
use crate::{last_step, run_plan, settings};

on_every_device!(a_is_transformed, b_is_transformed);

/// No size fills a tile. The last step of each is a GEMM whose A can be transformed.
pub const TRANSFORMED_A: &[&str] = &[
    // A batch norm and a ReLU in front, as in a DenseNet, deep enough for stages to be used again.
    r#"%x = input "x" : f16[150,840]
       %g = input "wg" : f16[1,840]
       %gain = broadcast %g : f16[150,840]
       %m = mul %x, %gain : f16[150,840]
       %t = abs %m : f16[150,840]
       %w = input "w" : f16[840,72]
       %y = matmul %t, %w : f16[150,72]
       output "y" = %y"#,
    // Rows of two panels, with a scale for each row.
    r#"%x = input "x" : f32[70,200]
       %s = input "s" : f32[70,1]
       %scale = broadcast %s : f32[70,200]
       %m = mul %x, %scale : f32[70,200]
       %w = input "w" : f32[200,40]
       %y = matmul %m, %w : f32[70,40]
       output "y" = %y"#,
    // The zeros past K become NaN.
    r#"%x = input "x" : f16[70,72]
       %a = abs %x : f16[70,72]
       %d = div %x, %a : f16[70,72]
       %w = input "w" : f16[72,40]
       %y = matmul %d, %w : f16[70,40]
       output "y" = %y"#,
    // The zeros of the padding must stay zeros.
    r#"%x = input "x" : f16[1,9,7,16]
       %t = transpose %x order=[0,3,1,2] : f16[1,16,9,7]
       %s = sigmoid %t : f16[1,16,9,7]
       %w = input "w" : f16[24,16,3,3]
       %y = conv %s, %w size=[3,3] strides=[1,1] dilations=[1,1] before=[1,1] groups=1 : f16[1,24,9,7]
       output "y" = %y"#,
    // Rows of half the width.
    r#"%x = input "x" : u8[70,208]
       %c = cast %x : f16[70,208]
       %t = sqrt %c : f16[70,208]
       %w = input "w" : f16[208,40]
       %y = matmul %t, %w : f16[70,40]
       output "y" = %y"#,
    // Bytes for integer tensor cores, from wider numbers.
    r#"%x = input "x" : i16[70,208]
       %b = cast %x : i8[70,208]
       %a = cast %b : i32[70,208]
       %w = input "w" : i8[208,40]
       %v = cast %w : i32[208,40]
       %y = matmul %a, %v : i32[70,40]
       output "y" = %y"#,
];

/// Both operands are float32 activations, and every size can vary.
const BOTH: &str = r#"
    dim m = 50
    dim k = 17
    %a = input "a" : f32[2,m,8*k]
    %t = input "t" : f32[2,37,8*k]
    %b = transpose %t order=[0,2,1] : f32[2,8*k,37]
    %y = matmul %a, %b : f32[2,m,37]
    output "y" = %y"#;

fn choices(device: &Device, case: &Case) -> Choices {
    lower_with_alternatives(&case.graph, &settings(device, Precision::F16), usize::MAX / 2).unwrap()
}

/// Runs a few of the last step's candidates that have this in their names, or all with `KETCH_EXHAUSTIVE` set.
fn check(device: &Device, case: Case, wanted: &str) {
    let (case, choices) = (case.clone().stored_as(DType::F16), choices(device, &case));
    let last = last_step(&choices.plan);
    let is_wanted = |(_, step): &(usize, &Step)| step.name.contains(wanted);
    let picks: Vec<_> = choices.candidates(last).enumerate().filter(is_wanted).map(|(pick, _)| pick).collect();
    assert_eq!(picks.is_empty(), !device.facts().spec.has_async_copy, "{}", choices.plan.steps[last].name);
    let stride = if std::env::var_os("KETCH_EXHAUSTIVE").is_some() { 1 } else { picks.len() / 5 + 1 };
    picks.into_par_iter().step_by(stride).with_max_len(1).for_each(|pick| {
        let plan = choices.clone().picked(&[vec![0; last], vec![pick]].concat());
        println!("{}", plan.steps[last].name);
        case.check(|case| run_plan(device, plan, &case.inputs));
    });
}

fn a_is_transformed(device: &Device) {
    TRANSFORMED_A.iter().for_each(|text| check(device, layer(text), "A transformed"));
}

fn b_is_transformed(device: &Device) {
    // The kernels that are made for codes take no such block.
    check(device, gated_layer_in_blocks(20, 96), "B transformed");
    check(device, layer(BOTH), "both transformed");
}

#[test]
fn a_sum_of_two_large_tensors_is_not_transformed() {
    let case = layer(
        r#"%x = input "x" : f16[64,64]
           %z = input "z" : f16[64,64]
           %s = add %x, %z : f16[64,64]
           %w = input "w" : f16[64,64]
           %y = matmul %s, %w : f16[64,64]
           output "y" = %y"#,
    );
    let choices = choices(&Device::sim(Default::default()), &case);
    assert!(choices.candidates(0).all(|step| step.name.starts_with("matmul") && !step.name.contains("transformed")));
}
