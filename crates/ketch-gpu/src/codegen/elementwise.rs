//! The kernel that stores a value with no anchor.

use ketch_ir::{Dim, Op, Shape, TensorType, Value};

use super::{Codegen, spread, vector_width};
use crate::emit::{Expr, Functor, Fused, Geometry, kernel_config};
use crate::fuse::Group;
use crate::fuse::layout::axis_order;
use crate::index::Index;
use crate::memory::{Location, MemoryMap, Place};
use crate::plan::{Cost, Step};
use crate::settings::Settings;

/// The vectors of a transpose that neighbouring threads write together, so that they fill whole sectors of memory.
const SIDE_BY_SIDE: usize = 4;

kernel_config! {
    /// For `elementwise.cu`.
    struct ElementwiseConfig {
        vectors: Dim,
        /// Computes and stores one vector.
        stores: Functor,
    }
}

/// Where elements go.
#[derive(Clone, Copy)]
pub(super) enum Target<'a> {
    /// Where a stored value's readers expect it.
    Own(Value),
    Place(&'a Place),
}

impl Target<'_> {
    fn inner_axis(self, memory: &MemoryMap<'_>) -> usize {
        match self {
            Self::Own(value) => memory.inner_axis(value),
            Self::Place(place) => place.inner,
        }
    }

    /// Where the element at `at` goes.
    pub(super) fn locate(self, memory: &MemoryMap<'_>, at: &[Index]) -> Option<Location> {
        match self {
            Self::Own(value) => memory.locate(value, at),
            Self::Place(place) => Some(memory.locate_in(place, at)),
        }
    }
}

/// The positions that the kernel visits.
pub(super) struct Walk<'a> {
    pub shape: &'a Shape,
    /// The axis along which what it writes is neighbours in memory.
    pub inner: usize,
    /// The same for most of what it reads.
    pub read_axis: usize,
    /// Whether each position reads from a place that the data chooses, as in GridSample.
    pub samples: bool,
}

impl<'a> Walk<'a> {
    /// One that reads and writes along the same axis.
    pub fn along(shape: &'a Shape, inner: usize) -> Self {
        Self { shape, inner, read_axis: inner, samples: false }
    }
}

/// A walk, cut into the vectors that the coordinate `vector` counts.
pub(super) struct Vectors {
    /// The coordinates of a vector's elements.
    pub at: Vec<Index>,
    pub width: usize,
    pub count: Dim,
    /// The size of block that suits so many.
    pub threads: usize,
}

impl Vectors {
    pub(super) fn new(&Walk { shape, inner, read_axis, samples }: &Walk<'_>, settings: &Settings) -> Self {
        let (count, order) = (shape.count(), axis_order(shape.len(), inner));
        // A small tensor is done soonest when it is spread over many threads.
        let is_large = count.hint() as usize >= 2048 * settings.multiprocessors();
        let (most, threads) = if is_large { (8, 256) } else { (4, 128) };
        let width = match order.last().map(|&inner| vector_width(&shape[inner], most)) {
            Some(width @ 2..) => width,
            // The channels of a sample lie together, so that fewer in each thread let neighbours share their lines of L1.
            _ => vector_width(&count, if samples { 2 } else { 4 }),
        };
        let mut at = vec![Index::from(0); shape.len()];
        let fits_a_warp = shape.get(read_axis).is_some_and(|size| size.hint() >= 16);
        let transposes = |&inner: &usize| {
            fits_a_warp && inner != read_axis && width >= 4 && vector_width(&shape[inner], width) == width
        };
        match order.last().copied().filter(transposes) {
            // A transpose: a warp reads neighbouring elements, and each of its threads writes a whole vector.
            Some(inner) => {
                let walk: Vec<_> = order.iter().copied().filter(|&axis| axis != read_axis).chain([read_axis]).collect();
                let vectors = shape.with(inner, shape[inner].floor_div(width));
                let side_by_side = vector_width(&vectors[inner], SIDE_BY_SIDE);
                let (vector, runs) = (
                    Index::coordinate("vector", &vectors.count()),
                    vectors.with(inner, vectors[inner].floor_div(side_by_side)),
                );
                spread(&vector.quotient(&side_by_side.into()), &walk, &runs, &mut at);
                at[inner] = (at[inner].clone() * side_by_side + vector.remainder(&side_by_side.into())) * width
                    + Index::element(width);
            }
            None => spread(&Index::vector("vector", &count, width), &order, shape, &mut at),
        }
        Self { at, width, count: count.floor_div(width), threads }
    }
}

