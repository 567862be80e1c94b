// Split float32: a float becomes a high and a low bfloat16, and three products on tensor cores stand for one.
// Only low x low is left out, so each term is good to about 2^-17. `weights/k_tiles.rs` splits weights in the same way.
//
// A low part may have either sign, so the two products with one, the corrections, must not turn an infinity into NaN:
// - Where products are exact, the high part is finite. An infinity is then all in the low part, and meets the other operand
//   just once. High x high goes first, so that a sum which overflows does so with the right sign.
// - Where PRODUCTS_OVERFLOW, a correction may itself be the opposite infinity. So the corrections are summed apart, the high
//   part keeps an infinity or a NaN, and high x high alone decides a sum that is not finite.

#include "common.cuh"

constexpr u32 HIGH = 0, LOW = 1, SPLIT_PRODUCTS = 3;

// The parts of A and of B in each product.
DEVICE u32 part_of_a(u32 product) { return product == 2 ? LOW : HIGH; }
DEVICE u32 part_of_b(u32 product) { return product == 1 ? LOW : HIGH; }

// Keeps a finite float from rounding to an infinity.
DEVICE float within_bf16(float value) { return isfinite(value) ? fmaxf(fminf(value, 0x1.fep127f), -0x1.fep127f) : value; }

// Gives each part of two floats as a word, with the first float's in the lower half.
DEVICE void split_pair(u32& high, u32& low, float first, float second, bool corrects_apart) {
    high = corrects_apart ? narrow_pair_bf16(within_bf16(first), within_bf16(second)) : narrow_pair_bf16_finite(first, second);
    low = narrow_pair_bf16(first - float_of(high << 16), second - float_of(high & 0xffff0000));
}

// Joins a sum of high x high and the corrections that were summed apart.
DEVICE void correct(float& sum, float corrections) { sum = isfinite(sum) ? sum + corrections : sum; }
