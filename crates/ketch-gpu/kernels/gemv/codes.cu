// A few rows times 4-bit weights, which are read once and never unpacked into memory: each step of a language model.
//
// A block makes ROWS rows of STRIPS strips, in each of its MATRICES, which all multiply the rows that `Operand` gives. Its SETS sets
// of 32 lanes take turns along K, a round each, and have AT_ONCE rounds in flight. A set stages a round of the rows in shared
// memory, in the form that its `Multiplier` wants. The sets' sums meet there at the end.
//
// `Result` takes a column's sum from each matrix. If there is a `Term`, the sum of its vectors comes at position TERM_AT among those.

#include "gemv/rounds.cuh"
#include MULTIPLY

constexpr u32 SUMS = MATRICES + IS_PRESENT<Term>, RESULTS = ROWS * STRIPS * STRIP, OWN_RESULTS = (RESULTS + THREADS - 1) / THREADS;
// The staged rows come first. Each set then has its sums, and one more for the terms.
constexpr u32 PARTIAL_OFFSET = SETS * Multiplier::STAGED_BYTES, SET_SUMS = MATRICES * RESULTS + 1;

static_assert(THREADS == SETS * CODE_LANES && (!IS_PRESENT<Term> || ROWS == 1), "a term belongs to the one row");
static_assert(PARTIAL_OFFSET + SETS * SET_SUMS * sizeof(float) <= SHARED_BYTES, "the staged rows and the sums fit");

// A set's operands for one round.
struct Round {
    Tiles tiles[MATRICES * STRIPS];
    Operand rows[ROWS];
    Term term;
    bool has_k;

    // Past the edges it loads the first vector or the last row again, and stages zeros.
    DEVICE void locate(const Arguments& args, Offset number) {
        UNROLL for (u32 strip = 0; strip < MATRICES * STRIPS; strip++) EACH(ROUND_TILES) {
            tiles[strip][e].load(args, strip / STRIPS, block_x() * STRIPS + strip % STRIPS, number * ROUND_TILES + e);
        }
        const Offset vector = number * CODE_LANES + thread_index() % CODE_LANES;
        has_k = vector < args.k / 8;
        EACH(ROWS) rows[e].locate(args, 0u, lesser<Offset>(block_y() * ROWS + e, args.m - 1), has_k ? vector : 0);
        term.locate(args, 0u, 0u, has_k ? vector : 0);
    }

    DEVICE void fetch(const Arguments& args) {
        EACH(ROWS) rows[e].fetch(args);
        term.fetch(args);
    }

    DEVICE void stage(const Arguments& args, char* staged, float& terms, Peaks<1>& peaks) {
        float values[8] = {};
        if (has_k) term.evaluate(args, values);
        if constexpr (IS_PRESENT<Term>) EACH(8) terms += values[e];
        UNROLL for (u32 row = 0; row < ROWS; row++) {
            rows[row].evaluate(args, values, peaks);
            if (!has_k) EACH(8) values[e] = 0;
            Multiplier::stage(staged, row, values);
        }
    }
};

// Asks L2 for the block's weights past its first rounds. A strip's tile is four lines, and each quad of lanes has 64 bytes of it.
DEVICE void prefetch_weights(const Arguments& args, u32 set) {
    NO_UNROLL for (u32 tile = (SETS * AT_ONCE + set) * ROUND_TILES + CodeLane::eighth(); tile < Codes::TILES; tile += SETS * ROUND_TILES) {
        EACH(MATRICES * STRIPS) {
            const Offset strip = lesser<Offset>(block_x() * STRIPS + e % STRIPS, Codes::STRIPS - 1);
            prefetch(CodeTile<Codes>::own_codes(args, e / STRIPS, strip, tile));
            if (CodeLane::quad() == 0) prefetch(CodeTile<Codes>::own_scales(args, e / STRIPS, strip, tile));
        }
    }
}

// The result that a thread finishes in one of its turns.
struct Place {
    u32 number;
    Offset row, column;

    DEVICE Place(u32 turn) : number(turn * THREADS + thread_index()), row(block_y() * ROWS + number / (STRIPS * STRIP)) {
        // This is `shuffled_column` in `gemm/k_tiles.cuh`.
        const Offset line = block_x() * STRIPS * STRIP + number % (STRIPS * STRIP);
        column = line / 32 * 32 + line % 8 / 2 * 8 + line % 32 / 8 * 2 + line % 2;
    }
    DEVICE bool exists(const Arguments& args) const { return (number < RESULTS) & (row < args.m) & (column < args.n); }
};

KERNEL(THREADS, BLOCKS) void gemv_codes(const Arguments args) {
    release_next_kernel();
    const u32 set = thread_index() / CODE_LANES;
    char* staged = shared_memory() + set * Multiplier::STAGED_BYTES;
    Round rounds[AT_ONCE];
    EACH(AT_ONCE) rounds[e].locate(args, e * SETS + set);
    prefetch_weights(args, set);
    Result results[OWN_RESULTS];
    EACH(OWN_RESULTS) results[e].locate(args, 0u, Place(e).exists(args) ? Place(e).row : 0, Place(e).exists(args) ? Place(e).column : 0);
    wait_for_previous_kernel();
    EACH(OWN_RESULTS) results[e].fetch(args);

    Multiplier multiplier;
    Peaks<1> peaks;
    float terms = 0;
    NO_UNROLL for (u32 first = 0; first < ROUNDS; first += SETS * AT_ONCE) {
        EACH(AT_ONCE) rounds[e].fetch(args);
        EACH(AT_ONCE) {
            // Both sets of a wave of 64 lanes go the same way.
            if (ROUNDS % (SETS * AT_ONCE) != 0 && first + e * SETS + set / (LANES / CODE_LANES) * (LANES / CODE_LANES) >= ROUNDS) break;
            rounds[e].stage(args, staged, terms, peaks);
            sync_warp();
            multiplier.add(rounds[e].tiles, staged);
            sync_warp();
        }
        if (first + SETS * AT_ONCE < ROUNDS) EACH(AT_ONCE) rounds[e].locate(args, first + (AT_ONCE + e) * SETS + set);
    }
    peaks.report();

    float* partial = (float*)(shared_memory() + PARTIAL_OFFSET);
    multiplier.each_sum([&](u32 strip, u32 side, u32 row, float sum) {
        partial[set * SET_SUMS + ((strip / STRIPS * ROWS + row) * STRIPS + strip % STRIPS) * STRIP + CodeLane::row(CodeLane::quad(), side)] = sum;
    });
    if constexpr (IS_PRESENT<Term>) {
        UNROLL for (u32 apart = 1; apart < CODE_LANES; apart *= 2) terms += shuffle_xor(terms, apart);
        if (thread_index() % CODE_LANES == 0) partial[(set + 1) * SET_SUMS - 1] = terms;
    }
    sync_block();
    UNROLL for (u32 turn = 0; turn < OWN_RESULTS; turn++) {
        const Place place(turn);
        if (!place.exists(args)) continue;
        float sums[SUMS] = {};
        UNROLL for (u32 other = 0; other < SETS; other++) EACH(SUMS) {
            sums[e] += partial[other * SET_SUMS + (e == TERM_AT ? SET_SUMS - 1 : (e - (e > TERM_AT)) * RESULTS + place.number)];
        }
        results[turn].store(args, sums);
    }
}
