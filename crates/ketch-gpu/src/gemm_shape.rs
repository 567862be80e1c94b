//! The sizes of a matrix product or a convolution as a batch of GEMMs.

use ketch_ir::{Dim, Graph, Op, Shape, Value};

/// Each of `batch` GEMMs has `m` rows and `n` columns, and sums `k` products for each element.
pub struct GemmShape {
    pub batch: Dim,
    pub m: Dim,
    pub n: Dim,
    pub k: Dim,
}

impl GemmShape {
    pub fn of(graph: &Graph, value: Value) -> Self {
        let node = &graph[value];
        let (a, b, shape) = (graph.shape(node.inputs[0]), graph.shape(node.inputs[1]), &node.ty.shape);
        let (batch, n, k) = match &node.op {
            Op::Conv { window, groups } | Op::ConvTranspose { window, groups } => {
                let channels = a[1].floor_div(*groups);
                (Dim::from(*groups), shape[1].floor_div(*groups), Shape::of(&window.size).count() * channels)
            }
            _ => {
                let (batch, matrix) = b.split_at(b.len() - 2);
                (batch.iter().product(), matrix[1].clone(), matrix[0].clone())
            }
        };
        Self { m: shape.count().floor_div(&batch * &n), batch, n, k }
    }

    /// Whether it has too few rows or columns to fill a tile. A size that varies may grow, and so is not too few.
    pub fn is_thin(&self) -> bool {
        let is_at_most = |size: &Dim, most: i64| size.as_fixed().is_some_and(|size| size <= most);
        is_at_most(&self.m, 2) || is_at_most(&self.n, if self.batch == 1 { 2 } else { 4 })
    }
}
