//! The walk over a model's nodes.
//!
//! All that one node leaves for the next is in a [`Frame`]: a value for each name. A node that cannot be imported
//! binds nothing, so a walk can stop before any node, and go on from there with a frame of new inputs.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use ketch_ir::{Graph, Origin, Scope, Tensor, TensorType, Value};

use crate::builder::Builder;
use crate::call::Call;
use crate::error::{ensure, invalid, unsupported};
use crate::model::{Attribute, Body, Function, Node, Opsets};
use crate::term::Term;
use crate::{CustomRules, Model, Result, custom, ops};

/// The oldest version of the default domain whose meaning is known. Before it, nothing broadcast as NumPy does.
const OLDEST_OPSET: i64 = 7;
/// Branches and function calls within each other.
const MAX_NESTING: usize = 64;
/// Primitives in one graph, which calls of functions can multiply.
const MAX_NODES: usize = 1 << 24;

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
    /// What each node of the model's main graph gives, in order, unless it is the same for all inputs.
    pub node_outputs: Vec<NodeOutput>,
}

/// One output of one of the model's nodes.
#[derive(Clone, Debug)]
pub struct NodeOutput {
    /// The node.
    pub origin: Origin,
    /// The output's name.
    pub name: String,
    /// Where the graph computes it.
    pub value: Value,
}

/// Builds the graph for these inputs, which are in the order of [`Model::inputs`] and have their symbols in `scope`.
pub fn import(model: &Model, scope: Scope, inputs: &[Input]) -> Result<Imported> {
    import_with(model, scope, inputs, &CustomRules::new())
}

/// As [`import`], with a user's operators.
pub fn import_with(model: &Model, scope: Scope, inputs: &[Input], rules: &CustomRules) -> Result<Imported> {
    ensure!(inputs.len() == model.inputs.len(), "the model takes {} inputs, not {}", model.inputs.len(), inputs.len());
    let builder = Builder::new(scope, inputs.iter().map(|input| input.value.clone()).collect());
    let walk = Walk { model, rules, builder: &builder, nodes: Cell::new(0) };
    let frame = Frame::new(&walk, &model.body, &model.opsets);
    for (port, input) in model.inputs.iter().zip(inputs) {
        let term = builder.input(&port.name, input.ty.clone());
        frame.bind(&port.name, term.map_err(|error| error.at(format_args!("input {:?}", port.name)))?);
    }
    let mut node_outputs = Vec::new();
    for node in &model.body.nodes {
        let varying =
            node.outputs.iter().zip(frame.step(node)?).filter(|(name, term)| !name.is_empty() && term.varies());
        let origin = &node.origin;
        node_outputs.extend(varying.map(|(name, term)| NodeOutput {
            origin: origin.clone(),
            name: name.clone(),
            value: term.value,
        }));
    }
    let outputs: Vec<_> = frame.outputs()?.iter().map(|term| term.value).collect();
    let (mut graph, deciding_inputs) = builder.finish();
    model.body.outputs.iter().zip(outputs).for_each(|(name, value)| graph.add_output(name, value));
    Ok(Imported { graph, deciding_inputs, node_outputs })
}

/// What all the frames of one import share.
struct Walk<'a> {
    model: &'a Model,
    rules: &'a CustomRules,
    builder: &'a Builder,
    nodes: Cell<usize>,
}

/// The names of one graph, branch or function call.
pub(crate) struct Frame<'a> {
    walk: &'a Walk<'a>,
    body: &'a Body,
    opsets: &'a Opsets,
    values: RefCell<HashMap<String, Value>>,
    /// For a branch, the frame whose names it can see.
    enclosing: Option<&'a Frame<'a>>,
    /// For a function, and the branches in it, the attributes of the call.
    arguments: Vec<(&'a str, &'a Attribute)>,
    depth: usize,
}

impl<'a> Frame<'a> {
    fn new(walk: &'a Walk<'a>, body: &'a Body, opsets: &'a Opsets) -> Self {
        Self { walk, body, opsets, values: RefCell::default(), enclosing: None, arguments: Vec::new(), depth: 0 }
    }

    fn bind(&self, name: &str, term: Term<'_>) {
        self.values.borrow_mut().insert(name.to_owned(), term.value);
    }

    fn find(&self, name: &str) -> Result<Option<Value>> {
        if let Some(&value) = self.values.borrow().get(name) {
            return Ok(Some(value));
        }
        if let Some(tensor) = self.body.initializers.get(name) {
            let constant = self.walk.builder.constant(tensor.clone()?);
            self.bind(name, constant);
            return Ok(Some(constant.value));
        }
        self.enclosing.map_or(Ok(None), |frame| frame.find(name))
    }

