// Between floats and the codes of 8-bit floats. `Minifloat` in `ketch-ir` has the same fields.

// If NAN_CODE is the sign bit alone, there is no negative zero. A number out of range that does not saturate gets BEYOND.
template <u32 MANTISSA, i32 LEAST_EXPONENT, u32 LARGEST, u32 BEYOND, u32 NAN_CODE> struct Fp8 {
    static constexpr u32 SIGN = 0x80, DROPPED_BITS = 23 - MANTISSA;
    // The type that the GPU can convert, if it is this.
    static constexpr bool IS_NATIVE = CONVERTS_E4M3 && LARGEST == 0x7e;
    typedef typename Choice<IS_NATIVE, e4m3, u8>::Type Native;

    // The bits have the code's meaning but for their bias, even where that makes them subnormal.
    static DEVICE float finite(u32 code) {
        return float_of((code & ~SIGN) << DROPPED_BITS | (code & SIGN) << 24) * float_of((253 + LEAST_EXPONENT) << 23);
    }

    static DEVICE float decode(u8 code) {
        if constexpr (IS_NATIVE) return widen_from(Native{}, code);
        else if constexpr (BEYOND != NAN_CODE) return widen(f16{(u16)(code << 8)});
        else return (NAN_CODE == SIGN ? code : code & ~SIGN) == NAN_CODE ? float_of(0x7fc00000) : finite(code);
    }

    template <bool SATURATES> static DEVICE u8 encode(float x) {
        if constexpr (IS_NATIVE && SATURATES) return narrow_to(Native{}, x);
        constexpr u32 LEAST_ROUNDER = (127 + LEAST_EXPONENT + DROPPED_BITS) << 23;
        const float size = fminf(fabsf(x), finite(LARGEST) * (SATURATES ? 1 : 2));
        // Adding the rounder leaves the nearest count of this binade's steps in its low bits.
        const u32 own_rounder = (bits_of(size) & 0x7f800000) + (DROPPED_BITS << 23), rounder = own_rounder > LEAST_ROUNDER ? own_rounder : LEAST_ROUNDER;
        const u32 steps = bits_of(size + float_of(rounder)) - rounder + ((rounder - LEAST_ROUNDER) >> DROPPED_BITS);
        const u32 code = x != x ? NAN_CODE : !SATURATES && steps > LARGEST ? BEYOND : steps;
        return NAN_CODE == SIGN && code == 0 ? 0 : code | (bits_of(x) >> 24 & SIGN);
    }
};

typedef Fp8<3, -6, 0x7e, 0x7f, 0x7f> F8E4M3Fn;
typedef Fp8<3, -7, 0x7f, 0x80, 0x80> F8E4M3Fnuz;
typedef Fp8<2, -14, 0x7b, 0x7c, 0x7e> F8E5M2;
typedef Fp8<2, -15, 0x7f, 0x80, 0x80> F8E5M2Fnuz;
