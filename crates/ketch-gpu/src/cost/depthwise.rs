//! The strips that `depthwise.cu` can give its threads, and the time that each is expected to take.

use std::fmt;

use ketch_ir::{DType, Dim, Graph, Op, Value};

use crate::settings::Settings;

/// A longer window, or a shorter row of results, is better shared among a team of threads.
const MOST_LINES: usize = 64;
const SHORTEST_ROW: i64 = 4;
/// The GEMM after a folded norm loads the moments of each slab in a row.
const MOST_MEASURED_SLABS: usize = 48;
const WIDTHS: [usize; 4] = [1, 2, 4, 8];
const STRIPS: [usize; 7] = [1, 2, 3, 4, 5, 7, 8];
/// The most vectors in a slab, and the most rows that share one.
const MOST_ACROSS: usize = 16;
const MOST_DOWN: usize = 16;
/// The most multiply-adds that are unrolled, since compiling them takes long.
const MOST_UNROLLED: usize = 1024;
/// A thread's registers beside its operands and sums.
const SPARE_REGISTERS: usize = 40;

// Instructions, as fitted to an H200's times.
const START: f64 = 13.3;
/// For each load of the image, and for each of weights.
const LOAD: f64 = 0.77;
const WEIGHT_LOAD: f64 = 0.73;
/// For each line, unless they are all held.
const LOOP: f64 = 66.1;
/// For each vector of results, and for each of its elements.
const STORE: f64 = 2.71;
const EPILOGUE: f64 = 6.72;
// In cycles.
const LAUNCH: f64 = 2246.0;
/// For each wave of blocks, and for each line that is not held.
const WAVE: f64 = 126.0;
const TRIP: f64 = 332.0;
/// For each instruction of a warp with no other to fill its waits.
const ALONE: f64 = 0.92;
/// L1's for a line of the image, a word of weights, and a line of results.
const L1_IMAGE: f64 = 1.49;
const L1_WEIGHT: f64 = 0.35;
const L1_RESULT: f64 = 0.53;
/// For each byte that a multiprocessor reads or writes.
const BYTE: f64 = 0.066;

/// What the choice of a strip depends on. `depthwise.cu` explains the terms.
#[derive(Clone, Debug)]
pub struct DepthwiseProblem {
    /// The rows of results, through all images, and the results in each.
    pub rows: Dim,
    pub length: Dim,
    pub channels: usize,
    /// The channels that each result sums with weights of their own. A pool has none.
    pub weighted: usize,
    pub lines: usize,
    pub taps: usize,
    pub stride: usize,
    pub spacing: usize,
    /// The size of the image's elements in memory.
    pub element_bytes: usize,
    /// Whether each slab stores its moments, for a folded norm.
    pub is_measured: bool,
}

/// A thread's share of the work.
#[derive(Clone, Copy, Debug)]
pub struct StripTile {
    pub width: usize,
    pub strip: usize,
    pub held_lines: usize,
    pub threads: usize,
}

impl DepthwiseProblem {
    /// That of a convolution or a pool whose image is stored in this type, if the kernel suits it.
    pub fn of(graph: &Graph, value: Value, image: DType, is_measured: bool) -> Option<Self> {
        let (node, shape) = (&graph[value], graph.shape(value));
        let (Op::Conv { window, groups: 2.. } | Op::Pool(_, window)) = &node.op else { return None };
        let channels = shape[1].as_fixed().filter(|_| graph.shape(node.inputs[0])[1] == shape[1])? as usize;
        let weighted = if let Op::Conv { groups, .. } = node.op { channels / groups } else { 0 };
        let ((&taps, others), length) = (window.size.split_last()?, shape.last()?.clone());
        let (lines, stride, spacing) =
            (others.iter().product(), window.strides[others.len()], window.dilations[others.len()]);
        let overlaps = stride < taps && (stride == 1 || spacing == 1) && length.hint() >= SHORTEST_ROW;
        let suits = overlaps && lines <= MOST_LINES && matches!(weighted, 0 | 1 | 2 | 4) && node.ty.dtype.bytes() <= 4;
        let (rows, element_bytes) = (&shape[0] * shape[2..shape.len() - 1].iter().product::<Dim>(), image.bytes());
        suits.then_some(Self {
            rows,
            length,
            channels,
            weighted,
            lines,
            taps,
            stride,
            spacing,
            element_bytes,
            is_measured,
        })
    }

    /// The vectors in a slab. If none of a useful size divides the channels, all of them are one.
    pub fn across(&self, tile: &StripTile) -> usize {
        let vectors = self.channels / tile.width;
        if self.is_measured {
            return MOST_ACROSS.min(1 << vectors.trailing_zeros());
        }
        (MOST_ACROSS / 2..=MOST_ACROSS).rev().find(|&across| vectors.is_multiple_of(across)).unwrap_or(vectors)
    }

    /// The slabs that the channels make.
    pub fn slabs(&self, tile: &StripTile) -> usize {
        self.channels / tile.width / self.across(tile)
    }

    /// The rows that share a slab.
    pub fn down(&self) -> usize {
        match self.rows.as_fixed().map(|rows| rows as usize) {
            _ if self.lines == 1 => 1,
            Some(rows @ ..=MOST_DOWN) => rows,
            Some(rows) => (4..=MOST_DOWN).rev().min_by_key(|&down| rows.next_multiple_of(down)).unwrap_or(1),
            None => MOST_DOWN / 2,
        }
    }

