//! One way for a GEMM kernel to cut up a GEMM, and the memory and registers that it takes.

use std::fmt;

use ketch_ir::{Graph, Op, Unary, Value};
use serde::{Deserialize, Serialize};

use super::halo::HaloSizes;
use crate::settings::Settings;
use crate::weights::K_TILE_ROW_BYTES;

/// What the choice of a tile depends on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GemmProblem {
    pub method: Method,
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    /// K, counted in K tiles.
    pub k_tiles: usize,
    /// Whether the kernel must serve other values of M too.
    pub m_varies: bool,
    /// Whether it must serve other values of M, N or the batch.
    pub tiles_vary: bool,
    /// Whether the kernel must serve other values of K too.
    pub k_varies: bool,
    /// Whether B can be loaded before the previous kernel ends.
    pub has_weights: bool,
    /// Whether B is 4-bit codes, which the threads that load unpack.
    pub has_codes: bool,
    /// Whether the operands have 8 bits, and whether those are floats.
    pub has_bytes: bool,
    pub is_fp8: bool,
    /// The vector width of an operand that goes through registers, if one does.
    pub computed_width: Option<usize>,
    /// For A and for B, if it is copied raw.
    pub transforms: [Option<Transform>; 2],
    /// Whether A is a plain matrix in memory.
    pub a_suits_tma: bool,
    /// Whether addresses involve a window.
    pub has_window: bool,
    /// If A is a halo. The batch then counts its patches too, and M is the results in one.
    pub halo: Option<HaloSizes>,
    /// Roughly the epilogue's instructions for each element.
    pub epilogue: usize,
}

/// How the operands in shared memory are multiplied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Method {
    /// Tensor cores take their narrow floats or their bytes as they are.
    #[default]
    Direct,
    /// Their floats are split for tensor cores.
    Split,
    /// Their floats are multiplied with ordinary arithmetic.
    Simt,
}

/// What it takes to turn an operand's raw bytes into fragments.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Transform {
    /// The raw bytes of one line in a K tile.
    pub row_bytes: usize,
    /// The size of the elements that they become.
    pub element_bytes: usize,
    /// For each of those.
    pub instructions: usize,
    /// What a lane keeps of the transform's other operands.
    pub registers: usize,
}

impl GemmProblem {
    /// A batch of M by N by K, whose operands are floats that can be copied.
    pub fn of_activations(method: Method, [batch, m, n, k]: [usize; 4]) -> Self {
        let k_tiles = (k * if method == Method::Direct { 2 } else { 4 }).div_ceil(K_TILE_ROW_BYTES);
        Self { method, batch, m, n, k_tiles, ..Self::default() }
    }

    /// The bytes of one line in a K tile, for A and for B.
    pub fn row_bytes(&self) -> [usize; 2] {
        let [a, b] =
            self.transforms.map(|transform| transform.map_or(K_TILE_ROW_BYTES, |transform| transform.row_bytes));
        [if self.halo.is_some() { 0 } else { a }, b]
    }
}

/// The instruction that multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Instruction {
    /// One thread's multiply-add.
    Fma,
    /// One warp's.
    Mma,
    /// That of a warpgroup, which is four warps, on Hopper.
    Wgmma,
}

/// One block's share of a GEMM, and how it works through it. `gemm/k_tiles.cuh` and `gemm/operands.cuh` explain the terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TileConfig {
    pub instruction: Instruction,
    /// The threads of a warp.
    pub lanes: usize,
    /// As [`GemmProblem::row_bytes`].
    pub row_bytes: [usize; 2],
    /// What each stage has besides its K tiles.
    pub halo_bytes: usize,
    pub m: usize,
    pub n: usize,
    pub warps_m: usize,
    pub warps_n: usize,
    /// Sliced-K: the sets of warps in a block that each take a part of K.
    pub warps_k: usize,
    /// Split-K: the blocks that each take a part of K.
    pub split_k: usize,
    /// Whether those meet in memory, and not in a cluster.
    pub meets_in_memory: bool,
    /// Whether tensor cores sum into a second set of accumulators, which is flushed into the first. See `split_sums.cuh`.
    pub flushes: bool,
    pub stages: usize,
    pub stage_k_tiles: usize,
    /// Threads that only load. With any, the kernel is `gemm/warp_specialized.cu`.
    pub producers: usize,
    /// Whether two blocks of a warp-specialized kernel share the fetching of their weights.
    pub multicast: bool,
    /// Whether a warp-specialized kernel finishes part of each tile's epilogue while it multiplies the next.
    pub deferring: bool,
    /// Whether the next stage waits in registers, for want of asynchronous copies.
    pub holds_stage: bool,
    /// Whether a warp reads its next fragments before it multiplies the present ones.
    pub reads_ahead: bool,
}

