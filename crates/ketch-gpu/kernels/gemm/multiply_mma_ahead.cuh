// The body of the main loop with `mma`, where a warp reads each turn's fragments before it multiplies those of the turn before.
// That goes on from one stage into the next, so the tensor cores have work just after a barrier. `gemm/multiply_mma.cuh`
// explains the members.

#include "gemm/fragments.cuh"

static_assert(READS_AHEAD && !A::TRANSFORMS && !B::TRANSFORMS, "a transform's operands are loaded for the present turn");

constexpr bool MULTIPLIES_IN_BACKGROUND = false;

DEVICE void fence_shared_for_mma() {}

struct Multiplier {
    struct Turn {
        FragmentA a[WARP_M / 16];
        FragmentB b[WARP_N / 16];
    };

    Accumulators accumulators;
    FragmentReader<TileA, FragmentA, WARP_M / 16> a_reader;
    FragmentReader<TileB, FragmentB, WARP_N / 16> b_reader;
    // Read, but not yet multiplied. Zeros come before the first turn.
    Turn pending = {};

    DEVICE Multiplier(u32 warp)
        : accumulators(warp), a_reader(accumulators.first_row, accumulators.k_slice), b_reader(accumulators.first_column, accumulators.k_slice) {}

    DEVICE void prepare(const Position&) {}

    // It calls `meanwhile` once the tensor cores are busy.
    template <u32 COUNT, class Work> DEVICE void start(const Position& first, const char* stage, Work meanwhile) {
        UNROLL for (u32 number = 0; number < COUNT * K_TURNS; number++) {
            const char* k_tile = stage + number / K_TURNS * K_TILE_BYTES;
            Turn next;
            EACH(WARP_M / 16) a_reader.read(next.a[e], first, k_tile, number % K_TURNS, e);
            EACH(WARP_N / 16) b_reader.read(next.b[e], first, k_tile, number % K_TURNS, e);
            multiply_pending();
            pending = next;
            if (number == 0) meanwhile();
        }
    }
    template <u32 COUNT> DEVICE void start(const Position& first, const char* stage) { start<COUNT>(first, stage, [] {}); }

    template <int PENDING> DEVICE void finish() {}
    DEVICE void complete() { multiply_pending(); }

    DEVICE void multiply_pending() {
        UNROLL for (u32 i = 0; i < WARP_M / 16; i++) EACH(WARP_N / 16) {
            LaneAccumulators<Accumulator>* blocks = accumulators.blocks[i] + 2 * e;
            multiply_fragments(A::Element{}, B::Element{}, blocks[0], blocks[1], pending.a[i], pending.b[e]);
        }
    }
};
