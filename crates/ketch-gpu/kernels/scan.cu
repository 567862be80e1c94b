// The running result of COMBINE(a, b), from START, along each of ROWS rows of LENGTH items.
//
// An item is a vector of WIDTH elements of type Number, which `Term` gives and `Result` takes. A row is cut into CHUNKS
// chunks, each for a team of TEAM threads. The team takes TILES tiles in turn, in which each member has HELD
// neighbouring items. If ALONG, a team's threads are neighbours, and otherwise neighbouring threads take neighbouring
// rows. With several chunks, a first launch with TOTALS_ONLY leaves each chunk's total in TOTALS for the second.

constexpr u32 TEAMS = THREADS / TEAM;
constexpr u32 STEP = ALONG ? 1 : TEAMS;  // Between members, in threads.

DEVICE Number combine(Number a, Number b) { return COMBINE(a, b); }

// Gives the combination of the earlier members' values, and leaves that of them all in `total`.
DEVICE Number scan_team(u32 member, Number& total) {
    Number before = START;
    UNROLL for (u32 apart = 1; apart < TEAM; apart *= 2) {
        Number other;
        if (apart * STEP < LANES) {
            other = shuffle_xor(total, apart * STEP);
        } else {
            Number* exchange = (Number*)shared_memory();
            exchange[thread_index()] = total;
            sync_block();
            other = exchange[thread_index() ^ (apart * STEP)];
            sync_block();
        }
        if (member & apart) before = combine(other, before);
        total = combine(total, other);
    }
    return before;
}

KERNEL(THREADS, 1) void scan(const Arguments args) {
    release_next_kernel();
    const u32 member = thread_index() / STEP % TEAM, chunk = block_y();
    const Offset row = (Offset)block_x() * TEAMS + (ALONG ? thread_index() / TEAM : thread_index() % TEAMS);
    const bool active = row < ROWS;
    wait_for_previous_kernel();

    Number carry = START;
#if CHUNKS > 1 && !TOTALS_ONLY
    for (u32 earlier = member; active && earlier < chunk; earlier += TEAM)
        carry = combine(carry, TOTALS[row * CHUNKS + earlier]);
    scan_team(member, carry);
#endif
    for (Offset tile = 0; tile < TILES; tile++) {
        const Offset first = ((chunk * TILES + tile) * TEAM + member) * HELD;
        const auto each_item = [&](auto visit) {
            UNROLL for (u32 slot = 0; slot < HELD; slot++)
                if (active && first + slot < LENGTH) visit(slot);
        };
        Term terms[HELD];
        each_item([&](u32 slot) {
            terms[slot].locate(args, row, first + slot);
            terms[slot].fetch(args);
        });
        Number values[HELD][WIDTH], total = START;
        each_item([&](u32 slot) {
            terms[slot].evaluate(args, values[slot]);
            EACH(WIDTH) values[slot][e] = total = combine(total, values[slot][e]);
        });
#if TOTALS_ONLY
        carry = combine(carry, total);
#else
        const Number before = combine(carry, scan_team(member, total));
        carry = combine(carry, total);
        each_item([&](u32 slot) {
            Result result;
            result.locate(args, row, first + slot);
            result.fetch(args);
            EACH(WIDTH) values[slot][e] = combine(before, values[slot][e]);
            result.store(args, values[slot]);
        });
#endif
    }
#if TOTALS_ONLY
    scan_team(member, carry);
    if (active && member == 0) TOTALS[row * CHUNKS + chunk] = carry;
#endif
}
