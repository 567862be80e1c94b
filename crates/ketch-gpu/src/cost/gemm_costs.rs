//! The constants of `gemm_time.rs`. The example `refit` fits them to times that `--tune` logs.
//!
//! They are in cycles unless their names say otherwise. A GPU has them with the rates and sizes of its own `GpuSpec`.

use ketch_device::GpuSpec;

macro_rules! costs {
    ($($(#[$comment:meta])* $name:ident: $value:expr,)*) => {
        /// What each part of a GEMM's work costs.
        #[derive(Clone, Copy, Debug)]
        pub struct GemmCosts {
            $($(#[$comment])* pub(super) $name: f64,)*
        }

        impl GemmCosts {
            /// As they were fitted with PDL.
            const WITH_PDL: Self = Self { $($name: $value,)* };

            /// Each with its name.
            pub fn each(&mut self) -> Vec<(&'static str, &mut f64)> {
                vec![$((stringify!($name), &mut self.$name),)*]
            }
        }
    };
}

costs! {
    launch_microseconds: 0.937,
    start: 183.0,
    pipeline_start: 166.0,
    multicast_start: 107.0,
    /// Leaving no room for the next kernel to start early.
    crowding: 121.0,

    // For each of a K tile's rows and columns.
    copied_row: 1.08,
    copied_row_window: 0.742,
    tma_row: 0.223,
    computed_row: 2.57,
    computed_row_addresses: 25.6,
    copied_column: 2.2,
    bulk_column: 0.385,
    shared_row: 1.12,
    // The same, for a multiprocessor's share of all that L2 supplies.
    cache_row: 1.99,
    cache_column: 2.02,
    /// Weights that a block with no early start asks for ahead of its first rows.
    queued_column: 0.674,
    /// On top of that, divided among the blocks that want the same weights.
    queued_own_column: 2.94,

    /// The time of `wgmma` and of `mma`, as a multiple of that at its peak rate and the sustained clock.
    wgmma_time: 0.934,
    mma_time: 1.0,

    // For each copy that a thread issues, and each stage that it waits for.
    copy: 5.8,
    copy_window: 0.791,
    barrier: 47.4,
    ring_barrier: 165.0,
    latency: 1070.0,
    /// One if a step's latency adds to its multiplying, and zero if they overlap as well as other activities do.
    latency_exposure: 1.0,
    /// What is left of a barrier's cost where a warp reads ahead.
    ahead_barrier_share: 0.535,
    /// A warp's wait for the fragments of each turn, where it does not.
    fragment_wait: 0.0,
    /// Where a stage waits in registers: its latency, a second barrier, and how much longer a copy and a row take.
    held_latency: 262.0,
    held_barrier: 115.0,
    held_copy_time: 2.4,
    held_row_time: 2.58,
    /// What a single stage adds for each of a K tile's rows and columns, since no warp multiplies while those are stored.
    one_stage_row: 0.3,
    /// The time that a warp takes to issue its `mma`s, as a multiple of that at their peak rate.
    mma_issue_time: 0.754985,

    // For each instruction of a transform: one warp's share of its multiprocessor, and the wait in one thread.
    transform: 0.3,
    thread_transform: 2.0,

    /// For each column of 4-bit codes in a K tile: a multiprocessor's share of unpacking it, and the wait in one of 128 threads.
    code_column: 1.3,
    thread_code_column: 2.6,
    /// How much longer that is for eight warps beside a large tile's `wgmma`, where they gain little over four.
    crowded_code_time: 1.8,

    // A halo's.
    /// For each instruction that computes a chunk of it, and for the chunk's addresses, in a multiprocessor's share.
    halo_instruction: 0.021,
    halo_addresses: 1.01,
    /// How much longer fragments take to read if each has a bank conflict.
    halo_conflict: 1.17,
    /// A warp's wait for each fragment that it reads for `wgmma`.
    halo_fragment: 27.6,
    /// Copying one of its rows, in a multiprocessor's share and in one thread.
    halo_row: 10.0,
    halo_copy: 6.29,
    /// Copying a column of its weights, beside another GEMM's.
    halo_column_time: 0.495,
    /// How much longer its `wgmma` takes, with A in registers.
    halo_wgmma_time: 1.57,
    /// For each stage.
    halo_barrier: 40.9,
    /// For each wave: waiting for a copied halo or a computed one, and each address that a thread works out.
    halo_start: 1500.0,
    halo_computed_start: 92.5,
    halo_address: 23.2,
    /// The share of its first stages' loading that nothing hides.
    halo_exposed_share: 0.278,

    // Float32's are counted from its kernels' instructions, but for the first two, which are measured.
    /// How much longer multiply-adds take in a lane that has over 64 results, and so few registers to load ahead into.
    cramped_fma_time: 1.2,
    /// The same, in a block with no other on its multiprocessor to work while it meets at barriers.
    lone_fma_time: 1.04,
    /// For each 16-byte load of a warp from shared memory, which takes from two to four.
    shared_load: 3.0,
    /// Three trips to L2 for blocks that meet in memory, and then each of their sums.
    memory_exchange: 1800.0,
    memory_exchange_sum: 0.125,

    // For each exchange, each sum in it, and each block of its cluster.
    block_exchange: 21.4,
    block_exchange_sum: 0.0824,
    cluster_exchange: 134.0,
    cluster_exchange_sum: 0.435,
    cluster_block: 117.0,

    // For each result, and each instruction of its epilogue.
    store: 0.116,
    epilogue: 0.00416,
    thread_store: 2.0,
    thread_epilogue: 0.5,
    /// For each result, on top of that, once there are enough to fill L2.
    far_store: 0.199,
    /// Of an epilogue, how much other blocks on its multiprocessor can hide.
    overlap_share: 0.254,
    /// Of its deferred part, how much the next tile's multiplying hides.
    deferred_share: 0.685,
}

impl GemmCosts {
    /// As they were fitted to the kernels of sm_86 and sm_75, on an H200. Nothing hides a kernel's start, or its weights' loading.
    const WITHOUT_PDL: Self = Self {
        launch_microseconds: 2.43,
        start: 63.5,
        copied_row: 1.24,
        copied_row_window: 0.117,
        copied_column: 1.42,
        shared_row: 1.3,
        cache_row: 0.465,
        cache_column: 0.912,
        mma_time: 1.03,
        copy: 2.14,
        copy_window: 0.561,
        barrier: 152.0,
        latency: 195.0,
        latency_exposure: 0.579,
        fragment_wait: 7.42,
        mma_issue_time: 0.423,
        halo_row: 3.73,
        halo_copy: 5.22,
        halo_column_time: 0.317,
        halo_barrier: 53.0,
        halo_start: 136.0,
        halo_address: 12.8,
        halo_exposed_share: 0.094,
        memory_exchange: 1630.0,
        memory_exchange_sum: 0.089,
        block_exchange: 15.3,
        block_exchange_sum: 0.119,
        store: 0.102,
        far_store: 0.474,
        overlap_share: 0.309,
        ..Self::WITH_PDL
    };

    /// Those that a GPU's plans are made with.
    pub fn of(gpu: &GpuSpec) -> Self {
        if gpu.has_pdl { Self::WITH_PDL } else { Self::WITHOUT_PDL }
    }
}
