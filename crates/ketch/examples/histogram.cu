// Adds to counts[b] the number of elements in the b-th of `bins` equal parts of the range from 0 to 1.

struct Arguments {
    const float* x;
    u32* counts;
    i64 length, bins;
};

KERNEL(256, 1) void histogram(const Arguments args) {
    const i64 at = (i64)block_x() * 256 + thread_index();
    if (at >= args.length || !(args.x[at] >= 0 && args.x[at] < 1)) return;
    u32* count = args.counts + (i64)((double)args.x[at] * args.bins);
    for (u32 expected = 0, found; (found = compare_and_swap(count, expected, expected + 1)) != expected;)
        expected = found;
}
