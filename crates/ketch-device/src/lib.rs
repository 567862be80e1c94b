//! Internal to Ketch: GPU memory, streams, modules and graphs, on hardware and simulated.
//!
//! A [`Toolchain`] turns kernel text into code, with no GPU. A [`Device`] makes the things that run it, each of
//! which gives its resources back when dropped. Behind it is one small trait, which `cuda`, `hip` and `sim` implement.
//!
//! The modules are layers: plain data, then the traits in `backend` and `compiler`, then their three implementations, and
//! last `device` and `toolchain`, which choose among those.

mod arch;
mod backend;
mod cache;
mod call;
mod capture;
mod child;
mod command;
mod compiler;
mod cuda;
mod device;
mod error;
mod graph;
mod handle;
mod hip;
mod isolation;
mod library;
mod memory;
mod owned_command;
mod registry;
mod routine;
mod rtc;
mod search;
mod sim;
mod spec;
mod tensor_map;
mod testing;
mod toolchain;
mod transfer;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use arch::{Arch, UnknownArch};
pub use backend::{Facts, Waiting};
pub use cache::{Cache, Key};
pub use call::{Algorithm, Call};
pub use command::{Access, Span};
pub use compiler::{Request, Toolchain};
pub use cuda::wgmma_hint;
pub use device::{Allocation, Device, Event, Function, Graph, Launch, Node, Registration, Simulator, Stream};
pub use error::{Error, Result};
pub use graph::drop_released;
pub use isolation::isolate_compiler;
pub use memory::{MemoryKind, MemoryUse};
pub use registry::Owner;
pub use routine::{Epilogue, Library, OPERAND_ALIGNMENT, Operands, Operation, Routine, Sliding, Strided};
pub use sim::{Failure, Simulation};
pub use spec::{CardSize, CompilerLimits, GpuSpec, Mma};
pub use tensor_map::{TensorMap, TmaMatrix};
pub use testing::hiprtc_test_archs;
pub use transfer::{Contents, Placed, Transfer, Transfers};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
