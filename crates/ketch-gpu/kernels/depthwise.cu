// Depthwise convolutions, convolutions in groups of up to four channels, and pools. Tensor cores would be mostly idle in these.
//
// A thread makes a strip of STRIP results along the image's last axis, for a vector of WIDTH channels. Their windows overlap,
// so it loads each element once for them all. A window has LINES lines of TAPS taps, and HELD_LINES of them are in registers
// together. A dilated window's taps lie SPACING apart, and so do a strip's results.
//
// `Input` gives the padded image, `Weight` a tap of each channel's filter, and `Result` takes what comes out. Each result
// sums the GROUP channels of its group. A pool has no weights, and folds its terms with `combine_terms`.

#include "common.cuh"
#include "config"

// The elements of a line that a strip's windows cover.
constexpr u32 SPAN = (STRIP - 1) * STRIDE + TAPS;

static_assert(WIDTH % GROUP == 0 && VECTORS % ACROSS == 0, "a vector is whole groups, and a slab is whole vectors");
static_assert(STRIDE == 1 || SPACING == 1, "a strip's windows share their taps");
static_assert(HELD_LINES == LINES || HELD_LINES == 1, "all of the lines are unrolled, or none");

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

KERNEL(THREADS, BLOCKS) void depthwise(const Arguments args) {
    release_next_kernel();
    const Strip strip(args);
    Line lines[HELD_LINES];
    Result results[STRIP];
    if constexpr (HELD_LINES == LINES) EACH(LINES) lines[e].locate(args, strip, e);
    EACH(STRIP) results[e].locate(args, strip.row, strip.has_result(args, e) ? strip.first + e * SPACING : 0, strip.vector);
    wait_for_previous_kernel();
    if (!strip.exists) return;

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
    Peaks<2> peaks;
    EACH(STRIP) if (strip.has_result(args, e)) results[e].store(args, totals[e], peaks);
    peaks.report();
}
