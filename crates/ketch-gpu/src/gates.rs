//! Joins the two halves of a gated layer, such as SwiGLU, into one GEMM whose columns take turns between them.
//!
//! A thread then holds both sums for each of its results, so the [gate is in the epilogue](crate::fuse::pairs), and
//! neither half is stored. Models have the halves as two GEMMs of one operand, or as slices of one GEMM.

use std::any::Any;
use std::borrow::Cow;
use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::ops::Range;

use ketch_ir::{DType, Derivation, Graph, Op, Result, Tensor, TensorType, Value};
use ketch_opt::{Exactness, Matching, Rewriter, without_dead_code};

use crate::codes::Codes;
use crate::constants::part;
use crate::gemm_shape::GemmShape;

/// The biases and scales that may lie between a GEMM and its slices.
const MOST_STEPS: usize = 4;

/// One or two tensors joined along an axis, with the positions of the second half put between those of the first.
#[derive(PartialEq)]
pub struct Interleaved {
    pub sources: Vec<Tensor>,
    axis: usize,
}

impl Derivation for Interleaved {
    fn slice(&self, ranges: &[Range<usize>]) -> Result<Tensor> {
        let (axis, wanted) = (self.axis, &ranges[self.axis]);
        let with_range = |all: &[Range<usize>], own| [&all[..axis], &[own], &all[axis + 1..]].concat();
        let pairs = wanted.start / 2..wanted.end.div_ceil(2);
        let half = |source: &Tensor, start| source.slice(&with_range(ranges, start + pairs.start..start + pairs.end));
        let halves = match &self.sources[..] {
            [whole] => [half(whole, 0)?, half(whole, whole.shape()[axis] / 2)?],
            both => [half(&both[0], 0)?, half(&both[1], 0)?],
        };
        let (dtype, mut shape) = (halves[0].dtype(), halves[0].shape().to_vec());
        let stacked =
            Tensor::from_bytes(dtype, &[&[2], &shape[..]].concat(), &halves.each_ref().map(Tensor::bytes).concat())?;
        let order: Vec<_> = (1..=axis + 1).chain([0]).chain(axis + 2..=shape.len()).collect();
        shape[axis] *= 2;
        let all: Vec<_> = shape.iter().map(|&size| 0..size).collect();
        stacked
            .transposed(&order)?
            .reshaped(&shape)?
            .slice(&with_range(&all, wanted.start % 2..wanted.start % 2 + wanted.len()))
    }

    fn rearranges(&self) -> Option<&[Tensor]> {
        Some(&self.sources)
    }

    fn steps(&self) -> usize {
        1 + self.sources.iter().filter_map(Tensor::derivation).map(Derivation::steps).max().unwrap_or(0)
    }

    fn is_same(&self, other: &dyn Derivation) -> bool {
        (other as &dyn Any).downcast_ref() == Some(self)
    }
}

/// The axis of a GEMM's result that its columns lie along, if a kernel for tiles of floats will multiply it by weights.
pub fn column_axis(graph: &Graph, gemm: Value) -> Option<usize> {
    let (node, axis) = (&graph[gemm], graph.channel_axis(gemm)?);
    let weights = graph.as_constant(node.inputs[1])?;
    let suits = matches!((&node.op, weights.shape().len()), (Op::MatMul, 2) | (Op::Conv { groups: 1, .. }, _))
        && matches!(node.ty.dtype, DType::F32 | DType::F16 | DType::Bf16)
        && weights.dtype() == node.ty.dtype
        && !weights.is_empty()
        && Codes::of(graph, gemm).is_none()
        && !GemmShape::of(graph, gemm).is_thin();
    suits.then_some(axis)
}

/// Some of a GEMM's columns.
#[derive(Clone)]
struct Half {
    gemm: Value,
    /// What applies a constant to each column before they are sliced, from the first to the last.
    steps: Vec<Value>,
    /// Where they start, unless they are all.
    start: Option<usize>,
}

impl Half {
    fn of(graph: &Graph, readers: &[usize], value: Value) -> Option<Self> {
        let node = &graph[value];
        let Op::Slice { starts, steps: strides } = &node.op else {
            return column_axis(graph, value).map(|_| Self { gemm: value, steps: Vec::new(), start: None });
        };
        let (whole, mut steps) = (node.inputs[0], Vec::new());
        let mut gemm = whole;
        while matches!(graph[gemm].op, Op::Binary(_)) && steps.len() < MOST_STEPS {
            steps.insert(0, gemm);
            gemm = graph[gemm].inputs[0];
        }
        let axis = column_axis(graph, gemm)?;
        let (width, start) = (node.ty.shape[axis].as_fixed()?, starts[axis].as_fixed()?);
        let is_half = *graph.shape(whole) == node.ty.shape.with(axis, 2 * width)
            && strides.iter().all(|&stride| stride == 1)
            && (start == 0 || start == width);
        let is_plain = |&step: &Value| {
            readers[graph[step].inputs[0].index()] == 1 && graph.per_channel(graph[step].inputs[1], axis).is_some()
        };
        (is_half && readers[whole.index()] == 2 && steps.iter().all(is_plain)).then_some(Self {
            gemm,
            steps,
            start: Some(start as usize),
        })
    }

