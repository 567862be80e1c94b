// Sorts each run of the elements that `Term` gives, upwards or DESCENDING.

#include "sort/entries.cuh"

static_assert(IS_POWER_OF_TWO<SPAN> && THREADS % SPAN == 0, "a block takes whole runs");
static_assert(SPAN <= LANES || 2 * THREADS * sizeof(Entry) <= SHARED_BYTES, "each thread's entry fits twice");

// A bitonic network, with a thread for each entry. A block takes as many runs as fill it.
KERNEL(THREADS, 1) void sort_runs(const Arguments args) {
    release_next_kernel();
    const Offset run = (Offset)block_x() * (THREADS / SPAN) + thread_index() / SPAN, row = run / args.runs;
    const u32 rank = thread_index() % SPAN;
    // What lies past the end of a row comes last, by its position.
    Entry own = {run % args.runs * SPAN + rank, ~(Key)0};
    wait_for_previous_kernel();
    if (row < args.rows && own.position < args.length) {
        own.key = key_of(element_of<Term, Number>(args, row, own.position));
        if (DESCENDING) own.key = ~own.key;
    }

    u32 exchanges = 0;
    UNROLL for (u32 size = 2; size <= SPAN; size *= 2) {
        UNROLL for (u32 apart = size / 2; apart > 0; apart /= 2) {
            // The first step meets the second half backwards, so that every comparison sorts upwards.
            const u32 mask = 2 * apart == size ? size - 1 : apart;
            Entry other;
            if (apart < LANES) {
                other = shuffle_xor(own, mask);
            } else {
                // Exchanges take turns with two places, so that each needs one barrier.
                Entry* entries = (Entry*)shared_memory() + exchanges++ % 2 * THREADS;
                entries[thread_index()] = own;
                sync_block();
                other = entries[thread_index() ^ mask];
            }
            if (other.precedes(own) == ((rank & apart) == 0)) own = other;
        }
    }
    if (row < args.rows && own.position < args.length) keep(args, run, rank, own);
}
