//! The memory and the graphs of one run at a time.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ketch_device::{Allocation, Event, MemoryKind, Stream};
use ketch_ir::{Sizes, Tensor, TensorType};

use super::bounce::{BounceBuffer, reserve_on_host};
use super::budget::Budgeted;
use super::launch::Bindings;
use super::replay::{Replay, Starts, Target};
use super::status::first_cause;
use super::{DeviceSlice, Place, Program, binding};
use crate::plan::Port;
use crate::{Error, Result};

/// Runs programs that were made with the same options, one run at a time, all in one arena.
///
/// Its memory grows to fit the largest, and a steady run allocates nothing on the device.
pub struct Instance {
    pub(crate) current: Replay,
    /// The other programs that it has run, the latest last.
    parked: Vec<Replay>,
    pub(crate) stream: Stream,
    arena: Option<Budgeted>,
    /// For host steps.
    host: Option<Allocation>,
    bounce: BounceBuffer,
    /// Whether the device may still be reading `bounce`.
    uploading: bool,
    /// The end of the last run on a caller's stream, and whether nothing has waited for that since.
    lent: Event,
    is_lent: bool,
}

impl Program {
    /// Allocates the memory of one run at a time, and captures its graph.
    pub fn instance(&self) -> Result<Instance> {
        let mut instance = Instance::new(self)?;
        instance.prepare().map(|()| instance)
    }
}

impl Instance {
    /// Allocates memory only as runs need it.
    pub fn new(program: &Program) -> Result<Self> {
        let (device, waiting) = (program.device(), program.0.waiting);
        Ok(Self {
            current: Replay::new(program)?,
            parked: Vec::new(),
            stream: device.stream()?,
            arena: None,
            host: None,
            bounce: BounceBuffer::new(device, waiting),
            uploading: false,
            lent: device.awaited_event(waiting)?,
            is_lent: false,
        })
    }

    /// What it runs.
    pub fn program(&self) -> &Program {
        &self.current.program
    }

    /// Makes later calls run this program, at sizes that meet its graph's guards.
    pub fn switch_to(&mut self, program: &Program, sizes: &Sizes) -> Result<()> {
        let is_wanted = |replay: &Replay| Arc::ptr_eq(&replay.program.0, &program.0);
        if !is_wanted(&self.current) {
            let parked = self.parked.iter().position(is_wanted).map(|position| self.parked.remove(position));
            let is_new = parked.is_none();
            let replay = parked.map_or_else(|| Replay::new(program), Ok)?;
            self.parked.push(std::mem::replace(&mut self.current, replay));
            let is_retired = |replay: &Replay| replay.program.0.is_retired.load(Ordering::Relaxed);
            if is_new && self.parked.iter().any(is_retired) {
                self.wait()?;
                self.parked.retain(|replay| !is_retired(replay));
            }
        }
        if self.current.sizes == *sizes { Ok(()) } else { self.current.resize(sizes) }
    }

    /// The device memory that it and its programs' constants take.
    pub fn device_bytes(&self) -> usize {
        self.bytes_in(MemoryKind::Device)
    }

    /// What would have been device memory, and lies on the host.
    pub fn spilled_bytes(&self) -> usize {
        self.bytes_in(MemoryKind::Mapped)
    }

    fn replays(&self) -> impl Iterator<Item = &Replay> {
        self.parked.iter().chain([&self.current])
    }

    fn bytes_in(&self, kind: MemoryKind) -> usize {
        let constants = self.replays().flat_map(|replay| &replay.program.0.constants.allocations).map(|held| &**held);
        let mut allocations: Vec<_> = constants.chain(&self.arena).collect();
        allocations.sort_by_key(|allocation| allocation.address());
        allocations.dedup_by_key(|allocation| allocation.address());
        allocations.iter().map(|allocation| allocation.bytes_in(kind)).sum::<usize>() + self.bounce.bytes_in(kind)
    }

