//! Follows a batch's rows through a graph.
//!
//! Each value that an input goes into has one axis that grows with the number of rows, `n`. Position `i` on it belongs to
//! row `i / run % n`. So a batch of `[n,s,d]` has runs of one, and of `s` once it is reshaped to `[n*s,d]`.

use std::collections::HashMap;

use ketch_ir::{Binary, Coordinate, DType, Graph, Op, Value};

use super::sizes::{BatchSizes, Positions, RowAxis};

/// What is known of a value that an input goes into.
#[derive(Clone, Copy)]
struct Rows {
    at: RowAxis,
    run: usize,
    positions: Positions,
}

struct Follower<'a, 'g> {
    graph: &'g Graph,
    sizes: &'a mut BatchSizes<'g>,
    known: HashMap<Value, Rows>,
}

/// Fails with the reason unless every output has each row's own answer, in order along its first axis.
pub(super) fn follow<'g>(graph: &'g Graph, sizes: &mut BatchSizes<'g>) -> Result<(), String> {
    let mut is_live = vec![false; graph.len()];
    graph.outputs().iter().for_each(|(_, value)| is_live[value.index()] = true);
    for value in graph.values().rev() {
        if is_live[value.index()] {
            graph[value].inputs.iter().for_each(|input| is_live[input.index()] = true);
        }
    }
    let mut follower = Follower { graph, sizes, known: HashMap::new() };
    for value in graph.values().filter(|value| is_live[value.index()]) {
        let node = &graph[value];
        // A user's operator may give another answer at each call.
        let has_data = matches!(node.op, Op::Input(_) | Op::Custom(_));
        if has_data || node.inputs.iter().any(|input| follower.known.contains_key(input)) {
            let rows =
                follower.node(value).ok_or_else(|| format!("{} may mix rows of the first axis", node.origin.text))?;
            follower.known.insert(value, rows);
        }
    }
    for (name, value) in graph.outputs() {
        let first = follower.sizes.row_axis(*value).flatten().filter(|at| at.axis == 0);
        if !first.is_some_and(|at| follower.is_plain(*value, at.size, at.size)) {
            return Err(format!("output {name:?} does not have each row's answer in turn along its first axis"));
        }
    }
    Ok(())
}

impl Follower<'_, '_> {
    /// What an operand holds, if it is the same for all rows, or has them on an axis of this size in runs of this length.
    fn operand(&mut self, value: Value, size: usize, run: usize) -> Option<Positions> {
        match self.known.get(&value) {
            Some(rows) => ((rows.at.size, rows.run) == (size, run)).then_some(rows.positions),
            None if self.sizes.row_axis(value)?.is_some_and(|at| at.size != size) => None,
            None => self.sizes.check(value, run),
        }
    }

    /// As [`Self::operand`], where a row must not show its number.
    fn is_plain(&mut self, value: Value, size: usize, run: usize) -> bool {
        self.operand(value, size, run).is_some_and(|positions| positions.step == 0)
    }

    fn axis_of(&mut self, value: Value) -> Option<usize> {
        Some(self.sizes.row_axis(value)??.axis)
    }

