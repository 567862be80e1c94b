//! A convolution as a batch of GEMMs, one for each patch of its results, whose A is a halo. `gemm/halo.cuh` explains the terms.

use ketch_cpu::fold;
use ketch_ir::{DType, Dim, Op, Shape, Tensor, TensorType};

use super::Gemm;
use crate::codegen::planned;
use crate::cost::halo::{HaloSizes, Sliding, best_patch, conflicts};
use crate::emit::{Mapping, kernel_config};
use crate::index::{Index, Within};
use crate::weights::{BAND, K_TILE_ROW_BYTES, WeightMatrix, chunk_of};

/// The tiles' M, and the chunks of channels in a stage.
const ROWS: [usize; 6] = [16, 32, 64, 128, 256, 512];
const CHUNKS: [usize; 4] = [1, 2, 4, 8];
/// A stage's loop is unrolled.
const MOST_FRAGMENTS: usize = 80;
/// A halo is worth trying if its positions are each read this many times.
const LEAST_REUSE: f64 = 1.4;
/// The elements whose loads a thread has in flight when it computes a halo.
const COMPUTED_LOADS: usize = 32;

kernel_config! {
    /// For `halo.cuh`.
    pub struct HaloConfig {
        positions: usize,
        pitch: usize,
        taps: usize,
        chunks: usize,
        tap_chunks: usize,
        computed_at_once: usize,
        of_row: Mapping,
        of_tap: Mapping,
    }
}

/// The images, and then the spatial axes.
#[derive(Clone)]
struct Axis {
    sliding: Sliding,
    /// The sizes of the image and of the result, and the padding in front.
    size: Dim,
    results: Dim,
    before: Dim,
    patch: usize,
    /// Positions that are equal modulo this lie together in the halo, so that neighbouring results read neighbours.
    phases: usize,
}

impl Axis {
    fn phase_length(&self) -> usize {
        self.sliding.extent(self.patch).div_ceil(self.phases)
    }

    /// Where the position lies that is so far from the halo's start.
    fn place(&self, distance: &Index) -> Index {
        let phases = Dim::from(self.phases);
        distance.remainder(&phases) * self.phase_length() + distance.quotient(&phases)
    }

    /// That, the other way round.
    fn distance(&self, place: &Index) -> Index {
        let length = Dim::from(self.phase_length());
        place.remainder(&length) * self.phases + place.quotient(&length)
    }
}

/// One way to cut a convolution into patches, and its channels into stages.
#[derive(Clone)]
pub struct Halo {
    axes: Vec<Axis>,
    pub sizes: HaloSizes,
    /// The sets of columns that have weights and channels of their own: groups, or bands of small groups.
    matrices: usize,
    /// For each of those.
    columns: usize,
    channels: usize,
    stages: usize,
    /// The elements of a chunk.
    chunk: usize,
    /// As `[matrices * columns, stages, K of a stage]`.
    pub weights: Tensor,
}

