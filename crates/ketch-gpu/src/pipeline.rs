//! The passes from an optimized graph to a plan, in order.
//!
//! | Pass | Gives | Decides | `inspect --stage` |
//! |---|---|---|---|
//! | [`upsampling`] | A graph | Which convolutions of repeated elements become transposed ones | |
//! | [`weight_range`] | A graph | Which nodes keep float32, since float16 cannot hold their weights | |
//! | [`spare_channels`] | A graph | Which images get more channels, so that those fill whole chunks | |
//! | [`merge`] | A graph | Which GEMMs of one operand become a wider one | `merged` |
//! | [`norm_gains`] | A graph | Which norms' gains join the weights that follow them | |
//! | [`gates`] | A graph | Which gated layers become one GEMM | |
//! | [`codes`] | A graph | Which 4-bit weights go to the kernels for those | |
//! | [`lookups`] | A graph | Which functions of a byte become tables | |
//! | [`legalize`] | A graph | How to spell the nodes that this GPU has no kernel for | `legalized` |
//! | [`fuse`] | Groups of nodes | Which values get memory, and in what type | `fused` |
//! | [`codegen`] | A plan | Each group's kernel, tile configuration and buffers | `plan`, `kernels` |
//!
//! A plan then goes through [`tune`](crate::tune) if that is asked for, [`schedule`](crate::schedule),
//! [`compile`](crate::compile) and [`exec`](crate::exec).

use std::borrow::Cow;
use std::collections::HashSet;

use ketch_ir::{Graph, Origin};

use crate::fuse::FusionText;
use crate::plan::{Choices, Plan};
use crate::{
    Libraries, LowerError, Precision, Settings, codegen, codes, fuse, gates, legalize, lookups, norm_gains,
    spare_channels, upsampling, weight_range,
};

/// On a GPU, one wide GEMM is quicker than several small ones.
pub fn merge(graph: &Graph) -> Result<Graph, LowerError> {
    Ok(ketch_opt::merge_siblings(graph)?)
}

/// The graph that is fused, and the nodes that keep float32 for their weights' sake.
fn prepared(graph: &Graph, settings: &Settings) -> Result<(Graph, Vec<Origin>), LowerError> {
    let mut graph = upsampling::fold_into_weights(graph)?;
    let promoted = match settings.precision {
        Precision::F16 => weight_range::nodes_beyond_float16(&graph)?,
        _ => Vec::new(),
    };
    if !promoted.is_empty() {
        let origins: HashSet<_> = promoted.iter().collect();
        graph.to_mut().keep_fp32(|origin| origins.contains(origin));
    }
    let merged = merge(&*spare_channels::add(&graph, settings)?)?;
    let folded = if settings.folds_norms() { norm_gains::fold(&merged)? } else { Cow::Borrowed(&merged) };
    let has_own_kernels = settings.libraries != Libraries::Always;
    let gated = if has_own_kernels { gates::interleave(&folded)? } else { Cow::Borrowed(&*folded) };
    let packed = if has_own_kernels { codes::keep_packed(&gated)? } else { Cow::Borrowed(&*gated) };
    Ok((legalize::legalize(&*lookups::tabulate(&packed)?, settings)?, promoted))
}

/// The graph that is fused.
pub fn legalized(graph: &Graph, settings: &Settings) -> Result<Graph, LowerError> {
    Ok(prepared(graph, settings)?.0)
}

/// That graph's groups as text, with the reason for each fusion that did not fire.
pub fn fusion_text(graph: &Graph, settings: &Settings) -> Result<String, LowerError> {
    let graph = legalized(graph, settings)?;
    Ok(FusionText(&graph, &fuse::fuse(&graph, settings)).to_string())
}

/// The plan that the cost models expect to be quickest.
pub fn lower(graph: &Graph, settings: &Settings) -> Result<Plan, LowerError> {
    Ok(lower_with_alternatives(graph, settings, 0)?.plan)
}

/// That plan, and for each of its steps up to so many other ways to do the same, the most promising first.
pub fn lower_with_alternatives(graph: &Graph, settings: &Settings, alternatives: usize) -> Result<Choices, LowerError> {
    let (graph, promoted) = prepared(graph, settings)?;
    let fusion = fuse::fuse(&graph, settings);
    let mut choices = codegen::generate(&graph, &fusion, settings, alternatives)?;
    choices.plan.promoted = promoted;
    Ok(choices)
}
