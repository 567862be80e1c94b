//! Draws labelled boxes.

use std::ops::Range;

use image::{Rgb, RgbImage};
use noto_sans_mono_bitmap::{FontWeight, RasterHeight, get_raster, get_raster_width};

const FONT: (FontWeight, RasterHeight) = (FontWeight::Regular, RasterHeight::Size16);
/// Lines and letters grow by a step for each so many pixels of a picture's longer side.
const STEP: u32 = 1000;

/// Light enough for black letters. Hues a golden angle apart keep neighbouring classes distinct.
fn colour(class: usize) -> Rgb<u8> {
    let hue = (class % 1000) as f32 * 2.4 + 2.0;
    Rgb([0.0, 1.0, 2.0].map(|third| (170.0 + 85.0 * (hue - third * std::f32::consts::TAU / 3.0).cos()) as u8))
}

fn paint(picture: &mut RgbImage, columns: Range<u32>, rows: Range<u32>, colour: Rgb<u8>) {
    for y in rows.start..rows.end.min(picture.height()) {
        (columns.start..columns.end.min(picture.width())).for_each(|x| picture.put_pixel(x, y, colour));
    }
}

/// The corners are left, top, right and bottom, in pixels.
pub fn labelled_box(picture: &mut RgbImage, corners: [f32; 4], class: usize, label: &str) {
    let [left, top, right, bottom] = corners.map(|corner| corner.round() as u32);
    let (zoom, colour) = (picture.width().max(picture.height()).div_ceil(STEP), colour(class));
    for x in [left, right.saturating_sub(2 * zoom)] {
        paint(picture, x..x + 2 * zoom, top..bottom, colour);
    }
    for y in [top, bottom.saturating_sub(2 * zoom)] {
        paint(picture, left..right, y..y + 2 * zoom, colour);
    }

    let glyph = |letter| get_raster(letter, FONT.0, FONT.1).or_else(|| get_raster('?', FONT.0, FONT.1));
    let glyphs: Vec<_> = format!(" {label} ").chars().take(80).filter_map(glyph).collect();
    let (advance, height) = (get_raster_width(FONT.0, FONT.1) as u32 * zoom, FONT.1.val() as u32 * zoom);
    // Above the box if there is room, and never past the right edge.
    let left = left.min(picture.width().saturating_sub(advance * glyphs.len() as u32));
    let top = top.checked_sub(height).unwrap_or(top);
    for (glyph, start) in glyphs.iter().zip((left..).step_by(advance as usize)) {
        for (row, y) in glyph.rows().zip((top..).step_by(zoom as usize)) {
            for (&ink, x) in row.iter().zip((start..).step_by(zoom as usize)) {
                let shade = colour.0.map(|channel| (u32::from(channel) * u32::from(255 - ink) / 255) as u8);
                paint(picture, x..x + zoom, y..y + zoom, Rgb(shade));
            }
        }
    }
}
