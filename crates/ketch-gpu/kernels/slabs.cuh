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

// A warp's part of the tile, as blocks of 16 x 8 sums with four in each lane.
struct Sums {
    static constexpr u32 RUNS = WARP_ROWS / 8 * (WARP_COLUMNS / BAND);
    Sum blocks[WARP_ROWS / 16][WARP_COLUMNS / 8][4];
    u32 first_row, first_column, layer;

    DEVICE Sums(u32 warp)
        : first_row(warp % WARPS_DOWN * WARP_ROWS),
          first_column(warp / WARPS_DOWN % WARPS_ACROSS * WARP_COLUMNS),
          layer(warp / (WARPS_DOWN * WARPS_ACROSS) % WARPS_DEEP) {}

    DEVICE void clear() {
        UNROLL for (u32 i = 0; i < WARP_ROWS / 16; i++)
            UNROLL for (u32 j = 0; j < WARP_COLUMNS / 8; j++) EACH(4) blocks[i][j][e] = 0;
    }

    // A lane's sums form runs of eight neighbouring columns.
    DEVICE u32 row(u32 run) const { return first_row + run % (WARP_ROWS / 8) * 8 + thread_index() % LANES / 4; }
    DEVICE u32 column(u32 run) const { return first_column + run / (WARP_ROWS / 8) * BAND + thread_index() % 4 * 8; }
    // Gives COUNT sums of a run, from its column FIRST on. The indices are worked out by the front end, since NVRTC 13's
    // optimiser can fold them wrongly when they come from unrolled loops.
    template <u32 RUN, u32 FIRST, u32 COUNT> DEVICE void read(Sum* values) const {
        constexpr u32 DOWN = RUN % (WARP_ROWS / 8), ACROSS = RUN / (WARP_ROWS / 8) * 4 + FIRST / 2;
        *values = blocks[DOWN / 2][ACROSS][DOWN % 2 * 2 + FIRST % 2];
        if constexpr (COUNT > 1) read<RUN, FIRST + 1, COUNT - 1>(values + 1);
    }
};
