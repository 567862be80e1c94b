//! The typing rule of each primitive. Targets rely on these rules and check nothing again.

use crate::error::ensure;
use crate::tensor::byte_count;
use crate::{
    AttentionOperands, Binary, Blocks, Cell, Combine, Coordinate, DType, Dim, Encoding, Error, Op, PadMode, Reduce,
    Result, SoftmaxGuard, TensorType, Unary, Window,
};

pub(crate) fn check_types(op: &Op, operands: &[&TensorType], result: &TensorType) -> Result<()> {
    ensure!(result.shape.iter().all(|dim| !dim.less_than(0)), "the shape {} has a negative size", result.shape);
    if byte_count(DType::F64, &result.shape.hints()).is_none() {
        return Err(Error::TooLarge(format!("a tensor of {result} is too large to address")));
    }
    if let Some(narrow) = operands.iter().chain([&result]).find(|ty| ty.dtype.is_narrow()) {
        let takes_codes = match op {
            Op::MatMul | Op::Conv { .. } => narrow.dtype.is_fp8() && result.dtype == DType::F32,
            _ => matches!(op, Op::Quantize { .. } | Op::Dequantize { .. } | Op::Unpack { .. } | Op::Lookup(_)),
        };
        ensure!(takes_codes || only_moves(op), "elements of {} can only be moved, cast and dequantised", narrow.dtype);
    }
    if fits(op, operands, result) {
        return Ok(());
    }
    let operands: Vec<_> = operands.iter().map(ToString::to_string).collect();
    Err(Error::Invalid(format!("{op:?} cannot take ({}) and give {result}", operands.join(", "))))
}

fn only_moves(op: &Op) -> bool {
    let is_port = matches!(op, Op::Input(_) | Op::Constant(_) | Op::Custom(_) | Op::Part { .. });
    is_port || op.is_view() || matches!(op, Op::Bitcast | Op::Select | Op::Pad { .. } | Op::Concat(_) | Op::Gather(_))
}

