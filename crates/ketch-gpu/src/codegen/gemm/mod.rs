//! Sees every kind of matrix product and convolution as a batch of GEMMs.

mod codes;
mod config;
mod few_rows;
mod halo;
mod phases;
mod pipelined;
mod raw;
pub mod row_norm;
mod simt;
mod supply;

use ketch_ir::{DType, Dim, Graph, Op, Reduce, Shape, Tensor, Value, Window};

use self::config::GemmConfig;
use self::halo::Halo;
use self::phases::Phases;
use self::raw::Raw;
use super::Codegen;
use crate::codes::Codes;
use crate::cost::gemm_tile::Method;
use crate::emit::{Functor, KernelBuilder, identity};
use crate::fuse::Group;
use crate::fuse::precision::Multiplication;
use crate::gemm_shape::GemmShape;
use crate::index::{Index, Within};
use crate::plan::Step;
use crate::weight_range::is_judged_ahead;
use crate::weights::WeightMatrix;

/// The coordinates that kernels pass to a GEMM's operands and result.
pub const COORDINATES: [&str; 3] = ["batch", "line", "vector"];

/// For each batch, `result[row, column]` is the sum over K of `a[row, k] * b[column, k]`, with `m` rows and `n` columns.
///
/// A convolution is an implicit GEMM: the batch is the group, rows are pixels, and K runs over taps and channels.
#[derive(Clone)]
pub struct Gemm<'g> {
    graph: &'g Graph,
    value: Value,
    pub a: Value,
    pub b: Value,
    pub batch: Dim,
    pub m: Dim,
    pub n: Dim,
    pub k: Dim,
    /// Whether taps, not channels, are innermost in K.
    pub taps_innermost: bool,
    /// If the batch is the phases of a transposed convolution.
    phases: Option<Phases<'g>>,
    /// If it is the patches of a convolution.
    halo: Option<Halo>,
}

/// One of a GEMM's operands.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    A,
    B,
}

impl<'g> Gemm<'g> {
    pub fn new(graph: &'g Graph, value: Value) -> Self {
        let (a, b) = (graph[value].inputs[0], graph[value].inputs[1]);
        let GemmShape { batch, m, n, k } = GemmShape::of(graph, value);
        Self { graph, value, a, b, batch, m, n, k, taps_innermost: false, phases: None, halo: None }
    }

    /// With a batch for each phase, if it is a transposed convolution that can have that.
    fn in_phases(self) -> Self {
        let Some(phases) = Phases::of(self.graph, self.value) else { return self };
        let batch = phases.count();
        let m = &self.graph.shape(self.value)[0] * phases.sizes.iter().product::<Dim>();
        Self { m, k: self.k.floor_div(&batch), batch, phases: Some(phases), ..self }
    }

    /// B, if it is constant, as [`Self::weight_matrix`] reads it.
    pub fn weights(&self) -> Option<&Tensor> {
        match (&self.phases, &self.halo) {
            (Some(phases), _) => phases.weights.as_ref(),
            (_, Some(halo)) => Some(&halo.weights),
            _ => self.graph.as_constant(self.b),
        }
    }

    /// The taps along each axis that K runs over.
    fn tap_sizes(&self) -> Shape {
        let own = self.phases.as_ref().map(|phases| &phases.taps);
        own.or(self.window().map(|window| &window.size)).map_or_else(Shape::default, |sizes| Shape::of(sizes))
    }

