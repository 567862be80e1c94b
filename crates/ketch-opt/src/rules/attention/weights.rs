//! Finds the softmax that gives attention's weights, and what is done to them after it.

use ketch_ir::{Binary, Compare, DType, Graph, Op, Reduce, SoftmaxGuard, Value};

use super::scores::{MOST_STEPS, Mask, keeps_matrices};
use crate::matching::Matching;
use crate::rewriter::Rewriter;

/// A softmax's result.
pub struct Weights {
    pub softmax: Value,
    /// What goes into the softmax, and how many nodes of the pattern read that.
    pub logits: Value,
    pub logits_readers: usize,
    pub guard: SoftmaxGuard,
    /// With [`SoftmaxGuard::Kept`], what zeroes the weights.
    pub zeroing: Option<Mask>,
    /// Whether anything but the second GEMM reads it.
    pub is_shared: bool,
}

impl Weights {
    /// If a softmax gives this value.
    pub fn find(r: &Rewriter, mut weights: Value) -> Option<Self> {
        let (mut readers, mut guard, mut zeroing, mut is_shared) = (1, SoftmaxGuard::None, None, false);
        for _ in 0..MOST_STEPS {
            is_shared |= r.readers(weights) > readers;
            let node = &r[weights];
            (weights, readers) = match node.op {
                Op::Softmax { axis, log: false } if axis + 1 == node.ty.shape.len() => {
                    let widened = r.operands(node.inputs[0], &Op::Cast).filter(|_| node.ty.dtype == DType::F32);
                    let given = widened.map_or(node.inputs[0], |[x]| x);
                    let (logits, logits_readers) = without_peak(r, given).map_or((given, 1), |logits| (logits, 2));
                    return Some(Self { softmax: weights, logits, logits_readers, guard, zeroing, is_shared });
                }
                Op::Cast if r.dtype(node.inputs[0]) == DType::F32 => (node.inputs[0], 1),
                Op::Reshape if keeps_matrices(r, weights) => (node.inputs[0], 1),
                _ if guard == SoftmaxGuard::Kept => return None,
                _ => match without_nan_guard(r, weights) {
                    Some(unguarded) => {
                        guard = SoftmaxGuard::Nan;
                        // The test for NaN is a second reader.
                        (unguarded, 2)
                    }
                    None if guard == SoftmaxGuard::None => {
                        let (unmasked, mask) = Mask::readings(r, weights).find(|(_, mask)| mask.fill == 0.0)?;
                        (guard, zeroing) = (SoftmaxGuard::Kept, Some(mask));
                        (unmasked, 1)
                    }
                    None => return None,
                },
            };
        }
        None
    }
}

/// `x`, if the value is `x - max(x)` along the last axis. A softmax takes that away by itself.
fn without_peak(r: &Rewriter, value: Value) -> Option<Value> {
    let [x, peaks] = r.as_binary(value, Binary::Sub)?;
    let (peak, highest) = (r.unbroadcast(peaks), Op::Reduce(Reduce::Max, vec![r.shape(x).len() - 1]));
    (r.operands(peak, &highest) == Some([x]) && ![value, peaks, peak].iter().any(|&part| r.is_shared(part)))
        .then_some(x)
}

/// `x`, if the value is `select(x == x, x, 0)`: what gives zeros for a row that is wholly masked.
fn without_nan_guard(graph: &Graph, value: Value) -> Option<Value> {
    let [condition, x, zero] = graph.operands(value, &Op::Select)?;
    (graph.operands(condition, &Op::Compare(Compare::Equal)) == Some([x, x]) && graph.scalar(zero) == Some(0.0))
        .then_some(x)
}
