//! Internal to Ketch: compiles a graph to GPU kernels and runs them.
//!
//! `pipeline.rs` lists the passes. The modules are declared here in the order in which a model meets them.

// From a graph to a plan.
mod pipeline;

mod upsampling;
mod weight_range;

mod spare_channels;

mod norm_gains;

mod gates;

mod codes;

mod legalize;
mod lookups;

mod fuse;

mod codegen;

// What `codegen` is made with.
mod cost;
mod emit;
mod index;
mod memory;
mod ranges;
mod weights;

// From a plan to a run.
pub mod tune;

pub mod schedule;

pub mod compile;

pub mod exec;

// What all share.
mod constants;
mod error;
mod gemm_shape;
pub mod plan;
mod settings;
#[cfg(test)]
mod tests;

pub use cost::gemm_costs::GemmCosts;
pub use cost::measurement::{Measurement, Tiling};
pub use error::{Error, LowerError, OutOfRange, Result};
pub use pipeline::{fusion_text, legalized, lower, lower_with_alternatives, merge};
pub use settings::{Libraries, Precision, Settings};
