//! Runs that go well.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ketch::diagnostics::relative_l2;
use ketch::{Model, Precision, Target};
use ketch_onnx::testing::Sketch;

use crate::{CLASSIFIER, model, on, session, tensor};

const DOUBLE: &str = "input x f32[n]; y = Add x x; output y";

#[test]
fn inputs_and_outputs_go_by_name() {
    let mut session = session("input a i32[2]; input b i32[2]; d = Sub a b; s = Add a b; output d s a", Target::Cpu);
    let outputs = session.run([("b", tensor("i32[2] 1 2")), ("a", tensor("i32[2] 10 20"))]).unwrap();
    assert_eq!(outputs["d"].elements::<i32>().unwrap(), [9, 18]);
    assert_eq!((&outputs[1], outputs.get("a")), (&tensor("i32[2] 11 22"), Some(&tensor("i32[2] 10 20"))));
    assert_eq!(outputs.iter().map(|output| output.0).collect::<Vec<_>>(), ["d", "s", "a"]);
    assert_eq!(outputs.get("b"), None);
}

#[test]
fn every_target_agrees_with_the_reference() {
    let inputs = [("image", tensor("f32[2,2,6,6] 0.3 -0.9 0.5 0.1 1 -0.2 0.7"))];
    let expected = session(CLASSIFIER, Target::Ref).run(inputs.clone()).unwrap();
    for (target, precision, limit) in
        [(Target::Cpu, Precision::F32, 1e-6), (Target::Sim, Precision::F32, 1e-6), (Target::Sim, Precision::F16, 5e-3)]
    {
        let engine = model(CLASSIFIER).compile(&on(target).precision(precision)).unwrap();
        let error = relative_l2(&engine.session().unwrap().run(inputs.clone()).unwrap()[0], &expected[0]);
        assert!(engine.target() == target && error <= limit, "{target} in {precision} is off by {error}");
    }
}

#[test]
fn threads_share_an_engine_over_more_shapes_than_it_keeps() {
    let engine = model(DOUBLE).compile(&on(Target::Cpu)).unwrap();
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let mut session = engine.session().unwrap();
            scope.spawn(move || {
                for length in (0..60).map(|step| (step * 7 + thread) % 20) {
                    let outputs = session.run([("x", tensor(&format!("f32[{length}] {thread} 1")))]).unwrap();
                    assert_eq!(outputs[0], tensor(&format!("f32[{length}] {} 2", 2 * thread)));
                }
            });
        }
    });
}

#[test]
fn a_shape_is_compiled_once_and_a_fixed_one_at_the_start() {
    let started = Arc::new(AtomicUsize::new(0));
    let counter = started.clone();
    let options =
        on(Target::Sim).on_progress(move |done, _| _ = counter.fetch_add(usize::from(done == 0), Ordering::SeqCst));
    let engine = model(DOUBLE).compile(&options).unwrap();
    for (length, compilations) in [(3, 1), (5, 2), (3, 2)] {
        engine.session().unwrap().run([("x", tensor(&format!("f32[{length}] 1")))]).unwrap();
        assert_eq!(started.load(Ordering::SeqCst), compilations);
    }
    model(DOUBLE).compile(&options.shape("x", &[3])).unwrap();
    assert_eq!(started.load(Ordering::SeqCst), 3);
}

#[test]
fn an_option_overrides_a_declared_shape() {
    let engine = model("input x f32[1]; y = Neg x; output y").compile(&on(Target::Cpu).shape("x", &[2])).unwrap();
    assert_eq!(engine.session().unwrap().run([("x", tensor("f32[2] 1 2"))]).unwrap()[0], tensor("f32[2] -1 -2"));
}

#[test]
fn a_small_input_may_choose_a_branch_at_each_run() {
    let sketch = Sketch::new(17, "input x f32[1,2]; input c bool[]; output y; y = If c")
        .subgraph("then_branch", "s = Squeeze x; output s")
        .subgraph("else_branch", "n = Neg x; output n");
    let mut session = Model::from_bytes(sketch.bytes()).unwrap().compile(&on(Target::Cpu)).unwrap().session().unwrap();
    for (x, condition, expected) in [("1 2", 1, "f32[2] 1 2"), ("1 2", 0, "f32[1,2] -1 -2"), ("3 4", 1, "f32[2] 3 4")] {
        let inputs = [("x", tensor(&format!("f32[1,2] {x}"))), ("c", tensor(&format!("bool[] {condition}")))];
        assert_eq!(session.run(inputs).unwrap()[0], tensor(expected));
    }
}

#[test]
fn tuning_changes_no_result() {
    let model = model("input x f32[16,32]; const w f32[32,16] 1 -2 3; y = MatMul x w; output y");
    let run = |options| {
        model.compile(&options).unwrap().session().unwrap().run([("x", tensor("f32[16,32] 1 2 -1 0 3"))]).unwrap()
    };
    assert_eq!(run(on(Target::Sim).precision(Precision::F16).tune(true))[0], run(on(Target::Ref))[0]);
}
