// Matrix products and convolutions on the matrix units.
// Every warp both loads and multiplies, and a block makes one tile.

KERNEL(THREADS, BLOCKS) void product(const Arguments args) {
    const Tile tile(args, block_x());
    join_cluster(args, tile);
    const Offset first_slab = cluster_rank() * STEPS * STAGE_SLABS;
    const auto stage = [&](Offset step) { return shared_memory() + step % STAGES * STAGE_SLABS * SLAB_BYTES; };
    const auto load = [&](Offset step, bool left, bool right) {
        EACH(STAGE_SLABS) {
            const Offset slab = first_slab + step * STAGE_SLABS + e;
            if (left) load_left(args, tile, stage(step) + e * SLAB_BYTES, slab);
            if (right) load_right(args, tile, stage(step) + e * SLAB_BYTES + LEFT_BYTES, slab);
        }
    };

    // Weights and biases do not depend on the previous kernel, so they arrive while it still runs.
    Sums sums(thread_index() / LANES);
    Epilogue epilogue;
    EACH(STAGES) load(e, false, PACKED);
    epilogue.locate(args, tile, sums);
    prefetch_weights(args, tile, first_slab);
    load_left<true>(args, tile, nullptr, first_slab);
    sums.clear();
#if SPLIT > 1
    cluster_wait();
#endif
    take_turn();
    EACH(STAGES) {
        load(e, true, !PACKED);
        commit_copies();
    }
    epilogue.fetch(args);

#if RESIDENT
    EACH(STAGES) {
        wait_for_copies<STAGES - 1>();
        publish_slabs();
        sync_block();
        start_multiplying<STAGE_SLABS>(sums, stage(e));
        commit_copies();
    }
    finish_multiplying<0>(sums);
#else
    NO_UNROLL for (Offset step = 0; step < STEPS; step++) {
        wait_for_copies<STAGES - 2>();
        publish_slabs();
        finish_multiplying<0>(sums);
        sync_block();
        if (MULTIPLIES_IN_BACKGROUND) start_multiplying<STAGE_SLABS>(sums, stage(step));
        // The barrier has also shown that every warp is done with the previous step's stage.
        if (step > 0) {
            if (step - 1 + STAGES < STEPS) load(step - 1 + STAGES, true, true);
            commit_copies();
        }
        if (!MULTIPLIES_IN_BACKGROUND) start_multiplying<STAGE_SLABS>(sums, stage(step));
    }
    wait_for_copies<0>();
    finish_multiplying<0>(sums);
#endif
    if (PARTS > 1 && PARTIAL_OFFSET == 0) sync_block();
    epilogue.store(args, tile, sums);
}
