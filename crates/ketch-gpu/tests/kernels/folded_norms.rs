//! Norms that the GEMMs on either side do between them.

use std::collections::HashSet;

use ketch_device::{Device, Simulation};
use ketch_gpu::exec::{Options, Program};
use ketch_gpu::{Precision, Settings, fusion_text, lower, lower_with_alternatives};
use ketch_ir::{DType, Sizes, Tensor};
use ketch_testing::{Case, random_tensor};
use rayon::prelude::*;

use crate::layers::layer;
use crate::{entries, is_real, optimized, run_plan, settings};

on_every_device!(
    every_kind_of_tile_folds_a_norm,
    a_folded_norm_serves_other_sizes,
    rows_of_equal_elements_give_the_shift,
    a_depthwise_convolution_may_come_first
);

/// Three GEMMs with a norm after the first. The last adds `residual`, which is the norm's operand or its result.
fn block(rows: &str, center: bool, residual: &str) -> String {
    format!(
        r#"%x = input "x" : f32[2,{rows},64]
        %w1 = input "w1" : f32[64,200]
        %w2 = input "w2" : f32[200,136]
        %w3 = input "w3" : f32[136,200]
        %wg = input "wg" : f32[1,1,200]
        %wb = input "wb" : f32[1,1,136]
        %r = input "r" : f32[2,{rows},200]
        %p = matmul %x, %w1 : f32[2,{rows},200]
        %before = add %p, %r : f32[2,{rows},200]
        %n = normalize %before axes=[2] center={center} epsilon=1e-12 : f32[2,{rows},200]
        %g = broadcast %wg : f32[2,{rows},200]
        %s = mul %n, %g : f32[2,{rows},200]
        %after = add %s, %g : f32[2,{rows},200]
        %t = transpose %after order=[1,0,2] : f32[{rows},2,200]
        %q = matmul %t, %w2 : f32[{rows},2,136]
        %b = broadcast %wb : f32[{rows},2,136]
        %a = add %q, %b : f32[{rows},2,136]
        %h = tanh %a : f32[{rows},2,136]
        %u = transpose %h order=[1,0,2] : f32[2,{rows},136]
        %z = matmul %u, %w3 : f32[2,{rows},200]
        %y = add %z, %{residual} : f32[2,{rows},200]
        output "y" = %y"#
    )
}

pub fn post_norm_block() -> Case {
    layer(&block("75", true, "after")).stored_as(DType::F16)
}

fn check_tiles(device: &Device, settings: &Settings, case: &Case, most: usize) {
    let choices = lower_with_alternatives(&optimized(&case.graph), settings, 1 << 20).unwrap();
    assert_eq!(entries(&choices.plan).len(), 3, "{}", choices.plan);
    let (mut seen, choices) = (HashSet::new(), &choices);
    let all = (0..2).flat_map(|step| (0..=choices.alternatives[step].len()).map(move |pick| (step, pick)));
    let is_new = |&(step, pick): &(usize, usize)| {
        let name = &choices.candidate(step, pick).name;
        seen.insert((
            step,
            ["wgmma", "producers", "deferring", "split-K 1", "x1, split-K"].map(|word| name.contains(word)),
        ))
    };
    let tried: Vec<_> = all.filter(is_new).take(most).collect();
    tried.into_par_iter().with_max_len(1).for_each(|(step, pick)| {
        println!("{}", choices.candidate(step, pick).name);
        let picks: Vec<_> = (0..choices.alternatives.len()).map(|own| if own == step { pick } else { 0 }).collect();
        case.check(|case| run_plan(device, choices.clone().picked(&picks), &case.inputs));
    });
}

fn every_kind_of_tile_folds_a_norm(device: &Device) {
    let mut settings = settings(device, Precision::F16);
    check_tiles(device, &settings, &post_norm_block(), usize::MAX);
    // With two multiprocessors, blocks are persistent.
    settings.gpu.size.multiprocessors = 2;
    let pre_norm = layer(&block("190", false, "before")).stored_as(DType::F16);
    check_tiles(device, &settings, &pre_norm, if is_real(device) { usize::MAX } else { 12 });
}

