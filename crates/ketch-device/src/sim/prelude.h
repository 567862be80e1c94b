// The kernel dialect in the simulator: every name of the NVIDIA prelude, with the same meaning, for the host's
// compiler. What involves other threads or needs checking is a call into the simulator, so this stays quick to compile.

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

// The simulator's side. Each of these has its twin in `meeting.rs` or `module.rs`.

namespace sim {

enum Meeting : u32 {
    BLOCK, WARP, SHUFFLE, MATRICES, TRANSPOSED, PRODUCT_F16, PRODUCT_BF16, PRODUCT_BYTES, PRODUCT_FP8, ARRIVE, CLUSTER,
    NAMED, RELEASE_REGISTERS, ACQUIRE_REGISTERS, WGMMA_FENCE, WGMMA, WGMMA_COMMIT, WGMMA_WAIT
};

constexpr u32 OWN_BLOCK = ~0u;

struct Calls {
    void (*read)(const void* at, u64 bytes, u64 alignment);
    void (*write)(const void* at, u64 bytes, u64 alignment);
    void (*fail)(const char* what, u32 line);
    u32 (*position)(u32 axis);
    char* (*shared_memory)();
    void (*meet)(Meeting meeting, u32 line, u32* words);
    void (*wait_for_previous_kernel)();
    void (*copy_async)(void* shared, const void* global, bool real);
    void (*commit_copies)();
    void (*wait_for_copies)(u32 pending);
    void (*wait_for_count)(const u32* counter, u32 least);
    void (*store_in_cluster)(void* shared, u32 rank, const float (&values)[4], u32 mbarrier);
    void (*mbarrier_init)(u32 mbarrier, u32 arrivals);
    void (*mbarrier_arrive)(u32 mbarrier, u32 rank, u32 bytes);
    void (*mbarrier_arrive_after_copies)(u32 mbarrier);
    void (*mbarrier_wait)(u32 mbarrier, u32 parity, u32 line);
    void (*fence_async_proxy)();
    void (*copy_bulk)(void* shared, const void* global, u32 bytes, u32 mbarrier, u32 ranks);
    void (*copy_box)(void* shared, const void* tensor_map, u32 byte, u32 row, u32 mbarrier);
};

struct Declared {
    u64 argument_bytes, most_threads, least_blocks;
    bool is_asynchronous, is_grid_constant;
};

struct Description {
    void (*run)(const void* arguments);
    const char* image_start;
    const char* image_end;
    Declared declared;
};

static Calls calls;
static Declared declared;

}  // namespace sim

#define SIM_UNCHECKED __attribute__((no_sanitize("thread", "undefined"), noinline))
#define SIM_CALL SIM_UNCHECKED inline
#define SIM_LINE u32 line = __builtin_LINE()
#define SIM_PASTE(a, b) a##b
#define SIM_UNIQUE(name, number) SIM_PASTE(name, number)

// The compiler's sanitizers announce every access that may leave a thread's own variables, and every pointer that is
// not aligned for its type. These stand in for their libraries.

#define SIM_HOOK extern "C" SIM_UNCHECKED __attribute__((used)) void
#define SIM_HOOKS(bytes)                                                                   \
    SIM_HOOK __tsan_read##bytes(void* at) { sim::calls.read(at, bytes, 1); }               \
    SIM_HOOK __tsan_write##bytes(void* at) { sim::calls.write(at, bytes, 1); }
SIM_HOOKS(1) SIM_HOOKS(2) SIM_HOOKS(4) SIM_HOOKS(8) SIM_HOOKS(16)
SIM_HOOK __tsan_read_range(void* at, long bytes) { sim::calls.read(at, bytes, 1); }
SIM_HOOK __tsan_write_range(void* at, long bytes) { sim::calls.write(at, bytes, 1); }
SIM_HOOK __tsan_init() {}

