//! Attention on the matrix units, which runs `attention.cu`.

use ketch_device::Arch;
use ketch_ir::{DType, Dim, Graph, Tensor, Value};

use super::{Lowering, Result, vector_width};
use crate::emit::scalar::literal;
use crate::emit::{Fused, Geometry, Index};
use crate::fuse::Group;
use crate::plan::{Cost, Step};
use crate::settings::Settings;

const KERNEL: &str = include_str!("../../kernels/attention.cu");
const COORDINATES: [&str; 3] = ["head", "line", "vector"];
/// A warp keeps a head's queries and results in registers.
const LARGEST_HEAD: i64 = 256;

/// Whether the kernel can compute attention with these operands.
pub fn has_kernel(graph: &Graph, inputs: &[Value], settings: &Settings) -> bool {
    let fits =
        |value: Value| graph.shape(value)[3].as_fixed().is_some_and(|size| size % 8 == 0 && size <= LARGEST_HEAD);
    settings.matrix_type(graph.dtype(inputs[0])).is_some()
        && fits(inputs[0])
        && fits(inputs[2])
        && !Sizes::of(graph, inputs).shares(settings).is_empty()
}

/// A block's share of the work. `attention.cu` explains the terms.
#[derive(Clone, Copy, Debug)]
struct Share {
    arch: Arch,
    warps_down: usize,
    warp_queries: usize,
    warps_deep: usize,
    warp_keys: usize,
}

struct Sizes {
    heads: Dim,
    queries: Dim,
    keys: Dim,
    key_size: usize,
    value_size: usize,
}

impl Share {
    fn threads(&self) -> usize {
        self.arch.lanes() * self.warps_down * self.warps_deep
    }

    fn blocks(&self, sizes: &Sizes) -> Dim {
        &sizes.heads * sizes.queries.ceil_div(self.warps_down * self.warp_queries)
    }

    fn shared_bytes(&self, sizes: &Sizes) -> usize {
        let [key_pitch, value_pitch] = [sizes.key_size, sizes.value_size].map(|size| size.next_multiple_of(16) + 8);
        let (queries, keys) = (self.warps_down * self.warp_queries, self.warps_deep * self.warp_keys);
        let stages = if sizes.keys.as_fixed().is_some_and(|all| all as usize <= keys) { 1 } else { 2 };
        (2 * (queries * key_pitch + stages * keys * (key_pitch + value_pitch)))
            .max(4 * self.warps_deep * queries * value_pitch)
    }

    /// The registers that a thread's queries, scores and results take.
    fn registers(&self, sizes: &Sizes) -> usize {
        let [left, right] = self.arch.fragment_registers();
        // Large fragments are loaded as they are needed, and the compiler keeps several in flight.
        let queries = match left {
            ..=4 => self.warp_queries * sizes.key_size * left / 256,
            _ => self.warp_queries / 8 * left + 2 * right,
        };
        queries + self.warp_queries * (sizes.value_size + self.warp_keys) / self.arch.lanes()
    }

    /// The blocks that should share a multiprocessor, so that one's loads overlap another's arithmetic.
    fn blocks_at_once(&self, sizes: &Sizes, settings: &Settings) -> usize {
        let wanted = self.blocks(sizes).ceil_div(settings.multiprocessors).hint() as usize;
        let by_memory = (settings.arch.shared_bytes_per_block() + 1024) / (self.shared_bytes(sizes) + 1024);
        wanted.min(by_memory).min(65536 / ((self.registers(sizes) + 48) * self.threads())).clamp(1, 6)
    }

    /// Fitted by least squares to times that `--tune` logged on an H100. For AMD's GPUs, only the pace of
    /// the arithmetic differs.
    fn microseconds(&self, sizes: &Sizes, settings: &Settings) -> f64 {
        let blocks = self.blocks(sizes).ceil_div(settings.multiprocessors).hint() as f64;
        let waves = (blocks / self.blocks_at_once(sizes, settings) as f64).ceil();
        let steps = sizes.keys.ceil_div(self.warps_deep * self.warp_keys).hint() as f64;
        let (size, keys) = ((sizes.key_size + sizes.value_size) as f64, self.warp_keys as f64);
        let warps = blocks * (self.warps_down * self.warps_deep) as f64;
        // Cycles for one step of one warp, on its quarter of a multiprocessor.
        let pace = self.arch.peak_multiply_adds().map_or(0.0029, |peak| 4.0 / peak as f64);
        let scores = self.warp_queries as f64 * keys * (pace * size + 0.27);
        let step = scores + keys * size * (0.004 + 0.02 / self.warps_down as f64) + 78.0;
        let loads = 0.053 * blocks * self.warps_deep as f64 * keys * size;
        let join = 0.039 * warps * (self.warp_queries * sizes.value_size) as f64;
        0.7 + (steps * (step * (warps / 4.0).max(1.1 * waves) + loads) + 2080.0 * waves + join) / 1750.0
    }
}

