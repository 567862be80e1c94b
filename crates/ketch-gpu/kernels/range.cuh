// Watches that the float32 values which are narrowed to float16 stay within its range.
//
// Each watched value has a word of marks. A thread that has seen some of its elements sets the byte for the class of their
// largest finite magnitude. At the end of the run, `range_check.cu` reads the marks and clears them.
// There are MARK_COPIES of each word, so that the stores do not queue for one line. `src/ranges.rs` has the same numbers.

#include "range_ends.cuh"

constexpr u32 MARK_COPIES = 16, MARK_PITCH = 1024;
enum Magnitude : u32 { TOO_SMALL, IN_RANGE, TOO_LARGE };

struct Marks {
    u8* word;
    float least, limit;

    // A thread that has seen nothing has a peak of zero, and may not know where the marks are.
    DEVICE void note(float peak) const {
        // A short kernel's end waits for this, so no address depends on the peak.
        const auto set_if = [&](bool holds, Magnitude byte) {
            if ((peak > 0) & holds) word[block_x() % MARK_COPIES * MARK_PITCH + (u64)byte] = 1;
        };
        set_if(peak >= least, IN_RANGE), set_if(peak >= limit, TOO_LARGE), set_if(peak < least, TOO_SMALL);
    }
};

// Fused code shows this its watched values. It notes each vector at once, but for the first HELD values, whose peaks wait in
// registers until the kernel reports them.
template <u32 HELD> struct Peaks {
    Marks marks[HELD + 1];
    float peaks[HELD + 1] = {};
    RangeEnds ends;

    // If IS_RECTIFIED, a ReLU comes between these values and their narrowing.
    template <u32 SLOT, bool IS_RECTIFIED, int COUNT> DEVICE void see(const Marks& where, const float (&values)[COUNT]) {
        float peak = 0;
        if constexpr (SLOT < HELD) peak = peaks[SLOT];
        // The multiply-add makes an infinity NaN, which the maximum passes over. So a mask is no overflow.
        EACH(COUNT) {
            const float finite = values[e] * 0 + values[e];
            peak = fmaxf(peak, IS_RECTIFIED ? finite : fabsf(finite));
        }
        if constexpr (SLOT < HELD) marks[SLOT] = where, peaks[SLOT] = peak;
        else where.note(peak);
    }

    template <int COUNT> DEVICE void see_ends(float* pair, const float (&values)[COUNT]) {
        ends.see(pair, values);
        if constexpr (HELD == 0) ends.report();
    }

    DEVICE void report() {
        if constexpr (HELD > 0) EACH(HELD) marks[e].note(peaks[e]), peaks[e] = 0;
        ends.report();
    }
};
