// After the main loop, each warp leaves its sums in shared memory, from where any thread can take a vector.

#include ATTEND

// A row has room for a few floats after its sums.
constexpr u32 PARTIAL_PITCH = PADDED_VALUE_SIZE + 8, PARTIAL_BYTES = WARPS_KV * TILE_QUERIES * PARTIAL_PITCH * sizeof(float);
// The floats from one row to the same query's row of the next slice of keys.
constexpr u32 PARTIAL_SLICE = TILE_QUERIES * PARTIAL_PITCH;

DEVICE float* partial_row(u32 kv_slice, u32 query) { return (float*)shared_memory() + kv_slice * PARTIAL_SLICE + query * PARTIAL_PITCH; }
DEVICE float* own_partial_row(const Place& place, u32 row) { return partial_row(place.kv_slice, place.own_queries + query_of(row)); }

DEVICE void deposit_sums(const Place& place, Sums& sums) {
    UNROLL for (u32 row = 0; row < OWN_ROWS; row++) UNROLL for (u32 first = 0; first < Sums::COUNT; first += Sums::RUN) {
        float run[Sums::RUN];
        EACH(Sums::RUN) run[e] = sums.at(row, first + e);
        store_pack<Sums::RUN>(own_partial_row(place, row) + Sums::column(first) + row_part() * Sums::RUN, run);
    }
}
