// Attention in ordinary float32 arithmetic, in one pass over the keys: for few queries, or little work.
//
// Each of a stack of heads has `args.keys` keys of KEY_SIZE elements, values of VALUE_SIZE, and `args.queries` queries that look at
// them. `Query`, `Key`, `Value` and `Result` work in vectors of WIDTH. A score is a `scaled` dot product, plus `Bias`
// if BIASED; where `Keep` is false, if REPLACES, it is the bias alone. GUARD says what is done to the weights.
// A cluster of SPLIT blocks takes TILE_QUERIES queries. Each team of TEAM lanes takes some of the keys,
// AT_ONCE in a step, and keeps an online softmax of its own.
//
// All of a team's lanes multiply each of those keys, but only its OWNERS finish its scores. Each lane has the keys in
// its own order of slots, its own first, so that lanes can swap partial sums with no choice of registers.

#include "attention/scoring.cuh"
#include "cluster.cuh"

static_assert(IS_POWER_OF_TWO<TEAM> && TEAM <= LANES && THREADS % LANES == 0, "a team's lanes meet in a butterfly");
static_assert(IS_POWER_OF_TWO<AT_ONCE> && AT_ONCE <= TEAM, "each key of a step has an owner");
static_assert(KEY_SIZE % WIDTH == 0 && VALUE_SIZE % WIDTH == 0 && 4 % WIDTH == 0, "keys, values and quads are whole vectors");
static_assert(BIASED == IS_PRESENT<Bias> && REPLACES == IS_PRESENT<Keep> && BIASED >= REPLACES, "a replaced score is its bias");
static_assert(SPLIT == 1 || HAS_CLUSTERS, "splitting the keys takes a cluster");

constexpr u32 TEAMS = THREADS / TEAM, OWNERS = TEAM / AT_ONCE, WARPS = THREADS / LANES;
constexpr u32 KEY_HELD = (KEY_SIZE / WIDTH + TEAM - 1) / TEAM, VALUE_HELD = (VALUE_SIZE / WIDTH + TEAM - 1) / TEAM;
// A row of partial results is whole quads of sums, and then one with its largest score and its sum of weights.
constexpr u32 QUADS = (VALUE_SIZE + 3) / 4, PITCH = 4 * QUADS + 4, PART = TILE_QUERIES * PITCH;

// What a score is worth beside the largest. While that is minus infinity, subtracting it would give NaN.
DEVICE float weight(float score, float peak) { return exponential(score - (peak == MINUS_INFINITY ? 0 : peak), APPROXIMATE); }

DEVICE u32 own_key() { return thread_index() % TEAM / OWNERS; }

// What the owners of the key in one of this lane's slots hold.
template <class T> DEVICE T of_slot(T own, u32 slot) { return slot == 0 ? own : shuffle_xor(own, slot * OWNERS); }

// The whole dot product for the lane's own key, from the team's parts of each slot's.
DEVICE float own_product(float (&parts)[AT_ONCE]) {
    UNROLL for (u32 half = AT_ONCE / 2; half > 0; half /= 2) EACH(half) parts[e] += of_slot(parts[half + e], half);
    UNROLL for (u32 apart = OWNERS / 2; apart > 0; apart /= 2) parts[0] += shuffle_xor(parts[0], apart);
    return parts[0];
}

// A lane's part of a row of COUNT elements.
template <class Operand, u32 COUNT, u32 HELD> struct LanePart {
    Operand vectors[HELD];

    static DEVICE u32 vector(u32 slot) { return slot * TEAM + thread_index() % TEAM; }
    static DEVICE bool has(u32 slot) { return (slot + 1) * TEAM * WIDTH <= COUNT || vector(slot) * WIDTH < COUNT; }

    DEVICE void locate(const Arguments& args, Offset head, Offset line) { EACH(HELD) vectors[e].locate(args, head, line, has(e) ? vector(e) : 0); }
    DEVICE void fetch(const Arguments& args) { EACH(HELD) vectors[e].fetch(args); }
    DEVICE void evaluate(const Arguments& args, float (&elements)[HELD * WIDTH]) {
        UNROLL for (u32 slot = 0; slot < HELD; slot++) {
            float values[WIDTH];
            vectors[slot].evaluate(args, values);
            EACH(WIDTH) elements[slot * WIDTH + e] = has(slot) ? values[e] : 0;
        }
    }
};
typedef LanePart<Value, VALUE_SIZE, VALUE_HELD> Values;

