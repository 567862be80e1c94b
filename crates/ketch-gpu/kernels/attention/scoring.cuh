// How attention's dot products become scores, as `Scoring` in `scoring.rs` says.

#include "attention/softmax_guard.cuh"

static_assert(!FLOORED || GUARD != Guard::Masked, "a masked key's score is minus infinity");
static_assert(REPLACES || GUARD != Guard::Kept, "the mask that replaces scores is the one that zeroes weights");

// A score before its bias.
DEVICE float scaled(float product, bool approximate) { return CAPPED ? cap() * hyperbolic_tangent(product * scale(), approximate) : product * scale(); }

DEVICE float floored(float score) { return FLOORED ? greater(score, least_score()) : score; }
