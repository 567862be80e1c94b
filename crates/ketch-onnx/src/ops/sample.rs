//! Sampling at positions that a tensor gives.

use ketch_ir::{DType, Dim, Op, Reduce, Shape, Source, Unary};

use super::Rule::{self, One};
use super::resize::{Mode, cubic_weight};
use super::window::spatial;
use crate::Result;
use crate::call::Call;
use crate::error::{ensure, unsupported};
use crate::term::Term;

pub(super) const RULES: &[(&str, Rule)] =
    &[("AffineGrid", One(affine_grid)), ("GridSample", One(grid_sample)), ("RoiAlign", One(roi_align))];

/// What lies outside the input.
#[derive(Clone, Copy, PartialEq)]
enum Outside {
    Zeros,
    Border,
    Reflection,
}

/// On one axis, an element that contributes to each sample, and how much.
struct Tap<'a> {
    index: Term<'a>,
    weight: Term<'a>,
    is_inside: Option<Term<'a>>,
}

/// The grid's last axis holds coordinates from -1 to 1, for the input's last axis first.
fn grid_sample<'a>(c: &Call<'a>) -> Result<Term<'a>> {
    use Mode::{Cubic, Linear, Nearest};
    let (input, grid) = (c.input(0)?, c.input(1)?.widened()?);
    let (sizes, last) = (spatial(input)?, input.rank() - 1);
    let fits = grid.rank() == input.rank() && grid.dim(last)?.equals(sizes.len());
    ensure!(fits, "a grid of {} does not fit {}", grid.shape(), input.shape());
    if sizes.len() > 4 {
        return Err(unsupported!("sampling in more than 4 dimensions"));
    }
    let modes = [("linear", Linear), ("bilinear", Linear), ("nearest", Nearest), ("cubic", Cubic), ("bicubic", Cubic)];
    let mode = c.choice("mode", &modes)?;
    let axis_taps = |(axis, size)| taps(c, grid.element(last, sizes.len() - 1 - axis)?.unsqueeze(1)?, size, mode);
    let taps = sizes.iter().enumerate().map(axis_taps).collect::<Result<Vec<_>>>()?;
    let shape: Shape = input.shape()[..2].iter().chain(&grid.shape()[1..last]).collect();
    let x = if mode == Nearest || input.dtype().is_float() { input.widened()? } else { input.cast(grid.dtype())? };
    let gather = |indices: &[Term<'a>]| {
        let sources = (0..2).map(Source::Axis).chain((0..indices.len()).map(Source::Index)).collect();
        c.builder.push(Op::Gather(sources), &[&[x], indices].concat(), x.dtype(), shape.clone())
    };
    blend(&taps, &[], &gather)?.cast(input.dtype())
}

/// The weighted sum over the taps of the remaining axes, given an index on each earlier one.
fn blend<'a>(
    taps: &[Vec<Tap<'a>>],
    chosen: &[Term<'a>],
    gather: &dyn Fn(&[Term<'a>]) -> Result<Term<'a>>,
) -> Result<Term<'a>> {
    let Some((here, later)) = taps.split_first() else { return gather(chosen) };
    let part = |tap: &Tap<'a>| {
        let value = blend(later, &[chosen, &[tap.index]].concat(), gather)?;
        let value = tap.is_inside.map_or(Ok(value), |is_inside| is_inside.select(value, 0.0))?;
        if here.len() == 1 { Ok(value) } else { value.mul(tap.weight.cast(value.dtype())?) }
    };
    here[1..].iter().try_fold(part(&here[0])?, |sum, tap| sum.add(part(tap)?))
}

fn taps<'a>(c: &Call<'a>, coordinates: Term<'a>, size: &Dim, mode: Mode) -> Result<Vec<Tap<'a>>> {
    let choices = [("zeros", Outside::Zeros), ("border", Outside::Border), ("reflection", Outside::Reflection)];
    let (outside, aligned) = (c.choice("padding_mode", &choices)?, c.flag("align_corners", false)?);
    let (span, integer) = (size - i64::from(aligned), |dim: Dim| c.builder.size(&dim, DType::I64));
    let scaled = coordinates.add(1.0)?.mul(c.builder.size(&span, coordinates.dtype())?)?;
    let position = if aligned { scaled } else { scaled.sub(1.0)? }.mul(0.5)?;
    let (base, offsets): (_, &[f64]) = match mode {
        Mode::Nearest => (position.unary(Unary::Round)?, &[0.0]),
        Mode::Linear => (position.unary(Unary::Floor)?, &[0.0, 1.0]),
        Mode::Cubic => (position.unary(Unary::Floor)?, &[-1.0, 0.0, 1.0, 2.0]),
    };
    let tap = |&offset: &f64| {
        let distance = position.sub(base)?.sub(offset)?.unary(Unary::Abs)?;
        let weight = if mode == Mode::Cubic { cubic_weight(distance, -0.75)? } else { base.like(1.0).sub(distance)? };
        let mut wanted = base.add(offset)?.cast(DType::I64)?;
        if outside == Outside::Reflection {
            let phase = wanted.modulo(integer(&span * 2)?)?;
            wanted = phase.min(integer(&span * 2 - i64::from(!aligned))?.sub(phase)?)?;
        }
        let index = wanted.max(0.0)?.min(integer(size - 1)?)?;
        Ok(Tap { index, weight, is_inside: (outside == Outside::Zeros).then(|| index.equal(wanted)).transpose()? })
    };
    offsets.iter().map(tap).collect()
}

/// Applies each sample's matrix to a regular grid from -1 to 1.
fn affine_grid<'a>(c: &Call<'a>) -> Result<Term<'a>> {
    let (theta, sizes) = (c.input(0)?.widened()?, c.input(1)?.to_dims()?);
    let [batch, axes, columns] = theta.dims()?;
    let fits = (&axes + 2).equals(sizes.len()) && (&axes + 1).equals(columns);
    ensure!(fits, "matrices of {} do not fit the sizes {sizes:?}", theta.shape());
    let (axes, aligned) = (sizes.len() - 2, c.flag("align_corners", false)?);
    let column = |column| theta.element(2, column)?.replace_axes(1..1, &Shape::default().with_rank(axes));
    let mut grid = column(axes)?;
    for (axis, size) in sizes[2..].iter().enumerate() {
        let doubled = c.builder.iota(size)?.cast(theta.dtype())?.mul(2.0)?.add(f64::from(!aligned))?;
        let steps = c.builder.size(&(size - i64::from(aligned)).greater(1), theta.dtype())?;
        grid = grid.add(doubled.div(steps)?.sub(1.0)?.along(axis + 1, axes + 2)?.mul(column(axes - 1 - axis)?)?)?;
    }
    ensure!(batch.equals(&sizes[0]), "there are {batch} matrices for {} samples", sizes[0]);
    grid.cast(c.input(0)?.dtype())
}

