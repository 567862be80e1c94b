//! A plan made ready on a device: what all its runs share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ketch_device::{Cache, Device, Function, Memory, MemoryKind, Waiting};

use super::code::distinct_kernels;
use super::{Code, Compiler, Error, Instance, Layout, Progress, Result, select};
use crate::plan::{BufferKind, Plan, Step};

/// How to prepare and run a plan.
#[derive(Clone, Debug)]
pub struct Options {
    /// The most streams to use.
    pub streams: usize,
    /// How the host waits for a run.
    pub waiting: Waiting,
    /// Where code is kept between processes.
    pub cache: Cache,
    /// Code compiled earlier. Whatever is missing or meant for another GPU is compiled again.
    pub code: Code,
    /// The device memory that the program and its instances may hold, together with any others that share this.
    pub budget: Arc<Budget>,
}

impl Default for Options {
    fn default() -> Self {
        let (waiting, cache, code) = Default::default();
        Self { streams: 4, waiting, cache, code, budget: Budget::new(None, false) }
    }
}

/// Kernels and constants on a device. Clones share them, and any thread may use one.
#[derive(Clone)]
pub struct Program(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub device: Device,
    pub layout: Layout,
    pub compiler: Compiler,
    pub waiting: Waiting,
    pub code: Code,
    /// By step.
    pub functions: Vec<Loaded>,
    pub constants: Allocation,
    pub budget: Arc<Budget>,
}

/// What a step needs on the device, besides memory.
#[derive(Clone)]
pub(super) enum Loaded {
    Kernel(Arc<Function>),
    Nothing,
}

impl Program {
    /// Lays a plan out, compiles and loads its kernels, and uploads its constants.
    pub fn new(device: &Device, mut plan: Plan, options: &Options, progress: Progress<'_>) -> Result<Self> {
        select(device, &mut plan)?;
        Self::with_layout(device, Layout::new(plan, options.streams)?, options, progress)
    }

    pub(super) fn with_layout(
        device: &Device,
        layout: Layout,
        options: &Options,
        progress: Progress<'_>,
    ) -> Result<Self> {
        let facts = device.facts();
        let compiler = Compiler { toolchain: facts.toolchain, arch: facts.arch, cache: options.cache.clone() };
        let budget = options.budget.clone();
        let constants = budget.allocate(device, "constants", layout.placement.constant_bytes)?;
        let steps: Vec<_> = layout.plan.steps.iter().collect();
        let (uploaded, loaded) = rayon::join(
            || upload_constants(device, &layout, &constants.memory),
            || load(device, &compiler, &steps, &options.code, progress),
        );
        let (code, functions) = uploaded.and(loaded)?;
        let (device, waiting) = (device.clone(), options.waiting);
        Ok(Self(Arc::new(Shared { device, layout, compiler, waiting, code, functions, constants, budget })))
    }

    /// Allocates the memory of one run at a time, and captures its graph.
    pub fn instance(&self) -> Result<Instance> {
        Instance::new(self.clone())
    }

    /// Where it runs.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// What it runs.
    pub fn plan(&self) -> &Plan {
        &self.0.layout.plan
    }

    /// The plan with its streams and offsets.
    pub fn layout(&self) -> &Layout {
        &self.0.layout
    }

    /// What compiled it.
    pub fn compiler(&self) -> &Compiler {
        &self.0.compiler
    }

    /// Its compiled kernels, to save and give back in [`Options::code`].
    pub fn code(&self) -> &Code {
        &self.0.code
    }

    /// The number of kernels that a run launches, counting a library call as one.
    pub fn kernels(&self) -> usize {
        self.plan().steps.iter().filter(|step| step.launch().is_some() || step.call().is_some()).count()
    }
}

