//! The primitives. Their meaning is stated here, and `ketch-cpu`'s reference executes it.
//!
//! A result's element type and shape are in its node, so an attribute never repeats them. Nothing broadcasts
//! or converts implicitly unless its description says so. Arithmetic on 16-bit floats is done in float32, and
//! a target need not round between primitives, except at a `Cast`. `docs/rounding.md` has the laws for rounding.

use std::sync::Arc;

use crate::{Activation, Cell, Custom, Dim, KeyMask, Scoring, Tensor};

/// What a node computes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// The graph's input at this position.
    Input(usize),
    /// A tensor known when compiling.
    Constant(Tensor),
    /// The int64 vector 0, 1, 2 and so on.
    Iota,
    /// The live value of a dimension, as an int64 scalar.
    Size(Dim),

    /// A function of each element.
    Unary(Unary),
    /// A function of each pair of elements.
    Binary(Binary),
    /// A comparison of each pair of elements, giving booleans.
    Compare(Compare),
    /// `(condition, if_true, if_false)`, for each element.
    Select,
    /// Converts each element. Floats round to nearest even; a float becomes an integer by truncation, saturating
    /// at 64 bits with NaN as zero, and then wraps as integers do; anything but zero is true.
    Cast,
    /// Reads each element's bits as another type of the same width. Neither is boolean.
    Bitcast,
    /// Each element's bits choose one of these 256 `u8`, which has the result's. Both types have 8 bits, and are no booleans.
    Lookup(Tensor),

    /// `(x, zero, scale?)`: the codes for the floats `x`, which have the type of `zero`: an integer of at most 16 bits,
    /// or a narrow float with a sign. `x / scale` is rounded to the type that they share. For an integer, that is rounded
    /// to a whole number, ties to even, moved by `zero` and kept within the type's range, and NaN gives code 0. For a
    /// float, `zero` is added in at least float32, and the sum rounded to the nearest code.
    ///
    /// The parameters `zero` and `scale` have the rank of `x`. On each axis, each of them has one element for all
    /// positions or one for each. So they can be per tensor, per axis or, with [`Blocks`], per block.
    Quantize {
        /// Which positions share their parameters.
        blocks: Option<Blocks>,
        /// Whether a float out of range becomes the nearest finite one, not infinity or NaN. Integers always saturate.
        saturates: bool,
    },
    /// `(codes, zero, scale?)`: `(codes - zero) * scale`, with parameters laid out as for `Quantize`. Each operand and
    /// each step is rounded to float32, which is the type of `scale` and of the result. Codes are integers of at most
    /// 32 bits or of a narrow type, and `zero` is any number.
    ///
    /// With no scale there are no blocks, `codes` and `zero` are bytes of one type, and the result is their int16
    /// difference: the operand of an integer product, whose int32 sums another `Dequantize` can scale.
    Dequantize {
        /// Which positions share their parameters.
        blocks: Option<Blocks>,
    },
    /// Splits each byte, a `u8` or a `packed`, into codes that follow each other along an axis, lowest bits first. The
    /// result is `u8`, or `i8` for codes in two's complement.
    Unpack {
        /// The axis that grows.
        axis: usize,
        /// The bits of a code: 1, 2 or 4.
        bits: usize,
    },

    /// The same elements in the same row-major order.
    Reshape,
    /// Axis `i` of the result is axis `order[i]` of the operand.
    Transpose(Vec<usize>),
    /// Repeats axes of size one. The rank stays.
    Broadcast,
    /// Element `i` of an axis is the operand's element `start + i * step`.
    Slice {
        /// For each axis, the first position.
        starts: Vec<Dim>,
        /// For each axis, the distance between positions, which may be negative.
        steps: Vec<i64>,
    },
    /// Element `i` of an axis is the operand's element `i - before`. Constant padding has a second, scalar operand.
    Pad {
        /// For each axis, the elements added in front. The rest of the growth is added behind.
        before: Vec<Dim>,
        /// What lies outside the operand.
        mode: PadMode,
    },
    /// Joins the operands along this axis.
    Concat(usize),
    /// `(data, indices...)`: each result element is the element of `data` whose coordinates come from these
    /// sources, one for each axis of `data`. Indices are int32 or int64, have the result's rank, and broadcast to its
    /// shape. A negative index counts from the end; one out of range is an error when the graph runs.
    Gather(Vec<Coordinate>),
    /// `(data, updates, indices...)`: `data`, with each update combined into the element that a `Gather` with the
    /// updates' shape would read. Updates to one element are applied in any order.
    Scatter(Vec<Coordinate>, Combine),

    /// Combines along the sorted axes, which keep size one.
    Reduce(Reduce, Vec<usize>),
    /// The int64 position of the extreme element along an axis, which keeps size one. NaN is the most extreme.
    ArgReduce {
        /// The axis to search.
        axis: usize,
        /// Whether to find the largest, not the smallest.
        largest: bool,
        /// Whether the last of equal elements wins, not the first.
        last: bool,
    },
    /// The running result of a reduction other than the mean along an axis, each element included.
    Scan(Reduce, usize),
    /// The int64 positions that sort an axis, equal elements in their order, with NaN largest. The result may
    /// be shorter along the axis, and then holds the first positions.
    ArgSort {
        /// The axis to sort.
        axis: usize,
        /// Whether the largest comes first.
        descending: bool,
    },
    /// `exp(x) / sum(exp(x))` along an axis, without overflow.
    Softmax {
        /// The axis that sums to one.
        axis: usize,
        /// Whether to give the logarithm.
        log: bool,
    },
    /// `d / sqrt(mean(d * d) + epsilon)` over the sorted axes, where `d` is `x - mean(x)` or just `x`.
    Normalize {
        /// The axes that the means run over.
        axes: Vec<usize>,
        /// Whether to subtract the mean.
        center: bool,
        /// The bits of a float32.
        epsilon: u32,
    },

    /// `[batch..., m, k]` times `[batch..., k, n]`, or times one shared `[k, n]`. Operands of any integer types may
    /// give int32, which wraps. Operands that are both 8-bit floats give float32.
    MatMul,
    /// `(x [n, c, spatial...], weights [o, c / groups, window...])`, padded with zeros. Types are as for `MatMul`.
    Conv {
        /// Where each result element looks.
        window: Window,
        /// The number of independent groups of channels.
        groups: usize,
    },
    /// `(x [n, c, spatial...], weights [c, o / groups, window...])`: element `i` of `x` adds to the result's
    /// elements `i * stride + tap * dilation - before` that exist.
    ConvTranspose {
        /// Where each element of `x` lands.
        window: Window,
        /// The number of independent groups of channels.
        groups: usize,
    },
    /// Combines the elements of `x [n, c, spatial...]` that each window covers. Padding takes no part.
    Pool(Pool, Window),
    /// `(q [b, h, m, d], k [b, g, n, d], v [b, g, n, e], bias [b, h, m, n]?, keep [b, h, m, n]?, ...)`:
    /// `softmax(scale * q kᵀ + bias) v`, where head `i` uses key and value head `i / (h / g)`. Where the boolean `keep`
    /// is false, the score is the bias alone. A mask has operands of its own, and
    /// [`AttentionOperands`](crate::AttentionOperands) tells them all apart.
    Attention {
        /// The scale, and what else is done to scores and weights.
        scoring: Scoring,
        /// The keys that are hidden by their position: causality, a sliding window and the sequences' lengths.
        mask: Option<KeyMask>,
    },

    /// `(sums [t, b, d, gates * h], weights [d, gates * h, h], initial [states, d, b, h], lengths [b], extra?)`: runs a
    /// cell over `b` sequences in each of `d` directions. `sums` is what the inputs and biases add to the gates.
    ///
    /// The result is `[t + states, d, b, h]`: the first state after each step, and then all the last states. Past its
    /// length a sequence gives zeros and keeps its states. Lengths are int64, and one outside `0..=t` is an error when
    /// the graph runs. There is at least one step.
    Recurrent {
        /// What a step computes.
        cell: Cell,
        /// For each of one or two directions, whether it starts from a sequence's end.
        backward: Vec<bool>,
        /// Each direction's functions in turn.
        activations: Vec<Activation>,
        /// The bits of a float32 that bounds the size of each gate's sum.
        clip: u32,
    },
    /// `(boxes [b, n, 4], scores [b, c, n], limit, overlap, threshold?)`: non-maximum suppression, in float32.
    ///
    /// A box is its two least coordinates and then its two greatest. Each row of scores takes its boxes in the order
    /// of a descending `ArgSort`, but only those above the scalar threshold. It keeps a box unless the intersection
    /// over union with one already kept exceeds the scalar `overlap`. The result `[b, c, m]` holds the int64 positions
    /// of the first that are kept, at most the int64 scalar `limit` of them, and then -1.
    Suppress,

    /// A user's operator, giving the bytes of all its outputs one after another. Only `Part` reads them. It is never
    /// computed when compiling.
    Custom(Arc<Custom>),
    /// One output of a `Custom`.
    Part {
        /// Its position among the outputs.
        output: usize,
        /// Where its bytes start.
        offset: usize,
    },
}

