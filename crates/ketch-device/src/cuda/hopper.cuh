// The part of the dialect that only sm_90a has: warpgroups, `wgmma`, mbarriers with phases, and TMA.
// A warpgroup is four warps, from a multiple of 128 threads on.

// `wgmma` and TMA reach shared memory through the asynchronous proxy. This orders what the thread has stored there, or
// has seen others store, before their accesses.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Every thread of a warpgroup lowers or raises its registers to a multiple of 8 from 24 to 256. Raising them waits until
// other warps have released enough.
template <u32 REGISTERS> DEVICE void release_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }
template <u32 REGISTERS> DEVICE void acquire_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

// Named barriers, from 1 to 15. One completes when so many threads, in whole warps, have arrived. Only the first waits.
DEVICE void sync_named_barrier(u32 name, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }
DEVICE void arrive_at_named_barrier(u32 name, u32 threads) { asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory"); }

// An mbarrier is eight aligned bytes, given by their `shared_address`. A phase completes, and the next begins, once it has
// had its arrivals and all the bytes that those expect.

DEVICE void mbarrier_init(u32 mbarrier, u32 arrivals) { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(mbarrier), "r"(arrivals) : "memory"); }
DEVICE void mbarrier_arrive(u32 mbarrier) { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(mbarrier) : "memory"); }
// Arrives at the one in the same place in the cluster's block `rank`.
DEVICE void mbarrier_arrive_in_block(u32 mbarrier, u32 rank) {
    asm volatile("{\n.reg .b32 at;\nmapa.shared::cluster.u32 at, %0, %1;\nmbarrier.arrive.shared::cluster.b64 _, [at];\n}"
                 ::"r"(mbarrier), "r"(rank) : "memory");
}
// Arrives once this thread's calls of `copy_async` so far have landed.
DEVICE void mbarrier_arrive_after_copies(u32 mbarrier) { asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(mbarrier) : "memory"); }
DEVICE void mbarrier_arrive_expecting(u32 mbarrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(mbarrier), "r"(bytes) : "memory");
}
// Waits until the current phase's parity is not this one. The first phase has parity 0.
DEVICE void mbarrier_wait(u32 mbarrier, u32 parity) {
    asm volatile("{\n.reg .pred done;\nagain:\nmbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n@!done bra again;\n}"
                 ::"r"(mbarrier), "r"(parity) : "memory");
}

// TMA's copies, each of which counts its bytes at an mbarrier as they land. Addresses and sizes are multiples of 16.

DEVICE void copy_bulk(void* shared, const void* global, u32 bytes, u32 mbarrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(mbarrier) : "memory");
}
// The same, in each of the cluster's blocks whose bit is set in `ranks`.
DEVICE void copy_bulk_multicast(void* shared, const void* global, u32 bytes, u32 mbarrier, u16 ranks) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], %4;"
                 ::"r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(mbarrier), "h"(ranks) : "memory");
}
// Whether L2 gives up the lines that a copy reads before any others.
template <bool EVICT_FIRST> DEVICE u64 l2_policy() {
    u64 policy;
    if (EVICT_FIRST) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}
// Copies the box that starts at a byte of a row, to a multiple of 128 bytes. The tensor map lies in `__grid_constant__` arguments.
DEVICE void copy_box(void* shared, const void* tensor_map, u32 byte, u32 row, u32 mbarrier, u64 policy) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(shared_address(shared)), "l"(tensor_map), "r"(byte), "r"(row), "r"(mbarrier), "l"(policy) : "memory");
}
DEVICE void prefetch_tensor_map(const void* tensor_map) { asm volatile("prefetch.tensormap [%0];" ::"l"(tensor_map)); }

// What surrounds the products of `wgmma.cuh`. A warpgroup runs those in the background, and nothing may touch their
// accumulators or change their operands until they are waited for.

// Products go between these two. The first orders this thread's earlier use of their registers before them.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving any use of these accumulators past this point, either way.
template <class Sum, u32 COUNT> DEVICE void wgmma_pin(LaneAccumulators<Sum> (&blocks)[COUNT]) {
    UNROLL for (u32 j = 0; j < COUNT; j++) UNROLL for (u32 e = 0; e < 4; e++) {
        if constexpr (Sum(0.5) == 0) asm volatile("" : "+r"(blocks[j][e])::"memory");
        else asm volatile("" : "+f"(blocks[j][e])::"memory");
    }
}

// Waits until all but the last PENDING groups of products are done. If none is left, `blocks` may be read. Otherwise those
// that are done may be read once they are pinned.
template <int PENDING, class Sum, u32 COUNT> DEVICE void wgmma_wait(LaneAccumulators<Sum> (&blocks)[COUNT]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    if (PENDING == 0) wgmma_pin(blocks);
}
