//! The passes give the forms that they promise, and keep the reference's results.

mod attention;
mod laws;
mod layers;
mod masks;
mod quantized;
mod random;
mod simplify;

use ketch_cpu::reference::run;
use ketch_ir::{Graph, Op, Result, UnpackBy, Value};
use ketch_opt::Abilities;
use ketch_testing::Case;

const GPU: Abilities = Abilities { unpacking: UnpackBy::Shifts, moves_zero_points: true, ..Abilities::CPU };

/// A constant with as many magnitudes as trained weights have, from 0.01 to 2.
fn trained(count: usize) -> String {
    let weight = |at: usize| format!("{:.4}", (at * 37 % count + 1) as f64 / count as f64 * [2.0, -2.0][at % 2]);
    format!("constant [{}]", (0..count).map(weight).collect::<Vec<_>>().join(", "))
}

/// A value as one expression, with inputs by name and `c` for a constant or a broadcast one.
fn expression(graph: &Graph, value: Value) -> String {
    let node = &graph[value];
    let operands: Vec<_> = node.inputs.iter().map(|&input| expression(graph, input)).collect();
    match &node.op {
        Op::Input(position) => graph.inputs()[*position].0.clone(),
        Op::Constant(_) => "c".to_owned(),
        Op::Broadcast if operands == ["c"] => "c".to_owned(),
        op => format!("{}({})", op.to_string().split(' ').next().unwrap(), operands.join(", ")),
    }
}

/// Checks that a pass keeps a graph's results, and turns its outputs into these expressions.
#[track_caller]
fn assert_becomes(pass: fn(&Graph) -> Result<Graph>, before: &str, after: &[&str]) -> Graph {
    let case = Case::from_text(before);
    let graph = pass(&case.graph).unwrap();
    case.check(|case| run(&graph, &case.inputs));
    let outputs: Vec<_> = graph.outputs().iter().map(|&(_, value)| expression(&graph, value)).collect();
    assert_eq!(outputs, after, "\n{graph}");
    graph
}