/// Functions of one element. Those from `Floor` on take only floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the names are the usual mathematical ones")]
pub enum Unary {
    Neg,
    Abs,
    /// -1, 0 or 1; NaN stays.
    Sign,
    /// Logical for booleans, bitwise for integers.
    Not,
    Floor,
    Ceil,
    /// To the nearest integer, ties to even.
    Round,
    Sqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Asinh,
    Acosh,
    Atanh,
    Erf,
    Sigmoid,
}

/// Functions of two elements of one type. Integers wrap, and dividing one by zero gives zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the names are the usual mathematical ones")]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// Integers round towards zero.
    Div,
    /// The remainder with the dividend's sign.
    Rem,
    /// The remainder with the divisor's sign.
    Mod,
    /// An integer to a negative power is truncated: zero, unless the base is 1 or -1.
    Pow,
    /// NaN if either is.
    Max,
    /// NaN if either is.
    Min,
    And,
    Or,
    Xor,
    /// Shifting by the width or more, or by a negative count, shifts everything out.
    ShiftLeft,
    /// Keeps the sign of signed types. Counts are as for `ShiftLeft`.
    ShiftRight,
}

/// Comparisons. Each is false if either element is NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Compare {
    Equal,
    Less,
    LessOrEqual,
}

/// Ways to combine many elements. Over none, `Max` gives the type's lowest value (minus infinity for floats),
/// `Min` its highest and `Mean` zero over zero. Booleans take only `Max` and `Min`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Reduce {
    Sum,
    Mean,
    Product,
    Max,
    Min,
}

