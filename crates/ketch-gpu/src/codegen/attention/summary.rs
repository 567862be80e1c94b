//! The summary by which flash attention skips masked keys, which runs `attention/summary.cu`.

use ketch_ir::{DType, Dim, Graph, Op, Shape, TensorType, Value};

use super::COORDINATES;
use crate::codegen::{Codegen, vector_width};
use crate::emit::{Functor, Geometry, KernelBuilder, Pointer, kernel_config};
use crate::fuse::Group;
use crate::index::Index;
use crate::plan::{BufferKind, Cost, Region, Step};

/// As in `attention/summary_cells.cuh`.
const CELL_QUERIES: usize = 16;
const CELL_KEYS: usize = 64;

const THREADS: usize = 512;
/// With fewer keys or fewer scores, the further launches cost more than they can save.
const LEAST_KEYS: i64 = 512;
const LEAST_SCORES: i64 = 1 << 22;
/// Each head that shares a bias would read it, where a summary does so once.
const LEAST_HEADS: i64 = 2;
/// These are 32 MiB. A larger mask gets no bits, since they grow with the square of a sequence's length.
const MOST_WORDS: i64 = 1 << 23;

kernel_config! {
    /// For `attention/summary.cu`.
    struct SummaryConfig {
        queries: Dim,
        keys: Dim,
        width: usize,
        replaces: bool,
        bias: Functor,
        summary: Pointer,
        has_bits: bool,
        changes: Pointer,
    }
}

kernel_config! {
    /// For `attention/steps.cuh`.
    pub(super) struct StepsConfig {
        known_steps: usize,
        summary: Pointer,
        has_bits: bool,
        changes: Pointer,
        /// The heads that share each of the summary's biases, and the queries in one.
        summary_heads: Dim,
        summary_queries: Dim,
        magnitudes: Pointer,
    }
}

/// What the earlier steps leave for flash attention.
pub(super) struct Summary {
    /// The sizes along which the masks differ.
    shape: Shape,
    cells: Region,
    changes: Option<Region>,
    magnitudes: Region,
}

/// The sizes along which attention's masks differ, if a summary of them is worth its launches.
pub(super) fn summarized_shape(graph: &Graph, inputs: &[Value]) -> Option<Shape> {
    let scores = graph.shape(*inputs.get(3)?);
    let repeats = |axis: usize| {
        inputs[3..].iter().all(|&mask| graph[mask].op == Op::Broadcast && graph.shape(graph[mask].inputs[0])[axis] == 1)
    };
    let is_large = scores[3].hint() >= LEAST_KEYS && scores.count().hint() >= LEAST_SCORES;
    let shape = (0..3).filter(|&axis| repeats(axis)).fold(scores.clone(), |shape, axis| shape.with(axis, 1));
    (is_large && repeats(1) && scores[1].hint() >= LEAST_HEADS).then_some(shape)
}

impl StepsConfig {
    pub(super) fn new(
        kernel: &mut KernelBuilder<'_, '_>,
        summary: Option<&Summary>,
        heads: &Dim,
        known_steps: usize,
    ) -> Self {
        let mut read =
            |region: Option<Region>, dtype| region.map_or(Pointer::null(dtype), |region| kernel.read(region, dtype));
        let changes = summary.and_then(|summary| summary.changes);
        Self {
            known_steps,
            summary: read(summary.map(|summary| summary.cells), DType::F32),
            has_bits: changes.is_some(),
            changes: read(changes, DType::U32),
            summary_heads: summary.map_or(1.into(), |summary| heads.floor_div(&summary.shape[0])),
            summary_queries: summary.map_or(1.into(), |summary| summary.shape[2].clone()),
            magnitudes: read(summary.map(|summary| summary.magnitudes), DType::F32),
        }
    }
}

impl Codegen<'_> {
    /// Adds the step that summarizes attention's masks, unless an earlier layer has.
    pub(super) fn summarize(&mut self, group: &Group, shape: Shape, magnitudes: Region) -> Summary {
        let masks = &self.graph[group.root].inputs[3..];
        let (cells, changes) = match self.summaries.get(masks) {
            Some(&regions) => regions,
            None => self.summary_of_masks(group, &shape),
        };
        self.summaries.insert(masks, (cells, changes));
        Summary { shape, cells, changes, magnitudes }
    }

    pub(super) fn vector_of(&mut self, dtype: DType, name: String, count: Dim) -> Region {
        let place = self.memory.temporary(name, &TensorType::new(dtype, Shape(vec![count])), BufferKind::Scratch);
        self.memory.whole(place.buffer)
    }

    fn summary_of_masks(&mut self, group: &Group, shape: &Shape) -> (Region, Option<Region>) {
        let (masks, keys) = (&self.graph[group.root].inputs[3..], &shape[3]);
        let (strips, width) = (&shape[0] * shape[2].ceil_div(CELL_QUERIES), vector_width(keys, 8));
        let cells =
            self.vector_of(DType::F32, format!("{} summary", masks[0]), &strips * (keys.ceil_div(CELL_KEYS) + 1) * 2);
        let words = &shape[0] * &shape[2] * keys.ceil_div(CELL_KEYS) * (CELL_KEYS / u32::BITS as usize);
        let changes =
            words.less_than(MOST_WORDS + 1).then(|| self.vector_of(DType::U32, format!("{} changes", masks[0]), words));
        let mut at = Index::coordinates(&["head", "none", "line"], shape);
        at.push(Index::vector("vector", keys, width));

        let mut kernel = self.kernel(&[]);
        let mut fused = kernel.fused(width);
        let vectors = masks.iter().map(|&mask| fused.value(mask, &at, &[])).collect();
        let config = SummaryConfig {
            bias: fused.into_operand(&COORDINATES, vectors),
            queries: shape[2].clone(),
            keys: keys.clone(),
            width,
            replaces: masks.len() > 1,
            summary: kernel.write(cells, DType::F32),
            has_bits: changes.is_some(),
            changes: changes.map_or(Pointer::null(DType::U32), |region| kernel.write(region, DType::U32)),
        };
        let geometry = Geometry::row(strips, THREADS, THREADS * size_of::<f32>());
        let step = kernel.finish("attention/summary.cu", config, geometry, Cost::default());
        self.push(group, vec![Step { name: format!("summary of a mask {shape}"), ..step }]);
        (cells, changes)
    }
}
