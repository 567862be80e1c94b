// Between floats and 8-bit codes, with no instruction that converts. Those issue at an eighth of the pace of arithmetic.
//
// A float near ROUNDER has no bits for a fraction, so adding that rounds to a whole number, with ties to even. The sum is called
// the raised number, and its low bits are that whole number.

constexpr float ROUNDER = 0x1.8p23f;

// `x` rounded, and kept to what a Code can be less its zero point. NaN gives code 0, unless `x` IS_FINITE anyway.
template <class Code, bool IS_FINITE> DEVICE float raised_difference(float x, float zero) {
    constexpr float LEAST = (Code)-1 < 0 ? -128 : 0;
    const float raised = fminf(fmaxf(x + ROUNDER, ROUNDER + LEAST - zero), ROUNDER + LEAST + 255 - zero);
    return IS_FINITE || LEAST == 0 || x == x ? raised : ROUNDER - zero;
}

template <class Code> DEVICE Code code_of(float raised, Code zero) { return (Code)(bits_of(raised) + zero); }

// Each of these is `code - other_zero`. The first takes the code before it has become a byte.
DEVICE float difference(float raised, float zero, float other_zero) { return raised - (ROUNDER - zero + other_zero); }
DEVICE float difference(u8 code, float other_zero) { return float_of(0x4b000000u | code) - (0x1p23f + other_zero); }
DEVICE float difference(i8 code, float other_zero) { return float_of(0x4b000080u ^ (u8)code) - (0x1.0001p23f + other_zero); }
