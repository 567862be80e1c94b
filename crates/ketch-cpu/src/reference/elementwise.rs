//! Elementwise primitives, a block at a time so that large weights are never widened whole.

use std::ops::Range;

use ketch_ir::{Binary, Compare, Result, Tensor, Unary};

use super::number::Number;

fn by_blocks<N: Number>(out: &mut Tensor, block: impl Fn(Range<usize>) -> Result<Vec<N>>) -> Result<()> {
    const BLOCK: usize = 2048;
    let count = out.len();
    (0..count).step_by(BLOCK).try_for_each(|start| N::write_at(&block(start..count.min(start + BLOCK))?, out, start))
}

fn pairwise<N: Number, R: Number>(a: &Tensor, b: &Tensor, out: &mut Tensor, f: impl Fn(N, N) -> R) -> Result<()> {
    by_blocks(out, |range| {
        let (a, b) = (N::read_range(a, range.clone())?, N::read_range(b, range)?);
        Ok(a.into_iter().zip(b).map(|(a, b)| f(a, b)).collect())
    })
}

/// Takes narrow types too, which no graph casts but a caller's tensor may have.
pub(super) fn cast(x: &Tensor, out: &mut Tensor) -> Result<()> {
    let to = out.dtype();
    if to.is_narrow() {
        out.bytes_mut().iter_mut().zip(x.to_f64()?).for_each(|(code, value)| *code = to.encode(value));
        Ok(())
    } else if x.dtype().is_narrow() {
        f64::write(&x.to_f64()?, out)
    } else if x.dtype().is_float() {
        by_blocks(out, |range| f64::read_range(x, range))
    } else {
        by_blocks(out, |range| i128::read_range(x, range))
    }
}

pub(super) fn unary<N: Number>(unary: Unary, x: &Tensor, out: &mut Tensor) -> Result<()> {
    by_blocks(out, |range| Ok(N::read_range(x, range)?.into_iter().map(|v| v.unary(unary, x.dtype())).collect()))
}

pub(super) fn binary<N: Number>(binary: Binary, a: &Tensor, b: &Tensor, out: &mut Tensor) -> Result<()> {
    let dtype = a.dtype();
    pairwise(a, b, out, |a: N, b| a.binary(binary, b, dtype))
}

pub(super) fn compare<N: Number>(compare: Compare, a: &Tensor, b: &Tensor, out: &mut Tensor) -> Result<()> {
    pairwise(a, b, out, |a: N, b| {
        i128::from(match compare {
            Compare::Equal => a == b,
            Compare::Less => a < b,
            Compare::LessOrEqual => a <= b,
        })
    })
}
