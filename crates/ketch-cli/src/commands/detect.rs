//! `ketch detect`.

use std::collections::HashSet;
use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use image::imageops::{self, FilterType};
use image::{DynamicImage, ImageFormat, Rgb, RgbImage};
use ketch::{DType, Model, Session, Tensor};
use serde_json::json;

use crate::arguments::{Compiling, share};
use crate::detection::{self, Filter, Kind, draw, labels};
use crate::files::picture::{self, Order, Pixels};
use crate::model_file::ModelFile;
use crate::report::{Report, printable, table};
use crate::{files, terminal};

/// The grey that YOLO is trained to see around a picture.
const BORDER: Rgb<u8> = Rgb([114; 3]);

#[derive(Args)]
pub struct Detect {
    #[command(flatten)]
    model: ModelFile,
    /// PNG, JPEG or WebP files
    #[arg(required = true, value_name = "IMAGE")]
    images: Vec<PathBuf>,
    /// Draw the boxes into this picture, or for several images into this folder
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The kind of detector, if its outputs do not show it
    #[arg(long = "type", value_name = "KIND")]
    kind: Option<Kind>,
    /// A text file with a class's name on each line [default: the model's own, or COCO's]
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
    /// The score that an object must exceed
    #[arg(long, value_name = "X", default_value_t = 0.4, value_parser = share)]
    threshold: f32,
    /// The intersection over union above which the worse of two boxes is dropped
    #[arg(long, value_name = "X", default_value_t = 0.4, value_parser = share)]
    overlap: f32,
    /// The width and height to run at, where the model leaves them free
    #[arg(long, value_name = "PIXELS", default_value_t = 640, value_parser = clap::value_parser!(u16).range(1..=8192))]
    size: u16,
    #[command(flatten)]
    pixels: Pixels,
    #[command(flatten)]
    compiling: Compiling,
}

struct Detector {
    model: Model,
    session: Session,
    /// The input's width and height.
    size: [usize; 2],
}

/// Where a picture lies on the input: its left and top edges, and its width and height.
type Frame = [u32; 4];

impl Detect {
    pub fn execute(self) -> Result<Report> {
        let (destinations, model) = (self.destinations()?, self.model.open()?);
        let read = |path: &PathBuf| {
            let names = labels::parse(&files::text(&fs::read(path).with_context(|| format!("cannot read {path:?}"))?));
            ensure!(!names.is_empty(), "{path:?} has no labels: it should have one on each line");
            Ok(names)
        };
        let names = self.labels.as_ref().map(read).transpose()?.or_else(|| labels::of(&model));
        let size = picture::size_of(detection::picture_input(&model)?.shape.as_deref())?;
        let size = size.map(|side| side.unwrap_or(self.size.into()));
        ensure!(size.iter().all(|side| (1..=1 << 14).contains(side)), "no picture can be resized to {size:?} pixels");
        let mut detector = Detector { session: model.compile(&self.compiling.options())?.session()?, model, size };
        let kind = self.kind.map_or_else(|| detector.recognise(), Ok)?;

        let (mut text, mut entries, mut succeeded) = (String::new(), Vec::new(), true);
        for (image, destination) in self.images.iter().zip(destinations) {
            match self.examine(&mut detector, kind, names.as_deref(), image, destination.as_deref()) {
                Ok(report) => {
                    text += &report.text;
                    entries.push(report.json);
                }
                Err(error) => {
                    terminal::say(&format!("error: {error:#}"));
                    entries.push(json!({ "file": image.to_string_lossy(), "error": format!("{error:#}") }));
                    succeeded = false;
                }
            }
        }
        Ok(Report { text, json: json!({ "type": format!("{kind:?}").to_lowercase(), "images": entries }), succeeded })
    }

    /// Where each image is drawn, which is never over an image that is to be read.
    fn destinations(&self) -> Result<Vec<Option<PathBuf>>> {
        let Some(output) = &self.output else { return Ok(vec![None; self.images.len()]) };
        let mut taken = HashSet::new();
        let within = |(position, image): (usize, &PathBuf)| {
            let mut stem = image.file_stem().unwrap_or_default().to_owned();
            while !taken.insert(stem.clone()) {
                stem.push(format!("_{position}"));
            }
            output.join(stem).with_added_extension("png")
        };
        let paths: Vec<_> = if self.images.len() > 1 || output.is_dir() {
            fs::create_dir_all(output).with_context(|| format!("cannot create {output:?}"))?;
            self.images.iter().enumerate().map(within).collect()
        } else {
            vec![output.clone()]
        };
        let sources: HashSet<_> = self.images.iter().filter_map(|image| image.canonicalize().ok()).collect();
        for path in &paths {
            let is_writable = ImageFormat::from_path(path).is_ok_and(|format| format.writing_enabled());
            ensure!(is_writable, "{path:?} must end in .png, .jpg or .webp");
            ensure!(!path.canonicalize().is_ok_and(|path| sources.contains(&path)), "{path:?} is one of the images");
        }
        Ok(paths.into_iter().map(Some).collect())
    }

