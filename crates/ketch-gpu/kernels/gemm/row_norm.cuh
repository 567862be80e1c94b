// A norm between two GEMMs, which has no kernel of its own.
//
// The first GEMM makes the rows, and gives `Moments` the sum and the sum of squares of each PART_COLUMNS of them. The second
// multiplies the rows as they are, and scales its sums afterwards. Its weights' columns add up to zero, which cancels the mean.

#include "gemm/warps.cuh"

// What fused code shows the rows to, besides what it shows a `Watcher`. A lane has ROWS.
template <class Watcher, u32 ROWS> struct RowMoments : Watcher {
    float moments[ROWS][2] = {}, current[2];

    // These come before and after each vector. With a variable index, AMD's compiler would keep the whole epilogue in memory.
    template <u32 ROW> DEVICE void enter_row() { EACH(2) current[e] = moments[ROW][e]; }
    template <u32 ROW> DEVICE void leave_row() { EACH(2) moments[ROW][e] = current[e]; }

    template <int COUNT> DEVICE void measure(const float (&values)[COUNT]) {
        EACH(COUNT) current[0] += values[e], current[1] += values[e] * values[e];
    }

    // Follows all of a lane's accumulators. A part is then its warp's columns.
    template <class Sums> DEVICE void store_of_rows(const Arguments& args, const Tile& tile, const Sums& sums) {
        if constexpr (IS_PRESENT<Moments>) UNROLL for (u32 row = 0; row < ROWS; row++) {
            EACH(2) moments[row][e] = Sums::across_row(moments[row][e]);
            const bool is_real = tile.has_row(args, sums.row(row)) & tile.has_column(args, sums.first_column);
            store(args, tile, sums.row(row), sums.first_column, moments[row], is_real & (Sums::place_in_row() == 0));
        }
    }

    // Follows one vector. Neighbouring lanes have the rest of its part.
    DEVICE void store_of_vector(const Arguments& args, const Tile& tile, u32 row, u32 column, bool is_real) {
        if constexpr (IS_PRESENT<Moments>) {
            UNROLL for (u32 apart = 1; apart < PART_COLUMNS / WIDTH; apart *= 2) EACH(2) moments[0][e] += shuffle_xor(moments[0][e], apart);
            store(args, tile, row, column, moments[0], is_real & (column % PART_COLUMNS == 0));
        }
    }

    static DEVICE void store(const Arguments& args, const Tile& tile, u32 row, u32 column, float (&pair)[2], bool is_wanted) {
        if (is_wanted) store_vector<Moments>(args, pair, tile.batch, tile.first_row + row, (tile.first_column + column) / PART_COLUMNS);
        pair[0] = pair[1] = 0;
    }
};

// The scales of a lane's rows, if A is such a norm.
template <class Sums, bool IS_NORM = IS_PRESENT<PartMoments>> struct RowScales {
    DEVICE void fetch(const Arguments&, const Tile&, const Sums&) {}
    DEVICE void finish(const Arguments&, const Tile&, const Sums&) {}
    template <u32 RUN, class Values> DEVICE void apply(Values&) const {}
};

// `PartMoments` gives those of each of a row's NORM_PARTS. The norm may CENTER the rows, and adds `epsilon()` to their variance.
// If others read it too, `Statistics` takes each row's mean and scale.
template <class Sums> struct RowScales<Sums, true> {
    static constexpr u32 ROWS = Sums::OWN_ROWS, TURNS = (NORM_PARTS + Sums::SHARERS - 1) / Sums::SHARERS;
    // Rounding to 16 bits has left nothing of a variance that is this small beside the square of the mean.
    static constexpr float LEAST_VARIANCE = 0x1p-20f;

    PartMoments parts[ROWS][TURNS];
    float scales[ROWS];

    static DEVICE u32 part(u32 turn) { return turn * Sums::SHARERS + Sums::place_in_row(); }

    // It follows the PDL wait. Past the edges it loads the first row or the last part again.
    DEVICE void fetch(const Arguments& args, const Tile& tile, const Sums& sums) {
        UNROLL for (u32 row = 0; row < ROWS; row++) EACH(TURNS) {
            const Offset line = tile.first_row + (tile.has_row(args, sums.row(row)) ? sums.row(row) : 0);
            parts[row][e].locate(args, tile.batch, line, (e + 1) * Sums::SHARERS <= NORM_PARTS ? part(e) : lesser(part(e), NORM_PARTS - 1));
            parts[row][e].fetch(args);
        }
    }

    DEVICE void finish(const Arguments& args, const Tile& tile, const Sums& sums) {
        const bool is_first_in_row = tile.first_column + sums.first_column + sums.k_slice + first_k_tile(args) + Sums::place_in_row() == 0;
        UNROLL for (u32 row = 0; row < ROWS; row++) {
            float sum = 0, squares = 0;
            EACH(TURNS) {
                float pair[2];
                parts[row][e].evaluate(args, pair);
                if ((e + 1) * Sums::SHARERS <= NORM_PARTS || part(e) < NORM_PARTS) sum += pair[0], squares += pair[1];
            }
            const float mean = CENTER ? Sums::across_row(sum) * (1.0f / args.k) : 0;
            const float variance = Sums::across_row(squares) * (1.0f / args.k) - mean * mean;
            scales[row] = variance < mean * mean * LEAST_VARIANCE ? 0 : rsqrt(variance + epsilon());
            const float statistics[2] = {mean, scales[row]};
            if (is_first_in_row && tile.has_row(args, sums.row(row))) store_vector<Statistics>(args, statistics, tile.batch, tile.first_row + sums.row(row), 0u);
        }
    }

    template <u32 RUN, class Number, int COUNT> DEVICE void apply(Number (&values)[COUNT]) const { EACH(COUNT) values[e] *= scales[RUN % ROWS]; }
};
