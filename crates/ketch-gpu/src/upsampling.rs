//! Turns a convolution of an image whose elements are repeated, as nearest-neighbour upsampling leaves them, into a
//! transposed convolution of the image itself.
//!
//! The taps that meet one element then have one weight, which is their sum. After a doubling, 3×3 needs four
//! multiplications in place of nine.

use std::any::Any;
use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

use ketch_ir::{DType, Derivation, Graph, Op, Result, Shape, Tensor, Value, Window};
use ketch_opt::{Exactness, Matching, Rewriter, all_of, without_dead_code};

use crate::settings::FLOAT16_RANGE;
use crate::weights::converted;

/// On a smaller image, reading the further weights takes longer than the multiplications that they save.
const FEWEST_POSITIONS: i64 = 256;
/// With fewer results at each position, loading is most of the work, and a halo does less of that.
const FEWEST_CHANNELS: usize = 32;

/// A convolution's weights as `[channels, results' channels, taps...]`, for elements that each stand for so many on each axis.
#[derive(PartialEq)]
struct SummedTaps {
    weights: Tensor,
    factors: Vec<usize>,
}

impl SummedTaps {
    /// For each of the new taps in these ranges, the positions of the old ones that it is the sum of.
    fn terms(&self, ranges: &[Range<usize>]) -> Vec<Vec<usize>> {
        let axes = ranges.iter().zip(&self.weights.shape()[2..]).zip(&self.factors);
        axes.fold(vec![vec![0]], |outer, ((range, &size), &factor)| {
            let with_tap = |starts: &[usize], tap: usize| {
                let own = (size - 1).saturating_sub(tap)..(size - 1 + factor - tap).min(size);
                starts.iter().flat_map(|start| own.clone().map(move |old| start * size + old)).collect()
            };
            outer.iter().flat_map(|starts| range.clone().map(move |tap| with_tap(starts, tap))).collect()
        })
    }
}

impl Derivation for SummedTaps {
    fn slice(&self, ranges: &[Range<usize>]) -> Result<Tensor> {
        let (window, terms) = (&self.weights.shape()[2..], self.terms(&ranges[2..]));
        let needed = [ranges[1].clone(), ranges[0].clone()].into_iter().chain(window.iter().map(|&size| 0..size));
        let filters = converted(self.weights.slice(&needed.collect::<Vec<_>>())?, DType::F32)?;
        let (filters, taps) = (filters.elements::<f32>()?, window.iter().product::<usize>());
        let mut sums = Vec::with_capacity(filters.len() / taps * terms.len());
        for channel in 0..ranges[0].len() {
            for filter in filters.chunks(taps).skip(channel).step_by(ranges[0].len()) {
                sums.extend(terms.iter().map(|taps| taps.iter().map(|&tap| filter[tap]).sum::<f32>()));
            }
        }
        converted(Tensor::new(&ranges.iter().map(Range::len).collect::<Vec<_>>(), &sums)?, self.weights.dtype())
    }

    fn rearranges(&self) -> Option<&[Tensor]> {
        None
    }

    fn steps(&self) -> usize {
        1 + self.weights.derivation().map_or(0, Derivation::steps)
    }

    fn is_same(&self, other: &dyn Derivation) -> bool {
        (other as &dyn Any).downcast_ref() == Some(self)
    }
}

/// An image that repeats the elements of a smaller one.
struct Repetition {
    /// Those elements, in some shape.
    source: Value,
    /// The smaller image's shape.
    shape: Shape,
    /// For each axis.
    factors: Vec<usize>,
}

