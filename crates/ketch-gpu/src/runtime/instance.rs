//! The memory and the graph of one run at a time.

use std::sync::atomic::{AtomicU32, Ordering};

use ketch_device::{Event, Memory, MemoryKind, Stream};
use ketch_ir::Tensor;

use super::program::Allocation;
use super::recording::Recording;
use super::{DeviceSlice, Error, Program, Result, binding};
use crate::plan::{BufferKind, Plan, Port};

/// Inputs are staged in pieces of this size, so that the host copies one while the device fetches the last.
const STAGING_PIECE: usize = 512 << 10;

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
    /// Laid out as `ports` is, with the host buffers after that.
    staging: Memory,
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
        let staging = device.allocate(MemoryKind::Pinned, placement.port_bytes.saturating_add(placement.host_bytes))?;
        let status = device.allocate(MemoryKind::Mapped, size_of::<u32>())?;
        let start = |kind: &BufferKind| match kind {
            BufferKind::Input | BufferKind::Output => ports.memory.address(),
            BufferKind::Constant(_) => shared.constants.memory.address(),
            BufferKind::Scratch => arena.memory.address(),
            BufferKind::Host => staging.address() + placement.port_bytes,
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
            lent: device.event()?,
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
        let (staged, on_device) = (self.staging.address(), self.ports.memory.address());
        let (layout, staging) = (self.program.layout(), self.staging.host_mut().unwrap_or_default());
        for ((port, tensor), _) in layout.plan.inputs.iter().zip(inputs).zip(&self.used).filter(|(_, used)| **used) {
            let offsets = (layout.placement.offsets[port.buffer.0]..).step_by(STAGING_PIECE);
            for (piece, offset) in tensor.bytes().chunks(STAGING_PIECE).zip(offsets) {
                staging[offset..][..piece.len()].copy_from_slice(piece);
                // SAFETY: the tensor fits its buffer, and staging is not touched again before a wait.
                unsafe { self.stream.copy(on_device + offset, staged + offset, piece.len()) }?;
            }
        }
        Ok(())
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
        self.take_fault()?;
        let plan = self.program.plan();
        check_count("inputs", &plan.inputs, inputs.len())?;
        check_count("outputs", &plan.outputs, outputs.len())?;
        if !matches!(&self.target, Target::Callers(slices) if slices.iter().eq(inputs.iter().chain(outputs))) {
            let slices = [inputs, outputs].concat();
            binding::check(&self.program, &slices)?;
            let mut addresses = self.addresses.clone();
            for (port, slice) in plan.inputs.iter().chain(&plan.outputs).zip(&slices) {
                addresses[port.buffer.0] = slice.address;
            }
            self.retarget(Target::Callers(slices), addresses)?;
        }
        if self.is_lent {
            stream.wait(&self.lent)?;
        }
        // SAFETY: the buffers fit the plan and the caller keeps them alive. Dropping waits before it frees the rest.
        let enqueued = unsafe { self.recording.replay(&self.program, stream, &|| self.take_fault()) };
        self.is_lent = true;
        stream.record(&self.lent)?;
        enqueued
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
        let program = self.program.clone();
        let offset = |port: &Port| program.layout().placement.offsets[port.buffer.0];
        let (staged, on_device) = (self.staging.address(), self.ports.memory.address());
        for port in &program.plan().outputs {
            // SAFETY: the output fits its buffer, and staging is read only after the wait.
            unsafe { self.stream.copy(staged + offset(port), on_device + offset(port), port.ty.bytes()) }?;
        }
        self.wait()?;
        let staging = self.staging.host().unwrap_or_default();
        let tensor = |port: &Port| {
            Ok(Tensor::from_bytes(port.ty.dtype, &port.ty.shape.hints(), &staging[offset(port)..][..port.ty.bytes()])?)
        };
        program.plan().outputs.iter().map(tensor).collect()
    }

    /// Waits for everything enqueued, and reports any fault since the last wait.
    pub fn wait(&mut self) -> Result<()> {
        if self.is_lent {
            self.stream.wait(&self.lent)?;
        }
        let waited = self.stream.synchronize(self.program.0.waiting);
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
