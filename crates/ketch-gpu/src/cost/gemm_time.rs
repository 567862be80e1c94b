//! Predicts a GEMM kernel's time.

use std::collections::HashMap;

use super::gemm_costs::GemmCosts;
use super::gemm_tile::{GemmProblem, Instruction, MOST_UNROLLED_COMPUTED, Method, TileConfig, Transform};
use crate::settings::Settings;
use crate::weights::K_TILE_ROW_BYTES;

/// Each tile that is already chosen makes the next of its shape look this much slower, so that alternatives are varied.
const SAMENESS: f64 = 0.15;
const FLOATS_IN_K_TILE: usize = K_TILE_ROW_BYTES / 4;
/// The bytes of a column of 4-bit codes, beside those that it becomes.
const CODE_WIDTH: f64 = 9.0 / 32.0;
/// The instructions that split one float.
const SPLITTING: usize = 4;

// The model leaves out a computed operand's arithmetic, so it misjudges a transform beside one. Over 111 layers, the
// transform took this share of what the model expects: with `mma` where no two warps transform the same element, and
// with `wgmma` where the model expected it to win.
const MMA_TRANSFORM_BESIDE_COMPUTED: f64 = 0.6;
const WGMMA_TRANSFORM_BESIDE_COMPUTED: f64 = 1.18;

/// The work of the busiest multiprocessor.
struct Load {
    blocks: f64,
    at_once: f64,
    waves: f64,
}

impl GemmProblem {
    /// The tile expected to be quickest, then promising ones of other kinds, each with its microseconds.
    pub fn best_tiles(&self, settings: &Settings, count: usize) -> Vec<(TileConfig, f64)> {
        let costs = GemmCosts::of(&settings.gpu);
        let mut tiles: Vec<_> =
            self.tiles(settings).into_iter().map(|tile| (tile, self.microseconds(&tile, settings, &costs))).collect();
        tiles.sort_by(|a, b| a.1.total_cmp(&b.1));
        let mut seen = HashMap::new();
        let appeal = |(tile, microseconds): (TileConfig, f64)| {
            let earlier = seen
                .entry((tile.instruction, tile.m, tile.n, tile.producers > 0, tile.multicast, tile.deferring))
                .or_insert(-1.0);
            *earlier += 1.0;
            (microseconds * (1.0 + SAMENESS * *earlier), tile, microseconds)
        };
        let mut ranked: Vec<_> = tiles.into_iter().map(appeal).collect();
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        ranked.into_iter().take(count).map(|(_, tile, microseconds)| (tile, microseconds)).collect()
    }

    /// What a tile's time is multiplied by, to compare it with that of a kernel that computes its operands.
    pub fn factor_beside_computed(&self, tile: &TileConfig) -> f64 {
        let [a, b] = self.transforms.map(|transform| transform.is_some());
        match tile.instruction {
            _ if !a && !b => 1.0,
            Instruction::Wgmma => WGMMA_TRANSFORM_BESIDE_COMPUTED,
            Instruction::Mma if (a && tile.warps_n > 1) || (b && tile.warps_m > 1) => 1.0,
            Instruction::Mma | Instruction::Fma => MMA_TRANSFORM_BESIDE_COMPUTED,
        }
    }

