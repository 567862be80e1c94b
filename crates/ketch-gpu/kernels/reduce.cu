// Combines the terms of each row: reductions, pools, and products too thin for the matrix units.
//
// `Term` gives elements of type Number. START, ADMIT(value, position), COMBINE(a, b) and FINISH(total) describe the
// reduction, whose running state has type Total. `Result` takes what comes out, of type Outcome.

// The state of a search for the largest or smallest element.
struct Extreme {
    Number value;
    i64 position;  // Negative before the first element.
};

template <bool LARGEST, bool LAST> DEVICE Extreme more_extreme(Extreme a, Extreme b) {
    if (a.position < 0 || b.position < 0) return a.position < 0 ? b : a;
    const bool a_is_nan = a.value != a.value, b_is_nan = b.value != b.value;
    if (a.value == b.value || (a_is_nan && b_is_nan)) return (a.position > b.position) == LAST ? a : b;
    return a_is_nan || (!b_is_nan && (a.value > b.value) == LARGEST) ? a : b;
}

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

    const auto combine = [](Total a, Total b) -> Total { return COMBINE(a, b); };
    Total totals[RESULTS];
    EACH(RESULTS) totals[e] = START;
    team.each_item(args, [&](u32 slot, Offset item) {
        Number values[SUMS * WIDTH];
        terms.evaluate(args, team, slot, item, values);
        EACH(SUMS * WIDTH) {
            Total& total = totals[ALONG ? e / WIDTH : e];
            total = combine(total, ADMIT(values[e], ALONG ? item * WIDTH + e : item));
        }
    });
    team.combine(totals, 0, combine);

    if (!team.active || team.member != 0) return;
    Outcome outcomes[RESULTS];
    EACH(RESULTS) outcomes[e] = FINISH(totals[e]);
    result.store(args, outcomes);
}
