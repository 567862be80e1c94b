// What fused code and every kernel use: vectors in memory, and the elementwise primitives.
//
// Every kernel starts with THREADS, SHARED_BYTES, and `Offset`, which is u32, or u64 for very large tensors. It then
// includes "config": its configuration, whose struct in `src/codegen` has the same names. `src/emit/config.rs` has the rules.

struct Arguments;

#define EACH(count) UNROLL for (u32 e = 0; e < (count); e++)
#define MINUS_INFINITY float_of(0xff800000)

template <bool FIRST, class A, class B> struct Choice { typedef A Type; };
template <class A, class B> struct Choice<false, A, B> { typedef B Type; };
template <u32 N> constexpr bool IS_POWER_OF_TWO = N > 0 && (N & (N - 1)) == 0;
template <class T> constexpr bool IS_FLOAT = (T)0.5f != 0;
template <class T> constexpr bool IS_HALF = false;
template <> constexpr bool IS_HALF<f16> = true;
template <> constexpr bool IS_HALF<bf16> = true;

// From the type in memory to the type in registers, and back.

template <class T> DEVICE T widen(T value) { return value; }
template <class T, class Wide> DEVICE T narrow(Wide value) { return value; }
template <> DEVICE f16 narrow<f16, float>(float value) { return narrow_f16(value); }
template <> DEVICE bf16 narrow<bf16, float>(float value) { return narrow_bf16(value); }
DEVICE u32 narrow_pair(f16, float low, float high) { return narrow_pair_f16(low, high); }
DEVICE u32 narrow_pair(bf16, float low, float high) { return narrow_pair_bf16(low, high); }

template <class To, class From> DEVICE To reinterpret(From value) {
    union { From from; To to; } both = {value};
    return both.to;
}

// COUNT neighbouring elements, as they lie in memory. Halves and bytes stay together in words until they are used, so that
// they take few registers and nothing waits for a load too soon.
template <class T, int COUNT> struct Pack {
    static constexpr bool JOINS_BYTES = sizeof(T) == 1 && COUNT % 4 == 0;
    typedef typename Choice<IS_HALF<T> || JOINS_BYTES, u32, T>::Type Word;
    static constexpr int WORDS = COUNT * sizeof(T) / sizeof(Word);
    Word words[WORDS];

    // The most that one instruction can move, at an address that is a multiple of ALIGNMENT elements.
    template <int ALIGNMENT> struct alignas(ALIGNMENT * sizeof(T) < 16 ? ALIGNMENT * sizeof(T) : 16) Access {
        static constexpr int SIZE = (ALIGNMENT * sizeof(T) < 16 ? ALIGNMENT * sizeof(T) : 16) / sizeof(Word);
        Word words[SIZE];
    };

    // Gives zeros, and reads nothing, unless `wanted`.
    template <int ALIGNMENT> DEVICE void load(const T* from, bool wanted) {
        if constexpr (JOINS_BYTES && ALIGNMENT == 2) {
            EACH(WORDS) words[e] = wanted ? ((const u16*)from)[2 * e] | (u32)((const u16*)from)[2 * e + 1] << 16 : 0;
        } else {
            typedef Access<ALIGNMENT> Part;
            UNROLL for (int i = 0; i < WORDS / Part::SIZE; i++) {
                Part part = {};
                if (wanted) part = ((const Part*)from)[i];
                EACH(Part::SIZE) words[i * Part::SIZE + e] = part.words[e];
            }
        }
    }

    template <int ALIGNMENT> DEVICE void store(T* to) const {
        typedef Access<ALIGNMENT> Part;
        UNROLL for (int i = 0; i < WORDS / Part::SIZE; i++) {
            Part part;
            EACH(Part::SIZE) part.words[e] = words[i * Part::SIZE + e];
            ((Part*)to)[i] = part;
        }
    }

    DEVICE auto operator[](u32 e) const {
        if constexpr (IS_HALF<T>) return widen(T{(u16)(words[e / 2] >> e % 2 * 16)});
        else if constexpr (JOINS_BYTES) return (T)byte_of(words[e / 4], e % 4);
        else return words[e];
    }
};

// The caller works out the address whether or not it is `wanted`, so neighbouring loads can share that work.
template <class T> DEVICE T load_if(const T* from, bool wanted) { return wanted ? *from : T{}; }

