//! The memory and the graph of one run at a time.

use std::sync::atomic::{AtomicU32, Ordering};

use ketch_device::{Event, Memory, MemoryKind, Stream};
use ketch_ir::Tensor;

use super::program::Allocation;
use super::recording::Recording;
use super::staging::Staging;
use super::{DeviceSlice, Error, Place, Program, Result, binding};
use crate::plan::{BufferKind, Plan, Port};

/// Runs a [`Program`], one run at a time. A steady run allocates nothing on the device.
pub struct Instance {
    recording: Recording,
    target: Target,
    pub(super) stream: Stream,
    /// By buffer, with its own inputs and outputs.
    pub(super) addresses: Vec<usize>,
    /// By input: whether any step reads it.
    used: Vec<bool>,
    arena: Allocation,
    ports: Allocation,
    staging: Staging,
    /// On the host, so that checking it costs nothing.
    status: Memory,
    /// Whether the device may still be reading `staging`.
    uploading: bool,
    /// The end of the last run on a caller's stream, and whether nothing has waited for that since.
    lent: Event,
    is_lent: bool,
    pub(super) program: Program,
}

/// The inputs and outputs that the graph points at.
#[derive(PartialEq)]
enum Target {
    Own,
    /// The inputs', then the outputs'.
    Callers(Vec<DeviceSlice>),
    Unknown,
}

impl Instance {
    pub(super) fn new(program: Program) -> Result<Self> {
        let shared = &*program.0;
        let (device, plan, placement) = (&shared.device, &shared.layout.plan, &shared.layout.placement);
        let arena = shared.budget.allocate(device, "the arena", placement.arena_bytes)?;
        let ports = shared.budget.allocate(device, "inputs and outputs", placement.port_bytes)?;
        let staging = Staging::new(&program, ports.memory.address())?;
        let status = device.allocate(MemoryKind::Mapped, size_of::<u32>())?;
        let start = |kind: &BufferKind| match kind {
            BufferKind::Input | BufferKind::Output => ports.memory.address(),
            BufferKind::Constant(_) => shared.constants.memory.address(),
            BufferKind::Scratch => arena.memory.address(),
            BufferKind::Host => staging.host_buffers(),
            BufferKind::Status => status.address(),
        };
        let addresses: Vec<_> =
            plan.buffers.iter().zip(&placement.offsets).map(|(buffer, offset)| start(&buffer.kind) + offset).collect();
        let stream = device.stream()?;
        let instance = Self {
            recording: Recording::capture(&program, &addresses)?,
            target: Target::Own,
            stream,
            addresses,
            used: used_inputs(plan),
            arena,
            ports,
            staging,
            status,
            uploading: false,
            lent: device.awaited_event(shared.waiting)?,
            is_lent: false,
            program,
        };
        instance.status().store(0, Ordering::Relaxed);
        Ok(instance)
    }

    /// What it runs.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The device memory that it and its program's constants take.
    pub fn device_bytes(&self) -> usize {
        self.bytes_in(MemoryKind::Device)
    }

    /// What would have been device memory, and lies on the host.
    pub fn spilled_bytes(&self) -> usize {
        self.bytes_in(MemoryKind::Mapped)
    }

    fn bytes_in(&self, kind: MemoryKind) -> usize {
        [&self.arena, &self.ports, &self.program.0.constants].iter().map(|memory| memory.bytes_in(kind)).sum()
    }

