//! Internal to Ketch: compiles a graph to GPU kernels and runs them.

pub mod plan;
pub mod runtime;
