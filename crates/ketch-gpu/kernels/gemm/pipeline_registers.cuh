// The main loop of `gemm/multistage.cu` on a GPU with no asynchronous copies. A step's loads are in flight, into registers, all
// through the step before. Those registers are a stage of their own, so one in shared memory can do.

#include "gemm/epilogue.cuh"
#include LOAD

static_assert(STAGES <= 2 && CLUSTER_K == 1 && !MULTIPLIES_IN_BACKGROUND, "a third stage would never be in use");

DEVICE void go_through_k(const Arguments& args, const Tile& tile, Multiplier& multiplier, Epilogue& epilogue) {
    const auto position = [&](Offset step) { return position_of_step(args, tile, step); };
    pdl_wait_and_release();
    HeldStage held;
    held.fetch(position(0));
    epilogue.row_scales.fetch(args, tile, multiplier.accumulators);
    epilogue.locate(args, tile, multiplier.accumulators);
    epilogue.fetch(args);
    prefetch_weights<TileB, 1>(args, tile);
    multiplier.accumulators.clear();
    multiplier.prepare(position(0));
    epilogue.row_scales.finish(args, tile, multiplier.accumulators);

    NO_UNROLL for (Offset step = 0; step < args.steps; step++) {
        // A single stage is free once every warp is done with the step before.
        if (STAGES == 1 && step > 0) sync_block();
        held.store(position(step), stage_of_step(step));
        sync_block();
        if (step + 1 < args.steps) held.fetch(position(step + 1));
        multiplier.start<STAGE_K_TILES>(position(step), stage_of_step(step));
    }
}
