//! Gated layers, whose halves are one GEMM with the gate in its epilogue.

use std::collections::HashSet;

use ketch_device::{Device, Simulation};
use ketch_gpu::{Precision, lower, lower_with_alternatives};
use ketch_ir::{DType, Tensor};
use ketch_testing::{Case, random_tensor};
use rayon::prelude::*;

use crate::float32::SPLIT_TOLERANCE;
use crate::{entries, is_real, optimized, run_plan, settings};

on_every_device!(each_spelling_is_one_kernel, every_kind_of_tile_pairs_its_columns, a_folded_norm_may_come_first);

/// No two weights are alike, so that halves which change places show.
fn case_of(text: &str) -> Case {
    let mut seeds = 0..;
    Case::with_inputs(text, |is_weight, ty| {
        let random = random_tensor(seeds.next().unwrap(), ty.dtype, &ty.shape.hints());
        let scaled = random.elements::<f32>().unwrap().iter().map(|x| if is_weight { x / 4.0 } else { *x });
        Tensor::new(random.shape(), &scaled.collect::<Vec<_>>()).unwrap()
    })
}

/// SwiGLU of `%x`, as two GEMMs.
fn two_gemms(rows: usize, [k, n]: [usize; 2]) -> String {
    format!(
        r#"%wg = input "wg" : f32[{k},{n}]
        %wu = input "wu" : f32[{k},{n}]
        %g = matmul %x, %wg : f32[{rows},{n}]
        %s = sigmoid %g : f32[{rows},{n}]
        %a = mul %g, %s : f32[{rows},{n}]
        %u = matmul %x, %wu : f32[{rows},{n}]
        %y = mul %a, %u : f32[{rows},{n}]
        output "y" = %y"#
    )
}

fn swiglu_of(rows: usize, [k, n]: [usize; 2]) -> String {
    format!("%x = input \"x\" : f32[{rows},{k}]\n{}", two_gemms(rows, [k, n]))
}

pub fn swiglu() -> Case {
    case_of(&swiglu_of(150, [264, 136]))
}

/// A GEMM and a bias, whose second half gates the first.
const SLICED: &str = r#"%x = input "x" : f32[2,21,72]
    %w = input "w" : f32[72,90]
    %wb = input "wb" : f32[1,1,90]
    %p = matmul %x, %w : f32[2,21,90]
    %b = broadcast %wb : f32[2,21,90]
    %a = add %p, %b : f32[2,21,90]
    %g = slice %a starts=[0,0,45] steps=[1,1,1] : f32[2,21,45]
    %u = slice %a starts=[0,0,0] steps=[1,1,1] : f32[2,21,45]
    %s = sigmoid %g : f32[2,21,45]
    %y = mul %u, %s : f32[2,21,45]
    output "y" = %y"#;

/// As in WaveNet.
const CONVOLVED: &str = r#"%x = input "x" : f32[1,24,70]
    %w = input "w" : f32[64,24,5]
    %c = conv %x, %w size=[5] strides=[1] dilations=[2] before=[4] groups=1 : f32[1,64,70]
    %f = slice %c starts=[0,0,0] steps=[1,1,1] : f32[1,32,70]
    %g = slice %c starts=[0,32,0] steps=[1,1,1] : f32[1,32,70]
    %t = tanh %f : f32[1,32,70]
    %s = sigmoid %g : f32[1,32,70]
    %y = mul %t, %s : f32[1,32,70]
    output "y" = %y"#;

fn check_kernels(device: &Device, case: &Case, precision: Precision, count: usize) {
    let plan = lower(&optimized(&case.graph), &settings(device, precision)).unwrap();
    let is_gemm = |entry: &&str| entry.starts_with("gemm");
    assert_eq!(entries(&plan).into_iter().skip_while(|entry| !is_gemm(entry)).count(), count, "{plan}");
    case.check(|case| run_plan(device, plan, &case.inputs));
}

fn each_spelling_is_one_kernel(device: &Device) {
    let with_a_half_kept = swiglu_of(20, [72, 64]) + "\noutput \"u\" = %u";
    for case in [&with_a_half_kept, SLICED, CONVOLVED].map(case_of) {
        check_kernels(device, &case, Precision::F32, 1);
        check_kernels(device, &Case { tolerance: SPLIT_TOLERANCE, ..case.clone() }, Precision::Split, 1);
        check_kernels(device, &case.stored_as(DType::F16), Precision::F16, 1);
    }
    check_kernels(device, &case_of(&format!("{SLICED}\noutput \"a\" = %a")), Precision::F32, 2);
}

#[test]
fn older_cards_and_amds_pair_columns_too() {
    for arch in ["sm_75", "gfx90a", "gfx1030", "gfx1103", "gfx1201"] {
        let device = Device::sim(Simulation::of(arch.parse().unwrap()));
        check_kernels(&device, &case_of(&swiglu_of(20, [72, 64])).stored_as(DType::F16), Precision::F16, 1);
    }
}

fn every_kind_of_tile_pairs_its_columns(device: &Device) {
    for case in [swiglu(), case_of(CONVOLVED)].map(|case| case.stored_as(DType::F16)) {
        let choices = lower_with_alternatives(&optimized(&case.graph), &settings(device, Precision::F16), 600).unwrap();
        let (step, mut seen) = (entries(&choices.plan).len() - 1, HashSet::new());
        let words = ["wgmma", "producers", "split-K 1", "x1, split-K", "halo"];
        let kind = |name: &str| words.map(|word| name.contains(word));
        let picks = choices.candidates(step).enumerate().filter(|(_, candidate)| seen.insert(kind(&candidate.name)));
        let picks: Vec<_> = picks.take(if is_real(device) { usize::MAX } else { 8 }).collect();
        picks.into_par_iter().for_each(|(pick, candidate)| {
            println!("{}", candidate.name);
            let picks = [vec![0; step], vec![pick]].concat();
            case.check(|case| run_plan(device, choices.clone().picked(&picks), &case.inputs));
        });
    }
}

fn a_folded_norm_may_come_first(device: &Device) {
    let case = case_of(&format!(
        r#"%r = input "r" : f32[40,16]
        %w0 = input "w0" : f32[16,96]
        %wn = input "wn" : f32[1,96]
        %p = matmul %r, %w0 : f32[40,96]
        %n = normalize %p axes=[1] center=true epsilon=1e-5 : f32[40,96]
        %gains = broadcast %wn : f32[40,96]
        %m = mul %n, %gains : f32[40,96]
        %x = add %m, %gains : f32[40,96]
        {}"#,
        two_gemms(40, [96, 72])
    ));
    check_kernels(device, &case.stored_as(DType::F16), Precision::F16, 2);
}
