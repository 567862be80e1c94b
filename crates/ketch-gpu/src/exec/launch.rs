//! Turns a step into work for a stream, once its buffers have addresses.

use ketch_device::{Access, Call, Function, Launch, Span, Stream, TensorMap, TmaMatrix};
use ketch_ir::Sizes;

use super::program::Loaded;
use crate::plan;
use crate::plan::{Argument, BufferKind, Plan, Region, Step, Work};
use crate::{Error, Result};

/// All that a plan leaves open, as it is in one run.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Bindings {
    /// By buffer.
    pub addresses: Vec<usize>,
    /// By buffer.
    pub bytes: Vec<usize>,
    pub sizes: Sizes,
}

/// A step of the device's, with real addresses.
pub(crate) enum Bound<'a> {
    Kernel(BoundKernel<'a>),
    Library(Call<'a>),
    Fill { to: usize, byte: u8, bytes: usize },
    Copy { to: usize, from: usize, bytes: usize },
}

pub(crate) struct BoundKernel<'a> {
    launch: Launch<'a>,
    arguments: Vec<u64>,
    footprint: Vec<Span>,
}

impl<'a> Bound<'a> {
    /// The step is valid.
    pub fn new(plan: &Plan, step: &'a Step, loaded: &'a Loaded, bindings: &Bindings) -> Result<Self> {
        let (addresses, written) = (&bindings.addresses, || step.writes[0].resized(plan, &bindings.bytes).run_bytes);
        let start = |region: &Region| addresses[region.buffer.0].wrapping_add(region.offset);
        Ok(match (&step.work, loaded) {
            (Work::Kernel(launch), Loaded::Kernel(function)) => {
                Self::Kernel(BoundKernel::new(plan, step, launch, function, bindings)?)
            }
            (Work::Library(call), _) => Self::Library(call.bound(addresses)?),
            (&Work::Fill(byte), _) => Self::Fill { to: start(&step.writes[0]), byte, bytes: written() },
            (Work::Copy, _) => Self::Copy { to: start(&step.writes[0]), from: start(&step.reads[0]), bytes: written() },
            _ => return Err(Error::Plan(format!("step {:?} cannot be put on a stream", step.name))),
        })
    }

    /// Launches a kernel in the ordinary way unless `previous` is a kernel too, as a layout would.
    pub fn follow(&mut self, previous: &Step) {
        if let Self::Kernel(kernel) = self {
            kernel.launch.pdl &= previous.launch().is_some();
        }
    }

    /// # Safety
    /// The step's buffers and what was loaded for it stay valid until it has run, and nothing races with it.
    pub unsafe fn enqueue(&self, stream: &Stream) -> ketch_device::Result<()> {
        // SAFETY: the caller's promise, and a valid step keeps to its buffers.
        unsafe {
            match *self {
                Self::Kernel(ref kernel) => stream.launch(&kernel.launch()),
                Self::Library(ref call) => stream.call(call),
                Self::Fill { to, byte, bytes } => stream.fill(to, byte, bytes),
                Self::Copy { to, from, bytes } => stream.copy(to, from, bytes),
            }
        }
    }
}

impl<'a> BoundKernel<'a> {
    fn new(
        plan: &Plan,
        step: &Step,
        launch: &plan::Launch,
        function: &'a Function,
        bindings: &Bindings,
    ) -> Result<Self> {
        let Bindings { addresses, bytes, sizes } = bindings;
        let span = |access, region: &Region| {
            let Region { buffer, offset, run_bytes, stride, runs } = region.resized(plan, bytes);
            Span { access, address: addresses[buffer.0].wrapping_add(offset), run_bytes, stride, runs }
        };
        let mut footprint = Vec::new();
        for region in &step.reads {
            let constant = matches!(plan.buffers[region.buffer.0].kind, BufferKind::Constant(_));
            footprint.push(span(if constant { Access::Constant } else { Access::Read }, region));
        }
        footprint.extend(step.writes.iter().map(|region| span(Access::Write, region)));
        for buffer in launch.arguments.iter().filter_map(Argument::buffer) {
            // These cannot race, so a step need not list them.
            let (address, buffer) = (addresses[buffer.0], &plan.buffers[buffer.0]);
            match buffer.kind {
                BufferKind::Constant(_) => footprint.push(Span::contiguous(Access::Constant, address, buffer.bytes)),
                BufferKind::Status | BufferKind::Findings | BufferKind::Zeroed => {
                    footprint.push(Span::contiguous(Access::Write, address, buffer.bytes));
                }
                _ => {}
            }
        }
        let arguments = words(&launch.arguments, function, bindings)?;
        let launch = Launch {
            function,
            grid: launch.grid.each_ref().map(|size| sizes.of(size).max(0) as usize),
            threads: launch.threads,
            cluster: launch.cluster,
            shared_bytes: launch.shared_bytes,
            pdl: launch.pdl,
            arguments: &[],
            footprint: &[],
            // The footprint starts with the reads.
            streamed: plan.streamed_weight(step),
        };
        Ok(Self { launch, arguments, footprint })
    }

    pub fn launch(&self) -> Launch<'_> {
        Launch { arguments: &self.arguments, footprint: &self.footprint, ..self.launch }
    }
}

/// The arguments as their struct lies in memory.
fn words(
    arguments: &[Argument],
    function: &Function,
    Bindings { addresses, sizes, .. }: &Bindings,
) -> Result<Vec<u64>> {
    let (mut words, mut alignment) = (Vec::new(), 1);
    for argument in arguments {
        match *argument {
            Argument::Size(ref size) => words.push(sizes.of(size) as u64),
            Argument::Pointer { buffer, offset } => words.push(addresses[buffer.0].wrapping_add(offset) as u64),
            Argument::TensorMap(plan::Matrix { buffer, offset, ref rows, row_bytes, stride }, box_rows) => {
                let (address, rows) = (addresses[buffer.0].wrapping_add(offset), sizes.of(rows).max(1) as usize);
                alignment = align_of::<TensorMap>() / size_of::<u64>();
                words.resize(words.len().next_multiple_of(alignment), 0);
                words.extend(function.tensor_map(&TmaMatrix { address, rows, row_bytes, stride, box_rows })?.0);
            }
        }
    }
    words.resize(words.len().next_multiple_of(alignment), 0);
    Ok(words)
}
