// What attention gives for a row whose softmax is NaN. GUARD is one of these, which `SoftmaxGuard` in `scoring.rs` explains.
// Such a row's weights add up to zero if every score is minus infinity, and otherwise to NaN.

#include "common.cuh"

enum class Guard { None, Nan, Masked, Kept };

#include "config"

// What a row's weighted sums are multiplied by, given the sum of its weights.
DEVICE float share_of(float total, bool approximate) {
    return (GUARD == Guard::Nan || GUARD == Guard::Masked) && total == 0 ? 0 : approximate ? fast_reciprocal(total) : 1 / total;
}

DEVICE bool needs_zero_weights(float total) { return GUARD == Guard::Nan && total != total; }

// Results for weights that are all zero: zeros, but NaN where a value is not finite. The sums so far hold NaN weights, so
// this goes through the values again. Only faulty data comes here, and the main loop pays nothing for it.
template <int COUNT, class Load> DEVICE void weigh_by_zero(float (&results)[COUNT], Load load, Offset keys) {
    EACH(COUNT) results[e] = 0;
    NO_UNROLL for (Offset key = 0; key < keys; key++) {
        float value[COUNT];
        load(key, value);
        EACH(COUNT) results[e] += 0 * value[e];
    }
}
