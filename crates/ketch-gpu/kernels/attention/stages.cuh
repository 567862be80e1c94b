// Shared memory holds a block's queries, and then STAGES steps of keys and values. Each has PLANES planes of rows.

#include ATTEND

constexpr u32 QUERY_PLANE = TILE_QUERIES * KEY_PITCH, KEY_PLANE = STEP_KEYS * KEY_PITCH, VALUE_PLANE = STEP_KEYS * VALUE_PITCH;
constexpr u32 OPERAND_BYTES = PLANES * (QUERY_PLANE + STAGES * (KEY_PLANE + VALUE_PLANE)) * sizeof(Element);

DEVICE Element* block_queries() { return (Element*)shared_memory(); }
// A turn counts the steps that the block has taken.
DEVICE Element* step_keys(u32 turn) { return block_queries() + PLANES * (QUERY_PLANE + turn % STAGES * (KEY_PLANE + VALUE_PLANE)); }
DEVICE Element* step_values(u32 turn) { return step_keys(turn) + PLANES * KEY_PLANE; }

// The chunks of eight elements in a row, which zeros pad to whole fragments.
template <u32 SIZE> constexpr u32 ROW_CHUNKS = (SIZE + 15) / 16 * 2;
