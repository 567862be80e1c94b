//! Predicts a matrix kernel's time.

use super::tile::{Problem, Tile, Unit};
use crate::settings::Settings;

impl Problem {
    /// The tiles expected to be quickest, with their microseconds.
    pub fn best_tiles(&self, settings: &Settings, count: usize) -> Vec<(Tile, f64)> {
        let mut tiles: Vec<_> =
            self.tiles(settings).into_iter().map(|tile| (tile, self.microseconds(&tile, settings))).collect();
        tiles.sort_by(|a, b| a.1.total_cmp(&b.1));
        tiles.truncate(count);
        tiles
    }

    fn microseconds(&self, tile: &Tile, settings: &Settings) -> f64 {
        let blocks = tile.blocks(self).div_ceil(settings.multiprocessors) as f64;
        let resident = tile.blocks_per_multiprocessor(settings) as f64;
        let waves = (blocks / resident).ceil();
        let slabs = (tile.steps(self) * tile.stage_slabs) as f64;
        let (rows, columns) = (tile.rows as f64, tile.columns as f64);
        let early =
            if self.has_weights && resident >= 2.0 * blocks { (tile.stages * tile.stage_slabs) as f64 } else { 0.0 };
        let per_row = match self.computed_width {
            Some(1) if tile.threads() == tile.rows => 6.0,
            Some(width) => 6.0 + 20.0 / width as f64,
            None => 3.5,
        };
        let loads = blocks * (slabs * rows * per_row + (slabs - early.min(slabs)) * columns * 3.5);
        let reads = match tile.unit {
            Unit::Warp => rows * tile.warps_across as f64 + columns * tile.warps_down as f64,
            Unit::Warpgroup => rows * tile.warps_across as f64 + columns * rows / 64.0,
        };
        let math = blocks * slabs * reads.max(rows * columns / if tile.unit == Unit::Warp { 20.0 } else { 32.0 });
        let steps = waves
            * tile.steps(self) as f64
            * if tile.is_resident(self) { 60.0 } else { 100.0 + 700.0 / (tile.stages - 1) as f64 };
        let exchange = match (tile.split, tile.warps_deep) {
            (1, 1) => 0.0,
            (1, deep) => 100.0 + rows * columns * deep as f64 / 16.0,
            (_, deep) => 600.0 + rows * columns * deep as f64 / 6.0,
        };
        let stores = blocks * rows * columns / tile.split as f64 * (0.06 + 0.012 * self.epilogue as f64);
        let cycles =
            loads.max(math).max(steps) + 0.3 * loads.min(math) + 0.3 * steps + waves * (400.0 + exchange) + stores;
        0.9 + cycles / 1750.0
    }
}
