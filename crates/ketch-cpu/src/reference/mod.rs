//! The plain meaning of each primitive: what every target is compared with, and what folds constants.
//!
//! Floats are computed in float64 and integers in 128 bits, and each primitive rounds or wraps once, at its end.

#![forbid(unsafe_code)]

mod elementwise;
mod layout;
mod movement;
mod number;
mod product;
mod quantized;
pub(crate) mod recurrent;
mod reduce;
mod suppress;

use ketch_ir::{Error, Graph, Node, Op, Origin, Result, Tensor, TensorType};

use number::Number;

/// Runs a graph for the present values of its dimensions.
pub fn run(graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    check_inputs(graph.inputs().iter().map(|(name, value)| (name.as_str(), &graph[*value].ty)), inputs)?;
    let mut reads_left = vec![0usize; graph.len()];
    graph.outputs().iter().for_each(|(_, value)| reads_left[value.index()] += 1);
    for value in graph.values().rev() {
        if reads_left[value.index()] > 0 {
            graph[value].inputs.iter().for_each(|input| reads_left[input.index()] += 1);
        }
    }

    let mut tensors: Vec<Option<Tensor>> = vec![None; graph.len()];
    for value in graph.values() {
        let node = &graph[value];
        if reads_left[value.index()] == 0 {
            continue;
        }
        let operands: Vec<_> = node.inputs.iter().flat_map(|input| &tensors[input.index()]).collect();
        tensors[value.index()] = Some(match node.op {
            Op::Input(position) => inputs[position].clone(),
            _ => run_node(node, &operands)?,
        });
        for input in &node.inputs {
            reads_left[input.index()] -= 1;
            if reads_left[input.index()] == 0 {
                tensors[input.index()] = None;
            }
        }
    }
    Ok(graph.outputs().iter().flat_map(|(_, value)| tensors[value.index()].clone()).collect())
}

/// Computes a node as part of a run, so also a user's operator. An error names the model's node.
pub(crate) fn run_node(node: &Node, inputs: &[&Tensor]) -> Result<Tensor> {
    let Op::Custom(custom) = &node.op else {
        return evaluate(&node.op, inputs, &node.ty).map_err(|error| blame(&node.origin, error));
    };
    let outputs = custom.call(&node.origin, &inputs.iter().copied().cloned().collect::<Vec<_>>())?;
    let mut all = Tensor::zeros(node.ty.dtype, &node.ty.shape.hints())?;
    for (position, output) in outputs.iter().enumerate() {
        all.bytes_mut()[custom.offset(position)..custom.offset(position + 1)].copy_from_slice(output.bytes());
    }
    Ok(all)
}

/// Applies one primitive, but never a user's operator. The operands and `ty` must fit it, as those of a node do.
pub fn evaluate(op: &Op, inputs: &[&Tensor], ty: &TensorType) -> Result<Tensor> {
    let shape = ty.shape.hints();
    match op {
        Op::Input(position) => return Err(Error::Invalid(format!("input {position} has no value"))),
        Op::Constant(tensor) => return Ok(tensor.clone()),
        Op::Size(dim) => return Ok(Tensor::scalar(dim.hint())),
        Op::Reshape => return inputs[0].reshaped(&shape),
        Op::Custom(custom) => return Err(Error::Invalid(format!("{custom:?} is computed only in a run"))),
        Op::Part { offset, .. } => {
            return Tensor::from_bytes(ty.dtype, &shape, &inputs[0].bytes()[*offset..][..ty.bytes()]);
        }
        _ => {}
    }
    let mut result = Tensor::zeros(ty.dtype, &shape)?;
    if result.is_empty() {
        return Ok(result);
    }
    let out = &mut result;
    match op {
        Op::Iota => out.elements_mut::<i64>()?.iter_mut().zip(0..).for_each(|(element, i)| *element = i),
        Op::Select => movement::select(inputs[0], inputs[1], inputs[2], out),
        Op::Cast => elementwise::cast(inputs[0], out)?,
        Op::Bitcast => out.bytes_mut().copy_from_slice(inputs[0].bytes()),
        Op::Lookup(table) => {
            let pairs = out.bytes_mut().iter_mut().zip(inputs[0].bytes());
            pairs.for_each(|(to, &code)| *to = table.bytes()[usize::from(code)]);
        }
        Op::Quantize { blocks, saturates } => quantized::quantize(*blocks, *saturates, inputs, out)?,
        Op::Dequantize { blocks } => quantized::dequantize(*blocks, inputs, out)?,
        Op::Unpack { axis, bits } => quantized::unpack(*axis, *bits, inputs[0], out),
        Op::Transpose(order) => movement::transpose(inputs[0], order, out),
        Op::Broadcast => movement::broadcast(inputs[0], out),
        Op::Slice { starts, steps } => movement::slice(inputs[0], starts, steps, out),
        Op::Pad { before, mode } => movement::pad(inputs, before, *mode, out),
        Op::Concat(axis) => movement::concat(inputs, *axis, out),
        Op::Gather(sources) => movement::gather(sources, inputs[0], &inputs[1..], out)?,
        Op::Recurrent { cell, backward, activations, clip } => {
            recurrent::recurrent((*cell, backward), activations, f32::from_bits(*clip), inputs, out)?
        }
        Op::Suppress => suppress::suppress(inputs, out)?,
        _ if inputs[0].dtype().is_float() || inputs[0].dtype().is_fp8() => compute::<f64>(op, inputs, out)?,
        _ => compute::<i128>(op, inputs, out)?,
    }
    Ok(result)
}

