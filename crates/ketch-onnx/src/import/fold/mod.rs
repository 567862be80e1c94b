//! Works out the few values that importing needs: shapes, axes and the like.
//!
//! Nothing is computed until it is asked for, and then only its ancestors are. Integers that come from free
//! dimensions stay symbolic through moves and simple arithmetic. Any other value that can change from run to run
//! becomes a [`Probe`], if it is little work for the host, and otherwise the model is cut.

mod symbolic;

use std::collections::HashMap;
use std::sync::Arc;

use ketch_ir::{Binary, DType, Dim, Graph, Node, Op, Tensor, TensorType, Value};

use super::stop::{Result, cut};
use super::symbols::{Part, Symbols};
use crate::flow::formula::{Expected, Formula, Probe, ancestors, cast, has_fixed_shape, integers, is_fixed, run};
use crate::flow::segment::RANDOM_STATE;
use crate::limits::Limit;

/// The most values in a probe, and elements in each. More work than that ends the segment, where it can be ended.
const SMALL: usize = 64;

/// Gives the elements of the input with a name.
pub(crate) type Read<'a> = &'a dyn Fn(&str) -> crate::Result<Tensor>;

/// What a value's elements follow from, at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Dependence {
    Constants,
    Sizes,
    Data,
}

#[derive(Clone)]
enum Known {
    /// The same in every run that the graph serves.
    Tensor(Tensor),
    /// Integers in row-major order, some of them symbolic.
    Dims(Vec<Dim>),
    /// The elements in this run, of which nothing has been assumed yet.
    Live(Tensor),
}

/// What a graph assumes about a value that can change from run to run.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Assumption {
    /// That it has just these elements.
    Elements,
    /// That it has these elements, except for sizes that have been seen to change.
    SteadySizes,
    /// That it holds sizes.
    Sizes,
}

pub(crate) struct Folder {
    known: HashMap<Value, Known>,
    /// For each node seen so far.
    dependence: Vec<Dependence>,
    /// How many elements have been computed so far.
    folded: usize,
    pub(crate) symbols: Symbols,
    pub(crate) probes: Vec<Probe>,
    /// Whether the model can be cut before the present node.
    pub(crate) can_cut: bool,
    /// Whether runs will repeat the probes, so that their results can be symbols.
    pub(crate) is_probed: bool,
}

impl Folder {
    pub(crate) fn new(symbols: Symbols) -> Self {
        let (known, dependence, probes) = Default::default();
        Self { known, dependence, folded: 0, symbols, probes, can_cut: false, is_probed: false }
    }

    pub(crate) fn dependence(&mut self, graph: &Graph, value: Value) -> Dependence {
        let unseen: Vec<_> = graph.values().rev().take(graph.len() - self.dependence.len()).collect();
        for node in unseen.into_iter().rev().map(|value| &graph[value]) {
            let own = match node.op {
                Op::Input(_) | Op::Custom(_) => Dependence::Data,
                _ if is_fixed(node) => Dependence::Constants,
                _ => Dependence::Sizes,
            };
            self.dependence.push(node.inputs.iter().map(|input| self.dependence[input.index()]).fold(own, Ord::max));
        }
        self.dependence[value.index()]
    }

    pub(crate) fn dims(&mut self, graph: &Graph, value: Value, assumption: Assumption) -> Result<Vec<Dim>> {
        self.assume(graph, value, assumption)?.dims()
    }

    /// The elements in this run, with nothing assumed.
    pub(crate) fn peek(&mut self, graph: &Graph, value: Value) -> Result<Tensor> {
        self.known[&value].present(&graph[value].ty)
    }

    pub(crate) fn tensor(&mut self, graph: &Graph, value: Value) -> Result<Tensor> {
        let known = self.assume(graph, value, Assumption::Elements)?;
        if let Known::Dims(dims) = known {
            dims.iter().for_each(|dim| _ = dim.pin());
        }
        known.present(&graph[value].ty)
    }

    /// How the host can compute a value from sizes alone, if that is little work.
    pub(crate) fn formula(&mut self, graph: &Graph, value: Value) -> Result<Option<Formula>> {
        if self.dependence(graph, value) == Dependence::Data {
            return Ok(None);
        }
        let needed = ancestors(graph, value, |_| false);
        let is_small = needed.len() <= SMALL && needed.iter().all(|&value| is_little_work(&graph[value]));
        Ok(is_small.then(|| Formula::of(graph, value, |_| None)).transpose()?)
    }

