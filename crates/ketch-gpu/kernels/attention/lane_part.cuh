// How the threads of `attention/simt.cu` share rows of queries, keys or values.

#include "common.cuh"
#include "config"

// A lane's part of a row of COUNT elements, which its team shares.
template <class Operand, u32 COUNT> struct LanePart {
    static constexpr u32 HELD = (COUNT / WIDTH + TEAM - 1) / TEAM, ELEMENTS = HELD * WIDTH;
    Operand vectors[HELD];

    static DEVICE u32 vector(u32 slot) { return slot * TEAM + thread_index() % TEAM; }
    static DEVICE bool has(u32 slot) { return (slot + 1) * TEAM * WIDTH <= COUNT || vector(slot) * WIDTH < COUNT; }

    DEVICE void fetch(const Arguments& args, Offset head, Offset line) {
        EACH(HELD) vectors[e].locate(args, head, line, has(e) ? vector(e) : 0);
        EACH(HELD) vectors[e].fetch(args);
    }

    // From a row in shared memory instead.
    static DEVICE void read(const float* row, float (&elements)[ELEMENTS]) {
        UNROLL for (u32 slot = 0; slot < HELD; slot++) {
            Pack<float, WIDTH> pack;
            pack.load<WIDTH>(row + vector(slot) * WIDTH, has(slot));
            EACH(WIDTH) elements[slot * WIDTH + e] = pack[e];
        }
    }
};

// A thread's part of ROWS rows that every team needs. The block works them out once, and leaves them in shared memory.
// `Operand` gives RESULTS vectors, of which the first is the row's.
template <class Operand, u32 ROWS, u32 COUNT, u32 RESULTS = 1> struct SharedRows {
    static constexpr u32 ACROSS = COUNT / WIDTH, TURNS = (ROWS * ACROSS + THREADS - 1) / THREADS;
    Operand vectors[TURNS];

    static DEVICE u32 number(u32 turn) { return turn * THREADS + thread_index(); }
    static DEVICE bool exists(u32 turn) { return number(turn) < ROWS * ACROSS; }

    template <class Line> DEVICE void locate(const Arguments& args, Offset head, Line line) {
        EACH(TURNS) vectors[e].locate(args, head, line(exists(e) ? number(e) / ACROSS : 0), number(e) % ACROSS);
    }
    DEVICE void fetch(const Arguments& args) { EACH(TURNS) if (exists(e)) vectors[e].fetch(args); }

    // It also gives each vector's results to `visit(vector, results)`.
    template <class Visit> DEVICE void stage(const Arguments& args, float* rows, Visit visit) {
        UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
            if (!exists(turn)) break;
            float results[RESULTS * WIDTH];
            vectors[turn].evaluate(args, results);
            Pack<float, WIDTH> pack;
            EACH(WIDTH) pack.words[e] = results[e];
            pack.store<WIDTH>(rows + number(turn) * WIDTH);
            visit(number(turn) % ACROSS, results);
        }
    }
};
