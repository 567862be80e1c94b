//! Narrow MLPs, whose two GEMMs share a kernel.

use std::collections::HashSet;

use ketch_device::{Device, Simulation};
use ketch_gpu::exec::{Options, Program};
use ketch_gpu::{Precision, Settings, fusion_text, lower, lower_with_alternatives};
use ketch_ir::{DType, Sizes};
use ketch_testing::Case;
use rayon::prelude::*;

use crate::layers::layer;
use crate::{entries, last_step, optimized, run_plan, settings};

on_every_device!(every_kind_of_tile_is_right, pointwise_convolutions_are_an_mlp_too, an_mlp_serves_other_sizes);

/// With a bias, SiLU and a residual. `more` may read the hidden layer `%h`.
fn mlp(rows: &str, [width, hidden]: [usize; 2], more: &str) -> String {
    format!(
        r#"%x = input "x" : f32[{rows},{width}]
        %w1 = input "w1" : f32[{width},{hidden}]
        %wb = input "wb" : f32[1,{hidden}]
        %w2 = input "w2" : f32[{hidden},{width}]
        %p = matmul %x, %w1 : f32[{rows},{hidden}]
        %b = broadcast %wb : f32[{rows},{hidden}]
        %a = add %p, %b : f32[{rows},{hidden}]
        %s = sigmoid %a : f32[{rows},{hidden}]
        %h = mul %a, %s : f32[{rows},{hidden}]
        %q = matmul %h, %w2 : f32[{rows},{width}]
        %y = add %q, %x : f32[{rows},{width}]
        output "y" = %y
        {more}"#
    )
}

/// It has enough rows for any card.
pub fn tall_mlp() -> Case {
    layer(&mlp("40000", [8, 24], "")).stored_as(DType::F16)
}

/// On one multiprocessor, a few rows are enough. Its memory is slow for any width.
fn small_card(device: &Device, precision: Precision) -> Settings {
    let mut settings = settings(device, precision);
    (settings.gpu.size.multiprocessors, settings.gpu.size.bandwidth) = (1, 1e9);
    settings
}

fn check_tiles(device: &Device, case: &Case, precision: Precision, most: usize) {
    let choices = lower_with_alternatives(&optimized(&case.graph), &small_card(device, precision), 1 << 20).unwrap();
    let (step, mut seen) = (last_step(&choices.plan), HashSet::new());
    assert_eq!(entries(&choices.plan), ["elementwise", "mlp_fused"], "{}", choices.plan);
    let kind = |name: &str| ["wgmma", "overlapped", "by 1x", "x16)"].map(|word| name.contains(word));
    let picks = choices.candidates(step).enumerate().filter(|(_, candidate)| seen.insert(kind(&candidate.name)));
    picks.take(most).collect::<Vec<_>>().into_par_iter().for_each(|(pick, candidate)| {
        println!("{}", candidate.name);
        case.check(|case| run_plan(device, choices.clone().picked(&[0, pick]), &case.inputs));
    });
}

/// No tile divides the rows or the hidden layer.
fn every_kind_of_tile_is_right(device: &Device) {
    let case = layer(&mlp("210", [72, 328], ""));
    check_tiles(device, &case.clone().stored_as(DType::F16), Precision::F16, usize::MAX);
    if device.facts().spec.mma.is_some_and(|mma| mma.bf16_rate.is_some()) {
        check_tiles(device, &case.stored_as(DType::Bf16), Precision::Bf16, 1);
    }
}

#[test]
fn older_cards_and_amds_have_the_kernel_too() {
    for arch in ["sm_75", "sm_86", "gfx90a", "gfx1030", "gfx1103", "gfx1201"] {
        let device = Device::sim(Simulation::of(arch.parse().unwrap()));
        check_tiles(&device, &layer(&mlp("130", [40, 88], "")).stored_as(DType::F16), Precision::F16, 1);
    }
}

fn pointwise_convolutions_are_an_mlp_too(device: &Device) {
    let point = "size=[1,1] strides=[1,1] dilations=[1,1] before=[0,0] groups=1";
    let case = layer(&format!(
        r#"%x = input "x" : f32[2,24,11,7]
        %w1 = input "w1" : f32[96,24,1,1]
        %w2 = input "w2" : f32[40,96,1,1]
        %a = conv %x, %w1 {point} : f32[2,96,11,7]
        %h = tanh %a : f32[2,96,11,7]
        %y = conv %h, %w2 {point} : f32[2,40,11,7]
        output "y" = %y"#
    ));
    check_tiles(device, &case.stored_as(DType::F16), Precision::F16, 2);
}

fn an_mlp_serves_other_sizes(device: &Device) {
    let at_size = |size: i64| layer(&format!("dim n = {size}\n{}", mlp("n", [16, 64], ""))).stored_as(DType::F16);
    let plan = lower(&optimized(&at_size(300).graph), &small_card(device, Precision::F16)).unwrap();
    assert!(entries(&plan).contains(&"mlp_fused"), "{plan}");
    let program = Program::new(device, plan, &Options::default(), &|_, _| ()).unwrap();
    let mut instance = program.instance().unwrap();
    for size in [300, 5, 131] {
        instance.switch_to(&program, &Sizes(vec![("n".into(), size)])).unwrap();
        at_size(size).check(|case| instance.run(&case.inputs));
    }
}

#[test]
fn other_mlps_keep_two_kernels() {
    let settings = small_card(&Device::sim(Simulation::default()), Precision::F16);
    for (text, reason) in [
        (mlp("200", [16, 64], "output \"h\" = %h"), None),
        (mlp("200", [16, 64], "output \"a\" = %a"), None),
        (mlp("20", [16, 64], ""), Some("too small")),
        (mlp("200", [264, 600], ""), Some("too wide")),
        (mlp("200", [20, 64], ""), Some("not whole chunks")),
    ] {
        let graph = optimized(&layer(&text).graph);
        assert!(!entries(&lower(&graph, &settings).unwrap()).contains(&"mlp_fused"), "{text}");
        let explained = fusion_text(&graph, &settings).unwrap();
        if let Some(reason) = reason {
            assert!(explained.contains(reason), "{text}");
        }
    }
}

#[test]
fn a_card_with_less_arithmetic_for_each_byte_takes_only_narrower_mlps() {
    let graph = optimized(&layer(&mlp("200", [128, 256], "")).graph);
    for (arch, is_fused) in [("sm_90a", true), ("sm_86", false)] {
        let mut settings = settings(&Device::sim(Simulation::of(arch.parse().unwrap())), Precision::F16);
        let size = &mut settings.gpu.size;
        (size.bandwidth, size.multiprocessors) = (size.bandwidth / size.multiprocessors as f64, 1);
        assert_eq!(entries(&lower(&graph, &settings).unwrap()).contains(&"mlp_fused"), is_fused, "{arch}");
    }
}
