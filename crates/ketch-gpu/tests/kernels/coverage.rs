//! The simulator runs every file in `kernels`. `hopper.rs` does the same for each form of the main loops.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use ketch_device::{Device, Simulation};
use ketch_gpu::{Precision, lower_with_alternatives};
use ketch_ir::{DType, Tensor};
use ketch_testing::{Case, recurrent_layers};

use crate::caches::caches;
use crate::codes::packed_product;
use crate::decoding::plain_attentions;
use crate::float32::{ATTENTION, DOUBLES, PRODUCT, SPLIT_TOLERANCE};
use crate::folded_norms::post_norm_block;
use crate::fp8::fp8_layers;
use crate::halos::halo_layers;
use crate::hopper::many_tiles;
use crate::large_norms::LONG_ROWS;
use crate::layers::{LAYERS, layer};
use crate::masks::windowed_attention;
use crate::mlps::tall_mlp;
use crate::order::{scan_graphs, scatter_graph, sort_graphs};
use crate::suppress::suppress_graph;
use crate::windows::large_depthwise;
use crate::{optimized, run_plan, settings};

pub fn kernel_files() -> Vec<(PathBuf, String)> {
    files_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("kernels"))
}

fn files_in(folder: &Path) -> Vec<(PathBuf, String)> {
    let read = |path: PathBuf| match path.is_dir() {
        true => files_in(&path),
        false => vec![(path.clone(), fs::read_to_string(&path).unwrap())],
    };
    fs::read_dir(folder).unwrap().flat_map(|entry| read(entry.unwrap().path())).collect()
}

/// Includes are the only lines that a kernel's text may lack.
fn is_part_of(file: &str, kernel: &str) -> bool {
    let lines: HashSet<_> = kernel.lines().collect();
    file.lines().all(|line| line.starts_with("#include") || lines.contains(line))
}

fn cases() -> impl Iterator<Item = Case> {
    let scatter = Case::with_inputs(&scatter_graph(DType::I32, "add", 12).to_string(), |_, ty| {
        let numbers: Vec<_> = (0..ty.shape.count().hint() as i32).map(|index| index % 3).collect();
        Tensor::new(&ty.shape.hints(), &numbers).unwrap()
    });
    let graphs = [scan_graphs().remove(3), sort_graphs().remove(2), suppress_graph([1, 5, 33, 33], true)];
    let layers = [1, 5, 7, 8, 9, 12]
        .into_iter()
        .map(|index| layer(LAYERS[index]))
        .chain([many_tiles()])
        .chain([PRODUCT, ATTENTION, LONG_ROWS, DOUBLES].map(layer));
    layers
        .chain(graphs.map(Case::from_graph))
        .chain([scatter, caches(1)])
        .chain(plain_attentions())
        .chain(recurrent_layers())
        .chain([large_depthwise(), fp8_layers().remove(0)])
}

fn in_its_precision(case: Case) -> (Case, Precision) {
    match case.graph.values().any(|value| case.graph.dtype(value) == DType::F16) {
        true => (case, Precision::F16),
        false => (Case { tolerance: case.tolerance.max(SPLIT_TOLERANCE), ..case }, Precision::Split),
    }
}

/// A new kernel needs a case above. Only the plans that bring a further file are run.
#[test]
fn every_kernel_file_is_run_and_gives_right_results() {
    let device = Device::sim(Simulation::default());
    let mut unused = kernel_files();
    assert!(unused.len() > 20);
    let narrowed = [layer(LAYERS[1]), packed_product(1), packed_product(70)].map(|case| case.stored_as(DType::F16));
    let narrowed =
        narrowed.into_iter().chain([windowed_attention(), post_norm_block(), tall_mlp()]).chain(halo_layers().take(1));
    let named = narrowed.map(|case| (case, Precision::F16)).chain([(packed_product(2), Precision::F32)]);
    let on_hopper = cases().map(in_its_precision).chain(named).map(|(case, precision)| (&device, case, precision));
    let [turing, ampere] = ["sm_75", "sm_86"].map(|arch| Device::sim(Simulation::of(arch.parse().unwrap())));
    let on_older = [(&turing, 3), (&turing, 6), (&ampere, 3)];
    let on_older = on_older.map(|(device, index)| (device, layer(LAYERS[index]), Precision::F16));
    for (device, case, precision) in on_hopper.chain(on_older) {
        let choices =
            lower_with_alternatives(&optimized(&case.graph), &settings(device, precision), usize::MAX / 2).unwrap();
        for pick in 0..=choices.alternatives.iter().map(Vec::len).max().unwrap() {
            let (steps, before) = (choices.alternatives.len(), unused.len());
            for launch in (0..steps).filter_map(|step| choices.candidate(step, pick).launch()) {
                unused.retain(|(_, text)| !is_part_of(text, &launch.kernel.source));
            }
            if unused.len() < before {
                case.check(|case| run_plan(device, choices.clone().picked(&vec![pick; steps]), &case.inputs));
            }
        }
    }
    assert!(unused.is_empty(), "no case runs {:?}", unused.iter().map(|(path, _)| path).collect::<Vec<_>>());
}