#[test]
fn older_cards_and_amds_fold_norms_too() {
    for arch in ["sm_75", "gfx90a", "gfx1030", "gfx1103"] {
        let device = Device::sim(Simulation::of(arch.parse().unwrap()));
        check_tiles(&device, &settings(&device, Precision::F16), &post_norm_block(), 1);
        check_convolved(&device, 96, 8);
    }
}

/// The start of a ConvNeXt block. No strip divides its rows, and no warp its threads.
pub fn convolved_block(channels: usize) -> Case {
    let case = layer(&format!(
        r#"%x = input "x" : f32[1,{channels},19,11]
        %w1 = input "w1" : f32[{channels},1,5,5]
        %w2 = input "w2" : f32[{channels},64]
        %c = conv %x, %w1 size=[5,5] strides=[1,1] dilations=[1,1] before=[2,2] groups={channels} : f32[1,{channels},19,11]
        %t = transpose %c order=[0,2,3,1] : f32[1,19,11,{channels}]
        %n = normalize %t axes=[3] center=true epsilon=1e-6 : f32[1,19,11,{channels}]
        %y = matmul %n, %w2 : f32[1,19,11,64]
        output "y" = %y"#
    ));
    case.stored_as(DType::F16)
}

fn check_convolved(device: &Device, channels: usize, multiprocessors: usize) {
    let (case, mut settings) = (convolved_block(channels), settings(device, Precision::F16));
    settings.gpu.size.multiprocessors = multiprocessors;
    let plan = lower(&optimized(&case.graph), &settings).unwrap();
    assert!(entries(&plan).contains(&"depthwise") && !entries(&plan).contains(&"normalize"), "{plan}");
    case.check(|case| run_plan(device, plan, &case.inputs));
}

/// With fewer multiprocessors, each thread takes more.
fn a_depthwise_convolution_may_come_first(device: &Device) {
    for (channels, multiprocessors) in [(96, 132), (96, 1), (72, 8)] {
        check_convolved(device, channels, multiprocessors);
    }
}

fn a_folded_norm_serves_other_sizes(device: &Device) {
    let at_size = |size: i64| layer(&format!("dim n = {size}\n{}", block("n", true, "after"))).stored_as(DType::F16);
    let planned = at_size(24);
    let plan = lower(&optimized(&planned.graph), &settings(device, Precision::F16)).unwrap();
    assert_eq!(entries(&plan).len(), 3, "{plan}");
    let program = Program::new(device, plan, &Options::default(), &|_, _| ()).unwrap();
    let mut instance = program.instance().unwrap();
    for size in [2, 24, 45] {
        instance.switch_to(&program, &Sizes(vec![("n".into(), size)])).unwrap();
        at_size(size).check(|case| instance.run(&case.inputs));
    }
}

/// The rounding of the weights leaves a trace of the mean, which so small an epsilon would magnify a million times.
fn rows_of_equal_elements_give_the_shift(device: &Device) {
    let case = Case::with_inputs(&block("20", true, "after"), |is_weight, ty| match ty.shape.hints() {
        shape if is_weight => {
            let random = random_tensor(3, ty.dtype, &shape);
            Tensor::new(&shape, &random.elements::<f32>().unwrap().iter().map(|x| x / 8.0).collect::<Vec<_>>()).unwrap()
        }
        shape => Tensor::new(&shape, &vec![if shape[2] == 64 { 0f32 } else { 3.0 }; shape.iter().product()]).unwrap(),
    });
    check_tiles(device, &settings(device, Precision::F16), &case.stored_as(DType::F16), 1);
}

#[test]
fn a_norm_that_is_wanted_elsewhere_keeps_its_kernel_and_says_why() {
    let graph = optimized(&layer(&(block("20", true, "after") + "\noutput \"n\" = %after")).graph);
    let text = fusion_text(&graph, &settings(&Device::sim(Simulation::default()), Precision::F16)).unwrap();
    assert!(text.contains("is not folded into GEMMs") && text.contains("would have to be stored"), "{text}");
}