    /// Grows the memory to fit the program. Without `ports`, its own inputs and outputs may be anywhere.
    fn reserve(&mut self, ports: bool) -> Result<Starts> {
        let placement = &self.current.placement;
        let (arena, port_bytes, host) = (placement.arena_bytes, placement.port_bytes, placement.host_bytes);
        let fits = |memory: Option<&Allocation>, bytes| memory.is_some_and(|memory| memory.bytes() >= bytes);
        let has_room = fits(self.arena.as_ref().map(|arena| &arena.memory), arena)
            && (host == 0 || fits(self.host.as_ref(), host))
            && (!ports || self.bounce.start(port_bytes).is_some());
        if !has_room {
            self.wait()?;
            self.parked.iter_mut().chain([&mut self.current]).for_each(|replay| replay.target = Target::Unknown);
        }
        let (device, budget) = (self.current.program.device(), &self.current.program.0.budget);
        Ok(Starts {
            arena: budget.reserve(device, "the arena", &mut self.arena, arena)?,
            ports: if ports { self.bounce.reserve(budget, port_bytes)? } else { 0 },
            host: if host > 0 { reserve_on_host(device, MemoryKind::Pinned, &mut self.host, host)? } else { 0 },
        })
    }

    /// With its own inputs and outputs.
    pub(crate) fn bindings(&mut self) -> Result<Bindings> {
        self.reserve(true).map(|starts| self.current.bindings(&starts))
    }

    /// Does all that a run from and to the host would otherwise do first.
    pub fn prepare(&mut self) -> Result<()> {
        if self.current.target != Target::Own {
            let bindings = self.bindings()?;
            self.bounce.route()?;
            self.current.point_at(Target::Own, bindings)?;
        }
        Ok(())
    }

