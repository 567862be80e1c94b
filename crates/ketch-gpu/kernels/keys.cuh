// Unsigned integers in the order of the values of Number, which IS_FLOAT or not. Both zeros are equal, and NaN is largest.

typedef Choice<sizeof(Number) == 8, u64, u32>::Type Key;
constexpr Key TOP_BIT = (Key)1 << (8 * sizeof(Key) - 1);

DEVICE Key key_of(Number x) {
#if IS_FLOAT
    const Key bits = reinterpret<Key>(x);
    return x != x ? ~(Key)0 : x < 0 ? ~bits : bits | TOP_BIT;
#else
    return (Key)x ^ (IS_SIGNED<Number> ? TOP_BIT : 0);
#endif
}
