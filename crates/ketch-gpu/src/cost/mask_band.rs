//! Guesses which keys a mask will leave to each query, by working out a few of its elements.
//!
//! The guess only chooses a tile. It takes each of the model's inputs to be all ones, as a mask that hides nothing is.

use ketch_cpu::reference::evaluate;
use ketch_ir::{Binary, Graph, Op, Reduce, Shape, Tensor, TensorType, Value};

/// A bias below this hides its key.
const HIDING: f64 = -1000.0;
/// The nodes that one element may take, counted on every path.
const MOST_NODES: usize = 256;

/// How many keys a query sees before and after its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MaskBand {
    pub behind: usize,
    pub ahead: usize,
}

impl MaskBand {
    /// That of the middle query, if it sees its own key. A side that reaches the end is taken to do so for every query.
    pub fn of(graph: &Graph, bias: Value) -> Option<Self> {
        let &[_, _, queries @ (1..), keys] = &graph.shape(bias).hints()[..] else { return None };
        let own = (queries / 2 + keys).checked_sub(queries)?;
        let is_seen = |key: usize| {
            let element = element(graph, bias, &[0, 0, queries / 2, key], &mut (0..MOST_NODES));
            element.and_then(|element| element.to_f64().ok()).is_none_or(|bias| bias[0] > HIDING)
        };
        let reach = |most: usize, key_at: &dyn Fn(usize) -> usize| {
            let mut seen = 0;
            for bit in (0..=most.checked_ilog2().unwrap_or(0)).rev() {
                let further = seen + (1 << bit);
                if further <= most && is_seen(key_at(further)) {
                    seen = further;
                }
            }
            if seen == most { keys } else { seen }
        };
        is_seen(own).then(|| Self { behind: reach(own, &|by| own - by), ahead: reach(keys - 1 - own, &|by| own + by) })
    }
}

/// A value's element as a scalar, unless it takes more `nodes` or other kinds of node.
fn element(graph: &Graph, value: Value, at: &[usize], nodes: &mut impl Iterator) -> Option<Tensor> {
    nodes.next()?;
    let (node, dtype) = (&graph[value], graph.dtype(value));
    let from = node.inputs.first().map_or(Vec::new(), |&input| graph.shape(input).hints());
    let apply = |op: &Op, operands: &[Tensor]| {
        evaluate(op, &operands.iter().collect::<Vec<_>>(), &TensorType::new(dtype, Shape::default())).ok()
    };
    let in_operand: Vec<_> = match &node.op {
        Op::Input(_) => return Some(Tensor::scalar_of(dtype, 1.0)),
        Op::Constant(tensor) => {
            return tensor.slice(&at.iter().map(|&at| at..at + 1).collect::<Vec<_>>()).ok()?.reshaped(&[]).ok();
        }
        Op::Iota => return Some(Tensor::scalar(at[0] as i64)),
        Op::Size(size) => return Some(Tensor::scalar(size.hint())),
        op if op.is_elementwise() => {
            let operands = node.inputs.iter().map(|&input| element(graph, input, at, nodes));
            return apply(op, &operands.collect::<Option<Vec<_>>>()?);
        }
        // These two read a padding mask, whose elements are all taken to be alike.
        Op::Gather(_) => vec![0; from.len()],
        Op::Reduce(Reduce::Sum, axes) => {
            let count = Tensor::scalar_of(dtype, axes.iter().map(|&axis| from[axis] as f64).product());
            return apply(&Op::Binary(Binary::Mul), &[element(graph, node.inputs[0], at, nodes)?, count]);
        }
        Op::Reshape => {
            let position = at.iter().zip(node.ty.shape.hints()).fold(0, |outer, (at, size)| outer * size + at);
            (0..from.len()).map(|axis| position / from[axis + 1..].iter().product::<usize>() % from[axis]).collect()
        }
        Op::Transpose(order) => (0..at.len())
            .map(|axis| order.iter().position(|&own| own == axis).map(|own| at[own]))
            .collect::<Option<_>>()?,
        Op::Broadcast => at.iter().zip(&from).map(|(at, size)| at % size).collect(),
        Op::Slice { starts, steps } => at
            .iter()
            .zip(starts)
            .zip(steps)
            .map(|((&at, start), step)| (start.hint() + at as i64 * step) as usize)
            .collect(),
        _ => return None,
    };
    element(graph, node.inputs[0], &in_operand, nodes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_band_is_found_beside_a_padding_mask() {
        for (behind, ahead, expected) in [(999, 0, [300, 0]), (20, 64, [20, 64]), (999, 999, [300, 300])] {
            let text = format!(
                r#"%kept = input "kept" : bool[1,300]
                %i = iota : i64[300]
                %row = reshape %i : i64[1,300]
                %keys = broadcast %row : i64[300,300]
                %queries = transpose %keys order=[1,0] : i64[300,300]
                %distance = sub %keys, %queries : i64[300,300]
                %limits = constant [-{behind}, {ahead}] : i64[2,1]
                %first = slice %limits starts=[0,0] steps=[1,1] : i64[1,1]
                %last = slice %limits starts=[1,0] steps=[1,1] : i64[1,1]
                %firsts = broadcast %first : i64[300,300]
                %lasts = broadcast %last : i64[300,300]
                %after = less_or_equal %firsts, %distance : bool[300,300]
                %before = less_or_equal %distance, %lasts : bool[300,300]
                %band = and %after, %before : bool[300,300]
                %padding = broadcast %kept : bool[300,300]
                %seen = and %band, %padding : bool[300,300]
                %share = cast %seen : f32[300,300]
                %logarithm = log %share : f32[300,300]
                %bias = reshape %logarithm : f32[1,1,300,300]
                output "bias" = %bias"#
            );
            let graph: Graph = text.parse().unwrap();
            let [behind, ahead] = expected;
            assert_eq!(MaskBand::of(&graph, graph.outputs()[0].1), Some(MaskBand { behind, ahead }));
        }
    }
}
