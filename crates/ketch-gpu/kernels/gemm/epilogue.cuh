// Takes a tile's accumulators through `Result`, in vectors of WIDTH, with the first CONSUMERS threads of the block.
//
// If one warp has all of K, each thread finishes its own accumulators. With split-K or sliced-K, the partial sums meet in
// shared memory, and each of the cluster's CLUSTER_K blocks finishes some of the rows.
// The operands of BATCH vectors are loaded together, one batch ahead. The first loads overlap the main loop.

#include MULTIPLY
#include "gemm/row_norm.cuh"

constexpr u32 PARTS = CLUSTER_K * WARPS_K, OWN_ROWS = (TILE_M + CLUSTER_K - 1) / CLUSTER_K;
constexpr u32 ROW_VECTORS = TILE_N / WIDTH, RUN_VECTORS = RUN_COLUMNS / WIDTH;
constexpr u32 SLOTS = PARTS == 1 ? Accumulators::RUNS * RUN_VECTORS : (OWN_ROWS * ROW_VECTORS + CONSUMERS - 1) / CONSUMERS;

// Partial sums reuse the stages, unless other blocks send them while this one may still be multiplying. They are followed
// by the mbarrier that counts them in.
constexpr u32 PARTIAL_OFFSET = CLUSTER_K > 1 ? STAGES * STAGE_BYTES : 0, PARTIAL_PITCH = TILE_N + 4;
constexpr u32 PARTIAL_END = PARTS == 1 ? 0 : PARTIAL_OFFSET + PARTS * OWN_ROWS * PARTIAL_PITCH * sizeof(Accumulator) + MBARRIER_BYTES;

static_assert(RUN_COLUMNS % WIDTH == 0 && sizeof(Accumulator) == 4, "a run of accumulators is whole vectors, of words");
static_assert(PARTS == 1 || RUN_COLUMNS == 8, "partial sums are sent eight at a time");
static_assert(PARTIAL_END <= SHARED_BYTES, "the partial sums fit");

DEVICE void* mbarrier() { return shared_memory() + (PARTIAL_END - MBARRIER_BYTES); }

// Tells the cluster that this block is ready for partial sums. A `cluster_wait` must come before they are sent.
DEVICE void join_cluster(const Arguments& args, const Tile& tile) {
    if constexpr (CLUSTER_K > 1) {
        const Offset rows = lesser<Offset>(TILE_M, args.m - tile.first_row), before = lesser<Offset>(rows, cluster_rank() * OWN_ROWS);
        if (thread_index() == 0) open_mbarrier(mbarrier(), PARTS * lesser<Offset>(OWN_ROWS, rows - before) * TILE_N * sizeof(Accumulator));
        cluster_arrive();
    }
}

// Each loop over slots or runs is a template that calls itself, so that every index into registers is a constant
// before the optimiser sees it.
struct Epilogue {
    Result results[2 * BATCH];
    bool real[2 * BATCH];
    RowMoments<Peaks<(SLOTS > 1 ? 2 : 0)>, Accumulators::OWN_ROWS> peaks;
    RowScales<Accumulators> row_scales;

    // Where a slot's vector starts in the tile.
    template <u32 SLOT> static DEVICE u32 row_of(const Accumulators& accumulators) {
        return PARTS == 1 ? accumulators.row(SLOT / RUN_VECTORS) : cluster_rank() * OWN_ROWS + (SLOT * CONSUMERS + thread_index()) / ROW_VECTORS;
    }
    template <u32 SLOT> static DEVICE u32 column_of(const Accumulators& accumulators) {
        return PARTS == 1 ? accumulators.column(SLOT / RUN_VECTORS) + SLOT % RUN_VECTORS * WIDTH : (SLOT * CONSUMERS + thread_index()) % ROW_VECTORS * WIDTH;
    }

    // This and `fetch` go from SLOT to the end of its batch.
    template <u32 SLOT = 0> DEVICE void locate(const Arguments& args, const Tile& tile, const Accumulators& accumulators) {
        if constexpr (SLOT < SLOTS) {
            constexpr u32 HELD = SLOT % (2 * BATCH);
            const u32 vector = SLOT * CONSUMERS + thread_index(), row = row_of<SLOT>(accumulators), column = column_of<SLOT>(accumulators);
            const bool has_row = (PARTS == 1 || row < TILE_M) & tile.has_row(args, row) & is_in_result(args, tile.batch, tile.first_row + row);
            const bool has_column = tile.has_column(args, column);
            real[HELD] = has_row & has_column & (PARTS == 1 || vector < OWN_ROWS * ROW_VECTORS);
            // Past the edges it loads for the tile's corner. With no branch, equal loads of a bias are made once.
            results[HELD].locate(args, tile.batch, tile.first_row + (has_row ? row : 0), (tile.first_column + (has_column ? column : 0)) / WIDTH);
            if constexpr ((SLOT + 1) % BATCH != 0) locate<SLOT + 1>(args, tile, accumulators);
        }
    }

