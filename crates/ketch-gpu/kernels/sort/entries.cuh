// Finds the positions that sort each of `args.rows` rows of `args.length` elements, or only the first of those positions.
//
// A row is cut into `args.runs` runs of SPAN elements. `runs.cu` sorts each, and launches of `merge.cu` then join them.
// A launch keeps only the first `args.kept` entries of each run that it makes, in `args.keys` and `args.positions`, since
// no later entry can be wanted. The LAST launch makes one run, and gives its positions to `Result`.

#include "keys.cuh"
#include "config"

static_assert(LAST == IS_PRESENT<Result>, "only the last launch has a result");

typedef KeyOf<Number> Key;

// No two are equal, which makes the sort stable and gives each entry a rank of its own.
struct alignas(8) Entry {
    Offset position;
    Key key;

    DEVICE bool precedes(const Entry& other) const {
        if constexpr (sizeof(Key) + sizeof(Offset) == 8) return ((u64)key << 32 | position) < ((u64)other.key << 32 | other.position);
        else return (key < other.key) | ((key == other.key) & (position < other.position));
    }
};

// `run` counts the runs that this launch makes, through all rows.
DEVICE void keep(const Arguments& args, Offset run, Offset rank, const Entry& entry) {
    if (rank >= args.kept) return;
    if constexpr (LAST) {
        store_element<Result>(args, (i64)entry.position, run, rank);
    } else {
        args.keys[run * args.kept + rank] = entry.key;
        args.positions[run * args.kept + rank] = entry.position;
    }
}
