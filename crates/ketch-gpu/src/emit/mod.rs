//! Makes a kernel's source: its hand-written files, with a typed configuration that holds all that depends on the graph.
//!
//! [`KernelBuilder`] collects one kernel's arguments, and [`Fused`] builds its fused code as a [`tree`]. Both go into a
//! struct that [`kernel_config`] defines. Only [`print`] and [`scalar`] spell C++.

mod address;
mod arguments;
mod builder;
mod config;
mod files;
mod fused;
mod print;
mod quantize;
mod scalar;
mod tree;

pub use arguments::{Fault, Pointer, TensorMap};
pub use builder::{Geometry, KernelBuilder};
pub(crate) use config::kernel_config;
pub use config::{Enumerator, Field, Include, Nested, Type, WgmmaColumns};
pub use fused::Fused;
pub use scalar::{combiner, identity};
pub use tree::{Aliased, ChunkAddress, Combiner, Expr, Functor, Mapping, Piece, Pointers, Predicate, Span, Spans};