// Whole words of bytes may be given as floats, which are then clamped.
template <int ALIGNMENT, class T, class Wide, int COUNT> DEVICE void store_pack(T* to, const Wide (&values)[COUNT]) {
    if constexpr (sizeof(T) == 1 && ALIGNMENT >= 4) {
        Pack<u32, COUNT / 4> words;
        EACH(COUNT / 4) {
            const Wide* four = values + 4 * e;
            if constexpr (IS_FLOAT<Wide>) words.words[e] = shift_in_clamped(T{}, shift_in_clamped(T{}, 0, four[3], four[2]), four[1], four[0]);
            else words.words[e] = join_bytes((u8)four[0], (u8)four[1], (u8)four[2], (u8)four[3]);
        }
        words.template store<ALIGNMENT / 4>((u32*)to);
    } else if constexpr (sizeof(T) == 1) {
        EACH(COUNT / 2) Pack<T, 2>{{(T)values[2 * e], (T)values[2 * e + 1]}}.template store<ALIGNMENT>(to + 2 * e);
    } else {
        Pack<T, COUNT> pack;
        if constexpr (IS_HALF<T>) { EACH(COUNT / 2) pack.words[e] = narrow_pair(T{}, values[2 * e], values[2 * e + 1]); }
        else { EACH(COUNT) pack.words[e] = values[e]; }
        pack.template store<ALIGNMENT>(to);
    }
}

#include "fp8.cuh"
#include "quantize.cuh"
#include "range.cuh"

// Stands for fused code that a configuration lacks, so that a kernel can name that where it has seen that it IS_PRESENT.
struct Absent {
    template <class... Any> DEVICE void locate(const Any&...) {}
    template <class... Any> DEVICE void fetch(const Any&...) {}
    template <class... Any> DEVICE void evaluate(const Any&...) {}
    template <class... Any> DEVICE void store(const Any&...) {}
};
template <class Code> constexpr bool IS_PRESENT = true;
template <> constexpr bool IS_PRESENT<Absent> = false;

// All three phases of fused code at once, where nothing else could overlap them.

template <class Operand, class T, class... At> DEVICE T element_of(const Arguments& args, At... at) {
    Operand operand;
    T values[1];
    operand.locate(args, at...);
    operand.fetch(args);
    operand.evaluate(args, values);
    return values[0];
}

template <class Target, class T, int COUNT, class... At> DEVICE void store_vector(const Arguments& args, const T (&values)[COUNT], At... at) {
    Target target;
    target.locate(args, at...);
    target.fetch(args);
    target.store(args, values);
}

template <class Target, class T, class... At> DEVICE void store_element(const Arguments& args, T value, At... at) {
    const T values[1] = {value};
    store_vector<Target>(args, values, at...);
}

// Coordinates. One that is negative has wrapped around.

typedef Choice<sizeof(Offset) == 8, i64, i32>::Type SignedOffset;

DEVICE Offset clamped(Offset at, Offset size) { return (SignedOffset)at < 0 ? 0 : at < size ? at : size - 1; }
DEVICE Offset wrapped(Offset at, Offset size) {
    const SignedOffset rest = (SignedOffset)at % (SignedOffset)size;
    return rest < 0 ? rest + size : rest;
}
DEVICE Offset reflected(Offset at, Offset size) {
    const Offset period = size > 1 ? 2 * size - 2 : 1, phase = wrapped(at, period);
    return phase < size ? phase : period - phase;
}

// An index from the model's data. If it is out of range, the run reports `fault` and reads the first element.
DEVICE Offset checked_index(i64 index, Offset size, bool used, u32* status, u32 fault) {
    if (index < 0) index += size;
    if ((u64)index < size) return index;
    if (used) *status = fault;
    return 0;
}

// The elementwise primitives that are not C operators or C functions. Templates serve the integers.

constexpr float LOG2_E = 1.442695041f;

template <class T> DEVICE T sign(T x) { return x > 0 ? 1 : x < 0 ? -1 : x != x ? x : 0; }

// With `approximate`, these use the hardware's quick instructions, whose errors are far below float16's rounding.

DEVICE float exponential(float x, bool approximate) { return approximate ? fast_exp2(x * LOG2_E) : expf(x); }
DEVICE double exponential(double x, bool) { return exp(x); }

DEVICE float sigmoid(float x, bool approximate) { return approximate ? fast_reciprocal(1 + exponential(-x, true)) : 1 / (1 + expf(-x)); }
DEVICE double sigmoid(double x, bool) { return 1 / (1 + exp(-x)); }

