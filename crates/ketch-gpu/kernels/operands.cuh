// Brings a product's operands into slabs, with the last LOADERS threads of the block.
//
// For each batch, the left operand has ROWS x DEPTH elements and the right one COLUMNS x DEPTH. Each is either copied
// (`left_chunk`, `right_chunk` give addresses), computed (`Left`, `Right`, in vectors of DEPTH_WIDTH), or, for
// weights, PACKED into slabs already. A cluster of SPLIT blocks shares one tile's depth. Shared memory holds STAGES
// stages of STAGE_SLABS slabs each; if RESIDENT, that is all that a block ever needs.

#define SLABS ((DEPTH + SLAB_DEPTH - 1) / SLAB_DEPTH)
#define STEPS ((SLABS + SPLIT * STAGE_SLABS - 1) / (SPLIT * STAGE_SLABS))
#define PADDED_COLUMNS ((COLUMNS + BAND - 1) / BAND * BAND)

// A product lets the next kernel start only once it is running itself. Blocks that queue several kernels ahead take
// whatever places come free, and so pile up on a few multiprocessors.
DEVICE void take_turn() {
    wait_for_previous_kernel();
    release_next_kernel();
}

DEVICE u32 loader_index() { return thread_index() - (THREADS - LOADERS); }
// A depth that varies may not even fill the first stages.
DEVICE bool has_depth(const Arguments& args, Offset k) {
    return (!DEPTH_VARIES && DEPTH % (SLAB_DEPTH * SPLIT * STAGE_SLABS) == 0) || k < DEPTH;
}

// Starts copying LINES rows of a slab. `chunk(row, k, real)` gives the address of a row's elements from chunk k on.
// A rehearsal only works out the addresses, so that the real thing finds most of that done.
template <u32 LINES, bool REHEARSE = false, class Chunk>
DEVICE void copy_rows(const Arguments& args, char* to, Offset slab, Chunk chunk) {
    const Offset k = slab * ROW_CHUNKS + loader_index() % ROW_CHUNKS;
    UNROLL for (u32 first = 0; first < LINES; first += LOADERS / ROW_CHUNKS) {
        const u32 row = first + loader_index() / ROW_CHUNKS;
        if (first + LOADERS / ROW_CHUNKS > LINES && row >= LINES) break;
        bool real = has_depth(args, k * CHUNK);
        const void* from = chunk(row, k, real);
        if (!REHEARSE) copy_async(to + swizzled(loader_index() / ROW_CHUNKS, loader_index() % ROW_CHUNKS) + first * ROW_BYTES, from, real);
        else settle(from);
    }
}

// Computes LINES rows of a slab. `line(row)` gives the operand's row or column, which must exist.
template <class Operand, class Element, u32 LINES, class Line>
DEVICE void compute_rows(const Arguments& args, char* to, Offset batch, Offset slab, Line line) {
    constexpr u32 VECTORS = CHUNK / DEPTH_WIDTH, TURNS = (LINES * ROW_CHUNKS + LOADERS - 1) / LOADERS;
    // Single elements are not neighbours along the depth, so neighbouring threads take neighbouring rows instead.
    // With a thread for each row, all arithmetic on the depth then folds to constants.
    const auto row = [](u32 turn) {
        return LINES == LOADERS && DEPTH_WIDTH == 1 ? loader_index()
               : DEPTH_WIDTH == 1                   ? (turn * LOADERS + loader_index()) % LINES
                                                    : (turn * LOADERS + loader_index()) / ROW_CHUNKS;
    };
    const auto chunk = [](u32 turn) {
        return LINES == LOADERS && DEPTH_WIDTH == 1 ? turn
               : DEPTH_WIDTH == 1                   ? (turn * LOADERS + loader_index()) / LINES
                                                    : loader_index() % ROW_CHUNKS;
    };
    const auto exists = [](u32 turn) { return (turn + 1) * LOADERS <= LINES * ROW_CHUNKS || turn * LOADERS + loader_index() < LINES * ROW_CHUNKS; };
    const auto depth = [&](u32 turn, u32 vector) { return slab * SLAB_DEPTH + chunk(turn) * CHUNK + vector * DEPTH_WIDTH; };

    Operand operands[TURNS][VECTORS];
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) EACH(VECTORS) {
        if (!exists(turn)) continue;
        // Past the depth it loads the first vector again, which spares a branch.
        operands[turn][e].locate(args, batch, line(row(turn)), has_depth(args, depth(turn, e)) ? depth(turn, e) / DEPTH_WIDTH : 0);
        operands[turn][e].fetch(args);
    }
    UNROLL for (u32 turn = 0; turn < TURNS; turn++) {
        if (!exists(turn)) continue;
        Sum elements[CHUNK];
        UNROLL for (u32 vector = 0; vector < VECTORS; vector++) {
            Sum values[DEPTH_WIDTH];
            operands[turn][vector].evaluate(args, values);
            EACH(DEPTH_WIDTH) elements[vector * DEPTH_WIDTH + e] = has_depth(args, depth(turn, vector)) ? values[e] : 0;
        }
        store_pack<CHUNK>((Element*)(to + swizzled(row(turn), chunk(turn))), elements);
    }
}

