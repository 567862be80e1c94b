// Where `attention/simt.cu` gets its keys or its values. If it APPENDS, they are a KV cache that gains a step, in the row that
// `Place` gives, and the kernel stores the cache too.
//
// `Operand` then gives the rows of the past, and `New` the step. Both give two vectors: what attention sees, and what the cache
// holds, which `Present` stores. Where the caches change in place only the step is stored, and its old row is not read.

#include "attention/lane_part.cuh"

static_assert(APPENDS == IS_PRESENT<Place>, "a step has its place");

// What a team does with one of its rows.
struct RowUse {
    bool is_loaded, is_seen, is_new = false, is_copied = false;

    // Masked rows are not read unless they must be copied, so the unused room of a cache costs little.
    // The `tiles` of queries that share a cache take turns to copy its rows.
    static DEVICE RowUse of(const Arguments& args, Offset row, bool is_seen, Offset place, Offset tile, Offset tiles) {
        if (!APPENDS) return {is_seen, is_seen};
        if (is_in_place(args)) return {is_seen && row != place, is_seen, row == place};
        return {row < args.keys, is_seen, row == place, row < args.keys && row != place && row % tiles == tile};
    }
};

template <class Operand, class Config, u32 COUNT> struct KvCache {
    typedef LanePart<Operand, COUNT> Row;
    static constexpr u32 RESULTS = APPENDS ? 2 : 1;

    // Room in shared memory for the step's row.
    float* staged;
    SharedRows<typename Config::New, 1, COUNT, RESULTS> step;

    // Asks L2 for one of `parts` shares of a head's past, if that will all be copied. It does not depend on the previous kernel.
    static DEVICE void prefetch_past(const Arguments& args, Offset head, Offset part, Offset parts) {
        if constexpr (Config::LINES_IN_ROW > 0) {
            constexpr u32 LINE_CHUNKS = 8;
            const Offset lines = is_in_place(args) ? 0 : lesser<Offset>(args.keys, MOST_PREFETCHED_ROWS) * Config::LINES_IN_ROW;
            NO_UNROLL for (Offset line = part * THREADS + thread_index(); line < lines; line += parts * THREADS) {
                bool real = true;
                const void* first = Config::past(args, head, line / Config::LINES_IN_ROW, line % Config::LINES_IN_ROW * LINE_CHUNKS, real);
                if (real) prefetch(first);
            }
        }
    }

    DEVICE void fetch_step(const Arguments& args, Offset head, Offset place) {
        step.locate(args, head, [=](u32) { return place; });
        step.fetch(args);
    }

    // A barrier must come between this and `read`.
    DEVICE void stage_step(const Arguments& args, Offset head, Offset place, bool stores) {
        if constexpr (APPENDS) step.stage(args, staged, [&](u32 vector, const float* results) { if (stores) keep(args, results, head, place, vector); });
    }

    // Gives what attention sees of a row that has been fetched if it `is_loaded`. The elements start as zeros.
    DEVICE void read(const Arguments& args, Row& row, Offset head, Offset line, const RowUse& use, float (&elements)[Row::ELEMENTS]) const {
        if (use.is_loaded) UNROLL for (u32 slot = 0; slot < Row::HELD; slot++) {
            float results[RESULTS * WIDTH];
            row.vectors[slot].evaluate(args, results);
            EACH(WIDTH) elements[slot * WIDTH + e] = Row::has(slot) && use.is_seen ? results[e] : 0;
            if (APPENDS && use.is_copied && Row::has(slot)) keep(args, results, head, line, Row::vector(slot));
        }
        if (APPENDS && use.is_new && use.is_seen) Row::read(staged, elements);
    }

    // One vector of a row, straight from memory.
    static DEVICE void read_vector(const Arguments& args, Offset head, Offset line, Offset vector, Offset place, float (&values)[WIDTH]) {
        float results[RESULTS * WIDTH];
        const auto load = [&](auto operand) { operand.locate(args, head, line, vector), operand.fetch(args), operand.evaluate(args, results); };
        if (APPENDS && line == place) load(typename Config::New{});
        else load(Operand{});
        EACH(WIDTH) values[e] = results[e];
    }

    static DEVICE void keep(const Arguments& args, const float* results, Offset head, Offset line, Offset vector) {
        float held[WIDTH];
        EACH(WIDTH) held[e] = results[(RESULTS - 1) * WIDTH + e];
        store_vector<typename Config::Present>(args, held, head, line, vector);
    }
};