/// Split-K has one mbarrier, and a warp-specialized kernel two for each stage.
pub const MBARRIER_BYTES: usize = 8;
/// Split float32 flushes its sums after so many K tiles, which are 256 terms. They have shrunk by 7e-7 by then.
pub const FLUSH_K_TILES: usize = 8;

/// The K tiles whose loads are unrolled if they are computed, which makes them long.
pub const MOST_UNROLLED_COMPUTED: usize = 4;

impl TileConfig {
    /// The threads that multiply.
    pub fn consumers(&self) -> usize {
        self.lanes * self.warps_m * self.warps_n * self.warps_k
    }

    pub fn threads(&self) -> usize {
        self.consumers() + self.producers
    }

    /// The threads that load.
    pub fn loading_threads(&self) -> usize {
        if self.producers > 0 { self.producers } else { self.consumers() }
    }

    /// Whether TMA brings A.
    pub fn uses_tma(&self, problem: &GemmProblem) -> bool {
        self.producers > 0 && problem.a_suits_tma
    }

    /// Whether it brings both operands, just as tensor cores take them, so that the producers need few registers.
    pub fn leaves_loading_to_tma(&self, problem: &GemmProblem) -> bool {
        self.uses_tma(problem)
            && problem.has_weights
            && problem.transforms[0].is_none()
            && problem.method == Method::Direct
    }

    /// The blocks in a cluster.
    pub fn cluster(&self) -> usize {
        if self.multicast { 2 } else { self.cluster_k() }
    }

    /// Those of them that share a tile's K.
    pub fn cluster_k(&self) -> usize {
        if self.meets_in_memory { 1 } else { self.split_k }
    }

    /// The number of partial sums that meet in shared memory for each result.
    pub fn parts(&self) -> usize {
        self.cluster_k() * self.warps_k
    }

    /// The stages that a block goes through.
    pub fn steps(&self, problem: &GemmProblem) -> usize {
        problem.k_tiles.div_ceil(self.split_k * self.stage_k_tiles)
    }

    /// Whether no stage is used twice.
    pub fn is_resident(&self, problem: &GemmProblem, settings: &Settings) -> bool {
        !problem.k_varies && self.steps(problem) <= self.stages && self.persistent_clusters(problem, settings).is_none()
    }

    /// The number of clusters, if they are persistent: each makes several tiles.
    pub fn persistent_clusters(&self, problem: &GemmProblem, settings: &Settings) -> Option<usize> {
        let places = settings.multiprocessors() * self.blocks_per_multiprocessor(problem, settings);
        (self.producers > 0 && self.split_k == 1 && self.blocks(problem) > places).then_some(places / self.cluster())
    }

    pub fn k_tile_bytes(&self) -> usize {
        self.m * self.row_bytes[0] + self.n * self.row_bytes[1]
    }

    pub fn stage_bytes(&self) -> usize {
        self.stage_k_tiles * self.k_tile_bytes() + self.halo_bytes
    }

    /// The columns of a row whose moments one warp can add up, for `gemm/row_norm.cuh`.
    pub fn part_columns(&self) -> usize {
        if self.parts() == 1 {
            self.n / self.warps_n
        } else {
            (1 << self.n.trailing_zeros()).min(32 * self.widest_result())
        }
    }

    pub fn partial_bytes(&self) -> usize {
        let accumulators = self.parts() * self.m.div_ceil(self.cluster_k()) * (self.n + 4) * 4;
        if self.parts() == 1 { 0 } else { accumulators + MBARRIER_BYTES }
    }

    /// The kernels own the layout, and assert that this is enough for it.
    pub fn shared_bytes(&self) -> usize {
        let (stages, partial) = (self.stages * self.stage_bytes(), self.partial_bytes());
        let mbarriers = if self.producers > 0 { 2 * self.stages * MBARRIER_BYTES } else { 0 };
        mbarriers + if self.cluster_k() > 1 { stages + partial } else { stages.max(partial) }
    }

