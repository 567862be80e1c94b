// Products with weights on Hopper, with warps that only load and warps that only multiply.
//
// The copy engine brings the weights, and also the left operand if that has a LEFT_MAP. A block stays for many tiles, so
// that the next tile's slabs arrive during this one's epilogue. If WORKER_REGISTERS is not zero, the loaders give up
// registers to the multiplying warps. If PAIRED, a cluster's two blocks take tiles one above the other.

DEVICE Offset first_slab(const Arguments& args) { return cluster_rank() * STEPS; }
DEVICE Offset own_slabs(const Arguments& args) { return SLABS % SPLIT == 0 ? STEPS : lesser<Offset>(STEPS, SLABS - first_slab(args)); }

// The tile for this block among a cluster's work. There are TILES of those.
DEVICE Tile own_tile(const Arguments& args, Offset number) {
    const Offset across = (COLUMNS + TILE_COLUMNS - 1) / TILE_COLUMNS;
    return Tile(args, PAIRED ? (number / across * 2 + block_z()) * across + number % across : number);
}

// Calls visit(tile, is_first) for each of this block's tiles. TILE_STRIDE is zero if it has only one.
template <class Visit> DEVICE void each_tile(const Arguments& args, Visit visit) {
    Offset number = block_x();
    NO_UNROLL do visit(own_tile(args, number), number == block_x());
    while (TILE_STRIDE && (number += TILE_STRIDE) < TILES);
}

DEVICE void copy_weights(const Arguments& args, const Tile& tile, const Ring& ring, Offset slab) {
    const u32 columns = PADDED_COLUMNS % TILE_COLUMNS == 0 ? TILE_COLUMNS : lesser<Offset>(TILE_COLUMNS, PADDED_COLUMNS - tile.first_column);
    ring.loaded().arrive_after_bulk_copy(ring.slab() + LEFT_BYTES, packed_slab(args, tile, first_slab(args) + slab), columns * ROW_BYTES);
}

// Each of the first LEFT_LOADERS loaders calls `copy_left` for every slab, and so arrives at its barrier.
#ifdef LEFT_MAP
constexpr u32 LEFT_LOADERS = 1;
constexpr bool WORKERS_PUBLISH = false;

DEVICE void prepare_left(const Arguments& args, const Tile&) {
    if (loader_index() == 0) asm volatile("prefetch.tensormap [%0];" ::"l"(&LEFT_MAP));
}
DEVICE void copy_left(const Arguments& args, const Tile& tile, const Ring& ring, Offset slab) {
    ring.loaded().arrive_after_box<LEFT_DIES>(ring.slab(), LEFT_MAP, (first_slab(args) + slab) * ROW_BYTES, tile.first_row, LEFT_BYTES);
}
#else
constexpr u32 LEFT_LOADERS = LOADERS;
// A loader does not wait for its own copies, and so cannot publish them.
constexpr bool WORKERS_PUBLISH = LEFT_COPIED;

DEVICE void prepare_left(const Arguments& args, const Tile& tile) { load_left<true>(args, tile, nullptr, first_slab(args)); }
DEVICE void copy_left(const Arguments& args, const Tile& tile, const Ring& ring, Offset slab) {
    load_left(args, tile, ring.slab(), first_slab(args) + slab);
    if (LEFT_COPIED) return ring.loaded().arrive_after_copies();
    publish_slabs();
    ring.loaded().arrive();
}
#endif

DEVICE void load_tiles(const Arguments& args) {
    // Weights do not depend on the previous kernel, so the first ones arrive while it still runs.
    const Tile first = own_tile(args, block_x());
    if (loader_index() < lesser<Offset>(STAGES, own_slabs(args))) copy_weights(args, first, Ring{loader_index()}, loader_index());
    prefetch_weights(args, first, first_slab(args));
    prepare_left(args, first);
    if (SPLIT > 1) cluster_wait();
    take_turn();

    Ring ring;
    if (LEFT_LOADERS == LOADERS || loader_index() < LEFT_LOADERS) each_tile(args, [&](const Tile& tile, bool is_first) {
        const auto load = [&](Offset slab) {
            if (!RESIDENT && ring.round > 0) ring.multiplied().wait((ring.round - 1) % 2);
            if (!RESIDENT && loader_index() == 0 && !(is_first && slab < STAGES)) copy_weights(args, tile, ring, slab);
            copy_left(args, tile, ring, slab);
            ring.advance();
        };
        // Unrolling turns a window's taps into constants.
        if (STEPS <= MOST_UNROLLED) { EACH(STEPS) if (e < own_slabs(args)) load(e); }
        else { NO_UNROLL for (Offset slab = 0; slab < own_slabs(args); slab++) load(slab); }
    });
    // A thread's copies must not outlive it.
    commit_copies();
    wait_for_copies<0>();
    // The workers' last cluster barrier counts every thread.
    if (PAIRED) sync_warp(), cluster_arrive(), cluster_wait();
}

