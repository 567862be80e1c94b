//! The ends of a tensor's range, which the kernel that stores it finds for dynamic quantisation.

use std::collections::HashSet;

use ketch_device::{Device, Simulation};
use ketch_gpu::exec::{Options, Program};
use ketch_gpu::plan::Plan;
use ketch_gpu::{Libraries, Precision, Settings, fusion_text, lower, lower_with_alternatives};
use ketch_ir::{Sizes, Tensor};
use ketch_testing::Case;
use rayon::prelude::*;

use crate::layers::{LAYERS, layer};
use crate::{entries, optimized, run_plan, settings};

on_every_device!(
    each_kind_of_layer_finds_its_own_range,
    every_kind_of_tile_finds_the_same_range,
    each_run_starts_afresh,
    one_small_kernel_works_out_the_scale,
    a_range_that_no_layer_can_find_is_still_right,
);

/// A layer whose result is `%y`, and then the least and the greatest of that and `floor`.
fn with_ends(layer_text: &str, floor: f32) -> String {
    let layer_text = layer_text.replace("f16[", "f32[");
    let rank = layer_text.rsplit_once("f32[").unwrap().1.matches(',').count() + 1;
    let axes = (0..rank).map(|axis| axis.to_string()).collect::<Vec<_>>().join(",");
    let (ones, floor) = (vec!["1"; rank].join(","), format!("%floor = constant [{floor:?}] : f32[]"));
    let end = |kind: &str| {
        format!(
            r#"%{kind}0 = reduce %y kind={kind} axes=[{axes}] : f32[{ones}]
               %{kind}1 = reshape %{kind}0 : f32[]
               %{kind}2 = {kind} %{kind}1, %floor : f32[]
               output "{kind}" = %{kind}2"#
        )
    };
    [layer_text, floor, end("min"), end("max")].join("\n")
}

fn product(rows: &str) -> String {
    format!(
        r#"%x = input "x" : f32[{rows},264]
           %w = input "w" : f32[264,136]
           %p = matmul %x, %w : f32[{rows},136]
           %y = reshape %p : f32[{rows},2,68]
           output "y" = %y"#
    )
}

pub fn measured_product() -> Case {
    layer(&with_ends(&product("150"), 0.0))
}

/// They are exactly those of the elements that the run gave.
#[track_caller]
fn check_ends(outputs: &[Tensor]) {
    let [y, least, greatest] = [0, 1, 2].map(|output| outputs[output].elements::<f32>().unwrap());
    assert_eq!([least[0], greatest[0]], [f32::min, f32::max].map(|extreme| y.iter().copied().fold(0.0, extreme)));
}

fn assert_has_no_search(plan: &Plan) {
    let searches = plan.steps.iter().filter(|step| step.name.contains("] over ["));
    assert_eq!(searches.filter(|step| step.launch().unwrap().kernel.entry == "reduce").count(), 0, "{plan}");
}

fn each_kind_of_layer_finds_its_own_range(device: &Device) {
    [0, 1, 6, 8, 9, 10, 12].into_par_iter().with_max_len(1).for_each(|number| {
        let case = layer(&with_ends(LAYERS[number], 0.0));
        let precision = if number % 2 == 0 { Precision::F32 } else { Precision::F16 };
        let plan = lower(&optimized(&case.graph), &settings(device, precision)).unwrap();
        assert_has_no_search(&plan);
        check_ends(&run_plan(device, plan, &case.inputs).unwrap());
    });
}

fn check_tiles(device: &Device, most: usize) {
    let (case, mut seen) = (measured_product(), HashSet::new());
    let choices =
        lower_with_alternatives(&optimized(&case.graph), &settings(device, Precision::Split), 1 << 20).unwrap();
    assert_has_no_search(&choices.plan);
    let step = entries(&choices.plan).iter().position(|entry| entry.starts_with("gemm")).unwrap();
    let is_new = |&pick: &usize| {
        let name = &choices.candidate(step, pick).name;
        seen.insert(["wgmma", "simt", "producers", "split-K 1"].map(|word| name.contains(word)))
    };
    let picks: Vec<_> = (0..=choices.alternatives[step].len()).filter(is_new).take(most).collect();
    picks.into_par_iter().with_max_len(1).for_each(|pick| {
        let plan = choices.clone().picked(&[vec![0; step], vec![pick]].concat());
        check_ends(&run_plan(device, plan, &case.inputs).unwrap());
    });
}

