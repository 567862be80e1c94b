//! The configurations of the GEMM kernels. The files in `kernels/gemm` that are named here explain the terms.

use ketch_ir::Dim;

use super::codes::CodesConfig;
use super::halo::HaloConfig;
use super::row_norm::RowNormConfig;
use crate::emit::{
    ChunkAddress, Enumerator, Functor, Include, Nested, Pointer, Predicate, TensorMap, Type, WgmmaColumns,
    kernel_config,
};

kernel_config! {
    /// What every GEMM kernel computes.
    pub struct GemmConfig {
        m: Dim,
        n: Dim,
        k: Dim,
        /// Takes vectors of `width` columns through the epilogue.
        result: Functor,
        width: usize,
        /// The vectors in which an operand is computed.
        k_width: usize,
    }
}

kernel_config! {
    /// For `simt.cu`.
    pub struct SimtConfig {
        number: Type,
        operand_a: Functor,
        operand_b: Functor,
        gemm: GemmConfig,
        tile: usize,
    }
}

kernel_config! {
    /// An operand of a pipelined kernel, for `k_tiles.cuh`. Of the optional fields, it has those that its supply needs.
    pub struct OperandConfig {
        storage: Type,
        element: Type,
        number: Type,
        /// The neighbours along K that each element of the storage serves.
        repeats: usize,
        supply: Enumerator,
        /// Whether no kernel writes what is copied.
        is_constant: bool,
        weights: Option<Pointer>,
        codes: Option<Nested<CodesConfig>>,
        map: Option<TensorMap>,
        dies: bool,
        chunk: Option<ChunkAddress>,
        compute: Option<Functor>,
        transforms: bool,
        transform: Option<Functor>,
    }
}

kernel_config! {
    /// What both pipelines share: for `k_tiles.cuh`, `warps.cuh`, `operands.cuh` and `epilogue.cuh`.
    pub struct MainLoopConfig {
        /// The header that multiplies a K tile.
        multiply: Include,
        wgmma_columns: WgmmaColumns,
        /// For `split_sums.cuh`.
        flush_k_tiles: usize,
        /// For `multiply_simt.cuh`.
        unrolled_chunks: usize,
        /// Of those that hold all of K. Plain multiply-adds are too long to compile once for each.
        unrolled_stages: usize,
        a: Nested<OperandConfig>,
        b: Nested<OperandConfig>,
        accumulator: Type,
        gemm: GemmConfig,
        /// Whether a row of one of the batch has results. Those of a patch may overhang.
        is_in_result: Predicate,
        row_norm: RowNormConfig,
        halo_bytes: usize,
        shuffles_columns: bool,
        sharing: Dim,
        k_tiles: Dim,
        padded_n: Dim,
        steps: Dim,
        /// Whether all blocks' steps together end exactly where K does.
        steps_fill_k: bool,
        tile_m: usize,
        tile_n: usize,
        warps_m: usize,
        warps_n: usize,
        warps_k: usize,
        split_k: usize,
        stages: usize,
        stage_k_tiles: usize,
        resident: bool,
        producers: usize,
        /// The result vectors whose operands are loaded together.
        batch: usize,
        /// The blocks that the compiler must leave room for on a multiprocessor.
        blocks: usize,
    }
}

kernel_config! {
    /// For `multistage.cu`.
    pub struct MultistageConfig {
        main_loop: MainLoopConfig,
        /// The headers that go through K, and that fill the stages.
        pipeline: Include,
        load: Include,
        /// Whether the multiplier is `multiply_mma_ahead.cuh`.
        reads_ahead: bool,
        halo: Option<Nested<HaloConfig>>,
        /// These two are for `split_k.cuh`.
        workspace: Pointer,
        arrivals: Pointer,
    }
}

kernel_config! {
    /// For `warp_specialized.cu`.
    pub struct WarpSpecializedConfig {
        main_loop: MainLoopConfig,
        tiles: Dim,
        tile_stride: usize,
        multicast: bool,
        deferred_accumulators: usize,
        producer_registers: usize,
        consumer_registers: usize,
        /// The most steps for which the producers' loop is unrolled.
        most_unrolled: usize,
    }
}
