//! How `attention/simt.cu` shares out its queries and keys.

use std::fmt;

use ketch_ir::{DType, Graph, Value};

use crate::settings::Settings;

/// The matrix units take sixteen queries at a time, and their operands only as aligned 16-bit floats.
const FEW_QUERIES: i64 = 4;
const LARGEST_HEAD: i64 = 256;
/// Keys that a team loads together.
pub const AT_ONCE: usize = 4;
/// A lane's elements of a key or a value.
const LANE_ELEMENTS: [usize; 2] = [8, 4];
const MOST_QUERIES: usize = 8;

// In cycles, counted from the kernel's instructions.
/// A step waits for its biases, and then for the keys that they do not mask.
const STEP_LATENCY: f64 = 1500.0;
/// A warp's instructions in a step, beside its multiply-adds: for each key, and for each query.
const KEY: f64 = 40.0;
const QUERY: f64 = 50.0;
/// For each byte of keys and values that a multiprocessor loads.
const BYTE: f64 = 0.025;
const START: f64 = 2000.0;
/// For each part of a query's results that is joined to the others, and for doing that across a cluster.
const JOIN: f64 = 20.0;
const CLUSTER_JOIN: f64 = 700.0;

/// Whether the kernel can compute attention with these operands.
pub fn takes_heads(graph: &Graph, inputs: &[Value]) -> bool {
    let fits = |operand: usize| graph.shape(inputs[operand])[3].as_fixed().is_some_and(|size| size <= LARGEST_HEAD);
    graph.dtype(inputs[0]) != DType::F64 && fits(0) && fits(2)
}

/// Whether it can, and there are so few queries that no other kernel is worth asking about.
pub fn takes_few_queries(graph: &Graph, inputs: &[Value]) -> bool {
    takes_heads(graph, inputs) && graph.shape(inputs[0])[2].as_fixed().is_some_and(|queries| queries <= FEW_QUERIES)
}

pub struct Sizes {
    pub heads: usize,
    pub queries: usize,
    pub keys: usize,
    /// The elements of a key or of a value, whichever has more, and the bytes of each.
    pub head_size: usize,
    pub value_size: usize,
    pub element_bytes: usize,
}

/// A cluster of `split` blocks takes `tile` queries, and a `team` of lanes shares a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub tile: usize,
    pub split: usize,
    pub threads: usize,
    pub team: usize,
}

impl Sizes {
    /// Those that fit this GPU, the one expected to be quickest first.
    pub fn shares(&self, settings: &Settings) -> Vec<Share> {
        let gpu = &settings.gpu;
        let mut teams = LANE_ELEMENTS.map(|own| self.head_size.div_ceil(own).next_power_of_two()).to_vec();
        teams.iter_mut().for_each(|team| *team = (*team).clamp(AT_ONCE, gpu.lanes));
        teams.dedup();
        // A tile that is larger than it needs to be only wastes work.
        let is_even = |tile: &usize| self.queries.div_ceil(self.queries.div_ceil(*tile)) == *tile;
        let splits = if gpu.has_clusters { &[1, 2, 4, 6, 8][..] } else { &[1] };
        let mut shares = Vec::new();
        for (tile, &team) in (1..=self.queries.min(MOST_QUERIES))
            .filter(is_even)
            .flat_map(|tile| teams.iter().map(move |team| (tile, team)))
        {
            let sized = |&split| [64, 128, 256, 512].map(|threads| Share { tile, split, threads, team });
            shares.extend(splits.iter().flat_map(sized));
        }
        shares.retain(|share| {
            self.registers(share) <= gpu.registers_for(share.threads)
                && self.shared_bytes(share, settings) <= gpu.shared_bytes_for(1)
        });
        shares.sort_by(|a, b| self.cycles(a, settings).total_cmp(&self.cycles(b, settings)));
        if shares.is_empty() { vec![Share { tile: 1, split: 1, threads: 64, team: teams[0] }] } else { shares }
    }

    /// Each warp's partial results and each block's, the queries with any new key and value, and an mbarrier.
    pub fn shared_bytes(&self, share: &Share, settings: &Settings) -> usize {
        let parts = share.threads / settings.gpu.lanes + share.split;
        let staged = ((share.tile + 2) * self.head_size).next_multiple_of(2);
        4 * (parts * share.tile * (self.value_size.next_multiple_of(4) + 4) + staged) + 8
    }

    fn lane_elements(&self, share: &Share) -> usize {
        self.head_size.div_ceil(share.team)
    }

    fn registers(&self, share: &Share) -> usize {
        let elements = self.lane_elements(share);
        24 + 2 * AT_ONCE * elements + share.tile * (2 * elements + 4)
    }

    fn cycles(&self, share: &Share, settings: &Settings) -> f64 {
        let (&Share { tile, split, threads, team }, gpu) = (share, &settings.gpu);
        let blocks = gpu.busiest_share(self.heads * self.queries.div_ceil(tile) * split, split) as f64;
        let at_once = gpu.occupancy(threads, self.registers(share), self.shared_bytes(share, settings));
        let waves = (blocks / at_once.max(1) as f64).ceil();
        let (keys_in_step, warps) = (AT_ONCE * threads / team, threads / gpu.lanes);
        let products = ((2 * AT_ONCE + 1) * self.lane_elements(share)) as f64;
        let instructions = AT_ONCE as f64 * KEY + tile as f64 * (QUERY + products);
        let issuing = instructions * (blocks * warps as f64 / 4.0).max(waves);
        let loading = BYTE * blocks * (2 * keys_in_step * self.head_size * self.element_bytes) as f64;
        let joining = JOIN * (warps + split) as f64 + if split > 1 { CLUSTER_JOIN } else { 0.0 };
        let step = waves * STEP_LATENCY + issuing.hypot(loading);
        self.keys.div_ceil(split * keys_in_step) as f64 * step + waves * (START + joining)
    }

    pub fn microseconds(&self, share: &Share, settings: &Settings) -> f64 {
        settings.microseconds(self.cycles(share, settings))
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "simt {} by {}x{}, teams of {}", self.tile, self.split, self.threads, self.team)
    }
}
