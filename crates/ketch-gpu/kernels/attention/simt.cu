// Attention in ordinary float32 arithmetic, in one pass over the keys: for few queries, or little work.
//
// Each of a stack of heads has `args.keys` keys of KEY_SIZE elements, values of VALUE_SIZE, and `args.queries` queries that look at
// them. `Query`, `Key`, `Value` and `Result` work in vectors of WIDTH. A score is a `scaled` dot product, plus `Bias`
// if BIASED; where `Keep` is false, if REPLACES, it is the bias alone. GUARD says what is done to the weights.
// A cluster of SPLIT blocks takes TILE_QUERIES queries. Each team of TEAM lanes takes some of the keys,
// AT_ONCE in a step, and keeps an online softmax of its own. It may also append to the keys and values, as `attention/kv_cache.cuh` says.
//
// All of a team's lanes multiply each of those keys, but only its OWNERS finish its scores. Each lane has the keys in
// its own order of slots, its own first, so that lanes can swap partial sums with no choice of registers.

#include "attention/scoring.cuh"
#include "attention/kv_cache.cuh"
#include "cluster.cuh"

static_assert(IS_POWER_OF_TWO<TEAM> && TEAM <= LANES && THREADS % LANES == 0, "a team's lanes meet in a butterfly");
static_assert(IS_POWER_OF_TWO<AT_ONCE> && AT_ONCE <= TEAM, "each key of a step has an owner");
static_assert(KEY_SIZE % WIDTH == 0 && VALUE_SIZE % WIDTH == 0 && 4 % WIDTH == 0, "keys, values and quads are whole vectors");
static_assert(BIASED == IS_PRESENT<Bias> && REPLACES == IS_PRESENT<Keep> && BIASED >= REPLACES, "a replaced score is its bias");
static_assert(SPLIT == 1 || HAS_CLUSTERS, "splitting the keys takes a cluster");

constexpr u32 TEAMS = THREADS / TEAM, OWNERS = TEAM / AT_ONCE, WARPS = THREADS / LANES;
typedef LanePart<Key, KEY_SIZE> Keys;
typedef LanePart<Value, VALUE_SIZE> Values;
// A row of partial results is whole quads of sums, and then one with its largest score and its sum of weights.
constexpr u32 QUADS = (VALUE_SIZE + 3) / 4, PITCH = 4 * QUADS + 4, PART = TILE_QUERIES * PITCH;
// The queries follow those rows in shared memory, and then any new key and value.
constexpr u32 STAGED = ((TILE_QUERIES + 1) * KEY_SIZE + VALUE_SIZE + 1) / 2 * 2;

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

// One query's results so far. The `total` has the weights of the lane's own keys alone.
struct OnlineSoftmax {
    float peak = MINUS_INFINITY, total = 0, sums[Values::ELEMENTS] = {};

