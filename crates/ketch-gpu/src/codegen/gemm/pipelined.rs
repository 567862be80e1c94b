//! GEMMs that go through a pipeline of K tiles, which run `gemm/multistage.cu` or `gemm/warp_specialized.cu`.

use ketch_ir::{DType, Value};

use super::config::{MainLoopConfig, MultistageConfig, OperandConfig, WarpSpecializedConfig};
use super::halo::Halo;
use super::supply::Supply;
use super::{Gemm, Side};
use crate::codegen::{Codegen, vector_width};
use crate::cost::gemm_tile::{
    FLUSH_K_TILES, GemmProblem, Instruction, MOST_UNROLLED_COMPUTED, Method, TileConfig, epilogue_instructions,
};
use crate::cost::halo::HaloSizes;
use crate::cost::measurement::Tiling;
use crate::emit::{Geometry, Include, KernelBuilder, Nested, Pointer, Predicate, Type, WgmmaColumns};
use crate::fuse::Group;
use crate::index::Index;
use crate::memory::Place;
use crate::plan::{Cost, Matrix, Region, Step};
use crate::weights::{BAND, K_TILE_ROW_BYTES, KTileOrder, chunk_of};

const SIDES: [Side; 2] = [Side::A, Side::B];
/// Split float32 is less exact than plain, so it must be this many times as quick.
const LEAST_GAIN_FROM_SPLIT: f64 = 1.05;

/// So many of a convolution's halos are kept for tuning.
const MOST_HALOS: usize = 4;

/// How a node is seen as GEMMs, how their K tiles are multiplied, and how A and B get into those.
#[derive(Clone)]
struct Way<'a> {
    gemm: &'a Gemm<'a>,
    method: Method,
    supplies: [Supply; 2],
}

impl Way<'_> {
    fn wants_copies(&self) -> [bool; 2] {
        self.supplies.each_ref().map(|supply| matches!(supply, Supply::Materialized))
    }
}

/// A GEMM with all decided but its tile configuration.
struct Prepared<'a> {
    gemm: &'a Gemm<'a>,
    group: &'a Group,
    /// The types in which A and B are multiplied. They are equally wide.
    elements: [DType; 2],
    supplies: [Supply; 2],
    /// A, if TMA could fetch it.
    a_for_tma: Option<(Region, Matrix)>,
    problem: GemmProblem,
}

