//! Moves a norm's gains and shifts into the weights of the GEMMs that read it, so that those can
//! [do the norm themselves](crate::fuse::folded_norms).
//!
//! `(n g + s) W = n (g W) + s W`. If the norm centres its rows, each column of `g W` also gives up its mean, which changes
//! nothing for `n`, and lets the GEMM multiply rows that are not centred yet.

use std::any::Any;
use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

use ketch_ir::{Binary, DType, Derivation, Graph, Node, Op, Result, Shape, Tensor, Value, slices};
use ketch_opt::{Exactness, Rewriter, without_dead_code};
use ketch_process::parallel;
use rayon::prelude::*;

use crate::gates::Interleaved;
use crate::gemm_shape::GemmShape;
use crate::settings::FLOAT16_RANGE;

/// Each block of the second GEMM reads a pair of floats for every 32 or more of a row's elements.
const WIDTHS: std::ops::RangeInclusive<i64> = 64..=1536;
/// How far back from a norm its GEMM is looked for, and from a GEMM its norm.
const MOST_NODES: usize = 16;
/// The weights that are read at a time.
const AT_A_TIME: usize = 1 << 16;

/// Whether it is a norm of float32 rows, of a width that GEMMs can do it for.
pub fn has_foldable_rows(graph: &Graph, norm: Value) -> bool {
    let ty = &graph[norm].ty;
    let Op::Normalize { axes, .. } = &graph[norm].op else { return false };
    let width = ty.shape.last().and_then(|width| width.as_fixed());
    ty.dtype == DType::F32
        && axes[..] == [ty.shape.len().wrapping_sub(1)]
        && width.is_some_and(|width| WIDTHS.contains(&width) && width % 8 == 0)
}

/// Whether it is a view whose rows, along the last axis, are rows of its operand.
pub fn keeps_rows(graph: &Graph, view: Value) -> bool {
    let is_as_wide = || graph.shape(view).last() == graph.shape(graph[view].inputs[0]).last();
    match &graph[view].op {
        Op::Reshape => is_as_wide(),
        Op::Transpose(order) => order.last() == Some(&order.len().wrapping_sub(1)),
        Op::Slice { steps, .. } => is_as_wide() && steps.last() == Some(&1),
        _ => false,
    }
}

/// Whether these are weights whose columns this pass has centred.
pub fn has_centered_columns(weights: &Tensor) -> bool {
    let Some(derivation) = weights.derivation().map(|derivation| derivation as &dyn Any) else { return false };
    if let Some(Interleaved { sources, .. }) = derivation.downcast_ref() {
        return sources.iter().all(has_centered_columns);
    }
    let scaled = derivation.downcast_ref::<ScaledRows>();
    scaled.is_some_and(|scaled| scaled.means.is_some() && scaled.weights.shape() == weights.shape())
}

/// A matrix with a gain for each row, less a mean for each column.
#[derive(PartialEq)]
struct ScaledRows {
    weights: Tensor,
    gains: Tensor,
    means: Option<Tensor>,
}

impl Derivation for ScaledRows {
    fn slice(&self, ranges: &[Range<usize>]) -> Result<Tensor> {
        let (mut part, gains) = (self.weights.slice(ranges)?, &self.gains.elements::<f32>()?[ranges[0].clone()]);
        let means = self.means.as_ref().map(Tensor::elements::<f32>).transpose()?;
        for (row, gain) in part.elements_mut::<f32>()?.chunks_mut(ranges[1].len()).zip(gains) {
            row.iter_mut().for_each(|weight| *weight *= gain);
            row.iter_mut()
                .zip(means.map_or(&[][..], |all| &all[ranges[1].clone()]))
                .for_each(|(weight, mean)| *weight -= mean);
        }
        Ok(part)
    }

    fn rearranges(&self) -> Option<&[Tensor]> {
        None
    }

    fn steps(&self) -> usize {
        2 + self.weights.derivation().map_or(0, Derivation::steps)
    }

