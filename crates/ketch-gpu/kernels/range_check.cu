// Judges the marks of `args.watches` values, which `range.cuh` explains, and tells the host of those that are out of range.
//
// If it IS_LAST in its run, it clears the marks, and after any finding it fills the float `outputs` with NaN. An earlier one
// only looks for overflow, since other kernels may still be running.

#include "common.cuh"
#include "config"

// A page has all the copies of its words.
constexpr u32 PAGE_WORDS = MARK_PITCH / 4;

static_assert(SHARED_BYTES >= 4, "the threads share one flag");

template <class T> DEVICE void set_to_nan(T& element) { element = narrow<T>(float_of(0x7fc00000)); }

KERNEL(THREADS, 1) void range_check(const Arguments args) {
    release_next_kernel();
    u32* has_found = (u32*)shared_memory();
    if (thread_index() == 0) *has_found = 0;
    sync_block();

    // By the end of a run, this code has left the caches. A rehearsal that reads nothing fetches it before the PDL wait.
    NO_UNROLL for (u32 is_real = 0; is_real < 2; is_real++) {
        if (is_real) wait_for_previous_kernel();
        NO_UNROLL for (Offset watch = thread_index(); watch < args.watches; watch += THREADS) {
            u32* words = args.marks + watch / PAGE_WORDS * MARK_COPIES * PAGE_WORDS + watch % PAGE_WORDS;
            if (!is_real) prefetch(words);
            u32 seen = 0;
            EACH(MARK_COPIES) seen |= is_real ? words[e * PAGE_WORDS] : 0;
            if (IS_LAST && is_real) EACH(MARK_COPIES) words[e * PAGE_WORDS] = 0;
            const bool is_too_large = seen >> 8 * TOO_LARGE, is_too_small = IS_LAST && seen == 1 << 8 * TOO_SMALL;
            if (is_too_large || is_too_small) {
                args.findings[watch] = 1;
                compare_and_swap(has_found, 0, 1);
            }
        }
    }
    sync_block();
    if (!*has_found) return;
    outputs(args, [](auto* elements, Offset count) {
        NO_UNROLL for (Offset at = thread_index(); at < count; at += THREADS) set_to_nan(elements[at]);
    });
}
