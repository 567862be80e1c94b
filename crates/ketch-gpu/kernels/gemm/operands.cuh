// Brings A and B into K tiles, with the last PRODUCERS threads of the block. `Side` is `TileA` or `TileB`.

#include "gemm/chunks.cuh"
#include "gemm/code_rows.cuh"

static_assert(PRODUCERS <= THREADS, "the producers are in the block");

// A GEMM lets the next kernel start only once it is running itself. Blocks that queue several kernels ahead take
// whatever places come free, and so pile up on a few multiprocessors.
DEVICE void pdl_wait_and_release() {
    wait_for_previous_kernel();
    release_next_kernel();
}

DEVICE u32 producer_index() { return thread_index() - (THREADS - PRODUCERS); }

// This thread's share of an operand's K tile: a chunk in every DOWNth row, one in each of its TURNS.
template <class Side> struct OwnChunks {
    static constexpr u32 ACROSS = Side::ROW_CHUNKS, DOWN = PRODUCERS / ACROSS, TURNS = (Side::LINES + DOWN - 1) / DOWN;

    static DEVICE u32 row(u32 turn) { return turn * DOWN + producer_index() / ACROSS; }
    static DEVICE bool exists(u32 turn) { return (turn + 1) * DOWN <= Side::LINES || row(turn) < Side::LINES; }

    static DEVICE u32 offset(u32 turn) {
        static_assert(PRODUCERS % ACROSS == 0, "a row has a thread for each chunk");
        // The swizzle repeats every eight rows.
        if (DOWN % 8 == 0) return Side::position(row(0), producer_index() % ACROSS) + turn * DOWN * Side::ROW_BYTES;
        return Side::position(row(turn), producer_index() % ACROSS);
    }

    // It is not `real` if it lies past the operand's edges.
    static DEVICE const void* source(const Arguments& args, const Tile& tile, Offset k_tile, u32 turn, bool& real) {
        const Offset chunk = k_tile * ACROSS + producer_index() % ACROSS;
        real = has_k(args, chunk * Side::CHUNK_K) & Side::has_line(args, tile, row(turn));
        return Side::chunk(args, tile.batch, Side::line(tile, row(turn)), chunk, real);
    }
};

// This thread's share of an operand's K tile that is computed.
template <class Side> struct ComputedRows {
    static constexpr u32 LINES = Side::LINES, ACROSS = Side::ROW_CHUNKS, CHUNK_K = Side::CHUNK_K;
    static constexpr u32 VECTORS = CHUNK_K / K_WIDTH, TURNS = (LINES * ACROSS + PRODUCERS - 1) / PRODUCERS;
    static_assert(CHUNK_K % K_WIDTH == 0 && PRODUCERS % ACROSS == 0, "a chunk is whole vectors, and has one thread");

    typename Side::Compute operands[TURNS][VECTORS];

    // Single elements are not neighbours along K, so neighbouring threads take neighbouring rows instead.
    // With a thread for each row, all arithmetic on K then folds to constants.
    static DEVICE u32 row(u32 turn) {
        return LINES == PRODUCERS && K_WIDTH == 1 ? producer_index()
               : K_WIDTH == 1                     ? (turn * PRODUCERS + producer_index()) % LINES
                                                  : (turn * PRODUCERS + producer_index()) / ACROSS;
    }
    static DEVICE u32 chunk(u32 turn) {
        return LINES == PRODUCERS && K_WIDTH == 1 ? turn
               : K_WIDTH == 1                     ? (turn * PRODUCERS + producer_index()) / LINES
                                                  : producer_index() % ACROSS;
    }
    static DEVICE bool exists(u32 turn) { return (turn + 1) * PRODUCERS <= LINES * ACROSS || turn * PRODUCERS + producer_index() < LINES * ACROSS; }
    static DEVICE Offset first_k(Offset k_tile, u32 turn, u32 vector) { return k_tile * TILE_K + chunk(turn) * CHUNK_K + vector * K_WIDTH; }

    DEVICE void fetch(const Arguments& args, const Tile& tile, Offset k_tile) {
        UNROLL for (u32 turn = 0; turn < TURNS; turn++) EACH(VECTORS) {
            if (!exists(turn)) continue;
            // Past the edges it loads the first line or vector again, which spares a branch.
            const Offset line = Side::has_line(args, tile, row(turn)) ? Side::line(tile, row(turn)) : 0, k = first_k(k_tile, turn, e);
            operands[turn][e].locate(args, tile.batch, line, has_k(args, k) ? k / K_WIDTH : 0);
            operands[turn][e].fetch(args);
        }
    }

    DEVICE void store(const Arguments& args, const Tile&, char* to, Offset k_tile) {
        Peaks<1> peaks;
        UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
            if (!exists(turn)) continue;
            typename Side::Number elements[CHUNK_K];
            UNROLL for (u32 vector = 0; vector < VECTORS; vector++) {
                typename Side::Number values[K_WIDTH];
                // What lies past K is not watched, so that the compiler can drop its loads.
                Peaks<1> seen = peaks;
                operands[turn][vector].evaluate(args, values, seen);
                const bool is_real = has_k(args, first_k(k_tile, turn, vector));
                if (is_real) peaks = seen;
                EACH(K_WIDTH) elements[vector * K_WIDTH + e] = is_real ? values[e] : 0;
            }
            store_pack<CHUNK_K>((typename Side::Element*)(to + Side::position(row(turn), chunk(turn))), elements);
        }
        peaks.report();
    }
};

// Both steps of `ComputedRows` or `CodeRows` at once.
template <class Rows> DEVICE void fetch_and_store(const Arguments& args, const Tile& tile, char* to, Offset k_tile) {
    Rows rows;
    rows.fetch(args, tile, k_tile);
    rows.store(args, tile, to, k_tile);
}

// Packed weights are padded to `args.k_tiles` K tiles and `args.padded_n` columns. Each `args.sharing` neighbours in the batch, such
// as a convolution's patches, have the same ones.
template <class Side> DEVICE const char* packed_rows(const Arguments& args, const Tile& tile, Offset k_tile) {
    return (const char*)(Side::weights(args) + ((tile.batch / args.sharing * args.k_tiles + k_tile) * args.padded_n + tile.first_column) * TILE_K);
}

// Asks L2 for the packed weights past those of the FIRST steps. The blocks that share them each ask for a part.
template <class Side, u32 FIRST> DEVICE void prefetch_weights(const Arguments& args, const Tile& tile) {
    if constexpr (Side::SUPPLY == Supply::Packed && !RESIDENT) {
        const Offset down = (args.m + TILE_M - 1) / TILE_M, sharer = tile.batch % args.sharing * down + tile.first_row / TILE_M;
        const Offset lines = (args.steps - FIRST) * STAGE_K_TILES * TILE_N;
        if (args.steps <= FIRST) return;
        NO_UNROLL for (Offset line = sharer * PRODUCERS + producer_index(); line < lines; line += args.sharing * down * PRODUCERS) {
            const Offset k_tile = first_k_tile(args) + FIRST * STAGE_K_TILES + line / TILE_N, row = line % TILE_N;
            if (k_tile < args.k_tiles && tile.first_column + row < args.padded_n) prefetch(packed_rows<Side>(args, tile, k_tile) + row * Side::ROW_BYTES);
        }
    }
}
