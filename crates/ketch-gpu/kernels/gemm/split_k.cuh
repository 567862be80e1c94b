// Split-K on a GPU with no clusters. Each of a tile's blocks leaves its accumulators in `args.workspace`, and the last to
// arrive adds them all up. It does so in a fixed order, so that every run gives the same bits.

#include MULTIPLY

// Returns whether this block now has the tile's whole sums. `args.arrivals` has a counter for each tile, which it leaves at zero.
DEVICE bool meet_in_memory(const Arguments& args, Accumulators& accumulators) {
    constexpr u32 QUADS = 2 * Accumulators::RUNS;
    const auto place = [&](u32 part, u32 quad) {
        return args.workspace + ((((Offset)block_x() * SPLIT_K + part) * QUADS + quad) * THREADS + thread_index()) * 4;
    };
    UNROLL for (u32 quad = 0; quad < QUADS; quad++) {
        Accumulator values[4];
        EACH(4) values[e] = accumulators.at(4 * quad + e);
        store_pack<4>(place(block_z(), quad), values);
    }
    // The stages are free after this barrier, and their first word holds the outcome.
    sync_block();
    u32* is_last = (u32*)shared_memory();
    if (thread_index() == 0) {
        u32* counter = args.arrivals + block_x();
        *is_last = count_up(counter) == SPLIT_K - 1;
        if (*is_last) wait_for_count(counter, SPLIT_K), *counter = 0;
    }
    sync_block();
    if (!*is_last) return false;

    accumulators.clear();
    // A small tile's parts are all loaded together, since each trip to L2 takes longer than the adding.
    constexpr u32 AT_ONCE = SPLIT_K * QUADS <= 24 ? SPLIT_K : 1;
    _Pragma("unroll AT_ONCE") for (u32 part = 0; part < SPLIT_K; part++) UNROLL for (u32 quad = 0; quad < QUADS; quad++) {
        Pack<Accumulator, 4> values;
        values.load<4>(place(part, quad), true);
        EACH(4) accumulators.at(4 * quad + e) += values[e];
    }
    return true;
}
