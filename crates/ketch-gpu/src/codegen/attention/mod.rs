//! Attention in one kernel, on tensor cores or without them.

pub mod flash;
mod kv_cache;
pub mod main_loop;
mod prepare;
pub mod simt;
mod summary;

use ketch_ir::{Scoring, Tensor, Value};

use crate::emit::{Enumerator, kernel_config};

/// The coordinates that both kernels pass to their operands and result.
const COORDINATES: [&str; 3] = ["head", "line", "vector"];
/// The cost above which keys and values are stored, if many blocks read each.
const MOST_RECOMPUTED: usize = 3;

kernel_config! {
    /// How scores and weights are made.
    struct ScoreConfig {
        scale: Tensor,
        capped: bool,
        cap: Tensor,
        floored: bool,
        least_score: Tensor,
        guard: Enumerator,
        biased: bool,
        replaces: bool,
    }
}

impl ScoreConfig {
    fn new(inputs: &[Value], Scoring { scale, cap, floor, guard }: Scoring) -> Self {
        let number = |bits: Option<u32>, otherwise: f32| Tensor::scalar(bits.map_or(otherwise, f32::from_bits));
        Self {
            scale: Tensor::scalar(f32::from_bits(scale)),
            capped: cap.is_some(),
            cap: number(cap, 1.0),
            floored: floor.is_some(),
            least_score: number(floor, f32::NEG_INFINITY),
            guard: Enumerator::of("Guard", guard),
            biased: inputs.len() > 3,
            replaces: inputs.len() > 4,
        }
    }
}
