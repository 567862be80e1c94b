// One pass over attention's operands. It stores those that cannot be copied as they are, such as queries and keys with a rotary
// embedding. If it BOUNDS them, `attention/steps.cuh` can tell which keys a mask surely hides.
//
// `Query`, `Key` and `Value` give vectors of WIDTH, and do the storing. The blocks from FIRST_KEY_BLOCK and FIRST_VALUE_BLOCK on
// take the last two. The largest of `args.magnitudes` is that of all queries and keys. One is NaN if a value is not finite.

#include "attention/summary_cells.cuh"
#include "config"

static_assert(THREADS / LANES * sizeof(float) <= SHARED_BYTES, "each warp's magnitude fits");
static_assert(FIRST_KEY_BLOCK <= FIRST_VALUE_BLOCK && FIRST_VALUE_BLOCK <= BLOCKS && (!BOUNDS || BLOCKS == MAGNITUDES), "each block has an operand");

// Its blocks lie from FIRST up to END.
template <class Operand, u32 FIRST, u32 END> DEVICE float largest_magnitude(const Arguments& args, Offset vectors) {
    constexpr u32 APART = (END - FIRST) * THREADS;
    float largest = 0;
    Peaks<1> peaks;
    wait_for_previous_kernel();
    NO_UNROLL for (Offset first = (block_x() - FIRST) * THREADS + thread_index(); first < vectors; first += AT_ONCE * APART) {
        Operand operands[AT_ONCE];
        EACH(AT_ONCE) operands[e].locate(args, lesser<Offset>(first + e * APART, vectors - 1)), operands[e].fetch(args);
        UNROLL for (u32 slot = 0; slot < AT_ONCE; slot++) {
            float values[WIDTH] = {};
            if (first + slot * APART < vectors) operands[slot].evaluate(args, values, peaks);
            EACH(WIDTH) largest = greater(largest, fabsf(values[e]));
        }
    }
    peaks.report();
    return largest;
}

KERNEL(THREADS, 1) void attention_prepare(const Arguments args) {
    release_next_kernel();
    float largest = block_x() < FIRST_KEY_BLOCK     ? largest_magnitude<Query, 0, FIRST_KEY_BLOCK>(args, args.query_vectors)
                    : block_x() < FIRST_VALUE_BLOCK ? largest_magnitude<Key, FIRST_KEY_BLOCK, FIRST_VALUE_BLOCK>(args, args.key_vectors)
                                                    : largest_magnitude<Value, FIRST_VALUE_BLOCK, BLOCKS>(args, args.value_vectors) * 0;
    if constexpr (BOUNDS) {
        UNROLL for (u32 apart = 1; apart < LANES; apart *= 2) largest = greater(largest, shuffle_xor(largest, apart));
        float* of_warps = (float*)shared_memory();
        if (thread_index() % LANES == 0) of_warps[thread_index() / LANES] = largest;
        sync_block();
        if (thread_index() > 0) return;
        EACH(THREADS / LANES) largest = greater(largest, of_warps[e]);
        args.magnitudes[block_x()] = largest;
    }
}
