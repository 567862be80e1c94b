//! Imports a segment, and works out what must outlive it.

use std::cell::Cell;
use std::collections::HashMap;

use ketch_ir::{Dim, Graph, Op, Origin, Scope, Sizes, Value};

use super::builder::Builder;
use super::custom::CustomRules;
use super::frame::{Frame, Walk};
use super::stop::{Result, Stop};
use super::symbols::History;
use crate::flow::Item;
use crate::flow::segment::{Given, RANDOM_STATE, Segment, Site, Surroundings};
use crate::format::context::Context;
use crate::format::model::{Model, Node};
use crate::{Error, Failure};

/// A segment with its graph.
#[derive(Debug)]
pub struct Section {
    /// How it fits into the model.
    pub segment: Segment,
    /// It still has the shape arithmetic, as dead nodes. With no outputs, there is nothing to run.
    pub graph: Graph,
    /// The sizes that it saw, for later imports at this site.
    pub seen: History,
    /// What each of its nodes gives, in order, unless that is the same for all inputs.
    pub node_outputs: Vec<NodeOutput>,
    /// The conditions that importing decided, in order.
    pub branches: Vec<bool>,
}

impl Section {
    /// For a tensor that it gives, the size of each axis that neither a symbol nor data decides.
    pub fn fixed_sizes_of(&self, name: &str) -> Option<Vec<Option<usize>>> {
        let (_, Item::Tensor(given)) = self.segment.gives.iter().find(|given| given.0 == name)? else { return None };
        let output = |graph: &Graph, position: usize| graph[graph.outputs()[position].1].ty.clone();
        let (ty, trimmed) = match given {
            Given::Output(position) | Given::Counted(position, _) => (output(&self.graph, *position), None),
            Given::Trimmed { output: position, axis, .. } => (output(&self.graph, *position), Some(*axis)),
            Given::Input(position) => (self.segment.inputs[*position].1.clone(), None),
            Given::Constant(tensor) => (tensor.ty(), None),
            Given::Computed(formula) => (output(&formula.graph, 0), None),
        };
        let size = |(axis, dim): (usize, &Dim)| dim.as_fixed().filter(|_| Some(axis) != trimmed)?.try_into().ok();
        Some(ty.shape.iter().enumerate().map(size).collect())
    }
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

/// Imports the longest segment from a site. The sizes that differ from those in `history` are free in its graph.
pub fn import_segment<E>(
    model: &Model,
    rules: &CustomRules,
    site: &Site,
    surroundings: &dyn Surroundings<E>,
    history: &History,
) -> Result<Section, Failure<E>> {
    // The operators' rules are not generic, so the caller's own error waits here while they return.
    let callers_error = Cell::new(None);
    let read = |name: &str| {
        surroundings.read(name).map_err(|failure| match failure {
            Failure::Model(error) => error,
            Failure::Caller(error) => {
                callers_error.set(Some(error));
                Error::needs_input(name)
            }
        })
    };
    let (look_up, mut limit) = (|name: &str| surroundings.find(name), usize::MAX);
    loop {
        let builder = Builder::new(Scope::default(), history.clone(), &read);
        let walk = Walk::new(rules, &builder, &look_up, true);
        let main = Frame::new(&walk, Context::main(model), None);
        match resume(main, &site.path, site.node, &|frame| Importer { frame, site }.import(limit)) {
            Ok(Attempt::Done(draft)) => return Ok(draft.finish(builder)),
            // That node has left inputs and assumptions behind, with which the graph would serve fewer runs.
            Ok(Attempt::CutBefore(node)) => limit = node,
            Err(stop) => return Err(callers_error.take().map_or_else(|| stop.into_error().into(), Failure::Caller)),
        }
    }
}

/// Calls `work` with the frame at the end of a path.
fn resume<T>(
    frame: Frame<'_>,
    path: &[(usize, Option<&str>)],
    start: usize,
    work: &dyn Fn(&Frame<'_>) -> Result<T>,
) -> Result<T> {
    let Some((&(node, attribute), rest)) = path.split_first() else { return work(&frame.resumed_at(start)) };
    let frame = frame.resumed_at(node);
    let context = frame.context.inner(&frame.context.body.nodes[node], attribute)?;
    resume(Frame::new(frame.walk, context, attribute.map(|_| &frame)), rest, start, work)
}

struct Importer<'a> {
    frame: &'a Frame<'a>,
    site: &'a Site,
}

enum Attempt {
    Done(Draft),
    /// The node at this position asked for a cut.
    CutBefore(usize),
}

#[derive(Default)]
struct Draft {
    end: usize,
    is_last: bool,
    is_whole: bool,
    gives: Vec<(String, Item<Given>)>,
    outputs: Vec<(String, Value)>,
    /// Of each value among the outputs.
    positions: HashMap<Value, usize>,
    node_outputs: Vec<NodeOutput>,
    branches: Vec<bool>,
}

impl<'a> Importer<'a> {
    /// Imports the nodes before `limit`.
    fn import(&self, limit: usize) -> Result<Attempt> {
        let (Self { frame, site }, mut draft) = (self, Draft::default());
        let (Walk { builder, padding, .. }, nodes) = (frame.walk, &frame.context.body.nodes);
        let is_entry = **site == Site::default();
        if is_entry {
            frame.context.model.inputs.iter().try_for_each(|port| frame.operand(&port.name).map(drop))?;
        }
        draft.end = site.node;
        while draft.end < limit.min(nodes.len()) && padding.borrow().is_none() {
            let node = &nodes[draft.end];
            builder.folder().can_cut = draft.end > site.node || frame.can_drive(node);
            match frame.step(node) {
                Err(Stop::Cut(_)) if builder.folder().can_cut || is_identity(node) => {
                    return Ok(Attempt::CutBefore(draft.end));
                }
                outcome => outcome?,
            }
            self.note_outputs(node, &mut draft.node_outputs)?;
            draft.end += 1;
        }
        draft.is_last = draft.end == nodes.len() && padding.borrow().is_none();
        let is_random = builder.graph().inputs().iter().any(|input| input.0 == RANDOM_STATE);
        draft.is_whole = is_entry && draft.is_last && !is_random;
        for name in self.names_to_give(&draft) {
            let Some(item) = frame.operand(name)? else { continue };
            let item = if draft.is_whole { Item::Tensor(item.tensor().map_err(|why| why.at(name))?) } else { item };
            let given = item.try_map(|&value| self.give(name, value, &mut draft))?;
            draft.gives.push((name.to_owned(), given));
        }
        draft.branches = frame.walk.branches.take();
        Ok(Attempt::Done(draft))
    }

