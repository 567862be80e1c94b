// Copies or fills up to JOBS strided tensors, one for each block along y. Neighbouring threads store neighbouring packets.

struct Job {
    char* to;
    // If FILL, this is no address, but eight bytes to repeat.
    const char* from;
    u64 packets;
    u64 rank;
    // Bytes in the source between the units of a packet.
    i64 step;
    Axis axes[AXES];
};

struct Arguments { Job jobs[JOBS]; };

KERNEL(THREADS, 4) void strided(const Arguments args) {
    const u32 job = block_y(), packets = args.jobs[job].packets, rank = args.jobs[job].rank;
    const u32 first = block_x() * (THREADS * TURNS) + thread_index();
    if (first >= packets) return;

    i64 to[TURNS] = {}, from[TURNS] = {};
    u32 index[TURNS];
    UNROLL for (int turn = 0; turn < TURNS; turn++) index[turn] = first + turn * THREADS;
    NO_UNROLL for (u32 level = 0; level < rank; level++) {
        const Axis axis = args.jobs[job].axes[level];
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            const u32 position = peel(axis, index[turn]);
            to[turn] += position * axis.to_stride;
            from[turn] += position * axis.from_stride;
        }
    }

    // Every load comes before any store, so that all are in flight together. Past the end, positions wrap round.
    Packet values[TURNS];
    const char* const source = args.jobs[job].from;
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
#if FILL && UNIT == 16
        values[turn] = {(u64)source, (u64)source};
#elif FILL
        values[turn] = (Packet)(u64)source;
#else
        const i64 step = args.jobs[job].step;
        values[turn] = gather([&](int i) { return *(const Unit*)(source + from[turn] + i * step); });
#endif
    }
    char* const destination = args.jobs[job].to;
    UNROLL for (int turn = 0; turn < TURNS; turn++) {
        if (first + turn * THREADS < packets) *(Packet*)(destination + to[turn]) = values[turn];
    }
}
