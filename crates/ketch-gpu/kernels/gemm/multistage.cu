// GEMM and implicit-GEMM convolution, with a multistage pipeline of asynchronous copies.
// Every warp both loads and multiplies, and a block makes one tile.

#include "gemm/epilogue.cuh"
#include "gemm/operands.cuh"
#include "gemm/split_k.cuh"

static_assert(PRODUCERS == THREADS && CONSUMERS == THREADS, "every thread has both roles");

KERNEL(THREADS, BLOCKS) void gemm_multistage(const Arguments args) {
    const Tile tile(args, block_x());
    join_cluster(args, tile);
    const auto stage = [&](Offset step) { return shared_memory() + step % STAGES * STAGE_BYTES; };
    const auto position = [&](Offset step) { return Position{args, tile, first_k_tile(args) + step * STAGE_K_TILES}; };
    const auto load = [&](Offset step, bool wants_a, bool wants_b) {
        EACH(STAGE_K_TILES) {
            if (wants_a) load_operand<TileA>(args, tile, stage(step) + e * K_TILE_BYTES, position(step).k_tile + e);
            if (wants_b) load_operand<TileB>(args, tile, stage(step) + e * K_TILE_BYTES, position(step).k_tile + e);
        }
    };

    // Weights and biases do not depend on the previous kernel, so they arrive while it still runs.
    Multiplier multiplier(thread_index() / LANES);
    Epilogue epilogue;
    EACH(STAGES) load(e, false, B::IS_CONSTANT);
    epilogue.locate(args, tile, multiplier.accumulators);
    prefetch_weights<TileB>(args, tile);
    const FirstCopies<TileA> first_copies(args, tile);
    multiplier.accumulators.clear();
    if constexpr (CLUSTER_K > 1) cluster_wait();
    pdl_wait_and_release();
    UNROLL for (u32 step = 0; step < STAGES; step++) {
        EACH(STAGE_K_TILES) {
            const u32 number = step * STAGE_K_TILES + e;
            if (number < FirstCopies<TileA>::K_TILES) first_copies.start(stage(step) + e * K_TILE_BYTES, number);
            else load_operand<TileA>(args, tile, stage(step) + e * K_TILE_BYTES, position(step).k_tile + e);
        }
        load(step, false, !B::IS_CONSTANT);
        commit_copies();
    }
    multiplier.prepare(position(0));
    epilogue.fetch(args);

    if constexpr (RESIDENT) {
        EACH(STAGES) {
            wait_for_copies<STAGES - 1>();
            fence_shared_for_mma();
            sync_block();
            multiplier.start<STAGE_K_TILES>(position(e), stage(e));
            commit_copies();
        }
    } else {
        NO_UNROLL for (Offset step = 0; step < args.steps; step++) {
            wait_for_copies<(RESIDENT ? 0 : STAGES - 2)>();
            fence_shared_for_mma();
            multiplier.finish<0>();
            sync_block();
            if (MULTIPLIES_IN_BACKGROUND) multiplier.start<STAGE_K_TILES>(position(step), stage(step));
            // The barrier has also shown that every warp is done with the previous step's stage.
            if (step > 0) {
                if (step - 1 + STAGES < args.steps) load(step - 1 + STAGES, true, true);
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
