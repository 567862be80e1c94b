// Brings 16-bit operands into shared memory by asynchronous copies. Each header for FEED defines the same names.

#include "attention/row_chunks.cuh"

template <class Rows> DEVICE void copy_rows(const Arguments& args, Element* to, Offset head, Offset first) {
    EACH(Rows::TURNS) {
        if (!Rows::exists(e)) break;
        bool real = true;
        const void* from = Rows::source(args, head, first, e, real);
        copy_async(to + Rows::offset(e), from, real);
    }
}

struct Feeder : ValueReader {
    DEVICE void load_queries(const Arguments& args, const Place& place) { copy_rows<QueryRows>(args, block_queries(), place.head, place.first_query); }

    // Starts on the block's queries and its first step.
    DEVICE void start(const Arguments& args, const Place& place, Offset step) {
        load_queries(args, place);
        load(args, place.head, step, 0);
    }

    // Starts on a step, whose turn's stage is free.
    DEVICE void load(const Arguments& args, Offset head, Offset step, u32 turn) {
        copy_rows<KeyRows>(args, step_keys(turn), head, step * STEP_KEYS);
        copy_rows<ValueRows>(args, step_values(turn), head, step * STEP_KEYS);
        commit_copies();
    }

    // Finishes this thread's share of the step last started.
    DEVICE void land(const Arguments&, Offset, u32) { wait_for_copies<0>(); }
};
