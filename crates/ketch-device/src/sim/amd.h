// What the simulator's prelude lacks for AMD GPUs: the builtins that `hip/fragments.h` uses.

typedef u16 MatrixHalf;

// `wave.rs` has the layout of the words.
template <class Operand, class Sums>
SIM_UNCHECKED Sums sim_product(sim::Meeting meeting, Operand a, Operand b, Sums c, u32 line, bool a_signed = true, bool b_signed = true) {
    u32 words[32] = {};
    __builtin_memcpy(words, &c, sizeof c);
    __builtin_memcpy(words + 8, &a, sizeof a);
    __builtin_memcpy(words + 16, &b, sizeof b);
    words[24] = a_signed, words[25] = b_signed;
    sim::calls.meet(meeting, line, words);
    __builtin_memcpy(&c, words, sizeof c);
    return c;
}

#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, ...) sim_product(sim::PRODUCT_F16, a, b, c, __LINE__)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, ...) sim_product(sim::PRODUCT_BF16, a, b, c, __LINE__)
#define __builtin_amdgcn_mfma_i32_16x16x16i8(a, b, c, ...) sim_product<i32>(sim::PRODUCT_BYTES, a, b, c, __LINE__)
#define __builtin_amdgcn_mfma_i32_16x16x32_i8(a, b, c, ...) sim_product<i64>(sim::PRODUCT_BYTES, a, b, c, __LINE__)
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(a, b, c, ...) sim_product<i64>(sim::PRODUCT_FP8, a, b, c, __LINE__)
#define __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(a, b, c) sim_product(sim::PRODUCT_FP8, a, b, c, __LINE__)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c) sim_product(sim::PRODUCT_F16, a, b, c, __LINE__)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, c) sim_product(sim::PRODUCT_BF16, a, b, c, __LINE__)
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(a_signed, a, b_signed, b, c, clamp) \
    sim_product(sim::PRODUCT_BYTES, a, b, c, __LINE__, a_signed, b_signed)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 __builtin_amdgcn_wmma_f32_16x16x16_f16_w32
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32
#define __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12 __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32

template <class Pair> SIM_UNCHECKED float __builtin_amdgcn_fdot2(Pair a, Pair b, float sum, bool) {
    return sum + widen(f16{a[0]}) * widen(f16{b[0]}) + widen(f16{a[1]}) * widen(f16{b[1]});
}
template <class Byte> SIM_UNCHECKED u32 sim_dot(u32 a, u32 b, u32 sum, bool) {
    for (u32 bit = 0; bit < 32; bit += 8) sum += Byte(a >> bit) * Byte(b >> bit);
    return sum;
}
#define __builtin_amdgcn_sdot4 sim_dot<i8>
#define __builtin_amdgcn_udot4 sim_dot<u8>