struct SimPlace { const char* file; u32 line; };
SIM_HOOK __ubsan_handle_type_mismatch_v1_abort(void* place, void*) {
    sim::calls.fail("uses a pointer that is misaligned for its type", ((SimPlace*)place)->line);
}
SIM_HOOK __ubsan_handle_divrem_overflow_abort(void* place, void*, void*) {
    sim::calls.fail("divides an integer by zero, or the least integer by -1,", ((SimPlace*)place)->line);
}

namespace sim {

SIM_CALL bool declare_bounds(u64 threads, u64 blocks) {
    if (threads > declared.most_threads) declared.most_threads = threads, declared.least_blocks = blocks;
    return true;
}
// A template names this so that, if the kernel uses that template, it is declared as the kernel is loaded.
SIM_CALL bool declare_asynchronous() { return declared.is_asynchronous = true; }
template <class> const bool IS_ASYNCHRONOUS = declare_asynchronous();

SIM_CALL __attribute__((const)) u32 position(u32 axis) { return calls.position(axis); }

extern "C" const char __ehdr_start[], _end[];
template <class Arguments> Arguments arguments_of(void (*)(Arguments));
template <auto KERNEL> SIM_UNCHECKED Description describe(const Calls* given, bool is_grid_constant) {
    using Arguments = decltype(arguments_of(KERNEL));
    calls = *given;
    declared.argument_bytes = sizeof(Arguments), declared.is_grid_constant = is_grid_constant;
    const auto run = [](const void* words) {
        alignas(Arguments) char aligned[sizeof(Arguments)];
        __builtin_memcpy(aligned, words, sizeof aligned);
        KERNEL(*(const Arguments*)aligned);
    };
    return {run, __ehdr_start, _end, declared};
}

}  // namespace sim

#define SIM_EXPORT(kernel, is_grid_constant)                                                                   \
    extern "C" __attribute__((visibility("default"))) sim::Description ketch_module(const sim::Calls* calls) { \
        return sim::describe<kernel>(calls, is_grid_constant);                                                 \
    }

// The dialect.

#define KERNEL(threads, blocks) \
    static const bool SIM_UNIQUE(sim_bound_, __COUNTER__) = sim::declare_bounds(threads, blocks); static
#define DEVICE inline
#define UNROLL
#define NO_UNROLL

constexpr int LANES = SIM_LANES;

DEVICE u32 block_x() { return sim::position(0); }
DEVICE u32 block_y() { return sim::position(1); }
DEVICE u32 block_z() { return sim::position(2); }
DEVICE u32 thread_index() { return sim::position(3); }

SIM_CALL __attribute__((const)) char* shared_memory() { return sim::calls.shared_memory(); }
DEVICE u32 shared_address(const void* pointer) { return (const char*)pointer - shared_memory(); }

SIM_CALL void sync_block(SIM_LINE) { sim::calls.meet(sim::BLOCK, line, nullptr); }
SIM_CALL void sync_warp(SIM_LINE) { sim::calls.meet(sim::WARP, line, nullptr); }
SIM_CALL u32 shuffle_bits(u32 value, int lane, SIM_LINE) {
    u32 words[2] = {value, (u32)lane};
    sim::calls.meet(sim::SHUFFLE, line, words);
    return words[0];
}
DEVICE u32 shuffle_xor_bits(u32 value, int mask, SIM_LINE) { return shuffle_bits(value, thread_index() ^ mask, line); }

#define SIM_COMPARE_AND_SWAP(Word)                                        \
    SIM_CALL Word compare_and_swap(Word* at, Word expected, Word value) { \
        sim::calls.write(at, sizeof(Word), sizeof(Word));                 \
        return __sync_val_compare_and_swap(at, expected, value);          \
    }
SIM_COMPARE_AND_SWAP(u32)
SIM_COMPARE_AND_SWAP(u64)
DEVICE void raise_to(u32* at, u32 value) {
    for (u32 seen = 0, found; value > seen && (found = compare_and_swap(at, seen, value)) != seen;) seen = found;
}

SIM_CALL u32 count_up(u32* counter) {
    sim::calls.write(counter, sizeof(u32), sizeof(u32));
    return __sync_fetch_and_add(counter, 1);
}
SIM_CALL void wait_for_count(const u32* counter, u32 least) { sim::calls.wait_for_count(counter, least); }

