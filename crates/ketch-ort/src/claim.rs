//! Decides which of a graph's nodes Ketch takes, and why it leaves the others.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CStr;

use crate::api::{Error, OrtGraph, OrtNode, OrtValueInfo, Result};
use crate::graph::Type;
use crate::partition::{Vertex, parts};
use crate::versions;

const MIXING: &str = "ONNX Runtime 1.23.2 is needed to share a graph";

/// The division of one graph.
#[derive(Default)]
pub struct Claim<'a> {
    pub parts: Vec<Vec<&'a OrtNode>>,
    /// The nodes that ONNX Runtime keeps, under the reason.
    pub left: BTreeMap<String, Vec<String>>,
    /// Whether any node is not Ketch's.
    pub is_shared: bool,
}

/// `own_name` is the provider's. `has_compiled` says whether an earlier claim in the session was taken.
pub fn claim<'a>(graph: &'a OrtGraph, own_name: &CStr, has_compiled: bool) -> Result<Claim<'a>> {
    // ONNX Runtime offers a body before the graph around it, where Ketch will take the whole node.
    if graph.parent()?.is_some_and(|parent| check_node(parent).is_ok()) {
        return Ok(Claim::default());
    }
    let nodes = graph.nodes()?;
    let mut reasons: Vec<_> = nodes.iter().map(|node| check_node(node).err().map(|why| why.to_string())).collect();
    if !versions::takes_several_claims() && (has_compiled || is_body(graph)?) {
        leave_all(&mut reasons, "ONNX Runtime 1.25 is needed for nodes in bodies");
    } else if !versions::mixes_providers() && reasons.iter().any(Option::is_some) {
        leave_all(&mut reasons, MIXING);
    }
    let (mut vertices, fragile) = connect(graph, &nodes)?;
    let assigned = loop {
        vertices.iter_mut().zip(&reasons).for_each(|(vertex, reason)| vertex.is_claimed = reason.is_none());
        let assigned = parts(&vertices);
        let crossing = fragile.iter().filter(|value| value.crosses(&assigned));
        let spoiled: Vec<_> = crossing.flat_map(|value| value.users.iter().map(move |&user| (user, value))).collect();
        if spoiled.is_empty() {
            break assigned;
        }
        for (user, Fragile { name, .. }) in spoiled {
            reasons[user].get_or_insert_with(|| format!("{name:?} cannot pass between ONNX Runtime and Ketch"));
        }
        if !versions::mixes_providers() {
            leave_all(&mut reasons, MIXING);
        }
    };
    let (mut grouped, mut left) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    let mut is_shared = false;
    for ((node, part), reason) in nodes.into_iter().zip(assigned).zip(reasons) {
        is_shared |= reason.is_some() && node.provider()?.as_bytes() != own_name.to_bytes();
        match reason {
            None => grouped.entry(part).or_default().push(node),
            Some(reason) if node.provider()?.is_empty() => left.entry(reason).or_default().push(label(node)?),
            Some(_) => {}
        }
    }
    Ok(Claim { parts: grouped.into_values().collect(), left, is_shared })
}

fn leave_all(reasons: &mut [Option<String>], reason: &str) {
    reasons.iter_mut().for_each(|own| _ = own.get_or_insert_with(|| reason.to_owned()));
}

fn is_body(graph: &OrtGraph) -> Result<bool> {
    for node in graph.nodes()? {
        for operand in node.operands()? {
            if operand.is_captured()? {
                return Ok(true);
            }
        }
    }
    Ok(graph.parent()?.is_some())
}

/// Its name, or else that of its first output.
fn label(node: &OrtNode) -> Result<String> {
    match node.name()? {
        name if name.is_empty() => node.outputs()?.first().map_or(Ok(name), |output| output.name()),
        name => Ok(name),
    }
}

/// The error is why Ketch cannot take it.
fn check_node(node: &OrtNode) -> Result<()> {
    if !node.provider()?.is_empty() {
        return Err(Error::failure("another provider has it"));
    }
    ketch_onnx::check_node(node.proto()?).map_err(Error::failure)?;
    for value in [node.operands()?, node.outputs()?].concat() {
        match value.ty()? {
            Type::Tensor(tensor) => _ = tensor.dtype()?,
            Type::Other => return Err(Error::failure("maps and sparse tensors are not supported")),
            Type::Container | Type::Unknown => {}
        }
    }
    for (_, body) in node.bodies()? {
        if !versions::fuses_control_flow() {
            return Err(Error::failure("ONNX Runtime 1.27 is needed for control flow"));
        }
        let inside = |why| Error::failure(format_args!("in a body, {why}"));
        body.nodes()?.into_iter().try_for_each(check_node).map_err(inside)?;
    }
    Ok(())
}

/// A value that must stay within one part: a sequence, an optional, or a tensor with several elements to a byte.
#[derive(Default)]
struct Fragile {
    name: String,
    /// The nodes that make or read it.
    users: Vec<usize>,
    /// Whether it comes from outside the graph, or goes there.
    is_outside: bool,
}

impl Fragile {
    fn crosses(&self, parts: &[Option<usize>]) -> bool {
        let mut users = self.users.iter().map(|&user| parts[user]);
        let part = users.clone().flatten().next();
        part.is_some() && (self.is_outside || users.any(|other| other != part))
    }
}

fn is_fragile(value: &OrtValueInfo) -> Result<bool> {
    Ok(match value.ty()? {
        _ if value.is_constant()? => false,
        Type::Tensor(tensor) => tensor.dtype().is_ok_and(|dtype| dtype.is_packed_in_onnx()),
        _ => true,
    })
}

fn connect(graph: &OrtGraph, nodes: &[&OrtNode]) -> Result<(Vec<Vertex>, Vec<Fragile>)> {
    let (mut producers, mut vertices) = (HashMap::new(), Vec::new());
    let mut fragile = BTreeMap::<String, Fragile>::new();
    let mut note = |value: &OrtValueInfo, user: Option<usize>, is_outside: bool| -> Result<()> {
        if is_fragile(value)? {
            let name = value.name()?;
            let entry = fragile.entry(name.clone()).or_insert(Fragile { name, ..Fragile::default() });
            entry.users.extend(user);
            entry.is_outside |= is_outside;
        }
        Ok(())
    };
    for (at, node) in nodes.iter().enumerate() {
        let mut vertex = Vertex { is_claimed: false, producers: Vec::new(), reads_input: false };
        for operand in node.operands()? {
            let producer = producers.get(&operand.name()?).copied();
            vertex.producers.extend(producer);
            vertex.reads_input |= producer.is_none() && !operand.is_constant()?;
            note(operand, Some(at), producer.is_none())?;
        }
        for output in node.outputs()? {
            producers.insert(output.name()?, at);
            note(output, Some(at), false)?;
        }
        vertices.push(vertex);
    }
    graph.outputs()?.into_iter().try_for_each(|output| note(output, None, true))?;
    Ok((vertices, fragile.into_values().collect()))
}