    pub(super) fn microseconds(&self, tile: &TileConfig, settings: &Settings, costs: &GemmCosts) -> f64 {
        let blocks = settings.gpu.busiest_share(tile.blocks(self), tile.cluster_k()) as f64;
        let room = tile.blocks_per_multiprocessor(self, settings) as f64;
        let load = Load { blocks, at_once: blocks.min(room), waves: (blocks / room).ceil() };
        let body = overlapping(&[
            self.supplying(tile, settings, costs),
            self.loading(tile, &load, settings, costs),
            self.multiplying(tile, &load, settings, costs),
            self.waiting(tile, &load, settings, costs),
        ]);
        let starts = if tile.persistent_clusters(self, settings).is_some() { 1.0 } else { load.waves };
        let start = costs.start
            + if tile.producers > 0 { costs.pipeline_start } else { 0.0 }
            + if tile.multicast { costs.multicast_start } else { 0.0 };
        let ends = self.storing(tile, &load, settings, costs)
            + load.waves * exchanging(tile, &load, costs)
            + starts * start
            + self.filling(tile, &load, settings, costs)
            + self.storing_stages(tile, &load, costs);
        let is_crowded =
            settings.gpu.has_pdl && room < 2.0 * blocks && 2 * tile.blocks(self) > settings.multiprocessors();
        let delays =
            self.awaiting_weights(tile, &load, settings, costs) + if is_crowded { costs.crowding } else { 0.0 };
        costs.launch_microseconds + settings.microseconds(body + ends + delays)
    }

    fn k_tiles(&self, tile: &TileConfig) -> f64 {
        (tile.steps(self) * tile.stage_k_tiles) as f64
    }

    /// The K tiles of weights that a block asks for before its wait.
    fn early_k_tiles(&self, tile: &TileConfig, settings: &Settings) -> f64 {
        let is_early = self.has_weights && settings.gpu.has_pdl;
        if is_early { self.k_tiles(tile).min((tile.stages * tile.stage_k_tiles) as f64) } else { 0.0 }
    }

    /// The share of the K tiles that is loaded and multiplied.
    fn filled_share(&self) -> f64 {
        self.halo.map_or(1.0, |halo| halo.filled_share())
    }

    /// For each K tile, how many of its rows' worth of A a block loads if it has so many rows.
    fn rows_of_a(&self, tile: &TileConfig, rows: usize) -> f64 {
        self.halo.map_or(rows as f64 * widths(tile)[0], |halo| halo.loaded_rows())
    }

    /// The whole GPU's reads of L2.
    fn supplying(&self, tile: &TileConfig, settings: &Settings, costs: &GemmCosts) -> f64 {
        let b_width = if self.has_codes { CODE_WIDTH } else { widths(tile)[1] * self.filled_share() };
        let m = self.rows_of_a(tile, self.m) * self.n.div_ceil(tile.n) as f64;
        let n = (self.n * self.m.div_ceil(tile.m)) as f64 * b_width * fetched_share(tile);
        (self.batch * self.k_tiles) as f64 * (m * costs.cache_row + n * costs.cache_column)
            / settings.multiprocessors() as f64
    }

    /// Moving operands into shared memory.
    fn loading(&self, tile: &TileConfig, load: &Load, settings: &Settings, costs: &GemmCosts) -> f64 {
        // Where each thread has one row and the loop is unrolled, its taps' offsets are constants.
        let has_constant_taps = !self.has_window || self.k_tiles <= MOST_UNROLLED_COMPUTED;
        let row = match self.computed_width {
            Some(_) if let Some(halo) = self.halo => {
                8.0 * (costs.halo_addresses + costs.halo_instruction * halo.instructions as f64)
            }
            None if self.halo.is_some() => costs.halo_row,
            Some(1) if tile.loading_threads() == tile.m && has_constant_taps => costs.computed_row,
            Some(width) => costs.computed_row + costs.computed_row_addresses / width as f64,
            None if tile.uses_tma(self) => costs.tma_row,
            None => costs.copied_row + if self.has_window { costs.copied_row_window } else { 0.0 },
        };
        let column = match () {
            () if self.has_codes => costs.code_column,
            () if self.halo.is_some() => costs.copied_column * costs.halo_column_time,
            () if tile.producers > 0 && self.has_weights => costs.bulk_column,
            () => costs.copied_column,
        };
        let (k_tiles, early) = (load.blocks * self.k_tiles(tile), load.at_once * self.early_k_tiles(tile, settings));
        let b_width = widths(tile)[1] * self.filled_share();
        let all = k_tiles * self.rows_of_a(tile, tile.m) * row + (k_tiles - early) * tile.n as f64 * column * b_width;
        all * if tile.holds_stage { costs.held_row_time } else { 1.0 }
    }

