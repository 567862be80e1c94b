//! Decides which values get memory, and so which nodes share a kernel.
//!
//! An *anchor* is a node that needs a kernel of its own kind: a GEMM, a reduction and so on. The elementwise
//! nodes that follow one are its *epilogue*, applied before anything is stored. Every other node is *inlined*:
//! each kernel that needs one of its elements computes it on the spot, unless that would cost too much.

mod bounds;
pub mod caches;
mod concat;
mod epilogue;
pub mod folded_norms;
pub mod horizontal;
mod inline;
pub mod layout;
pub mod mlps;
mod pairs;
pub mod precision;
mod range_ends;
mod refusal;
mod sampling;
mod text;

use std::collections::{HashMap, HashSet};

use ketch_ir::{Dim, Graph, Op, Value};

use self::caches::Caches;
use self::folded_norms::{FoldedNorms, Folding};
use self::mlps::Mlps;
use self::precision::Numerics;
use self::range_ends::RangeEnds;
use self::refusal::Refusals;
pub use self::text::FusionText;
use crate::settings::{Libraries, Settings};

/// The nodes that one kernel computes once for each element.
#[derive(Clone, Debug)]
pub struct Group {
    /// The anchor, or else the one stored value.
    pub root: Value,
    /// The nodes applied to the anchor's result, in order. Its [siblings](horizontal) are among them.
    pub epilogue: Vec<Value>,
}

impl Group {
    /// The root and the epilogue.
    pub fn members(&self) -> impl Iterator<Item = Value> + Clone {
        [self.root].into_iter().chain(self.epilogue.iter().copied())
    }

    /// The root and its siblings, if it is an anchor.
    pub fn anchors(&self, graph: &Graph) -> Vec<Value> {
        self.members().filter(|&member| is_anchor(&graph[member].op)).collect()
    }
}

/// A value that lies in another's memory.
#[derive(Clone, Debug)]
pub struct Enclosure {
    /// A concatenation, reshape or transpose of the value.
    pub parent: Value,
    /// In a concatenation, where the value starts along the axis.
    pub start: Dim,
}

/// The result of fusion.
pub struct Fusion {
    /// One for each kernel, in an order in which they can run.
    pub groups: Vec<Group>,
    /// For each value, by index, whether it is in memory. Constants are not counted.
    pub stored: Vec<bool>,
    /// The values that have no buffer of their own.
    pub enclosures: HashMap<Value, Enclosure>,
    /// For each value, by index, the loads and arithmetic that reading one element takes.
    pub costs: Vec<usize>,
    /// How each value is computed, and the type that it has if it is stored.
    pub numerics: Numerics,
    /// The norms that are in no group.
    pub folded_norms: FoldedNorms,
    /// The GEMMs that the kernel of the next one does.
    pub mlps: Mlps,
    /// The KV caches that attention's kernel appends to.
    pub caches: Caches,
    /// The reductions that their operands' kernels do.
    pub range_ends: RangeEnds,
    /// For each value with a buffer of its own, the root of the last group that reads any of it.
    last_readers: HashMap<Value, Value>,
    /// The fusions that did not fire.
    refusals: Refusals,
}

/// Who reads each value.
struct Uses {
    users: Vec<Vec<Value>>,
    outputs: HashSet<Value>,
}

impl Uses {
    fn has_one(&self, value: Value) -> bool {
        self.users[value.index()].len() == 1 && !self.outputs.contains(&value)
    }
}

/// Whether each result depends only on the operands at its position. Legalization gives quantisation that form.
pub fn is_elementwise(op: &Op) -> bool {
    op.is_elementwise() || op.is_unblocked_quantization()
}

/// Whether the node needs a kernel of its own kind.
pub fn is_anchor(op: &Op) -> bool {
    let is_leaf = matches!(op, Op::Input(_) | Op::Constant(_) | Op::Iota | Op::Size(_));
    !(is_leaf || is_elementwise(op) || op.is_view() || matches!(op, Op::Pad { .. } | Op::Concat(_) | Op::Gather(_)))
}

/// Whether the node is made of GEMMs, which tensor cores can do.
pub fn is_gemm(op: &Op) -> bool {
    matches!(op, Op::MatMul | Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Attention { .. })
}

/// Whether the node's elements are its operand's, each exactly once.
fn is_rearrangement(op: &Op) -> bool {
    matches!(op, Op::Reshape | Op::Transpose(_))
}

/// Whether the node gathers several times as many elements as this operand has: the data of a steep upsampling, or
/// the indices of a table's rows.
fn enlarges(graph: &Graph, gather: Value, operand: Value) -> bool {
    let count = |value: Value| graph.shape(value).count().hint();
    matches!(graph[gather].op, Op::Gather(_)) && count(gather) >= 4 * count(operand)
}

