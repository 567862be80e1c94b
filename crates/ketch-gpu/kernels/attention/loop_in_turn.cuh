// Flash attention's main loop, in which the whole block takes a step together: scores, weights, and then sums.
// Each header for MAIN_LOOP defines `sync_consumers` and `attend_to_keys`.

#include FEED
#include WEIGH

static_assert(PRODUCERS == 0, "every thread has both roles");

DEVICE void sync_consumers() { sync_block(); }

DEVICE void add_step(Attender& attender, Sums& sums, const Scores& weights, const Element* values) {
    if constexpr (PLANES == 1) {
        attender.add_values(sums, weights, values);
    } else {
        // Tensor cores truncate as they add, which over many steps would cost more than splitting does.
        Sums recent;
        attender.add_values(recent, weights, values);
        UNROLL for (u32 row = 0; row < OWN_ROWS; row++) EACH(Sums::COUNT) sums.at(row, e) += recent.at(row, e);
    }
}

// It does the PDL wait, and gives each consumer's results to `finish`.
template <class Finish> DEVICE void attend_to_keys(const Arguments& args, const Place& place, Finish finish) {
    Running running;
    wait_for_previous_kernel();
    const Steps steps(args, place);
    Feeder feeder;
    Offset step = steps.from(0);
    feeder.start(args, place, step);

    Attender attender(block_queries(), place.own_queries, place.kv_slice * WARP_KEYS);
    NO_UNROLL for (u32 turn = 0; step < steps.count; turn++) {
        const Offset next = steps.from(step + 1);
        Weigher weigher(args, place, steps, step);
        feeder.land(args, step, turn);
        fence_shared_for_mma();
        sync_block();
        if (next < steps.count) feeder.load(args, place.head, next, turn + 1);

        Scores scores;
        attender.score(scores, step_keys(turn), turn == 0);
        weigher.weigh(args, running, scores);
        if (steps.count > 1) running.fade_sums();
        add_step(attender, running.sums, scores, step_values(turn));
        step = next;
    }
    finish(running);
}