    /// Runs from host tensors to host tensors, in the plan's order, and waits once.
    pub fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.upload(inputs)?;
        self.enqueue()?;
        self.download()
    }

    /// Starts copying inputs to the device, where they stay for any number of launches.
    pub fn upload(&mut self, inputs: &[Tensor]) -> Result<()> {
        self.program().device().check_process()?;
        check_inputs(&self.program().plan().inputs, &self.current.sizes, inputs)?;
        if self.uploading || self.is_lent {
            self.wait()?;
        }
        self.prepare()?;
        let (replay, program) = (&self.current, self.program());
        let used = program.plan().inputs.iter().zip(inputs).filter(|(port, _)| program.touches(port));
        let used: Vec<_> = used.map(|(port, tensor)| (replay.slot(port), tensor)).collect();
        self.uploading = true;
        // SAFETY: the tensors fit their ports, and nothing is uploaded again before a wait.
        unsafe { self.bounce.upload(&self.stream, &used) }
    }

    /// Runs on the inputs last uploaded and waits, leaving the outputs on the device.
    pub fn launch(&mut self) -> Result<()> {
        self.enqueue()?;
        self.wait()
    }

    fn enqueue(&mut self) -> Result<()> {
        self.reclaim()?;
        self.prepare()?;
        // SAFETY: the graph touches only this instance's memory and its program's, and dropping waits for it.
        unsafe { self.replay(&self.stream) }
    }

    /// # Safety
    /// All that the graph points at stays allocated until the run has ended, and nothing races with it.
    unsafe fn replay(&self, stream: &Stream) -> Result<()> {
        let recording =
            self.current.recording.as_ref().ok_or_else(|| Error::Plan("nothing was captured".to_owned()))?;
        self.current.zero_once(stream)?;
        // SAFETY: the caller's promise.
        unsafe { recording.replay(self.program(), stream, &|| self.take_fault()) }
            .inspect_err(|_| self.current.abandon())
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
        check_count("inputs", &self.program().plan().inputs, inputs.len())?;
        check_count("outputs", &self.program().plan().outputs, outputs.len())?;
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
        let own = self.point_at_places(places)?;
        if self.uploading {
            self.wait()?;
        } else if self.is_lent {
            stream.wait(&self.lent)?;
        }
        // SAFETY: the buffers fit the plan and the caller keeps them alive. Dropping waits before it frees the rest.
        let enqueued = unsafe { self.replay_between_copies(stream, places, own) };
        self.is_lent = true;
        stream.record(&self.lent)?;
        enqueued
    }

    /// Points the graph at a place for each input and then each output, and gives the start of its own.
    pub(crate) fn point_at_places(&mut self, places: &[Place]) -> Result<usize> {
        let program = self.program().clone();
        let ports = || program.plan().inputs.iter().chain(&program.plan().outputs);
        if places.len() != ports().count() {
            return Err(Error::Mismatch(format!("{} inputs and outputs need a place each", ports().count())));
        }
        let slice = |place: &Place| if let Place::InPlace(slice) = *place { Some(slice) } else { None };
        let slices: Vec<_> = places.iter().map(slice).collect();
        let starts = self.reserve(slices.contains(&None))?;
        if !matches!(&self.current.target, Target::Callers(current) if *current == slices) {
            binding::check(&self.current, &slices)?;
            let mut bindings = self.current.bindings(&starts);
            for (port, slice) in ports().zip(&slices).filter_map(|(port, slice)| Some((port, (*slice)?))) {
                bindings.addresses[port.buffer.0] = slice.address;
            }
            self.current.point_at(Target::Callers(slices), bindings)?;
        }
        Ok(starts.ports)
    }

    /// # Safety
    /// As [`Self::enqueue_at`], with the graph pointing at these places and its own starting at `own`.
    pub(crate) unsafe fn replay_between_copies(&self, stream: &Stream, places: &[Place], own: usize) -> Result<()> {
        let plan = self.program().plan();
        let (inputs, outputs) = places.split_at(plan.inputs.len());
        for (port, place) in plan.inputs.iter().zip(inputs).filter(|(port, _)| self.program().touches(port)) {
            if let (Place::Copied(address), slot) = (*place, self.current.slot(port)) {
                // SAFETY: the caller's promise.
                unsafe { stream.copy(own + slot.offset, address, slot.bytes) }?;
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.replay(stream) }?;
        for (port, place) in plan.outputs.iter().zip(outputs) {
            if let (Place::Copied(address), slot) = (*place, self.current.slot(port)) {
                // SAFETY: the caller's promise.
                unsafe { stream.copy(address, own + slot.offset, slot.bytes) }?;
            }
        }
        Ok(())
    }

    /// Waits for any run on a caller's stream, so that the arena is free.
    pub fn reclaim(&mut self) -> Result<()> {
        if self.is_lent { self.wait() } else { Ok(()) }
    }

    /// The types of the outputs, at the present sizes.
    pub fn output_types(&self) -> impl Iterator<Item = TensorType> {
        self.program().plan().outputs.iter().map(|port| self.current.sizes.fix(&port.ty))
    }

    /// Copies the outputs of the last launch to the host.
    pub fn download(&mut self) -> Result<Vec<Tensor>> {
        self.reclaim()?;
        self.reserve(true)?;
        let slots = self.program().plan().outputs.iter().map(|port| self.current.slot(port));
        let ports: Vec<_> = slots.zip(self.output_types()).collect();
        // SAFETY: this stream has all the work on the ports, and is waited for even after a failure.
        let outputs = unsafe { self.bounce.download(&self.stream, &ports) };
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
            if self.is_lent { self.lent.synchronize() } else { self.stream.synchronize(self.program().0.waiting) };
        (self.uploading, self.is_lent) = (false, false);
        let fault = self.take_fault();
        waited.map_err(Error::from).and(fault)
    }

    /// The fault of the program that ran first, since any later one may be only its consequence.
    pub(crate) fn take_fault(&self) -> Result<()> {
        self.program().device().check_process()?;
        // Later runs that are queued may be out of range too, and one error speaks for them all.
        if self.is_lent && self.replays().any(|replay| replay.status.has_findings()) {
            self.lent.synchronize()?;
        }
        first_cause(self.replays().map(|replay| replay.status.take(replay.program.plan())))
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // Memory must not be freed under work in flight. A failure here has no one to go to.
        let _ = self.wait();
    }
}

fn check_count(kind: &str, ports: &[Port], given: usize) -> Result<()> {
    if given == ports.len() {
        return Ok(());
    }
    Err(Error::Mismatch(format!("the number of {kind} must be {}, not {given}", ports.len())))
}

fn check_inputs(ports: &[Port], sizes: &Sizes, inputs: &[Tensor]) -> Result<()> {
    check_count("inputs", ports, inputs.len())?;
    for (Port { name, ty, .. }, tensor) in ports.iter().zip(inputs) {
        let ty = sizes.fix(ty);
        if tensor.dtype() != ty.dtype || tensor.shape() != ty.shape.hints() {
            return Err(Error::Mismatch(format!("input {name:?} must be {ty}, not {}", tensor.ty())));
        }
    }
    Ok(())
}
