// Products with weights on Hopper, with warps that only load and warps that only multiply.
//
// The stages form a ring. Each has a barrier that fills when its slab has landed, and one that fills when it has been
// multiplied. The copy engine brings the weights. A block stays for many tiles, so that the next tile's slabs arrive
// during this one's epilogue. If WORKER_REGISTERS is not zero, the loaders give up registers to the multiplying warps.
// If PAIRED, a cluster's two blocks take tiles one above the other, and each fetches half of the weights for both.

constexpr u32 BARRIER_BYTES = 8, PARTNERS = PAIRED ? 2 : 1;

struct Barrier {
    u32 address;

    DEVICE void reset(u32 arrivals) const { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory"); }
    DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory"); }
    DEVICE void arrive_in_block(u32 rank) const {
        asm volatile("{\n.reg .b32 at;\nmapa.shared::cluster.u32 at, %0, %1;\nmbarrier.arrive.shared::cluster.b64 _, [at];\n}"
                     ::"r"(address), "r"(rank) : "memory");
    }
    // Arrives once this thread's asynchronous copies so far have landed.
    DEVICE void arrive_after_copies() const { asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory"); }

    // Has the copy engine bring some bytes, and arrive when they have landed.
    DEVICE void arrive_after_bulk_copy(char* shared, const char* global, u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
#if PAIRED
        const u32 half = block_z() * (bytes / 2);
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
                     ::"r"(shared_address(shared + half)), "l"(global + half), "r"(bytes / 2), "r"(address), "h"((u16)3) : "memory");
#else
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     ::"r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(address) : "memory");
#endif
    }

    // Waits until the barrier has filled for the round of this parity.
    DEVICE void wait(u32 parity) const {
        asm volatile("{\n.reg .pred done;\nagain:\nmbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n@!done bra again;\n}"
                     ::"r"(address), "r"(parity) : "memory");
    }
};

// A position in the ring.
struct Ring {
    u32 stage = 0, round = 0;

    DEVICE char* slab() const { return shared_memory() + stage * SLAB_BYTES; }
    DEVICE Barrier loaded() const { return {shared_address(shared_memory()) + BARRIERS_OFFSET + stage * BARRIER_BYTES}; }
    DEVICE Barrier multiplied() const { return {loaded().address + STAGES * BARRIER_BYTES}; }
    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, round++;
    }
};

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

DEVICE void load_tiles(const Arguments& args) {
    // Weights do not depend on the previous kernel, so the first ones arrive while it still runs.
    const Tile first = own_tile(args, block_x());
    if (loader_index() < lesser<Offset>(STAGES, own_slabs(args))) copy_weights(args, first, Ring{loader_index()}, loader_index());
    prefetch_weights(args, first, first_slab(args));
    load_left<true>(args, first, nullptr, first_slab(args));
    if (SPLIT > 1) cluster_wait();
    take_turn();

    Ring ring;
    each_tile(args, [&](const Tile& tile, bool is_first) {
        const auto load = [&](Offset slab) {
            if (!RESIDENT && ring.round > 0) ring.multiplied().wait((ring.round - 1) % 2);
            if (!RESIDENT && loader_index() == 0 && !(is_first && slab < STAGES)) copy_weights(args, tile, ring, slab);
            load_left(args, tile, ring.slab(), first_slab(args) + slab);
            if (LEFT_COPIED) {
                ring.loaded().arrive_after_copies();
            } else {
                publish_slabs();
                ring.loaded().arrive();
            }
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
    if (PAIRED) cluster_arrive(), cluster_wait();
}

DEVICE void multiply_tiles(const Arguments& args) {
    Sums sums(shuffle_bits(thread_index() / LANES, 0));
    Ring ring, previous;
    const auto release_previous = [&] {
        if (RESIDENT || thread_index() % LANES >= PARTNERS) return;
        if (PAIRED) previous.multiplied().arrive_in_block(thread_index() % LANES);
        else previous.multiplied().arrive();
    };
    each_tile(args, [&](const Tile& tile, bool is_first) {
        Epilogue epilogue;
        epilogue.locate(args, tile, sums);
        sums.clear();
        if (SPLIT > 1) cluster_wait();
        if (is_first) take_turn();
        epilogue.fetch(args);
        NO_UNROLL for (Offset slab = 0; slab < own_slabs(args); slab++) {
            ring.loaded().wait(ring.round % 2);
            if (LEFT_COPIED) publish_slabs();
            start_multiplying<1>(sums, ring.slab());
            if (!RESIDENT) finish_multiplying<1>(sums);
            if (slab > 0) release_previous();
            previous = ring;
            ring.advance();
        }
        finish_multiplying<0>(sums);
        release_previous();
        epilogue.store(args, tile, sums);
    });
    // A block must not end while its partner can still reach it.
    if (PAIRED) cluster_arrive(), cluster_wait();
}

KERNEL(THREADS, BLOCKS) void product_pipelined(const Arguments args) {
    if (thread_index() < STAGES) {
        const Ring ring = {thread_index()};
        ring.loaded().reset(LOADERS + 1);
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
    }
}
