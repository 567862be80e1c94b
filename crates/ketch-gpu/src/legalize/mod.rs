//! Legalization: rewrites a graph so that every node has a kernel on this GPU, and every output a node of its own.

mod attention;
mod channels_last;
mod deferred_norm;
mod fp8;
mod group_norm;
mod growing_concat;
mod integer;
mod long_rows;
mod top_k;

use std::collections::HashSet;

use ketch_ir::{DType, Error, Graph, Node, Op, PadMode, Pool, Reduce, Result, Tensor, UnpackBy, Value};
use ketch_opt::{Abilities, Rewriter, Rewritten, expand, without_dead_code};

use self::growing_concat::GrowingConcats;
use crate::cost::simt_attention::takes_few_queries;
use crate::emit::identity;
use crate::gemm_shape::GemmShape;
use crate::index::tables;
use crate::settings::{Libraries, Settings};

fn abilities(settings: &Settings) -> Abilities {
    let multiplies = fp8::multiplied_types(settings);
    Abilities {
        unpacking: UnpackBy::Shifts,
        moves_zero_points: true,
        quantizes_bytes: true,
        multiplies,
        skips_masked_keys: takes_few_queries,
    }
}

/// The result has no dead nodes, and only a constant is empty, and only a user's operator reads an empty value.
pub fn legalize(graph: &Graph, settings: &Settings) -> Result<Graph> {
    let old = &expand(graph, abilities(settings))?;
    // It has no rules, since folding would undo some of the replacements.
    let mut concats = GrowingConcats::default();
    let mut legal = Rewriter::new(old).copy_with(|r, value| {
        replacement(r, old, value, settings)?.map_or_else(|| concats.nested(r, old, value), |other| Ok(Some(other)))
    })?;
    let mut taken = HashSet::new();
    legal.replace_outputs(|graph, output| match () {
        () if !graph[output].inputs.is_empty() && taken.insert(output) => Ok(output),
        () if is_empty(graph, output) => empty_like(graph, &graph[output].clone()),
        () => graph.push_like(Op::Reshape, output),
    })?;
    without_dead_code(&legal)
}

/// What to compute in place of a node, unless a kernel takes it as it is.
fn replacement(r: &mut Rewriter, old: &Graph, value: Value, settings: &Settings) -> Rewritten {
    let (node, inputs) = (&old[value], r.copies_of(&old[value].inputs));
    let settings = &settings.for_node(node);
    let reads_empty = node.inputs.iter().any(|&input| is_empty(old, input));
    let takes_libraries = settings.libraries == Libraries::Always;
    match node.op {
        Op::Input(_) => Ok(None),
        _ if is_empty(old, value) => empty_like(r.graph_mut(), node).map(Some),
        Op::Custom(_) => Ok(None),
        Op::Attention { scoring, .. } if reads_empty && !is_empty(old, node.inputs[2]) => {
            attention::without_empty_heads(r.graph_mut(), &inputs, scoring).map(Some)
        }
        _ if reads_empty => without_empty_operands(r.graph_mut(), node, &inputs).map(Some),
        Op::Attention { scoring, .. } => attention::replacement(r.graph_mut(), &inputs, scoring, settings),
        Op::Quantize { .. } | Op::Dequantize { .. } if node.ty.dtype != DType::I16 => {
            with_whole_parameters(r, node, &inputs)
        }
        Op::Cast if node.ty.dtype == DType::F32 && !takes_libraries => integer::of_activations_as_floats(r, old, value),
        // This is left unused where each GEMM that reads it takes its bytes.
        Op::Dequantize { blocks } => r.graph_mut().spell_dequantize(inputs[0], &inputs[1..], blocks).map(Some),
        Op::MatMul | Op::Conv { .. }
            if node.ty.dtype == DType::I32 && settings.has_byte_matrices() && !GemmShape::of(old, value).is_thin() =>
        {
            integer::with_byte_operands(r, old, value, takes_libraries)
        }
        Op::MatMul | Op::Conv { .. } if old.dtype(node.inputs[0]).is_fp8() => {
            fp8::in_own_kind(r.graph_mut(), node, &inputs, settings)
        }
        Op::MatMul if node.ty.dtype == DType::F32 && !takes_libraries => {
            deferred_norm::with_norm_deferred(r, old, value)
        }
        Op::Normalize { .. } => group_norm::with_channels_last(r, old, value),
        Op::Reshape => group_norm::without_round_trip(r, inputs[0], &node.ty.shape),
        Op::Gather(_) => with_narrow_tables(r, node, inputs),
        Op::ArgSort { axis, descending: true } => top_k::among_best_parts(r.graph_mut(), node, inputs[0], axis),
        Op::Reduce(..) | Op::ArgReduce { .. } | Op::Softmax { .. } => {
            long_rows::in_stages(r.graph_mut(), node, inputs[0], settings)
        }
        _ => Ok(None),
    }
}

/// Each operand gets the result's shape, so that the node is [elementwise](crate::fuse::is_elementwise) as any other is.
fn with_whole_parameters(r: &mut Rewriter, node: &Node, inputs: &[Value]) -> Rewritten {
    let inputs =
        inputs.iter().map(|&input| r.graph_mut().broadcast(input, &node.ty.shape)).collect::<Result<Vec<_>>>()?;
    r.emit(node.op.clone(), &inputs, node.ty.clone()).map(Some)
}

fn with_narrow_tables(r: &mut Rewriter, gather: &Node, mut inputs: Vec<Value>) -> Rewritten {
    for indices in &mut inputs[1..] {
        *indices = tables::narrowed(r, *indices)?.unwrap_or(*indices);
    }
    r.emit(gather.op.clone(), &inputs, gather.ty.clone()).map(Some)
}

fn is_empty(graph: &Graph, value: Value) -> bool {
    graph.shape(value).count().equals(0)
}

fn empty_like(graph: &mut Graph, node: &Node) -> Result<Value> {
    let sizes: Vec<_> = node.ty.shape.iter().map(|size| size.pin() as usize).collect();
    Ok(graph.constant(Tensor::zeros(node.ty.dtype, &sizes)?))
}

fn without_empty_operands(graph: &mut Graph, node: &Node, inputs: &[Value]) -> Result<Value> {
    let dtype = node.ty.dtype;
    let fill = match node.op {
        Op::Concat(axis) => {
            let parts: Vec<_> = inputs.iter().copied().filter(|&part| !is_empty(graph, part)).collect();
            return graph.concat(&parts, axis);
        }
        Op::Scatter(..) => return Ok(inputs[0]),
        Op::Gather(_) => return Err(Error::Invalid(format!("{}: an index is out of range", node.origin))),
        Op::Pad { mode: PadMode::Constant, .. } => inputs[1],
        Op::Reduce(Reduce::Mean, _) => graph.constant(Tensor::scalar_of(dtype, f64::NAN)),
        Op::Reduce(reduce, _) => graph.constant(identity(reduce, dtype)),
        Op::Pool(Pool::Max, _) => graph.constant(identity(Reduce::Max, dtype)),
        _ => graph.constant(identity(Reduce::Sum, dtype)),
    };
    graph.broadcast(fill, &node.ty.shape)
}
