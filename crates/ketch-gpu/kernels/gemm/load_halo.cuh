// Fills the stages of `gemm/multistage.cu` where A is a halo. Its lines are the halo's positions.

#include "gemm/halo.cuh"
#include "gemm/operands.cuh"

static_assert(A::SUPPLY == Supply::Copied || (A::SUPPLY == Supply::Computed && K_WIDTH == TileA::CHUNK_K), "a halo comes in whole chunks");

// This thread's share of a halo: one chunk of every DOWNth position.
template <class Side> struct OwnPositions {
    static constexpr u32 DOWN = THREADS / Halo::CHUNKS, TURNS = (FILLED_POSITIONS + DOWN - 1) / DOWN;
    static_assert(THREADS % Halo::CHUNKS == 0, "a position has a thread for each chunk");

    static DEVICE u32 position(u32 turn) { return turn * DOWN + thread_index() / Halo::CHUNKS; }
    static DEVICE bool is_below(u32 turn, u32 end) { return (turn + 1) * DOWN <= end || position(turn) < end; }
    static DEVICE bool exists(u32 turn) { return is_below(turn, FILLED_POSITIONS); }
    static DEVICE u32 offset(u32 turn) { return HALO_OFFSET + thread_index() % Halo::CHUNKS * PLANE_BYTES + position(turn) * CHUNK_BYTES; }
    // Among all of the channels.
    static DEVICE Offset chunk(Offset k_tile) { return k_tile / STAGE_K_TILES * Halo::CHUNKS + thread_index() % Halo::CHUNKS; }

    static DEVICE const void* source(const Arguments& args, const Tile& tile, Offset k_tile, u32 turn, bool& real) {
        real = is_below(turn, Halo::POSITIONS);
        return Side::chunk(args, tile.batch, position(turn), chunk(k_tile), real);
    }
};

template <class Side> DEVICE void compute_halo(const Position& first, char* stage) {
    typedef OwnPositions<Side> Own;
    constexpr u32 AT_ONCE = Own::TURNS < Halo::COMPUTED_AT_ONCE ? Own::TURNS : Halo::COMPUTED_AT_ONCE;
    Peaks<1> peaks;
    NO_UNROLL for (u32 first_turn = 0; first_turn < Own::TURNS; first_turn += AT_ONCE) {
        typename Side::Compute operands[AT_ONCE];
        // Past the end it loads the last position again, which spares a branch.
        EACH(AT_ONCE) {
            operands[e].locate(first.args, first.tile.batch, lesser(Own::position(first_turn + e), Halo::POSITIONS - 1), Own::chunk(first.k_tile));
            operands[e].fetch(first.args);
        }
        UNROLL for (u32 slot = 0; slot < AT_ONCE; slot++) {
            typename Side::Number values[K_WIDTH];
            const u32 turn = first_turn + slot;
            operands[slot].evaluate(first.args, values, peaks);
            if (FILLED_POSITIONS > Halo::POSITIONS && Own::position(turn) == Halo::POSITIONS) EACH(K_WIDTH) values[e] = 0;
            if (Own::position(turn) < FILLED_POSITIONS) store_pack<K_WIDTH>((typename Side::Element*)(stage + Own::offset(turn)), values);
        }
    }
    peaks.report();
}

template <class Side> DEVICE void load_halo(const Position& first, char* stage) {
    if constexpr (Side::SUPPLY == Supply::Computed) compute_halo<Side>(first, stage);
    else copy_chunks<OwnPositions<Side>>(first.args, first.tile, stage, first.k_tile);
}

// This thread's chunks of a stage's weights. It leaves out the padding that no fragment has.
struct OwnWeights {
    static constexpr u32 ACROSS = TileB::ROW_CHUNKS, CHUNKS = TILE_N * ACROSS, TILE_TURNS = (CHUNKS + THREADS - 1) / THREADS;
    static constexpr u32 TURNS = STAGE_K_TILES * TILE_TURNS;

    // Within its K tile.
    static DEVICE u32 place(u32 turn) { return turn % TILE_TURNS * THREADS + thread_index(); }
    static DEVICE u32 offset(u32 turn) { return turn / TILE_TURNS * K_TILE_BYTES + place(turn) * CHUNK_BYTES; }
    static DEVICE bool exists(u32 turn) {
        const u32 before = turn / TILE_TURNS * ACROSS, row = place(turn) / ACROSS;
        const bool is_used = before + ACROSS <= STAGE_CHUNKS || before + (place(turn) ^ row) % ACROSS < 2 * WARPS_K * STAGE_TURNS;
        return is_used && (CHUNKS % THREADS == 0 || place(turn) < CHUNKS);
    }
    static DEVICE const void* source(const Arguments& args, const Tile& tile, Offset k_tile, u32 turn, bool& real) {
        real = args.padded_n % TILE_N == 0 || tile.first_column + place(turn) / ACROSS < args.padded_n;
        return packed_rows<TileB>(args, tile, k_tile + turn / TILE_TURNS) + place(turn) * CHUNK_BYTES;
    }
};

DEVICE void load_stage(const Position& first, char* stage, bool wants_a, bool wants_b) {
    if (wants_a) load_halo<TileA>(first, stage);
    if (wants_b) copy_chunks<OwnWeights>(first.args, first.tile, stage, first.k_tile);
}

// The copies of the first halo, worked out before the PDL wait.
template <class Side> struct FirstHalo {
    typedef OwnPositions<Side> Own;
    static constexpr u32 MOST_COPIES = 12;
    static constexpr bool IS_AHEAD = Side::SUPPLY == Supply::Copied && Own::TURNS <= MOST_COPIES;

    const void* sources[Own::TURNS];
    bool real[Own::TURNS];

    DEVICE FirstHalo(const Arguments& args, const Tile& tile) {
        if constexpr (IS_AHEAD) EACH(Own::TURNS) {
            sources[e] = Own::source(args, tile, first_k_tile(args), e, real[e]);
            settle_copy(shared_memory() + Own::offset(0), sources[e], real[e]);
        }
    }

    DEVICE void load_a(const Position& first, char* stage, u32 step) const {
        if (!IS_AHEAD || step > 0) load_halo<Side>(first, stage);
        else EACH(Own::TURNS) if (Own::exists(e)) copy_async(stage + Own::offset(e), sources[e], real[e]);
    }
};
typedef FirstHalo<TileA> FirstStages;

// A halo that is computed is not loaded until it is stored.
template <class Side> struct HeldHalo {
    HeldChunks<OwnPositions<Side>> positions;
    HeldChunks<OwnWeights> weights;

    DEVICE void fetch(const Position& first) {
        if constexpr (Side::SUPPLY == Supply::Copied) positions.fetch(first.args, first.tile, first.k_tile);
        weights.fetch(first.args, first.tile, first.k_tile);
    }
    DEVICE void store(const Position& first, char* stage) {
        if constexpr (Side::SUPPLY == Supply::Copied) positions.store(first.args, first.tile, stage, first.k_tile);
        else compute_halo<Side>(first, stage);
        weights.store(first.args, first.tile, stage, first.k_tile);
    }
};
typedef HeldHalo<TileA> HeldStage;
