//! Internal to Ketch: reads ONNX files into graphs. Use the `ketch` crate; this one changes freely.
//!
//! A [`Model`] is the file's content, read once. [`import`] turns it into a graph of primitives for given input
//! types. Each operator is a short composition of primitives, in its family's file under `ops/`.

#![deny(unsafe_code)]

mod builder;
mod call;
mod custom;
mod decode;
mod error;
mod file;
mod fold;
mod import;
mod model;
mod ops;
mod tensor;
mod term;
pub mod testing;

/// The file format's messages.
#[allow(missing_docs, clippy::all, reason = "generated")]
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/onnx.rs"));
}

pub use custom::{CustomNode, CustomRule, CustomRules};
pub use error::{Error, ErrorKind, Result};
pub use file::map as map_file;
pub use import::{Imported, Input, NodeOutput, import, import_with};
pub use model::{Attribute, Extent, Model, OperatorUse, Port, Source};
pub use ops::operator_names;
pub use tensor::{decode_tensor, encode_tensor};