impl Codegen<'_> {
    /// Computes a stored value.
    pub(super) fn elementwise(&mut self, value: Value) -> Step {
        let (ty, read_axis) = (&self.graph[value].ty, self.memory.natural_axis(value));
        self.store_each("elementwise", ty, read_axis, &[], Target::Own(value), &|fused, at| {
            fused.compute(value, at, &[])
        })
    }

    /// Takes an end of a range, which another kernel has found, through its epilogue. That gives a scale and a zero point.
    pub(super) fn range_end(&mut self, group: &Group) -> Step {
        let axis = self.memory.natural_axis(group.root);
        let walk = Walk::along(self.graph.shape(group.root), axis);
        self.each_vector("scale of a range", walk, &[], &|fused, at| {
            let end = fused.compute(group.root, at, &[]);
            fused.store_group(group, at, vec![end]);
        })
    }

    /// Copies any value, which is read from `from` if that is given.
    pub(super) fn copy(&mut self, value: Value, from: Option<&Place>, to: Target<'_>) -> Step {
        let copies: Vec<_> = from.map(|place| (value, place.clone())).into_iter().collect();
        let verb = if matches!(to, Target::Place(_)) { "materialize" } else { "copy" };
        let read_axis = from.map_or(self.memory.inner_axis(value), |place| place.inner);
        self.store_each(verb, &self.graph[value].ty, read_axis, &copies, to, &|fused, at| fused.value(value, at, &[]))
    }

    /// Stores what `element` gives for each position of a tensor.
    pub(super) fn store_each(
        &mut self,
        verb: &str,
        ty: &TensorType,
        read_axis: usize,
        copies: &[(Value, Place)],
        to: Target<'_>,
        element: &dyn Fn(&mut Fused<'_, '_, '_>, &[Index]) -> Expr,
    ) -> Step {
        let samples = matches!(to, Target::Own(value) if self.samples(value));
        let walk = Walk { shape: &ty.shape, inner: to.inner_axis(&self.memory), read_axis, samples };
        self.each_vector(verb, walk, copies, &|fused, at| {
            let element = element(fused, at);
            if let Some(target) = to.locate(fused.memory(), at) {
                fused.store(&target, element);
            }
        })
    }

    /// Whether a value is computed from a gather with several indices.
    fn samples(&self, value: Value) -> bool {
        let inlined = self.memory.fusion.operands(self.graph, &Group { root: value, epilogue: Vec::new() }).0;
        let mut nodes = inlined.into_iter().chain([value]).map(|value| &self.graph[value]);
        nodes.any(|node| matches!(node.op, Op::Gather(_)) && node.inputs.len() > 2)
    }

    /// Has `store` write the work for one vector of positions.
    pub(super) fn each_vector(
        &mut self,
        verb: &str,
        walk: Walk<'_>,
        copies: &[(Value, Place)],
        store: &dyn Fn(&mut Fused<'_, '_, '_>, &[Index]),
    ) -> Step {
        let vectors = Vectors::new(&walk, &self.memory.settings);
        Step { name: format!("{verb} {}", walk.shape), ..self.each_of(vectors, copies, store) }
    }

    /// The same, for a walk that is cut into vectors already.
    pub(super) fn each_of(
        &mut self,
        Vectors { at, width, count, threads }: Vectors,
        copies: &[(Value, Place)],
        store: &dyn Fn(&mut Fused<'_, '_, '_>, &[Index]),
    ) -> Step {
        let geometry = Geometry::row(count.ceil_div(threads), threads, 0);
        let mut kernel = self.kernel(copies);
        let mut stores = kernel.fused(width);
        store(&mut stores, &at);
        let config = ElementwiseConfig { vectors: count, stores: stores.into_stores(&["vector"]) };
        kernel.finish("elementwise.cu", config, geometry, Cost::default())
    }
}
