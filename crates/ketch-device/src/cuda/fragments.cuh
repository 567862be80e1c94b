// A warp's matrix products, as every GPU's prelude offers them. `hip/fragments.h` defines these names for AMD's.
// The simulator compiles this same text, over its models of the instructions.
//
// A fragment is 16 lines with 32 bytes of depth: rows of a left operand, or columns of a right one. Their product is
// two blocks of 16 x 8 sums. Of each block, a lane has LANE_ROWS rows, eight apart from `lane_row()` on, and in each of
// those LANE_COLUMNS neighbouring columns. The ROW_LANES lanes that share a row lie ROW_LANE_STEP apart, and
// `lane_part()` numbers them in the order of their columns.

// Whether a product of two elements may become an infinity before it is added. Here each is exact.
constexpr bool PRODUCTS_OVERFLOW = false;

#if __CUDA_ARCH__ >= 750

// For a loop over the depth, which stays a loop where each product is many instructions.
#define UNROLL_FRAGMENTS UNROLL
constexpr u32 ROW_LANES = 4, ROW_LANE_STEP = 1, LANE_ROWS = 2, LANE_COLUMNS = 2;
DEVICE u32 lane_index() { return thread_index() % LANES; }
DEVICE u32 lane_row() { return thread_index() % LANES / 4; }
DEVICE u32 lane_part() { return thread_index() % 4; }

struct FragmentA { u32 words[4]; };
struct FragmentB { u32 words[4]; };
// A lane's part of one block, row by row.
template <class Sum> using LaneAccumulators = Sum[LANE_ROWS * LANE_COLUMNS];

// `at(line, chunk)` gives the address in shared memory of a line's first or second 16 bytes.
template <class At> DEVICE void load_fragment(FragmentA& to, At at) {
    load_matrices(to.words, at(lane_index() % 16, lane_index() / 16));
}
template <class At> DEVICE void load_fragment(FragmentB& to, At at) {
    load_matrices(to.words, at(lane_index() / 16 * 8 + lane_index() % 8, lane_index() / 8 % 2));
}

// What a lane's `words[i]` holds: one of a line's eight words. AMD's fragments lack these, as they lack asynchronous copies.
DEVICE u32 fragment_line(const FragmentA&, u32 i) { return lane_row() + i % 2 * 8; }
DEVICE u32 fragment_word(const FragmentA&, u32 i) { return lane_part() + i / 2 * 4; }
DEVICE u32 fragment_line(const FragmentB&, u32 i) { return lane_row() + i / 2 * 8; }
DEVICE u32 fragment_word(const FragmentB&, u32 i) { return lane_part() + i % 2 * 4; }

// These two make 16-bit operands for each other alone, since they may order the depth in their own way.
// Here `at(depth, chunk)` gives the address of the first or second eight columns.
template <class At> DEVICE void load_fragment_transposed(FragmentB& to, At at) {
    load_matrices_transposed(to.words, at(lane_index() % 16, lane_index() / 16));
}
DEVICE u32 ketch_pair(f16, const float* from) { return narrow_pair_f16(from[0], from[1]); }
DEVICE u32 ketch_pair(bf16, const float* from) { return narrow_pair_bf16(from[0], from[1]); }
template <class T> DEVICE void narrow_fragment(T, FragmentA& to, const LaneAccumulators<float>& low, const LaneAccumulators<float>& high) {
    UNROLL for (u32 i = 0; i < 4; i++) to.words[i] = ketch_pair(T{}, (i < 2 ? low : high) + i % 2 * 2);
}

// Adds the product to two blocks. The operands are both f16, both bf16 or both e4m3, with float sums, or 8-bit integers with i32.
template <class A, class B, class Sum>
DEVICE void multiply_fragments(A, B, LaneAccumulators<Sum>& low, LaneAccumulators<Sum>& high, const FragmentA& left, const FragmentB& right) {
    UNROLL for (u32 i = 0; i < 2; i++) {
        if constexpr (sizeof(A) == 1) multiply_add(A{}, B{}, i ? high : low, left.words, right.words[2 * i], right.words[2 * i + 1]);
        else multiply_add(A{}, i ? high : low, left.words, right.words[2 * i], right.words[2 * i + 1]);
    }
}

// The even or the odd bytes of a word of e4m3, as halves. The bits alone give a 256th of each, and the carry of a NaN fills its exponent.
DEVICE u32 ketch_halves(u32 codes, u32 odd) {
    const u32 own = codes >> 8 * odd, sizes = own & 0x007f007f;
    const u32 bits = (sizes + ((sizes + 0x00010001) & 0x00800080)) << 7 | (own & 0x00800080) << 8;
    return multiply_add_pairs(f16{}, bits, 0x5c005c00, 0);
}

DEVICE void multiply_fragments(e4m3, e4m3, LaneAccumulators<float>& low, LaneAccumulators<float>& high, const FragmentA& left, const FragmentB& right) {
#if KETCH_E4M3
    UNROLL for (u32 i = 0; i < 2; i++) {
        // The sums of sm_89's instruction have only 13 fractional bits, so there it never adds to a long one.
        LaneAccumulators<float>&sums = i ? high : low, part = {};
        multiply_add(e4m3{}, __CUDA_ARCH__ == 890 ? part : sums, left.words, right.words[2 * i], right.words[2 * i + 1]);
        if constexpr (__CUDA_ARCH__ == 890) UNROLL for (u32 sum = 0; sum < 4; sum++) sums[sum] += part[sum];
    }
#else
    UNROLL for (u32 odd = 0; odd < 2; odd++) {
        FragmentA a;
        FragmentB b;
        UNROLL for (u32 i = 0; i < 4; i++) a.words[i] = ketch_halves(left.words[i], odd), b.words[i] = ketch_halves(right.words[i], odd);
        multiply_fragments(f16{}, f16{}, low, high, a, b);
    }
#endif
}

#endif