// A worker's way round the ring.
struct Worker {
    Sums sums{shuffle_bits(thread_index() / LANES, 0)};
    Ring ring, previous;

    // Starts on a tile's next slab.
    DEVICE void multiply(bool is_first) {
        ring.loaded().wait(ring.round % 2);
        if (WORKERS_PUBLISH) publish_slabs();
        start_multiplying<1>(sums, ring.slab());
        if (!RESIDENT) finish_multiplying<1>(sums);
        if (!is_first) release_previous();
        previous = ring;
        ring.advance();
    }

    DEVICE void finish_tile() {
        finish_multiplying<0>(sums);
        release_previous();
    }

    DEVICE void release_previous() const {
        if (RESIDENT || thread_index() % LANES >= PARTNERS) return;
        if (PAIRED) previous.multiplied().arrive_in_block(thread_index() % LANES);
        else previous.multiplied().arrive();
    }
};

#if DEFERRED_SUMS
// A tile's last slots wait in spare registers. They are stored a few at a time while the matrix units, which would
// otherwise idle, work on the next tile's first TURNS slabs.
constexpr u32 DEFERRED_SLOTS = DEFERRED_SUMS / WIDTH, PROMPT_SLOTS = SLOTS - DEFERRED_SLOTS;
constexpr u32 TURNS = STEPS < DEFERRED_SLOTS ? STEPS : DEFERRED_SLOTS;

struct Deferred {
    Tile tile;
    Sums sums;
    Epilogue epilogue;

    template <u32 FIRST, u32 END> DEVICE void store(const Arguments& args) { epilogue.store_slots<FIRST, END>(args, tile, sums); }

    template <u32 TURN = 0> DEVICE void take_turns_with(const Arguments& args, Worker& worker, bool exists) {
        worker.multiply(TURN == 0);
        if (exists) store<PROMPT_SLOTS + TURN * DEFERRED_SLOTS / TURNS, PROMPT_SLOTS + (TURN + 1) * DEFERRED_SLOTS / TURNS>(args);
        if constexpr (TURN + 1 < TURNS) take_turns_with<TURN + 1>(args, worker, exists);
    }
};

DEVICE void multiply_tiles(const Arguments& args) {
    Worker worker;
    Deferred deferred = {own_tile(args, block_x()), worker.sums};
    take_turn();
    each_tile(args, [&](const Tile& tile, bool is_first) {
        worker.sums.clear();
        deferred.take_turns_with(args, worker, !is_first);
        NO_UNROLL for (Offset slab = TURNS; slab < STEPS; slab++) worker.multiply(false);
        deferred.epilogue.locate(args, tile, worker.sums);
        deferred.epilogue.fetch(args);
        worker.finish_tile();
        deferred.tile = tile, deferred.sums = worker.sums;
        deferred.store<0, PROMPT_SLOTS>(args);
    });
    deferred.store<PROMPT_SLOTS, SLOTS>(args);
}
#else
DEVICE void multiply_tiles(const Arguments& args) {
    Worker worker;
    each_tile(args, [&](const Tile& tile, bool is_first) {
        Epilogue epilogue;
        epilogue.locate(args, tile, worker.sums);
        worker.sums.clear();
        if (SPLIT > 1) cluster_wait();
        if (is_first) take_turn();
        epilogue.fetch(args);
        NO_UNROLL for (Offset slab = 0; slab < own_slabs(args); slab++) worker.multiply(slab == 0);
        worker.finish_tile();
        epilogue.store(args, tile, worker.sums);
    });
}
#endif

KERNEL(THREADS, BLOCKS) void product_pipelined(const __grid_constant__ Arguments args) {
    if (thread_index() < STAGES) {
        const Ring ring = {thread_index()};
        ring.loaded().reset(LEFT_LOADERS + 1);
        ring.multiplied().reset(PARTNERS * WORKERS / LANES);
        publish_slabs();
    }
    join_cluster(args, own_tile(args, block_x()));
    if (PAIRED) cluster_arrive();
    sync_block();
    // A pair's first copies already count on each other's barriers.
    if (PAIRED) cluster_wait();
    if (thread_index() >= WORKERS) {
#if WORKER_REGISTERS
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LOADER_REGISTERS));
#endif
        load_tiles(args);
    } else {
#if WORKER_REGISTERS
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(WORKER_REGISTERS));
#endif
        multiply_tiles(args);
        // A block must not end while its partner can still reach it.
        if (PAIRED) cluster_arrive(), cluster_wait();
    }
}
