//! Finds the KV caches that attention's own kernel can append to, where a model takes one step at a time.
//!
//! That spares a kernel in each layer, and a cache that is copied is read once and not twice.

use std::collections::HashMap;

use ketch_ir::{Graph, Op, Value};

use super::horizontal::appended_axis;
use super::refusal::{Attempt, Refusals};
use super::{Group, Uses, is_elementwise};
use crate::cost::simt_attention::takes_few_queries;

/// The axis of a cache along which its steps lie.
pub const STEP_AXIS: usize = 2;

/// Keys or values that gain a step.
#[derive(Clone, Copy)]
pub struct Cache {
    /// An output: a scatter of the step into the past, or a concatenation of the two.
    pub present: Value,
    /// What attention reads. It is that, or an elementwise function of it, such as a scaled copy.
    pub operand: Value,
}

/// The keys and the values, under their attention.
#[derive(Default)]
pub struct Caches(HashMap<Value, [Cache; 2]>);

fn gains_a_step(graph: &Graph, value: Value) -> bool {
    match (&graph[value].op, &graph[value].inputs[..]) {
        (Op::Concat(STEP_AXIS), &[past, step]) => {
            matches!(graph[past].op, Op::Input(_)) && graph.shape(step)[STEP_AXIS] == 1
        }
        (_, &[_, _, place]) => {
            appended_axis(graph, value) == Some(STEP_AXIS) && graph.shape(place).last().is_none_or(|size| *size == 1)
        }
        _ => false,
    }
}

impl Cache {
    fn of(graph: &Graph, operand: Value) -> Option<Self> {
        let inputs = graph[operand].inputs.iter().copied().filter(|_| is_elementwise(&graph[operand].op));
        let present = [operand].into_iter().chain(inputs).find(|&value| gains_a_step(graph, value))?;
        (graph.dtype(present) == graph.dtype(operand)).then_some(Self { present, operand })
    }

    /// Why attention cannot store this cache beside the other, if it cannot. `own` is any group that would store it otherwise.
    fn fault(self, other: Self, own: Option<&Group>, graph: &Graph, uses: &Uses) -> Option<&'static str> {
        let Self { present, operand } = self;
        let [node, other_node] = [present, other.present].map(|value| &graph[value]);
        if !uses.outputs.contains(&present) {
            Some("it is not an output")
        } else if uses.users[present.index()].len() > 1 || (operand != present && !uses.has_one(operand)) {
            Some("it has other readers")
        } else if node.op != other_node.op || node.inputs.get(2) != other_node.inputs.get(2) {
            Some("the keys' step and the values' may go to different rows")
        } else if own.is_some_and(|group| group.members().any(|member| ![present, other.present].contains(&member))) {
            Some("its own kernel appends to a third cache")
        } else {
            None
        }
    }
}

impl Caches {
    /// Takes the groups of their scatters away.
    pub(super) fn find(graph: &Graph, uses: &Uses, groups: &mut Vec<Group>, refusals: &mut Refusals) -> Self {
        let of_member: HashMap<_, _> =
            groups.iter().flat_map(|group| group.members().map(move |member| (member, group))).collect();
        let mut caches = Self::default();
        for (attention, node) in groups.iter().map(|group| (group.root, &graph[group.root])) {
            if !matches!(node.op, Op::Attention { .. }) || !takes_few_queries(graph, &node.inputs) {
                continue;
            }
            let [Some(keys), Some(values)] = [1, 2].map(|position| Cache::of(graph, node.inputs[position])) else {
                continue;
            };
            let fault = |(cache, other): (Cache, Cache)| {
                Some((cache.present, cache.fault(other, of_member.get(&cache.present).copied(), graph, uses)?))
            };
            match [(keys, values), (values, keys)].into_iter().find_map(fault) {
                Some((cache, reason)) => refusals.add(cache, Attempt::Appending(attention), reason.to_owned()),
                None => _ = caches.0.insert(attention, [keys, values]),
            }
        }
        let taken: HashMap<_, _> = caches.owners().collect();
        groups.retain(|group| !taken.contains_key(&group.root));
        caches
    }

    /// If this attention appends to its keys and values.
    pub fn of(&self, attention: Value) -> Option<[Cache; 2]> {
        self.0.get(&attention).copied()
    }

    /// Each node of a cache, with the attention whose kernel computes it.
    pub(super) fn owners(&self) -> impl Iterator<Item = (Value, Value)> {
        let each = self.0.iter().flat_map(|(&attention, both)| both.map(|cache| (cache, attention)));
        each.flat_map(|(cache, attention)| [(cache.present, attention), (cache.operand, attention)])
    }
}
