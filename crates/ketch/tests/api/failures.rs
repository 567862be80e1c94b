//! Every allocation, copy, launch and compilation of the simulator is failed in turn.

use ketch::{ErrorKind, Model, Options, Result, Target, Tensor};
use ketch_device::{Failure, Simulator};
use ketch_onnx::testing::Sketch;

use crate::{CLASSIFIER, on, run};

/// A model's whole life, on a device that no other test uses.
struct Life {
    model: Model,
    options: Options,
    inputs: &'static [&'static str],
    simulator: Simulator,
}

impl Life {
    fn new(sketch: &Sketch, device: usize, inputs: &'static [&'static str]) -> Self {
        let (model, options) = (Model::from_bytes(sketch.bytes()).unwrap(), on(Target::Sim).device(device));
        Self { model, options, inputs, simulator: Simulator::shared(None, device) }
    }

    /// Makes each call that fails once more, which must work. Gives the outputs and the errors.
    fn live(&self) -> (Vec<Vec<Tensor>>, Vec<ketch::Error>) {
        fn retried<T>(errors: &mut Vec<ketch::Error>, mut call: impl FnMut() -> Result<T>) -> T {
            call().unwrap_or_else(|first| {
                errors.push(first);
                call().unwrap_or_else(|second| panic!("after {errors:?}, the next call failed too: {second}"))
            })
        }
        let mut errors = Vec::new();
        let engine = retried(&mut errors, || self.model.compile(&self.options));
        let mut session = retried(&mut errors, || engine.session());
        let outputs = self.inputs.iter().map(|inputs| retried(&mut errors, || run(&mut session, inputs))).collect();
        (outputs, errors)
    }

    fn fail_each_in_turn(&self) {
        let (expected, errors) = self.live();
        assert!(errors.is_empty(), "{errors:?}");
        let held = || (self.simulator.resources(), self.simulator.device().memory_use().unwrap());
        let at_rest = held();
        for kind in [Failure::Allocation, Failure::Copy, Failure::Launch, Failure::Compile] {
            let mut reported = 0;
            for after in 0.. {
                self.simulator.fail(kind, after);
                let (outputs, errors) = self.live();
                if self.simulator.relent() {
                    break;
                }
                assert_eq!(outputs, expected, "{kind:?} {after}");
                assert_eq!(held(), at_rest, "{kind:?} {after} leaks");
                match &errors[..] {
                    // A session that runs out of memory frees what it can, and tries again by itself.
                    [] if kind == Failure::Allocation => {}
                    [error] if error.kind() == ErrorKind::OutOfMemory && kind == Failure::Allocation => reported += 1,
                    [error] if error.to_string().contains("a simulated failure") => reported += 1,
                    _ => panic!("{kind:?} {after} gave {errors:?}"),
                }
            }
            assert!(reported > 0, "no {kind:?} failed");
        }
    }
}

#[test]
fn a_plain_model_survives_each_failure() {
    let sketch = Sketch::new(17, &CLASSIFIER.replace("[n,", "[1,"));
    Life::new(&sketch, 101, &["image f32[1,2,6,6] 1 -2 3", "image f32[1,2,6,6] 4 0 -1"]).fail_each_in_turn();
}

/// Appends the sum of `x` to it, `n` times.
fn growing() -> Sketch {
    Sketch::new(17, "input n i64[]; input x i32[k]; y = Loop n _ x; output y").subgraph(
        "body",
        "input i i64[]; input c bool[]; input v i32[m]; s = ReduceSum v; w = Concat v s axis=0; output c w",
    )
}

#[test]
fn a_loop_over_changing_shapes_survives_each_failure() {
    Life::new(&growing(), 102, &["n i64[] 3; x i32[1] 1", "n i64[] 2; x i32[5] 2 3"]).fail_each_in_turn();
}

#[test]
fn a_lost_device_is_reported_as_lost_from_then_on() {
    let plain = Sketch::new(17, "input n i64[]; input x i32[1]; y = Neg x; output y");
    for (sketch, device) in [(plain, 103), (growing(), 104)] {
        let (Life { model, options, simulator, .. }, inputs) =
            (Life::new(&sketch, device, &[]), "n i64[] 2; x i32[1] 1");
        let start = || model.compile(&options)?.session();
        let mut session = start().unwrap();
        run(&mut session, inputs).unwrap();
        simulator.fail(Failure::Loss, 0);
        let afresh = || start().and_then(|mut session| run(&mut session, inputs));
        for outcome in [run(&mut session, inputs), run(&mut session, inputs), afresh()] {
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::DeviceLost);
        }
    }
}