fn fits(op: &Op, operands: &[&TensorType], result: &TensorType) -> bool {
    let (dtype, shape, rank) = (result.dtype, &result.shape, result.shape.len());
    let same = |x: &TensorType| x.dtype == dtype && x.shape.equals(shape);
    let same_rank = |x: &TensorType| x.dtype == dtype && x.shape.len() == rank;
    let is_positions = |x: &TensorType, axis: usize| {
        dtype == DType::I64 && x.shape.len() == rank && axis < rank && x.shape.with(axis, &shape[axis]).equals(shape)
    };
    match (op, operands) {
        (Op::Input(_), []) => true,
        (Op::Constant(tensor), []) => tensor.ty() == *result,
        (Op::Iota, []) => dtype == DType::I64 && rank == 1,
        (Op::Size(_), []) => dtype == DType::I64 && rank == 0,

        (Op::Unary(unary), [x]) => same(x) && unary_takes(*unary, dtype),
        (Op::Binary(binary), [a, b]) => same(a) && same(b) && binary_takes(*binary, dtype),
        (Op::Compare(_), [a, b]) => {
            dtype == DType::Bool && a.dtype == b.dtype && a.shape.equals(shape) && b.shape.equals(shape)
        }
        (Op::Select, [condition, a, b]) => {
            condition.dtype == DType::Bool && condition.shape.equals(shape) && same(a) && same(b)
        }
        (Op::Cast, [x]) => x.shape.equals(shape),
        (Op::Bitcast, [x]) => {
            x.shape.equals(shape) && x.dtype.bytes() == dtype.bytes() && ![x.dtype, dtype].contains(&DType::Bool)
        }
        (Op::Lookup(table), [_]) => {
            (table.dtype(), table.shape(), dtype.bytes()) == (DType::U8, &[256], 1)
                && fits(&Op::Bitcast, operands, result)
        }

        (&Op::Quantize { blocks, .. }, [x, zero, scale @ ..]) => {
            x.dtype.is_float()
                && quantizes_to(dtype)
                && zero.dtype == dtype
                && scale.iter().all(|scale| scale.dtype == x.dtype)
                && x.shape.equals(shape)
                && parameters_fit(&operands[1..], blocks, x)
        }
        (&Op::Dequantize { blocks }, [codes, zero, scale @ ..]) => {
            dequantizes(codes.dtype, zero.dtype, scale.first().map(|scale| scale.dtype), dtype)
                && (blocks.is_none() || !scale.is_empty())
                && codes.shape.equals(shape)
                && parameters_fit(&operands[1..], blocks, codes)
        }
        (&Op::Unpack { axis, bits: bits @ (1 | 2 | 4) }, [bytes]) => {
            matches!((bytes.dtype, dtype), (DType::U8 | DType::Packed, DType::U8 | DType::I8))
                && bytes.shape.get(axis).is_some_and(|length| bytes.shape.with(axis, length * (8 / bits)).equals(shape))
        }

        (Op::Reshape, [x]) => x.dtype == dtype && x.shape.count().equals(shape.count()),
        (Op::Transpose(order), [x]) => {
            same_rank(x)
                && order.len() == rank
                && (0..rank).all(|axis| order.contains(&axis))
                && order.iter().zip(shape.iter()).all(|(&axis, size)| x.shape[axis].equals(size))
        }
        (Op::Broadcast, [x]) => x.dtype == dtype && broadcasts(x, result),
        (Op::Slice { starts, steps }, [x]) => {
            same_rank(x)
                && starts.len() == rank
                && steps.len() == rank
                && (0..rank).all(|axis| slice_fits(&starts[axis], steps[axis], &shape[axis], &x.shape[axis]))
        }
        (Op::Pad { before, mode }, [x, fill @ ..]) => {
            let filled = match mode {
                PadMode::Constant => matches!(fill, [fill] if fill.dtype == dtype && fill.shape.is_empty()),
                _ => fill.is_empty() && (!x.shape.count().equals(0) || shape.count().equals(0)),
            };
            let grows =
                |axis: usize| !before[axis].less_than(0) && !shape[axis].less_than(&before[axis] + &x.shape[axis]);
            filled && same_rank(x) && before.len() == rank && (0..rank).all(grows)
        }
        (&Op::Concat(axis), [_, ..]) => {
            axis < rank
                && operands.iter().all(|x| same_rank(x) && x.shape.with(axis, &shape[axis]).equals(shape))
                && operands.iter().map(|x| &x.shape[axis]).sum::<Dim>().equals(&shape[axis])
        }
        (Op::Gather(sources), [data, indices @ ..]) => addresses(sources, data, indices, result),
        (Op::Scatter(sources, combine), [data, updates, indices @ ..]) => {
            let combines = match combine {
                Combine::Replace => true,
                Combine::With(binary) => {
                    matches!(binary, Binary::Add | Binary::Mul | Binary::Max | Binary::Min)
                        && binary_takes(*binary, dtype)
                }
            };
            combines && same(data) && addresses(sources, data, indices, updates)
        }

        (Op::Reduce(reduce, axes), [x]) => {
            let kept = axes.iter().fold(x.shape.clone(), |kept, &axis| kept.with(axis, 1));
            same_rank(x) && sorted_axes(axes, rank) && kept.equals(shape) && reduce_takes(*reduce, dtype)
        }
        (&Op::ArgReduce { axis, .. }, [x]) => is_positions(x, axis) && shape[axis] == 1 && !x.shape[axis].equals(0),
        (&Op::Scan(reduce, axis), [x]) => {
            same(x) && axis < rank && reduce != Reduce::Mean && reduce_takes(reduce, dtype)
        }
        (&Op::ArgSort { axis, .. }, [x]) => is_positions(x, axis) && !x.shape[axis].less_than(&shape[axis]),
        (&Op::Softmax { axis, .. }, [x]) => same(x) && dtype.is_float() && axis < rank,
        (Op::Normalize { axes, .. }, [x]) => same(x) && dtype.is_float() && sorted_axes(axes, rank),

        (Op::MatMul, [a, b]) => multiplies(a, b, dtype) && matmul_fits(a, b, result),
        (Op::Conv { window, groups }, [x, weights]) => {
            convolves(window, *groups, x, weights, result) && channels_fit(weights, *groups, &shape[1], &x.shape[1])
        }
        (Op::ConvTranspose { window, groups }, [x, weights]) => {
            convolves(window, *groups, x, weights, result) && channels_fit(weights, *groups, &x.shape[1], &shape[1])
        }
        (Op::Pool(_, window), [x]) => {
            x.dtype == dtype && dtype != DType::Bool && slides(window, x, result) && x.shape[1].equals(&shape[1])
        }
        (&Op::Attention { scoring, mask }, _) => {
            let suits_guard = match scoring.guard {
                SoftmaxGuard::Masked => scoring.floor.is_none(),
                SoftmaxGuard::Kept => mask.is_none() && operands.len() == 5,
                SoftmaxGuard::None | SoftmaxGuard::Nan => true,
            };
            dtype.is_float()
                && rank == 4
                && suits_guard
                && mask.is_none_or(|mask| mask.has_limit())
                && AttentionOperands::new(mask, operands).is_some_and(|operands| attention_fits(operands, result))
        }
        (Op::Recurrent { cell, backward, activations, .. }, _) => {
            (1..=2).contains(&backward.len())
                && activations.len() == backward.len() * cell.activations()
                && recurrence_fits(*cell, backward.len(), operands, result)
        }
        (Op::Suppress, [boxes, scores, limit, thresholds @ ..]) => {
            let is_scalar = |x: &TensorType, dtype| x.dtype == dtype && x.shape.is_empty();
            is_positions(scores, 2)
                && rank == 3
                && [boxes.dtype, scores.dtype] == [DType::F32; 2]
                && boxes.shape.equals(&[shape[0].clone(), scores.shape[2].clone(), 4.into()])
                && is_scalar(limit, DType::I64)
                && (1..=2).contains(&thresholds.len())
                && thresholds.iter().all(|threshold| is_scalar(threshold, DType::F32))
                && !scores.shape[2].less_than(&shape[2])
        }

        (Op::Custom(custom), _) => custom.ty() == *result,
        // The graph checks it against its `Custom`.
        (Op::Part { .. }, [_]) => true,
        _ => false,
    }
}

