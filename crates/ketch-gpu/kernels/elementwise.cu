// Computes and stores one vector in each thread. `Stores` does the work, for each of VECTORS vectors.

KERNEL(THREADS, 1) void elementwise(const Arguments args) {
    release_next_kernel();
    const Offset vector = (Offset)block_x() * THREADS + thread_index();
    Stores stores;
    stores.locate(args, vector < VECTORS ? vector : 0);
    wait_for_previous_kernel();
    if (vector >= VECTORS) return;
    stores.fetch(args);
    stores.run(args);
}
