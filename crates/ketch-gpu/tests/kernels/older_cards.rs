//! The forms of the GEMM's main loop that only GPUs with no `wgmma` have.

use std::collections::HashSet;

use ketch_device::{Device, Simulation};
use ketch_gpu::{Precision, lower_with_alternatives};
use ketch_testing::Case;
use rayon::prelude::*;

use crate::codes::packed_product;
use crate::folded_norms::post_norm_block;
use crate::halos::halo_layers;
use crate::integers::integer_layers;
use crate::layers::{LAYERS, layer};
use crate::{is_real, optimized, run_plan, settings, storage};

on_every_device!(a_stage_may_wait_in_registers, a_warp_may_read_ahead);

fn as_older(device: &Device, arch: &str) -> Device {
    let arch = arch.parse().unwrap();
    if is_real(device) { Device::cuda_as(0, arch).unwrap() } else { Device::sim(Simulation::of(arch)) }
}

/// A K that no stage divides, and an A that is computed.
const COMPUTED: &str = r#"%x = input "x" : f16[90,712]
    %w = input "w" : f16[712,72]
    %a = tanh %x : f16[90,712]
    %y = matmul %a, %w : f16[90,72]
    output "y" = %y"#;

/// Runs each step's best candidate for every mix of these words in its name, and gives the words that were met.
fn check_forms<'a>(device: &Device, case: Case, words: &[&'a str]) -> HashSet<&'a str> {
    let case = case.stored_as(storage(Precision::F16));
    let choices = lower_with_alternatives(&optimized(&case.graph), &settings(device, Precision::F16), 1 << 20).unwrap();
    let (steps, mut forms) = (choices.alternatives.len(), HashSet::new());
    let all = (0..steps).flat_map(|step| (0..=choices.alternatives[step].len()).map(move |pick| (step, pick)));
    let is_new = |&(step, pick): &(usize, usize)| {
        let name = &choices.candidate(step, pick).name;
        forms.insert((step, words.iter().copied().filter(|word| name.contains(word)).collect::<Vec<_>>()))
    };
    all.filter(is_new).collect::<Vec<_>>().into_par_iter().with_max_len(1).for_each(|(step, pick)| {
        println!("{}", choices.candidate(step, pick).name);
        let picks: Vec<_> = (0..steps).map(|own| if own == step { pick } else { 0 }).collect();
        case.check(|case| run_plan(device, choices.clone().picked(&picks), &case.inputs));
    });
    forms.into_iter().flat_map(|(_, words)| words).collect()
}

fn a_stage_may_wait_in_registers(device: &Device) {
    let (device, words) = (&as_older(device, "sm_75"), ["stages 1x", "split-K 1"]);
    let sizes = ["stages 1x", "stages 2x", "split-K 1", "256x128"];
    assert_eq!(check_forms(device, layer(LAYERS[3]), &sizes).len(), sizes.len());
    for case in [layer(COMPUTED), layer(LAYERS[1]), layer(LAYERS[5]), packed_product(70), integer_layers().remove(0)] {
        assert!(check_forms(device, case, &words).contains("stages 1x"));
    }
    assert!(check_forms(device, halo_layers().next().unwrap(), &["halo", "stages 1x"]).contains("halo"));
}

fn a_warp_may_read_ahead(device: &Device) {
    let device = &as_older(device, "sm_86");
    let words = ["reading ahead", "split-K 1", "128x256", "x1, split-K"];
    assert_eq!(check_forms(device, layer(LAYERS[3]), &words).len(), words.len());
    assert!(check_forms(device, layer(COMPUTED), &words[..1]).contains(words[0]));
    check_forms(device, post_norm_block(), &words[..2]);
}
