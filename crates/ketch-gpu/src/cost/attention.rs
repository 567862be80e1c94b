//! The ways in which `attention/flash.cu` can cut up its work, and the time that each is expected to take.

use std::fmt;

use ketch_ir::{Dim, Graph, Value};

use super::gemm_tile::{GemmProblem, Instruction, MBARRIER_BYTES, Method};
use super::mask_band::MaskBand;
use crate::settings::Settings;

/// Warps along the queries and along the keys.
const WARPS: &[(usize, usize)] =
    &[(1, 1), (1, 2), (1, 4), (1, 8), (2, 2), (2, 4), (3, 4), (4, 1), (4, 2), (5, 2), (6, 2), (8, 1)];
const WARPGROUPS: &[(usize, usize)] = &[(4, 1), (4, 2), (4, 4), (8, 1), (8, 2), (12, 1)];
/// A warp's queries, and its keys in each step.
const WARP_STEPS: &[(usize, usize)] = &[(16, 16), (16, 32), (16, 64), (16, 128), (32, 32), (32, 64)];
const SIMT_STEPS: &[(usize, usize)] = &[(16, 16), (16, 32), (32, 16), (32, 32)];
const WARPGROUP_STEPS: &[(usize, usize)] = &[(16, 32), (16, 64), (16, 128)];

// Cycles of one warp on its quarter of a multiprocessor, fitted by least squares to times that `--tune` logged.
const LAUNCH_MICROSECONDS: f64 = 0.7;
const START: f64 = 2280.0;
/// The time of `mma`, as a multiple of that at its rate in a GEMM.
const MMA_TIME: f64 = 1.423;
/// For each score.
const SCORE: f64 = 0.169;
/// And for its bias, unless a summary spares most of those. For so few keys, they arrive during the start.
const BIAS: f64 = 0.4;
const FEW_KEYS: i64 = 128;
// For each element of a key or value: loading its fragment, copying it, and L2's supplying it.
const FRAGMENT: f64 = 0.00468;
const COPY: f64 = 0.00723;
const CACHE: f64 = 0.0558;
// For each step.
const STEP: f64 = 115.0;
const WARPGROUP_STEP: f64 = 120.0;
/// For each partial result.
const JOIN: f64 = 0.0511;
/// How much longer a warp takes with no other to fill its waits.
const ALONE: f64 = 1.2;

// The same for the overlapped loop, which hides most of the softmax.
const OVERLAPPED_WGMMA_TIME: f64 = 1.25;
const OVERLAPPED_SCORE: f64 = 0.12;
const OVERLAPPED_ALONE: f64 = 2.3;
/// The ring's first trip, which nothing overlaps.
const OVERLAPPED_START: f64 = 500.0;
/// Two are in use while one is filled. A fourth gains nothing.
const OVERLAPPED_STAGES: usize = 3;
/// With fewer, little overlaps.
const FEWEST_OVERLAPPED_STEPS: i64 = 6;

// Estimates, which were not part of that fit.
/// `SCORE` is so many instructions. An activation has its own, and some for narrowing its result and watching the range.
const SOFTMAX_INSTRUCTIONS: f64 = 5.4;
const NARROWING: f64 = 2.5;
/// For each wave: reading a summary, and the steps at a mask's edge.
const SUMMARIZED_START: f64 = 3000.0;
/// The share of an MLP's time that is left where other blocks on its multiprocessor multiply during its activation.
const SHARED_MLP_TIME: f64 = 0.74;

/// Where the keys vary, the steps that a block keeps flags for.
const MOST_KNOWN_STEPS: usize = 1024;

// Float32's are counted from the kernel's instructions, and are not fitted.
/// A warp's instructions for each element that it brings in: plainly, and split.
const FEED: f64 = 1.5 / 32.0;
const SPLIT_FEED: f64 = 5.5 / 32.0;
/// On top of `SCORE`, for splitting a weight.
const SPLIT_SCORE: f64 = 3.0 / 32.0;
/// The time of a warp's multiply-adds, as a multiple of that at their peak rate, if a lane has four rows.
const FMA_TIME: f64 = 1.5;
/// The most of a thread's registers that a step may wait in.
const MOST_FETCHED: usize = 64;