impl Codegen<'_> {
    /// Steps that multiply operands of these types by any of these methods.
    pub(super) fn pipelined_gemm(
        &mut self,
        group: &Group,
        mut gemm: Gemm<'_>,
        elements: [DType; 2],
        methods: &[Method],
    ) -> Vec<Step> {
        let (chunk, settings) = (chunk_of(elements[0]), self.memory.settings);
        let mut gemms = if methods == [Method::Direct] { gemm.with_halos(elements[0]) } else { Vec::new() };
        // An image cut into patches has too few channels for a vector, but its rows of taps serve.
        gemm.taps_innermost = gemm.window().filter(|_| !gemm.is_transposed()).is_some_and(|window| {
            let widths =
                [&window.size, &window.strides].map(|sizes| vector_width(&sizes[sizes.len() - 1].into(), chunk));
            let width = widths[0].min(widths[1]);
            let lies_in_rows = self.memory.inner_axis(gemm.a) == window.size.len() + 1;
            width > gemm.k_width(elements[0]) && (width == chunk || lies_in_rows)
        });
        gemms.insert(0, gemm);
        let (ways, copies) = self.ways(group, &gemms, elements, methods);
        let ways: Vec<_> = ways.into_iter().map(|way| self.prepared(group, elements, way)).collect();
        let mut ranked: Vec<_> = ways.iter().map(|way| (way, way.problem.best_tiles(&settings, self.wanted))).collect();
        let microseconds = |(way, tiles): &(&Prepared<'_>, Vec<(TileConfig, f64)>)| {
            let handicap = if way.problem.method == Method::Split { LEAST_GAIN_FROM_SPLIT } else { 1.0 };
            handicap * quickest(tiles) * tiles.first().map_or(1.0, |(tile, _)| way.problem.factor_beside_computed(tile))
        };
        ranked.sort_by(|a, b| microseconds(a).total_cmp(&microseconds(b)));
        let mut halos = 0..MOST_HALOS;
        ranked.retain(|(way, _)| way.gemm.halo.is_none() || halos.next().is_some());
        // The ways take turns, so that tuning tries each however wrong the cost model is.
        let in_turns = (0..self.wanted)
            .flat_map(|rank| ranked.iter().filter_map(move |(way, tiles)| Some((way, tiles.get(rank)?))));
        let mut chosen: Vec<_> = in_turns.collect();
        // A norm's readers count on the parts in which the first tile leaves its moments.
        if self.memory.fusion.folded_norms.measured_in(group).is_some() {
            let part_columns = chosen.first().map(|(_, (tile, _))| tile.part_columns());
            chosen.retain(|(_, (tile, _))| Some(tile.part_columns()) == part_columns);
        }
        let steps = chosen.into_iter().take(self.wanted);
        steps.map(|(way, (tile, microseconds))| way.step(self.kernel(&copies), tile, *microseconds)).collect()
    }

    /// The ways to choose among, after materializing the operands that the quickest wants copies of.
    fn ways<'a>(
        &mut self,
        group: &Group,
        gemms: &'a [Gemm<'a>],
        elements: [DType; 2],
        methods: &[Method],
    ) -> (Vec<Way<'a>>, Vec<(Value, Place)>) {
        // A folded norm's rows are multiplied as they were before it.
        let norm = self.memory.fusion.folded_norms.multiplied_by(group.root);
        let mut copies =
            Vec::from_iter(norm.and_then(|norm| Some((norm, self.memory.place(self.graph[norm].inputs[0])?))));
        let mut ways = Vec::new();
        for gemm in gemms {
            let [a, b] = [0, 1].map(|side| self.supplies(gemm, SIDES[side], elements[side], &copies));
            let pairs = a.iter().flat_map(|a| b.iter().map(|b| [a.clone(), b.clone()]));
            ways.extend(
                pairs.flat_map(|pair| methods.iter().map(move |&method| Way { gemm, method, supplies: pair.clone() })),
            );
        }
        // A transform works on the tensor cores' fragments.
        ways.retain(|way| way.method != Method::Simt || way.supplies.iter().all(|supply| supply.raw().is_none()));
        let microseconds = |way: &Way<'_>| {
            let tiles = self.prepared(group, elements, way.clone()).problem.best_tiles(&self.memory.settings, 1);
            let sides = (0..2).filter(|&side| way.wants_copies()[side]);
            quickest(&tiles)
                + sides.map(|side| self.materializing_microseconds(way.gemm, SIDES[side], elements[side])).sum::<f64>()
        };
        let mut wanted = ways[0].wants_copies();
        if ways.iter().any(|way| way.wants_copies() != wanted) {
            let timed = ways.iter().map(|way| (microseconds(way), way.wants_copies()));
            wanted = timed.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(wanted, |best| best.1);
            ways.retain(|way| way.wants_copies() == wanted);
        }
        for (way, side) in
            (0..ways.len()).flat_map(|way| (0..2).filter(|&side| wanted[side]).map(move |side| (way, side)))
        {
            let (supply, copy) = self.materialized(ways[way].gemm, SIDES[side], elements[side]);
            ways[way].supplies[side] = supply;
            copies.extend((way == 0).then_some(copy));
        }
        (ways, copies)
    }

    fn prepared<'a>(&self, group: &'a Group, elements: [DType; 2], way: Way<'a>) -> Prepared<'a> {
        let Way { gemm, method, supplies } = way;
        // TMA's coordinates have 31 bits.
        let a_for_tma = supplies[0].matrix(gemm).filter(|_| !self.memory.needs_wide_offsets());
        let k_width = gemm.k_width(elements[0]);
        // A copy that is yet to be made will be dense.
        let copy_fits_chunks = gemm.halo.as_ref().map_or(k_width == chunk_of(elements[0]), Halo::has_whole_chunks);
        let is_computed = |supply: &Supply| {
            matches!((supply, copy_fits_chunks), (Supply::Computed, _) | (Supply::Materialized, false))
        };
        let copy_suits_tma = matches!(supplies[0], Supply::Materialized) && copy_fits_chunks && gemm.taps() == 1;
        let problem = GemmProblem {
            method,
            batch: gemm.batch.hint() as usize,
            m: gemm.m.hint() as usize,
            n: gemm.n.hint() as usize,
            k_tiles: (gemm.k.hint() as usize * elements[0].bytes()).div_ceil(K_TILE_ROW_BYTES),
            m_varies: gemm.m.as_fixed().is_none(),
            tiles_vary: [&gemm.batch, &gemm.m, &gemm.n].iter().any(|size| size.as_fixed().is_none()),
            k_varies: gemm.k.as_fixed().is_none(),
            has_weights: matches!(supplies[1], Supply::Packed),
            has_codes: matches!(supplies[1], Supply::Codes),
            has_bytes: elements[0].bytes() == 1,
            is_fp8: elements[0].is_fp8(),
            computed_width: supplies.iter().any(is_computed).then_some(k_width),
            transforms: supplies.each_ref().map(|supply| supply.raw().map(|raw| raw.cost)),
            a_suits_tma: a_for_tma.is_some() || copy_suits_tma,
            has_window: gemm.taps() != 1,
            halo: gemm.halo.as_ref().map(|halo| {
                let channels = self.graph.shape(gemm.b)[1].hint().min(k_width as i64) as usize;
                let is_copy =
                    self.copies.contains_key(&(gemm.a, elements[0], 1)) || matches!(supplies[0], Supply::Materialized);
                let cost = if is_copy { 1 } else { self.memory.fusion.costs[gemm.a.index()] };
                HaloSizes { instructions: cost * channels, ..halo.sizes }
            }),
            epilogue: epilogue_instructions(self.graph, &group.epilogue) / group.columns_per_result(self.graph),
        };
        Prepared { gemm, group, elements, supplies, a_for_tma, problem }
    }
}

