//! GEMMs whose weights are 4-bit codes, from one row to many.

use std::collections::HashSet;

use ketch_device::{Device, Simulation};
use ketch_gpu::exec::{Options, Program};
use ketch_gpu::plan::BufferKind;
use ketch_gpu::{Precision, lower, lower_with_alternatives};
use ketch_ir::{DType, Sizes, Tensor};
use ketch_testing::{Case, random_tensor};
use rayon::prelude::*;

use crate::decoding::gated_layer;
use crate::float32::SPLIT_TOLERANCE;
use crate::{entries, is_real, optimized, run_plan, settings, storage};

on_every_device!(
    every_format_is_right_for_any_rows,
    every_share_and_tile_is_right,
    a_few_rows_serve_other_sizes,
    one_row_keeps_all_of_float32
);

/// K, the type of a code, the blocks, the shapes of the scales and of the zero points, and whether K is the second axis.
type Format = (usize, &'static str, &'static str, &'static str, &'static str, bool);

const FORMATS: &[Format] = &[
    (1120, "u8", "blocks=(axis=0 size=32)", "[35,100]", "[35,100]", false),
    (640, "i8", "blocks=(axis=1 size=128)", "[100,5]", "[1,1]", true),
    (352, "u8", "blocks=(axis=0 size=64)", "[6,100]", "[1,100]", false),
    (160, "i8", "", "[1,100]", "[1,1]", false),
];

fn text(rows: &str, (k, code, blocks, scales, zeros, is_transposed): Format) -> String {
    let shape = |k: usize| if is_transposed { format!("[100,{k}]") } else { format!("[{k},100]") };
    let (bytes, codes, axis) = (shape(k / 2), shape(k), usize::from(is_transposed));
    format!(
        r#"%x = input "x" : f32[{rows},{k}]
        %r = input "r" : f32[{rows},100]
        %bytes = input "w" : packed{bytes}
        %scales = input "ws" : f32{scales}
        %zeros = input "wz" : i32{zeros}
        %codes = unpack %bytes axis={axis} bits=4 : {code}{codes}
        %d = dequantize %codes, %zeros, %scales {blocks} : f32{codes}
        %w = transpose %d order=[{axis},{}] : f32[{k},100]
        %p = matmul %x, %w : f32[{rows},100]
        %y = add %p, %r : f32[{rows},100]
        output "y" = %y"#,
        1 - axis
    )
}

/// Each row is multiplied by `factor`.
fn filled(text: &str, factor: f32) -> Case {
    let mut random = fastrand::Rng::with_seed(1);
    Case::with_inputs(text, |is_weight, ty| {
        let (shape, count) = (ty.shape.hints(), ty.shape.count().hint() as usize);
        match ty.dtype {
            DType::Packed => {
                Tensor::from_bytes(ty.dtype, &shape, &(0..count).map(|_| random.u8(..)).collect::<Vec<_>>()).unwrap()
            }
            DType::I32 => Tensor::new(&shape, &(0..count).map(|_| random.i32(1..8)).collect::<Vec<_>>()).unwrap(),
            _ => {
                let (noise, factor) =
                    (random_tensor(random.u64(..), ty.dtype, &shape), if is_weight { 1.0 / 64.0 } else { factor });
                Tensor::new(&shape, &noise.elements::<f32>().unwrap().iter().map(|x| x * factor).collect::<Vec<_>>())
                    .unwrap()
            }
        }
    })
}

pub fn packed_product(rows: usize) -> Case {
    filled(&text(&rows.to_string(), FORMATS[0]), 1.0)
}

fn in_precision(case: &Case, precision: Precision) -> Case {
    let case = case.clone().stored_as(storage(precision));
    Case { tolerance: case.tolerance.max(if precision == Precision::Split { SPLIT_TOLERANCE } else { 0.0 }), ..case }
}

