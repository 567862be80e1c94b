//! Matrix products, and the primitives made of them.

use ketch_ir::{AttentionOperands, Error, KeyMask, Result, Scoring, SoftmaxGuard, Tail, Tensor, Window};
use ketch_process::parallel;
use rayon::prelude::*;

use super::layout::taps;
use super::number::{Number, zeros};
use super::reduce::softmax_lane;

/// Adds `a [m, k]` times `b [k, n]` to `sums [m, n]`.
fn multiply<N: Number>(a: &[N], b: &[N], n: usize, sums: &mut [N]) {
    // A few rows at a time, so that each row of `b` is fetched from memory once for all of them.
    const ROWS: usize = 8;
    let k = b.len() / n;
    parallel(|| {
        sums.par_chunks_mut(ROWS * n).enumerate().for_each(|(block, sums)| {
            for (inner, b) in b.chunks(n).enumerate() {
                for (row, sums) in sums.chunks_mut(n).enumerate() {
                    let a = a[(block * ROWS + row) * k + inner];
                    sums.iter_mut().zip(b).for_each(|(sum, &b)| *sum = sum.add_product(a, b));
                }
            }
        })
    });
}

/// Part `index` of `values`, which has `count` equal parts.
fn part<N>(values: &[N], index: usize, count: usize) -> &[N] {
    let length = values.len() / count;
    &values[index * length..][..length]
}

pub(super) fn matmul<N: Number>(a: &Tensor, b: &Tensor, out: &mut Tensor) -> Result<()> {
    let (batch, matrix) = b.shape().split_at(b.shape().len() - 2);
    let (count, n) = (batch.iter().product(), matrix[1]);
    let (a, b, mut sums) = (N::read(a)?, N::read(b)?, zeros(out.len())?);
    for (index, sums) in sums.chunks_mut(out.len() / count).enumerate() {
        multiply(part(&a, index, count), part(&b, index, count), n, sums);
    }
    N::write(&sums, out)
}

pub(super) fn conv<N: Number>(
    window: &Window,
    groups: usize,
    x: &Tensor,
    weights: &Tensor,
    out: &mut Tensor,
) -> Result<()> {
    if x.is_empty() {
        return Ok(());
    }
    let taps: Vec<_> = taps(window, &out.shape()[2..], &x.shape()[2..]).collect();
    let (count, channels, positions) = (x.shape()[0] * groups, weights.shape()[1], taps[0].len());
    let (x, weights, mut sums) = (N::read(x)?, N::read(weights)?, zeros(out.len())?);
    // What each window covers, as the matrix [channels * taps, positions].
    let mut patches = zeros::<N>((channels * taps.len()).saturating_mul(positions))?;
    for (index, sums) in sums.chunks_mut(out.len() / count).enumerate() {
        for (row, patch) in patches.chunks_mut(positions).enumerate() {
            let plane = part(part(&x, index, count), row / taps.len(), channels);
            for (value, offset) in patch.iter_mut().zip(&taps[row % taps.len()]) {
                *value = offset.map_or(N::default(), |offset| plane[offset]);
            }
        }
        multiply(part(&weights, index % groups, groups), &patches, positions, sums);
    }
    N::write(&sums, out)
}

pub(super) fn conv_transpose<N: Number>(
    window: &Window,
    groups: usize,
    x: &Tensor,
    weights: &Tensor,
    out: &mut Tensor,
) -> Result<()> {
    if x.is_empty() {
        return Ok(());
    }
    let taps: Vec<_> = taps(window, &x.shape()[2..], &out.shape()[2..]).collect();
    let (images, channels, outputs) = (x.shape()[0], x.shape()[1], out.shape()[1]);
    let (group_channels, group_outputs) = (channels / groups, outputs / groups);
    let (x, weights, mut sums) = (N::read(x)?, N::read(weights)?, zeros::<N>(out.len())?);
    parallel(|| {
        sums.par_chunks_mut(out.len() / (images * outputs)).enumerate().for_each(|(index, sums)| {
            let (image, group, output) = (index / outputs, index % outputs / group_outputs, index % group_outputs);
            for channel in group * group_channels..(group + 1) * group_channels {
                let plane = part(&x, image * channels + channel, images * channels);
                let weights = part(&weights, channel * group_outputs + output, channels * group_outputs);
                for (&weight, targets) in weights.iter().zip(&taps) {
                    for (&value, target) in plane.iter().zip(targets) {
                        if let &Some(target) = target {
                            sums[target] = sums[target].add_product(value, weight);
                        }
                    }
                }
            }
        })
    });
    N::write(&sums, out)
}

