//! Reads back what a step wrote, so that two ways to compute it can be compared.

use std::ops::Range;

use ketch_ir::{DType, Tensor};

use crate::Result;
use crate::exec::program::Loaded;
use crate::exec::stepping::Stepper;
use crate::plan::{Region, Step};

/// A region larger than all its windows together is compared only in them. They include both its ends.
const WINDOWS: usize = 4;
const WINDOW_BYTES: usize = 64 << 10;
/// Every float made of this byte is NaN.
const POISON: u8 = 0xff;
/// Beside a typical result. Split float32 is fifty times as near, and would be further if it lacked a product.
const FLOAT32_ERROR: f64 = 3e-4;

/// Some of a step's results, one tensor for each window.
pub(crate) struct Sample(Vec<Tensor>);

impl Sample {
    /// Runs the step over poisoned memory. `dtypes` gives each buffer's element type.
    pub fn of_run(instance: &Stepper<'_>, step: &Step, function: &Loaded, dtypes: &[DType]) -> Result<Self> {
        let buffers = &instance.program.plan().buffers;
        // A step builds on what it also reads, such as the ends of a range.
        let is_result = |region: &&Region| !buffers[region.buffer.0].is_workspace && !step.reads.contains(region);
        let results = step.writes.iter().filter(is_result);
        let windows: Vec<_> = results.flat_map(|region| windows(region).map(move |window| (region, window))).collect();
        for (region, window) in &windows {
            // The gaps between runs belong to other values.
            let mut bytes = instance.read(region, window)?;
            parts(region, window).for_each(|part| bytes[part].fill(POISON));
            instance.transfer(instance.address(region, window), bytes.as_ptr() as usize, bytes.len())?;
        }
        instance.run_step(step, function)?;
        let results = |(region, window): &(&Region, Range<usize>)| {
            let (bytes, dtype) = (instance.read(region, window)?, dtypes[region.buffer.0]);
            let written = parts(region, window).map(|part| &bytes[part]).collect::<Vec<_>>().concat();
            Ok(Tensor::from_bytes(dtype, &[written.len() / dtype.bytes()], &written)?)
        };
        Ok(Self(windows.iter().map(results).collect::<Result<_>>()?))
    }

    /// Where they differ by more than another order of summing explains, if they do.
    pub fn departure_from(&self, expected: &Self) -> Option<String> {
        if self.0.len() != expected.0.len() {
            return Some("they write different regions".to_owned());
        }
        self.0.iter().zip(&expected.0).enumerate().find_map(|(window, (actual, expected))| {
            let (Ok(a), Ok(b)) = (actual.to_f64(), expected.to_f64()) else { return Some("unreadable".to_owned()) };
            let differing =
                || (0..a.len().min(b.len())).filter(|&at| a[at] != b[at] && !(a[at].is_nan() && b[at].is_nan()));
            let square = |at: usize| (a[at] - b[at]).powi(2).abs();
            let error: f64 = differing().map(square).sum();
            let size: f64 = b.iter().filter(|b| b.is_finite()).map(|b| b * b).sum();
            // Even float32 results may come from operands that were rounded after a different maximum.
            // A step between 8-bit floats is up to an eighth, and their sums differ enough to take it now and then.
            let share = if expected.dtype().is_fp8() { 1e-3 } else { 1e-4 };
            if error <= share * size + 1e-12 * b.len() as f64 {
                return None;
            }
            let (worst, count) = (differing().max_by(|&x, &y| square(x).total_cmp(&square(y)))?, differing().count());
            Some(format!(
                "{count} elements of window {window} differ, and number {worst} is {}, not {}",
                a[worst], b[worst]
            ))
        })
    }

    /// Whether most results agree as closely as two ways of summing in float32 do. A few may not, where an epilogue rounds.
    pub fn is_as_exact_as(&self, expected: &Self) -> bool {
        self.0.iter().zip(&expected.0).all(|(actual, expected)| {
            let (Ok(a), Ok(b)) = (actual.to_f64(), expected.to_f64()) else { return false };
            let pairs = || a.iter().zip(&b).filter(|(_, b)| b.is_normal());
            let (count, size) = (pairs().count(), pairs().map(|(_, b)| b * b).sum::<f64>());
            let limit = FLOAT32_ERROR * (size / count as f64).sqrt();
            2 * pairs().filter(|(a, b)| (*a - *b).abs() > limit).count() <= count
        })
    }
}

/// Ranges of bytes from the region's start.
fn windows(region: &Region) -> impl Iterator<Item = Range<usize>> + use<> {
    let span = region.runs.saturating_sub(1) * region.stride + region.run_bytes;
    let (count, bytes) = if span <= WINDOWS * WINDOW_BYTES { (1, span) } else { (WINDOWS, WINDOW_BYTES) };
    (0..count).map(move |number| {
        let start = (span - bytes) * number / (WINDOWS - 1);
        start / 8 * 8..(start + bytes).next_multiple_of(8).min(span)
    })
}

/// The region's runs within a window, from the window's start.
fn parts(region: &Region, window: &Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
    let (Region { stride, run_bytes, .. }, Range { start, end }) = (*region, window.clone());
    let starts = (start / stride * stride..end).step_by(stride);
    starts
        .map(move |run| run.max(start) - start..(run + run_bytes).clamp(start, end) - start)
        .filter(|part| !part.is_empty())
}
