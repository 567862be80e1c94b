// Attention's two GEMMs with `mma`.

#include "attention/fragment_rows.cuh"

// Eight spare elements in each row put neighbouring rows in different banks.
constexpr u32 KEY_PITCH = PADDED_KEY_SIZE + 8, VALUE_PITCH = PADDED_VALUE_SIZE + 8;
// Queries stay in registers, unless their fragments are so large that it is better to load them in every step.
constexpr bool HOLDS_QUERIES = PLANES * sizeof(FragmentA) <= 16;

// Where a row's eight elements from chunk k on lie, among LINES rows.
template <u32 LINES, u32 PITCH> DEVICE u32 chunk_position(u32 row, u32 k) { return row * PITCH + 8 * k; }

// A barrier is all that fragments need.
DEVICE void fence_shared_for_mma() {}

// The addresses of a fragment, from a row and an element on.
template <u32 PITCH> DEVICE auto lines(const Element* rows, u32 first_row, u32 first) {
    return [=](u32 line, u32 chunk) { return rows + (first_row + line) * PITCH + first + 8 * chunk; };
}

// Adds the products of each fragment of A with the one for columns 16 j on. `corrections` may be `rows` itself.
template <u32 WIDTH>
DEVICE void add_products(Rows<WIDTH>& rows, Rows<WIDTH>& corrections, u32 j, const FragmentA (&a)[BLOCKS_DOWN][PLANES], const FragmentB (&b)[PLANES]) {
    UNROLL for (u32 product = 0; product < PRODUCTS; product++) EACH(BLOCKS_DOWN) {
        LaneAccumulators<float>* blocks = (product == 0 ? rows : corrections).blocks[e] + 2 * j;
        multiply_fragments(Element{}, Element{}, blocks[0], blocks[1], a[e][part_of_a(product)], b[part_of_b(product)]);
    }
}

// A warp's queries, from `first` on among the block's, and its keys, from `first_key` on in each step.
struct Attender {
    const Element* queries;
    u32 first, first_key;
    FragmentA held[PADDED_KEY_SIZE / 16][BLOCKS_DOWN][PLANES];

    DEVICE Attender(const Element* queries, u32 first, u32 first_key) : queries(queries), first(first), first_key(first_key) {}

    DEVICE void load_queries(u32 k, u32 i) { EACH(PLANES) load_fragment(held[k][i][e], lines<KEY_PITCH>(queries, e * TILE_QUERIES + first + 16 * i, 16 * k)); }

    DEVICE void score(Scores& scores, const Element* keys, bool is_first_step) {
        if (HOLDS_QUERIES && is_first_step) UNROLL for (u32 i = 0; i < BLOCKS_DOWN; i++) EACH(PADDED_KEY_SIZE / 16) load_queries(e, i);
        Scores corrections;
        UNROLL for (u32 k = 0; k < PADDED_KEY_SIZE / 16; k++) {
            if (!HOLDS_QUERIES) EACH(BLOCKS_DOWN) load_queries(k, e);
            UNROLL for (u32 j = 0; j < WARP_KEYS / 16; j++) {
                FragmentB b[PLANES];
                EACH(PLANES) load_fragment(b[e], lines<KEY_PITCH>(keys + first_key * KEY_PITCH, e * STEP_KEYS + 16 * j, 16 * k));
                add_products(scores, CORRECTS_SCORES_APART ? corrections : scores, j, held[k], b);
            }
        }
        if constexpr (CORRECTS_SCORES_APART)
            UNROLL for (u32 row = 0; row < OWN_ROWS; row++) EACH(Scores::COUNT) correct(scores.at(row, e), corrections.at(row, e));
    }

    DEVICE void add_values(Sums& sums, const Scores& weights, const Element* values) const {
        UNROLL for (u32 k = 0; k < WARP_KEYS / 16; k++) {
            FragmentA a[BLOCKS_DOWN][PLANES];
            EACH(BLOCKS_DOWN) narrow_weights(a[e], weights, e, k);
            UNROLL for (u32 j = 0; j < PADDED_VALUE_SIZE / 16; j++) {
                FragmentB b[PLANES];
                EACH(PLANES) load_fragment_transposed(b[e], lines<VALUE_PITCH>(values + first_key * VALUE_PITCH, e * STEP_KEYS + 16 * k, 16 * j));
                add_products(sums, sums, j, a, b);
            }
        }
    }
};
