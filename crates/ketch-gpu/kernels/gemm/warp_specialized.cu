// A warp-specialized GEMM on Hopper: producer warps only load, and consumer warps only multiply.
//
// Blocks are persistent if TILE_STRIDE is not zero: each makes many tiles, so that the next one's K tiles arrive during this
// one's epilogue. If CONSUMER_REGISTERS is not zero, the producers give up registers to the consumers. With MULTICAST, a
// cluster's two blocks take tiles one above the other and share the weights.

#include "gemm/tma_ring.cuh"

// K is fixed, so that every block of a cluster has some of it.
constexpr Offset STEPS = Arguments::steps;
constexpr bool HAS_WEIGHTS = B::SUPPLY == Supply::Packed, HAS_CODES = B::SUPPLY == Supply::Codes;
constexpr u32 BUSY_PRODUCERS = FILLERS<TileA> > FILLERS<TileB> ? FILLERS<TileA> : FILLERS<TileB>;

static_assert(PRODUCERS + CONSUMERS == THREADS && PRODUCERS % 128 == 0 && CONSUMERS % 128 == 0, "each role is whole warpgroups");
static_assert(MULTIPLIES_IN_BACKGROUND && SPLIT_K == CLUSTER_K, "it is for Hopper");
static_assert(!MULTICAST || (HAS_WEIGHTS && SPLIT_K == 1), "a cluster either shares weights or splits K");
static_assert(!TILE_STRIDE || (!RESIDENT && SPLIT_K == 1), "a persistent block reuses its stages, and has all of K");
static_assert(!DEFERRED_ACCUMULATORS || (TILE_STRIDE && PARTS == 1), "a deferred epilogue overlaps a later tile");

DEVICE Offset own_k_tiles(const Arguments& args) { return args.k_tiles % SPLIT_K == 0 ? STEPS : lesser<Offset>(STEPS, args.k_tiles - first_k_tile(args)); }

// The tile for this block among a cluster's work. There are `args.tiles` of those.
DEVICE Tile own_tile(const Arguments& args, Offset number) {
    const Offset across = (args.n + TILE_N - 1) / TILE_N;
    return Tile(args, MULTICAST ? (number / across * 2 + block_z()) * across + number % across : number);
}

// Calls visit(tile, is_first) for each of this block's tiles.
template <class Visit> DEVICE void each_tile(const Arguments& args, Visit visit) {
    Offset number = block_x();
    NO_UNROLL do visit(own_tile(args, number), number == block_x());
    while (TILE_STRIDE && (number += TILE_STRIDE) < args.tiles);
}

// A cluster barrier can overtake the partner's arrivals at `empty`, which are a fault if they find this block gone.
DEVICE void await_last_releases(Ring ring) {
    NO_UNROLL for (u32 stage = 0; stage < STAGES; stage++, ring.advance())
        if (ring.round > 0) mbarrier_wait(ring.empty(), (ring.round - 1) % 2);
}

