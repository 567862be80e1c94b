//! Moves tensors between ordinary host memory and an instance's inputs and outputs, through pinned memory.
//!
//! The bus is several times as quick as one core's copying. So tensors go in pieces, which several threads copy while
//! the bus carries others, and an output reuses the memory of an earlier one that the caller has dropped: fresh pages
//! cost more than the copy into them.

use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};
use std::{ptr, thread};

use ketch_device::{Event, Memory, MemoryKind, Stream};
use ketch_ir::{DType, Tensor};
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::{Program, Result};
use crate::plan::Port;

/// The least and most bytes in a piece. A smaller one costs more to hand to the driver than to copy.
const PIECE: (usize, usize) = (256 << 10, 1 << 20);
/// A tensor is cut into this many pieces, if their size allows.
const PIECES: usize = 16;
/// More threads than this gain nothing on the bus.
const THREADS: usize = 8;
/// Earlier outputs that are kept for reuse. A caller often holds one run's outputs during the next.
const SPARES: usize = 3;

/// Apart from the global pool, in which a copy could wait behind a kernel that is compiling.
static COPIERS: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let others = thread::available_parallelism().ok()?.get().min(THREADS) - 1;
    let pool = ThreadPoolBuilder::new().num_threads(others).thread_name(|index| format!("ketch-copy-{index}"));
    (others > 0).then(|| pool.build().ok())?
});

pub(super) struct Staging {
    program: Program,
    /// Laid out as the inputs and outputs are, with the host buffers after that.
    memory: Memory,
    /// Where those start on the device.
    on_device: usize,
    /// For each piece of the outputs, its arrival on the host. Empty if they are too small to be worth overlapping.
    arrivals: Vec<Event>,
    /// By output, the latest last.
    spares: Vec<Vec<Tensor>>,
}

fn piece_bytes(port: &Port) -> usize {
    (port.ty.bytes() / PIECES).next_power_of_two().clamp(PIECE.0, PIECE.1)
}

/// Where each piece of a port starts among the inputs and outputs, and its size.
fn pieces(program: &Program, port: &Port) -> impl Iterator<Item = (usize, usize)> {
    let (start, bytes, piece) = (program.layout().placement.offsets[port.buffer.0], port.ty.bytes(), piece_bytes(port));
    (0..bytes).step_by(piece).map(move |offset| (start + offset, piece.min(bytes - offset)))
}

impl Staging {
    pub fn new(program: &Program, on_device: usize) -> Result<Self> {
        let (device, outputs) = (program.device(), &program.plan().outputs);
        let placement = &program.layout().placement;
        let memory = device.allocate(MemoryKind::Pinned, placement.port_bytes.saturating_add(placement.host_bytes))?;
        let mut arrivals = Vec::new();
        if outputs.iter().map(|port| port.ty.bytes()).sum::<usize>() > PIECE.0 {
            // The first ends the run. The others follow within microseconds, which is too soon to sleep.
            arrivals.push(device.awaited_event(program.0.waiting)?);
            for _ in outputs.iter().flat_map(|port| pieces(program, port)).skip(1) {
                arrivals.push(device.event()?);
            }
        }
        Ok(Self { program: program.clone(), memory, on_device, arrivals, spares: vec![Vec::new(); outputs.len()] })
    }

    /// Where the buffers of host steps start.
    pub fn host_buffers(&self) -> usize {
        self.memory.address() + self.program.layout().placement.port_bytes
    }

