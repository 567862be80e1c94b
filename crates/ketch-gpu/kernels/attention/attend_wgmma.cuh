// Attention's two GEMMs with `wgmma`, which spares loading fragments. `attention/attend_mma.cuh` explains the names.
//
// Queries, keys and values lie in panels of 64 elements, whose rows are swizzled as `matrix_descriptor` says.

#include "attention/fragment_rows.cuh"
#include "wgmma.cuh"

static_assert(WARP_QUERIES == 16 && WARPS_Q % 4 == 0, "a warpgroup has 64 queries");
static_assert(PADDED_KEY_SIZE % 64 == 0 && PADDED_VALUE_SIZE % 64 == 0, "keys and values are whole panels");

constexpr u32 PANEL = 64, KEY_PITCH = PADDED_KEY_SIZE, VALUE_PITCH = PADDED_VALUE_SIZE;

template <u32 LINES, u32 PITCH> DEVICE u32 chunk_position(u32 row, u32 k) { return (k / 8 * LINES + row) * PANEL + (k ^ row) % 8 * 8; }

// How far a descriptor moves to a row and an element, which are multiples of 8 and of 16.
template <u32 LINES> DEVICE u32 descriptor_step(u32 row, u32 element) { return chunk_position<LINES, PANEL>(row, element / 8) / 8; }

// A step's weights, as `wgmma` takes them.
struct Weights {
    FragmentA fragments[WARP_KEYS / 16][PLANES];

    DEVICE void narrow(const Scores& weights) { EACH(WARP_KEYS / 16) narrow_weights(fragments[e], weights, 0, e); }
};

struct Attender {
    u64 queries;
    u32 first_key;

    // The shuffles show the compiler that a warp's lanes agree.
    DEVICE Attender(const Element* all, u32 first, u32 first_key)
        : queries(matrix_descriptor((const char*)(all + shuffle_bits(first / 64, 0) * 64 * PANEL))), first_key(shuffle_bits(first_key, 0)) {}

    DEVICE u64 own_lines(const Element* step) const { return matrix_descriptor((const char*)(step + first_key * PANEL)); }

    // These two each start a group of products.
    DEVICE void start_scores(Scores& scores, const Element* keys) const {
        const u64 own_keys = own_lines(keys);
        auto& d = scores.blocks[0];
        wgmma_fence();
        // A second plane lies where further panels would.
        UNROLL for (u32 product = 0; product < PRODUCTS; product++) EACH((KEY_SIZE + 15) / 16) {
            const u64 a = queries + descriptor_step<TILE_QUERIES>(0, part_of_a(product) * KEY_PITCH + 16 * e);
            const u64 b = own_keys + descriptor_step<STEP_KEYS>(0, part_of_b(product) * KEY_PITCH + 16 * e);
            wgmma<WARP_KEYS>(Element{}, Element{}, d, a, b);
        }
        wgmma_commit();
    }

    DEVICE void start_sums(Sums& sums, const Weights& weights, const Element* values) const {
        const u64 own_values = own_lines(values);
        wgmma_fence();
        UNROLL for (u32 product = 0; product < PRODUCTS; product++)
            UNROLL for (u32 column = 0; column < PADDED_VALUE_SIZE; column += PANEL) EACH(WARP_KEYS / 16) {
                const u64 b = own_values + descriptor_step<STEP_KEYS>(16 * e, part_of_b(product) * VALUE_PITCH + column);
                wgmma<PANEL, true>(Element{}, Element{}, sums.blocks[0] + column / 8, weights.fragments[e][part_of_a(product)], b);
            }
        wgmma_commit();
    }

    DEVICE void score(Scores& scores, const Element* keys, bool) const {
        start_scores(scores, keys);
        wgmma_wait<0>(scores.blocks[0]);
    }

    DEVICE void add_values(Sums& sums, const Scores& scores, const Element* values) const {
        Weights weights;
        weights.narrow(scores);
        start_sums(sums, weights, values);
        wgmma_wait<0>(sums.blocks[0]);
    }
};
