//! Finds the norms that need no kernel, since the GEMMs on either side do their work. The first may be a depthwise convolution.
//! `gemm/row_norm.cuh` says how.
//!
//! The first GEMM that multiplies such a norm also stores its rows' statistics, if a later epilogue wants its elements.

use std::collections::{HashMap, HashSet};

use ketch_ir::{Graph, Op, Value};
use ketch_opt::Matching;

use super::mlps::Mlps;
use super::precision::{Multiplication, Numerics};
use super::refusal::{Attempt, Refusals};
use super::{Enclosure, Group, Uses};
use crate::codes::Codes;
use crate::cost::depthwise::DepthwiseProblem;
use crate::gemm_shape::GemmShape;
use crate::norm_gains::{has_centered_columns, has_foldable_rows, keeps_rows};
use crate::settings::Settings;

/// Few enough that no later limit on inlining stores one of them.
const MOST_NODES_TO_READER: usize = 4;
/// How far back from a reader the first GEMM is looked for.
const MOST_ANCESTORS: usize = 512;

/// Those of one graph.
#[derive(Default)]
pub struct FoldedNorms {
    /// The operands of the norms.
    rows: HashSet<Value>,
    /// For each GEMM whose A is a view of one, that norm.
    multiplied: HashMap<Value, Value>,
    /// For each norm that an epilogue reads, the GEMM that stores its statistics.
    sharers: HashMap<Value, Value>,
}

impl FoldedNorms {
    /// The member of a group whose moments it must store.
    pub fn measured_in(&self, group: &Group) -> Option<Value> {
        group.members().find(|member| self.rows.contains(member))
    }

    /// The norm that a GEMM multiplies.
    pub fn multiplied_by(&self, gemm: Value) -> Option<Value> {
        self.multiplied.get(&gemm).copied()
    }

    /// Whether this GEMM stores the norm's statistics.
    pub fn shares_statistics(&self, norm: Value, gemm: Value) -> bool {
        self.sharers.get(&norm) == Some(&gemm)
    }

    /// Whether only Ketch's own kernel can do a group.
    pub fn involve(&self, group: &Group) -> bool {
        self.measured_in(group).is_some() || self.multiplied.contains_key(&group.root)
    }
}

/// All that has been decided before.
pub(super) struct Folding<'a> {
    pub graph: &'a Graph,
    pub uses: &'a Uses,
    /// The root of each member's group.
    pub owners: &'a HashMap<Value, Value>,
    pub numerics: &'a Numerics,
    pub enclosures: &'a HashMap<Value, Enclosure>,
    pub mlps: &'a Mlps,
    pub settings: &'a Settings,
}

/// The roots of the groups that read a norm.
#[derive(Default)]
struct Readers {
    gemms: Vec<Value>,
    epilogues: Vec<Value>,
}

