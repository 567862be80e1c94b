//! KV-cache appends and other scatters that may change their data where it lies, which run `kv_append.cu`.

use ketch_ir::{Dim, Op, Shape, Value};

use super::Codegen;
use super::elementwise::{Vectors, Walk};
use crate::emit::{Aliased, Functor, Fused, Geometry, kernel_config};
use crate::fuse::Group;
use crate::index::{Index, Within};
use crate::plan::{Cost, Step};

const THREADS: usize = 256;

kernel_config! {
    /// For `kv_append.cu`.
    struct AppendConfig {
        vectors: Dim,
        /// Stores a vector of each copy.
        whole: Functor,
        changed_vectors: Dim,
        /// Stores a vector of each copy's new elements.
        changes: Functor,
        /// Whether each copy has the buffer of its original.
        is_in_place: Aliased,
        blocks: usize,
    }
}

/// Writes the work for a vector of one scatter's positions.
type Store<'a> = &'a dyn Fn(&mut Fused<'_, '_, '_>, Value, &[Index]);

impl Codegen<'_> {
    /// Sibling scatters that each replace one slice along `axis`. Every element is then a choice between old and new.
    pub(super) fn append(&mut self, group: &Group, axis: usize) -> Step {
        let graph = self.graph;
        // The new element at a position in the slice, and where it goes.
        let change = |fused: &mut Fused<'_, '_, '_>, scatter: Value, at: &[Index]| {
            let (Op::Scatter(sources, _), [_, slice, indices @ ..]) = (&graph[scatter].op, &graph[scatter].inputs[..])
            else {
                return None;
            };
            Some((
                fused.value(*slice, at, &[]),
                fused.gathered(scatter, sources, indices, graph.shape(*slice), at, &[]),
            ))
        };
        let whole: Store<'_> = &|fused, scatter, at| {
            let mut in_slice = at.to_vec();
            in_slice[axis] = 0.into();
            let Some((new, to)) = change(fused, scatter, &in_slice) else { return };
            let is_new = Within::unless_sure(&(at[axis].clone() - to[axis].clone()), &1.into());
            let old = fused.value(graph[scatter].inputs[0], at, &[]);
            let element = fused.choose(is_new.as_slice(), new, old);
            fused.store_value(scatter, at, element);
        };
        let changes: Store<'_> = &|fused, scatter, at| {
            if let Some((new, to)) = change(fused, scatter, at) {
                fused.store_value(scatter, &to, new);
            }
        };
        self.update("append to", &group.anchors(graph), whole, Some(changes))
    }

    /// Copies a scatter's data, unless the caller has given that and the result one buffer.
    pub(super) fn copy_unless_in_place(&mut self, scatter: Value) -> Step {
        let data = self.graph[scatter].inputs[0];
        let whole: Store<'_> = &|fused, scatter, at| {
            let old = fused.value(data, at, &[]);
            fused.store_value(scatter, at, old);
        };
        self.update("copy", &[scatter], whole, None)
    }

    fn update(&mut self, verb: &str, scatters: &[Value], whole: Store<'_>, changes: Option<Store<'_>>) -> Step {
        let (graph, settings) = (self.graph, self.memory.settings);
        let (shape, inner) = (graph.shape(scatters[0]), self.memory.inner_axis(scatters[0]));
        let vectors = |shape: &Shape| Vectors::new(&Walk::along(shape, inner), &settings);
        let (all, changed) = (vectors(shape), vectors(graph.shape(graph[scatters[0]].inputs[1])));
        let pairs: Vec<_> = scatters.iter().filter_map(|&scatter| self.memory.allow_in_place(scatter)).collect();
        let pairs = if pairs.len() == scatters.len() { pairs } else { Vec::new() };
        let changes = changes.filter(|_| !pairs.is_empty());
        let needed = all.count.as_fixed().map_or(usize::MAX, |count| (count as usize).div_ceil(THREADS));
        let blocks = needed.min(settings.multiprocessors());

        let mut kernel = self.kernel(&[]);
        let mut stores = |vectors: &Vectors, store: Option<Store<'_>>| {
            let mut fused = kernel.fused(vectors.width);
            for (store, &scatter) in store.into_iter().cycle().zip(scatters) {
                store(&mut fused, scatter, &vectors.at);
            }
            fused.into_stores(&["vector"])
        };
        let dtype = graph.dtype(scatters[0]);
        let config = AppendConfig {
            whole: stores(&all, Some(whole)),
            changes: stores(&changed, changes),
            is_in_place: Aliased(pairs.iter().map(|pair| pair.map(|buffer| kernel.pointer(buffer, dtype))).collect()),
            vectors: all.count,
            changed_vectors: changes.map_or(0.into(), |_| changed.count),
            blocks,
        };
        let step = kernel.finish("kv_append.cu", config, Geometry::row(blocks.into(), THREADS, 0), Cost::default());
        let siblings = if scatters.len() > 1 { format!(", {} at once", scatters.len()) } else { String::new() };
        Step { name: format!("{verb} {shape}{siblings}"), ..step }
    }
}
