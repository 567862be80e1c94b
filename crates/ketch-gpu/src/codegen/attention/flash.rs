//! Flash attention, which runs `attention/flash.cu`.

use ketch_ir::{DType, Dim, Graph, Scoring, Value};

use super::main_loop::{MainLoopConfig, launch};
use super::prepare::Preparation;
use super::summary::{StepsConfig, summarized_shape};
use super::{COORDINATES, MOST_RECOMPUTED, ScoreConfig};
use crate::codegen::{Codegen, Result, vector_width};
use crate::cost::attention::{AttentionSizes, FlashTile};
use crate::cost::gemm_tile::Method;
use crate::cost::mask_band::MaskBand;
use crate::emit::{ChunkAddress, Functor, KernelBuilder, kernel_config};
use crate::fuse::Group;
use crate::fuse::precision::{Multiplication, operand_type};
use crate::index::Index;
use crate::memory::Place;
use crate::plan::Step;
use crate::settings::Settings;

/// A warp keeps a head's queries and results in registers.
const LARGEST_HEAD: i64 = 256;
/// Heads in 16 bits are copied in whole chunks of this many elements.
pub const CHUNK: i64 = 8;
/// With more queries than this, so many blocks read each key that a costly one is stored first.
const FEW_BLOCKS_OF_QUERIES: i64 = 256;

kernel_config! {
    /// The first three are for `attention/feed_copied.cuh`, and the rest for `attention/feed_computed.cuh`.
    struct OperandsConfig {
        query_chunk: Option<ChunkAddress>,
        key_chunk: Option<ChunkAddress>,
        value_chunk: Option<ChunkAddress>,
        query: Option<Functor>,
        key: Option<Functor>,
        value: Option<Functor>,
    }
}

kernel_config! {
    /// For `attention/flash.cu`. It and its headers explain the names.
    struct FlashConfig {
        main_loop: MainLoopConfig,
        scores: ScoreConfig,
        steps: StepsConfig,
        operands: OperandsConfig,
        width: usize,
        bias: Option<Functor>,
        result: Functor,
        scales_late: bool,
    }
}

/// Whether the kernel can compute attention with these operands, in 16 bits.
pub fn has_16_bit_kernel(graph: &Graph, inputs: &[Value], settings: &Settings) -> bool {
    operand_type(graph.dtype(inputs[0]), settings).is_some() && fits(graph, inputs, settings, Method::Direct)
}

/// Whether it can in the precision that they are due.
pub fn has_kernel(graph: &Graph, inputs: &[Value], settings: &Settings) -> bool {
    match graph.dtype(inputs[0]) {
        DType::F64 => false,
        dtype if operand_type(dtype, settings).is_some() => fits(graph, inputs, settings, Method::Direct),
        _ => fits(graph, inputs, settings, Method::Simt),
    }
}

/// The ways in which it may multiply, before fusion has chosen.
pub fn methods(graph: &Graph, inputs: &[Value], settings: &Settings) -> &'static [Method] {
    match operand_type(graph.dtype(inputs[0]), settings) {
        Some(_) => &[Method::Direct],
        None if settings.may_split() => &[Method::Simt, Method::Split],
        None => &[Method::Simt],
    }
}

fn fits(graph: &Graph, inputs: &[Value], settings: &Settings, method: Method) -> bool {
    let unit = if method == Method::Direct { CHUNK } else { 1 };
    let fits =
        |value: Value| graph.shape(value)[3].as_fixed().is_some_and(|size| size % unit == 0 && size <= LARGEST_HEAD);
    fits(inputs[0]) && fits(inputs[2]) && !AttentionSizes::of(graph, inputs).tiles(settings, &[method]).is_empty()
}

