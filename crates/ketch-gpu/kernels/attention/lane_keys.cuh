// Which of a step's keys a lane has. It counts them in order, which is not that of its scores if it SHUFFLES_KEYS.

#include ATTEND

// A lane's keys come in runs of this many neighbours.
constexpr u32 KEY_RUN = SHUFFLES_KEYS ? 4 * Scores::RUN : Scores::RUN;

static_assert(KEY_RUN % BIAS_WIDTH == 0, "a vector of biases is one lane's");

DEVICE Offset first_key_of_lane(const Place& place, Offset step) { return step * STEP_KEYS + place.kv_slice * WARP_KEYS + row_part() * KEY_RUN; }

// How far a key lies past the lane's first, and which of the lane's scores it has.
DEVICE u32 key_offset(u32 number) { return SHUFFLES_KEYS ? number / KEY_RUN * BAND + number % KEY_RUN : Scores::column(number); }
DEVICE u32 score_of(u32 number) {
    return SHUFFLES_KEYS ? (number / KEY_RUN * 4 + number % 8 / 2) * Scores::RUN + number % KEY_RUN / 8 * 2 + number % 2 : number;
}

template <class Visit> DEVICE void each_score(Scores& scores, Visit visit) {
    UNROLL for (u32 row = 0; row < OWN_ROWS; row++) EACH(Scores::COUNT) visit(scores.at(row, score_of(e)), row, e);
}