/// The tile configuration: a block's share of the work. `attention/flash_tile.cuh` explains the terms.
#[derive(Clone, Copy, Debug)]
pub struct FlashTile {
    lanes: usize,
    pub method: Method,
    pub instruction: Instruction,
    pub warps_q: usize,
    pub warp_queries: usize,
    pub warps_kv: usize,
    pub warp_keys: usize,
    /// Whether the next step waits in registers, since it is computed or there are no asynchronous copies.
    pub holds_step: bool,
    /// Whether it waits only there, at the price of a second barrier.
    has_one_stage: bool,
    /// Whether the main loop is `attention/loop_overlapped.cuh`.
    is_overlapped: bool,
}

#[derive(Clone, Debug)]
pub struct AttentionSizes {
    pub heads: Dim,
    pub queries: Dim,
    pub keys: Dim,
    pub key_size: usize,
    pub value_size: usize,
    pub is_biased: bool,
    /// Whether the bias has a summary, by which a block skips steps.
    pub is_summarized: bool,
    /// The keys that are then expected to be left.
    pub band: Option<MaskBand>,
    /// If it is an MLP, roughly the instructions that each hidden element takes in place of the softmax.
    pub activation: Option<usize>,
}

impl FlashTile {
    /// The threads that only load.
    pub fn producers(&self) -> usize {
        if self.is_overlapped { 4 * self.lanes } else { 0 }
    }

    pub fn threads(&self) -> usize {
        self.lanes * self.warps_q * self.warps_kv + self.producers()
    }

    /// The registers of a producer and of a consumer, if the producers hand some over.
    pub fn shifted_registers(&self) -> Option<(usize, usize)> {
        match self.warps_q * self.warps_kv {
            8 if self.is_overlapped => Some((56, 224)),
            12 if self.is_overlapped => Some((32, 160)),
            _ => None,
        }
    }

    pub fn blocks(&self, sizes: &AttentionSizes) -> Dim {
        &sizes.heads * sizes.queries.ceil_div(self.warps_q * self.warp_queries)
    }

    /// A key's or value's size, as the matrix instruction needs it.
    pub fn padded(&self, size: usize) -> usize {
        size.next_multiple_of(if self.instruction == Instruction::Wgmma { 64 } else { 16 })
    }

    /// The steps whose keys and values are in shared memory at once.
    pub fn stages(&self, sizes: &AttentionSizes) -> usize {
        match self.is_overlapped {
            true => OVERLAPPED_STAGES,
            false if self.has_one_stage || self.takes_one_step(sizes) => 1,
            false => 2,
        }
    }

    /// The steps that have flags in shared memory.
    pub fn known_steps(&self, sizes: &AttentionSizes) -> usize {
        let steps = sizes.keys.as_fixed().map(|keys| (keys as usize).div_ceil(self.warps_kv * self.warp_keys));
        let known = steps.unwrap_or(MOST_KNOWN_STEPS).min(MOST_KNOWN_STEPS).next_multiple_of(MBARRIER_BYTES);
        if sizes.is_summarized { known } else { 0 }
    }

    fn takes_one_step(&self, sizes: &AttentionSizes) -> bool {
        sizes.keys.as_fixed().is_some_and(|all| all as usize <= self.warps_kv * self.warp_keys)
    }

    /// Split float32 has one for each part.
    pub fn planes(&self) -> usize {
        if self.method == Method::Split { 2 } else { 1 }
    }

    pub fn shared_bytes(&self, sizes: &AttentionSizes) -> usize {
        let (element_bytes, spare) = match self.instruction {
            Instruction::Fma => (4, 4),
            Instruction::Mma => (2 * self.planes(), 8),
            Instruction::Wgmma => (2 * self.planes(), 0),
        };
        let [key_pitch, value_pitch] = [sizes.key_size, sizes.value_size].map(|size| self.padded(size) + spare);
        let (queries, keys) = (self.warps_q * self.warp_queries, self.warps_kv * self.warp_keys);
        let operands = element_bytes * (queries * key_pitch + self.stages(sizes) * keys * (key_pitch + value_pitch));
        let partials = 4 * self.warps_kv * queries * (self.padded(sizes.value_size) + 8);
        let mbarriers = if self.is_overlapped { 2 * OVERLAPPED_STAGES * MBARRIER_BYTES } else { 0 };
        operands.max(partials) + mbarriers + self.known_steps(sizes)
    }

