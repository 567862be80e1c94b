//! Gives the images between convolutions a number of channels that fills whole chunks.
//!
//! With 45 or 230 channels, as video networks and pruned ones have, no position's channels are aligned, and every element takes
//! a load and a store of its own. The *spare* channels repeat the first few. A convolution that reads them shares those
//! channels' weights between both copies, so no value is new, and infinities and NaN come out as they would have.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use ketch_ir::{Binary, Graph, Op, Result, Tensor, TensorType, Value};
use ketch_opt::{Exactness, Matching, Rewriter, Rewritten, without_dead_code};

use crate::constants::{applied, part};
use crate::fuse::precision::operand_type;
use crate::settings::Settings;
use crate::weights::chunk_of;

/// Images with fewer positions gain nothing.
const FEW_POSITIONS: i64 = 16;

/// What a node does with the channels of the images that it reads.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// Each of its own comes from the same one of theirs.
    Keeps,
    /// It is a convolution whose every channel reads all of them.
    Mixes,
    Other,
}

fn role(graph: &Graph, value: Value) -> Role {
    let node = &graph[value];
    let keeps_count = || graph.shape(node.inputs[0])[1] == node.ty.shape[1];
    match &node.op {
        _ if node.ty.shape.len() < 3 => Role::Other,
        Op::Conv { .. } if !node.ty.dtype.is_float() || graph.dtype(node.inputs[0]) != node.ty.dtype => Role::Other,
        Op::Conv { .. } if graph.as_constant(node.inputs[1]).is_none() => Role::Other,
        Op::Conv { groups: 1, .. } => Role::Mixes,
        &Op::Conv { groups, .. } if keeps_count() && node.ty.shape[1] == groups as i64 => Role::Keeps,
        Op::Reduce(_, axes) | Op::Normalize { axes, .. } if !axes.contains(&1) => Role::Keeps,
        Op::Broadcast if keeps_count() => Role::Keeps,
        Op::Pool(..) => Role::Keeps,
        op if op.is_elementwise() => Role::Keeps,
        _ => Role::Other,
    }
}

/// Whether the value can be had with any number of channels: it is constant, or the same in all of them.
fn is_adaptable(graph: &Graph, value: Value) -> bool {
    graph.stored(value).is_some() || graph.shape(graph.unbroadcast(value))[1] == 1
}

/// All the values that must have as many channels as a convolution's result, and the convolutions that mix them. It is
/// `None` if anything else makes or reads one. `seen` gets them in either case.
fn family(graph: &Graph, users: &[Vec<Value>], first: Value, seen: &mut HashSet<Value>) -> Option<[Vec<Value>; 2]> {
    let (mut members, mut readers, mut is_closed, mut pending) = (Vec::new(), Vec::new(), true, vec![first]);
    while let Some(value) = pending.pop() {
        if !seen.insert(value) {
            continue;
        }
        members.push(value);
        match role(graph, value) {
            Role::Keeps => pending.extend(graph[value].inputs.iter().filter(|&&input| !is_adaptable(graph, input))),
            Role::Mixes => {}
            Role::Other => is_closed = false,
        }
        for &user in &users[value.index()] {
            match role(graph, user) {
                Role::Keeps => pending.push(user),
                Role::Mixes => readers.push(user),
                Role::Other => is_closed = false,
            }
        }
    }
    is_closed.then_some([members, readers])
}

/// A constant with its first few along an axis repeated at the end.
fn repeated(tensor: &Tensor, axis: usize, spare: usize) -> Result<Tensor> {
    applied(Op::Concat(axis), &[tensor, &part(tensor, axis, 0, spare)?], tensor, (axis, tensor.shape()[axis] + spare))
}

/// A convolution's weights for an image with spare channels. The two shares add up exactly, even where halving rounds.
fn shared(weights: &Tensor, spare: usize) -> Result<Tensor> {
    let (channels, first) = (weights.shape()[1], part(weights, 1, 0, spare)?);
    let like_first = |op, operands: &[&Tensor]| applied(op, operands, weights, (1, spare));
    let half = Tensor::scalar_of(weights.dtype(), 0.5).reshaped(&vec![1; weights.shape().len()])?;
    let share = like_first(Op::Binary(Binary::Mul), &[&first, &like_first(Op::Broadcast, &[&half])?])?;
    let rest = like_first(Op::Binary(Binary::Sub), &[&first, &share])?;
    applied(
        Op::Concat(1),
        &[&share, &part(weights, 1, spare, channels - spare)?, &rest],
        weights,
        (1, channels + spare),
    )
}

