// Multiplies slabs with the fragments of one warp.

// The right fragments that are in registers together. `tile.rs` counts on this.
constexpr u32 RIGHT_FRAGMENTS = sizeof(RightFragment) <= 32 ? WARP_COLUMNS / 16 : 1;

DEVICE void publish_slabs() {}

// Adds the products of COUNT slabs to the sums.
template <u32 COUNT> DEVICE void start_multiplying(Sums& sums, const char* slabs) {
    UNROLL_FRAGMENTS for (u32 turn = 0; turn < 4 * COUNT; turn += WARPS_DEEP) {
        const char* left = slabs + turn / 4 * SLAB_BYTES;
        const u32 first_chunk = (turn % 4 + sums.layer) * 2;
        const auto lines = [&](const char* operand, u32 first) {
            return [=](u32 line, u32 chunk) { return operand + swizzled(first + line, first_chunk + chunk); };
        };
        LeftFragment a[WARP_ROWS / 16];
        EACH(WARP_ROWS / 16) load_fragment(a[e], lines(left, sums.first_row + 16 * e));
        UNROLL for (u32 first = 0; first < WARP_COLUMNS / 16; first += RIGHT_FRAGMENTS) {
            RightFragment b[RIGHT_FRAGMENTS];
            EACH(RIGHT_FRAGMENTS) load_fragment(b[e], lines(left + LEFT_BYTES, sums.first_column + 16 * (first + e)));
            UNROLL for (u32 i = 0; i < WARP_ROWS / 16; i++) EACH(RIGHT_FRAGMENTS) {
                LaneSums<Sum>* blocks = sums.blocks[i] + 2 * (first + e);
                multiply_fragments(LeftElement{}, RightElement{}, blocks[0], blocks[1], a[i], b[e]);
            }
        }
    }
}

template <int PENDING> DEVICE void finish_multiplying(Sums&) {}