    /// The registers of a thread in which the next step waits.
    fn fetched(&self, sizes: &AttentionSizes) -> usize {
        let of = |size: usize| (self.warps_kv * self.warp_keys * size.div_ceil(16) * 2).div_ceil(self.threads()) * 8;
        let elements = if self.holds_step { of(sizes.key_size) + of(sizes.value_size) } else { 0 };
        if self.method == Method::Direct { elements / 2 } else { elements }
    }

    /// The registers that a thread's operands, scores and results take.
    fn registers(&self, sizes: &AttentionSizes, settings: &Settings) -> usize {
        let [sums, scores] =
            [self.padded(sizes.value_size), self.warp_keys].map(|size| self.warp_queries * size / self.lanes);
        let more = self.fetched(sizes)
            + match self.method {
                // The weights of the step before, and any biases that every step needs.
                Method::Direct if self.is_overlapped && sizes.is_biased && !sizes.is_summarized => scores,
                Method::Direct if self.is_overlapped => scores / 2,
                Method::Direct => 0,
                // A step's own sums, and both parts of its weights.
                Method::Split => sums + scores / 2,
                Method::Simt => 16 * self.warp_queries / self.lanes + 16,
            };
        match self.instruction {
            Instruction::Mma => self.mma_registers(sizes, settings) + more,
            _ => sums + scores + more,
        }
    }

    fn mma_registers(&self, sizes: &AttentionSizes, settings: &Settings) -> usize {
        let [a, b] = settings.mma().fragment_registers;
        // Large fragments are loaded as they are needed, and the compiler keeps several in flight.
        let queries = match a * self.planes() {
            ..=4 => self.warp_queries * sizes.key_size * a / 256,
            _ => self.warp_queries / 8 * a + 2 * b,
        };
        queries + self.warp_queries * (sizes.value_size + self.warp_keys) / self.lanes
    }

    /// The blocks that should share a multiprocessor, so that one's loads overlap another's arithmetic.
    pub fn blocks_at_once(&self, sizes: &AttentionSizes, settings: &Settings) -> usize {
        if self.shifted_registers().is_some() {
            return 1;
        }
        let wanted = self.blocks(sizes).ceil_div(settings.multiprocessors()).hint() as usize;
        let registers = self.registers(sizes, settings) + if self.instruction == Instruction::Wgmma { 32 } else { 48 };
        wanted.min(settings.gpu.occupancy(self.threads(), registers, self.shared_bytes(sizes))).clamp(1, 6)
    }

