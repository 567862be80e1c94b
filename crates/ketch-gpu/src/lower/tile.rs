//! The ways in which a matrix kernel can cut up a product.

use std::fmt;

use crate::settings::Settings;
use crate::weights::SLAB_BYTES;

/// What the choice of a tile depends on.
#[derive(Clone, Debug)]
pub struct Problem {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    /// The depth, in slabs.
    pub slabs: usize,
    /// Whether the kernel must serve other numbers of rows too.
    pub rows_vary: bool,
    /// Whether the kernel must serve other depths too.
    pub depth_varies: bool,
    /// Whether the right operand can be loaded before the previous kernel ends.
    pub has_weights: bool,
    /// The vector width of an operand that goes through registers, if one does.
    pub computed_width: Option<usize>,
    /// Whether the left operand is a plain matrix in memory.
    pub left_is_matrix: bool,
    /// Whether addresses involve a window.
    pub has_window: bool,
    /// Roughly the epilogue's instructions for each element.
    pub epilogue: usize,
}

/// Who issues one matrix instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    Warp,
    /// Four warps, on Hopper.
    Warpgroup,
}

/// One block's share of a product, and how it works through it. `slabs.cuh` and `operands.cuh` explain the terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub unit: Unit,
    /// The threads of a warp.
    pub lanes: usize,
    pub rows: usize,
    pub columns: usize,
    pub warps_down: usize,
    pub warps_across: usize,
    pub warps_deep: usize,
    pub split: usize,
    pub stages: usize,
    pub stage_slabs: usize,
    /// Threads that only load. With any, the kernel is `product_pipelined.cu`.
    pub loaders: usize,
    /// Whether two blocks of a pipelined kernel share the fetching of their weights.
    pub paired: bool,
    /// Whether a pipelined kernel finishes part of each tile's epilogue while it multiplies the next.
    pub deferring: bool,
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
/// The same, each with a number of loaders.
const PIPELINED_SHAPES: &[([usize; 5], usize)] = &[
    ([64, 32, 4, 1, 1], 128),
    ([64, 32, 4, 1, 1], 256),
    ([64, 64, 4, 1, 1], 128),
    ([64, 64, 4, 2, 1], 256),
    ([64, 96, 4, 1, 1], 128),
    ([64, 128, 4, 1, 1], 128),
    ([64, 128, 4, 2, 1], 256),
    ([64, 192, 4, 2, 1], 128),
    ([64, 256, 4, 2, 1], 128),
    ([128, 32, 8, 1, 1], 128),
    ([128, 32, 8, 1, 1], 256),
    ([128, 64, 8, 1, 1], 128),
    ([128, 64, 8, 1, 1], 256),
    ([128, 96, 8, 1, 1], 128),
    ([128, 128, 8, 1, 1], 128),
    ([128, 128, 8, 1, 1], 256),
    ([128, 192, 8, 1, 1], 128),
    ([128, 256, 8, 1, 1], 128),
    ([192, 128, 12, 1, 1], 128),
    ([256, 64, 16, 1, 1], 256),
];
const MAILBOX_BYTES: usize = 8;
const REGISTERS: usize = 65536;
/// With twice as many, hiprtc spills registers for some epilogues.
const MOST_SUMS_ON_AMD: usize = 32;
/// Each vector that a thread computes for a slab has a mask of lanes, in a wave's hundred scalar registers.
const MOST_MASK_BITS_ON_AMD: usize = 32 * 32;
/// Two for each stage of a pipelined kernel.
const BARRIER_BYTES: usize = 8;

impl Tile {
    /// The threads that multiply.
    pub fn workers(&self) -> usize {
        self.lanes * self.warps_down * self.warps_across * self.warps_deep
    }

    pub fn threads(&self) -> usize {
        self.workers() + self.loaders
    }

    /// The threads that load.
    pub fn loading_threads(&self) -> usize {
        if self.loaders > 0 { self.loaders } else { self.workers() }
    }

    /// Whether the copy engine brings the left operand too, so that one thread does all the loading.
    pub fn fetches_boxes(&self, problem: &Problem) -> bool {
        self.loaders > 0 && problem.left_is_matrix
    }

    /// The blocks in a cluster.
    pub fn cluster(&self) -> usize {
        if self.paired { 2 } else { self.split }
    }

    /// The number of partial sums that make each result.
    pub fn parts(&self) -> usize {
        self.split * self.warps_deep
    }

    /// The stages that a block goes through.
    pub fn steps(&self, problem: &Problem) -> usize {
        problem.slabs.div_ceil(self.split * self.stage_slabs)
    }

    /// Whether no stage is used twice.
    pub fn is_resident(&self, problem: &Problem, settings: &Settings) -> bool {
        !problem.depth_varies
            && self.steps(problem) <= self.stages
            && self.staying_clusters(problem, settings).is_none()
    }

    /// The number of clusters, if they each stay for several tiles.
    pub fn staying_clusters(&self, problem: &Problem, settings: &Settings) -> Option<usize> {
        let places = settings.multiprocessors * self.blocks_per_multiprocessor(problem, settings);
        (self.loaders > 0 && self.split == 1 && self.blocks(problem) > places).then_some(places / self.cluster())
    }

