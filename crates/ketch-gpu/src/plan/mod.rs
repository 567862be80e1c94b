//! A plan: the steps that compute a graph, and the memory that each one touches. It is plain data.

mod call;
pub(crate) mod overlap;
mod streaming;
pub(crate) mod validate;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use ketch_device::{Algorithm, Operands, Routine};
use ketch_ir::{Custom, DType, Dim, Origin, TensorType};

pub use crate::weights::{Packing, Weights};

/// Every buffer starts at a multiple of this many bytes, the caller's too.
pub const BUFFER_ALIGNMENT: usize = 16;

/// Steps in an order in which they could run one after another.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// All the memory that steps name, indexed by [`BufferId`].
    pub buffers: Vec<Buffer>,
    /// The work.
    pub steps: Vec<Step>,
    /// The graph's inputs. One that no step reads need not be copied to the device.
    pub inputs: Vec<Port>,
    /// The graph's outputs, each with a buffer of its own.
    pub outputs: Vec<Port>,
    /// What a kernel means by storing `n + 1` in the status word is entry `n`.
    pub faults: Vec<String>,
    /// Each input and output that may be the very same memory, in which case only what changes is written.
    pub in_place: BTreeSet<[BufferId; 2]>,
    /// Those of them that only append to a cache, which can be done twice.
    pub appends: BTreeSet<[BufferId; 2]>,
    /// The values whose ranges a run checks. [`BufferKind::Findings`] has a byte for each.
    pub watches: Vec<Watch>,
    /// The nodes that keep float32 since float16 cannot hold their weights.
    pub promoted: Vec<Origin>,
    /// Those of the GPU that it is for.
    pub multiprocessors: usize,
    /// Whether a run reads more weights than L2 can keep until the next.
    pub streams_weights: bool,
}

/// A float32 value that is narrowed to float16.
#[derive(Clone, Debug)]
pub struct Watch {
    /// The nodes that must keep float32 if it is out of range.
    pub origins: Vec<Origin>,
    /// No earlier step narrows it.
    pub step: usize,
}

/// A plan, and other ways to do its steps.
#[derive(Clone, Debug)]
pub struct Choices {
    /// With the steps that the cost model expects to be quickest.
    pub plan: Plan,
    /// For each step, others with the same effect on memory, the most promising first.
    pub alternatives: Vec<Vec<Step>>,
    /// For each buffer, the type of its elements.
    pub dtypes: Vec<DType>,
    /// Whether nothing is rounded to 16 bits, so that a step's candidates agree closely.
    pub is_float32: bool,
}

impl Choices {
    /// A step of the plan, and then its alternatives.
    pub fn candidates(&self, step: usize) -> impl Iterator<Item = &Step> {
        [&self.plan.steps[step]].into_iter().chain(&self.alternatives[step])
    }

    /// One of a step's candidates. A position past the last means the plan's own.
    pub fn candidate(&self, step: usize, position: usize) -> &Step {
        self.candidates(step).nth(position).unwrap_or(&self.plan.steps[step])
    }

    /// The plan with the candidate at each of these positions.
    pub fn picked(self, positions: &[usize]) -> Plan {
        let pick = |step: usize| self.candidate(step, positions.get(step).copied().unwrap_or(0)).clone();
        Plan { steps: (0..self.alternatives.len()).map(pick).collect(), ..self.plan }.without_unused_constants()
    }
}

impl Plan {
    /// Empties the constants that only candidates which were not picked would have read.
    fn without_unused_constants(mut self) -> Self {
        let mut used = vec![false; self.buffers.len()];
        for step in &self.steps {
            step.reads.iter().for_each(|region| used[region.buffer.0] = true);
            let arguments = step.launch().into_iter().flat_map(|launch| &launch.arguments);
            arguments.filter_map(Argument::buffer).for_each(|buffer| used[buffer.0] = true);
        }
        for (buffer, used) in self.buffers.iter_mut().zip(used) {
            if !used && matches!(buffer.kind, BufferKind::Constant(_)) {
                *buffer = Buffer::new("unused".to_owned(), 0, BufferKind::Scratch);
            }
        }
        self
    }
}

/// An input or output, stored densely in row-major order.
#[derive(Clone, Debug)]
pub struct Port {
    /// Its name in the model.
    pub name: String,
    /// Its element type and shape.
    pub ty: TensorType,
    /// Where it lies.
    pub buffer: BufferId,
}

