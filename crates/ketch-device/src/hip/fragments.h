// A wave's matrix products on AMD GPUs. `cuda/fragments.cuh` says what each name means.
// The simulator compiles this same text, over its models of the builtins.

#define AMD_MFMA (GFX == 0x908 || GFX == 0x90a || (GFX >= 0x940 && GFX < 0x1000))
#define AMD_WMMA (GFX >= 0x1100)
#define AMD_DOT (GFX == 0x906 || GFX == 0x1011 || GFX == 0x1012 || GFX >= 0x1030)
#define AMD_MAD_MIX (GFX == 0x900 || GFX == 0x902 || GFX == 0x909 || GFX == 0x90c)

constexpr bool PRODUCTS_OVERFLOW = true;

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

// Where the instructions take only signed bytes. An unsigned one is itself with the top bit flipped, less -128.
// `multiply(a, b, sums)` is the instruction. The product with -128 is the same for many, and so is made once.
template <class A, class B, class Word, class Sums, class Multiply> DEVICE Sums with_signs(Word a, Word b, Sums sums, Multiply multiply) {
    constexpr Word LEAST = (Word)0x8080808080808080;
    if constexpr ((A)-1 > 0) return with_signs<i8, B>(a ^ LEAST, b, sums, multiply) - with_signs<i8, B>(LEAST, b, Sums{}, multiply);
    else if constexpr ((B)-1 > 0) return multiply(a, b ^ LEAST, sums) - multiply(a, LEAST, Sums{});
    else return multiply(a, b, sums);
}

DEVICE u32 pair(f16, float low, float high) { return narrow_pair_f16(low, high); }
DEVICE u32 pair(bf16, float low, float high) { return narrow_pair_bf16(low, high); }

}  // namespace amd

#if AMD_MFMA || AMD_WMMA

// The instructions give each lane one column of their result. So they are asked for the transposed product, with the
// right fragment as their first operand, and each lane has one of Ketch's rows.

#define UNROLL_FRAGMENTS UNROLL
constexpr u32 ROW_LANES = LANES / 16, ROW_LANE_STEP = 16, LANE_ROWS = 1, LANE_COLUMNS = 8 / ROW_LANES;
DEVICE u32 lane_row() { return thread_index() % 16; }
DEVICE u32 lane_part() { return thread_index() % LANES / 16; }
template <class Sum> using LaneAccumulators = Sum[LANE_COLUMNS];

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

typedef Vector<float, SUMS> Floats;
typedef Vector<i32, SUMS> Integers;
template <class T> DEVICE auto as(const Fragment& fragment) {
    return __builtin_bit_cast(Vector<T, sizeof(Fragment) / sizeof(T)>, fragment);
}

#if AMD_MFMA
DEVICE Floats multiply(f16, f16, const Fragment& a, const Fragment& b, Floats c) {
    return __builtin_amdgcn_mfma_f32_16x16x16f16(as<MatrixHalf>(a), as<MatrixHalf>(b), c, 0, 0, 0);
}
#if GFX != 0x908
DEVICE Floats multiply(bf16, bf16, const Fragment& a, const Fragment& b, Floats c) {
    return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(as<i16>(a), as<i16>(b), c, 0, 0, 0);
}
#endif
#if GFX >= 0x940
DEVICE Floats multiply(e4m3, e4m3, const Fragment& a, const Fragment& b, Floats c) {
    return __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(__builtin_bit_cast(i64, a), __builtin_bit_cast(i64, b), c, 0, 0, 0);
}
#endif
template <class A, class B> DEVICE Integers multiply(A, B, const Fragment& a, const Fragment& b, Integers c) {
    return with_signs<A, B>(__builtin_bit_cast(i64, a), __builtin_bit_cast(i64, b), c, [](i64 a, i64 b, Integers c) -> Integers {
#if GFX >= 0x940
        return __builtin_amdgcn_mfma_i32_16x16x32_i8(a, b, c, 0, 0, 0);
#else
        c = __builtin_amdgcn_mfma_i32_16x16x16i8((i32)a, (i32)b, c, 0, 0, 0);
        return __builtin_amdgcn_mfma_i32_16x16x16i8(i32(a >> 32), i32(b >> 32), c, 0, 0, 0);
#endif
    });
}
#else
// The builtins of gfx11 and gfx12 differ only in their names and widths.
#if GFX < 0x1200
#define AMD_WMMA_16X16X16(sums, operands) __builtin_amdgcn_wmma_##sums##_16x16x16_##operands##_w32
#else
#define AMD_WMMA_16X16X16(sums, operands) __builtin_amdgcn_wmma_##sums##_16x16x16_##operands##_w32_gfx12
#endif
DEVICE Floats multiply(f16, f16, const Fragment& a, const Fragment& b, Floats c) {
    return AMD_WMMA_16X16X16(f32, f16)(as<MatrixHalf>(a), as<MatrixHalf>(b), c);
}
DEVICE Floats multiply(bf16, bf16, const Fragment& a, const Fragment& b, Floats c) {
    return AMD_WMMA_16X16X16(f32, bf16)(as<i16>(a), as<i16>(b), c);
}
// An instruction takes 16 bytes of depth, and so half of a fragment.
DEVICE Vector<i32, WORDS / 2> half_of(const Fragment& fragment, u32 half) {
    Vector<i32, WORDS / 2> words;
    UNROLL for (u32 i = 0; i < WORDS / 2; i++) words[i] = fragment.words[half * WORDS / 2 + i];
    return words;
}
template <class A, class B> DEVICE Integers multiply(A, B, const Fragment& a, const Fragment& b, Integers c) {
    UNROLL for (u32 half = 0; half < 2; half++) c = AMD_WMMA_16X16X16(i32, iu8)((A)-1 < 0, half_of(a, half), (B)-1 < 0, half_of(b, half), c, false);
    return c;
}
#if GFX >= 0x1200
DEVICE Floats multiply(e4m3, e4m3, const Fragment& a, const Fragment& b, Floats c) {
    UNROLL for (u32 half = 0; half < 2; half++) c = AMD_WMMA_16X16X16(f32, fp8_fp8)(half_of(a, half), half_of(b, half), c);
    return c;
}
#endif
#endif

}  // namespace amd