    fn is_same(&self, other: &dyn Derivation) -> bool {
        (other as &dyn Any).downcast_ref() == Some(self)
    }
}

/// A GEMM whose A is some views of `norm * gains + shifts`.
struct Match {
    gemm: Value,
    /// From the first to the last.
    views: Vec<Value>,
    norm: Value,
    gains: Option<Vec<f32>>,
    shifts: Option<Vec<f32>>,
}

/// The other operand and the constant, if the value applies one to each column.
fn by_column(graph: &Graph, value: Value, binary: Binary) -> Option<(Value, Vec<f32>)> {
    let (node, width) = (&graph[value], graph.shape(value).last()?.as_fixed()? as usize);
    let &[x, constant] = &node.inputs[..] else { return None };
    let is_repeated = node.op == Op::Binary(binary) && graph[constant].op == Op::Broadcast && !node.origin.keeps_fp32;
    let tensor = graph.as_constant(*graph[constant].inputs.first().filter(|_| is_repeated)?)?;
    let tensor = Some(tensor).filter(|tensor| tensor.shape().last() == Some(&tensor.len()))?.computed().ok()?;
    Some((x, tensor.elements().ok()?.iter().copied().cycle().take(width).collect()))
}

fn follows_gemm(graph: &Graph, value: Value) -> bool {
    let mut found = vec![value];
    (0..MOST_NODES).any(|position| {
        let Some(&value) = found.get(position) else { return false };
        let Node { op, inputs, .. } = &graph[value];
        found.extend(
            inputs.iter().filter(|_| op.is_elementwise() || matches!(op, Op::Transpose(_)) || keeps_rows(graph, value)),
        );
        matches!(op, Op::MatMul | Op::Conv { groups: 2.., .. })
    })
}

impl Match {
    fn of(graph: &Graph, gemm: Value) -> Option<Self> {
        let node = Some(&graph[gemm]).filter(|node| node.op == Op::MatMul)?;
        graph.as_constant(node.inputs[1]).filter(|weights| weights.shape().len() == 2 && !weights.is_empty())?;
        let (mut views, mut norm) = (Vec::new(), node.inputs[0]);
        while keeps_rows(graph, norm) && views.len() < MOST_NODES {
            views.insert(0, norm);
            norm = graph[norm].inputs[0];
        }
        let [shifts, gains] = [Binary::Add, Binary::Mul].map(|binary| {
            let (operand, constant) = by_column(graph, norm, binary)?;
            norm = operand;
            Some(constant)
        });
        let suits = has_foldable_rows(graph, norm)
            && follows_gemm(graph, graph[norm].inputs[0])
            && !GemmShape::of(graph, gemm).is_thin();
        suits.then_some(Self { gemm, views, norm, gains, shifts })
    }

    /// The new weights and what the shifts add to each column, unless float16 could not hold some column as well as before.
    fn folded(&self, graph: &Graph) -> Result<Option<(Tensor, Vec<f32>)>> {
        let Some(weights) = graph.as_constant(graph[self.gemm].inputs[1]) else { return Ok(None) };
        let (k, n) = (weights.shape()[0], weights.shape()[1]);
        let gains = self.gains.clone().unwrap_or_else(|| vec![1.0; k]);
        let [mut sums, mut added, mut peaks, mut old_peaks] = std::array::from_fn(|_| vec![0f32; n]);
        for ranges in slices(weights.shape(), AT_A_TIME) {
            let (part, columns) = (weights.slice(&ranges)?, ranges[1].clone());
            for (row, at) in part.elements::<f32>()?.chunks(columns.len()).zip(ranges[0].clone()) {
                let (gain, shift) = (gains[at], self.shifts.as_ref().map_or(0.0, |shifts| shifts[at]));
                let larger = |peak: f32, weight: f32| if weight.abs() > peak { weight.abs() } else { peak };
                update(&mut sums[columns.clone()], row, |sum, weight| sum + weight * gain);
                update(&mut added[columns.clone()], row, |sum, weight| sum + weight * shift);
                update(&mut peaks[columns.clone()], row, |peak, weight| larger(peak, weight * gain));
                update(&mut old_peaks[columns.clone()], row, larger);
            }
        }
        // Giving up the mean can double a weight.
        let stays_in_range =
            |(&new, &old): (&f32, &f32)| 2.0 * new < FLOAT16_RANGE.end && new >= old.min(FLOAT16_RANGE.start);
        if !peaks.iter().zip(&old_peaks).all(stays_in_range) || !sums.iter().chain(&added).all(|sum| sum.is_finite()) {
            return Ok(None);
        }
        let centers = matches!(graph[self.norm].op, Op::Normalize { center: true, .. });
        let means: Vec<_> = sums.iter().map(|sum| sum / k as f32).collect();
        let (gains, means) = (Tensor::new(&[k], &gains)?, centers.then(|| Tensor::new(&[n], &means)).transpose()?);
        Ok(Some((Tensor::deferred(DType::F32, &[k, n], ScaledRows { weights: weights.clone(), gains, means })?, added)))
    }
}