/// Averages bilinear samples over each bin of each region. Samples lie along `[region, channel, bin, sample, bin, sample]`.
fn roi_align<'a>(c: &Call<'a>) -> Result<Term<'a>> {
    let (x, regions, samples) = (c.input(0)?.widened()?, c.input(1)?.widened()?, c.int_or("sampling_ratio", 0)?);
    c.choice("mode", &[("avg", ())])?;
    if samples <= 0 {
        return Err(unsupported!("a sampling ratio that follows each region's size"));
    }
    let mappings = [("half_pixel", true), ("output_half_pixel", false)];
    let is_centered = c.opset >= 16 && c.choice("coordinate_transformation_mode", &mappings)?;
    let ([_, channels, height, width], [count, _]) = (x.dims()?, regions.dims()?);
    let corners = regions.mul(c.float_or("spatial_scale", 1.0)?)?.sub(if is_centered { 0.5 } else { 0.0 })?;
    let bins = [c.int_or("output_height", 1)?, c.int_or("output_width", 1)?];
    let axis_taps = |axis: usize, size: &Dim| -> Result<Vec<Tap<'a>>> {
        let corner = |column: usize| corners.element(1, column - axis)?.along(0, 6);
        let (start, extent) = (corner(1)?, corner(3)?.sub(corner(1)?)?);
        let bin = if is_centered { extent } else { extent.max(1.0)? }.div(bins[axis] as f64)?;
        let steps = |count: i64, along| c.builder.iota(&count.into())?.cast(x.dtype())?.along(2 * axis + along, 6);
        let within = steps(samples, 3)?.add(0.5)?.mul(bin)?.div(samples as f64)?;
        let position = start.add(steps(bins[axis], 2)?.mul(bin)?)?.add(within)?;
        let last = c.builder.size(&(size - 1), x.dtype())?;
        let is_inside = Some(position.less(-1.0)?.or(position.greater(last.add(1.0)?)?)?.unary(Unary::Not)?);
        let position = position.max(0.0)?.min(last)?;
        let low = position.unary(Unary::Floor)?;
        let tap = |at: Term<'a>, weight| Ok(Tap { index: at.min(last)?.cast(DType::I64)?, weight, is_inside });
        [tap(low, low.add(1.0)?.sub(position)?), tap(low.add(1.0)?, position.sub(low)?)].into_iter().collect()
    };
    let shape: Shape =
        [count, channels].into_iter().chain([bins[0], samples, bins[1], samples].map(Dim::fixed)).collect();
    let gather = |indices: &[Term<'a>]| {
        let sources = vec![Source::Index(0), Source::Axis(1), Source::Index(1), Source::Index(2)];
        c.builder.push(
            Op::Gather(sources),
            &[&[x, c.input(2)?.along(0, 6)?], indices].concat(),
            x.dtype(),
            shape.clone(),
        )
    };
    let sampled = blend(&[axis_taps(0, &height)?, axis_taps(1, &width)?], &[], &gather)?;
    sampled.reduce(Reduce::Mean, &[3, 5])?.squeeze(5)?.squeeze(3)?.cast(c.input(0)?.dtype())
}
