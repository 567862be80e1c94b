//! Sorting and top-k, which run `sort/runs.cu` once, and then `sort/merge.cu` until the runs are one.

use ketch_ir::{DType, Dim, Shape, TensorType};

use super::{Codegen, lane_coordinates, planned};
use crate::emit::{Functor, Geometry, KernelBuilder, Pointer, Type, kernel_config};
use crate::fuse::Group;
use crate::index::Index;
use crate::plan::{BufferKind, Cost, Region, Step};

/// A row of up to twice this is sorted by one block. A longer one is cut into runs of this length.
const SPAN: usize = 512;
const THREADS: usize = 128;
/// A wide merge saves launches, but searches more. It is as wide as this many threads for each
/// multiprocessor allow.
const WIDE_MERGE_THREADS: usize = 768;
const SMALL_FAN: usize = 4;

kernel_config! {
    /// For `sort/entries.cuh`, which explains the names.
    struct EntriesConfig {
        number: Type,
        rows: Dim,
        length: Dim,
        runs: Dim,
        span: usize,
        kept: Dim,
        keys: Pointer,
        positions: Pointer,
        last: bool,
        result: Option<Functor>,
    }
}

kernel_config! {
    /// For `sort/runs.cu`.
    struct RunsConfig {
        term: Functor,
        descending: bool,
        entries: EntriesConfig,
    }
}

kernel_config! {
    /// For `sort/merge.cu`.
    struct MergeConfig {
        entries: EntriesConfig,
        fan: usize,
        /// What the launch before has left.
        old_keys: Pointer,
        old_positions: Pointer,
        old_kept: Dim,
    }
}

/// What all of one sort's launches share.
struct Sort<'a> {
    group: &'a Group,
    axis: usize,
    rows: Dim,
    length: Dim,
    /// The positions wanted from each row.
    wanted: Dim,
    /// The types of an entry's key and position.
    dtypes: [DType; 2],
}

/// What one launch leaves for the next.
struct Runs {
    /// The elements that each covers.
    span: usize,
    /// How many there are in a row.
    count: Dim,
    /// The entries that each keeps.
    kept: Dim,
    /// The keys and the positions, unless there is one run, which is the result.
    regions: Option<[Region; 2]>,
}

