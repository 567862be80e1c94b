// A warp's accumulators, as tensor cores lay them out: in blocks of 16 x 8.

#include "gemm/warps.cuh"

struct Accumulators : WarpPart {
    // A run takes a pair from each block in a span of columns. A lane has SPAN_RUNS runs in each span of each of its rows.
    static constexpr u32 OWN_ROWS = WARP_M / 16 * LANE_ROWS, SPAN = 4 * RUN_COLUMNS, SPAN_RUNS = LANE_COLUMNS / 2;
    static constexpr u32 RUNS = OWN_ROWS * (WARP_N / SPAN) * SPAN_RUNS;
    LaneAccumulators<Accumulator> blocks[WARP_M / 16][WARP_N / 8];

    DEVICE Accumulators(u32 warp) : WarpPart(warp) {}

    // One of the lane's 8 x RUNS accumulators, in no particular order.
    DEVICE Accumulator& at(u32 number) {
        constexpr u32 IN_BLOCK = LANE_ROWS * LANE_COLUMNS;
        return blocks[number / IN_BLOCK / (WARP_N / 8)][number / IN_BLOCK % (WARP_N / 8)][number % IN_BLOCK];
    }
    DEVICE void clear() {
        UNROLL for (u32 i = 0; i < WARP_M / 16; i++)
            UNROLL for (u32 j = 0; j < WARP_N / 8; j++) EACH(LANE_ROWS * LANE_COLUMNS) blocks[i][j][e] = 0;
    }

    DEVICE u32 row(u32 run) const { return first_row + run % OWN_ROWS * (16 / LANE_ROWS) + lane_row(); }
    DEVICE u32 column(u32 run) const {
        return first_column + run / OWN_ROWS / SPAN_RUNS * SPAN + (lane_part() * SPAN_RUNS + run / OWN_ROWS % SPAN_RUNS) * RUN_COLUMNS;
    }
    // Gives COUNT accumulators of a run, from its column FIRST on. The indices are worked out by the front end, since NVRTC 13's
    // optimiser can fold them wrongly when they come from unrolled loops.
    template <u32 RUN, u32 FIRST, u32 COUNT> DEVICE void read(Accumulator* values) const {
        constexpr u32 DOWN = RUN % OWN_ROWS, ACROSS = RUN / OWN_ROWS / SPAN_RUNS * (SPAN / 8) + FIRST / 2, PAIR = RUN / OWN_ROWS % SPAN_RUNS;
        *values = blocks[DOWN / LANE_ROWS][ACROSS][DOWN % LANE_ROWS * LANE_COLUMNS + PAIR * 2 + FIRST % 2];
        if constexpr (COUNT > 1) read<RUN, FIRST + 1, COUNT - 1>(values + 1);
    }

    // The lanes that share a row: their number, this one's place among them, and the sum of what they each have.
    static constexpr u32 SHARERS = ROW_LANES;
    static DEVICE u32 place_in_row() { return lane_part(); }
    static DEVICE float across_row(float own) {
        UNROLL for (u32 apart = 1; apart < ROW_LANES; apart *= 2) own += shuffle_xor(own, apart * ROW_LANE_STEP);
        return own;
    }
};
