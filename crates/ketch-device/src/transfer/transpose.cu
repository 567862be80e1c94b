// Transposes square tiles whose rows are whole, aligned packets on both sides.

constexpr u32 ROW = WIDTH / PACK;
constexpr u32 TURNS = HEIGHT * ROW / THREADS;

// The packets of a row are permuted, so that reading down a column meets different banks.
DEVICE Packet* slot(u32 y, u32 packet) { return (Packet*)shared_memory() + y * ROW + (packet ^ y / PACK); }

KERNEL(THREADS, 4) void transpose(const Arguments args) {
    const auto [to, from, width, height] = tile_of_block(args);
    const u32 packet = thread_index() % ROW, first_row = thread_index() / ROW;
    Packet values[TURNS] = {};
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
        const u32 y = first_row + turn * (THREADS / ROW);
        if (y < height && packet * PACK < width) values[turn] = ((const Packet*)(from + y * args.from_pitch))[packet];
    }
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) *slot(first_row + turn * (THREADS / ROW), packet) = values[turn];
    sync_block();
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
        const u32 x = first_row + turn * (THREADS / ROW);
        const Packet value = gather([&](int i) { return ((const Unit*)slot(packet * PACK + i, x / PACK))[x % PACK]; });
        if (x < width && packet * PACK < height) ((Packet*)(to + x * args.to_pitch))[packet] = value;
    }
}
