// Blocks of 16 x 16 x 16 on AMD GPUs, with the names and meanings of `ketch-gpu/kernels/fragments.cuh`.
// The simulator compiles this same text, over its models of the builtins.

#define AMD_MFMA (GFX == 0x908 || GFX == 0x90a || (GFX >= 0x940 && GFX < 0x1000))
#define AMD_WMMA (GFX >= 0x1100)
#define AMD_DOT (GFX == 0x906 || GFX == 0x1011 || GFX == 0x1012 || GFX >= 0x1030)

namespace amd {

template <class T, u32 COUNT> struct VectorOf { typedef T Type __attribute__((vector_size(COUNT * sizeof(T)))); };
template <class T, u32 COUNT> using Vector = typename VectorOf<T, COUNT>::Type;

template <u32 COUNT> DEVICE void load_words(u32* to, const void* from) {
    const Vector<u32, COUNT> words = *(const Vector<u32, COUNT>*)from;
    UNROLL for (u32 i = 0; i < COUNT; i++) to[i] = words[i];
}

template <class At> DEVICE void load_line(u32* to, At at, u32 line) {
    load_words<4>(to, at(line, 0));
    load_words<4>(to + 4, at(line, 1));
}

DEVICE u32 pair(f16, float low, float high) { return narrow_pair_f16(low, high); }
DEVICE u32 pair(bf16, float low, float high) { return narrow_pair_bf16(low, high); }

}  // namespace amd

#if AMD_MFMA || AMD_WMMA

// The instructions give each lane one column of their result. So they are asked for the transposed product, with the
// right fragment as their first operand, and each lane has one of Ketch's rows.

constexpr u32 ROW_LANES = LANES / 16, ROW_LANE_STEP = 16, LANE_ROWS = 1, LANE_COLUMNS = 8 / ROW_LANES;
DEVICE u32 lane_row() { return thread_index() % 16; }
DEVICE u32 lane_part() { return thread_index() % LANES / 16; }

namespace amd {

// On gfx11, the two lanes of a row each hold all of its depth.
constexpr bool REPEATS = GFX >= 0x1100 && GFX < 0x1200;
constexpr u32 SUMS = 2 * LANE_COLUMNS, WORDS = REPEATS ? 8 : SUMS / 2;
struct Fragment { u32 words[WORDS]; };

// The column of a lane's sum.
DEVICE u32 column(u32 part, u32 sum) { return sum / LANE_COLUMNS * 8 + part * LANE_COLUMNS + sum % LANE_COLUMNS; }

// The column that this lane supplies, for the sums to come out in that order.
DEVICE u32 supplied_column() {
    return REPEATS ? column(lane_row() % 2, lane_row() / 2) : column(lane_row() / SUMS, lane_row() % SUMS);
}

template <class At> DEVICE void load(Fragment& to, At at, u32 line) {
    const u32 first = lane_part() * SUMS;
    if constexpr (REPEATS) load_line(to.words, at, line);
    else load_words<WORDS>(to.words, (const u16*)at(line, first / 8) + first % 8);
}

typedef Vector<float, SUMS> Sums;
template <class T> DEVICE Vector<T, 2 * WORDS> as(const Fragment& fragment) {
    return __builtin_bit_cast(Vector<T, 2 * WORDS>, fragment);
}

#if AMD_MFMA
DEVICE Sums multiply(f16, const Fragment& a, const Fragment& b, Sums c) {
    return __builtin_amdgcn_mfma_f32_16x16x16f16(as<MatrixHalf>(a), as<MatrixHalf>(b), c, 0, 0, 0);
}
#if GFX != 0x908
DEVICE Sums multiply(bf16, const Fragment& a, const Fragment& b, Sums c) {
    return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(as<i16>(a), as<i16>(b), c, 0, 0, 0);
}
#endif
#elif GFX < 0x1200
DEVICE Sums multiply(f16, const Fragment& a, const Fragment& b, Sums c) {
    return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(as<MatrixHalf>(a), as<MatrixHalf>(b), c);
}
DEVICE Sums multiply(bf16, const Fragment& a, const Fragment& b, Sums c) {
    return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(as<i16>(a), as<i16>(b), c);
}
#else
DEVICE Sums multiply(f16, const Fragment& a, const Fragment& b, Sums c) {
    return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(as<MatrixHalf>(a), as<MatrixHalf>(b), c);
}
DEVICE Sums multiply(bf16, const Fragment& a, const Fragment& b, Sums c) {
    return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(as<i16>(a), as<i16>(b), c);
}
#endif

}  // namespace amd

struct LeftFragment : amd::Fragment {};
struct RightFragment : amd::Fragment {};
typedef float LaneSums[LANE_COLUMNS];

template <class At> DEVICE void load_fragment(LeftFragment& to, At at) { amd::load(to, at, lane_row()); }
template <class At> DEVICE void load_fragment(RightFragment& to, At at) { amd::load(to, at, amd::supplied_column()); }

