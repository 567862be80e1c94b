// Each loading thread's chunks of 16-bit queries, keys and values, whose addresses `query_chunk`, `key_chunk` and `value_chunk` give.

#include "attention/stages.cuh"

static_assert(IS_HALF<Element> && PLANES == 1 && KEY_SIZE % 8 == 0 && WIDTH == 8, "rows are whole chunks of 16-bit floats");

// Of LINES rows of SIZE elements, a thread has a chunk in each of its TURNS. Its `source` stays `real` unless it is zeros.
template <u32 LINES, u32 SIZE, u32 PITCH> struct RowChunks {
    static constexpr u32 ACROSS = ROW_CHUNKS<SIZE>, TURNS = (LINES * ACROSS + LOADERS - 1) / LOADERS;

    static DEVICE u32 row(u32 turn) { return (turn * LOADERS + thread_index() % LOADERS) / ACROSS; }
    static DEVICE u32 chunk(u32 turn) { return (turn * LOADERS + thread_index() % LOADERS) % ACROSS; }
    static DEVICE bool exists(u32 turn) { return (turn + 1) * LOADERS <= LINES * ACROSS || row(turn) < LINES; }
    static DEVICE u32 offset(u32 turn) { return chunk_position<LINES, PITCH>(row(turn), chunk(turn)); }
    static DEVICE bool is_in_row(u32 turn) { return 8 * chunk(turn) < SIZE; }

    static DEVICE Offset key(Offset first, u32 turn) { return first + key_in_row(row(turn)); }
    static DEVICE bool is_in_key(const Arguments& args, Offset first, u32 turn) { return is_in_row(turn) & (args.keys % STEP_KEYS == 0 || key(first, turn) < args.keys); }
};

// Past the last query it has that one again, so that no row has values that are not real.
struct QueryRows : RowChunks<TILE_QUERIES, KEY_SIZE, KEY_PITCH> {
    static DEVICE const void* source(const Arguments& args, Offset head, Offset first, u32 turn, bool& real) {
        return query_chunk(args, head, lesser<Offset>(first + row(turn), args.queries - 1), chunk(turn), real &= is_in_row(turn));
    }
};

struct KeyRows : RowChunks<STEP_KEYS, KEY_SIZE, KEY_PITCH> {
    static DEVICE const void* source(const Arguments& args, Offset head, Offset first, u32 turn, bool& real) {
        return key_chunk(args, head, key(first, turn), chunk(turn), real &= is_in_key(args, first, turn));
    }
};

struct ValueRows : RowChunks<STEP_KEYS, VALUE_SIZE, VALUE_PITCH> {
    static DEVICE const void* source(const Arguments& args, Offset head, Offset first, u32 turn, bool& real) {
        return value_chunk(args, head, key(first, turn), chunk(turn), real &= is_in_key(args, first, turn));
    }
};

struct ValueReader {
    // One vector of a value, straight from memory.
    static DEVICE void read_value(const Arguments& args, Offset head, Offset key, u32 vector, float (&value)[WIDTH]) {
        bool real = true;
        const Element* from = (const Element*)value_chunk(args, head, key, vector, real);
        Pack<Element, WIDTH> halves;
        halves.load<WIDTH>(from, real);
        EACH(WIDTH) value[e] = halves[e];
    }
};
