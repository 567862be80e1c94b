//! From a detector's outputs to the objects that it found. `detect` and `frigate` share this.

mod decode;
pub mod draw;
pub mod labels;

use anyhow::{Result, bail};
use clap::ValueEnum;
use ketch::{DType, Model, Port, Tensor};

pub use self::decode::{decode, recognise};

/// D-FINE's second input.
const SIZES_INPUT: &str = "orig_target_sizes";

/// A layout of outputs. The names are Frigate's.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
#[value(rename_all = "lower")]
pub enum Kind {
    /// YOLOv8, v9, 11 and the like, or the three outputs of v7
    #[value(alias = "yolo-generic")]
    YoloGeneric,
    Yolox,
    YoloNas,
    RfDetr,
    DFine,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Detection {
    pub class: usize,
    pub score: f32,
    /// Left, top, right and bottom, from 0 to 1.
    pub corners: [f32; 4],
}

/// Which candidates to keep.
#[derive(Clone, Copy)]
pub struct Filter {
    pub score: f32,
    /// The intersection over union above which the worse of two goes, whatever their classes.
    pub overlap: f32,
    pub most: usize,
}

/// The input that takes the picture.
pub fn picture_input(model: &Model) -> Result<&Port> {
    match model.inputs().iter().filter(|port| port.name != SIZES_INPUT).collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        ref all => bail!("a detector takes one picture, but this model has {} inputs", all.len()),
    }
}

/// The inputs for a picture of this width and height.
pub fn feed(model: &Model, picture: &Tensor, [width, height]: [usize; 2]) -> Result<Vec<(String, Tensor)>> {
    picture_input(model)?;
    let input = |port: &Port| {
        let sizes = || Tensor::new(&[1, 2], &[height as i64, width as i64]);
        let tensor = if port.name == SIZES_INPUT { sizes()? } else { picture.clone() };
        Ok((port.name.clone(), tensor.cast(port.dtype.unwrap_or(DType::F32))?))
    };
    model.inputs().iter().map(input).collect()
}

impl Detection {
    fn overlap(&self, other: &Self) -> f32 {
        let area = |[left, top, right, bottom]: [f32; 4]| (right - left).max(0.0) * (bottom - top).max(0.0);
        let (a, b) = (self.corners, other.corners);
        let shared = area([a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
        shared / (area(a) + area(b) - shared)
    }
}

impl Filter {
    /// The best first, cut to the picture.
    fn apply(&self, mut candidates: Vec<Detection>) -> Vec<Detection> {
        candidates.retain(|found| found.score > self.score && found.corners.iter().all(|corner| corner.is_finite()));
        candidates.sort_by(|a, b| b.score.total_cmp(&a.score));
        let mut kept: Vec<Detection> = Vec::new();
        for candidate in candidates {
            if kept.len() == self.most {
                break;
            } else if !kept.iter().any(|better| better.overlap(&candidate) > self.overlap) {
                kept.push(candidate);
            }
        }
        kept.iter_mut().for_each(|found| found.corners = found.corners.map(|corner| corner.clamp(0.0, 1.0)));
        kept
    }
}
