//! Finds the values that must be computed just as the model wrote them.
//!
//! A value *decides* something if a change in its last bit can change a result by a whole step: it is compared,
//! floored, sorted or made an index. A value is *rough* if it follows a long sum of arbitrary numbers, whose order no
//! two engines share. Only a rough value that decides nothing may be computed in another way. `docs/rounding.md` has
//! the laws that rest on this.

use std::collections::HashSet;

use ketch_ir::{Binary, DType, Dim, Graph, Op, Tensor, Unary, Value};

use crate::matching::{Matching, all, is_half, viewed_constant};
use crate::spectra::{self, Spectral};

/// A product with sums of up to this many terms transforms coordinates, or is an outer product.
const SHALLOW: i64 = 4;
/// A filter that someone designed, such as a blur, has at most this many magnitudes. Trained weights have more.
const FEW_MAGNITUDES: usize = 64;
/// Every 16-bit float holds the whole numbers up to here.
const WHOLE_IN_16_BITS: f64 = 256.0;

/// What a value is computed from. A mixture counts as the last of its parts in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    #[default]
    Constant,
    /// Sizes, positions and indices, and arithmetic on those alone.
    Position,
    /// The caller's data, by steps that every engine can do alike.
    Data,
    Rough,
}

#[derive(Clone, Copy, Default)]
struct Facts {
    kind: Kind,
    /// Whether a position or a running sum is mixed in.
    has_position: bool,
    /// Whether it follows a product of integers or of 8-bit floats.
    is_quantized: bool,
    decides: bool,
    /// For a product, whether its sums can be the same in any order.
    can_be_exact: bool,
    multiplies_positions: bool,
    spectral: Spectral,
    /// Whether its node keeps float32, because the user says so or because it works on a spectrum.
    keeps_fp32: bool,
    /// Whether such a node reads its elements as they are.
    is_read_in_fp32: bool,
}

/// What is known about each value of one graph.
pub struct Exactness(Vec<Facts>);

impl Exactness {
    /// Analyses a graph that has no dead nodes.
    pub fn of(graph: &Graph) -> Self {
        let mut all = Self(Vec::with_capacity(graph.len()));
        for value in graph.values() {
            let of = |operand: Value| all.0[operand.index()];
            let spectral = spectra::classify(graph, value, |x| of(x).kind <= Kind::Position, |x| of(x).spectral);
            let keeps_fp32 = graph[value].origin.keeps_fp32 || spectral == Spectral::Spectrum;
            let facts = Facts { spectral, keeps_fp32, ..all.facts_from_operands(graph, value) };
            all.0.push(facts);
        }
        let users = graph.users();
        let outputs: HashSet<_> = graph.outputs().iter().map(|output| output.1).collect();
        for value in graph.values().rev() {
            let only_joins_pieces = || {
                !outputs.contains(&value) && users[value.index()].iter().all(|&user| is_continuous(graph, user, value))
            };
            if all.needs_exact_operands(graph, value, only_joins_pieces) {
                graph[value].inputs.iter().for_each(|input| all.0[input.index()].decides = true);
            }
            let Facts { keeps_fp32, is_read_in_fp32, .. } = all.0[value.index()];
            if keeps_fp32 || (is_read_in_fp32 && graph[value].op.only_moves()) {
                graph[value].inputs.iter().for_each(|input| all.0[input.index()].is_read_in_fp32 = true);
            }
        }
        all
    }

    /// Whether a change in the value's last bit can change a result by a whole step.
    pub fn decides(&self, value: Value) -> bool {
        self.0[value.index()].decides
    }

    /// Whether a float32 value must not be rounded to 16 bits.
    pub fn needs_fp32(&self, value: Value) -> bool {
        let facts = &self.0[value.index()];
        facts.decides || facts.keeps_fp32 || facts.is_read_in_fp32
    }

    /// Whether engines differ in the value's last bits anyway.
    pub fn is_rough(&self, value: Value) -> bool {
        self.0[value.index()].kind == Kind::Rough
    }

    /// Whether the value may be computed in a way that rounds differently.
    pub fn may_approximate(&self, value: Value) -> bool {
        self.is_rough(value) && !self.decides(value) && !self.0[value.index()].keeps_fp32
    }

    /// Whether the value is a product whose operands must not be rounded to 16 bits.
    pub fn is_exact_product(&self, value: Value) -> bool {
        self.needs_all_bits(value) || self.0[value.index()].keeps_fp32
    }

    /// Whether they must not even be split for tensor cores, which keeps 16 of their 24 bits.
    pub fn needs_all_bits(&self, value: Value) -> bool {
        let facts = &self.0[value.index()];
        facts.multiplies_positions || facts.spectral == Spectral::Spectrum || (facts.can_be_exact && facts.decides)
    }