struct FragmentA : amd::Fragment {};
struct FragmentB : amd::Fragment {};

template <class At> DEVICE void load_fragment(FragmentA& to, At at) { amd::load(to, at, lane_row()); }
template <class At> DEVICE void load_fragment(FragmentB& to, At at) { amd::load(to, at, amd::supplied_column()); }

// The depth is ordered as a lane's sums are, which spares moving the sums.
template <class At> DEVICE void load_fragment_transposed(FragmentB& to, At at) {
    const u32 column = amd::supplied_column();
    const auto element = [&](u32 i) -> u32 {
        const u32 depth = amd::column(amd::REPEATS ? i / amd::SUMS : lane_part(), i % amd::SUMS);
        return ((const u16*)at(depth, column / 8))[column % 8];
    };
    UNROLL for (u32 i = 0; i < amd::WORDS; i++) to.words[i] = element(2 * i) | element(2 * i + 1) << 16;
}
template <class T> DEVICE void narrow_fragment(T, FragmentA& to, const LaneAccumulators<float>& low, const LaneAccumulators<float>& high) {
    UNROLL for (u32 i = 0; i < amd::SUMS / 2; i++) {
        const float* from = (2 * i < LANE_COLUMNS ? low : high) + 2 * i % LANE_COLUMNS;
        const u32 own = to.words[i] = amd::pair(T{}, from[0], from[1]);
        if (!amd::REPEATS) continue;
        const u32 other = shuffle_xor_bits(own, 16);
        to.words[i] = lane_part() ? other : own;
        to.words[amd::WORDS / 2 + i] = lane_part() ? own : other;
    }
}

template <class A, class B, class Sum>
DEVICE void multiply_fragments(A, B, LaneAccumulators<Sum>& low, LaneAccumulators<Sum>& high, const FragmentA& left, const FragmentB& right) {
    amd::Vector<Sum, amd::SUMS> sums;
    UNROLL for (u32 i = 0; i < LANE_COLUMNS; i++) sums[i] = low[i], sums[LANE_COLUMNS + i] = high[i];
    sums = amd::multiply(B{}, A{}, right, left, sums);
#ifdef __AMDGCN__
    // Left to itself, the compiler puts products off and holds their fragments, and it spills the larger ones.
    if constexpr (amd::REPEATS) asm volatile("" : "+v"(sums));
#endif
    UNROLL for (u32 i = 0; i < LANE_COLUMNS; i++) low[i] = sums[i], high[i] = sums[LANE_COLUMNS + i];
}

#else

// With no matrix instruction, each lane holds its own rows and columns whole, packed in words.

#define UNROLL_FRAGMENTS NO_UNROLL
constexpr u32 ROW_LANES = 4, ROW_LANE_STEP = 1, LANE_ROWS = 64 / LANES, LANE_COLUMNS = 2;
DEVICE u32 lane_row() { return thread_index() % LANES / 4; }
DEVICE u32 lane_part() { return thread_index() % 4; }
template <class Sum> using LaneAccumulators = Sum[LANE_ROWS * LANE_COLUMNS];