// One query's results so far. The `total` has the weights of the lane's own keys alone.
struct OnlineSoftmax {
    float peak = MINUS_INFINITY, total = 0, sums[VALUE_HELD * WIDTH] = {};

    DEVICE void raise_peak(float higher) {
        const float fade = weight(peak, higher);
        peak = higher;
        total *= fade;
        EACH(VALUE_HELD * WIDTH) sums[e] *= fade;
    }

    // Takes the score of the lane's own key, and gives its weight.
    DEVICE float admit(float score) {
        float highest = fmaxf(peak, score);
        UNROLL for (u32 apart = OWNERS; apart < TEAM; apart *= 2) highest = fmaxf(highest, shuffle_xor(highest, apart));
        raise_peak(highest);
        const float share = weight(score, peak);
        total += share;
        return share;
    }

    // Joins the teams of a warp, and writes their row.
    DEVICE void deposit(float* row) {
        float highest = peak;
        UNROLL for (u32 apart = TEAM; apart < LANES; apart *= 2) highest = fmaxf(highest, shuffle_xor(highest, apart));
        raise_peak(highest);
        UNROLL for (u32 apart = OWNERS; apart < LANES; apart *= 2) total += shuffle_xor(total, apart);
        UNROLL for (u32 apart = TEAM; apart < LANES; apart *= 2) EACH(VALUE_HELD * WIDTH) sums[e] += shuffle_xor(sums[e], apart);
        if (thread_index() % LANES >= TEAM) return;
        EACH(VALUE_HELD * WIDTH) if (Values::has(e / WIDTH)) row[Values::vector(e / WIDTH) * WIDTH + e % WIDTH] = sums[e];
        if (thread_index() % LANES == 0) row[4 * QUADS] = peak, row[4 * QUADS + 1] = total;
    }
};

// Four sums of one query, joined over COUNT parts.
template <u32 COUNT> struct Quad {
    float sums[4] = {}, facts[4] = {MINUS_INFINITY};

    DEVICE Quad(const float* parts, u32 number) {
        const float* row = parts + number / QUADS * PITCH;
        EACH(COUNT) facts[0] = fmaxf(facts[0], row[e * PART + 4 * QUADS]);
        UNROLL for (u32 part = 0; part < COUNT; part++, row += PART) {
            const float fade = weight(row[4 * QUADS], facts[0]);
            Pack<float, 4> more;
            more.load<4>(row + number % QUADS * 4, true);
            facts[1] += fade * row[4 * QUADS + 1];
            EACH(4) sums[e] += fade * more[e];
        }
    }
};