    /// The widest vector of results that keeps every thread busy.
    pub fn widest_result(&self) -> usize {
        let each = self.m.div_ceil(self.cluster_k()) * self.n / self.consumers();
        if self.parts() == 1 { 8 } else { 1 << each.clamp(2, 8).ilog2() }
    }

    pub fn blocks(&self, problem: &GemmProblem) -> usize {
        problem.batch * problem.m.div_ceil(self.m) * problem.n.div_ceil(self.n) * self.split_k
    }

    /// The accumulators in each consumer's registers.
    pub fn accumulators(&self) -> usize {
        self.m * self.n * self.warps_k / self.consumers()
    }

    /// A lane's rows and columns, with no tensor cores.
    pub fn lane_tile(&self) -> [usize; 2] {
        [self.m / self.warps_m / (self.lanes / 4), self.n / self.warps_n / 4]
    }

    /// Its accumulators, with the second set if it flushes.
    fn all_accumulators(&self) -> usize {
        self.accumulators() * if self.flushes { 2 } else { 1 }
    }

    /// What a consumer keeps all through the main loop: its accumulators, and what it makes its operands with.
    fn held_registers(&self, problem: &GemmProblem) -> usize {
        // `wgmma` reads a K tile's four fragments of A while the next are made.
        let fragments = if self.instruction == Instruction::Wgmma { 16 } else { 0 };
        let transforms =
            problem.transforms.iter().flatten().map(|transform| 8 + (transform.registers + fragments) / self.warps_k);
        let operands = match (problem.method, self.instruction) {
            // Two batches of fragments, of which `blocks_per_multiprocessor` counts on the first 16 registers anyway.
            (_, Instruction::Wgmma)
                if problem.halo.is_some() && (self.n / self.warps_n < 64 || self.m / self.warps_m > 32) =>
            {
                16
            }
            (Method::Direct, _) => 0,
            (Method::Simt, _) => 4 * self.lane_tile()[0] + 8,
            (Method::Split, Instruction::Wgmma) if problem.transforms[0].is_some() => 0,
            (Method::Split, Instruction::Wgmma) => 8 + fragments,
            // The second parts of A's fragments.
            (Method::Split, _) => self.m / self.warps_m / 4,
        };
        let ahead = if self.reads_ahead { (self.m / self.warps_m + self.n / self.warps_n) / 4 } else { 0 };
        self.all_accumulators() + transforms.sum::<usize>() + operands + ahead + self.stage_registers(problem)
    }

    /// What a thread holds of the next stage while it multiplies the present one.
    pub fn stage_registers(&self, problem: &GemmProblem) -> usize {
        if !self.holds_stage || (self.steps(problem) == 1 && !problem.k_varies) {
            return 0;
        }
        // A computed chunk has a second operand or wider ones, as a rule. Only whole vectors are held.
        let a = match problem.computed_width {
            None => self.stage_k_tiles * self.m * self.row_bytes[0] + self.halo_bytes,
            Some(4..) => 3 * self.stage_k_tiles * self.m * self.row_bytes[0],
            Some(_) => 0,
        };
        (a + self.stage_k_tiles * self.n * self.row_bytes[1]).div_ceil(4 * self.threads())
    }

    /// Whether a thread has room for its accumulators, one set of fragments, and addresses.
    pub fn fits_registers(&self, problem: &GemmProblem, settings: &Settings) -> bool {
        if self.instruction == Instruction::Wgmma {
            let room =
                self.shifted_registers(problem).map_or(settings.gpu.registers_for(self.threads()), |shares| shares.1);
            let held = self.held_registers(problem);
            if problem.halo.is_some() {
                return held + 64 <= room;
            }
            return held + 40 <= room || (held == self.accumulators() && held + 32 < room);
        }
        let fragments = || {
            let [a, b] = settings.mma().fragment_registers;
            // Large fragments are loaded one at a time, and have an address for each of their lines.
            let (b_fragments, rest) = if b <= 8 { (self.n / self.warps_n / 16, 48) } else { (1, 96) };
            self.m / self.warps_m / 16 * a + b_fragments * b + rest
        };
        let needed = self.held_registers(problem) + if self.instruction == Instruction::Fma { 64 } else { fragments() };
        let tile_k = K_TILE_ROW_BYTES / if problem.method == Method::Direct { 2 } else { 4 };
        let computed = problem
            .computed_width
            .filter(|_| problem.halo.is_none())
            .map_or(0, |width| self.m * tile_k / width / self.threads());
        let compiler = settings.gpu.compiler;
        let suits_compiler =
            self.accumulators() <= compiler.accumulators && computed * self.lanes <= compiler.mask_bits;
        // A held stage needs no addresses of its own.
        let room = settings.gpu.registers_for(self.threads()) + self.stage_registers(problem).min(1);
        needed <= room && suits_compiler
    }