fn quickest(tiles: &[(TileConfig, f64)]) -> f64 {
    tiles.first().map_or(f64::INFINITY, |&(_, microseconds)| microseconds)
}

impl Prepared<'_> {
    fn step(&self, mut kernel: KernelBuilder<'_, '_>, tile: &TileConfig, microseconds: f64) -> Step {
        let (Self { gemm, problem, .. }, settings) = (self, kernel.memory.settings);
        let main_loop = self.main_loop(&mut kernel, tile);
        let cluster_rows = tile.m * if tile.multicast { 2 } else { 1 };
        let tiles = &gemm.batch * gemm.m.ceil_div(cluster_rows) * gemm.n.ceil_div(tile.n);
        let persistent = tile.persistent_clusters(problem, &settings);
        let geometry = Geometry {
            grid: [
                persistent.map_or(tiles.clone(), |blocks| tiles.lesser(blocks)),
                1.into(),
                tile.cluster().max(tile.split_k).into(),
            ],
            threads: tile.threads(),
            cluster: tile.cluster(),
            shared_bytes: tile.shared_bytes(),
        };
        let whole = if gemm.halo.is_some() { &Gemm::new(gemm.graph, gemm.value) } else { *gemm };
        let cost = Cost { operations: whole.operations(), bytes: 0.0, microseconds };
        let step = if tile.producers > 0 {
            let (producer_registers, consumer_registers) = tile.shifted_registers(problem).unwrap_or_default();
            let config = WarpSpecializedConfig {
                main_loop,
                tiles,
                tile_stride: persistent.unwrap_or(0),
                multicast: tile.multicast,
                deferred_accumulators: tile.deferred_accumulators(),
                producer_registers,
                consumer_registers,
                most_unrolled: match problem.computed_width {
                    _ if problem.a_suits_tma => 1,
                    Some(_) => MOST_UNROLLED_COMPUTED,
                    None => 9,
                },
            };
            kernel.finish("gemm/warp_specialized.cu", config, geometry, cost)
        } else {
            let (accumulator, mut pointers) = (gemm.graph.dtype(self.group.root), None);
            let accumulator = if accumulator.is_float() { DType::F32 } else { accumulator };
            if tile.meets_in_memory {
                let sums = tile.blocks(problem) * tile.threads() * tile.accumulators();
                pointers = Some((kernel.workspace(accumulator, sums), kernel.counters(tiles.hint() as usize)));
            }
            let (workspace, arrivals) = pointers.unwrap_or((Pointer::null(accumulator), Pointer::null(DType::U32)));
            let load = Include(if gemm.halo.is_some() { "gemm/load_halo.cuh" } else { "gemm/load_k_tiles.cuh" });
            let halo = gemm.halo.as_ref().map(|halo| Nested(halo.config()));
            let pipeline =
                Include(if tile.holds_stage { "gemm/pipeline_registers.cuh" } else { "gemm/pipeline_async.cuh" });
            let reads_ahead = tile.reads_ahead;
            let config = MultistageConfig { main_loop, pipeline, load, reads_ahead, halo, workspace, arrivals };
            kernel.finish("gemm/multistage.cu", config, geometry, cost)
        };
        let numbers = match problem.method {
            Method::Split => ", split float32",
            _ if problem.is_fp8 => ", fp8",
            _ => "",
        };
        let transformed = match problem.transforms.map(|transform| transform.is_some()) {
            [false, false] => "",
            [true, false] => ", A transformed",
            [false, true] => ", B transformed",
            [true, true] => ", both transformed",
        };
        let halo = gemm.halo.as_ref().map_or(String::new(), |halo| format!(", halo of {}", halo.sizes.positions));
        let tiling = Some(Tiling { problem: problem.clone(), tile: *tile }.into());
        Step { name: format!("{} ({tile}{numbers}{transformed}{halo})", whole.name()), tiling, ..step }
    }

    fn main_loop(&self, kernel: &mut KernelBuilder<'_, '_>, tile: &TileConfig) -> MainLoopConfig {
        let Self { gemm, group, elements, supplies, problem, .. } = self;
        let (graph, settings) = (kernel.memory.graph, kernel.memory.settings);
        let tma =
            self.a_for_tma.clone().filter(|_| tile.uses_tma(problem)).map(|(region, matrix)| (region, matrix, tile.m));
        let dies = tma.is_some() && {
            let fetched = supplies[0].raw().map_or(gemm.a, |raw| raw.leaf.value);
            kernel.memory.fusion.dies_in(graph, fetched, group)
        };
        let (tile_k, step_k_tiles) = (K_TILE_ROW_BYTES / elements[0].bytes(), tile.split_k * tile.stage_k_tiles);
        let shares_bands = problem.halo.is_some_and(|halo| halo.groups() > 1);
        let split_rows =
            KTileOrder::SplitRows { corrects_apart: settings.gpu.mma.is_some_and(|mma| mma.products_overflow) };
        let (multiply, order) = match (problem.method, tile.instruction) {
            _ if shares_bands => ("gemm/multiply_halo_mma.cuh", KTileOrder::RowsInOrder),
            (_, Instruction::Mma) if problem.halo.is_some() => ("gemm/multiply_halo_mma.cuh", KTileOrder::Rows),
            _ if problem.halo.is_some() => ("gemm/multiply_halo_wgmma.cuh", KTileOrder::Rows),
            (Method::Simt, _) => ("gemm/multiply_simt.cuh", KTileOrder::Bands),
            (Method::Split, Instruction::Wgmma) => ("gemm/multiply_split_wgmma.cuh", split_rows),
            (Method::Split, _) => ("gemm/multiply_split_mma.cuh", split_rows),
            (Method::Direct, Instruction::Wgmma) if tile.flushes => ("gemm/multiply_fp8_wgmma.cuh", KTileOrder::Rows),
            (Method::Direct, Instruction::Wgmma) => ("gemm/multiply_wgmma.cuh", KTileOrder::Rows),
            (Method::Direct, _) if tile.reads_ahead => ("gemm/multiply_mma_ahead.cuh", KTileOrder::Rows),
            (Method::Direct, _) => ("gemm/multiply_mma.cuh", KTileOrder::Rows),
        };
        let (batch, line) = (Index::coordinate("batch", &gemm.batch), Index::coordinate("line", &gemm.m));
        let is_in_result = gemm.halo.as_ref().map_or(Vec::new(), |halo| halo.result_at(&batch, &line, &0.into()).1);
        let width = vector_width(&gemm.n, if shares_bands { 2 } else { tile.widest_result() });
        MainLoopConfig {
            multiply: Include(multiply),
            wgmma_columns: WgmmaColumns(Vec::from_iter(
                (tile.instruction == Instruction::Wgmma).then_some(tile.n / tile.warps_n),
            )),
            flush_k_tiles: if tile.flushes { FLUSH_K_TILES } else { 0 },
            unrolled_chunks: settings.gpu.compiler.unrolled_chunks,
            unrolled_stages: if tile.instruction == Instruction::Fma { 1 } else { tile.stages },
            a: Nested(OperandConfig { dies, ..supplies[0].config(kernel, (gemm, Side::A, elements[0]), order, tma) }),
            b: Nested(supplies[1].config(kernel, (gemm, Side::B, elements[1]), order, None)),
            accumulator: Type::Computed(graph.dtype(group.root)),
            gemm: gemm.config(kernel, group, width, gemm.k_width(elements[0])),
            is_in_result: Predicate(&["batch", "line"], is_in_result),
            row_norm: gemm.row_norm(kernel, group, tile.part_columns()),
            halo_bytes: tile.halo_bytes,
            shuffles_columns: !shares_bands,
            sharing: gemm.halo.as_ref().map_or(1.into(), |halo| halo.patches()),
            k_tiles: gemm.k.ceil_div(tile_k),
            padded_n: gemm.n.ceil_div(BAND) * BAND,
            steps: gemm.k.ceil_div(tile_k * step_k_tiles),
            steps_fill_k: gemm.k.as_fixed().is_some_and(|k| (k as usize).is_multiple_of(tile_k * step_k_tiles)),
            tile_m: tile.m,
            tile_n: tile.n,
            warps_m: tile.warps_m,
            warps_n: tile.warps_n,
            warps_k: tile.warps_k,
            split_k: tile.split_k,
            stages: tile.stages,
            stage_k_tiles: tile.stage_k_tiles,
            resident: tile.is_resident(problem, &settings),
            producers: tile.loading_threads(),
            batch: tile.batch(problem, &settings),
            blocks: tile.promised_blocks(problem, &settings),
        }
    }
}
