//! What the GEMMs' cost model is fitted to.

use serde::{Deserialize, Serialize};

use super::gemm_costs::GemmCosts;
use super::gemm_tile::{GemmProblem, TileConfig};
use crate::settings::Settings;

/// All that the cost model knows of one candidate for a GEMM.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tiling {
    pub(crate) problem: GemmProblem,
    pub(crate) tile: TileConfig,
}

impl Tiling {
    /// Its predicted time.
    pub fn microseconds(&self, settings: &Settings, costs: &GemmCosts) -> f64 {
        self.problem.microseconds(&self.tile, settings, costs)
    }
}

/// The candidates for one layer, as the tuner timed them inside a plan. It logs this as one line of JSON.
#[derive(Debug, Serialize, Deserialize)]
pub struct Measurement {
    /// Each one's name, tiling and microseconds.
    pub candidates: Vec<(String, Tiling, f64)>,
    /// How many of the plan's steps are this layer.
    pub count: usize,
    /// The whole plan's time, which sets the noise in the others.
    pub plan_microseconds: f64,
}
