//! Small computations that the host repeats before each run, since they decide which graph serves it.

use std::collections::{BTreeSet, HashMap};

use ketch_cpu::reference;
use ketch_ir::{DType, Dim, Graph, Node, Op, Shape, Sizes, Tensor, TensorType, Value};

use crate::Result;
use crate::error::{ensure, invalid};

/// One value of a graph, with all that it follows from.
#[derive(Clone, Debug)]
pub struct Formula(pub(crate) Graph);

/// A formula, and the result that a graph was built for.
#[derive(Clone, Debug)]
pub(crate) struct Probe {
    pub(crate) formula: Formula,
    pub(crate) expected: Expected,
}

#[derive(Clone, Debug)]
pub(crate) enum Expected {
    Exactly(Tensor),
    /// Integers, each fixed, one symbol or its negative.
    Dims(Vec<Dim>),
}

/// A value and its ancestors in order, going no further back than those for which `is_known`.
pub(crate) fn ancestors(graph: &Graph, value: Value, is_known: impl Fn(Value) -> bool) -> BTreeSet<Value> {
    let (mut found, mut pending) = (BTreeSet::new(), vec![value]);
    while let Some(value) = pending.pop() {
        if found.insert(value) && !is_known(value) {
            pending.extend(&graph[value].inputs);
        }
    }
    found
}

impl Formula {
    /// `constant` gives the elements of the values that are the same in every run.
    pub fn of<'a>(graph: &Graph, value: Value, constant: impl Fn(Value) -> Option<&'a Tensor>) -> Result<Self> {
        let (mut own, mut copies) = (Graph::new(graph.scope().clone()), HashMap::new());
        for value in ancestors(graph, value, |value| constant(value).is_some()) {
            let node = &graph[value];
            let copy = match (constant(value), &node.op) {
                (Some(tensor), _) => own.constant(tensor.clone()),
                (_, &Op::Input(position)) => own.add_input(&graph.inputs()[position].0, node.ty.clone())?,
                (_, op) => {
                    let inputs: Vec<_> = node.inputs.iter().map(|input| copies[input]).collect();
                    own.push(op.clone(), &inputs, node.ty.clone())?
                }
            };
            copies.insert(value, copy);
        }
        own.add_output("", copies[&value]);
        Ok(Self(own))
    }

    pub(crate) fn inputs(&self) -> impl Iterator<Item = &str> {
        self.0.inputs().iter().map(|(name, _)| name.as_str())
    }

    /// Computes it on the host.
    pub fn evaluate(&self, sizes: &Sizes, inputs: &[Tensor]) -> ketch_ir::Result<Tensor> {
        match inputs {
            [input] if self.0.len() == 1 => Ok(input.clone()),
            _ if self.0.values().all(|value| is_fixed(&self.0[value])) => {
                Ok(reference::run(&self.0, inputs)?.swap_remove(0))
            }
            _ => Ok(reference::run(&self.0.specialized(sizes)?, inputs)?.swap_remove(0)),
        }
    }
}

impl Probe {
    /// Whether the result is as expected. It gives their values to the symbols that have none yet.
    pub(crate) fn holds(&self, sizes: &mut Sizes, inputs: &[Tensor]) -> Result<bool> {
        // If it fails, these sizes need another graph. Importing that one reports any fault of the model's.
        let Ok(result) = self.formula.evaluate(sizes, inputs) else { return Ok(false) };
        Ok(match &self.expected {
            Expected::Exactly(tensor) => result == *tensor,
            Expected::Dims(dims) => {
                let values = cast(&result, DType::I64)?;
                let values = values.elements::<i64>()?;
                dims.len() == values.len() && dims.iter().zip(values).all(|(dim, &value)| sizes.bind(dim, value))
            }
        })
    }
}

pub(crate) fn has_fixed_shape(ty: &TensorType) -> bool {
    ty.shape.iter().all(|dim| dim.as_fixed().is_some())
}

pub(crate) fn is_fixed(node: &Node) -> bool {
    has_fixed_shape(&node.ty) && node.op.dims().iter().all(|dim| dim.as_fixed().is_some())
}

pub(crate) fn run(op: &Op, operands: &[Tensor], ty: &TensorType) -> Result<Tensor> {
    reference::evaluate(op, &operands.iter().collect::<Vec<_>>(), ty).map_err(|error| invalid!("{error}"))
}

pub(crate) fn cast(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    if tensor.dtype() == dtype {
        return Ok(tensor.clone());
    }
    run(&Op::Cast, std::slice::from_ref(tensor), &TensorType::new(dtype, Shape::of(tensor.shape())))
}

/// The elements of a tensor that should hold integers or booleans.
pub(crate) fn integers(tensor: &Tensor) -> Result<Vec<i64>> {
    ensure!(!tensor.dtype().is_float() || tensor.is_empty(), "expected integers, not {}", tensor.ty());
    Ok(cast(tensor, DType::I64)?.elements::<i64>()?.to_vec())
}
