//! Attention for few queries or little work, in ordinary arithmetic, which runs `attention/simt.cu`.

use ketch_ir::{Dim, Graph, Scoring, Value};

use super::kv_cache::{KeysConfig, Rows};
use super::{COORDINATES, MOST_RECOMPUTED, ScoreConfig, flash};
use crate::codegen::{Codegen, planned, vector_width};
use crate::cost::simt_attention::{AT_ONCE, Share, Sizes, takes_few_queries, takes_heads};
use crate::emit::{Functor, Geometry, kernel_config};
use crate::fuse::Group;
use crate::index::Index;
use crate::plan::{Cost, Step};
use crate::settings::Settings;

/// Up to this many multiply-adds, it is quicker than two GEMMs and a softmax.
const LITTLE_WORK: usize = 1 << 24;
/// Flash attention in float32 takes over at a sixteenth of that.
const TINY_WORK: usize = 1 << 20;

kernel_config! {
    /// For `attention/simt.cu`, which explains the names.
    struct SimtAttentionConfig {
        queries: Dim,
        keys: Dim,
        key_size: usize,
        value_size: usize,
        scores: ScoreConfig,
        query: Functor,
        keys_and_values: KeysConfig,
        bias: Option<Functor>,
        keep: Option<Functor>,
        result: Functor,
        approximate: bool,
        width: usize,
        team: usize,
        at_once: usize,
        tile_queries: usize,
        split: usize,
    }
}

/// Whether this kernel is the one to compute attention with these operands.
pub fn suits(graph: &Graph, inputs: &[Value], settings: &Settings) -> bool {
    let (q, v) = (graph.shape(inputs[0]), graph.shape(inputs[2]));
    let work = [(&q[0] * &q[1]).hint() as usize, planned(&q[2]), planned(&v[2]), (&q[3] + &v[3]).hint() as usize];
    let work = work.into_iter().fold(1, usize::saturating_mul);
    let is_quickest = || match work {
        ..=TINY_WORK => !flash::has_16_bit_kernel(graph, inputs, settings),
        _ => work <= LITTLE_WORK && !flash::has_kernel(graph, inputs, settings),
    };
    takes_few_queries(graph, inputs) || (takes_heads(graph, inputs) && is_quickest())
}

impl Codegen<'_> {
    pub(in crate::codegen) fn simt_attention(&mut self, group: &Group, scoring: Scoring) -> Vec<Step> {
        let (graph, settings) = (self.graph, self.memory.settings);
        let node = &graph[group.root];
        let (shape, key_shape) = (&node.ty.shape, graph.shape(node.inputs[1]));
        let (key_size, value_size) = (key_shape[3].pin() as usize, shape[3].pin() as usize);
        // The query heads that share a key head count as more queries of that one.
        let sharing = shape[1].floor_div(&key_shape[1]);
        let (heads, queries, keys) = (&shape[0] * &key_shape[1], &sharing * &shape[2], &key_shape[2]);

        let width = vector_width(&key_shape[3], 4).min(vector_width(&shape[3], 4));
        // A cache grows, so it is taken to be long.
        let planned_keys = keys.as_fixed().map_or(planned(keys).max(1024), |keys| keys as usize);
        let sizes = Sizes {
            heads: heads.hint() as usize,
            queries: queries.hint() as usize,
            keys: planned_keys,
            head_size: key_size.max(value_size),
            value_size,
            element_bytes: self.memory.storage_type(node.inputs[1]).bytes(),
        };
        let mut shares = sizes.shares(&settings);
        shares.truncate(self.wanted);

        let mut copies = Vec::new();
        for &value in &node.inputs[1..3] {
            if sizes.queries > 8 * shares[0].tile && self.memory.fusion.costs[value.index()] > MOST_RECOMPUTED {
                copies.push(self.materialize(value, self.memory.storage_type(value), 3));
            }
        }
        let step = |share: Share| {
            let Share { tile, split, threads, team } = share;
            let mut kernel = self.kernel(&copies);
            let head = Index::coordinate("head", &heads).unravel(&key_shape[..2]);
            let line = Index::coordinate("line", &queries).unravel(&[sharing.clone(), shape[2].clone()]);
            let query = [head[0].clone(), head[1].clone() * &sharing + line[0].clone(), line[1].clone()];
            let key = [head[0].clone(), head[1].clone(), Index::coordinate("line", keys)];
            let at = |row: &[Index], size: &Dim, width| [row, &[Index::vector("vector", size, width)]].concat();
            let keys_and_values = Rows { row: &key, width }.config(&mut kernel, group.root);
            let mut operand = |value: Value, row: &[Index], width| {
                kernel.fused(width).into_value(&COORDINATES, value, &at(row, &graph.shape(value)[3], width))
            };
            let config = SimtAttentionConfig {
                queries: queries.clone(),
                keys: keys.clone(),
                key_size,
                value_size,
                scores: ScoreConfig::new(&node.inputs, scoring),
                query: operand(node.inputs[0], &query, width),
                keys_and_values,
                bias: node.inputs.get(3).map(|&bias| operand(bias, &query, 1)),
                keep: node.inputs.get(4).map(|&keep| operand(keep, &query, 1)),
                result: kernel.fused(width).into_result(&COORDINATES, group, at(&query, &shape[3], width)),
                approximate: kernel.may_approximate(group.root),
                width,
                team,
                at_once: AT_ONCE,
                tile_queries: tile,
                split,
            };
            let (grid, shared_bytes) =
                ([&heads * queries.ceil_div(tile), 1.into(), split.into()], sizes.shared_bytes(&share, &settings));
            let geometry = Geometry { grid, threads, cluster: split, shared_bytes };
            let operations =
                2.0 * (sizes.heads * sizes.queries) as f64 * keys.hint() as f64 * (key_size + value_size) as f64;
            let cost = Cost { operations, bytes: 0.0, microseconds: sizes.microseconds(&share, &settings) };
            let step = kernel.finish("attention/simt.cu", config, geometry, cost);
            Step { name: format!("attention {shape} over {keys} keys ({share})"), ..step }
        };
        shares.into_iter().map(step).collect()
    }
}