/// Fuses a graph that has no dead nodes, and whose outputs are distinct computed values.
pub fn fuse(graph: &Graph, settings: &Settings) -> Fusion {
    let uses = Uses { users: graph.users(), outputs: graph.outputs().iter().map(|output| output.1).collect() };
    let mut refusals = Refusals::default();
    let has_own_kernels = settings.libraries != Libraries::Always;
    let mut groups = epilogue::grow(graph, &uses, has_own_kernels, &mut refusals);
    let mut range_ends = RangeEnds::default();
    if has_own_kernels {
        range_ends = RangeEnds::find(graph, &uses, &owners_of(&groups), &mut groups, &mut refusals);
    }
    let numerics = Numerics::choose(graph, &uses.users, settings);
    let mut mlps = Mlps::default();
    if has_own_kernels {
        mlps = Mlps::find(graph, (&uses, &numerics, settings), &mut groups, &mut refusals);
    }
    let caches = Caches::find(graph, &uses, &mut groups, &mut refusals);
    let all_owners =
        |groups: &[Group]| owners_of(groups).into_iter().chain(mlps.owners()).chain(caches.owners()).collect();
    let mut owners = all_owners(&groups);
    let enclosures = concat::enclose(graph, &uses, &owners, &numerics.exactness, &mut refusals);
    let mut folded_norms = FoldedNorms::default();
    if settings.folds_norms() {
        let folding = Folding {
            graph,
            uses: &uses,
            owners: &owners,
            numerics: &numerics,
            enclosures: &enclosures,
            mlps: &mlps,
            settings,
        };
        folded_norms = folding.fold(&mut groups, &mut refusals);
        owners = all_owners(&groups);
    }

    let mut stored = vec![false; graph.len()];
    for (&member, root) in &owners {
        let escapes = uses.users[member.index()].iter().any(|user| owners.get(user) != Some(root));
        stored[member.index()] = escapes || uses.outputs.contains(&member);
    }
    let given = enclosures.values().map(|enclosure| enclosure.parent).chain(graph.inputs().iter().map(|input| input.1));
    given.for_each(|value| stored[value.index()] = true);

    let (kept, costs) = inline::limit(graph, &uses, &owners, &mut stored, &mut refusals);
    refusals.0.sort_by_key(|refusal| refusal.value);
    groups.extend(kept.into_iter().map(|root| Group { root, epilogue: Vec::new() }));
    let mut fusion = Fusion {
        groups: Vec::new(),
        stored,
        enclosures,
        costs,
        numerics,
        folded_norms,
        mlps,
        caches,
        range_ends,
        last_readers: HashMap::new(),
        refusals,
    };
    fusion.groups = in_running_order(graph, &fusion, groups);
    let reads = fusion
        .groups
        .iter()
        .flat_map(|group| fusion.operands(graph, group).1.into_iter().map(|read| (read, group.root)));
    fusion.last_readers = reads.map(|(read, root)| (fusion.outermost(read), root)).collect();
    fusion
}

/// The root of each member's group.
fn owners_of(groups: &[Group]) -> HashMap<Value, Value> {
    groups.iter().flat_map(|group| group.members().map(|member| (member, group.root))).collect()
}

impl Fusion {
    /// The nodes outside a group that its kernel inlines, and then the stored values that it reads.
    pub fn operands(&self, graph: &Graph, group: &Group) -> (Vec<Value>, Vec<Value>) {
        let mut seen: HashSet<_> = group.members().collect();
        let mut pending: Vec<_> = group.members().collect();
        let (mut inlined, mut read) = (Vec::new(), Vec::new());
        let is_appended = |value| self.caches.of(group.root).iter().flatten().any(|cache| cache.present == value);
        while let Some(value) = pending.pop() {
            for &input in graph[value].inputs.iter().filter(|&&input| seen.insert(input)) {
                if self.stored[input.index()] && !is_appended(input) {
                    read.push(input);
                } else {
                    inlined.push(input);
                    pending.push(input);
                }
            }
        }
        (inlined, read)
    }

    /// Whether a group has work that only Ketch's own kernels can do.
    pub fn needs_own_kernel(&self, graph: &Graph, group: &Group) -> bool {
        self.folded_norms.involve(group)
            || self.mlps.hidden_layer(group.root).is_some()
            || group.paired_columns(graph).is_some()
            || group.members().any(|member| self.range_ends.pair_of(member).is_some())
    }

    /// Whether a value is a view of memory that no kernel reads after this group's.
    pub fn dies_in(&self, graph: &Graph, mut value: Value, group: &Group) -> bool {
        while graph[value].op.is_view() && !self.stored[value.index()] {
            value = graph[value].inputs[0];
        }
        self.last_readers.get(&self.outermost(value)) == Some(&group.root)
    }

    /// The value whose buffer this one lies in.
    pub fn outermost(&self, mut value: Value) -> Value {
        while let Some(enclosure) = self.enclosures.get(&value) {
            value = enclosure.parent;
        }
        value
    }
}

/// Keeps to the model's order, except that a group waits for all that its epilogue reads.
fn in_running_order(graph: &Graph, fusion: &Fusion, mut groups: Vec<Group>) -> Vec<Group> {
    groups.sort_by_key(|group| group.root);
    let producers: HashMap<_, _> =
        groups.iter().flat_map(|group| group.members().map(move |member| (member, group))).collect();
    let (mut ordered, mut seen) = (Vec::new(), HashSet::new());
    let mut pending: Vec<_> = groups.iter().rev().map(|group| (group.root, false)).collect();
    while let Some((value, ready)) = pending.pop() {
        match producers.get(&value) {
            Some(&group) if ready => ordered.push(group.clone()),
            Some(&group) if seen.insert(group.root) => {
                pending.push((group.root, true));
                pending.extend(fusion.operands(graph, group).1.into_iter().map(|read| (read, false)));
            }
            // Stored with no kernel: an input, or made of the values that it encloses.
            None if seen.insert(value) => pending.extend(graph[value].inputs.iter().map(|&part| (part, false))),
            _ => {}
        }
    }
    ordered
}
