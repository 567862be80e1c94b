//! Joins products that read the same value, such as the projections to queries, keys and values.
//!
//! One wide product launches once and reads its input once. What every sibling then does alike is done once too,
//! so that a target can fuse it into the product, and each sibling's result becomes a slice.

use std::collections::{BTreeSet, HashMap};

use ketch_cpu::fold;
use ketch_ir::{Binary, DType, Dim, Graph, Op, Result, Shape, Tensor, TensorType, Value};

use crate::matching::Matching;
use crate::rewriter::Rewriter;
use crate::rules::simplifier;

/// The most elementwise steps after a product that are looked at.
const MOST_STEPS: usize = 32;
/// What reads a slice is compiled for its offset. With few in each product, offsets repeat and so do kernels.
const MOST_SIBLINGS: usize = 16;
/// The steps with a constant for each channel that may follow a product, each with the constant that changes nothing.
/// A sibling that lacks one takes that, so queries that are scaled still merge with keys that are not.
const AFFINE: [(Binary, f64); 3] = [(Binary::Mul, 1.0), (Binary::Add, -0.0), (Binary::Mul, 1.0)];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Operand {
    /// The product after its affine steps is number 0, and the result of each step has the next number.
    Computed(usize),
    /// The next of the sibling's constants.
    Constant,
}

/// What siblings must have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Likeness {
    input: Value,
    op: Op,
    weights: DType,
    /// The product's type, with one channel.
    ty: TensorType,
    steps: Vec<(Op, Vec<Operand>, DType)>,
}

/// A product with constant weights, and the elementwise work on it alone.
struct Sibling {
    product: Value,
    /// The constant of each of the [`AFFINE`] steps that it has.
    affine: [Option<Value>; 3],
    constants: Vec<Value>,
    /// The product after those, and each later step's result. Only the last is read elsewhere.
    computed: Vec<Value>,
}

#[allow(clippy::mutable_key_type, reason = "a dimension hashes its expression, never its scope")]
pub fn merge(graph: &Graph) -> Result<Graph> {
    let mut users = graph.users();
    // An output counts as a user of itself.
    graph.outputs().iter().for_each(|&(_, value)| users[value.index()].push(value));
    let mut families: HashMap<Likeness, Vec<Sibling>> = HashMap::new();
    for (likeness, sibling) in graph.values().filter_map(|value| describe(graph, &users, value)) {
        families.entry(likeness).or_default().push(sibling);
    }
    let mut by_eldest = HashMap::new();
    for (likeness, family) in &mut families {
        let joined = family.chunks_mut(MOST_SIBLINGS).filter(|siblings| siblings.len() > 1);
        by_eldest.extend(joined.map(|siblings| (siblings[0].product, (likeness, siblings))));
    }

    let mut slices = HashMap::new();
    simplifier(graph).copy_with(|r, value| {
        if let Some((likeness, siblings)) = by_eldest.remove(&value) {
            // Odd widths go last, so that the other slices start where wide loads can.
            siblings.sort_by_key(|sibling| !channels(graph, sibling.product).is_multiple_of(8));
            slices.extend(join(r, graph, likeness, siblings)?);
        }
        Ok(slices.remove(&value))
    })
}

/// The axis of a product's weights that holds its output channels.
fn weight_axis(op: &Op) -> usize {
    usize::from(*op == Op::MatMul)
}

fn channels(graph: &Graph, product: Value) -> usize {
    let node = &graph[product];
    graph.as_constant(node.inputs[1]).map_or(0, |weights| weights.shape()[weight_axis(&node.op)])
}

fn describe(graph: &Graph, users: &[Vec<Value>], product: Value) -> Option<(Likeness, Sibling)> {
    let (node, axis) = (&graph[product], graph.channel_axis(product)?);
    let weights = graph.as_constant(node.inputs[1]).filter(|weights| !weights.is_empty())?;
    matches!((&node.op, weights.shape().len()), (Op::MatMul, 2) | (Op::Conv { groups: 1, .. }, _)).then_some(())?;
    let is_constant = |value: Value| graph.per_channel(value, axis).is_some();

    let mut biased = product;
    let affine = AFFINE.map(|(binary, _)| {
        let [user] = users[biased.index()][..] else { return None };
        let [_, constant] =
            graph.as_binary(user, binary).filter(|&[x, constant]| x == biased && is_constant(constant))?;
        biased = user;
        Some(constant)
    });
    let mut sibling = Sibling { product, affine, constants: Vec::new(), computed: vec![biased] };
    let mut steps: Vec<(Op, Vec<Operand>, DType)> = Vec::new();
    let mut waiting: BTreeSet<Value> = users[biased.index()].iter().copied().collect();
    while let Some(user) = waiting.pop_first() {
        let op = &graph[user].op;
        if sibling.computed.contains(&user) || !(op.is_elementwise() || op.is_unblocked_quantization()) {
            continue;
        }
        (steps.len() < MOST_STEPS).then_some(())?;
        // Elementwise work with anything else is better fused into a product of its own.
        let operand = |&input: &Value| match sibling.computed.iter().position(|&value| value == input) {
            Some(number) => Some(Operand::Computed(number)),
            None => is_constant(input).then(|| {
                sibling.constants.push(input);
                Operand::Constant
            }),
        };
        let operands = graph[user].inputs.iter().map(operand).collect::<Option<_>>()?;
        steps.push((graph[user].op.clone(), operands, graph.dtype(user)));
        sibling.computed.push(user);
        waiting.extend(&users[user.index()]);
    }

    // Their readers take the codes, each slice of which then has one zero point.
    while let Some((_, operands, _)) = steps.pop_if(|step| matches!(step.0, Op::Dequantize { .. })) {
        let constants = operands.iter().filter(|&&operand| operand == Operand::Constant).count();
        sibling.constants.truncate(sibling.constants.len() - constants);
        sibling.computed.pop();
    }
    let (result, inner) = sibling.computed.split_last()?;
    let is_inner = |value: &Value| users[value.index()].iter().all(|u| u != value && sibling.computed.contains(u));
    // A product of its own writes straight into its part of a concatenation.
    let joins = |user: &Value| matches!(graph[*user].op, Op::Concat(_));
    let leads_to_join = |user: &Value| {
        user != result && (joins(user) || (graph[*user].op == Op::Reshape && users[user.index()].iter().any(joins)))
    };
    (inner.iter().all(is_inner) && !users[result.index()].iter().any(leads_to_join)).then_some(())?;
    // The joined nodes would all have the precision of the first.
    let affine_steps = std::iter::successors(Some(product), |&step| (step != biased).then(|| users[step.index()][0]));
    affine_steps.chain(sibling.computed.iter().copied()).all(|value| !graph[value].origin.keeps_fp32).then_some(())?;
    let ty = TensorType::new(node.ty.dtype, node.ty.shape.with(axis, 1));
    Some((Likeness { input: node.inputs[0], op: node.op.clone(), weights: weights.dtype(), ty, steps }, sibling))
}

