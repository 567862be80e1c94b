//! Why a simulated thread stops running.

/// Something that the threads of a warp, warpgroup, block or cluster do together. `prelude.h` has its twin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[allow(dead_code, reason = "kernels construct these")]
pub enum Meeting {
    Block,
    Warp,
    Shuffle,
    Matrices,
    Transposed,
    ProductF16,
    ProductBf16,
    ProductBytes,
    ProductFp8,
    Arrive,
    Cluster,
    Named,
    ReleaseRegisters,
    AcquireRegisters,
    WgmmaFence,
    Wgmma,
    WgmmaCommit,
    WgmmaWait,
}

impl Meeting {
    /// The function of the dialect that leads to it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Block => "sync_block",
            Self::Warp => "sync_warp",
            Self::Shuffle => "a shuffle",
            Self::Matrices => "load_matrices",
            Self::Transposed => "load_matrices_transposed",
            Self::ProductF16 | Self::ProductBf16 | Self::ProductBytes | Self::ProductFp8 => "multiply_add",
            Self::Arrive => "cluster_arrive",
            Self::Cluster => "cluster_wait",
            Self::Named => "a named barrier",
            Self::ReleaseRegisters => "release_registers",
            Self::AcquireRegisters => "acquire_registers",
            Self::WgmmaFence => "wgmma_fence",
            Self::Wgmma => "wgmma",
            Self::WgmmaCommit => "wgmma_commit",
            Self::WgmmaWait => "wgmma_wait",
        }
    }

    /// Whether the four warps of a warpgroup take part.
    pub fn is_of_warpgroup(self) -> bool {
        use Meeting::*;
        matches!(self, ReleaseRegisters | AcquireRegisters | WgmmaFence | Wgmma | WgmmaCommit | WgmmaWait)
    }
}

/// Why a thread is not running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// It waits for others, at a line of the kernel.
    At(Meeting, u32),
    /// It waits by itself for an mbarrier's phase.
    Blocked,
    Finished,
    /// It broke a rule, and is never resumed.
    Failed,
}
