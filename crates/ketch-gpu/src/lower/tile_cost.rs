//! Predicts a matrix kernel's time.
//!
//! `KETCH_LOG=ketch_gpu=trace ketch bench --tune` prints each problem, and each rival's predicted and measured time.

use std::collections::HashMap;

use super::tile::{Problem, Tile, Unit};
use crate::settings::Settings;

/// Each tile that is already chosen makes the next of its shape look this much slower, so that rivals are varied.
const SAMENESS: f64 = 0.15;

// Nothing has been timed on an AMD GPU, so there the same figures serve, with its own pace of arithmetic and fragments.
// Fitted by least squares to 3,500 times that `--tune` logged on an H100. They are in cycles unless their names say otherwise.
const CYCLES_PER_MICROSECOND: f64 = 1750.0;
const LAUNCH_MICROSECONDS: f64 = 0.901;
const PIPELINE_START: f64 = 173.0;
const START: f64 = 415.0;
/// Leaving no room for the next kernel to start early.
const CROWDING: f64 = 652.0;
/// Of a block's start and end, when another block on its multiprocessor is in its body.
const HIDDEN_SHARE: f64 = 0.0932;

// For each of a slab's rows and columns.
const COPIED_ROW: f64 = 1.05;
const COPIED_ROW_WINDOW: f64 = 0.402;
const BOXED_ROW: f64 = 0.9;
const COMPUTED_ROW: f64 = 4.29;
const COMPUTED_ROW_ADDRESSES: f64 = 23.7;
const COLUMN: f64 = 1.94;
const SHARED_ROW: f64 = 1.09;
/// Of the weights that are asked for before the wait.
const EARLY_SHARE: f64 = 0.9;
const PAIRED_SHARE: f64 = 0.713;

// Cycles for every 2,048 multiply-adds.
const WARP_PACE: f64 = 1.5;
const WARPGROUP_PACE: f64 = 0.884;

// For each copy that a thread issues, and each stage that it waits for.
const COPY: f64 = 6.43;
const COPY_WINDOW: f64 = 3.49;
const BARRIER: f64 = 52.3;
const RING_BARRIER: f64 = 140.0;
const LATENCY: f64 = 614.0;

// For each exchange, and each sum in it.
const BLOCK_EXCHANGE: f64 = 301.0;
const BLOCK_EXCHANGE_SUM: f64 = 0.0446;
const CLUSTER_EXCHANGE: f64 = 1470.0;
const CLUSTER_EXCHANGE_SUM: f64 = 0.306;

// For each result, and each instruction of its epilogue.
const STORE: f64 = 0.101;
const WARP_STORE: f64 = 0.117;
const EPILOGUE: f64 = 0.00461;
const THREAD_STORE: f64 = 2.0;
const THREAD_EPILOGUE: f64 = 0.5;
/// Of the deferred part, how much the next tile's multiplying hides.
const DEFERRED_SHARE: f64 = 0.6;

/// The work of the busiest multiprocessor.
struct Load {
    blocks: f64,
    at_once: f64,
    waves: f64,
}

impl Problem {
    /// The tile expected to be quickest, then promising ones of other kinds, each with its microseconds.
    pub fn best_tiles(&self, settings: &Settings, count: usize) -> Vec<(Tile, f64)> {
        let mut tiles: Vec<_> =
            self.tiles(settings).into_iter().map(|tile| (tile, self.microseconds(&tile, settings))).collect();
        tiles.sort_by(|a, b| a.1.total_cmp(&b.1));
        let mut seen = HashMap::new();
        let appeal = |(tile, microseconds): (Tile, f64)| {
            let earlier = seen
                .entry((tile.unit, tile.rows, tile.columns, tile.loaders > 0, tile.paired, tile.deferring))
                .or_insert(-1.0);
            *earlier += 1.0;
            (microseconds * (1.0 + SAMENESS * *earlier), tile, microseconds)
        };
        let mut ranked: Vec<_> = tiles.into_iter().map(appeal).collect();
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        tracing::trace!("{self:?}");
        ranked.into_iter().take(count).map(|(_, tile, microseconds)| (tile, microseconds)).collect()
    }

    fn microseconds(&self, tile: &Tile, settings: &Settings) -> f64 {
        // Large clusters do not fill every multiprocessor.
        let places = settings.multiprocessors - if tile.split > 2 { settings.multiprocessors / 11 } else { 0 };
        let blocks = tile.blocks(self).div_ceil(places) as f64;
        let room = tile.blocks_per_multiprocessor(self, settings) as f64;
        let load = Load { blocks, at_once: blocks.min(room), waves: (blocks / room).ceil() };
        // They overlap, but not perfectly.
        let limits =
            [self.loading(tile, &load), self.multiplying(tile, &load, settings), self.waiting(tile, &load, settings)];
        let body = limits.iter().map(|cycles| cycles.powf(2.5)).sum::<f64>().powf(0.4);
        let starts = if tile.staying_clusters(self, settings).is_some() { 1.0 } else { load.waves };
        let ends = self.storing(tile, &load)
            + load.waves * exchanging(tile)
            + starts * (START + if tile.loaders > 0 { PIPELINE_START } else { 0.0 });
        let hidden = if load.at_once > 1.0 && load.waves > 1.0 { HIDDEN_SHARE * body.min(ends) } else { 0.0 };
        let is_crowded = room < 2.0 * blocks && 2 * tile.blocks(self) > settings.multiprocessors;
        LAUNCH_MICROSECONDS + (body + ends - hidden + if is_crowded { CROWDING } else { 0.0 }) / CYCLES_PER_MICROSECOND
    }

