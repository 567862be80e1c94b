//! GPU architectures, and what the compiler may assume of each.

use std::fmt;
use std::str::FromStr;

/// An instruction set to compile for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arch {
    /// An NVIDIA GPU.
    Nvidia {
        /// The compute capability as one number: 90 is sm_90.
        capability: u32,
        /// Whether instructions of this generation alone are allowed, as in sm_90a.
        specific: bool,
    },
    /// An AMD GPU.
    Amd {
        /// The digits of its name, which are hexadecimal: 0x90a is gfx90a.
        gfx: u32,
    },
}

/// How an AMD GPU multiplies matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AmdMatrices {
    /// With ordinary arithmetic on packed pairs.
    Packed,
    Mfma,
    /// WMMA as gfx11 has it, with each operand held twice.
    Wmma11,
    Wmma12,
}

impl AmdMatrices {
    /// `hip/fragments.h` has its twin.
    pub fn of(gfx: u32) -> Self {
        match gfx {
            0x908 | 0x90a | 0x940..0x1000 => Self::Mfma,
            0x1100..0x1200 => Self::Wmma11,
            0x1200.. => Self::Wmma12,
            _ => Self::Packed,
        }
    }
}

impl Arch {
    /// Whether this is an NVIDIA GPU of at least a compute capability.
    fn at_least(self, wanted: u32) -> bool {
        matches!(self, Self::Nvidia { capability, .. } if capability >= wanted)
    }

    /// What a real GPU of this architecture is compiled for.
    pub fn native(self) -> Self {
        match self {
            Self::Nvidia { capability, .. } => Self::Nvidia { capability, specific: capability == 90 },
            amd => amd,
        }
    }

    /// Whether this is one of AMD's.
    pub fn is_amd(self) -> bool {
        matches!(self, Self::Amd { .. })
    }

    /// Whether its GPUs are all part of a processor, and share its memory.
    pub fn is_integrated(self) -> bool {
        matches!(self, Self::Amd { gfx: 0x902 | 0x909 | 0x90c | 0x1033 | 0x1035 | 0x1036 | 0x1103 | 0x1150..=0x1153 })
    }

    /// Threads that run in step.
    pub fn lanes(self) -> usize {
        if matches!(self, Self::Amd { gfx: ..0x1000 }) { 64 } else { 32 }
    }

    /// Whether the dialect multiplies fragments of float16 and of 8-bit integers.
    pub fn has_f16_matrices(self) -> bool {
        self.at_least(75) || self.is_amd()
    }

    /// Whether the dialect multiplies fragments of bfloat16.
    pub fn has_bf16_matrices(self) -> bool {
        self.at_least(80) || matches!(self, Self::Amd { gfx } if gfx != 0x908)
    }

    /// The registers of each lane that a left and a right fragment take.
    pub fn fragment_registers(self) -> [usize; 2] {
        let Self::Amd { gfx } = self else { return [4, 4] };
        match AmdMatrices::of(gfx) {
            AmdMatrices::Packed => [512 / self.lanes(), 32],
            AmdMatrices::Mfma => [2, 2],
            AmdMatrices::Wmma11 => [8, 8],
            AmdMatrices::Wmma12 => [4, 4],
        }
    }

    /// For an AMD GPU, the most float16 multiply-adds that a multiprocessor can do in a cycle.
    pub fn peak_multiply_adds(self) -> Option<usize> {
        let Self::Amd { gfx } = self else { return None };
        Some(match AmdMatrices::of(gfx) {
            AmdMatrices::Packed if gfx < 0x1000 => 64,
            AmdMatrices::Packed => 256,
            AmdMatrices::Mfma if gfx < 0x940 => 512,
            AmdMatrices::Wmma11 => 512,
            AmdMatrices::Mfma | AmdMatrices::Wmma12 => 1024,
        })
    }

    /// Whether blocks can form clusters that reach each other's shared memory.
    pub fn has_clusters(self) -> bool {
        self.at_least(90)
    }

    /// Whether a kernel can start before its predecessor ends.
    pub fn has_early_launch(self) -> bool {
        self.at_least(90)
    }

    /// Whether Hopper's `wgmma` is available.
    pub fn has_warpgroup_matrices(self) -> bool {
        self == Self::Nvidia { capability: 90, specific: true }
    }

    /// The most shared memory that one block can ask for.
    pub fn shared_bytes_per_block(self) -> usize {
        let Self::Nvidia { capability, .. } = self else { return 64 << 10 };
        1024 * match capability {
            70 | 72 => 96,
            75 => 64,
            80 | 87 => 163,
            90..=110 => 227,
            86.. => 99,
            _ => 48,
        }
    }

    /// The multiprocessor count of a typical card, for compiling with no GPU at hand.
    pub fn typical_multiprocessors(self) -> usize {
        match self {
            Self::Nvidia { capability: 80, .. } => 108,
            Self::Nvidia { capability: 90..=103, .. } => 132,
            Self::Nvidia { .. } => 48,
            Self::Amd { gfx: 0x908 | 0x90a } => 104,
            Self::Amd { gfx: 0x940..0x1000 } => 304,
            // From gfx10 on, HIP counts pairs of compute units.
            Self::Amd { gfx: 0x1151 } => 20,
            Self::Amd { .. } if self.is_integrated() => 6,
            Self::Amd { .. } => 32,
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nvidia { capability, specific } => write!(f, "sm_{capability}{}", if *specific { "a" } else { "" }),
            Self::Amd { gfx } => write!(f, "gfx{gfx:x}"),
        }
    }
}

/// A name that is no architecture's.
#[derive(Debug, thiserror::Error)]
#[error("unknown architecture {0:?}: expected a name such as sm_80, sm_90a, gfx90a or gfx1100")]
pub struct UnknownArch(String);

impl FromStr for Arch {
    type Err = UnknownArch;

    fn from_str(name: &str) -> Result<Self, UnknownArch> {
        let nvidia = || {
            let plain = name.strip_suffix('a');
            let capability = plain.unwrap_or(name).strip_prefix("sm_")?.parse().ok()?;
            (50..200).contains(&capability).then_some(Self::Nvidia { capability, specific: plain.is_some() })
        };
        // Features may follow, as in gfx90a:xnack-. Code that names none runs with any.
        let amd = || {
            let gfx = u32::from_str_radix(name.split(':').next()?.strip_prefix("gfx")?, 16).ok()?;
            matches!(gfx, 0x900..0xa00 | 0x1000..0x1300).then_some(Self::Amd { gfx })
        };
        nvidia().or_else(amd).ok_or_else(|| UnknownArch(name.to_owned()))
    }
}
