//! The ways in which a matrix kernel can cut up a product.

use std::fmt;

use crate::settings::Settings;
use crate::weights::SLAB_DEPTH;

/// What the choice of a tile depends on.
#[derive(Clone, Debug)]
pub struct Problem {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// Whether the kernel must serve other depths too.
    pub depth_varies: bool,
    /// Whether the right operand can be loaded before the previous kernel ends.
    pub has_weights: bool,
    /// The vector width of an operand that goes through registers, if one does.
    pub computed_width: Option<usize>,
    /// The number of nodes in the epilogue.
    pub epilogue: usize,
}

/// Who issues one matrix instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    Warp,
    /// Four warps, on Hopper.
    Warpgroup,
}

/// One block's share of a product, and how it works through it. `slabs.cuh` and `product.cu` explain the terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub unit: Unit,
    pub rows: usize,
    pub columns: usize,
    pub warps_down: usize,
    pub warps_across: usize,
    pub warps_deep: usize,
    pub split: usize,
    pub stages: usize,
    pub stage_slabs: usize,
}

/// Rows, columns, and warps down, across and deep.
const WARP_SHAPES: &[[usize; 5]] = &[
    [16, 32, 1, 1, 4],
    [16, 64, 1, 2, 2],
    [32, 32, 1, 1, 4],
    [32, 32, 2, 1, 2],
    [32, 32, 2, 1, 4],
    [32, 64, 2, 2, 1],
    [32, 64, 1, 2, 4],
    [32, 64, 2, 2, 2],
    [32, 96, 2, 3, 1],
    [32, 128, 2, 4, 1],
    [64, 32, 4, 1, 1],
    [64, 32, 2, 1, 4],
    [64, 64, 2, 2, 1],
    [64, 64, 4, 2, 1],
    [64, 64, 2, 2, 2],
    [64, 128, 2, 4, 1],
    [128, 32, 4, 1, 1],
    [128, 64, 4, 1, 1],
    [128, 64, 4, 2, 1],
    [128, 128, 2, 4, 1],
];
const WARPGROUP_SHAPES: &[[usize; 5]] = &[
    [64, 32, 4, 1, 1],
    [64, 32, 4, 1, 2],
    [64, 64, 4, 1, 1],
    [64, 64, 4, 2, 1],
    [64, 96, 4, 1, 1],
    [64, 128, 4, 1, 1],
    [64, 128, 4, 2, 1],
    [128, 32, 8, 1, 1],
    [128, 64, 8, 1, 1],
    [128, 96, 8, 1, 1],
    [128, 128, 8, 1, 1],
    [128, 192, 8, 1, 1],
    [128, 256, 8, 1, 1],
];

impl Tile {
    pub fn threads(&self) -> usize {
        32 * self.warps_down * self.warps_across * self.warps_deep
    }

    /// The number of partial sums that make each result.
    pub fn parts(&self) -> usize {
        self.split * self.warps_deep
    }

    /// The stages that a block goes through.
    pub fn steps(&self, problem: &Problem) -> usize {
        problem.depth.div_ceil(SLAB_DEPTH * self.split * self.stage_slabs)
    }

    /// Whether all of a block's depth is in shared memory at once.
    pub fn is_resident(&self, problem: &Problem) -> bool {
        !problem.depth_varies && self.steps(problem) == self.stages
    }

    fn slab_bytes(&self) -> usize {
        (self.rows + self.columns) * 2 * SLAB_DEPTH
    }

    fn partial_bytes(&self) -> usize {
        if self.parts() == 1 { 0 } else { self.parts() * self.rows.div_ceil(self.split) * (self.columns + 4) * 4 }
    }

    /// Partial sums reuse the stages, unless other blocks write them while this one may still be multiplying.
    pub fn partial_offset(&self) -> usize {
        if self.split > 1 { self.stages * self.stage_slabs * self.slab_bytes() } else { 0 }
    }

    pub fn shared_bytes(&self) -> usize {
        (self.stages * self.stage_slabs * self.slab_bytes()).max(self.partial_offset() + self.partial_bytes())
    }