    /// The strips in a row.
    pub fn strips(&self, tile: &StripTile) -> Dim {
        self.length.ceil_div(tile.strip * self.spacing) * self.spacing
    }

    pub fn blocks(&self, tile: &StripTile) -> Dim {
        let rows = self.rows.ceil_div(self.down()) * self.down();
        (rows * self.strips(tile) * (self.channels / tile.width)).ceil_div(tile.threads)
    }

    fn span(&self, tile: &StripTile) -> usize {
        (tile.strip - 1) * self.stride + self.taps
    }

    /// The words that one of the image's vectors takes.
    fn words(&self, tile: &StripTile) -> usize {
        (tile.width * self.element_bytes).div_ceil(4)
    }

    fn registers(&self, tile: &StripTile) -> usize {
        let line = self.span(tile) * self.words(tile) + self.taps * self.weighted * tile.width;
        tile.held_lines * line + 2 * tile.strip * tile.width + SPARE_REGISTERS
    }

    /// The blocks that the compiler must leave room for on a multiprocessor.
    pub fn blocks_at_once(&self, tile: &StripTile, settings: &Settings) -> usize {
        let wanted = self.blocks(tile).ceil_div(settings.multiprocessors()).hint() as usize;
        settings.gpu.occupancy(tile.threads, self.registers(tile), 0).min(wanted).clamp(1, 1024 / tile.threads)
    }

    fn products(&self, tile: &StripTile) -> usize {
        self.taps * self.weighted.max(1) * tile.strip * tile.width
    }

    pub fn microseconds(&self, tile: &StripTile, settings: &Settings) -> f64 {
        let blocks = self.blocks(tile).ceil_div(settings.multiprocessors()).hint() as f64;
        let waves = (blocks / self.blocks_at_once(tile, settings) as f64).ceil();
        let warps = blocks * (tile.threads / settings.gpu.lanes) as f64;
        let [lines, span, weights, width] =
            [self.lines, self.span(tile), self.taps * self.weighted, tile.width].map(|count| count as f64);
        let widening = if self.element_bytes < 4 { width } else { 0.0 };
        let looping = if tile.held_lines < self.lines { LOOP } else { 0.0 };
        let line = span * (LOAD + widening) + weights * WEIGHT_LOAD + self.products(tile) as f64 + looping;
        // An addition and a multiply-add for each element, and two shuffles and additions for each halving of the slab.
        let measuring = if self.is_measured { 2.0 * width + 4.0 * f64::from(self.across(tile).ilog2()) } else { 0.0 };
        let instructions = START + lines * line + tile.strip as f64 * (STORE + EPILOGUE * width + measuring);
        // Each slab in a warp has lines of L1 of its own.
        let slabs = settings.gpu.lanes.div_ceil(self.across(tile));
        let line_loads = L1_IMAGE * span * self.words(tile).max(slabs) as f64 + L1_WEIGHT * weights * width;
        let loading = warps * (lines * line_loads + L1_RESULT * (tile.strip * slabs) as f64);
        let results = (&self.rows * &self.length * self.channels).hint() as f64 / settings.multiprocessors() as f64;
        let moving = BYTE * results * (self.element_bytes * (1 + self.stride.pow(2))) as f64;
        let issuing = warps * instructions * settings.gpu.lanes as f64 / settings.gpu.fma_rate;
        let waiting = waves * (ALONE * instructions + WAVE + TRIP * (self.lines - tile.held_lines) as f64);
        settings.microseconds(LAUNCH + loading.hypot(issuing).hypot(waiting).hypot(moving))
    }

    /// The tiles that fit this GPU, the one expected to be quickest first.
    pub fn tiles(&self, settings: &Settings) -> Vec<StripTile> {
        let mut tiles = Vec::new();
        for width in WIDTHS.into_iter().filter(|&width| self.channels.is_multiple_of(width) && width >= self.weighted) {
            for (strip, threads) in STRIPS.into_iter().flat_map(|strip| [(strip, 128), (strip, 256)]) {
                let tile = StripTile { width, strip, held_lines: 1, threads };
                tiles.extend(
                    [tile].into_iter().chain((self.lines > 1).then_some(StripTile { held_lines: self.lines, ..tile })),
                );
            }
        }
        tiles.retain(|tile| {
            let is_short = tile.held_lines * self.products(tile) <= MOST_UNROLLED;
            // The limits of a GEMM's computed operand hold here too, since each load has a mask.
            let masks = tile.held_lines * self.span(tile) * settings.gpu.lanes;
            is_short
                && (!self.is_measured || self.slabs(tile) <= MOST_MEASURED_SLABS)
                && masks <= settings.gpu.compiler.mask_bits
                && self.registers(tile) <= settings.gpu.registers_for(tile.threads).min(200)
        });
        tiles.sort_by(|a, b| self.microseconds(a, settings).total_cmp(&self.microseconds(b, settings)));
        tracing::trace!("{self:?}");
        tiles
    }
}

impl fmt::Display for StripTile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "strips of {}x{} in {}, {} lines held", self.strip, self.width, self.threads, self.held_lines)
    }
}
