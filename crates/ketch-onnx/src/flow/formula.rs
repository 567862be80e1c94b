//! Small computations that the host repeats before each run, since they decide which graph serves it.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

use ketch_cpu::reference;
use ketch_ir::{DType, Dim, Graph, Node, Op, Shape, Sizes, Tensor, TensorType, Value};

use crate::Result;
use crate::error::{ensure, invalid};

/// The results that a formula of counters keeps, and the most bytes in one.
const MOST_RESULTS: usize = 1024;
const LARGEST_RESULT: usize = 64;

/// One value of a graph, with all that it follows from.
#[derive(Clone, Debug)]
pub struct Formula {
    pub(crate) graph: Graph,
    has_fixed_sizes: bool,
    /// By its inputs' bytes, if those are few. A loop's counters are the same in every run, and working out what follows
    /// from them can take the host longer than a trip takes the GPU.
    results: Option<Arc<Mutex<foldhash::HashMap<u128, Tensor>>>>,
}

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
        let has_fixed_sizes = own.values().all(|value| is_fixed(&own[value]));
        let is_pure = own.values().all(|value| !matches!(own[value].op, Op::Custom(_)));
        let keeps_results = has_fixed_sizes && is_pure && own[copies[&value]].ty.bytes() <= LARGEST_RESULT;
        Ok(Self { graph: own, has_fixed_sizes, results: keeps_results.then(Arc::default) })
    }

    pub(crate) fn inputs(&self) -> impl Iterator<Item = &str> {
        self.graph.inputs().iter().map(|(name, _)| name.as_str())
    }

    /// Computes it on the host.
    pub fn evaluate(&self, sizes: &Sizes, inputs: &[Tensor]) -> ketch_ir::Result<Tensor> {
        let compute = || match inputs {
            [input] if self.graph.len() == 1 => Ok(input.clone()),
            _ if self.has_fixed_sizes => Ok(reference::run(&self.graph, inputs)?.swap_remove(0)),
            _ => Ok(reference::run(&self.graph.specialized(sizes)?, inputs)?.swap_remove(0)),
        };
        let Some((results, key)) = self.results.as_ref().zip(self.key_of(inputs)) else { return compute() };
        let results = || results.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = results().get(&key) {
            return Ok(known.clone());
        }
        // An input may be lent for no longer than its run lasts.
        let (result, mut results) = (compute()?.into_owned(), results());
        if results.len() < MOST_RESULTS {
            results.insert(key, result.clone());
        }
        Ok(result)
    }

    /// The bytes of inputs that have the graph's own types, if they fit.
    fn key_of(&self, inputs: &[Tensor]) -> Option<u128> {
        let (mut key, mut filled) = ([0; size_of::<u128>()], 0);
        for (input, &(_, value)) in inputs.iter().zip(self.graph.inputs()) {
            let ty = &self.graph[value].ty;
            let has_type = input.dtype() == ty.dtype
                && ty.shape.iter().map(|size| size.hint() as usize).eq(input.shape().iter().copied());
            key.get_mut(filled..filled + input.bytes().len()).filter(|_| has_type)?.copy_from_slice(input.bytes());
            filled += input.bytes().len();
        }
        (inputs.len() == self.graph.inputs().len()).then_some(u128::from_le_bytes(key))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kept_results_are_those_of_their_own_inputs_and_are_bounded() {
        let text = r#"%a = input "a" : i64[1]
            %b = input "b" : i64[1]
            %y = sub %a, %b : i64[1]
            output "y" = %y"#;
        let graph: Graph = text.parse().unwrap();
        let formula = Formula::of(&graph, graph.outputs()[0].1, |_| None).unwrap();
        let (sizes, one) = (Sizes::default(), |number: i64| Tensor::new(&[1], &[number]).unwrap());
        for (a, b) in (0..2).flat_map(|_| (0..1600).map(|pair| (pair / 40, pair % 40))) {
            assert_eq!(formula.evaluate(&sizes, &[one(a), one(b)]).unwrap(), one(a - b));
        }
        assert_eq!(formula.results.as_ref().unwrap().lock().unwrap().len(), MOST_RESULTS);
        let same_bytes = Tensor::new(&[1], &[0f64]).unwrap();
        assert!(formula.evaluate(&sizes, &[same_bytes, one(0)]).is_err());
    }
}
