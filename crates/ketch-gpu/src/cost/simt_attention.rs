//! How `attention/simt.cu` shares out its queries and keys.

use crate::settings::Settings;

/// Keys that a team loads together.
pub const AT_ONCE: usize = 4;

// In cycles, counted from the kernel's instructions.
/// A step waits for its biases, and then for the keys that they do not mask.
const STEP_LATENCY: f64 = 1500.0;
/// A warp's instructions for each key, and for each query that looks at it.
const KEY: f64 = 60.0;
const SCORE: f64 = 40.0;
const START: f64 = 2000.0;
/// For each part of a query's results that is joined to the others, and for doing that across a cluster.
const JOIN: f64 = 20.0;
const CLUSTER_JOIN: f64 = 700.0;

pub struct Sizes {
    pub heads: usize,
    pub queries: usize,
    pub keys: usize,
    /// The lanes that share a key.
    pub team: usize,
}

/// A cluster of `split` blocks takes `tile` queries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub tile: usize,
    pub split: usize,
    pub threads: usize,
}

impl Share {
    fn registers(&self) -> usize {
        80 + 24 * self.tile
    }
}

impl Sizes {
    pub fn best_share(&self, settings: &Settings) -> Share {
        let splits = if settings.gpu.has_clusters { &[1, 2, 4, 8][..] } else { &[1] };
        let cuts = (1..=self.queries.min(4)).flat_map(|tile| splits.iter().map(move |&split| (tile, split)));
        let shares = cuts.flat_map(|(tile, split)| [64, 128, 256, 512].map(|threads| Share { tile, split, threads }));
        let fitting = shares.filter(|share| share.registers() <= settings.gpu.registers_for(share.threads));
        let best = fitting.min_by(|a, b| self.cycles(a, settings).total_cmp(&self.cycles(b, settings)));
        best.unwrap_or(Share { tile: 1, split: 1, threads: 64 })
    }

    fn cycles(&self, share: &Share, settings: &Settings) -> f64 {
        let &Share { tile, split, threads } = share;
        let idle = if split > 2 { settings.gpu.size.idle_under_clusters } else { 0.0 };
        let places = settings.multiprocessors() as f64 * (1.0 - idle);
        let blocks = (self.heads as f64 * self.queries.div_ceil(tile) as f64 * split as f64 / places).ceil();
        let waves = (blocks / settings.gpu.occupancy(threads, share.registers(), 0).max(1) as f64).ceil();
        let (steps, warps) = (self.keys.div_ceil(AT_ONCE * split * threads / self.team), threads / settings.gpu.lanes);
        let instructions = AT_ONCE as f64 * (KEY + SCORE * tile as f64) * (blocks * warps as f64 / 4.0).max(waves);
        let joining = JOIN * (warps + split) as f64 + if split > 1 { CLUSTER_JOIN } else { 0.0 };
        steps as f64 * (waves * STEP_LATENCY + instructions) + waves * (START + joining)
    }
}
