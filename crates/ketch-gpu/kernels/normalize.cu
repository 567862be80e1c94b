// Rescales each row by its own statistics: a SOFTMAX, or with LOG its logarithm, or else a norm, which may CENTER the row
// and adds `epsilon()` to its variance.
//
// A row has `args.terms` elements. `Term` gives them, and `Result` takes each one's outcome. APPROXIMATE allows the
// hardware's quick exponential, division and root.

#include "team.cuh"

static_assert(SOFTMAX ? !CENTER : !LOG, "each option belongs to one kind");
static_assert(SUMS == 1, "each row has one tensor's elements");

DEVICE float inverse_root(float x) { return APPROXIMATE ? rsqrt(x) : 1 / sqrtf(x); }
DEVICE double inverse_root(double x) { return 1 / sqrt(x); }
DEVICE float log_of_one_plus(float x) { return log1pf(x); }
DEVICE double log_of_one_plus(double x) { return log1p(x); }

KERNEL(THREADS, 1) void normalize(const Arguments args) {
    release_next_kernel();
    const Team team(args);
    Terms terms;
    Result results[HELD + STREAMED];
    terms.locate(args, team);
    team.locate(args, results);
    wait_for_previous_kernel();
    terms.fetch(args);
    EACH(HELD) results[e].fetch(args);

    // What is not held in registers is computed again in each pass.
    Number values[HELD + STREAMED][WIDTH];
    EACH(HELD) if (team.has_slot(args, e)) terms.evaluate(args, team, e, 0, values[e]);
    const auto each_element = [&](auto visit) {
        team.each_item(args, [&](u32 slot, Offset item) {
            if (slot == HELD) terms.evaluate(args, team, slot, item, values[slot]);
            EACH(WIDTH) visit(values[slot][e], e % RESULTS);
        });
    };
    const auto add = [](Number a, Number b) { return a + b; };

    // First the number that is taken from each element, then the sum of what remains.
    Number shift[RESULTS] = {}, sum[RESULTS] = {}, scale[RESULTS];
    if constexpr (SOFTMAX) {
        EACH(RESULTS) shift[e] = MINUS_INFINITY;
        each_element([&](Number x, u32 r) { shift[r] = greater(shift[r], x); });
        team.combine<0>(shift, [](Number a, Number b) { return greater(a, b); });
    }
    if constexpr (LOG) {
        // The maxima's own ones are counted apart, or they would swallow the small terms that make up the answer.
        Number maxima[RESULTS] = {};
        each_element([&](Number x, u32 r) {
            if (x - shift[r] == 0) maxima[r] += 1;
            else sum[r] += exponential(x - shift[r], APPROXIMATE);
        });
        team.combine<1>(sum, add);
        team.combine<2>(maxima, add);
        EACH(RESULTS) scale[e] = log_of_one_plus(maxima[e] - 1 + sum[e]);
    } else if constexpr (SOFTMAX) {
        each_element([&](Number x, u32 r) { sum[r] += exponential(x - shift[r], APPROXIMATE); });
        team.combine<1>(sum, add);
        EACH(RESULTS) scale[e] = divide((Number)1, sum[e], APPROXIMATE);
    } else {
        const Number share = (Number)1 / args.terms;
        if constexpr (CENTER) {
            each_element([&](Number x, u32 r) { shift[r] += x; });
            team.combine<0>(shift, add);
            // Exactly, so that a row of equal elements gives zeros however small epsilon is.
            EACH(RESULTS) shift[e] /= args.terms;
        }
        each_element([&](Number x, u32 r) { sum[r] += (x - shift[r]) * (x - shift[r]); });
        team.combine<1>(sum, add);
        EACH(RESULTS) scale[e] = inverse_root(sum[e] * share + (Number)epsilon());
    }
    const auto outcome = [&](Number x, u32 r) {
        if constexpr (LOG) return x - shift[r] - scale[r];
        else if constexpr (SOFTMAX) return exponential(x - shift[r], APPROXIMATE) * scale[r];
        else return (x - shift[r]) * scale[r];
    };

    if (!team.active) return;
    Peaks<2> peaks;
    team.each_item(args, [&](u32 slot, Offset item) {
        if (slot == HELD) {
            terms.evaluate(args, team, slot, item, values[slot]);
            results[slot].locate(args, team.row, item);
            results[slot].fetch(args);
        }
        EACH(WIDTH) values[slot][e] = outcome(values[slot][e], e % RESULTS);
        results[slot].store(args, values[slot], peaks);
    });
    peaks.report();
}
