//! Comparing a target with the reference, and finding where it departs.

use std::collections::HashMap;

use ketch_cpu::reference;
use ketch_ir::{Graph, Op, Value};
use ketch_onnx::{NodeOutput, Section};

use super::survey::survey;
use crate::dump::Dump;
use crate::error::Lift;
use crate::inputs::Signature;
use crate::{Model, Options, Result, Target, Tensor};

/// How a target's outputs compare with those of [`Target::Ref`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verification {
    /// The target that was checked.
    pub target: Target,
    /// Each output's name and [`relative_l2`] error.
    pub outputs: Vec<(String, f64)>,
    /// Whether every output is within the tolerance.
    pub passed: bool,
    /// If not, the node at which the error passes the tolerance.
    pub departure: Option<Departure>,
}

/// A node before which a target agrees with the reference, and after which it does not.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Departure {
    /// Its operator and name.
    pub node: String,
    /// The name of its output.
    pub output: String,
    /// The [`relative_l2`] error there.
    pub error: f64,
}

/// The length of the difference over the length of `expected`.
///
/// Matching NaNs and infinities count as equal. It is infinite if they do not match, if the types or shapes differ, or
/// if `expected` is all zeros and `actual` is not.
pub fn relative_l2(actual: &Tensor, expected: &Tensor) -> f64 {
    let (Ok(actual), Ok(expected), true) = (actual.0.to_f64(), expected.0.to_f64(), actual.0.ty() == expected.0.ty())
    else {
        return f64::INFINITY;
    };
    let pairs = actual.iter().zip(&expected).filter(|(a, b)| a != b && !(a.is_nan() && b.is_nan()));
    let difference: f64 = pairs.map(|(a, b)| (a - b).powi(2)).sum();
    let length: f64 = expected.iter().filter(|value| value.is_finite()).map(|value| value * value).sum();
    match (difference / length).sqrt() {
        _ if difference == 0.0 => 0.0,
        error if error.is_nan() => f64::INFINITY,
        error => error,
    }
}

/// Runs a model on the target that `options` choose and on the reference, and compares the outputs.
///
/// If one departs by more than `tolerance`, the model is cut short at ever closer points to find the node. A cut turns
/// only the values that cross it into outputs, so all that comes before is fused as in the whole model.
pub fn verify(model: &Model, options: &Options, inputs: &[(String, Tensor)], tolerance: f64) -> Result<Verification> {
    let options = &model.complete(options);
    let inputs = Signature::new(model, options)?.arrange(inputs.iter().cloned())?;
    let plain = Options {
        target: Target::Ref,
        operators: options.operators.clone(),
        shapes: options.shapes.clone(),
        ..Options::default()
    };
    let (mut reference, mut session) = (model.compile(&plain)?.session()?, model.compile(options)?.session()?);
    session.runner.random_state = reference.runner.random_state;
    let pairs = session.run_arranged(&inputs)?.into_iter().zip(reference.run_arranged(&inputs)?);
    let errors = pairs.map(|(actual, expected)| relative_l2(&Tensor(actual), &Tensor(expected)));
    let outputs: Vec<_> = model.outputs().iter().map(|port| port.name.clone()).zip(errors).collect();
    let passed = outputs.iter().all(|output| output.1 <= tolerance);
    let (backend, mut departure) = (&session.runner.variants.backend, None);
    for (section, inputs) in if passed { Vec::new() } else { survey(model, options, &inputs)? } {
        let run = |graph| backend.compile(graph, &Dump::default(), true)?.run_once(&inputs);
        departure = find_departure(&section, &inputs, tolerance, &run)?;
        if departure.is_some() {
            break;
        }
    }
    Ok(Verification { target: backend.target(), outputs, passed, departure })
}

