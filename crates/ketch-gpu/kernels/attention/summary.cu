// Fills `args.summary` and the bits `args.changes` for a stack of biases of `args.queries` by `args.keys`, with a block for each strip.
//
// `Bias` gives vectors of WIDTH. If it REPLACES, a second vector follows, which is zero where the score is the bias alone.

#include "attention/summary_cells.cuh"
#include "config"

// A set of lanes takes a cell. Neighbours share a query, so that they read one line of a stored bias.
constexpr u32 KEY_LANES = 8, QUERY_LANES = 4, SET_LANES = KEY_LANES * QUERY_LANES, SETS = THREADS / SET_LANES;
constexpr u32 OWN_QUERIES = CELL_QUERIES / QUERY_LANES, CELL_VECTORS = CELL_KEYS / WIDTH;
constexpr float LOWEST_FLOAT = -0x1.fffffep127f;

static_assert(CELL_KEYS % (WIDTH * KEY_LANES) == 0 && LANES % SET_LANES == 0, "a cell is whole vectors, and lies in one warp");
static_assert(SETS * CELL_QUERIES * sizeof(float) <= SHARED_BYTES, "each set's peaks fit");

template <u32 COUNT> DEVICE float highest_of_lanes(float value) {
    UNROLL for (u32 apart = 1; apart < COUNT; apart *= 2) value = greater(value, shuffle_xor(value, apart));
    return value;
}

KERNEL(THREADS, 1) void attention_summary(const Arguments args) {
    release_next_kernel();
    const Offset strips = (args.queries + CELL_QUERIES - 1) / CELL_QUERIES, cells = cells_of(args.keys);
    const u32 set = thread_index() / SET_LANES, key_lane = thread_index() % KEY_LANES;
    const u32 first_query = thread_index() / KEY_LANES % QUERY_LANES * OWN_QUERIES;
    // Past the edges it looks at the last query, cell or vector again, which changes nothing.
    const auto query = [&](u32 own) { return lesser<Offset>(block_x() % strips * CELL_QUERIES + first_query + own, args.queries - 1); };
    wait_for_previous_kernel();

    float peaks[OWN_QUERIES];
    EACH(OWN_QUERIES) peaks[e] = MINUS_INFINITY;
    NO_UNROLL for (Offset first = 0; first < cells; first += SETS) {
        const Offset cell = first + set;
        float highest = MINUS_INFINITY, highest_change = MINUS_INFINITY;
        u64 changes[OWN_QUERIES] = {};
        NO_UNROLL for (u32 vector = key_lane; vector < CELL_VECTORS; vector += KEY_LANES) {
            Bias biases[OWN_QUERIES];
            EACH(OWN_QUERIES) biases[e].locate(args, block_x() / strips, query(e), lesser<Offset>(cell * CELL_VECTORS + vector, args.keys / WIDTH - 1));
            EACH(OWN_QUERIES) biases[e].fetch(args);
            UNROLL for (u32 own = 0; own < OWN_QUERIES; own++) {
                float values[(1 + REPLACES) * WIDTH], peak = MINUS_INFINITY;
                biases[own].evaluate(args, values);
                u32 bits = 0;
                EACH(WIDTH) {
                    peak = greater(peak, values[e]);
                    if (values[e] != 0 || (REPLACES && values[REPLACES * WIDTH + e] == 0)) bits |= 1u << e, highest_change = greater(highest_change, values[e]);
                }
                if (bits != 0) highest_change = greater(highest_change, LOWEST_FLOAT);
                changes[own] |= (u64)bits << vector * WIDTH;
                highest = greater(highest, peak), peaks[own] = greater(peaks[own], peak);
            }
        }
        const float facts[2] = {highest_of_lanes<SET_LANES>(highest), highest_of_lanes<SET_LANES>(highest_change)};
        if constexpr (HAS_BITS) EACH(OWN_QUERIES) {
            UNROLL for (u32 apart = 1; apart < KEY_LANES; apart *= 2) changes[e] |= shuffle_xor(changes[e], apart);
            const u32 words[CELL_WORDS] = {(u32)changes[e], (u32)(changes[e] >> 32)};
            u32* to = args.changes + ((block_x() / strips * args.queries + query(e)) * cells + cell) * CELL_WORDS;
            if (cell < cells && key_lane == 0 && block_x() % strips * CELL_QUERIES + first_query + e < args.queries) store_pack<CELL_WORDS>(to, words);
        }
        if (cell < cells && thread_index() % SET_LANES == 0) store_pack<2>(args.summary + place_of_cell(args.keys, block_x(), cell), facts);
    }

    float* set_peaks = (float*)shared_memory();
    EACH(OWN_QUERIES) peaks[e] = highest_of_lanes<KEY_LANES>(peaks[e]);
    if (key_lane == 0) EACH(OWN_QUERIES) set_peaks[set * CELL_QUERIES + first_query + e] = peaks[e];
    sync_block();
    float peak = MINUS_INFINITY;
    EACH(SETS) peak = greater(peak, set_peaks[e * CELL_QUERIES + thread_index() % CELL_QUERIES]);
    const float floor[2] = {-highest_of_lanes<CELL_QUERIES>(-peak), 0};
    if (thread_index() == 0) store_pack<2>(args.summary + place_of_cell(args.keys, block_x(), cells), floor);
}
