//! The file format: from bytes to a [`Model`](model::Model), and what ONNX says of its names and operators.

pub(crate) mod call;
pub(crate) mod context;
pub(crate) mod decode;
mod expansion;
pub(crate) mod external;
pub(crate) mod file;
mod invariants;
pub(crate) mod model;
mod names;
pub(crate) mod open;
pub(crate) mod order;
pub(crate) mod select;
pub(crate) mod signature;
mod skeleton;
pub(crate) mod tensor;