    /// Starts copying the inputs that are `used`.
    ///
    /// # Safety
    /// The tensors have their ports' types. No earlier copy is in flight, and the stream is waited for before a drop.
    pub unsafe fn upload(&mut self, stream: &Stream, inputs: &[Tensor], used: &[bool]) -> Result<()> {
        let (mut work, mut bytes) = (Vec::new(), 0);
        for ((port, tensor), _) in self.program.plan().inputs.iter().zip(inputs).zip(used).filter(|(_, used)| **used) {
            work.extend(pieces(&self.program, port).zip(tensor.bytes().chunks(piece_bytes(port))));
            bytes += port.ty.bytes();
        }
        let (staged, on_device) = (self.memory.address(), self.on_device);
        // SAFETY: each piece has a part of staging to itself, which the device reads only once it is written.
        share(work, bytes, &|((offset, bytes), piece)| unsafe {
            ptr::copy_nonoverlapping(piece.as_ptr(), (staged + offset) as *mut u8, bytes);
            Ok(stream.copy(on_device + offset, staged + offset, bytes)?)
        })
    }

    /// Waits for the stream, and gives the outputs.
    ///
    /// # Safety
    /// No other stream has work on the outputs, and after a failure this one is waited for before a drop.
    pub unsafe fn download(&mut self, stream: &Stream) -> Result<Vec<Tensor>> {
        let (program, staged) = (&self.program, self.memory.address());
        let ports = &program.plan().outputs;
        let all_pieces = || ports.iter().flat_map(|port| pieces(program, port)).enumerate();
        for (position, (offset, bytes)) in all_pieces() {
            // SAFETY: the piece lies in both memories, and is read only once it has arrived.
            unsafe { stream.copy(staged + offset, self.on_device + offset, bytes) }?;
            self.arrivals.get(position).map_or(Ok(()), |arrival| stream.record(arrival))?;
        }
        let outputs = ports.iter().zip(&mut self.spares).map(|(port, spares)| unshared(port, spares));
        let mut outputs = outputs.collect::<Result<Vec<_>>>()?;
        self.arrivals.first().map_or_else(|| stream.synchronize(program.0.waiting), Event::synchronize)?;

        let destinations = ports.iter().zip(&mut outputs).flat_map(|(port, tensor)| {
            tensor.bytes_mut().chunks_mut(piece_bytes(port)).map(|piece| (port.ty.dtype, piece))
        });
        let (work, bytes) = (all_pieces().zip(destinations).collect(), ports.iter().map(|port| port.ty.bytes()).sum());
        share(work, bytes, &|((position, (offset, bytes)), (dtype, piece))| {
            self.arrivals.get(position).map_or(Ok(()), Event::synchronize)?;
            // SAFETY: the piece has arrived, and has the size of its destination.
            unsafe { ptr::copy_nonoverlapping((staged + offset) as *const u8, piece.as_mut_ptr(), bytes) };
            if dtype == DType::Bool {
                piece.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
            }
            Ok(())
        })?;
        for (spares, output) in self.spares.iter_mut().zip(&outputs) {
            spares.drain(..spares.len().saturating_sub(SPARES - 1));
            spares.push(output.clone());
        }
        Ok(outputs)
    }
}

/// A tensor for an output that nothing else holds.
fn unshared(port: &Port, spares: &mut Vec<Tensor>) -> Result<Tensor> {
    match spares.iter().rposition(|spare| !spare.is_shared()) {
        Some(position) => Ok(spares.remove(position)),
        None => Ok(Tensor::zeros(port.ty.dtype, &port.ty.shape.hints())?),
    }
}

/// Hands pieces out in order to this thread and, if there are enough `bytes` in all, to others.
fn share<T: Send>(pieces: Vec<T>, bytes: usize, copy: &(dyn Fn(T) -> Result<()> + Sync)) -> Result<()> {
    let (queue, failure) = (Mutex::new(pieces.into_iter()), OnceLock::new());
    let work = || {
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        if let Err(error) = std::iter::from_fn(next).try_for_each(copy) {
            failure.get_or_init(|| error);
        }
    };
    let others = bytes.saturating_sub(1) / PIECE.0;
    if let Some(pool) = (others > 0).then(|| COPIERS.as_ref()).flatten() {
        pool.in_place_scope(|scope| {
            (0..others.min(pool.current_num_threads())).for_each(|_| scope.spawn(|_| work()));
            work();
        });
    } else {
        work();
    }
    failure.into_inner().map_or(Ok(()), Err)
}
