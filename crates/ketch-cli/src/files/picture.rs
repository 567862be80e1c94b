//! Pictures as inputs.

use std::io::Cursor;

use anyhow::{Result, bail, ensure};
use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageReader};
use ketch::{DType, Extent, Tensor};

/// Which axes of an input hold a picture. Any others are a batch of copies.
struct Axes {
    channels: Option<usize>,
    height: usize,
    width: usize,
}

/// Grey, RGB or RGBA, stretched to the input's size. Floats run from 0 to 1, and integers from 0 to 255.
pub fn decode(bytes: &[u8], dtype: DType, declared: Option<&[Extent]>) -> Result<Tensor> {
    let mut decoder = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?.into_decoder()?;
    let orientation = decoder.orientation()?;
    let mut picture = DynamicImage::from_decoder(decoder)?;
    picture.apply_orientation(orientation);

    let fixed = |extent: &Extent| if let Extent::Fixed(size) = extent { Some(*size) } else { None };
    let sizes = declared.map_or(vec![None; 4], |shape| shape.iter().map(fixed).collect());
    let axes = Axes::of(&sizes)?;
    let size = |(axis, size): (usize, &Option<usize>)| match *size {
        Some(size) => size,
        None if axis == axes.height => picture.height() as usize,
        None if axis == axes.width => picture.width() as usize,
        None if Some(axis) == axes.channels => 3,
        None => 1,
    };
    let shape: Vec<_> = sizes.iter().enumerate().map(size).collect();
    let mut tensor = Tensor::zeros(DType::F32, &shape)?;
    let (width, height) = (shape[axes.width], shape[axes.height]);
    ensure!((1..=1 << 28).contains(&(width * height)), "no picture can be resized to {width} by {height} pixels");
    let picture = picture.resize_exact(width as u32, height as u32, FilterType::Triangle);
    let channels = axes.channels.map_or(1, |axis| shape[axis]);
    let samples = match channels {
        1 => picture.to_luma32f().into_raw(),
        3 => picture.to_rgb32f().into_raw(),
        _ => picture.to_rgba32f().into_raw(),
    };
    let strides: Vec<usize> = (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect();
    for (position, element) in tensor.elements_mut::<f32>()?.iter_mut().enumerate() {
        let at = |axis: usize| position / strides[axis] % shape[axis];
        let sample = samples[(at(axes.height) * width + at(axes.width)) * channels + axes.channels.map_or(0, at)];
        *element = if dtype.is_float() { sample } else { (sample * 255.0).round() };
    }
    Ok(tensor.cast(dtype)?)
}

impl Axes {
    fn of(sizes: &[Option<usize>]) -> Result<Self> {
        let (rank, is_channels) = (sizes.len(), |axis: usize| matches!(sizes[axis], Some(1 | 3 | 4)));
        let planar = || Self { channels: rank.checked_sub(3), height: rank - 2, width: rank - 1 };
        Ok(match rank {
            2 => planar(),
            3.. if is_channels(rank - 1) && !is_channels(rank - 3) => {
                Self { channels: Some(rank - 1), height: rank - 3, width: rank - 2 }
            }
            3.. if is_channels(rank - 3) || sizes[rank - 3].is_none() => planar(),
            _ => bail!("it is a picture, but the input has no axes for a height, a width and 1, 3 or 4 channels"),
        })
    }
}
