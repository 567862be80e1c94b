//! Resizing, one axis at a time.
//!
//! Positions and weights are small vectors computed in the graph: they fold to constants when the sizes are fixed,
//! and follow the sizes when they are not.

use std::ops::RangeInclusive;

use ketch_ir::{DType, Dim, Reduce, Unary};

use super::Rule::{self, One};
use super::quantize::saturate;
use super::shape::repeat;
use crate::Result;
use crate::call::Call;
use crate::error::{ensure, invalid};
use crate::term::Term;

pub(super) const RULES: &[(&str, Rule)] = &[("Resize", One(resize)), ("Upsample", One(resize))];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Nearest,
    Linear,
    Cubic,
}

/// How a position in the result maps to one in the input.
#[derive(Clone, Copy, PartialEq)]
enum Mapping {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric,
    HalfPixelForNearest,
    Crop,
}

#[derive(Clone, Copy, PartialEq)]
enum Rounding {
    HalfDown,
    HalfUp,
    Floor,
    Ceil,
}

struct Method {
    mode: Mode,
    mapping: Mapping,
    rounding: Rounding,
}

/// The change of one axis.
struct Stretch {
    axis: usize,
    from: Dim,
    to: Dim,
    /// `None` if it is `to / from`.
    scale: Option<f64>,
    /// The part of the input to keep, as fractions of it, when cropping.
    crop: (f64, f64),
}

fn resize<'a>(c: &Call<'a>) -> Result<Term<'a>> {
    let (input, method) = (c.input(0)?, Method::read(c)?);
    let mut stretches = stretches(c, input, &method)?;
    let mut factors = vec![Dim::fixed(1); input.rank()];
    stretches.retain(|stretch| match stretch.whole_factor() {
        Some(factor) if method.repeats_elements(factor) => {
            factors[stretch.axis] = factor.into();
            false
        }
        _ => true,
    });
    let mut x = repeat(input, &factors, true)?;
    if method.mode != Mode::Nearest && !stretches.is_empty() {
        x = if x.dtype().is_float() { x.widened()? } else { x.cast(DType::F32)? };
    }
    let mut outside = None;
    for stretch in &stretches {
        let positions = stretch.positions(c, method.mapping)?;
        x = match method.mode {
            Mode::Nearest => x.take(stretch.axis, stretch.clamp(c, method.rounding.apply(positions)?)?)?,
            _ => interpolate(c, x, stretch, positions, method.mode)?,
        };
        if method.mapping == Mapping::Crop {
            let beyond = positions.less(0.0)?.or(positions.greater(real(c, &(&stretch.from - 1))?)?)?;
            let beyond = beyond.along(stretch.axis, x.rank())?;
            outside = Some(outside.map_or(Ok(beyond), |outside| beyond.or(outside))?);
        }
    }
    if let Some(outside) = outside {
        x = outside.select(x.like(c.float_or("extrapolation_value", 0.0)?), x)?;
    }
    if x.dtype() != input.dtype() && input.dtype().is_integer() {
        return saturate(x.unary(Unary::Round)?, input.dtype());
    }
    x.cast(input.dtype())
}

fn real<'a>(c: &Call<'a>, dim: &Dim) -> Result<Term<'a>> {
    c.builder.size(dim, DType::F32)
}

impl Method {
    fn read(c: &Call<'_>) -> Result<Self> {
        use Mode::{Cubic, Linear, Nearest};
        let mode =
            c.choice("mode", &[("nearest", Nearest), ("linear", Linear), ("bilinear", Linear), ("cubic", Cubic)])?;
        if c.opset < 11 {
            return Ok(Self { mode, mapping: Mapping::Asymmetric, rounding: Rounding::Floor });
        }
        let mappings = [
            ("half_pixel", Mapping::HalfPixel),
            ("half_pixel_symmetric", Mapping::HalfPixelSymmetric),
            ("pytorch_half_pixel", Mapping::PytorchHalfPixel),
            ("align_corners", Mapping::AlignCorners),
            ("asymmetric", Mapping::Asymmetric),
            ("tf_half_pixel_for_nn", Mapping::HalfPixelForNearest),
            ("tf_crop_and_resize", Mapping::Crop),
        ];
        let roundings = [
            ("round_prefer_floor", Rounding::HalfDown),
            ("round_prefer_ceil", Rounding::HalfUp),
            ("floor", Rounding::Floor),
            ("ceil", Rounding::Ceil),
        ];
        let mapping = c.choice("coordinate_transformation_mode", &mappings)?;
        Ok(Self { mode, mapping, rounding: c.choice("nearest_mode", &roundings)? })
    }

    /// Whether growing by this whole factor just repeats each element.
    fn repeats_elements(&self, factor: i64) -> bool {
        match self.mapping {
            Mapping::Crop => false,
            _ if factor == 1 && self.mapping != Mapping::HalfPixelForNearest => true,
            _ if self.mode != Mode::Nearest => false,
            Mapping::AlignCorners => false,
            Mapping::Asymmetric | Mapping::HalfPixelForNearest => self.rounding == Rounding::Floor,
            _ => matches!(self.rounding, Rounding::HalfDown | Rounding::HalfUp),
        }
    }
}