impl Repetition {
    /// It is a broadcast along a new axis after each one that grows, and then a reshape that joins the two.
    fn of(graph: &Graph, image: Value) -> Option<Self> {
        let [repeated] = graph.operands(image, &Op::Reshape)?;
        let [source] = graph.operands(repeated, &Op::Broadcast)?;
        let mut axes = graph.shape(source).iter().zip(graph.shape(repeated).iter());
        let (mut shape, mut factors) = (Shape::default(), Vec::new());
        for size in graph.shape(image).iter() {
            let (own, _) = axes.next().filter(|(from, to)| from == to)?;
            let factor = if own == size { 1 } else { axes.next().filter(|(from, _)| **from == 1)?.1.as_fixed()? };
            (own * factor == *size).then_some(())?;
            shape.push(own.clone());
            factors.push(factor as usize);
        }
        let source = graph.operands(source, &Op::Reshape).map_or(source, |[x]| x);
        Some(Self { source, shape, factors })
    }
}

/// The transposed convolution that stands for one.
struct Replacement {
    image: Repetition,
    window: Window,
    weights: SummedTaps,
}

impl Replacement {
    fn of(graph: &Graph, conv: Value) -> Option<Self> {
        let node = &graph[conv];
        let (Op::Conv { window, groups: 1 }, DType::F32 | DType::F16 | DType::Bf16) = (&node.op, node.ty.dtype) else {
            return None;
        };
        let (image, weights) = (Repetition::of(graph, node.inputs[0])?, graph.as_constant(node.inputs[1])?);
        let factors = image.factors.strip_prefix(&[1, 1])?.to_vec();
        let mut transposed = Window { strides: factors.clone(), ..window.clone() };
        for (axis, &factor) in factors.iter().enumerate() {
            let (reach, before) = (window.size[axis] as i64 - 1, window.before[axis].as_fixed()?);
            // Each phase of the stride must have as many taps and results as the others.
            let has_phases =
                factor > 0 && reach % factor as i64 == 0 && node.ty.shape[axis + 2].exact_div(factor).is_some();
            let is_dense = window.strides[axis] == 1 && window.dilations[axis] == 1;
            (has_phases && is_dense && (0..=reach).contains(&before)).then_some(())?;
            (transposed.size[axis], transposed.before[axis]) = (reach as usize + factor, (reach - before).into());
        }
        let [taps, new_taps, phases] =
            [&window.size, &transposed.size, &factors].map(|all| all.iter().product::<usize>());
        let pays = new_taps < taps * phases
            && image.shape.with(1, 1).count().hint() >= FEWEST_POSITIONS
            && weights.shape()[0] >= FEWEST_CHANNELS;
        let sums_fit = |weight: f64| weight.abs() * (taps as f64) < FLOAT16_RANGE.end.into();
        (pays && weights.dtype() == node.ty.dtype && all_of(weights, sums_fit)).then(|| Self {
            image,
            window: transposed,
            weights: SummedTaps { weights: weights.clone(), factors },
        })
    }
}

/// Does so wherever the laws of rounding allow it.
pub fn fold_into_weights(old: &Graph) -> Result<Cow<'_, Graph>> {
    let mut found: HashMap<_, _> = old.values().filter_map(|conv| Some((conv, Replacement::of(old, conv)?))).collect();
    if found.is_empty() {
        return Ok(Cow::Borrowed(old));
    }
    let exactness = Exactness::of(old);
    found.retain(|&conv, _| exactness.may_approximate(conv));
    let new = Rewriter::new(old).copy_with(|r, conv| {
        let Some(Replacement { image, window, weights }) = found.remove(&conv) else { return Ok(None) };
        let (source, ty, channels) = (r.copy_of(image.source), &old[conv].ty, weights.weights.shape());
        let shape = [&[channels[1], channels[0]][..], &window.size].concat();
        let graph = r.graph_mut();
        let operands =
            [graph.reshape(source, image.shape)?, graph.constant(Tensor::deferred(ty.dtype, &shape, weights)?)];
        r.emit(Op::ConvTranspose { window, groups: 1 }, &operands, ty.clone()).map(Some)
    })?;
    without_dead_code(&new).map(Cow::Owned)
}
