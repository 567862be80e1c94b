//! Reductions, GEMVs, and the pools and thin convolutions that `depthwise.cu` does not suit, which all run `reduce.cu`.

use ketch_ir::{Binary, DType, Dim, Op, Pool, Reduce, Shape, Tensor, Value, Window};

use super::gemm::{Gemm, window_position};
use super::team::{AxisReduction, Rows, TeamConfig};
use super::{Codegen, spread};
use crate::emit::{Combiner, Expr, Functor, Fused, combiner, identity, kernel_config};
use crate::fuse::Group;
use crate::fuse::horizontal::{is_gemv, is_weights};
use crate::fuse::layout::axis_order;
use crate::fuse::precision::Arithmetic;
use crate::index::Index;
use crate::memory::Place;
use crate::plan::{Cost, Step};
use crate::weight_range::has_wide_scales;

/// The cost above which an operand is stored before a window reads each element several times.
const MOST_RECOMPUTED: usize = 3;

kernel_config! {
    /// For `reduce.cu`, which explains the names.
    struct ReduceConfig {
        team: TeamConfig,
        identity: Tensor,
        combine_terms: Combiner,
        averages: bool,
        searches: bool,
        largest: bool,
        last: bool,
        result: Functor,
    }
}

/// What the kernel does with a row's terms.
#[derive(Clone, Copy)]
enum Goal {
    Combine(Reduce),
    Find { largest: bool, last: bool },
}

struct Reduction<'a> {
    name: String,
    rows: Rows,
    goal: Goal,
    /// The type of the terms.
    dtype: DType,
    /// Gives a term of each reduction that goes side by side.
    term: &'a dyn Fn(&mut Fused<'_, '_, '_>) -> Vec<Expr>,
    /// The coordinates of a row's result.
    result: Vec<Index>,
    copies: Vec<(Value, Place)>,
    operations: f64,
}