    /// The window of a convolution.
    pub fn window(&self) -> Option<&'g Window> {
        match &self.graph[self.value].op {
            Op::Conv { window, .. } | Op::ConvTranspose { window, .. } => Some(window),
            _ => None,
        }
    }

    /// Whether the batch is the groups of a convolution.
    pub fn is_grouped(&self) -> bool {
        self.window().is_some() && self.phases.is_none() && self.batch != 1
    }

    fn is_transposed(&self) -> bool {
        matches!(self.graph[self.value].op, Op::ConvTranspose { .. })
    }

    /// The size of the window, or one.
    pub fn taps(&self) -> Dim {
        self.tap_sizes().count()
    }

    fn channels(&self) -> Dim {
        self.halo.as_ref().map_or_else(|| self.k.floor_div(self.taps()), |halo| halo.padded_channels().into())
    }

    /// How far K runs along one axis of A.
    pub fn k_run(&self) -> Dim {
        match self.window() {
            Some(window) if self.taps_innermost => window.size.last().map_or(1.into(), |&size| size.into()),
            _ => self.channels(),
        }
    }

    /// The operand, and its axis that K runs along.
    pub fn operand(&self, side: Side) -> (Value, usize) {
        let value = if side == Side::A { self.a } else { self.b };
        let last = self.graph.shape(value).len() - 1;
        let axis = match (self.window(), side) {
            (Some(_), _) if self.taps_innermost => last,
            (Some(_), Side::B) if self.is_transposed() => 0,
            (Some(_), _) => 1,
            (None, Side::A) => last,
            (None, Side::B) => last - 1,
        };
        (value, axis)
    }

    /// Arithmetic operations, counting a multiply-add as two.
    pub fn operations(&self) -> f64 {
        [&self.batch, &self.m, &self.n, &self.k].iter().map(|size| size.hint() as f64).product::<f64>() * 2.0
    }

    /// Its kind, and M by N by K.
    pub fn name(&self) -> String {
        let by = |sizes: &[usize]| sizes.iter().map(usize::to_string).collect::<Vec<_>>().join("x");
        let kind = match self.window() {
            Some(window) => format!("{}conv {}", if self.is_transposed() { "de" } else { "" }, by(&window.size)),
            None => "matmul".to_owned(),
        };
        let batch = if self.batch == 1 { String::new() } else { format!("{} of ", self.batch) };
        format!("{kind}, {batch}{}x{}x{}", self.m, self.n, self.k)
    }

    /// The channel within its group, and the tap on each axis.
    fn channel_and_taps(&self, window: &Window, k: &Index) -> (Index, Vec<Index>) {
        let (mut sizes, place) = (self.tap_sizes(), if self.taps_innermost { 0 } else { window.size.len() });
        sizes.insert(place, self.channels());
        let mut taps = k.unravel(&sizes);
        (taps.remove(place), taps)
    }

    /// The coordinates of a result element.
    pub fn result_at(&self, batch: &Index, row: &Index, column: &Index) -> Vec<Index> {
        let shape = self.graph.shape(self.value);
        if let Some(halo) = &self.halo {
            return halo.result_at(batch, row, column).0;
        }
        if let Some(phases) = &self.phases {
            let at = row.unravel(&[&shape[..1], &phases.sizes].concat());
            return [vec![at[0].clone(), column.clone()], phases.result_position(batch, &at[1..])].concat();
        }
        if self.window().is_some() {
            let mut at = row.unravel(&[&shape[..1], &shape[2..]].concat());
            at.insert(1, batch.clone() * &self.n + column.clone());
            return at;
        }
        let (stacked, rows) = shape[..shape.len() - 1].split_at(self.graph.shape(self.b).len() - 2);
        [batch.unravel(stacked), row.unravel(rows), vec![column.clone()]].concat()
    }

    /// The coordinates of an element of A, which is zero unless the conditions hold.
    pub fn a_at(&self, batch: &Index, row: &Index, k: &Index) -> (Vec<Index>, Vec<Within>) {
        let Some(window) = self.window() else { return (self.result_at(batch, row, k), Vec::new()) };
        let (result, (channel, taps)) = (self.result_at(batch, row, &0.into()), self.channel_and_taps(window, k));
        if let Some(phases) = &self.phases {
            let sizes = self.graph.shape(self.a);
            let at = row.unravel(&[&sizes[..1], &phases.sizes].concat());
            let (position, inside) = phases.element_position(batch, &at[1..], &taps, &sizes[2..]);
            return ([vec![at[0].clone(), channel], position].concat(), inside);
        }
        let position = if self.is_transposed() { scattering_position } else { window_position };
        let (position, inside) = position(window, &result[2..], &taps, &self.graph.shape(self.a)[2..]);
        ([vec![result[0].clone(), batch.clone() * self.channels() + channel], position].concat(), inside)
    }

    /// The coordinates of an element of B.
    pub fn b_at(&self, batch: &Index, column: &Index, k: &Index) -> Vec<Index> {
        let shape = self.graph.shape(self.b);
        let Some(window) = self.window() else {
            return [batch.unravel(&shape[..shape.len() - 2]), vec![k.clone(), column.clone()]].concat();
        };
        let (channel, taps) = self.channel_and_taps(window, k);
        if let Some(phases) = &self.phases {
            return [vec![channel, column.clone()], phases.window_taps(batch, &taps)].concat();
        }
        let channels = match self.is_transposed() {
            true => vec![batch.clone() * self.channels() + channel, column.clone()],
            false => vec![batch.clone() * &self.n + column.clone(), channel],
        };
        [channels, taps].concat()
    }

    /// An operand's vector of `width` elements along K, from [`COORDINATES`].
    pub fn vector_at(&self, side: Side, width: usize) -> (Vec<Index>, Vec<Within>) {
        let (batch, k) = (Index::coordinate("batch", &self.batch), Index::vector("vector", &self.k, width));
        match side {
            Side::A if let Some(halo) = &self.halo => halo.vector_at(&batch, width),
            Side::A => self.a_at(&batch, &Index::coordinate("line", &self.m), &k),
            Side::B => (self.b_at(&batch, &Index::coordinate("line", &self.n), &k), Vec::new()),
        }
    }

    /// The type in which fused code gives an operand that is multiplied as `element`.
    fn number_type(&self, element: DType) -> DType {
        if element.is_fp8() { element } else { self.graph.dtype(self.value) }
    }

    /// Computes vectors of an operand in that type: from memory, or from the raw elements that the kernel passes in.
    /// The kernel then rounds them to `rounded`.
    fn functor(
        &self,
        kernel: &mut KernelBuilder<'_, '_>,
        (side, rounded): (Side, DType),
        width: usize,
        raw: Option<&Raw>,
    ) -> Functor {
        let ((value, _), (at, inside)) = (self.operand(side), self.vector_at(side, width));
        let mut fused = kernel.fused(width);
        if let Some(Raw { leaf, repeats, .. }) = raw {
            fused.take_raw(leaf.value, &leaf.coordinates(self, &at), &inside, *repeats);
        }
        let element = fused.value_or(value, &at, &inside, &identity(Reduce::Sum, self.graph.dtype(value)));
        if side == Side::A || !is_judged_ahead(self.graph, value) {
            fused.watch(value, &element, rounded);
        }
        let element = fused.convert(element, self.number_type(rounded));
        fused.into_operand(&COORDINATES, vec![element])
    }

    /// With results in vectors of `width` columns, and operands computed in vectors of `k_width`.
    fn config(&self, kernel: &mut KernelBuilder<'_, '_>, group: &Group, width: usize, k_width: usize) -> GemmConfig {
        let (batch, row) = (Index::coordinate("batch", &self.batch), Index::coordinate("line", &self.m));
        let columns = group.columns_per_result(self.graph);
        let at = self.result_at(&batch, &row, &Index::vector("vector", &self.n.floor_div(columns), width / columns));
        let result = kernel.fused(width / columns).into_result(&COORDINATES, group, at);
        GemmConfig { m: self.m.clone(), n: self.n.clone(), k: self.k.clone(), result, width, k_width }
    }

    /// How to read a constant B.
    pub fn weight_matrix(&self) -> WeightMatrix {
        if let Some(halo) = &self.halo {
            return halo.weight_matrix();
        }
        let [batch, columns, taps, channels] =
            [&self.batch, &self.n, &self.taps(), &self.channels()].map(|size| size.pin() as usize);
        let (column_stride, channel_stride) = match self.window() {
            None => (1, columns),
            Some(_) if self.is_transposed() && self.phases.is_none() => (taps, columns * taps),
            Some(_) => (channels * taps, taps),
        };
        let mut k_axes = [(taps, 1), (channels, channel_stride)];
        if self.taps_innermost {
            k_axes.reverse();
        }
        WeightMatrix { batch: (batch, columns * channels * taps), columns: (columns, column_stride), k_axes }
    }
}

