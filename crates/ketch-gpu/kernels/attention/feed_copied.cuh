// Brings 16-bit operands into shared memory by asynchronous copies. `query_chunk`, `key_chunk` and `value_chunk` give
// their addresses. `attention/feed_computed.cuh` defines the same names.

#include "attention/stages.cuh"

static_assert(IS_HALF<Element> && PLANES == 1 && KEY_SIZE % 8 == 0 && WIDTH == 8, "rows are whole chunks of 16-bit floats");

// Starts copying LINES rows of SIZE elements. `chunk(row, k, real)` gives an address.
template <u32 LINES, u32 SIZE, u32 PITCH, class Chunk> DEVICE void copy_rows(Element* to, Chunk chunk) {
    constexpr u32 ACROSS = ROW_CHUNKS<SIZE>;
    UNROLL for (u32 first = 0; first < LINES * ACROSS; first += LOADERS) {
        const u32 at = first + thread_index() % LOADERS, row = at / ACROSS, k = at % ACROSS;
        if (first + LOADERS > LINES * ACROSS && row >= LINES) break;
        bool real = 8 * k < SIZE;
        const void* from = chunk(row, k, real);
        copy_async(to + chunk_position<LINES, PITCH>(row, k), from, real);
    }
}

struct Feeder {
    // Past the last query it has that one again, so that no row has values that are not real.
    DEVICE void load_queries(const Arguments& args, const Place& place) {
        copy_rows<TILE_QUERIES, KEY_SIZE, KEY_PITCH>(block_queries(), [&](u32 row, u32 k, bool& real) {
            return query_chunk(args, place.head, lesser<Offset>(place.first_query + row, args.queries - 1), k, real);
        });
    }

    // Starts on the block's queries and its first step.
    DEVICE void start(const Arguments& args, const Place& place, Offset step) {
        load_queries(args, place);
        load(args, place.head, step, 0);
    }

    // Starts on a step, whose turn's stage is free.
    DEVICE void load(const Arguments& args, Offset head, Offset step, u32 turn) {
        const auto key = [&](u32 row) { return step * STEP_KEYS + key_in_row(row); };
        const auto exists = [&](u32 row) { return args.keys % STEP_KEYS == 0 || key(row) < args.keys; };
        copy_rows<STEP_KEYS, KEY_SIZE, KEY_PITCH>(step_keys(turn), [&](u32 row, u32 k, bool& real) {
            return key_chunk(args, head, key(row), k, real &= exists(row));
        });
        copy_rows<STEP_KEYS, VALUE_SIZE, VALUE_PITCH>(step_values(turn), [&](u32 row, u32 k, bool& real) {
            return value_chunk(args, head, key(row), k, real &= exists(row));
        });
        commit_copies();
    }

    // Finishes this thread's share of the step last started.
    DEVICE void land(const Arguments&, Offset, u32) { wait_for_copies<0>(); }

    // One vector of a value, straight from memory.
    static DEVICE void read_value(const Arguments& args, Offset head, Offset key, u32 vector, float (&value)[WIDTH]) {
        bool real = true;
        const Element* from = (const Element*)value_chunk(args, head, key, vector, real);
        Pack<Element, WIDTH> halves;
        halves.load<WIDTH>(from, real);
        EACH(WIDTH) value[e] = halves[e];
    }
};
