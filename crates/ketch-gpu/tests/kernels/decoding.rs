//! One step of a language model: a vector times packed weights, and a few queries over a long cache.

use ketch_device::Device;
use ketch_gpu::{Precision, lower, lower_with_alternatives};
use ketch_ir::{DType, Tensor};
use ketch_testing::{Case, random_tensor};

use crate::{entries, run_plan, settings, storage};

on_every_device!(
    a_gated_layer_is_one_kernel,
    a_few_sequences_share_both_products,
    a_prompt_leaves_weights_packed,
    attention_is_one_kernel
);

/// `%name` is `[96,88]`, from two codes in each byte and a scale for each block of rows.
fn packed_weights(name: &str, block: usize) -> String {
    let blocks = 96 / block;
    format!(
        r#"%{name}0 = input "w{name}" : packed[48,88]
           %{name}1 = unpack %{name}0 axis=0 bits=4 : u8[96,88]
           %{name}2 = input "w{name} scales" : f32[{blocks},88]
           %{name} = dequantize %{name}1, %zero, %{name}2 blocks=(axis=0 size={block}) : f32[96,88]"#
    )
}

pub fn gated_layer(steps: usize) -> Case {
    gated_layer_in_blocks(steps, 32)
}

pub fn gated_layer_in_blocks(steps: usize, block: usize) -> Case {
    let text = format!(
        r#"%zero = constant [0] : u8[1,1]
           {}
           {}
           %x = input "x" : f32[1,{steps},96]
           %gain = input "wgain" : f32[1,{steps},96]
           %n = normalize %x axes=[2] center=false epsilon=0.01 : f32[1,{steps},96]
           %h = mul %n, %gain : f32[1,{steps},96]
           %a = matmul %h, %gate : f32[1,{steps},88]
           %s = sigmoid %a : f32[1,{steps},88]
           %b = matmul %h, %up : f32[1,{steps},88]
           %y = mul %s, %b : f32[1,{steps},88]
           output "y" = %y"#,
        packed_weights("gate", block),
        packed_weights("up", block)
    );
    let mut random = fastrand::Rng::with_seed(1);
    Case::with_inputs(&text, |_, ty| match ty.dtype {
        DType::Packed => {
            let bytes: Vec<_> = (0..ty.bytes()).map(|_| random.u8(..)).collect();
            Tensor::from_bytes(ty.dtype, &ty.shape.hints(), &bytes).unwrap()
        }
        _ => random_tensor(random.u64(..), ty.dtype, &ty.shape.hints()),
    })
}

fn a_gated_layer_is_one_kernel(device: &Device) {
    let case = gated_layer(1);
    for precision in [Precision::F32, Precision::F16] {
        let plan = lower(&case.graph, &settings(device, precision)).unwrap();
        assert_eq!(entries(&plan), ["gemv_codes"]);
        case.clone().stored_as(storage(precision)).check(|case| run_plan(device, plan, &case.inputs));
    }
}

fn a_few_sequences_share_both_products(device: &Device) {
    for (rows, precision) in [(2, Precision::F16), (7, Precision::F16), (3, Precision::F32), (8, Precision::Split)] {
        let case = gated_layer(rows).stored_as(storage(precision));
        let plan = lower(&case.graph, &settings(device, precision)).unwrap();
        assert_eq!(entries(&plan), ["normalize", "gemv_codes"]);
        case.check(|case| run_plan(device, plan, &case.inputs));
    }
}

fn a_prompt_leaves_weights_packed(device: &Device) {
    let case = gated_layer(41);
    for precision in [Precision::F32, Precision::F16] {
        let plan = lower(&case.graph, &settings(device, precision)).unwrap();
        assert_eq!(entries(&plan), ["normalize", "gemm_multistage", "gemm_multistage"]);
        case.clone().stored_as(storage(precision)).check(|case| run_plan(device, plan, &case.inputs));
    }
}

/// Keys from a random place on are hidden, and for some queries that is all of them.
pub fn plain_attentions() -> [Case; 6] {
    let attention = |(ty, [b, h, g, m, d, e], n): (&str, [usize; 6], &str)| {
        Case::from_text(&format!(
            r#"dim n = 700
               %q = input "q" : {ty}[{b},{h},{m},{d}]
               %k = input "k" : {ty}[{b},{g},{n},{d}]
               %v = input "v" : {ty}[{b},{g},{n},{e}]
               %t = input "tenths" : i64[{b},{h},{m},1]
               %i = iota : i64[{n}]
               %tenth = size of=div({n}+8, 9) : i64[]
               %i4 = reshape %i : i64[1,1,1,{n}]
               %t4 = reshape %tenth : i64[1,1,1,1]
               %key = broadcast %i4 : i64[{b},{h},{m},{n}]
               %unit = broadcast %t4 : i64[{b},{h},{m},{n}]
               %units = broadcast %t : i64[{b},{h},{m},{n}]
               %end = mul %unit, %units : i64[{b},{h},{m},{n}]
               %seen = less %key, %end : bool[{b},{h},{m},{n}]
               %one = cast %seen : {ty}[{b},{h},{m},{n}]
               %bias = log %one : {ty}[{b},{h},{m},{n}]
               %y = attention %q, %k, %v, %bias scale=0.9 guard=masked : {ty}[{b},{h},{m},{e}]
               output "y" = %y"#
        ))
    };
    let sizes = [
        ("f32", [1, 9, 3, 1, 64, 64], "n"),
        ("f32", [2, 7, 1, 1, 128, 128], "150"),
        ("f16", [2, 2, 1, 3, 128, 40], "1500"),
        ("f32", [1, 8, 8, 70, 15, 15], "41"),
        ("f32", [1, 1, 1, 2, 250, 6], "300"),
        ("f32", [50, 6, 2, 1, 4, 8], "3"),
    ];
    sizes.map(attention)
}

fn attention_is_one_kernel(device: &Device) {
    for case in plain_attentions() {
        let choices = lower_with_alternatives(&case.graph, &settings(device, Precision::F32), 1 << 20).unwrap();
        assert_eq!(entries(&choices.plan), ["attention_simt"]);
        let count = 1 + choices.alternatives[0].len();
        for pick in (0..count).step_by(count.div_ceil(3)) {
            case.check(|case| run_plan(device, choices.clone().picked(&[pick]), &case.inputs));
        }
    }
}
