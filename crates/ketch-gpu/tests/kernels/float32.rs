//! GEMMs and attention in float32: plain, and split for tensor cores.

use ketch_device::{Arch, Device, Simulation};
use ketch_gpu::plan::{Choices, Plan};
use ketch_gpu::{Precision, Settings, lower, lower_with_alternatives};
use ketch_ir::{DType, Tensor};
use ketch_testing::{Case, random_tensor};
use rayon::prelude::*;

use crate::layers::{LAYERS, layer};
use crate::{entries, is_real, optimized, run_plan, settings};

on_every_device!(
    gemms_are_right,
    a_long_sum_does_not_shrink,
    the_whole_range_works,
    a_score_of_minus_infinity_hides_its_key,
    attention_is_right,
    blocks_with_no_cluster_meet_in_memory,
);

/// Each term of split float32 is good to 2^-17, and the worst of many results is five times as far off as a typical one.
pub const SPLIT_TOLERANCE: f64 = 4e-5;

/// No size fills a tile, and K is long enough for stages to be used again and for sums to be flushed.
pub const PRODUCT: &str = r#"%x = input "x" : f32[70,600]
    %w = input "w" : f32[600,72]
    %y = matmul %x, %w : f32[70,72]
    output "y" = %y"#;

/// Float64 has a kernel of its own.
pub const DOUBLES: &str = r#"%x = input "x" : f64[20,36]
    %w = input "w" : f64[36,24]
    %y = matmul %x, %w : f64[20,24]
    output "y" = %y"#;

const SCALED: &str = r#"%x = input "x" : f32[70,200]
    %g = input "wg" : f32[1,200]
    %gain = broadcast %g : f32[70,200]
    %m = mul %x, %gain : f32[70,200]
    %t = abs %m : f32[70,200]
    %w = input "w" : f32[200,40]
    %y = matmul %t, %w : f32[70,40]
    output "y" = %y"#;

const TWO_ACTIVATIONS: &str = r#"%a = input "a" : f32[2,50,136]
    %t = input "t" : f32[2,37,136]
    %b = transpose %t order=[0,2,1] : f32[2,136,37]
    %y = matmul %a, %b : f32[2,50,37]
    output "y" = %y"#;

/// Heads that are shared, and whose sizes fill no fragment.
pub const ATTENTION: &str = r#"%q = input "q" : f32[1,2,70,24]
    %k = input "k" : f32[1,1,150,24]
    %v = input "v" : f32[1,1,150,40]
    %m = input "m" : f32[1,1,1,150]
    %b = broadcast %m : f32[1,2,70,150]
    %y = attention %q, %k, %v, %b scale=0.7 guard=masked : f32[1,2,70,40]
    output "y" = %y"#;

const ODD_ATTENTION: &str = r#"%q = input "q" : f32[1,3,120,15]
    %k = tanh %q : f32[1,3,120,15]
    %y = attention %q, %k, %q scale=0.3 guard=none : f32[1,3,120,15]
    output "y" = %y"#;

/// The words in the name of each form of the main loop.
const GEMM_FORMS: [&[&str]; 4] = [&["(simt"], &["(mma", "split float32"], &["(wgmma", "split float32"], &["producers"]];

fn choices(case: &Case, settings: &Settings) -> Choices {
    lower_with_alternatives(&optimized(&case.graph), settings, usize::MAX / 2).unwrap()
}

/// For each form that the GPU has, plans whose last step has all its words: the best and the worst, a few more on a real
/// GPU, or all with `KETCH_EXHAUSTIVE` set.
fn plans(device: &Device, choices: &Choices, forms: &[&[&str]]) -> Vec<Plan> {
    let (last, gpu) = (choices.plan.steps.len() - 1, device.facts().spec);
    let mut plans = Vec::new();
    for words in forms {
        let names = choices.candidates(last).map(|step| &step.name).enumerate();
        let picks: Vec<_> =
            names.filter(|(_, name)| words.iter().all(|word| name.contains(word))).map(|at| at.0).collect();
        assert!(!picks.is_empty() || gpu.wgmma_rate.is_none(), "no candidate has {words:?}");
        let stride = match std::env::var_os("KETCH_EXHAUSTIVE") {
            Some(_) => 1,
            None => picks.len().saturating_sub(1) / if is_real(device) { 6 } else { 1 },
        };
        let picked = |&pick: &usize| choices.clone().picked(&[vec![0; last], vec![pick]].concat());
        plans.extend(picks.iter().step_by(stride.max(1)).map(picked));
    }
    assert!(!plans.is_empty());
    plans
}

fn each_plan(device: &Device, case: &Case, forms: &[&[&str]], check: impl Fn(Plan, &str) + Sync) {
    let choices = choices(case, &settings(device, Precision::Split));
    plans(device, &choices, forms).into_par_iter().with_max_len(1).for_each(|plan| {
        let name = plan.steps[plan.steps.len() - 1].name.clone();
        println!("{name}");
        check(plan, &name);
    });
}

