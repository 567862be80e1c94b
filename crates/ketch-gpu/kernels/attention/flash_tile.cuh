// A block of flash attention has WARPS_Q warps with WARP_QUERIES queries each, WARPS_KV times over with each set taking
// WARP_KEYS of every step's keys. Keys and values are padded to sizes that suit the instruction that multiplies.

#include "common.cuh"
#include "config"

constexpr u32 TILE_QUERIES = WARPS_Q * WARP_QUERIES, STEP_KEYS = WARPS_KV * WARP_KEYS;
// Those warps are the consumers. Any further threads only load, and otherwise the consumers do.
constexpr u32 CONSUMERS = WARPS_Q * WARPS_KV * LANES, LOADERS = PRODUCERS > 0 ? PRODUCERS : THREADS;

static_assert(CONSUMERS + PRODUCERS == THREADS && WARP_QUERIES % 16 == 0 && WARP_KEYS % 16 == 0, "each warp has whole fragments");

// A warp's place among the heads, the queries and each step's keys.
struct Place {
    Offset head, first_query;
    u32 own_queries, kv_slice;

    DEVICE Place(const Arguments& args) : own_queries(thread_index() / LANES % WARPS_Q * WARP_QUERIES), kv_slice(thread_index() / LANES / WARPS_Q) {
        const Offset down = (args.queries + TILE_QUERIES - 1) / TILE_QUERIES;
        // Under a causal mask the last queries have the most steps, so they start first.
        if constexpr (STARTS_WITH_LAST) head = block_x() % args.heads, first_query = (down - 1 - block_x() / args.heads) * TILE_QUERIES;
        else head = block_x() / down, first_query = block_x() % down * TILE_QUERIES;
    }
};

// A lane's scores come from rows 2t and 2t + 1 of every eight. To load its biases in wider vectors than that, the keys are
// shuffled within bands, as a GEMM's columns are.
constexpr bool SHUFFLES_KEYS = BIAS_WIDTH > 2;
constexpr u32 BAND = 32;
static_assert(!SHUFFLES_KEYS || WARP_KEYS % BAND == 0, "a warp has whole bands");

// The key that lies in a row of a stage.
DEVICE u32 key_in_row(u32 row) { return SHUFFLES_KEYS ? row / BAND * BAND + row % 8 / 2 * 8 + row % BAND / 8 * 2 + row % 2 : row; }
