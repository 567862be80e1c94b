//! Commands for a real GPU that own what they need, so that a graph can keep them.

use std::ffi::c_uint;
use std::slice;

use crate::command::{RawLaunch, Span};
use crate::handle::Handle;
use crate::{Algorithm, Call, Operands, Routine};

#[derive(Clone)]
pub(crate) enum OwnedCommand {
    Copy {
        to: usize,
        from: usize,
        bytes: usize,
    },
    Fill {
        to: usize,
        byte: u8,
        bytes: usize,
    },
    Launch(Dispatch),
    Call(Box<LibraryCall>),
    Record(Handle),
    Wait(Handle),
    /// The work of a graph that was replayed during a capture, which holds no events and no further sequence.
    Sequence(Vec<OwnedCommand>),
}

impl OwnedCommand {
    /// What it runs on the device, in order.
    pub fn operations(&self) -> &[Self] {
        match self {
            Self::Record(_) | Self::Wait(_) => &[],
            Self::Sequence(all) => all,
            one => slice::from_ref(one),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Dispatch {
    pub entry: String,
    pub function: Handle,
    pub grid: [c_uint; 3],
    pub threads: c_uint,
    pub cluster: c_uint,
    pub shared_bytes: c_uint,
    pub pdl: bool,
    pub arguments: Vec<u64>,
    pub streamed: Option<Span>,
}

impl Dispatch {
    pub fn new(launch: &RawLaunch<'_>) -> Self {
        Self {
            entry: launch.entry.to_owned(),
            function: launch.function,
            grid: launch.grid.map(|size| size as c_uint),
            threads: launch.threads as c_uint,
            cluster: launch.cluster as c_uint,
            shared_bytes: launch.shared_bytes as c_uint,
            pdl: launch.pdl && launch.gpu.has_pdl,
            arguments: launch.arguments.to_vec(),
            streamed: launch.streamed.copied(),
        }
    }

    /// Takes the grid and the arguments of another launch of the same kernel, without allocating.
    pub fn update(&mut self, launch: &RawLaunch<'_>) {
        self.grid = launch.grid.map(|size| size as c_uint);
        launch.arguments.clone_into(&mut self.arguments);
    }

    /// The start of the kernel's one parameter. An empty struct still takes a byte.
    pub fn parameter(&self) -> *const u64 {
        if self.arguments.is_empty() { &0 } else { self.arguments.as_ptr() }
    }
}

/// Names a series of library calls that never overlap: those on one stream, or on one stream of one graph.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Series {
    pub graph: Option<Handle>,
    pub stream: Handle,
}

#[derive(Clone)]
pub(crate) struct LibraryCall {
    routine: Routine,
    algorithm: Algorithm,
    addresses: Operands<usize>,
    pub series: Series,
}

impl LibraryCall {
    pub fn new(&Call { routine, algorithm, addresses }: &Call<'_>, stream: Handle) -> Self {
        let series = Series { graph: None, stream };
        Self { routine: routine.clone(), algorithm: algorithm.clone(), addresses, series }
    }

    pub fn borrowed(&self) -> Call<'_> {
        Call { routine: &self.routine, algorithm: &self.algorithm, addresses: self.addresses }
    }
}
