// Bounds attention's operands, so that `attention/steps.cuh` can tell which keys a mask surely hides.
//
// The largest of `args.magnitudes` is that of all queries and keys. One of them is NaN if a value is not finite.
// `Query`, `Key` and `Value` give vectors of WIDTH, and each has a third of the blocks.

#include "attention/summary_cells.cuh"
#include "config"

constexpr u32 OPERAND_BLOCKS = MAGNITUDES / 3, AT_ONCE = 4;

static_assert(THREADS / LANES * sizeof(float) <= SHARED_BYTES, "each warp's magnitude fits");

template <class Operand> DEVICE float largest_magnitude(const Arguments& args, Offset vectors) {
    float largest = 0;
    NO_UNROLL for (Offset first = block_x() % OPERAND_BLOCKS * THREADS + thread_index(); first < vectors; first += AT_ONCE * OPERAND_BLOCKS * THREADS) {
        Operand operands[AT_ONCE];
        EACH(AT_ONCE) operands[e].locate(args, lesser<Offset>(first + e * OPERAND_BLOCKS * THREADS, vectors - 1)), operands[e].fetch(args);
        UNROLL for (u32 slot = 0; slot < AT_ONCE; slot++) {
            float values[WIDTH];
            operands[slot].evaluate(args, values);
            EACH(WIDTH) largest = greater(largest, fabsf(values[e]));
        }
    }
    return largest;
}

KERNEL(THREADS, 1) void attention_magnitudes(const Arguments args) {
    release_next_kernel();
    wait_for_previous_kernel();
    float largest = block_x() < OPERAND_BLOCKS       ? largest_magnitude<Query>(args, args.query_vectors)
                    : block_x() < 2 * OPERAND_BLOCKS ? largest_magnitude<Key>(args, args.key_vectors)
                                                     : largest_magnitude<Value>(args, args.value_vectors) * 0;
    UNROLL for (u32 apart = 1; apart < LANES; apart *= 2) largest = greater(largest, shuffle_xor(largest, apart));
    float* of_warps = (float*)shared_memory();
    if (thread_index() % LANES == 0) of_warps[thread_index() / LANES] = largest;
    sync_block();
    if (thread_index() > 0) return;
    EACH(THREADS / LANES) largest = greater(largest, of_warps[e]);
    args.magnitudes[block_x()] = largest;
}
