// What both main loops for split float32 share.
//
// Tensor cores truncate as they add, so a long sum shrinks in step with K. With FLUSH_K_TILES, they sum only that many
// K tiles at a time, and ordinary additions gather those sums. Where PRODUCTS_OVERFLOW, sums are rounded to nearest, and
// that second set of accumulators holds the corrections instead.

#include "gemm/fragments.cuh"
#include "split.cuh"

static_assert(STEP_TURNS == 2 && K_TURNS % 2 == 0, "two fragments of floats make one step");
static_assert(!PRODUCTS_OVERFLOW || FLUSH_K_TILES > 0, "the tile has room for its corrections");

// Turns two fragments of floats into their parts. A word of each part has K from the same word of both.
template <class Fragment> DEVICE void split_fragments(Fragment (&pair)[2]) {
    EACH(sizeof(Fragment) / 4) {
        const float first = float_of(pair[0].words[e]), second = float_of(pair[1].words[e]);
        split_pair(pair[HIGH].words[e], pair[LOW].words[e], first, second, PRODUCTS_OVERFLOW);
    }
}

struct SplitSums {
    Accumulators accumulators, recent;
    u32 recent_k_tiles;

    DEVICE SplitSums(u32 warp) : accumulators(warp), recent(warp) {}

    // What tensor cores add one of the three products to.
    DEVICE Accumulators& target(u32 product = 0) {
        if constexpr (PRODUCTS_OVERFLOW) return product == 0 ? accumulators : recent;
        else if constexpr (FLUSH_K_TILES > 0) return recent;
        else return accumulators;
    }

    DEVICE void restart() { recent.clear(), recent_k_tiles = 0; }
    DEVICE bool must_flush() const { return !PRODUCTS_OVERFLOW && FLUSH_K_TILES > 0 && recent_k_tiles >= FLUSH_K_TILES; }
    DEVICE void flush() {
        if constexpr (PRODUCTS_OVERFLOW) EACH(8 * Accumulators::RUNS) correct(accumulators.at(e), recent.at(e));
        else if constexpr (FLUSH_K_TILES > 0) EACH(8 * Accumulators::RUNS) accumulators.at(e) += recent.at(e);
        restart();
    }
};
