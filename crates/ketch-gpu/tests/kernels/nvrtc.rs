//! NVIDIA's own compiler accepts the kernels, for each generation of matrix units. This needs no GPU.

use std::collections::HashSet;
use std::env;

use ketch_device::{Arch, Cache, Toolchain};
use ketch_gpu::compile::{Code, Compiler};
use ketch_gpu::plan::Step;
use ketch_gpu::{Precision, Settings, lower_with_alternatives};
use ketch_ir::{DType, Graph};
use ketch_testing::{Case, Recipe, recurrent_layers};

use crate::caches::{Growth, caches, decoding_step};
use crate::codes::packed_product;
use crate::decoding::{gated_layer, gated_layer_in_blocks, plain_attentions};
use crate::float32::{ATTENTION, DOUBLES, PRODUCT};
use crate::folded_norms::{convolved_block, post_norm_block};
use crate::fp8::fp8_layers;
use crate::gates::swiglu;
use crate::halos::halo_layers;
use crate::integers::{integer_layers, quantized_activation, quantized_network};
use crate::large_norms::LONG_ROWS;
use crate::layers::{LAYERS, layer};
use crate::masks::windowed_attention;
use crate::mlps::tall_mlp;
use crate::optimized;
use crate::order::{scan_graphs, scatter_graph, sort_graphs};
use crate::range_ends::measured_product;
use crate::scoring::scored_attentions;
use crate::sizes::varying_layers;
use crate::suppress::suppress_graph;
use crate::transforms::TRANSFORMED_A;
use crate::windows::large_depthwise;

/// Graphs that between them need every kind of kernel.
pub fn every_kind() -> impl Iterator<Item = Graph> {
    let random = (0..8).map(|seed| Case::random(seed, &Recipe::default()));
    let others = integer_layers()
        .into_iter()
        .chain([quantized_network(), quantized_activation("i8")])
        .chain([gated_layer(1), gated_layer_in_blocks(21, 96), caches(1), caches(5)])
        .chain(plain_attentions())
        .chain(varying_layers())
        .chain(recurrent_layers())
        .chain([large_depthwise()])
        .chain([windowed_attention(), post_norm_block()])
        .chain(halo_layers().step_by(5))
        .chain([1, 8, 200].map(packed_product))
        .chain(fp8_layers())
        .chain([measured_product()])
        .chain(scored_attentions())
        .chain([swiglu(), tall_mlp(), convolved_block(96), decoding_step("f16", Growth::Padded, [64, 64], "")]);
    let cases = LAYERS
        .iter()
        .chain(TRANSFORMED_A)
        .chain(&[PRODUCT, ATTENTION, DOUBLES, LONG_ROWS])
        .map(|text| layer(text))
        .chain(random)
        .chain(others)
        .map(|case| case.graph);
    let scatters = [DType::F16, DType::I8, DType::F64].map(|dtype| scatter_graph(dtype, "add", 12));
    cases.chain([suppress_graph([1, 3, 900, 50], true)]).chain(scan_graphs()).chain(sort_graphs()).chain(scatters)
}

/// Those in which to compile the graph at a position among them.
pub fn precisions_for(number: usize) -> [Precision; 2] {
    [Precision::F16, if number % 3 == 1 { Precision::Bf16 } else { Precision::Split }]
}

/// The first kernel of each kind, and a third of the others, unless `KETCH_EXHAUSTIVE` asks for all.
fn compiles_for(arch: &str, turn: usize) {
    let (stride, mut entries) = (if env::var_os("KETCH_EXHAUSTIVE").is_some() { 1 } else { 3 }, HashSet::new());
    let arch: Arch = arch.parse().unwrap();
    let compiler = Compiler { toolchain: Toolchain::Nvrtc, arch, cache: Cache::default() };
    for (number, graph) in every_kind().enumerate() {
        let graph = optimized(&graph);
        for precision in precisions_for(number) {
            let settings = Settings { gpu: arch.typical(), precision, libraries: Default::default() };
            let choices = lower_with_alternatives(&graph, &settings, 40).unwrap();
            let alternatives =
                choices.alternatives.iter().flat_map(|alternatives| alternatives.iter().rev().step_by(20));
            let is_tried = |step: &&Step| {
                let is_first = step.launch().is_some_and(|launch| entries.insert(launch.kernel.entry.clone()));
                is_first || (number + turn).is_multiple_of(stride)
            };
            let steps: Vec<_> = choices.plan.steps.iter().chain(alternatives).filter(is_tried).cloned().collect();
            let code =
                compiler.compile(&steps, &Code::new(), &|_, _| ()).unwrap_or_else(|error| panic!("{error}\n{graph}"));
            assert!(code.values().all(|code| code.starts_with(b"\x7fELF")));
        }
    }
}

#[test]
fn turing() {
    compiles_for("sm_75", 0);
}

#[test]
fn ampere() {
    compiles_for("sm_80", 1);
}

/// Only its products of 8-bit floats differ from Ampere's.
#[test]
fn ada() {
    let arch: Arch = "sm_89".parse().unwrap();
    let compiler = Compiler { toolchain: Toolchain::NvrtcPtx, arch, cache: Cache::default() };
    let settings = Settings { gpu: arch.typical(), precision: Precision::Split, libraries: Default::default() };
    let plan = ketch_gpu::lower(&optimized(&fp8_layers()[3].graph), &settings).unwrap();
    let code = compiler.compile(&plan.steps, &Code::new(), &|_, _| ()).unwrap();
    let ptx: String = code.values().map(|code| String::from_utf8_lossy(code)).collect();
    assert!(ptx.contains("m16n8k32.row.col.f32.e4m3.e4m3.f32") && ptx.contains("cvt.rn.satfinite.e4m3x2.f32"));
    Compiler { toolchain: Toolchain::Nvrtc, ..compiler }.compile(&plan.steps, &Code::new(), &|_, _| ()).unwrap();
}

#[test]
fn hopper() {
    compiles_for("sm_90a", 2);
}