/// Bisects over the cuts after each node, for one that is wrong while the cut before it is right.
fn find_departure(
    section: &Section,
    inputs: &[ketch_ir::Tensor],
    tolerance: f64,
    run: &dyn Fn(Graph) -> Result<Vec<ketch_ir::Tensor>>,
) -> Result<Option<Departure>> {
    let Section { graph, node_outputs, .. } = section;
    let all: Vec<_> = node_outputs.iter().collect();
    let expected = reference::run(&ending_at(graph, &all)?, inputs).lift()?;
    let expected: HashMap<_, _> = all.iter().map(|output| output.value).zip(expected.into_iter().map(Tensor)).collect();
    let (users, mut departure) = (graph.users(), None);
    let (mut right, mut wrong) = (0, all.len() + 1);
    while wrong - right > 1 {
        let cut = (right + wrong) / 2;
        let last = all[..cut].iter().map(|output| output.value).max();
        let crosses = |value: Value| {
            users[value.index()].last().copied() > last || graph.outputs().iter().any(|output| output.1 == value)
        };
        let crossing: Vec<_> = all[..cut].iter().copied().filter(|output| crosses(output.value)).collect();
        let actual = run(ending_at(graph, &crossing)?)?.into_iter().map(Tensor);
        let errors = crossing.iter().zip(actual).map(|(at, actual)| (at, relative_l2(&actual, &expected[&at.value])));
        match errors.into_iter().find(|(_, error)| *error > tolerance) {
            Some((at, error)) => {
                departure = Some(Departure { node: at.origin.to_string(), output: at.name.clone(), error });
                wrong = cut;
            }
            None => right = cut,
        }
    }
    Ok(departure)
}

/// The same nodes under the same numbers, with other outputs.
fn ending_at(graph: &Graph, outputs: &[&NodeOutput]) -> Result<Graph> {
    let mut copy = Graph::new(graph.scope().clone());
    for node in graph.values().map(|value| &graph[value]) {
        copy.set_origin(node.origin.clone());
        match node.op {
            Op::Input(position) => copy.add_input(&graph.inputs()[position].0, node.ty.clone()).lift()?,
            _ => copy.push(node.op.clone(), &node.inputs, node.ty.clone()).lift()?,
        };
    }
    outputs.iter().for_each(|output| copy.add_output(&output.name, output.value));
    Ok(copy)
}

#[cfg(test)]
mod tests {
    use ketch_ir::Unary;
    use ketch_onnx::testing::{Sketch, tensor};

    use super::*;

    #[test]
    fn finds_the_node_that_a_target_gets_wrong() {
        let text = "input x f32[4]; a = Exp x; b = Sin x; c = Cos a; d = Tanh b; e = Add c d; y = Atan e; output y";
        let model = Model::from_bytes(Sketch::new(17, text).bytes()).unwrap();
        let inputs = [tensor("f32[4] 0.1 0.5 1 2")];
        let imported = survey(&model, &Options::default(), &inputs).unwrap().remove(0).0;
        let faults = [(Unary::Exp, "a"), (Unary::Sin, "b"), (Unary::Cos, "c"), (Unary::Tanh, "d"), (Unary::Atan, "y")];
        for (broken, culprit) in faults {
            let run = |graph: Graph| {
                let text =
                    graph.to_string().replace(&Op::Unary(broken).to_string(), &Op::Unary(Unary::Neg).to_string());
                reference::run(&text.parse().unwrap(), &inputs).lift()
            };
            let departure = find_departure(&imported, &inputs, 1e-4, &run).unwrap().unwrap();
            assert_eq!(departure.node, format!("{broken:?} {culprit:?}"));
        }
    }

    #[test]
    fn relative_error_knows_special_values() {
        for (actual, expected, error) in [
            ("f32[2] 3 5", "f32[2] 3 4", 0.2),
            ("f32[4] nan -inf 3 5", "f32[4] nan -inf 3 4", 0.2),
            ("f32[2] 0", "f32[2] 0", 0.0),
            ("f32[2] nan 4", "f32[2] 3 4", f64::INFINITY),
            ("f32[2] 3 4", "f32[2] inf 4", f64::INFINITY),
            ("f32[2] 1", "f32[2] 0", f64::INFINITY),
            ("f32[2] 1", "f32[1,2] 1", f64::INFINITY),
        ] {
            assert_eq!(relative_l2(&Tensor(tensor(actual)), &Tensor(tensor(expected))), error, "{actual}, {expected}");
        }
    }
}
