// The kernel dialect on NVIDIA GPUs. Every device's prelude defines these same names, and kernels
// use nothing else but the C math functions. A kernel is
//
//     KERNEL(threads, blocks_per_multiprocessor) void name(const Arguments args) { ... }
//
// where `Arguments` is a struct of its own whose fields are all eight bytes wide, but for Hopper's tensor maps.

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
// The 8-bit float that fragments can hold. On gfx942 it is the kind with no negative zero.
struct e4m3 { u8 bits; };

#define KERNEL(threads, blocks) extern "C" __global__ __launch_bounds__(threads, blocks)
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

constexpr int LANES = 32;

// Position. Blocks are one-dimensional, and clusters run along z.

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 block_x() { return blockIdx.x; }
DEVICE u32 block_y() { return blockIdx.y; }
DEVICE u32 block_z() { return blockIdx.z; }

// The block's shared memory, aligned to 1024 bytes. The launch gives its size.
DEVICE char* shared_memory() {
    extern __shared__ __align__(1024) char ketch_shared[];
    return ketch_shared;
}
DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Barriers and exchange. Every thread of the block, or every lane of the warp, takes part.

DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE u32 shuffle_xor_bits(u32 value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE u32 shuffle_bits(u32 value, int lane) { return __shfl_sync(~0u, value, lane); }

// Returns what was there before, and stores `value` only if that was `expected`.
DEVICE u32 compare_and_swap(u32* at, u32 expected, u32 value) { return atomicCAS(at, expected, value); }
DEVICE u64 compare_and_swap(u64* at, u64 expected, u64 value) { return atomicCAS(at, expected, value); }

// Sets *at to the greater of that and `value`. Every lane of a warp that makes a call gives it the same `at`.
DEVICE void raise_to(u32* at, u32 value) {
#if __CUDA_ARCH__ >= 800
    u32 lanes, earlier;
    asm volatile("activemask.b32 %0;" : "=r"(lanes));
    asm volatile("redux.sync.max.u32 %0, %0, %1;" : "+r"(value) : "r"(lanes));
    asm("mov.u32 %0, %%lanemask_lt;" : "=r"(earlier));
    if (lanes & earlier) return;
#endif
    // Atomics on one word take turns, and after the first few hardly any would change it.
    if (value > *(volatile u32*)at) atomicMax(at, value);
}

// Counters that order blocks. What a block wrote before a barrier and then a `count_up`, another can read after its
// `wait_for_count` and then a barrier. It may wait only for blocks that it knows have started.

// Returns the count from before.
DEVICE u32 count_up(u32* counter) {
#if __CUDA_ARCH__ >= 700
    u32 before;
    asm volatile("atom.release.gpu.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(counter) : "memory");
    return before;
#else
    __threadfence();
    return atomicAdd(counter, 1);
#endif
}
DEVICE void wait_for_count(const u32* counter, u32 least) {
#if __CUDA_ARCH__ >= 700
    for (u32 count = 0; count < least;) asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
#else
    while (*(const volatile u32*)counter < least) {}
    __threadfence();
#endif
}

// Programmatic dependent launch (PDL). Until it has waited, a kernel may read only constants and may write no global memory.
// Every block must wait, or the order of kernels stops being transitive.

DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Has the compiler work out an address by now, so that the work is done before a wait.
DEVICE void settle(const void* address) { asm volatile("" ::"l"(address)); }

// Has all that a `copy_async` needs be in registers by now. It goes into a prefetch that never happens, since the assembler
// would otherwise move the arithmetic past a wait.
DEVICE void settle_copy(void* shared, const void*& global, bool real) {
#if __CUDA_ARCH__ >= 900
    asm volatile("{ .reg .pred never; setp.eq.u32 never, %1, -1; @never prefetch.global.L2 [%0]; }"
                 : "+l"(global) : "r"((u32)__cvta_generic_to_shared(shared) + real));
#endif
}

// Asks for the line that holds `global` to be brought into L2.
DEVICE void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// Numbers. Narrowing rounds to nearest even.

DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
DEVICE float float_of(u32 bits) { return __uint_as_float(bits); }
DEVICE float widen(f16 value) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
    return wide;
}
DEVICE float widen(bf16 value) { return float_of((u32)value.bits << 16); }
DEVICE f16 narrow_f16(float value) {
    f16 narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
    return narrow;
}
DEVICE bf16 narrow_bf16(float value) {
    bf16 narrow;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
#else
    const u32 bits = bits_of(value);
    narrow.bits = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
    return narrow;
}
// Two values in one word, the first in the low half.
DEVICE u32 narrow_pair_f16(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return narrow_f16(low).bits | (u32)narrow_f16(high).bits << 16;
#endif
}
DEVICE u32 narrow_pair_bf16(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return narrow_bf16(low).bits | (u32)narrow_bf16(high).bits << 16;
#endif
}
// The same, but what is not finite after rounding becomes the largest number of its sign. NaN becomes either.
DEVICE u32 narrow_pair_bf16_finite(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair = narrow_pair_bf16(low, high);
    asm("min.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x7f7f7f7fu));
    asm("max.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0xff7fff7fu));
    return pair;
#else
    return narrow_pair_bf16(fmaxf(fminf(low, 0x1.fep127f), -0x1.fep127f), fmaxf(fminf(high, 0x1.fep127f), -0x1.fep127f));
#endif
}

// Whether there are instructions for e4m3. Those of sm_89 came with CUDA 12.4. Narrowing saturates, and keeps NaN.
#if __CUDA_ARCH__ >= 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204
#define KETCH_E4M3 true
DEVICE u8 narrow_to(e4m3, float value) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(value));
    return pair;
}
DEVICE float widen_from(e4m3, u8 code) {
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)code));
    return widen(f16{(u16)pair});
}
#else
#define KETCH_E4M3 false
#endif
constexpr bool CONVERTS_E4M3 = KETCH_E4M3;

