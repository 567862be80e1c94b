//! Gives integer GEMMs the 8-bit operands that tensor cores take, by moving their zero points into the sums.

use ketch_cpu::fold;
use ketch_ir::{
    Binary, DType, Dim, Graph, Node, Op, PadMode, Reduce, Result, Shape, Tensor, TensorType, Value, Window,
    slice_start, slices,
};
use ketch_opt::{Rewriter, Rewritten};

use crate::fuse::horizontal::is_weights;
use crate::fuse::precision::is_byte;

/// The weights that are looked at together.
const SLICE_ELEMENTS: usize = 1 << 16;

/// An operand as `bytes - zero`. The zero point has the same rank, and broadcasts.
struct Centered {
    bytes: Value,
    zero: Option<Value>,
}

/// `(A - a) (B - b) = A B - a sum(B - b) - b sum(A)`, if the GEMM's operands have that form.
///
/// Vendor libraries take `only_signed` bytes.
pub fn with_byte_operands(r: &mut Rewriter, old: &Graph, gemm: Value, only_signed: bool) -> Rewritten {
    let node = &old[gemm];
    let (rank, b_rank) = (node.ty.shape.len(), old.shape(node.inputs[1]).len());
    // The axes of each operand along which a zero point must not vary.
    let (a_k_axes, b_k_axes): (Vec<_>, Vec<_>) = match node.op {
        Op::MatMul => (vec![rank - 1], vec![b_rank - 2]),
        Op::Conv { .. } => ((0..rank).collect(), (1..rank).collect()),
        _ => return Ok(None),
    };
    let (Some(a), Some(b)) =
        (centered(r, old, node.inputs[0], &a_k_axes)?, centered(r, old, node.inputs[1], &b_k_axes)?)
    else {
        return Ok(None);
    };
    let node = Node { inputs: r.copies_of(&node.inputs), ..node.clone() };
    let graph = r.graph_mut();
    let (a, b) = if only_signed { (signed(graph, a)?, signed(graph, b)?) } else { (a, b) };
    let (op, bytes) = match (&node.op, a.zero) {
        (Op::Conv { window, groups }, Some(zero)) => {
            let (window, padded) = padded_with(graph, a.bytes, zero, window, &node.ty.shape)?;
            (Op::Conv { window, groups: *groups }, padded)
        }
        _ => (node.op.clone(), a.bytes),
    };
    // A convolution's weights have the result's channels first.
    let for_columns = |graph: &mut Graph, x: Value| {
        let shape = Shape::default().with_rank(rank).with(1, graph.shape(x).count());
        match graph.as_constant(x) {
            _ if node.op == Op::MatMul => Ok(x),
            Some(constant) => constant.reshaped(&shape.hints()).map(|constant| graph.constant(constant)),
            None => graph.reshape(x, shape),
        }
    };
    // The GEMM comes last, so that the corrections are its epilogue.
    let mut corrections = Vec::new();
    if let Some(zero) = a.zero {
        let totals = totals(graph, node.inputs[1], &b_k_axes)?;
        corrections.push((zero, for_columns(graph, totals)?));
    }
    if let Some(zero) = b.zero {
        corrections.push((for_columns(graph, zero)?, row_totals(graph, &op, bytes, &node)?));
    }
    let mut sums = graph.push(op, &[bytes, b.bytes], node.ty.clone())?;
    for (zero, totals) in corrections {
        let correction = product(graph, zero, totals)?;
        sums = graph.binary(Binary::Sub, sums, correction)?;
    }
    Ok(Some(sums))
}

/// In int32, and folded if both are constant.
fn product(graph: &mut Graph, zero: Value, totals: Value) -> Result<Value> {
    match (graph.as_constant(zero).filter(|zero| zero.len() == 1), graph.as_constant(totals)) {
        (Some(zero), Some(totals)) => {
            let zero = zero.to_f64()?[0] as i32;
            let products: Vec<_> = totals.elements::<i32>()?.iter().map(|total| total.wrapping_mul(zero)).collect();
            Ok(graph.constant(Tensor::new(totals.shape(), &products)?))
        }
        _ => graph.cast(zero, DType::I32).and_then(|zero| graph.binary(Binary::Mul, zero, totals)),
    }
}

