//! The layouts in which detectors give their boxes.

use anyhow::{Result, anyhow};
use ketch::{DType, Tensor};

use super::{Detection, Filter, Kind};
use crate::report::tensor_type;

const STRIDES: [usize; 3] = [8, 16, 32];
/// For each stride, the widths and heights that a three-output YOLO scales.
const ANCHORS: [[[f32; 2]; 3]; 3] = [
    [[12.0, 16.0], [19.0, 36.0], [40.0, 28.0]],
    [[36.0, 75.0], [76.0, 55.0], [72.0, 146.0]],
    [[142.0, 110.0], [192.0, 243.0], [459.0, 401.0]],
];

/// What a model found.
pub struct Found {
    pub objects: Vec<Detection>,
    /// How many classes it has, if its outputs show that.
    pub classes: Option<usize>,
}

struct Decoder {
    /// The input's width and height.
    size: [usize; 2],
    least_score: f32,
    candidates: Vec<Detection>,
}

/// Each cell's column, row and stride, in the order in which YOLOX lists them.
fn cells([width, height]: [usize; 2]) -> impl Iterator<Item = [f32; 3]> {
    let grid = move |stride: usize| {
        let (columns, rows) = (width.div_ceil(stride), height.div_ceil(stride));
        (0..columns * rows).map(move |cell| [cell % columns, cell / columns, stride].map(|value| value as f32))
    };
    STRIDES.into_iter().flat_map(grid)
}

/// The first of the best scores, with its position.
fn best(scores: impl IntoIterator<Item = f32>) -> (usize, f32) {
    scores.into_iter().enumerate().fold((0, f32::MIN), |best, next| if next.1 > best.1 { next } else { best })
}

fn describe(outputs: &[Tensor]) -> String {
    outputs.iter().map(tensor_type).collect::<Vec<_>>().join(", ")
}

/// The kind that these outputs, for any picture of this width and height, belong to.
pub fn recognise(outputs: &[Tensor], size: [usize; 2]) -> Result<Kind> {
    let shapes: Vec<_> = outputs.iter().map(Tensor::shape).collect();
    Ok(match shapes[..] {
        [[_, 7]] => Kind::YoloNas,
        [[1, _, 4], [1, _, _]] => Kind::RfDetr,
        [[1, _], [1, _, 4], [1, _]] => Kind::DFine,
        [&[1, count, row @ 5..=usize::MAX]] if count == cells(size).count() => {
            // YOLOX gives offsets within a cell, where the others give pixels.
            let values = outputs[0].cast(DType::F32)?;
            let mean = values.elements::<f32>()?.iter().step_by(row).sum::<f32>() / count as f32;
            if mean < size[0] as f32 / 4.0 { Kind::Yolox } else { Kind::YoloGeneric }
        }
        [&[1, rows, count]] if rows < count => Kind::YoloGeneric,
        [a, b, c] if [a, b, c].iter().all(|shape| shape.len() >= 4) => Kind::YoloGeneric,
        _ => anyhow::bail!(
            "the outputs, {}, are not those of a detector that Ketch knows: try --type",
            describe(outputs)
        ),
    })
}

pub fn decode(kind: Kind, outputs: &[Tensor], size: [usize; 2], filter: Filter) -> Result<Found> {
    let floats = outputs.iter().map(|output| output.cast(DType::F32)).collect::<ketch::Result<Vec<_>>>()?;
    let parts = floats.iter().map(|output| Ok((output.shape(), output.elements::<f32>()?)));
    let mut parts = parts.collect::<Result<Vec<_>>>()?;
    let mut decoder = Decoder { size, least_score: filter.score, candidates: Vec::new() };
    let mismatch = || anyhow!("the outputs, {}, are not those of {kind:?} at {size:?} pixels", describe(outputs));
    let classes = match (kind, &mut parts[..]) {
        (Kind::YoloGeneric, &mut [(&[1, rows @ 5..=usize::MAX, anchors], values)]) if rows <= anchors => {
            decoder.yolo_by_class(values, anchors);
            Some(rows - 4)
        }
        (Kind::YoloGeneric, &mut [(&[1, _, row @ 5..=usize::MAX], values)]) => {
            values.chunks_exact(row).for_each(|row| decoder.add_centred(best(row[4..].iter().copied()), row));
            Some(row - 4)
        }
        (Kind::YoloGeneric, levels @ [_, _, _]) => {
            levels.sort_by_key(|level| std::cmp::Reverse(level.1.len()));
            let each = levels.iter().enumerate().map(|(level, part)| decoder.yolo_level(level, part.1));
            each.collect::<Option<Vec<_>>>().ok_or_else(mismatch)?.pop()
        }
        (Kind::Yolox, &mut [(&[1, count, row @ 6..=usize::MAX], values)]) if count == cells(size).count() => {
            values.chunks_exact(row).zip(cells(size)).for_each(|(row, cell)| decoder.yolox_cell(row, cell));
            Some(row - 5)
        }
        (Kind::YoloNas, &mut [([.., 7], values)]) => {
            for row in values.chunks_exact(7).take_while(|row| row[6] >= 0.0) {
                decoder.add((row[6] as usize, row[5]), [row[1], row[2], row[3], row[4]]);
            }
            None
        }
        (Kind::RfDetr, &mut [(&[1, count, 4], boxes), (&[1, same, row @ 2..=usize::MAX], logits)]) if count == same => {
            boxes
                .chunks_exact(4)
                .zip(logits.chunks_exact(row))
                .for_each(|(place, logits)| decoder.query(place, logits));
            Some(row - 1)
        }
        (Kind::DFine, &mut [(_, labels), ([.., 4], boxes), (_, scores)])
            if [4 * labels.len(), 4 * scores.len()] == [boxes.len(); 2] =>
        {
            for ((&label, &corners), &score) in labels.iter().zip(boxes.as_chunks().0).zip(scores) {
                decoder.add((label as usize, score), corners);
            }
            None
        }
        _ => return Err(mismatch()),
    };
    // YOLO-NAS has suppressed overlaps itself.
    let filter = if kind == Kind::YoloNas { Filter { overlap: f32::INFINITY, ..filter } } else { filter };
    Ok(Found { objects: filter.apply(decoder.candidates), classes })
}