    /// A block that holds its one stage in registers stops to store it, and only its neighbours can hide that.
    fn storing_stages(&self, tile: &TileConfig, load: &Load, costs: &GemmCosts) -> f64 {
        let rows = (tile.steps(self) * tile.stage_bytes() / K_TILE_ROW_BYTES) as f64;
        if tile.holds_stage && tile.stages == 1 { load.waves * rows * costs.one_stage_row } else { 0.0 }
    }

    /// A halo's block multiplies nothing until its first stage is in, and only its neighbours can hide that.
    fn filling(&self, tile: &TileConfig, load: &Load, settings: &Settings, costs: &GemmCosts) -> f64 {
        self.halo.map_or(0.0, |halo| {
            let chunks = (halo.positions * halo.chunks).div_ceil(tile.consumers()) as f64;
            let exposed = self.loading(tile, load, settings, costs) / (tile.steps(self) as f64 * load.at_once);
            let start = if self.computed_width.is_some() { costs.halo_computed_start } else { costs.halo_start };
            load.waves * (start + costs.halo_address * chunks) + costs.halo_exposed_share * exposed
        })
    }

    /// The weights that an early start does not hide, if the previous kernel takes as much room as this one.
    fn awaiting_weights(&self, tile: &TileConfig, load: &Load, settings: &Settings, costs: &GemmCosts) -> f64 {
        let wanted = 2.0 * tile.blocks(self) as f64 / settings.multiprocessors() as f64;
        let unplaced = (wanted - tile.blocks_per_multiprocessor(self, settings) as f64).clamp(0.0, load.at_once);
        let sharers = self.halo.map_or(self.m.div_ceil(tile.m), |halo| halo.patches);
        let column = costs.queued_column + costs.queued_own_column / sharers.max(1) as f64;
        unplaced
            * self.early_k_tiles(tile, settings)
            * tile.n as f64
            * fetched_share(tile)
            * self.filled_share()
            * column
    }

    /// The matrix units, or their reads of shared memory.
    fn multiplying(&self, tile: &TileConfig, load: &Load, settings: &Settings, costs: &GemmCosts) -> f64 {
        let (column_reads, rate) = match tile.instruction {
            Instruction::Fma => {
                let pace = if load.at_once < 2.0 { costs.lone_fma_time } else { 1.0 };
                return load.blocks * self.k_tiles(tile) * simt_k_tile(tile, settings, costs) * pace;
            }
            Instruction::Mma => {
                let is_widened = self.is_fp8 && !settings.mma().has_fp8;
                (tile.warps_m as f64, settings.mma().f16_rate / costs.mma_time / if is_widened { 2.0 } else { 1.0 })
            }
            // It reads B again for each product.
            Instruction::Wgmma => {
                let time = costs.wgmma_time * self.halo.map_or(1.0, |_| costs.halo_wgmma_time);
                ((tile.m / 64) as f64 * self.products(), settings.gpu.f16_rate() / time)
            }
        };
        // Where several lanes hold the same elements, each reads them.
        let [a, b] = settings.mma().fragment_registers.map(|registers| registers * tile.lanes / 128);
        let a_reads = self.halo.map_or(1.0, |halo| halo.groups() as f64 * (1.0 + costs.halo_conflict * halo.conflicts));
        let reads = (tile.m * tile.warps_n * a) as f64 * a_reads + (tile.n * b) as f64 * column_reads;
        let multiply_adds = (tile.m * tile.n * K_TILE_ROW_BYTES / 2) as f64 * self.products();
        let transforming = self.transform_instructions(tile) * (tile.consumers() / tile.lanes) as f64 * costs.transform;
        load.blocks
            * self.k_tiles(tile)
            * self.filled_share()
            * ((reads * costs.shared_row).max(multiply_adds / rate) + transforming)
    }

