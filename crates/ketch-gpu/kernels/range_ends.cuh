// Finds the least and the greatest of a value's elements and zero, for dynamic quantisation, while the value is stored.
//
// A pair of words holds their magnitudes, whose bits are in the order of their sizes, with NaN last. A run starts by clearing it.

struct RangeEnds {
    // A thread that has seen nothing does not know where the pair is.
    float* pair = nullptr;
    float least = 0, greatest = 0;

    template <int COUNT> DEVICE void see(float* where, const float (&values)[COUNT]) {
        pair = where;
        EACH(COUNT) least = min_or_nan(least, values[e]), greatest = max_or_nan(greatest, values[e]);
    }

    DEVICE void report() {
        if (pair) raise_to((u32*)pair, bits_of(least) & 0x7fffffff), raise_to((u32*)pair + 1, bits_of(greatest) & 0x7fffffff);
        pair = nullptr;
    }
};
