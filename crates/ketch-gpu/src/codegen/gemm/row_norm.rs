//! What a [folded norm](crate::fuse::folded_norms) adds to the GEMMs on either side of it.

use ketch_ir::{DType, Graph, Op, Tensor, Value};

use super::{COORDINATES, Gemm, Side};
use crate::emit::{Functor, KernelBuilder, kernel_config};
use crate::fuse::Group;
use crate::index::Index;
use crate::index::views::{operand_coordinates, result_coordinates};

kernel_config! {
    /// For `row_norm.cuh`, which explains the names.
    pub struct RowNormConfig {
        moments: Option<Functor>,
        part_columns: usize,
        part_moments: Option<Functor>,
        norm_parts: usize,
        center: bool,
        epsilon: Tensor,
        statistics: Option<Functor>,
    }
}

/// The coordinates in a member of its group's element at `at` in the root.
pub fn member_coordinates(graph: &Graph, group: &Group, member: Value, at: Vec<Index>) -> Vec<Index> {
    match graph[member].inputs.iter().find(|&&input| group.members().any(|other| other == input)) {
        Some(&operand) => result_coordinates(graph, member, &member_coordinates(graph, group, operand, at)),
        None => at,
    }
}

/// Stores a pair of moments for the row that has the element at `at`. The coordinate `vector` says of which of its parts.
pub fn moments_of_parts(
    kernel: &mut KernelBuilder<'_, '_>,
    coordinates: &[&'static str],
    (rows, at): (Value, &[Index]),
    parts: usize,
) -> Functor {
    kernel.memory.make_pairs(rows, parts);
    let location = kernel.memory.locate_pair(rows, at, &Index::vector("vector", &(2 * parts).into(), 2));
    kernel.fused(2).into_storing(coordinates, &location)
}

impl Gemm<'_> {
    /// A tile of the GEMM has `part_columns` in each part of its rows.
    pub(super) fn row_norm(
        &self,
        kernel: &mut KernelBuilder<'_, '_>,
        group: &Group,
        part_columns: usize,
    ) -> RowNormConfig {
        let (graph, norms) = (self.graph, &kernel.memory.fusion.folded_norms);
        let (batch, line) = (Index::coordinate("batch", &self.batch), Index::coordinate("line", &self.m));
        let mut config = RowNormConfig {
            moments: None,
            part_columns: 1,
            part_moments: None,
            norm_parts: 0,
            center: false,
            epsilon: Tensor::scalar(0f32),
            statistics: None,
        };
        if let Some(rows) = norms.measured_in(group) {
            let at = member_coordinates(graph, group, rows, self.result_at(&batch, &line, &0.into()));
            let parts = (self.n.hint() as usize).div_ceil(part_columns);
            (config.moments, config.part_columns) =
                (Some(moments_of_parts(kernel, &COORDINATES, (rows, &at), parts)), part_columns);
        }
        let Some(norm) = norms.multiplied_by(group.root) else { return config };
        let Op::Normalize { center, epsilon, .. } = graph[norm].op else { return config };
        let views = std::iter::successors(Some(self.a), |&view| graph[view].inputs.first().copied());
        let at = (views.take_while(|&view| view != norm))
            .fold(self.vector_at(Side::A, 1).0, |at, view| operand_coordinates(graph, view, &at));
        let (rows, parts) = (graph[norm].inputs[0], kernel.memory.pairs_in_row(graph[norm].inputs[0]));
        let location = kernel.memory.locate_pair(rows, &at, &Index::vector("vector", &(2 * parts).into(), 2));
        let mut fused = kernel.fused(2);
        let pair = fused.load(&location, DType::F32, &[]);
        config.part_moments = Some(fused.into_operand(&COORDINATES, vec![pair]));
        if norms.shares_statistics(norm, group.root) {
            kernel.memory.make_pairs(norm, 1);
            let location = kernel.memory.locate_pair(norm, &at, &Index::element(2));
            config.statistics = Some(kernel.fused(2).into_storing(&COORDINATES, &location));
        }
        RowNormConfig { norm_parts: parts, center, epsilon: Tensor::scalar(f32::from_bits(epsilon)), ..config }
    }
}
