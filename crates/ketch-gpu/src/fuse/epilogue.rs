//! Gives each anchor the elementwise nodes that follow it, and its siblings.

use std::collections::{BTreeMap, HashMap, HashSet};

use ketch_ir::{Binary, DType, Graph, Op, Value};

use super::horizontal::{MOST_SIBLINGS, appended_axis, are_alike, suit_one_kernel, takes_siblings};
use super::pairs::even_columns;
use super::refusal::{Attempt, Refusals};
use super::{Group, Uses, is_anchor, is_elementwise, is_rearrangement};

/// Keeps a kernel's arguments and registers in bounds.
const MOST_NODES: usize = 64;
/// Index expressions can grow by a factor with each reshape.
const MOST_VIEWS: usize = 4;

/// The coordinates in which a thread holds its elements of a group's member.
#[derive(Clone, Copy, PartialEq)]
struct Frame {
    /// The reshapes and transposes between the anchor and the member.
    views: usize,
    /// The last of those, or else the anchor.
    last: Value,
}

/// An anchor, after the length of the longest chain of anchors that leads to it.
type Deepest = Option<(usize, Value)>;

struct Growth<'a> {
    graph: &'a Graph,
    uses: &'a Uses,
    groups: BTreeMap<Value, Group>,
    /// For each value so far, the deepest anchor that it depends on.
    deepest: Vec<Deepest>,
    /// For each member of a group.
    frames: HashMap<Value, Frame>,
    /// For each anchor, or none, the root of the latest group that follows it and could take siblings.
    open_groups: HashMap<Deepest, Value>,
}

/// A node joins the deepest anchor that it depends on. All its other operands then come from shallower anchors,
/// so groups can never depend on each other in a circle. Nor can siblings, since they follow the same anchor.
pub(super) fn grow(graph: &Graph, uses: &Uses, has_own_kernels: bool, refusals: &mut Refusals) -> Vec<Group> {
    let (groups, deepest, frames, open_groups) = Default::default();
    let mut growth = Growth { graph, uses, groups, deepest, frames, open_groups };
    for value in graph.values() {
        let last = graph[value].inputs.iter().filter_map(|input| growth.deepest[input.index()]).max();
        if (has_own_kernels && takes_siblings(graph, value)) || appended_axis(graph, value).is_some() {
            let open = growth.open_groups.get(&last).copied();
            match open.map(|first| (first, growth.sibling_frame(first, value))) {
                Some((first, Ok(frame))) => {
                    growth.deepest.push(growth.deepest[first.index()]);
                    growth.join(first, value, frame);
                    continue;
                }
                Some((first, Err(reason))) => refusals.add(value, Attempt::Sibling(first), reason),
                None => {}
            }
            growth.open_groups.insert(last, value);
        }
        if is_anchor(&graph[value].op) {
            growth.deepest.push(Some((last.map_or(0, |(depth, _)| depth + 1), value)));
            growth.frames.insert(value, Frame { views: 0, last: value });
            growth.groups.insert(value, Group { root: value, epilogue: Vec::new() });
            continue;
        }
        growth.deepest.push(last);
        let Some((_, anchor)) = last else { continue };
        let even = even_columns(graph, uses, anchor).filter(|_| has_own_kernels && graph[value].inputs == [anchor]);
        match even.map(|last| Ok(Frame { views: 1, last })).or_else(|| growth.epilogue_frame(anchor, value)) {
            Some(Ok(frame)) => growth.join(anchor, value, frame),
            Some(Err(reason)) => refusals.add(value, Attempt::Epilogue(anchor), reason),
            None => {}
        }
    }
    let mut groups: Vec<_> = growth.groups.into_values().collect();
    groups.iter_mut().for_each(|group| leave_bytes_narrow(graph, uses, group, refusals));
    groups
}

impl Growth<'_> {
    fn join(&mut self, root: Value, value: Value, frame: Frame) {
        self.frames.insert(value, frame);
        self.groups.entry(root).and_modify(|group| group.epilogue.push(value));
    }

    /// The frame that an anchor would have beside `first`, or why it cannot be there.
    fn sibling_frame(&self, first: Value, value: Value) -> Result<Frame, String> {
        let anchors = [self.groups[&first].anchors(self.graph), vec![value]].concat();
        if !are_alike(self.graph, first, value) || !suit_one_kernel(self.graph, &anchors) {
            Err("they differ in kind or size".to_owned())
        } else if anchors.len() > MOST_SIBLINGS {
            Err(format!("that has {MOST_SIBLINGS} anchors already"))
        } else {
            Ok(Frame { views: 0, last: first })
        }
    }

    /// The frame that a node would have in an anchor's epilogue, or why it cannot be there. One that reads no member of the
    /// group is no candidate.
    fn epilogue_frame(&self, anchor: Value, value: Value) -> Option<Result<Frame, String>> {
        let node = &self.graph[value];
        let mut fed = node.inputs.iter().filter(|input| self.deepest[input.index()] == self.deepest[value.index()]);
        let frame = fed.clone().find_map(|input| self.frames.get(input).copied())?;
        // Other kernels hand each result to the epilogue in registers. A scatter updates memory in place, and a custom
        // operator stores its own results, so neither has any to hand over.
        Some(if matches!(self.graph[anchor].op, Op::Scatter(..) | Op::Part { .. }) {
            Err("that stores its own results".to_owned())
        } else if self.groups[&anchor].epilogue.len() >= MOST_NODES {
            Err(format!("that has {MOST_NODES} nodes already"))
        } else if let Some(other) = fed.find(|input| self.frames.get(input) != Some(&frame)) {
            Err(format!("its operand {other} needs elements of {anchor} that other threads hold"))
        } else if is_elementwise(&node.op) {
            Ok(frame)
        } else if !is_rearrangement(&node.op) {
            Err("it is not elementwise, a reshape or a transpose".to_owned())
        } else if !self.uses.has_one(node.inputs[0]) {
            Err(format!("{} has other readers, so it is stored as it is", node.inputs[0]))
        } else if frame.views >= MOST_VIEWS {
            Err(format!("that has {MOST_VIEWS} reshapes and transposes already"))
        } else {
            Ok(Frame { views: frame.views + 1, last: value })
        })
    }
}

/// Where an epilogue ends by widening 8-bit integers again, it stores those, and their readers do the rest.
fn leave_bytes_narrow(graph: &Graph, uses: &Uses, group: &mut Group, refusals: &mut Refusals) {
    let mut widened = HashSet::new();
    for &member in &group.epilogue {
        let node = &graph[member];
        let is_cheap = match (&node.op, &node.inputs[..]) {
            (Op::Dequantize { .. }, _) => true,
            (Op::Cast, &[x]) => matches!(graph.dtype(x), DType::I8 | DType::U8) && node.ty.dtype.bytes() > 1,
            (Op::Binary(Binary::Sub | Binary::Mul), &[x, y]) => widened.contains(&x) && graph[y].op == Op::Broadcast,
            _ => false,
        };
        widened.extend(is_cheap.then_some(member));
    }
    for position in (0..group.epilogue.len()).rev() {
        let member = group.epilogue[position];
        let is_needed = uses.outputs.contains(&member)
            || uses.users[member.index()].iter().any(|user| group.epilogue[position..].contains(user));
        if widened.contains(&member) && !is_needed {
            group.epilogue.remove(position);
            refusals.add(member, Attempt::Epilogue(group.root), "the bytes that it widens take less room".to_owned());
        }
    }
}
