//! Soft caps, floors and zeroed weights in each of attention's kernels, and heads of awkward sizes.

use ketch_device::Device;
use ketch_gpu::{Precision, lower};
use ketch_ir::{DType, Tensor};
use ketch_testing::{Case, random_tensor};
use rayon::prelude::*;

use crate::float32::SPLIT_TOLERANCE;
use crate::masks::{self, check_last_step};
use crate::{entries, optimized, run, run_plan, settings};

on_every_device!(
    each_kernel_scores_as_the_reference_does,
    skipped_keys_stay_below_the_floor,
    odd_heads_are_padded,
    wide_values_go_in_halves,
    empty_heads_leave_the_bias
);

/// Products and hidden keys' scores lie on both sides of this cap and this floor.
const SCORINGS: [&str; 3] =
    ["scale=0.9 cap=1.5 guard=masked", "scale=0.4 floor=-0.25 guard=nan", "scale=0.4 guard=kept"];

/// Heads that share their keys, their values and their masks. `hidden` gives the score of each key that a query does not see.
fn attention(
    scoring: &str,
    [heads, queries, keys, size]: [usize; 4],
    hidden: impl Fn(usize, usize) -> Option<f32>,
) -> Case {
    let (results, pairs) = (format!("[1,{heads},{queries},{size}]"), format!("{queries},{keys}]"));
    let text = format!(
        r#"%q = input "q" : f32{results}
        %k = input "k" : f32[1,1,{keys},{size}]
        %v = input "v" : f32[1,1,{keys},{size}]
        %b = input "b" : f32[1,1,{pairs}
        %m = input "m" : bool[1,1,{pairs}
        %bias = broadcast %b : f32[1,{heads},{pairs}
        %keep = broadcast %m : bool[1,{heads},{pairs}
        %y = attention %q, %k, %v, %bias, %keep {scoring} : f32{results}
        output "y" = %y"#
    );
    let scores: Vec<_> = (0..queries * keys).map(|at| hidden(at / keys, at % keys)).collect();
    let biases: Vec<_> = scores.iter().map(|score| score.unwrap_or(0.0)).collect();
    let mut keep = Tensor::zeros(DType::Bool, &[1, 1, queries, keys]).unwrap();
    keep.bytes_mut().iter_mut().zip(&scores).for_each(|(keep, score)| *keep = score.is_none().into());
    let operands = [(0, heads, queries), (1, 1, keys), (2, 1, keys)];
    let operands = operands.map(|(seed, heads, lines)| random_tensor(seed, DType::F32, &[1, heads, lines, size]));
    let mut inputs = operands.into_iter().chain([Tensor::new(keep.shape(), &biases).unwrap(), keep]);
    Case::with_inputs(&text, |_, _| inputs.next().unwrap())
}

/// The second query sees nothing, and the others two keys in three. What is hidden still has a share of the softmax.
fn scattered(query: usize, key: usize) -> Option<f32> {
    (query == 1 || (query + key).is_multiple_of(3)).then_some([0.5, -3.0][key % 2])
}

/// For the kernel without tensor cores, and for flash attention.
pub fn scored_attentions() -> impl Iterator<Item = Case> {
    [3, 140]
        .into_iter()
        .flat_map(|queries| SCORINGS.map(|scoring| attention(scoring, [2, queries, 600, 16], scattered)))
}

fn each_kernel_scores_as_the_reference_does(device: &Device) {
    SCORINGS.into_par_iter().for_each(|scoring| {
        check_last_step(device, &attention(scoring, [2, 3, 75, 16], scattered), Precision::F32, &["teams of"]);
        let flash = attention(scoring, [2, 140, 600, 16], scattered);
        check_last_step(device, &flash.clone().stored_as(DType::F16), Precision::F16, &["(mma", "overlapped"]);
        check_last_step(
            device,
            &Case { tolerance: SPLIT_TOLERANCE, ..flash },
            Precision::Split,
            &["simt", "split float32"],
        );
        // No kernel takes heads this large.
        check_last_step(device, &attention(scoring, [2, 9, 20, 264], scattered), Precision::F32, &["matmul"]);
    });
}

fn skipped_keys_stay_below_the_floor(device: &Device) {
    // For the first queries, the floor lifts every key to the level of those in the window.
    let window = |query: usize, key: usize| match (query.abs_diff(key) <= 20, query < 200) {
        (true, true) => Some(-1e4),
        (true, false) => None,
        (false, _) => Some(f32::NEG_INFINITY),
    };
    for scoring in ["scale=0.4 cap=30 floor=-1e4 guard=none", "scale=0.4 guard=kept"] {
        let case = attention(scoring, [16, 500, 680, 8], window).stored_as(DType::F16);
        masks::check(device, &case, Precision::F16, &["attention"]);
    }
}

fn odd_heads_are_padded(device: &Device) {
    let case = attention("scale=0.2 guard=none", [2, 300, 400, 36], scattered).stored_as(DType::F16);
    let plan = lower(&optimized(&case.graph), &settings(device, Precision::F16)).unwrap();
    assert!(entries(&plan).contains(&"attention_flash"), "{plan}");
    case.check(|case| run_plan(device, plan, &case.inputs));
}

fn wide_values_go_in_halves(device: &Device) {
    let case = attention("scale=0.1 guard=kept", [2, 140, 200, 200], scattered);
    let plan = lower(&optimized(&case.graph), &settings(device, Precision::Split)).unwrap();
    if device.facts().spec.wgmma_rate.is_some() {
        assert_eq!(plan.steps.iter().filter(|step| step.name.contains("split float32")).count(), 2, "{plan}");
    }
    Case { tolerance: SPLIT_TOLERANCE, ..case }.check(|case| run_plan(device, plan, &case.inputs));
}

fn empty_heads_leave_the_bias(device: &Device) {
    let case = Case::from_text(
        r#"%q = input "q" : f32[1,2,3,0]
        %v = input "v" : f32[1,2,3,4]
        %b = input "b" : f32[1,2,3,3]
        %y = attention %q, %q, %v, %b scale=1 guard=none : f32[1,2,3,4]
        output "y" = %y"#,
    );
    case.check(|case| run(device, &case.graph, case, Precision::F32));
}