// These two order the depth as a lane's sums are ordered, which spares moving the sums.
template <class At> DEVICE void load_fragment_transposed(RightFragment& to, At at) {
    const u32 column = amd::supplied_column();
    const auto element = [&](u32 i) -> u32 {
        const u32 depth = amd::column(amd::REPEATS ? i / amd::SUMS : lane_part(), i % amd::SUMS);
        return ((const u16*)at(depth, column / 8))[column % 8];
    };
    UNROLL for (u32 i = 0; i < amd::WORDS; i++) to.words[i] = element(2 * i) | element(2 * i + 1) << 16;
}
template <class T> DEVICE void narrow_fragment(T, LeftFragment& to, const LaneSums& low, const LaneSums& high) {
    UNROLL for (u32 i = 0; i < amd::SUMS / 2; i++) {
        const float* from = (2 * i < LANE_COLUMNS ? low : high) + 2 * i % LANE_COLUMNS;
        const u32 own = to.words[i] = amd::pair(T{}, from[0], from[1]);
        if (!amd::REPEATS) continue;
        const u32 other = shuffle_xor_bits(own, 16);
        to.words[i] = lane_part() ? other : own;
        to.words[amd::WORDS / 2 + i] = lane_part() ? own : other;
    }
}

template <class T>
DEVICE void multiply_fragments(T, LaneSums& low, LaneSums& high, const LeftFragment& left, const RightFragment& right) {
    amd::Sums sums;
    UNROLL for (u32 i = 0; i < LANE_COLUMNS; i++) sums[i] = low[i], sums[LANE_COLUMNS + i] = high[i];
    sums = amd::multiply(T{}, right, left, sums);
    UNROLL for (u32 i = 0; i < LANE_COLUMNS; i++) low[i] = sums[i], high[i] = sums[LANE_COLUMNS + i];
}

#else

// With no matrix instruction, each lane holds its own rows and columns whole, as packed pairs.

constexpr u32 ROW_LANES = 4, ROW_LANE_STEP = 1, LANE_ROWS = 64 / LANES, LANE_COLUMNS = 2;
DEVICE u32 lane_row() { return thread_index() % LANES / 4; }
DEVICE u32 lane_part() { return thread_index() % 4; }

namespace amd {

template <class T> DEVICE float dot(T, u32 a, u32 b, float sum) {
    return sum + widen(T{(u16)a}) * widen(T{(u16)b}) + widen(T{u16(a >> 16)}) * widen(T{u16(b >> 16)});
}
#if AMD_DOT
DEVICE float dot(f16, u32 a, u32 b, float sum) {
    typedef Vector<MatrixHalf, 2> Pair;
    return __builtin_amdgcn_fdot2(__builtin_bit_cast(Pair, a), __builtin_bit_cast(Pair, b), sum, false);
}
#endif

}  // namespace amd

struct LeftFragment { u32 rows[LANE_ROWS][8]; };
struct RightFragment { u32 columns[4][8]; };
typedef float LaneSums[2 * LANE_ROWS];

template <class At> DEVICE void load_fragment(LeftFragment& to, At at) {
    UNROLL for (u32 i = 0; i < LANE_ROWS; i++) amd::load_line(to.rows[i], at, 8 * i + lane_row());
}
template <class At> DEVICE void load_fragment(RightFragment& to, At at) {
    UNROLL for (u32 j = 0; j < 4; j++) amd::load_line(to.columns[j], at, j / 2 * 8 + lane_part() * 2 + j % 2);
}

template <class At> DEVICE void load_fragment_transposed(RightFragment& to, At at) {
    UNROLL for (u32 half = 0; half < 2; half++) UNROLL for (u32 k = 0; k < 8; k++) {
        const u32 even = ((const u32*)at(2 * k, half))[lane_part()], odd = ((const u32*)at(2 * k + 1, half))[lane_part()];
        to.columns[2 * half][k] = (even & 0xffff) | odd << 16;
        to.columns[2 * half + 1][k] = even >> 16 | (odd & 0xffff0000);
    }
}
template <class T> DEVICE void narrow_fragment(T, LeftFragment& to, const LaneSums& low, const LaneSums& high) {
    UNROLL for (u32 i = 0; i < LANE_ROWS; i++) UNROLL for (u32 k = 0; k < 8; k++) {
        const float* from = (k < 4 ? low : high) + 2 * i;
        to.rows[i][k] = shuffle_bits(amd::pair(T{}, from[0], from[1]), 4 * lane_row() + k % 4);
    }
}

template <class T>
DEVICE void multiply_fragments(T, LaneSums& low, LaneSums& high, const LeftFragment& left, const RightFragment& right) {
    UNROLL for (u32 k = 0; k < 8; k++) UNROLL for (u32 i = 0; i < LANE_ROWS; i++) UNROLL for (u32 j = 0; j < 4; j++) {
        float* sums = j < 2 ? low : high;
        sums[2 * i + j % 2] = amd::dot(T{}, left.rows[i][k], right.columns[j][k], sums[2 * i + j % 2]);
    }
}

#endif
