// Attention in one pass over the keys, with a running softmax, so that scores never reach memory.
//
// Each of a stack of heads has QUERIES queries and KEYS keys of KEY_SIZE elements, and values of VALUE_SIZE.
// `query_chunk`, `key_chunk` and `value_chunk` give their addresses. A score is SCALE times a dot product, plus
// `Bias` (in vectors of BIAS_WIDTH) if BIASED. A block has WARPS_DOWN warps with WARP_QUERIES queries each,
// WARPS_DEEP times over with each set taking WARP_KEYS of every step's keys.

constexpr u32 TILE_QUERIES = WARPS_DOWN * WARP_QUERIES, STEP_KEYS = WARPS_DEEP * WARP_KEYS, BLOCKS_DOWN = WARP_QUERIES / 16;
constexpr u32 KEY_DEPTH = (KEY_SIZE + 15) / 16 * 16, VALUE_DEPTH = (VALUE_SIZE + 15) / 16 * 16;
// Eight spare elements in each row put neighbouring rows in different banks.
constexpr u32 KEY_PITCH = KEY_DEPTH + 8, VALUE_PITCH = VALUE_DEPTH + 8, STAGE_HALVES = STEP_KEYS * (KEY_PITCH + VALUE_PITCH);
// A row of partial results ends with its largest score and its sum of weights.
constexpr u32 PARTIAL_PITCH = VALUE_DEPTH + 8;
// Without a bias, a positive scale commutes with the maximum and joins the exponential's own factor.
constexpr bool SCALES_LATE = !BIASED && SCALE > 0;
constexpr float EXPONENT_FACTOR = SCALES_LATE ? SCALE * LOG2_E : LOG2_E;

// Queries stay in registers, unless their fragments are so large that it is better to load them in every step.
constexpr bool HOLDS_QUERIES = sizeof(LeftFragment) <= 16;

// A lane's share of a warp's queries by WIDTH numbers: OWN_ROWS rows, with COUNT elements in each.
constexpr u32 OWN_ROWS = BLOCKS_DOWN * LANE_ROWS;
template <u32 WIDTH> struct Rows {
    static constexpr u32 COUNT = WIDTH / 8 * LANE_COLUMNS;
    LaneSums<float> blocks[BLOCKS_DOWN][WIDTH / 8] = {};

    DEVICE float& at(u32 row, u32 e) { return blocks[row / LANE_ROWS][e / LANE_COLUMNS][row % LANE_ROWS * LANE_COLUMNS + e % LANE_COLUMNS]; }
    // How far an element lies past the lane's first.
    static DEVICE u32 column(u32 e) { return e / LANE_COLUMNS * 8 + e % LANE_COLUMNS; }
    // Adds the products of each left fragment with the one for columns 16 j on.
    DEVICE void add(u32 j, const LeftFragment (&left)[BLOCKS_DOWN], const RightFragment& right) {
        EACH(BLOCKS_DOWN) multiply_fragments(Half{}, Half{}, blocks[e][2 * j], blocks[e][2 * j + 1], left[e], right);
    }
};
typedef Rows<WARP_KEYS> Scores;

// Which of its warp's queries a lane's row is.
DEVICE u32 query_of(u32 row) { return 16 / LANE_ROWS * row + lane_row(); }

// The addresses of a fragment, from a row and an element on.
template <u32 PITCH> DEVICE auto lines(const Half* rows, u32 first_row, u32 first) {
    return [=](u32 line, u32 chunk) { return rows + (first_row + line) * PITCH + first + 8 * chunk; };
}

// Starts copying LINES rows of SIZE elements, padded with zeros. `chunk(row, k, real)` gives an address.
template <u32 LINES, u32 SIZE, class Chunk> DEVICE void copy_rows(Half* to, Chunk chunk) {
    constexpr u32 ACROSS = (SIZE + 15) / 16 * 2;
    UNROLL for (u32 first = 0; first < LINES * ACROSS; first += THREADS) {
        const u32 at = first + thread_index(), row = at / ACROSS, k = at % ACROSS;
        if (first + THREADS > LINES * ACROSS && row >= LINES) break;
        bool real = 8 * k < SIZE;
        const void* from = chunk(row, k, real);
        copy_async(to + row * (8 * ACROSS + 8) + 8 * k, from, real);
    }
}

template <class Combine> DEVICE float across_row(float value, Combine combine) {
    UNROLL for (u32 apart = 1; apart < ROW_LANES; apart *= 2) value = combine(value, shuffle_xor(value, apart * ROW_LANE_STEP));
    return value;
}

