//! The kernel that stores a value with no anchor.

use ketch_ir::Value;

use super::{Lowering, spread, vector_width};
use crate::emit::{Fused, Geometry, Index};
use crate::fuse::layout::axis_order;
use crate::memory::Place;
use crate::plan::{Cost, Step};

const KERNEL: &str = include_str!("../../kernels/elementwise.cu");

impl Lowering<'_> {
    /// Computes a stored value, or copies any value to `staging`.
    pub(super) fn elementwise(&mut self, value: Value, staging: Option<&Place>) -> Step {
        let ty = &self.graph[value].ty;
        let (shape, count) = (&ty.shape, ty.shape.count());
        let order = axis_order(shape.len(), staging.map_or(self.memory.inner_axis(value), |place| place.inner));
        // A small tensor is done soonest when it is spread over many threads.
        let is_large = count.hint() as usize >= 2048 * self.memory.settings.multiprocessors;
        let (most, threads) = if is_large { (8, 256) } else { (4, 128) };
        let width = match order.last().map(|&inner| vector_width(&shape[inner], most)) {
            Some(width @ 2..) => width,
            _ => vector_width(&count, 4),
        };
        let mut at = vec![Index::from(0); shape.len()];
        let read_axis = self.read_axis(value, staging.is_some());
        let transposes = |&(inner, read_axis): &(usize, usize)| {
            inner != read_axis && width >= 4 && vector_width(&shape[inner], width) == width
        };
        match order.last().copied().zip(read_axis).filter(transposes) {
            // A transpose: neighbouring threads read neighbouring elements, and each writes a whole vector.
            Some((inner, read_axis)) => {
                let walk: Vec<_> = order.iter().copied().filter(|&axis| axis != read_axis).chain([read_axis]).collect();
                let vectors = shape.with(inner, shape[inner].floor_div(width));
                spread(&Index::coordinate("vector", &vectors.count()), &walk, &vectors, &mut at);
                at[inner] = at[inner].clone() * width + Index::element(width);
            }
            None => spread(&Index::vector("vector", &count, width), &order, shape, &mut at),
        }
        let target = match staging {
            Some(place) => Some(self.memory.locate_in(place, &at)),
            None => self.memory.locate(value, &at),
        };

        let mut source = self.source(&[]);
        let mut stores = Fused::new(&mut source, width);
        let code = if staging.is_some() { stores.value(value, &at, &[]) } else { stores.compute(value, &at, &[]) };
        target.iter().for_each(|target| stores.store(target, ty.dtype, &code));
        stores.define_stores("Stores", &["vector"]);
        let vectors = count.floor_div(width);
        source.define_sizes(&[("VECTORS", &vectors)]);
        let step = source.finish(
            "elementwise",
            &[KERNEL],
            Geometry::row(vectors.ceil_div(threads), threads, 0),
            Cost::default(),
        );
        Step { name: format!("{} {shape}", if staging.is_some() { "stage" } else { "elementwise" }), ..step }
    }

    /// The axis along which most of what the kernel reads is neighbours in memory, if a warp can run along it.
    fn read_axis(&self, value: Value, is_staged: bool) -> Option<usize> {
        let axis = if is_staged { self.memory.inner_axis(value) } else { self.memory.natural_axis(value) };
        let is_long = self.graph.shape(value).get(axis).is_some_and(|size| size.hint() >= 16);
        is_long.then_some(axis)
    }
}
