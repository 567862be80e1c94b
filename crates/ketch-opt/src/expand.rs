//! Spells out the primitives that a target has no kernel for, once no pass needs their meaning any more.

use std::cell::OnceCell;
use std::collections::HashMap;

use ketch_ir::{
    AttentionOperands, Binary, Blocks, DType, Graph, KeyMask, Node, Op, Result, SoftmaxGuard, Tail, TensorType,
    UnpackBy, Value,
};

use crate::Exactness;
use crate::matching::{Matching, all, require};
use crate::rewriter::{Rewriter, Rewritten};
use crate::rules::masks::drawn;

/// A mask for more pairs of a query and a key is computed where it is used.
const MOST_PAIRS: usize = 1 << 26;

/// What a target makes of quantisation and of masks.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    /// The arithmetic with which it takes codes out of bytes.
    pub unpacking: UnpackBy,
    /// Whether it takes a `Dequantize` that has no scale, to move its zero point into an integer product's sums.
    pub moves_zero_points: bool,
    /// Whether it takes activations from float32 to integer bytes or 8-bit floats with no scale, and back with one.
    pub quantizes_bytes: bool,
    /// The 8-bit floats that it multiplies as they are, where both operands have the same.
    pub multiplies: &'static [DType],
    /// Whether, in attention with these operands, it never looks at a key that is masked for every query.
    pub skips_masked_keys: fn(&Graph, &[Value]) -> bool,
}

impl Abilities {
    /// Those of the target `cpu`, which fuses only arithmetic on floats.
    pub const CPU: Self = Self {
        unpacking: UnpackBy::Floors,
        moves_zero_points: false,
        quantizes_bytes: false,
        multiplies: &[],
        skips_masked_keys: |_, _| false,
    };

    pub(crate) fn lacks(self, graph: &Graph, value: Value) -> bool {
        let node = &graph[value];
        match node.op {
            Op::MatMul | Op::Conv { .. } => {
                let [a, b] = [0, 1].map(|side| graph.dtype(node.inputs[side]));
                a.is_fp8() && (a != b || !self.multiplies.contains(&a) || node.origin.keeps_fp32)
            }
            Op::Quantize { .. } | Op::Unpack { .. } | Op::Attention { mask: Some(_), .. } => true,
            Op::Dequantize { .. } => node.ty.dtype.is_float() || !self.moves_zero_points,
            _ => false,
        }
    }
}

struct Expansion<'a> {
    old: &'a Graph,
    abilities: Abilities,
    exactness: OnceCell<Exactness>,
    /// For the old values that are unpacked codes or views of them, the same numbers in float32.
    floats: HashMap<Value, Value>,
}

/// What it adds has yet to be simplified.
pub(crate) fn spell_out(old: &Graph, abilities: Abilities) -> Result<Graph> {
    let mut expansion = Expansion { old, abilities, exactness: OnceCell::new(), floats: HashMap::new() };
    Rewriter::new(old).copy_with(|r, value| expansion.replace(r, value))
}

