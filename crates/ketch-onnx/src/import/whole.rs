//! A whole model as one graph, for tests. The engine imports [segments](crate::Segment).

use ketch_ir::{Graph, Scope, Tensor, TensorType};

use super::builder::Builder;
use super::custom::CustomRules;
use super::frame::{Frame, Walk};
use super::stop::Stop;
use super::symbols::History;
use crate::error::{ensure, unsupported};
use crate::flow::Item;
use crate::flow::segment::Found;
use crate::format::context::Context;
use crate::format::model::Model;
use crate::{Error, Result};

/// The most elements in an input that decides a shape. A larger one is data, which would change at each run.
const MAX_DECIDING_ELEMENTS: usize = 64;

/// One of a model's inputs, as a graph is to take it.
#[derive(Clone, Debug)]
pub struct Input {
    /// Its type, whose dimensions may be symbols.
    pub ty: TensorType,
    /// Its elements, if they are at hand. They are read only if they decide a shape, an attribute or a branch.
    pub value: Option<Tensor>,
}

/// A model as primitives.
#[derive(Debug)]
pub struct Imported {
    /// It takes all of the model's inputs, and still has the shape arithmetic, as dead nodes.
    pub graph: Graph,
    /// The positions of the inputs whose elements were read. The graph is right only for those elements.
    pub deciding_inputs: Vec<usize>,
}

/// Builds the graph for these inputs, which are in the order of [`Model::inputs`] and have their symbols in `scope`.
pub fn import(model: &Model, scope: Scope, inputs: &[Input]) -> Result<Imported> {
    ensure!(inputs.len() == model.inputs.len(), "the model takes {} inputs, not {}", model.inputs.len(), inputs.len());
    let read = |name: &str| deciding_elements(model, inputs, name);
    let (builder, rules) = (Builder::new(scope, History::default(), &read), CustomRules::new());
    let walk = Walk::new(&rules, &builder, &|_| Found::Nothing, false);
    let frame = Frame::new(&walk, Context::main(model), None);
    for (port, input) in model.inputs.iter().zip(inputs) {
        let input = builder.input(&port.name, input.ty.clone()).map_err(Stop::into_error)?;
        frame.bind(&port.name, Item::Tensor(input.value));
    }
    let outputs = frame.run(Vec::new()).map_err(Stop::into_error)?;
    let outputs = outputs.into_iter().map(Item::tensor).collect::<Result<Vec<_>>>()?;
    let (mut graph, folder) = builder.finish();
    model.outputs().iter().zip(outputs).for_each(|(port, value)| graph.add_output(&port.name, value));
    // Nothing will repeat the probes, so the sizes in them must not change.
    let formulas = || folder.probes.iter().map(|probe| &probe.formula);
    for node in formulas().flat_map(|formula| formula.graph.values().map(|value| &formula.graph[value])) {
        node.ty.shape.iter().chain(node.op.dims()).for_each(|dim| _ = dim.pin());
    }
    let is_read = |name: &str| formulas().any(|formula| formula.inputs().any(|input| input == name));
    let deciding_inputs = (0..inputs.len()).filter(|&position| is_read(&model.inputs[position].name)).collect();
    Ok(Imported { graph, deciding_inputs })
}

fn deciding_elements(model: &Model, inputs: &[Input], name: &str) -> Result<Tensor> {
    let input = model.inputs.iter().zip(inputs).find(|(port, _)| port.name == name);
    match input.and_then(|(_, input)| input.value.clone()) {
        Some(tensor) if tensor.len() <= MAX_DECIDING_ELEMENTS => Ok(tensor),
        Some(_) => Err(unsupported!("a shape or branch that depends on the data in input {name:?}")),
        None => Err(Error::needs_input(name)),
    }
}
