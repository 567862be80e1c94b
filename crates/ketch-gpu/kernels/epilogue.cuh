// Takes a tile's sums through `Result`, in vectors of WIDTH, with the first WORKERS threads of the block.
//
// If one warp has the whole depth, each thread finishes its own sums. Otherwise the partial sums meet in shared memory
// at PARTIAL_OFFSET, and each of the cluster's SPLIT blocks finishes some of the rows.
// The operands of BATCH vectors are loaded together, one batch ahead. The first loads overlap the multiplication.

constexpr u32 WORKERS = WARPS_DOWN * WARPS_ACROSS * WARPS_DEEP * LANES, PARTS = SPLIT * WARPS_DEEP;
constexpr u32 OWN_ROWS = (TILE_ROWS + SPLIT - 1) / SPLIT, PARTIAL_PITCH = TILE_COLUMNS + 4;
constexpr u32 ROW_VECTORS = TILE_COLUMNS / WIDTH, RUN_VECTORS = 8 / WIDTH;
constexpr u32 SLOTS = PARTS == 1 ? Sums::RUNS * RUN_VECTORS : (OWN_ROWS * ROW_VECTORS + WORKERS - 1) / WORKERS;

// A block's position in the product.
struct Tile {
    Offset batch, first_row, first_column;

    DEVICE Tile(const Arguments& args, Offset number) {
        const Offset across = (COLUMNS + TILE_COLUMNS - 1) / TILE_COLUMNS, down = (ROWS + TILE_ROWS - 1) / TILE_ROWS;
        first_column = number % across * TILE_COLUMNS;
        first_row = number / across % down * TILE_ROWS;
        batch = number / across / down;
    }
    DEVICE bool has_row(const Arguments& args, u32 row) const { return ROWS % TILE_ROWS == 0 || first_row + row < ROWS; }
    DEVICE bool has_column(const Arguments& args, u32 column) const {
        return COLUMNS % TILE_COLUMNS == 0 || first_column + column < COLUMNS;
    }
};

DEVICE u32 cluster_rank() { return SPLIT > 1 ? block_z() : 0; }

// The partial sums are followed by the mailbox that counts them in.
DEVICE void* mailbox() { return shared_memory() + PARTIAL_OFFSET + PARTS * OWN_ROWS * PARTIAL_PITCH * sizeof(Sum); }

// Tells the cluster that this block is ready for partial sums. A `cluster_wait` must come before they are sent.
DEVICE void join_cluster(const Arguments& args, const Tile& tile) {
#if SPLIT > 1
    const Offset rows = lesser<Offset>(TILE_ROWS, ROWS - tile.first_row), before = lesser<Offset>(rows, cluster_rank() * OWN_ROWS);
    if (thread_index() == 0) open_mailbox(mailbox(), PARTS * lesser<Offset>(OWN_ROWS, rows - before) * TILE_COLUMNS * sizeof(Sum));
    cluster_arrive();
#endif
}

// Each loop over slots or runs is a template that calls itself, so that every index into registers is a constant
// before the optimiser sees it.
struct Epilogue {
    Result results[2 * BATCH];
    bool real[2 * BATCH];

    // This and `fetch` go from SLOT to the end of its batch.
    template <u32 SLOT = 0> DEVICE void locate(const Arguments& args, const Tile& tile, const Sums& sums) {
        if constexpr (SLOT < SLOTS) {
            constexpr u32 RUN = SLOT / RUN_VECTORS, HELD = SLOT % (2 * BATCH);
            const u32 vector = SLOT * WORKERS + thread_index();
            const u32 row = PARTS == 1 ? sums.row(RUN) : cluster_rank() * OWN_ROWS + vector / ROW_VECTORS;
            const u32 column = PARTS == 1 ? sums.column(RUN) + SLOT % RUN_VECTORS * WIDTH : vector % ROW_VECTORS * WIDTH;
            const bool has_row = (PARTS == 1 || row < TILE_ROWS) & tile.has_row(args, row), has_column = tile.has_column(args, column);
            real[HELD] = has_row & has_column & (PARTS == 1 || vector < OWN_ROWS * ROW_VECTORS);
            // Past the edges it loads for the tile's corner. With no branch, equal loads of a bias are made once.
            results[HELD].locate(args, tile.batch, tile.first_row + (has_row ? row : 0), (tile.first_column + (has_column ? column : 0)) / WIDTH);
            if constexpr ((SLOT + 1) % BATCH != 0) locate<SLOT + 1>(args, tile, sums);
        }
    }