fn every_kind_of_tile_finds_the_same_range(device: &Device) {
    check_tiles(device, usize::MAX);
}

#[test]
fn older_cards_and_amds_find_ranges_too() {
    for arch in ["sm_75", "gfx90a", "gfx1103"] {
        check_tiles(&Device::sim(Simulation::of(arch.parse().unwrap())), 1);
    }
}

fn each_run_starts_afresh(device: &Device) {
    let case = layer(&format!("dim n = 150\n{}", with_ends(&product("n"), 0.0)));
    let plan = lower(&optimized(&case.graph), &settings(device, Precision::F32)).unwrap();
    assert_has_no_search(&plan);
    let program = Program::new(device, plan, &Options::default(), &|_, _| ()).unwrap();
    let mut instance = program.instance().unwrap();
    for (rows, first) in [(150, f32::NAN), (150, -900.0), (37, 1.0), (2, -0.0)] {
        instance.switch_to(&program, &Sizes(vec![("n".into(), rows as i64)])).unwrap();
        let x = Tensor::new(&[rows, 264], &[vec![first], vec![0.0; rows * 264 - 1]].concat()).unwrap();
        let outputs = instance.run(&[x]).unwrap();
        match first.is_nan() {
            true => assert!(outputs[1..].iter().all(|end| end.elements::<f32>().unwrap()[0].is_nan())),
            false => check_ends(&outputs),
        }
    }
}

fn one_small_kernel_works_out_the_scale(device: &Device) {
    let scaled = r#"%width = sub %max2, %min2 : f32[]
        %zero = div %min2, %width : f32[]
        %width3 = reshape %width : f32[1,1,1]
        %zero3 = reshape %zero : f32[1,1,1]
        %widths = broadcast %width3 : f32[150,2,68]
        %zeros = broadcast %zero3 : f32[150,2,68]
        %ratios = div %y, %widths : f32[150,2,68]
        %z = sub %ratios, %zeros : f32[150,2,68]
        output "z" = %z"#;
    let ends = with_ends(&product("150"), 0.0);
    let lines: Vec<_> = ends.lines().filter(|line| !line.contains("output")).chain([scaled]).collect();
    let case = layer(&lines.join("\n"));
    let plan = lower(&optimized(&case.graph), &settings(device, Precision::F32)).unwrap();
    let names: Vec<_> = plan.steps.iter().map(|step| step.name.split([' ', ',']).next().unwrap()).collect();
    assert_eq!(names, ["clear", "matmul", "scale", "elementwise"]);
    case.check(|case| run_plan(device, plan, &case.inputs));
}

fn a_range_that_no_layer_can_find_is_still_right(device: &Device) {
    let own = settings(device, Precision::F32);
    let of_input = "%x = input \"x\" : f32[9,30]\n%y = neg %x : f32[9,30]\noutput \"y\" = %y";
    let reason = fusion_text(&optimized(&layer(&with_ends(of_input, 0.0)).graph), &own).unwrap();
    assert!(reason.contains("is not found by its operand's kernel"), "{reason}");
    // All of a softmax lies above the second floor, and below the third.
    let cases = [(of_input, 0.0), (LAYERS[10], -1.0), (LAYERS[10], 2.0)].map(|(text, floor)| (text, floor, own));
    let by_library = (LAYERS[12], 0.0, Settings { libraries: Libraries::Always, ..own });
    for (text, floor, settings) in cases.into_iter().chain([by_library]) {
        let case = layer(&with_ends(text, floor));
        case.check(|case| run_plan(device, lower(&optimized(&case.graph), &settings)?, &case.inputs));
    }
}
