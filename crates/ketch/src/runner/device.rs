//! Running segment after segment on a GPU, on one stream. The host waits only for the values that decide something.

use std::cell::RefCell;
use std::sync::Arc;

use ketch_device::{Contents, Placed, Stream, Transfer, Transfers, Waiting};
use ketch_gpu::exec::{Block, DeviceSlice, Pool};
use ketch_ir::{DType, Sizes, Tensor, TensorType};
use ketch_onnx::{Held, Machine, Piece, Site, Surroundings};

use super::Runner;
use crate::backend::Backend;
use crate::error::Lift;
use crate::executable::Executable;
use crate::gpu::transfers;
use crate::segments::reclaim;
use crate::variants::{Chosen, Variants};
use crate::{Error, ErrorKind, Result};

/// How many uploads may be in flight. A loop that reads nothing would otherwise keep them all.
const MOST_UPLOADS: usize = 256;
/// So few runs of bytes are joined by plain copies, which need no kernel and so no compiler.
const MOST_PLAIN_COPIES: usize = 8;

/// The memory that holds tensors between segments, and what moves them. A session keeps it from run to run.
pub(super) struct BetweenSegments {
    pub(super) pool: Pool,
    stream: Stream,
    transfers: Arc<Transfers>,
    waiting: Waiting,
}

/// Where a tensor lies on the device.
pub(crate) enum Resident {
    Pooled(Block),
    /// In a caller's buffer, which is only read.
    Borrowed(usize),
}

impl Resident {
    fn address(&self) -> usize {
        match self {
            Self::Pooled(block) => block.address(),
            Self::Borrowed(address) => *address,
        }
    }
}

pub(crate) struct DeviceMachine<'a> {
    variants: Arc<Variants>,
    runner: RefCell<&'a mut Runner>,
    memory: &'a BetweenSegments,
    stream: &'a Stream,
    /// The tensors that the stream may still be reading.
    uploads: RefCell<Vec<Tensor>>,
}

