//! Sends graphs through the passes, lowering and a device, and compares the results with the reference.

/// Makes each function of a device a test on the simulator, and one on a GPU that is skipped unless asked for.
macro_rules! on_every_device {
    ($($test:ident),+ $(,)?) => {
        mod sim {
            $(#[test] fn $test() { super::$test(&crate::simulator()) })+
        }
        mod cuda {
            $(#[test] #[ignore = "needs a GPU"] fn $test() { super::$test(&ketch_device::Device::cuda(0).unwrap()) })+
        }
    };
}

mod accumulators;
mod amd;
mod caches;
mod codes;
mod coverage;
mod decoding;
mod float32;
mod folded_norms;
mod fp8;
mod gates;
mod halos;
mod hopper;
mod integers;
mod large_norms;
mod laws;
mod layers;
mod libraries;
mod long_rows;
mod masks;
mod mlps;
mod nvrtc;
mod older_cards;
mod order;
mod plans;
mod random;
mod range_ends;
mod recurrent;
mod refusals;
mod scoring;
mod sizes;
mod spare_channels;
mod suppress;
mod transforms;
mod upsampling;
mod windows;

use ketch_device::{Device, Simulation, Toolchain};
use ketch_gpu::exec::{Options, Program};
use ketch_gpu::plan::Plan;
use ketch_gpu::{Libraries, Precision, Settings};
use ketch_ir::{DType, Graph, Tensor};
use ketch_testing::Case;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// It models the architecture that `KETCH_SIM_ARCH` names, if that is set.
fn simulator() -> Device {
    Device::sim(std::env::var("KETCH_SIM_ARCH").map(|name| Simulation::of(name.parse().unwrap())).unwrap_or_default())
}

/// A GPU has the time for more plans than the simulator.
fn is_real(device: &Device) -> bool {
    device.facts().toolchain != Toolchain::Host
}

fn settings(device: &Device, precision: Precision) -> Settings {
    Settings { gpu: device.facts().spec, precision, libraries: Libraries::Never }
}

fn storage(precision: Precision) -> DType {
    match precision {
        Precision::Split | Precision::F32 => DType::F32,
        Precision::F16 => DType::F16,
        Precision::Bf16 | Precision::Probe => DType::Bf16,
    }
}

fn optimized(graph: &Graph) -> Graph {
    ketch_opt::optimize(graph).unwrap()
}

/// What each step runs, but for the check of ranges that ends a plan in float16.
fn entries(plan: &Plan) -> Vec<&str> {
    let all = plan.steps.iter().map(|step| step.launch().map_or("library", |launch| &launch.kernel.entry));
    all.filter(|&entry| entry != "range_check").collect()
}

/// The position of the last of those.
fn last_step(plan: &Plan) -> usize {
    entries(plan).len() - 1
}

fn run_plan(device: &Device, plan: Plan, inputs: &[Tensor]) -> Outcome<Vec<Tensor>> {
    Ok(Program::new(device, plan, &Options::default(), &|_, _| ())?.instance()?.run(inputs)?)
}

fn run(device: &Device, graph: &Graph, case: &Case, precision: Precision) -> Outcome<Vec<Tensor>> {
    run_plan(device, ketch_gpu::lower(graph, &settings(device, precision))?, &case.inputs)
}
