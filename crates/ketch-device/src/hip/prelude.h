// The kernel dialect on AMD GPUs. `cuda/prelude.cuh` says what each name means. GFX is the architecture's number.
// It uses none of HIP's headers, which would take longer to read than most kernels take to compile.

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct e4m3 { u8 bits; };

// The number of blocks is not passed on, since a tighter bound on registers would make the compiler spill them.
#define KERNEL(threads, blocks) extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads)))
#define DEVICE __attribute__((device, always_inline)) inline
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

constexpr int LANES = GFX < 0x1000 ? 64 : 32;

DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 block_x() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE u32 block_y() { return __builtin_amdgcn_workgroup_id_y(); }
DEVICE u32 block_z() { return __builtin_amdgcn_workgroup_id_z(); }

extern __attribute__((shared, aligned(1024))) char ketch_shared[];
DEVICE char* shared_memory() { return ketch_shared; }
DEVICE u32 shared_address(const void* pointer) { return (const char*)pointer - ketch_shared; }

// The barriers order no memory by themselves.

DEVICE void sync_block() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
DEVICE void sync_warp() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
DEVICE u32 shuffle_bits(u32 value, int lane) { return __builtin_amdgcn_ds_bpermute((lane & (LANES - 1)) * 4, value); }
DEVICE u32 shuffle_xor_bits(u32 value, int mask) { return shuffle_bits(value, thread_index() ^ mask); }

