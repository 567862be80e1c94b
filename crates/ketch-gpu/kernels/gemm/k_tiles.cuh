// What a block of a GEMM kernel works on, and how its operands lie in shared memory.
//
// For each batch, A has `args.m` x `args.k` elements and B has `args.n` x `args.k`. A block makes a tile of TILE_M x TILE_N
// results, and takes K a K tile at a time. With split-K, SPLIT_K blocks share the tile's K.
//
// Three types are kept apart. An operand lies in memory and in K tiles as its Storage. It is multiplied as its Element,
// which is a float of 32, 16 or 8 bits or an 8-bit integer, and products are summed in Accumulator. Fused code gives
// Elements as Numbers: accumulators, or the codes of 8-bit floats.

#include "cluster.cuh"
#include "common.cuh"

// How an operand gets into a K tile.
enum class Supply {
    Packed,    // Weights that lie as K tiles already, from `weights(args)` on.
    Codes,     // Weights of 4 bits in the format `Codes`, which are unpacked on the way.
    Tma,       // A matrix that `map(args)` describes. If it DIES here, L2 gives its lines up first.
    Copied,    // Asynchronous copies from where `chunk(...)` says.
    Computed,  // Through registers, from `Compute` in vectors of K_WIDTH, for what cannot be copied.
};
struct alignas(64) TensorMap { u64 words[16]; };

#include "config"

// A K tile has 128 bytes of Elements for each line, which are four fragments' worth.
constexpr u32 TILE_K = 128 / sizeof(A::Element), FRAGMENTS_IN_K_TILE = 4;
constexpr u32 CHUNK_BYTES = 16, BAND = 32;
// The neighbouring columns in a run of a lane's accumulators. It takes B's order of columns to make more than a pair.
constexpr u32 RUN_COLUMNS = SHUFFLES_COLUMNS ? 8 : 2;
// Those blocks are a cluster where the GPU has clusters. Elsewhere they meet in memory, as `gemm/split_k.cuh` says.
constexpr u32 CLUSTER_K = HAS_CLUSTERS ? SPLIT_K : 1;

static_assert(sizeof(A::Element) == sizeof(B::Element), "both operands advance through K together");
static_assert(STAGES * STAGE_K_TILES > 0, "there is room for a K tile");

// A block's position in the GEMM.
struct Tile {
    Offset batch, first_row, first_column;

    DEVICE Tile(const Arguments& args, Offset number) {
        const Offset across = (args.n + TILE_N - 1) / TILE_N, down = (args.m + TILE_M - 1) / TILE_M;
        first_column = number % across * TILE_N;
        first_row = number / across % down * TILE_M;
        batch = number / across / down;
    }
    DEVICE bool has_row(const Arguments& args, u32 row) const { return args.m % TILE_M == 0 || first_row + row < args.m; }
    DEVICE bool has_column(const Arguments& args, u32 column) const { return args.n % TILE_N == 0 || first_column + column < args.n; }
};

DEVICE u32 cluster_rank() { return CLUSTER_K > 1 ? block_z() : 0; }

// A block goes through `args.steps` stages of STAGE_K_TILES, from here on. The last may reach past K.
DEVICE Offset first_k_tile(const Arguments& args) { return (SPLIT_K > 1 ? block_z() : 0) * args.steps * STAGE_K_TILES; }
DEVICE bool has_k(const Arguments& args, Offset k) { return STEPS_FILL_K || k < args.k; }

