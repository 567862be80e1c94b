//! Finds the ends of a tensor's range that need no reduction, since the kernel that stores the tensor can find them.
//!
//! Dynamic quantisation takes the least and the greatest of all elements and zero. `range_ends.cuh` has the method.

use std::collections::{HashMap, HashSet};

use ketch_ir::{Binary, DType, Graph, Op, Reduce, Value};

use super::refusal::{Attempt, Refusals};
use super::{Group, Uses, is_gemm, is_rearrangement};

/// Those of one graph.
#[derive(Default)]
pub struct RangeEnds {
    /// For each value that is measured, the position of its pair of ends among all of them.
    pairs: HashMap<Value, usize>,
    /// For each reduction that gives an end, the value that it measures.
    measured: HashMap<Value, Value>,
}

impl RangeEnds {
    /// Takes the reductions' groups away, which leaves their members to be inlined. That of a tensor's last end stays, since
    /// its epilogue works out the scale once for all readers.
    pub(super) fn find(
        graph: &Graph,
        uses: &Uses,
        owners: &HashMap<Value, Value>,
        groups: &mut Vec<Group>,
        refusals: &mut Refusals,
    ) -> Self {
        let (mut ends, mut needless, mut by_producer) = (Self::default(), HashSet::new(), HashMap::new());
        let mut last_ends = HashMap::new();
        for end in groups.iter().map(|group| group.root).filter(|&root| is_range_end(graph, uses, root)) {
            let (stages, value) = stages_and_operand(graph, uses, owners, end);
            let refusal = match owners.get(&value).filter(|&&root| can_measure(&graph[root].op)) {
                None => format!("{value} is not in the epilogue of a GEMM, a norm, a softmax or a pool"),
                Some(root) if *by_producer.entry(root).or_insert(value) != value => {
                    format!("{root} has the range of another value to find")
                }
                Some(_) => {
                    let next = ends.pairs.len();
                    ends.pairs.entry(value).or_insert(next);
                    ends.measured.insert(end, value);
                    needless.extend(stages.into_iter().chain(last_ends.insert(value, end)));
                    continue;
                }
            };
            refusals.add(end, Attempt::Measuring, refusal);
        }
        groups.retain(|group| !needless.contains(&group.root));
        ends
    }

    /// How many values are measured.
    pub fn count(&self) -> usize {
        self.pairs.len()
    }

    /// The position of a value's pair, if it is measured.
    pub fn pair_of(&self, value: Value) -> Option<usize> {
        self.pairs.get(&value).copied()
    }

    /// The position of the pair that has a reduction's result, if another kernel finds that.
    pub fn pair_with(&self, reduction: Value) -> Option<usize> {
        self.pair_of(*self.measured.get(&reduction)?)
    }
}

/// Whether the node's kernels give a thread enough elements to pay for its atomics.
fn can_measure(op: &Op) -> bool {
    is_gemm(op) || matches!(op, Op::Normalize { .. } | Op::Softmax { .. } | Op::Pool(..))
}

/// Whether the value is an extreme of a whole tensor, and only its extreme with zero is used.
fn is_range_end(graph: &Graph, uses: &Uses, value: Value) -> bool {
    let with_zero = match graph[value].op {
        Op::Reduce(Reduce::Min, _) => Op::Binary(Binary::Min),
        Op::Reduce(Reduce::Max, _) => Op::Binary(Binary::Max),
        _ => return false,
    };
    let only_user = |&value: &Value| uses.has_one(value).then(|| uses.users[value.index()][0]);
    let user = std::iter::successors(only_user(&value), only_user).find(|&user| !is_rearrangement(&graph[user].op));
    let is_zero = |&operand: &Value| graph.as_constant(operand).is_some_and(|tensor| tensor.bytes() == [0; 4]);
    graph.dtype(value) == DType::F32
        && graph.shape(value).count().as_fixed() == Some(1)
        && user.is_some_and(|user| graph[user].op == with_zero && graph[user].inputs.iter().any(is_zero))
}

/// The earlier reductions that legalization has split off one, and the value whose elements they take.
fn stages_and_operand(graph: &Graph, uses: &Uses, owners: &HashMap<Value, Value>, end: Value) -> (Vec<Value>, Value) {
    let (mut stages, mut value) = (Vec::new(), graph[end].inputs[0]);
    let is_stage = |value: Value| match (&graph[value].op, &graph[end].op) {
        (Op::Reduce(own, _), Op::Reduce(last, _)) => own == last && uses.has_one(value),
        _ => false,
    };
    while is_stage(value) {
        stages.push(value);
        value = graph[value].inputs[0];
    }
    while is_rearrangement(&graph[value].op) && !owners.contains_key(&value) {
        value = graph[value].inputs[0];
    }
    (stages, value)
}