    fn facts_from_operands(&self, graph: &Graph, value: Value) -> Facts {
        let node = &graph[value];
        // Indices and conditions choose among the data, and do not enter the result.
        let data = match node.op {
            Op::Gather(_) => &node.inputs[..1],
            Op::Scatter(..) => &node.inputs[..2],
            Op::Select => &node.inputs[1..],
            _ => &node.inputs[..],
        };
        let operands = || data.iter().map(|input| self.0[input.index()]);
        let is_quantized = operands().any(|facts| facts.is_quantized);
        let mixed = operands().map(|facts| facts.kind).max().unwrap_or_default();
        let is_constant = node.inputs.iter().all(|input| self.0[input.index()].kind == Kind::Constant);
        let beyond_positions = mixed.max(Kind::Data);
        let kind = match &node.op {
            Op::MatMul | Op::Conv { .. } | Op::ConvTranspose { .. } => return self.product_facts(graph, value),
            Op::Attention { .. } | Op::Recurrent { .. } => Kind::Rough,
            Op::Constant(_) => Kind::Constant,
            Op::Iota | Op::Size(_) | Op::ArgReduce { .. } | Op::ArgSort { .. } | Op::Suppress => Kind::Position,
            Op::Input(_) | Op::Part { .. } if is_index(node.ty.dtype) => Kind::Position,
            Op::Input(_) | Op::Custom(_) | Op::Part { .. } => Kind::Data,
            _ if is_constant => Kind::Constant,
            _ if is_index(node.ty.dtype) && !is_quantized => Kind::Position,
            Op::Unary(unary) if is_curve(*unary) => beyond_positions,
            // The data chose among constants.
            _ if mixed == Kind::Constant => Kind::Data,
            Op::Bitcast | Op::Softmax { .. } | Op::Normalize { .. } => beyond_positions,
            _ if node.ty.dtype.bytes() == 1 => beyond_positions,
            _ => mixed,
        };
        let passes_positions =
            !matches!(node.op, Op::Attention { .. } | Op::Recurrent { .. } | Op::Softmax { .. } | Op::Normalize { .. });
        let has_position = kind == Kind::Position
            || matches!(node.op, Op::Scan(..))
            || (passes_positions && operands().any(|facts| facts.has_position));
        Facts { kind, has_position, is_quantized, ..Facts::default() }
    }

    fn product_facts(&self, graph: &Graph, value: Value) -> Facts {
        let node = &graph[value];
        let operands = || node.inputs.iter().map(|&input| (input, self.0[input.index()]));
        if !graph.dtype(node.inputs[0]).is_float() {
            return Facts { kind: Kind::Rough, is_quantized: true, ..Facts::default() };
        }
        let mixed = operands().map(|(_, facts)| facts.kind).max().unwrap_or_default();
        let weights = operands().filter(|(_, facts)| facts.kind == Kind::Constant).map(|(input, _)| input);
        let weights: Vec<_> = weights.map(|weights| viewed_constant(graph, weights)).collect();
        let is_shallow = depth(graph, value).as_fixed().is_some_and(|depth| depth <= SHALLOW);
        let can_be_exact = is_shallow
            || match weights[..] {
                [] => mixed != Kind::Rough || operands().any(|(_, facts)| facts.kind == Kind::Position),
                _ => weights.iter().all(|weights| weights.is_some_and(is_designed)),
            };
        Facts {
            kind: if can_be_exact { mixed.max(Kind::Data) } else { Kind::Rough },
            has_position: can_be_exact && operands().any(|(_, facts)| facts.has_position),
            is_quantized: operands().any(|(_, facts)| facts.is_quantized),
            can_be_exact,
            multiplies_positions: operands().any(|(_, facts)| facts.kind == Kind::Position)
                || weights.into_iter().flatten().any(are_positions),
            ..Facts::default()
        }
    }