/// Where a window's tap lies in an image of `sizes`, and the conditions for that to be inside it.
pub fn window_position(window: &Window, result: &[Index], taps: &[Index], sizes: &[Dim]) -> (Vec<Index>, Vec<Within>) {
    let on_axis = |axis: usize| {
        result[axis].clone() * window.strides[axis] + taps[axis].clone() * window.dilations[axis] - &window.before[axis]
    };
    let position: Vec<_> = (0..sizes.len()).map(on_axis).collect();
    let inside = position.iter().zip(sizes).filter_map(|(at, size)| Within::unless_sure(at, size)).collect();
    (position, inside)
}

/// The element whose tap lands on a transposed convolution's result, and the conditions for there to be one.
fn scattering_position(window: &Window, result: &[Index], taps: &[Index], sizes: &[Dim]) -> (Vec<Index>, Vec<Within>) {
    let mut exists = Vec::new();
    let on_axis = |axis: usize| {
        let stride = Dim::from(window.strides[axis]);
        let scaled = result[axis].clone() + &window.before[axis] - taps[axis].clone() * window.dilations[axis];
        exists.extend(Within::unless_sure(&scaled, &(&sizes[axis] * &stride)));
        exists.extend(Within::unless_sure(&scaled.remainder(&stride), &1.into()));
        scaled.quotient(&stride)
    };
    ((0..sizes.len()).map(on_axis).collect(), exists)
}

impl Codegen<'_> {
    pub(in crate::codegen) fn gemm(&mut self, group: &Group) -> Vec<Step> {
        if let Some(steps) = self.few_rows_of_codes(group) {
            return steps;
        }
        let gemm = Gemm::new(self.graph, group.root);
        let sums_floats = matches!(self.graph.dtype(group.root), DType::F32 | DType::F16 | DType::Bf16);
        let (elements, methods): (_, &[_]) = match self.memory.fusion.numerics.multiplication(group.root) {
            _ if GemmShape::of(self.graph, group.root).is_thin() && Codes::of(self.graph, group.root).is_none() => {
                return self.gemv_or_depthwise(group, &gemm.in_phases());
            }
            Multiplication::TensorCores(elements) => (elements, &[Method::Direct]),
            Multiplication::SimtOrSplit => ([DType::F32; 2], &[Method::Simt, Method::Split]),
            Multiplication::Simt if sums_floats => ([DType::F32; 2], &[Method::Simt]),
            Multiplication::Simt => return self.simt_gemm(group, &gemm),
        };
        self.pipelined_gemm(group, gemm.in_phases(), elements, methods)
    }
}