impl Sizes {
    fn of(graph: &Graph, inputs: &[Value]) -> Self {
        let [queries, keys, values] = [0, 1, 2].map(|position| graph.shape(inputs[position]));
        Self {
            heads: &queries[0] * &queries[1],
            queries: queries[2].clone(),
            keys: keys[2].clone(),
            key_size: keys[3].pin() as usize,
            value_size: values[3].pin() as usize,
        }
    }

    /// The shares that fit this GPU, the one expected to be quickest first.
    fn shares(&self, settings: &Settings) -> Vec<Share> {
        let mut shares = Vec::new();
        for (warps_down, warps_deep) in
            [(1, 1), (1, 2), (1, 4), (1, 8), (2, 2), (2, 4), (3, 4), (4, 1), (4, 2), (5, 2), (6, 2), (8, 1)]
        {
            for (warp_queries, warp_keys) in [(16, 16), (16, 32), (16, 64), (16, 128), (32, 32), (32, 64)] {
                let share = Share { arch: settings.arch, warps_down, warp_queries, warps_deep, warp_keys };
                let for_the_rest = if settings.arch.is_amd() { 72 } else { 40 };
                let registers = (65536 / share.threads()).min(255).saturating_sub(for_the_rest);
                if share.shared_bytes(self) <= settings.arch.shared_bytes_per_block()
                    && share.registers(self) <= registers
                {
                    shares.push(share);
                }
            }
        }
        shares.sort_by(|a, b| a.microseconds(self, settings).total_cmp(&b.microseconds(self, settings)));
        shares
    }
}

impl Lowering<'_> {
    pub(super) fn attention(&mut self, group: &Group, scale: u32) -> Result<Vec<Step>> {
        let (graph, settings) = (self.graph, self.memory.settings);
        let node = &graph[group.root];
        let shape = &node.ty.shape;
        let half = settings.matrix_type(node.ty.dtype).unwrap_or(DType::F16);
        let sizes = Sizes::of(graph, &node.inputs);
        // The element of a tensor whose heads may each serve several query heads.
        let vector_at = |shape: &[Dim], width: usize| {
            let mut at = Index::coordinate("head", &sizes.heads).unravel(&node.ty.shape[..2]);
            at[1] = at[1].quotient(&node.ty.shape[1].floor_div(&shape[1]));
            [at, vec![Index::coordinate("line", &shape[2]), Index::vector("vector", &shape[3], width)]].concat()
        };
        let mut operands = Vec::new();
        for (function, &value) in ["query_chunk", "key_chunk", "value_chunk"].into_iter().zip(&node.inputs) {
            let at = vector_at(graph.shape(value), 8);
            let pieces = self.source(&[]).chunks(value, &at, &[], half).or_else(|| {
                let staged = self.stage(value, half, 3);
                self.source(&[staged]).chunks(value, &at, &[], half)
            });
            operands.push((
                function,
                pieces.ok_or_else(|| self.unsupported(group.root, "its operands are not aligned".to_owned()))?,
            ));
        }

        let mut shares = sizes.shares(&settings);
        shares.truncate(self.wanted);
        let step = |share: Share| {
            let mut source = self.source(&[]);
            operands.iter().for_each(|(function, pieces)| source.define_address(function, &COORDINATES, pieces));
            let bias_width = vector_width(&sizes.keys, 2);
            if let Some(&bias) = node.inputs.get(3) {
                let mut fused = Fused::new(&mut source, bias_width);
                let code = fused.value(bias, &vector_at(graph.shape(bias), bias_width), &[]);
                fused.define_operand("Bias", &COORDINATES, node.ty.dtype, &code);
            }
            Fused::new(&mut source, 8).define_result(group, &COORDINATES, vector_at(shape, 8));
            source.define("Half", half);
            source.define("SCALE", literal(&Tensor::scalar(f32::from_bits(scale))));
            source.define_sizes(&[("QUERIES", &sizes.queries), ("KEYS", &sizes.keys)]);
            source.define_counts(&[
                ("KEY_SIZE", sizes.key_size),
                ("VALUE_SIZE", sizes.value_size),
                ("BIASED", node.inputs.len() - 3),
                ("BIAS_WIDTH", bias_width),
                ("BLOCKS", share.blocks_at_once(&sizes, &settings)),
                ("WARPS_DOWN", share.warps_down),
                ("WARP_QUERIES", share.warp_queries),
                ("WARPS_DEEP", share.warps_deep),
                ("WARP_KEYS", share.warp_keys),
            ]);
            let scores = (&sizes.heads * &sizes.queries * &sizes.keys).hint() as f64;
            let operations = 2.0 * scores * (sizes.key_size + sizes.value_size) as f64;
            let cost = Cost { operations, bytes: 0.0, microseconds: share.microseconds(&sizes, &settings) };
            let geometry = Geometry::row(share.blocks(&sizes), share.threads(), share.shared_bytes(&sizes));
            let Share { warps_down, warp_queries, warps_deep, warp_keys, .. } = share;
            let name = format!(
                "attention {shape} over {} keys ({warps_down}x{warp_queries} by {warps_deep}x{warp_keys})",
                sizes.keys
            );
            Step { name, ..source.finish("attention", &[KERNEL], geometry, cost) }
        };
        Ok(shares.into_iter().map(step).collect())
    }
}
