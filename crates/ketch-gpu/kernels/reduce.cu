// Combines the terms of each row: reductions, pools, GEMVs and thin convolutions.
//
// `Term` gives each reduction's `args.terms` elements of type Number, and `Result` takes what comes out.

#include "team.cuh"

static_assert(!(SEARCHES && AVERAGES) && (!SEARCHES || SUMS == 1), "a search gives one position, and nothing else");

// Folds the terms with `combine_terms`, from `identity()` on, and divides by their number if it AVERAGES.
struct Fold {
    typedef Number Total, Outcome;

    static DEVICE Total start() { return identity(); }
    static DEVICE Total admit(Number value, Offset) { return value; }
    static DEVICE Total combine(Total a, Total b) { return combine_terms(a, b); }
    static DEVICE Outcome finish(Total total, Offset terms) { return AVERAGES ? divide(total, (Number)terms, false) : total; }
};

// Finds where the LARGEST term is, or else the smallest. Of equal ones it gives the first, or the LAST.
struct Search {
    struct Total {
        Number value;
        i64 position;  // Negative before the first term.
    };
    typedef i64 Outcome;

    static DEVICE Total start() { return {0, -1}; }
    static DEVICE Total admit(Number value, Offset position) { return {value, (i64)position}; }
    static DEVICE Total combine(Total a, Total b) {
        if (a.position < 0 || b.position < 0) return a.position < 0 ? b : a;
        const bool a_is_nan = a.value != a.value, b_is_nan = b.value != b.value;
        if (a.value == b.value || (a_is_nan && b_is_nan)) return (a.position > b.position) == LAST ? a : b;
        return a_is_nan || (!b_is_nan && (a.value > b.value) == LARGEST) ? a : b;
    }
    static DEVICE Outcome finish(Total total, Offset) { return total.position; }
};

typedef Choice<SEARCHES, Search, Fold>::Type Reduction;
typedef Reduction::Total Total;

KERNEL(THREADS, 1) void reduce(const Arguments args) {
    release_next_kernel();
    const Team team(args);
    Terms terms;
    Result result;
    terms.locate(args, team);
    result.locate(args, team.row);
    wait_for_previous_kernel();
    terms.fetch(args);
    result.fetch(args);

    const auto combine = [](Total a, Total b) { return Reduction::combine(a, b); };
    Total totals[RESULTS];
    EACH(RESULTS) totals[e] = Reduction::start();
    team.each_item(args, [&](u32 slot, Offset item) {
        Number values[SUMS * WIDTH];
        terms.evaluate(args, team, slot, item, values);
        EACH(SUMS * WIDTH) {
            Total& total = totals[ALONG ? e / WIDTH : e];
            total = combine(total, Reduction::admit(values[e], ALONG ? item * WIDTH + e : item));
        }
    });
    team.combine<0>(totals, combine);

    if (!team.active || team.member != 0) return;
    Reduction::Outcome outcomes[RESULTS];
    EACH(RESULTS) outcomes[e] = Reduction::finish(totals[e], args.terms);
    result.store(args, outcomes);
}