// While every score is minus infinity, subtracting that would give NaN.
DEVICE float finite_peak(float peak) { return peak == MINUS_INFINITY ? 0 : peak; }
DEVICE float weight(float score, float peak) {
    return fast_exp2(SCALES_LATE ? score * EXPONENT_FACTOR - peak * EXPONENT_FACTOR : (score - peak) * EXPONENT_FACTOR);
}

// A warp's running results.
struct Running {
    Rows<VALUE_DEPTH> sums;
    float peaks[OWN_ROWS], totals[OWN_ROWS] = {};

    DEVICE Running() { EACH(OWN_ROWS) peaks[e] = MINUS_INFINITY; }

    // Turns scores into weights, and rescales what came before to the new peaks.
    DEVICE void admit(Scores& scores) {
        UNROLL for (u32 row = 0; row < OWN_ROWS; row++) {
            float peak = peaks[row];
            EACH(Scores::COUNT) peak = fmaxf(peak, scores.at(row, e));
            peak = across_row(peak, [](float a, float b) { return fmaxf(a, b); });
            const float base = finite_peak(peak), fade = fast_exp2((peaks[row] - base) * EXPONENT_FACTOR);
            peaks[row] = peak;
            totals[row] *= fade;
            EACH(Rows<VALUE_DEPTH>::COUNT) sums.at(row, e) *= fade;
            EACH(Scores::COUNT) totals[row] += scores.at(row, e) = weight(scores.at(row, e), base);
        }
    }

    DEVICE void add_values(const Scores& weights, const Half* values) {
        UNROLL for (u32 k = 0; k < WARP_KEYS / 16; k++) {
            LeftFragment a[BLOCKS_DOWN];
            EACH(BLOCKS_DOWN) narrow_fragment(Half{}, a[e], weights.blocks[e][2 * k], weights.blocks[e][2 * k + 1]);
            UNROLL for (u32 j = 0; j < VALUE_DEPTH / 16; j++) {
                RightFragment b;
                load_fragment_transposed(b, lines<VALUE_PITCH>(values, 16 * k, 16 * j));
                sums.add(j, a, b);
            }
        }
    }

    DEVICE void deposit(float* partial) {
        UNROLL for (u32 row = 0; row < OWN_ROWS; row++) {
            float* to = partial + query_of(row) * PARTIAL_PITCH;
            UNROLL for (u32 j = 0; j < VALUE_DEPTH / 8; j++) {
                float run[LANE_COLUMNS];
                EACH(LANE_COLUMNS) run[e] = sums.at(row, j * LANE_COLUMNS + e);
                store_pack<LANE_COLUMNS>(to + 8 * j + lane_part() * LANE_COLUMNS, run);
            }
            const float facts[2] = {peaks[row], across_row(totals[row], [](float a, float b) { return a + b; })};
            if (lane_part() == 0) store_pack<2>(to + VALUE_DEPTH, facts);
        }
    }
};

// Joins the partial results of the warps that shared a query's keys.
DEVICE void join(float (&values)[8], const float* row, u32 column) {
    constexpr u32 APART = TILE_QUERIES * PARTIAL_PITCH;
    float peak = MINUS_INFINITY, total = 0;
    EACH(WARPS_DEEP) peak = fmaxf(peak, row[e * APART + VALUE_DEPTH]);
    EACH(8) values[e] = 0;
    UNROLL for (u32 layer = 0; layer < WARPS_DEEP; layer++, row += APART) {
        const float fade = fast_exp2((row[VALUE_DEPTH] - finite_peak(peak)) * EXPONENT_FACTOR);
        Pack<float, 8> sums;
        sums.load<4>(row + column, true);
        total += fade * row[VALUE_DEPTH + 1];
        EACH(8) values[e] += fade * sums[e];
    }
    const float share = total == 0 ? 0 : fast_reciprocal(total);
    EACH(8) values[e] *= share;
}