    /// The widest vector of results that keeps every thread busy.
    pub fn widest_result(&self) -> usize {
        let each = self.rows.div_ceil(self.split) * self.columns / self.threads();
        if self.parts() == 1 { 8 } else { 1 << each.clamp(2, 8).ilog2() }
    }

    pub fn blocks(&self, problem: &Problem) -> usize {
        problem.batch * problem.rows.div_ceil(self.rows) * problem.columns.div_ceil(self.columns) * self.split
    }

    /// How many blocks fit a multiprocessor's shared memory and registers.
    pub fn blocks_per_multiprocessor(&self, settings: &Settings) -> usize {
        let registers = self.rows * self.columns * self.warps_deep + 64 * self.threads();
        let by_memory = (settings.arch.shared_bytes_per_block() + 1024) / (self.shared_bytes() + 1024);
        by_memory.min(65536 / registers).max(1)
    }
}

impl Problem {
    /// Every tile that the kernel can run on this GPU and that is not plainly wasteful. There is always one.
    pub fn tiles(&self, settings: &Settings) -> Vec<Tile> {
        let arch = settings.arch;
        let warpgroups = if arch.has_warpgroup_matrices() { WARPGROUP_SHAPES } else { &[] };
        let shapes = WARP_SHAPES
            .iter()
            .map(|shape| (Unit::Warp, shape))
            .chain(warpgroups.iter().map(|shape| (Unit::Warpgroup, shape)));
        let slabs = self.depth.div_ceil(SLAB_DEPTH);
        let mut tiles = Vec::new();
        for (unit, &[rows, columns, warps_down, warps_across, warps_deep]) in shapes {
            if rows >= 2 * self.rows.max(32) || columns >= self.columns + 32 {
                continue;
            }
            for split in if arch.has_clusters() { &[1, 2, 3, 4, 6, 8][..] } else { &[1] }.iter().copied() {
                let tile = Tile {
                    unit,
                    rows,
                    columns,
                    warps_down,
                    warps_across,
                    warps_deep,
                    split,
                    stages: 1,
                    stage_slabs: 1,
                };
                let own = slabs.div_ceil(split);
                if split > 1
                    && (own < 2 || own * (split - 1) >= slabs || tile.blocks(self) > 3 * settings.multiprocessors)
                {
                    continue;
                }
                // Leaving room for more blocks also lets the next kernel start early.
                for sharing in [1, 2, 4] {
                    let budget = (arch.shared_bytes_per_block() + 1024) / sharing - 1024;
                    let staged = self
                        .staged(tile, own, budget)
                        .filter(|tile| tile.shared_bytes() <= budget && !tiles.contains(tile));
                    tiles.extend(staged);
                }
            }
        }
        tiles
    }

    /// Fills a budget of shared memory with stages, for a block that has `own` slabs.
    fn staged(&self, tile: Tile, own: usize, budget: usize) -> Option<Tile> {
        let reserved = if tile.split > 1 { tile.partial_bytes() } else { 0 };
        let room = budget.checked_sub(reserved)? / tile.slab_bytes();
        // Each stage costs a barrier, so small slabs go several to a stage.
        let most = (24 << 10) / tile.slab_bytes();
        let dividing = |most: usize| (1..=most).rev().find(|count| own % count == 0).unwrap_or(1);
        // The first stages' loads are unrolled, and computed ones are long.
        let longest = if self.computed_width.is_some() { 4 } else { 24 };
        if own <= room.min(longest) && !self.depth_varies {
            let stage_slabs = dividing(most.min(4));
            return Some(Tile { stages: own / stage_slabs, stage_slabs, ..tile });
        }
        let stage_slabs = if self.computed_width.is_some() { 1 } else { dividing(most.min(room / 4).min(3)) };
        let stages = (room / stage_slabs).min(if self.computed_width.is_some() { 2 } else { 6 });
        (stages >= 2).then_some(Tile { stages, stage_slabs, ..tile })
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rows, columns, warps_down, warps_across, warps_deep, split, stages, stage_slabs, .. } = self;
        let unit = if self.unit == Unit::Warp { "mma" } else { "wgmma" };
        write!(
            f,
            "{unit} {rows}x{columns}, warps {warps_down}x{warps_across}x{warps_deep}, split {split}, stages {stages}x{stage_slabs}"
        )
    }
}