    fn needs_exact_operands(&self, graph: &Graph, value: Value, only_joins_pieces: impl Fn() -> bool) -> bool {
        let (node, facts) = (&graph[value], self.0[value.index()]);
        let from_floats = node.inputs.first().is_some_and(|&input| graph.dtype(input).is_float());
        match node.op {
            // Requantising may round a near tie the other way.
            Op::Unary(Unary::Round) if facts.is_quantized && is_scaled(graph, node.inputs[0]) => false,
            Op::Quantize { .. } => {
                let is_multiplied = node.ty.dtype.integer_range().is_some() || node.ty.dtype.is_fp8();
                let rounds_once = is_multiplied && !is_half(graph.dtype(node.inputs[0]));
                !(facts.is_quantized && rounds_once && (node.inputs.len() == 3 || is_scaled(graph, node.inputs[0])))
            }
            Op::Unary(Unary::Floor | Unary::Ceil | Unary::Round | Unary::Sign) if from_floats => true,
            Op::Binary(Binary::Rem | Binary::Mod) | Op::Bitcast if from_floats => true,
            Op::ArgReduce { .. } | Op::ArgSort { .. } | Op::Suppress => true,
            Op::Cast if from_floats && !node.ty.dtype.is_float() => true,
            // An angle of thousands of radians has nothing left in 16 bits. A layer's own output is no such angle.
            Op::Unary(Unary::Sin | Unary::Cos | Unary::Tan) if facts.has_position || facts.kind != Kind::Rough => true,
            Op::Compare(_) if from_floats => {
                let is_infinite = |&input: &Value| graph.scalar(input).is_some_and(f64::is_infinite);
                let tests_finiteness = node.inputs[0] == node.inputs[1] || node.inputs.iter().any(is_infinite);
                !tests_finiteness && (facts.decides || !only_joins_pieces())
            }
            Op::MatMul | Op::Conv { .. } | Op::ConvTranspose { .. } => facts.decides && facts.can_be_exact,
            Op::Softmax { .. } | Op::Normalize { .. } => facts.decides && facts.kind != Kind::Rough,
            Op::Attention { .. } | Op::Recurrent { .. } | Op::Custom(_) => false,
            _ => facts.decides,
        }
    }
}

fn is_index(dtype: DType) -> bool {
    dtype.is_integer() && dtype.bytes() >= 4
}

/// Whether the function's results are no longer sizes or positions, if its operands were.
fn is_curve(unary: Unary) -> bool {
    !matches!(unary, Unary::Neg | Unary::Abs | Unary::Floor | Unary::Ceil | Unary::Round | Unary::Sqrt)
}

fn is_scaled(graph: &Graph, value: Value) -> bool {
    matches!(graph[value].op, Op::Binary(Binary::Mul | Binary::Div) | Op::Dequantize { .. })
}

/// The number of terms in each of a product's sums.
fn depth(graph: &Graph, product: Value) -> Dim {
    let (node, weights) = (&graph[product], graph.shape(graph[product].inputs[1]));
    match node.op {
        Op::MatMul => weights[weights.len() - 2].clone(),
        Op::ConvTranspose { groups, .. } => weights[0].floor_div(groups) * weights[2..].iter().product::<Dim>(),
        _ => weights[1..].iter().product(),
    }
}

/// Whether weights look like a filter or a table that someone wrote down, and not like trained ones.
fn is_designed(weights: &Tensor) -> bool {
    let mut magnitudes = Vec::new();
    let has_few_magnitudes = |weight: f64| {
        if !magnitudes.contains(&weight.abs()) {
            magnitudes.push(weight.abs());
        }
        magnitudes.len() <= FEW_MAGNITUDES
    };
    all(weights, |weight| weight.fract() == 0.0) || all(weights, has_few_magnitudes)
}

/// Whether a constant is whole numbers too large for 16 bits, as positions are once they have been folded.
fn are_positions(constant: &Tensor) -> bool {
    all(constant, |x| x.fract() == 0.0) && !all(constant, |x| x.abs() <= WHOLE_IN_16_BITS)
}

/// Whether a node chooses, by a comparison of `x` with zero, between two functions that are both zero there. This is how
/// a leaky ReLU and its kin are written, and either choice is then right near zero.
fn is_continuous(graph: &Graph, user: Value, comparison: Value) -> bool {
    let (Some([condition, a, b]), &[left, right]) = (graph.operands(user, &Op::Select), &graph[comparison].inputs[..])
    else {
        return false;
    };
    let x = [(left, right), (right, left)].into_iter().find(|&(_, zero)| graph.scalar(zero) == Some(0.0));
    condition == comparison && x.is_some_and(|(x, _)| [a, b].iter().all(|&piece| vanishes_with(graph, piece, x, 3)))
}

/// Whether a value, in at most this many steps, is seen to be zero wherever `x` is.
fn vanishes_with(graph: &Graph, value: Value, x: Value, steps: usize) -> bool {
    let follows =
        matches!(graph[value].op, Op::Binary(Binary::Mul) | Op::Unary(Unary::Neg | Unary::Expm1 | Unary::Tanh));
    value == x
        || graph.scalar(value) == Some(0.0)
        || (follows && steps > 0 && graph[value].inputs.iter().any(|&input| vanishes_with(graph, input, x, steps - 1)))
}