struct Widening<'a> {
    old: &'a Graph,
    /// How many each value gets.
    spares: HashMap<Value, usize>,
}

impl Widening<'_> {
    fn wide_type(&self, value: Value, spare: usize) -> TensorType {
        let ty = &self.old[value].ty;
        TensorType::new(ty.dtype, ty.shape.with(1, &ty.shape[1] + spare))
    }

    fn operand(&self, r: &mut Rewriter, value: Value, spare: usize) -> Result<Value> {
        let source = self.old.unbroadcast(value);
        let wide = match self.old.as_constant(source) {
            _ if self.spares.contains_key(&value) => return Ok(r.copy_of(value)),
            Some(tensor) if tensor.shape()[1] > 1 => r.graph_mut().constant(repeated(tensor, 1, spare)?),
            _ => r.copy_of(source),
        };
        let ty = self.wide_type(value, spare);
        if r[wide].ty == ty { Ok(wide) } else { r.emit(Op::Broadcast, &[wide], ty) }
    }

    fn replacement(&self, r: &mut Rewriter, value: Value) -> Rewritten {
        let node = &self.old[value];
        let [own, read] = [Some(&value), node.inputs.first()].map(|value| self.spares.get(value?).copied());
        let (spare, mut op) = (own.unwrap_or(0), node.op.clone());
        let inputs = match (&mut op, own, read) {
            (_, None, None) => return Ok(None),
            (Op::Conv { groups, .. }, ..) => {
                let Some(mut weights) = self.old.as_constant(node.inputs[1]).cloned() else { return Ok(None) };
                match read {
                    _ if *groups > 1 => *groups += spare,
                    Some(spare) => weights = shared(&weights, spare)?,
                    None => {}
                }
                let weights = if spare > 0 { repeated(&weights, 0, spare)? } else { weights };
                vec![r.copy_of(node.inputs[0]), r.graph_mut().constant(weights)]
            }
            _ => node.inputs.iter().map(|&input| self.operand(r, input, spare)).collect::<Result<_>>()?,
        };
        r.emit(op, &inputs, self.wide_type(value, spare)).map(Some)
    }
}

/// Does so wherever only convolutions, and what treats each channel alike, make and read such images.
pub fn add<'a>(old: &'a Graph, settings: &Settings) -> Result<Cow<'a, Graph>> {
    let spare_of = |conv: Value| {
        let (dtype, channels) = (old.dtype(conv), old.shape(conv)[1].as_fixed()? as usize);
        let chunk = chunk_of(operand_type(dtype, settings).unwrap_or(dtype));
        let is_large = old.shape(conv).with(1, 1).count().hint() >= FEW_POSITIONS;
        Some(channels.next_multiple_of(chunk) - channels).filter(|&spare| spare > 0 && channels > chunk && is_large)
    };
    let convolutions = old.values().filter(|&value| role(old, value) == Role::Mixes);
    let unaligned: Vec<_> = convolutions.filter_map(|conv| Some((conv, spare_of(conv)?))).collect();
    if unaligned.is_empty() {
        return Ok(Cow::Borrowed(old));
    }
    let (users, exactness, mut seen) = (old.users(), Exactness::of(old), HashSet::new());
    let outputs: HashSet<_> = old.outputs().iter().map(|output| output.1).collect();
    let mut widening = Widening { old, spares: HashMap::new() };
    for (conv, spare) in unaligned {
        let Some([members, readers]) = family(old, &users, conv, &mut seen) else { continue };
        let may_round = |&reader: &Value| exactness.is_rough(reader) && !exactness.needs_all_bits(reader);
        if readers.iter().all(may_round) && !members.iter().any(|member| outputs.contains(member)) {
            widening.spares.extend(members.into_iter().map(|member| (member, spare)));
        }
    }
    let wide = Rewriter::new(old).copy_with(|r, value| widening.replacement(r, value))?;
    without_dead_code(&wide).map(Cow::Owned)
}
