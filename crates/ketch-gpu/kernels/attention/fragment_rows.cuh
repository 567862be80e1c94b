// How tensor cores share a warp's scores and results among its lanes. `attention/attend_simt.cuh` defines these names too.

#include "attention/flash_tile.cuh"
#include "split.cuh"

constexpr u32 BLOCKS_DOWN = WARP_QUERIES / 16, OWN_ROWS = BLOCKS_DOWN * LANE_ROWS;
// The lanes that share a row, and how far apart they lie.
constexpr u32 ROW_PARTS = ROW_LANES, ROW_PART_STEP = ROW_LANE_STEP;
// Split float32 has a plane of shared memory for each of an operand's parts.
constexpr u32 PRODUCTS = PLANES == 2 ? SPLIT_PRODUCTS : 1;
// As `split.cuh` describes. Products with values cannot overflow, since no weight is above one.
constexpr bool CORRECTS_SCORES_APART = PLANES == 2 && PRODUCTS_OVERFLOW;

static_assert(IS_HALF<Element> && (PLANES == 1 || PLANES == 2), "tensor cores take 16-bit floats");

// Which of its warp's queries a lane's row is, and which part of that it has.
DEVICE u32 query_of(u32 row) { return 16 / LANE_ROWS * row + lane_row(); }
DEVICE u32 row_part() { return lane_part(); }

// A lane's share of a warp's queries by WIDTH numbers: OWN_ROWS rows, with COUNT elements in each, in runs of RUN neighbours.
template <u32 WIDTH> struct Rows {
    static constexpr u32 RUN = LANE_COLUMNS, COUNT = WIDTH / 8 * RUN;
    LaneAccumulators<float> blocks[BLOCKS_DOWN][WIDTH / 8] = {};

    DEVICE float& at(u32 row, u32 e) { return blocks[row / LANE_ROWS][e / RUN][row % LANE_ROWS * RUN + e % RUN]; }
    // How far an element lies past the lane's first.
    static DEVICE u32 column(u32 e) { return e / RUN * 8 + e % RUN; }
};
typedef Rows<WARP_KEYS> Scores;
typedef Rows<PADDED_VALUE_SIZE> Sums;

// A fragment for each plane, of the weights of keys 16 k on, in one block of 16 queries.
DEVICE void narrow_weights(FragmentA (&to)[PLANES], const Scores& weights, u32 block, u32 k) {
    narrow_fragment(Element{}, to[HIGH], weights.blocks[block][2 * k], weights.blocks[block][2 * k + 1]);
    if constexpr (PLANES == 2) {
        LaneAccumulators<float> rest[2];
        UNROLL for (u32 half = 0; half < 2; half++) EACH(LANE_ROWS * LANE_COLUMNS) {
            const float weight = weights.blocks[block][2 * k + half][e];
            rest[half][e] = weight - widen(narrow_bf16(weight));
        }
        narrow_fragment(Element{}, to[PLANES - 1], rest[0], rest[1]);
    }
}

// Puts eight floats at `to` in each of the planes, which lie `apart`.
DEVICE void deposit_chunk(Element* to, u32 apart, const float (&values)[8], bool is_for_scores) {
    Pack<Element, 8> high, low;
    EACH(4) split_pair(high.words[e], low.words[e], values[2 * e], values[2 * e + 1], is_for_scores && CORRECTS_SCORES_APART);
    high.store<8>(to), low.store<8>(to + apart);
}