    DEVICE void raise_peak(float higher) {
        const float fade = weight(peak, higher);
        peak = higher;
        total *= fade;
        EACH(Values::ELEMENTS) sums[e] *= fade;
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
        UNROLL for (u32 apart = TEAM; apart < LANES; apart *= 2) EACH(Values::ELEMENTS) sums[e] += shuffle_xor(sums[e], apart);
        if (thread_index() % LANES >= TEAM) return;
        EACH(Values::ELEMENTS) if (Values::has(e / WIDTH)) row[Values::vector(e / WIDTH) * WIDTH + e % WIDTH] = sums[e];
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
    const Offset down = (args.queries + TILE_QUERIES - 1) / TILE_QUERIES, head = block_x() / down, tile = block_x() % down;
    const Offset first_query = tile * TILE_QUERIES;
    const auto query = [&](u32 row) { return lesser<Offset>(first_query + row, args.queries - 1); };
    const u32 rank = SPLIT > 1 ? block_z() : 0;
    float* parts = (float*)shared_memory();
    float* received = parts + WARPS * PART;
    float* staged = received + SPLIT * PART;
    void* mbarrier = staged + STAGED;
    static_assert(((WARPS + SPLIT) * PART + STAGED) * sizeof(float) + MBARRIER_BYTES <= SHARED_BYTES, "those fit");
    if constexpr (SPLIT > 1) {
        if (thread_index() == 0) open_mbarrier(mbarrier, rank == 0 ? SPLIT * PART * sizeof(float) : 0);
        cluster_arrive();
    }
    KvCache<Key, KeyCache, KEY_SIZE> key_cache{staged + TILE_QUERIES * KEY_SIZE};
    KvCache<Value, ValueCache, VALUE_SIZE> value_cache{key_cache.staged + KEY_SIZE};
    key_cache.prefetch_past(args, head, tile * SPLIT + rank, down * SPLIT);
    value_cache.prefetch_past(args, head, tile * SPLIT + rank, down * SPLIT);
    SharedRows<Query, TILE_QUERIES, KEY_SIZE> queries;
    queries.locate(args, head, query);
    if constexpr (SPLIT > 1) cluster_wait();
    wait_for_previous_kernel();
    queries.fetch(args);
    const Offset place = APPENDS ? element_of<Place, i64>(args, head) : 0;
    key_cache.fetch_step(args, head, place), value_cache.fetch_step(args, head, place);

    // What a team has of a step.
    float scores[TILE_QUERIES];
    bool is_kept[TILE_QUERIES];
    RowUse uses[AT_ONCE];
    Keys keys[AT_ONCE];
    Values values[AT_ONCE];
    Offset first_key = 0;
    const auto key = [&](u32 slot) { return first_key + ((slot ^ own_key()) * SPLIT + rank) * TEAMS + thread_index() / TEAM; };
    const auto fetch_keys = [&] {
        u32 is_own_seen = false;
        EACH(TILE_QUERIES) {
            scores[e] = 0;
            if constexpr (BIASED) scores[e] = element_of<Bias, float>(args, head, query(e), lesser<Offset>(key(0), args.keys - 1));
            if (key(0) >= args.keys) scores[e] = MINUS_INFINITY;
            is_kept[e] = key(0) < args.keys && (GUARD != Guard::Masked || scores[e] != MINUS_INFINITY);
            is_own_seen |= is_kept[e];
            if constexpr (REPLACES) is_kept[e] &= element_of<Keep, u8>(args, head, query(e), lesser<Offset>(key(0), args.keys - 1));
        }
        EACH(AT_ONCE) uses[e] = RowUse::of(args, key(e), of_slot(is_own_seen, e), place, tile, down);
        EACH(AT_ONCE) {
            keys[e] = {}, values[e] = {};
            if (uses[e].is_loaded) keys[e].fetch(args, head, key(e)), values[e].fetch(args, head, key(e));
        }
    };
    // The first keys are on their way while the queries wait for what they look up, such as rotary embeddings.
    fetch_keys();
    queries.stage(args, staged, [](u32, const float*) {});
    key_cache.stage_step(args, head, place, tile + rank == 0), value_cache.stage_step(args, head, place, tile + rank == 0);
    sync_block();
    float q[TILE_QUERIES][Keys::ELEMENTS];
    EACH(TILE_QUERIES) Keys::read(staged + e * KEY_SIZE, q[e]);

    OnlineSoftmax running[TILE_QUERIES];
    NO_UNROLL while (true) {
        float products[TILE_QUERIES][AT_ONCE] = {}, shares[TILE_QUERIES];
        UNROLL for (u32 slot = 0; slot < AT_ONCE; slot++) {
            float k[Keys::ELEMENTS] = {};
            key_cache.read(args, keys[slot], head, key(slot), uses[slot], k);
            UNROLL for (u32 row = 0; row < TILE_QUERIES; row++) EACH(Keys::ELEMENTS) products[row][slot] += q[row][e] * k[e];
        }
        EACH(TILE_QUERIES) {
            const float product = own_product(products[e]);
            const float score = is_kept[e] ? scores[e] + scaled(product, APPROXIMATE) : scores[e];
            shares[e] = running[e].admit(FLOORED && key(0) < args.keys ? floored(score) : score);
            if (GUARD == Guard::Kept && !is_kept[e]) shares[e] = 0;
        }
        UNROLL for (u32 slot = 0; slot < AT_ONCE; slot++) {
            float v[Values::ELEMENTS] = {};
            value_cache.read(args, values[slot], head, key(slot), uses[slot], v);
            UNROLL for (u32 row = 0; row < TILE_QUERIES; row++) {
                const float share = of_slot(shares[row], slot);
                EACH(Values::ELEMENTS) running[row].sums[e] += share * v[e];
            }
        }
        if ((first_key += AT_ONCE * SPLIT * TEAMS) >= args.keys) break;
        fetch_keys();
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
                    value_cache.read_vector(args, head, key, (number % QUADS * 4 + first) / WIDTH, place, value);
                }, args.keys);
            }
            result.store(args, values);
        }
    }
}
