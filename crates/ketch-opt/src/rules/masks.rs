//! Finds causality and sliding windows in the constant masks that exporters write.

use ketch_ir::{AttentionOperands, DType, KeyMask, Node, Op, Result, SoftmaxGuard, Tensor};

use crate::matching::{Matching, require};
use crate::rewriter::{Rewriter, Rewritten};

/// A bias down from here is there to hide a key. This is the least in use, from BERT.
const HIDES: f64 = -1e4;

/// attention(q, k, v, bias) = attention(q, k, v) with a mask, if the bias is zero in a band and one number outside it.
///
/// The mask keeps that number, and whether it replaces the score, so not even a NaN comes out otherwise.
pub fn band(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(let Op::Attention { scoring, mask: None } = node.op);
    require!(matches!(scoring.guard, SoftmaxGuard::None | SoftmaxGuard::Nan));
    require!(let Some(operands @ AttentionOperands { bias: Some(bias), keep, .. }) = AttentionOperands::new(None, &node.inputs));
    require!(let Some(stored) = r.stored(bias));
    require!(let &[1, 1, queries, keys] = stored.shape());
    require!(queries > 1 && keys > 1 && stored.dtype() != DType::F64);

    // Each diagonal starts in the first column or the first row, and a band leaves out one of their far ends.
    let bytes = |at: usize| &stored.bytes()[at * stored.dtype().bytes()..][..stored.dtype().bytes()];
    let starts = (1..queries).rev().map(|query| query * keys).chain(0..keys);
    let diagonals: Vec<u8> = starts.flat_map(bytes).copied().collect();
    let diagonals = Tensor::from_bytes(stored.dtype(), &[queries + keys - 1], &diagonals)?.to_f64()?;
    let (fill, is_seen) = (diagonals[0].min(diagonals[diagonals.len() - 1]), |&bias: &f64| bias == 0.0);
    require!(let (Some(lowest), Some(highest)) = (diagonals.iter().position(is_seen), diagonals.iter().rposition(is_seen)));
    require!(fill <= HIDES);

    // The last query stands at the last key, as it does behind a cache.
    let (first, own) = (keys as i64 - queries as i64, keys as i64 - 1);
    let behind = (lowest > 0).then_some(own - lowest as i64);
    let ahead = (highest + 1 < diagonals.len()).then_some(highest as i64 - own);
    let mask = KeyMask { behind, ahead, tail: None, fill: (fill as f32).to_bits(), replaces: keep.is_some() };
    let drawn = |dtype, numbers| drawn(mask, first, [queries, keys], dtype, numbers);
    require!(*stored == drawn(stored.dtype(), [fill, diagonals[lowest]])?);
    require!(keep.is_none() || keep.and_then(|keep| r.stored(keep)) == Some(&drawn(DType::Bool, [0.0, 1.0])?));
    let first = Some(r.constant(Tensor::new(&[1], &[first])?)?);
    let inputs = AttentionOperands { bias: None, keep: None, first, ..operands }.to_vec();
    r.emit(Op::Attention { scoring, mask: Some(mask) }, &inputs, node.ty.clone()).map(Some)
}

/// A `[1, 1, queries, keys]` that has the first number outside a mask's band, and the second in it.
pub fn drawn(
    mask: KeyMask,
    first: i64,
    [queries, keys]: [usize; 2],
    dtype: DType,
    numbers: [f64; 2],
) -> Result<Tensor> {
    let (mut tensor, width) = (Tensor::zeros(dtype, &[1, 1, queries, keys])?, dtype.bytes());
    let numbers = numbers.map(|number| Tensor::scalar_of(dtype, number));
    // Each row is the one before it moved by a key, and so a part of one long row.
    let element = |key: i64| numbers[usize::from(mask.is_in_band(first, key))].bytes();
    let long: Vec<u8> = (1 - queries as i64..keys as i64).flat_map(element).copied().collect();
    for (query, row) in tensor.bytes_mut().chunks_mut((keys * width).max(1)).enumerate() {
        row.copy_from_slice(&long[(queries - 1 - query) * width..][..row.len()]);
    }
    Ok(tensor)
}
