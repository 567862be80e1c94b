// Finds the positions that sort each of ROWS rows of LENGTH elements, or only the first of those positions.
//
// A row is cut into RUNS runs of SPAN elements, and the first launch sorts each. Later ones, with MERGE, each join
// groups of FAN runs. A launch keeps only the first KEPT entries of each run that it makes, in KEYS and POSITIONS,
// since no later entry can be wanted. The LAST launch makes one run, and gives its positions to `Result`.

// No two are equal, which makes the sort stable and gives each entry a rank of its own.
struct Entry {
    Key key;
    Offset position;

    DEVICE bool precedes(const Entry& other) const {
        return key < other.key || (key == other.key && position < other.position);
    }
};

// `run` counts the runs that this launch makes, through all rows.
DEVICE void keep(const Arguments& args, Offset run, Offset rank, const Entry& entry) {
    if (rank >= KEPT) return;
#if LAST
    store_element<Result>(args, (i64)entry.position, run, rank);
#else
    KEYS[run * KEPT + rank] = entry.key;
    POSITIONS[run * KEPT + rank] = entry.position;
#endif
}

#if !MERGE

// A bitonic network in shared memory, with a thread for each pair. A block takes as many runs as fill it.
KERNEL(THREADS, 1) void sort(const Arguments args) {
    release_next_kernel();
    Entry* entries = (Entry*)shared_memory();
    const Offset first_run = (Offset)block_x() * (2 * THREADS / SPAN);
    wait_for_previous_kernel();

    EACH(2) {
        const u32 slot = e * THREADS + thread_index();
        const Offset run = first_run + slot / SPAN, row = run / RUNS, position = run % RUNS * SPAN + slot % SPAN;
        // What lies past the end of a row comes last, by its position.
        Key key = ~(Key)0;
        if (row < ROWS && position < LENGTH) {
            key = key_of(element_of<Term, Number>(args, row, position));
            if (DESCENDING) key = ~key;
        }
        entries[slot] = {key, position};
    }
    sync_block();

    UNROLL for (u32 size = 2; size <= SPAN; size *= 2) {
        UNROLL for (u32 apart = size / 2; apart > 0; apart /= 2) {
            // The first step meets the second half backwards, so that every comparison sorts upwards.
            const u32 low = thread_index() / apart * 2 * apart + thread_index() % apart;
            const u32 high = low ^ (2 * apart == size ? size - 1 : apart);
            const Entry a = entries[low], b = entries[high];
            if (b.precedes(a)) entries[low] = b, entries[high] = a;
            sync_block();
        }
    }

    EACH(2) {
        const u32 slot = e * THREADS + thread_index();
        const Offset run = first_run + slot / SPAN;
        if (run < ROWS * RUNS && entries[slot].position < LENGTH) keep(args, run, slot % SPAN, entries[slot]);
    }
}

#else

// An entry's rank is the number of entries before it in its group. FAN neighbouring lanes each search one run for
// that. The runs lie in OLD_KEYS and OLD_POSITIONS, OLD_KEPT apart.
KERNEL(THREADS, 1) void merge(const Arguments args) {
    release_next_kernel();
    const Offset slot = (Offset)block_x() * (THREADS / FAN) + thread_index() / FAN;
    const Offset row = slot / OLD_KEPT / RUNS, own = slot / OLD_KEPT % RUNS;
    const Offset searched = own / FAN * FAN + thread_index() % FAN;
    const auto size_of = [&](Offset run) { return run < RUNS ? lesser<Offset>(OLD_KEPT, LENGTH - run * SPAN) : 0; };
    const auto entry_at = [&](Offset at) { return Entry{OLD_KEYS[at], OLD_POSITIONS[at]}; };
    const bool active = row < ROWS && slot % OLD_KEPT < size_of(own);
    wait_for_previous_kernel();

    Entry entry = {};
    Offset rank = 0;
    if (active) {
        entry = entry_at(slot);
        for (Offset end = size_of(searched); rank < end;) {
            const Offset middle = rank + (end - rank) / 2;
            if (entry_at((row * RUNS + searched) * OLD_KEPT + middle).precedes(entry)) rank = middle + 1;
            else end = middle;
        }
    }
    UNROLL for (u32 apart = FAN / 2; apart > 0; apart /= 2) rank += shuffle_xor(rank, apart);
    if (active && thread_index() % FAN == 0) keep(args, row * ((RUNS + FAN - 1) / FAN) + own / FAN, rank, entry);
}

#endif
