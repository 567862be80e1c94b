//! Makes a step for each group of fused nodes: its kernel, its grid and the memory that it touches.

pub mod attention;
mod custom;
mod depthwise;
mod elementwise;
pub mod gemm;
mod kv_append;
mod large_norm;
mod library;
mod mlp;
mod nms;
mod normalize;
mod range_check;
mod recurrent;
mod reduce;
mod scan;
mod scatter;
mod sort;
mod team;

use std::collections::{HashMap, HashSet};

use ketch_ir::{DType, Dim, Graph, Op, Shape, Value};

use self::elementwise::Target;
use crate::LowerError;
use crate::emit::KernelBuilder;
use crate::fuse::layout::axis_order;
use crate::fuse::{Fusion, Group, is_anchor};
use crate::index::Index;
use crate::memory::{MemoryMap, Place};
use crate::plan::{Choices, Cost, Region, Step, Work};
use crate::settings::Settings;

/// Alternatives over all kinds of step. Compiling them is most of the minute that a tuning may take on 16 cores.
const MOST_ALTERNATIVES: usize = 600;
/// Alternatives for each kind of step, however many kinds there are.
const FEWEST_ALTERNATIVES: usize = 6;
/// The share of L2 that can hold weights from one run to the next, beside code and activations.
const L2_FOR_WEIGHTS: f64 = 0.7;

type Result<T> = std::result::Result<T, LowerError>;

/// Makes the plan that the cost models expect to be quickest, and for each step up to `alternatives` other ways to do
/// the same, the most promising first.
pub fn generate(graph: &Graph, fusion: &Fusion, settings: &Settings, alternatives: usize) -> Result<Choices> {
    let memory = MemoryMap::new(graph, fusion, *settings);
    let wanted =
        1 + alternatives.min((MOST_ALTERNATIVES / kinds_of_group(graph, &fusion.groups)).max(FEWEST_ALTERNATIVES));
    let (choices, copies, summaries) = Default::default();
    let mut codegen = Codegen { graph, memory, wanted, choices, copies, summaries };
    codegen.clear_range_ends();
    for group in &fusion.groups {
        codegen.memory.watches.begin_group(codegen.choices.len());
        if codegen.call_library(group) {
            continue;
        }
        let mut choices = codegen.group(group)?;
        choices.extend(codegen.library_alternatives(group));
        codegen.push(group, choices);
    }
    codegen.check_ranges_last();
    let (mut plan, dtypes) = codegen.memory.finish();
    plan.multiprocessors = settings.multiprocessors();
    let mut alternatives = codegen.choices;
    plan.steps = alternatives.iter_mut().map(|choices| choices.remove(0)).collect();
    plan.streams_weights = plan.weight_bytes_read() as f64 > L2_FOR_WEIGHTS * settings.gpu.size.l2_bytes as f64;
    Ok(Choices { plan, alternatives, dtypes, is_float32: is_float32(graph, settings) })
}

/// Whether nothing in the plan is rounded to 16 bits.
fn is_float32(graph: &Graph, settings: &Settings) -> bool {
    let is_half = |value| matches!(graph.dtype(value), DType::F16 | DType::Bf16);
    settings.precision.narrow_type().is_none() && !graph.values().any(is_half)
}

/// At least one, and about as many as there will be distinct kernels.
fn kinds_of_group(graph: &Graph, groups: &[Group]) -> usize {
    let kind = |group: &Group| {
        let node = &graph[group.root];
        (
            &node.op,
            &node.ty,
            node.inputs.iter().map(|&input| &graph[input].ty).collect::<Vec<_>>(),
            group.epilogue.len(),
        )
    };
    groups.iter().map(kind).collect::<HashSet<_>>().len().max(1)
}

struct Codegen<'g> {
    graph: &'g Graph,
    memory: MemoryMap<'g>,
    /// How many ways of doing each step to make, where there are several.
    wanted: usize,
    /// For each step so far, one or more ways to do it.
    choices: Vec<Vec<Step>>,
    /// The copies that have been materialized, by their type and innermost axis.
    copies: HashMap<(Value, DType, usize), Place>,
    /// The summaries that have been made of attention's masks, with any bits.
    summaries: HashMap<&'g [Value], (Region, Option<Region>)>,
}

