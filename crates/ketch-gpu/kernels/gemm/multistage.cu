// GEMM and implicit-GEMM convolution, with a multistage pipeline of asynchronous copies.
// Every warp both loads and multiplies, and a block makes one tile.

#include "gemm/epilogue.cuh"
#include LOAD
#include "gemm/split_k.cuh"

static_assert(PRODUCERS == THREADS && CONSUMERS == THREADS, "every thread has both roles");

KERNEL(THREADS, BLOCKS) void gemm_multistage(const Arguments args) {
    const Tile tile(args, block_x());
    join_cluster(args, tile);
    const auto stage = [&](Offset step) { return shared_memory() + step % STAGES * STAGE_BYTES; };
    const auto position = [&](Offset step) { return Position{args, tile, first_k_tile(args) + step * STAGE_K_TILES}; };

    // Weights and biases do not depend on the previous kernel, so they arrive while it still runs.
    Multiplier multiplier(thread_index() / LANES);
    Epilogue epilogue;
    EACH(STAGES) load_stage(position(e), stage(e), false, B::IS_CONSTANT);
    epilogue.locate(args, tile, multiplier.accumulators);
    prefetch_weights<TileB>(args, tile);
    const FirstStages first_stages(args, tile);
    multiplier.accumulators.clear();
    if constexpr (CLUSTER_K > 1) cluster_wait();
    pdl_wait_and_release();
    epilogue.row_scales.fetch(args, tile, multiplier.accumulators);
    EACH(STAGES) {
        first_stages.load_a(position(e), stage(e), e);
        load_stage(position(e), stage(e), false, !B::IS_CONSTANT);
        commit_copies();
    }
    multiplier.prepare(position(0));
    epilogue.fetch(args);
    epilogue.row_scales.finish(args, tile, multiplier.accumulators);

    if constexpr (RESIDENT) {
        _Pragma("unroll UNROLLED_STAGES") for (u32 e = 0; e < STAGES; e++) {
            wait_for_copies<STAGES - 1>();
            fence_shared_for_mma();
            sync_block();
            multiplier.start<STAGE_K_TILES>(position(e), stage(e));
            commit_copies();
        }
    } else {
        NO_UNROLL for (Offset step = 0; step < args.steps; step++) {
            // A halo is long, and the first step need not wait for the second's.
            if (HALO_BYTES > 0 && step == 0) wait_for_copies<STAGES - 1>();
            else wait_for_copies<(RESIDENT ? 0 : STAGES - 2)>();
            fence_shared_for_mma();
            multiplier.finish<0>();
            sync_block();
            if (MULTIPLIES_IN_BACKGROUND) multiplier.start<STAGE_K_TILES>(position(step), stage(step));
            // The barrier has also shown that every warp is done with the previous step's stage.
            if (step > 0) {
                if (step - 1 + STAGES < args.steps) load_stage(position(step - 1 + STAGES), stage(step - 1), true, true);
                commit_copies();
            }
            if (!MULTIPLIES_IN_BACKGROUND) multiplier.start<STAGE_K_TILES>(position(step), stage(step));
        }
        wait_for_copies<0>();
    }
    multiplier.complete();
    if constexpr (SPLIT_K > CLUSTER_K) {
        if (!meet_in_memory(args, multiplier.accumulators)) return;
    }
    if (PARTS > 1 && PARTIAL_OFFSET == 0) sync_block();
    epilogue.store(args, tile, multiplier.accumulators);
}
