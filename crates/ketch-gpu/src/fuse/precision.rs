//! Gives each value its storage type and its freedom to round, and each GEMM its way of multiplying. Later passes ask these,
//! and never the engine's precision.
//!
//! Narrow storage pays on the way from one GEMM to the next, and is risky for masks, sums and coordinates.
//! Those arise before the first GEMM, after the last, and around reductions, so values there stay wide. So do all
//! that decide something, spectra, and what the user keeps in float32. A single vector times weights counts as a
//! reduction, since its few elements are not worth rounding. Arithmetic inside a kernel is always float32.

use ketch_ir::{Binary, DType, Graph, Op, Pool, Reduce, Unary, Value};
use ketch_opt::Exactness;

use super::bounds::are_finite;
use super::horizontal::{is_gemv, is_weights};
use super::{is_anchor, is_elementwise, is_gemm};
use crate::settings::{Precision, Settings};

/// How a node's arithmetic may round.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// Just as it is written.
    Exact,
    /// A multiplication may fuse with the addition after it, as an FMA.
    Fused,
    /// That, and exponentials and divisions may use the hardware's approximations.
    Approximate,
}

/// How a GEMM, a convolution or attention multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Multiplication {
    /// In the type of its result, with ordinary arithmetic.
    Simt,
    /// In float32: as that, or split into bfloat16 for tensor cores, whichever is quicker.
    SimtOrSplit,
    /// With A and B in these types, and 32-bit accumulators.
    TensorCores([DType; 2]),
}

/// The 16-bit type in which tensor cores would take floats that the model declares as `dtype`, if they can.
pub fn operand_type(dtype: DType, settings: &Settings) -> Option<DType> {
    let mma = settings.gpu.mma?;
    match if dtype == DType::F32 { settings.precision.narrow_type()? } else { dtype } {
        DType::F16 => Some(DType::F16),
        DType::Bf16 => mma.bf16_rate.map(|_| DType::Bf16),
        _ => None,
    }
}

/// Whether it is an 8-bit integer.
pub fn is_byte(dtype: DType) -> bool {
    matches!(dtype, DType::I8 | DType::U8)
}

/// The choices for one graph.
pub struct Numerics {
    /// Which values decide something.
    pub exactness: Exactness,
    // Each by the value's index.
    storage: Vec<DType>,
    arithmetic: Vec<Arithmetic>,
    searched: Vec<bool>,
    finite: Vec<bool>,
    multiplications: Vec<Multiplication>,
    weight_types: Vec<Option<DType>>,
}

impl Numerics {
    /// Narrows what the settings' precision allows.
    pub fn choose(graph: &Graph, users: &[Vec<Value>], settings: &Settings) -> Self {
        let (exactness, narrow) = (Exactness::of(graph), settings.precision.narrow_type());
        let storage = storage_types(graph, &exactness, narrow);
        let become_codes = become_codes(graph, users);
        let is_coarse = |value: Value| {
            // The approximation of a tanh near zero is no smaller than its error.
            let suits = settings.precision != Precision::F32 && graph[value].op != Op::Unary(Unary::Tanh);
            narrow.is_some() || (suits && become_codes[value.index()])
        };
        let arithmetic = |value: Value| match () {
            () if exactness.decides(value) => Arithmetic::Exact,
            // Of several readers, one that fused it would see other bits than the rest.
            () if matches!(graph[value].op, Op::Binary(Binary::Mul) | Op::Dequantize { .. })
                && users[value.index()].len() > 1 =>
            {
                Arithmetic::Exact
            }
            () if is_coarse(value) && exactness.may_approximate(value) => Arithmetic::Approximate,
            () => Arithmetic::Fused,
        };
        let weight_type = |value: Value| match graph[value].op {
            // Rounding the few weights of a depthwise layer would save nothing.
            Op::Conv { groups: 2.., .. } | Op::ConvTranspose { groups: 2.., .. } => None,
            // Only weights are judged ahead for their range.
            _ if graph[value]
                .inputs
                .get(1)
                .is_none_or(|&weights| !is_anchor(&graph[value].op) || !is_weights(graph, weights)) =>
            {
                None
            }
            Op::Recurrent { .. } => {
                narrow.filter(|_| graph.dtype(value) == DType::F32 && !graph[value].origin.keeps_fp32)
            }
            ref op => narrow.filter(|_| is_gemm(op) && !exactness.is_exact_product(value)),
        };
        Self {
            arithmetic: graph.values().map(arithmetic).collect(),
            searched: searched(graph, users, &storage),
            finite: are_finite(graph),
            multiplications: graph.values().map(|value| multiplication(graph, value, &exactness, settings)).collect(),
            weight_types: graph.values().map(weight_type).collect(),
            exactness,
            storage,
        }
    }

    /// How a node multiplies, if it has enough rows and columns to fill a tile.
    pub fn multiplication(&self, gemm: Value) -> Multiplication {
        self.multiplications[gemm.index()]
    }

    /// The narrower type in which a node keeps its float32 weights where no tensor cores read them, if it has one.
    pub fn weight_type(&self, anchor: Value) -> Option<DType> {
        self.weight_types[anchor.index()]
    }

    /// The type that the value has if it is stored.
    pub fn storage_type(&self, value: Value) -> DType {
        self.storage[value.index()]
    }

