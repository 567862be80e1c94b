// What the kernels of transfers share: walking strided axes, and moving whole packets.

// Outermost last. Strides are in bytes.
struct Axis {
    u64 size;
    // For any n below 2^31, n / size is n * multiplier >> shift.
    u64 multiplier;
    u64 shift;
    i64 to_stride;
    i64 from_stride;
};

// Gives the position along an axis, and leaves in `index` what remains for the axes outside it.
DEVICE u32 peel(const Axis axis, u32& index) {
    const u32 rest = (u64)index * (u32)axis.multiplier >> (u32)axis.shift;
    const u32 position = index - rest * (u32)axis.size;
    index = rest;
    return position;
}

struct alignas(16) u128 { u64 low, high; };

template <int BYTES> struct WordOf;
template <> struct WordOf<1> { typedef u8 Type; };
template <> struct WordOf<2> { typedef u16 Type; };
template <> struct WordOf<4> { typedef u32 Type; };
template <> struct WordOf<8> { typedef u64 Type; };
template <> struct WordOf<16> { typedef u128 Type; };

// A unit is the widest piece that lies whole on both sides, and a packet is what one thread stores at once.
typedef WordOf<UNIT>::Type Unit;
typedef WordOf<UNIT * PACK>::Type Packet;

// Makes a packet of the units that `unit(i)` gives. Shifts keep it in registers, where an array of bytes might not be.
template <class Load> DEVICE Packet gather(Load unit) {
#if PACK == 1
    return unit(0);
#elif UNIT == 8
    return {unit(0), unit(1)};
#else
    u32 words[4] = {};
    UNROLL for (int i = 0; i < PACK; i++) words[i * UNIT / 4] |= (u32)unit(i) << (i * UNIT % 4 * 8);
    return {words[0] | (u64)words[1] << 32, words[2] | (u64)words[3] << 32};
#endif
}
