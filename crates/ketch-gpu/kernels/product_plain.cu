// Matrix products and convolutions with ordinary arithmetic, exact in the type Number.
//
// For each batch, `Left` gives ROWS x DEPTH elements and `Right` COLUMNS x DEPTH, in vectors of DEPTH_WIDTH. A block
// makes a TILE x TILE part of the result, which `Result` takes in vectors of WIDTH. Each thread sums a 4 x 4 patch.
// With a small tile, several threads share a patch and each takes a slice of the depth.

constexpr u32 PATCHES = TILE / 4 * (TILE / 4), SLICES = THREADS / PATCHES;
constexpr u32 STEP = 1024 / TILE;  // The depth in shared memory at one time.
constexpr u32 PITCH = TILE + 4;

// One operand's part of a step, on its way through registers into shared memory, where it lies depth first.
template <class Operand> struct Loader {
    static constexpr u32 ACROSS = STEP / DEPTH_WIDTH, LOADS = TILE * ACROSS / THREADS;
    Operand operands[LOADS];
    bool real[LOADS];

    DEVICE void fetch(const Arguments& args, Offset batch, Offset first, Offset end, Offset depth) {
        UNROLL for (u32 i = 0; i < LOADS; i++) {
            const u32 item = i * THREADS + thread_index();
            const Offset line = first + item / ACROSS, k = depth / DEPTH_WIDTH + item % ACROSS;
            real[i] = line < end && k < DEPTH / DEPTH_WIDTH;
            if (!real[i]) continue;
            operands[i].locate(args, batch, line, k);
            operands[i].fetch(args);
        }
    }

    DEVICE void deposit(const Arguments& args, Number* tile) {
        UNROLL for (u32 i = 0; i < LOADS; i++) {
            const u32 item = i * THREADS + thread_index();
            Number values[DEPTH_WIDTH] = {};
            if (real[i]) operands[i].evaluate(args, values);
            EACH(DEPTH_WIDTH) tile[(item % ACROSS * DEPTH_WIDTH + e) * PITCH + item / ACROSS] = values[e];
        }
    }
};

KERNEL(THREADS, 1) void product_plain(const Arguments args) {
    release_next_kernel();
    const Offset across = (COLUMNS + TILE - 1) / TILE, down = (ROWS + TILE - 1) / TILE;
    const Offset first_column = block_x() % across * TILE, first_row = block_x() / across % down * TILE;
    const Offset batch = block_x() / across / down;
    const u32 patch = thread_index() % PATCHES, slice = thread_index() / PATCHES;
    const u32 row = patch / (TILE / 4) * 4, column = patch % (TILE / 4) * 4;
    Number *left_tile = (Number*)shared_memory(), *right_tile = left_tile + STEP * PITCH;
    wait_for_previous_kernel();

    Loader<Left> left;
    Loader<Right> right;
    const auto fetch = [&](Offset depth) {
        left.fetch(args, batch, first_row, ROWS, depth);
        right.fetch(args, batch, first_column, COLUMNS, depth);
    };
    Number sums[4][4] = {};
    fetch(0);
    NO_UNROLL for (Offset depth = 0; depth < DEPTH; depth += STEP) {
        left.deposit(args, left_tile);
        right.deposit(args, right_tile);
        sync_block();
        fetch(depth + STEP);
        UNROLL for (u32 k = 0; k < STEP; k += SLICES) {
            Pack<Number, 4> a, b;
            a.load<4>(left_tile + (k + slice) * PITCH + row, true);
            b.load<4>(right_tile + (k + slice) * PITCH + column, true);
            UNROLL for (u32 i = 0; i < 4; i++) EACH(4) sums[i][e] += a[i] * b[e];
        }
        sync_block();
    }

    Number* partial = (Number*)shared_memory();
    UNROLL for (u32 i = 0; i < 4; i++) store_pack<4>(partial + (slice * TILE + row + i) * TILE + column, sums[i]);
    sync_block();
    for (u32 at = thread_index() * WIDTH; at < TILE * TILE; at += THREADS * WIDTH) {
        if (first_row + at / TILE >= ROWS || first_column + at % TILE >= COLUMNS) continue;
        Result result;
        result.locate(args, batch, first_row + at / TILE, (first_column + at % TILE) / WIDTH);
        result.fetch(args);
        Number values[WIDTH] = {};
        UNROLL for (u32 other = 0; other < SLICES; other++) EACH(WIDTH) values[e] += partial[other * TILE * TILE + at + e];
        result.store(args, values);
    }
}
