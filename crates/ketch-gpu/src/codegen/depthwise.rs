//! Depthwise convolutions, convolutions in small groups, and pools whose windows overlap, which run `depthwise.cu`.

use ketch_ir::{Dim, Op, Pool, Reduce, Shape, Tensor, Window};

use super::Codegen;
use super::gemm::row_norm::{member_coordinates, moments_of_parts};
use super::gemm::window_position;
use crate::cost::depthwise::{DepthwiseProblem, StripTile};
use crate::emit::{Combiner, Functor, Geometry, KernelBuilder, Type, combiner, identity, kernel_config};
use crate::fuse::Group;
use crate::index::{Index, Within};
use crate::plan::{Cost, Step};

kernel_config! {
    /// For `depthwise.cu`, which explains the names.
    struct DepthwiseConfig {
        number: Type,
        identity: Tensor,
        combine_terms: Combiner,
        rows: Dim,
        length: Dim,
        strips: Dim,
        vectors: usize,
        width: usize,
        group: usize,
        strip: usize,
        lines: usize,
        held_lines: usize,
        taps: usize,
        stride: usize,
        spacing: usize,
        across: usize,
        down: usize,
        blocks: usize,
        input: Functor,
        weight: Option<Functor>,
        result: Functor,
        moments: Option<Functor>,
    }
}

/// A node that the kernel can compute.
struct Sliding<'a> {
    group: &'a Group,
    window: &'a Window,
    reduce: Reduce,
    problem: DepthwiseProblem,
}

impl Codegen<'_> {
    /// Steps for a convolution or a pool, or none if the kernel does not suit it.
    pub(super) fn depthwise(&mut self, group: &Group, name: &str) -> Vec<Step> {
        let (node, settings) = (&self.graph[group.root], self.memory.settings);
        let Some(sliding) = self.sliding(group) else { return Vec::new() };
        let mut tiles = sliding.problem.tiles(&settings);
        // With so few results that each gets a thread, `reduce.cu` does better by sharing out their taps too.
        if tiles.first().is_none_or(|best| best.strip * best.width == 1 && !sliding.problem.is_measured) {
            return Vec::new();
        }
        // A norm's readers count on the parts in which the first tile leaves its moments.
        let parts = sliding.problem.slabs(&tiles[0]);
        tiles.retain(|tile| !sliding.problem.is_measured || sliding.problem.slabs(tile) == parts);
        tiles.truncate(self.wanted);
        let taps = Shape::of(&sliding.window.size).count();
        let copies = self.copies_for_window(node.inputs[0], &taps);
        let operations = (node.ty.shape.count() * taps).hint() as f64 * (2 * sliding.problem.weighted).max(1) as f64;
        let step = |tile: StripTile| {
            let mut kernel = self.kernel(&copies);
            let (config, problem) = (sliding.config(&mut kernel, &tile), &sliding.problem);
            let cost = Cost { operations, bytes: 0.0, microseconds: problem.microseconds(&tile, &settings) };
            let step =
                kernel.finish("depthwise.cu", config, Geometry::row(problem.blocks(&tile), tile.threads, 0), cost);
            Step { name: format!("{name} ({tile})"), ..step }
        };
        tiles.into_iter().map(step).collect()
    }

    fn sliding<'a>(&self, group: &'a Group) -> Option<Sliding<'a>>
    where
        Self: 'a,
    {
        let node = &self.graph[group.root];
        let (window, reduce) = match &node.op {
            Op::Pool(Pool::Max, window) => (window, Reduce::Max),
            Op::Conv { window, .. } | Op::Pool(_, window) => (window, Reduce::Sum),
            _ => return None,
        };
        let is_measured = self.memory.fusion.folded_norms.measured_in(group).is_some();
        let problem =
            DepthwiseProblem::of(self.graph, group.root, self.memory.storage_type(node.inputs[0]), is_measured)?;
        Some(Sliding { group, window, reduce, problem })
    }
}

impl Sliding<'_> {
    fn config(&self, kernel: &mut KernelBuilder<'_, '_>, tile: &StripTile) -> DepthwiseConfig {
        let (Self { group, window, reduce, problem }, graph) = (self, kernel.memory.graph);
        let &DepthwiseProblem { channels, weighted, lines, taps, stride, spacing, .. } = problem;
        let (node, last, width) = (&graph[group.root], window.size.len() - 1, tile.width);
        let (x, shape, dtype) = (node.inputs[0], &node.ty.shape, node.ty.dtype);

        let channel = Index::vector("vector", &channels.into(), width);
        let mut row = Index::coordinate("row", &problem.rows).unravel(&[&shape[..1], &shape[2..2 + last]].concat());
        row.insert(1, channel.clone());
        let line = Index::coordinate("line", &lines.into()).unravel(&Shape::of(&window.size[..last]));

        let sizes = &graph.shape(x)[2..];
        let (position, mut inside) = window_position(window, &row[2..], &line, &sizes[..last]);
        // The last strip may reach past the row's end.
        let padded = (problem.strips(tile) * tile.strip - 1) * stride + (taps - 1) * spacing + 1;
        let along = Index::coordinate("position", &padded) - &window.before[last];
        inside.extend(Within::unless_sure(&along, &sizes[last]));
        let mut fused = kernel.fused(width);
        let at = [&row[..2], &position, &[along]].concat();
        let element = fused.value_or(x, &at, &inside, &identity(*reduce, graph.dtype(x)));
        let element = fused.convert(element, dtype);
        let input = fused.into_operand(&["row", "line", "position", "vector"], vec![element]);

        let weight = node.inputs.get(1).map(|&weights| {
            let [member, tap] =
                [("member", weighted), ("tap", taps)].map(|(name, size)| Index::coordinate(name, &size.into()));
            let mut fused = kernel.fused(width);
            let weight = fused.value(weights, &[&[channel, member], &line[..], &[tap]].concat(), &[]);
            let weight = fused.convert(weight, dtype);
            fused.into_operand(&["line", "tap", "member", "vector"], vec![weight])
        });
        row.push(Index::coordinate("position", &problem.length));
        let moments = kernel.memory.fusion.folded_norms.measured_in(group).map(|rows| {
            let at = member_coordinates(graph, group, rows, row.clone());
            moments_of_parts(kernel, &["row", "position", "vector"], (rows, &at), problem.slabs(tile))
        });
        DepthwiseConfig {
            moments,
            number: Type::Computed(dtype),
            identity: identity(*reduce, dtype),
            combine_terms: Combiner(combiner(*reduce), dtype),
            rows: problem.rows.clone(),
            length: problem.length.clone(),
            strips: problem.strips(tile),
            vectors: channels / width,
            width,
            group: weighted.max(1),
            strip: tile.strip,
            lines,
            held_lines: tile.held_lines,
            taps,
            stride,
            spacing,
            across: problem.across(tile),
            down: problem.down(),
            blocks: problem.blocks_at_once(tile, &kernel.memory.settings),
            input,
            weight,
            result: kernel.fused(width).into_result(&["row", "position", "vector"], group, row),
        }
    }
}
