// Which steps of keys a block takes, and what it needs of the bias in each.
//
// With a summary, it knows that of the first KNOWN_STEPS. It skips a step only where the result is the same without it:
// every operand is finite, and no dot product can lift a score in it near to its query's highest. So a mask may hide by
// any low number, and a query that sees no key still averages the values. The same holds for the single scores that it
// takes to be holes.

#include "attention/flash_tile.cuh"
#include "attention/summary_cells.cuh"

// A score that lies this far below its query's highest has a weight of zero in float32.
constexpr float VANISHING = 128;
// A step's flags. They lie last in shared memory.
constexpr u32 IS_SEEN = 1, HAS_BIAS = 2, HAS_HOLES = 4, FLAGS_OFFSET = SHARED_BYTES - KNOWN_STEPS;

static_assert(BIASED || KNOWN_STEPS == 0, "a summary is of a bias");
static_assert(TILE_QUERIES <= CELL_QUERIES * CELL_QUERIES, "a step has a lane for each of the block's strips");

// What the bias does in a step: nothing, no more than hide some keys, or anything.
enum class Masking { None, Holes, Bias };

struct Steps {
    Offset count;

    // It follows the PDL wait, and every thread takes part.
    DEVICE Steps(const Arguments& args, const Place& place) : count((args.keys + STEP_KEYS - 1) / STEP_KEYS) {
        if constexpr (KNOWN_STEPS > 0) {
            const float reach = reach_of_products(args);
            const Offset strips = (args.summary_queries + CELL_QUERIES - 1) / CELL_QUERIES;
            const u32 own_strip = lesser<u32>(thread_index() % CELL_QUERIES, TILE_QUERIES / CELL_QUERIES - 1);
            const Offset strip = place.head / args.summary_heads * strips + lesser<Offset>(place.first_query / CELL_QUERIES + own_strip, strips - 1);
            NO_UNROLL for (u32 first = 0; first < lesser<Offset>(count, KNOWN_STEPS); first += THREADS / CELL_QUERIES) {
                const u32 step = first + thread_index() / CELL_QUERIES;
                u32 own = flags_in_strip(args, strip, step, reach);
                UNROLL for (u32 apart = 1; apart < CELL_QUERIES; apart *= 2) own |= shuffle_xor(own, apart);
                if (step < KNOWN_STEPS && thread_index() % CELL_QUERIES == 0) shared_memory()[FLAGS_OFFSET + step] = own;
            }
            sync_block();
        }
    }

    // The first step from this one on that the block takes, or else `count`. It takes at least one.
    DEVICE Offset from(Offset step) const {
        if constexpr (KNOWN_STEPS > 0) NO_UNROLL while (step < count && !(flags(step) & IS_SEEN)) step++;
        return step;
    }

    DEVICE Masking masking(Offset step) const {
        if constexpr (KNOWN_STEPS == 0) return BIASED ? Masking::Bias : Masking::None;
        const u32 own = flags(step);
        return own & HAS_BIAS ? Masking::Bias : own & HAS_HOLES ? Masking::Holes : Masking::None;
    }

    // The shuffle shows the compiler that a warp's lanes agree.
    static DEVICE u32 flags(Offset step) { return shuffle_bits(step < KNOWN_STEPS ? shared_memory()[FLAGS_OFFSET + step] : IS_SEEN | HAS_BIAS, 0); }

    // How far apart dot products can bring two scores. It is infinite or NaN if an operand is not finite.
    static DEVICE float reach_of_products(const Arguments& args) {
        float largest = 0;
        constexpr u32 OWN = MAGNITUDES / LANES, ALIGNMENT = OWN % 4 == 0 ? 4 : 2;
        Pack<float, OWN> own;
        own.template load<ALIGNMENT>(args.magnitudes + thread_index() % LANES * OWN, true);
        EACH(OWN) largest = greater(largest, own[e]);
        UNROLL for (u32 apart = 1; apart < LANES; apart *= 2) largest = greater(largest, shuffle_xor(largest, apart));
        // Twice the most that a product can be, and as much again for rounding.
        return 4 * KEY_SIZE * largest * largest * fabsf(scale() * cap());
    }

    static DEVICE u32 flags_in_strip(const Arguments& args, Offset strip, Offset step, float reach) {
        const Offset cells = cells_of(args.keys);
        const float floor = args.summary[place_of_cell(args.keys, strip, cells)];
        const auto vanishes = [&](float bias) { return floor - floored(bias) > reach + VANISHING; };
        u32 flags = 0;
        EACH((STEP_KEYS + CELL_KEYS - 1) / CELL_KEYS) {
            Pack<float, 2> cell;
            cell.load<2>(args.summary + place_of_cell(args.keys, strip, lesser<Offset>(step * STEP_KEYS / CELL_KEYS + e, cells - 1)), true);
            flags |= (vanishes(cell[0]) ? 0 : IS_SEEN) | (cell[1] == MINUS_INFINITY ? 0 : HAS_BITS && vanishes(cell[1]) ? HAS_HOLES : HAS_BIAS);
        }
        return flags;
    }
};

static_assert(IS_POWER_OF_TWO<STEP_KEYS>, "a step is whole cells, or lies in one");
