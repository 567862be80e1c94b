//! Primitives that combine the elements of a lane or a window.

use std::cmp::Ordering;

use ketch_ir::{Binary, DType, Pool, Reduce, Result, Tensor, Window};

use super::layout::{Lanes, taps};
use super::number::{Number, zeros};

/// Replaces each lane of `x` along `axes` by the lane that `f` makes of it, of which `out` may keep only the front.
fn map_lanes<N: Number, R: Number>(
    x: &Tensor,
    axes: &[usize],
    out: &mut Tensor,
    f: impl Fn(Vec<N>) -> Vec<R>,
) -> Result<()> {
    let (from, to) = (Lanes::new(x.shape(), axes), Lanes::new(out.shape(), axes));
    let (values, mut results) = (N::read(x)?, zeros(out.len())?);
    for (source, target) in from.starts.iter().zip(&to.starts) {
        let lane = f(from.within.iter().map(|offset| values[source + offset]).collect());
        to.within.iter().zip(lane).for_each(|(offset, value)| results[target + offset] = value);
    }
    R::write(&results, out)
}

/// The function that a reduction repeats, and its result over no elements.
fn monoid<N: Number>(reduce: Reduce, dtype: DType) -> (Binary, N) {
    match reduce {
        Reduce::Sum | Reduce::Mean => (Binary::Add, N::from_count(0)),
        Reduce::Product => (Binary::Mul, N::from_count(1)),
        Reduce::Max => (Binary::Max, N::limits(dtype).0),
        Reduce::Min => (Binary::Min, N::limits(dtype).1),
    }
}

pub(super) fn reduce<N: Number>(reduce: Reduce, axes: &[usize], x: &Tensor, out: &mut Tensor) -> Result<()> {
    let dtype = x.dtype();
    let (binary, none) = monoid::<N>(reduce, dtype);
    map_lanes(x, axes, out, |lane: Vec<N>| {
        let total = lane.iter().fold(none, |total, &value| total.binary(binary, value, dtype));
        vec![if reduce == Reduce::Mean { total.binary(Binary::Div, N::from_count(lane.len()), dtype) } else { total }]
    })
}

pub(super) fn scan<N: Number>(reduce: Reduce, axis: usize, x: &Tensor, out: &mut Tensor) -> Result<()> {
    let (binary, _) = monoid::<N>(reduce, x.dtype());
    map_lanes(x, &[axis], out, |mut lane: Vec<N>| {
        for i in 1..lane.len() {
            lane[i] = lane[i - 1].binary(binary, lane[i], x.dtype());
        }
        lane
    })
}

/// The usual order, with NaN largest.
pub(super) fn order<N: Number>(a: N, b: N) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
}

pub(super) fn arg_reduce<N: Number>(
    axis: usize,
    largest: bool,
    last: bool,
    x: &Tensor,
    out: &mut Tensor,
) -> Result<()> {
    let extremity = |a: N, b: N| if largest || a.is_nan() || b.is_nan() { order(a, b) } else { order(b, a) };
    map_lanes(x, &[axis], out, |lane: Vec<N>| {
        let wins = |i: usize, best: usize| match extremity(lane[i], lane[best]) {
            Ordering::Equal => last,
            ordering => ordering.is_gt(),
        };
        vec![(1..lane.len()).fold(0, |best, i| if wins(i, best) { i } else { best }) as i128]
    })
}

pub(super) fn arg_sort<N: Number>(axis: usize, descending: bool, x: &Tensor, out: &mut Tensor) -> Result<()> {
    map_lanes(x, &[axis], out, |lane: Vec<N>| {
        let mut positions: Vec<usize> = (0..lane.len()).collect();
        positions.sort_by(|&a, &b| if descending { order(lane[b], lane[a]) } else { order(lane[a], lane[b]) });
        positions.into_iter().map(i128::from_count).collect()
    })
}

pub(super) fn softmax_lane(lane: &[f64], log: bool) -> Vec<f64> {
    let largest = lane.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let sum: f64 = lane.iter().map(|value| (value - largest).exp()).sum();
    // Summed apart from the largest element's own 1, which would swallow much smaller terms.
    let peak = lane.iter().position(|&value| value == largest);
    let term = |(position, value): (usize, &f64)| (value - largest).exp() - f64::from(Some(position) == peak);
    let log_sum = if log { lane.iter().enumerate().map(term).sum::<f64>().ln_1p() } else { 0.0 };
    lane.iter().map(|value| if log { value - largest - log_sum } else { (value - largest).exp() / sum }).collect()
}

pub(super) fn softmax(axis: usize, log: bool, x: &Tensor, out: &mut Tensor) -> Result<()> {
    map_lanes(x, &[axis], out, |lane| softmax_lane(&lane, log))
}

pub(super) fn normalize(axes: &[usize], center: bool, epsilon: f32, x: &Tensor, out: &mut Tensor) -> Result<()> {
    map_lanes(x, axes, out, |lane: Vec<f64>| {
        let count = lane.len() as f64;
        let mean = if center { lane.iter().sum::<f64>() / count } else { 0.0 };
        let variance = lane.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / count;
        let deviation = (variance + f64::from(epsilon)).sqrt();
        lane.iter().map(|value| (value - mean) / deviation).collect()
    })
}

pub(super) fn pool<N: Number>(pool: Pool, window: &Window, x: &Tensor, out: &mut Tensor) -> Result<()> {
    let dtype = x.dtype();
    let (binary, none) = monoid::<N>(if pool == Pool::Sum { Reduce::Sum } else { Reduce::Max }, dtype);
    let (values, mut results) = (N::read(x)?, zeros(out.len())?);
    results.fill(none);
    let plane_length: usize = x.shape()[2..].iter().product();
    for covered in taps(window, &out.shape()[2..], &x.shape()[2..]) {
        for (plane, results) in results.chunks_mut(covered.len()).enumerate() {
            for (result, offset) in results.iter_mut().zip(&covered) {
                if let Some(offset) = offset {
                    *result = result.binary(binary, values[plane * plane_length + offset], dtype);
                }
            }
        }
    }
    N::write(&results, out)
}
