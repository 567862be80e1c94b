//! Pictures as inputs.

use std::io::Cursor;

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};
use image::imageops::FilterType;
use image::{DynamicImage, ImageDecoder, ImageReader};
use ketch::{DType, Extent, Tensor};

/// How a sample from 0 to 255 becomes an element: `(sample * scale - mean) / std`.
#[derive(Args, Clone, Default)]
pub struct Pixels {
    /// Multiply a picture's samples, from 0 to 255, by this [default: 1/255 for floats]
    #[arg(long, value_name = "X", value_parser = fraction)]
    pub scale: Option<f32>,
    /// Then subtract this, or one for each of the input's channels
    #[arg(long, value_name = "X,...", value_delimiter = ',', allow_hyphen_values = true)]
    pub mean: Vec<f32>,
    /// Then divide by this, or by one for each channel
    #[arg(long, value_name = "X,...", value_delimiter = ',')]
    pub std: Vec<f32>,
    /// The order of the input's channels [default: rgb]
    #[arg(long, value_name = "ORDER")]
    pub channel_order: Option<Order>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Order {
    Rgb,
    Bgr,
}

fn fraction(text: &str) -> Result<f32, &'static str> {
    let (above, below) = text.split_once('/').unwrap_or((text, "1"));
    let value = above.parse::<f32>().ok().zip(below.parse::<f32>().ok()).map(|(above, below)| above / below);
    value.filter(|value| value.is_finite()).ok_or("expected a number or a fraction, such as 1/255")
}

impl Pixels {
    /// With what it leaves open taken from others.
    pub fn or(&self, others: Self) -> Self {
        let list = |own: &Vec<f32>, other| if own.is_empty() { other } else { own.clone() };
        Self {
            scale: self.scale.or(others.scale),
            mean: list(&self.mean, others.mean),
            std: list(&self.std, others.std),
            channel_order: self.channel_order.or(others.channel_order),
        }
    }
}

fn for_each_channel(option: &str, values: &[f32], default: f32, channels: usize) -> Result<Vec<f32>> {
    ensure!(
        values.len() <= 1 || values.len() == channels,
        "{option} has {} values for {channels} channels",
        values.len()
    );
    Ok((0..channels).map(|channel| *values.get(channel).or(values.first()).unwrap_or(&default)).collect())
}

/// Which axes of an input hold a picture. Any others are a batch of copies.
struct Axes {
    channels: Option<usize>,
    height: usize,
    width: usize,
}

/// The picture in a file, turned upright.
pub fn decode(bytes: &[u8]) -> Result<DynamicImage> {
    let mut decoder = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?.into_decoder()?;
    let (orientation, mut limits) = (decoder.orientation()?, image::Limits::default());
    limits.reserve(decoder.total_bytes())?;
    let mut picture = DynamicImage::from_decoder(decoder)?;
    picture.apply_orientation(orientation);
    Ok(picture)
}

fn fixed_sizes(declared: Option<&[Extent]>) -> Vec<Option<usize>> {
    let fixed = |extent: &Extent| if let Extent::Fixed(size) = extent { Some(*size) } else { None };
    declared.map_or(vec![None; 4], |shape| shape.iter().map(fixed).collect())
}

/// The width and height of an input, where they are fixed.
pub fn size_of(declared: Option<&[Extent]>) -> Result<[Option<usize>; 2]> {
    let sizes = fixed_sizes(declared);
    Axes::of(&sizes).map(|axes| [sizes[axes.width], sizes[axes.height]])
}

/// Grey, RGB or RGBA, stretched to the input's size.
pub fn tensor(picture: &DynamicImage, dtype: DType, declared: Option<&[Extent]>, pixels: &Pixels) -> Result<Tensor> {
    let sizes = fixed_sizes(declared);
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
    let scale = pixels.scale.map_or(if dtype.is_float() { 1.0 } else { 255.0 }, |scale| 255.0 * scale);
    let mean = for_each_channel("--mean", &pixels.mean, 0.0, channels)?;
    let deviation = for_each_channel("--std", &pixels.std, 1.0, channels)?;
    ensure!(!deviation.contains(&0.0), "--std cannot be zero");
    let is_reversed = pixels.channel_order == Some(Order::Bgr) && channels > 1;
    for (position, element) in tensor.elements_mut::<f32>()?.iter_mut().enumerate() {
        let at = |axis: usize| position / strides[axis] % shape[axis];
        let channel = axes.channels.map_or(0, at);
        let source = if is_reversed && channel < 3 { 2 - channel } else { channel };
        let sample = samples[(at(axes.height) * width + at(axes.width)) * channels + source];
        let value = (sample * scale - mean[channel]) / deviation[channel];
        *element = if dtype.is_float() { value } else { value.round() };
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
