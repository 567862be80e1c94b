// Reads an operand's fragments from a K tile into registers, and there transforms them if they are raw.
//
// `Transform` is fused code that makes the Elements of one of a fragment's words. What else it reads, such as a norm's
// scales, it loads from global memory a K tile ahead.

#include "gemm/accumulators.cuh"

// The fragments along K that a warp takes of each K tile, and how many of those it needs together: floats go in pairs.
constexpr u32 K_TURNS = FRAGMENTS_IN_K_TILE / WARPS_K, STEP_TURNS = sizeof(A::Element) == 4 ? 2 : 1;
static_assert(FRAGMENTS_IN_K_TILE % (WARPS_K * STEP_TURNS) == 0, "the slices share a K tile evenly");

// A warp's COUNT fragments of one operand, from `first_row` of the K tile on, in each of its turns along K.
template <class Side, class Fragment, u32 COUNT> struct FragmentReader {
    typedef typename Side::Element Element;
    typedef typename Side::Storage Storage;
    static constexpr u32 WORDS = sizeof(Fragment) / 4, WORD_K = 4 / sizeof(Element), FRAGMENT_K = TILE_K / FRAGMENTS_IN_K_TILE;
    static_assert(WORD_K % Side::REPEATS == 0, "no raw element serves two words");

    u32 first_row, k_slice;
    typename Side::Transform transforms[Side::TRANSFORMS ? K_TURNS : 1][COUNT][WORDS];
    Peaks<1> peaks;

    DEVICE FragmentReader(u32 first_row, u32 k_slice) : first_row(first_row), k_slice(k_slice) {}

    // Starts the loads that a turn's transforms need.
    DEVICE void prepare(const Position& at, u32 turn) {
        if constexpr (Side::TRANSFORMS) {
            // Past the edges it loads for the first line or word, or the last K tile, which spares a branch.
            const Offset k_tile = lesser<Offset>(at.k_tile, at.args.k_tiles - 1);
            UNROLL for (u32 i = 0; i < COUNT; i++) EACH(WORDS) {
                const u32 row = row_of(i, e);
                const Offset k = k_tile * TILE_K + k_of(turn, e), line = Side::has_line(at.args, at.tile, row) ? Side::line(at.tile, row) : 0;
                transforms[turn][i][e].locate(at.args, at.tile.batch, line, at.args.k % TILE_K == 0 || k < at.args.k ? k / WORD_K : 0);
                transforms[turn][i][e].fetch(at.args);
            }
        }
    }

    // Gives fragment `i` of a turn that has been prepared.
    DEVICE void read(Fragment& to, const Position& at, const char* k_tile, u32 turn, u32 i) {
        const char* rows = k_tile + Side::OFFSET;
        if constexpr (Side::ROW_CHUNKS == 8 && Side::REPEATS == 1) {
            const u32 first_chunk = fragment_of(turn) * 2;
            load_fragment(to, [=, first = first_row + 16 * i](u32 line, u32 chunk) { return rows + Side::position(first + line, first_chunk + chunk); });
        }
        if constexpr (Side::TRANSFORMS) EACH(WORDS) {
            typename Side::Number values[WORD_K];
            transforms[turn][i][e].transform(at.args, raw_word(to.words[e], rows, row_of(i, e), k_of(turn, e)), values, peaks);
            // The zeros past K may have become anything, and NaN times the other operand's zero is NaN.
            to.words[e] = has_k(at.args, at.k_tile * TILE_K + k_of(turn, e)) ? narrow_word(values) : 0;
        }
    }

    DEVICE u32 fragment_of(u32 turn) const { return (turn / STEP_TURNS * WARPS_K + k_slice) * STEP_TURNS + turn % STEP_TURNS; }

    // Where a word of this lane's fragment comes from, within the K tile.
    DEVICE u32 row_of(u32 i, u32 word) const { return first_row + 16 * i + fragment_line(Fragment{}, word); }
    DEVICE u32 k_of(u32 turn, u32 word) const { return fragment_of(turn) * FRAGMENT_K + fragment_word(Fragment{}, word) * WORD_K; }

    // Storage that is as wide as the Element has been loaded as a fragment already.
    static DEVICE auto raw_word(u32 loaded, const char* rows, u32 row, u32 k) {
        constexpr u32 RAW = WORD_K / Side::REPEATS;
        Pack<Storage, RAW> raw;
        if constexpr (sizeof(raw) == 4 && Side::REPEATS == 1) raw = reinterpret<Pack<Storage, RAW>>(loaded);
        else raw.template load<RAW>((const Storage*)(rows + Side::position(row, k / Side::CHUNK_K)) + k % Side::CHUNK_K / Side::REPEATS, true);
        return raw;
    }

    static DEVICE u32 narrow_word(const typename Side::Number (&values)[WORD_K]) {
        u32 word = 0;
        if constexpr (IS_HALF<Element>) word = narrow_pair(Element{}, values[0], values[1]);
        else if constexpr (WORD_K == 1) word = bits_of(values[0]);
        else EACH(WORD_K) word |= (u32)(u8)values[e] << 8 * e;
        return word;
    }
};
