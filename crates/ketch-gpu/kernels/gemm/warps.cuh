// How warps share a tile of the result.
//
// WARPS_M x WARPS_N warps each sum a part of it. With sliced-K there are WARPS_K such sets, which each take a slice of
// every K tile.

#include "gemm/k_tiles.cuh"

constexpr u32 WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N, CONSUMERS = WARPS_M * WARPS_N * WARPS_K * LANES;

static_assert(TILE_M % (16 * WARPS_M) == 0, "a warp's rows are whole fragments");
static_assert(TILE_N % (BAND * WARPS_N) == 0, "a warp's columns are whole bands");

// Where a warp is in its operands.
struct Position {
    const Arguments& args;
    const Tile& tile;
    Offset k_tile;
};

DEVICE Position position_of_step(const Arguments& args, const Tile& tile, Offset step) { return {args, tile, first_k_tile(args) + step * STAGE_K_TILES}; }

// A warp's part of the tile.
struct WarpPart {
    u32 first_row, first_column, k_slice;

    DEVICE WarpPart(u32 warp)
        : first_row(warp % WARPS_M * WARP_M),
          first_column(warp / WARPS_M % WARPS_N * WARP_N),
          k_slice(warp / (WARPS_M * WARPS_N) % WARPS_K) {}
};
