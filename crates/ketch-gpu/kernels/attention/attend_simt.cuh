// Attention's two GEMMs in plain float32, on tiles of registers. `attention/fragment_rows.cuh` and
// `attention/attend_mma.cuh` explain the names.

#include "attention/flash_tile.cuh"
#include "simt_lanes.cuh"

constexpr u32 OWN_ROWS = WARP_QUERIES / SIMT_ROWS, ROW_PARTS = SIMT_PARTS, ROW_PART_STEP = SIMT_PART_STEP;
// Four spare elements in each row put neighbouring rows in different banks.
constexpr u32 KEY_PITCH = PADDED_KEY_SIZE + 4, VALUE_PITCH = PADDED_VALUE_SIZE + 4;

static_assert(sizeof(Element) == 4 && PLANES == 1, "operands are floats");

DEVICE u32 query_of(u32 row) { return row * SIMT_ROWS + simt_row(); }
DEVICE u32 row_part() { return simt_part(); }

template <u32 WIDTH, u32 NEIGHBOURS> struct Rows {
    static constexpr u32 RUN = NEIGHBOURS, COUNT = WIDTH / SIMT_PARTS;
    float elements[OWN_ROWS][COUNT] = {};

    DEVICE float& at(u32 row, u32 e) { return elements[row][e]; }
    static DEVICE u32 column(u32 e) { return e / RUN * RUN * SIMT_PARTS + e % RUN; }
};
// The keys that a warp loads together then lie two rows apart, and so in different banks. Four values are one load.
typedef Rows<WARP_KEYS, 2> Scores;
typedef Rows<PADDED_VALUE_SIZE, 4> Sums;

template <u32 LINES, u32 PITCH> DEVICE u32 chunk_position(u32 row, u32 k) { return row * PITCH + 8 * k; }
DEVICE void deposit_chunk(float* to, u32, const float (&values)[8], bool) { store_pack<4>(to, values); }
DEVICE void fence_shared_for_mma() {}

struct Attender {
    const float* queries;
    u32 first_key;

    DEVICE Attender(const float* all, u32 first, u32 first_key) : queries(all + (first + simt_row()) * KEY_PITCH), first_key(first_key) {}

    DEVICE void score(Scores& scores, const float* keys, bool) const {
        const float* own_keys = keys + (first_key + simt_part() * Scores::RUN) * KEY_PITCH;
        _Pragma("unroll 2") for (u32 first = 0; first < KEY_SIZE; first += 4) {
            Pack<float, 4> query[OWN_ROWS];
            EACH(OWN_ROWS) query[e].load<4>(queries + e * SIMT_ROWS * KEY_PITCH + first, true);
            UNROLL for (u32 column = 0; column < Scores::COUNT; column++) {
                Pack<float, 4> key;
                key.load<4>(own_keys + Scores::column(column) * KEY_PITCH + first, true);
                UNROLL for (u32 k = 0; k < 4; k++) EACH(OWN_ROWS) scores.at(e, column) += query[e][k] * key[k];
            }
        }
    }

    // A lane sums over all the keys, so each part of a row passes its weights round in turn.
    DEVICE void add_values(Sums& sums, const Scores& weights, const float* values) const {
        NO_UNROLL for (u32 part = 0; part < SIMT_PARTS; part++) UNROLL for (u32 key = 0; key < Scores::COUNT; key++) {
            const float* line = values + (first_key + part * Scores::RUN + Scores::column(key)) * VALUE_PITCH + simt_part() * Sums::RUN;
            float weight[OWN_ROWS];
            EACH(OWN_ROWS) weight[e] = float_of(shuffle_bits(bits_of(weights.elements[e][key]), simt_lane(part)));
            UNROLL for (u32 first = 0; first < Sums::COUNT; first += 4) {
                Pack<float, 4> value;
                value.load<4>(line + Sums::column(first), true);
                UNROLL for (u32 row = 0; row < OWN_ROWS; row++) EACH(4) sums.at(row, first + e) += weight[row] * value[e];
            }
        }
    }
};
