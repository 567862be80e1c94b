//! Lists the tiles that a GEMM could have.

use super::gemm_tile::{
    FLUSH_K_TILES, GemmProblem, Instruction, MBARRIER_BYTES, MOST_UNROLLED_COMPUTED, Method, TileConfig,
};
use super::halo::HaloSizes;
use crate::settings::Settings;

/// A tile's M and N, and its warps along M, N and K.
const MMA_SHAPES: &[[usize; 5]] = &[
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
/// More of those, for a GPU with no `wgmma`. A warp reads less of shared memory for each product, the larger its part is.
const LARGE_MMA_SHAPES: &[[usize; 5]] = &[
    [32, 96, 2, 1, 4],
    [64, 64, 2, 1, 4],
    [64, 96, 2, 1, 2],
    [64, 96, 4, 1, 2],
    [64, 128, 2, 2, 1],
    [64, 128, 2, 2, 2],
    [96, 64, 2, 2, 2],
    [96, 128, 2, 4, 1],
    [128, 64, 2, 2, 2],
    [128, 96, 4, 1, 1],
    [128, 128, 2, 2, 1],
    [128, 192, 4, 2, 1],
    [128, 256, 2, 4, 1],
    [160, 128, 2, 4, 1],
    [192, 128, 4, 2, 1],
    [256, 64, 4, 1, 1],
    [256, 64, 4, 2, 1],
    [256, 128, 4, 2, 1],
];
/// A lane does best with 8 x 8 results or more, so small tiles slice K.
const SIMT_SHAPES: &[[usize; 5]] = &[
    [16, 32, 1, 1, 4],
    [16, 32, 1, 1, 8],
    [16, 64, 1, 2, 4],
    [32, 32, 1, 1, 4],
    [32, 32, 1, 1, 8],
    [32, 64, 1, 2, 2],
    [32, 64, 1, 2, 4],
    [32, 128, 1, 4, 2],
    [64, 32, 1, 1, 4],
    [64, 32, 2, 1, 2],
    [64, 32, 2, 1, 4],
    [64, 64, 1, 2, 2],
    [64, 64, 1, 2, 4],
    [64, 64, 2, 2, 1],
    [64, 64, 2, 2, 2],
    [64, 96, 2, 1, 2],
    [64, 128, 1, 4, 1],
    [64, 128, 1, 4, 2],
    [64, 128, 2, 4, 1],
    [128, 32, 2, 1, 2],
    [128, 32, 4, 1, 1],
    [128, 64, 2, 2, 1],
    [128, 64, 4, 2, 1],
    [128, 96, 4, 1, 1],
    [128, 128, 2, 4, 1],
    [128, 256, 2, 4, 1],
    [256, 32, 4, 1, 1],
];
const WGMMA_SHAPES: &[[usize; 5]] = &[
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
/// The same, each with a number of producers.
const WARP_SPECIALIZED_SHAPES: &[([usize; 5], usize)] = &[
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
/// Sizes between those, which fill more last waves. They have been timed only on floats of 16 bits and more.
const BETWEEN_SHAPES: &[([usize; 5], usize)] = &[
    ([128, 160, 8, 1, 1], 128),
    ([128, 224, 8, 1, 1], 128),
    ([192, 96, 12, 1, 1], 128),
    ([192, 160, 12, 1, 1], 128),
    ([192, 192, 12, 1, 1], 128),
];
/// What halos add to `MMA_SHAPES`. Their A is cheap, so it is the weights that a tall tile saves.
const HALO_MMA_SHAPES: &[[usize; 5]] =
    &[[128, 32, 8, 1, 1], [256, 32, 4, 1, 1], [256, 32, 8, 1, 1], [256, 64, 4, 2, 1], [512, 32, 8, 1, 1]];
/// A comes from registers, so a warp may have several fragments of it.
const HALO_WGMMA_SHAPES: &[[usize; 5]] = &[
    [64, 32, 4, 1, 1],
    [64, 32, 4, 1, 2],
    [64, 64, 4, 1, 1],
    [64, 64, 4, 1, 2],
    [64, 128, 4, 1, 1],
    [128, 32, 4, 1, 1],
    [128, 32, 8, 1, 1],
    [128, 64, 4, 1, 1],
    [128, 64, 8, 1, 1],
    [128, 96, 8, 1, 1],
    [128, 128, 8, 1, 1],
    [256, 32, 4, 1, 1],
    [256, 32, 8, 1, 1],
    [256, 64, 8, 1, 1],
    [256, 96, 8, 1, 1],
    [256, 128, 8, 1, 1],
    [512, 32, 8, 1, 1],
    [512, 32, 16, 1, 1],
    [512, 64, 8, 1, 1],
    [512, 64, 16, 1, 1],
];
/// The columns of four K tiles whose codes fit the registers of 128 producers.
const MOST_CODE_COLUMNS: usize = 192;
/// The K tiles that a stage may have if it waits in registers, and the most of those that a thread gives to it.
const HELD_K_TILES: [usize; 6] = [1, 2, 3, 4, 6, 8];
const MOST_STAGE_REGISTERS: usize = 96;
/// The stages of a halo that is resident are unrolled, up to so many fragments in each warp.
const MOST_UNROLLED_FRAGMENTS: usize = 160;

impl HaloSizes {
    fn shapes(&self, settings: &Settings) -> Vec<(Instruction, [usize; 5], usize)> {
        let has_wgmma = settings.gpu.wgmma_rate.is_some() && self.groups() == 1;
        let mma = MMA_SHAPES.iter().chain(HALO_MMA_SHAPES).map(|&shape| (Instruction::Mma, shape, 0));
        let wgmma = HALO_WGMMA_SHAPES.iter().filter(|_| has_wgmma).map(|&shape| (Instruction::Wgmma, shape, 0));
        let may_slice = |slices: usize| self.groups() == 1 && self.chunks.is_multiple_of(2 * slices);
        mma.chain(wgmma)
            .filter(|&(_, [m, .., slices], _)| m == self.rows && (slices == 1 || may_slice(slices)))
            .collect()
    }

    /// As [`GemmProblem::with_stages`].
    fn with_stages(&self, tile: TileConfig, own: usize, room: usize, is_synchronous: bool) -> Option<TileConfig> {
        let tile = TileConfig { stage_k_tiles: self.k_tiles(), ..tile };
        let (steps, room) = (own / self.k_tiles(), room / tile.stage_bytes());
        let fragments = steps * self.fragments() / tile.warps_k * tile.m / tile.warps_m / 16;
        let is_short = steps == 1 || (fragments <= MOST_UNROLLED_FRAGMENTS && (!is_synchronous || steps == 2));
        let stages =
            if steps <= room && is_short { steps } else { room.min(steps - 1).min(if is_synchronous { 2 } else { 4 }) };
        (stages >= 2 || stages == steps).then_some(TileConfig { stages, ..tile })
    }
}

impl GemmProblem {
    /// Each instruction with the shapes that suit it, and their producers.
    fn shapes(&self, settings: &Settings) -> Vec<(Instruction, [usize; 5], usize)> {
        // Beside `wgmma`, `mma` widens 8-bit floats, and so is for what that cannot do. A halo's `wgmma` cannot flush its sums.
        let shuns_mma = self.is_fp8 && settings.gpu.wgmma_rate.is_some();
        if let Some(halo) = &self.halo {
            return if shuns_mma { Vec::new() } else { halo.shapes(settings) };
        }
        if self.method == Method::Simt {
            return SIMT_SHAPES.iter().map(|&shape| (Instruction::Fma, shape, 0)).collect();
        }
        let (gpu, is_split) = (&settings.gpu, self.method == Method::Split);
        // `wgmma` reads B from shared memory, where it must lie as it is multiplied.
        let has_wgmma = gpu.wgmma_rate.is_some() && self.transforms[1].is_none() && (self.has_weights || !is_split);
        let wgmma_shapes = if has_wgmma { WGMMA_SHAPES } else { &[] };
        let specialized = if has_wgmma && gpu.has_tma && !self.k_varies { WARP_SPECIALIZED_SHAPES } else { &[] };
        let between = if specialized.is_empty() || self.has_bytes { &[] } else { BETWEEN_SHAPES };
        // Where one thread does all the loading, the others are only there to make up a group of four warps.
        let most_producers = if self.a_suits_tma && self.has_weights { 128 } else { usize::MAX };
        // A K tile of floats is two steps of the tensor cores. `wgmma` overlaps those, and `mma` can share them out.
        let most_slices = |instruction| match instruction {
            _ if !is_split => usize::MAX,
            Instruction::Wgmma => 1,
            _ => 2,
        };
        let mma_shapes = if shuns_mma && has_wgmma && self.m > 32 { &[] } else { MMA_SHAPES };
        let large = if gpu.wgmma_rate.is_none() && !is_split { LARGE_MMA_SHAPES } else { &[] };
        (mma_shapes.iter().chain(large).map(|&shape| (Instruction::Mma, shape, 0)))
            .chain(wgmma_shapes.iter().map(|&shape| (Instruction::Wgmma, shape, 0)))
            .chain(
                specialized
                    .iter()
                    .chain(between)
                    .map(|&(shape, producers)| (Instruction::Wgmma, shape, producers.min(most_producers))),
            )
            .filter(|&(instruction, shape, _)| shape[4] <= most_slices(instruction))
            .filter(|&(_, shape, producers)| {
                // Each producer warp unpacks strips of 16 columns, and all wait for one that has a strip more.
                let is_even = shape[1] <= producers / 2 || shape[1].is_multiple_of(producers / 2);
                !self.has_codes || producers == 0 || (is_even && shape[1] * 128 <= MOST_CODE_COLUMNS * producers)
            })
            .collect()
    }

    /// Every tile that the kernel can run on this GPU and that is not plainly wasteful. With no transform or halo there is always one.
    pub fn tiles(&self, settings: &Settings) -> Vec<TileConfig> {
        let (gpu, k_tiles) = (&settings.gpu, self.k_tiles);
        // Where blocks meet in memory, each tile has a counter of its own.
        let may_split_k = gpu.has_clusters || !self.tiles_vary;
        let mut tiles = Vec::new();
        for (instruction, [m, n, warps_m, warps_n, warps_k], producers) in self.shapes(settings) {
            if m >= 2 * self.m.max(32) || n >= self.n + 32 {
                continue;
            }
            for split_k in if may_split_k { &[1, 2, 3, 4, 6, 8][..] } else { &[1] }.iter().copied() {
                let is_long = self.k_varies || k_tiles.div_ceil(split_k * warps_k) > 2 * FLUSH_K_TILES;
                let tile = TileConfig {
                    instruction,
                    lanes: gpu.lanes,
                    row_bytes: self.row_bytes(),
                    halo_bytes: self.halo.map_or(0, |halo| halo.bytes()),
                    m,
                    n,
                    warps_m,
                    warps_n,
                    warps_k,
                    split_k,
                    meets_in_memory: split_k > 1 && !gpu.has_clusters,
                    flushes: (self.method == Method::Split && (is_long || settings.mma().products_overflow))
                        || (self.is_fp8 && instruction == Instruction::Wgmma),
                    stages: 1,
                    stage_k_tiles: 1,
                    producers,
                    multicast: false,
                    deferring: false,
                    holds_stage: false,
                    reads_ahead: false,
                };
                if !tile.fits_registers(self, settings) {
                    continue;
                }
                let own = k_tiles.div_ceil(split_k);
                if self.halo.is_some_and(|halo| !k_tiles.is_multiple_of(split_k * halo.k_tiles())) {
                    continue;
                }
                if split_k > 1
                    && (own < 2 || own * (split_k - 1) >= k_tiles || tile.blocks(self) > 3 * settings.multiprocessors())
                {
                    continue;
                }
                if !gpu.has_async_copy {
                    tiles.extend(self.with_held_stages(tile, own, settings));
                    continue;
                }
                // Leaving room for more blocks also lets the next kernel start early.
                for sharing in [1, 2, 4] {
                    let budget = gpu.shared_bytes_for(sharing);
                    let filled = self
                        .with_stages(tile, own, budget, settings)
                        .filter(|tile| tile.shared_bytes() <= budget && !tiles.contains(tile));
                    tiles.extend(filled);
                }
            }
        }
        tiles.iter_mut().for_each(|tile| *tile = self.reading_ahead(*tile, settings).unwrap_or(*tile));
        let can_multicast = |tile: &&TileConfig| {
            let is_worth_it = tile.producers > 0 && tile.split_k == 1 && tile.n >= 128 && k_tiles >= 4;
            is_worth_it && self.has_weights && !self.m_varies && self.m.div_ceil(tile.m).is_multiple_of(2)
        };
        let pairs: Vec<_> =
            tiles.iter().filter(can_multicast).map(|&tile| TileConfig { multicast: true, ..tile }).collect();
        tiles.extend(pairs);
        let can_defer = |tile: &TileConfig| {
            let has_registers = tile.leaves_loading_to_tma(self)
                && tile.consumers() == 256
                && !tile.flushes
                && tile.shifted_registers(self).is_some();
            has_registers && k_tiles >= 4 && tile.persistent_clusters(self, settings).is_some()
        };
        let deferring: Vec<_> =
            tiles.iter().map(|&tile| TileConfig { deferring: true, ..tile }).filter(can_defer).collect();
        [tiles, deferring].concat()
    }

    /// The tile with one stage or two of each size that fits, for a block that has `own` K tiles.
    fn with_held_stages(&self, tile: TileConfig, own: usize, settings: &Settings) -> Vec<TileConfig> {
        let mut sizes = match (&self.halo, self.computed_width) {
            (Some(halo), _) => vec![halo.k_tiles()],
            // The loads of a stage are unrolled, and computed ones are long.
            (_, Some(..4)) => vec![1],
            _ if self.method == Method::Simt || self.k_varies => vec![1],
            _ => HELD_K_TILES.map(|most| own.div_ceil(own.div_ceil(most))).to_vec(),
        };
        sizes.dedup();
        let staged = |stage_k_tiles: usize| {
            let most_stages = if own > stage_k_tiles || self.k_varies { 2 } else { 1 };
            (1..=most_stages).map(move |stages| TileConfig { stages, stage_k_tiles, holds_stage: true, ..tile })
        };
        let fits = |tile: &TileConfig| {
            tile.shared_bytes() <= settings.gpu.shared_bytes_per_block
                && tile.stage_registers(self) <= MOST_STAGE_REGISTERS
                && tile.fits_registers(self, settings)
        };
        sizes.into_iter().flat_map(staged).filter(fits).collect()
    }

    /// The tile with `gemm/multiply_mma_ahead.cuh`, if it can have that. It gains nothing beside a held stage, and where there
    /// is `wgmma`, `mma` has only short main loops.
    fn reading_ahead(&self, tile: TileConfig, settings: &Settings) -> Option<TileConfig> {
        let is_plain =
            self.method == Method::Direct && self.halo.is_none() && self.transforms.iter().all(Option::is_none);
        let suits = is_plain && settings.gpu.wgmma_rate.is_none() && !tile.holds_stage && tile.steps(self) > 2;
        Some(TileConfig { reads_ahead: true, ..tile }).filter(|ahead| suits && ahead.fits_registers(self, settings))
    }

    /// Fills a budget of shared memory with stages, for a block that has `own` K tiles.
    fn with_stages(&self, tile: TileConfig, own: usize, budget: usize, settings: &Settings) -> Option<TileConfig> {
        let reserved = if tile.cluster_k() > 1 { tile.partial_bytes() } else { 0 };
        // What goes through registers lands at once, so that a third stage would gain nothing.
        let is_synchronous = self.computed_width.is_some() || self.has_codes;
        if let Some(halo) = &self.halo {
            return halo.with_stages(tile, own, budget.checked_sub(reserved)?, is_synchronous);
        }
        let room = budget.checked_sub(reserved)? / tile.k_tile_bytes();
        if tile.producers > 0 {
            let room = (budget - reserved) / (tile.k_tile_bytes() + 2 * MBARRIER_BYTES);
            let whole = TileConfig { stages: own, ..tile };
            if own <= room.min(24) && whole.is_resident(self, settings) {
                return Some(whole);
            }
            return (room >= 3).then_some(TileConfig { stages: room.min(12).min((3 * own).max(3)), ..tile });
        }
        // Each stage costs a barrier, so small K tiles go several to a stage.
        let most = (24 << 10) / tile.k_tile_bytes();
        let dividing = |most: usize| (1..=most).rev().find(|count| own.is_multiple_of(*count)).unwrap_or(1);
        // The first stages' loads are unrolled, and computed ones are long.
        let longest = match self.method {
            _ if is_synchronous => MOST_UNROLLED_COMPUTED,
            Method::Direct => 24,
            Method::Split => 12,
            Method::Simt => 4,
        };
        if own <= room.min(longest) && !self.k_varies {
            let stage_k_tiles = dividing(most.min(4));
            return Some(TileConfig { stages: own / stage_k_tiles, stage_k_tiles, ..tile });
        }
        let stage_k_tiles = if is_synchronous { 1 } else { dividing(most.min(room / 4).min(3)) };
        let stages = (room / stage_k_tiles).min(if is_synchronous { 2 } else { 6 });
        // If they hold all of K, the kernel multiplies every one.
        let stages = if self.k_varies { stages } else { stages.min(own.div_ceil(stage_k_tiles)) };
        (stages >= 2).then_some(TileConfig { stages, stage_k_tiles, ..tile })
    }
}