    template <u32 SLOT = 0> DEVICE void fetch(const Arguments& args) {
        if constexpr (SLOT < SLOTS) {
            results[SLOT % (2 * BATCH)].fetch(args);
            if constexpr ((SLOT + 1) % BATCH != 0) fetch<SLOT + 1>(args);
        }
    }

    // Follows `locate` and `fetch`.
    DEVICE void store(const Arguments& args, const Tile& tile, const Sums& sums) {
        Sum* partial = (Sum*)(shared_memory() + PARTIAL_OFFSET);
        if constexpr (PARTS > 1) {
            send_from<0>(args, tile, sums, partial);
#if SPLIT > 1
            wait_for_mail(mailbox());
#else
            sync_block();
#endif
        }
        store_slots<0, SLOTS>(args, tile, sums, partial);
    }

    // Stores the slots from SLOT up to END, which is past it. It follows the storing of those before.
    template <u32 SLOT, u32 END> DEVICE void store_slots(const Arguments& args, const Tile& tile, const Sums& sums, const Sum* partial = nullptr) {
        if constexpr (SLOT % BATCH == 0) {
            locate<SLOT + BATCH>(args, tile, sums);
            fetch<SLOT + BATCH>(args);
        }
        if (real[SLOT % (2 * BATCH)]) {
            Sum values[WIDTH] = {};
            if constexpr (PARTS == 1) sums.read<SLOT / RUN_VECTORS, SLOT % RUN_VECTORS * WIDTH, WIDTH>(values);
            else add_parts(values, partial, SLOT * WORKERS + thread_index());
            results[SLOT % (2 * BATCH)].store(args, values);
        }
        if constexpr (SLOT + 1 < END) store_slots<SLOT + 1, END>(args, tile, sums, partial);
    }

    // Sends partial sums to the blocks that finish their rows.
    template <u32 RUN> static DEVICE void send_from(const Arguments& args, const Tile& tile, const Sums& sums, Sum* partial) {
        const u32 row = sums.row(RUN), part = cluster_rank() * WARPS_DEEP + sums.layer;
        if (tile.has_row(args, row)) {
            Sum* to = partial + (part * OWN_ROWS + row % OWN_ROWS) * PARTIAL_PITCH + sums.column(RUN);
            Sum run[8];
            sums.read<RUN, 0, 8>(run);
            UNROLL for (u32 half = 0; half < 8; half += 4) {
                float values[4];  // Only the bits matter.
                EACH(4) values[e] = reinterpret<float>(run[half + e]);
#if SPLIT > 1
                store_in_cluster(to + half, row / OWN_ROWS, values, mailbox());
#else
                store_pack<4>((float*)to + half, values);
#endif
            }
        }
        if constexpr (RUN + 1 < Sums::RUNS) send_from<RUN + 1>(args, tile, sums, partial);
    }

    static DEVICE void add_parts(Sum (&values)[WIDTH], const Sum* partial, u32 vector) {
        UNROLL for (u32 part = 0; part < PARTS; part++) {
            Pack<Sum, WIDTH> pack;
            pack.load<WIDTH>(partial + (part * OWN_ROWS + vector / ROW_VECTORS) * PARTIAL_PITCH + vector % ROW_VECTORS * WIDTH, true);
            EACH(WIDTH) values[e] += pack[e];
        }
    }
};
