// Transposes rows that start and end anywhere, yet loads and stores aligned packets. A row of the source keeps its
// misalignment in shared memory, and only the ends of the destination's rows are stored by unit. Where those rows abut,
// one packet holds the end of a row and the start of the next.
//
// On either side, rows that are PACK apart are misaligned alike. A thread keeps to such rows of the destination, so it
// works out only once where its units lie.

typedef WordOf<WORD>::Type Word;
constexpr u32 PACKET = sizeof(Packet), WORDS = PACKET / WORD;
// A misaligned row of the source reaches into one more packet.
constexpr u32 LOADS_IN_ROW = WIDTH / PACK + 1, STORES_IN_ROW = HEIGHT / PACK;
constexpr u32 TURNS = (HEIGHT * LOADS_IN_ROW + THREADS - 1) / THREADS;
static_assert(THREADS / STORES_IN_ROW % PACK == 0 && THREADS / PACK % PACK == 0, "a thread's rows must be alike");

DEVICE u32 misalignment(const char* start, u32 row, i64 pitch) { return ((u32)(u64)start + row * (u32)pitch) % PACKET; }

// Neighbouring rows, and rows PACK apart, are an odd number of words apart, and so start in different banks.
DEVICE u32 row_offset(u32 y) { return y * (LOADS_IN_ROW * PACKET + WORD) + y / PACK * WORD; }

// Where the first unit of a row of the source lies in shared memory.
DEVICE u32 first_unit(const Arguments& args, const Tile& tile, u32 y) {
    return row_offset(y) + misalignment(tile.from, y, args.from_pitch);
}

DEVICE Unit unit_at(u32 first, u32 x) { return *(const Unit*)(shared_memory() + first + x * UNIT); }

struct Load {
    const char* from;
    char* to;
    // Whether the packet holds any of the tile.
    bool needed;
};

DEVICE Load load_of_turn(const Arguments& args, const Tile& tile, u32 turn) {
    const u32 index = thread_index() + turn * THREADS, y = index / LOADS_IN_ROW, byte = index % LOADS_IN_ROW * PACKET;
    const i32 in_row = byte - misalignment(tile.from, y, args.from_pitch);
    const bool needed = y < tile.height && in_row < (i32)(tile.width * UNIT);
    return {tile.from + y * args.from_pitch + in_row, shared_memory() + row_offset(y) + byte, needed};
}

DEVICE void load_tile(const Arguments& args, const Tile& tile) {
    struct alignas(PACKET) Words { Word at[WORDS]; } values[TURNS] = {};
    // A bit for each turn. A packet is cut if it reaches outside the source, which only its first and last can.
    u32 whole = 0, cut = 0;
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
        const Load load = load_of_turn(args, tile, turn);
        const bool inside = load.from >= args.from_start && load.from <= args.from_end - PACKET;
        if (load.needed && inside) values[turn] = *(const Words*)load.from;
        whole |= (load.needed && inside) << turn;
        cut |= (load.needed && !inside) << turn;
    }
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
        Word* const to = (Word*)load_of_turn(args, tile, turn).to;
        if (!(whole >> turn & 1)) continue;
        UNROLL for (u32 word = 0; word < WORDS; word++) to[word] = values[turn].at[word];
    }
    NO_UNROLL for (u32 turn = 0; cut >> turn; turn++) {
        if (!(cut >> turn & 1)) continue;
        const Load load = load_of_turn(args, tile, turn);
        UNROLL for (u32 byte = 0; byte < PACKET; byte += UNIT) {
            const char* const from = load.from + byte;
            if (from >= args.from_start && from < args.from_end) *(Unit*)(load.to + byte) = *(const Unit*)from;
        }
    }
}

// The units of a row of the destination that fill aligned packets.
struct Body { u32 start, end; };

DEVICE Body body_of_row(const Arguments& args, const Tile& tile, u32 x) {
    const u32 start = lesser((PACKET - misalignment(tile.to, x, args.to_pitch)) % PACKET / UNIT, tile.height);
    return {start, start + (tile.height - start) / PACK * PACK};
}

DEVICE bool rows_abut(const Arguments& args, const Tile& tile) { return args.to_pitch == tile.height * UNIT; }

DEVICE void store_bodies(const Arguments& args, const Tile& tile) {
    constexpr u32 STEP = THREADS / STORES_IN_ROW;
    const u32 first_row = thread_index() / STORES_IN_ROW;
    const Body body = body_of_row(args, tile, first_row);
    const u32 y = body.start + thread_index() % STORES_IN_ROW * PACK;
    if (y >= (rows_abut(args, tile) ? tile.height : body.end)) return;
    u32 firsts[PACK];
    UNROLL for (u32 i = 0; i < PACK; i++) {
        const bool is_in_next = y + i >= tile.height;
        firsts[i] = first_unit(args, tile, y + i - (is_in_next ? tile.height : 0)) + (first_row + is_in_next) * UNIT;
    }
    const u32 last_row = first_row + (y >= body.end);
    char* to = tile.to + first_row * args.to_pitch + y * UNIT;
    UNROLL for (u32 x = 0; x < WIDTH; x += STEP, to += STEP * args.to_pitch) {
        if (last_row + x >= tile.width) break;
        *(Packet*)to = gather([&](int i) { return unit_at(firsts[i], x); });
    }
}

DEVICE void store_ends(const Arguments& args, const Tile& tile) {
    constexpr u32 STEP = THREADS / PACK;
    const u32 first_row = thread_index() / PACK;
    const Body body = body_of_row(args, tile, first_row);
    const u32 head = thread_index() % PACK, tail = body.end + head;
    const u32 first_head = first_unit(args, tile, head), first_tail = first_unit(args, tile, tail);
    Unit* to = (Unit*)(tile.to + first_row * args.to_pitch);
    for (u32 x = first_row; x < tile.width; x += STEP, to += STEP / UNIT * args.to_pitch) {
        if (head < body.start && (x == 0 || !rows_abut(args, tile))) to[head] = unit_at(first_head, x);
        if (tail < tile.height && (x + 1 == tile.width || !rows_abut(args, tile))) to[tail] = unit_at(first_tail, x);
    }
}

KERNEL(THREADS, 4) void ragged(const Arguments args) {
    const Tile tile = tile_of_block(args);
    load_tile(args, tile);
    sync_block();
    store_bodies(args, tile);
    store_ends(args, tile);
}
