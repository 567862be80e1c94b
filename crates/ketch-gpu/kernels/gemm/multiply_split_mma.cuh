// The body of the main loop for split float32 with `mma`. Packed weights are split already, and each warp splits the rest.

#include "gemm/split_sums.cuh"

constexpr bool MULTIPLIES_IN_BACKGROUND = false;

// A barrier is all that fragments need.
DEVICE void fence_shared_for_mma() {}

struct Multiplier : SplitSums {
    FragmentReader<TileA, FragmentA, WARP_M / 16> a_reader;
    FragmentReader<TileB, FragmentB, WARP_N / 16> b_reader;

    DEVICE Multiplier(u32 warp)
        : SplitSums(warp), a_reader(accumulators.first_row, accumulators.k_slice), b_reader(accumulators.first_column, accumulators.k_slice) {}

    DEVICE void prepare(const Position& at) {
        restart();
        EACH(K_TURNS) a_reader.prepare(at, e), b_reader.prepare(at, e);
    }

    template <u32 COUNT> DEVICE void start(const Position& first, const char* stage) {
        if (must_flush()) flush();
        recent_k_tiles += COUNT;
        UNROLL for (u32 number = 0; number < COUNT * K_TURNS; number += 2) {
            const Position at = {first.args, first.tile, first.k_tile + number / K_TURNS}, next = {at.args, at.tile, at.k_tile + 1};
            add_step(at, stage + number / K_TURNS * K_TILE_BYTES, number % K_TURNS);
            EACH(2) a_reader.prepare(next, number % K_TURNS + e), b_reader.prepare(next, number % K_TURNS + e);
        }
    }

    DEVICE void add_step(const Position& at, const char* k_tile, u32 turn) {
        FragmentA a[WARP_M / 16][2];
        UNROLL for (u32 i = 0; i < WARP_M / 16; i++) {
            EACH(2) a_reader.read(a[i][e], at, k_tile, turn + e, i);
            split_fragments(a[i]);
        }
        UNROLL for (u32 j = 0; j < WARP_N / 16; j++) {
            FragmentB b[2];
            EACH(2) b_reader.read(b[e], at, k_tile, turn + e, j);
            if constexpr (B::SUPPLY != Supply::Packed) split_fragments(b);
            EACH(SPLIT_PRODUCTS) UNROLL for (u32 i = 0; i < WARP_M / 16; i++) {
                LaneAccumulators<float>* blocks = target(e).blocks[i] + 2 * j;
                multiply_fragments(bf16{}, bf16{}, blocks[0], blocks[1], a[i][part_of_a(e)], b[part_of_b(e)]);
            }
        }
    }

    template <int PENDING> DEVICE void finish() {}
    DEVICE void complete() { flush(); }
};
