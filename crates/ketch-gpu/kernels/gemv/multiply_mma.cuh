// Multiplies codes on NVIDIA's tensor cores. `gemv/multiply_simt.cuh` explains the members.
//
// The weights are the instruction's A, straight from the registers that they were loaded into, and the rows are its eight
// columns. Codes are exact in 16 bits, so each block's sums are scaled afterwards, in float32. If it SPLITS, a row of floats
// takes four columns: three bfloat16 parts that add up to it exactly, and zeros.

#include "gemv/rounds.cuh"
#include "split.cuh"

static_assert(LANES == CODE_LANES && IS_HALF<Element>, "a set is a warp");

struct Multiplier {
    static constexpr u32 PARTS = SPLITS ? 3 : 1, ROW_COLUMNS = SPLITS ? 4 : 1, EIGHTS = (ROWS * ROW_COLUMNS + 7) / 8;
    // Two neighbouring parts start in different halves of the banks.
    static constexpr u32 PITCH = (ROUND_K + HALF_TILE_K) * sizeof(Element), STAGED_BYTES = ROWS * PARTS * PITCH;
    float totals[MATRICES * STRIPS][EIGHTS][4] = {};

    static DEVICE void stage(char* staged, u32 row, const float (&values)[8]) {
        Pack<u32, 4> parts[PARTS];
        EACH(4) {
            const float first = values[2 * e], second = values[2 * e + 1];
            if constexpr (SPLITS) {
                const u32 high = parts[0].words[e] = narrow_pair_bf16_finite(first, second);
                split_pair(parts[PARTS / 2].words[e], parts[PARTS - 1].words[e], first - float_of(high << 16), second - float_of(high & 0xffff0000), false);
            } else {
                parts[0].words[e] = narrow_pair(Element{}, first, second);
            }
        }
        EACH(PARTS) parts[e].template store<4>((u32*)(staged + (row * PARTS + e) * PITCH) + thread_index() % LANES * 4);
    }

    DEVICE void add(const Tiles (&tiles)[MATRICES * STRIPS], const char* staged) {
        UNROLL for (u32 half = 0; half < 2 * ROUND_TILES; half++) {
            // Both operands have the same eight of K in a lane, so the order in which the instruction counts them is of no account.
            Pack<u32, 4> columns[EIGHTS];
            EACH(EIGHTS) {
                const u32 column = 8 * e + CodeLane::quad(), row = column / ROW_COLUMNS, part = column % ROW_COLUMNS;
                const char* line = staged + (row * PARTS + part) * PITCH;
                columns[e].template load<4>((const u32*)line + half * (HALF_TILE_K / 2) + CodeLane::eighth() * 4, (row < ROWS) & (part < PARTS));
            }
            UNROLL for (u32 strip = 0; strip < MATRICES * STRIPS; strip++) {
                const CodeTile<Codes>& tile = tiles[strip][half / 2];
                u32 sides[2][4];
                EACH(2) tile.differences(Element{}, sides[e], half % 2, e);
                UNROLL for (u32 eight = 0; eight < EIGHTS; eight++) {
                    float sums[4] = {};
                    EACH(2) {
                        const u32 weights[4] = {sides[0][2 * e], sides[1][2 * e], sides[0][2 * e + 1], sides[1][2 * e + 1]};
                        multiply_add(Element{}, sums, weights, columns[eight][2 * e], columns[eight][2 * e + 1]);
                    }
                    EACH(4) totals[strip][eight][e] += sums[e] * tile.scale(half % 2, e / 2);
                }
            }
        }
    }

    template <class Visit> DEVICE void each_sum(Visit visit) const {
        UNROLL for (u32 strip = 0; strip < MATRICES * STRIPS; strip++) UNROLL for (u32 eight = 0; eight < EIGHTS; eight++) EACH(4) {
            const u32 column = 8 * eight + 2 * CodeLane::eighth() + e % 2;
            float sum = totals[strip][eight][e];
            if constexpr (SPLITS) {
                if (e % 2 != 0) continue;
                sum += totals[strip][eight][e | 1];
                sum += shuffle_xor(sum, 1);
            }
            if (column % ROW_COLUMNS == 0 && column / ROW_COLUMNS < ROWS) visit(strip, e / 2, column / ROW_COLUMNS, sum);
        }
    }
};