    fn note_outputs(&self, node: &Node, outputs: &mut Vec<NodeOutput>) -> Result<()> {
        for name in &node.outputs {
            if let Some(Item::Tensor(value)) = self.frame.operand(name)?
                && self.frame.walk.builder.term(value).varies()
            {
                outputs.push(NodeOutput { origin: node.origin.clone(), name: name.clone(), value });
            }
        }
        Ok(())
    }

    /// What later nodes need of this segment's, and the constants that the driver is about to need.
    fn names_to_give(&self, draft: &Draft) -> Vec<&'a str> {
        let body = self.frame.context.body;
        let outputs = body.outputs.iter().map(|port| port.name.as_str());
        if draft.is_whole {
            return outputs.collect();
        }
        let made = body.nodes[self.site.node..draft.end].iter().flat_map(|node| &node.outputs).map(String::as_str);
        let made = made.filter(|name| body.names.varies(name) && body.names.is_needed_from(name, draft.end));
        let wanted: Vec<_> = match body.nodes.get(draft.end) {
            _ if draft.is_last => outputs.collect(),
            Some(node) if draft.end == self.site.node => node.inputs.iter().map(String::as_str).collect(),
            _ => Vec::new(),
        };
        made.chain(wanted.into_iter().filter(|name| !self.frame.varies(name))).collect()
    }

    fn give(&self, name: &str, value: Value, draft: &mut Draft) -> Result<Given> {
        let (Walk { builder, padding, .. }, is_whole) = (self.frame.walk, draft.is_whole);
        let mut output = |name: &str, value: Value| {
            let mut add = || {
                draft.outputs.push((name.to_owned(), value));
                draft.outputs.len() - 1
            };
            if is_whole { add() } else { *draft.positions.entry(value).or_insert_with(add) }
        };
        if let Some(padding) = &*padding.borrow()
            && let Some(&axis) = padding.axes.get(name)
        {
            return Ok(Given::Trimmed { output: output(name, value), axis, count: output("<count>", padding.count) });
        }
        let graph = builder.graph();
        Ok(match &graph[value].op {
            _ if is_whole => Given::Output(output(name, value)),
            &Op::Input(position) => Given::Input(position),
            Op::Constant(tensor) => Given::Constant(tensor.clone()),
            _ if let Some(formula) = builder.folder().counting_formula(&graph, value)? => {
                Given::Counted(output(name, value), formula)
            }
            _ => match builder.folder().formula(&graph, value)? {
                Some(formula) if graph.scope().symbols().is_empty() => {
                    Given::Constant(formula.evaluate(&Sizes::default(), &[])?)
                }
                Some(formula) => Given::Computed(formula),
                None => Given::Output(output(name, value)),
            },
        })
    }
}

/// The driver applies it to what is no tensor.
fn is_identity(node: &Node) -> bool {
    node.operator.domain.is_empty() && node.operator.name == "Identity"
}

impl Draft {
    fn finish(self, builder: Builder<'_>) -> Section {
        let (Self { end, is_last, is_whole, gives, outputs, node_outputs, branches, .. }, (mut graph, folder)) =
            (self, builder.finish());
        outputs.iter().for_each(|(name, value)| graph.add_output(name, *value));
        let inputs = graph.inputs().iter().map(|(name, value)| (name.clone(), graph[*value].ty.clone())).collect();
        let segment = Segment { inputs, probes: folder.probes, end, is_last, is_whole, gives };
        Section { segment, graph, seen: folder.symbols.seen, node_outputs, branches }
    }
}