/// Compiles and loads the kernels of some steps, and gives each step's.
pub(super) fn load(
    device: &Device,
    compiler: &Compiler,
    steps: &[&Step],
    earlier: &Code,
    progress: Progress<'_>,
) -> Result<(Code, Vec<Loaded>)> {
    let (kernels, by_step) = distinct_kernels(steps.iter().copied());
    let mut shared_bytes = vec![0; kernels.len()];
    for (launch, kernel) in steps.iter().zip(&by_step).filter_map(|(step, &kernel)| step.launch().zip(kernel)) {
        shared_bytes[kernel] = launch.shared_bytes.max(shared_bytes[kernel]);
    }
    let code = compiler.compile_each(&kernels, earlier, progress)?;
    let mut functions = Vec::new();
    for ((kernel, (_, code)), shared_bytes) in kernels.into_iter().zip(&code).zip(shared_bytes) {
        // SAFETY: the code is filed under this toolchain's key for the kernel, by it or by a caller that is trusted.
        functions.push(Arc::new(unsafe { device.load(code, &kernel.entry, shared_bytes) }?));
    }
    let loaded = |kernel: Option<usize>| kernel.map_or(Loaded::Nothing, |at| Loaded::Kernel(functions[at].clone()));
    Ok((code.into_iter().collect(), by_step.into_iter().map(loaded).collect()))
}

fn upload_constants(device: &Device, layout: &Layout, memory: &Memory) -> Result<()> {
    let stream = device.stream()?;
    let enqueued = layout.plan.buffers.iter().zip(&layout.placement.offsets).try_for_each(|(buffer, offset)| {
        let BufferKind::Constant(tensor) = &buffer.kind else { return Ok(()) };
        // SAFETY: a valid plan's constants fit their buffers, and both sides outlive the wait below.
        unsafe { stream.copy(memory.address() + offset, tensor.bytes().as_ptr() as usize, tensor.bytes().len()) }
    });
    Ok(enqueued.and(stream.synchronize(Waiting::Spin))?)
}

/// Counts the device memory that programs and their instances hold.
#[derive(Debug)]
pub struct Budget {
    used: AtomicUsize,
    limit: usize,
    spill: bool,
}

/// Memory that counts against a budget for as long as it lives, unless it was spilled.
pub(super) struct Allocation {
    pub memory: Memory,
    budget: Arc<Budget>,
}

impl Budget {
    /// With `spill`, what fits neither the device nor the limit lies on the host instead, which is far slower.
    pub fn new(limit: Option<usize>, spill: bool) -> Arc<Self> {
        Arc::new(Self { used: AtomicUsize::new(0), limit: limit.unwrap_or(usize::MAX), spill })
    }

    pub(super) fn allocate(
        self: &Arc<Self>,
        device: &Device,
        purpose: &'static str,
        bytes: usize,
    ) -> Result<Allocation> {
        let memory = match self.allocate_on_device(device, purpose, bytes) {
            Err(error @ (Error::MemoryLimit { .. } | Error::Device(ketch_device::Error::OutOfMemory { .. })))
                if self.spill =>
            {
                tracing::warn!("spilling {purpose} to host memory, which is far slower: {error}");
                device.allocate(MemoryKind::Mapped, bytes)?
            }
            other => other?,
        };
        Ok(Allocation { memory, budget: self.clone() })
    }

    fn allocate_on_device(&self, device: &Device, purpose: &'static str, wanted: usize) -> Result<Memory> {
        let limit = self.limit;
        let reserve = |used: usize| used.checked_add(wanted).filter(|&sum| sum <= limit);
        let reserved = self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, reserve);
        reserved.map_err(|used| Error::MemoryLimit { purpose, wanted, used, limit })?;
        let memory = device.allocate(MemoryKind::Device, wanted);
        Ok(memory.inspect_err(|_| _ = self.used.fetch_sub(wanted, Ordering::Relaxed))?)
    }
}

impl Allocation {
    /// Its size if it is of this kind, or else zero.
    pub fn bytes_in(&self, kind: MemoryKind) -> usize {
        if self.memory.kind() == kind { self.memory.bytes() } else { 0 }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes_in(MemoryKind::Device), Ordering::Relaxed);
    }
}