/// Runs of neighbours along an axis that share a scale and a zero point. A parameter has one element for each run, or
/// one for them all. The last run may be short.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blocks {
    /// The axis.
    pub axis: usize,
    /// The positions in a run.
    pub size: usize,
}

/// Ways to combine a window, as for [`Reduce`]. An average is a sum divided by a count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Pool {
    Sum,
    Max,
}

/// How a scattered update meets the element already there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Combine {
    /// The update takes its place.
    Replace,
    /// The two are combined by `Add`, `Mul`, `Max` or `Min`.
    With(Binary),
}

/// What padding holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PadMode {
    /// The second operand.
    Constant,
    /// The nearest element.
    Edge,
    /// The mirror image, without repeating the edge, as often as needed.
    Reflect,
    /// The operand again, as often as needed.
    Wrap,
}

/// Where a gather or scatter finds one coordinate of its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Coordinate {
    /// The coordinate on this axis of the gather's result, or of the scatter's updates.
    Axis(usize),
    /// The element of this index operand, counted among the indices.
    Index(usize),
}

/// A sliding window. On each spatial axis, result `i` covers the positions `i * stride + tap * dilation - before`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// The number of taps.
    pub size: Vec<usize>,
    /// The distance between windows.
    pub strides: Vec<usize>,
    /// The distance between taps.
    pub dilations: Vec<usize>,
    /// The padding in front. The result's shape implies the padding behind.
    pub before: Vec<Dim>,
}

impl Op {
    /// Whether each result element depends only on the operands' elements at the same position.
    pub fn is_elementwise(&self) -> bool {
        use Op::{Binary, Bitcast, Cast, Compare, Lookup, Select, Unary};
        matches!(self, Unary(_) | Binary(_) | Compare(_) | Select | Cast | Bitcast | Lookup(_))
    }

    /// Whether it is a `Quantize` or a `Dequantize` with no blocks, and so elementwise once its parameters are broadcast.
    pub fn is_unblocked_quantization(&self) -> bool {
        matches!(self, Self::Quantize { blocks: None, .. } | Self::Dequantize { blocks: None })
    }

    /// Whether the result is the one operand's elements, rearranged.
    pub fn is_view(&self) -> bool {
        matches!(self, Self::Reshape | Self::Transpose(_) | Self::Broadcast | Self::Slice { .. })
    }

    /// Whether each element of the result is one of an operand's, at a position that no data decides.
    pub fn only_moves(&self) -> bool {
        self.is_view() || matches!(self, Self::Concat(_) | Self::Pad { .. })
    }
}
