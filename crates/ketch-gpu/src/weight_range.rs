//! Finds the nodes whose weights float16 cannot hold, which keep float32. Other values are watched as the plan runs.

use std::collections::HashSet;

use ketch_ir::{DType, Encoding, Graph, Op, Origin, Result, Tensor, Value};
use ketch_process::parallel;
use rayon::prelude::*;

use crate::fuse::horizontal::is_weights;
use crate::settings::FLOAT16_RANGE;

/// Weights, and all that they are computed from.
fn sources(graph: &Graph, weights: Value) -> Vec<Value> {
    let (mut pending, mut seen, mut found) = (vec![weights], HashSet::new(), Vec::new());
    while let Some(value) = pending.pop() {
        found.push(value);
        pending.extend(graph[value].inputs.iter().filter(|&&input| seen.insert(input)));
    }
    found
}

/// The constants among those.
fn leaves(graph: &Graph, weights: Value) -> Vec<&Tensor> {
    sources(graph, weights).into_iter().filter_map(|source| graph.as_constant(source)).collect()
}

/// Whether weights are whole bytes with a scale for each channel. Those scales are few and often tiny, so they keep float32.
pub fn has_wide_scales(graph: &Graph, weights: Value) -> bool {
    let is_packed =
        |&source: &Value| matches!(graph[source].op, Op::Unpack { .. } | Op::Dequantize { blocks: Some(_) });
    is_judged_ahead(graph, weights) && !sources(graph, weights).iter().any(is_packed)
}

/// A bound on a code less its zero point.
fn largest_code(dtype: DType) -> f32 {
    match dtype.encoding() {
        Some(Encoding::Float(float)) => dtype.decode(float.largest) as f32,
        _ => 256.0,
    }
}

fn is_codes(tensor: &Tensor) -> bool {
    tensor.len() > 1 && tensor.dtype().bytes() == 1 && tensor.dtype() != DType::Bool
}

/// Whether an operand is dequantised weights. Their scales bound them, so the main loop need not watch each one.
pub fn is_judged_ahead(graph: &Graph, operand: Value) -> bool {
    is_weights(graph, operand) && leaves(graph, operand).into_iter().any(is_codes)
}

/// The largest finite magnitude.
fn peak(tensor: &Tensor) -> Result<f32> {
    // Magnitudes are in the order of their bits, and a loop over integers is vectorised.
    let finite_bits = |x: &f32| if x.is_finite() { x.abs().to_bits() } else { 0 };
    let mut bits = 0;
    tensor.all(&mut |part| {
        bits = part.elements().map_or(bits, |wide| wide.iter().map(finite_bits).fold(bits, u32::max));
        true
    })?;
    Ok(f32::from_bits(bits))
}

fn fit_float16(graph: &Graph, weights: Value) -> Result<bool> {
    let (leaves, has_wide_scales) = (leaves(graph, weights), has_wide_scales(graph, weights));
    let factor =
        leaves.iter().filter(|leaf| is_codes(leaf)).map(|codes| largest_code(codes.dtype())).fold(1.0, f32::max);
    for leaf in leaves.into_iter().filter(|leaf| leaf.dtype() == DType::F32) {
        let peak = peak(leaf)?;
        // A single number is a literal, and is not narrowed by itself.
        let narrowed = if leaf.len() == 1 || has_wide_scales { peak * factor } else { peak };
        if peak * factor >= FLOAT16_RANGE.end || (peak > 0.0 && narrowed < FLOAT16_RANGE.start) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Those nodes, each once. It comes before siblings are merged, which would hide small weights among the others.
pub fn nodes_beyond_float16(graph: &Graph) -> Result<Vec<Origin>> {
    let narrows_weights = |&value: &Value| {
        let node = &graph[value];
        matches!(node.op, Op::MatMul | Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Recurrent { .. })
            && node.ty.dtype == DType::F32
            && !node.origin.keeps_fp32
            && is_weights(graph, node.inputs[1])
    };
    let nodes: Vec<_> = graph.values().filter(narrows_weights).map(|value| &graph[value]).collect();
    let fit: Vec<_> =
        parallel(|| nodes.par_iter().map(|node| fit_float16(graph, node.inputs[1])).collect::<Result<_>>())?;
    let mut seen = HashSet::new();
    let unfit = nodes.into_iter().zip(fit).filter(|&(node, fits)| !fits && seen.insert(&node.origin));
    Ok(unfit.map(|(node, _)| node.origin.clone()).collect())
}