    /// How the host can compute integers or booleans from others that a run has, with the same bits as any target.
    pub(crate) fn counting_formula(&mut self, graph: &Graph, value: Value) -> Result<Option<Formula>> {
        let is_exact = |node: &Node| match node.op {
            Op::Input(position) => !node.ty.dtype.is_float() && graph.inputs()[position].0 != RANDOM_STATE,
            Op::Unary(_) | Op::Binary(Binary::Pow) | Op::Reduce(..) | Op::Scan(..) => !node.ty.dtype.is_float(),
            Op::Gather(_) | Op::Scatter(..) => false,
            _ => !node.ty.dtype.is_float() || node.ty.dtype.bytes() >= 4,
        };
        let suits = |value: Value| is_little_work(&graph[value]) && is_exact(&graph[value]);
        if self.dependence(graph, value) != Dependence::Data || graph.dtype(value).is_float() {
            return Ok(None);
        }
        let needed = ancestors(graph, value, |value| !suits(value));
        let is_small = needed.len() <= SMALL && needed.iter().copied().all(suits);
        Ok(is_small.then(|| Formula::of(graph, value, |_| None)).transpose()?)
    }

    /// Computes a value's elements, which [`Self::dims`], [`Self::peek`] and [`Self::tensor`] then give.
    pub(crate) fn fold(&mut self, graph: &Graph, value: Value, read: Read<'_>) -> Result<()> {
        self.dependence(graph, value);
        let mut needed = ancestors(graph, value, |value| self.known.contains_key(&value));
        needed.retain(|value| !self.known.contains_key(value));
        let changing = needed.iter().filter(|value| self.dependence[value.index()] != Dependence::Constants);
        // Only values that follow from data count against `SMALL`. Those that follow from sizes alone become
        // expressions, which a run need not compute node by node.
        let from_data = changing.clone().filter(|value| self.dependence[value.index()] == Dependence::Data).count();
        if self.can_cut && (from_data > SMALL || !changing.clone().all(|&value| is_little_work(&graph[value]))) {
            return Err(cut!("a shape or branch that depends on data"));
        }
        let mut folded = self.folded;
        for &value in &needed {
            folded = folded.saturating_add(elements_to_fold(graph, value)?);
            Limit::Folding.check(folded, format_args!("computing a shape or branch from {}", graph[value].ty))?;
        }
        for value in needed {
            let known = match &graph[value].op {
                &Op::Input(position) => Known::Live(read(&graph.inputs()[position].0)?.into_owned()),
                Op::Constant(tensor) => Known::Tensor(tensor.clone()),
                Op::Size(dim) => Known::Dims(vec![dim.clone()]),
                _ => self.evaluate(graph, &graph[value])?,
            };
            self.folded += elements_to_fold(graph, value)?;
            self.known.insert(value, known);
        }
        Ok(())
    }

    /// Computes a node whose operands are known.
    fn evaluate(&mut self, graph: &Graph, node: &Node) -> Result<Known> {
        let is_fixed = is_fixed(node) && node.inputs.iter().all(|&input| has_fixed_shape(&graph[input].ty));
        // If the result of `i + 1` became a symbol, nothing would say that it is one more than `i`. So `i` becomes
        // the symbol, and the result an expression. Likewise a concatenated shape keeps the symbols of its parts.
        let keeps_relations = match node.op {
            Op::Binary(Binary::Add | Binary::Sub | Binary::Mul) => node.ty.shape.count() == 1,
            Op::Concat(_) => node.inputs.iter().any(|input| matches!(self.known[input], Known::Dims(_))),
            _ => false,
        };
        if is_fixed && keeps_relations && matches!(node.ty.dtype, DType::I32 | DType::I64) {
            node.inputs.iter().try_for_each(|&input| self.assume(graph, input, Assumption::SteadySizes).map(drop))?;
        }
        let operands: Vec<_> = node.inputs.iter().map(|input| (&self.known[input], &graph[*input].ty)).collect();
        let is_assumed = is_fixed && !operands.iter().any(|operand| matches!(operand.0, Known::Live(_)));
        let is_symbolic = operands.iter().any(|operand| matches!(operand.0, Known::Dims(_)));
        if is_assumed
            && is_symbolic
            && let Some(known) = symbolic::symbolic(&node.op, &operands, &node.ty)?
        {
            return Ok(known);
        }
        let tensors = operands.iter().map(|(known, ty)| known.present(ty)).collect::<Result<Vec<_>>>()?;
        let result = run(&node.op, &tensors, &node.ty)?;
        Ok(if is_assumed && !is_symbolic { Known::Tensor(result) } else { Known::Live(result) })
    }