impl Rounding {
    fn apply(self, positions: Term<'_>) -> Result<Term<'_>> {
        match self {
            Self::HalfDown => positions.sub(0.5)?.unary(Unary::Ceil),
            Self::HalfUp => positions.add(0.5)?.unary(Unary::Floor),
            Self::Floor => positions.unary(Unary::Floor),
            Self::Ceil => positions.unary(Unary::Ceil),
        }
    }
}

/// Reads the scales or the sizes. Opset 11 needs both inputs, and leaves one of them empty.
fn stretches(c: &Call<'_>, x: Term<'_>, method: &Method) -> Result<Vec<Stretch>> {
    let given = |position| c.optional(position).filter(|list| !list.is_empty());
    let axes = c.axes(4, x.rank())?.unwrap_or_else(|| (0..x.rank()).collect());
    let from = axes.iter().map(|&axis| x.dim(axis)).collect::<Result<Vec<_>>>()?;
    let scales = match c.floats("scales")? {
        Some(scales) => Some(scales.iter().map(|&scale| f64::from(scale)).collect()),
        None => given(if c.opset < 11 { 1 } else { 2 }).map(Term::to_floats).transpose()?,
    };
    let targets: Vec<_> = match (scales, given(3)) {
        (_, Some(sizes)) => fit_sizes(c, &from, sizes.to_dims()?)?,
        (Some(scales), None) => {
            ensure!(scales.len() == axes.len(), "{scales:?} is not one scale for each of {} axes", axes.len());
            ensure!(scales.iter().all(|&scale| scale > 0.0), "the scales {scales:?} are not all positive");
            from.iter().zip(scales).map(|(size, scale)| (scaled_size(size, scale), Some(scale))).collect()
        }
        (None, None) => return Err(invalid!("it has neither scales nor sizes")),
    };
    let region = given(1).filter(|_| method.mapping == Mapping::Crop).map(Term::to_floats).transpose()?;
    let region = region.unwrap_or_else(|| [vec![0.0; axes.len()], vec![1.0; axes.len()]].concat());
    ensure!(region.len() == 2 * axes.len(), "the region {region:?} is not two bounds for each of {} axes", axes.len());
    let stretch = |(position, (to, scale)): (usize, (Dim, Option<f64>))| {
        let crop = (region[position], region[axes.len() + position]);
        Stretch { axis: axes[position], from: from[position].clone(), to, scale, crop }
    };
    Ok(targets.into_iter().enumerate().map(stretch).collect())
}

/// The product in float32, rounded down. A scale that stands for a simple fraction keeps a free size free.
fn scaled_size(size: &Dim, scale: f64) -> Dim {
    const DENOMINATORS: RangeInclusive<i64> = 1..=128;
    /// Below this, no rounding carries a product across a whole number.
    const EXACT: i64 = 1 << 22;
    // A scale further below its fraction than this could fall short of a whole product.
    let (lowest, highest) = (-(2f64.powi(-25)), 2f64.powi(-24));
    let fraction = |below: i64| {
        let above = (scale * below as f64).round();
        (lowest..=highest).contains(&(scale * below as f64 / above - 1.0)).then_some((above as i64, below))
    };
    match DENOMINATORS.into_iter().find_map(fraction) {
        Some((above, below)) if below == 1 || (size * above).less_than(EXACT) => (size * above).floor_div(below),
        _ => Dim::fixed((size.pin() as f32 * scale as f32) as i64),
    }
}

fn fit_sizes(c: &Call<'_>, from: &[Dim], to: Vec<Dim>) -> Result<Vec<(Dim, Option<f64>)>> {
    type Pick = Option<fn(f64, f64) -> f64>;
    ensure!(to.len() == from.len(), "{to:?} is not one size for each of {} axes", from.len());
    let policies: [(&str, Pick); 3] =
        [("stretch", None), ("not_larger", Some(f64::min)), ("not_smaller", Some(f64::max))];
    let Some(pick) = c.choice("keep_aspect_ratio_policy", &policies)? else {
        return Ok(to.into_iter().map(|size| (size, None)).collect());
    };
    let scale = from.iter().zip(&to).map(|(from, to)| to.pin() as f64 / from.pin() as f64).fold(f64::NAN, pick);
    Ok(from.iter().map(|size| (Dim::fixed((size.pin() as f64 * scale).round() as i64), Some(scale))).collect())
}

impl Stretch {
    fn whole_factor(&self) -> Option<i64> {
        match self.scale {
            Some(scale) => (scale.fract() == 0.0).then_some(scale as i64),
            None if self.from == self.to => Some(1),
            // The general form is right for any sizes, so the short cut is taken only where it always applies.
            None => self.to.exact_div(&self.from)?.as_fixed(),
        }
    }

