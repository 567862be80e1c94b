//! A strided transposed convolution as a batch of ordinary ones, so that no tap multiplies the gaps between elements.
//!
//! Results whose positions are equal modulo the stride are in one *phase*, and take only every stride-th tap.

use ketch_cpu::fold;
use ketch_ir::{Dim, Graph, Op, Shape, Tensor, TensorType, Value, Window};

use crate::index::{Index, Within};

/// A transposed convolution whose sizes are all multiples of its strides.
#[derive(Clone)]
pub struct Phases<'g> {
    window: &'g Window,
    /// For each axis, the taps of one phase, and its results.
    pub taps: Vec<usize>,
    pub sizes: Vec<Dim>,
    /// Constant weights as `[phases..., results' channels, channels, taps...]`.
    pub weights: Option<Tensor>,
}

impl<'g> Phases<'g> {
    pub fn of(graph: &'g Graph, value: Value) -> Option<Self> {
        let node = &graph[value];
        let Op::ConvTranspose { window, groups: 1 } = &node.op else { return None };
        let is_regular = |axis: usize| {
            window.size[axis].is_multiple_of(window.strides[axis])
                && window.dilations[axis] == 1
                && window.before[axis].as_fixed().is_some_and(|before| before >= 0)
        };
        if !(0..window.size.len()).all(is_regular) || window.strides.iter().all(|&stride| stride == 1) {
            return None;
        }
        let taps: Vec<_> = window.size.iter().zip(&window.strides).map(|(size, stride)| size / stride).collect();
        let sizes = node.ty.shape[2..].iter().zip(&window.strides).map(|(size, &stride)| size.exact_div(stride));
        let sizes = sizes.collect::<Option<_>>()?;
        let weights = graph.as_constant(node.inputs[1]).map(|weights| by_phase(weights, &taps, &window.strides));
        Some(Self { window, taps, sizes, weights: weights.transpose().ok()? })
    }

    pub fn count(&self) -> Dim {
        Shape::of(&self.window.strides).count()
    }

    /// On each axis: a phase's first tap, and its first result's position among those that the padding has not cut off.
    fn starts(&self, phase: &Index) -> impl Iterator<Item = (usize, Index, Index)> {
        let first_taps = phase.unravel(&Shape::of(&self.window.strides)).into_iter().enumerate();
        first_taps.map(|(axis, tap)| {
            let (stride, before) = (self.window.strides[axis], &self.window.before[axis]);
            let position = (tap.clone() + before.ceil_div(stride) * stride - before).remainder(&stride.into());
            (axis, tap, position)
        })
    }

    /// The position of a phase's result, which is at `at` among that phase's.
    pub fn result_position(&self, phase: &Index, at: &[Index]) -> Vec<Index> {
        self.starts(phase).map(|(axis, _, first)| at[axis].clone() * self.window.strides[axis] + first).collect()
    }

    /// Where the element lies that such a result takes at one of its taps, and the conditions for there to be one.
    pub fn element_position(
        &self,
        phase: &Index,
        at: &[Index],
        taps: &[Index],
        sizes: &[Dim],
    ) -> (Vec<Index>, Vec<Within>) {
        let on_axis = |(axis, _, first): (usize, Index, Index)| {
            let nearest = (first + &self.window.before[axis]).quotient(&self.window.strides[axis].into());
            at[axis].clone() + nearest - taps[axis].clone()
        };
        let position: Vec<_> = self.starts(phase).map(on_axis).collect();
        let inside = position.iter().zip(sizes).filter_map(|(at, size)| Within::unless_sure(at, size)).collect();
        (position, inside)
    }

    /// A phase's taps among all of the window's.
    pub fn window_taps(&self, phase: &Index, taps: &[Index]) -> Vec<Index> {
        self.starts(phase).map(|(axis, first, _)| taps[axis].clone() * self.window.strides[axis] + first).collect()
    }
}

fn by_phase(weights: &Tensor, taps: &[usize], strides: &[usize]) -> ketch_ir::Result<Tensor> {
    let split = taps.iter().zip(strides).flat_map(|(&taps, &stride)| [taps, stride]);
    let shape: Vec<_> = weights.shape()[..2].iter().copied().chain(split).collect();
    let every_other = |first: usize| (first..shape.len()).step_by(2);
    let order: Vec<_> = every_other(3).chain([1, 0]).chain(every_other(2)).collect();
    let ty = TensorType::new(weights.dtype(), Shape::of(&order.iter().map(|&axis| shape[axis]).collect::<Vec<_>>()));
    fold(&Op::Transpose(order), &[&weights.reshaped(&shape)?], &ty)
}