    pub fn microseconds(&self, sizes: &AttentionSizes, settings: &Settings) -> f64 {
        let average = self.blocks(sizes).hint() as f64 / settings.multiprocessors() as f64;
        let waves = (average.ceil() / self.blocks_at_once(sizes, settings) as f64).ceil();
        let warps = average.ceil() * (self.warps_q * self.warps_kv) as f64;
        let steps = sizes.keys.ceil_div(self.warps_kv * self.warp_keys).hint() as f64;
        let [key_size, value_size] = [sizes.key_size, sizes.value_size].map(|size| self.padded(size) as f64);
        let (queries, keys, size) = (self.warp_queries as f64, self.warp_keys as f64, key_size + value_size);
        let (pace, fragment, fixed) = match self.instruction {
            // With fewer rows, a lane's loads serve fewer multiply-adds.
            Instruction::Fma => {
                (4.0 * FMA_TIME * (self.lanes as f64 / queries).sqrt() / settings.gpu.fma_rate, 0.0, STEP)
            }
            Instruction::Mma => (4.0 * MMA_TIME / settings.mma().f16_rate, FRAGMENT * self.planes() as f64, STEP),
            Instruction::Wgmma => (4.0 / settings.gpu.f16_rate(), 0.0, WARPGROUP_STEP),
        };
        let weighing = sizes.activation.map_or(1.0, |own| (own as f64 + NARROWING) / SOFTMAX_INSTRUCTIONS);
        let (products, score, feed, halves) = match self.method {
            Method::Direct => (1.0, SCORE * weighing, COPY, 1.0),
            Method::Split => (3.0, SCORE + SPLIT_SCORE, SPLIT_FEED, 2.0),
            Method::Simt => (1.0, SCORE, FEED, 2.0),
        };
        let bias = if sizes.is_biased && !sizes.is_summarized && sizes.keys.hint() > FEW_KEYS { BIAS } else { 0.0 };
        let step = queries * keys * (products * pace * size + score + bias)
            + keys * size * (fragment + feed / self.warps_q as f64)
            + fixed * if self.has_one_stage { 1.5 } else { 1.0 };
        let loads = CACHE * halves * average * self.warps_kv as f64 * keys * size;
        let ends = (START + if sizes.is_summarized { SUMMARIZED_START } else { 0.0 }) * waves
            + JOIN * warps * queries * value_size;
        let (each_step, ends) = if self.is_overlapped {
            let step =
                queries * keys * (OVERLAPPED_WGMMA_TIME * pace * size + OVERLAPPED_SCORE * weighing + bias) + fixed;
            let busy = step * (warps / 4.0).max(OVERLAPPED_ALONE * waves);
            (busy.max(loads), ends + OVERLAPPED_START * waves)
        } else {
            (step * (warps / 4.0).max(ALONE * waves) + loads, ends)
        };
        let cycles = match sizes.band {
            Some(band) => self.of_busiest_place(sizes, settings, band, [each_step / waves, ends / waves]),
            None => steps * each_step + ends,
        };
        let is_shared_mlp = sizes.activation.is_some() && self.blocks_at_once(sizes, settings) > 1;
        let cycles = cycles * if is_shared_mlp { SHARED_MLP_TIME } else { 1.0 };
        LAUNCH_MICROSECONDS + settings.microseconds(cycles)
    }

    /// The cycles of the blocks that follow each other in one place, given those of one's step and of its ends.
    ///
    /// The longest blocks start first, and a place that is free takes the next. So the waves fill the places to and fro.
    fn of_busiest_place(
        &self,
        sizes: &AttentionSizes,
        settings: &Settings,
        band: MaskBand,
        [step, ends]: [f64; 2],
    ) -> f64 {
        let [heads, queries, keys] = [&sizes.heads, &sizes.queries, &sizes.keys].map(|size| size.hint() as usize);
        let (tile_queries, step_keys) = (self.warps_q * self.warp_queries, self.warps_kv * self.warp_keys);
        let (down, places) =
            (queries.div_ceil(tile_queries), settings.multiprocessors() * self.blocks_at_once(sizes, settings));
        let of_block = |block: usize| {
            let first = (down - 1 - block / heads) * tile_queries + keys;
            let (start, end) = (
                first.saturating_sub(queries + band.behind),
                (first + tile_queries + band.ahead).saturating_sub(queries),
            );
            ends + step * (end.min(keys).div_ceil(step_keys) - start / step_keys) as f64
        };
        let of_place = |place: usize| {
            let blocks = (0..).map(|wave| wave * places + if wave % 2 == 0 { place } else { places - 1 - place });
            blocks.take_while(|&block| block < heads * down).map(of_block).sum::<f64>()
        };
        [0, places / 2, places - 1].map(of_place).into_iter().fold(0.0, f64::max)
    }
}

impl AttentionSizes {
    pub fn of(graph: &Graph, inputs: &[Value]) -> Self {
        let [queries, keys, values] = [0, 1, 2].map(|position| graph.shape(inputs[position]));
        Self {
            heads: &queries[0] * &queries[1],
            queries: queries[2].clone(),
            keys: keys[2].clone(),
            key_size: keys[3].pin() as usize,
            value_size: values[3].pin() as usize,
            is_biased: inputs.len() > 3,
            is_summarized: false,
            band: None,
            activation: None,
        }
    }