impl Codegen<'_> {
    pub(super) fn sort(&mut self, group: &Group, axis: usize, descending: bool) -> Step {
        let node = &self.graph[group.root];
        let operand = &self.graph[node.inputs[0]].ty;
        let unsigned = |is_wide: bool| if is_wide { DType::U64 } else { DType::U32 };
        let sort = Sort {
            group,
            axis,
            rows: operand.shape.with(axis, 1).count(),
            length: operand.shape[axis].clone(),
            wanted: node.ty.shape[axis].clone(),
            dtypes: [unsigned(operand.dtype.bytes() == 8), unsigned(self.memory.needs_wide_offsets())],
        };
        let length = planned(&sort.length);
        let span = if length <= 2 * SPAN { length.next_power_of_two() } else { SPAN };
        let mut runs = self.runs(&sort, span);
        let mut step = self.sort_runs(&sort, descending, &runs);
        while let Some(regions) = runs.regions {
            self.push(group, vec![step]);
            let settings = self.memory.settings;
            let entries = (&sort.rows * &runs.count * &runs.kept).hint() as usize;
            let widest = (runs.count.hint() as usize).next_power_of_two().min(settings.gpu.lanes);
            let affordable = (WIDE_MERGE_THREADS * settings.multiprocessors() / entries.max(1)).max(SMALL_FAN);
            let merged = self.runs(&sort, runs.span * widest.min(1 << affordable.ilog2()));
            step = self.merge_runs(&sort, (&runs, regions), &merged);
            runs = merged;
        }
        step
    }

    fn runs(&mut self, sort: &Sort<'_>, span: usize) -> Runs {
        if sort.length.less_than(span + 1) {
            return Runs { span, count: 1.into(), kept: sort.wanted.clone(), regions: None };
        }
        let (count, kept) = (sort.length.ceil_div(span), sort.wanted.lesser(span));
        let shape = Shape(vec![sort.rows.clone(), count.clone(), kept.clone()]);
        let regions = [("keys", sort.dtypes[0]), ("positions", sort.dtypes[1])].map(|(name, dtype)| {
            let (name, ty) = (format!("{} {name}", sort.group.root), TensorType::new(dtype, shape.clone()));
            let place = self.memory.temporary(name, &ty, BufferKind::Scratch);
            self.memory.whole(place.buffer)
        });
        Runs { span, count, kept, regions: Some(regions) }
    }

    fn sort_runs(&mut self, sort: &Sort<'_>, descending: bool, made: &Runs) -> Step {
        let x = self.graph[sort.group.root].inputs[0];
        let ty = &self.graph[x].ty;
        let at =
            lane_coordinates(&ty.shape, self.memory.inner_axis(x), sort.axis, Index::coordinate("item", &sort.length));
        let mut kernel = self.kernel(&[]);
        let term = kernel.fused(1).into_value(&["row", "item"], x, &at);
        let config = RunsConfig { term, descending, entries: sort.config(&mut kernel, made, made) };
        let threads = THREADS.max(made.span);
        let blocks = (&sort.rows * &made.count).ceil_div(threads / made.span);
        let entry_bytes = 2 * sort.dtypes[0].bytes().max(sort.dtypes[1].bytes());
        let geometry = Geometry::row(blocks, threads, 2 * threads * entry_bytes);
        let exchanges = made.span.ilog2() * (made.span.ilog2() + 1) / 2;
        let cost = Cost { operations: f64::from(exchanges) * ty.shape.count().hint() as f64 / 2.0, ..Cost::default() };
        let name = format!("sort {} over {} (runs of {})", ty.shape, sort.axis, made.span);
        Step { name, ..kernel.finish("sort/runs.cu", config, geometry, cost) }
    }

    fn merge_runs(&mut self, sort: &Sort<'_>, (old, regions): (&Runs, [Region; 2]), made: &Runs) -> Step {
        let (fan, entries) = (made.span / old.span, &sort.rows * &old.count * &old.kept);
        let mut kernel = self.kernel(&[]);
        let config = MergeConfig {
            entries: sort.config(&mut kernel, old, made),
            fan,
            old_keys: kernel.read(regions[0], sort.dtypes[0]),
            old_positions: kernel.read(regions[1], sort.dtypes[1]),
            old_kept: old.kept.clone(),
        };
        let geometry = Geometry::row(entries.ceil_div(THREADS / fan), THREADS, 0);
        let operations = entries.hint() as f64 * fan as f64 * (old.kept.hint() as f64).log2();
        let step = kernel.finish("sort/merge.cu", config, geometry, Cost { operations, ..Cost::default() });
        Step { name: format!("merge {} runs of {} by {fan}", old.count, old.kept), ..step }
    }
}

impl Sort<'_> {
    /// What both kernels need, for a launch whose threads work on the runs `given` and keep entries of those `made`.
    fn config(&self, kernel: &mut KernelBuilder<'_, '_>, given: &Runs, made: &Runs) -> EntriesConfig {
        let graph = kernel.memory.graph;
        let (node, last) = (&graph[self.group.root], made.regions.is_none());
        let [keys, positions] = [0, 1].map(|part| match made.regions {
            Some(regions) => kernel.write(regions[part], self.dtypes[part]),
            None => Pointer::null(self.dtypes[part]),
        });
        let result = last.then(|| {
            let (inner, rank) = (kernel.memory.inner_axis(node.inputs[0]), Index::coordinate("rank", &self.wanted));
            let at = lane_coordinates(&node.ty.shape, inner, self.axis, rank);
            kernel.fused(1).into_result(&["row", "rank"], self.group, at)
        });
        EntriesConfig {
            number: Type::Computed(graph.dtype(node.inputs[0])),
            rows: self.rows.clone(),
            length: self.length.clone(),
            runs: given.count.clone(),
            span: given.span,
            kept: made.kept.clone(),
            keys,
            positions,
            last,
            result,
        }
    }
}
