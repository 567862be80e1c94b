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
}

impl Arch {
    fn at_least(self, wanted: u32) -> bool {
        let Self::Nvidia { capability, .. } = self;
        capability >= wanted
    }

    /// What a real GPU of this architecture is compiled for.
    pub fn native(self) -> Self {
        let Self::Nvidia { capability, .. } = self;
        Self::Nvidia { capability, specific: capability == 90 }
    }

    /// Threads that run in step.
    pub fn lanes(self) -> usize {
        32
    }

    /// Whether there is a float16 matrix instruction.
    pub fn has_f16_matrices(self) -> bool {
        self.at_least(75)
    }

    /// Whether there is a bfloat16 matrix instruction.
    pub fn has_bf16_matrices(self) -> bool {
        self.at_least(80)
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
        let Self::Nvidia { capability, .. } = self;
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
        let Self::Nvidia { capability, .. } = self;
        match capability {
            80 => 108,
            90..=103 => 132,
            _ => 48,
        }
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Nvidia { capability, specific } = self;
        write!(f, "sm_{capability}{}", if *specific { "a" } else { "" })
    }
}

/// A name that is no architecture's.
#[derive(Debug, thiserror::Error)]
#[error("unknown architecture {0:?}: expected a name such as sm_75, sm_80 or sm_90a")]
pub struct UnknownArch(String);

impl FromStr for Arch {
    type Err = UnknownArch;

    fn from_str(name: &str) -> Result<Self, UnknownArch> {
        let plain = name.strip_suffix('a');
        let digits = plain.unwrap_or(name).strip_prefix("sm_");
        match digits.and_then(|digits| digits.parse().ok()) {
            Some(capability @ 50..=199) => Ok(Self::Nvidia { capability, specific: plain.is_some() }),
            _ => Err(UnknownArch(name.to_owned())),
        }
    }
}
