// An online softmax over keys that come a step at a time, in the accumulators that ATTEND lays out.

#include "attention/partial_rows.cuh"

// Operands of 16 bits have a far larger error than the hardware's functions.
constexpr bool APPROXIMATES = IS_HALF<Element> && PLANES == 1;
// Beside that error, a peak up to this size may be multiplied by LOG2_E before it is subtracted.
constexpr float MODEST_PEAK = 256;

template <class Combine> DEVICE float across_row(float value, Combine combine) {
    UNROLL for (u32 apart = 1; apart < ROW_PARTS; apart *= 2) value = combine(value, shuffle_xor(value, apart * ROW_PART_STEP));
    return value;
}

// While every score is minus infinity, subtracting that would give NaN.
DEVICE float finite_peak(float peak) { return peak == MINUS_INFINITY ? 0 : peak; }

// A warp's running results.
struct OnlineSoftmax {
    Sums sums;
    float peaks[OWN_ROWS], totals[OWN_ROWS] = {}, fades[OWN_ROWS];

    DEVICE OnlineSoftmax() { EACH(OWN_ROWS) peaks[e] = MINUS_INFINITY; }

    // Turns scores into weights. Unless they `are_scaled`, the scale joins the exponential's own factor. That is for a
    // kernel that SCALES_LATE, whose scale is positive and so commutes with the maximum.
    DEVICE void weigh(Scores& scores, bool are_scaled) {
        const float factor = are_scaled ? 1 : scale();
        float bases[OWN_ROWS];
        UNROLL for (u32 row = 0; row < OWN_ROWS; row++) {
            // Two chains are half as long.
            float highest[2] = {MINUS_INFINITY, MINUS_INFINITY};
            EACH(Scores::COUNT) highest[e % 2] = e < 2 ? scores.at(row, e) : fmaxf(highest[e % 2], scores.at(row, e));
            const float own = across_row(fmaxf(highest[0], highest[1]), [](float a, float b) { return fmaxf(a, b); });
            const float peak = fmaxf(peaks[row], own * factor);
            bases[row] = finite_peak(peak);
            fades[row] = fast_exp2((peaks[row] - bases[row]) * LOG2_E);
            peaks[row] = peak;
        }
        // A bias can be so large that only this order leaves the difference.
        bool are_modest = APPROXIMATES;
        EACH(OWN_ROWS) are_modest &= fabsf(bases[e]) <= MODEST_PEAK;
        if (are_scaled && !are_modest) UNROLL for (u32 row = 0; row < OWN_ROWS; row++) {
            EACH(Scores::COUNT) scores.at(row, e) -= bases[row];
            bases[row] = 0;
        }
        UNROLL for (u32 row = 0; row < OWN_ROWS; row++) {
            totals[row] *= fades[row];
            EACH(Scores::COUNT) totals[row] += scores.at(row, e) = fast_exp2(scores.at(row, e) * (factor * LOG2_E) - bases[row] * LOG2_E);
        }
    }

    // Rescales the sums to the peaks that `weigh` has found.
    DEVICE void fade_sums() {
        UNROLL for (u32 row = 0; row < OWN_ROWS; row++) EACH(Sums::COUNT) sums.at(row, e) *= fades[row];
    }

    // A row of partial results ends with its largest score and its sum of weights.
    DEVICE void deposit(const Place& place) {
        deposit_sums(place, sums);
        UNROLL for (u32 row = 0; row < OWN_ROWS; row++) {
            const float facts[2] = {peaks[row], across_row(totals[row], [](float a, float b) { return a + b; })};
            if (row_part() == 0) store_pack<2>(own_partial_row(place, row) + PADDED_VALUE_SIZE, facts);
        }
    }
};

// Joins the partial results of the warps that shared a query's keys, and returns the sum of their weights.
DEVICE float join(float (&values)[WIDTH], const float* row, u32 column) {
    float peak = MINUS_INFINITY, total = 0;
    EACH(WARPS_KV) peak = fmaxf(peak, row[e * PARTIAL_SLICE + PADDED_VALUE_SIZE]);
    EACH(WIDTH) values[e] = 0;
    UNROLL for (u32 kv_slice = 0; kv_slice < WARPS_KV; kv_slice++, row += PARTIAL_SLICE) {
        const float fade = fast_exp2((row[PADDED_VALUE_SIZE] - finite_peak(peak)) * LOG2_E);
        Pack<float, WIDTH> sums;
        sums.load<WIDTH>(row + column, true);
        total += fade * row[PADDED_VALUE_SIZE + 1];
        EACH(WIDTH) values[e] += fade * sums[e];
    }
    const float share = share_of(total, true);
    EACH(WIDTH) values[e] *= share;
    return total;
}
