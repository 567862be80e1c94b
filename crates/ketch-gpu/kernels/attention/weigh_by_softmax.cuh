// How attention's dot products become weights. Each header for WEIGH defines these for the main loops:
//
// `Steps`, which says which steps a block takes, with any flags for that from FLAGS_OFFSET on in shared memory;
// `Running`, a warp's `sums` so far, which `fade_sums` brings into line with the latest weights;
// `Weigher`, which starts loading what one step needs, and then turns that step's dot products into weights.

#include "attention/online_softmax.cuh"
#include "attention/scores.cuh"
#include "attention/steps.cuh"

typedef OnlineSoftmax Running;

struct Weigher {
    // Where products run in the background, there are no registers to load ahead into.
    static constexpr bool LOADS_AHEAD = PRODUCERS == 0;
    const Place& place;
    Offset step;
    Masking masking;
    Biases biases;

    DEVICE Weigher(const Arguments& args, const Place& place, const Steps& steps, Offset step)
        : place(place), step(step), masking(steps.masking(step)), biases(place, step) {
        if (LOADS_AHEAD && masking == Masking::Bias) biases.fetch(args, place);
    }

    DEVICE void weigh(const Arguments& args, Running& softmax, Scores& scores) {
        if (masking == Masking::Bias) {
            if (!LOADS_AHEAD) biases.fetch(args, place);
            biases.add(args, scores);
        } else {
            if (!SCALES_LATE) each_score(scores, [](float& score, u32, u32) { score = scaled(score, APPROXIMATES); });
            if (masking == Masking::Holes) punch_holes(args, place, step, scores);
        }
        bound_scores(args, place, step, scores);
        softmax.weigh(scores, masking == Masking::Bias || !SCALES_LATE);
        biases.zero_hidden(scores);
    }
};
