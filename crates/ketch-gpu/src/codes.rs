//! Finds the GEMMs whose weights are 4-bit codes with a scale for each block along K, which have kernels of their own.
//!
//! Such weights become one deferred constant. Every later pass sees plain weights, and only code generation asks what they are
//! made of. Other packed formats are spelled out as arithmetic, and fused into whatever reads them.

use std::any::Any;
use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

use ketch_cpu::fold;
use ketch_ir::{Blocks, DType, Derivation, Graph, Node, Op, Result, Shape, Tensor, TensorType, Value};
use ketch_opt::{Exactness, Rewriter, without_dead_code};

/// The K that a lane loads at once, and the smallest block. `codes.cuh` has the same numbers.
pub const CODE_TILE_K: usize = 64;
const SMALLEST_BLOCK: usize = 32;
/// What a signed code, and its zero point, is raised by.
const MIDDLE: u8 = 8;

/// A matrix of `(code - zero) * scale`.
#[derive(PartialEq)]
pub struct Codes {
    /// As `[K / 2, N]`, with the earlier code in the low bits.
    pub bytes: Tensor,
    pub is_signed: bool,
    /// The K that shares a scale and a zero point.
    pub block: usize,
    /// As `[blocks, N]`, and in float32.
    pub scales: Tensor,
    pub zeros: Zeros,
    /// The same numbers, as the model computes them.
    numbers: Tensor,
}

/// Zero points, as if the codes were unsigned.
#[derive(PartialEq)]
pub enum Zeros {
    Same(u8),
    /// Bytes in the shape of the scales.
    Each(Tensor),
}

impl Derivation for Codes {
    fn slice(&self, ranges: &[Range<usize>]) -> Result<Tensor> {
        self.numbers.slice(ranges)
    }

    fn rearranges(&self) -> Option<&[Tensor]> {
        None
    }

    fn steps(&self) -> usize {
        self.numbers.derivation().map_or(0, Derivation::steps)
    }

    fn is_encoded(&self) -> bool {
        true
    }

    fn is_same(&self, other: &dyn Derivation) -> bool {
        (other as &dyn Any).downcast_ref() == Some(self)
    }
}

impl Codes {
    /// Those of a node, if it is such a GEMM.
    pub fn of(graph: &Graph, gemm: Value) -> Option<&Self> {
        let weights = graph.as_constant(*graph[gemm].inputs.get(1).filter(|_| graph[gemm].op == Op::MatMul)?)?;
        (weights.derivation()? as &dyn Any)
            .downcast_ref()
            .filter(|codes: &&Self| codes.numbers.shape() == weights.shape())
    }

    /// Whether one kernel can read both.
    pub fn has_format_of(&self, other: &Self) -> bool {
        let same_zero = |codes: &Self| if let Zeros::Same(zero) = codes.zeros { Some(zero) } else { None };
        self.block == other.block && same_zero(self) == same_zero(other)
    }

