// The main loop of `gemm/multistage.cu` with asynchronous copies, which fill all stages but the one that is multiplied.
// Each header for PIPELINE defines `go_through_k`, which does the PDL wait and the epilogue's first loads.

#include "gemm/epilogue.cuh"
#include LOAD

static_assert(RESIDENT || STAGES >= 2, "one stage is filled while another is multiplied");

// Starts refilling another stage as early as it can without leaving the tensor cores idle.
template <class Any, class Refill> DEVICE void multiply_stage(Any& multiplier, const Position& at, const char* stage, Refill refill) {
    if constexpr (READS_AHEAD) {
        multiplier.template start<STAGE_K_TILES>(at, stage, refill);
    } else {
        if (!MULTIPLIES_IN_BACKGROUND) refill();
        multiplier.template start<STAGE_K_TILES>(at, stage);
        if (MULTIPLIES_IN_BACKGROUND) refill();
    }
}

DEVICE void go_through_k(const Arguments& args, const Tile& tile, Multiplier& multiplier, Epilogue& epilogue) {
    const auto position = [&](Offset step) { return position_of_step(args, tile, step); };

    // Weights and biases do not depend on the previous kernel, so they arrive while it still runs.
    EACH(STAGES) load_stage(position(e), stage_of_step(e), false, B::IS_CONSTANT);
    epilogue.locate(args, tile, multiplier.accumulators);
    prefetch_weights<TileB, STAGES>(args, tile);
    const FirstStages first_stages(args, tile);
    multiplier.accumulators.clear();
    if constexpr (CLUSTER_K > 1) cluster_wait();
    pdl_wait_and_release();
    epilogue.row_scales.fetch(args, tile, multiplier.accumulators);
    EACH(STAGES) {
        first_stages.load_a(position(e), stage_of_step(e), e);
        load_stage(position(e), stage_of_step(e), false, !B::IS_CONSTANT);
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
            multiplier.start<STAGE_K_TILES>(position(e), stage_of_step(e));
            commit_copies();
        }
    } else {
        NO_UNROLL for (Offset step = 0; step < args.steps; step++) {
            // A halo is long, and the first step need not wait for the second's.
            if (HALO_BYTES > 0 && step == 0) wait_for_copies<STAGES - 1>();
            else wait_for_copies<(RESIDENT ? 0 : STAGES - 2)>();
            fence_shared_for_mma();
            multiplier.finish<0>();
            // The barrier also shows that every warp is done with the previous step's stage.
            sync_block();
            multiply_stage(multiplier, position(step), stage_of_step(step), [&] {
                if (step == 0) return;
                if (step - 1 + STAGES < args.steps) load_stage(position(step - 1 + STAGES), stage_of_step(step - 1), true, true);
                commit_copies();
            });
        }
        wait_for_copies<0>();
    }
}
