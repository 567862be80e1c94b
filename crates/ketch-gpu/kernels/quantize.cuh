// Between floats and 8-bit codes, with few instructions that convert. On most cards those issue at an eighth of the pace of arithmetic.
//
// A float near ROUNDER has no bits for a fraction, so adding that rounds to a whole number, with ties to even. The sum is called
// the raised number, and its low bits are that whole number.

constexpr float ROUNDER = 0x1.8p23f;

DEVICE float raised(float x) { return x + ROUNDER; }

// Keeps a raised number to what a Code can be less its zero point. NaN gives code 0, unless the number IS_FINITE anyway.
template <class Code, bool IS_FINITE> DEVICE float within_codes(float raised, float zero) {
    constexpr float LEAST = (Code)-1 < 0 ? -128 : 0;
    const float clamped = fminf(fmaxf(raised, ROUNDER + LEAST - zero), ROUNDER + LEAST + 255 - zero);
    return IS_FINITE || LEAST == 0 || raised == raised ? clamped : ROUNDER - zero;
}

template <class Code> DEVICE Code code_of(float clamped, Code zero) { return (Code)(bits_of(clamped) + zero); }
DEVICE float unclamped_code(float raised, float zero) { return raised - (ROUNDER - zero); }

// Each of these is `code - other_zero`. The first takes the code before it has become a byte.
DEVICE float difference(float clamped, float zero, float other_zero) { return clamped - (ROUNDER - zero + other_zero); }
DEVICE float difference(u8 code, float other_zero) { return float_of(0x4b000000u | code) - (0x1p23f + other_zero); }
DEVICE float difference(i8 code, float other_zero) { return float_of(0x4b000080u ^ (u8)code) - (0x1.0001p23f + other_zero); }
