//! What an instance keeps for each program that it has run.

use std::sync::atomic::{AtomicBool, Ordering};

use ketch_device::{Allocation, MemoryKind, Stream};
use ketch_ir::Sizes;

use super::Program;
use super::bounce::Slot;
use super::launch::Bindings;
use super::recording::Recording;
use super::rotation::Rotation;
use super::status::Status;
use crate::Result;
use crate::plan::{Buffer, BufferKind, Port};
use crate::schedule::Placement;

/// Device memory that the caller owns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceSlice {
    /// Where it starts, at a multiple of [`BUFFER_ALIGNMENT`](crate::plan::BUFFER_ALIGNMENT).
    pub address: usize,
    /// Its size.
    pub bytes: usize,
}

pub(crate) struct Replay {
    /// None before the first run.
    pub recording: Option<Recording>,
    pub target: Target,
    rotation: Rotation<Option<DeviceSlice>, Recording>,
    pub sizes: Sizes,
    /// By buffer, at those sizes.
    pub bytes: Vec<usize>,
    /// By buffer, the most bytes that `placement` has room for.
    capacity: Vec<usize>,
    pub placement: Placement,
    pub status: Status,
    /// The buffers that are zero between runs, and whether they are yet.
    zeroed: Option<Allocation>,
    is_zeroed: AtomicBool,
    pub program: Program,
}

/// The inputs and outputs that a recording points at.
#[derive(PartialEq)]
pub(crate) enum Target {
    Own,
    /// The inputs', then the outputs'. Without a slice, that one is the instance's own.
    Callers(Vec<Option<DeviceSlice>>),
    /// It must be pointed again, since sizes or the instance's memory have changed.
    Unknown,
}

/// Where an instance's memory of each kind starts.
pub(crate) struct Starts {
    pub arena: usize,
    pub ports: usize,
    pub host: usize,
}

impl Replay {
    pub fn new(program: &Program) -> Result<Self> {
        let bytes: Vec<_> = program.plan().buffers.iter().map(|buffer| buffer.bytes).collect();
        let (device, zeroed_bytes) = (program.device(), program.layout().placement.zeroed_bytes);
        Ok(Self {
            recording: None,
            target: Target::Unknown,
            rotation: Rotation::default(),
            sizes: Sizes::default(),
            capacity: bytes.clone(),
            bytes,
            placement: program.layout().placement.clone(),
            status: Status::new(device, program.plan())?,
            zeroed: (zeroed_bytes > 0).then(|| device.allocate(MemoryKind::Device, zeroed_bytes)).transpose()?,
            is_zeroed: false.into(),
            program: program.clone(),
        })
    }

    /// Comes before a run on a stream, and zeroes those buffers if no run has left them so.
    pub fn zero_once(&self, stream: &Stream) -> Result<()> {
        if let Some(zeroed) = self.zeroed.as_ref().filter(|_| !self.is_zeroed.load(Ordering::Relaxed)) {
            // SAFETY: the memory lives as long as the instance, which waits for its runs, and those never overlap.
            unsafe { stream.fill(zeroed.address(), 0, zeroed.bytes()) }?;
            self.is_zeroed.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Notes that a run has not reached its end.
    pub fn abandon(&self) {
        self.is_zeroed.store(false, Ordering::Relaxed);
    }

    /// Takes other sizes, which meet the guards. If a buffer outgrows its room, all are placed again with more.
    pub fn resize(&mut self, sizes: &Sizes) -> Result<()> {
        let buffers = &self.program.plan().buffers;
        let live =
            |buffer: &Buffer| buffer.varying.as_ref().map_or(buffer.bytes, |bytes| sizes.of(bytes).max(0) as usize);
        let bytes: Vec<_> = buffers.iter().map(live).collect();
        if bytes.iter().zip(&self.capacity).any(|(bytes, capacity)| bytes > capacity) {
            // What has grown is likely to grow again.
            let roomy = |((&bytes, &capacity), buffer): ((&usize, &usize), &Buffer)| {
                if bytes > buffer.bytes { bytes.saturating_add(bytes / 2).max(capacity) } else { capacity }
            };
            let capacity: Vec<_> = bytes.iter().zip(&self.capacity).zip(buffers).map(roomy).collect();
            self.placement = self.program.layout().resized(&capacity)?.placement;
            self.capacity = capacity;
        }
        (self.sizes, self.bytes, self.target) = (sizes.clone(), bytes, Target::Unknown);
        Ok(())
    }

    /// With the instance's own inputs and outputs.
    pub fn bindings(&self, starts: &Starts) -> Bindings {
        let address = |(id, buffer): (usize, &Buffer)| match buffer.kind {
            BufferKind::Constant(_) => self.program.0.constants.addresses[id],
            BufferKind::Status => self.status.address(),
            BufferKind::Findings => self.status.findings_address(),
            BufferKind::Zeroed => self.zeroed.as_ref().map_or(0, Allocation::address) + self.placement.offsets[id],
            BufferKind::Input | BufferKind::Output => starts.ports + self.placement.offsets[id],
            BufferKind::Scratch => starts.arena + self.placement.offsets[id],
            BufferKind::Host => starts.host + self.placement.offsets[id],
        };
        let addresses = self.program.plan().buffers.iter().enumerate().map(address).collect();
        Bindings { addresses, bytes: self.bytes.clone(), sizes: self.sizes.clone() }
    }

    /// Captures the graph, or changes it.
    pub fn point_at(&mut self, target: Target, bindings: Bindings) -> Result<()> {
        self.target = Target::Unknown;
        self.rotation.turn_to(if let Target::Callers(slices) = &target { slices } else { &[] }, &mut self.recording);
        match &mut self.recording {
            Some(recording) => recording.point_at(&self.program, bindings)?,
            None => self.recording = Some(Recording::capture(&self.program, bindings)?),
        }
        self.target = target;
        Ok(())
    }

    /// Where a port lies among the instance's own.
    pub fn slot(&self, port: &Port) -> Slot {
        Slot { offset: self.placement.offsets[port.buffer.0], bytes: self.bytes[port.buffer.0] }
    }
}