impl<'g> Codegen<'g> {
    /// Ways to do the group's last step, or none if it needs no more. Earlier steps are pushed on the way.
    fn group(&mut self, group: &Group) -> Result<Vec<Step>> {
        let node = &self.graph[group.root];
        Ok(match &node.op {
            _ if let Some(hidden) = self.memory.fusion.mlps.hidden_layer(group.root) => self.mlp(hidden, group)?,
            Op::MatMul | Op::Conv { .. } | Op::ConvTranspose { .. } => self.gemm(group),
            &Op::Attention { scoring, mask: None }
                if attention::simt::suits(self.graph, &node.inputs, &self.memory.settings.for_node(node)) =>
            {
                self.simt_attention(group, scoring)
            }
            &Op::Attention { scoring, mask: None } => self.flash_attention(group, scoring)?,
            Op::Reduce(..) if self.memory.fusion.range_ends.pair_with(group.root).is_some() => {
                vec![self.range_end(group)]
            }
            Op::Reduce(reduce, axes) => self.reduction(group, *reduce, axes),
            &Op::ArgReduce { axis, largest, last } => self.search(group, axis, largest, last),
            Op::Pool(pool, window) => self.pool(group, *pool, window),
            &Op::Softmax { axis, log } => self.softmax(group, axis, log),
            Op::Normalize { axes, center, epsilon } => self.norm(group, axes, *center, *epsilon),
            &Op::Scan(reduce, axis) => vec![self.scan(group, reduce, axis)],
            &Op::ArgSort { axis, descending } => vec![self.sort(group, axis, descending)],
            Op::Scatter(sources, combine) => vec![self.scatter(group, sources, *combine)],
            Op::Recurrent { cell, backward, activations, clip } => {
                vec![self.recurrent(group, (*cell, backward), activations, *clip)]
            }
            Op::Suppress => vec![self.nms(group)],
            Op::Custom(custom) => self.custom(group.root, custom).map(|()| Vec::new())?,
            Op::Part { .. } => self.part(group.root).into_iter().collect(),
            op if is_anchor(op) => return Err(self.unsupported(group.root, format!("there is no kernel for {op:?}"))),
            _ => vec![self.elementwise(group.root)],
        })
    }

    fn push(&mut self, group: &Group, mut choices: Vec<Step>) {
        let mut nodes = self.memory.fusion.operands(self.graph, group).0;
        nodes.extend(group.members());
        nodes.sort();
        let mut origins = Vec::new();
        // A broadcast constant, such as a ReLU's zero, is shared with other nodes and named after the first of them.
        nodes.retain(|&value| {
            self.graph[value].inputs.iter().any(|&input| !matches!(self.graph[input].op, Op::Constant(_)))
        });
        for node in nodes.into_iter().map(|value| &self.graph[value]) {
            if !node.origin.text.is_empty() && !origins.contains(&node.origin) {
                origins.push(node.origin.clone());
            }
        }
        choices.iter_mut().for_each(|step| step.origins = origins.clone());
        self.choices.extend((!choices.is_empty()).then_some(choices));
    }

    /// Copies a value into the form that a kernel can read quickly, once for all kernels that want that form.
    fn materialize(&mut self, value: Value, dtype: DType, inner: usize) -> (Value, Place) {
        let key = (value, dtype, inner);
        if !self.copies.contains_key(&key) {
            let place = self.memory.scratch(value, dtype, inner);
            let step = self.copy(value, None, Target::Place(&place));
            self.push(&Group { root: value, epilogue: Vec::new() }, vec![step]);
            self.copies.insert(key, place);
        }
        (value, self.copies[&key].clone())
    }

    /// Kernels only raise the ends of a range, so all start at zero.
    fn clear_range_ends(&mut self) {
        if let Some(buffer) = self.memory.range_ends {
            let writes = vec![self.memory.whole(buffer)];
            self.choices.push(vec![self.plain_step("clear the ranges".to_owned(), Work::Fill(0), Vec::new(), writes)]);
        }
    }

    /// A step whose time is that of the bytes it moves.
    fn plain_step(&self, name: String, work: Work, reads: Vec<Region>, writes: Vec<Region>) -> Step {
        let bytes = reads.iter().chain(&writes).map(|region| region.run_bytes as f64).sum();
        let cost = Cost { operations: 0.0, bytes, microseconds: self.memory.settings.streaming_microseconds(bytes) };
        Step { name, origins: Vec::new(), work, reads, writes, cost, tiling: None }
    }

    /// Starts a kernel that reads these copies in place of their values.
    fn kernel<'a>(&'a mut self, copies: &[(Value, Place)]) -> KernelBuilder<'a, 'g> {
        KernelBuilder::new(&mut self.memory, copies)
    }

    fn unsupported(&self, value: Value, reason: String) -> LowerError {
        LowerError::Unsupported { origin: self.graph[value].origin.clone(), reason }
    }
}

/// The length to plan a loop for. One that varies may be short today, and too few threads would make it very slow later.
fn planned(length: &Dim) -> usize {
    const LEAST: i64 = 128;
    length.as_fixed().unwrap_or(length.hint().max(LEAST)) as usize
}

/// The widest vector, up to `most` elements, into which `size` always divides.
fn vector_width(size: &Dim, most: usize) -> usize {
    Index::from(size).alignment(most)
}

/// The coordinates of `position` along `axis`, in the lane that `row` counts in the order of memory.
fn lane_coordinates(shape: &Shape, inner: usize, axis: usize, position: Index) -> Vec<Index> {
    let others: Vec<_> = axis_order(shape.len(), inner).into_iter().filter(|&other| other != axis).collect();
    let mut at = vec![position; shape.len()];
    spread(&Index::coordinate("row", &shape.with(axis, 1).count()), &others, shape, &mut at);
    at
}

/// Spreads a row-major position over these axes of `shape`, and sets their coordinates.
fn spread(position: &Index, axes: &[usize], shape: &[Dim], at: &mut [Index]) {
    let sizes: Vec<_> = axes.iter().map(|&axis| shape[axis].clone()).collect();
    for (&axis, coordinate) in axes.iter().zip(position.unravel(&sizes)) {
        at[axis] = coordinate;
    }
}