    fn slabs(&self, tile: &Tile) -> f64 {
        (tile.steps(self) * tile.stage_slabs) as f64
    }

    /// Moving operands into shared memory.
    fn loading(&self, tile: &Tile, load: &Load) -> f64 {
        let slabs = self.slabs(tile);
        let row = match self.computed_width {
            Some(1) if tile.loading_threads() == tile.rows => COMPUTED_ROW,
            Some(width) => COMPUTED_ROW + COMPUTED_ROW_ADDRESSES / width as f64,
            None if tile.fetches_boxes(self) => BOXED_ROW,
            None => COPIED_ROW + if self.has_window { COPIED_ROW_WINDOW } else { 0.0 },
        };
        let first_slabs = slabs.min((tile.stages * tile.stage_slabs) as f64);
        let early = if self.has_weights { first_slabs * load.at_once * EARLY_SHARE } else { 0.0 };
        let column = COLUMN * if tile.paired { PAIRED_SHARE } else { 1.0 };
        load.blocks * slabs * tile.rows as f64 * row + (load.blocks * slabs - early) * tile.columns as f64 * column
    }

    /// The matrix units, or their reads of shared memory.
    fn multiplying(&self, tile: &Tile, load: &Load, settings: &Settings) -> f64 {
        let arch = settings.arch;
        let (column_reads, pace) = match tile.unit {
            Unit::Warp => (tile.warps_down, arch.peak_multiply_adds().map_or(WARP_PACE, |peak| 2048.0 / peak as f64)),
            Unit::Warpgroup => (tile.rows / 64, WARPGROUP_PACE),
        };
        // Where several lanes hold the same elements, each reads them.
        let [left, right] = arch.fragment_registers().map(|registers| registers * tile.lanes / 128);
        let reads = (tile.rows * tile.warps_across * left + tile.columns * column_reads * right) as f64;
        load.blocks * self.slabs(tile) * (reads * SHARED_ROW).max((tile.rows * tile.columns) as f64 / 32.0 * pace)
    }

    /// One thread's chain of instructions, barriers and trips to memory.
    fn waiting(&self, tile: &Tile, load: &Load, settings: &Settings) -> f64 {
        let (is_resident, is_pipelined) = (tile.is_resident(self, settings), tile.loaders > 0);
        let row = COPY + if self.has_window { COPY_WINDOW } else { 0.0 };
        let left = if tile.fetches_boxes(self) { 0.0 } else { tile.rows as f64 * row };
        let right = if is_resident || is_pipelined { 0.0 } else { tile.columns as f64 * COPY };
        let barrier = if is_pipelined { RING_BARRIER } else { BARRIER };
        let latency = if is_resident { 0.0 } else { LATENCY / (tile.stages - 1) as f64 };
        let copies = self.slabs(tile) * 8.0 / tile.loading_threads() as f64 * (left + right);
        load.waves * (copies + tile.steps(self) as f64 * (barrier + latency))
    }

    /// The epilogue, bound by the whole multiprocessor or by one thread.
    fn storing(&self, tile: &Tile, load: &Load) -> f64 {
        let (elements, epilogue) = ((tile.rows * tile.columns) as f64 / tile.split as f64, self.epilogue as f64);
        let in_thread = load.waves / tile.workers() as f64 * (THREAD_STORE + THREAD_EPILOGUE * epilogue);
        let store = if tile.unit == Unit::Warp { WARP_STORE } else { STORE };
        let deferred = tile.deferred_sums() as f64 / tile.sums() as f64 * (1.0 - 1.0 / load.waves);
        elements * (load.blocks * (store + EPILOGUE * epilogue)).max(in_thread) * (1.0 - DEFERRED_SHARE * deferred)
    }
}

/// Bringing a tile's partial sums together.
fn exchanging(tile: &Tile) -> f64 {
    let sums = (tile.rows * tile.columns * tile.warps_deep) as f64;
    match (tile.split, tile.warps_deep) {
        (1, 1) => 0.0,
        (1, _) => BLOCK_EXCHANGE + BLOCK_EXCHANGE_SUM * sums,
        _ => CLUSTER_EXCHANGE + CLUSTER_EXCHANGE_SUM * sums,
    }
}
