// Fills `args.summary` for a stack of biases of `args.queries` by `args.keys`, with a block for each strip.
//
// `Bias` gives vectors of WIDTH. If it REPLACES, a second vector follows, which is zero where the score is the bias alone.

#include "attention/summary_cells.cuh"
#include "config"

// Neighbouring threads take a cell's queries.
constexpr u32 CELLS_AT_ONCE = THREADS / CELL_QUERIES;

static_assert(CELL_KEYS % WIDTH == 0 && LANES % CELL_QUERIES == 0, "a cell is whole vectors, and lies in one warp");
static_assert(THREADS * sizeof(float) <= SHARED_BYTES, "each thread's peak fits");

template <class Combine> DEVICE float across_queries(float value, Combine combine) {
    UNROLL for (u32 apart = 1; apart < CELL_QUERIES; apart *= 2) value = combine(value, shuffle_xor(value, apart));
    return value;
}

KERNEL(THREADS, 1) void attention_summary(const Arguments args) {
    release_next_kernel();
    const Offset strips = (args.queries + CELL_QUERIES - 1) / CELL_QUERIES, cells = cells_of(args.keys);
    // Past the edges it looks at the last query, cell or vector again, which changes nothing.
    const Offset query = lesser<Offset>(block_x() % strips * CELL_QUERIES + thread_index() % CELL_QUERIES, args.queries - 1);
    const auto highest_of = [](float a, float b) { return greater(a, b); };
    wait_for_previous_kernel();

    float peak = MINUS_INFINITY;
    NO_UNROLL for (Offset first = 0; first < cells; first += CELLS_AT_ONCE) {
        const Offset cell = first + thread_index() / CELL_QUERIES;
        float highest = MINUS_INFINITY, changes = 0;
        _Pragma("unroll 8") for (u32 vector = 0; vector < CELL_KEYS / WIDTH; vector++) {
            Bias bias;
            float values[(1 + REPLACES) * WIDTH];
            bias.locate(args, block_x() / strips, query, lesser<Offset>(cell * (CELL_KEYS / WIDTH) + vector, args.keys / WIDTH - 1));
            bias.fetch(args);
            bias.evaluate(args, values);
            EACH(WIDTH) {
                highest = greater(highest, values[e]);
                if (values[e] != 0 || (REPLACES && values[REPLACES * WIDTH + e] == 0)) changes = 1;
            }
        }
        peak = greater(peak, highest);
        const float facts[2] = {across_queries(highest, highest_of), across_queries(changes, highest_of)};
        if (cell < cells && thread_index() % CELL_QUERIES == 0) store_pack<2>(args.summary + place_of_cell(args.keys, block_x(), cell), facts);
    }

    float* peaks = (float*)shared_memory();
    peaks[thread_index()] = peak;
    sync_block();
    EACH(CELLS_AT_ONCE) peak = greater(peak, peaks[e * CELL_QUERIES + thread_index() % CELL_QUERIES]);
    const float floor[2] = {across_queries(peak, [](float a, float b) { return lesser(a, b); }), 0};
    if (thread_index() == 0) store_pack<2>(args.summary + place_of_cell(args.keys, block_x(), cells), floor);
}
