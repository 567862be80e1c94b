//! Convolutions that read their image once, from a halo in shared memory.

use std::collections::HashSet;

use ketch_device::{Device, Simulation};
use ketch_gpu::exec::{Options, Program};
use ketch_gpu::plan::{Choices, Step};
use ketch_gpu::{Precision, lower_with_alternatives};
use ketch_ir::{DType, Sizes, Tensor};
use ketch_testing::{Case, random_tensor};
use rayon::prelude::*;

use crate::layers::layer;
use crate::windows::{Window, windowed};
use crate::{is_real, last_step, optimized, run_plan, settings};

on_every_device!(every_form_of_halo_is_right, a_halo_serves_other_sizes, an_infinity_stays_in_its_window_and_group);

const HALOS: &[Window] = &[
    // Several stages, with patches that overhang and a last band that is not full.
    (
        "[2,192,11,19]",
        "[40,192,3,3]",
        "conv size=[3,3] strides=[1,1] dilations=[1,1] before=[1,1] groups=1",
        "[2,40,11,19]",
    ),
    (
        "[1,3,45,38]",
        "[64,3,7,7]",
        "conv size=[7,7] strides=[2,2] dilations=[1,1] before=[3,3] groups=1",
        "[1,64,23,19]",
    ),
    (
        "[1,24,20,33]",
        "[5,24,3,2]",
        "conv size=[3,2] strides=[1,2] dilations=[2,1] before=[2,0] groups=1",
        "[1,5,20,16]",
    ),
    ("[2,32,300]", "[96,32,5]", "conv size=[5] strides=[1] dilations=[3] before=[6] groups=1", "[2,96,300]"),
    (
        "[1,16,5,6,9]",
        "[32,16,3,3,3]",
        "conv size=[3,3,3] strides=[1,1,1] dilations=[1,1,1] before=[1,1,1] groups=1",
        "[1,32,5,6,9]",
    ),
    ("[3,64,7,7]", "[64,8,3,3]", "conv size=[3,3] strides=[1,1] dilations=[1,1] before=[1,1] groups=8", "[3,64,7,7]"),
    (
        "[1,64,14,15]",
        "[64,16,3,3]",
        "conv size=[3,3] strides=[2,2] dilations=[1,1] before=[1,1] groups=4",
        "[1,64,7,8]",
    ),
    (
        "[1,48,9,12]",
        "[48,24,3,3]",
        "conv size=[3,3] strides=[1,1] dilations=[1,1] before=[1,1] groups=2",
        "[1,48,9,12]",
    ),
];

/// The first is copied. The second is computed, or stored first.
pub fn halo_layers() -> impl Iterator<Item = Case> {
    let in_both_types = |&window: &Window| [windowed(window).replace("f32", "f16"), windowed(window)];
    HALOS.iter().flat_map(in_both_types).map(|text| layer(&text).stored_as(DType::F16))
}

/// The choices, and the picks among the last step's that have a halo.
fn halos(device: &Device, case: &Case) -> (Choices, Vec<usize>) {
    let choices = lower_with_alternatives(&optimized(&case.graph), &settings(device, Precision::F16), 1 << 20).unwrap();
    let step = last_step(&choices.plan);
    let picks =
        (0..=choices.alternatives[step].len()).filter(|&pick| choices.candidate(step, pick).name.contains("halo"));
    let picks: Vec<_> = picks.collect();
    assert!(!picks.is_empty(), "{}", choices.plan);
    (choices, picks)
}

fn with_pick(choices: &Choices, pick: usize) -> ketch_gpu::plan::Plan {
    let mut picks = vec![0; choices.alternatives.len()];
    picks[last_step(&choices.plan)] = pick;
    choices.clone().picked(&picks)
}

/// What sets one kernel's code apart from another's, besides its sizes.
fn form(step: &Step) -> [bool; 4] {
    let is_resident = step.launch().is_some_and(|launch| launch.kernel.source.contains("RESIDENT = true"));
    [step.name.contains("wgmma"), step.name.contains("split-K 1"), step.name.contains("x1, split-K"), is_resident]
}

fn check_forms(device: &Device, cases: Vec<Case>) {
    for case in cases {
        let ((choices, mut picks), mut seen) = (halos(device, &case), HashSet::new());
        picks.retain(|&pick| {
            seen.insert(form(choices.candidate(last_step(&choices.plan), pick))) || is_real(device) && pick % 5 == 0
        });
        picks.into_par_iter().with_max_len(1).for_each(|pick| {
            println!("{}", choices.candidate(last_step(&choices.plan), pick).name);
            case.check(|case| run_plan(device, with_pick(&choices, pick), &case.inputs));
        });
    }
}

fn every_form_of_halo_is_right(device: &Device) {
    // Each layer in one type, and the first two in both.
    let cases = halo_layers().enumerate().filter(|(number, _)| number % 2 == 0 || *number < 4);
    check_forms(device, cases.map(|(_, case)| case).collect());
}

#[test]
fn older_cards_and_amds_have_halos_too() {
    for (turn, arch) in ["sm_75", "gfx90a", "gfx1030", "gfx1103"].into_iter().enumerate() {
        let device = Device::sim(Simulation::of(arch.parse().unwrap()));
        for case in halo_layers().enumerate().filter(|(number, _)| [turn, 10].contains(number)).map(|(_, case)| case) {
            let (choices, picks) = halos(&device, &case);
            case.check(|case| run_plan(&device, with_pick(&choices, picks[0]), &case.inputs));
        }
    }
}

fn a_halo_serves_other_sizes(device: &Device) {
    let node = "conv size=[3,3] strides=[1,1] dilations=[1,1] before=[1,1] groups=1";
    let text = windowed(("[b,16,n,n]", "[32,16,3,3]", node, "[b,32,n,n]")).replace("f32", "f16");
    let at_sizes = |b: i64, n: i64| layer(&format!("dim b = {b}\ndim n = {n}\n{text}"));
    let planned = at_sizes(2, 24);
    let (choices, picks) = halos(device, &planned);
    let program = Program::new(device, with_pick(&choices, picks[0]), &Options::default(), &|_, _| ()).unwrap();
    let mut instance = program.instance().unwrap();
    for (b, n) in [(3, 2), (2, 24), (2, 45)] {
        let sizes = Sizes(vec![("b".into(), b), ("n".into(), n)]);
        assert!(sizes.meet(&planned.graph.scope().guards()), "a guard refuses {b} and {n}");
        instance.switch_to(&program, &sizes).unwrap();
        at_sizes(b, n).check(|case| instance.run(&case.inputs));
    }
}

/// Both layers have a last fragment that is half padding.
fn an_infinity_stays_in_its_window_and_group(device: &Device) {
    for window in [HALOS[1], HALOS[5]] {
        let case = Case::with_inputs(&windowed(window).replace("f32", "f16"), |is_weight, ty| {
            let mut tensor = random_tensor(1, ty.dtype, &ty.shape.hints());
            let (infinity, middle) = (Tensor::scalar_of(ty.dtype, f64::INFINITY), tensor.len() / 2 * 2);
            if !is_weight {
                tensor.bytes_mut()[middle..][..2].copy_from_slice(infinity.bytes());
            }
            tensor
        });
        let (choices, picks) = halos(device, &case);
        case.check(|case| run_plan(device, with_pick(&choices, picks[0]), &case.inputs));
    }
}
