// Brings 16-bit operands into shared memory on a GPU with no asynchronous copies. A step's loads are in flight, into
// registers, all through the step before. `attention/feed_copied.cuh` explains the members.

#include "attention/row_chunks.cuh"

// This thread's chunks of some `Rows`.
template <class Rows> struct HeldRows {
    Pack<u32, 4> chunks[Rows::TURNS];

    DEVICE void fetch(const Arguments& args, Offset head, Offset first) {
        EACH(Rows::TURNS) {
            bool real = Rows::exists(e);
            const void* from = Rows::source(args, head, first, e, real);
            load_chunk(chunks[e].words, from, real);
        }
    }

    DEVICE void store(Element* to) const { EACH(Rows::TURNS) if (Rows::exists(e)) chunks[e].template store<4>((u32*)(to + Rows::offset(e))); }
};

struct Feeder : ValueReader {
    HeldRows<KeyRows> keys;
    HeldRows<ValueRows> values;

    DEVICE void start(const Arguments& args, const Place& place, Offset step) {
        HeldRows<QueryRows> queries;
        queries.fetch(args, place.head, place.first_query);
        load(args, place.head, step, 0);
        queries.store(block_queries());
    }

    DEVICE void load(const Arguments& args, Offset head, Offset step, u32) { keys.fetch(args, head, step * STEP_KEYS), values.fetch(args, head, step * STEP_KEYS); }

    DEVICE void land(const Arguments&, Offset, u32 turn) {
        // A single stage is free once every warp is done with the step before.
        if (STAGES == 1 && turn > 0) sync_block();
        keys.store(step_keys(turn)), values.store(step_values(turn));
    }
};
