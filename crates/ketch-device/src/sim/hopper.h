// The simulator's twin of `cuda/hopper.cuh` and `cuda/wgmma.cuh`.

#define __grid_constant__

namespace sim {

// These have their twins in `tensor_core.rs` and `warpgroup.rs`.

enum ElementType : u32 { F16, BF16, I8, U8, E4M3 };
constexpr ElementType element_of(f16) { return F16; }
constexpr ElementType element_of(bf16) { return BF16; }
constexpr ElementType element_of(i8) { return I8; }
constexpr ElementType element_of(u8) { return U8; }
constexpr ElementType element_of(e4m3) { return E4M3; }

struct Product {
    void* accumulators;
    const FragmentA* fragment;  // If this is null, `a` describes A.
    u64 a, b;
    u32 columns;
    ElementType a_element, b_element;
    bool is_b_transposed;
};

SIM_CALL void meet_with(Meeting meeting, u32 line, u32 first = 0, u32 second = 0, u32 third = 0) {
    u32 words[] = {first, second, third};
    calls.meet(meeting, line, words);
}

template <u32 COLUMNS, bool TRANSPOSED_B, class A, class B, class Sum>
SIM_CALL void multiply(LaneAccumulators<Sum>* d, const FragmentA* fragment, u64 a, u64 b, u32 line) {
    static_assert(COLUMNS % 32 == 0 && COLUMNS - 1 < 256, "wgmma takes up to eight bands of 32 columns");
    static_assert(sizeof(B) == 2 || !TRANSPOSED_B, "only 16-bit operands can be transposed");
    static_assert(sizeof(A) == 2 || __is_same(A, e4m3) ? __is_same(A, B) && __is_same(Sum, float) : sizeof(B) == 1 && __is_same(Sum, i32), "wgmma has no such types");
    (void)&IS_ASYNCHRONOUS<Sum>;
    Product product = {d, fragment, a, b, COLUMNS, element_of(A{}), element_of(B{}), TRANSPOSED_B};
    calls.meet(WGMMA, line, (u32*)&product);
}

}  // namespace sim

SIM_CALL void fence_async_proxy() { sim::calls.fence_async_proxy(); }

template <u32 REGISTERS> DEVICE void release_registers(SIM_LINE) { sim::meet_with(sim::RELEASE_REGISTERS, line, REGISTERS); }
template <u32 REGISTERS> DEVICE void acquire_registers(SIM_LINE) { sim::meet_with(sim::ACQUIRE_REGISTERS, line, REGISTERS); }

DEVICE void sync_named_barrier(u32 name, u32 threads, SIM_LINE) { sim::meet_with(sim::NAMED, line, name, threads, true); }
DEVICE void arrive_at_named_barrier(u32 name, u32 threads, SIM_LINE) { sim::meet_with(sim::NAMED, line, name, threads, false); }

template <class Used = void> SIM_CALL void mbarrier_init(u32 mbarrier, u32 arrivals) {
    (void)&sim::IS_ASYNCHRONOUS<Used>;
    sim::calls.mbarrier_init(mbarrier, arrivals);
}
SIM_CALL void mbarrier_arrive(u32 mbarrier) { sim::calls.mbarrier_arrive(mbarrier, sim::OWN_BLOCK, 0); }
SIM_CALL void mbarrier_arrive_in_block(u32 mbarrier, u32 rank) { sim::calls.mbarrier_arrive(mbarrier, rank, 0); }
SIM_CALL void mbarrier_arrive_after_copies(u32 mbarrier) { sim::calls.mbarrier_arrive_after_copies(mbarrier); }
SIM_CALL void mbarrier_arrive_expecting(u32 mbarrier, u32 bytes) { sim::calls.mbarrier_arrive(mbarrier, sim::OWN_BLOCK, bytes); }
SIM_CALL void mbarrier_wait(u32 mbarrier, u32 parity, SIM_LINE) { sim::calls.mbarrier_wait(mbarrier, parity, line); }

SIM_CALL void copy_bulk(void* shared, const void* global, u32 bytes, u32 mbarrier) {
    sim::calls.copy_bulk(shared, global, bytes, mbarrier, sim::OWN_BLOCK);
}
SIM_CALL void copy_bulk_multicast(void* shared, const void* global, u32 bytes, u32 mbarrier, u16 ranks) {
    sim::calls.copy_bulk(shared, global, bytes, mbarrier, ranks);
}
template <bool EVICT_FIRST> DEVICE u64 l2_policy() { return EVICT_FIRST; }
SIM_CALL void copy_box(void* shared, const void* tensor_map, u32 byte, u32 row, u32 mbarrier, u64) {
    sim::calls.copy_box(shared, tensor_map, byte, row, mbarrier);
}
DEVICE void prefetch_tensor_map(const void*) {}

DEVICE void wgmma_fence(SIM_LINE) { sim::meet_with(sim::WGMMA_FENCE, line); }
DEVICE void wgmma_commit(SIM_LINE) { sim::meet_with(sim::WGMMA_COMMIT, line); }
template <class Sum, u32 COUNT> DEVICE void wgmma_pin(LaneAccumulators<Sum> (&)[COUNT]) {}
template <int PENDING, class Sum, u32 COUNT> DEVICE void wgmma_wait(LaneAccumulators<Sum> (&)[COUNT], SIM_LINE) {
    sim::meet_with(sim::WGMMA_WAIT, line, PENDING);
}

template <u32 COLUMNS, bool TRANSPOSED_B = false, class A, class B, class Sum>
DEVICE void wgmma(A, B, LaneAccumulators<Sum>* d, u64 a, u64 b, SIM_LINE) {
    sim::multiply<COLUMNS, TRANSPOSED_B, A, B>(d, nullptr, a, b, line);
}
template <u32 COLUMNS, bool TRANSPOSED_B = false, class A, class B, class Sum>
DEVICE void wgmma(A, B, LaneAccumulators<Sum>* d, const FragmentA& a, u64 b, SIM_LINE) {
    sim::multiply<COLUMNS, TRANSPOSED_B, A, B>(d, &a, 0, b, line);
}