    /// How many blocks fit a multiprocessor's shared memory and registers.
    pub fn blocks_per_multiprocessor(&self, problem: &GemmProblem, settings: &Settings) -> usize {
        let loading = match problem.computed_width {
            _ if problem.has_codes => 112,
            Some(_) => 80,
            None => 0,
        };
        let held = self.held_registers(problem);
        let registers = if self.producers > 0 { (held + 48).max(loading) } else { held + 64 };
        settings.gpu.occupancy(self.threads(), registers, self.shared_bytes()).max(1)
    }

    /// The blocks that the compiler must leave room for.
    pub fn promised_blocks(&self, problem: &GemmProblem, settings: &Settings) -> usize {
        let most = if self.persistent_clusters(problem, settings).is_some() { 4 } else { 2 };
        self.blocks_per_multiprocessor(problem, settings).min(most)
    }

    /// The registers of a producer and of a consumer, if the producers hand some over. Those that unpack have none to spare.
    pub fn shifted_registers(&self, problem: &GemmProblem) -> Option<(usize, usize)> {
        // Three groups of four warps start with 168 registers a thread, and four with 128.
        let is_uneven = self.producers == 128
            && !problem.has_codes
            && self.all_accumulators() >= if self.deferring { 80 } else { 96 };
        match self.consumers() {
            256 if is_uneven => Some(if self.deferring { (40, 232) } else { (72, 216) }),
            384 if is_uneven && self.leaves_loading_to_tma(problem) => Some((32, 160)),
            _ => None,
        }
    }

    /// The accumulators that a consumer keeps from one tile into the next.
    pub fn deferred_accumulators(&self) -> usize {
        if self.deferring { 64 } else { 0 }
    }

    /// How many result vectors' operands are loaded together. Two such batches are in registers at a time.
    pub fn batch(&self, problem: &GemmProblem, settings: &Settings) -> usize {
        let share = settings.gpu.registers_for(self.threads() * self.promised_blocks(problem, settings));
        let registers = self.shifted_registers(problem).map_or(share, |(_, consumer)| consumer);
        let batch = match registers.saturating_sub(self.held_registers(problem) + self.deferred_accumulators()) {
            104.. => 4,
            64.. => 2,
            _ => 1,
        };
        batch.min(settings.gpu.compiler.epilogue_batch)
    }
}

impl fmt::Display for Instruction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Fma => "simt",
            Self::Mma => "mma",
            Self::Wgmma => "wgmma",
        })
    }
}

impl fmt::Display for TileConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { m, n, warps_m, warps_n, warps_k, split_k, stages, stage_k_tiles, .. } = self;
        let instruction = match self.producers {
            0 => self.instruction.to_string(),
            producers => {
                let (multicast, deferring) =
                    (if self.multicast { "multicast " } else { "" }, if self.deferring { "deferring " } else { "" });
                format!("{producers} producers, {multicast}{deferring}{}", self.instruction)
            }
        };
        write!(f, "{instruction} {m}x{n}, warps {warps_m}x{warps_n}x{warps_k}, split-K {split_k}")?;
        write!(f, ", stages {stages}x{stage_k_tiles}{}", if self.reads_ahead { ", reading ahead" } else { "" })
    }
}

/// Roughly the instructions that these nodes take for each element.
pub fn epilogue_instructions(graph: &Graph, nodes: &[Value]) -> usize {
    let of_node = |op: &Op| match op {
        Op::Unary(Unary::Neg | Unary::Abs) => 1,
        Op::Unary(Unary::Erf) => 10,
        Op::Unary(_) => 8,
        Op::Lookup(_) => 6,
        Op::Quantize { .. } => 3,
        Op::Dequantize { .. } => 2,
        _ => usize::from(!op.is_view()),
    };
    nodes.iter().map(|&node| of_node(&graph[node].op)).sum()
}
