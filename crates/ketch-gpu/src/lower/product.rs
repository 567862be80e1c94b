//! Products on the matrix units, which run `product.cu` or `product_pipelined.cu`.

use ketch_ir::{DType, Op, Unary, Value};

use super::contraction::{COORDINATES, Contraction, Side};
use super::tile::{Problem, Tile, Unit};
use super::{Lowering, vector_width};
use crate::emit::scalar::computed_type;
use crate::emit::{Geometry, Index, Piece, Source};
use crate::fuse::Group;
use crate::memory::Place;
use crate::plan::{Cost, Matrix, Region, Step};
use crate::weights::{Packing, SLAB_BYTES};

const SLABS: &str = include_str!("../../kernels/slabs.cuh");
const MULTIPLY_WARP: &str = include_str!("../../kernels/multiply_warp.cuh");
const MULTIPLY_WARPGROUP: &str =
    concat!(include_str!("../../kernels/wgmma.cuh"), "\n", include_str!("../../kernels/multiply_warpgroup.cuh"));
const EPILOGUE: &str = include_str!("../../kernels/epilogue.cuh");
const OPERANDS: &str = include_str!("../../kernels/operands.cuh");
const PIPELINED_KERNEL: &str =
    concat!(include_str!("../../kernels/ring.cuh"), "\n", include_str!("../../kernels/product_pipelined.cu"));
const KERNEL: &str = include_str!("../../kernels/product.cu");

/// What one asynchronous copy moves.
const CHUNK_BYTES: usize = 16;
/// Loads and arithmetic that take about as long as one more small kernel.
const KERNEL_WORTH_OF_WORK: f64 = 3e6;

/// How an operand reaches shared memory.
enum Supply {
    /// By asynchronous copies from these places.
    Copied(Vec<Piece>),
    /// Through registers.
    Computed,
    /// From weights that are laid out as slabs already.
    Packed,
}

/// A product with everything settled but its tile.
struct Prepared<'a> {
    product: Contraction<'a>,
    /// The types in which the left and the right operand are multiplied. They are equally wide.
    elements: [DType; 2],
    staged: Vec<(Value, Place)>,
    left: Supply,
    /// The left operand, if the copy engine could fetch it.
    left_matrix: Option<(Region, Matrix)>,
    right: Supply,
}