// a * b + c for both halves of the words, rounded once. It takes sm_53, or for bfloat16 sm_80.
DEVICE u32 multiply_add_pairs(f16, u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}
DEVICE u32 multiply_add_pairs(bf16, u32 a, u32 b, u32 c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}
// The low bytes of four words, with the first's lowest.
DEVICE u32 join_bytes(u32 a, u32 b, u32 c, u32 d) { return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410); }
DEVICE u8 byte_of(u32 word, u32 position) { return __byte_perm(word, 0, 0x4440 + position); }
// Shifts two bytes into a word from below. They are floats that are whole numbers, each kept to the type's range, and NaN gives zero.
// From sm_86 on it is one instruction.
DEVICE u32 shift_in_clamped(u8, u32 word, float high, float low) {
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
    return word;
}
DEVICE u32 shift_in_clamped(i8, u32 word, float high, float low) {
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(__float2int_rn(high)), "r"(__float2int_rn(low)));
    return word;
}
// bits & mask | set, in one instruction even where the last two are constants.
DEVICE u32 masked_or(u32 bits, u32 mask, u32 set) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(set));
    return bits;
}

// One hardware instruction each, good to about two units in the last place.
DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
// Good to two units in the last place, and zero for divisors above 2^126.
DEVICE float fast_divide(float a, float b) { return __fdividef(a, b); }

// A product that is rounded by itself, and never fused with an addition that follows it.
DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

// The greater or lesser value, or NaN if either is.
DEVICE float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a > b || a != a ? a : b;
#endif
}
DEVICE float min_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a < b || a != a ? a : b;
#endif
}

// Loads 16 aligned bytes. Gives zeros, and does not read `global`, unless `real`.
DEVICE void load_chunk(u32 (&to)[4], const void* global, bool real) {
    uint4 chunk = {};
    if (real) chunk = *(const uint4*)global;
    to[0] = chunk.x, to[1] = chunk.y, to[2] = chunk.z, to[3] = chunk.w;
}

