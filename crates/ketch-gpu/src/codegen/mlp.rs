//! Both GEMMs of [a narrow MLP](crate::fuse::mlps), which run `mlp/fused.cu`.

use super::attention::main_loop::{MainLoopConfig, launch};
use super::gemm::{COORDINATES, Gemm, Side};
use super::{Codegen, Result};
use crate::cost::attention::FlashTile;
use crate::cost::gemm_tile::Method;
use crate::emit::{ChunkAddress, Functor, kernel_config};
use crate::fuse::Group;
use crate::fuse::mlps::{self, HiddenLayer};
use crate::index::Index;
use crate::plan::Step;
use crate::weights::chunk_of;

kernel_config! {
    /// For `mlp/fused.cu`.
    struct MlpConfig {
        main_loop: MainLoopConfig,
        query_chunk: ChunkAddress,
        key_chunk: ChunkAddress,
        value_chunk: ChunkAddress,
        activation: Functor,
        width: usize,
        result: Functor,
    }
}

impl Codegen<'_> {
    pub(super) fn mlp(
        &mut self,
        &HiddenLayer { group: ref hidden, half }: &HiddenLayer,
        group: &Group,
    ) -> Result<Vec<Step>> {
        let (graph, settings) = (self.graph, self.memory.settings);
        let [first, second] = [hidden.root, group.root].map(|gemm| Gemm::new(graph, gemm));
        let (sizes, width, zero) = (mlps::sizes(graph, hidden, group.root), chunk_of(half), Index::from(0));
        let (row, columns) = (Index::coordinate("line", &first.m), Index::vector("vector", &second.n, width));

        let rows_at = first.vector_at(Side::A, width).0;
        let rows = self.kernel(&[]).chunks(first.a, &rows_at, &[], half).or_else(|| {
            let copy = self.materialize(first.a, half, first.operand(Side::A).1);
            self.kernel(&[copy]).chunks(first.a, &rows_at, &[], half)
        });
        let [keys, values] = [
            (first.b, first.vector_at(Side::B, width).0),
            (second.b, second.b_at(&zero, &columns, &Index::coordinate("line", &second.k))),
        ]
        .map(|(weights, at)| self.kernel(&[]).raw_chunks(weights, &at, &[], half, 1));
        let (Some(rows), Some(keys), Some(values)) = (rows, keys, values) else {
            return Err(self.unsupported(group.root, "its operands are not aligned".to_owned()));
        };

        let wanted = self.wanted;
        let step = |tile: FlashTile| {
            let (mut kernel, main_loop) = (self.kernel(&[]), MainLoopConfig::new(&tile, &sizes, Some(half), &settings));
            let units = first.result_at(&zero, &row, &Index::vector("vector", &first.n, main_loop.bias_width));
            let mut activation = kernel.fused(main_loop.bias_width);
            activation.take_raw(hidden.root, &units, &[], 1);
            let activated = activation.value(second.a, &units, &[]);
            activation.watch(second.a, &activated, half);
            let config = MlpConfig {
                activation: activation.into_operand(&COORDINATES, vec![activated]),
                main_loop,
                query_chunk: kernel.chunk_address(&COORDINATES, &rows),
                key_chunk: kernel.chunk_address(&COORDINATES, &keys),
                value_chunk: kernel.chunk_address(&COORDINATES, &values),
                width,
                result: kernel.fused(width).into_result(&COORDINATES, group, second.result_at(&zero, &row, &columns)),
            };
            let (geometry, cost) = launch(&tile, &sizes, &settings);
            let name = format!("MLP of {} rows, {} to {} to {} ({tile})", first.m, first.k, first.n, second.n);
            Step { name, ..kernel.finish("mlp/fused.cu", config, geometry, cost) }
        };
        Ok(sizes.tiles(&settings, &[Method::Direct]).into_iter().take(wanted).map(step).collect())
    }
}