fn check(device: &Device, case: &Case, forms: &[&[&str]]) {
    each_plan(device, case, forms, |plan, name| {
        let tolerance = if name.contains("split float32") { SPLIT_TOLERANCE } else { case.tolerance };
        Case { tolerance, ..case.clone() }.check(|case| run_plan(device, plan, &case.inputs));
    });
}

fn gemms_are_right(device: &Device) {
    for text in [PRODUCT, LAYERS[0], LAYERS[1]] {
        check(device, &layer(text), &GEMM_FORMS);
    }
    check(device, &layer(TWO_ACTIVATIONS), &GEMM_FORMS[..2]);
    check(device, &layer(SCALED), &[&["(simt"], &["(mma", "transformed"], &["wgmma", "transformed"]]);
}

/// Tensor cores truncate, so that one sum of this many positive terms would lose 2e-5.
fn a_long_sum_does_not_shrink(device: &Device) {
    let text = r#"%x = input "x" : f32[64,8192]
        %w = input "w" : f32[8192,32]
        %y = matmul %x, %w : f32[64,32]
        output "y" = %y"#;
    let case = Case::with_inputs(text, |is_weight, ty| {
        let mut tensor = random_tensor(is_weight.into(), DType::F32, &ty.shape.hints());
        tensor.elements_mut::<f32>().unwrap().iter_mut().for_each(|x| *x = x.abs());
        tensor
    });
    let total = |tensor: &Tensor| tensor.to_f64().unwrap().iter().sum::<f64>();
    let forms: &[&[&str]] = &[&["(simt", "split-K 1"], &["(mma", "x1, split-K 1"], &["producers", "split-K 1"]];
    each_plan(device, &case, forms, |plan, name| {
        let shrinking = 1.0 - total(&run_plan(device, plan, &case.inputs).unwrap()[0]) / total(&case.expected[0]);
        assert!(shrinking.abs() < 2e-6, "{name} loses {shrinking:e}");
    });
}

/// Each of the first rows of A has its own scale or special value, as has a column of B.
fn the_whole_range_works(device: &Device) {
    const K: usize = 40;
    let text = r#"%x = input "x" : f32[64,40]
        %w = input "w" : f32[40,32]
        %y = matmul %x, %w : f32[64,32]
        output "y" = %y"#;
    let case = Case::with_inputs(text, |is_weight, ty| {
        let mut tensor = random_tensor(is_weight.into(), DType::F32, &ty.shape.hints());
        let elements = tensor.elements_mut::<f32>().unwrap();
        if is_weight {
            // The first K has weights that are large, that are zero, and that are whole in bfloat16.
            elements[..4].copy_from_slice(&[1000.3, 0.0, -1.0, -700.7]);
            elements[32 + 5] = f32::NEG_INFINITY;
            return tensor;
        }
        for (row, scale) in [1e30, 1e-30].into_iter().enumerate() {
            elements[row * K..][..K].iter_mut().for_each(|x| *x *= scale);
        }
        for (row, first) in (2..).zip([f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 0.999 * f32::MAX, -3.3e38]) {
            elements[row * K] = first;
        }
        tensor
    });
    let expected = case.expected[0].to_f64().unwrap();
    assert!(expected.iter().any(|y| y.is_nan()) && expected.iter().filter(|y| y.is_infinite()).count() > 100);
    each_plan(device, &case, &GEMM_FORMS, |plan, name| {
        let actual = run_plan(device, plan, &case.inputs).unwrap()[0].to_f64().unwrap();
        for (row, (actual, expected)) in actual.chunks(32).zip(expected.chunks(32)).enumerate() {
            let largest = expected.iter().filter(|y| y.is_finite()).fold(0.0, |most, y| y.abs().max(most));
            for (&a, &b) in actual.iter().zip(expected) {
                let is_right = a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= SPLIT_TOLERANCE * largest;
                assert!(is_right, "{name} gives {a}, not {b}, in row {row}");
            }
        }
    });
}

/// One key is infinite, and the scores of another overflow.
fn a_score_of_minus_infinity_hides_its_key(device: &Device) {
    let text = r#"%q = input "q" : f32[1,4,70,24]
        %k = input "k" : f32[1,1,150,24]
        %v = input "v" : f32[1,1,150,40]
        %y = attention %q, %k, %v scale=0.7 guard=none : f32[1,4,70,40]
        output "y" = %y"#;
    let case = Case::with_inputs(text, |_, ty| {
        let sizes = ty.shape.hints();
        let mut tensor = random_tensor(0, DType::F32, &sizes);
        let rows = tensor.elements_mut::<f32>().unwrap().chunks_mut(sizes[3]);
        rows.enumerate().for_each(|(number, row)| match (sizes[2], sizes[3], number) {
            // Its low part is negative.
            (70, ..) => row[0] = 1002.5,
            (_, 24, 3) => row[0] = f32::NEG_INFINITY,
            (_, 24, 100) => row[0] = -3.3e38,
            (_, 24, _) => row[0] = 0.0,
            _ => (),
        });
        tensor
    });
    assert!(case.expected[0].to_f64().unwrap().iter().all(|y| y.is_finite()));
    check(device, &case, &GEMM_FORMS[..3]);
}

