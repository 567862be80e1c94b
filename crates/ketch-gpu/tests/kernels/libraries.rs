//! Plans with library steps. Each test runs all its cases, and then reports every one that failed.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ketch_device::{Cache, Device};
use ketch_gpu::exec::{Options, Program};
use ketch_gpu::plan::{BufferKind, Choices, Plan, Step, Work};
use ketch_gpu::schedule::Layout;
use ketch_gpu::{Libraries, Precision, Settings, lower, lower_with_alternatives};
use ketch_ir::DType;
use ketch_testing::{Case, Family, Recipe, seeds};

use crate::layers::{LAYERS, layer};
use crate::{optimized, run_plan, settings, storage};

on_every_device!(layers_are_right, random_graphs_are_right, every_algorithm_is_right, tuning_keeps_the_results);

/// Convolutions with a bias, a residual and a ReLU, and a pool.
const RESIDUAL_BLOCK: &str = r#"%x = input "x" : f32[2,16,6,5]
    %v = input "wv" : f32[16,16,1,1]
    %w = input "w" : f32[16,16,3,3]
    %u = input "wu" : f32[16,16,1,1]
    %b = input "wb" : f32[1,16,1,1]
    %s = broadcast %b : f32[2,16,6,5]
    %p = conv %x, %v size=[1,1] strides=[1,1] dilations=[1,1] before=[0,0] groups=1 : f32[2,16,6,5]
    %c = conv %p, %w size=[3,3] strides=[1,1] dilations=[1,1] before=[1,1] groups=1 : f32[2,16,6,5]
    %a = add %c, %s : f32[2,16,6,5]
    %r = add %a, %p : f32[2,16,6,5]
    %z = constant [0] : f32[1,1,1,1]
    %n = broadcast %z : f32[2,16,6,5]
    %m = max %r, %n : f32[2,16,6,5]
    %q = pool %m kind=max size=[3,3] strides=[1,1] dilations=[1,1] before=[1,1] : f32[2,16,6,5]
    %y = conv %q, %u size=[1,1] strides=[1,1] dilations=[1,1] before=[0,0] groups=1 : f32[2,16,6,5]
    output "y" = %y"#;

/// Products that read and write slices of wider tensors.
const SLICES: &str = r#"%x = input "x" : f32[3,7,24]
    %w = input "w" : f32[24,48]
    %v = input "wv" : f32[16,16]
    %u = input "wu" : f32[16,16]
    %t = input "wt" : f32[32,10]
    %b = input "wb" : f32[1,1,16]
    %p = matmul %x, %w : f32[3,7,48]
    %l = slice %p starts=[0,0,8] steps=[1,1,1] : f32[3,7,16]
    %r = slice %p starts=[0,0,32] steps=[1,1,1] : f32[3,7,16]
    %c = matmul %l, %v : f32[3,7,16]
    %s = broadcast %b : f32[3,7,16]
    %a = add %c, %s : f32[3,7,16]
    %d = matmul %r, %u : f32[3,7,16]
    %e = add %d, %l : f32[3,7,16]
    %j = concat %a, %e axis=2 : f32[3,7,32]
    %y = matmul %j, %t : f32[3,7,10]
    output "y" = %y"#;

const UP_AND_DOWN: &str = r#"%x = input "x" : f32[1,8,5,4]
    %w = input "w" : f32[8,12,3,3]
    %c = conv_transpose %x, %w size=[3,3] strides=[2,2] dilations=[1,1] before=[1,1] groups=2 : f32[1,24,10,8]
    %y = pool %c kind=sum size=[2,2] strides=[2,2] dilations=[1,1] before=[0,0] : f32[1,24,5,4]
    output "y" = %y"#;

fn with(libraries: Libraries, device: &Device, precision: Precision) -> Settings {
    Settings { libraries, ..settings(device, precision) }
}

fn always(device: &Device, case: &Case, precision: Precision) -> Plan {
    lower(&optimized(&case.graph), &with(Libraries::Always, device, precision)).unwrap()
}

