//! Norms whose groups are too large for one block each, which run the three kernels in `large_norm`.

use ketch_ir::{DType, Dim, Shape, Tensor, TensorType};

use super::{Codegen, spread, vector_width};
use crate::emit::{Functor, Geometry, Pointer, kernel_config};
use crate::fuse::Group;
use crate::fuse::layout::axis_order;
use crate::index::Index;
use crate::plan::{BufferKind, Cost, Step};

const COORDINATES: [&str; 3] = ["image", "pixel", "vector"];
const THREADS: usize = 256;
/// The most threads along the channels.
const MOST_ACROSS: usize = 32;
/// The vectors that a thread has in flight.
const AT_ONCE: usize = 4;
/// A thread sums at most so many elements from one origin, which bounds what cancellation can cost.
const MOST_TURNS: usize = 32;
/// One block keeps about this many elements in registers. With more, it reads them three times.
const MOST_HELD: i64 = 1 << 14;
/// A group of this many elements is worth three launches if it is spread thinly over a tensor of that many.
const LEAST_SPREAD: (i64, i64) = (1 << 11, 1 << 20);

kernel_config! {
    /// For `large_norm/moments.cuh`, which explains the names.
    #[derive(Clone)]
    struct NormConfig {
        pixels: Dim,
        channels: usize,
        group: usize,
        chunk_pixels: usize,
        center: bool,
    }
}

kernel_config! {
    /// For `large_norm/walk.cuh`.
    struct WalkConfig {
        norm: NormConfig,
        width: usize,
        across: usize,
        term: Functor,
    }
}

kernel_config! {
    /// For `large_norm/partial.cu`.
    struct PartialConfig {
        walk: WalkConfig,
        at_once: usize,
        partials: Pointer,
    }
}

kernel_config! {
    /// For `large_norm/statistics.cu`.
    struct StatisticsConfig {
        norm: NormConfig,
        epsilon: Tensor,
        partials: Pointer,
        statistics: Pointer,
    }
}

kernel_config! {
    /// For `large_norm/rescale.cu`.
    struct RescaleConfig {
        walk: WalkConfig,
        statistics: Pointer,
        result: Functor,
    }
}

/// Whether groups of `terms` elements, in a tensor of `count`, are large. They are spread if others lie between their parts.
fn is_large(terms: i64, count: i64, is_spread: bool) -> bool {
    terms > MOST_HELD || (is_spread && terms >= LEAST_SPREAD.0 && count >= LEAST_SPREAD.1)
}

/// A tensor in the order of its memory, as `large_norm/moments.cuh` sees it.
pub(super) struct Images {
    count: Dim,
    pixels: Dim,
    channels: usize,
    group: usize,
    width: usize,
    /// The coordinates of a vector, from [`COORDINATES`].
    at: Vec<Index>,
}

impl Images {
    /// If the groups are large, and the axes come as kept ones, reduced ones, and perhaps both kinds once more.
    pub(super) fn of(shape: &Shape, inner: usize, axes: &[usize]) -> Option<Self> {
        let mut order = axis_order(shape.len(), inner).into_iter().filter(|&axis| shape[axis] != 1).peekable();
        let [images, pixels, groups, members] = [false, true, false, true].map(|is_reduced| {
            std::iter::from_fn(|| order.next_if(|axis| axes.contains(axis) == is_reduced)).collect::<Vec<_>>()
        });
        let size = |axes: &[usize]| axes.iter().map(|&axis| &shape[axis]).product::<Dim>();
        if order.next().is_some() || !is_large(size(axes).hint(), shape.count().hint(), !groups.is_empty()) {
            return None;
        }
        let (count, all_pixels, mut at) = (size(&images), size(&pixels), vec![Index::from(0); shape.len()]);
        spread(&Index::coordinate("image", &count), &images, shape, &mut at);
        if groups.is_empty() {
            // A group is one run of memory, so each vector of it serves as a pixel.
            let width = vector_width(&all_pixels, 8);
            spread(&Index::vector("pixel", &all_pixels, width), &pixels, shape, &mut at);
            return Some(Self { count, pixels: all_pixels.floor_div(width), channels: width, group: width, width, at });
        }
        let channel_axes = [groups.as_slice(), &members].concat();
        let (channels, group) = (size(&channel_axes).as_fixed()? as usize, size(&members).as_fixed()? as usize);
        let width = vector_width(&channels.into(), 8);
        spread(&Index::coordinate("pixel", &all_pixels), &pixels, shape, &mut at);
        spread(&Index::vector("vector", &channels.into(), width), &channel_axes, shape, &mut at);
        Some(Self { count, pixels: all_pixels, channels, group, width, at })
    }

