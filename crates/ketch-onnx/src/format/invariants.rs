//! Takes the states that never change out of a Loop. Some exporters carry even the weights from trip to trip, and only outside
//! the loop can those be seen to be constant.

use std::collections::HashMap;

use crate::proto::{GraphProto, NodeProto};

/// The trip's number and the condition come before the states, both in the node's inputs and in its body's.
const FIRST_STATE: usize = 2;

/// The node, after an Identity for each output that is taken out.
pub(super) fn hoisted(mut node: NodeProto) -> Vec<NodeProto> {
    let is_loop = node.op_type == "Loop" && node.domain.is_empty();
    let body = node.attribute.iter_mut().find(|attribute| is_loop && attribute.name == "body");
    let Some(body) = body.and_then(|body| body.g.as_mut()) else { return vec![node] };
    let states = node.input.len().saturating_sub(FIRST_STATE);
    if body.input.len() != FIRST_STATE + states || body.output.len() <= states || node.output.len() < states {
        return vec![node];
    }
    let (mut definitions, mut uses_as_output) = (HashMap::new(), HashMap::<_, usize>::new());
    count_definitions(body, &mut definitions);
    let copies = body.node.iter().filter(|node| node.op_type == "Identity" && node.domain.is_empty());
    let sources: HashMap<_, _> = copies.filter_map(|node| node.output.first().zip(node.input.first())).collect();
    body.output.iter().for_each(|port| *uses_as_output.entry(&port.name).or_default() += 1);
    let is_invariant = |state: usize| {
        let (outer, inner, next) =
            (&node.input[FIRST_STATE + state], &body.input[FIRST_STATE + state].name, &body.output[1 + state].name);
        // With no name hidden by another, the one can stand for the other anywhere in the body.
        let is_plain = !outer.is_empty() && !definitions.contains_key(outer) && definitions.get(inner) == Some(&1);
        let other_outputs = uses_as_output.get(inner).map_or(0, |&uses| uses - usize::from(next == inner));
        is_plain && other_outputs == 0 && (next == inner || sources.get(next) == Some(&inner))
    };
    let kept: Vec<_> = (0..states).map(|state| !is_invariant(state)).collect();
    // A node must give something.
    if node.output.len() == states && !kept.contains(&true) {
        return vec![node];
    }

    let (mut renamed, mut nodes) = (HashMap::new(), Vec::new());
    for state in (0..states).filter(|&state| !kept[state]) {
        let (outer, output) = (&node.input[FIRST_STATE + state], &node.output[state]);
        renamed.insert(body.input[FIRST_STATE + state].name.clone(), outer.clone());
        let (op_type, input) = ("Identity".to_owned(), vec![outer.clone()]);
        nodes.extend((!output.is_empty()).then(|| NodeProto {
            op_type,
            input,
            output: vec![output.clone()],
            ..NodeProto::default()
        }));
    }
    keep(&mut body.input, FIRST_STATE, &kept);
    keep(&mut body.output, 1, &kept);
    rename(body, &renamed);
    keep(&mut node.input, FIRST_STATE, &kept);
    keep(&mut node.output, 0, &kept);
    nodes.push(node);
    nodes
}

/// `kept` speaks for the items from `first` on, as far as it goes.
fn keep<T>(items: &mut Vec<T>, first: usize, kept: &[bool]) {
    let mut flags = std::iter::repeat_n(&true, first).chain(kept);
    items.retain(|_| flags.next() != Some(&false));
}

fn count_definitions(graph: &GraphProto, counts: &mut HashMap<String, usize>) {
    let inputs = graph.input.iter().map(|port| &port.name).chain(graph.initializer.iter().map(|tensor| &tensor.name));
    for name in inputs.chain(graph.node.iter().flat_map(|node| &node.output)) {
        *counts.entry(name.clone()).or_default() += 1;
    }
    let attributes = graph.node.iter().flat_map(|node| &node.attribute);
    attributes.filter_map(|attribute| attribute.g.as_ref()).for_each(|inner| count_definitions(inner, counts));
}

fn rename(graph: &mut GraphProto, renamed: &HashMap<String, String>) {
    let replace = |name: &mut String| renamed.get(name).into_iter().for_each(|new| name.clone_from(new));
    graph.output.iter_mut().for_each(|port| replace(&mut port.name));
    for node in &mut graph.node {
        node.input.iter_mut().for_each(replace);
        node.attribute.iter_mut().filter_map(|attribute| attribute.g.as_mut()).for_each(|inner| rename(inner, renamed));
    }
}