fn alternatives(libraries: Libraries, device: &Device, case: &Case) -> Choices {
    lower_with_alternatives(&optimized(&case.graph), &with(libraries, device, Precision::Bf16), 3).unwrap()
}

/// Each plan has at least one library step.
fn check_all(device: &Device, plans: Vec<(Case, Plan)>) {
    let (count, mut failed) = (plans.len(), Vec::new());
    assert!(count > 0);
    for (case, plan) in plans {
        let calls: Vec<_> = plan.steps.iter().filter_map(Step::call).map(ToString::to_string).collect();
        assert!(!calls.is_empty(), "{plan}");
        if catch_unwind(AssertUnwindSafe(|| case.check(|case| run_plan(device, plan, &case.inputs)))).is_err() {
            failed.push(format!("seed {}: {calls:#?}", case.seed));
        }
    }
    assert!(failed.is_empty(), "{} of {count} failed:\n{}", failed.len(), failed.join("\n"));
}

fn layers_are_right(device: &Device) {
    let has_product = |text: &&str| text.contains("conv") || text.contains("matmul");
    let mut plans = Vec::new();
    for text in LAYERS.iter().copied().filter(has_product).chain([RESIDUAL_BLOCK, SLICES, UP_AND_DOWN]) {
        for precision in [Precision::F32, Precision::F16, Precision::Bf16] {
            let case = layer(text).stored_as(storage(precision));
            let plan = always(device, &case, precision);
            plans.push((case, plan));
        }
    }
    check_all(device, plans);
}

fn random_graphs_are_right(device: &Device) {
    use Family::*;
    let recipe = Recipe { steps: 6, ..Recipe::of(&[Conv, MatMul, Pool, View, Concat, Elementwise]) };
    let mut plans = Vec::new();
    for seed in seeds(45) {
        let precision = [Precision::F32, Precision::F16][seed as usize % 2];
        let recipe = Recipe { free_dimension: seed % 5 == 0, ..recipe.clone() }.stored_as(storage(precision));
        let case = Case::random(seed, &recipe);
        let plan = always(device, &case, precision);
        plans.extend(plan.steps.iter().any(|step| step.call().is_some()).then_some((case, plan)));
    }
    check_all(device, plans);
}

fn every_algorithm_is_right(device: &Device) {
    let mut plans = Vec::new();
    for text in [RESIDUAL_BLOCK, SLICES, UP_AND_DOWN] {
        let case = layer(text).stored_as(storage(Precision::Bf16));
        let choices = alternatives(Libraries::Always, device, &case);
        plans
            .extend((1..4).map(|rank| (case.clone(), choices.clone().picked(&vec![rank; choices.alternatives.len()]))));
    }
    check_all(device, plans);
}

fn constant_bytes(plan: &Plan) -> usize {
    plan.buffers.iter().filter(|buffer| matches!(buffer.kind, BufferKind::Constant(_))).map(|buffer| buffer.bytes).sum()
}

fn tuning_keeps_the_results(device: &Device) {
    let case = layer(RESIDUAL_BLOCK).stored_as(storage(Precision::Bf16));
    let folder = tempfile::tempdir().unwrap();
    let options = Options { cache: Cache::at(folder.path(), 1 << 30), ..Options::default() };
    for libraries in [Libraries::Auto, Libraries::Always] {
        let tune =
            || ketch_gpu::tune::tune(device, alternatives(libraries, device, &case), &options, &|_, _| ()).unwrap();
        let (timed, cached) = (tune(), tune());
        let names = |plan: &Plan| plan.steps.iter().map(|step| step.name.clone()).collect::<Vec<_>>();
        assert_eq!(names(&timed), names(&cached));
        for plan in [timed, cached] {
            case.check(|case| run_plan(device, plan, &case.inputs));
        }
    }
}

fn sim() -> Device {
    Device::sim(Default::default())
}

/// Each step's epilogue if it is a library's, and otherwise the first word of its name.
fn outline(plan: &Plan) -> Vec<String> {
    let describe = |step: &Step| match step.call().map(|call| &call.routine.epilogue) {
        Some(epilogue) => {
            let parts = [(epilogue.bias, " bias"), (epilogue.addend.is_some(), " addend"), (epilogue.relu, " relu")];
            parts.iter().filter(|part| part.0).fold("call".to_owned(), |text, part| text + part.1)
        }
        None => step.name.split(' ').next().unwrap().to_owned(),
    };
    plan.steps.iter().map(describe).collect()
}

