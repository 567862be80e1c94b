// A ring of stages that producers fill, by TMA where they can. Each has a `full` mbarrier, which completes when its K tile has
// landed, and an `empty` one, which completes when that has been multiplied.

#include "gemm/epilogue.cuh"
#include "gemm/operands.cuh"

// The mbarriers come last in shared memory.
constexpr u32 MBARRIERS_OFFSET = STAGES * STAGE_BYTES > PARTIAL_END ? STAGES * STAGE_BYTES : PARTIAL_END;
// With MULTICAST, each of a cluster's two blocks fetches half of the weights for both.
constexpr u32 PARTNERS = MULTICAST ? 2 : 1;

static_assert(RESIDENT || STAGES >= 2, "one stage is filled while another is multiplied");
static_assert(STAGE_K_TILES == 1, "each K tile has its own mbarriers");
static_assert(MBARRIERS_OFFSET + 2 * STAGES * MBARRIER_BYTES <= SHARED_BYTES, "the mbarriers fit");

// A position in the ring.
struct Ring {
    u32 stage = 0, round = 0;

    DEVICE char* k_tile() const { return shared_memory() + stage * K_TILE_BYTES; }
    DEVICE u32 full() const { return shared_address(shared_memory()) + MBARRIERS_OFFSET + stage * MBARRIER_BYTES; }
    DEVICE u32 empty() const { return full() + STAGES * MBARRIER_BYTES; }
    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, round++;
    }
};

// The producers that fill an operand's part of a stage: one, if TMA does the copying.
template <class Side> constexpr u32 FILLERS = Side::SUPPLY == Supply::Packed || Side::SUPPLY == Supply::Tma ? 1 : PRODUCERS;
// A producer does not wait for its own asynchronous copies, and so cannot publish them to `wgmma`. Nor should one that unpacks,
// since its fence would wait for the next codes to load.
template <class Side> constexpr bool NEEDS_CONSUMERS_FENCE = (Side::SUPPLY == Supply::Copied && !Side::PASSES_REGISTERS) || Side::SUPPLY == Supply::Codes;

// Starts on an operand's part of a stage. Each caller arrives at `full` once its share has landed. Any `codes` are fetched already.
template <class Side> DEVICE void fill(const Arguments& args, const Tile& tile, const Ring& ring, Offset k_tile, const CodeRows<Side>& codes = {}) {
    char* to = ring.k_tile() + Side::OFFSET;
    if constexpr (Side::SUPPLY == Supply::Packed) {
        const u32 columns = args.padded_n % TILE_N == 0 ? TILE_N : lesser<Offset>(TILE_N, args.padded_n - tile.first_column);
        const u32 bytes = columns * Side::ROW_BYTES, half = block_z() * (bytes / 2);
        const char* from = packed_rows<Side>(args, tile, k_tile);
        mbarrier_arrive_expecting(ring.full(), bytes);
        if (MULTICAST) copy_bulk_multicast(to + half, from + half, bytes / 2, ring.full(), 0b11);
        else copy_bulk(to, from, bytes, ring.full());
    } else if constexpr (Side::SUPPLY == Supply::Tma) {
        const u64 policy = l2_policy<Side::DIES>();
        mbarrier_arrive_expecting(ring.full(), Side::BYTES);
        EACH(Side::PANELS) {
            const u32 first_byte = (k_tile * Side::PANELS + e) * Side::ROW_BYTES;
            copy_box(to + e * Side::PANEL_BYTES, &Side::map(args), first_byte, Side::line(tile, 0), ring.full(), policy);
        }
    } else if constexpr (Side::SUPPLY == Supply::Copied) {
        copy_chunks<OwnChunks<Side>>(args, tile, to, k_tile);
        mbarrier_arrive_after_copies(ring.full());
    } else {
        if constexpr (Side::SUPPLY == Supply::Codes) codes.store(args, tile, to, k_tile);
        else fetch_and_store<ComputedRows<Side>>(args, tile, to, k_tile), fence_async_proxy();
        mbarrier_arrive(ring.full());
    }
}

// What can be done towards an operand's first `fill` before the PDL wait.
template <class Side> DEVICE void prepare_to_fill(const Arguments& args, const Tile& tile) {
    if constexpr (Side::SUPPLY == Supply::Tma) {
        if (producer_index() == 0) prefetch_tensor_map(&Side::map(args));
    }
}
