//! The GPUs that the provider offers, and ONNX Runtime's tensors on them.
//!
//! Every copy and every run has ended before anything but Ketch can use its memory, so ONNX Runtime needs no streams.

mod allocator;
mod arrivals;
mod gpus;
mod pool;
mod transfer;

pub use allocator::{new_allocator, release_allocator};
pub use gpus::{Gpus, borrow};
pub use transfer::new_transfer;
