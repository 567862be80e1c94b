//! The keys and values of `attention/simt.cu`, which may be [caches that it appends to](crate::fuse::caches).

use ketch_ir::{DType, Op, Reduce, Value};

use super::COORDINATES;
use crate::emit::{Aliased, ChunkAddress, Functor, Fused, KernelBuilder, Nested, identity, kernel_config};
use crate::fuse::caches::{Cache, STEP_AXIS};
use crate::index::{Index, Within};
use crate::weights::chunk_of;

const LINE_BYTES: usize = 128;
/// The share of L2 that the past may be brought into ahead. The rest is for the present, and the next kernel's weights.
const L2_FOR_PAST: f64 = 1.0 / 3.0;

kernel_config! {
    /// One of the two, for `attention/kv_cache.cuh`.
    pub struct CacheConfig {
        new: Option<Functor>,
        present: Option<Functor>,
        /// For asking L2 ahead. There are no lines if the past does not lie in memory as whole chunks.
        past: Option<ChunkAddress>,
        lines_in_row: usize,
    }
}

kernel_config! {
    /// For `attention/kv_cache.cuh`, which explains the names.
    pub struct KeysConfig {
        key: Functor,
        value: Functor,
        appends: bool,
        place: Option<Functor>,
        is_in_place: Aliased,
        most_prefetched_rows: usize,
        key_cache: Nested<CacheConfig>,
        value_cache: Nested<CacheConfig>,
    }
}

/// The rows that a kernel reads, in vectors of `width`.
pub struct Rows<'a> {
    /// The coordinates of one, from [`COORDINATES`].
    pub row: &'a [Index],
    pub width: usize,
}

impl Rows<'_> {
    pub fn config(&self, kernel: &mut KernelBuilder<'_, '_>, attention: Value) -> KeysConfig {
        let (graph, settings) = (kernel.memory.graph, kernel.memory.settings);
        let (operands, caches) = (&graph[attention].inputs[1..3], kernel.memory.fusion.caches.of(attention));
        let [(key, key_cache), (value, value_cache)] = [0, 1].map(|side| match caches {
            Some(caches) => self.cache(kernel, caches[side]),
            None => {
                let at = self.at(kernel, operands[side], self.width);
                let absent = CacheConfig { new: None, present: None, past: None, lines_in_row: 0 };
                (kernel.fused(self.width).into_value(&COORDINATES, operands[side], &at), absent)
            }
        });
        let presents =
            caches.iter().flatten().map(|cache| cache.present).filter(|&present| is_scatter(kernel, present));
        let presents: Vec<_> = presents.collect();
        let pairs: Option<Vec<_>> = presents.iter().map(|&present| kernel.memory.allow_in_place(present)).collect();
        let (dtype, shape) = (graph.dtype(operands[0]), graph.shape(operands[0]));
        let step_bytes =
            LINE_BYTES * (key_cache.lines_in_row + value_cache.lines_in_row) * (&shape[0] * &shape[1]).hint() as usize;
        KeysConfig {
            key,
            value,
            appends: caches.is_some(),
            place: caches.map(|caches| self.place(kernel, caches[0].present)),
            is_in_place: Aliased(
                pairs.iter().flatten().map(|pair| pair.map(|buffer| kernel.pointer(buffer, dtype))).collect(),
            ),
            most_prefetched_rows: ((L2_FOR_PAST * settings.gpu.size.l2_bytes as f64) as usize)
                .checked_div(step_bytes)
                .unwrap_or(0),
            key_cache: Nested(key_cache),
            value_cache: Nested(value_cache),
        }
    }

    fn at(&self, kernel: &KernelBuilder<'_, '_>, value: Value, width: usize) -> Vec<Index> {
        [self.row, &[Index::vector("vector", &kernel.memory.graph.shape(value)[3], width)]].concat()
    }

    /// The functor for its past, and all else.
    fn cache(&self, kernel: &mut KernelBuilder<'_, '_>, Cache { present, operand }: Cache) -> (Functor, CacheConfig) {
        let graph = kernel.memory.graph;
        let (past, step, dtype) = (graph[present].inputs[0], graph[present].inputs[1], graph.dtype(present));
        let (at, chunk_at) = (self.at(kernel, present, self.width), self.at(kernel, present, chunk_of(dtype)));
        let is_past = Within::unless_sure(&at[STEP_AXIS], &graph.shape(past)[STEP_AXIS]);
        let both = |mut fused: Fused<'_, '_, '_>, element| {
            let held = fused.assume(present, &at, element);
            let seen = fused.value(operand, &at, &[]);
            fused.into_operand(&COORDINATES, vec![seen, held])
        };

        let mut fused = kernel.fused(self.width);
        let element = fused.value_or(past, &at, is_past.as_slice(), &identity(Reduce::Sum, dtype));
        let of_past = both(fused, element);
        let mut fused = kernel.fused(self.width);
        let element = fused.value(step, &in_step(&at), &[]);
        let new = both(fused, element);

        let row_bytes = graph.shape(present)[3].pin() as usize * dtype.bytes();
        let pieces =
            kernel.chunks(past, &chunk_at, is_past.as_slice(), dtype).filter(|_| row_bytes.is_multiple_of(LINE_BYTES));
        let location = kernel.memory.locate(present, &at);
        let config = CacheConfig {
            new: Some(new),
            present: location.map(|location| kernel.fused(self.width).into_storing(&COORDINATES, &location)),
            lines_in_row: if pieces.is_some() { row_bytes / LINE_BYTES } else { 0 },
            past: pieces.map(|pieces| kernel.chunk_address(&COORDINATES, &pieces)),
        };
        (of_past, config)
    }

    /// Gives the row of a head that the step goes to.
    fn place(&self, kernel: &mut KernelBuilder<'_, '_>, present: Value) -> Functor {
        let graph = kernel.memory.graph;
        let (node, mut fused) = (&graph[present], kernel.fused(1));
        let row = match &node.op {
            Op::Scatter(sources, _) => {
                let (at, step) = (in_step(&[self.row, &[0.into()]].concat()), graph.shape(node.inputs[1]));
                fused.gathered(present, sources, &node.inputs[2..], step, &at, &[]).swap_remove(STEP_AXIS)
            }
            _ => (&graph.shape(node.inputs[0])[STEP_AXIS]).into(),
        };
        let row = fused.position(row, DType::I64);
        fused.into_operand(&COORDINATES[..1], vec![row])
    }
}

fn is_scatter(kernel: &KernelBuilder<'_, '_>, value: Value) -> bool {
    matches!(kernel.memory.graph[value].op, Op::Scatter(..))
}

/// Coordinates in a cache as those in its one new step.
fn in_step(at: &[Index]) -> Vec<Index> {
    [&at[..STEP_AXIS], &[0.into()], &at[STEP_AXIS + 1..]].concat()
}
