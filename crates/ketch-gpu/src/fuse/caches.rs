//! Finds the KV caches that attention's own kernel can append to, where a model takes one step at a time.
//!
//! That spares a kernel in each layer, and a cache that is copied is read once and not twice.

use std::collections::HashMap;

use ketch_ir::{Graph, Op, Value};

use super::horizontal::appended_axis;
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

impl Cache {
    fn of(graph: &Graph, uses: &Uses, operand: Value) -> Option<Self> {
        let is_present = |&value: &Value| {
            let node = &graph[value];
            let gains_a_step = match (&node.op, &node.inputs[..]) {
                (Op::Concat(STEP_AXIS), &[past, step]) => {
                    matches!(graph[past].op, Op::Input(_)) && graph.shape(step)[STEP_AXIS] == 1
                }
                (_, &[_, _, place]) => {
                    appended_axis(graph, value) == Some(STEP_AXIS)
                        && graph.shape(place).last().is_none_or(|size| *size == 1)
                }
                _ => false,
            };
            gains_a_step && uses.outputs.contains(&value) && uses.users[value.index()].len() == 1
        };
        let is_function = is_elementwise(&graph[operand].op) && uses.has_one(operand);
        let inputs = graph[operand].inputs.iter().copied().filter(|_| is_function);
        let present = [operand].into_iter().chain(inputs).find(is_present)?;
        (graph.dtype(present) == graph.dtype(operand)).then_some(Self { present, operand })
    }

    /// Whether both steps go to the same row.
    fn keeps_pace_with(self, other: Self, graph: &Graph) -> bool {
        let [own, other] = [self, other].map(|cache| &graph[cache.present]);
        own.op == other.op && own.inputs.get(2) == other.inputs.get(2)
    }
}

impl Caches {
    /// Takes the groups of their scatters away.
    pub(super) fn find(graph: &Graph, uses: &Uses, groups: &mut Vec<Group>) -> Self {
        let anchors: HashMap<_, _> = groups
            .iter()
            .flat_map(|group| group.anchors(graph).into_iter().map(move |anchor| (anchor, group)))
            .collect();
        let mut caches = Self::default();
        for (attention, node) in groups.iter().map(|group| (group.root, &graph[group.root])) {
            if !matches!(node.op, Op::Attention { .. }) || !takes_few_queries(graph, &node.inputs) {
                continue;
            }
            let [Some(keys), Some(values)] = [1, 2].map(|position| Cache::of(graph, uses, node.inputs[position]))
            else {
                continue;
            };
            let presents = [keys.present, values.present];
            let has_no_others = |group: &&Group| group.members().all(|member| presents.contains(&member));
            if keys.keeps_pace_with(values, graph)
                && presents.iter().all(|present| anchors.get(present).is_none_or(has_no_others))
            {
                caches.0.insert(attention, [keys, values]);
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