#[test]
fn infinities_stay_where_products_overflow() {
    for arch in ["gfx90a", "gfx942"] {
        let device = Device::sim(Simulation::of(arch.parse().unwrap()));
        the_whole_range_works(&device);
        a_score_of_minus_infinity_hides_its_key(&device);
    }
}

fn attention_is_right(device: &Device) {
    for text in [ATTENTION, ODD_ATTENTION] {
        assert_eq!(choices(&layer(text), &settings(device, Precision::Split)).plan.steps.len(), 1);
        check(device, &layer(text), &GEMM_FORMS[..3]);
    }
    check(device, &layer(ATTENTION), &[&["(simt", "one stage"], &["(wgmma", "one stage"]]);
}

#[test]
fn attention_is_one_kernel_on_every_card() {
    for arch in ["sm_61", "sm_75", "sm_86", "sm_90a", "gfx90a", "gfx1030", "gfx1100"] {
        for size in [32, 64, 80, 128] {
            let text = format!(
                r#"%q = input "q" : f32[1,12,4096,{size}]
                %y = attention %q, %q, %q scale=0.1 guard=none : f32[1,12,4096,{size}]
                output "y" = %y"#
            );
            assert_eq!(entries(&typical_plan(arch, Precision::Split, &text)), ["attention_flash"], "{size} on {arch}");
        }
    }
}

/// It runs twice, since the first run must leave the counters at zero.
fn blocks_with_no_cluster_meet_in_memory(device: &Device) {
    let ampere: Arch = "sm_80".parse().unwrap();
    let older = if is_real(device) { Device::cuda_as(0, ampere) } else { Ok(Device::sim(Simulation::of(ampere))) };
    let Ok(device) = &older else { return eprintln!("skipped: needs a GPU that runs sm_80's kernels") };
    let case = Case { tolerance: SPLIT_TOLERANCE, ..layer(PRODUCT) };
    each_plan(device, &case, &[&["(simt", "split-K 3"], &["(mma", "split-K 2"]], |plan, _| {
        let program = ketch_gpu::exec::Program::new(device, plan, &Default::default(), &|_, _| ()).unwrap();
        let mut instance = program.instance().unwrap();
        let first = instance.run(&case.inputs).unwrap();
        case.check(|case| instance.run(&case.inputs).inspect(|again| assert_eq!(*again, first)));
    });
}

fn typical_plan(arch: &str, precision: Precision, text: &str) -> Plan {
    let settings = Settings { gpu: arch.parse::<Arch>().unwrap().typical(), precision, libraries: Default::default() };
    lower(&optimized(&text.parse().unwrap()), &settings).unwrap()
}

fn is_split(arch: &str, precision: Precision, text: &str) -> bool {
    typical_plan(arch, precision, text).steps.iter().any(|step| step.name.contains("split float32"))
}

#[test]
fn only_a_card_that_gains_splits_and_only_by_default() {
    let text = r#"%a = input "a" : f32[2048,2048]
        %y = matmul %a, %a : f32[2048,2048]
        output "y" = %y"#;
    for arch in ["sm_80", "sm_90a", "gfx90a", "gfx942"] {
        assert!(is_split(arch, Precision::Split, text) && !is_split(arch, Precision::F32, text), "{arch}");
    }
    for arch in ["sm_61", "sm_75", "sm_86", "sm_89", "sm_120", "gfx1030", "gfx1100", "gfx1201"] {
        assert!(!is_split(arch, Precision::Split, text), "{arch}");
    }
}

#[test]
fn a_product_of_positions_is_not_split() {
    let text = r#"%i = input "i" : i64[2048,2048]
        %p = cast %i : f32[2048,2048]
        %a = input "a" : f32[2048,2048]
        %y = matmul %p, %a : f32[2048,2048]
        output "y" = %y"#;
    assert!(!is_split("sm_90a", Precision::Split, text));
}

/// The plan's own step is the slowest there is, and its one alternative lacks a product.
#[test]
fn tuning_passes_over_split_float32_that_is_not_exact_enough() {
    let (device, case) = (Device::sim(Default::default()), layer(PRODUCT));
    let mut choices = choices(&case, &settings(&device, Precision::Split));
    let find = |word: &str| choices.candidates(0).filter(|step| step.name.contains(word)).cloned().collect::<Vec<_>>();
    let (plain, mut broken) = (find("(simt").pop().unwrap(), find("(wgmma").remove(0));
    let ketch_gpu::plan::Work::Kernel(launch) = &mut broken.work else { panic!("not a kernel") };
    launch.kernel.source = launch.kernel.source.replace("SPLIT_PRODUCTS = 3", "SPLIT_PRODUCTS = 2").into();
    (choices.plan.steps[0], choices.alternatives[0]) = (plain, vec![broken]);
    let options = ketch_gpu::exec::Options { cache: ketch_device::Cache::none(), ..Default::default() };
    let plan = ketch_gpu::tune::tune(&device, choices, &options, &|_, _| ()).unwrap();
    case.check(|case| run_plan(&device, plan, &case.inputs));
}
