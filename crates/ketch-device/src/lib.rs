//! Internal to Ketch: GPU memory, streams, modules and graphs, on hardware and simulated.

mod arch;

pub use arch::{Arch, UnknownArch};