DEVICE void load_tiles(const Arguments& args) {
    // Weights do not depend on the previous kernel, so the first ones arrive while it still runs.
    const Tile first = own_tile(args, block_x());
    if (HAS_WEIGHTS && producer_index() < lesser<Offset>(STAGES, own_k_tiles(args)))
        fill<TileB>(args, first, Ring{producer_index()}, first_k_tile(args) + producer_index());
    prefetch_weights<TileB, STAGES>(args, first);
    prepare_to_fill<TileA>(args, first);
    // The codes of two K tiles are loaded while those of the two before are unpacked. All loads share one scoreboard, so a
    // thread that waits for any waits for all: they cannot take turns.
    CodeRows<TileB> codes[2], next_codes[2];
    EACH(2) codes[e].fetch(args, first, first_k_tile(args) + e);
    if (SPLIT_K > 1) cluster_wait();
    pdl_wait_and_release();

    Ring ring;
    if (BUSY_PRODUCERS == PRODUCERS || producer_index() == 0) each_tile(args, [&](const Tile& tile, bool is_first) {
        const auto load = [&](Offset step, const CodeRows<TileB>& own_codes) {
            const Offset k_tile = first_k_tile(args) + step;
            const auto fill_a = [&] {
                if (FILLERS<TileA> == BUSY_PRODUCERS || producer_index() == 0) fill<TileA>(args, tile, ring, k_tile);
            };
            if (!RESIDENT && ring.round > 0) mbarrier_wait(ring.empty(), (ring.round - 1) % 2);
            if (HAS_CODES) fill_a();
            if (!HAS_WEIGHTS || (!RESIDENT && producer_index() == 0 && !(is_first && step < STAGES))) fill<TileB>(args, tile, ring, k_tile, own_codes);
            if (!HAS_CODES) fill_a();
            ring.advance();
        };
        if (!is_first) EACH(2) codes[e].fetch(args, tile, first_k_tile(args) + e);
        // Unrolling turns a window's taps into constants.
        constexpr u32 UNROLLED = HAS_CODES ? 2 : STEPS <= MOST_UNROLLED ? STEPS : 1;
        NO_UNROLL for (Offset step = 0; step < (UNROLLED == STEPS ? 1 : own_k_tiles(args)); step += UNROLLED) {
            EACH(2) next_codes[e].fetch(args, tile, first_k_tile(args) + step + 2 + e);
            EACH(UNROLLED) if (step + e < own_k_tiles(args)) load(step + e, codes[e % 2]);
            EACH(2) codes[e] = next_codes[e];
        }
    });
    // A thread's copies must not outlive it.
    commit_copies();
    wait_for_copies<0>();
    if (MULTICAST && !RESIDENT && producer_index() == 0) await_last_releases(ring);
    // The consumers' last cluster barrier counts every thread.
    if (MULTICAST) sync_warp(), cluster_arrive(), cluster_wait();
}

// A consumer's way round the ring.
struct Consumer {
    Multiplier multiplier{shuffle_bits(thread_index() / LANES, 0)};
    Ring ring, previous;

    // Starts on one of a tile's K tiles, which come in order.
    DEVICE void multiply(const Arguments& args, const Tile& tile, Offset step) {
        const Position at = {args, tile, first_k_tile(args) + step};
        mbarrier_wait(ring.full(), ring.round % 2);
        if (NEEDS_CONSUMERS_FENCE<TileA> || NEEDS_CONSUMERS_FENCE<TileB>) fence_shared_for_mma();
        multiplier.start<1>(at, ring.k_tile());
        if (!RESIDENT) multiplier.finish<1>();
        if (step > 0) release_previous();
        previous = ring;
        ring.advance();
    }

    DEVICE void finish_tile() {
        multiplier.complete();
        release_previous();
    }

    DEVICE void release_previous() const {
        // One lane speaks for its warp, all of which has read raw bytes.
        if (!RESIDENT && TileA::PASSES_REGISTERS) sync_warp();
        if (RESIDENT || thread_index() % LANES >= PARTNERS) return;
        if (MULTICAST) mbarrier_arrive_in_block(previous.empty(), thread_index() % LANES);
        else mbarrier_arrive(previous.empty());
    }
};

DEVICE void multiply_tiles(const Arguments& args) {
    Consumer consumer;
    Accumulators& accumulators = consumer.multiplier.accumulators;
    each_tile(args, [&](const Tile& tile, bool is_first) {
        Epilogue epilogue;
        epilogue.locate(args, tile, accumulators);
        accumulators.clear();
        if (SPLIT_K > 1) cluster_wait();
        if (is_first) pdl_wait_and_release();
        consumer.multiplier.prepare({args, tile, first_k_tile(args)});
        epilogue.fetch(args);
        epilogue.row_scales.fetch(args, tile, accumulators);
        // A block's only tile must wait for its first K tile anyway. A later one finds that there already.
        if (!TILE_STRIDE) epilogue.row_scales.finish(args, tile, accumulators);
        NO_UNROLL for (Offset step = 0; step < own_k_tiles(args); step++) consumer.multiply(args, tile, step);
        if (TILE_STRIDE) epilogue.row_scales.finish(args, tile, accumulators);
        consumer.finish_tile();
        epilogue.store(args, tile, accumulators);
    });
}

