//! Copies a graph through a list of rules, sharing equal nodes.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ops::Deref;

use ketch_ir::{Binary, Dim, Graph, Node, Op, Origin, Result, Shape, Tensor, TensorType, Value};

use crate::Exactness;

/// What a rule gives: the value that stands for the node, or `None` if the pattern does not match.
pub type Rewritten = Result<Option<Value>>;

/// Looks at a node whose operands are in the new graph, and may build something equal in its place.
pub type Rule = fn(&mut Rewriter, &Node) -> Rewritten;

/// Rules that set off rules stop at this depth, which bounds the stack and the work for each node.
const DEEPEST: usize = 24;

/// The bytes by which one pass may grow the constants.
const GROWTH: usize = 1 << 28;
/// Beside [`GROWTH`], a pass may fold this many bytes for each one of the old constants, which is enough for bytes that
/// are widened to float32 and then go through several steps.
const STEPS_OF_FOLDING: usize = 32;

/// A graph being built from another. It derefs to the new graph.
pub struct Rewriter<'a> {
    old: &'a Graph,
    old_readers: Vec<usize>,
    exactness: OnceCell<Exactness>,
    /// The old value that is being copied.
    present: Option<Value>,
    /// The new value for each old one so far.
    copies: Vec<Value>,
    rules: Vec<Rule>,
    graph: Graph,
    /// For each new value, the readers of the old values that it stands for.
    readers: Vec<usize>,
    /// By all that makes nodes equal, of which the last is whether they keep float32.
    existing: HashMap<(Op, Vec<Value>, TensorType, bool), Value>,
    origin: Origin,
    depth: usize,
    growth_left: usize,
    folding_left: usize,
}

impl Deref for Rewriter<'_> {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

impl<'a> Rewriter<'a> {
    /// One with no rules, which only shares equal nodes.
    pub fn new(old: &'a Graph) -> Self {
        let mut old_readers: Vec<usize> = old.users().iter().map(Vec::len).collect();
        old.outputs().iter().for_each(|(_, value)| old_readers[value.index()] += 1);
        Self {
            old,
            old_readers,
            exactness: OnceCell::new(),
            present: None,
            copies: Vec::with_capacity(old.len()),
            rules: Vec::new(),
            graph: Graph::new(old.scope().clone()),
            readers: Vec::new(),
            existing: HashMap::new(),
            origin: Origin::default(),
            depth: 0,
            growth_left: GROWTH,
            folding_left: GROWTH + STEPS_OF_FOLDING * constant_bytes(old),
        }
    }

    /// Adds rules, which are asked after those that it has.
    pub(crate) fn with_rules(mut self, rules: &[Rule]) -> Self {
        self.rules.extend(rules);
        self
    }

    pub(crate) fn copy_all(self) -> Result<Graph> {
        self.copy_with(|_, _| Ok(None))
    }

    /// Copies the old graph, except the values for which `replace` builds something else.
    pub fn copy_with(mut self, mut replace: impl FnMut(&mut Self, Value) -> Rewritten) -> Result<Graph> {
        let old = self.old;
        for value in old.values() {
            let node = &old[value];
            self.present = Some(value);
            self.set_origin(node.origin.clone());
            let inputs = self.copies_of(&node.inputs);
            let copy = match (replace(&mut self, value)?, &node.op) {
                (Some(replacement), _) => replacement,
                (None, &Op::Input(position)) => self.graph.add_input(&old.inputs()[position].0, node.ty.clone())?,
                (None, op) => self.emit(op.clone(), &inputs, node.ty.clone())?,
            };
            self.readers.resize(self.graph.len(), 0);
            // A node that turned out to be its own operand no longer reads it.
            let others = self.readers[copy.index()].saturating_sub(inputs.contains(&copy).into());
            self.readers[copy.index()] = others + self.old_readers[value.index()];
            self.copies.push(copy);
        }
        old.outputs().iter().for_each(|(name, value)| self.graph.add_output(name, self.copies[value.index()]));
        Ok(self.graph)
    }

    /// The new value for an old one that has been copied.
    pub fn copy_of(&self, old: Value) -> Value {
        self.copies[old.index()]
    }

    /// The new values for several.
    pub fn copies_of(&self, old: &[Value]) -> Vec<Value> {
        old.iter().map(|&value| self.copy_of(value)).collect()
    }

    /// The new graph. What is added to it directly is neither offered to the rules nor shared.
    pub fn graph_mut(&mut self) -> &mut Graph {
        &mut self.graph
    }

    /// What is known about the old graph's values.
    pub(crate) fn exactness(&self) -> &Exactness {
        self.exactness.get_or_init(|| Exactness::of(self.old))
    }

    /// Asks [`Exactness`] about the old value that is being copied.
    pub(crate) fn present_value(&self, question: fn(&Exactness, Value) -> bool) -> bool {
        self.present.is_some_and(|value| question(self.exactness(), value))
    }

    /// How many nodes and outputs read a value. It may be too high, so it decides only what is worth doing.
    pub(crate) fn readers(&self, value: Value) -> usize {
        self.readers.get(value.index()).copied().unwrap_or(0)
    }

    pub(crate) fn is_shared(&self, value: Value) -> bool {
        self.readers(value) > 1
    }

    /// Whether the constants may grow by this much, which is then counted.
    pub(crate) fn may_grow(&mut self, bytes: usize) -> bool {
        self.growth_left.checked_sub(bytes).map(|left| self.growth_left = left).is_some()
    }

