// Fills the stages of `gemm/multistage.cu` where both operands lie in K tiles. Each header for LOAD defines `load_stage` and
// `FirstStages`.

#include "gemm/operands.cuh"
#include "gemm/warps.cuh"

template <class Side> DEVICE void copy_packed(const Arguments& args, const Tile& tile, char* to, Offset k_tile) {
    UNROLL for (u32 first = 0; first < Side::BYTES; first += CHUNK_BYTES * PRODUCERS) {
        const u32 at = first + CHUNK_BYTES * producer_index();
        if (first + CHUNK_BYTES * PRODUCERS > Side::BYTES && at >= Side::BYTES) break;
        const bool has_k_tile = args.k_tiles % (SPLIT_K * STAGE_K_TILES) == 0 || k_tile < args.k_tiles;
        const bool has_row = args.padded_n % TILE_N == 0 || tile.first_column + at / Side::ROW_BYTES < args.padded_n;
        copy_async(to + at, packed_rows<Side>(args, tile, k_tile) + at, has_k_tile && has_row);
    }
}

// Has every producer do its share of an operand's part of the K tile at `to`.
template <class Side> DEVICE void load_operand(const Arguments& args, const Tile& tile, char* to, Offset k_tile) {
    static_assert(Side::SUPPLY != Supply::Tma, "TMA needs the mbarriers of `tma_ring.cuh`");
    if constexpr (Side::SUPPLY == Supply::Packed) copy_packed<Side>(args, tile, to + Side::OFFSET, k_tile);
    else if constexpr (Side::SUPPLY == Supply::Copied) copy_rows<Side>(args, tile, to + Side::OFFSET, k_tile);
    else if constexpr (Side::SUPPLY == Supply::Computed) compute_rows<Side>(args, tile, to + Side::OFFSET, k_tile);
    else {
        CodeRows<Side> codes;
        codes.fetch(args, tile, k_tile);
        codes.store(to + Side::OFFSET, k_tile);
    }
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
    u32 positions[Own::TURNS];
    bool real[K_TILES + 1][Own::TURNS];

    DEVICE FirstCopies(const Arguments& args, const Tile& tile) {
        if constexpr (K_TILES > 0) UNROLL for (u32 number = 0; number < K_TILES; number++) EACH(Own::TURNS) {
            sources[number][e] = Own::source(args, tile, first_k_tile(args) + number, e, real[number][e]);
            positions[e] = Own::position(e);
            settle_copy(shared_memory() + positions[e], sources[number][e], real[number][e]);
        }
    }

    // Does what `load_stage` does for A, in one of the first STAGES steps.
    DEVICE void load_a(const Position& first, char* stage, u32 step) const {
        UNROLL for (u32 k_tile = 0; k_tile < STAGE_K_TILES; k_tile++) {
            const u32 number = step * STAGE_K_TILES + k_tile;
            char* to = stage + k_tile * K_TILE_BYTES;
            if (number >= K_TILES) load_operand<Side>(first.args, first.tile, to, first.k_tile + k_tile);
            else EACH(Own::TURNS) if (Own::exists(e)) copy_async(to + Side::OFFSET + positions[e], sources[number][e], real[number][e]);
        }
    }
};
typedef FirstCopies<TileA> FirstStages;