fn update(totals: &mut [f32], row: &[f32], combine: impl Fn(f32, f32) -> f32) {
    totals.iter_mut().zip(row).for_each(|(total, &weight)| *total = combine(*total, weight));
}

/// Does so wherever the laws of rounding allow it. It is for plans that store activations in 16 bits.
pub fn fold(old: &Graph) -> Result<Cow<'_, Graph>> {
    let mut matches: Vec<_> = old.values().filter_map(|value| Match::of(old, value)).collect();
    if matches.is_empty() {
        return Ok(Cow::Borrowed(old));
    }
    let (exactness, users) = (Exactness::of(old), old.users());
    let may_change = |found: &Match| {
        let rows = old[found.norm].inputs[0];
        exactness.may_approximate(found.norm) && exactness.may_approximate(found.gemm) && !exactness.needs_fp32(rows)
    };
    matches.retain(may_change);
    let folded: Vec<_> = parallel(|| matches.par_iter().map(|found| found.folded(old)).collect::<Result<_>>())?;
    let mut by_gemm: HashMap<_, _> =
        matches.iter().zip(folded).filter_map(|(found, new)| Some((found.gemm, (found, new?)))).collect();
    // The additions of the GEMMs' own biases, each with what it now adds.
    let mut biases: HashMap<Value, Vec<f32>> = HashMap::new();
    let new = Rewriter::new(old).copy_with(|r, value| {
        if let Some(bias) = biases.remove(&value) {
            return with_bias(r, r.copy_of(old[value].inputs[0]), &bias).map(Some);
        }
        let Some((found, (weights, added))) = by_gemm.remove(&value) else { return Ok(None) };
        let mut a = r.copy_of(found.norm);
        for view in found.views.iter().map(|&view| &old[view]) {
            a = r.emit(view.op.clone(), &[a], view.ty.clone())?;
        }
        let weights = r.graph_mut().constant(weights);
        let sums = r.emit(Op::MatMul, &[a, weights], old[value].ty.clone())?;
        let is_output = old.outputs().iter().any(|output| output.1 == value);
        let own_bias = |user: Value| by_column(old, user, Binary::Add).filter(|_| exactness.may_approximate(user));
        match (&found.shifts, &users[value.index()][..]) {
            (None, _) => Ok(Some(sums)),
            (_, &[user]) if !is_output && let Some((_, mut bias)) = own_bias(user) => {
                update(&mut bias, &added, |own, more| own + more);
                biases.insert(user, bias);
                Ok(Some(sums))
            }
            _ => with_bias(r, sums, &added).map(Some),
        }
    })?;
    without_dead_code(&new).map(Cow::Owned)
}

fn with_bias(r: &mut Rewriter, sums: Value, bias: &[f32]) -> Result<Value> {
    let shape = Shape::of(&[bias.len()]).with_rank(r.shape(sums).len());
    let bias = r.graph_mut().constant(Tensor::new(&shape.hints(), bias)?);
    r.graph_mut().binary(Binary::Add, sums, bias)
}
