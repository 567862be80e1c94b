// Fills the stages of `gemm/multistage.cu` where A is a halo. Its lines are the halo's positions.

#include "gemm/halo.cuh"
#include "gemm/operands.cuh"

static_assert(A::SUPPLY == Supply::Copied || (A::SUPPLY == Supply::Computed && K_WIDTH == TileA::CHUNK_K), "a halo comes in whole chunks");

// This thread's share of a halo: one chunk of every DOWNth position.
struct OwnPositions {
    static constexpr u32 DOWN = THREADS / Halo::CHUNKS, TURNS = (FILLED_POSITIONS + DOWN - 1) / DOWN;
    static_assert(THREADS % Halo::CHUNKS == 0, "a position has a thread for each chunk");

    static DEVICE u32 position(u32 turn) { return turn * DOWN + thread_index() / Halo::CHUNKS; }
    static DEVICE bool is_below(u32 turn, u32 end) { return (turn + 1) * DOWN <= end || position(turn) < end; }
    static DEVICE char* place(char* stage, u32 turn) { return stage + HALO_OFFSET + thread_index() % Halo::CHUNKS * PLANE_BYTES + position(turn) * CHUNK_BYTES; }
    // Among all of the channels.
    static DEVICE Offset chunk(const Position& first) { return first.k_tile / STAGE_K_TILES * Halo::CHUNKS + thread_index() % Halo::CHUNKS; }

    template <class Side> static DEVICE const void* source(const Position& first, u32 turn, bool& real) {
        real = is_below(turn, Halo::POSITIONS);
        return Side::chunk(first.args, first.tile.batch, position(turn), chunk(first), real);
    }
};

template <class Side> DEVICE void compute_halo(const Position& first, char* stage) {
    typedef OwnPositions Own;
    constexpr u32 AT_ONCE = Own::TURNS < Halo::COMPUTED_AT_ONCE ? Own::TURNS : Halo::COMPUTED_AT_ONCE;
    Peaks<1> peaks;
    NO_UNROLL for (u32 first_turn = 0; first_turn < Own::TURNS; first_turn += AT_ONCE) {
        typename Side::Compute operands[AT_ONCE];
        // Past the end it loads the last position again, which spares a branch.
        EACH(AT_ONCE) {
            operands[e].locate(first.args, first.tile.batch, lesser(Own::position(first_turn + e), Halo::POSITIONS - 1), Own::chunk(first));
            operands[e].fetch(first.args);
        }
        UNROLL for (u32 slot = 0; slot < AT_ONCE; slot++) {
            typename Side::Number values[K_WIDTH];
            const u32 turn = first_turn + slot;
            operands[slot].evaluate(first.args, values, peaks);
            if (FILLED_POSITIONS > Halo::POSITIONS && Own::position(turn) == Halo::POSITIONS) EACH(K_WIDTH) values[e] = 0;
            if (Own::position(turn) < FILLED_POSITIONS) store_pack<K_WIDTH>((typename Side::Element*)Own::place(stage, turn), values);
        }
    }
    peaks.report();
}

template <class Side> DEVICE void load_halo(const Position& first, char* stage) {
    if constexpr (Side::SUPPLY == Supply::Computed) compute_halo<Side>(first, stage);
    else EACH(OwnPositions::TURNS) {
        bool real;
        const void* from = OwnPositions::source<Side>(first, e, real);
        if (OwnPositions::is_below(e, FILLED_POSITIONS)) copy_async(OwnPositions::place(stage, e), from, real);
    }
}

// It leaves out the padding that no fragment has.
DEVICE void copy_weights(const Position& first, char* stage) {
    constexpr u32 ACROSS = TileB::ROW_CHUNKS, CHUNKS = TILE_N * ACROSS;
    UNROLL for (u32 k_tile = 0; k_tile < STAGE_K_TILES; k_tile++) EACH((CHUNKS + THREADS - 1) / THREADS) {
        const u32 place = e * THREADS + thread_index(), row = place / ACROSS;
        const bool is_used = (k_tile + 1) * ACROSS <= STAGE_CHUNKS || k_tile * ACROSS + (place ^ row) % ACROSS < 2 * WARPS_K * STAGE_TURNS;
        const bool has_row = first.args.padded_n % TILE_N == 0 || first.tile.first_column + row < first.args.padded_n;
        const char* from = packed_rows<TileB>(first.args, first.tile, first.k_tile + k_tile) + place * CHUNK_BYTES;
        if (is_used && (CHUNKS % THREADS == 0 || place < CHUNKS)) copy_async(stage + k_tile * K_TILE_BYTES + place * CHUNK_BYTES, from, has_row);
    }
}

DEVICE void load_stage(const Position& first, char* stage, bool wants_a, bool wants_b) {
    if (wants_a) load_halo<TileA>(first, stage);
    if (wants_b) copy_weights(first, stage);
}

// The copies of the first halo, worked out before the PDL wait.
template <class Side> struct FirstHalo {
    typedef OwnPositions Own;
    static constexpr u32 MOST_COPIES = 12;
    static constexpr bool IS_AHEAD = Side::SUPPLY == Supply::Copied && Own::TURNS <= MOST_COPIES;

    const void* sources[Own::TURNS];
    bool real[Own::TURNS];

    DEVICE FirstHalo(const Arguments& args, const Tile& tile) {
        if constexpr (IS_AHEAD) EACH(Own::TURNS) {
            sources[e] = Own::source<Side>({args, tile, first_k_tile(args)}, e, real[e]);
            settle_copy(Own::place(shared_memory(), 0), sources[e], real[e]);
        }
    }

    DEVICE void load_a(const Position& first, char* stage, u32 step) const {
        if (!IS_AHEAD || step > 0) load_halo<Side>(first, stage);
        else EACH(Own::TURNS) if (Own::is_below(e, FILLED_POSITIONS)) copy_async(Own::place(stage, e), sources[e], real[e]);
    }
};
typedef FirstHalo<TileA> FirstStages;