/// Builds the wide product, and gives each sibling's old result with the slice that stands for it.
fn join(r: &mut Rewriter, old: &Graph, likeness: &Likeness, siblings: &[Sibling]) -> Result<Vec<(Value, Value)>> {
    let first = &siblings[0];
    let rank = likeness.ty.shape.len();
    let axis = if likeness.op == Op::MatMul { rank - 1 } else { 1 };
    let widths: Vec<usize> = siblings.iter().map(|sibling| channels(old, sibling.product)).collect();
    let shape = likeness.ty.shape.with(axis, widths.iter().sum::<usize>());
    // One constant from each sibling, side by side. A missing one is `neutral`.
    let widen = |r: &mut Rewriter, dtype: DType, neutral: f64, constant: &dyn Fn(&Sibling) -> Option<Value>| {
        let row = |(sibling, &width): (&Sibling, &usize)| {
            let ty = TensorType::new(dtype, Shape::of(&vec![1; rank]).with(axis, width));
            let neutral = Tensor::scalar_of(dtype, neutral).reshaped(&vec![1; rank])?;
            fold(&Op::Broadcast, &[constant(sibling).and_then(|value| old.stored(value)).unwrap_or(&neutral)], &ty)
        };
        let rows = siblings.iter().zip(&widths).map(row).collect::<Result<Vec<_>>>()?;
        let joined = r.constant(concatenated(&rows.iter().collect::<Vec<_>>(), axis)?)?;
        r.broadcast(joined, &shape)
    };

    let weights: Vec<_> = siblings.iter().flat_map(|sibling| old.as_constant(old[sibling.product].inputs[1])).collect();
    let weights = r.constant(concatenated(&weights, weight_axis(&likeness.op))?)?;
    let ty = TensorType::new(likeness.ty.dtype, shape.clone());
    let mut product = r.emit(likeness.op.clone(), &[r.copy_of(likeness.input), weights], ty)?;
    for (step, (binary, neutral)) in AFFINE.into_iter().enumerate() {
        let constant = widen(r, likeness.ty.dtype, neutral, &|sibling| sibling.affine[step])?;
        product = r.with_origin(&old[first.computed[0]].origin, |r| r.binary(binary, product, constant))?;
    }
    let mut computed = vec![product];
    let mut constants = 0;
    for (op, operands, dtype) in &likeness.steps {
        let mut inputs = Vec::new();
        for operand in operands {
            inputs.push(match *operand {
                Operand::Computed(number) => computed[number],
                Operand::Constant => {
                    constants += 1;
                    let dtype = old.dtype(first.constants[constants - 1]);
                    widen(r, dtype, 0.0, &|sibling| Some(sibling.constants[constants - 1]))?
                }
            });
        }
        let origin = &old[first.computed[computed.len()]].origin;
        computed.push(r.with_origin(origin, |r| r.emit(op.clone(), &inputs, TensorType::new(*dtype, shape.clone())))?);
    }

    let (last, mut starts) = (likeness.steps.len(), vec![Dim::fixed(0); rank]);
    let slice = |(sibling, &width): (&Sibling, &usize)| {
        let (result, here) = (sibling.computed[last], starts.clone());
        starts[axis] = &starts[axis] + width;
        let origin = &old[sibling.product].origin;
        Ok((
            result,
            r.with_origin(origin, |r| r.slice(computed[last], here, vec![1; rank], old.shape(result).clone()))?,
        ))
    };
    siblings.iter().zip(&widths).map(slice).collect()
}

fn concatenated(parts: &[&Tensor], axis: usize) -> Result<Tensor> {
    let length: usize = parts.iter().map(|part| part.shape()[axis]).sum();
    fold(&Op::Concat(axis), parts, &TensorType::new(parts[0].dtype(), parts[0].ty().shape.with(axis, length)))
}