// A tile's last COUNT slots, which wait in spare registers. They are stored a few at a time while tensor cores, which would
// otherwise idle, work on the next tile's first TURNS K tiles.
template <u32 COUNT> struct Deferred {
    static constexpr u32 PROMPT = SLOTS - COUNT, TURNS = STEPS < COUNT ? STEPS : COUNT;
    Tile tile;
    Accumulators accumulators;
    Epilogue epilogue;

    template <u32 FIRST, u32 END> DEVICE void store(const Arguments& args) { epilogue.store_slots<FIRST, END>(args, tile, accumulators); }

    template <u32 TURN = 0> DEVICE void take_turns_with(const Arguments& args, Consumer& consumer, const Tile& next, bool exists) {
        consumer.multiply(args, next, TURN);
        if (exists) store<PROMPT + TURN * COUNT / TURNS, PROMPT + (TURN + 1) * COUNT / TURNS>(args);
        if constexpr (TURN + 1 < TURNS) take_turns_with<TURN + 1>(args, consumer, next, exists);
    }
};

template <u32 COUNT> DEVICE void multiply_tiles_deferring(const Arguments& args) {
    Consumer consumer;
    Accumulators& accumulators = consumer.multiplier.accumulators;
    Deferred<COUNT> deferred = {own_tile(args, block_x()), accumulators};
    pdl_wait_and_release();
    each_tile(args, [&](const Tile& tile, bool is_first) {
        accumulators.clear();
        consumer.multiplier.prepare({args, tile, 0});
        deferred.take_turns_with(args, consumer, tile, !is_first);
        deferred.epilogue.row_scales.fetch(args, tile, accumulators);
        NO_UNROLL for (Offset step = Deferred<COUNT>::TURNS; step < STEPS; step++) consumer.multiply(args, tile, step);
        deferred.epilogue.locate(args, tile, accumulators);
        deferred.epilogue.fetch(args);
        deferred.epilogue.row_scales.finish(args, tile, accumulators);
        consumer.finish_tile();
        deferred.tile = tile, deferred.accumulators = accumulators;
        deferred.template store<0, Deferred<COUNT>::PROMPT>(args);
    });
    deferred.template store<Deferred<COUNT>::PROMPT, SLOTS>(args);
}

KERNEL(THREADS, BLOCKS) void gemm_warp_specialized(const __grid_constant__ Arguments args) {
    if (thread_index() < STAGES) {
        const Ring ring = {thread_index()};
        mbarrier_init(ring.full(), FILLERS<TileA> + FILLERS<TileB>);
        mbarrier_init(ring.empty(), PARTNERS * CONSUMERS / LANES);
        fence_async_proxy();
    }
    join_cluster(args, own_tile(args, block_x()));
    if (MULTICAST) cluster_arrive();
    sync_block();
    // With multicast, the first copies already count on each other's barriers.
    if (MULTICAST) cluster_wait();
    if (thread_index() >= CONSUMERS) {
        if constexpr (CONSUMER_REGISTERS > 0) release_registers<PRODUCER_REGISTERS>();
        load_tiles(args);
    } else {
        if constexpr (CONSUMER_REGISTERS > 0) acquire_registers<CONSUMER_REGISTERS>();
        if constexpr (DEFERRED_ACCUMULATORS > 0) multiply_tiles_deferring<DEFERRED_ACCUMULATORS / WIDTH>(args);
        else multiply_tiles(args);
        // A block must not end while its partner can still reach it.
        if (MULTICAST) cluster_arrive(), cluster_wait();
    }
}
