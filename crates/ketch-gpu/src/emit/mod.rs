//! Writes the parts of a kernel that depend on the graph: its constants, and its fused loads and stores.

mod address;
mod fused;
mod index;
pub mod scalar;
mod source;
pub mod views;

pub use address::{Location, Piece};
pub use fused::{Code, Fused};
pub use index::{Index, Kind, Within};
pub use source::{Geometry, Source};