DEVICE void release_next_kernel() {}
SIM_CALL void wait_for_previous_kernel() { sim::calls.wait_for_previous_kernel(); }
DEVICE void settle(const void*) {}
DEVICE void settle_copy(void*, const void*&, bool) {}
DEVICE void prefetch(const void*) {}

DEVICE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
SIM_CALL __attribute__((const)) float widen(f16 value) {
    const u32 sign = (value.bits & 0x8000u) << 16, rest = (value.bits & 0x7fffu) << 13;
    const float size = rest >= 0x7c00u << 13 ? __builtin_bit_cast(float, rest | 0x7f800000)
                       : rest < 0x400u << 13 ? (rest >> 13) * 0x1p-24f
                                             : __builtin_bit_cast(float, rest + (112u << 23));
    return __builtin_bit_cast(float, __builtin_bit_cast(u32, size) | sign);
}
DEVICE float widen(bf16 value) { return float_of((u32)value.bits << 16); }
SIM_CALL __attribute__((const)) f16 narrow_f16(float value) {
    const u32 bits = __builtin_bit_cast(u32, value), sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff;
    if (size > 0x7f800000) return {0x7fff};
    if (size >= 143u << 23) return {u16(sign | 0x7c00)};
    // Adding a half leaves a subnormal's bits, rounded, at the bottom of the sum.
    if (size < 113u << 23) return {u16(sign | __builtin_bit_cast(u32, __builtin_fabsf(value) + 0.5f))};
    return {u16(sign | (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13)};
}
DEVICE bf16 narrow_bf16(float value) {
    const u32 bits = bits_of(value);
    return {u16(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
DEVICE u32 narrow_pair_f16(float low, float high) { return narrow_f16(low).bits | (u32)narrow_f16(high).bits << 16; }
DEVICE u32 narrow_pair_bf16(float low, float high) { return narrow_bf16(low).bits | (u32)narrow_bf16(high).bits << 16; }
DEVICE u32 narrow_pair_bf16_finite(float low, float high) {
    return narrow_pair_bf16(__builtin_fmaxf(__builtin_fminf(low, 0x1.fep127f), -0x1.fep127f), __builtin_fmaxf(__builtin_fminf(high, 0x1.fep127f), -0x1.fep127f));
}
#define KETCH_E4M3 (__CUDA_ARCH__ >= 890)
#if KETCH_E4M3
constexpr bool CONVERTS_E4M3 = true;
DEVICE float widen_from(e4m3, u8 code) { return (code & 0x7f) == 0x7f ? __builtin_nanf("") : 256 * widen(f16{u16((code & 0x80) << 8 | (code & 0x7f) << 7)}); }
DEVICE u8 narrow_to(e4m3, float value) {
    // Finds the greatest code that is no larger, and then the nearer of that and the next.
    const float size = __builtin_fabsf(value);
    u8 code = 0;
    for (u8 bit = 64; bit > 0; bit /= 2) code += widen_from(e4m3{}, code + bit) <= size ? bit : 0;
    const float tie = (widen_from(e4m3{}, code) + widen_from(e4m3{}, code + 1)) / 2;
    return value != value ? 0x7f : (code + (size > tie || (size == tie && code % 2))) | (bits_of(value) >> 24 & 0x80);
}
#else
constexpr bool CONVERTS_E4M3 = false;
#endif
DEVICE u32 sim_narrow_pair(f16, float low, float high) { return narrow_pair_f16(low, high); }
DEVICE u32 sim_narrow_pair(bf16, float low, float high) { return narrow_pair_bf16(low, high); }
template <class Half> DEVICE u32 multiply_add_pairs(Half, u32 a, u32 b, u32 c) {
    const auto of_half = [=](u32 shift) { return widen(Half{(u16)(a >> shift)}) * widen(Half{(u16)(b >> shift)}) + widen(Half{(u16)(c >> shift)}); };
    return sim_narrow_pair(Half{}, of_half(0), of_half(16));
}
DEVICE u32 join_bytes(u32 a, u32 b, u32 c, u32 d) { return (a & 255) | (b & 255) << 8 | (c & 255) << 16 | d << 24; }
DEVICE u8 byte_of(u32 word, u32 position) { return word >> 8 * position; }
template <class Byte> DEVICE u32 shift_in_clamped(Byte, u32 word, float high, float low) {
    constexpr float LEAST = (Byte)-1 < 0 ? -128 : 0;
    const auto bits = [](float x) { return (i32)(x == x ? __builtin_fminf(__builtin_fmaxf(x, LEAST), LEAST + 255) : 0) & 255; };
    return word << 16 | bits(high) << 8 | bits(low);
}
DEVICE u32 masked_or(u32 bits, u32 mask, u32 set) { return (bits & mask) | set; }

DEVICE float sim_flush(float x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }
DEVICE float fast_exp2(float x) { return sim_flush(__builtin_exp2f(x)); }
DEVICE float fast_reciprocal(float x) { return sim_flush(1 / sim_flush(x)); }
DEVICE float fast_divide(float a, float b) { return a * fast_reciprocal(b); }

// g++ fuses nothing at the level at which kernels are compiled.
template <class Float> DEVICE Float rounded_product(Float a, Float b) { return a * b; }

DEVICE float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
DEVICE float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }

DEVICE void load_chunk(u32 (&to)[4], const void* global, bool real) {
    struct alignas(16) Chunk { u32 words[4]; } chunk = {};
    if (real) chunk = *(const Chunk*)global;
    for (u32 i = 0; i < 4; i++) to[i] = chunk.words[i];
}
SIM_CALL void copy_async(void* shared, const void* global, bool real) { sim::calls.copy_async(shared, global, real); }
SIM_CALL void commit_copies() { sim::calls.commit_copies(); }
template <int PENDING> SIM_CALL void wait_for_copies() { sim::calls.wait_for_copies(PENDING); }

#if __CUDA_ARCH__ >= 750
SIM_CALL void sim_load(sim::Meeting meeting, u32 (&to)[4], const void* row, u32 line) {
    u32 words[4] = {u32((u64)row), u32((u64)row >> 32)};
    sim::calls.meet(meeting, line, words);
    __builtin_memcpy(to, words, sizeof to);
}
template <class Sum>
SIM_CALL void sim_multiply(sim::Meeting meeting, Sum (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1, u32 line, u32 signs = 0) {
    u32 words[11] = {0, 0, 0, 0, a[0], a[1], a[2], a[3], b0, b1, signs};
    __builtin_memcpy(words, sums, sizeof sums);
    sim::calls.meet(meeting, line, words);
    __builtin_memcpy(sums, words, sizeof sums);
}
DEVICE void load_matrices(u32 (&to)[4], const void* row, SIM_LINE) { sim_load(sim::MATRICES, to, row, line); }
DEVICE void load_matrices_transposed(u32 (&to)[4], const void* row, SIM_LINE) {
    sim_load(sim::TRANSPOSED, to, row, line);
}
DEVICE void multiply_add(f16, float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1, SIM_LINE) {
    sim_multiply(sim::PRODUCT_F16, sums, a, b0, b1, line);
}
template <class A, class B> DEVICE void multiply_add(A, B, i32 (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1, SIM_LINE) {
    static_assert(sizeof(A) == 1 && sizeof(B) == 1);
    sim_multiply(sim::PRODUCT_BYTES, sums, a, b0, b1, line, ((A)-1 < 0) | ((B)-1 < 0) << 1);
}
#endif

#if __CUDA_ARCH__ >= 800
DEVICE void multiply_add(bf16, float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1, SIM_LINE) {
    sim_multiply(sim::PRODUCT_BF16, sums, a, b0, b1, line);
}
#endif

#if KETCH_E4M3
DEVICE void multiply_add(e4m3, float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1, SIM_LINE) {
    sim_multiply(sim::PRODUCT_FP8, sums, a, b0, b1, line);
}
#endif

#if __CUDA_ARCH__ >= 900
SIM_CALL void cluster_arrive(SIM_LINE) { sim::calls.meet(sim::ARRIVE, line, nullptr); }
SIM_CALL void cluster_wait(SIM_LINE) { sim::calls.meet(sim::CLUSTER, line, nullptr); }
template <class Used = void> SIM_CALL void open_mbarrier(void* mbarrier, u32 expected_bytes) {
    (void)&sim::IS_ASYNCHRONOUS<Used>;
    sim::calls.mbarrier_init(shared_address(mbarrier), 1);
    sim::calls.mbarrier_arrive(shared_address(mbarrier), sim::OWN_BLOCK, expected_bytes);
}
SIM_CALL void store_in_cluster(void* shared, u32 rank, const float (&values)[4], void* mbarrier) {
    sim::calls.store_in_cluster(shared, rank, values, shared_address(mbarrier));
}
SIM_CALL void wait_for_mbarrier(void* mbarrier, SIM_LINE) { sim::calls.mbarrier_wait(shared_address(mbarrier), 0, line); }
#endif

// The C math functions, which a GPU's compiler has built in, each with its overload for float.

#define SIM_MATH(name, parameters, arguments)                                          \
    DEVICE double name parameters(double) { return __builtin_##name arguments; }       \
    DEVICE float name parameters(float) { return __builtin_##name##f arguments; }      \
    DEVICE float name##f parameters(float) { return __builtin_##name##f arguments; }
#define SIM_ONE(T) (T x)
#define SIM_TWO(T) (T x, T y)
#define SIM_THREE(T) (T x, T y, T z)
#define SIM_UNARY(name) SIM_MATH(name, SIM_ONE, (x))
#define SIM_BINARY(name) SIM_MATH(name, SIM_TWO, (x, y))

SIM_UNARY(exp) SIM_UNARY(exp2) SIM_UNARY(expm1) SIM_UNARY(log) SIM_UNARY(log2) SIM_UNARY(log10) SIM_UNARY(log1p)
SIM_UNARY(sin) SIM_UNARY(cos) SIM_UNARY(tan) SIM_UNARY(asin) SIM_UNARY(acos) SIM_UNARY(atan)
SIM_UNARY(sinh) SIM_UNARY(cosh) SIM_UNARY(tanh) SIM_UNARY(asinh) SIM_UNARY(acosh) SIM_UNARY(atanh)
SIM_UNARY(sqrt) SIM_UNARY(cbrt) SIM_UNARY(erf) SIM_UNARY(erfc) SIM_UNARY(tgamma) SIM_UNARY(fabs)
SIM_UNARY(floor) SIM_UNARY(ceil) SIM_UNARY(trunc) SIM_UNARY(round) SIM_UNARY(rint) SIM_UNARY(nearbyint)
SIM_BINARY(pow) SIM_BINARY(fmod) SIM_BINARY(remainder) SIM_BINARY(fmax) SIM_BINARY(fmin) SIM_BINARY(atan2)
SIM_BINARY(hypot) SIM_BINARY(copysign) SIM_BINARY(nextafter)
SIM_MATH(fma, SIM_THREE, (x, y, z))

DEVICE double rsqrt(double x) { return 1 / sqrt(x); }
DEVICE float rsqrt(float x) { return 1 / sqrt(x); }
DEVICE float rsqrtf(float x) { return 1 / sqrt(x); }
DEVICE double ldexp(double x, int exponent) { return __builtin_ldexp(x, exponent); }
DEVICE float ldexpf(float x, int exponent) { return __builtin_ldexpf(x, exponent); }
template <class Float> DEVICE bool isnan(Float x) { return __builtin_isnan(x); }
template <class Float> DEVICE bool isinf(Float x) { return __builtin_isinf(x); }
template <class Float> DEVICE bool isfinite(Float x) { return __builtin_isfinite(x); }
template <class Float> DEVICE bool signbit(Float x) { return __builtin_signbit(x); }
