// Takes an MLP's hidden sums through `Activation`, in vectors of BIAS_WIDTH. `attention/weigh_by_softmax.cuh` explains the names.

#include "attention/lane_keys.cuh"
#include "attention/partial_rows.cuh"

constexpr u32 FLAGS_OFFSET = SHARED_BYTES;

struct Steps {
    Offset count;

    DEVICE Steps(const Arguments& args, const Place&) : count((args.keys + STEP_KEYS - 1) / STEP_KEYS) {}
    DEVICE Offset from(Offset step) const { return step; }
};

struct Running {
    Sums sums;
    Peaks<1> peaks;

    DEVICE void fade_sums() {}
};

struct Weigher {
    Offset first_row, first_unit;

    DEVICE Weigher(const Arguments&, const Place& place, const Steps&, Offset step)
        : first_row(place.first_query + place.own_queries), first_unit(first_key_of_lane(place, step)) {}

    DEVICE void weigh(const Arguments& args, Running& running, Scores& hidden) const {
        UNROLL for (u32 first = 0; first < Scores::COUNT; first += BIAS_WIDTH) UNROLL for (u32 own = 0; own < OWN_ROWS; own++) {
            const Offset row = lesser<Offset>(first_row + query_of(own), args.queries - 1), unit = first_unit + key_offset(first);
            float sums[BIAS_WIDTH], values[BIAS_WIDTH] = {};
            EACH(BIAS_WIDTH) sums[e] = hidden.at(own, score_of(first + e));
            if (args.keys % STEP_KEYS == 0 || unit < args.keys) {
                Activation activation;
                activation.locate(args, 0, row, unit / BIAS_WIDTH);
                activation.fetch(args);
                activation.transform(args, sums, values, running.peaks);
            }
            EACH(BIAS_WIDTH) hidden.at(own, score_of(first + e)) = values[e];
        }
    }
};