    /// Whether folding may compute this much more, which is then counted.
    pub(crate) fn may_fold(&mut self, bytes: usize) -> bool {
        self.folding_left.checked_sub(bytes).map(|left| self.folding_left = left).is_some()
    }

    fn set_origin(&mut self, origin: Origin) -> Origin {
        self.graph.set_origin(origin.clone());
        std::mem::replace(&mut self.origin, origin)
    }

    /// Builds nodes that come from `origin`, not from the node being copied.
    pub fn with_origin<T>(&mut self, origin: &Origin, build: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.set_origin(origin.clone());
        let built = build(self);
        self.set_origin(outer);
        built
    }

    /// Adds a node, or whatever the rules make of it.
    pub fn emit(&mut self, op: Op, inputs: &[Value], ty: TensorType) -> Result<Value> {
        let node = Node { op, inputs: inputs.to_vec(), ty, origin: self.origin.clone() };
        if self.depth < DEEPEST {
            self.depth += 1;
            let rewritten = (0..self.rules.len()).find_map(|rule| self.rules[rule](self, &node).transpose());
            self.depth -= 1;
            if let Some(rewritten) = rewritten {
                return rewritten;
            }
        }
        self.emit_as_is(node.op, node.inputs, node.ty)
    }

    /// Adds a node without asking the rules, unless there is an equal one.
    pub(crate) fn emit_as_is(&mut self, op: Op, inputs: Vec<Value>, ty: TensorType) -> Result<Value> {
        let keeps_fp32 = self.origin.keeps_fp32 && !inputs.is_empty();
        let key = (op, inputs, ty, keeps_fp32);
        if let Some(&value) = self.existing.get(&key) {
            return Ok(value);
        }
        let value = self.graph.push(key.0.clone(), &key.1, key.2.clone())?;
        self.existing.insert(key, value);
        Ok(value)
    }

    /// Adds `node` with other operands.
    pub(crate) fn with_inputs(&mut self, node: &Node, inputs: &[Value]) -> Result<Value> {
        self.emit(node.op.clone(), inputs, node.ty.clone())
    }

    /// Adds a node with the element type of its first operand.
    pub(crate) fn shaped(&mut self, op: Op, inputs: &[Value], shape: Shape) -> Result<Value> {
        self.emit(op, inputs, TensorType::new(self.dtype(inputs[0]), shape))
    }

    pub(crate) fn constant(&mut self, tensor: Tensor) -> Result<Value> {
        let ty = tensor.ty();
        self.emit(Op::Constant(tensor), &[], ty)
    }

    /// A constant with every element equal to `value`.
    pub(crate) fn filled(&mut self, ty: &TensorType, value: f64) -> Result<Value> {
        let scalar = self.constant(Tensor::scalar_of(ty.dtype, value).reshaped(&vec![1; ty.shape.len()])?)?;
        self.broadcast(scalar, &ty.shape)
    }

    pub(crate) fn binary(&mut self, binary: Binary, a: Value, b: Value) -> Result<Value> {
        self.emit(Op::Binary(binary), &[a, b], self[a].ty.clone())
    }

    pub(crate) fn reshape(&mut self, x: Value, shape: &Shape) -> Result<Value> {
        self.shaped(Op::Reshape, &[x], shape.clone())
    }

    pub(crate) fn broadcast(&mut self, x: Value, shape: &Shape) -> Result<Value> {
        self.shaped(Op::Broadcast, &[x], shape.clone())
    }

    pub(crate) fn transpose(&mut self, x: Value, order: Vec<usize>) -> Result<Value> {
        let shape = order.iter().map(|&axis| &self.shape(x)[axis]).collect();
        self.shaped(Op::Transpose(order), &[x], shape)
    }

    pub(crate) fn slice(&mut self, x: Value, starts: Vec<Dim>, steps: Vec<i64>, shape: Shape) -> Result<Value> {
        self.shaped(Op::Slice { starts, steps }, &[x], shape)
    }
}

/// Each call of a function has a node of its own for a constant, but they share its elements.
fn constant_bytes(graph: &Graph) -> usize {
    let tensors = graph.values().filter_map(|value| graph.as_constant(value));
    tensors.map(|tensor| (tensor.address(), tensor.byte_len())).collect::<HashMap<_, _>>().values().sum()
}

/// The graph with only its inputs and what its outputs need.
pub fn without_dead_code(old: &Graph) -> Result<Graph> {
    let mut live = vec![false; old.len()];
    old.inputs().iter().chain(old.outputs()).for_each(|(_, value)| live[value.index()] = true);
    for value in old.values().rev() {
        if live[value.index()] {
            old[value].inputs.iter().for_each(|input| live[input.index()] = true);
        }
    }
    let mut graph = Graph::new(old.scope().clone());
    let mut copies: Vec<Value> = old.values().collect();
    for value in old.values().filter(|value| live[value.index()]) {
        let node = &old[value];
        let inputs: Vec<_> = node.inputs.iter().map(|input| copies[input.index()]).collect();
        graph.set_origin(node.origin.clone());
        copies[value.index()] = match node.op {
            Op::Input(position) => graph.add_input(&old.inputs()[position].0, node.ty.clone())?,
            _ => graph.push(node.op.clone(), &inputs, node.ty.clone())?,
        };
    }
    old.outputs().iter().for_each(|(name, value)| graph.add_output(name, copies[value.index()]));
    graph.set_origin(Origin::default());
    Ok(graph)
}