/// A position in [`Plan::buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BufferId(pub usize);

/// A range of device memory whose address is not yet known.
#[derive(Clone, Debug)]
pub struct Buffer {
    /// A name for reports.
    pub name: String,
    /// Its size, which may be zero.
    pub bytes: usize,
    /// Its size in any run, if that can differ. Every region of it that a kernel lists is then the whole.
    pub varying: Option<Dim>,
    /// Who provides it.
    pub kind: BufferKind,
    /// Whether it holds no result, but only what one step needs while it runs.
    pub is_workspace: bool,
}

impl Buffer {
    /// A buffer of the size that `bytes` has in each run.
    pub fn new(name: String, bytes: impl Into<Dim>, kind: BufferKind) -> Self {
        let bytes = bytes.into();
        let (hint, varying) = (bytes.hint().max(0) as usize, bytes.as_fixed().is_none().then_some(bytes));
        Self { name, bytes: hint, varying, kind, is_workspace: false }
    }

    /// Scratch memory for one step alone.
    pub fn workspace(name: String, bytes: usize) -> Self {
        Self { is_workspace: true, ..Self::new(name, bytes, BufferKind::Scratch) }
    }
}

/// Who provides a buffer, and how long it lives.
#[derive(Clone, Debug)]
pub enum BufferKind {
    /// Filled by the caller before a run.
    Input,
    /// Read by the caller after a run.
    Output,
    /// Packed and uploaded once, and shared by every run.
    Constant(Weights),
    /// Part of the arena, live from the first step that touches it to the last.
    Scratch,
    /// Pinned host memory of its own, which copies and host steps use and kernels do not.
    Host,
    /// One 32-bit word, zero until a kernel reports one of [`Plan::faults`]. Steps do not list it as an access.
    Status,
    /// Host memory with a byte for each of [`Plan::watches`], which is set if that is out of range. It is not listed either.
    Findings,
    /// Device memory that is zero when a run starts, and that the run leaves so: counters and marks. It is not listed either.
    Zeroed,
}

/// One unit of work on a stream.
#[derive(Clone, Debug)]
pub struct Step {
    /// A short description, such as `conv 3x3 64>128`.
    pub name: String,
    /// The model's nodes that it computes.
    pub origins: Vec<Origin>,
    /// What runs.
    pub work: Work,
    /// All the memory that it may read.
    pub reads: Vec<Region>,
    /// All the memory that it may write.
    pub writes: Vec<Region>,
    /// What it is expected to cost.
    pub cost: Cost,
    /// For a GEMM, what that was worked out from.
    pub tiling: Option<Arc<crate::Tiling>>,
}

/// The size of a step's work, for scheduling and for profiles.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// Arithmetic operations, counting a multiply-add as two.
    pub operations: f64,
    /// The fewest bytes that it must move through device memory.
    pub bytes: f64,
    /// The cost model's estimate of its time.
    pub microseconds: f64,
}

/// What a step runs.
#[derive(Clone, Debug)]
pub enum Work {
    /// One of Ketch's own kernels.
    Kernel(Launch),
    /// A call to a vendor's library.
    Library(Box<LibraryCall>),
    /// Sets every byte of the one unbroken region that the step writes.
    Fill(u8),
    /// Copies the one unbroken region that the step reads to the one that it writes.
    Copy,
    /// A user's function, which the host calls once all earlier steps are done, and before any later one starts.
    Host(HostCall),
}

impl Step {
    /// Its launch, if it is a kernel.
    pub fn launch(&self) -> Option<&Launch> {
        match &self.work {
            Work::Kernel(launch) => Some(launch),
            _ => None,
        }
    }

    /// Its call, if a library does it.
    pub fn call(&self) -> Option<&LibraryCall> {
        match &self.work {
            Work::Library(call) => Some(call),
            _ => None,
        }
    }

    /// Whether the host does it, not the device.
    pub fn is_on_host(&self) -> bool {
        matches!(self.work, Work::Host(_))
    }
}

