// GEMM and implicit-GEMM convolution, in which every warp both loads and multiplies, and a block makes one tile.
// PIPELINE takes it through K, and LOAD says what a stage holds.

#include "gemm/epilogue.cuh"
#include LOAD
#include PIPELINE
#include "gemm/split_k.cuh"

static_assert(PRODUCERS == THREADS && CONSUMERS == THREADS, "every thread has both roles");

KERNEL(THREADS, BLOCKS) void gemm_multistage(const Arguments args) {
    const Tile tile(args, block_x());
    join_cluster(args, tile);
    Multiplier multiplier(thread_index() / LANES);
    Epilogue epilogue;
    go_through_k(args, tile, multiplier, epilogue);
    multiplier.complete();
    if constexpr (SPLIT_K > CLUSTER_K) {
        if (!meet_in_memory(args, multiplier.accumulators)) return;
    }
    if (PARTS > 1 && PARTIAL_OFFSET == 0) sync_block();
    epilogue.store(args, tile, multiplier.accumulators);
}