pub(super) fn attention(scoring: Scoring, mask: Option<KeyMask>, inputs: &[&Tensor], out: &mut Tensor) -> Result<()> {
    let AttentionOperands { q, k, v, bias, keep, first, lengths } =
        AttentionOperands::new(mask, inputs).ok_or_else(|| Error::Invalid("attention lacks operands".to_owned()))?;
    let (heads, queries, keys, width) = (q.shape()[1], q.shape()[2], k.shape()[2], v.shape()[3]);
    let (rows, key_heads, sharing) = (out.len() / width, k.shape()[0] * k.shape()[1], heads / k.shape()[1]);
    let fill = Tensor::scalar_of(q.dtype(), mask.map_or(0.0, |mask| f32::from_bits(mask.fill).into())).to_f64()?[0];
    let (q, k, v, bias) = (f64::read(q)?, f64::read(k)?, f64::read(v)?, bias.map(f64::read).transpose()?);
    let (first, lengths) = (first.map(Tensor::elements).transpose()?, lengths.map(Tensor::elements).transpose()?);
    let (number, guard) = (|bits| f64::from(f32::from_bits(bits)), scoring.guard);
    let (scale, cap, floor) = (number(scoring.scale), scoring.cap.map(number), scoring.floor.map(number));
    let mut sums = zeros::<f64>(out.len())?;
    parallel(|| {
        sums.par_chunks_mut(width).enumerate().for_each(|(row, sums)| {
            let head = row / queries / sharing;
            let (query, k, v) = (part(&q, row, rows), part(&k, head, key_heads), part(&v, head, key_heads));
            let own = |each: &[i64]| each[row / queries / heads % each.len()];
            let position = first.map_or(0, own).wrapping_add((row % queries) as i64);
            let length = lengths.map_or(keys, |lengths| own(lengths).max(0) as usize);
            let written = if mask.is_some_and(|mask| mask.tail == Some(Tail::Unwritten)) { length } else { keys };
            let is_kept = |key: usize| keep.is_none_or(|keep| keep.bytes()[row * keys + key] != 0);
            let score = |key: usize| {
                let element = |&k: &f64| if key < written { k } else { 0.0 };
                let product: f64 = query.iter().zip(part(k, key, keys)).map(|(q, k)| q * element(k)).sum();
                let hiding = mask.filter(|mask| key >= length || !mask.is_in_band(position, key as i64));
                let bias =
                    if hiding.is_some() { fill } else { bias.as_ref().map_or(0.0, |bias| bias[row * keys + key]) };
                let is_replaced = (guard == SoftmaxGuard::Masked && bias == f64::NEG_INFINITY)
                    || hiding.is_some_and(|mask| mask.replaces)
                    || !is_kept(key);
                let scaled = cap.map_or(scale * product, |cap| cap * (scale * product).tanh());
                let score = if is_replaced { bias } else { scaled + bias };
                floor.filter(|&floor| score < floor).unwrap_or(score)
            };
            let scores: Vec<f64> = (0..keys).map(score).collect();
            let are_all_masked = scores.iter().all(|&score| score == f64::NEG_INFINITY);
            for (key, (weight, values)) in softmax_lane(&scores, false).into_iter().zip(v.chunks(width)).enumerate() {
                let weight = match guard {
                    SoftmaxGuard::Masked if are_all_masked => 0.0,
                    SoftmaxGuard::Nan if weight.is_nan() => 0.0,
                    SoftmaxGuard::Kept if !is_kept(key) => 0.0 * weight,
                    _ => weight,
                };
                let element = |&value: &f64| if key < written { value } else { 0.0 };
                sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * element(value));
            }
        })
    });
    f64::write(&sums, out)
}
