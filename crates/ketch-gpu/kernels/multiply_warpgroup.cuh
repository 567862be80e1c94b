// Multiplies slabs with `wgmma`.

// Starts adding the products of COUNT slabs to the sums.
template <u32 COUNT> DEVICE void start_multiplying(Sums& sums, const char* slabs) {
    // An instruction takes 32 bytes of depth, and descriptors count in units of 16 bytes.
    const u64 left = matrix_descriptor(slabs + sums.first_row / 64 * 64 * ROW_BYTES) + 2 * sums.layer;
    const u64 right = matrix_descriptor(slabs + LEFT_BYTES + sums.first_column * ROW_BYTES) + 2 * sums.layer;
    auto& d = sums.blocks[0];
    open_products();
    UNROLL for (u32 turn = 0; turn < 4 * COUNT; turn += WARPS_DEEP) {
        const u32 offset = turn / 4 * (SLAB_BYTES / 16) + turn % 4 * 2;
        u64 a = left + offset, b = right + offset;
        MULTIPLY(INSTRUCTION_COLUMNS, LeftElement, RightElement);
    }
    close_products();
}

// Waits until all but the last PENDING calls of `start_multiplying` are done.
template <int PENDING> DEVICE void finish_multiplying(Sums& sums) { wait_for_products<PENDING>(sums.blocks[0]); }
