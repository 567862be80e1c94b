// What the transposes share. The source is dense along x and the destination along y. Each block turns one tile in
// shared memory, so that both its loads and its stores are of whole rows.

struct Arguments {
    char* to;
    const char* from;
    // The source's first byte, and the one after its last.
    const char *from_start, *from_end;
    // In units.
    u64 width, height;
    // Bytes between rows: the destination's run along y, and the source's along x.
    i64 to_pitch, from_pitch;
    u64 rank;
    // The tiles along y, the tiles along x, and then the other axes.
    Axis axes[AXES];
};

struct Tile {
    char* to;
    const char* from;
    // Less than WIDTH and HEIGHT at the tensor's edges.
    u32 width, height;
};

DEVICE u32 lesser(u32 a, u32 b) { return a < b ? a : b; }

DEVICE Tile tile_of_block(const Arguments& args) {
    Tile tile = {args.to, args.from, (u32)args.width, (u32)args.height};
    u32 index = block_x();
    UNROLL for (u32 level = 0; level < AXES; level++) {
        if (level >= args.rank) break;
        const u32 position = peel(args.axes[level], index);
        tile.to += position * args.axes[level].to_stride;
        tile.from += position * args.axes[level].from_stride;
        if (level == 0) tile.height = lesser(tile.height - position * HEIGHT, HEIGHT);
        if (level == 1) tile.width = lesser(tile.width - position * WIDTH, WIDTH);
    }
    return tile;
}
