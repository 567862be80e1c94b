// Flash attention's main loop on Hopper, which keeps tensor cores busy during the softmax.
//
// A warpgroup weighs one step's scores while `wgmma` adds the values of the step before. The warpgroups take turns, and so
// fill each other's waits. Copying is left to PRODUCERS, since it stalls a warp. They fill a ring of stages.
// If CONSUMER_REGISTERS is not zero, they give up registers to the consumers.

#include FEED
#include WEIGH

// Each stage has a `full` and an `empty` mbarrier, which lie before the steps' flags.
constexpr u32 MBARRIERS_OFFSET = FLAGS_OFFSET - 2 * STAGES * 8;

static_assert(PLANES == 1 && PRODUCERS == 128 && STAGES > 2, "two stages of 16-bit floats are in use while a warpgroup fills others");
static_assert(OPERAND_BYTES <= MBARRIERS_OFFSET && PARTIAL_BYTES <= MBARRIERS_OFFSET && MBARRIERS_OFFSET % 8 == 0, "the mbarriers fit");

DEVICE u32 full(u32 turn) { return shared_address(shared_memory()) + MBARRIERS_OFFSET + turn % STAGES * 8; }
DEVICE u32 empty(u32 turn) { return full(turn) + STAGES * 8; }
DEVICE void sync_consumers() { sync_named_barrier(1, CONSUMERS); }

// The consumers' warpgroups start their products in turn, which is ping-pong scheduling. Each waits at a barrier of its own.
constexpr u32 WARPGROUPS = CONSUMERS / 128;
DEVICE u32 warpgroup() { return thread_index() / 128; }
DEVICE void await_tensor_cores() { if (WARPGROUPS > 1) sync_named_barrier(2 + warpgroup(), 256); }
DEVICE void pass_tensor_cores() { if (WARPGROUPS > 1) arrive_at_named_barrier(2 + (warpgroup() + 1) % WARPGROUPS, 256); }

DEVICE void load_steps(const Arguments& args, const Place& place, const Steps& steps) {
    Feeder feeder;
    feeder.load_queries(args, place);
    Offset step = steps.from(0);
    NO_UNROLL for (u32 turn = 0; step < steps.count; step = steps.from(step + 1), turn++) {
        if (turn >= STAGES) mbarrier_wait(empty(turn), (turn / STAGES - 1) % 2);
        feeder.load(args, place.head, step, turn);
        mbarrier_arrive_after_copies(full(turn));
    }
    // A thread's copies must not outlive it.
    wait_for_copies<0>();
}

DEVICE void await_stage(u32 turn) {
    mbarrier_wait(full(turn), turn / STAGES % 2);
    fence_shared_for_mma();
}

DEVICE void consume_steps(const Arguments& args, const Place& place, const Steps& steps, Running& running) {
    const Attender attender(block_queries(), place.own_queries, place.kv_slice * WARP_KEYS);
    Offset step = steps.from(0);
    const auto weigh = [&](Scores& scores) { Weigher(args, place, steps, step).weigh(args, running, scores); };
    Weights weights;
    {
        Scores scores;
        await_stage(0);
        attender.start_scores(scores, step_keys(0));
        wgmma_wait<0>(scores.blocks[0]);
        weigh(scores);
        weights.narrow(scores);
    }
    if (warpgroup() == WARPGROUPS - 1) pass_tensor_cores();
    u32 turn = 0;
    NO_UNROLL for (; (step = steps.from(step + 1)) < steps.count; turn++) {
        Scores scores;
        await_stage(turn + 1);
        await_tensor_cores();
        attender.start_scores(scores, step_keys(turn + 1));
        attender.start_sums(running.sums, weights, step_values(turn));
        pass_tensor_cores();
        wgmma_wait<1>(scores.blocks[0]);
        wgmma_pin(scores.blocks[0]);
        weigh(scores);
        wgmma_pin(scores.blocks[0]);
        // This never waits. Its loop keeps the assembler from moving the next wait above the softmax.
        mbarrier_wait(full(turn), turn / STAGES % 2);
        wgmma_wait<0>(running.sums.blocks[0]);
        if (thread_index() % LANES == 0) mbarrier_arrive(empty(turn));
        running.fade_sums();
        weights.narrow(scores);
    }
    attender.start_sums(running.sums, weights, step_values(turn));
    wgmma_wait<0>(running.sums.blocks[0]);
    if (warpgroup() == 0) await_tensor_cores();
}

template <class Finish> DEVICE void attend_to_keys(const Arguments& args, const Place& place, Finish finish) {
    if (thread_index() < STAGES) mbarrier_init(full(thread_index()), PRODUCERS), mbarrier_init(empty(thread_index()), CONSUMERS / LANES);
    sync_block();
    wait_for_previous_kernel();
    const Steps steps(args, place);
    if (thread_index() >= CONSUMERS) {
        if constexpr (CONSUMER_REGISTERS > 0) release_registers<PRODUCER_REGISTERS>();
        load_steps(args, place, steps);
    } else {
        if constexpr (CONSUMER_REGISTERS > 0) acquire_registers<CONSUMER_REGISTERS>();
        Running running;
        consume_steps(args, place, steps, running);
        finish(running);
    }
}
