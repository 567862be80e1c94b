// Flash attention: one pass over the keys with an online softmax, so that scores never reach memory.
//
// Each of a stack of heads has `args.queries` queries and `args.keys` keys of KEY_SIZE elements, and values of VALUE_SIZE.
// MAIN_LOOP goes through the keys: FEED brings them into shared memory, ATTEND multiplies them, and WEIGH turns dot products
// into weights. `Result` takes vectors of WIDTH.
// A score is a `scaled` dot product, plus `Bias` (in vectors of BIAS_WIDTH) if BIASED. If it REPLACES, `Bias` gives
// a second vector, which is zero where the score is the bias alone.

#include "attention/scoring.cuh"
#include MAIN_LOOP

static_assert(VALUE_SIZE % WIDTH == 0, "a row of results is whole vectors");
static_assert(OPERAND_BYTES <= FLAGS_OFFSET && PARTIAL_BYTES <= SHARED_BYTES, "the operands fit, and then the partial results");
static_assert(BIASED == IS_PRESENT<Bias> && BIASED >= REPLACES, "a replaced score is its bias");

DEVICE void store_results(const Arguments& args, const Place& place, OnlineSoftmax& softmax) {
    const Offset head = place.head, first_query = place.first_query;
    sync_consumers();
    softmax.deposit(place);
    sync_consumers();
    Peaks<1> peaks;
    for (u32 at = thread_index(); at < TILE_QUERIES * VALUE_SIZE / WIDTH; at += CONSUMERS) {
        const u32 row = at / (VALUE_SIZE / WIDTH), vector = at % (VALUE_SIZE / WIDTH);
        if (first_query + row >= args.queries) break;
        Result result;
        result.locate(args, head, first_query + row, vector);
        result.fetch(args);
        float values[WIDTH];
        if (needs_zero_weights(join(values, partial_row(0, row), WIDTH * vector)))
            weigh_by_zero(values, [&](Offset key, float (&value)[WIDTH]) { Feeder::read_value(args, head, key, vector, value); }, args.keys);
        result.store(args, values, peaks);
    }
    peaks.report();
}

KERNEL(THREADS, BLOCKS) void attention_flash(const Arguments args) {
    release_next_kernel();
    const Place place(args);
    attend_to_keys(args, place, [&](OnlineSoftmax& softmax) { store_results(args, place, softmax); });
}
