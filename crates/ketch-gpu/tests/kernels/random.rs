//! Seeded random graphs. `KETCH_SEEDS=0..1000` tries more of them.

use ketch_device::{Device, Simulation};
use ketch_gpu::Precision;
use ketch_testing::{Family, Recipe, check_random_graphs};

use crate::{optimized, run, storage};

on_every_device!(
    float32,
    float16,
    bfloat16,
    without_the_passes,
    free_dimensions,
    data_movement,
    scatters_and_orders,
    attention
);

fn recipe(precision: Precision) -> Recipe {
    Recipe::default().stored_as(storage(precision))
}

fn check(device: &Device, count: u64, recipe: &Recipe, precision: Precision) {
    check_random_graphs(count, recipe, |case| run(device, &optimized(&case.graph), case, precision));
}

fn float32(device: &Device) {
    check(device, 60, &recipe(Precision::F32), Precision::F32);
}

fn float16(device: &Device) {
    check(device, 60, &recipe(Precision::F16), Precision::F16);
}

fn bfloat16(device: &Device) {
    check(device, 15, &recipe(Precision::Bf16), Precision::Bf16);
}

fn without_the_passes(device: &Device) {
    let recipe = Recipe { steps: 6, ..recipe(Precision::F16) };
    check_random_graphs(30, &recipe, |case| run(device, &case.graph, case, Precision::F16));
}

fn free_dimensions(device: &Device) {
    check(device, 40, &Recipe { free_dimension: true, ..recipe(Precision::F16) }, Precision::F16);
}

fn data_movement(device: &Device) {
    use Family::*;
    let recipe =
        Recipe { steps: 12, ..Recipe::of(&[View, View, View, Concat, Concat, Pad, Gather, Pool, Elementwise]) };
    check_random_graphs(40, &recipe, |case| run(device, &case.graph, case, Precision::F32));
}

fn scatters_and_orders(device: &Device) {
    use Family::*;
    let recipe = Recipe { steps: 6, ..Recipe::of(&[Scatter, Scatter, Order, Order, View, Concat, Elementwise]) };
    check_random_graphs(40, &recipe, |case| run(device, &case.graph, case, Precision::F32));
}

fn attention(device: &Device) {
    for precision in [Precision::F32, Precision::F16] {
        let recipe = Recipe { steps: 2, ..Recipe::of(&[Family::Attention]).stored_as(storage(precision)) };
        check(device, 10, &recipe, precision);
    }
}

#[test]
fn older_architectures() {
    for arch in ["sm_61", "sm_75", "sm_80"] {
        let device = Device::sim(Simulation::of(arch.parse().unwrap()));
        let recipe = Recipe::of(&[Family::Conv, Family::MatMul, Family::Attention]).stored_as(ketch_ir::DType::F16);
        check(&device, 6, &Recipe { steps: 3, ..recipe }, Precision::F16);
    }
}