    /// The tensor cores' work for a K tile, beside that for one of 16-bit floats. Floats are half as many.
    fn products(&self) -> f64 {
        if self.method == Method::Split { 1.5 } else { 1.0 }
    }

    /// What each consumer does in a K tile to make its fragments from raw bytes.
    fn transform_instructions(&self, tile: &TileConfig) -> f64 {
        let lines = [tile.m / tile.warps_m, tile.n / tile.warps_n];
        let of_side = |(transform, lines): (&Option<Transform>, usize)| {
            transform.map_or(0, |each| lines * K_TILE_ROW_BYTES / each.element_bytes * each.instructions)
        };
        let split_lines = match self.method {
            Method::Split => lines[0] + if self.has_weights { 0 } else { lines[1] },
            _ => 0,
        };
        let transforming: usize = self.transforms.iter().zip(lines).map(of_side).sum();
        (transforming + split_lines * FLOATS_IN_K_TILE * SPLITTING) as f64 / (tile.lanes * tile.warps_k) as f64
    }

    /// One thread's chain of instructions, barriers and trips to memory.
    fn waiting(&self, tile: &TileConfig, load: &Load, settings: &Settings, costs: &GemmCosts) -> f64 {
        let (is_resident, is_specialized) = (tile.is_resident(self, settings), tile.producers > 0);
        let row = costs.copy + if self.has_window { costs.copy_window } else { 0.0 };
        let a = if tile.uses_tma(self) {
            0.0
        } else {
            self.halo.map_or(tile.m as f64 * row, |halo| halo.loaded_rows() * costs.halo_copy)
        };
        let is_b_free = if is_specialized { self.has_weights } else { is_resident };
        let b = match () {
            () if self.has_codes => {
                let is_crowded = tile.producers > 128 && tile.m >= 128 && tile.n >= 128;
                tile.n as f64
                    * costs.thread_code_column
                    * if is_crowded { costs.crowded_code_time } else { 1.0 }
                    * 128.0
                    / 8.0
            }
            () if is_b_free => 0.0,
            () => tile.n as f64 * costs.copy,
        };
        let barrier =
            if is_specialized { costs.ring_barrier } else { self.halo.map_or(costs.barrier, |_| costs.halo_barrier) };
        let barrier = barrier * if tile.reads_ahead { costs.ahead_barrier_share } else { 1.0 }
            + if tile.holds_stage && tile.stages == 1 { costs.held_barrier } else { 0.0 };
        let steps = tile.steps(self) as f64;
        let (latency, copy_time) = match () {
            () if tile.holds_stage => ((steps - 1.0) * costs.held_latency, costs.held_copy_time),
            () if is_resident => (0.0, 1.0),
            () => (steps * costs.latency / (tile.stages - 1) as f64, 1.0),
        };
        let copies = self.k_tiles(tile) * 8.0 / tile.loading_threads() as f64 * (a + b) * copy_time;
        // A warp has a quarter of its multiprocessor.
        let products = (tile.accumulators() / tile.warps_k * FLOATS_IN_K_TILE * 4 * tile.lanes) as f64
            * match tile.instruction {
                Instruction::Fma => 1.0 / settings.gpu.fma_rate,
                Instruction::Mma => costs.mma_issue_time * 2.0 * self.products() / settings.mma().f16_rate,
                Instruction::Wgmma => 0.0,
            };
        let waits_for_fragments = tile.instruction == Instruction::Mma && !tile.reads_ahead;
        let products =
            products + if waits_for_fragments { costs.fragment_wait * 4.0 / tile.warps_k as f64 } else { 0.0 };
        let reads_halo = self.halo.is_some() && tile.instruction == Instruction::Wgmma;
        let fragments = if reads_halo { (tile.m / tile.warps_m / 4) as f64 / tile.warps_k as f64 } else { 0.0 };
        let products = (products + costs.halo_fragment * fragments) * self.filled_share()
            + costs.thread_transform * self.transform_instructions(tile);
        let (products, exposure) = (self.k_tiles(tile) * products, costs.latency_exposure.min(1.0));
        let both = exposure * (products + latency) + (1.0 - exposure) * overlapping(&[products, latency]);
        load.waves * (copies + steps * barrier + both)
    }

