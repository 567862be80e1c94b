//! Finds the MLPs that are narrow enough for [one kernel](crate::codegen::mlp), and have enough rows to gain from it.
//!
//! The second GEMM is then the anchor, and its kernel also computes the first and that one's epilogue.

use std::collections::HashMap;

use ketch_ir::{DType, Graph, Op, Value};

use super::precision::{Multiplication, Numerics};
use super::refusal::{Attempt, Refusals};
use super::{Group, Uses, is_elementwise};
use crate::codes::Codes;
use crate::cost::attention::AttentionSizes;
use crate::cost::gemm_tile::{Method, epilogue_instructions};
use crate::gemm_shape::GemmShape;
use crate::settings::Settings;
use crate::weights::chunk_of;

/// A warp keeps its rows' results in registers. With 256, the tiles that fit are slower than two GEMMs.
const WIDEST: usize = 192;
/// For each multiprocessor. Every block reads all the weights, so with fewer rows two GEMMs spread the work better.
const FEWEST_ROWS: i64 = 128;
/// Two GEMMs have better tiles, and so win unless memory holds them back. One kernel is used where multiplying takes at most
/// this share of the time that writing and reading the hidden layer would.
const MOST_ARITHMETIC: f64 = 0.85;

/// The first GEMM of an MLP, with its activation.
pub struct HiddenLayer {
    pub group: Group,
    /// The type in which both GEMMs multiply.
    pub half: DType,
}

/// Those of one graph, each under its second GEMM.
#[derive(Default)]
pub struct Mlps(HashMap<Value, HiddenLayer>);

/// The 16-bit type in which tensor cores multiply a value's rows by weights, if that is what the node does.
fn dense_layer(graph: &Graph, numerics: &Numerics, gemm: Value) -> Option<DType> {
    let node = &graph[gemm];
    let is_dense = match &node.op {
        Op::MatMul => graph.shape(node.inputs[1]).len() == 2 && Codes::of(graph, gemm).is_none(),
        Op::Conv { window, groups: 1 } => {
            window.size.iter().chain(&window.strides).all(|&size| size == 1)
                && window.before.iter().all(|before| *before == 0)
                && graph.shape(node.inputs[0])[2..] == node.ty.shape[2..]
        }
        _ => false,
    };
    match numerics.multiplication(gemm) {
        Multiplication::TensorCores([half @ (DType::F16 | DType::Bf16), _]) if is_dense => {
            graph.as_constant(node.inputs[1]).map(|_| half)
        }
        _ => None,
    }
}

impl Mlps {
    /// Takes the first GEMMs' groups away.
    pub(super) fn find(
        graph: &Graph,
        (uses, numerics, settings): (&Uses, &Numerics, &Settings),
        groups: &mut Vec<Group>,
        refusals: &mut Refusals,
    ) -> Self {
        let mut mlps = Self::default();
        groups.retain(|first| {
            let Some((second, half)) =
                second_gemm(graph, uses, numerics, first).filter(|_| mlps.hidden_layer(first.root).is_none())
            else {
                return true;
            };
            if let Some(reason) = fault_of_sizes(&sizes(graph, first, second), half, settings) {
                refusals.add(first.root, Attempt::Mlp(second), reason.to_owned());
                return true;
            }
            mlps.0.insert(second, HiddenLayer { group: first.clone(), half });
            false
        });
        mlps
    }

    /// If this is the second GEMM of an MLP.
    pub fn hidden_layer(&self, gemm: Value) -> Option<&HiddenLayer> {
        self.0.get(&gemm)
    }

    /// Each node of a hidden layer, with the anchor whose kernel computes it.
    pub(super) fn owners(&self) -> impl Iterator<Item = (Value, Value)> {
        self.0.iter().flat_map(|(&second, first)| first.group.members().map(move |member| (member, second)))
    }
}

/// The dense layer that is all that reads another's group, if that has only elementwise work.
fn second_gemm(graph: &Graph, uses: &Uses, numerics: &Numerics, first: &Group) -> Option<(Value, DType)> {
    let (half, hidden) = (dense_layer(graph, numerics, first.root)?, *first.epilogue.last()?);
    let second = uses.has_one(hidden).then(|| uses.users[hidden.index()][0])?;
    let stays_inside = |member: Value| {
        !uses.outputs.contains(&member) && uses.users[member.index()].iter().all(|user| first.epilogue.contains(user))
    };
    let fits = dense_layer(graph, numerics, second) == Some(half)
        && graph[first.root].op == graph[second].op
        && first.epilogue.iter().all(|&member| is_elementwise(&graph[member].op))
        && first.members().all(|member| member == hidden || stays_inside(member));
    fits.then_some((second, half))
}

fn fault_of_sizes(sizes: &AttentionSizes, half: DType, settings: &Settings) -> Option<&'static str> {
    let (m, k, hidden, n) = (&sizes.queries, sizes.key_size, sizes.keys.pin() as usize, sizes.value_size);
    // For each hidden element, which has two bytes.
    let multiplying = 2.0 * (k + n) as f64 / settings.gpu.operations_per_second(settings.gpu.f16_rate());
    let moving = 4.0 / settings.gpu.size.bandwidth;
    if k.max(n) > WIDEST {
        Some("their rows are too wide for registers")
    } else if [k, hidden, n].iter().any(|size| size % chunk_of(half) != 0) {
        Some("their rows are not whole chunks")
    } else if hidden < k + n || m.hint() < FEWEST_ROWS * settings.multiprocessors() as i64 {
        Some("the hidden layer is too small to be worth it")
    } else if multiplying > MOST_ARITHMETIC * moving {
        Some("arithmetic bounds them on this GPU, and not memory")
    } else if sizes.tiles(settings, &[Method::Direct]).is_empty() {
        Some("no tile fits this GPU")
    } else {
        None
    }
}

/// An MLP as the attention whose tiles and main loops it has.
pub fn sizes(graph: &Graph, first: &Group, second: Value) -> AttentionSizes {
    let GemmShape { m, n, k, .. } = GemmShape::of(graph, first.root);
    AttentionSizes {
        heads: 1.into(),
        queries: m,
        keys: n,
        key_size: k.pin() as usize,
        value_size: GemmShape::of(graph, second).n.pin() as usize,
        is_biased: false,
        is_summarized: false,
        band: None,
        activation: Some(epilogue_instructions(graph, &first.epilogue)),
    }
}
