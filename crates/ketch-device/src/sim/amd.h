// What the simulator's prelude lacks for AMD GPUs: their number of lanes, and the builtins that `hip/fragments.h` uses.

constexpr int LANES = GFX < 0x1000 ? 64 : 32;

typedef u16 MatrixHalf;

// `wave.rs` has the layout of the words.
template <class Operand, class Sums> SIM_UNCHECKED Sums sim_product(sim::Meeting meeting, Operand a, Operand b, Sums c, u32 line) {
    u32 words[24] = {};
    __builtin_memcpy(words, &c, sizeof c);
    __builtin_memcpy(words + 8, &a, sizeof a);
    __builtin_memcpy(words + 16, &b, sizeof b);
    sim::calls.meet(meeting, line, words);
    __builtin_memcpy(&c, words, sizeof c);
    return c;
}

#define __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, ...) sim_product(sim::PRODUCT_F16, a, b, c, __LINE__)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, ...) sim_product(sim::PRODUCT_BF16, a, b, c, __LINE__)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c) sim_product(sim::PRODUCT_F16, a, b, c, __LINE__)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, c) sim_product(sim::PRODUCT_BF16, a, b, c, __LINE__)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, c) sim_product(sim::PRODUCT_F16, a, b, c, __LINE__)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(a, b, c) sim_product(sim::PRODUCT_BF16, a, b, c, __LINE__)

template <class Pair> SIM_UNCHECKED float __builtin_amdgcn_fdot2(Pair a, Pair b, float sum, bool) {
    return sum + widen(f16{a[0]}) * widen(f16{b[0]}) + widen(f16{a[1]}) * widen(f16{b[1]});
}

