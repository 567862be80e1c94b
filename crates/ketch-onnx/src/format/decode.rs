//! From protobuf messages to a [`Model`].

use ketch_ir::{Origin, Tensor};
use ketch_process::parallel;
use prost::Message;
use rayon::prelude::*;

use super::expansion::check_expansion;
use super::external::FileFinder;
use super::invariants::hoisted;
use super::model::{About, Attribute, Body, Extent, Function, Model, Node, Operator, Opsets, Port};
use super::order::in_order;
use super::signature::{self, warn_of_newer_opsets};
use super::skeleton::{not_a_model, raw_data, skeleton};
use super::tensor::{element_type, read_tensor};
use crate::error::{invalid, unsupported};
use crate::{ErrorKind, Result, proto};

pub(crate) fn model(files: &FileFinder) -> Result<Model> {
    let onnx = &files.onnx;
    let model = proto::ModelProto::decode(skeleton(onnx)?).map_err(|error| not_a_model(onnx, error))?;
    let graph = model.graph.ok_or_else(|| not_a_model(onnx, "it has no graph"))?;
    let about = About {
        producer: text(&model.producer_name),
        domain: text(&model.domain),
        version: model.model_version,
        description: text(&model.doc_string),
        graph_name: text(&graph.name),
        graph_description: text(&graph.doc_string),
    };
    let mut inputs: Vec<_> = graph.input.iter().map(port).collect();
    let body = body(graph, files)?;
    inputs.retain(|input| !body.initializers.contains_key(&input.name));
    if body.outputs.is_empty() {
        return Err(not_a_model(onnx, "its graph has no outputs"));
    }
    let opsets = opsets(model.opset_import);
    if opsets.is_empty() && model.ir_version >= 3 {
        return Err(not_a_model(onnx, "it declares no opset"));
    }
    let functions = model.functions.into_iter().map(|proto| function(proto, files)).collect::<Result<_>>()?;
    let metadata = model.metadata_props.into_iter().map(|entry| (entry.key, text(&entry.value))).collect();
    let model = Model { body, inputs, opsets, functions, metadata, about, is_newer: false };
    check_expansion(&model)?;
    Ok(Model { is_newer: warn_of_newer_opsets(&model), ..model })
}