impl Folding<'_> {
    /// Takes the groups of those norms away, which leaves their members to be inlined.
    pub fn fold(&self, groups: &mut Vec<Group>, refusals: &mut Refusals) -> FoldedNorms {
        let (mut folded, mut measured) = (FoldedNorms::default(), HashMap::new());
        groups.retain(|&Group { root: norm, .. }| {
            if !has_foldable_rows(self.graph, norm)
                || self.numerics.storage_type(self.graph[norm].inputs[0]).bytes() != 2
            {
                return true;
            }
            let rows = self.graph[norm].inputs[0];
            let outcome = self.producer(rows).and_then(|producer| match measured.get(&producer) {
                Some(&other) if other != rows => Err(format!("{producer} has the moments of {other} to keep")),
                _ => Ok((producer, self.readers(norm)?)),
            });
            let Ok((producer, readers)) = outcome.map_err(|reason| refusals.add(norm, Attempt::Folding, reason)) else {
                return true;
            };
            measured.insert(producer, rows);
            folded.rows.insert(rows);
            folded.multiplied.extend(readers.gemms.iter().map(|&gemm| (gemm, norm)));
            folded.sharers.extend(readers.epilogues.first().map(|_| (norm, readers.gemms[0])));
            false
        });
        folded
    }

    /// Whether tensor cores multiply it in the type that these rows have, a tile at a time.
    fn suits(&self, gemm: Value, rows: Value) -> bool {
        let (node, stored) = (&self.graph[gemm], self.numerics.storage_type(rows));
        node.op == Op::MatMul
            && !GemmShape::of(self.graph, gemm).is_thin()
            && Codes::of(self.graph, gemm).is_none()
            && self.mlps.hidden_layer(gemm).is_none()
            && self.graph.shape(node.inputs[1]).len() == 2
            && self.numerics.multiplication(gemm) == Multiplication::TensorCores([stored; 2])
    }

    /// Whether the node is a depthwise convolution whose kernel can store moments.
    fn measures_channels(&self, conv: Value) -> bool {
        let node = &self.graph[conv];
        let problem = || DepthwiseProblem::of(self.graph, conv, self.numerics.storage_type(node.inputs[0]), true);
        matches!(node.op, Op::Conv { .. })
            && GemmShape::of(self.graph, conv).is_thin()
            && problem().is_some_and(|problem| !problem.tiles(self.settings).is_empty())
    }

    /// The GEMM or depthwise convolution whose rows these are.
    fn producer(&self, rows: Value) -> Result<Value, String> {
        let root =
            self.owners.get(&rows).copied().filter(|&root| self.suits(root, rows) || self.measures_channels(root));
        let root = root.ok_or_else(|| {
            format!("{rows} is not in the epilogue of a GEMM on tensor cores or a depthwise convolution")
        })?;
        let operand = |&member: &Value| {
            self.graph[member].inputs.iter().copied().find(|input| self.owners.get(input) == Some(&root))
        };
        let last_axis = |value: Value| self.graph.shape(value).len() - 1;
        let in_operand = |axis: usize, member: Value| match &self.graph[member].op {
            Op::Transpose(order) => Some(order[axis]),
            op if !op.is_view() => Some(axis),
            _ => (axis == last_axis(member) && keeps_rows(self.graph, member))
                .then(|| last_axis(self.graph[member].inputs[0])),
        };
        let axis = std::iter::successors(Some(rows), operand).try_fold(last_axis(rows), in_operand);
        if axis != self.graph.channel_axis(root) {
            Err(format!("the rows of {rows} are not those of {root}"))
        } else if self.uses.outputs.contains(&rows) || self.enclosures.contains_key(&rows) {
            Err(format!("{rows} has no 16-bit buffer of its own"))
        } else {
            Ok(root)
        }
    }

    fn readers(&self, norm: Value) -> Result<Readers, String> {
        let (graph, mut readers) = (self.graph, Readers::default());
        // Each with the nodes that lead to it, and whether those are views that keep the rows.
        let mut pending = vec![(norm, 0, true)];
        while let Some((value, nodes, is_plain)) = pending.pop() {
            if self.uses.outputs.contains(&value) || nodes > MOST_NODES_TO_READER {
                return Err(format!("{value} would have to be stored"));
            }
            for &user in &self.uses.users[value.index()] {
                let node = &graph[user];
                let is_constant = |&input: &Value| {
                    graph[input].op == Op::Broadcast && graph.as_constant(graph[input].inputs[0]).is_some()
                };
                let is_affine = matches!(node.op, Op::Binary(_)) && is_constant(&node.inputs[1]);
                match self.owners.get(&user).copied().filter(|&root| root != norm) {
                    Some(gemm) if gemm == user && is_plain && self.may_multiply(gemm, value, norm) => {
                        readers.gemms.push(gemm)
                    }
                    Some(root) if root != user => readers.epilogues.push(root),
                    None if is_affine || keeps_rows(graph, user) => {
                        pending.push((user, nodes + 1, is_plain && !is_affine))
                    }
                    _ => return Err(format!("{user} would have to compute it again")),
                }
            }
        }
        readers.gemms.sort();
        let &first = readers.gemms.first().ok_or("no GEMM multiplies it")?;
        let is_too_soon = |root: &&Value| readers.gemms.contains(root) || !self.follows(**root, first);
        match readers.epilogues.iter().find(is_too_soon) {
            Some(root) => Err(format!("{root} needs its statistics before {first} has stored them")),
            None if !readers.epilogues.is_empty()
                && graph.shape(graph[first].inputs[0]).count() != graph.shape(norm).count() =>
            {
                Err(format!("{first} has only some of its rows"))
            }
            None => Ok(readers),
        }
    }

    fn may_multiply(&self, gemm: Value, operand: Value, norm: Value) -> bool {
        let (graph, inputs) = (self.graph, &self.graph[gemm].inputs);
        let centers = matches!(graph[norm].op, Op::Normalize { center: true, .. });
        self.suits(gemm, graph[norm].inputs[0])
            && inputs[0] == operand
            && graph.as_constant(inputs[1]).is_some_and(|weights| !centers || has_centered_columns(weights))
    }

    /// Whether a value can be seen to be computed from an earlier one.
    fn follows(&self, later: Value, earlier: Value) -> bool {
        let (mut pending, mut seen) = (vec![later], HashSet::new());
        while let Some(value) = pending.pop().filter(|_| seen.len() < MOST_ANCESTORS) {
            pending.extend(self.graph[value].inputs.iter().filter(|&&input| input >= earlier && seen.insert(input)));
        }
        seen.contains(&earlier)
    }
}