KERNEL(THREADS, 1) void attention_simt(const Arguments args) {
    release_next_kernel();
    const Offset down = (args.queries + TILE_QUERIES - 1) / TILE_QUERIES, head = block_x() / down, first_query = block_x() % down * TILE_QUERIES;
    const auto query = [&](u32 row) { return lesser<Offset>(first_query + row, args.queries - 1); };
    const u32 rank = SPLIT > 1 ? block_z() : 0;
    float* parts = (float*)shared_memory();
    float* received = parts + WARPS * PART;
    void* mbarrier = received + SPLIT * PART;
    static_assert((WARPS + SPLIT) * PART * sizeof(float) + MBARRIER_BYTES <= SHARED_BYTES, "those fit");
    if constexpr (SPLIT > 1) {
        if (thread_index() == 0) open_mbarrier(mbarrier, rank == 0 ? SPLIT * PART * sizeof(float) : 0);
        cluster_arrive();
    }
    LanePart<Query, KEY_SIZE, KEY_HELD> queries[TILE_QUERIES];
    EACH(TILE_QUERIES) queries[e].locate(args, head, query(e));
    if constexpr (SPLIT > 1) cluster_wait();
    wait_for_previous_kernel();
    float q[TILE_QUERIES][KEY_HELD * WIDTH];
    EACH(TILE_QUERIES) queries[e].fetch(args);
    EACH(TILE_QUERIES) queries[e].evaluate(args, q[e]);

    OnlineSoftmax running[TILE_QUERIES];
    NO_UNROLL for (Offset first_key = 0; first_key < args.keys; first_key += AT_ONCE * SPLIT * TEAMS) {
        const auto key = [&](u32 slot) { return first_key + ((slot ^ own_key()) * SPLIT + rank) * TEAMS + thread_index() / TEAM; };
        float scores[TILE_QUERIES] = {};
        bool is_kept[TILE_QUERIES];
        u32 is_own_seen = false;
        EACH(TILE_QUERIES) {
            if constexpr (BIASED) scores[e] = element_of<Bias, float>(args, head, query(e), lesser<Offset>(key(0), args.keys - 1));
            if (key(0) >= args.keys) scores[e] = MINUS_INFINITY;
            is_kept[e] = key(0) < args.keys && (GUARD != Guard::Masked || scores[e] != MINUS_INFINITY);
            is_own_seen |= is_kept[e];
            if constexpr (REPLACES) is_kept[e] &= element_of<Keep, u8>(args, head, query(e), lesser<Offset>(key(0), args.keys - 1));
        }
        // Masked keys are not read, so the unused room of a cache costs little.
        bool is_seen[AT_ONCE];
        LanePart<Key, KEY_SIZE, KEY_HELD> keys[AT_ONCE];
        Values values[AT_ONCE];
        EACH(AT_ONCE) is_seen[e] = of_slot(is_own_seen, e);
        EACH(AT_ONCE) if (is_seen[e]) {
            keys[e].locate(args, head, key(e)), keys[e].fetch(args);
            values[e].locate(args, head, key(e)), values[e].fetch(args);
        }
        float products[TILE_QUERIES][AT_ONCE] = {}, shares[TILE_QUERIES];
        UNROLL for (u32 slot = 0; slot < AT_ONCE; slot++) {
            float k[KEY_HELD * WIDTH] = {};
            if (is_seen[slot]) keys[slot].evaluate(args, k);
            UNROLL for (u32 row = 0; row < TILE_QUERIES; row++) EACH(KEY_HELD * WIDTH) products[row][slot] += q[row][e] * k[e];
        }
        EACH(TILE_QUERIES) {
            const float product = own_product(products[e]);
            const float score = is_kept[e] ? scores[e] + scaled(product, APPROXIMATE) : scores[e];
            shares[e] = running[e].admit(FLOORED && key(0) < args.keys ? floored(score) : score);
            if (GUARD == Guard::Kept && !is_kept[e]) shares[e] = 0;
        }
        UNROLL for (u32 slot = 0; slot < AT_ONCE; slot++) {
            float v[VALUE_HELD * WIDTH] = {};
            if (is_seen[slot]) values[slot].evaluate(args, v);
            UNROLL for (u32 row = 0; row < TILE_QUERIES; row++) {
                const float share = of_slot(shares[row], slot);
                EACH(VALUE_HELD * WIDTH) running[row].sums[e] += share * v[e];
            }
        }
    }

    EACH(TILE_QUERIES) running[e].deposit(parts + thread_index() / LANES * PART + e * PITCH);
    sync_block();
    if constexpr (SPLIT > 1) {
        for (u32 number = thread_index(); number < TILE_QUERIES * QUADS; number += THREADS) {
            const Quad<WARPS> quad(parts, number);
            float* row = received + rank * PART + number / QUADS * PITCH;
            store_in_cluster(row + number % QUADS * 4, 0, quad.sums, mbarrier);
            if (number % QUADS == 0) store_in_cluster(row + 4 * QUADS, 0, quad.facts, mbarrier);
        }
        wait_for_mbarrier(mbarrier);
        if (rank > 0) return;
        parts = received;
    }
    for (u32 number = thread_index(); number < TILE_QUERIES * QUADS && first_query + number / QUADS < args.queries; number += THREADS) {
        const Quad<(SPLIT > 1 ? SPLIT : WARPS)> quad(parts, number);
        const float share = share_of(quad.facts[1], APPROXIMATE);
        UNROLL for (u32 first = 0; first < 4; first += WIDTH) {
            if (number % QUADS * 4 + first >= VALUE_SIZE) break;
            Result result;
            result.locate(args, head, first_query + number / QUADS, (number % QUADS * 4 + first) / WIDTH);
            result.fetch(args);
            float values[WIDTH];
            EACH(WIDTH) values[e] = quad.sums[first + e] * share;
            if (needs_zero_weights(quad.facts[1])) {
                weigh_by_zero(values, [&](Offset key, float (&value)[WIDTH]) {
                    Value operand;
                    operand.locate(args, head, key, (number % QUADS * 4 + first) / WIDTH);
                    operand.fetch(args);
                    operand.evaluate(args, value);
                }, args.keys);
            }
            result.store(args, values);
        }
    }
}