    /// Lets the graph rely on a folded value. If that can change, a probe checks the assumption before each run.
    fn assume(&mut self, graph: &Graph, value: Value, assumption: Assumption) -> Result<&Known> {
        if let live @ Known::Live(tensor) = &self.known[&value] {
            let constant =
                |value| if let Some(Known::Tensor(tensor)) = self.known.get(&value) { Some(tensor) } else { None };
            let (formula, mut dims) = (Formula::of(graph, value, constant)?, Vec::new());
            let as_sizes = assumption != Assumption::Elements;
            if as_sizes && self.is_probed && tensor.dtype().is_integer() && tensor.len() <= SMALL {
                let name: Arc<str> = match graph[value].op {
                    Op::Input(position) => graph.inputs()[position].0.as_str().into(),
                    _ => graph[value].origin.text.clone(),
                };
                let size = |(position, dim): (usize, Dim)| match self.dependence[value.index()] {
                    Dependence::Data if assumption == Assumption::SteadySizes => {
                        self.symbols.observe(&name, Part::Element(position), dim.hint())
                    }
                    _ => self.symbols.free(dim.hint()),
                };
                dims = live.dims()?.into_iter().enumerate().map(size).collect();
            }
            let (known, expected) = match dims.iter().all(|dim| dim.as_fixed().is_some()) {
                true => (Known::Tensor(tensor.clone()), Expected::Exactly(tensor.clone())),
                false => (Known::Dims(dims.clone()), Expected::Dims(dims)),
            };
            graph.shape(value).iter().for_each(|dim| _ = dim.pin());
            self.probes.push(Probe { formula, expected });
            self.known.insert(value, known);
        }
        Ok(&self.known[&value])
    }
}

/// Whether a node is the sort of thing that shapes are made with, not the model's real work.
fn is_little_work(node: &Node) -> bool {
    let is_plain = match node.op {
        Op::Constant(_) | Op::Input(_) | Op::Iota | Op::Size(_) => true,
        Op::Concat(_) | Op::Gather(_) | Op::Pad { .. } | Op::Reduce(..) | Op::Scatter(..) | Op::Scan(..) => true,
        ref op => op.is_elementwise() || op.is_unblocked_quantization() || op.is_view(),
    };
    is_plain && has_fixed_shape(&node.ty) && node.ty.shape.count().hint() <= SMALL as i64
}

/// The memory that folding a value takes, in elements. It asks for a cut if the host cannot compute the value.
fn elements_to_fold(graph: &Graph, value: Value) -> Result<usize> {
    match graph[value].op {
        Op::Input(position) if graph.inputs()[position].0 == RANDOM_STATE => {
            Err(cut!("a shape or branch that depends on random numbers"))
        }
        Op::Custom(ref custom) => Err(cut!("a shape or branch that depends on what {custom:?} gives")),
        // These share their operand's elements, and small ones are bounded by the limit on nodes.
        Op::Constant(_) | Op::Reshape => Ok(0),
        _ => {
            let count = graph.shape(value).count();
            // Comparing records a guard, so that a run whose sizes are past the limit is imported again and refused.
            Dim::from(Limit::Folding.get()?).less_than(&count);
            Ok(Some(count.hint() as usize).filter(|&count| count > SMALL).unwrap_or(0))
        }
    }
}

impl Known {
    fn dims(&self) -> Result<Vec<Dim>> {
        match self {
            Self::Dims(dims) => Ok(dims.clone()),
            Self::Tensor(tensor) | Self::Live(tensor) => Ok(integers(tensor)?.into_iter().map(Dim::from).collect()),
        }
    }

    /// The elements in this run, with nothing assumed.
    fn present(&self, ty: &TensorType) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) | Self::Live(tensor) => Ok(tensor.clone()),
            Self::Dims(dims) => {
                Ok(cast(&Tensor::new(&ty.shape.hints(), &dims.iter().map(Dim::hint).collect::<Vec<_>>())?, ty.dtype)?)
            }
        }
    }
}