/// A product of two activations with zero points, whose sums become floats, as a product of floats. Every type of float holds
/// the differences exactly, and the sums of both operands would each take a kernel.
pub fn of_activations_as_floats(r: &mut Rewriter, old: &Graph, cast: Value) -> Rewritten {
    let Node { op: Op::MatMul, inputs, ty, origin } = &old[old[cast].inputs[0]] else { return Ok(None) };
    let is_difference = |&operand: &Value| {
        let views =
            std::iter::successors(Some(operand), |&value| old[value].op.is_view().then(|| old[value].inputs[0]));
        views.last().is_some_and(|source| matches!(old[source].op, Op::Dequantize { .. }))
    };
    let is_small = |operand: &Value| is_difference(operand) || is_byte(old.dtype(*operand));
    let is_cast_byte = |&operand: &Value| old[operand].op == Op::Cast && is_byte(old.dtype(old[operand].inputs[0]));
    let suits =
        inputs.iter().any(is_difference) && inputs.iter().all(|operand| is_small(operand) || is_cast_byte(operand));
    if !suits || ty.dtype != DType::I32 || is_weights(old, inputs[1]) || origin.keeps_fp32 {
        return Ok(None);
    }
    let ([a, b], graph) = ([0, 1].map(|side| r.copy_of(inputs[side])), r.graph_mut());
    let operands = [graph.cast(a, DType::F32)?, graph.cast(b, DType::F32)?];
    graph.push(Op::MatMul, &operands, old[cast].ty.clone()).map(Some)
}

/// The bytes and the zero point behind an old value, if that does not vary along `k_axes`.
fn centered(r: &mut Rewriter, old: &Graph, value: Value, k_axes: &[usize]) -> Result<Option<Centered>> {
    let (Node { op, inputs, ty, .. }, copies) = (&old[value], r.copies_of(&old[value].inputs));
    Ok(match op {
        _ if is_byte(ty.dtype) => Some(Centered { bytes: r.copy_of(value), zero: None }),
        Op::Constant(weights) => narrowed(r.graph_mut(), weights, k_axes)?,
        // A zero point of zero leaves just this of a `Dequantize`.
        Op::Cast if ty.dtype.is_signed() && is_byte(old.dtype(inputs[0])) => {
            Some(Centered { bytes: copies[0], zero: None })
        }
        Op::Dequantize { .. } if k_axes.iter().all(|&axis| old.shape(inputs[1])[axis] == 1) => {
            Some(Centered { bytes: copies[0], zero: Some(copies[1]) })
        }
        op if op.is_view() => {
            let all: Vec<_> = (0..old.shape(inputs[0]).len()).collect();
            let Some(Centered { bytes, zero }) = centered(r, old, inputs[0], &all)? else { return Ok(None) };
            let (graph, ones) = (r.graph_mut(), Shape::default().with_rank(ty.shape.len()));
            let zero = zero.map(|zero| graph.reshape(zero, ones)).transpose()?;
            Some(Centered { bytes: graph.push_shaped(op.clone(), &[bytes], ty.shape.clone())?, zero })
        }
        _ => None,
    })
}

/// Moves unsigned bytes and their zero point down by 128.
fn signed(graph: &mut Graph, Centered { bytes, zero }: Centered) -> Result<Centered> {
    if graph.dtype(bytes) == DType::I8 {
        return Ok(Centered { bytes, zero });
    }
    let ones = vec![1; graph.shape(bytes).len()];
    let zero = zero.unwrap_or(graph.constant(Tensor::zeros(DType::I16, &ones)?));
    let mut lowered = |x: Value| {
        let middle = graph.scalar_like(x, 128.0);
        graph.binary(Binary::Sub, x, middle).and_then(|x| graph.cast(x, DType::I8))
    };
    Ok(Centered { bytes: lowered(bytes)?, zero: Some(lowered(zero)?) })
}

/// Folds each run of a constant's elements along `k_axes`, which are neighbours. Gives the results' shape too.
///
/// It reads a slice at a time, since weights may be deferred and large.
fn fold_runs<T: Clone>(
    tensor: &Tensor,
    k_axes: &[usize],
    start: T,
    combine: impl Fn(&mut T, f64),
) -> Result<(Vec<usize>, Vec<T>)> {
    let mut kept = tensor.shape().to_vec();
    k_axes.iter().for_each(|&axis| kept[axis] = 1);
    let run: usize = k_axes.iter().map(|&axis| tensor.shape()[axis]).product();
    let inner: usize = kept.iter().skip(k_axes.last().map_or(0, |last| last + 1)).product();
    let mut results = vec![start; kept.iter().product()];
    for ranges in slices(tensor.shape(), SLICE_ELEMENTS) {
        for (at, x) in (slice_start(tensor.shape(), &ranges)..).zip(tensor.slice(&ranges)?.to_f64()?) {
            combine(&mut results[at / (run * inner) * inner + at % inner], x);
        }
    }
    Ok((kept, results))
}

