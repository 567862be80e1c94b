//! What a plan is compiled for.

use ketch_device::Arch;
use ketch_ir::DType;

/// How float32 tensors are kept between kernels, and multiplied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    /// As the model declares them.
    #[default]
    F32,
    /// As float16, with sums in float32.
    F16,
    /// As bfloat16, with sums in float32.
    Bf16,
}

impl Precision {
    pub(crate) fn narrow_type(self) -> Option<DType> {
        match self {
            Self::F32 => None,
            Self::F16 => Some(DType::F16),
            Self::Bf16 => Some(DType::Bf16),
        }
    }
}

/// When vendor libraries are used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Libraries {
    /// As rivals that the tuner may pick.
    #[default]
    Auto,
    /// Not at all.
    Never,
    /// For every product, convolution and pool that one can take.
    Always,
}

/// The GPU and the options that decide a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Settings {
    /// The instruction set.
    pub arch: Arch,
    /// The GPU's number of multiprocessors.
    pub multiprocessors: usize,
    /// The precision inside the model.
    pub precision: Precision,
    /// When vendor libraries are used.
    pub libraries: Libraries,
}

impl Settings {
    /// The type in which the matrix units would multiply operands of `dtype`, if they can.
    pub(crate) fn matrix_type(&self, dtype: DType) -> Option<DType> {
        match if dtype == DType::F32 { self.precision.narrow_type()? } else { dtype } {
            DType::F16 if self.arch.has_f16_matrices() => Some(DType::F16),
            DType::Bf16 if self.arch.has_bf16_matrices() => Some(DType::Bf16),
            _ => None,
        }
    }

    /// Whether the dialect multiplies matrices of 8-bit integers. That came with float16.
    pub(crate) fn has_byte_matrices(&self) -> bool {
        self.arch.has_f16_matrices()
    }

    /// The time of a kernel that does little but move this many bytes.
    pub(crate) fn streaming_microseconds(&self, bytes: f64) -> f64 {
        1.2 + bytes / (20e3 * self.multiprocessors as f64)
    }
}
