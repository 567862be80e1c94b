//! Flash attention's main loop, which [MLPs](crate::codegen::mlp) have too.

use ketch_ir::{DType, Dim};

use crate::codegen::vector_width;
use crate::cost::attention::{AttentionSizes, FlashTile};
use crate::cost::gemm_tile::{Instruction, Method};
use crate::emit::{Geometry, Include, Type, WgmmaColumns, kernel_config};
use crate::plan::Cost;
use crate::settings::Settings;

/// As in `attention/attend_wgmma.cuh`.
const PANEL: usize = 64;
/// Likewise in `attention/flash_tile.cuh`.
const BAND: usize = 32;

kernel_config! {
    /// `attention/flash.cu` and its headers explain the names.
    pub struct MainLoopConfig {
        queries: Dim,
        keys: Dim,
        key_size: usize,
        value_size: usize,
        /// Whether the last queries' blocks come first, and then the heads that take turns.
        starts_with_last: bool,
        heads: Dim,
        /// The header that has the loop.
        main_loop: Include,
        /// These three are for `attention/loop_overlapped.cuh`.
        producers: usize,
        producer_registers: usize,
        consumer_registers: usize,
        /// The type of the operands in shared memory.
        element: Type,
        planes: usize,
        /// The header that brings them there.
        feed: Include,
        /// The header that turns dot products into weights.
        weigh: Include,
        bias_width: usize,
        /// The header that has the two GEMMs.
        attend: Include,
        wgmma_columns: WgmmaColumns,
        padded_key_size: usize,
        padded_value_size: usize,
        warps_q: usize,
        warp_queries: usize,
        warps_kv: usize,
        warp_keys: usize,
        stages: usize,
        /// The blocks that the compiler must leave room for on a multiprocessor.
        blocks: usize,
    }
}

impl MainLoopConfig {
    /// `half` is the operands' type, if they are copied in 16 bits.
    pub fn new(tile: &FlashTile, sizes: &AttentionSizes, half: Option<DType>, settings: &Settings) -> Self {
        let (producer_registers, consumer_registers) = tile.shifted_registers().unwrap_or_default();
        let has_bias = sizes.is_biased || sizes.activation.is_some();
        let can_shuffle = half.is_some() && has_bias && tile.warp_keys.is_multiple_of(BAND);
        let (attend, wgmma_columns) = match tile.instruction {
            Instruction::Fma => ("attention/attend_simt.cuh", Vec::new()),
            Instruction::Mma => ("attention/attend_mma.cuh", Vec::new()),
            Instruction::Wgmma => ("attention/attend_wgmma.cuh", vec![tile.warp_keys, PANEL]),
        };
        Self {
            queries: sizes.queries.clone(),
            keys: sizes.keys.clone(),
            key_size: sizes.key_size,
            value_size: sizes.value_size,
            starts_with_last: sizes.is_summarized,
            heads: if sizes.is_summarized { sizes.heads.clone() } else { 1.into() },
            main_loop: Include(match tile.producers() {
                0 => "attention/loop_in_turn.cuh",
                _ => "attention/loop_overlapped.cuh",
            }),
            producers: tile.producers(),
            producer_registers,
            consumer_registers,
            element: Type::Stored(half.unwrap_or(if tile.method == Method::Split { DType::Bf16 } else { DType::F32 })),
            planes: tile.planes(),
            feed: Include(match half {
                Some(_) if tile.holds_step => "attention/feed_held.cuh",
                Some(_) => "attention/feed_copied.cuh",
                None => "attention/feed_computed.cuh",
            }),
            weigh: Include(match sizes.activation {
                Some(_) => "mlp/weigh_by_activation.cuh",
                None => "attention/weigh_by_softmax.cuh",
            }),
            bias_width: vector_width(&sizes.keys, if can_shuffle { 8 } else { 2 }),
            attend: Include(attend),
            wgmma_columns: WgmmaColumns(wgmma_columns),
            padded_key_size: tile.padded(sizes.key_size),
            padded_value_size: tile.padded(sizes.value_size),
            warps_q: tile.warps_q,
            warp_queries: tile.warp_queries,
            warps_kv: tile.warps_kv,
            warp_keys: tile.warp_keys,
            stages: tile.stages(sizes),
            blocks: tile.blocks_at_once(sizes, settings),
        }
    }
}

/// The grid of a kernel that has such a loop, and its cost.
pub fn launch(tile: &FlashTile, sizes: &AttentionSizes, settings: &Settings) -> (Geometry, Cost) {
    let scores = (&sizes.heads * &sizes.queries * &sizes.keys).hint() as f64;
    let operations = 2.0 * scores * (sizes.key_size + sizes.value_size) as f64;
    let cost = Cost { operations, bytes: 0.0, microseconds: tile.microseconds(sizes, settings) };
    (Geometry::row(tile.blocks(sizes), tile.threads(), tile.shared_bytes(sizes)), cost)
}
