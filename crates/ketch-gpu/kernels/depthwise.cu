// Depthwise convolutions, convolutions in groups of up to four channels, and pools. Tensor cores would be mostly idle in these.
//
// A thread makes a strip of STRIP results along the image's last axis, for a vector of WIDTH channels. Their windows overlap,
// so it loads each element once for them all. A window has LINES lines of TAPS taps, and HELD_LINES of them are in registers
// together. A dilated window's taps lie SPACING apart, and so do a strip's results.
//
// `Input` gives the padded image, `Weight` a tap of each channel's filter, and `Result` takes what comes out. Each result
// sums the GROUP channels of its group. A pool has no weights, and folds its terms with `combine_terms`.
// Before a folded norm, `Moments` takes the sum and the sum of squares of each slab's results, as `gemm/row_norm.cuh` wants them.

#include "common.cuh"
#include "config"

// The elements of a line that a strip's windows cover.
constexpr u32 SPAN = (STRIP - 1) * STRIDE + TAPS;

static_assert(WIDTH % GROUP == 0 && VECTORS % ACROSS == 0, "a vector is whole groups, and a slab is whole vectors");
static_assert(STRIDE == 1 || SPACING == 1, "a strip's windows share their taps");
static_assert(HELD_LINES == LINES || HELD_LINES == 1, "all of the lines are unrolled, or none");
static_assert(!IS_PRESENT<Moments> || (IS_POWER_OF_TWO<ACROSS> && ACROSS <= LANES), "a slab's threads can add up their moments");

// A thread's work. Its neighbours take a slab of ACROSS vectors in each of DOWN rows, and so share most of their loads in L1.
struct Strip {
    Offset vector, row, first;
    bool exists;

    DEVICE Strip(const Arguments& args) {
        const Offset thread = (Offset)block_x() * THREADS + thread_index(), slab = thread / (ACROSS * DOWN);
        const Offset column = slab / (VECTORS / ACROSS), strip = column % args.strips;
        vector = slab % (VECTORS / ACROSS) * ACROSS + thread % ACROSS;
        row = column / args.strips * DOWN + thread / ACROSS % DOWN;
        first = strip / SPACING * (STRIP * SPACING) + strip % SPACING;
        exists = row < args.rows;
        // A spare thread loads for the first row, which spares a branch before the PDL wait.
        if (!exists) row = 0;
    }

    DEVICE bool has_result(const Arguments& args, u32 i) const { return args.length % (STRIP * SPACING) == 0 || first + i * SPACING < args.length; }
};

// One line of a strip's windows.
struct Line {
    Input inputs[SPAN];
    Weight weights[TAPS][GROUP];

    DEVICE void locate(const Arguments& args, const Strip& strip, u32 line) {
        EACH(SPAN) inputs[e].locate(args, strip.row, line, strip.first * STRIDE + e * SPACING, strip.vector);
        UNROLL for (u32 tap = 0; tap < TAPS; tap++) EACH(GROUP) weights[tap][e].locate(args, line, tap, e, strip.vector);
    }

    DEVICE void fetch(const Arguments& args) {
        EACH(SPAN) inputs[e].fetch(args);
        UNROLL for (u32 tap = 0; tap < TAPS; tap++) EACH(GROUP) weights[tap][e].fetch(args);
    }

    DEVICE void add_to(const Arguments& args, Number (&totals)[STRIP][WIDTH]) {
        Number elements[SPAN][WIDTH];
        EACH(SPAN) inputs[e].evaluate(args, elements[e]);
        UNROLL for (u32 tap = 0; tap < TAPS; tap++) UNROLL for (u32 member = 0; member < GROUP; member++) {
            Number weight[WIDTH];
            weights[tap][member].evaluate(args, weight);
            UNROLL for (u32 i = 0; i < STRIP; i++) EACH(WIDTH) {
                const Number element = elements[i * STRIDE + tap][e / GROUP * GROUP + member];
                totals[i][e] = combine_terms(totals[i][e], IS_PRESENT<Weight> ? element * weight[e] : element);
            }
        }
    }
};

// What fused code shows a result to.
struct Watcher : Peaks<2> {
    float moments[2];

    template <int COUNT> DEVICE void measure(const float (&values)[COUNT]) { EACH(COUNT) moments[0] += values[e], moments[1] += values[e] * values[e]; }
};

DEVICE void store_results(const Arguments& args, const Strip& strip, Result (&results)[STRIP], const Number (&totals)[STRIP][WIDTH]) {
    Watcher watcher;
    float moments[STRIP][2];
    UNROLL for (u32 i = 0; i < STRIP; i++) {
        EACH(2) watcher.moments[e] = 0;
        if (strip.exists && strip.has_result(args, i)) results[i].store(args, totals[i], watcher);
        EACH(2) moments[i][e] = watcher.moments[e];
    }
    if constexpr (IS_PRESENT<Moments>) {
        UNROLL for (u32 apart = 1; apart < ACROSS; apart *= 2) UNROLL for (u32 i = 0; i < STRIP; i++) EACH(2) moments[i][e] += shuffle_xor(moments[i][e], apart);
        EACH(STRIP) if (strip.exists && strip.has_result(args, e) && strip.vector % ACROSS == 0)
            store_vector<Moments>(args, moments[e], strip.row, strip.first + e * SPACING, strip.vector / ACROSS);
    }
    watcher.report();
}

KERNEL(THREADS, BLOCKS) void depthwise(const Arguments args) {
    release_next_kernel();
    const Strip strip(args);
    Line lines[HELD_LINES];
    Result results[STRIP];
    if constexpr (HELD_LINES == LINES) EACH(LINES) lines[e].locate(args, strip, e);
    EACH(STRIP) results[e].locate(args, strip.row, strip.has_result(args, e) ? strip.first + e * SPACING : 0, strip.vector);
    wait_for_previous_kernel();
    if (!IS_PRESENT<Moments> && !strip.exists) return;

    Number totals[STRIP][WIDTH];
    UNROLL for (u32 i = 0; i < STRIP; i++) EACH(WIDTH) totals[i][e] = identity();
    if constexpr (HELD_LINES == LINES) {
        EACH(LINES) lines[e].fetch(args);
        EACH(STRIP) results[e].fetch(args);
        EACH(LINES) lines[e].add_to(args, totals);
    } else {
        NO_UNROLL for (u32 line = 0; line < LINES; line++) {
            lines[0].locate(args, strip, line);
            lines[0].fetch(args);
            lines[0].add_to(args, totals);
        }
        EACH(STRIP) results[e].fetch(args);
    }
    store_results(args, strip, results, totals);
}