template <class Word> DEVICE Word ketch_swap(Word* at, Word expected, Word value) {
    __hip_atomic_compare_exchange_strong(at, &expected, value, __ATOMIC_RELAXED, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
    return expected;
}
DEVICE u32 compare_and_swap(u32* at, u32 expected, u32 value) { return ketch_swap(at, expected, value); }
DEVICE u64 compare_and_swap(u64* at, u64 expected, u64 value) { return ketch_swap(at, expected, value); }
DEVICE void raise_to(u32* at, u32 value) {
    if (value > *(volatile u32*)at) __hip_atomic_fetch_max(at, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

DEVICE u32 count_up(u32* counter) { return __hip_atomic_fetch_add(counter, 1, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_AGENT); }
DEVICE void wait_for_count(const u32* counter, u32 least) {
    while (__hip_atomic_load(counter, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_AGENT) < least) __builtin_amdgcn_s_sleep(1);
}

// A kernel never starts before its predecessor has ended, and there is no instruction that only prefetches.

DEVICE void release_next_kernel() {}
DEVICE void wait_for_previous_kernel() {}
DEVICE void settle(const void*) {}
DEVICE void settle_copy(void*, const void*&, bool) {}
DEVICE void prefetch(const void*) {}

DEVICE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE float widen(f16 value) { return __builtin_bit_cast(_Float16, value.bits); }
DEVICE float widen(bf16 value) { return float_of((u32)value.bits << 16); }
DEVICE f16 narrow_f16(float value) { return {__builtin_bit_cast(u16, (_Float16)value)}; }
DEVICE bf16 narrow_bf16(float value) {
    const u32 bits = bits_of(value);
    return {u16(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
// The instruction that narrows a pair rounds towards zero.
DEVICE u32 narrow_pair_f16(float low, float high) { return narrow_f16(low).bits | (u32)narrow_f16(high).bits << 16; }
DEVICE u32 narrow_pair_bf16(float low, float high) { return narrow_bf16(low).bits | (u32)narrow_bf16(high).bits << 16; }
DEVICE u32 narrow_pair_bf16_finite(float low, float high) {
    return narrow_pair_bf16(__builtin_fmaxf(__builtin_fminf(low, 0x1.fep127f), -0x1.fep127f), __builtin_fmaxf(__builtin_fminf(high, 0x1.fep127f), -0x1.fep127f));
}
constexpr bool CONVERTS_E4M3 = false;
DEVICE u32 multiply_add_pairs(f16, u32 a, u32 b, u32 c) {
    typedef _Float16 Pair __attribute__((ext_vector_type(2)));
    return __builtin_bit_cast(u32, __builtin_bit_cast(Pair, a) * __builtin_bit_cast(Pair, b) + __builtin_bit_cast(Pair, c));
}
DEVICE u32 multiply_add_pairs(bf16, u32 a, u32 b, u32 c) {
    const auto of_half = [=](u32 shift) { return widen(bf16{(u16)(a >> shift)}) * widen(bf16{(u16)(b >> shift)}) + widen(bf16{(u16)(c >> shift)}); };
    return narrow_pair_bf16(of_half(0), of_half(16));
}
DEVICE u32 join_bytes(u32 a, u32 b, u32 c, u32 d) { return (a & 255) | (b & 255) << 8 | (c & 255) << 16 | d << 24; }
DEVICE u8 byte_of(u32 word, u32 position) { return word >> 8 * position; }
template <class Byte> DEVICE u32 shift_in_clamped(Byte, u32 word, float high, float low) {
    constexpr float LEAST = (Byte)-1 < 0 ? -128 : 0;
    const auto bits = [](float x) { return (i32)(x == x ? __builtin_fminf(__builtin_fmaxf(x, LEAST), LEAST + 255) : 0) & 255; };
    return word << 16 | bits(high) << 8 | bits(low);
}
DEVICE u32 masked_or(u32 bits, u32 mask, u32 set) { return (bits & mask) | set; }

DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
DEVICE float fast_divide(float a, float b) { return a * fast_reciprocal(b); }

template <class Float> DEVICE Float rounded_product(Float a, Float b) {
#pragma clang fp contract(off)
    return a * b;
}

DEVICE float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
DEVICE float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }

// Copies go through registers and land at once.

// What a copy that is not real reads. With no branch around each load, a thread's loads are all in flight together.
__attribute__((device, aligned(16), visibility("hidden"))) u32 ketch_zeros[4];

typedef u32 KetchChunk __attribute__((vector_size(16)));
DEVICE KetchChunk ketch_chunk(const void* global, bool real) {
    return *(const __attribute__((address_space(1))) KetchChunk*)(u64)(real ? global : ketch_zeros);
}
DEVICE void load_chunk(u32 (&to)[4], const void* global, bool real) {
    const KetchChunk chunk = ketch_chunk(global, real);
    UNROLL for (u32 i = 0; i < 4; i++) to[i] = chunk[i];
}
DEVICE void copy_async(void* shared, const void* global, bool real) { *(KetchChunk*)shared = ketch_chunk(global, real); }
DEVICE void commit_copies() {}
template <int PENDING> DEVICE void wait_for_copies() {}

// The C math functions, each with its overload for float, from the library that hiprtc links into every kernel.

#define KETCH_MATH(name, parameters, arguments)                                        \
    extern "C" __attribute__((device, const)) double __ocml_##name##_f64 parameters(double); \
    extern "C" __attribute__((device, const)) float __ocml_##name##_f32 parameters(float);   \
    DEVICE double name parameters(double) { return __ocml_##name##_f64 arguments; }    \
    DEVICE float name parameters(float) { return __ocml_##name##_f32 arguments; }      \
    DEVICE float name##f parameters(float) { return __ocml_##name##_f32 arguments; }
#define KETCH_ONE(T) (T x)
#define KETCH_TWO(T) (T x, T y)
#define KETCH_THREE(T) (T x, T y, T z)
#define KETCH_SCALED(T) (T x, int exponent)
#define KETCH_UNARY(name) KETCH_MATH(name, KETCH_ONE, (x))
#define KETCH_BINARY(name) KETCH_MATH(name, KETCH_TWO, (x, y))

KETCH_UNARY(exp) KETCH_UNARY(exp2) KETCH_UNARY(expm1) KETCH_UNARY(log) KETCH_UNARY(log2) KETCH_UNARY(log10)
KETCH_UNARY(log1p) KETCH_UNARY(sin) KETCH_UNARY(cos) KETCH_UNARY(tan) KETCH_UNARY(asin) KETCH_UNARY(acos)
KETCH_UNARY(atan) KETCH_UNARY(sinh) KETCH_UNARY(cosh) KETCH_UNARY(tanh) KETCH_UNARY(asinh) KETCH_UNARY(acosh)
KETCH_UNARY(atanh) KETCH_UNARY(sqrt) KETCH_UNARY(rsqrt) KETCH_UNARY(cbrt) KETCH_UNARY(erf) KETCH_UNARY(erfc)
KETCH_UNARY(tgamma) KETCH_UNARY(fabs) KETCH_UNARY(floor) KETCH_UNARY(ceil) KETCH_UNARY(trunc) KETCH_UNARY(round)
KETCH_UNARY(rint) KETCH_UNARY(nearbyint)
KETCH_BINARY(pow) KETCH_BINARY(fmod) KETCH_BINARY(remainder) KETCH_BINARY(fmax) KETCH_BINARY(fmin) KETCH_BINARY(atan2)
KETCH_BINARY(hypot) KETCH_BINARY(copysign) KETCH_BINARY(nextafter)
KETCH_MATH(fma, KETCH_THREE, (x, y, z))
KETCH_MATH(ldexp, KETCH_SCALED, (x, exponent))

template <class Float> DEVICE bool isnan(Float x) { return __builtin_isnan(x); }
template <class Float> DEVICE bool isinf(Float x) { return __builtin_isinf(x); }
template <class Float> DEVICE bool isfinite(Float x) { return __builtin_isfinite(x); }
template <class Float> DEVICE bool signbit(Float x) { return __builtin_signbit(x); }

// The element type of the matrix instructions' float16 operands.
typedef _Float16 MatrixHalf;