impl Codegen<'_> {
    pub(in crate::codegen) fn flash_attention(&mut self, group: &Group, scoring: Scoring) -> Result<Vec<Step>> {
        let (graph, settings) = (self.graph, self.memory.settings);
        let node = &graph[group.root];
        let shape = &node.ty.shape;
        let (half, methods): (_, &[_]) = match self.memory.fusion.numerics.multiplication(group.root) {
            Multiplication::TensorCores([half, _]) => (Some(half), &[Method::Direct]),
            Multiplication::SimtOrSplit => (None, &[Method::Simt, Method::Split]),
            Multiplication::Simt => (None, &[Method::Simt]),
        };
        let summarized = summarized_shape(graph, &node.inputs);
        let band = summarized.as_ref().and_then(|_| MaskBand::of(graph, node.inputs[3]));
        let sizes =
            AttentionSizes { is_summarized: summarized.is_some(), band, ..AttentionSizes::of(graph, &node.inputs) };
        // The element of a tensor whose heads may each serve several query heads.
        let vector_at = |shape: &[Dim], width: usize| {
            let mut at = Index::coordinate("head", &sizes.heads).unravel(&node.ty.shape[..2]);
            at[1] = at[1].quotient(&node.ty.shape[1].floor_div(&shape[1]));
            [at, vec![Index::coordinate("line", &shape[2]), Index::vector("vector", &shape[3], width)]].concat()
        };
        let width = vector_width(&sizes.key_size.into(), 8).min(vector_width(&sizes.value_size.into(), 8));
        let operands =
            [0, 1, 2].map(|position| (node.inputs[position], vector_at(graph.shape(node.inputs[position]), width)));
        let (mut chunks, mut copies, mut unmade) = (Vec::new(), Vec::new(), Vec::new());
        for (position, (value, at)) in operands.iter().enumerate() {
            if let Some(half) = half {
                let mut pieces = self.kernel(&[]).chunks(*value, at, &[], half);
                if pieces.is_none() {
                    unmade.extend(self.room_for_copy(*value, half));
                    let copy = self.materialize(*value, half, 3);
                    pieces = self.kernel(std::slice::from_ref(&copy)).chunks(*value, at, &[], half);
                    copies.push(copy);
                }
                chunks.push(
                    pieces.ok_or_else(|| self.unsupported(group.root, "its operands are not aligned".to_owned()))?,
                );
            } else if position > 0
                && sizes.queries.hint() > FEW_BLOCKS_OF_QUERIES
                && self.memory.fusion.costs[value.index()] > MOST_RECOMPUTED
            {
                copies.push(self.materialize(*value, self.memory.storage_type(*value), 3));
            }
        }
        let preparation = Preparation { copies: &copies, width, unmade: &unmade, bounds: summarized.is_some() };
        let magnitudes = self.prepare_attention(group, &preparation);
        let summary = summarized.zip(magnitudes).map(|(shape, magnitudes)| self.summarize(group, shape, magnitudes));
        let operands = |kernel: &mut KernelBuilder<'_, '_>| {
            let [query_chunk, key_chunk, value_chunk] =
                [0, 1, 2].map(|position| chunks.get(position).map(|pieces| kernel.chunk_address(&COORDINATES, pieces)));
            let [query, key, value] = operands
                .each_ref()
                .map(|(value, at)| half.is_none().then(|| kernel.fused(width).into_value(&COORDINATES, *value, at)));
            OperandsConfig { query_chunk, key_chunk, value_chunk, query, key, value }
        };

        let (masks, wanted) = (&node.inputs[3..], self.wanted);
        let step = |tile: FlashTile| {
            let mut kernel = self.kernel(if half.is_some() { &[] } else { &copies });
            let main_loop = MainLoopConfig::new(&tile, &sizes, half, &settings);
            let bias_width = main_loop.bias_width;
            let config = FlashConfig {
                main_loop,
                scores: ScoreConfig::new(&node.inputs, scoring),
                steps: StepsConfig::new(&mut kernel, summary.as_ref(), &sizes.heads, tile.known_steps(&sizes)),
                operands: operands(&mut kernel),
                width,
                // One functor gives both masks, since the bias is mostly made from the same booleans.
                bias: masks.first().map(|&bias| {
                    let (mut fused, at) = (kernel.fused(bias_width), vector_at(graph.shape(bias), bias_width));
                    let vectors = masks.iter().map(|&mask| fused.value(mask, &at, &[])).collect();
                    fused.into_operand(&COORDINATES, vectors)
                }),
                result: kernel.fused(width).into_result(&COORDINATES, group, vector_at(shape, width)),
                // That rounds a large peak, which float32 would notice.
                scales_late: half.is_some()
                    && f32::from_bits(scoring.scale) > 0.0
                    && scoring.cap.or(scoring.floor).is_none(),
            };
            let (geometry, cost) = launch(&tile, &sizes, &settings);
            let name = format!("attention {shape} over {} keys ({tile})", sizes.keys);
            Step { name, ..kernel.finish("attention/flash.cu", config, geometry, cost) }
        };
        Ok(sizes.tiles(&settings, methods).into_iter().take(wanted).map(step).collect())
    }

    /// The place of a new copy of an operand in 16 bits, if the step that prepares attention is to make it. A transposition
    /// has a better walk in a step of its own.
    fn room_for_copy(&mut self, value: Value, half: DType) -> Option<(Value, Place)> {
        if self.memory.inner_axis(value) != 3 || self.copies.contains_key(&(value, half, 3)) {
            return None;
        }
        let place = self.memory.scratch(value, half, 3);
        self.copies.insert((value, half, 3), place.clone());
        Some((value, place))
    }
}
