// Turns a step's dot products into scores. A lane counts its keys in order, which is not that of its scores if it SHUFFLES_KEYS.

#include ATTEND

// A lane's keys come in runs of this many neighbours.
constexpr u32 KEY_RUN = SHUFFLES_KEYS ? 4 * Scores::RUN : Scores::RUN;

// Operands of 16 bits have a far larger error than the hardware's functions.
constexpr bool APPROXIMATES = IS_HALF<Element> && PLANES == 1;

static_assert(KEY_RUN % BIAS_WIDTH == 0, "a vector of biases is one lane's");
static_assert(!SCALES_LATE || !(CAPPED || FLOORED), "a cap and a floor follow the scale");

// How far a key lies past the lane's first, and which of the lane's scores it has.
DEVICE u32 key_offset(u32 number) { return SHUFFLES_KEYS ? number / KEY_RUN * BAND + number % KEY_RUN : Scores::column(number); }
DEVICE u32 score_of(u32 number) {
    return SHUFFLES_KEYS ? (number / KEY_RUN * 4 + number % 8 / 2) * Scores::RUN + number % KEY_RUN / 8 * 2 + number % 2 : number;
}

template <class Visit> DEVICE void each_score(Scores& scores, Visit visit) {
    UNROLL for (u32 row = 0; row < OWN_ROWS; row++) EACH(Scores::COUNT) visit(scores.at(row, score_of(e)), row, e);
}

// What a lane adds to one step's dot products.
struct Biases {
    static constexpr u32 VECTORS = Scores::COUNT / BIAS_WIDTH;
    Offset step, first_key;
    Bias vectors[OWN_ROWS][VECTORS];
    // A bit for each weight that is to be zeroed, which spares the vectors' registers during the softmax.
    u32 hidden[OWN_ROWS][(Scores::COUNT + 31) / 32] = {};

    DEVICE Biases(const Place& place, Offset step) : step(step), first_key(step * STEP_KEYS + place.kv_slice * WARP_KEYS + row_part() * KEY_RUN) {}

    // Past the edges it loads the first bias again, which spares a branch.
    DEVICE void fetch(const Arguments& args, const Place& place) {
        if constexpr (BIASED) UNROLL for (u32 row = 0; row < OWN_ROWS; row++) EACH(VECTORS) {
            const Offset query = place.first_query + place.own_queries + query_of(row), key = first_key + key_offset(e * BIAS_WIDTH);
            const bool has_query = args.queries % TILE_QUERIES == 0 || query < args.queries, has_key = args.keys % STEP_KEYS == 0 || key < args.keys;
            vectors[row][e].locate(args, place.head, has_query ? query : 0, has_key ? key / BIAS_WIDTH : 0);
            vectors[row][e].fetch(args);
        }
    }

    // Follows `fetch` if the step `has_bias`. Returns whether the scores have been scaled.
    DEVICE bool apply(const Arguments& args, Scores& scores, bool has_bias) {
        if constexpr (BIASED) {
            if (has_bias) each_score(scores, [&](float& score, u32 row, u32 number) { score = biased(args, score, vectors[row][number / BIAS_WIDTH], row, number); });
        }
        if (!SCALES_LATE && !has_bias) each_score(scores, [](float& score, u32, u32) { score = scaled(score, APPROXIMATES); });
        if (FLOORED) each_score(scores, [](float& score, u32, u32) { score = floored(score); });
        if (args.keys % STEP_KEYS != 0 && (step + 1) * STEP_KEYS > args.keys)
            each_score(scores, [&](float& score, u32, u32 number) { score = first_key + key_offset(number) < args.keys ? score : MINUS_INFINITY; });
        return has_bias || !SCALES_LATE;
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