    fn across(&self) -> usize {
        (self.channels / self.width).next_power_of_two().min(MOST_ACROSS)
    }

    /// The chunks in an image, if each thread has so many pixels of one.
    fn chunks(&self, turns: usize) -> Dim {
        self.pixels.ceil_div(THREADS / self.across() * turns)
    }

    fn blocks(&self, turns: usize) -> Dim {
        &self.count * self.chunks(turns) * (self.channels / self.width).div_ceil(self.across())
    }
}

impl Codegen<'_> {
    /// Adds the first two steps, and gives the last.
    pub(super) fn large_norm(&mut self, group: &Group, images: &Images, center: bool, epsilon: Tensor) -> Step {
        let (node, settings) = (&self.graph[group.root], self.memory.settings);
        let (x, shape, &Images { channels, width, ref at, .. }) = (node.inputs[0], &node.ty.shape, images);
        // Enough blocks to fill the GPU, and otherwise as few partial results as there can be.
        let spare = images.blocks(1).hint() as usize / (4 * settings.multiprocessors());
        let (across, turns) = (images.across(), 1 << spare.clamp(AT_ONCE, MOST_TURNS).ilog2());
        let norm = |turns: usize| NormConfig {
            pixels: images.pixels.clone(),
            channels,
            group: images.group,
            chunk_pixels: THREADS / across * turns,
            center,
        };
        let [partials, statistics] =
            [("partials", images.chunks(turns)), ("statistics", 1.into())].map(|(name, rows)| {
                let ty = TensorType::new(DType::F32, Shape(vec![images.count.clone(), rows, (2 * channels).into()]));
                let place = self.memory.temporary(format!("{} {name}", group.root), &ty, BufferKind::Scratch);
                self.memory.whole(place.buffer)
            });
        let cost = |per_element: f64| Cost { operations: per_element * shape.count().hint() as f64, ..Cost::default() };
        let moments_bytes = |count: usize| THREADS * (1 + 2 * count) * size_of::<f32>();

        let mut kernel = self.kernel(&[]);
        let term = kernel.fused(width).into_value(&COORDINATES, x, at);
        let walk = WalkConfig { norm: norm(turns), width, across, term };
        let config = PartialConfig { walk, at_once: AT_ONCE, partials: kernel.write(partials, DType::F32) };
        let geometry = Geometry::row(images.blocks(turns), THREADS, moments_bytes(width));
        let step = kernel.finish("large_norm/partial.cu", config, geometry, cost(3.0));
        self.push(group, vec![Step { name: format!("norm's partial moments {shape}"), ..step }]);

        let mut kernel = self.kernel(&[]);
        let config = StatisticsConfig {
            norm: norm(turns),
            epsilon,
            partials: kernel.read(partials, DType::F32),
            statistics: kernel.write(statistics, DType::F32),
        };
        let geometry = Geometry::row(&images.count * (channels / images.group), THREADS, moments_bytes(1));
        let step = kernel.finish("large_norm/statistics.cu", config, geometry, Cost::default());
        self.push(group, vec![Step { name: format!("norm's statistics {shape}"), ..step }]);

        let mut kernel = self.kernel(&[]);
        let term = kernel.fused(width).into_value(&COORDINATES, x, at);
        let config = RescaleConfig {
            walk: WalkConfig { norm: norm(AT_ONCE), width, across, term },
            statistics: kernel.read(statistics, DType::F32),
            result: kernel.fused(width).into_result(&COORDINATES, group, at.clone()),
        };
        let geometry = Geometry::row(images.blocks(AT_ONCE), THREADS, 0);
        Step {
            name: format!("norm's rescaling {shape}"),
            ..kernel.finish("large_norm/rescale.cu", config, geometry, cost(2.0))
        }
    }
}