    fn scale<'a>(&self, c: &Call<'a>) -> Result<Term<'a>> {
        match self.scale {
            Some(scale) => Ok(c.builder.scalar(DType::F32, scale)),
            None => real(c, &self.to)?.div(real(c, &self.from)?),
        }
    }

    /// For each element of the result, where it lies in the input.
    fn positions<'a>(&self, c: &Call<'a>, mapping: Mapping) -> Result<Term<'a>> {
        let (x, scale) = (c.builder.iota(&self.to)?.cast(DType::F32)?, self.scale(c)?);
        let (from, to) = (real(c, &self.from)?, real(c, &self.to)?);
        let half_pixel = || x.add(0.5)?.div(scale)?.sub(0.5);
        let corner_to_corner = || x.mul(from.sub(1.0)?)?.div(to.sub(1.0)?);
        let (start, end) = self.crop;
        match mapping {
            Mapping::PytorchHalfPixel | Mapping::AlignCorners if self.to.equals(1) => Ok(x),
            Mapping::Crop if self.to.equals(1) => x.add(from.sub(1.0)?.mul(0.5 * (start + end))?),
            Mapping::HalfPixel | Mapping::PytorchHalfPixel => half_pixel(),
            Mapping::HalfPixelSymmetric => half_pixel()?.add(from.sub(to.div(scale)?)?.mul(0.5)?),
            Mapping::AlignCorners => corner_to_corner(),
            Mapping::Asymmetric => x.div(scale),
            Mapping::HalfPixelForNearest => x.add(0.5)?.div(scale),
            Mapping::Crop => corner_to_corner()?.mul(end - start)?.add(from.sub(1.0)?.mul(start)?),
        }
    }

    /// Whole positions as indices within the input.
    fn clamp<'a>(&self, c: &Call<'a>, positions: Term<'a>) -> Result<Term<'a>> {
        positions.cast(DType::I64)?.max(0.0)?.min(c.builder.size(&(&self.from - 1), DType::I64)?)
    }
}

/// The weight of a sample at this distance, in Keys' cubic convolution with the parameter `a`.
pub(super) fn cubic_weight(distance: Term<'_>, a: f64) -> Result<Term<'_>> {
    let near = distance.mul(a + 2.0)?.sub(a + 3.0)?.mul(distance)?.mul(distance)?.add(1.0)?;
    let far = distance.sub(5.0)?.mul(distance)?.add(8.0)?.mul(distance)?.sub(4.0)?.mul(a)?;
    distance.less(1.0)?.select(near, distance.less(2.0)?.select(far, 0.0)?)
}

/// A weighted sum of the elements around each position. Antialiasing widens the filter as the axis shrinks.
fn interpolate<'a>(c: &Call<'a>, x: Term<'a>, stretch: &Stretch, positions: Term<'a>, mode: Mode) -> Result<Term<'a>> {
    /// Up to this many taps, a gather for each fuses into one pass over the result.
    const UNROLLED: i64 = 4;
    let scale = if c.flag("antialias", false)? { stretch.scale(c)?.to_float()?.min(1.0) } else { 1.0 };
    let radius = (if mode == Mode::Cubic { 2.0 } else { 1.0 } / scale).ceil();
    let count = (2.0 * radius) as i64;
    let offsets = c.builder.iota(&count.into())?.cast(DType::F32)?.sub(radius - 1.0)?.unsqueeze(1)?;
    let taps = positions.unary(Unary::Floor)?.add(offsets)?;
    let distance = taps.sub(positions)?.unary(Unary::Abs)?.scaled(scale)?;
    let mut weights = match mode {
        Mode::Cubic => cubic_weight(distance, c.float_or("cubic_coeff_a", -0.75)?)?,
        _ => distance.like(1.0).sub(distance)?.max(0.0)?,
    };
    let (indices, excludes_outside) = (stretch.clamp(c, taps)?, c.flag("exclude_outside", false)?);
    if excludes_outside {
        weights = indices.cast(DType::F32)?.equal(taps)?.select(weights, 0.0)?;
    }
    if excludes_outside || scale < 1.0 {
        weights = weights.div(weights.reduce(Reduce::Sum, &[0])?)?;
    }
    let (axis, rank, weights) = (stretch.axis, x.rank(), weights.cast(x.dtype())?);
    if count > UNROLLED {
        let weights = weights.replace_axes(2..2, &vec![Dim::fixed(1); rank - axis - 1])?;
        return x.take(axis, indices)?.mul(weights)?.reduce(Reduce::Sum, &[axis])?.squeeze(axis);
    }
    let tap = |tap: usize| x.take(axis, indices.element(0, tap)?)?.mul(weights.narrow(0, tap, 1)?.along(axis, rank)?);
    (1..count as usize).try_fold(tap(0)?, |sum, next| sum.add(tap(next)?))
}
