//! The primitives that have kernels of their own.

use ketch_ir::{Activation, Cell, DType, Op, Pool, Reduce, Result, Scoring, Value, Window};

use super::Lowering;
use crate::kernels::{Attention, Geometry, LaneWork, Lanes, Left, Pack, Panels, Product, Recurrent, Slide, Taps};
use crate::view::{View, row_major};
use crate::weights::{Matrices, rearranged};

fn channels_last(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

impl Lowering<'_> {
    /// Lowers a node of floats with no empty operand, unless it is left to the reference.
    pub(super) fn layer(&mut self, value: Value) -> Result<Option<View>> {
        let node = &self.graph[value];
        Ok(Some(match &node.op {
            Op::MatMul => self.matmul(value)?,
            Op::Conv { window, groups } => self.conv(value, window, *groups)?,
            Op::ConvTranspose { window, groups: 1 } => self.conv_transpose(value, window)?,
            Op::Pool(pool, window) => {
                let (x, geometry) = self.pixels(value, window);
                self.slide(value, x, geometry, if *pool == Pool::Max { Taps::Max } else { Taps::Sum })
            }
            Op::Attention { scoring, mask: None } => self.attention(value, *scoring)?,
            Op::Recurrent { cell, backward, activations, clip } => {
                self.recurrent(value, (*cell, backward.clone()), activations.clone(), f32::from_bits(*clip))?
            }
            &Op::Softmax { axis, log } => self.lanes(value, &[axis], LaneWork::Softmax { log }),
            Op::Normalize { axes, center, epsilon } => {
                self.lanes(value, axes, LaneWork::Normalize { center: *center, epsilon: f32::from_bits(*epsilon) })
            }
            Op::Reduce(kind, axes) if *kind != Reduce::Product => self.lanes(value, axes, LaneWork::Reduce(*kind)),
            _ => return Ok(None),
        }))
    }

    /// Packs a value whose axes, in this order, make a stack of right-hand matrices. A constant is packed only once.
    fn panels(&mut self, value: Value, split: &[usize], order: &[usize], shape: &[usize]) -> Result<Panels> {
        let Some(constant) = self.graph.as_constant(value) else {
            let whole = self.arranged(value, &row_major(self.shape(value).len()), split, |_| true).transposed(order);
            let stack = whole.reshaped(shape).unwrap_or_else(|| {
                View::dense(self.copy(&whole, &row_major(order.len())).buffer, shape, &row_major(shape.len()))
            });
            let pack = Pack(stack);
            let packed = self.scratch(&[pack.length()], &[0]);
            self.push(pack, &packed);
            return Ok(Panels::Computed(packed.buffer));
        };
        let (stack, matrix) = shape.split_at(shape.len() - 2);
        let sizes = [stack.iter().product(), matrix[0], matrix[1]];
        self.plan.matrices.push(Matrices { tensor: constant.reshaped(split)?, order: order.to_vec(), sizes });
        Ok(Panels::Constant(self.plan.matrices.len() - 1))
    }

    fn matmul(&mut self, value: Value) -> Result<View> {
        let (a, b) = (self.graph[value].inputs[0], self.graph[value].inputs[1]);
        let (mut left, right) = (self.shape(a), self.shape(b));
        let (rank, k, n) = (left.len(), right[right.len() - 2], right[right.len() - 1]);
        if right.len() == 2 {
            left = vec![left[..rank - 1].iter().product(), k];
        }
        let panels = self.panels(b, &right, &row_major(right.len()), &right)?;
        let left = self.arranged(a, &row_major(rank), &left, View::has_adjacent_columns);
        Ok(self.push_matrix(Product { left: Left::Stack(left), panels, groups: 1, k, n }, value, row_major(rank), n))
    }

    /// The first operand of a node with a window as `[images, pixels, channels]`, and where the window looks.
    fn pixels(&mut self, value: Value, window: &Window) -> (View, Geometry) {
        let x = self.graph[value].inputs[0];
        let from = self.shape(x);
        let shape = [from[0], from[2..].iter().product(), from[1]];
        let view = self.arranged(x, &channels_last(from.len()), &shape, View::has_adjacent_columns);
        let transposed = matches!(self.graph[value].op, Op::ConvTranspose { .. });
        (view, Geometry::new(window, &from[2..], &self.shape(value)[2..], transposed))
    }

    fn slide(&mut self, value: Value, x: View, geometry: Geometry, taps: Taps) -> View {
        let shape = self.shape(value);
        self.push_matrix(Slide { x, geometry, taps, channels: shape[1] }, value, channels_last(shape.len()), shape[1])
    }

    fn conv(&mut self, value: Value, window: &Window, groups: usize) -> Result<View> {
        let (weights, shape) = (self.graph[value].inputs[1], self.shape(value));
        let (outputs, channels, taps) = (shape[1] / groups, self.shape(weights)[1], window.size.iter().product());
        if let (1, 1, 2.., Some(constant)) = (outputs, channels, groups, self.graph.as_constant(weights)) {
            let by_tap = rearranged(&constant.reshaped(&[groups, taps])?, &[1, 0], DType::F32)?;
            let by_tap = self.tensor_buffer(DType::F32, Some(by_tap));
            let (x, geometry) = self.pixels(value, window);
            return Ok(self.slide(value, x, geometry, Taps::Weighted(by_tap)));
        }
        let k = taps * channels;
        let panels = self.panels(weights, &[groups, outputs, channels, taps], &[0, 3, 2, 1], &[groups, k, outputs])?;
        let (x, geometry) = self.pixels(value, window);
        let left = match x.reshaped(&[x.shape[0] * x.shape[1], x.shape[2]]) {
            Some(matrix) if geometry.is_pointwise() => Left::Stack(matrix),
            _ => Left::Patches(x, geometry),
        };
        Ok(self.push_matrix(
            Product { left, panels, groups, k, n: outputs },
            value,
            channels_last(shape.len()),
            shape[1],
        ))
    }

    /// One product gives what each pixel adds at each tap, and then each result sums what lands on it.
    fn conv_transpose(&mut self, value: Value, window: &Window) -> Result<View> {
        let weights = self.graph[value].inputs[1];
        let (k, outputs, taps) = (self.shape(weights)[0], self.shape(weights)[1], window.size.iter().product());
        let panels = self.panels(weights, &[k, outputs, taps], &[0, 2, 1], &[k, taps * outputs])?;
        let (x, geometry) = self.pixels(value, window);
        let shares = self.scratch(&[x.shape[0], x.shape[1], taps * outputs], &[0, 1, 2]);
        let left = Left::Patches(x.clone(), Geometry::pointwise(x.shape[1]));
        self.push(Product { left, panels, groups: 1, k, n: taps * outputs }, &shares);
        Ok(self.slide(value, shares, geometry, Taps::Shares))
    }

    fn attention(&mut self, value: Value, scoring: Scoring) -> Result<View> {
        let (inputs, plain) = (&self.graph[value].inputs, row_major(4));
        let [q, k, v] = [0, 1, 2].map(|operand| self.shape(inputs[operand]));
        let keys = self.panels(inputs[1], &k, &[0, 1, 3, 2], &[k[0], k[1], k[3], k[2]])?;
        let values = self.panels(inputs[2], &v, &plain, &v)?;
        let queries = self.arranged(inputs[0], &plain, &q, View::has_adjacent_columns);
        let bias = inputs.get(3).map(|&bias| self.arranged(bias, &plain, &self.shape(bias), |_| true));
        let keep = inputs.get(4).map(|&keep| self.view(keep));
        let kernel =
            Attention { queries, keys, values, bias, keep, scoring, key_heads: k[1], length: k[2], width: v[3] };
        // Heads lie side by side, as the projection that follows wants them.
        Ok(self.push_matrix(kernel, value, vec![0, 2, 1, 3], q[1] * v[3]))
    }

    fn recurrent(
        &mut self,
        value: Value,
        (cell, backward): (Cell, Vec<bool>),
        activations: Vec<Activation>,
        clip: f32,
    ) -> Result<View> {
        let (inputs, shape) = (&self.graph[value].inputs, self.shape(value));
        let stack = [shape[1] * cell.gates(), shape[3], shape[3]];
        let weights = self.panels(inputs[1], &stack, &[0, 2, 1], &stack)?;
        let mut dense =
            |x: Value| self.arranged(x, &row_major(self.shape(x).len()), &self.shape(x), View::is_contiguous);
        let (sums, initial, extra) = (dense(inputs[0]), dense(inputs[2]), inputs.get(4).copied().map(dense));
        let lengths = self.view(inputs[3]);
        let kernel = Recurrent { cell, backward, activations, clip, sums, weights, initial, lengths, extra };
        Ok(self.push_matrix(kernel, value, row_major(4), shape[1..].iter().product()))
    }

    fn lanes(&mut self, value: Value, axes: &[usize], work: LaneWork) -> View {
        let x = self.graph[value].inputs[0];
        let (shape, mut order) = (self.shape(x), self.view(x).order());
        let size = |order: &[usize]| order.iter().map(|&axis| shape[axis]).product::<usize>();
        let length = size(axes);
        // A reduction can also run across long rows, which spares an image kept channels last a transposition.
        let kept_inside = order.iter().rev().take_while(|axis| !axes.contains(axis)).count();
        let across = matches!(work, LaneWork::Reduce(_)) && size(&order[order.len() - kept_inside..]) >= 8;
        let split = order.len() - if across { kept_inside } else { 0 };
        order[..split].sort_by_key(|axis| axes.contains(axis));
        let inner = size(&order[split..]);
        let (width, outer) =
            (if matches!(work, LaneWork::Reduce(_)) { inner } else { length }, size(&order) / length / inner);
        let x = self.arranged(x, &order, &[outer, length * inner], View::has_adjacent_columns);
        self.push_matrix(Lanes { x, length, work }, value, order, width)
    }
}
