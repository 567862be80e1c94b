// Joins each group of FAN sorted runs into one.

#include "sort/entries.cuh"

static_assert(IS_POWER_OF_TWO<FAN> && FAN <= LANES, "the lanes that rank an entry are in one warp");

// An entry's rank is the number of entries before it in its group. FAN neighbouring lanes each search one run for
// that. The runs lie in `args.old_keys` and `args.old_positions`, `args.old_kept` apart.
KERNEL(THREADS, 1) void sort_merge(const Arguments args) {
    release_next_kernel();
    const Offset slot = (Offset)block_x() * (THREADS / FAN) + thread_index() / FAN;
    const Offset row = slot / args.old_kept / args.runs, own = slot / args.old_kept % args.runs;
    const Offset searched = own / FAN * FAN + thread_index() % FAN;
    const auto size_of = [&](Offset run) { return run < args.runs ? lesser<Offset>(args.old_kept, args.length - run * SPAN) : 0; };
    const bool active = row < args.rows && slot % args.old_kept < size_of(own);
    wait_for_previous_kernel();

    Entry entry = {};
    Offset rank = 0;
    if (active) {
        entry = {args.old_positions[slot], args.old_keys[slot]};
        if (searched == own) rank = slot % args.old_kept;
        // An earlier run has earlier positions, so keys alone decide.
        for (Offset end = searched == own ? 0 : size_of(searched); rank < end;) {
            const Offset middle = rank + (end - rank) / 2;
            const Key key = args.old_keys[(row * args.runs + searched) * args.old_kept + middle];
            if (key < entry.key || (key == entry.key && searched < own)) rank = middle + 1;
            else end = middle;
        }
    }
    UNROLL for (u32 apart = FAN / 2; apart > 0; apart /= 2) rank += shuffle_xor(rank, apart);
    if (active && thread_index() % FAN == 0) keep(args, row * ((args.runs + FAN - 1) / FAN) + own / FAN, rank, entry);
}