    fn node(&mut self, value: Value) -> Option<Rows> {
        let (node, at) = (&self.graph[value], self.sizes.row_axis(value)??);
        let (inputs, RowAxis { axis, size }) = (&node.inputs[..], at);
        let Some(first) = inputs.iter().find_map(|input| self.known.get(input)).copied() else {
            return matches!(node.op, Op::Input(_)).then(|| Rows { at, run: 1, positions: Positions::default() });
        };
        let dims = node.op.dims().iter().map(|dim| self.sizes.steady(dim)).collect::<Option<Vec<_>>>()?;
        let (run, dtype) = (first.run, node.ty.dtype);
        let with = |positions| Some(Rows { at, run, positions });
        let is_index = |dtype| matches!(dtype, DType::I32 | DType::I64);
        let is_apart = match &node.op {
            Op::Reshape => return Some(Rows { at, run: self.reshaped_run(inputs[0], first, value, at)?, ..first }),
            Op::Transpose(_) | Op::Broadcast => return with(first.positions),
            Op::Cast if is_index(dtype) && is_index(self.graph.dtype(inputs[0])) => return with(first.positions),
            Op::Binary(Binary::Add) if is_index(dtype) => {
                let [a, b] = [self.operand(inputs[0], size, run)?, self.operand(inputs[1], size, run)?];
                let sum = |(a, b): ([i64; 2], [i64; 2])| Some([a[0].checked_add(b[0])?, a[1].checked_add(b[1])?]);
                return with(Positions {
                    step: a.step.checked_add(b.step)?,
                    range: a.range.zip(b.range).and_then(sum),
                });
            }
            Op::Gather(sources) => return self.indexed(sources, inputs[0], &inputs[1..], at, None),
            Op::Scatter(sources, _) => {
                let updates = self.sizes.row_axis(inputs[1])??;
                self.indexed(sources, inputs[0], &inputs[2..], updates, Some(inputs[1]))?;
                return Some(Rows {
                    at,
                    run: self.known.get(&inputs[0]).map_or(size, |rows| rows.run),
                    positions: Positions::default(),
                });
            }

            Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast | Op::Bitcast | Op::Lookup(_) => true,
            // These have the result's one row axis only if they do not sum over it.
            Op::Reduce(..) | Op::ArgReduce { .. } | Op::MatMul => true,
            Op::Quantize { blocks, .. } | Op::Dequantize { blocks } => blocks.is_none_or(|blocks| blocks.axis != axis),
            Op::Slice { steps, .. } => dims[axis] == 0 && steps[axis] == 1,
            Op::Pad { .. } => dims[axis] == 0,
            Op::Concat(along)
            | Op::Scan(_, along)
            | Op::Unpack { axis: along, .. }
            | Op::ArgSort { axis: along, .. }
            | Op::Softmax { axis: along, .. } => *along != axis,
            Op::Normalize { axes, .. } => !axes.contains(&axis),
            Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Pool(..) => axis == 0,
            // Heads that were merged with the batch are rows too.
            Op::Attention { .. } => axis < 2 && inputs[..3].iter().all(|&input| self.axis_of(input) == Some(axis)),
            Op::Recurrent { .. } => axis == 2,
            Op::Suppress => axis == 0,
            Op::Input(_) | Op::Constant(_) | Op::Iota | Op::Size(_) | Op::Custom(_) | Op::Part { .. } => false,
        };
        if !is_apart || !inputs.iter().all(|&input| self.is_plain(input, size, run)) {
            return None;
        }
        let range = match node.op {
            Op::ArgReduce { axis, .. } => Some([0, self.sizes.shape(inputs[0])[axis] as i64 - 1]),
            _ => None,
        };
        with(Positions { step: 0, range })
    }

    /// A reshape keeps the number of elements that lie between one row and the next.
    fn reshaped_run(&self, from: Value, rows: Rows, to: Value, at: RowAxis) -> Option<usize> {
        let after = |value, axis: usize| self.sizes.shape(value)[axis + 1..].iter().product::<usize>();
        let (between, stride) = (rows.run * after(from, rows.at.axis), after(to, at.axis));
        let run = between.checked_div(stride)?;
        (run > 0 && run * stride == between && at.size.is_multiple_of(run)).then_some(run)
    }

    /// A gather's result or a scatter's updates, which have their rows `at` an axis. Each must reach only its own row of
    /// `data`, unless that is the same for all and is only read.
    fn indexed(
        &mut self,
        sources: &[Coordinate],
        data: Value,
        indices: &[Value],
        at: RowAxis,
        updates: Option<Value>,
    ) -> Option<Rows> {
        let in_data = self.sizes.row_axis(data)?;
        let source = in_data.map(|in_data| sources[in_data.axis]);
        let shares_rows = source == Some(Coordinate::Axis(at.axis));
        let alike = indices.iter().chain(&updates).chain(shares_rows.then_some(&data));
        let run = alike.filter_map(|value| self.known.get(value)).map(|rows| rows.run).next().unwrap_or(at.size);
        let is_own_row = match in_data.zip(source) {
            None => updates.is_none() && self.is_plain(data, at.size, run),
            Some((_, Coordinate::Axis(_))) => {
                shares_rows && self.is_plain(data, at.size, run) && (updates.is_none() || run == at.size)
            }
            Some((RowAxis { size, .. }, Coordinate::Index(index))) => {
                let Positions { step, range } = self.operand(indices[index], at.size, run)?;
                let is_within = range.is_some_and(|[least, greatest]| least >= 0 && greatest < step);
                step == size as i64 && is_within && self.is_plain(data, size, size)
            }
        };
        let mut others = sources.iter().enumerate().filter(|(axis, _)| in_data.is_none_or(|rows| rows.axis != *axis));
        let are_others_plain = others.all(|(_, source)| match *source {
            Coordinate::Axis(axis) => axis != at.axis,
            Coordinate::Index(index) => self.is_plain(indices[index], at.size, run),
        });
        let is_apart =
            is_own_row && are_others_plain && updates.is_none_or(|updates| self.is_plain(updates, at.size, run));
        is_apart.then(|| Rows { at, run, positions: Positions::default() })
    }
}