    fn goes_with(&self, other: &Self, graph: &Graph) -> bool {
        let (own, others) = (&graph[self.gemm], &graph[other.gemm]);
        match (self.start, other.start) {
            (Some(start), Some(other_start)) => self.gemm == other.gemm && start != other_start,
            (None, None) => (&own.op, own.inputs[0], &own.ty) == (&others.op, others.inputs[0], &others.ty),
            _ => false,
        }
    }
}

/// The halves that meet in an elementwise node, each pair in the order of the graph.
fn pairs(graph: &Graph) -> Vec<[(Value, Half); 2]> {
    let mut readers: Vec<_> = graph.users().iter().map(Vec::len).collect();
    graph.outputs().iter().for_each(|(_, output)| readers[output.index()] += 1);
    let halves: HashMap<_, _> =
        graph.values().filter_map(|value| Some((value, Half::of(graph, &readers, value)?))).collect();
    // The joined GEMM would have one precision, and its weights might no longer be seen to be waves or a filter.
    let exactness = LazyCell::new(|| Exactness::of(graph));
    let is_trained = |gemm: Value| exactness.is_rough(gemm) && !exactness.is_exact_product(gemm);
    // For each value, the latest half that it is an elementwise function of.
    let mut sources: Vec<Option<Value>> = Vec::with_capacity(graph.len());
    let (mut pairs, mut taken) = (Vec::new(), HashSet::new());
    for value in graph.values() {
        let node = &graph[value];
        let met = node.inputs.iter().filter_map(|input| sources[input.index()]).filter(|_| node.op.is_elementwise());
        let (first, last) = (met.clone().min(), met.max());
        if let Some(pair) = first.zip(last).map(<[Value; 2]>::from).filter(|[first, last]| first != last)
            && halves[&pair[0]].goes_with(&halves[&pair[1]], graph)
            && pair.iter().all(|half| !taken.contains(&halves[half].gemm) && is_trained(halves[half].gemm))
        {
            taken.extend(pair.map(|half| halves[&half].gemm));
            pairs.push(pair.map(|half| (half, halves[&half].clone())));
        }
        sources.push(if halves.contains_key(&value) { Some(value) } else { last });
    }
    pairs
}

/// Builds the joined GEMM, and gives what stands for each half.
fn join(r: &mut Rewriter, old: &Graph, pair: &[(Value, Half); 2]) -> Result<Vec<(Value, Value)>> {
    let (node, ty) = (&old[pair[0].1.gemm], &old[pair[0].0].ty);
    let (axis, weight_axis) = if node.op == Op::MatMul { (ty.shape.len() - 1, 1) } else { (1, 0) };
    let (width, gemms) = (ty.shape[axis].hint() as usize, if pair[0].1.start.is_some() { 1 } else { 2 });
    let sources: Vec<_> =
        pair[..gemms].iter().filter_map(|(_, half)| old.as_constant(old[half.gemm].inputs[1])).cloned().collect();
    let shape = sources[0].ty().shape.with(weight_axis, 2 * width).hints();
    let weights =
        r.graph_mut().constant(Tensor::deferred(ty.dtype, &shape, Interleaved { sources, axis: weight_axis })?);
    let (operands, both) =
        ([r.copy_of(node.inputs[0]), weights], TensorType::new(ty.dtype, ty.shape.with(axis, 2 * width)));
    let sums = r.with_origin(&node.origin, |r| r.emit(node.op.clone(), &operands, both))?;
    let mut replaced = Vec::new();
    for (position, (value, half)) in pair.iter().enumerate() {
        let parity = half.start.map_or(position, |start| start / width);
        let mut own =
            r.with_origin(&old[half.gemm].origin, |r| r.graph_mut().slice(sums, axis, parity.into(), 2, width.into()))?;
        for step in half.steps.iter().map(|&step| &old[step]) {
            let Some(constant) = old.stored(step.inputs[1]) else { continue };
            let constant =
                if constant.len() == 1 { constant.clone() } else { part(constant, axis, parity * width, width)? };
            own = r.with_origin(&step.origin, |r| {
                let constant = r.graph_mut().constant(constant);
                let constant = r.graph_mut().broadcast(constant, &ty.shape)?;
                r.emit(step.op.clone(), &[own, constant], ty.clone())
            })?;
        }
        replaced.push((*value, own));
    }
    Ok(replaced)
}

/// Does so for every gated layer.
pub fn interleave(old: &Graph) -> Result<Cow<'_, Graph>> {
    let mut by_first: HashMap<_, _> = pairs(old).into_iter().map(|pair| (pair[0].0, pair)).collect();
    if by_first.is_empty() {
        return Ok(Cow::Borrowed(old));
    }
    let mut replaced = HashMap::new();
    let new = Rewriter::new(old).copy_with(|r, value| {
        if let Some(pair) = by_first.remove(&value) {
            replaced.extend(join(r, old, &pair)?);
        }
        Ok(replaced.remove(&value))
    })?;
    without_dead_code(&new).map(Cow::Owned)
}
