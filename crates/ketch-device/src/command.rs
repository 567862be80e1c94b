//! The work that a stream takes.

use crate::handle::Handle;
use crate::{Call, GpuSpec};

#[derive(Clone, Copy)]
pub(crate) enum Command<'a> {
    Copy { to: usize, from: usize, bytes: usize },
    Fill { to: usize, byte: u8, bytes: usize },
    Launch(&'a RawLaunch<'a>),
    Call(&'a Call<'a>),
    Record(Handle),
    Wait(Handle),
    Replay(Handle),
}

/// A [`crate::Launch`], as a backend takes it.
#[derive(Clone, Copy)]
pub(crate) struct RawLaunch<'a> {
    pub gpu: &'a GpuSpec,
    pub entry: &'a str,
    pub function: Handle,
    pub grid: [usize; 3],
    pub threads: usize,
    pub cluster: usize,
    pub shared_bytes: usize,
    pub pdl: bool,
    pub arguments: &'a [u64],
    pub footprint: &'a [Span],
    pub streamed: Option<&'a Span>,
}

/// Evenly spaced runs of bytes that a kernel may touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// What the kernel may do there.
    pub access: Access,
    /// Where the first run starts.
    pub address: usize,
    /// Bytes in each run.
    pub run_bytes: usize,
    /// Bytes from the start of one run to the start of the next.
    pub stride: usize,
    /// The number of runs.
    pub runs: usize,
}

/// What a kernel may do with some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Read it, even before waiting for the previous kernel.
    Constant,
    /// Read it.
    Read,
    /// Read and write it.
    Write,
}

impl Span {
    /// One unbroken range.
    pub fn contiguous(access: Access, address: usize, bytes: usize) -> Self {
        Self { access, address, run_bytes: bytes, stride: bytes, runs: 1 }
    }

    /// Bytes from the first to the last.
    pub(crate) fn extent(&self) -> usize {
        match (self.runs, self.run_bytes) {
            (0, _) | (_, 0) => 0,
            _ => (self.runs - 1).saturating_mul(self.stride).saturating_add(self.run_bytes),
        }
    }
}
