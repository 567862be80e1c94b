//! Stops inlining where computing an element again costs more than a kernel that stores it.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use ketch_ir::{Graph, Op, Value};

use super::refusal::{Attempt, Refusals};
use super::{Uses, enlarges, is_elementwise, sampling};

/// Bounds a kernel's text and its arguments.
const MOST_TERMS: usize = 128;
/// Bounds the recursion that writes it.
const MOST_DEPTH: usize = 128;
/// The cost above which a value with several readers is stored.
const MOST_SHARED: usize = 24;
/// The cost above which a value that a broadcast repeats many times is stored.
const MOST_REPEATED: usize = 6;
/// With this many elements in the broadcast, any arithmetic is worth a kernel.
const MANY_REPEATS: i64 = 1 << 21;
/// Index expressions can grow by a factor with each reshape.
const MOST_RESHAPES: usize = 4;

/// What inlining one element involves.
#[derive(Clone, Default)]
struct Tree {
    /// A digest for each load and operation, which those share that fused code does only once.
    terms: Vec<u64>,
    /// Loads and arithmetic, counted on every path.
    cost: usize,
    /// These two are along the worst path.
    depth: usize,
    reshapes: usize,
}

fn digest(parts: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    parts.hash(&mut hasher);
    hasher.finish()
}

impl Tree {
    fn load(value: Value) -> Self {
        Self { terms: vec![digest(value)], cost: 1, depth: 1, reshapes: 0 }
    }

    /// From its operands' trees.
    fn of(graph: &Graph, value: Value, trees: &[Self]) -> Self {
        let node = &graph[value];
        // Converting a byte is paid for by the smaller load.
        let is_free = node.op.is_view() || (node.op == Op::Cast && graph.dtype(node.inputs[0]).bytes() == 1);
        let mut tree = Self { terms: Vec::from_iter((!node.op.is_view()).then(|| digest(value))), ..Self::default() };
        for (position, operand) in node.inputs.iter().map(|input| &trees[input.index()]).enumerate() {
            // A term is done again wherever it is wanted at other coordinates.
            let coordinates = match &node.op {
                op if is_elementwise(op) => None,
                Op::Gather(_) if position > 0 => Some(digest((Op::Broadcast, &node.ty.shape))),
                op if op.is_view() => Some(digest((op, &node.ty.shape))),
                _ => Some(digest((value, position))),
            };
            tree.terms.extend(operand.terms.iter().map(|&term| coordinates.map_or(term, |at| digest((term, at)))));
            tree.cost += operand.cost;
            (tree.depth, tree.reshapes) = (tree.depth.max(operand.depth), tree.reshapes.max(operand.reshapes));
        }
        tree.terms.sort_unstable();
        tree.terms.dedup();
        Self {
            cost: (tree.cost + if node.op.is_unblocked_quantization() { 2 } else { usize::from(!is_free) })
                .min(MOST_TERMS),
            depth: tree.depth + 1,
            reshapes: tree.reshapes + usize::from(node.op == Op::Reshape),
            ..tree
        }
    }
}

/// Marks more values as stored. Returns them, and the cost of reading an element of each value.
pub(super) fn limit(
    graph: &Graph,
    uses: &Uses,
    owners: &HashMap<Value, Value>,
    stored: &mut [bool],
    refusals: &mut Refusals,
) -> (Vec<Value>, Vec<usize>) {
    let (mut kept, is_position) = (Vec::new(), sampling::positions(graph, uses));
    let mut trees: Vec<Tree> = Vec::with_capacity(graph.len());
    for value in graph.values() {
        let node = &graph[value];
        if stored[value.index()] || owners.contains_key(&value) || node.inputs.is_empty() {
            let is_literal = graph.as_constant(value).is_some_and(|tensor| tensor.len() == 1);
            trees.push(if is_literal { Tree::default() } else { Tree::load(value) });
            continue;
        }
        let tree = Tree::of(graph, value, &trees);
        for input in node.inputs.iter().filter(|input| uses.users[input.index()].last() == Some(&value)) {
            trees[input.index()].terms = Vec::new();
        }
        let users = &uses.users[value.index()];
        let count = |value: Value| graph.shape(value).count().hint();
        let repeats =
            users.iter().filter(|&&user| graph[user].op == Op::Broadcast).map(|&user| count(user)).max().unwrap_or(0);
        let is_repeated = repeats / 8 >= count(value);
        let reason = if tree.terms.len() > MOST_TERMS {
            Some(format!("it would bring more than {MOST_TERMS} nodes with it"))
        } else if tree.depth > MOST_DEPTH {
            Some(format!("it ends a chain of more than {MOST_DEPTH} nodes"))
        } else if tree.reshapes > MOST_RESHAPES {
            Some(format!("it comes through more than {MOST_RESHAPES} reshapes"))
        } else if is_position[value.index()] {
            None
        } else if users.len() > 1 && tree.cost > MOST_SHARED {
            Some(format!("each of its {} readers would do {} loads and operations", users.len(), tree.cost))
        } else if tree.cost > MOST_REPEATED
            && users.iter().any(|&user| enlarges(graph, user, value) && count(user) >= MANY_REPEATS)
        {
            Some(format!("a gather would repeat its {} loads and operations many times", tree.cost))
        } else if is_repeated && tree.cost > if repeats < MANY_REPEATS { MOST_REPEATED } else { 1 } {
            Some(format!("a broadcast would repeat its {} loads and operations for {repeats} elements", tree.cost))
        } else {
            None
        };
        let keep = uses.outputs.contains(&value) || reason.is_some();
        if let Some(reason) = reason.filter(|_| !uses.outputs.contains(&value)) {
            refusals.add(value, Attempt::Inlining, reason);
        }
        if keep {
            stored[value.index()] = true;
            kept.push(value);
        }
        trees.push(if keep { Tree::load(value) } else { tree });
    }
    (kept, trees.iter().map(|tree| tree.cost).collect())
}
