// How the matrix kernels keep operands in shared memory, and share a tile among warps.
//
// Operands are of LeftElement and RightElement: one 16-bit float type, or 8-bit INTEGERS. Their sums are of type Sum.
// A slab is 128 bytes of depth: one such row for each of a tile's rows, then one for each of its columns.
// A tile of TILE_ROWS x TILE_COLUMNS is shared by WARPS_DOWN x WARPS_ACROSS warps, WARPS_DEEP times over with
// each set taking a part of the depth.

constexpr u32 ROW_BYTES = 128, ROW_CHUNKS = 8, BAND = 32;
constexpr u32 SLAB_DEPTH = ROW_BYTES / sizeof(LeftElement), CHUNK = SLAB_DEPTH / ROW_CHUNKS;
constexpr u32 LEFT_BYTES = TILE_ROWS * ROW_BYTES, RIGHT_BYTES = TILE_COLUMNS * ROW_BYTES, SLAB_BYTES = LEFT_BYTES + RIGHT_BYTES;
constexpr u32 WARP_ROWS = TILE_ROWS / WARPS_DOWN, WARP_COLUMNS = TILE_COLUMNS / WARPS_ACROSS;

// Where a row's 16-byte chunk lies. The exclusive-or spreads each column of chunks over all the banks.
DEVICE u32 swizzled(u32 row, u32 chunk) { return row * ROW_BYTES + (chunk ^ row % 8) * 16; }

// The column that lies in a slab's row. A thread's sums come from rows 2t and 2t + 1 of every eight, and this order
// makes those eight neighbouring columns, which it can store at once. `weights.rs` has its twin.
DEVICE u32 shuffled_column(u32 row) { return row / BAND * BAND + row % 8 / 2 * 8 + row % BAND / 8 * 2 + row % 2; }

// A warp's part of the tile, as blocks of 16 x 8 sums.
struct Sums {
    // A lane's rows, and its runs in each band of a row.
    static constexpr u32 OWN_ROWS = WARP_ROWS / 16 * LANE_ROWS, BAND_RUNS = LANE_COLUMNS / 2;
    static constexpr u32 RUNS = OWN_ROWS * (WARP_COLUMNS / BAND) * BAND_RUNS;
    LaneSums<Sum> blocks[WARP_ROWS / 16][WARP_COLUMNS / 8];
    u32 first_row, first_column, layer;

    DEVICE Sums(u32 warp)
        : first_row(warp % WARPS_DOWN * WARP_ROWS),
          first_column(warp / WARPS_DOWN % WARPS_ACROSS * WARP_COLUMNS),
          layer(warp / (WARPS_DOWN * WARPS_ACROSS) % WARPS_DEEP) {}

    DEVICE void clear() {
        UNROLL for (u32 i = 0; i < WARP_ROWS / 16; i++)
            UNROLL for (u32 j = 0; j < WARP_COLUMNS / 8; j++) EACH(LANE_ROWS * LANE_COLUMNS) blocks[i][j][e] = 0;
    }

    // A lane's sums form runs of eight neighbouring columns.
    DEVICE u32 row(u32 run) const { return first_row + run % OWN_ROWS * (16 / LANE_ROWS) + lane_row(); }
    DEVICE u32 column(u32 run) const {
        return first_column + run / OWN_ROWS / BAND_RUNS * BAND + (lane_part() * BAND_RUNS + run / OWN_ROWS % BAND_RUNS) * 8;
    }
    // Gives COUNT sums of a run, from its column FIRST on. The indices are worked out by the front end, since NVRTC 13's
    // optimiser can fold them wrongly when they come from unrolled loops.
    template <u32 RUN, u32 FIRST, u32 COUNT> DEVICE void read(Sum* values) const {
        constexpr u32 DOWN = RUN % OWN_ROWS, ACROSS = RUN / OWN_ROWS / BAND_RUNS * 4 + FIRST / 2, PAIR = RUN / OWN_ROWS % BAND_RUNS;
        *values = blocks[DOWN / LANE_ROWS][ACROSS][DOWN % LANE_ROWS * LANE_COLUMNS + PAIR * 2 + FIRST % 2];
        if constexpr (COUNT > 1) read<RUN, FIRST + 1, COUNT - 1>(values + 1);
    }
};
