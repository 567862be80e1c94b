// Multiplies codes with plain float32 multiply-adds. Each header for MULTIPLY defines these same members.

#include "gemv/rounds.cuh"

struct Multiplier {
    static constexpr u32 STAGED_BYTES = ROWS * ROUND_K * sizeof(float);
    // Each lane of a quad has its own part of the sum.
    float totals[MATRICES * STRIPS][2][ROWS] = {};

    // Keeps this lane's vector of a row.
    static DEVICE void stage(char* staged, u32 row, const float (&values)[8]) {
        store_pack<4>((float*)staged + row * ROUND_K + thread_index() % CODE_LANES * 8, values);
    }

    // Adds a round's products.
    DEVICE void add(const Tiles (&tiles)[MATRICES * STRIPS], const char* staged) {
        UNROLL for (u32 half = 0; half < 2 * ROUND_TILES; half++) {
            Pack<float, 8> rows[ROWS];
            EACH(ROWS) rows[e].template load<4>((const float*)staged + e * ROUND_K + half * HALF_TILE_K + CodeLane::eighth() * 8, true);
            UNROLL for (u32 strip = 0; strip < MATRICES * STRIPS; strip++) UNROLL for (u32 side = 0; side < 2; side++) {
                float differences[8];
                tiles[strip][half / 2].differences(differences, half % 2, side);
                UNROLL for (u32 row = 0; row < ROWS; row++) {
                    float sum = 0;
                    EACH(8) sum += differences[e] * rows[row][e];
                    totals[strip][side][row] += sum * tiles[strip][half / 2].scale(half % 2, side);
                }
            }
        }
    }

    // Has one lane call visit(strip, side, row, sum) for each of its quad's sums.
    template <class Visit> DEVICE void each_sum(Visit visit) const {
        UNROLL for (u32 strip = 0; strip < MATRICES * STRIPS; strip++) UNROLL for (u32 side = 0; side < 2; side++) EACH(ROWS) {
            float sum = totals[strip][side][e];
            UNROLL for (u32 apart = 1; apart < 4; apart *= 2) sum += shuffle_xor(sum, apart);
            if (CodeLane::eighth() == 0) visit(strip, side, e, sum);
        }
    }
};