    /// What a matrix is made of, if that is such codes, perhaps transposed or in another type of float.
    fn find(graph: &Graph, matrix: Value) -> Result<Option<Self>> {
        let is_later_step = |value: &Value| {
            let Node { op, ty, .. } = &graph[*value];
            ty.shape.len() == 2
                && matches!(ty.dtype, DType::F32 | DType::F16 | DType::Bf16)
                && matches!(op, Op::Cast | Op::Transpose(_))
        };
        let steps = std::iter::successors(Some(matrix), |value| is_later_step(value).then(|| graph[*value].inputs[0]));
        let mut steps: Vec<_> = steps.take(4).collect();
        let Some(node) = steps.pop().map(|value| &graph[value]) else { return Ok(None) };
        let (&Op::Dequantize { blocks }, &[codes, zero, scale]) = (&node.op, &node.inputs[..]) else { return Ok(None) };
        let k_axis = steps.iter().filter(|&&step| graph[step].op == Op::Transpose(vec![1, 0])).count() % 2;
        if graph[codes].op != (Op::Unpack { axis: k_axis, bits: 4 }) || node.ty.shape.len() != 2 {
            return Ok(None);
        }
        let [Some(bytes), Some(zero), Some(scale)] =
            [graph[codes].inputs[0], zero, scale].map(|x| graph.as_constant(x))
        else {
            return Ok(None);
        };
        let (k, n) = (2 * bytes.shape()[k_axis], bytes.shape()[1 - k_axis]);
        let block = match blocks {
            Some(Blocks { axis, size }) if axis == k_axis => size,
            None if [zero, scale].iter().all(|parameter| parameter.shape()[k_axis] == 1) => {
                k.next_multiple_of(CODE_TILE_K)
            }
            _ => return Ok(None),
        };
        if !k.is_multiple_of(SMALLEST_BLOCK) || (block != SMALLEST_BLOCK && !block.is_multiple_of(CODE_TILE_K)) {
            return Ok(None);
        }

        let with_k_first = |tensor: &Tensor| match k_axis {
            0 => Ok(tensor.clone()),
            _ => fold(
                &Op::Transpose(vec![1, 0]),
                &[tensor],
                &TensorType::new(tensor.dtype(), Shape::of(&[tensor.shape()[1], tensor.shape()[0]])),
            ),
        };
        let for_each_block = |tensor: &Tensor| {
            let (tensor, shape) = (with_k_first(tensor)?, [k.div_ceil(block), n]);
            if tensor.shape() == shape {
                Ok(tensor)
            } else {
                fold(&Op::Broadcast, &[&tensor], &TensorType::new(tensor.dtype(), Shape::of(&shape)))
            }
        };
        let is_signed = graph.dtype(codes).is_signed();
        let zeros = match unsigned_zeros(zero, is_signed)?.as_deref() {
            None => return Ok(None),
            Some([first, others @ ..]) if others.iter().all(|other| other == first) => Zeros::Same(*first),
            Some(all) => Zeros::Each(for_each_block(&Tensor::new(zero.shape(), all)?)?),
        };
        let unpacked = fold(&graph[codes].op, &[bytes], &graph[codes].ty)?;
        let mut numbers = fold(&node.op, &[&unpacked, zero, scale], &node.ty)?;
        for step in steps.iter().rev().map(|&step| &graph[step]) {
            numbers = fold(&step.op, &[&numbers], &step.ty)?;
        }
        Ok(Some(Self { bytes: with_k_first(bytes)?, is_signed, block, scales: for_each_block(scale)?, zeros, numbers }))
    }
}

/// `None` unless each is a code itself.
fn unsigned_zeros(zeros: &Tensor, is_signed: bool) -> Result<Option<Vec<u8>>> {
    let raised = zeros.computed()?.to_f64()?.into_iter().map(|zero| zero + if is_signed { MIDDLE.into() } else { 0.0 });
    Ok(raised.map(|zero| Some(zero as u8).filter(|&code| code < 2 * MIDDLE && f64::from(code) == zero)).collect())
}

/// Replaces the weights of each such GEMM, unless it must be computed just as it is written.
pub fn keep_packed(old: &Graph) -> Result<Cow<'_, Graph>> {
    let (mut found, mut exactness) = (HashMap::new(), None);
    for value in old.values().filter(|&value| old[value].op == Op::MatMul) {
        if let Some(codes) = Codes::find(old, old[value].inputs[1])?
            && !exactness.get_or_insert_with(|| Exactness::of(old)).needs_all_bits(value)
        {
            found.insert(value, codes);
        }
    }
    if found.is_empty() {
        return Ok(Cow::Borrowed(old));
    }
    let new = Rewriter::new(old).copy_with(|r, value| {
        let Some(codes) = found.remove(&value) else { return Ok(None) };
        let (ty, a) = (codes.numbers.ty(), r.copy_of(old[value].inputs[0]));
        let weights = r.emit(Op::Constant(Tensor::deferred(ty.dtype, &ty.shape.hints(), codes)?), &[], ty)?;
        r.emit(Op::MatMul, &[a, weights], old[value].ty.clone()).map(Some)
    })?;
    without_dead_code(&new).map(Cow::Owned)
}