DEVICE float hyperbolic_tangent(float x, bool approximate) { return approximate ? 2 * sigmoid(2 * x, true) - 1 : tanhf(x); }
DEVICE double hyperbolic_tangent(double x, bool) { return tanh(x); }

// The approximation is a minimax fit to the logarithm of 1 - erf, and is within 7e-7. It has only one special function,
// since those issue at an eighth of the pace of arithmetic.
DEVICE float error_function(float x, bool approximate) {
    if (!approximate) return erff(x);
    const float t = fabsf(x);
    const float logarithm = t * (-1.62788904f + t * (-0.918509364f + t * (-0.148665622f + t * (0.0295900386f - t * 0.00294415699f))));
    return copysignf(1 - fast_exp2(logarithm), x);
}
DEVICE double error_function(double x, bool) { return erf(x); }

template <class T> constexpr bool IS_SIGNED = (T)-1 < 0;

// The lowest integer divided by -1 overflows, and so is done as a wrapping negation.
template <class T> DEVICE T divide(T a, T b, bool) { return b == 0 ? 0 : IS_SIGNED<T> && b == (T)-1 ? (T)(0 - (u64)a) : a / b; }
DEVICE float divide(float a, float b, bool approximate) { return approximate ? fast_divide(a, b) : a / b; }
DEVICE double divide(double a, double b, bool) { return a / b; }

template <class T> DEVICE T truncated_remainder(T a, T b) { return b == 0 || (IS_SIGNED<T> && b == (T)-1) ? 0 : a % b; }
DEVICE float truncated_remainder(float a, float b) { return fmodf(a, b); }
DEVICE double truncated_remainder(double a, double b) { return fmod(a, b); }

template <class T> DEVICE T floored_remainder(T a, T b) {
    const T rest = truncated_remainder(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T> DEVICE T power(T base, T exponent) {
    if (exponent < 0) return base == 1 || base == (T)-1 ? (exponent & 1 ? base : 1) : 0;
    u64 result = 1;
    for (u64 square = base, rest = exponent; rest; rest >>= 1, square *= square)
        if (rest & 1) result *= square;
    return result;
}
DEVICE float power(float base, float exponent) {
    return exponent == 2 ? rounded_product(base, base) : exponent == 3 ? rounded_product(base * base, base) : powf(base, exponent);
}
DEVICE double power(double base, double exponent) { return pow(base, exponent); }

template <class T> DEVICE T greater(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T lesser(T a, T b) { return a < b || a != a ? a : b; }
DEVICE float greater(float a, float b) { return max_or_nan(a, b); }
DEVICE float lesser(float a, float b) { return min_or_nan(a, b); }

template <class T> DEVICE T shift_left(T a, T b) { return (u64)b < 8 * sizeof(T) ? (T)((u64)a << b) : 0; }
template <class T> DEVICE T shift_right(T a, T b) { return (u64)b < 8 * sizeof(T) ? a >> b : a < 0 ? -1 : 0; }

// The byte becomes the low bits of 2^23, which is several times as quick as the instruction that converts it.
DEVICE float float_of_byte(u8 x) { return float_of(0x4b000000u | x) - 0x1p23f; }
DEVICE float float_of_byte(i8 x) { return float_of(0x4b000080u ^ (u8)x) - 0x1.0001p23f; }

// The operand is made safe first. A conversion that is itself conditional becomes a branch for each element.
template <class Float> DEVICE i64 truncate_signed(Float x) {
    const i64 whole = (i64)(x > (Float)-0x1p63 && x < (Float)0x1p63 ? x : 0);
    return whole | (x >= (Float)0x1p63 ? 0x7fffffffffffffff : 0) | (x <= (Float)-0x1p63 ? (i64)(1ull << 63) : 0);
}
// The low byte of that, which quantising needs for each element. From 2^31 on, a float is a multiple of 256.
DEVICE u8 truncate_to_byte(float x) { return (i32)(fabsf(x) < 0x1p31f ? x : 0) | (x >= 0x1p63f ? -1 : 0); }
template <class Float> DEVICE u64 truncate_unsigned(Float x) { return x >= (Float)0x1p64 ? ~0ull : x > 0 ? (u64)x : 0; }

// The value that the lane whose number differs by `mask` holds.
template <class T> DEVICE T shuffle_xor(T value, int mask) {
    union { T value; u32 words[(sizeof(T) + 3) / 4]; } both = {value};
    EACH((sizeof(T) + 3) / 4) both.words[e] = shuffle_xor_bits(both.words[e], mask);
    return both.value;
}