    /// How the node's arithmetic may round.
    pub fn arithmetic(&self, value: Value) -> Arithmetic {
        self.arithmetic[value.index()]
    }

    /// Whether the value is sure to be finite. Only what is quantised is asked about.
    pub fn is_finite(&self, value: Value) -> bool {
        self.finite[value.index()]
    }

    /// Whether the value has several readers, of which one keeps its extreme in 16 bits. That extreme is then one of
    /// its elements only if they are rounded too, even where they are never stored.
    pub fn is_searched(&self, value: Value) -> bool {
        self.searched[value.index()]
    }
}

fn multiplication(graph: &Graph, value: Value, exactness: &Exactness, settings: &Settings) -> Multiplication {
    let node = &graph[value];
    let elements = match (&node.op, node.ty.dtype) {
        (op, _) if !is_gemm(op) => None,
        (_, DType::I32) => {
            let operands = [0, 1].map(|side| graph.dtype(node.inputs[side]));
            let are_bytes = operands.into_iter().all(is_byte);
            (are_bytes && settings.has_byte_matrices()).then_some(operands)
        }
        // Legalization leaves only those that fragments can hold.
        _ if graph.dtype(node.inputs[0]).is_fp8() => Some([graph.dtype(node.inputs[0]); 2]),
        (Op::MatMul | Op::Conv { .. } | Op::ConvTranspose { .. }, DType::F32) if exactness.is_exact_product(value) => {
            None
        }
        (_, declared) => operand_type(declared, &settings.for_node(node)).map(|half| [half; 2]),
    };
    let may_split = is_gemm(&node.op) && node.ty.dtype == DType::F32 && settings.may_split();
    match elements {
        Some(elements) => Multiplication::TensorCores(elements),
        None if may_split && !exactness.needs_all_bits(value) => Multiplication::SimtOrSplit,
        None => Multiplication::Simt,
    }
}

/// For each value, whether nothing sees it but through its rounding to 8 bits.
fn become_codes(graph: &Graph, users: &[Vec<Value>]) -> Vec<bool> {
    let mut become_codes = vec![true; graph.len()];
    graph.outputs().iter().for_each(|(_, output)| become_codes[output.index()] = false);
    for value in graph.values().rev() {
        let rounds = |&user: &Value| match &graph[user].op {
            Op::Quantize { .. } => graph.dtype(user).bytes() == 1,
            op => (is_elementwise(op) || op.only_moves()) && become_codes[user.index()],
        };
        become_codes[value.index()] &= users[value.index()].iter().all(rounds);
    }
    become_codes
}

fn searched(graph: &Graph, users: &[Vec<Value>], storage: &[DType]) -> Vec<bool> {
    let mut reaches_search = vec![false; graph.len()];
    for value in graph.values().rev() {
        let node = &graph[value];
        let searches = matches!(node.op, Op::Reduce(Reduce::Max | Reduce::Min, _) | Op::Pool(Pool::Max, _));
        if (searches && storage[value.index()].bytes() == 2) || (node.op.only_moves() && reaches_search[value.index()])
        {
            node.inputs.iter().for_each(|input| reaches_search[input.index()] = true);
        }
    }
    reaches_search.into_iter().zip(users).map(|(reaches, users)| reaches && users.len() > 1).collect()
}

fn storage_types(graph: &Graph, exactness: &Exactness, narrow: Option<DType>) -> Vec<DType> {
    let rounds_operands = |value: Value| is_gemm(&graph[value].op) && !exactness.is_exact_product(value);
    let mut follows_gemm = vec![false; graph.len()];
    for value in graph.values() {
        let node = &graph[value];
        let is_statistic = matches!(node.op, Op::Reduce(..) | Op::Scan(..)) || is_gemv(graph, value);
        let inherits = node.inputs.iter().any(|input| follows_gemm[input.index()]);
        follows_gemm[value.index()] = !is_statistic && (rounds_operands(value) || inherits);
    }

    let mut needs = vec![Needs::default(); graph.len()];
    for value in graph.values().rev() {
        let (node, own) = (&graph[value], needs[value.index()]);
        for (position, input) in node.inputs.iter().enumerate() {
            let is_mask = matches!(node.op, Op::Attention { .. }) && position >= 3;
            let is_operand = rounds_operands(value) && !is_mask;
            let wants_range =
                is_mask || (is_anchor(&node.op) && !matches!(node.op, Op::Normalize { .. } | Op::Pool(..)));
            let needs = &mut needs[input.index()];
            needs.is_multiplied |=
                (is_operand && !is_gemv(graph, value)) || (node.op.only_moves() && own.is_multiplied);
            needs.leads_to_gemm |= is_operand || (!wants_range && own.leads_to_gemm);
        }
    }

    let is_narrow = |index: usize| needs[index].is_multiplied || (follows_gemm[index] && needs[index].leads_to_gemm);
    let storage = |value| match graph.dtype(value) {
        DType::F32 if is_narrow(value.index()) && !exactness.needs_fp32(value) => narrow.unwrap_or(DType::F32),
        declared => declared,
    };
    graph.values().map(storage).collect()
}

#[derive(Clone, Copy, Default)]
struct Needs {
    /// A GEMM reads the elements as they are, and would round them anyway.
    is_multiplied: bool,
    /// A GEMM depends on the value, with no reduction or softmax between.
    leads_to_gemm: bool,
}