    /// Runs from host tensors to host tensors, in the plan's order, and waits once.
    pub fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.upload(inputs)?;
        self.enqueue()?;
        self.download()
    }

    /// Starts copying inputs to the device, where they stay for any number of launches.
    pub fn upload(&mut self, inputs: &[Tensor]) -> Result<()> {
        check_inputs(&self.program.plan().inputs, inputs)?;
        if self.uploading || self.is_lent {
            self.wait()?;
        }
        self.uploading = true;
        // SAFETY: the tensors fit their ports, and nothing is staged again before a wait.
        unsafe { self.staging.upload(&self.stream, inputs, &self.used) }
    }

    /// Runs on the inputs last uploaded and waits, leaving the outputs on the device.
    pub fn launch(&mut self) -> Result<()> {
        self.enqueue()?;
        self.wait()
    }

    fn enqueue(&mut self) -> Result<()> {
        self.reclaim()?;
        if self.target != Target::Own {
            self.retarget(Target::Own, self.addresses.clone())?;
        }
        // SAFETY: the graph touches only this instance's memory and its program's, and dropping waits for it.
        unsafe { self.recording.replay(&self.program, &self.stream, &|| self.take_fault()) }
    }

    /// Enqueues a run on the caller's stream and buffers, with no copy, and no waiting but for host steps.
    ///
    /// An output may share memory with an input wherever the plan has read the one before it writes the other. Runs
    /// of one instance never overlap, whatever their streams. A fault is reported by [`Self::wait`], or else by the
    /// first call after that run has ended.
    ///
    /// # Safety
    /// The buffers stay allocated until the run has ended, and no work that is not ordered against it races with it.
    pub unsafe fn enqueue_on(
        &mut self,
        stream: &Stream,
        inputs: &[DeviceSlice],
        outputs: &[DeviceSlice],
    ) -> Result<()> {
        check_count("inputs", &self.program.plan().inputs, inputs.len())?;
        check_count("outputs", &self.program.plan().outputs, outputs.len())?;
        let places: Vec<_> = inputs.iter().chain(outputs).copied().map(Place::InPlace).collect();
        // SAFETY: the caller's promise.
        unsafe { self.enqueue_at(stream, &places) }
    }

    /// As [`Self::enqueue_on`], with a place for each input and then each output.
    ///
    /// # Safety
    /// As [`Self::enqueue_on`]. Memory that is copied holds its whole tensor.
    pub unsafe fn enqueue_at(&mut self, stream: &Stream, places: &[Place]) -> Result<()> {
        self.take_fault()?;
        let program = self.program.clone();
        let plan = program.plan();
        let ports = || plan.inputs.iter().chain(&plan.outputs);
        if places.len() != ports().count() {
            return Err(Error::Mismatch(format!("{} inputs and outputs need a place each", ports().count())));
        }
        let slice = |(port, place): (&Port, &Place)| match *place {
            Place::InPlace(slice) => slice,
            _ => DeviceSlice { address: self.addresses[port.buffer.0], bytes: plan.buffers[port.buffer.0].bytes },
        };
        let slices: Vec<_> = ports().zip(places).map(slice).collect();
        if !matches!(&self.target, Target::Callers(current) if *current == slices) {
            binding::check(&program, &slices)?;
            let mut addresses = self.addresses.clone();
            ports().zip(&slices).for_each(|(port, slice)| addresses[port.buffer.0] = slice.address);
            self.retarget(Target::Callers(slices), addresses)?;
        }
        if self.uploading {
            self.wait()?;
        } else if self.is_lent {
            stream.wait(&self.lent)?;
        }
        // SAFETY: the buffers fit the plan and the caller keeps them alive. Dropping waits before it frees the rest.
        let enqueued = unsafe { self.replay_between_copies(stream, places) };
        self.is_lent = true;
        stream.record(&self.lent)?;
        enqueued
    }

    /// # Safety
    /// As [`Self::enqueue_at`], with the graph pointing at these places.
    unsafe fn replay_between_copies(&self, stream: &Stream, places: &[Place]) -> Result<()> {
        let plan = self.program.plan();
        let (inputs, outputs) = places.split_at(plan.inputs.len());
        for ((port, place), used) in plan.inputs.iter().zip(inputs).zip(&self.used) {
            if let (Place::Copied(address), true) = (*place, used) {
                // SAFETY: the caller's promise.
                unsafe { stream.copy(self.addresses[port.buffer.0], address, port.ty.bytes()) }?;
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.recording.replay(&self.program, stream, &|| self.take_fault()) }?;
        for (port, place) in plan.outputs.iter().zip(outputs) {
            if let Place::Copied(address) = *place {
                // SAFETY: the caller's promise.
                unsafe { stream.copy(address, self.addresses[port.buffer.0], port.ty.bytes()) }?;
            }
        }
        Ok(())
    }

    fn retarget(&mut self, target: Target, addresses: Vec<usize>) -> Result<()> {
        self.target = Target::Unknown;
        self.recording.point_at(&self.program, addresses)?;
        self.target = target;
        Ok(())
    }

    /// Waits for any run on a caller's stream, so that the arena is free.
    pub(super) fn reclaim(&mut self) -> Result<()> {
        if self.is_lent { self.wait() } else { Ok(()) }
    }

    /// Copies the outputs of the last launch to the host.
    pub fn download(&mut self) -> Result<Vec<Tensor>> {
        self.reclaim()?;
        // SAFETY: this stream has all the work on the ports, and is waited for even after a failure.
        let outputs = unsafe { self.staging.download(&self.stream) };
        if outputs.is_err() {
            self.wait()?;
        }
        self.uploading = false;
        self.take_fault().and(outputs)
    }

    /// Waits for everything enqueued, and reports any fault since the last wait.
    pub fn wait(&mut self) -> Result<()> {
        // The instance's own stream is idle when a run on a caller's begins.
        let waited =
            if self.is_lent { self.lent.synchronize() } else { self.stream.synchronize(self.program.0.waiting) };
        (self.uploading, self.is_lent) = (false, false);
        let fault = self.take_fault();
        waited.map_err(Error::from).and(fault)
    }

    fn take_fault(&self) -> Result<()> {
        // A run may be in flight, so the word is cleared only once it is known to hold a fault.
        let status = self.status().load(Ordering::Relaxed) as usize;
        let Some(fault) = status.checked_sub(1) else { return Ok(()) };
        self.status().store(0, Ordering::Relaxed);
        Err(match self.program.plan().faults.get(fault) {
            Some(message) => Error::Fault(message.clone()),
            None => Error::Plan(format!("a kernel reported fault {fault}, which the plan does not have")),
        })
    }

    pub(super) fn status(&self) -> &AtomicU32 {
        // SAFETY: the word is aligned host memory that lives as long as `self`.
        unsafe { AtomicU32::from_ptr(self.status.address() as *mut u32) }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // Memory must not be freed under work in flight. A failure here has no one to go to.
        let _ = self.wait();
    }
}

fn used_inputs(plan: &Plan) -> Vec<bool> {
    let mut read = vec![false; plan.buffers.len()];
    plan.steps.iter().flat_map(|step| &step.reads).for_each(|region| read[region.buffer.0] = true);
    plan.inputs.iter().map(|port| read[port.buffer.0]).collect()
}

fn check_count(kind: &str, ports: &[Port], given: usize) -> Result<()> {
    if given == ports.len() {
        return Ok(());
    }
    Err(Error::Mismatch(format!("the number of {kind} must be {}, not {given}", ports.len())))
}

fn check_inputs(ports: &[Port], inputs: &[Tensor]) -> Result<()> {
    check_count("inputs", ports, inputs.len())?;
    for (Port { name, ty, .. }, tensor) in ports.iter().zip(inputs) {
        if tensor.dtype() != ty.dtype || tensor.shape() != ty.shape.hints() {
            return Err(Error::Mismatch(format!("input {name:?} must be {ty}, not {}", tensor.ty())));
        }
    }
    Ok(())
}