/// A routine of a vendor's library. It touches none of the caller's buffers, since a graph bakes its pointers in.
#[derive(Clone, Debug)]
pub struct LibraryCall {
    /// What it computes.
    pub routine: Routine,
    /// Which of the library's algorithms to use, counting from the one that it expects to be quickest.
    pub rank: usize,
    /// That algorithm, once the select pass has asked the library.
    pub algorithm: Option<Algorithm>,
    /// The buffer of each operand, and the bytes from its start. The select pass adds the workspace.
    pub operands: Operands<Option<(BufferId, usize)>>,
}

/// A host function. The step reads one unbroken region of host memory for each input, and writes one for each output.
#[derive(Clone, Debug)]
pub struct HostCall {
    /// The operator.
    pub custom: Arc<Custom>,
    /// The types of its inputs.
    pub inputs: Vec<TensorType>,
}

/// A kernel's text. Steps with equal text share one compiled kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// The name of the entry function.
    pub entry: String,
    /// Everything but the device's prelude.
    pub source: Arc<str>,
}

/// A kernel with its grid and arguments.
#[derive(Clone, Debug)]
pub struct Launch {
    /// What to run.
    pub kernel: Kernel,
    /// Blocks along x, y and z, none of them zero.
    pub grid: [Dim; 3],
    /// Threads in a block.
    pub threads: usize,
    /// Blocks in a cluster, along z. One means no cluster.
    pub cluster: usize,
    /// Shared memory for each block.
    pub shared_bytes: usize,
    /// The fields of the kernel's `Arguments`, eight bytes each but for tensor maps.
    pub arguments: Vec<Argument>,
    /// Programmatic dependent launch: it may start before its predecessor ends, and reads only constants until it waits.
    pub pdl: bool,
}

/// One field of a kernel's `Arguments`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Argument {
    /// The address `offset` bytes into a buffer.
    Pointer {
        /// The buffer.
        buffer: BufferId,
        /// Bytes from its start.
        offset: usize,
    },
    /// A size, as a signed 64-bit integer.
    Size(Dim),
    /// A tensor map, with which TMA fetches so many rows of a matrix at a time.
    TensorMap(Matrix, usize),
}

impl Argument {
    /// The buffer that it points into.
    pub fn buffer(&self) -> Option<BufferId> {
        match *self {
            Self::Pointer { buffer, .. } | Self::TensorMap(Matrix { buffer, .. }, _) => Some(buffer),
            Self::Size(_) => None,
        }
    }
}

/// Evenly spaced rows in a buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Matrix {
    /// The buffer.
    pub buffer: BufferId,
    /// Bytes from its start to the first row.
    pub offset: usize,
    /// How many there are.
    pub rows: Dim,
    /// Bytes in each.
    pub row_bytes: usize,
    /// Bytes from the start of one to the start of the next.
    pub stride: usize,
}

/// Evenly spaced runs of bytes in a buffer, such as some channels of every pixel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Region {
    /// The buffer.
    pub buffer: BufferId,
    /// Where the first run starts.
    pub offset: usize,
    /// Bytes in each run.
    pub run_bytes: usize,
    /// Bytes from the start of one run to the start of the next: at least `run_bytes`.
    pub stride: usize,
    /// The number of runs.
    pub runs: usize,
}

impl Region {
    /// One unbroken range.
    pub fn contiguous(buffer: BufferId, offset: usize, bytes: usize) -> Self {
        Self { buffer, offset, run_bytes: bytes, stride: bytes, runs: 1 }
    }

    /// What it covers when the plan's buffers have these sizes.
    pub fn resized(self, plan: &Plan, bytes: &[usize]) -> Self {
        let bytes = bytes[self.buffer.0];
        if bytes == plan.buffers[self.buffer.0].bytes { self } else { Self::contiguous(self.buffer, 0, bytes) }
    }
}

/// The kernels of some steps, each once in order of first use, and the position among them of each step that has one.
pub(crate) fn distinct_kernels<'a>(steps: impl IntoIterator<Item = &'a Step>) -> (Vec<&'a Kernel>, Vec<Option<usize>>) {
    let (mut kernels, mut positions) = (Vec::new(), HashMap::new());
    let position = |step: &'a Step| {
        let launch = step.launch()?;
        let position = positions.entry(&launch.kernel).or_insert_with(|| {
            kernels.push(&launch.kernel);
            kernels.len() - 1
        });
        Some(*position)
    };
    let by_step = steps.into_iter().map(position).collect();
    (kernels, by_step)
}