// Asynchronous copies of 16 aligned bytes. A thread's copies have landed once it has committed them and
// waited until at most PENDING newer groups remain. Other threads see them after a barrier.

// Writes zeros, and does not read `global`, unless `real`.
DEVICE void copy_async(void* shared, const void* global, bool real) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
                 "r"(real ? 16 : 0));
#else
    *(uint4*)shared = real ? *(const uint4*)global : uint4{};
#endif
}
DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;");
#endif
}
template <int PENDING> DEVICE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// Matrix instructions, from sm_75 on, with the fragment layouts of PTX's `ldmatrix` and `mma.m16n8k16`.

#if __CUDA_ARCH__ >= 750
// Four 8x8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
DEVICE void load_matrices(u32 (&to)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}
DEVICE void load_matrices_transposed(u32 (&to)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// sums (16x8) += a (16x16) * b (16x8). The first argument only selects the element type.
DEVICE void multiply_add(f16, float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    UNROLL for (int half = 0; half < 2; half++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
#endif
}

// sums (16x8) += a (16x32) * b (32x8), with four 8-bit integers where the above has two halves. The sums wrap.
#if __CUDA_ARCH__ >= 800
#define MULTIPLY_BYTES(types)                                                                                       \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." types ".s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])                                                \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#define MULTIPLY_BYTES(types)                                                               \
    UNROLL for (int i = 0; i < 4; i++)                                                      \
        asm("mma.sync.aligned.m8n8k16.row.col.s32." types ".s32 {%0,%1}, {%2}, {%3}, {%0,%1};" \
            : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1])                              \
            : "r"(a[i]), "r"(i / 2 ? b1 : b0));
#endif
DEVICE void multiply_add(i8, i8, i32 (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) { MULTIPLY_BYTES("s8.s8") }
DEVICE void multiply_add(i8, u8, i32 (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) { MULTIPLY_BYTES("s8.u8") }
DEVICE void multiply_add(u8, i8, i32 (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) { MULTIPLY_BYTES("u8.s8") }
DEVICE void multiply_add(u8, u8, i32 (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) { MULTIPLY_BYTES("u8.u8") }
#undef MULTIPLY_BYTES
#endif

#if __CUDA_ARCH__ >= 800
DEVICE void multiply_add(bf16, float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#endif

#if KETCH_E4M3
// The shapes are those of 8-bit integers.
DEVICE void multiply_add(e4m3, float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#endif

// Clusters, from sm_90 on. A block receives others' stores through an mbarrier, eight aligned bytes of its shared memory
// that count them. One thread opens it before the cluster's barrier, and others may store only after that barrier.
// The barrier orders nothing else, because a fence over all memory would cost more than the exchange.

#if __CUDA_ARCH__ >= 900
DEVICE void cluster_arrive() {
    asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

DEVICE void open_mbarrier(void* mbarrier, u32 expected_bytes) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1;\nmbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                 ::"r"(shared_address(mbarrier)), "r"(expected_bytes) : "memory");
}

// Stores 16 aligned bytes in the cluster's block `rank`, at the place that `shared` has here, and counts them there.
DEVICE void store_in_cluster(void* shared, u32 rank, const float (&values)[4], void* mbarrier) {
    u32 place, counter;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(place) : "r"(shared_address(shared)), "r"(rank));
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(counter) : "r"(shared_address(mbarrier)), "r"(rank));
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, [%5];"
                 ::"r"(place), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(counter) : "memory");
}

// Waits until all the expected bytes have landed. Every thread of the cluster that stores or reads them takes part.
DEVICE void wait_for_mbarrier(void* mbarrier) {
    asm volatile("{\n.reg .pred done;\nagain:\nmbarrier.try_wait.parity.shared.b64 done, [%0], 0;\n@!done bra again;\n}"
                 ::"r"(shared_address(mbarrier)) : "memory");
}
#endif