impl<'g> Gemm<'g> {
    /// The same convolution with each halo that is worth a look, if its weights are constant.
    pub(super) fn with_halos(&self, element: DType) -> Vec<Self> {
        let (Op::Conv { window, groups }, Some(weights)) = (&self.graph[self.value].op, self.weights()) else {
            return Vec::new();
        };
        let (image, result) = (self.graph.shape(self.a), self.graph.shape(self.value));
        let axis = |own: usize, taps, stride, dilation, before: Dim| Axis {
            sliding: Sliding { results: planned_size(&result[own], own), taps, stride, dilation },
            size: image[own].clone(),
            results: result[own].clone(),
            before,
            patch: 1,
            phases: if own + 1 == result.len() { stride } else { 1 },
        };
        let spatial = (0..window.size.len()).map(|at| {
            axis(at + 2, window.size[at], window.strides[at], window.dilations[at], window.before[at].clone())
        });
        let mut axes: Vec<_> = [axis(0, 1, 1, 1, 0.into())].into_iter().chain(spatial).collect();
        let (taps, chunk) = (window.size.iter().product::<usize>(), chunk_of(element));
        let (columns, channels) = (weights.shape()[0] / groups, weights.shape()[1]);
        let shares_bands = element.bytes() == 2
            && columns == channels
            && [8, 16].contains(&channels)
            && (groups * columns).is_multiple_of(BAND);
        let together = if shares_bands { BAND / columns } else { 1 };
        let all_chunks = channels.div_ceil(chunk);
        // One chunk at a time fetches half of each sector, and a last stage that is mostly empty wastes the tensor cores.
        let suits = |&chunks: &usize| match shares_bands {
            true => chunks == all_chunks,
            false => (chunks > 1 || all_chunks % 2 == 1) && 3 * all_chunks.next_multiple_of(chunks) <= 4 * all_chunks,
        };
        let stagings: Vec<_> = (CHUNKS.into_iter().filter(suits))
            .filter(|chunks| taps > 1 && taps * chunks <= 2 * MOST_FRAGMENTS)
            .filter_map(|chunks| Some((chunks, in_stages(weights, chunks * chunk, element).ok()?)))
            .collect();

        let (slidings, mut all): (Vec<_>, _) = (axes.iter().map(|axis| axis.sliding).collect(), Vec::new());
        for rows in ROWS.into_iter().filter(|_| !stagings.is_empty()) {
            let patch = best_patch(&slidings, rows);
            axes.iter_mut().zip(&patch).for_each(|(axis, &size)| axis.patch = size);
            let (m, patches) = (patch.iter().product::<usize>(), patch_counts(&axes).count());
            let positions = lengths(&axes).hints().into_iter().fold(1, usize::saturating_mul);
            if 2 * m <= rows || ((m * taps) as f64) < LEAST_REUSE * positions as f64 {
                continue;
            }
            for (tap_chunks, weights) in stagings.iter().cloned() {
                let (chunks, conflicts, patches_now) =
                    (tap_chunks * together, conflicts(&patch), patches.hint() as usize);
                let halo = Halo {
                    axes: axes.clone(),
                    sizes: HaloSizes {
                        rows,
                        patches: patches_now,
                        positions,
                        taps,
                        chunks,
                        tap_chunks,
                        conflicts,
                        instructions: 0,
                    },
                    matrices: groups / together,
                    columns: columns * together,
                    channels: channels * together,
                    stages: weights.shape()[1],
                    chunk,
                    weights,
                };
                let (batch, n, k) = (&patches * halo.matrices, halo.columns.into(), halo.k().into());
                all.push(Self { batch, m: m.into(), n, k, taps_innermost: false, halo: Some(halo), ..self.clone() });
            }
        }
        all
    }
}

/// A picture whose size varies may be small today. A batch that does is not assumed to grow.
fn planned_size(size: &Dim, axis: usize) -> usize {
    if axis == 0 { size.hint() as usize } else { planned(size) }
}

fn patch_counts(axes: &[Axis]) -> Shape {
    axes.iter().map(|axis| axis.results.ceil_div(axis.patch)).collect()
}

/// The halo's size along each axis.
fn lengths(axes: &[Axis]) -> Shape {
    axes.iter().map(|axis| axis.phase_length() * axis.phases).collect()
}

/// Weights `[columns, channels, taps...]` as [`Halo::weights`], with so many channels in a stage.
fn in_stages(weights: &Tensor, stage_channels: usize, element: DType) -> ketch_ir::Result<Tensor> {
    let (columns, channels) = (weights.shape()[0], weights.shape()[1]);
    let (taps, stages) = (weights.len() / (columns * channels), channels.div_ceil(stage_channels));
    let padded = with_zeros(&weights.reshaped(&[columns, channels, taps])?, 1, stages * stage_channels)?;
    let ty = TensorType::new(weights.dtype(), Shape::of(&[columns, stages, taps, stage_channels]));
    let ordered =
        fold(&Op::Transpose(vec![0, 1, 3, 2]), &[&padded.reshaped(&[columns, stages, stage_channels, taps])?], &ty)?;
    let k = taps * stage_channels;
    with_zeros(&ordered.reshaped(&[columns, stages, k])?, 2, k.next_multiple_of(K_TILE_ROW_BYTES / element.bytes()))
}

/// Lengthens one of three axes.
fn with_zeros(tensor: &Tensor, axis: usize, size: usize) -> ketch_ir::Result<Tensor> {
    let (dtype, more) = (tensor.dtype(), size - tensor.shape()[axis]);
    if more == 0 {
        return Ok(tensor.clone());
    }
    let with = |size: usize| TensorType::new(dtype, tensor.ty().shape.with(axis, size));
    let zeros = fold(&Op::Broadcast, &[&Tensor::zeros(dtype, &[1; 3])?], &with(more))?;
    fold(&Op::Concat(axis), &[tensor, &zeros], &with(size))
}

