// Copies a tensor whose source is dense along x and whose destination is dense along y. Each block turns one square
// tile in shared memory, so that both its loads and its stores are of whole rows.

struct Arguments {
    char* to;
    const char* from;
    // In units, each a multiple of PACK.
    u64 width, height;
    // Bytes between rows: the destination's run along y, and the source's along x.
    i64 to_pitch, from_pitch;
    u64 rank;
    // The tiles along y, the tiles along x, and then the other axes.
    Axis axes[AXES];
};

constexpr u32 ROW = TILE / PACK;
constexpr u32 TURNS = TILE * ROW / THREADS;

// The packets of a row are permuted, so that reading down a column meets different banks.
DEVICE Packet* slot(u32 y, u32 packet) { return (Packet*)shared_memory() + y * ROW + (packet ^ y / PACK); }

KERNEL(THREADS, 4) void transpose(const Arguments args) {
    char* to = args.to;
    const char* from = args.from;
    u32 index = block_x();
    u64 width = args.width, height = args.height;
    UNROLL for (u32 level = 0; level < AXES; level++) {
        if (level >= args.rank) break;
        const u64 position = peel(args.axes[level], index);
        to += position * args.axes[level].to_stride;
        from += position * args.axes[level].from_stride;
        if (level == 0) height -= position * TILE;
        if (level == 1) width -= position * TILE;
    }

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