impl Lowering<'_> {
    pub(super) fn matrix_product(
        &mut self,
        group: &Group,
        mut product: Contraction<'_>,
        elements: [DType; 2],
    ) -> Vec<Step> {
        let chunk = chunk_of(elements[0]);
        // An image cut into wide patches has too few channels for a chunk, but its rows of taps serve.
        product.taps_innermost = vector_width(&product.depth_run(), chunk) < chunk
            && product.window().is_some_and(|window| {
                [&window.size, &window.strides].iter().all(|sizes| sizes.last().is_some_and(|size| size % chunk == 0))
            });
        let mut staged = Vec::new();
        let left = self.supply(&product, Side::Left, elements[0], &mut staged);
        let right = match self.graph.as_constant(product.right) {
            Some(_) => Supply::Packed,
            None => self.supply(&product, Side::Right, elements[1], &mut staged),
        };
        // The copy engine's coordinates have 31 bits.
        let left_matrix = left.matrix(&product).filter(|_| !self.memory.needs_wide_offsets());
        let problem = Problem {
            batch: product.batch.hint() as usize,
            rows: product.rows.hint() as usize,
            columns: product.columns.hint() as usize,
            slabs: (product.depth.hint() as usize * elements[0].bytes()).div_ceil(SLAB_BYTES),
            rows_vary: product.rows.as_fixed().is_none(),
            depth_varies: product.depth.as_fixed().is_none(),
            has_weights: matches!(right, Supply::Packed),
            computed_width: [&left, &right]
                .iter()
                .any(|supply| matches!(supply, Supply::Computed))
                .then(|| vector_width(&product.depth_run(), chunk)),
            left_is_matrix: left_matrix.is_some(),
            has_window: product.taps() != 1,
            epilogue: group.epilogue.iter().map(|&member| epilogue_cost(&self.graph[member].op)).sum(),
        };
        let prepared = Prepared { product, elements, staged, left, left_matrix, right };
        let tiles = problem.best_tiles(&self.memory.settings, self.wanted);
        tiles
            .into_iter()
            .map(|(tile, microseconds)| self.tiled(group, &prepared, &problem, &tile, microseconds))
            .collect()
    }

    /// Copies an operand from where it lies if it can, and otherwise weighs storing it first against computing it
    /// again for each tile and tap that reads it.
    fn supply(
        &mut self,
        product: &Contraction<'_>,
        side: Side,
        element: DType,
        staged: &mut Vec<(Value, Place)>,
    ) -> Supply {
        let ((value, inner), chunk) = (product.operand(side), chunk_of(element));
        let (at, inside) = product.vector_at(side, chunk);
        let fits_chunks = vector_width(&product.depth_run(), chunk) == chunk;
        let copied = |lowering: &mut Self, staged: &[(Value, Place)]| {
            fits_chunks
                .then(|| lowering.source(staged).chunks(value, &at, &inside, element))
                .flatten()
                .map(Supply::Copied)
        };
        if let Some(supply) = copied(self, staged) {
            return supply;
        }
        let (lines, others) =
            if side == Side::Left { (&product.rows, &product.columns) } else { (&product.columns, &product.rows) };
        let reads = (&product.batch * lines * &product.depth * others.ceil_div(64)).hint() as f64;
        let (cost, elements) =
            (self.memory.fusion.costs[value.index()] as f64, self.graph.shape(value).count().hint() as f64);
        let (width, is_dense) =
            (vector_width(&product.depth_run(), chunk) as f64, self.memory.inner_axis(value) == inner);
        let in_place = reads * if is_dense { cost / width.sqrt() } else { cost };
        let after_staging = if fits_chunks { 0.0 } else { reads / width.sqrt() };
        if in_place <= KERNEL_WORTH_OF_WORK + elements * (cost + 1.0) + after_staging {
            return Supply::Computed;
        }
        staged.push(self.stage(value, element, inner));
        copied(self, staged).unwrap_or(Supply::Computed)
    }

    fn tiled(
        &mut self,
        group: &Group,
        prepared: &Prepared<'_>,
        problem: &Problem,
        tile: &Tile,
        microseconds: f64,
    ) -> Step {
        let Prepared { product, elements, .. } = prepared;
        let settings = self.memory.settings;
        let mut source = self.source(&prepared.staged);
        source.define("LeftElement", elements[0]);
        source.define("RightElement", elements[1]);
        source.define("Sum", computed_type(source.memory.graph.dtype(group.root)));
        source.define("INTEGERS", usize::from(elements[0].is_integer()));
        source.define("DEPTH_WIDTH", prepared.depth_width());
        source.define("PACKED", usize::from(problem.has_weights));
        match prepared.left_matrix.clone().filter(|_| tile.fetches_boxes(problem)) {
            Some((region, matrix)) => {
                let map = source.read_in_boxes(region, matrix, tile.rows);
                source.define("LEFT_MAP", map);
                let dies = source.memory.fusion.dies_in(source.memory.graph, product.left, group);
                source.define("LEFT_DIES", dies);
            }
            None => prepared.define_supply(&mut source, Side::Left),
        }
        prepared.define_supply(&mut source, Side::Right);
        product.define_result(&mut source, group, vector_width(&product.columns, tile.widest_result()));
        source.define_counts(&[
            ("DEPTH_VARIES", problem.depth_varies.into()),
            ("TILE_ROWS", tile.rows),
            ("TILE_COLUMNS", tile.columns),
            ("WARPS_DOWN", tile.warps_down),
            ("WARPS_ACROSS", tile.warps_across),
            ("WARPS_DEEP", tile.warps_deep),
            ("SPLIT", tile.split),
            ("STAGES", tile.stages),
            ("STAGE_SLABS", tile.stage_slabs),
            ("RESIDENT", tile.is_resident(problem, &settings).into()),
            ("PARTIAL_OFFSET", tile.partial_offset()),
            ("BLOCKS", tile.promised_blocks(problem, &settings)),
            ("BATCH", tile.batch(problem, &settings)),
            ("LOADERS", tile.loading_threads()),
            ("INSTRUCTION_COLUMNS", tile.columns / tile.warps_across),
            ("MULTIPLIES_IN_BACKGROUND", (tile.unit == Unit::Warpgroup).into()),
        ]);
        let cluster_rows = tile.rows * if tile.paired { 2 } else { 1 };
        let tiles = &product.batch * product.rows.ceil_div(cluster_rows) * product.columns.ceil_div(tile.columns);
        let staying = tile.staying_clusters(problem, &settings);
        let (entry, kernel) = if tile.loaders > 0 {
            let (loader_registers, worker_registers) = tile.shifted_registers().unwrap_or_default();
            let most_unrolled = match problem.computed_width {
                _ if problem.left_is_matrix => 1,
                Some(_) => 4,
                None => 9,
            };
            source.define_sizes(&[("TILES", &tiles)]);
            source.define_counts(&[
                ("PAIRED", tile.paired.into()),
                ("DEFERRED_SUMS", tile.deferred_sums()),
                ("TILE_STRIDE", staying.unwrap_or(0)),
                ("BARRIERS_OFFSET", tile.barriers_offset()),
                ("LOADER_REGISTERS", loader_registers),
                ("WORKER_REGISTERS", worker_registers),
                ("MOST_UNROLLED", most_unrolled),
            ]);
            ("product_pipelined", PIPELINED_KERNEL)
        } else {
            ("product", KERNEL)
        };
        let geometry = Geometry {
            grid: [staying.map_or(tiles.clone(), |blocks| tiles.lesser(blocks)), 1.into(), tile.cluster().into()],
            threads: tile.threads(),
            cluster: tile.cluster(),
            shared_bytes: tile.shared_bytes(),
        };
        let multiply = if tile.unit == Unit::Warpgroup { MULTIPLY_WARPGROUP } else { MULTIPLY_WARP };
        let cost = Cost { operations: product.operations(), bytes: 0.0, microseconds };
        let step = source.finish(entry, &[SLABS, multiply, EPILOGUE, OPERANDS, kernel], geometry, cost);
        Step { name: format!("{} ({tile})", product.name()), ..step }
    }
}