namespace amd {

// Adds the products of two words' elements.
template <class T> DEVICE float dot(T, T, u32 a, u32 b, float sum) {
    return sum + widen(T{(u16)a}) * widen(T{(u16)b}) + widen(T{u16(a >> 16)}) * widen(T{u16(b >> 16)});
}
template <class A, class B> DEVICE i32 dot(A, B, u32 a, u32 b, i32 sum) {
#if AMD_DOT
    if constexpr ((A)-1 > 0 && (B)-1 > 0) return __builtin_amdgcn_udot4(a, b, sum, false);
    else return with_signs<A, B>(a, b, (u32)sum, [](u32 a, u32 b, u32 c) -> u32 { return __builtin_amdgcn_sdot4(a, b, c, false); });
#else
    UNROLL for (u32 bit = 0; bit < 32; bit += 8) sum = (u32)sum + A(a >> bit) * B(b >> bit);
    return sum;
#endif
}
#if AMD_DOT
DEVICE float dot(f16, f16, u32 a, u32 b, float sum) {
    typedef Vector<MatrixHalf, 2> Pair;
    return __builtin_amdgcn_fdot2(__builtin_bit_cast(Pair, a), __builtin_bit_cast(Pair, b), sum, false);
}
#elif AMD_MAD_MIX && defined(__AMDGCN__)
// This reads halves where they lie. The compiler shuns it, as it flushes subnormal floats, but no product of halves is one.
DEVICE float dot(f16, f16, u32 a, u32 b, float sum) {
    asm("v_mad_mix_f32 %0, %1, %2, %0 op_sel_hi:[1,1,0]" : "+v"(sum) : "v"(a), "v"(b));
    asm("v_mad_mix_f32 %0, %1, %2, %0 op_sel:[1,1,0] op_sel_hi:[1,1,0]" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#endif

}  // namespace amd

struct FragmentA { u32 rows[LANE_ROWS][8]; };
struct FragmentB { u32 columns[4][8]; };

template <class At> DEVICE void load_fragment(FragmentA& to, At at) {
    UNROLL for (u32 i = 0; i < LANE_ROWS; i++) amd::load_line(to.rows[i], at, 8 * i + lane_row());
}
template <class At> DEVICE void load_fragment(FragmentB& to, At at) {
    UNROLL for (u32 j = 0; j < 4; j++) amd::load_line(to.columns[j], at, j / 2 * 8 + lane_part() * 2 + j % 2);
}

template <class At> DEVICE void load_fragment_transposed(FragmentB& to, At at) {
    UNROLL for (u32 half = 0; half < 2; half++) UNROLL for (u32 k = 0; k < 8; k++) {
        const u32 even = ((const u32*)at(2 * k, half))[lane_part()], odd = ((const u32*)at(2 * k + 1, half))[lane_part()];
        to.columns[2 * half][k] = (even & 0xffff) | odd << 16;
        to.columns[2 * half + 1][k] = even >> 16 | (odd & 0xffff0000);
    }
}
template <class T> DEVICE void narrow_fragment(T, FragmentA& to, const LaneAccumulators<float>& low, const LaneAccumulators<float>& high) {
    UNROLL for (u32 i = 0; i < LANE_ROWS; i++) UNROLL for (u32 k = 0; k < 8; k++) {
        const float* from = (k < 4 ? low : high) + 2 * i;
        to.rows[i][k] = shuffle_bits(amd::pair(T{}, from[0], from[1]), 4 * lane_row() + k % 4);
    }
}

template <class A, class B, class Sum>
DEVICE void multiply_fragments(A, B, LaneAccumulators<Sum>& low, LaneAccumulators<Sum>& high, const FragmentA& left, const FragmentB& right) {
    UNROLL for (u32 k = 0; k < 8; k++) UNROLL for (u32 i = 0; i < LANE_ROWS; i++) UNROLL for (u32 j = 0; j < 4; j++) {
        Sum* sums = j < 2 ? low : high;
        sums[2 * i + j % 2] = amd::dot(A{}, B{}, left.rows[i][k], right.columns[j][k], sums[2 * i + j % 2]);
    }
#ifdef __AMDGCN__
    // Left to itself, the compiler puts the arithmetic off and loads ever more fragments, until it spills them.
    UNROLL for (u32 i = 0; i < 2 * LANE_ROWS; i++) asm volatile("" : "+v"(low[i]), "+v"(high[i])::"memory");
#endif
}

#endif