impl Decoder {
    /// With corners in pixels.
    fn add(&mut self, (class, score): (usize, f32), corners: [f32; 4]) {
        if score > self.least_score {
            let corners = std::array::from_fn(|side| corners[side] / self.size[side % 2] as f32);
            self.candidates.push(Detection { class, score, corners });
        }
    }

    /// With the centre and then the size, in pixels.
    fn add_centred(&mut self, best: (usize, f32), place: &[f32]) {
        let (x, y, across, down) = (place[0], place[1], place[2] / 2.0, place[3] / 2.0);
        self.add(best, [x - across, y - down, x + across, y + down]);
    }

    /// A row for each coordinate and class. One pass along the rows finds the few anchors that are worth a second.
    fn yolo_by_class(&mut self, values: &[f32], anchors: usize) {
        let (places, scores) = values.split_at(4 * anchors);
        let mut greatest = vec![f32::MIN; anchors];
        for row in scores.chunks_exact(anchors) {
            greatest.iter_mut().zip(row).for_each(|(greatest, &score)| *greatest = greatest.max(score));
        }
        for (anchor, _) in
            greatest.iter().enumerate().filter(|(_, score)| **score > self.least_score).collect::<Vec<_>>()
        {
            let place: [f32; 4] = std::array::from_fn(|row| places[row * anchors + anchor]);
            self.add_centred(best(scores[anchor..].iter().step_by(anchors).copied()), &place);
        }
    }

    /// `[3, 5 + classes, height, width]`, after a sigmoid. It gives the number of classes, if the sizes fit.
    fn yolo_level(&mut self, level: usize, values: &[f32]) -> Option<usize> {
        let (stride, [columns, rows]) = (STRIDES[level] as f32, self.size.map(|size| size.div_ceil(STRIDES[level])));
        let cells = columns * rows;
        let fields =
            values.len().checked_div(3 * cells).filter(|&fields| fields > 5 && 3 * cells * fields == values.len())?;
        for (planes, anchor) in values.chunks_exact(fields * cells).zip(ANCHORS[level]) {
            for cell in 0..cells {
                let field = |field: usize| planes[field * cells + cell];
                if field(4) > self.least_score {
                    let centre = |axis, cell: usize| (2.0 * field(axis) - 0.5 + cell as f32) * stride;
                    let extent = |axis: usize| (2.0 * field(2 + axis)).powi(2) * anchor[axis];
                    let place = [centre(0, cell % columns), centre(1, cell / columns), extent(0), extent(1)];
                    self.add_centred(best((5..fields).map(|class| field(4) * field(class))), &place);
                }
            }
        }
        Some(fields - 5)
    }

    fn yolox_cell(&mut self, row: &[f32], [column, line, stride]: [f32; 3]) {
        if row[4] > self.least_score {
            let place = [row[0] + column, row[1] + line, row[2].exp(), row[3].exp()].map(|value| value * stride);
            self.add_centred(best(row[5..].iter().map(|score| row[4] * score)), &place);
        }
    }

    /// One of RF-DETR's, whose first logit stands for the background.
    fn query(&mut self, place: &[f32], logits: &[f32]) {
        let (class, logit) = best(logits[1..].iter().copied());
        let mut total = 0.0;
        // Most queries are out of the running after a few terms.
        let is_likely = logits.iter().all(|other| {
            total += (other - logit).exp();
            total * self.least_score < 1.0
        });
        if is_likely {
            let place: [f32; 4] = std::array::from_fn(|field| place[field] * self.size[field % 2] as f32);
            self.add_centred((class, total.recip()), &place);
        }
    }
}
