//! Internal to Ketch: compiles a graph to GPU kernels and runs them.

mod emit;
mod fuse;
mod lower;
mod memory;
pub mod plan;
pub mod runtime;
mod settings;
mod weights;

pub use lower::{LowerError, lower, lower_with_rivals};
pub use settings::{Libraries, Precision, Settings};
