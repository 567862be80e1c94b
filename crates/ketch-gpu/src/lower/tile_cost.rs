//! Predicts a matrix kernel's time.

use std::collections::HashMap;

use super::tile::{Problem, Tile, Unit};
use crate::settings::Settings;

/// Each tile that is already chosen makes the next of its shape look this much slower, so that rivals are varied.
const SAMENESS: f64 = 0.15;

impl Problem {
    /// The tile expected to be quickest, then promising ones of other kinds, each with its microseconds.
    pub fn best_tiles(&self, settings: &Settings, count: usize) -> Vec<(Tile, f64)> {
        let mut tiles: Vec<_> =
            self.tiles(settings).into_iter().map(|tile| (tile, self.microseconds(&tile, settings))).collect();
        tiles.sort_by(|a, b| a.1.total_cmp(&b.1));
        let mut seen = HashMap::new();
        let appeal = |(tile, microseconds): (Tile, f64)| {
            let earlier =
                seen.entry((tile.unit, tile.rows, tile.columns, tile.loaders > 0, tile.paired)).or_insert(-1.0);
            *earlier += 1.0;
            (microseconds * (1.0 + SAMENESS * *earlier), tile, microseconds)
        };
        let mut ranked: Vec<_> = tiles.into_iter().map(appeal).collect();
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        tracing::trace!(target: "ketch_gpu::tiles", "{self:?}");
        ranked.into_iter().take(count).map(|(_, tile, microseconds)| (tile, microseconds)).collect()
    }

    fn microseconds(&self, tile: &Tile, settings: &Settings) -> f64 {
        let places = settings.multiprocessors - if tile.split > 2 { 10 } else { 0 };
        let blocks = tile.blocks(self).div_ceil(places) as f64;
        let resident = tile.blocks_per_multiprocessor(self, settings) as f64;
        let waves = (blocks / resident).ceil();
        let slabs = (tile.steps(self) * tile.stage_slabs) as f64;
        let (rows, columns) = (tile.rows as f64, tile.columns as f64);
        let early = if self.has_weights { (tile.stages * tile.stage_slabs) as f64 * 0.7 } else { 0.0 };
        let per_row = match self.computed_width {
            Some(1) if tile.loading_threads() == tile.rows => 6.0,
            Some(width) => 6.0 + 20.0 / width as f64,
            None if self.has_window => 3.5,
            None => 3.0,
        };
        let loads = blocks * slabs * rows * per_row
            + (blocks * slabs - early.min(slabs)) * columns * if tile.paired { 2.0 } else { 2.8 };
        let reads = match tile.unit {
            Unit::Warp => rows * tile.warps_across as f64 + columns * tile.warps_down as f64,
            Unit::Warpgroup => rows * tile.warps_across as f64 + columns * rows / 64.0,
        };
        let math = blocks * slabs * reads.max(rows * columns / if tile.unit == Unit::Warp { 20.0 } else { 32.0 });
        let step = if tile.is_resident(self, settings) { 60.0 } else { 60.0 + 700.0 / (tile.stages - 1) as f64 };
        let steps = waves * tile.steps(self) as f64 * step;
        let exchange = match (tile.split, tile.warps_deep) {
            (1, 1) => 0.0,
            (1, deep) => 100.0 + rows * columns * deep as f64 / 16.0,
            (_, deep) => 600.0 + rows * columns * deep as f64 / 4.0,
        };
        let stores = blocks * rows * columns / tile.split as f64 * (0.06 + 0.008 * self.epilogue as f64);
        let (overlap, starts) = if tile.loaders > 0 { (0.2, 1.0) } else { (0.3, waves) };
        let cycles = loads.max(math).max(steps)
            + overlap * (loads.min(math) + steps)
            + starts * 500.0
            + waves * exchange
            + stores;
        0.9 + cycles / 1750.0
    }
}
