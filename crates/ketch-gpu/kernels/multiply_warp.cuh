// Multiplies slabs with the matrix instruction of one warp.

#if INTEGERS
#define ELEMENTS LeftElement{}, RightElement{}
#else
#define ELEMENTS LeftElement{}
#endif

DEVICE void publish_slabs() {}

// Adds the products of COUNT slabs to the sums.
template <u32 COUNT> DEVICE void start_multiplying(Sums& sums, const char* slabs) {
    const u32 lane = thread_index() % LANES;
    UNROLL for (u32 turn = 0; turn < 4 * COUNT; turn += WARPS_DEEP) {
        const char* left = slabs + turn / 4 * SLAB_BYTES;
        const u32 chunk = (turn % 4 + sums.layer) * 2;
        u32 a[WARP_ROWS / 16][4], b[WARP_COLUMNS / 16][4];
        EACH(WARP_ROWS / 16) load_matrices(a[e], left + swizzled(sums.first_row + 16 * e + lane % 16, chunk + lane / 16));
        EACH(WARP_COLUMNS / 16) {
            const u32 row = sums.first_column + 16 * e + lane / 16 * 8 + lane % 8;
            load_matrices(b[e], left + LEFT_BYTES + swizzled(row, chunk + lane / 8 % 2));
        }
        UNROLL for (u32 i = 0; i < WARP_ROWS / 16; i++)
            EACH(WARP_COLUMNS / 8) multiply_add(ELEMENTS, sums.blocks[i][e], a[i], b[e / 2][e % 2 * 2], b[e / 2][e % 2 * 2 + 1]);
    }
}

template <int PENDING> DEVICE void finish_multiplying(Sums&) {}