impl DeviceMachine<'_> {
    /// Does some work on a stream, or else on the session's own, and waits for it whether or not it succeeds.
    pub(crate) fn with<T>(
        runner: &mut Runner,
        stream: Option<&Stream>,
        work: impl FnOnce(&DeviceMachine<'_>) -> Result<T>,
    ) -> Result<T> {
        let variants = runner.variants.clone();
        let Backend::Gpu(gpu) = &variants.backend else { return Err(ErrorKind::Internal.because("there is no GPU")) };
        let memory = match runner.between_segments.take() {
            Some(memory) => memory,
            None => BetweenSegments {
                pool: Pool::new(&gpu.device, &gpu.runtime.budget),
                stream: gpu.device.stream().lift()?,
                transfers: transfers(&gpu.device),
                waiting: gpu.runtime.waiting,
            },
        };
        let (stream, uploads) = (stream.unwrap_or(&memory.stream), RefCell::default());
        let machine = DeviceMachine { variants, runner: RefCell::new(runner), memory: &memory, stream, uploads };
        let outcome = work(&machine);
        // A kernel's fault comes first, since whatever failed after it was working on its garbage.
        let waited = machine.wait();
        drop(machine);
        runner.between_segments = Some(memory);
        waited.and(outcome)
    }

    pub(crate) fn drive(&self, inputs: Vec<Held<Resident>>) -> Result<Vec<Held<Resident>>> {
        reclaim(ketch_onnx::drive(&self.variants.model.onnx, self, inputs))
    }

    fn wait(&self) -> Result<()> {
        let waited = self.stream.synchronize(self.memory.waiting).lift();
        self.uploads.borrow_mut().clear();
        waited.and(self.runner.borrow_mut().wait())
    }

    /// A block that will hold some bytes.
    ///
    /// # Safety
    /// They stay valid until the stream is waited for.
    pub(crate) unsafe fn copy_in(&self, from: usize, bytes: usize) -> Result<Resident> {
        let block = self.memory.pool.take(bytes).lift()?;
        // SAFETY: the caller's promise. The pool outlives the wait that ends every run, and has only this stream.
        unsafe { self.stream.copy(block.address(), from, bytes) }.lift()?;
        Ok(Resident::Pooled(block))
    }

    /// Where a tensor is on the device, once it has been uploaded if need be.
    pub(crate) fn address(&self, tensor: &Held<Resident>) -> Result<usize> {
        let upload = |tensor: &Tensor| {
            if self.uploads.borrow().len() == MOST_UPLOADS {
                self.wait()?;
            }
            self.uploads.borrow_mut().push(tensor.clone());
            // SAFETY: the clone keeps the bytes until the next wait.
            unsafe { self.copy_in(tensor.bytes().as_ptr() as usize, tensor.bytes().len()) }
        };
        reclaim(tensor.on_machine(upload)).map(Resident::address)
    }

    pub(crate) fn download(&self, tensor: &Held<Resident>) -> Result<Tensor> {
        let download = |resident: &Resident| {
            tracing::trace!("waiting to read {}", tensor.ty());
            let mut copy = Tensor::zeros(tensor.dtype, &tensor.shape).lift()?;
            // SAFETY: both sides hold the whole tensor, and outlive the wait.
            let copied =
                unsafe { self.stream.copy(copy.bytes_mut().as_mut_ptr() as usize, resident.address(), tensor.bytes()) };
            self.wait().and(copied.lift())?;
            if tensor.dtype == DType::Bool {
                copy.bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
            }
            Ok(copy)
        };
        reclaim(tensor.on_host(download))
    }

    fn launch(&self, chosen: &Chosen, sizes: &Sizes, inputs: &[Held<Resident>]) -> Result<Vec<Held<Resident>>> {
        let Some(Executable::Gpu(program)) = &chosen.0.executable else { return Ok(Vec::new()) };
        let slice = |tensor: &Held<Resident>, is_used| {
            Ok(DeviceSlice { address: if is_used { self.address(tensor)? } else { 0 }, bytes: tensor.bytes() })
        };
        let allocate = |ty: TensorType| {
            Ok(Held::new(ty.dtype, ty.shape.hints(), Resident::Pooled(self.memory.pool.take(ty.bytes()).lift()?)))
        };
        let plan = program.plan();
        let from = inputs.iter().zip(&plan.inputs).map(|(input, port)| slice(input, program.touches(port)));
        let from = from.collect::<Result<Vec<_>>>()?;
        let outputs = plan.outputs.iter().map(|port| allocate(sizes.fix(&port.ty))).collect::<Result<Vec<_>>>()?;
        let to = outputs.iter().map(|output| slice(output, true)).collect::<Result<Vec<_>>>()?;
        let runner = &mut *self.runner.borrow_mut();
        runner.launched += program.kernels();
        // SAFETY: the blocks stay in the pool until the run is waited for, and all their work is on this stream.
        unsafe { runner.gpu(program, sizes)?.enqueue_on(self.stream, &from, &to) }.lift()?;
        Ok(outputs)
    }

    fn join(&self, pieces: &[Piece<'_, Resident>], rows: usize) -> Result<Resident> {
        let row: usize = pieces.iter().map(|piece| piece.run.len()).sum();
        let (block, to_strides, mut start) = (self.memory.pool.take(rows * row).lift()?, [row as isize, 1], 0);
        let mut parts = Vec::new();
        for Piece { from, run } in pieces {
            let source = (self.address(from)? + run.start, [(from.bytes() / rows) as isize, 1]);
            parts.push(([rows, run.len()], block.address() + start, source));
            start += run.len();
        }
        if rows * parts.len() <= MOST_PLAIN_COPIES {
            for &([_, bytes], to, (from, [pitch, _])) in &parts {
                // SAFETY: as below.
                let copy = |at: usize| unsafe { self.stream.copy(to + at * row, from + at * pitch as usize, bytes) };
                (0..rows).try_for_each(copy).lift()?;
            }
            return Ok(Resident::Pooled(block));
        }
        let transfers: Vec<_> = (parts.iter())
            .map(|(shape, to, (from, strides))| Transfer {
                shape,
                element_bytes: 1,
                to: Placed { address: *to, strides: &to_strides },
                from: Contents::Tensor(Placed { address: *from, strides }),
            })
            .collect();
        // SAFETY: each run lies within its tensor's rows, and the new block is none of those. As in `launch`.
        unsafe { self.memory.transfers.enqueue(self.stream, &transfers) }.lift()?;
        Ok(Resident::Pooled(block))
    }
}

impl Machine for DeviceMachine<'_> {
    type Error = Error;
    type Storage = Resident;
    type Compiled = Chosen;

    fn find(&self, site: &Site, surroundings: &dyn Surroundings<Error>) -> Result<(Chosen, Sizes)> {
        self.runner.borrow_mut().go_on()?;
        let may_compile = self.runner.borrow().may_compile;
        self.variants.find(site, surroundings, may_compile)
    }

    fn run(&self, chosen: &Chosen, sizes: &Sizes, inputs: &[Held<Resident>]) -> Result<Vec<Held<Resident>>> {
        self.launch(chosen, sizes, inputs)
    }

    fn read(&self, tensor: &Held<Resident>) -> Result<Tensor> {
        self.download(tensor)
    }

    fn assemble(&self, pieces: &[Piece<'_, Resident>], rows: usize) -> Result<Resident> {
        self.join(pieces, rows)
    }

    fn random_state(&self) -> [u64; 2] {
        self.runner.borrow_mut().draw()
    }
}
