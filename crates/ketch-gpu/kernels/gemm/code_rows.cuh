// Unpacks 4-bit weights into B's part of a K tile, with the last PRODUCERS threads of the block. Each set takes whole strips.

#include "codes.cuh"
#include "gemm/k_tiles.cuh"

// Nothing, for any other B.
template <class Side, bool IS_CODES = Side::SUPPLY == Supply::Codes> struct CodeRows {
    DEVICE void fetch(const Arguments&, const Tile&, Offset) {}
};

template <class Side> struct CodeRows<Side, true> {
    typedef typename Side::Element Element;
    typedef CodeTile<typename Side::Codes> Codes;
    static constexpr u32 SETS = PRODUCERS / CODE_LANES, STRIPS = Side::LINES / STRIP, TURNS = (STRIPS + SETS - 1) / SETS;
    // A K tile of floats is half of a tile of codes.
    static constexpr u32 HALVES = TILE_K / HALF_TILE_K;

    Codes tiles[TURNS];

    static DEVICE u32 strip(u32 turn) { return turn * SETS + (thread_index() - (THREADS - PRODUCERS)) / CODE_LANES; }
    static DEVICE bool exists(u32 turn) { return (turn + 1) * SETS <= STRIPS || strip(turn) < STRIPS; }

    DEVICE void fetch(const Arguments& args, const Tile& tile, Offset k_tile) {
        EACH(TURNS) if (exists(e)) tiles[e].load(args, 0, tile.first_column / STRIP + strip(e), k_tile * HALVES / 2);
    }

    // Follows `fetch` for the same K tile.
    DEVICE void store(const Arguments&, const Tile&, char* to, Offset k_tile) const {
        UNROLL for (u32 turn = 0; turn < TURNS; turn++) UNROLL for (u32 own = 0; own < HALVES; own++) EACH(2) {
            const u32 row = strip(turn) * STRIP + CodeLane::row(CodeLane::quad(), e), k = own * HALF_TILE_K + CodeLane::eighth() * 8;
            if (exists(turn)) store_eight(Element{}, tiles[turn], HALVES == 2 ? own : k_tile % 2, e, to, row, k / Side::CHUNK_K);
        }
    }

    template <class Wide> static DEVICE void store_eight(Wide, const Codes& codes, u32 half, u32 side, char* to, u32 row, u32 first_chunk) {
        float differences[8];
        codes.differences(differences, half, side);
        UNROLL for (u32 chunk = 0; chunk < 8 / Side::CHUNK_K; chunk++) {
            float weights[Side::CHUNK_K];
            EACH(Side::CHUNK_K) weights[e] = differences[chunk * Side::CHUNK_K + e] * codes.scale(half, side);
            store_pack<Side::CHUNK_K>((Wide*)(to + Side::position(row, first_chunk + chunk)), weights);
        }
    }

    static DEVICE void store_eight(f16, const Codes& codes, u32 half, u32 side, char* to, u32 row, u32 chunk) {
        static_assert(IS_HALF<typename Side::Codes::Scale>, "the scales are float16 too");
        constexpr u32 MINUS_ZEROS = 0x80008000;
        const u32 scales = (codes.scales.words[half % Codes::BLOCKS] >> 16 * side & 0xffff) * 0x10001;
        Pack<u32, 4> weights;
        codes.differences(f16{}, weights.words, half, side);
        EACH(4) weights.words[e] = multiply_add_pairs(f16{}, weights.words[e], scales, MINUS_ZEROS);
        weights.store<4>((u32*)(to + Side::position(row, chunk)));
    }
};