// An operand's part of a K tile: a row of 16-byte chunks for each of its lines.
//
// If the operand TRANSFORMS, the rows hold the raw Storage that it is computed from, of which each element may serve REPEATS
// neighbours. They are then wider or narrower than 128 bytes. Wider ones are cut into panels of that width.
template <class Operand, u32 LINE_COUNT> struct OperandTile : Operand {
    static constexpr u32 LINES = LINE_COUNT;
    // The K that one chunk covers.
    static constexpr u32 CHUNK_K = CHUNK_BYTES / sizeof(typename Operand::Storage) * Operand::REPEATS;
    static constexpr u32 ROW_CHUNKS = TILE_K / CHUNK_K, PANEL_CHUNKS = ROW_CHUNKS < 8 ? ROW_CHUNKS : 8;
    static constexpr u32 ROW_BYTES = PANEL_CHUNKS * CHUNK_BYTES, PANELS = ROW_CHUNKS / PANEL_CHUNKS;
    static constexpr u32 PANEL_BYTES = LINES * ROW_BYTES, BYTES = PANELS * PANEL_BYTES;

    static_assert(Operand::TRANSFORMS == IS_PRESENT<typename Operand::Transform>, "a transform comes with its code");
    static_assert((Operand::SUPPLY == Supply::Computed) == IS_PRESENT<typename Operand::Compute>, "so does a computed operand");
    static_assert(IS_POWER_OF_TWO<ROW_CHUNKS>, "a row is whole chunks");
    static_assert(Operand::TRANSFORMS || ROW_CHUNKS == 8, "what is not transformed lies as tensor cores take it");
    static_assert(!Operand::TRANSFORMS || Operand::SUPPLY == Supply::Copied || Operand::SUPPLY == Supply::Tma, "raw bytes are copied");
    static_assert(Operand::SUPPLY != Supply::Tma || PANEL_CHUNKS == 8, "TMA's boxes are 128 bytes wide");

    // Where a chunk lies. The exclusive-or spreads each column of chunks over all the banks, as TMA and `wgmma` expect.
    static DEVICE u32 position(u32 row, u32 chunk) {
        const u32 panel = PANELS == 1 ? 0 : chunk / 8, column = PANELS == 1 ? chunk : chunk % 8;
        return panel * PANEL_BYTES + row * ROW_BYTES + (column ^ row / (8 / PANEL_CHUNKS) % PANEL_CHUNKS) * CHUNK_BYTES;
    }
};

// Each of these also says which of the operand's lines a row holds.

// With a halo, A is not in the K tiles.
struct TileA : OperandTile<A, HALO_BYTES == 0 ? TILE_M : 0> {
    static constexpr u32 OFFSET = 0;
    // Whether the warps read it themselves, even with `wgmma`.
    static constexpr bool PASSES_REGISTERS = TRANSFORMS || sizeof(Element) == 4;

    static DEVICE bool has_line(const Arguments& args, const Tile& tile, u32 row) { return tile.has_row(args, row); }
    static DEVICE Offset line(const Tile& tile, u32 row) { return tile.first_row + row; }
};

struct TileB : OperandTile<B, TILE_N> {
    static constexpr u32 OFFSET = TileA::BYTES;
    static constexpr bool PASSES_REGISTERS = false;

    // A thread's accumulators come from rows 2t and 2t + 1 of every eight, and this order makes those eight neighbouring
    // columns, which it can store at once. `weights/k_tiles.rs` has its twin.
    static DEVICE u32 shuffled_column(u32 row) { return row / BAND * BAND + row % 8 / 2 * 8 + row % BAND / 8 * 2 + row % 2; }
    static DEVICE bool has_line(const Arguments& args, const Tile& tile, u32 row) { return tile.has_column(args, shuffled_column(row)); }
    static DEVICE Offset line(const Tile& tile, u32 row) { return tile.first_column + shuffled_column(row); }
};

// Shared memory starts with STAGES stages, each of which has its K tiles and then any halo. If RESIDENT, those hold all of a
// block's K, and none is used twice.
constexpr u32 K_TILE_BYTES = TileA::BYTES + TileB::BYTES, STAGE_BYTES = STAGE_K_TILES * K_TILE_BYTES + HALO_BYTES;
static_assert(STAGES * STAGE_BYTES <= SHARED_BYTES, "the stages fit");

DEVICE char* stage_of_step(Offset step) { return shared_memory() + step % STAGES * STAGE_BYTES; }