    /// The epilogue, bound by the whole multiprocessor or by one thread.
    fn storing(&self, tile: &TileConfig, load: &Load, settings: &Settings, costs: &GemmCosts) -> f64 {
        let (elements, epilogue) = ((tile.m * tile.n) as f64 / tile.cluster_k() as f64, self.epilogue as f64);
        let in_thread = load.waves / tile.consumers() as f64 * (costs.thread_store + costs.thread_epilogue * epilogue);
        let halves = if self.method == Method::Direct { 1.0 } else { 2.0 };
        let far = ((self.batch * self.m * self.n) as f64 * 2.0 * halves / settings.gpu.size.l2_bytes as f64).min(1.0);
        let in_all = load.blocks * (halves * (costs.store + costs.far_store * far) + costs.epilogue * epilogue);
        let deferred = tile.deferred_accumulators() as f64 / tile.accumulators() as f64 * (1.0 - 1.0 / load.waves);
        let overlapped = if load.waves > 1.0 { 1.0 - 1.0 / load.at_once } else { 0.0 };
        elements
            * in_all.max(in_thread)
            * (1.0 - costs.deferred_share * deferred)
            * (1.0 - costs.overlap_share * overlapped)
    }
}

/// The time of activities that overlap, but not perfectly.
fn overlapping(limits: &[f64]) -> f64 {
    limits.iter().map(|cycles| cycles.powf(2.5)).sum::<f64>().powf(0.4)
}

/// A block's time for one K tile with no tensor cores: its instructions, and its loads from shared memory.
fn simt_k_tile(tile: &TileConfig, settings: &Settings, costs: &GemmCosts) -> f64 {
    let [rows, columns] = tile.lane_tile();
    let loads = (tile.warps_m * tile.warps_n * (rows + columns) * FLOATS_IN_K_TILE / 4) as f64;
    let pace = if rows * columns > 64 { costs.cramped_fma_time } else { 1.0 };
    let instructions = (tile.m * tile.n * FLOATS_IN_K_TILE) as f64 * pace + loads * tile.lanes as f64;
    overlapping(&[instructions / settings.gpu.fma_rate, loads * costs.shared_load * (tile.lanes / 32) as f64])
}

/// How wide A's and B's rows are, beside those that tensor cores take.
fn widths(tile: &TileConfig) -> [f64; 2] {
    tile.row_bytes.map(|bytes| bytes as f64 / K_TILE_ROW_BYTES as f64)
}

/// Of a block's weights, those that it fetches itself.
fn fetched_share(tile: &TileConfig) -> f64 {
    if tile.multicast { 0.5 } else { 1.0 }
}

/// Bringing a tile's partial sums together.
fn exchanging(tile: &TileConfig, load: &Load, costs: &GemmCosts) -> f64 {
    let accumulators = (tile.m * tile.n * tile.warps_k) as f64;
    let in_memory = costs.memory_exchange + costs.memory_exchange_sum * accumulators * (1 + tile.split_k) as f64;
    let in_shared_memory = match (tile.cluster_k(), tile.warps_k) {
        (1, 1) => 0.0,
        (1, _) => costs.block_exchange + costs.block_exchange_sum * accumulators,
        _ => {
            costs.cluster_exchange
                + costs.cluster_exchange_sum * accumulators
                + costs.cluster_block * tile.split_k as f64 * load.blocks
        }
    };
    in_shared_memory + if tile.meets_in_memory { in_memory } else { 0.0 }
}
