// A convolution's A as a halo: all that a patch of results reads of the image, brought into shared memory once for all taps.
//
// Each GEMM of the batch is one patch, whose `args.m` results fit a tile. A stage has CHUNKS chunks of channels for each of the
// halo's POSITIONS, and K runs over the TAPS and then over TAP_CHUNKS of those chunks. A row of A at one tap is the position
// `of_row(...) + of_tap(...)`, so warps read their fragments straight from the halo.
//
// Each chunk of channels has a plane of PITCH positions. The rows of a fragment then lie side by side, in different banks.

#include "gemm/accumulators.cuh"

constexpr u32 HALO_OFFSET = STAGE_K_TILES * K_TILE_BYTES, PLANE_BYTES = Halo::PITCH * CHUNK_BYTES;
// The chunks of K in a stage, and the fragments that a warp takes of them. The rest of its K tiles is padding.
constexpr u32 STAGE_CHUNKS = Halo::TAPS * Halo::TAP_CHUNKS, STAGE_TURNS = (STAGE_CHUNKS + 1) / 2 / WARPS_K;
// If the last fragment is only half there, its other half is a position of zeros that follows the others.
constexpr u32 FILLED_POSITIONS = Halo::POSITIONS + STAGE_CHUNKS % 2;

static_assert(Halo::CHUNKS * PLANE_BYTES <= HALO_BYTES && FILLED_POSITIONS <= Halo::PITCH, "the planes fit");
static_assert(STAGE_CHUNKS <= STAGE_K_TILES * TileB::ROW_CHUNKS && B::SUPPLY == Supply::Packed, "a stage has its weights");
static_assert(WARPS_K == 1 || Halo::TAP_CHUNKS % (2 * WARPS_K) == 0, "each slice takes its own chunks of every tap");

// Reads the warp's fragment `i` for one of its turns, from the planes that start at `first_plane`.
DEVICE void read_halo(FragmentA& to, const Arguments& args, const char* stage, const WarpPart& warp, u32 i, u32 turn, u32 first_plane = 0) {
    const char* planes = stage + HALO_OFFSET + (first_plane + 2 * warp.k_slice) * PLANE_BYTES;
    const u32 first_chunk = 2 * WARPS_K * turn;
    load_fragment(to, [&](u32 line, u32 chunk) {
        // Past the patch it reads the first row again.
        const u32 row = warp.first_row + 16 * i + line;
        const char* own = planes + Halo::of_row(args, args.m == TILE_M || row < args.m ? row : 0) * CHUNK_BYTES;
        const auto at_tap = [&](u32 tap) {
            return tap < Halo::TAPS ? own + Halo::of_tap(args, tap) * CHUNK_BYTES : planes + Halo::POSITIONS * CHUNK_BYTES;
        };
        if constexpr (Halo::TAP_CHUNKS == 1) return chunk == 0 ? at_tap(first_chunk) : at_tap(first_chunk + 1);
        else return at_tap(first_chunk / Halo::TAP_CHUNKS) + (first_chunk % Halo::TAP_CHUNKS + chunk) * PLANE_BYTES;
    });
}
