//! What a plan is compiled for.

use std::ops::Range;

use ketch_device::{GpuSpec, Mma};
use ketch_ir::{DType, Node};

// The shares of their peaks that the cost models count on.
const SUSTAINED_CLOCK: f64 = 0.884;
const SUSTAINED_BANDWIDTH: f64 = 0.788;
/// Three products and the splitting must still leave tensor cores well ahead. Cards for games have a ratio of 2 or 4.
const LEAST_RATIO_TO_SPLIT: f64 = 6.0;
/// Where a tensor's largest magnitude must lie for float16 to hold it. Below, its typical elements are subnormal and lose
/// digits. From the end on, that one rounds to infinity.
pub(crate) const FLOAT16_RANGE: Range<f32> = 1.0 / 8192.0..65520.0;

/// How float32 tensors are kept between kernels, and multiplied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    /// As the model declares them. GEMMs are split for tensor cores where that is quicker.
    #[default]
    Split,
    /// As the model declares them, with plain arithmetic throughout.
    F32,
    /// As float16, with sums in float32. A run reports the values that are out of its range.
    F16,
    /// As bfloat16, with sums in float32.
    Bf16,
    /// As bfloat16, and a run reports the values that are near the ends of float16's range or beyond. In float16 itself,
    /// the first overflow hides all later ones.
    Probe,
}

impl Precision {
    pub(crate) fn narrow_type(self) -> Option<DType> {
        match self {
            Self::Split | Self::F32 => None,
            Self::F16 => Some(DType::F16),
            Self::Bf16 | Self::Probe => Some(DType::Bf16),
        }
    }

    /// The type whose values are watched, and where the largest magnitude of each must lie.
    pub(crate) fn watched_range(self) -> Option<(DType, Range<f32>)> {
        match self {
            Self::F16 => Some((DType::F16, FLOAT16_RANGE)),
            // With room for other inputs.
            Self::Probe => Some((DType::Bf16, 4.0 * FLOAT16_RANGE.start..FLOAT16_RANGE.end / 4.0)),
            _ => None,
        }
    }
}

/// When vendor libraries are used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Libraries {
    /// As alternatives that the tuner may pick.
    #[default]
    Auto,
    /// Not at all.
    Never,
    /// For every product, convolution and pool that one can take.
    Always,
}

/// The GPU and the options that decide a plan.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Settings {
    /// The card.
    pub gpu: GpuSpec,
    /// The precision inside the model.
    pub precision: Precision,
    /// When vendor libraries are used.
    pub libraries: Libraries,
}

impl Settings {
    /// These with the precision that one node has.
    pub(crate) fn for_node(self, node: &Node) -> Self {
        let is_widened = node.origin.keeps_fp32 && self.precision.narrow_type().is_some();
        if is_widened { Self { precision: Precision::Split, ..self } } else { self }
    }

    /// Whether float32 may be split for tensor cores.
    pub(crate) fn may_split(&self) -> bool {
        let rate = self.gpu.mma.and_then(|mma| mma.bf16_rate);
        self.precision != Precision::F32 && rate.is_some_and(|rate| rate >= LEAST_RATIO_TO_SPLIT * self.gpu.fma_rate)
    }

    /// Whether GEMMs may do the norms between them, which only Ketch's own kernels can, and only in 16 bits.
    pub(crate) fn folds_norms(&self) -> bool {
        self.precision.narrow_type().is_some() && self.gpu.mma.is_some() && self.libraries != Libraries::Always
    }

    /// Whether `mma` multiplies 8-bit integers.
    pub(crate) fn has_byte_matrices(&self) -> bool {
        self.gpu.mma.is_some()
    }

    /// For the kernels that are chosen only where there is one.
    pub(crate) fn mma(&self) -> Mma {
        self.gpu.mma.expect("only a GPU with `mma` multiplies on tensor cores")
    }

    pub(crate) fn multiprocessors(&self) -> usize {
        self.gpu.size.multiprocessors
    }

    /// The time that so many cycles take under load.
    pub(crate) fn microseconds(&self, cycles: f64) -> f64 {
        cycles / (SUSTAINED_CLOCK * self.gpu.size.clock_mhz)
    }

    /// The time of a kernel that does little but move this many bytes.
    pub(crate) fn streaming_microseconds(&self, bytes: f64) -> f64 {
        1.2 + 1e6 * bytes / (SUSTAINED_BANDWIDTH * self.gpu.size.bandwidth)
    }
}
