//! Nodes whose operators the user supplies.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ketch_ir::{Custom, DType, Dim, Tensor, TensorType, Value, guarded};

use crate::builder::{Builder, Term};
use crate::error::{invalid, unsupported};
use crate::model::{Attribute, Node};
use crate::{Error, ErrorKind, Result};

/// Says what one node gives and how to compute it, or why it cannot.
pub type CustomRule = Arc<dyn Fn(CustomNode) -> std::result::Result<Custom, String> + Send + Sync>;

/// Rules by domain and name. They come before the model's functions and Ketch's own operators.
pub type CustomRules = HashMap<(String, String), CustomRule>;

/// A node, as a user's rule sees it.
pub struct CustomNode {
    /// The types of its inputs, whose sizes are fixed.
    pub inputs: Vec<TensorType>,
    /// How many outputs it lists.
    pub outputs: usize,
    /// Its attributes, by name.
    pub attributes: BTreeMap<String, CustomAttribute>,
}

/// An attribute's value.
#[allow(missing_docs, reason = "the names say it all")]
pub enum CustomAttribute {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
    Tensor(Tensor),
}

fn attribute(name: &str, attribute: &Attribute) -> Result<CustomAttribute> {
    Ok(match attribute {
        Attribute::Int(value) => CustomAttribute::Int(*value),
        Attribute::Float(value) => CustomAttribute::Float(*value),
        Attribute::Text(value) => CustomAttribute::Text(value.clone()),
        Attribute::Ints(values) => CustomAttribute::Ints(values.clone()),
        Attribute::Floats(values) => CustomAttribute::Floats(values.clone()),
        Attribute::Texts(values) => CustomAttribute::Texts(values.clone()),
        Attribute::Tensor(tensor) => CustomAttribute::Tensor(tensor.clone()?),
        _ => return Err(unsupported!("a custom operator's attribute of the kind that {name:?} has")),
    })
}

/// Adds the node to the graph. An input that is left out is dropped if it comes last, and is otherwise empty.
pub(crate) fn apply(
    rule: &CustomRule,
    builder: &Builder,
    node: &Node,
    inputs: &[Option<Term<'_>>],
    attributes: &[(&str, &Attribute)],
) -> Result<Vec<Value>> {
    let given = inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
    let empty = Tensor::zeros(DType::F32, &[0])?;
    let inputs: Vec<_> =
        inputs[..given].iter().map(|input| input.unwrap_or_else(|| builder.constant(empty.clone()))).collect();
    // The rule sees plain numbers, so what it says holds only for them.
    let pinned = |input: &Term<'_>| TensorType::new(input.dtype(), input.shape().iter().map(Dim::pin).collect());
    let attributes = attributes.iter().map(|&(name, value)| Ok((name.to_owned(), attribute(name, value)?)));
    let seen = CustomNode {
        inputs: inputs.iter().map(pinned).collect(),
        outputs: node.outputs.len(),
        attributes: attributes.collect::<Result<_>>()?,
    };
    let custom = guarded(|| rule(seen)).map_err(|why| Error::new(ErrorKind::Custom, why))?;
    if let Some(extra) = node.outputs.iter().skip(custom.outputs.len()).find(|name| !name.is_empty()) {
        let count = custom.outputs.len();
        return Err(invalid!("it has the output {extra:?}, but the shape function of {} gives {count}", custom.name));
    }
    builder.custom(custom, &inputs)
}
