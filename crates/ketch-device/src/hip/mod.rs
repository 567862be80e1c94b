//! AMD GPUs, through the HIP runtime and hiprtc, both loaded at run time.

mod child;
mod hiprtc;
mod search;
mod support;

pub use child::isolate_compiler;
pub(crate) use hiprtc::{FRAGMENTS, HiprtcCompiler};