    fn slab_bytes(&self) -> usize {
        (self.rows + self.columns) * SLAB_BYTES
    }

    fn partial_bytes(&self) -> usize {
        let sums = self.parts() * self.rows.div_ceil(self.split) * (self.columns + 4) * 4;
        if self.parts() == 1 { 0 } else { sums + MAILBOX_BYTES }
    }

    /// Partial sums reuse the stages, unless other blocks write them while this one may still be multiplying.
    pub fn partial_offset(&self) -> usize {
        if self.split > 1 { self.stages * self.stage_slabs * self.slab_bytes() } else { 0 }
    }

    pub fn shared_bytes(&self) -> usize {
        self.barriers_offset() + if self.loaders > 0 { 2 * self.stages * BARRIER_BYTES } else { 0 }
    }

    pub fn barriers_offset(&self) -> usize {
        (self.stages * self.stage_slabs * self.slab_bytes()).max(self.partial_offset() + self.partial_bytes())
    }

    /// The widest vector of results that keeps every thread busy.
    pub fn widest_result(&self) -> usize {
        let each = self.rows.div_ceil(self.split) * self.columns / self.workers();
        if self.parts() == 1 { 8 } else { 1 << each.clamp(2, 8).ilog2() }
    }

    pub fn blocks(&self, problem: &Problem) -> usize {
        problem.batch * problem.rows.div_ceil(self.rows) * problem.columns.div_ceil(self.columns) * self.split
    }

    /// The sums in each worker's registers.
    pub fn sums(&self) -> usize {
        self.rows * self.columns * self.warps_deep / self.workers()
    }

    /// Whether a thread has room for its sums, one set of fragments, and addresses.
    fn fits_registers(&self, problem: &Problem, settings: &Settings) -> bool {
        let [left, right] = settings.arch.fragment_registers();
        // Large fragments are loaded one at a time, and have an address for each of their lines.
        let (rights, rest) = if right <= 8 { (self.columns / self.warps_across / 16, 48) } else { (1, 96) };
        let needed = self.sums() + self.rows / self.warps_down / 16 * left + rights * right + rest;
        let computed = problem.computed_width.map_or(0, |width| self.rows * SLAB_BYTES / 2 / width / self.threads());
        let suits_amd = self.sums() <= MOST_SUMS_ON_AMD && computed * self.lanes <= MOST_MASK_BITS_ON_AMD;
        needed <= (REGISTERS / self.threads()).min(255) && (!settings.arch.is_amd() || suits_amd)
    }

    /// How many blocks fit a multiprocessor's shared memory and registers.
    pub fn blocks_per_multiprocessor(&self, problem: &Problem, settings: &Settings) -> usize {
        let loading = if problem.computed_width.is_some() { 80 } else { 0 };
        let registers = if self.loaders > 0 { (self.sums() + 48).max(loading) } else { self.sums() + 64 };
        let by_memory = (settings.arch.shared_bytes_per_block() + 1024) / (self.shared_bytes() + 1024);
        by_memory.min(REGISTERS / (registers * self.threads())).max(1)
    }

    /// The blocks that the compiler must leave room for.
    pub fn promised_blocks(&self, problem: &Problem, settings: &Settings) -> usize {
        let most = if self.staying_clusters(problem, settings).is_some() { 4 } else { 2 };
        self.blocks_per_multiprocessor(problem, settings).min(most)
    }

    /// The registers of a loader and of a worker, if the loaders hand some over.
    pub fn shifted_registers(&self) -> Option<(usize, usize)> {
        // Three groups of four warps start with 168 registers a thread.
        let shares = if self.deferring { (40, 232) } else { (72, 216) };
        (self.workers() == 256 && self.loaders == 128 && self.sums() >= 96).then_some(shares)
    }

    /// The sums that a worker keeps from one tile into the next.
    pub fn deferred_sums(&self) -> usize {
        if self.deferring { 64 } else { 0 }
    }

    /// How many result vectors' operands are loaded together. Two such batches are in registers at a time.
    pub fn batch(&self, problem: &Problem, settings: &Settings) -> usize {
        let share = REGISTERS / (self.threads() * self.promised_blocks(problem, settings));
        let registers = self.shifted_registers().map_or(share.min(255), |(_, worker)| worker);
        match registers.saturating_sub(self.sums() + self.deferred_sums()) {
            // AMD's compiler needs more registers for the same work.
            104.. if !settings.arch.is_amd() => 4,
            64.. => 2,
            _ => 1,
        }
    }
}