impl Codegen<'_> {
    pub(super) fn reduction(&mut self, group: &Group, reduce: Reduce, axes: &[usize]) -> Vec<Step> {
        self.over_axes(group, &format!("{reduce:?}").to_lowercase(), Goal::Combine(reduce), axes)
    }

    pub(super) fn search(&mut self, group: &Group, axis: usize, largest: bool, last: bool) -> Vec<Step> {
        self.over_axes(group, if largest { "argmax" } else { "argmin" }, Goal::Find { largest, last }, &[axis])
    }

    fn over_axes(&mut self, group: &Group, verb: &str, goal: Goal, axes: &[usize]) -> Vec<Step> {
        let x = self.graph[group.root].inputs[0];
        let ty = &self.graph[x].ty;
        let AxisReduction { rows, term, result } = AxisReduction::new(&ty.shape, self.memory.inner_axis(x), axes);
        let (name, operations) = (format!("{verb} {} over {axes:?}", ty.shape), ty.shape.count().hint() as f64);
        let term = &|fused: &mut Fused<'_, '_, '_>| vec![fused.value(x, &term, &[])];
        self.reduce(
            group,
            &Reduction { name, rows, goal, dtype: ty.dtype, term, result, copies: Vec::new(), operations },
        )
    }

    pub(super) fn pool(&mut self, group: &Group, pool: Pool, window: &Window) -> Vec<Step> {
        let (node, taps) = (&self.graph[group.root], Shape::of(&window.size));
        let (x, shape, dtype) = (node.inputs[0], &node.ty.shape, node.ty.dtype);
        let name = format!("{} pool {taps} {shape}", format!("{pool:?}").to_lowercase());
        let strips = self.depthwise(group, &name);
        if !strips.is_empty() {
            return strips;
        }
        let rows = Rows::new(shape.count(), taps.count(), false, &shape[1]).of_window();
        let mut result = vec![Index::from(0); shape.len()];
        spread(&rows.reduction(), &axis_order(shape.len(), 1), shape, &mut result);
        let (position, inside) =
            window_position(window, &result[2..], &rows.term().unravel(&taps), &self.graph.shape(x)[2..]);
        let at = [&result[..2], &position].concat();
        let reduce = if pool == Pool::Max { Reduce::Max } else { Reduce::Sum };
        let reduction = Reduction {
            name,
            rows,
            goal: Goal::Combine(reduce),
            dtype,
            term: &|fused| vec![fused.value_or(x, &at, &inside, &identity(reduce, dtype))],
            result,
            copies: self.copies_for_window(x, &taps.count()),
            operations: (shape.count() * taps.count()).hint() as f64,
        };
        self.reduce(group, &reduction)
    }

    /// A GEMM with too small an M or N to fill a tile: a depthwise convolution, or a matrix times a vector (GEMV).
    pub(super) fn gemv_or_depthwise(&mut self, group: &Group, gemm: &Gemm<'_>) -> Vec<Step> {
        let strips = self.depthwise(group, &gemm.name());
        if !strips.is_empty() {
            return strips;
        }
        let (graph, dtype) = (self.graph, self.graph.dtype(group.root));
        let Gemm { a, b, batch, m, n, k, .. } = gemm;
        let outputs = batch * m * n;
        let siblings = group.anchors(graph);
        // Weights are laid out to suit the kernel. Any other B decides which way its threads walk.
        let columns_are_near = !is_gemv(graph, group.root)
            && !is_weights(graph, *b)
            && self.memory.inner_axis(*b) + 1 == graph.shape(*b).len();
        let rows = match () {
            () if gemm.is_grouped() => Rows::new(outputs, k.clone(), false, &(batch * n)).of_window(),
            () if columns_are_near && *n != 1 => Rows::new(outputs, k.clone(), false, n),
            () => Rows::new(outputs, k.clone(), true, &gemm.k_run()).side_by_side(siblings.len()),
        };
        // A convolution's groups lie side by side along the channels, which are innermost, and its phases along the pixels.
        let mut place = vec![Index::from(0); 3];
        let sizes = [batch.clone(), m.clone(), n.clone()];
        spread(&rows.reduction(), if gemm.window().is_some() { &[1, 0, 2] } else { &[0, 1, 2] }, &sizes, &mut place);
        let (a_at, inside) = gemm.a_at(&place[0], &place[1], &rows.term());
        let b_at = gemm.b_at(&place[0], &place[2], &rows.term());
        let numerics = &self.memory.fusion.numerics;
        let term = &|fused: &mut Fused<'_, '_, '_>| {
            let term = |&sibling: &Value| {
                let (a, b) = (graph[sibling].inputs[0], graph[sibling].inputs[1]);
                fused.narrow_constants = None;
                let a = fused.value_or(a, &a_at, &inside, &identity(Reduce::Sum, graph.dtype(a)));
                fused.narrow_constants = numerics.weight_type(sibling).filter(|_| !has_wide_scales(graph, b));
                let b = fused.value(b, &b_at, &[]);
                let factors = [a, b].map(|factor| fused.convert(factor, dtype));
                fused.apply(Op::Binary(Binary::Mul), factors.into(), dtype, Arithmetic::Fused)
            };
            siblings.iter().map(term).collect()
        };
        let reduction = Reduction {
            name: gemm.name()
                + &if siblings.len() > 1 { format!(", {} at once", siblings.len()) } else { String::new() },
            rows,
            goal: Goal::Combine(Reduce::Sum),
            dtype,
            term,
            result: gemm.result_at(&place[0], &place[1], &place[2]),
            copies: self.copies_for_window(*a, &gemm.taps()),
            operations: gemm.operations() * siblings.len() as f64,
        };
        self.reduce(group, &reduction)
    }

    pub(super) fn copies_for_window(&mut self, x: Value, taps: &Dim) -> Vec<(Value, Place)> {
        let is_costly = *taps != 1 && self.memory.fusion.costs[x.index()] > MOST_RECOMPUTED;
        is_costly.then(|| self.materialize(x, self.memory.storage_type(x), 1)).into_iter().collect()
    }

    fn reduce(&mut self, group: &Group, reduction: &Reduction<'_>) -> Vec<Step> {
        let (&Reduction { ref rows, dtype, goal, .. }, settings) = (reduction, self.memory.settings);
        let (reduce, last) = match goal {
            Goal::Combine(reduce) => (reduce, false),
            Goal::Find { largest, last } => (if largest { Reduce::Max } else { Reduce::Min }, last),
        };
        let (searches, wanted) = (matches!(goal, Goal::Find { .. }), self.wanted);
        // A search keeps a term and its position.
        let state_bytes = if searches { 16 } else { dtype.bytes().max(4) };
        let step = |team| {
            let mut kernel = self.kernel(&reduction.copies);
            let mut fused = kernel.fused(rows.width());
            let terms = (reduction.term)(&mut fused);
            let config = ReduceConfig {
                team: rows.config(team, dtype, fused.into_operand(&["row", "item"], terms)),
                identity: identity(reduce, dtype),
                combine_terms: Combiner(combiner(reduce), dtype),
                averages: reduce == Reduce::Mean,
                searches,
                largest: reduce == Reduce::Max,
                last,
                result: kernel.fused(rows.results()).into_result(&["row"], group, reduction.result.clone()),
            };
            let cost = Cost { operations: reduction.operations, ..Cost::default() };
            let step = kernel.finish("reduce.cu", config, rows.geometry(team, 1, state_bytes, &settings), cost);
            Step { name: format!("{} ({team})", reduction.name), ..step }
        };
        rows.teams(&settings).into_iter().take(wanted).map(step).collect()
    }
}
