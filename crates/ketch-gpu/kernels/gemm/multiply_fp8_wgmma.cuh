// The body of the main loop for 8-bit floats with `wgmma`. `gemm/multiply_wgmma.cuh` explains the members.
//
// That instruction's sums keep only 13 fractional bits. So it sums one K tile at a time, and ordinary additions gather those
// sums while another warpgroup multiplies.

#include "gemm/fragments.cuh"
#include "wgmma.cuh"

static_assert(WARP_M == 16 && WARPS_M % 4 == 0, "a warpgroup has 64 rows");
static_assert(!B::TRANSFORMS, "only A can come from registers");
static_assert(TileB::OFFSET % 1024 == 0 && K_TILE_BYTES % 1024 == 0, "the swizzle starts anew in each operand");

constexpr bool MULTIPLIES_IN_BACKGROUND = true;

struct Multiplier {
    Accumulators accumulators, recent;
    FragmentReader<TileA, FragmentA, 1> a_reader;

    DEVICE Multiplier(u32 warp) : accumulators(warp), recent(warp), a_reader(accumulators.first_row, accumulators.k_slice) {}

    DEVICE void prepare(const Position& at) { EACH(K_TURNS) a_reader.prepare(at, e); }

    template <u32 COUNT> DEVICE void start(const Position& first, const char* stage) {
        UNROLL for (u32 number = 0; number < COUNT; number++) add_k_tile({first.args, first.tile, first.k_tile + number}, stage + number * K_TILE_BYTES);
    }

    DEVICE void add_k_tile(const Position& at, const char* k_tile) {
        const u64 operand_a = matrix_descriptor(k_tile + accumulators.first_row / 64 * 64 * TileA::ROW_BYTES) + 2 * accumulators.k_slice;
        const u64 operand_b = matrix_descriptor(k_tile + TileB::OFFSET + accumulators.first_column * TileB::ROW_BYTES) + 2 * accumulators.k_slice;
        auto& d = recent.blocks[0];
        FragmentA a[K_TURNS];
        if constexpr (A::TRANSFORMS) EACH(K_TURNS) a_reader.read(a[e], at, k_tile, e, 0);
        recent.clear();
        wgmma_pin(d);
        wgmma_fence();
        EACH(K_TURNS) {
            if constexpr (A::TRANSFORMS) wgmma<WARP_N>(e4m3{}, e4m3{}, d, a[e], operand_b + e * WARPS_K * 2);
            else wgmma<WARP_N>(e4m3{}, e4m3{}, d, operand_a + e * WARPS_K * 2, operand_b + e * WARPS_K * 2);
        }
        wgmma_commit();
        prepare({at.args, at.tile, at.k_tile + 1});
        wgmma_wait<0>(d);
        EACH(8 * Accumulators::RUNS) accumulators.at(e) += recent.at(e);
    }

    template <int PENDING> DEVICE void finish() {}
    DEVICE void complete() { a_reader.peaks.report(); }
};