/// The primitives that look at their elements' values.
fn compute<N: Number>(op: &Op, inputs: &[&Tensor], out: &mut Tensor) -> Result<()> {
    let x = inputs[0];
    match op {
        Op::Unary(unary) => elementwise::unary::<N>(*unary, x, out),
        Op::Binary(binary) => elementwise::binary::<N>(*binary, x, inputs[1], out),
        Op::Compare(compare) => elementwise::compare::<N>(*compare, x, inputs[1], out),
        Op::Scatter(sources, combine) => movement::scatter::<N>(sources, *combine, inputs, out),
        Op::Reduce(kind, axes) => reduce::reduce::<N>(*kind, axes, x, out),
        Op::ArgReduce { axis, largest, last } => reduce::arg_reduce::<N>(*axis, *largest, *last, x, out),
        Op::Scan(kind, axis) => reduce::scan::<N>(*kind, *axis, x, out),
        Op::ArgSort { axis, descending } => reduce::arg_sort::<N>(*axis, *descending, x, out),
        Op::Softmax { axis, log } => reduce::softmax(*axis, *log, x, out),
        Op::Normalize { axes, center, epsilon } => reduce::normalize(axes, *center, f32::from_bits(*epsilon), x, out),
        Op::Pool(pool, window) => reduce::pool::<N>(*pool, window, x, out),
        Op::MatMul => product::matmul::<N>(x, inputs[1], out),
        Op::Conv { window, groups } => product::conv::<N>(window, *groups, x, inputs[1], out),
        Op::ConvTranspose { window, groups } => product::conv_transpose::<N>(window, *groups, x, inputs[1], out),
        Op::Attention { scoring, mask } => product::attention(*scoring, *mask, inputs, out),
        _ => Err(Error::Invalid(format!("{op:?} does no arithmetic"))),
    }
}

/// Checks that the tensors have the types and present shapes of the named inputs.
pub(crate) fn check_inputs<'a>(
    wanted: impl ExactSizeIterator<Item = (&'a str, &'a TensorType)>,
    inputs: &[Tensor],
) -> Result<()> {
    if inputs.len() != wanted.len() {
        return Err(Error::Invalid(format!("the graph takes {} inputs, not {}", wanted.len(), inputs.len())));
    }
    for ((name, ty), tensor) in wanted.zip(inputs) {
        let (dtype, shape) = (ty.dtype, ty.shape.hints());
        if tensor.dtype() != dtype || tensor.shape() != shape {
            return Err(Error::Invalid(format!("input {name:?} is {}, not {dtype}{shape:?}", tensor.ty())));
        }
    }
    Ok(())
}

/// Names the model's node at which an error arose.
pub(crate) fn blame(origin: &Origin, error: Error) -> Error {
    match error {
        _ if origin.text.is_empty() => error,
        Error::Custom(_) => error,
        Error::Invalid(message) => Error::Invalid(format!("{origin}: {message}")),
        Error::TooLarge(message) => Error::TooLarge(format!("{origin}: {message}")),
    }
}
