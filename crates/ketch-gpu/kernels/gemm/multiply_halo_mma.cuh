// The body of the main loop for a halo, with `mma`. `gemm/multiply_mma.cuh` explains the members.
//
// A band of columns may hold several of a convolution's groups, which each have their own planes of the halo. No group's
// weights then meet another's channels, not even as zeros, so a NaN stays in its group.

#include "gemm/fragments.cuh"
#include "gemm/halo.cuh"

constexpr bool MULTIPLIES_IN_BACKGROUND = false;
constexpr u32 GROUPS = Halo::CHUNKS / Halo::TAP_CHUNKS;

static_assert(GROUPS == 1 || (TILE_N == BAND && Halo::CHUNKS == BAND / 8 && !SHUFFLES_COLUMNS), "a group's columns are whole blocks");

DEVICE void fence_shared_for_mma() {}

struct Multiplier {
    Accumulators accumulators;
    FragmentReader<TileB, FragmentB, WARP_N / 16> b_reader;

    DEVICE Multiplier(u32 warp) : accumulators(warp), b_reader(accumulators.first_column, accumulators.k_slice) {}

    DEVICE void prepare(const Position&) {}

    template <u32 COUNT> DEVICE void start(const Position& first, const char* stage) {
        UNROLL_FRAGMENTS for (u32 turn = 0; turn < STAGE_TURNS; turn++) {
            FragmentA a[WARP_M / 16];
            UNROLL for (u32 j = 0; j < WARP_N / 16; j++) {
                FragmentB b;
                b_reader.read(b, first, stage + turn / K_TURNS * K_TILE_BYTES, turn % K_TURNS, j);
                // Each half of this fragment may be a group of its own, and then leaves out the other's product.
                constexpr u32 HALVES = GROUPS == 4 ? 2 : 1;
                UNROLL for (u32 half = 0; half < HALVES; half++) EACH(WARP_M / 16) {
                    if (GROUPS > 1 || j == 0) read_halo(a[e], first.args, stage, accumulators, e, turn, 2 * j + half);
                    LaneAccumulators<Accumulator>*blocks = accumulators.blocks[e] + 2 * j, unused = {};
                    if (HALVES == 1) multiply_fragments(A::Element{}, B::Element{}, blocks[0], blocks[1], a[e], b);
                    else if (half == 0) multiply_fragments(A::Element{}, B::Element{}, blocks[0], unused, a[e], b);
                    else multiply_fragments(A::Element{}, B::Element{}, unused, blocks[1], a[e], b);
                }
            }
        }
    }

    template <int PENDING> DEVICE void finish() {}
    DEVICE void complete() {}
};