fn unary_takes(unary: Unary, dtype: DType) -> bool {
    match unary {
        Unary::Neg | Unary::Abs | Unary::Sign => dtype != DType::Bool,
        Unary::Not => !dtype.is_float(),
        _ => dtype.is_float(),
    }
}

fn binary_takes(binary: Binary, dtype: DType) -> bool {
    match binary {
        Binary::Max | Binary::Min => true,
        Binary::And | Binary::Or | Binary::Xor => !dtype.is_float(),
        Binary::ShiftLeft | Binary::ShiftRight => dtype.is_integer(),
        _ => dtype != DType::Bool,
    }
}

fn reduce_takes(reduce: Reduce, dtype: DType) -> bool {
    dtype != DType::Bool || matches!(reduce, Reduce::Max | Reduce::Min)
}

fn sorted_axes(axes: &[usize], rank: usize) -> bool {
    axes.is_sorted_by(|a, b| a < b) && axes.iter().all(|&axis| axis < rank)
}

fn broadcasts(x: &TensorType, to: &TensorType) -> bool {
    x.shape.len() == to.shape.len() && x.shape.iter().zip(to.shape.iter()).all(|(a, b)| repeats_to(a, b))
}

fn repeats_to(size: &Dim, to: &Dim) -> bool {
    *size == 1 || size.equals(to) || size.equals(1)
}

fn slice_fits(start: &Dim, step: i64, taken: &Dim, size: &Dim) -> bool {
    let inside = |position: &Dim| !position.less_than(0) && position.less_than(size);
    step != 0 && (taken.equals(0) || inside(start) && inside(&(start + (taken - 1) * step)))
}

/// Whether each element of `walked` names one element of `data`.
fn addresses(sources: &[Coordinate], data: &TensorType, indices: &[&TensorType], walked: &TensorType) -> bool {
    let source_fits = |(source, size): (&Coordinate, &Dim)| match *source {
        Coordinate::Axis(axis) => walked.shape.get(axis).is_some_and(|walked| !size.less_than(walked)),
        Coordinate::Index(position) => position < indices.len(),
    };
    data.dtype == walked.dtype
        && sources.len() == data.shape.len()
        && sources.iter().zip(data.shape.iter()).all(source_fits)
        && indices.iter().all(|index| matches!(index.dtype, DType::I32 | DType::I64) && broadcasts(index, walked))
}

fn multiplies(a: &TensorType, b: &TensorType, result: DType) -> bool {
    let are_both = |kind: fn(DType) -> bool| kind(a.dtype) && kind(b.dtype);
    let widens =
        (result == DType::I32 && are_both(DType::is_integer)) || (result == DType::F32 && are_both(DType::is_fp8));
    widens || (a.dtype == result && b.dtype == result && result != DType::Bool)
}

fn matmul_fits(a: &TensorType, b: &TensorType, result: &TensorType) -> bool {
    let ([a_batch @ .., _, a_k], [b_batch @ .., b_k, n]) = (a.shape.as_slice(), b.shape.as_slice()) else {
        return false;
    };
    let same_batch = a_batch.len() == b_batch.len() && a_batch.iter().zip(b_batch).all(|(a, b)| a.equals(b));
    (b_batch.is_empty() || same_batch) && a_k.equals(b_k) && a.shape.with(a.shape.len() - 1, n).equals(&result.shape)
}