    template <u32 SLOT = 0> DEVICE void fetch(const Arguments& args) {
        if constexpr (SLOT < SLOTS) {
            results[SLOT % (2 * BATCH)].fetch(args);
            if constexpr ((SLOT + 1) % BATCH != 0) fetch<SLOT + 1>(args);
        }
    }

    // Follows `locate` and `fetch`.
    DEVICE void store(const Arguments& args, const Tile& tile, const Accumulators& accumulators) {
        Accumulator* partial = (Accumulator*)(shared_memory() + PARTIAL_OFFSET);
        if constexpr (PARTS > 1) {
            send_from<0>(args, tile, accumulators, partial);
            if constexpr (CLUSTER_K > 1) wait_for_mbarrier(mbarrier());
            else sync_block();
        }
        store_slots<0, SLOTS>(args, tile, accumulators, partial);
    }

    // Stores the slots from SLOT up to END, which is past it. It follows the storing of those before.
    template <u32 SLOT, u32 END> DEVICE void store_slots(const Arguments& args, const Tile& tile, const Accumulators& accumulators, const Accumulator* partial = nullptr) {
        if constexpr (SLOT % BATCH == 0) {
            locate<SLOT + BATCH>(args, tile, accumulators);
            fetch<SLOT + BATCH>(args);
        }
        constexpr u32 RUN = SLOT / RUN_VECTORS, OWN_ROW = PARTS == 1 ? RUN % Accumulators::OWN_ROWS : 0;
        peaks.enter_row<OWN_ROW>();
        if (real[SLOT % (2 * BATCH)]) {
            Accumulator values[WIDTH] = {};
            if constexpr (PARTS == 1) accumulators.read<RUN, SLOT % RUN_VECTORS * WIDTH, WIDTH>(values), row_scales.apply<RUN>(values);
            else add_parts(values, partial, SLOT * CONSUMERS + thread_index());
            results[SLOT % (2 * BATCH)].store(args, values, peaks);
        }
        peaks.leave_row<OWN_ROW>();
        if constexpr (PARTS > 1) peaks.store_of_vector(args, tile, row_of<SLOT>(accumulators), column_of<SLOT>(accumulators), real[SLOT % (2 * BATCH)]);
        else if constexpr (SLOT + 1 == SLOTS) peaks.store_of_rows(args, tile, accumulators);
        if constexpr (SLOT + 1 < END) store_slots<SLOT + 1, END>(args, tile, accumulators, partial);
        if constexpr (SLOT + 1 == SLOTS) peaks.report();
    }

    // Sends partial sums to the blocks that finish their rows.
    template <u32 RUN> DEVICE void send_from(const Arguments& args, const Tile& tile, const Accumulators& accumulators, Accumulator* partial) {
        const u32 row = accumulators.row(RUN), part = cluster_rank() * WARPS_K + accumulators.k_slice;
        if (tile.has_row(args, row)) {
            Accumulator* to = partial + (part * OWN_ROWS + row % OWN_ROWS) * PARTIAL_PITCH + accumulators.column(RUN);
            Accumulator run[8];
            accumulators.read<RUN, 0, RUN_COLUMNS>(run), row_scales.apply<RUN>(run);
            UNROLL for (u32 half = 0; half < 8; half += 4) {
                float values[4];  // Only the bits matter.
                EACH(4) values[e] = reinterpret<float>(run[half + e]);
                if constexpr (CLUSTER_K > 1) store_in_cluster(to + half, row / OWN_ROWS, values, mbarrier());
                else store_pack<4>((float*)to + half, values);
            }
        }
        if constexpr (RUN + 1 < Accumulators::RUNS) send_from<RUN + 1>(args, tile, accumulators, partial);
    }

    static DEVICE void add_parts(Accumulator (&values)[WIDTH], const Accumulator* partial, u32 vector) {
        UNROLL for (u32 part = 0; part < PARTS; part++) {
            Pack<Accumulator, WIDTH> pack;
            pack.load<WIDTH>(partial + (part * OWN_ROWS + vector / ROW_VECTORS) * PARTIAL_PITCH + vector % ROW_VECTORS * WIDTH, true);
            EACH(WIDTH) values[e] += pack[e];
        }
    }
};
