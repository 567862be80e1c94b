// Brings float32 operands into shared memory through registers, where they are computed and may be split. `Query`, `Key`
// and `Value` give them, in vectors of WIDTH. A step's loads are in flight all through the step before.

#include "attention/stages.cuh"

static_assert(8 % WIDTH == 0 && KEY_SIZE % WIDTH == 0, "a chunk is whole vectors, and so is a row");
static_assert(!SHUFFLES_KEYS, "keys lie in order");

// This thread's chunks of LINES rows of SIZE elements, of an operand that has `lines` rows in all.
template <class Operand, u32 LINES, u32 SIZE, u32 PITCH> struct Chunks {
    static constexpr u32 ACROSS = ROW_CHUNKS<SIZE>, TURNS = (LINES * ACROSS + THREADS - 1) / THREADS, VECTORS = 8 / WIDTH;
    Operand vectors[TURNS][VECTORS];

    static DEVICE u32 row(u32 turn) { return (turn * THREADS + thread_index()) / ACROSS; }
    static DEVICE u32 chunk(u32 turn) { return (turn * THREADS + thread_index()) % ACROSS; }
    static DEVICE bool has_vector(u32 turn, u32 vector) { return SIZE % 16 == 0 || 8 * chunk(turn) + vector * WIDTH < SIZE; }

    // Past the edges it loads the first line or vector again, which spares a branch.
    DEVICE void fetch(const Arguments& args, Offset head, Offset first, Offset lines) {
        UNROLL for (u32 turn = 0; turn < TURNS; turn++) EACH(VECTORS) {
            const Offset line = first + row(turn);
            vectors[turn][e].locate(args, head, line < lines ? line : 0, has_vector(turn, e) ? chunk(turn) * VECTORS + e : 0);
            vectors[turn][e].fetch(args);
        }
    }

    DEVICE void deposit(const Arguments& args, Element* to, Offset first, Offset lines, bool is_for_scores) {
        UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
            if ((turn + 1) * THREADS > LINES * ACROSS && row(turn) >= LINES) break;
            const bool has_line = lines % LINES == 0 || first + row(turn) < lines;
            float elements[8];
            UNROLL for (u32 vector = 0; vector < VECTORS; vector++) {
                float values[WIDTH];
                vectors[turn][vector].evaluate(args, values);
                EACH(WIDTH) elements[vector * WIDTH + e] = has_line && has_vector(turn, vector) ? values[e] : 0;
            }
            deposit_chunk(to + chunk_position<LINES, PITCH>(row(turn), chunk(turn)), LINES * PITCH, elements, is_for_scores);
        }
    }
};

struct Feeder {
    Chunks<Key, STEP_KEYS, KEY_SIZE, KEY_PITCH> keys;
    Chunks<Value, STEP_KEYS, VALUE_SIZE, VALUE_PITCH> values;

    DEVICE void start(const Arguments& args, const Place& place, Offset step) {
        Chunks<Query, TILE_QUERIES, KEY_SIZE, KEY_PITCH> queries;
        queries.fetch(args, place.head, place.first_query, args.queries);
        load(args, place.head, step, 0);
        queries.deposit(args, block_queries(), place.first_query, args.queries, true);
    }

    DEVICE void load(const Arguments& args, Offset head, Offset step, u32) {
        keys.fetch(args, head, step * STEP_KEYS, args.keys);
        values.fetch(args, head, step * STEP_KEYS, args.keys);
    }

    DEVICE void land(const Arguments& args, Offset step, u32 turn) {
        // A single stage is free once every warp is done with the step before.
        if (STAGES == 1 && turn > 0) sync_block();
        keys.deposit(args, step_keys(turn), step * STEP_KEYS, args.keys, true);
        values.deposit(args, step_values(turn), step * STEP_KEYS, args.keys, false);
    }

    static DEVICE void read_value(const Arguments& args, Offset head, Offset key, u32 vector, float (&value)[WIDTH]) {
        Value operand;
        operand.locate(args, head, key, vector);
        operand.fetch(args);
        operand.evaluate(args, value);
    }
};
