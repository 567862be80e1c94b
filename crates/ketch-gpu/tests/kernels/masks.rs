//! Flash attention skips the keys that a mask hides, wherever that changes nothing.

use ketch_device::Device;
use ketch_gpu::plan::Plan;
use ketch_gpu::{Precision, lower, lower_with_alternatives};
use ketch_ir::{DType, Tensor};
use ketch_testing::{Case, random_tensor};

use crate::{entries, is_real, last_step, optimized, run_plan, settings, simulator};

on_every_device!(each_kind_of_mask_is_right, what_a_mask_does_not_hide_still_shows);

const HEADS: usize = 16;
const QUERIES: usize = 500;
/// No step divides it.
const KEYS: usize = 680;
const SIZE: usize = 8;

/// `mask` gives each query's bias for each key, and `spoil` may change the keys and the values.
fn masked(dtype: DType, mask: impl Fn(usize, usize) -> f32, spoil: impl Fn(&mut [f32], &mut [f32])) -> Case {
    let (queries, keys) = (format!("[1,{HEADS},{QUERIES},{SIZE}]"), format!("[1,1,{KEYS},{SIZE}]"));
    let text = format!(
        r#"%q = input "q" : f32{queries}
        %k = input "k" : f32{keys}
        %v = input "v" : f32{keys}
        %m = input "m" : f32[1,1,{QUERIES},{KEYS}]
        %b = broadcast %m : f32[1,{HEADS},{QUERIES},{KEYS}]
        %y = attention %q, %k, %v, %b scale=0.5 guard=none : f32{queries}
        output "y" = %y"#
    );
    let [mut k, mut v] = [1, 2].map(|seed| random_tensor(seed, DType::F32, &[1, 1, KEYS, SIZE]));
    spoil(k.elements_mut().unwrap(), v.elements_mut().unwrap());
    let biases: Vec<_> = (0..QUERIES * KEYS).map(|at| mask(at / KEYS, at % KEYS)).collect();
    // Rounding these would show beside a large key.
    let mut q = random_tensor(0, DType::F32, &[1, HEADS, QUERIES, SIZE]);
    q.elements_mut::<f32>().unwrap().iter_mut().for_each(|x| *x = x.signum());
    let mut inputs = [q, k, v, Tensor::new(&[1, 1, QUERIES, KEYS], &biases).unwrap()].into_iter();
    Case::with_inputs(&text, |_, _| inputs.next().unwrap()).stored_as(dtype)
}

fn hiding(fill: f32, is_seen: impl Fn(usize, usize) -> bool) -> impl Fn(usize, usize) -> f32 {
    move |query, key| if is_seen(query, key) { 0.0 } else { fill }
}

fn in_window(query: usize, key: usize) -> bool {
    query.abs_diff(key) <= 20
}

pub fn windowed_attention() -> Case {
    masked(DType::F16, hiding(f32::NEG_INFINITY, in_window), |_, _| ())
}

/// The same as [`check_last_step`], for attention whose mask must have a summary.
pub fn check(device: &Device, case: &Case, precision: Precision, kinds: &[&str]) {
    let plan = check_last_step(device, case, precision, kinds);
    let all = entries(&plan);
    assert!(all.ends_with(&["attention_prepare", "attention_summary", "attention_flash"]), "{all:?}");
}

/// Runs the first candidate whose name has each of the `kinds`, and on a GPU some others. Gives the untuned plan.
pub fn check_last_step(device: &Device, case: &Case, precision: Precision, kinds: &[&str]) -> Plan {
    let choices =
        lower_with_alternatives(&optimized(&case.graph), &settings(device, precision), usize::MAX / 2).unwrap();
    let (step, mut kinds) = (last_step(&choices.plan), kinds.to_vec());
    for (pick, candidate) in choices.candidates(step).enumerate() {
        let before = kinds.len();
        kinds.retain(|kind| !candidate.name.contains(kind));
        if kinds.len() < before || (is_real(device) && pick % 16 == 0) {
            println!("{}", candidate.name);
            let picks = [vec![0; step], vec![pick]].concat();
            case.check(|case| run_plan(device, choices.clone().picked(&picks), &case.inputs));
        }
    }
    assert!(kinds.is_empty() || device.facts().spec.wgmma_rate.is_none(), "no candidate is {kinds:?}");
    choices.plan
}

fn each_kind_of_mask_is_right(device: &Device) {
    check(
        device,
        &windowed_attention(),
        Precision::F16,
        &["(mma", "1x64)", "4x16 by 1x64, overlapped", "2x64, overlapped"],
    );
    // Causal, with some steps that need no bias. One query sees nothing, and so averages every value.
    let causal = hiding(f32::MIN, |query, key| key <= query && query != 70);
    check(device, &masked(DType::F16, &causal, |_, _| ()), Precision::F16, &["12x16 by 1x64, overlapped"]);
    check(device, &masked(DType::F32, hiding(-1e4, in_window), |_, _| ()), Precision::F32, &["simt"]);
}

fn what_a_mask_does_not_hide_still_shows(device: &Device) {
    let last = (KEYS - 1) * SIZE;
    let few = |_: usize, key: usize| key < 64;
    for case in [
        // Zero times infinity, in one column of every result.
        masked(DType::F16, hiding(f32::NEG_INFINITY, few), |_, values| values[last] = f32::INFINITY),
        // A product that outweighs the mask.
        masked(DType::F16, hiding(-1e4, few), |keys, _| keys[last] = 6e4),
        // The same in a step that also has keys which are seen, and a mask that is too slight to hide any.
        masked(DType::F16, hiding(-1e4, in_window), |keys, _| keys[SIZE] = 6e4),
        masked(DType::F16, hiding(-3.0, in_window), |_, _| ()),
        masked(DType::F16, hiding(f32::MIN, few), |keys, _| keys[last] = f32::NAN),
    ] {
        check(device, &case, Precision::F16, &["attention"]);
    }
}

#[test]
fn a_long_sequence_has_no_bit_for_each_score() {
    let device = simulator();
    for (length, has_bits) in [(16384, true), (16385, false)] {
        let text = format!(
            r#"%x = input "x" : f32[1,2,{length},8]
            %m = input "m" : f32[1,1,{length},{length}]
            %b = broadcast %m : f32[1,2,{length},{length}]
            %y = attention %x, %x, %x, %b scale=0.5 guard=none : f32[1,2,{length},8]
            output "y" = %y"#
        );
        let plan = lower(&optimized(&text.parse().unwrap()), &settings(&device, Precision::F16)).unwrap();
        assert_eq!(plan.buffers.iter().any(|buffer| buffer.name.contains("changes")), has_bits, "{plan}");
    }
}