fn check(device: &Device, case: &Case, precision: Precision) {
    let plan = lower(&optimized(&case.graph), &settings(device, precision)).unwrap();
    let weights = plan.buffers.iter().filter(|buffer| matches!(buffer.kind, BufferKind::Constant(_)));
    let (bytes, k) = (weights.map(|buffer| buffer.bytes).sum::<usize>(), case.inputs[0].shape()[1]);
    assert!(bytes < k * 100, "the weights are not left packed: {plan}");
    in_precision(case, precision).check(|case| run_plan(device, plan, &case.inputs));
}

fn every_format_is_right_for_any_rows(device: &Device) {
    let precisions = [Precision::F16, Precision::Split, Precision::F32, Precision::Bf16];
    let all = FORMATS
        .iter()
        .enumerate()
        .flat_map(|format| [1, 7, 70].into_iter().enumerate().map(move |rows| (format, rows)));
    all.collect::<Vec<_>>().into_par_iter().for_each(|((first, &format), (second, rows))| {
        let case = filled(&text(&rows.to_string(), format), 1.0);
        let tried =
            precisions.iter().enumerate().filter(|(third, _)| is_real(device) || (first + second + third) % 2 == 0);
        tried.for_each(|(_, &precision)| check(device, &case, precision));
    });
}

fn every_share_and_tile_is_right(device: &Device) {
    let mut small = settings(device, Precision::F16);
    small.gpu.size.multiprocessors = 1;
    for (rows, settings) in [(1, small), (19, small), (300, small), (40, settings(device, Precision::F16))] {
        let case = in_precision(&packed_product(rows), Precision::F16);
        let choices = lower_with_alternatives(&optimized(&case.graph), &settings, 1 << 20).unwrap();
        let (step, mut seen) = (crate::last_step(&choices.plan), HashSet::new());
        let words = ["wgmma", "producers", "split-K 1", "x16,", " 1 sets", " 1 rounds"];
        let is_new = |&pick: &usize| seen.insert(words.map(|word| choices.candidate(step, pick).name.contains(word)));
        let picks: Vec<_> = (0..=choices.alternatives[step].len()).filter(is_new).collect();
        picks.into_par_iter().with_max_len(1).for_each(|pick| {
            println!("{}", choices.candidate(step, pick).name);
            let picks: Vec<_> = (0..choices.alternatives.len()).map(|own| if own == step { pick } else { 0 }).collect();
            case.check(|case| run_plan(device, choices.clone().picked(&picks), &case.inputs));
        });
    }
}

#[test]
fn older_cards_and_amds_leave_codes_packed_too() {
    for arch in ["sm_75", "gfx90a", "gfx1030", "gfx1103"] {
        let device = Device::sim(Simulation::of(arch.parse().unwrap()));
        [3, 40].into_iter().for_each(|rows| check(&device, &packed_product(rows), Precision::F16));
        let case = gated_layer(1).stored_as(DType::F16);
        case.check(|case| crate::run(&device, &case.graph, case, Precision::F16));
    }
}

fn a_few_rows_serve_other_sizes(device: &Device) {
    let at_size = |size: i64| filled(&format!("dim m = {size}\n{}", text("m", FORMATS[2])), 1.0).stored_as(DType::F16);
    let plan = lower(&optimized(&at_size(5).graph), &settings(device, Precision::F16)).unwrap();
    assert_eq!(entries(&plan), ["gemv_codes"]);
    let program = Program::new(device, plan, &Options::default(), &|_, _| ()).unwrap();
    let mut instance = program.instance().unwrap();
    for size in [2, 5, 45] {
        instance.switch_to(&program, &Sizes(vec![("m".into(), size)])).unwrap();
        at_size(size).check(|case| instance.run(&case.inputs));
    }
}

/// Its three parts lose neither bits nor range, so it is held to plain float32's tolerance.
fn one_row_keeps_all_of_float32(device: &Device) {
    for factor in [1e-25, 1.0, 1e30] {
        let case = filled(&text("1", FORMATS[0]), factor);
        case.check(|case| crate::run(device, &optimized(&case.graph), case, Precision::Split));
    }
}