#[test]
fn libraries_fuse_what_they_can_and_leave_the_callers_buffers_to_kernels() {
    let outline = |text| outline(&always(&sim(), &layer(text), Precision::Bf16));
    assert_eq!(outline(RESIDUAL_BLOCK), ["materialize", "call", "call bias addend relu", "call", "call", "epilogue"]);
    assert_eq!(outline(SLICES), ["materialize", "call", "call bias", "call addend", "call", "epilogue"]);
}

#[test]
fn no_library_rounds_a_float32_result_to_float16() {
    for (text, libraries) in
        [RESIDUAL_BLOCK, SLICES].into_iter().flat_map(|text| [(text, Libraries::Auto), (text, Libraries::Always)])
    {
        let choices =
            lower_with_alternatives(&optimized(&layer(text).graph), &with(libraries, &sim(), Precision::F16), 3)
                .unwrap();
        for step in (0..choices.alternatives.len()).flat_map(|step| choices.candidates(step)) {
            let rounds = step.call().is_some_and(|call| call.routine.result.dtype == DType::F16);
            assert!(!rounds || step.name.starts_with("max pool"), "{}", step.name);
        }
    }
}

#[test]
fn select_adds_workspaces_and_no_kernel_is_early_after_a_call() {
    let plan = always(&sim(), &layer(RESIDUAL_BLOCK), Precision::Bf16);
    let unselected = Layout::new(plan.clone(), 1).unwrap();
    let program = Program::new(&sim(), plan, &Options { streams: 1, ..Options::default() }, &|_, _| ()).unwrap();
    assert!(program.layout().placement.arena_bytes > unselected.placement.arena_bytes);
    let [.., call, kernel] = &program.plan().steps[..] else { panic!("too few steps") };
    assert!(call.call().unwrap().operands.workspace.is_some());
    assert!(!kernel.launch().unwrap().pdl);
}

#[test]
fn without_tuning_auto_is_the_same_as_never() {
    let graph = optimized(&layer(RESIDUAL_BLOCK).graph);
    let text = |libraries| lower(&graph, &with(libraries, &sim(), Precision::F16)).unwrap().to_string();
    assert_eq!(text(Libraries::Auto), text(Libraries::Never));
}

#[test]
fn only_the_winners_weights_stay() {
    let case = layer(RESIDUAL_BLOCK).stored_as(storage(Precision::Bf16));
    let (own, choices) =
        (alternatives(Libraries::Never, &sim(), &case).picked(&[]), alternatives(Libraries::Auto, &sim(), &case));
    assert!(constant_bytes(&choices.plan) > constant_bytes(&own));
    assert_eq!(constant_bytes(&choices.clone().picked(&[])), constant_bytes(&own));

    let call = |step| choices.candidates(step).position(|step| step.call().is_some()).unwrap_or(0);
    let picks: Vec<_> = (0..choices.alternatives.len()).map(call).collect();
    let plan = choices.picked(&picks);
    assert_eq!(outline(&plan), ["conv", "call bias addend relu", "call", "conv"]);
    assert!(constant_bytes(&plan) < constant_bytes(&own));
    case.check(|case| run_plan(&sim(), plan, &case.inputs));
}

#[test]
fn tuning_passes_over_a_library_that_is_wrong() {
    let mut choices = alternatives(Libraries::Auto, &sim(), &layer(RESIDUAL_BLOCK));
    for alternative in choices.alternatives.iter_mut().flatten() {
        if let Work::Library(call) = &mut alternative.work {
            call.routine.epilogue.scale = Some(2f64.to_bits());
        }
    }
    let options = Options { cache: Cache::none(), ..Options::default() };
    let plan = ketch_gpu::tune::tune(&sim(), choices, &options, &|_, _| ()).unwrap();
    assert!(plan.steps.iter().all(|step| step.call().is_none()), "{plan}");
}
