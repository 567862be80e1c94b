// Fills the stages of `gemm/multistage.cu` where both operands lie in K tiles. Each header for LOAD defines `load_stage` and
// `FirstStages` for asynchronous copies, and `HeldStage` for a GPU with none.

#include "gemm/operands.cuh"
#include "gemm/warps.cuh"

// This thread's chunks of a K tile of packed weights.
template <class Side> struct OwnWeights {
    static constexpr u32 STRIDE = CHUNK_BYTES * PRODUCERS, TURNS = (Side::BYTES + STRIDE - 1) / STRIDE;

    static DEVICE u32 offset(u32 turn) { return turn * STRIDE + CHUNK_BYTES * producer_index(); }
    static DEVICE bool exists(u32 turn) { return (turn + 1) * STRIDE <= Side::BYTES || offset(turn) < Side::BYTES; }
    static DEVICE const void* source(const Arguments& args, const Tile& tile, Offset k_tile, u32 turn, bool& real) {
        const bool has_k_tile = args.k_tiles % (SPLIT_K * STAGE_K_TILES) == 0 || k_tile < args.k_tiles;
        real = has_k_tile && (args.padded_n % TILE_N == 0 || tile.first_column + offset(turn) / Side::ROW_BYTES < args.padded_n);
        return packed_rows<Side>(args, tile, k_tile) + offset(turn);
    }
};

// Has every producer do its share of an operand's part of the K tile at `to`.
template <class Side> DEVICE void load_operand(const Arguments& args, const Tile& tile, char* to, Offset k_tile) {
    static_assert(Side::SUPPLY != Supply::Tma, "TMA needs the mbarriers of `tma_ring.cuh`");
    if constexpr (Side::SUPPLY == Supply::Packed) copy_chunks<OwnWeights<Side>>(args, tile, to + Side::OFFSET, k_tile);
    else if constexpr (Side::SUPPLY == Supply::Copied) copy_chunks<OwnChunks<Side>>(args, tile, to + Side::OFFSET, k_tile);
    else if constexpr (Side::SUPPLY == Supply::Computed) fetch_and_store<ComputedRows<Side>>(args, tile, to + Side::OFFSET, k_tile);
    else fetch_and_store<CodeRows<Side>>(args, tile, to + Side::OFFSET, k_tile);
}

// Loads the K tiles from `first` on.
DEVICE void load_stage(const Position& first, char* stage, bool wants_a, bool wants_b) {
    EACH(STAGE_K_TILES) {
        if (wants_a) load_operand<TileA>(first.args, first.tile, stage + e * K_TILE_BYTES, first.k_tile + e);
        if (wants_b) load_operand<TileB>(first.args, first.tile, stage + e * K_TILE_BYTES, first.k_tile + e);
    }
}

// The copies of A's first K_TILES, worked out before the PDL wait. A window's addresses take hundreds of cycles, and those
// of later K tiles are found while these are under way.
template <class Side> struct FirstCopies {
    typedef OwnChunks<Side> Own;
    static constexpr u32 MOST_COPIES = 8, FITTING = MOST_COPIES / Own::TURNS, ALL = STAGES * STAGE_K_TILES;
    static constexpr u32 K_TILES = Side::SUPPLY != Supply::Copied ? 0 : FITTING < ALL ? FITTING : ALL;

    const void* sources[K_TILES + 1][Own::TURNS];
    u32 offsets[Own::TURNS];
    bool real[K_TILES + 1][Own::TURNS];

    DEVICE FirstCopies(const Arguments& args, const Tile& tile) {
        if constexpr (K_TILES > 0) UNROLL for (u32 number = 0; number < K_TILES; number++) EACH(Own::TURNS) {
            sources[number][e] = Own::source(args, tile, first_k_tile(args) + number, e, real[number][e]);
            offsets[e] = Own::offset(e);
            settle_copy(shared_memory() + offsets[e], sources[number][e], real[number][e]);
        }
    }

    // Does what `load_stage` does for A, in one of the first STAGES steps.
    DEVICE void load_a(const Position& first, char* stage, u32 step) const {
        UNROLL for (u32 k_tile = 0; k_tile < STAGE_K_TILES; k_tile++) {
            const u32 number = step * STAGE_K_TILES + k_tile;
            char* to = stage + k_tile * K_TILE_BYTES;
            if (number >= K_TILES) load_operand<Side>(first.args, first.tile, to, first.k_tile + k_tile);
            else EACH(Own::TURNS) if (Own::exists(e)) copy_async(to + Side::OFFSET + offsets[e], sources[number][e], real[number][e]);
        }
    }
};
typedef FirstCopies<TileA> FirstStages;

// An operand's part of a K tile, between global and shared memory.
template <class Side, Supply = Side::SUPPLY> struct HeldOperand : HeldChunks<OwnChunks<Side>> {};
template <class Side> struct HeldOperand<Side, Supply::Packed> : HeldChunks<OwnWeights<Side>> {};
template <class Side> struct HeldOperand<Side, Supply::Codes> : CodeRows<Side> {};
template <class Side> struct HeldOperand<Side, Supply::Computed> {
    // One that would take too many registers is not loaded until it is stored. `cost/gemm_tile.rs` counts on this.
    static constexpr bool IS_HELD = K_WIDTH == Side::CHUNK_K && sizeof(typename Side::Compute) <= 7 * CHUNK_BYTES;
    ComputedRows<Side> rows;

    DEVICE void fetch(const Arguments& args, const Tile& tile, Offset k_tile) {
        if (IS_HELD) rows.fetch(args, tile, k_tile);
    }
    DEVICE void store(const Arguments& args, const Tile& tile, char* to, Offset k_tile) {
        if (IS_HELD) rows.store(args, tile, to, k_tile);
        else fetch_and_store<ComputedRows<Side>>(args, tile, to, k_tile);
    }
};

// The K tiles from `first` on. It is a template so that only a kernel that uses it has to compile it.
template <class SideA, class SideB> struct HeldKTiles {
    HeldOperand<SideA> a[STAGE_K_TILES];
    HeldOperand<SideB> b[STAGE_K_TILES];

    DEVICE void fetch(const Position& first) {
        EACH(STAGE_K_TILES) a[e].fetch(first.args, first.tile, first.k_tile + e), b[e].fetch(first.args, first.tile, first.k_tile + e);
    }
    DEVICE void store(const Position& first, char* stage) {
        EACH(STAGE_K_TILES) {
            a[e].store(first.args, first.tile, stage + e * K_TILE_BYTES + SideA::OFFSET, first.k_tile + e);
            b[e].store(first.args, first.tile, stage + e * K_TILE_BYTES + SideB::OFFSET, first.k_tile + e);
        }
    }
};
typedef HeldKTiles<TileA, TileB> HeldStage;
