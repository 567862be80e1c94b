// In one round of `gemv/codes.cu`, a set takes as much of K as gives each of its lanes a vector of eight.

#include "codes.cuh"
#include "config"

constexpr u32 ROUND_K = 8 * CODE_LANES, ROUND_TILES = ROUND_K / CODE_TILE_K, ROUNDS = (Codes::TILES + ROUND_TILES - 1) / ROUND_TILES;

// A lane's weights of one strip for a round.
typedef CodeTile<Codes> Tiles[ROUND_TILES];
