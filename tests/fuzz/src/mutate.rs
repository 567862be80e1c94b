//! Changes what a model says and keeps its encoding whole, which a change to its bytes seldom does.

use fastrand::Rng;
use ketch_onnx::operator_names;
use ketch_onnx::proto::{AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, type_proto};
use prost::Message;

const INT64: i32 = 7;
const ELEMENT_TYPES: std::ops::Range<i32> = 1..29;
const MOST_BYTES: usize = 512;

/// The model with one change, unless the bytes are no model.
pub fn mutate_model(bytes: &[u8], random: &mut Rng) -> Option<Vec<u8>> {
    let mut model = ModelProto::decode(bytes).ok()?;
    match random.u8(..20) {
        0 => random.choice(&mut model.opset_import)?.version = random.i64(6..32),
        _ => change_graph(model.graph.as_mut()?, random)?,
    }
    Some(model.encode_to_vec())
}

/// Small, or where arithmetic overflows.
fn integer(random: &mut Rng) -> i64 {
    let edge = (i64::MAX >> [0, 1, 2, 23, 31, 32, 47][random.usize(..7)]).saturating_add(random.i64(-1..=1));
    [random.i64(-4..9), random.i64(0..3), edge, !edge][random.usize(..4)]
}

fn float(random: &mut Rng) -> f32 {
    let size = [0.0, 0.5, 1.0, 3.0, 1e-30, 1e9, 1e19, f32::MAX, f32::INFINITY, f32::NAN][random.usize(..10)];
    if random.bool() { size } else { -size }
}

/// Replaces, adds or drops one item.
fn change_list<T>(list: &mut Vec<T>, new: T, random: &mut Rng) {
    match random.u8(..6) {
        _ if list.is_empty() => list.push(new),
        0 => list.insert(random.usize(..=list.len()), new),
        1 => _ = list.remove(random.usize(..list.len())),
        _ => {
            let position = random.usize(..list.len());
            list[position] = new;
        }
    }
}

fn change_graph(graph: &mut GraphProto, random: &mut Rng) -> Option<()> {
    match random.u8(..10) {
        0 => replace_size(graph, random.i64(1..6), random.i64(0..6)),
        1 | 2 => change_port(random.choice(&mut graph.input)?.r#type.as_mut()?.tensor_type.as_mut()?, random),
        3..6 => change_tensor(random.choice(&mut graph.initializer)?, random),
        _ => {
            let results = graph.node.iter().flat_map(|node| &node.output);
            let given = graph.input.iter().map(|port| &port.name).chain(graph.initializer.iter().map(|t| &t.name));
            let names: Vec<_> = results.chain(given).cloned().chain([String::new()]).collect();
            change_node(random.choice(&mut graph.node)?, random.choice(names)?, random)?;
        }
    }
    Some(())
}

/// Everywhere at once, so that operands still fit each other.
fn replace_size(graph: &mut GraphProto, old: i64, new: i64) {
    let shapes = graph.input.iter_mut().filter_map(|port| port.r#type.as_mut()?.tensor_type.as_mut()?.shape.as_mut());
    let sizes = shapes.flat_map(|shape| &mut shape.dim).filter_map(|axis| axis.dim_value.as_mut());
    sizes.filter(|size| **size == old).for_each(|size| *size = new);
    for tensor in &mut graph.initializer {
        reshape(tensor, tensor.dims.iter().map(|&size| if size == old { new } else { size }).collect());
    }
}

fn change_port(port: &mut type_proto::Tensor, random: &mut Rng) {
    if random.u8(..4) == 0 {
        port.elem_type = random.i32(ELEMENT_TYPES);
    } else {
        let mut axis = port.shape.get_or_insert_default().dim.first().cloned().unwrap_or_default();
        axis.dim_value = Some(random.i64(-1..6));
        change_list(&mut port.shape.get_or_insert_default().dim, axis, random);
    }
}

fn change_node(node: &mut NodeProto, name: String, random: &mut Rng) -> Option<()> {
    match random.u8(..12) {
        0 => node.op_type = random.choice(operator_names())?.rsplit('.').next()?.to_owned(),
        1 | 2 => change_list(&mut node.input, name, random),
        3 => change_list(&mut node.output, format!("{name}'"), random),
        4 => _ = node.attribute.remove(random.choice(0..node.attribute.len())?),
        _ => change_attribute(random.choice(&mut node.attribute)?, random)?,
    }
    Some(())
}

fn change_attribute(attribute: &mut AttributeProto, random: &mut Rng) -> Option<()> {
    match attribute {
        AttributeProto { g: Some(graph), .. } => change_graph(graph, random)?,
        AttributeProto { t: Some(tensor), .. } => change_tensor(tensor, random),
        AttributeProto { i: Some(value), .. } => *value = integer(random),
        AttributeProto { f: Some(value), .. } => *value = float(random),
        AttributeProto { floats, .. } if !floats.is_empty() => change_list(floats, float(random), random),
        AttributeProto { ints, .. } => change_list(ints, integer(random), random),
    }
    Some(())
}

fn change_tensor(tensor: &mut TensorProto, random: &mut Rng) {
    match random.u8(..8) {
        0 => tensor.data_type = random.i32(ELEMENT_TYPES),
        1..4 => {
            let mut shape = tensor.dims.clone();
            change_list(&mut shape, random.i64(0..5), random);
            reshape(tensor, shape);
        }
        _ => {
            let (wide, narrow) = (integer(random).to_le_bytes(), float(random).to_le_bytes());
            let (element, mut bytes) =
                (if tensor.data_type == INT64 { &wide[..] } else { &narrow }, tensor.raw_data.to_vec());
            if let Some(old) = random.choice(bytes.chunks_exact_mut(element.len())) {
                old.copy_from_slice(element);
            }
            tensor.raw_data = bytes.into();
        }
    }
}

/// Repeats or cuts the elements to fit, where their size can be told.
fn reshape(tensor: &mut TensorProto, shape: Vec<i64>) {
    let count = |shape: &[i64]| shape.iter().fold(1usize, |count, &size| count.saturating_mul(size as usize));
    let element = tensor.raw_data.len().checked_div(count(&tensor.dims)).unwrap_or(0);
    let bytes = element.saturating_mul(count(&shape)).min(MOST_BYTES);
    tensor.raw_data = tensor.raw_data.iter().copied().cycle().take(bytes).collect();
    tensor.dims = shape;
}