    fn examine(
        &self,
        detector: &mut Detector,
        kind: Kind,
        names: Option<&[String]>,
        image: &Path,
        destination: Option<&Path>,
    ) -> Result<Report> {
        let read = || picture::decode(&fs::read(image)?);
        let mut photo = read().with_context(|| format!("cannot read {image:?}"))?.into_rgb8();
        let (canvas, frame) = fit(&photo, kind, detector.size);
        let outputs = detector.run(canvas, &self.pixels.or(pixels_for(kind)))?;
        let filter = Filter { score: self.threshold, overlap: self.overlap, most: usize::MAX };
        let found = detection::decode(kind, &outputs, detector.size, filter)?;
        let (coco, sides) = (labels::coco(found.classes), [photo.width() as f32, photo.height() as f32]);

        let (mut rows, mut objects) = (Vec::new(), Vec::new());
        // The best is drawn last, on top.
        for object in found.objects.iter().rev() {
            let corners: [f32; 4] = std::array::from_fn(|side| {
                let (axis, on_input) = (side % 2, object.corners[side] * detector.size[side % 2] as f32);
                ((on_input - frame[axis] as f32) / frame[2 + axis] as f32).clamp(0.0, 1.0) * sides[axis]
            });
            let name = names.unwrap_or(&coco).get(object.class).filter(|name| !name.is_empty());
            let (name, score) = (name.cloned().unwrap_or_else(|| format!("class {}", object.class)), object.score);
            draw::labelled_box(&mut photo, corners, object.class, &format!("{name} {:.0}%", 100.0 * score));
            let [left, top, right, bottom] = corners;
            objects.insert(0, json!({ "class": object.class, "label": name, "score": score, "box": corners }));
            rows.insert(
                0,
                [name, format!("{score:.2}"), format!("({left:.0}, {top:.0}) to ({right:.0}, {bottom:.0})")],
            );
        }
        if let Some(path) = destination {
            let mut file = Cursor::new(Vec::new());
            photo.write_to(&mut file, ImageFormat::from_path(path)?)?;
            files::write(path, file.get_ref())?;
        }
        let (file, list) = (image.to_string_lossy(), if rows.is_empty() { "  nothing\n".into() } else { table(rows) });
        Ok(Report::success(format!("{}:\n{list}", printable(&file)), json!({ "file": file, "objects": objects })))
    }
}

impl Detector {
    fn run(&mut self, canvas: RgbImage, pixels: &Pixels) -> Result<Vec<Tensor>> {
        let port = detection::picture_input(&self.model)?;
        let (canvas, dtype) = (DynamicImage::from(canvas), port.dtype.unwrap_or(DType::F32));
        let tensor = picture::tensor(&canvas, dtype, port.shape.as_deref(), pixels)?;
        Ok(self.session.run(detection::feed(&self.model, &tensor, self.size)?)?.into_tensors())
    }

    /// From a blank picture, since how to prepare a real one depends on the answer.
    fn recognise(&mut self) -> Result<Kind> {
        let blank = RgbImage::from_pixel(self.size[0] as u32, self.size[1] as u32, BORDER);
        detection::recognise(&self.run(blank, &Pixels::default())?, self.size)
    }
}

/// As each kind is trained.
fn pixels_for(kind: Kind) -> Pixels {
    match kind {
        Kind::Yolox => Pixels { scale: Some(1.0), channel_order: Some(Order::Bgr), ..Pixels::default() },
        Kind::YoloNas => Pixels { scale: Some(1.0), ..Pixels::default() },
        Kind::RfDetr => Pixels { mean: vec![0.485, 0.456, 0.406], std: vec![0.229, 0.224, 0.225], ..Pixels::default() },
        Kind::YoloGeneric | Kind::DFine => Pixels::default(),
    }
}

/// Letterboxes a photo for a YOLO, and stretches it for a transformer, which never saw a border.
fn fit(photo: &RgbImage, kind: Kind, size: [usize; 2]) -> (RgbImage, Frame) {
    let [width, height] = size.map(|side| side as u32);
    let ratio = f64::min(f64::from(width) / f64::from(photo.width()), f64::from(height) / f64::from(photo.height()));
    let [across, down] = [photo.width(), photo.height()].map(|side| ((f64::from(side) * ratio).round() as u32).max(1));
    let frame = match kind {
        Kind::RfDetr | Kind::DFine => [0, 0, width, height],
        Kind::Yolox => [0, 0, across, down],
        Kind::YoloGeneric | Kind::YoloNas => [(width - across) / 2, (height - down) / 2, across, down],
    };
    let (mut canvas, resized) = (
        RgbImage::from_pixel(width, height, BORDER),
        imageops::resize(photo, frame[2], frame[3], FilterType::Triangle),
    );
    imageops::replace(&mut canvas, &resized, frame[0].into(), frame[1].into());
    (canvas, frame)
}
