// The body of the main loop for a halo, with `wgmma`, which takes A from registers. `gemm/multiply_mma.cuh` explains the members.

#include "gemm/halo.cuh"
#include "wgmma.cuh"

// It returns only once most of a stage is done.
constexpr bool MULTIPLIES_IN_BACKGROUND = false;
// One batch of turns is read while the last is multiplied, which must take about as long.
constexpr u32 WARP_FRAGMENTS = WARP_M / 16, LEAST_FRAGMENTS = WARP_N < 64 ? 4 : 2;
constexpr u32 BATCH_TURNS = (LEAST_FRAGMENTS + WARP_FRAGMENTS - 1) / WARP_FRAGMENTS, BATCHES = (STAGE_TURNS + BATCH_TURNS - 1) / BATCH_TURNS;

static_assert(WARPS_M % 4 == 0 && Halo::TAP_CHUNKS == Halo::CHUNKS, "a warpgroup shares its columns, which are of one group");
static_assert(STAGE_BYTES % 1024 == 0 && K_TILE_BYTES % 1024 == 0, "the swizzle starts anew in each K tile");

struct Multiplier {
    Accumulators accumulators;
    FragmentA a[2][BATCH_TURNS][WARP_FRAGMENTS];

    DEVICE Multiplier(u32 warp) : accumulators(warp) {}

    DEVICE void prepare(const Position&) {}

    template <u32 COUNT> DEVICE void start(const Position& first, const char* stage) {
        // An instruction takes 32 bytes of K, and descriptors count in units of 16 bytes.
        const u64 operand_b = matrix_descriptor(stage + accumulators.first_column * TileB::ROW_BYTES) + 2 * accumulators.k_slice;
        if (BATCHES % 2 != 0) finish<0>();
        UNROLL for (u32 batch = 0; batch < BATCHES; batch++) {
            const u32 first_turn = batch * BATCH_TURNS, turns = lesser(BATCH_TURNS, STAGE_TURNS - first_turn);
            finish<1>();
            UNROLL for (u32 turn = 0; turn < BATCH_TURNS; turn++) EACH(WARP_FRAGMENTS) {
                if (turn < turns) read_halo(a[batch % 2][turn][e], first.args, stage, accumulators, e, first_turn + turn);
            }
            wgmma_fence();
            UNROLL for (u32 turn = 0; turn < BATCH_TURNS; turn++) EACH(WARP_FRAGMENTS) {
                const u32 fragment = (first_turn + turn) * WARPS_K;
                const u32 offset = fragment / FRAGMENTS_IN_K_TILE * (K_TILE_BYTES / 16) + fragment % FRAGMENTS_IN_K_TILE * 2;
                if (turn < turns) wgmma<WARP_N>(A::Element{}, B::Element{}, accumulators.blocks[e], a[batch % 2][turn][e], operand_b + offset);
            }
            wgmma_commit();
        }
    }

    // Here it counts batches.
    template <int PENDING> DEVICE void finish() {
        wgmma_wait<PENDING>(accumulators.blocks[0]);
        if (PENDING == 0) EACH(WARP_FRAGMENTS) wgmma_pin(accumulators.blocks[e]);
    }
    DEVICE void complete() { finish<0>(); }
};
