//! Measuring, checking and looking inside: what `ketch bench`, `verify`, `inspect` and `devices` are made of.

mod bench;
mod devices;
mod profile;
mod stage;
mod survey;
mod verify;

pub use bench::{Benchmark, bench};
pub use devices::{Component, GpuInfo, System, start_driver, system};
pub use profile::{StepTime, profile};
pub use stage::{Format, Stage, stage};
pub use verify::{Departure, Verification, relative_l2, verify};