/// Weights as int8, with the zero points that bring them into its range if they need any. The bytes are deferred.
fn narrowed(graph: &mut Graph, weights: &Tensor, k_axes: &[usize]) -> Result<Option<Centered>> {
    let widen_range = |range: &mut (f64, f64), x: f64| *range = (range.0.min(x), range.1.max(x));
    let (kept, ranges) = fold_runs(weights, k_axes, (f64::INFINITY, f64::NEG_INFINITY), widen_range)?;
    if ranges.iter().any(|(low, high)| high - low > 255.0 || low.abs() > f64::from(i16::MAX)) {
        return Ok(None);
    }
    let zeros: Vec<_> = ranges.iter().map(|(low, high)| 0f64.clamp(-128.0 - low, 127.0 - high) as i32).collect();
    let zero = zeros.iter().any(|&zero| zero != 0).then(|| Tensor::new(&kept, &zeros)).transpose()?;
    let apply = |op, operands: &[&Tensor], dtype| fold(&op, operands, &TensorType::new(dtype, weights.ty().shape));
    let shifted = match &zero {
        Some(zero) => {
            let (wide, zeros) = (apply(Op::Cast, &[weights], DType::I32)?, apply(Op::Broadcast, &[zero], DType::I32)?);
            apply(Op::Binary(Binary::Add), &[&wide, &zeros], DType::I32)?
        }
        None => weights.clone(),
    };
    let bytes = graph.constant(apply(Op::Cast, &[&shifted], DType::I8)?);
    Ok(Some(Centered { bytes, zero: zero.map(|zero| graph.constant(zero)) }))
}

/// The int32 sums along K.
fn totals(graph: &mut Graph, x: Value, k_axes: &[usize]) -> Result<Value> {
    let Some(tensor) = graph.as_constant(x) else {
        let wide = graph.cast(x, DType::I32)?;
        return graph.reduce(Reduce::Sum, wide, k_axes);
    };
    let (kept, totals) = fold_runs(tensor, k_axes, 0i32, |total, x| *total = total.wrapping_add(x as i32))?;
    Ok(graph.constant(Tensor::new(&kept, &totals)?))
}

/// For each result, the sum of A's elements that it takes.
fn row_totals(graph: &mut Graph, op: &Op, bytes: Value, gemm: &Node) -> Result<Value> {
    let shape = &gemm.ty.shape;
    let &Op::Conv { groups, .. } = op else { return totals(graph, bytes, &[shape.len() - 1]) };
    let one = graph.constant(Tensor::scalar(1i8));
    let ones = graph.broadcast(one, &graph.shape(gemm.inputs[1]).with(0, groups))?;
    let mut grouped = shape.with(1, groups);
    let totals = graph.push(op.clone(), &[bytes, ones], TensorType::new(DType::I32, grouped.clone()))?;
    grouped.insert(2, 1.into());
    let totals = graph.reshape(totals, grouped.clone())?;
    let totals = graph.broadcast(totals, &grouped.with(2, shape[1].floor_div(groups)))?;
    graph.reshape(totals, shape.clone())
}

/// An image with its zero point wherever the window reaches past it, and the window over that.
fn padded_with(graph: &mut Graph, x: Value, zero: Value, window: &Window, result: &Shape) -> Result<(Window, Value)> {
    let (mut inside, mut shape) = (window.clone(), graph.shape(x).clone());
    let mut before = vec![Dim::fixed(0); 2];
    for (axis, front) in window.before.iter().enumerate() {
        let end = (&result[axis + 2] - 1) * window.strides[axis] + (window.size[axis] - 1) * window.dilations[axis] + 1;
        let behind = (end - front - &shape[axis + 2]).greater(0);
        before.push(front.greater(0));
        inside.before[axis] = front - &before[axis + 2];
        shape[axis + 2] = &shape[axis + 2] + &before[axis + 2] + behind;
    }
    if shape == *graph.shape(x) {
        return Ok((inside, x));
    }
    let fill = match graph.as_constant(zero).map(Tensor::to_f64).transpose()? {
        Some(known) => graph.scalar_like(x, known[0]),
        None => graph.reshape(zero, Shape::default()).and_then(|zero| graph.cast(zero, graph.dtype(x)))?,
    };
    Ok((inside, graph.push_shaped(Op::Pad { before, mode: PadMode::Constant }, &[x, fill], shape)?))
}
