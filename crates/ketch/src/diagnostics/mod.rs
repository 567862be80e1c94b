//! Measuring, checking and looking inside: what `ketch bench`, `verify`, `inspect` and `devices` are made of.

mod bench;
mod devices;
mod stage;
mod survey;
mod verify;

pub use bench::{Benchmark, StepTime, bench, profile};
pub use devices::{Component, GpuInfo, System, start_driver, system};
pub use stage::{Format, Stage, stage};
pub use verify::{Departure, Verification, relative_l2, verify};