fn slides(window: &Window, x: &TensorType, result: &TensorType) -> bool {
    // Far above real use, and low enough that no position overflows.
    const LIMIT: usize = 1 << 30;
    let spatial = window.size.len();
    let in_range =
        |values: &Vec<usize>| values.len() == spatial && values.iter().all(|value| (1..LIMIT).contains(value));
    [&window.size, &window.strides, &window.dilations].into_iter().all(in_range)
        && window.before.len() == spatial
        && window.before.iter().all(|before| before.hint().unsigned_abs() < LIMIT as u64)
        && x.shape.len() == spatial + 2
        && result.shape.len() == spatial + 2
        && x.shape[0].equals(&result.shape[0])
}

fn convolves(window: &Window, groups: usize, x: &TensorType, weights: &TensorType, result: &TensorType) -> bool {
    groups > 0
        && multiplies(x, weights, result.dtype)
        && slides(window, x, result)
        && weights.shape.len() == x.shape.len()
        && weights.shape[2..].iter().zip(&window.size).all(|(a, &b)| a.equals(b))
}

/// Weights hold `whole` channels on their first axis, and one group's share of `shared` on their second.
fn channels_fit(weights: &TensorType, groups: usize, whole: &Dim, shared: &Dim) -> bool {
    weights.shape[0].equals(whole) && whole.is_multiple_of(groups) && (&weights.shape[1] * groups).equals(shared)
}

fn attention_fits(operands: AttentionOperands<&TensorType>, result: &TensorType) -> bool {
    let AttentionOperands { q, k, v, bias, keep, first, lengths } = operands;
    if ![q, k, v].into_iter().chain(bias).all(|x| x.dtype == result.dtype && x.shape.len() == 4) {
        return false;
    }
    let (q, k, v) = (&q.shape, &k.shape, &v.shape);
    let is_per_sequence =
        |x: &TensorType| x.dtype == DType::I64 && matches!(&x.shape[..], [size] if repeats_to(size, &q[0]));
    k[0].equals(&q[0])
        && !k[1].equals(0)
        && q[1].is_multiple_of(&k[1])
        && k[3].equals(&q[3])
        && k.with(3, &v[3]).equals(v)
        && q.with(3, &v[3]).equals(&result.shape)
        && keep.is_none_or(|keep| keep.dtype == DType::Bool)
        && bias.into_iter().chain(keep).all(|pairs| q.with(3, &k[2]).equals(&pairs.shape))
        && first.into_iter().chain(lengths).all(is_per_sequence)
}

/// Whether a zero point and perhaps a scale have the shapes to quantise or dequantise a tensor.
fn parameters_fit(parameters: &[&TensorType], blocks: Option<Blocks>, x: &TensorType) -> bool {
    let runs = match blocks {
        None => x.shape.clone(),
        Some(Blocks { axis, size }) if axis < x.shape.len() && (1..1 << 62).contains(&size) => {
            x.shape.with(axis, x.shape[axis].ceil_div(size))
        }
        Some(_) => return false,
    };
    let runs = TensorType::new(x.dtype, runs);
    (1..=2).contains(&parameters.len()) && parameters.iter().all(|parameter| broadcasts(parameter, &runs))
}

fn quantizes_to(codes: DType) -> bool {
    matches!(codes.encoding(), Some(Encoding::Float(_))) || (codes.integer_range().is_some() && codes.bits() <= 16)
}

fn dequantizes(codes: DType, zero: DType, scale: Option<DType>, result: DType) -> bool {
    let is_number = |dtype| !matches!(dtype, DType::Bool | DType::Packed);
    match scale {
        None => matches!(codes, DType::I8 | DType::U8) && zero == codes && result == DType::I16,
        Some(scale) => {
            is_number(codes)
                && !codes.is_float()
                && codes.bits() <= 32
                && is_number(zero)
                && [scale, result] == [DType::F32; 2]
        }
    }
}

fn recurrence_fits(cell: Cell, directions: usize, operands: &[&TensorType], result: &TensorType) -> bool {
    let ([sums, weights, initial, lengths, extra @ ..], [rows, d, b, h]) = (operands, result.shape.as_slice()) else {
        return false;
    };
    let is = |x: &TensorType, dtype: DType, shape: &[&Dim]| {
        x.dtype == dtype && x.shape.equals(&shape.iter().map(|&size| size.clone()).collect::<Vec<_>>())
    };
    let (dtype, steps, width) = (result.dtype, rows - cell.states(), h * cell.gates());
    dtype.is_float()
        && d.equals(directions)
        && !steps.less_than(1)
        && is(sums, dtype, &[&steps, b, d, &width])
        && is(weights, dtype, &[d, &width, h])
        && is(initial, dtype, &[&cell.states().into(), d, b, h])
        && is(lengths, DType::I64, &[b])
        && extra.len() <= cell.extras().min(1)
        && extra.iter().all(|extra| is(extra, dtype, &[d, &(h * cell.extras())]))
}
