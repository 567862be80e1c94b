//! Finds the arithmetic that says where to sample an image, and with what weights, as in GridSample.
//!
//! A thread does it once for a whole vector of channels. Storing its many small parts would take a kernel for each.

use ketch_ir::{Graph, Op, Value};

use super::Uses;

/// The channels that share a position. With more, it is worth storing after all.
const CHANNELS: std::ops::RangeInclusive<i64> = 1..=256;

/// For each value, by index, whether nothing but samples' positions and weights is computed from it.
pub(super) fn positions(graph: &Graph, uses: &Uses) -> Vec<bool> {
    let is_shared_out = |part: Value, whole: Value| {
        let [part, whole] = [part, whole].map(|value| graph.shape(value).count().hint());
        CHANNELS.contains(&(whole / part.max(1)))
    };
    let mut is_sample = vec![false; graph.len()];
    for value in graph.values() {
        let node = &graph[value];
        is_sample[value.index()] = match node.op {
            // With one index, it only looks rows up.
            Op::Gather(_) => node.inputs.len() > 2 && is_shared_out(node.inputs[1], value),
            _ => node.op.is_elementwise() && node.inputs.iter().any(|input| is_sample[input.index()]),
        };
    }
    let mut is_position = vec![false; graph.len()];
    for value in graph.values().rev().filter(|value| !is_sample[value.index()] && !uses.outputs.contains(value)) {
        let only_places = |&user: &Value| match graph[user].op {
            Op::Gather(_) => is_sample[user.index()] && graph[user].inputs[0] != value,
            Op::Broadcast => is_position[user.index()] && is_shared_out(value, user),
            ref op if op.is_elementwise() => is_position[user.index()] || is_sample[user.index()],
            ref op => op.is_view() && is_position[user.index()],
        };
        is_position[value.index()] = uses.users[value.index()].iter().all(only_places);
    }
    is_position
}