#ifndef LEFT_MAP
template <bool REHEARSE = false> DEVICE void load_left(const Arguments& args, const Tile& tile, char* to, Offset slab) {
#if LEFT_COPIED
    copy_rows<TILE_ROWS, REHEARSE>(args, to, slab, [&](u32 row, Offset k, bool& real) {
        real &= tile.has_row(args, row);
        return left_chunk(args, tile.batch, tile.first_row + row, k, real);
    });
#else
    if (REHEARSE) return;
    compute_rows<Left, LeftElement, TILE_ROWS>(args, to, tile.batch, slab, [&](u32 row) { return tile.has_row(args, row) ? tile.first_row + row : 0; });
#endif
}
#endif

#if PACKED
DEVICE const char* packed_slab(const Arguments& args, const Tile& tile, Offset slab) {
    return (const char*)(WEIGHTS + ((tile.batch * SLABS + slab) * PADDED_COLUMNS + tile.first_column) * SLAB_DEPTH);
}
#endif

DEVICE void load_right(const Arguments& args, const Tile& tile, char* to, Offset slab) {
#if PACKED
    UNROLL for (u32 first = 0; first < RIGHT_BYTES; first += 16 * LOADERS) {
        const u32 at = first + 16 * loader_index();
        if (first + 16 * LOADERS > RIGHT_BYTES && at >= RIGHT_BYTES) break;
        const bool has_slab = SLABS % (SPLIT * STAGE_SLABS) == 0 || slab < SLABS;
        const bool has_row = PADDED_COLUMNS % TILE_COLUMNS == 0 || tile.first_column + at / ROW_BYTES < PADDED_COLUMNS;
        copy_async(to + at, packed_slab(args, tile, slab) + at, has_slab && has_row);
    }
#elif RIGHT_COPIED
    copy_rows<TILE_COLUMNS>(args, to, slab, [&](u32 row, Offset k, bool& real) {
        real &= tile.has_column(args, shuffled_column(row));
        return right_chunk(args, tile.batch, tile.first_column + shuffled_column(row), k, real);
    });
#else
    compute_rows<Right, RightElement, TILE_COLUMNS>(args, to, tile.batch, slab, [&](u32 row) {
        return tile.has_column(args, shuffled_column(row)) ? tile.first_column + shuffled_column(row) : 0;
    });
#endif
}

// Asks L2 for the weights that do not fit the stages. The blocks that share them each ask for a part.
DEVICE void prefetch_weights(const Arguments& args, const Tile& tile, Offset first_slab) {
#if PACKED && !RESIDENT
    const Offset down = (ROWS + TILE_ROWS - 1) / TILE_ROWS, lines = (STEPS - STAGES) * STAGE_SLABS * TILE_COLUMNS;
    if (STEPS <= STAGES) return;
    NO_UNROLL for (Offset line = tile.first_row / TILE_ROWS * LOADERS + loader_index(); line < lines; line += down * LOADERS) {
        const Offset slab = first_slab + STAGES * STAGE_SLABS + line / TILE_COLUMNS, row = line % TILE_COLUMNS;
        if (slab < SLABS && tile.first_column + row < PADDED_COLUMNS) prefetch(packed_slab(args, tile, slab) + row * ROW_BYTES);
    }
#endif
}