impl Halo {
    fn k(&self) -> usize {
        self.stages * self.weights.shape()[2]
    }

    /// The patches that have the same weights.
    pub fn patches(&self) -> Dim {
        patch_counts(&self.axes).count()
    }

    /// The channels of all stages, with their padding.
    pub fn padded_channels(&self) -> usize {
        self.stages * self.sizes.chunks * self.chunk
    }

    /// Whether each chunk is all there or all padding.
    pub fn has_whole_chunks(&self) -> bool {
        self.channels.is_multiple_of(self.chunk)
    }

    /// The matrix that one of the batch has, and its patch's first result on each axis.
    fn origin(&self, batch: &Index) -> (Index, Vec<Index>) {
        let mut at = batch.unravel(&[&[self.matrices.into()], &patch_counts(&self.axes)[..]].concat());
        (at.remove(0), at.into_iter().zip(&self.axes).map(|(number, axis)| number * axis.patch).collect())
    }

    fn in_patch(&self, row: &Index) -> Vec<Index> {
        row.unravel(&self.axes.iter().map(|axis| axis.patch).collect::<Shape>())
    }

    /// The coordinates of a result, and the conditions for there to be one, since the last patches overhang.
    pub fn result_at(&self, batch: &Index, row: &Index, column: &Index) -> (Vec<Index>, Vec<Within>) {
        let (matrix, origin) = self.origin(batch);
        let mut at: Vec<_> = origin.into_iter().zip(self.in_patch(row)).map(|(first, own)| first + own).collect();
        let inside =
            at.iter().zip(&self.axes).filter_map(|(at, axis)| Within::unless_sure(at, &axis.results)).collect();
        at.insert(1, matrix * self.columns + column.clone());
        (at, inside)
    }

    /// The coordinates of a vector of channels, from [`COORDINATES`](super::COORDINATES), where a line is a position.
    pub fn vector_at(&self, batch: &Index, width: usize) -> (Vec<Index>, Vec<Within>) {
        let ((matrix, origin), lengths) = (self.origin(batch), lengths(&self.axes));
        let places = Index::coordinate("line", &lengths.count()).unravel(&lengths);
        let on_axis = |((axis, first), place): ((&Axis, Index), Index)| {
            first * axis.sliding.stride + axis.distance(&place) - &axis.before
        };
        let mut at: Vec<_> = self.axes.iter().zip(origin).zip(places).map(on_axis).collect();
        let channel = Index::vector("vector", &self.padded_channels().into(), width);
        let within = at.iter().zip(&self.axes).map(|(at, axis)| Within::unless_sure(at, &axis.size));
        let inside = within.chain([Within::unless_sure(&channel, &self.channels.into())]).flatten().collect();
        at.insert(1, matrix * self.channels + channel);
        (at, inside)
    }

    pub fn weight_matrix(&self) -> WeightMatrix {
        let (stage, k) = (self.weights.shape()[2], self.k());
        WeightMatrix {
            batch: (self.matrices, self.columns * k),
            columns: (self.columns, k),
            k_axes: [(self.stages, stage), (stage, 1)],
        }
    }

    pub fn config(&self) -> HaloConfig {
        let HaloSizes { positions, taps, chunks, tap_chunks, .. } = self.sizes;
        let position = |distances: Vec<Index>, step: fn(&Sliding) -> usize| {
            let places = self.axes.iter().zip(distances).map(|(axis, at)| axis.place(&(at * step(&axis.sliding))));
            Index::ravel(&places.collect::<Vec<_>>(), &lengths(&self.axes))
        };
        let rows = Dim::from(self.axes.iter().map(|axis| axis.patch).product::<usize>());
        let window: Shape = self.axes.iter().map(|axis| axis.sliding.taps).collect();
        HaloConfig {
            positions,
            pitch: self.sizes.pitch(),
            taps,
            chunks,
            tap_chunks,
            computed_at_once: COMPUTED_LOADS.div_ceil(self.channels.min(self.chunk)).min(8),
            of_row: Mapping(&["row"], position(self.in_patch(&Index::coordinate("row", &rows)), |axis| axis.stride)),
            of_tap: Mapping(
                &["tap"],
                position(Index::coordinate("tap", &window.count()).unravel(&window), |axis| axis.dilation),
            ),
        }
    }
}
