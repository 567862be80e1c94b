// Both GEMMs of a narrow MLP, so that its hidden layer never reaches memory.
//
// This is flash attention with an activation in place of the softmax, and it has that kernel's main loops and names. The queries
// are the rows. Each hidden unit has a key, which is its column of the first weights, and a value, which is its row of the second.
// `Result` takes vectors of WIDTH.

#include MAIN_LOOP

constexpr u32 ROW_VECTORS = VALUE_SIZE / WIDTH, SLOTS = (TILE_QUERIES * ROW_VECTORS + CONSUMERS - 1) / CONSUMERS;
// The vectors whose operands, such as a residual, are loaded together.
constexpr u32 BATCH = SLOTS < 4 ? SLOTS : SLOTS % 3 == 0 ? 3 : 4;

static_assert(OPERAND_BYTES <= SHARED_BYTES && PARTIAL_BYTES <= SHARED_BYTES, "the operands fit, and then the partial results");
static_assert(VALUE_SIZE % WIDTH == 0 && Arguments::keys % BIAS_WIDTH == 0, "results and hidden units come in whole vectors");

DEVICE void store_results(const Arguments& args, const Place& place, Running& running) {
    const u32 vectors = lesser<Offset>(TILE_QUERIES, args.queries - place.first_query) * ROW_VECTORS;
    Result results[BATCH];
    const auto fetch = [&](u32 first) {
        EACH(BATCH) {
            const u32 at = lesser(first + e * CONSUMERS, vectors - 1);
            results[e].locate(args, 0, place.first_query + at / ROW_VECTORS, at % ROW_VECTORS), results[e].fetch(args);
        }
    };
    running.peaks.report();
    sync_consumers();
    deposit_sums(place, running.sums);
    fetch(thread_index());
    sync_consumers();
    Peaks<1> peaks;
    NO_UNROLL for (u32 first = thread_index(); first < vectors; first += BATCH * CONSUMERS) {
        if (first >= BATCH * CONSUMERS) fetch(first);
        UNROLL for (u32 slot = 0; slot < BATCH; slot++) {
            const u32 at = first + slot * CONSUMERS;
            if (at >= vectors) break;
            float values[WIDTH] = {};
            UNROLL for (u32 kv_slice = 0; kv_slice < WARPS_KV; kv_slice++) {
                Pack<float, WIDTH> sums;
                sums.load<WIDTH>(partial_row(kv_slice, at / ROW_VECTORS) + at % ROW_VECTORS * WIDTH, true);
                EACH(WIDTH) values[e] += sums[e];
            }
            results[slot].store(args, values, peaks);
        }
    }
    peaks.report();
}

KERNEL(THREADS, BLOCKS) void mlp_fused(const Arguments args) {
    release_next_kernel();
    const Place place(args);
    attend_to_keys(args, place, [&](Running& running) { store_results(args, place, running); });
}
