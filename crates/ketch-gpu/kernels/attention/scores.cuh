// Turns a step's dot products into scores.

#include "attention/lane_keys.cuh"
#include "attention/online_softmax.cuh"
#include "attention/summary_cells.cuh"

static_assert(!SCALES_LATE || !(CAPPED || FLOORED), "a cap and a floor follow the scale");

// What a lane adds to one step's dot products.
struct Biases {
    static constexpr u32 VECTORS = Scores::COUNT / BIAS_WIDTH;
    Offset first_key;
    Bias vectors[OWN_ROWS][VECTORS];
    // A bit for each weight that is to be zeroed, which spares the vectors' registers during the softmax.
    u32 hidden[OWN_ROWS][(Scores::COUNT + 31) / 32] = {};

    DEVICE Biases(const Place& place, Offset step) : first_key(first_key_of_lane(place, step)) {}

    // Past the edges it loads the first bias again, which spares a branch.
    DEVICE void fetch(const Arguments& args, const Place& place) {
        if constexpr (BIASED) UNROLL for (u32 row = 0; row < OWN_ROWS; row++) EACH(VECTORS) {
            const Offset query = place.first_query + place.own_queries + query_of(row), key = first_key + key_offset(e * BIAS_WIDTH);
            const bool has_query = args.queries % TILE_QUERIES == 0 || query < args.queries, has_key = args.keys % STEP_KEYS == 0 || key < args.keys;
            vectors[row][e].locate(args, place.head, has_query ? query : 0, has_key ? key / BIAS_WIDTH : 0);
            vectors[row][e].fetch(args);
        }
    }

    // Follows `fetch`, and also scales the dot products.
    DEVICE void add(const Arguments& args, Scores& scores) {
        if constexpr (BIASED) each_score(scores, [&](float& score, u32 row, u32 number) { score = biased(args, score, vectors[row][number / BIAS_WIDTH], row, number); });
    }

    // Follows the softmax, whose totals keep the weights that this takes away.
    DEVICE void zero_hidden(Scores& weights) const {
        if constexpr (GUARD == Guard::Kept)
            each_score(weights, [&](float& weight, u32 row, u32 number) { weight = hidden[row][number / 32] & 1u << number % 32 ? 0 : weight; });
    }

    template <class Vector> DEVICE float biased(const Arguments& args, float product, Vector& vector, u32 row, u32 number) {
        const u32 e = number % BIAS_WIDTH;
        float values[(1 + REPLACES) * BIAS_WIDTH];
        vector.evaluate(args, values);
        const bool is_masked = GUARD == Guard::Masked && values[e] == MINUS_INFINITY;
        const bool is_replaced = REPLACES && values[REPLACES * BIAS_WIDTH + e] == 0;
        if (GUARD == Guard::Kept && is_replaced) hidden[row][number / 32] |= 1u << number % 32;
        return is_masked || is_replaced ? values[e] : scaled(product, APPROXIMATES) + values[e];
    }
};

// In a step whose bias only hides keys, the summary's bits stand for it. They take far fewer loads and instructions.
DEVICE void punch_holes(const Arguments& args, const Place& place, Offset step, Scores& scores) {
    constexpr u32 WORDS = (WARP_KEYS + 31) / 32;
    const Offset first_key = first_key_of_lane(place, step), count = CELL_WORDS * cells_of(args.keys);
    u32 words[OWN_ROWS][WORDS] = {};
    // Past the edges it loads the last query's or the last word again.
    if constexpr (HAS_BITS) UNROLL for (u32 row = 0; row < OWN_ROWS; row++) {
        const Offset query = lesser<Offset>(place.first_query + place.own_queries + query_of(row), args.summary_queries - 1);
        const u32* own = args.changes + (place.head / args.summary_heads * args.summary_queries + query) * count;
        EACH(WORDS) words[row][e] = own[args.keys % STEP_KEYS == 0 ? first_key / 32 + e : lesser<Offset>(first_key / 32 + e, count - 1)] >> first_key % 32;
    }
    each_score(scores, [&](float& score, u32 row, u32 number) {
        score = words[row][key_offset(number) / 32] & 1u << key_offset(number) % 32 ? MINUS_INFINITY : score;
    });
}

// Raises the scores to any floor, and hides the keys past the last.
DEVICE void bound_scores(const Arguments& args, const Place& place, Offset step, Scores& scores) {
    const Offset first_key = first_key_of_lane(place, step);
    if (FLOORED) each_score(scores, [](float& score, u32, u32) { score = floored(score); });
    if (args.keys % STEP_KEYS != 0 && (step + 1) * STEP_KEYS > args.keys)
        each_score(scores, [&](float& score, u32, u32 number) { score = first_key + key_offset(number) < args.keys ? score : MINUS_INFINITY; });
}
