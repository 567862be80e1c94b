//! Internal to Ketch: tensors, primitives and graphs. Use the `ketch` crate; this one changes freely.
//!
//! A [`Graph`] is a list of nodes in an order in which they can run. Each node applies one primitive
//! ([`Op`]) to earlier nodes and gives one tensor. Values have no memory and no layout: targets choose those.

#![forbid(unsafe_code)]

mod build;
mod cell;
mod custom;
mod dim;
mod dtype;
mod error;
mod graph;
mod mask;
mod narrow;
mod op;
mod polynomial;
mod scope;
mod scoring;
mod sizes;
mod slices;
mod spell;
mod tensor;
mod text;
mod types;
mod verify;
mod words;

pub use cell::{Activation, Cell, Curve};
pub use custom::{Custom, CustomKernel, HostFunction, guarded};
pub use dim::Dim;
pub use dtype::DType;
pub use error::{Error, Result};
pub use graph::{Graph, Node, Origin, Value, verify};
pub use mask::{AttentionOperands, KeyMask, Tail};
pub use narrow::{Encoding, Minifloat};
pub use op::{Binary, Blocks, Combine, Compare, Coordinate, Op, PadMode, Pool, Reduce, Unary, Window};
pub use polynomial::greatest_common_divisor;
pub use scope::{Guard, Scope};
pub use scoring::{Scoring, SoftmaxGuard};
pub use sizes::Sizes;
pub use slices::{matching_axes, search_slices, slice_start, slices, strides};
pub use spell::{Narrowing, PowerRounding, UnpackBy};
pub use tensor::{Derivation, Element, Tensor, byte_count};
pub use types::{Shape, TensorType};
pub use words::Spares;