impl Problem {
    /// Every tile that the kernel can run on this GPU and that is not plainly wasteful. There is always one.
    pub fn tiles(&self, settings: &Settings) -> Vec<Tile> {
        let arch = settings.arch;
        let warpgroups = if arch.has_warpgroup_matrices() { WARPGROUP_SHAPES } else { &[] };
        let can_pipeline = arch.has_warpgroup_matrices() && self.has_weights;
        let pipelined = if can_pipeline { PIPELINED_SHAPES } else { &[] };
        // Where one thread does all the loading, the others are only there to make up a group of four warps.
        let most_loaders = if self.left_is_matrix { 128 } else { usize::MAX };
        let shapes = (WARP_SHAPES.iter().map(|&shape| (Unit::Warp, shape, 0)))
            .chain(warpgroups.iter().map(|&shape| (Unit::Warpgroup, shape, 0)))
            .chain(pipelined.iter().map(|&(shape, loaders)| (Unit::Warpgroup, shape, loaders.min(most_loaders))));
        let slabs = self.slabs;
        let mut tiles = Vec::new();
        for (unit, [rows, columns, warps_down, warps_across, warps_deep], loaders) in shapes {
            if rows >= 2 * self.rows.max(32) || columns >= self.columns + 32 {
                continue;
            }
            for split in if arch.has_clusters() { &[1, 2, 3, 4, 6, 8][..] } else { &[1] }.iter().copied() {
                let tile = Tile {
                    unit,
                    lanes: arch.lanes(),
                    rows,
                    columns,
                    warps_down,
                    warps_across,
                    warps_deep,
                    split,
                    stages: 1,
                    stage_slabs: 1,
                    loaders,
                    paired: false,
                    deferring: false,
                };
                if unit == Unit::Warp && !tile.fits_registers(self, settings) {
                    continue;
                }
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
                        .staged(tile, own, budget, settings)
                        .filter(|tile| tile.shared_bytes() <= budget && !tiles.contains(tile));
                    tiles.extend(staged);
                }
            }
        }
        let can_pair = |tile: &&Tile| {
            let is_worth_it = tile.loaders > 0 && tile.split == 1 && tile.columns >= 128 && slabs >= 4;
            is_worth_it && !self.rows_vary && self.rows.div_ceil(tile.rows).is_multiple_of(2)
        };
        let pairs: Vec<_> = tiles.iter().filter(can_pair).map(|&tile| Tile { paired: true, ..tile }).collect();
        tiles.extend(pairs);
        let can_defer = |tile: &&Tile| {
            let has_registers = tile.fetches_boxes(self) && tile.shifted_registers().is_some();
            has_registers && slabs >= 4 && tile.staying_clusters(self, settings).is_some()
        };
        let deferring: Vec<_> = tiles.iter().filter(can_defer).map(|&tile| Tile { deferring: true, ..tile }).collect();
        [tiles, deferring].concat()
    }

    /// Fills a budget of shared memory with stages, for a block that has `own` slabs.
    fn staged(&self, tile: Tile, own: usize, budget: usize, settings: &Settings) -> Option<Tile> {
        let reserved = if tile.split > 1 { tile.partial_bytes() } else { 0 };
        let room = budget.checked_sub(reserved)? / tile.slab_bytes();
        if tile.loaders > 0 {
            let room = (budget - reserved) / (tile.slab_bytes() + 2 * BARRIER_BYTES);
            let whole = Tile { stages: own, ..tile };
            if own <= room.min(24) && whole.is_resident(self, settings) {
                return Some(whole);
            }
            return (room >= 3).then_some(Tile { stages: room.min(12).min((3 * own).max(3)), ..tile });
        }
        // Each stage costs a barrier, so small slabs go several to a stage.
        let most = (24 << 10) / tile.slab_bytes();
        let dividing = |most: usize| (1..=most).rev().find(|count| own.is_multiple_of(*count)).unwrap_or(1);
        // The first stages' loads are unrolled, and computed ones are long.
        // AMD's copies go through registers too, and land at once, so that a third stage would gain nothing.
        let is_synchronous = self.computed_width.is_some() || settings.arch.is_amd();
        let longest = if is_synchronous { 4 } else { 24 };
        if own <= room.min(longest) && !self.depth_varies {
            let stage_slabs = dividing(most.min(4));
            return Some(Tile { stages: own / stage_slabs, stage_slabs, ..tile });
        }
        let stage_slabs = if is_synchronous { 1 } else { dividing(most.min(room / 4).min(3)) };
        let stages = (room / stage_slabs).min(if is_synchronous { 2 } else { 6 });
        (stages >= 2).then_some(Tile { stages, stage_slabs, ..tile })
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rows, columns, warps_down, warps_across, warps_deep, split, stages, stage_slabs, .. } = self;
        let unit = match (self.unit, self.loaders) {
            (Unit::Warp, _) => "mma".to_owned(),
            (Unit::Warpgroup, 0) => "wgmma".to_owned(),
            (Unit::Warpgroup, loaders) => {
                let (paired, deferring) =
                    (if self.paired { "paired " } else { "" }, if self.deferring { "deferring " } else { "" });
                format!("{loaders} loaders, {paired}{deferring}wgmma")
            }
        };
        write!(
            f,
            "{unit} {rows}x{columns}, warps {warps_down}x{warps_across}x{warps_deep}, split {split}, stages {stages}x{stage_slabs}"
        )
    }
}
