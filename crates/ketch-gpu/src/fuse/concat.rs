//! Lets producers write straight into their part of a concatenation.

use std::collections::{HashMap, HashSet};

use ketch_ir::{Dim, Graph, Op, Value};
use ketch_opt::Exactness;

use super::refusal::{Attempt, Refusals};
use super::{Enclosure, Uses, is_rearrangement};

/// Index expressions can grow by a factor with each level.
const MOST_LEVELS: usize = 6;

/// A concatenation is assembled in place if every part is written by a kernel anyway. The others are inlined:
/// their readers choose among the parts by index.
pub(super) fn enclose(
    graph: &Graph,
    uses: &Uses,
    owners: &HashMap<Value, Value>,
    exactness: &Exactness,
    refusals: &mut Refusals,
) -> HashMap<Value, Enclosure> {
    let mut enclosures = HashMap::new();
    // The values made of enclosed ones, with the levels of enclosure below each.
    let mut assembled = HashMap::<Value, usize>::new();
    for value in graph.values() {
        let node = &graph[value];
        let is_concat = matches!(node.op, Op::Concat(_));
        let rearranges_one =
            is_rearrangement(&node.op) && assembled.contains_key(&node.inputs[0]) && uses.has_one(node.inputs[0]);
        if !is_concat && !rearranges_one {
            continue;
        }
        let fault_of = |part: &Value| match () {
            () if !owners.contains_key(part) && !assembled.contains_key(part) => Some("is not written by a kernel"),
            // A part takes the type of the whole, which may be narrow unless that needs float32 too.
            () if exactness.needs_fp32(*part) && !exactness.needs_fp32(value) && node.ty.dtype.is_float() => {
                Some("must keep float32")
            }
            () if enclosures.contains_key(part) => Some("lies in another concatenation"),
            () if uses.outputs.contains(part) => Some("is an output"),
            () => None,
        };
        // A concatenation within another along the same axis only adds a constant.
        let levels_above =
            |part: &Value| Some(assembled.get(part)? + usize::from(!is_concat || graph[*part].op != node.op));
        let levels = node.inputs.iter().filter_map(levels_above).max().unwrap_or(1);
        let reason = node.inputs.iter().find_map(|part| fault_of(part).map(|fault| format!("{part} {fault}")));
        let reason = reason
            .or_else(|| (levels > MOST_LEVELS).then(|| format!("its parts are nested {MOST_LEVELS} deep already")))
            .or_else(|| harm_to_readers(graph, uses, value));
        if let Some(reason) = reason {
            refusals.add(value, Attempt::InPlace, reason);
            continue;
        }
        let mut start = Dim::fixed(0);
        for &part in &node.inputs {
            enclosures.insert(part, Enclosure { parent: value, start: start.clone() });
            if let Op::Concat(axis) = node.op {
                start = start + &graph.shape(part)[axis];
            }
        }
        assembled.insert(value, levels);
    }
    enclosures
}

/// What a concatenation's parts would lose by lying in it, if anything.
fn harm_to_readers(graph: &Graph, uses: &Uses, value: Value) -> Option<String> {
    let (&Op::Concat(axis), parts) = (&graph[value].op, &graph[value].inputs) else { return None };
    if parts.iter().collect::<HashSet<_>>().len() < parts.len() {
        return Some("it has one part twice".to_owned());
    }
    let shared = parts.iter().find(|&&part| !uses.has_one(part))?;
    if uses.outputs.contains(&value) {
        return Some(format!("{shared} has other readers, which would get an output's layout"));
    }
    let is_aligned = parts.iter().all(|&part| graph.shape(part)[axis].exact_div(8).is_some());
    (!is_aligned).then(|| format!("{shared} has other readers, and would lose its alignment"))
}
