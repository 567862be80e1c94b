// A summary of attention's bias, which `attention/summary.cu` makes once for all the heads and layers that share it.
//
// The bias is cut into strips of CELL_QUERIES queries, and those into cells of CELL_KEYS keys. Each strip has a pair of
// floats for each cell: its highest bias, and its highest among those that change a score. The second is minus infinity only
// if there are none. One more pair starts with the strip's floor, which each of its queries' highest bias reaches.
// If it HAS_BITS, each query also has a bit for each key, which is set where the score changes.
// `src/codegen/attention/summary.rs` has the same numbers.

#include "common.cuh"

constexpr u32 CELL_QUERIES = 16, CELL_KEYS = 64, CELL_WORDS = CELL_KEYS / 32;
// The blocks of `attention/prepare.cu`, each of which gives one float.
constexpr u32 MAGNITUDES = 384;

DEVICE Offset cells_of(Offset keys) { return (keys + CELL_KEYS - 1) / CELL_KEYS; }
DEVICE Offset place_of_cell(Offset keys, Offset strip, Offset cell) { return 2 * (strip * (cells_of(keys) + 1) + cell); }
