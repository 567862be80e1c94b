// Weights that are 4-bit codes, with a scale and a zero point for each BLOCK along K. `src/weights/code_tiles.rs` lays them out.
//
// Each band of 32 columns is two strips, and a tile is 64 of a strip's K. A set of 32 lanes loads one with 16 bytes each: a quad
// of lanes has two columns, and a lane has eight neighbouring codes of each of those, in each half of the tile.
//
// `Format` gives the `codes`, `scales` and `zeros` of each of its matrices. Unless it HAS_ZEROS, every zero point is ZERO.

#include "common.cuh"

constexpr u32 CODE_LANES = 32, STRIP = 16, CODE_TILE_K = 64, HALF_TILE_K = 32;

struct CodeLane {
    static DEVICE u32 quad() { return thread_index() % CODE_LANES / 4; }
    static DEVICE u32 eighth() { return thread_index() % 4; }
    // Where a quad's column is among a strip's rows in a GEMM's K tile. Neighbouring quads then store to different banks.
    static DEVICE u32 row(u32 quad, u32 side) { return side * 8 + quad % 2 * 4 + quad / 2; }
};

// A lane's part of one tile. It names its eight codes by their `half` of the tile, and the `side` of the strip.
template <class Format> struct CodeTile {
    static constexpr u32 BLOCKS = Format::BLOCK < CODE_TILE_K ? 2 : 1, GROUP_TILES = BLOCKS * Format::BLOCK / CODE_TILE_K;
    static constexpr u32 GROUPS = (Format::TILES + GROUP_TILES - 1) / GROUP_TILES;
    static_assert(Format::BLOCK == HALF_TILE_K || Format::BLOCK % CODE_TILE_K == 0, "a half of a tile is in one block");
    typedef typename Choice<BLOCKS == 2, u32, u16>::Type ZeroBytes;

    Pack<u32, 4> words;
    Pack<typename Format::Scale, 2 * BLOCKS> scales;
    ZeroBytes zeros;

    // The quad's place among all those of the codes, or of the parameters.
    static DEVICE Offset place(Offset strip, Offset number, u32 count) { return ((strip / 2 * count + number) * 2 + strip % 2) * 8 + CodeLane::quad(); }
    static DEVICE const u32* own_codes(const Arguments& args, u32 matrix, Offset strip, Offset tile) {
        return (const u32*)Format::codes(args, matrix) + (place(strip, tile, Format::TILES) * 4 + CodeLane::eighth()) * 4;
    }
    static DEVICE auto own_scales(const Arguments& args, u32 matrix, Offset strip, Offset tile) {
        return Format::scales(args, matrix) + place(strip, tile / GROUP_TILES, GROUPS) * 2 * BLOCKS;
    }

    // Past the edges the weights are zero.
    DEVICE void load(const Arguments& args, u32 matrix, Offset strip, Offset tile) {
        const bool exists = (strip < Format::STRIPS) & (tile < Format::TILES);
        words.template load<4>(own_codes(args, matrix, strip, tile), exists);
        scales.template load<2 * BLOCKS>(own_scales(args, matrix, strip, tile), exists);
        if constexpr (Format::HAS_ZEROS) zeros = load_if((const ZeroBytes*)Format::zeros(args, matrix) + place(strip, tile / GROUP_TILES, GROUPS), exists);
    }

    DEVICE u32 word(u32 half, u32 side) const { return half == 0 ? words[side] : words[2 + side]; }
    DEVICE float scale(u32 half, u32 side) const { return BLOCKS == 1 || half == 0 ? scales[side] : scales[2 * (BLOCKS - 1) + side]; }
    DEVICE u32 zero(u32 half, u32 side) const { return Format::HAS_ZEROS ? zeros >> 8 * (half % BLOCKS * 2 + side) & 15 : Format::ZERO; }

    // Each of these gives codes less their zero point. A code becomes the low bits of a large power of two, which is far
    // quicker than converting it.

    DEVICE void differences(float (&to)[8], u32 half, u32 side) const {
        const float offset = float_of(0x4b000000 | zero(half, side));
        EACH(8) to[e] = float_of(0x4b000000 | (word(half, side) >> (e / 2 * 4 + e % 2 * 16) & 15)) - offset;
    }

    // In pairs. Every other pair stays where it is, 16 times too large, which spares a shift.
    DEVICE void differences(f16, u32 (&to)[4], u32 half, u32 side) const {
        constexpr u32 BOTH = 0x10001, ONE = 0x3c00, SIXTEENTH = 0x2c00, MINUS_1024 = 0xe400, MINUS_64 = 0xd400;
        EACH(4) {
            const u32 raised = masked_or(word(half, side) >> e / 2 * 8, (e % 2 ? 0xf0 : 0xf) * BOTH, 0x6400 * BOTH);
            if (e % 2 == 0) to[e] = multiply_add_pairs(f16{}, raised, ONE * BOTH, (MINUS_1024 + zero(half, side)) * BOTH);
            else to[e] = multiply_add_pairs(f16{}, raised, SIXTEENTH * BOTH, (MINUS_64 + 16 * zero(half, side)) * BOTH);
        }
    }

    DEVICE void differences(bf16, u32 (&to)[4], u32 half, u32 side) const {
        constexpr u32 BOTH = 0x10001, ONE = 0x3f80, MINUS_128 = 0xc300;
        EACH(4) {
            const u32 raised = masked_or(word(half, side) >> 4 * e, 0xf * BOTH, 0x4300 * BOTH);
            to[e] = multiply_add_pairs(bf16{}, raised, ONE * BOTH, (MINUS_128 + zero(half, side)) * BOTH);
        }
    }
};