/// Fails if Ketch lacks a node's operator, or one of its attributes or inputs. Its tensors and bodies may be left out.
pub fn check_node(proto: proto::NodeProto) -> Result<()> {
    let no_files = FileFinder::new(Default::default(), None, Default::default());
    nodes(vec![proto], &no_files)?.iter().try_for_each(|node| {
        let operator = node.operator.full_name();
        if !node.operator.is_built_in() {
            return Err(unsupported!("the operator {}", operator.escape_debug()));
        }
        let attributes: Vec<_> = node.attributes.iter().map(|(name, value)| (name.as_str(), value)).collect();
        signature::check(node, &attributes, false).map_err(|error| error.at(operator))
    })
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn domain(name: String) -> String {
    if name == "ai.onnx" { String::new() } else { name }
}

fn opsets(imports: Vec<proto::OperatorSetIdProto>) -> Opsets {
    imports.into_iter().map(|import| (domain(import.domain), import.version)).collect()
}

fn port(info: &proto::ValueInfoProto) -> Port {
    let ty = info.r#type.clone().unwrap_or_default();
    let dtype = match &ty.tensor_type {
        Some(tensor) => element_type(tensor.elem_type.into()),
        None if ty.sequence_type.is_some() => Err(unsupported!("a sequence")),
        None if ty.optional_type.is_some() => Err(unsupported!("an optional")),
        None if ty.map_type.is_some() => Err(unsupported!("a map")),
        None if ty.sparse_tensor_type.is_some() => Err(unsupported!("a sparse tensor")),
        None => Err(invalid!("the type is missing")),
    };
    // Some exporters write -1 for a free dimension.
    let extent = |dim: proto::tensor_shape_proto::Dimension| match dim.dim_value.map(usize::try_from) {
        Some(Ok(size)) => Extent::Fixed(size),
        _ => Extent::Free(dim.dim_param),
    };
    let shape = ty.tensor_type.and_then(|tensor| tensor.shape).map(|shape| shape.dim.into_iter().map(extent).collect());
    Port { name: info.name.clone(), dtype, shape }
}

/// Fails now if the tensor is damaged, and when it is used if it is only unsupported.
fn tensor(proto: &proto::TensorProto, files: &FileFinder) -> Result<Result<Tensor>> {
    let raw = raw_data(&files.onnx, &proto.raw_data);
    match read_tensor(proto, &raw, files).map_err(|error| error.at(format_args!("tensor {:?}", proto.name))) {
        Err(error) if error.kind != ErrorKind::Unsupported => Err(error),
        tensor => Ok(tensor),
    }
}

fn body(graph: proto::GraphProto, files: &FileFinder) -> Result<Body> {
    let dense: Vec<_> = parallel(|| {
        graph.initializer.par_iter().map(|proto| Ok((proto.name.clone(), tensor(proto, files)?))).collect()
    });
    let sparse = graph.sparse_initializer.into_iter().filter_map(|sparse| sparse.values);
    let sparse =
        sparse.map(|values| Ok((values.name.clone(), Err(unsupported!("the sparse tensor {:?}", values.name)))));
    let inputs = graph.input.into_iter().map(|input| input.name).collect();
    let initializers = dense.into_iter().chain(sparse).collect::<Result<_>>()?;
    Ok(Body::new(inputs, graph.output.iter().map(port).collect(), initializers, nodes(graph.node, files)?))
}

fn function(proto: proto::FunctionProto, files: &FileFinder) -> Result<(Operator, Function)> {
    let outputs = proto.output.into_iter().map(|name| port(&proto::ValueInfoProto { name, r#type: None })).collect();
    let function = Function {
        body: Body::new(proto.input, outputs, Default::default(), nodes(proto.node, files)?),
        opsets: opsets(proto.opset_import),
        defaults: attributes(proto.attribute_proto, files)?,
    };
    Ok((Operator { domain: domain(proto.domain), name: proto.name, overload: proto.overload }, function))
}

fn nodes(protos: Vec<proto::NodeProto>, files: &FileFinder) -> Result<Vec<Node>> {
    let node = |proto: proto::NodeProto| {
        // A node with no name is known by what it gives.
        let name = std::iter::once(&proto.name).chain(&proto.output).find(|name| !name.is_empty());
        let name = name.cloned().unwrap_or_default();
        let origin = Origin::new(format!("{} {name:?}", proto.op_type.escape_debug()));
        Ok(Node {
            attributes: attributes(proto.attribute, files).map_err(|error| error.at(&origin))?,
            operator: Operator { domain: domain(proto.domain), name: proto.op_type, overload: proto.overload },
            name,
            origin,
            inputs: proto.input,
            outputs: proto.output,
        })
    };
    protos.into_iter().flat_map(hoisted).map(node).collect::<Result<_>>().map(in_order)
}

fn attributes(protos: Vec<proto::AttributeProto>, files: &FileFinder) -> Result<Vec<(String, Attribute)>> {
    const FLOAT: i32 = 1;
    const INT: i32 = 2;
    const STRING: i32 = 3;
    const FLOATS: i32 = 6;
    const INTS: i32 = 7;
    const STRINGS: i32 = 8;
    // Old files leave the type out, and some writers leave out a value that is zero.
    let attribute = |proto: proto::AttributeProto| {
        let attribute = match (proto.r#type, proto.t, proto.g) {
            _ if !proto.ref_attr_name.is_empty() => Attribute::Reference(proto.ref_attr_name),
            (_, Some(t), _) => Attribute::Tensor(tensor(&t, files)?),
            (_, _, Some(g)) => Attribute::Graph(body(g, files)?.into()),
            (FLOAT, ..) => Attribute::Float(proto.f.unwrap_or_default()),
            (INT, ..) => Attribute::Int(proto.i.unwrap_or_default()),
            (STRING, ..) => Attribute::Text(text(&proto.s.unwrap_or_default())),
            (ty, ..) if ty == FLOATS || !proto.floats.is_empty() => Attribute::Floats(proto.floats),
            (ty, ..) if ty == INTS || !proto.ints.is_empty() => Attribute::Ints(proto.ints),
            (STRINGS, ..) => Attribute::Texts(proto.strings.iter().map(|bytes| text(bytes)).collect()),
            _ => (proto.f.map(Attribute::Float).or(proto.i.map(Attribute::Int)))
                .or(proto.s.map(|bytes| Attribute::Text(text(&bytes))))
                .unwrap_or(Attribute::Other),
        };
        Ok((proto.name, attribute))
    };
    protos.into_iter().map(attribute).collect()
}