    /// `None` for an optional input that the node, or the call of its function, leaves out.
    fn operand(&self, name: &str) -> Result<Option<Term<'a>>> {
        let mut frames = std::iter::successors(Some(self), |frame| frame.enclosing);
        match if name.is_empty() { None } else { self.find(name)? } {
            Some(value) => Ok(Some(self.walk.builder.term(value))),
            None if name.is_empty() || frames.any(|frame| frame.body.inputs.iter().any(|input| input == name)) => {
                Ok(None)
            }
            None => Err(invalid!("{name:?} is no input, no initializer and no earlier node's output")),
        }
    }

    fn outputs(&self) -> Result<Vec<Term<'a>>> {
        let output = |name: &String| self.operand(name)?.ok_or_else(|| invalid!("the output {name:?} has no value"));
        self.body.outputs.iter().map(output).collect()
    }

    /// Imports one node, and binds its outputs.
    fn step(&self, node: &'a Node) -> Result<Vec<Term<'a>>> {
        let outputs = self.apply(node).map_err(|error| error.at(&node.origin))?;
        node.outputs.iter().zip(&outputs).for_each(|(name, &term)| self.bind(name, term));
        Ok(outputs)
    }

    fn apply(&self, node: &'a Node) -> Result<Vec<Term<'a>>> {
        let Walk { model, rules, builder, nodes } = self.walk;
        nodes.set(nodes.get() + 1);
        if nodes.get().max(builder.len()) > MAX_NODES {
            return Err(unsupported!("a model of more than {MAX_NODES} nodes"));
        }
        builder.set_origin(node.origin.clone());
        let resolve = |(name, attribute): &'a (String, Attribute)| match attribute {
            Attribute::Reference(wanted) => {
                self.arguments.iter().find(|argument| argument.0 == wanted).map(|argument| (name.as_str(), argument.1))
            }
            _ => Some((name.as_str(), attribute)),
        };
        let attributes: Vec<_> = node.attributes.iter().filter_map(resolve).collect();
        let inputs = node.inputs.iter().map(|name| self.operand(name)).collect::<Result<Vec<_>>>()?;
        let own_rule = rules.get(&(node.operator.domain.clone(), node.operator.name.clone()));
        let outputs = match (own_rule, model.functions.get(&node.operator)) {
            (Some(rule), _) => custom::apply(rule, builder, node, &inputs, &attributes)?,
            (None, Some(function)) => self.call_function(function, &inputs, attributes)?,
            (None, None) => {
                let rule = ops::find(&node.operator).ok_or_else(|| unsupported!("this operator"))?;
                let opset = self.opsets.get("").or(model.opsets.get("")).copied().unwrap_or(1);
                if opset < OLDEST_OPSET && node.operator.domain.is_empty() && !ops::same_in_old_opsets(node) {
                    return Err(unsupported!("its form in opset {opset}, before {OLDEST_OPSET},"));
                }
                let call = Call { builder, frame: self, opset, inputs, attributes, outputs: &node.outputs };
                rule.apply(&call)?.iter().map(|term| term.value).collect()
            }
        };
        if let Some(extra) = node.outputs.iter().skip(outputs.len()).find(|name| !name.is_empty()) {
            return Err(unsupported!("its output {extra:?}"));
        }
        Ok(outputs.into_iter().map(|value| builder.term(value)).collect())
    }

    fn call_function(
        &self,
        function: &'a Function,
        inputs: &[Option<Term<'_>>],
        mut arguments: Vec<(&'a str, &'a Attribute)>,
    ) -> Result<Vec<Value>> {
        arguments.extend(function.defaults.iter().map(|(name, attribute)| (name.as_str(), attribute)));
        let frame =
            Frame { arguments, depth: self.depth + 1, ..Frame::new(self.walk, &function.body, &function.opsets) };
        frame.run(inputs)
    }

    /// Imports a node's subgraph in place, once.
    pub(crate) fn inline(&self, body: &Body, inputs: &[Option<Term<'_>>]) -> Result<Vec<Value>> {
        let frame = Frame::new(self.walk, body, self.opsets);
        Frame { enclosing: Some(self), arguments: self.arguments.clone(), depth: self.depth + 1, ..frame }.run(inputs)
    }

    fn run(&self, inputs: &[Option<Term<'_>>]) -> Result<Vec<Value>> {
        if self.depth > MAX_NESTING {
            return Err(unsupported!("nesting more than {MAX_NESTING} deep"));
        }
        ensure!(inputs.len() <= self.body.inputs.len(), "its body takes only {} inputs", self.body.inputs.len());
        for (name, input) in self.body.inputs.iter().zip(inputs) {
            input.inspect(|&term| self.bind(name, term));
        }
        self.body.nodes.iter().try_for_each(|node| self.step(node).map(drop))?;
        Ok(self.outputs()?.iter().map(|term| term.value).collect())
    }
}