impl Expansion<'_> {
    fn replace(&mut self, r: &mut Rewriter, value: Value) -> Rewritten {
        let node = &self.old[value];
        let (inputs, floats) =
            (r.copies_of(&node.inputs), node.inputs.first().and_then(|x| self.floats.get(x)).copied());
        if let Some(floats) = floats.filter(|_| node.op.is_view()) {
            self.floats.insert(value, r.shaped(node.op.clone(), &[floats], node.ty.shape.clone())?);
        }
        match node.op {
            Op::Cast if node.ty.dtype == DType::F32 => Ok(floats),
            _ if !self.abilities.lacks(self.old, value) => Ok(None),
            Op::MatMul | Op::Conv { .. } => {
                let numbers = [self.decoded(r, inputs[0])?, self.decoded(r, inputs[1])?];
                r.with_inputs(node, &numbers).map(Some)
            }
            Op::Quantize { blocks: None, .. } if self.takes_bytes(value, node.inputs[0], node.inputs[1]) => {
                self.without_scale(r, node)
            }
            Op::Dequantize { blocks: None }
                if floats.is_none() && self.takes_bytes(node.inputs[0], value, node.inputs[1]) =>
            {
                Ok(None)
            }
            Op::Quantize { blocks, saturates } => {
                r.graph_mut().spell_quantize(inputs[0], &inputs[1..], blocks, saturates).map(Some)
            }
            Op::Dequantize { blocks } => {
                let codes = floats.filter(|_| node.ty.dtype.is_float()).unwrap_or(inputs[0]);
                let together = self.unpack_and_dequantize(r, node)?;
                together.map_or_else(|| r.graph_mut().spell_dequantize(codes, &inputs[1..], blocks), Ok).map(Some)
            }
            Op::Unpack { axis, bits } => {
                let (graph, ty) = (r.graph_mut(), &node.ty);
                // A GPU stores a value that follows too many reshapes, so an axis of size one is not split again.
                let length = graph.shape(inputs[0])[axis].clone();
                let sizes = if length == 1 { vec![length] } else { vec![length, 1.into()] };
                let (bytes, axis) = (graph.split_axis(inputs[0], axis, &sizes)?, axis + sizes.len() - 1);
                let split = graph.spell_unpack(bytes, axis, bits, ty.dtype.is_signed(), self.abilities.unpacking)?;
                let mut in_type =
                    |dtype| graph.cast(split, dtype).and_then(|codes| graph.reshape(codes, ty.shape.clone()));
                self.floats.insert(value, in_type(DType::F32)?);
                in_type(ty.dtype).map(Some)
            }
            Op::Attention { scoring, mask: Some(mask) } => {
                require!(let Some(operands) = AttentionOperands::new(Some(mask), &inputs));
                let is_masked = scoring.guard == SoftmaxGuard::Masked && mask.fill == f32::NEG_INFINITY.to_bits();
                // What is unwritten then needs no zeros in its place.
                let is_skipped = is_masked && (self.abilities.skips_masked_keys)(self.old, &node.inputs);
                let mask =
                    KeyMask { tail: mask.tail.map(|tail| if is_skipped { Tail::Padding } else { tail }), ..mask };
                let exported =
                    if scoring.guard == SoftmaxGuard::Masked { None } else { with_constant_band(r, mask, operands)? };
                let mut dense = exported.map_or_else(|| r.graph_mut().spell_key_mask(mask, operands), Ok)?;
                let pairs = node.ty.shape.with(3, &r.shape(dense.k)[2]);
                for operand in [&mut dense.bias, &mut dense.keep].into_iter().flatten() {
                    *operand = r.graph_mut().broadcast(*operand, &pairs)?;
                }
                r.emit(Op::Attention { scoring, mask: None }, &dense.to_vec(), node.ty.clone()).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// New 8-bit floats as float32.
    fn decoded(&self, r: &mut Rewriter, codes: Value) -> Result<Value> {
        if !self.abilities.quantizes_bytes {
            return r.graph_mut().convert(codes, DType::F32);
        }
        let ty = TensorType::new(DType::F32, r.shape(codes).clone());
        let parameters = [r.filled(&ty, 0.0)?, r.filled(&ty, 1.0)?];
        r.emit(Op::Dequantize { blocks: None }, &[codes, parameters[0], parameters[1]], ty)
    }

    /// Whether the target has the node that goes between these, with this zero point. Integer weights are folded instead.
    fn takes_bytes(&self, codes: Value, numbers: Value, zero: Value) -> bool {
        let (old, is_byte) = (self.old, |value| matches!(self.old.dtype(value), DType::I8 | DType::U8));
        let suits = match old.scalar(zero) {
            Some(0.0) if old.dtype(codes).is_fp8() => true,
            known => is_byte(codes) && (is_byte(zero) || known == Some(0.0)) && old.as_constant(codes).is_none(),
        };
        self.abilities.quantizes_bytes && suits && old.dtype(numbers) != DType::F64
    }

    /// Requantising, and quantising what is rough, may multiply by the scale's reciprocal.
    fn without_scale(&self, r: &mut Rewriter, node: &Node) -> Rewritten {
        require!(let &[x, zero, scale] = &r.copies_of(&node.inputs)[..]);
        let exactness = self.exactness.get_or_init(|| Exactness::of(self.old));
        let is_rough = exactness.is_rough(node.inputs[0]) && self.old.dtype(node.inputs[0]) == DType::F32;
        let divides = exactness.decides(node.inputs[0]) && !is_rough;
        let has_reciprocal =
            self.old.stored(node.inputs[2]).is_some_and(|scales| all(scales, |scale| (1.0 / scale as f32).is_normal()));
        let graph = r.graph_mut();
        let scaled = if divides || !has_reciprocal {
            graph.rounded_quotient(x, scale).and_then(|quotient| graph.cast(quotient, DType::F32))?
        } else {
            let one = graph.scalar_like(x, 1.0);
            graph.binary(Binary::Div, one, scale).and_then(|reciprocal| graph.binary(Binary::Mul, x, reciprocal))?
        };
        r.emit(node.op.clone(), &[scaled, zero], node.ty.clone()).map(Some)
    }

    /// Blocks of whole bytes are unpacked and dequantised in one shape, `[blocks, bytes, codes]` on their axis. With no
    /// reshape between the two, any target fuses them.
    fn unpack_and_dequantize(&self, r: &mut Rewriter, node: &Node) -> Rewritten {
        let codes = &self.old[node.inputs[0]];
        require!(let (&Op::Dequantize { blocks: Some(blocks) }, &Op::Unpack { axis, bits }) = (&node.op, &codes.op));
        let (Blocks { size, .. }, per_byte) = (blocks, 8 / bits);
        require!(blocks.axis == axis && size.is_multiple_of(per_byte));
        require!(let Some(runs) = node.ty.shape[axis].exact_div(size));
        let (bytes, mut parameters) = (r.copy_of(codes.inputs[0]), r.copies_of(&node.inputs[1..]));
        let graph = r.graph_mut();
        for parameter in &mut parameters {
            *parameter =
                graph.split_axis(*parameter, axis, &[graph.shape(*parameter)[axis].clone(), 1.into(), 1.into()])?;
        }
        let bytes = graph.split_axis(bytes, axis, &[runs, (size / per_byte).into(), 1.into()])?;
        let split = graph.spell_unpack(bytes, axis + 2, bits, codes.ty.dtype.is_signed(), self.abilities.unpacking)?;
        let numbers = graph.spell_dequantize(split, &parameters, None)?;
        graph.reshape(numbers, node.ty.shape.clone()).map(Some)
    }
}

/// A mask that an exporter wrote as a constant becomes that constant again, though it may be too large to be folded.
fn with_constant_band(
    r: &mut Rewriter,
    mask: KeyMask,
    operands: AttentionOperands<Value>,
) -> Result<Option<AttentionOperands<Value>>> {
    require!(let AttentionOperands { q, k, bias: None, first: Some(first), lengths: None, .. } = operands);
    require!(let (Some(first), [Some(queries), Some(keys)]) = (r.scalar(first), [q, k].map(|x| r.shape(x)[2].as_fixed())));
    let (sizes, dtype) = ([queries, keys].map(|size| size as usize), r.dtype(q));
    require!(sizes[0].saturating_mul(sizes[1]) <= MOST_PAIRS);
    let mut constant = |dtype, numbers| r.constant(drawn(mask, first as i64, sizes, dtype, numbers)?);
    let bias = Some(constant(dtype, [f32::from_bits(mask.fill).into(), 0.0])?);
    let keep = mask.replaces.then(|| constant(DType::Bool, [0.0, 1.0])).transpose()?;
    Ok(Some(AttentionOperands { bias, keep, first: None, ..operands }))
}