    /// The time of the quickest tile, which is infinite if none fits.
    pub fn microseconds(&self, settings: &Settings, methods: &[Method]) -> f64 {
        self.tiles(settings, methods).first().map_or(f64::INFINITY, |tile| tile.microseconds(self, settings))
    }

    /// The time of two GEMMs and a softmax, with the scores in memory.
    pub fn microseconds_apart(&self, settings: &Settings, methods: &[Method]) -> f64 {
        let [heads, queries, keys] = [&self.heads, &self.queries, &self.keys].map(|size| size.hint() as usize);
        let gemm =
            |method, n, k| GemmProblem::of_activations(method, [heads, queries, n, k]).best_tiles(settings, 1)[0].1;
        let both = |&method: &Method| gemm(method, keys, self.key_size) + gemm(method, self.value_size, keys);
        let softmax = settings.streaming_microseconds((2 * size_of::<f32>() * heads * queries * keys) as f64);
        softmax + methods.iter().map(both).fold(f64::INFINITY, f64::min)
    }

    /// The configurations of these methods that fit this GPU, the one expected to be quickest first.
    pub fn tiles(&self, settings: &Settings, methods: &[Method]) -> Vec<FlashTile> {
        let (gpu, lanes) = (&settings.gpu, settings.gpu.lanes);
        let mut tiles = Vec::new();
        let mut offer = |method, instruction, warps: &[(usize, usize)], steps: &[(usize, usize)]| {
            for &(warps_q, warps_kv) in warps {
                for &(warp_queries, warp_keys) in steps {
                    let (holds_step, has_one_stage) = (method != Method::Direct || !gpu.has_async_copy, false);
                    let tile = FlashTile {
                        lanes,
                        method,
                        instruction,
                        warps_q,
                        warp_queries,
                        warps_kv,
                        warp_keys,
                        holds_step,
                        has_one_stage,
                        is_overlapped: false,
                    };
                    let can_overlap = (method, instruction) == (Method::Direct, Instruction::Wgmma)
                        && warps_q * warps_kv <= 12
                        && warp_keys >= 64;
                    let steps = self.keys.ceil_div(warps_kv * warp_keys).hint();
                    if can_overlap && gpu.has_tma && (steps >= FEWEST_OVERLAPPED_STEPS || self.activation.is_some()) {
                        tiles.push(FlashTile { is_overlapped: true, ..tile });
                    }
                    let has_choice = holds_step && !tile.takes_one_step(self);
                    tiles.extend(
                        [tile].into_iter().chain(has_choice.then_some(FlashTile { has_one_stage: true, ..tile })),
                    );
                }
            }
        };
        for &method in methods {
            if method == Method::Simt {
                offer(method, Instruction::Fma, &[WARPS, &[(2, 1), (3, 1)]].concat(), SIMT_STEPS);
                continue;
            }
            offer(method, Instruction::Mma, WARPS, WARP_STEPS);
            if gpu.wgmma_rate.is_some() {
                offer(method, Instruction::Wgmma, WARPGROUPS, WARPGROUP_STEPS);
            }
        }
        tiles.retain(|tile| {
            let registers = tile.registers(self, settings) + gpu.compiler.attention_overhead;
            // Such a consumer needs none for loading.
            let room = tile.shifted_registers().map_or(gpu.registers_for(tile.threads()), |shares| shares.1 + 8);
            tile.shared_bytes(self) <= gpu.shared_bytes_per_block
                && registers <= room
                && tile.fetched(self) <= MOST_FETCHED
        });
        tracing::trace!("{self:?}");
        tiles.sort_by(|a, b| a.microseconds(self, settings).total_cmp(&b.microseconds(self, settings)));
        tiles
    }
}

impl fmt::Display for FlashTile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { warps_q, warp_queries, warps_kv, warp_keys, .. } = self;
        let split = if self.method == Method::Split { ", split float32" } else { "" };
        let stages = if self.has_one_stage { ", one stage" } else { "" };
        let overlapped = if self.is_overlapped { ", overlapped" } else { "" };
        write!(f, "{} {warps_q}x{warp_queries} by {warps_kv}x{warp_keys}{stages}{overlapped}{split}", self.instruction)
    }
}