KERNEL(THREADS, BLOCKS) void attention(const Arguments args) {
    release_next_kernel();
    const Offset down = (QUERIES + TILE_QUERIES - 1) / TILE_QUERIES, steps = (KEYS + STEP_KEYS - 1) / STEP_KEYS;
    const Offset head = block_x() / down, first_query = block_x() % down * TILE_QUERIES;
    const u32 warp = thread_index() / LANES, own_queries = warp % WARPS_DOWN * WARP_QUERIES, layer = warp / WARPS_DOWN;
    Half* queries = (Half*)shared_memory();
    const auto stage = [&](Offset step) { return queries + TILE_QUERIES * KEY_PITCH + step % 2 * STAGE_HALVES; };
    const auto load = [&](Offset step) {
        const auto exists = [&](u32 row) { return KEYS % STEP_KEYS == 0 || step * STEP_KEYS + row < KEYS; };
        copy_rows<STEP_KEYS, KEY_SIZE>(stage(step), [&](u32 row, u32 k, bool& real) {
            return key_chunk(args, head, step * STEP_KEYS + row, k, real &= exists(row));
        });
        copy_rows<STEP_KEYS, VALUE_SIZE>(stage(step) + STEP_KEYS * KEY_PITCH, [&](u32 row, u32 k, bool& real) {
            return value_chunk(args, head, step * STEP_KEYS + row, k, real &= exists(row));
        });
        commit_copies();
    };
    wait_for_previous_kernel();
    copy_rows<TILE_QUERIES, KEY_SIZE>(queries, [&](u32 row, u32 k, bool& real) {
        return query_chunk(args, head, first_query + row, k, real &= first_query + row < QUERIES);
    });
    load(0);

    Running running;
    LeftFragment q[KEY_DEPTH / 16][BLOCKS_DOWN];
    const auto load_queries = [&](u32 k, u32 i) { load_fragment(q[k][i], lines<KEY_PITCH>(queries, own_queries + 16 * i, 16 * k)); };
    NO_UNROLL for (Offset step = 0; step < steps; step++) {
        const Offset first_key = step * STEP_KEYS + layer * WARP_KEYS + lane_part() * LANE_COLUMNS;
#if BIASED
        // Past the edges it loads the first bias again, which spares a branch.
        Bias biases[OWN_ROWS][Scores::COUNT / BIAS_WIDTH];
        UNROLL for (u32 row = 0; row < OWN_ROWS; row++) EACH(Scores::COUNT / BIAS_WIDTH) {
            const Offset query = first_query + own_queries + query_of(row), key = first_key + Scores::column(e * BIAS_WIDTH);
            biases[row][e].locate(args, head, query < QUERIES ? query : 0, key < KEYS ? key / BIAS_WIDTH : 0);
            biases[row][e].fetch(args);
        }
#endif
        wait_for_copies<0>();
        sync_block();
        if (step + 1 < steps) load(step + 1);
        if (HOLDS_QUERIES && step == 0) UNROLL for (u32 i = 0; i < BLOCKS_DOWN; i++) EACH(KEY_DEPTH / 16) load_queries(e, i);

        Scores scores;
        const Half* keys = stage(step) + layer * WARP_KEYS * KEY_PITCH;
        UNROLL for (u32 k = 0; k < KEY_DEPTH / 16; k++) {
            if (!HOLDS_QUERIES) EACH(BLOCKS_DOWN) load_queries(k, e);
            UNROLL for (u32 j = 0; j < WARP_KEYS / 16; j++) {
                RightFragment b;
                load_fragment(b, lines<KEY_PITCH>(keys, 16 * j, 16 * k));
                scores.add(j, q[k], b);
            }
        }

        const auto each_score = [&](auto visit) {
            UNROLL for (u32 row = 0; row < OWN_ROWS; row++) EACH(Scores::COUNT) visit(scores.at(row, e), row, e);
        };
        if (!SCALES_LATE) each_score([](float& score, u32, u32) { score *= SCALE; });
#if BIASED
        each_score([&](float& score, u32 row, u32 e) {
            float bias[BIAS_WIDTH];
            biases[row][e / BIAS_WIDTH].evaluate(args, bias);
            score += bias[e % BIAS_WIDTH];
        });
#endif
        if (KEYS % STEP_KEYS != 0 && step + 1 == steps)
            each_score([&](float& score, u32, u32 e) { score = first_key + Scores::column(e) < KEYS ? score : MINUS_INFINITY; });
        running.admit(scores);
        running.add_values(scores, stage(step) + STEP_KEYS * KEY_PITCH + layer * WARP_KEYS * VALUE_PITCH);
    }

    sync_block();
    float* partial = (float*)shared_memory();
    running.deposit(partial + (layer * TILE_QUERIES + own_queries) * PARTIAL_PITCH);
    sync_block();
    for (u32 at = thread_index(); at < TILE_QUERIES * VALUE_SIZE / 8; at += THREADS) {
        const u32 row = at / (VALUE_SIZE / 8), vector = at % (VALUE_SIZE / 8);
        if (first_query + row >= QUERIES) break;
        Result result;
        result.locate(args, head, first_query + row, vector);
        result.fetch(args);
        float values[8];
        join(values, partial + row * PARTIAL_PITCH, 8 * vector);
        result.store(args, values);
    }
}