/// Roughly the instructions for each element.
fn epilogue_cost(op: &Op) -> usize {
    match op {
        Op::Unary(Unary::Neg | Unary::Abs) => 1,
        Op::Unary(Unary::Erf) => 10,
        Op::Unary(_) => 8,
        _ => usize::from(!op.is_view()),
    }
}

/// The elements of one asynchronous copy.
fn chunk_of(element: DType) -> usize {
    CHUNK_BYTES / element.bytes()
}

impl Supply {
    /// A left operand that is copied from one place, with its depth contiguous and its rows evenly spaced.
    fn matrix(&self, product: &Contraction<'_>) -> Option<(Region, Matrix)> {
        let Self::Copied(pieces) = self else { return None };
        let [Piece { conditions, location }] = pieces.as_slice() else { return None };
        let (chunk, depth) = (chunk_of(location.dtype), product.depth.as_fixed()?);
        let row_start = location.offset.clone() - Index::coordinate("vector", &product.depth.floor_div(chunk)) * chunk;
        let (first, (stride, _)) = (row_start.bounds().0.as_fixed()?, row_start.strides().next()?);
        let is_even = row_start == Index::coordinate("line", &product.rows) * stride + first;
        (conditions.is_empty() && is_even && first >= 0 && stride >= depth).then(|| {
            let [offset, row_bytes, stride] =
                [first, depth, stride].map(|count| count as usize * location.dtype.bytes());
            let (buffer, rows) = (location.region.buffer, product.rows.clone());
            (location.region, Matrix { buffer, offset, rows, row_bytes, stride })
        })
    }
}

impl Prepared<'_> {
    fn depth_width(&self) -> usize {
        vector_width(&self.product.depth_run(), chunk_of(self.elements[0]))
    }

    fn define_supply(&self, source: &mut Source<'_, '_>, side: Side) {
        let (supply, flag, function) = match side {
            Side::Left => (&self.left, "LEFT_COPIED", "left_chunk"),
            Side::Right => (&self.right, "RIGHT_COPIED", "right_chunk"),
        };
        source.define(flag, usize::from(matches!(supply, Supply::Copied(_))));
        match (supply, source.memory.graph.as_constant(self.product.right)) {
            (Supply::Copied(pieces), _) => source.define_address(function, &COORDINATES, pieces),
            (Supply::Packed, Some(weights)) => {
                let packing = Packing::Slabs { dtype: self.elements[1], matrix: self.product.weight_matrix() };
                let region = source.memory.constant(self.product.right, weights, packing);
                let pointer = source.read(region, self.elements[1]);
                source.define("WEIGHTS", pointer);
            }
            _ => self.product.define_operand(source, side, self.depth_width()),
        }
    }
}
