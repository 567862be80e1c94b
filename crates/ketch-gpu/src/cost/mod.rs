//! The tile configurations that GEMMs, depthwise convolutions and flash attention can have, and the cost models that rank them.

pub mod attention;
pub mod depthwise;
pub mod few_rows;
pub mod gemm_costs;
mod gemm_search;
pub mod gemm_tile;
mod gemm_time;
pub mod halo;
pub mod mask_band;
pub mod measurement;
pub mod simt_attention;
