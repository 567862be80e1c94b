//! NVIDIA GPUs, through the driver and NVRTC, both loaded at run time.

mod driver;
mod graph;
mod nvrtc;
mod search;
mod vendor;
mod wgmma;

pub(crate) use nvrtc::compile_for_parent;
pub use wgmma::wgmma_hint;

use std::ffi::{CStr, CString, c_int, c_uint, c_void};
use std::time::Duration;

use driver::*;
pub(crate) use nvrtc::NvrtcCompiler;
pub(crate) use vendor::describe as describe_library;

use crate::backend::Backend;
use crate::command::{Command, RawLaunch};
use crate::error::ensure;
use crate::graph::Graphs;
use crate::handle::{Handle, Resource};
use crate::registry::Registry;
use crate::{
    Algorithm, Arch, CardSize, Error, Facts, Library, MemoryKind, MemoryUse, Owner, Result, Routine, TensorMap,
    TmaMatrix, Toolchain, Waiting, lock,
};

pub(crate) const FRAGMENTS: &str = include_str!("fragments.cuh");

pub(crate) fn count() -> Result<usize> {
    let driver = &Started::get()?.driver;
    let mut count = 0;
    // SAFETY: the call writes one integer.
    unsafe { call!(driver, cuDeviceGetCount(&mut count)) }?;
    Ok(count as usize)
}

pub(crate) struct Cuda {
    driver: &'static Driver,
    edges: Option<&'static Edges>,
    ordinal: c_int,
    /// Never released, as in CUDA's own runtime: making it again takes a third of a second.
    context: usize,
    facts: Facts,
    /// The most bytes that a launch can give a policy for L2. It is zero before sm_80.
    largest_window: usize,
    graphs: Graphs,
    libraries: vendor::Handles,
}

/// Gives the thread back the context that it had, even none. Other libraries take their current GPU from it.
struct Entered {
    driver: &'static Driver,
    previous: Option<usize>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            // SAFETY: the context was current on this thread a moment ago, or is null.
            unsafe { (self.driver.cuCtxSetCurrent)(previous) };
        }
    }
}

/// Gives the thread back the capture mode that it had.
struct Relaxed {
    driver: &'static Driver,
    previous: c_int,
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        // SAFETY: the call swaps one integer.
        unsafe { (self.driver.cuThreadExchangeStreamCaptureMode)(&mut self.previous) };
    }
}

/// An integrated GPU's driver may know no clock or bus, and the typical figures then stay.
fn reported_size(typical: CardSize, attribute: impl Fn(c_int) -> Result<u32>) -> Result<CardSize> {
    let known = |name| attribute(name).ok().filter(|&value| value > 0).map(f64::from);
    let clock_mhz = known(DEVICE_ATTRIBUTE_CLOCK_RATE).map(|kilohertz| kilohertz / 1e3);
    let bus = known(DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE).zip(known(DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH));
    let bandwidth = bus.map(|(kilohertz, bits)| 2e3 * kilohertz * bits / 8.0);
    Ok(CardSize {
        multiprocessors: attribute(DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        clock_mhz: clock_mhz.unwrap_or(typical.clock_mhz),
        bandwidth: bandwidth.unwrap_or(typical.bandwidth),
        l2_bytes: known(DEVICE_ATTRIBUTE_L2_CACHE_SIZE).map_or(typical.l2_bytes, |bytes| bytes as usize),
        is_integrated: attribute(DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
        is_reported: clock_mhz.is_some() && bandwidth.is_some(),
    })
}

impl Cuda {
    pub fn open(ordinal: usize, older: Option<Arch>) -> Result<Self> {
        let Started { driver, edges, .. } = Started::get()?;
        let count = count()?;
        if ordinal >= count {
            return Err(Error::Unavailable(format!("there is no NVIDIA GPU {ordinal}: the driver finds {count}")));
        }
        let ordinal = ordinal as c_int;
        let (mut device, mut context, mut name) = (0, 0, [0u8; 256]);
        // SAFETY: each call writes one local, and the name's last byte stays zero.
        unsafe {
            call!(driver, cuDeviceGet(&mut device, ordinal))?;
            call!(driver, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device))?;
            call!(driver, cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the call writes one integer.
            unsafe { call!(driver, cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as u32)
        };
        let capability = 10 * attribute(DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let mut spec = Arch::Nvidia { capability, specific: false }.native().typical().named(&name);
        spec.size = reported_size(spec.size, attribute)?;
        let facts = match older {
            None => Facts { name, spec, toolchain: Toolchain::Nvrtc },
            Some(arch) => {
                let cannot = || Error::Invalid(format!("{name} is {}, and cannot run {arch}", spec.arch));
                Facts { spec: spec.restricted_to(arch).ok_or_else(cannot)?, name, toolchain: Toolchain::NvrtcPtx }
            }
        };
        let (edges, (graphs, libraries)) = (edges.as_ref(), Default::default());
        let largest_window = attribute(DEVICE_ATTRIBUTE_MAX_ACCESS_POLICY_WINDOW_SIZE)? as usize;
        Ok(Self { driver, edges, ordinal, context, facts, largest_window, graphs, libraries })
    }

    /// For calls that may allocate, free or wait.
    fn enter(&self) -> Result<(Entered, Relaxed)> {
        Ok((self.make_current()?, self.relax()?))
    }

    /// While another library captures a stream, such calls on any thread would otherwise fail and spoil its capture.
    fn relax(&self) -> Result<Relaxed> {
        let mut mode = STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the call swaps one integer.
        unsafe { call!(self.driver, cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        Ok(Relaxed { driver: self.driver, previous: mode })
    }

    /// Makes this device's context current on the calling thread.
    fn make_current(&self) -> Result<Entered> {
        self.check_process()?;
        let mut current = 0;
        // SAFETY: the first call writes one handle, and the context is never released.
        unsafe {
            call!(self.driver, cuCtxGetCurrent(&mut current))?;
            if current != self.context {
                call!(self.driver, cuCtxSetCurrent(self.context))?;
            }
        }
        Ok(Entered { driver: self.driver, previous: (current != self.context).then_some(current) })
    }

    /// # Safety
    /// As [`crate::Device::load`], with the context entered.
    unsafe fn load_module(&self, code: &[u8], entry: &str) -> Result<usize> {
        let mut module = 0;
        // SAFETY: the caller vouches for the cubin, which the driver copies.
        let status = unsafe { (self.driver.cuModuleLoadData)(&mut module, code.as_ptr().cast()) };
        if status == ERROR_OUT_OF_MEMORY {
            return Err(Error::OutOfMemory {
                kind: MemoryKind::Device,
                wanted: code.len(),
                device: self.memory_use()?,
            });
        }
        match (self.driver.check("cuModuleLoadData", status), Driver::started_version()) {
            (Err(Error::Driver(why)), Some((major, minor))) if CODE_ERRORS.contains(&status) => {
                Err(Error::Driver(format!(
                    "cannot load kernel {entry}: {why}. The driver is for CUDA {major}.{minor}, and the code may be \
                     from a later NVRTC: update the driver, or set CUDA_HOME to a CUDA {major}.{minor} toolkit"
                )))
            }
            (Err(Error::Driver(why)), _) => Err(Error::Driver(format!("cannot load kernel {entry}: {why}"))),
            (outcome, _) => outcome.map(|()| module),
        }
    }
}

impl Backend for Cuda {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn check_process(&self) -> Result<()> {
        Started::get().map(drop)
    }

    fn memory_use(&self) -> Result<MemoryUse> {
        let _context = self.enter()?;
        let mut memory = MemoryUse::default();
        // SAFETY: the call writes two sizes.
        unsafe { call!(self.driver, cuMemGetInfo_v2(&mut memory.free, &mut memory.total)) }?;
        Ok(memory)
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Option<Handle>> {
        let _context = self.enter()?;
        let (driver, mut address) = (self.driver, 0);
        // SAFETY: each call writes one address. With unified addressing, the host's is the device's too.
        let (function, status) = unsafe {
            match kind {
                MemoryKind::Device => ("cuMemAlloc", (driver.cuMemAlloc_v2)(&mut address, bytes)),
                MemoryKind::Pinned => ("cuMemHostAlloc", (driver.cuMemHostAlloc)(&mut address, bytes, 0)),
                MemoryKind::Mapped => {
                    ("cuMemHostAlloc", (driver.cuMemHostAlloc)(&mut address, bytes, MEMHOSTALLOC_DEVICEMAP))
                }
            }
        };
        if status == ERROR_OUT_OF_MEMORY {
            return Ok(None);
        }
        driver.check(function, status).map(|()| Some(address))
    }

    fn locate(&self, address: usize, bytes: usize) -> Result<Option<MemoryKind>> {
        let _context = self.make_current()?;
        let (mut kind, mut ordinal, mut start, mut size): (c_uint, c_int, usize, usize) = (0, 0, 0, 0);
        for (value, attribute) in [
            ((&raw mut kind).cast::<c_void>(), POINTER_ATTRIBUTE_MEMORY_TYPE),
            ((&raw mut ordinal).cast(), POINTER_ATTRIBUTE_DEVICE_ORDINAL),
            ((&raw mut start).cast(), POINTER_ATTRIBUTE_RANGE_START_ADDR),
            ((&raw mut size).cast(), POINTER_ATTRIBUTE_RANGE_SIZE),
        ] {
            // SAFETY: each value has its attribute's type, and any address may be asked about.
            match unsafe { (self.driver.cuPointerGetAttribute)(value, attribute, address) } {
                ERROR_INVALID_VALUE => return Ok(None),
                status => self.driver.check("cuPointerGetAttribute", status)?,
            }
        }
        let inside =
            address.checked_sub(start).and_then(|offset| offset.checked_add(bytes)).is_some_and(|end| end <= size);
        Ok(match kind {
            MEMORYTYPE_HOST => inside.then_some(MemoryKind::Mapped),
            _ => (inside && ordinal == self.ordinal).then_some(MemoryKind::Device),
        })
    }

    fn registry(&self) -> &Registry {
        static EVERY_GPU: Registry = Registry::new();
        &EVERY_GPU
    }

    unsafe fn register(&self, address: usize, bytes: usize, writable: bool) -> Result<()> {
        let _context = self.enter()?;
        let (driver, flags, mut on_device) = (self.driver, MEMHOSTREGISTER_PORTABLE | MEMHOSTREGISTER_DEVICEMAP, 0);
        // SAFETY: the caller vouches for the memory, and the second call writes one address.
        unsafe {
            match call!(driver, cuMemHostRegister_v2(address, bytes, flags)) {
                // Read-only pages need this flag. It comes second, since not every GPU has it, and a buffer that is
                // written may later share the registration of ordinary pages.
                Err(refusal @ Error::Driver(_)) if !writable => {
                    call!(driver, cuMemHostRegister_v2(address, bytes, flags | MEMHOSTREGISTER_READ_ONLY))
                        .map_err(|_| refusal)
                }
                outcome => outcome,
            }?;
            let mapped = call!(driver, cuMemHostGetDevicePointer_v2(&mut on_device, address, 0));
            if on_device != address {
                (driver.cuMemHostUnregister)(address);
            }
            mapped?;
        }
        ensure!(on_device == address, "{} cannot reach registered memory at the host's address", self.facts.name);
        Ok(())
    }

    fn create_stream(&self) -> Result<Handle> {
        let _context = self.enter()?;
        let mut stream = 0;
        // SAFETY: the call writes one handle.
        unsafe { call!(self.driver, cuStreamCreate(&mut stream, STREAM_NON_BLOCKING)) }?;
        Ok(stream)
    }

    fn create_event(&self, timed: bool, waiting: Waiting) -> Result<Handle> {
        let _context = self.enter()?;
        let mut event = 0;
        let timing = if timed { 0 } else { EVENT_DISABLE_TIMING };
        let blocking = if waiting == Waiting::Sleep { EVENT_BLOCKING_SYNC } else { 0 };
        // SAFETY: the call writes one handle.
        unsafe { call!(self.driver, cuEventCreate(&mut event, timing | blocking)) }?;
        Ok(event)
    }

    unsafe fn load(&self, code: &[u8], entry: &str, shared_bytes: usize) -> Result<Handle> {
        let is_ptx = self.facts.toolchain == Toolchain::NvrtcPtx && code.ends_with(b"\0");
        ensure!(is_ptx || code.starts_with(b"\x7fELF"), "the code of kernel {entry} is not a cubin");
        let name = CString::new(entry).map_err(|_| Error::Invalid(format!("{entry:?} cannot be a kernel's name")))?;
        let _context = self.enter()?;
        let overlaps = self.facts.spec.has_pdl;
        let (driver, mut function) = (self.driver, 0);
        // SAFETY: the caller vouches for the cubin. The module is unloaded only if unused.
        unsafe {
            let module = self.load_module(code, entry)?;
            let shared = (FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes as c_int);
            // Kernels overlap on a multiprocessor only if they agree on how much of its cache is shared memory.
            // This is a percentage, and -1 leaves it to the driver.
            let carveout = (FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, if overlaps { 100 } else { -1 });
            call!(driver, cuModuleGetFunction(&mut function, module, name.as_ptr()))
                .and_then(|()| call!(driver, cuFuncSetAttribute(function, shared.0, shared.1)))
                .and_then(|()| call!(driver, cuFuncSetAttribute(function, carveout.0, carveout.1)))
                .inspect_err(|_| _ = (driver.cuModuleUnload)(module))?;
        }
        Ok(function)
    }

    unsafe fn destroy(&self, resource: Resource, handle: Handle) -> Result<()> {
        let _context = self.enter()?;
        let driver = self.driver;
        // SAFETY: the handle is of this kind and is not used again. Each function has a module to itself.
        unsafe {
            match resource {
                Resource::Memory(MemoryKind::Device) => call!(driver, cuMemFree_v2(handle)),
                Resource::Memory(_) => call!(driver, cuMemFreeHost(handle)),
                Resource::Registration => call!(driver, cuMemHostUnregister(handle)),
                Resource::Stream => call!(driver, cuStreamDestroy_v2(handle)),
                Resource::BorrowedStream => Ok(()),
                Resource::Event => call!(driver, cuEventDestroy_v2(handle)),
                Resource::Function => {
                    let mut module = 0;
                    call!(driver, cuFuncGetModule(&mut module, handle))?;
                    call!(driver, cuModuleUnload(module))
                }
                Resource::Graph => self.graphs.destroy(self, handle),
            }
        }
    }

    unsafe fn enqueue(&self, stream: Handle, command: Command<'_>) -> Result<()> {
        let _context = self.make_current()?;
        // SAFETY: the caller's promise.
        unsafe { self.graphs.enqueue(self, stream, command) }
    }

    fn synchronize(&self, stream: Handle, waiting: Waiting) -> Result<()> {
        lock(&self.graphs.captures).refuse_wait(stream)?;
        let _context = self.enter()?;
        let (driver, mut event) = (self.driver, 0);
        // SAFETY: the stream is live, and the event lives within this block.
        unsafe {
            if waiting == Waiting::Spin {
                return call!(driver, cuStreamSynchronize(stream));
            }
            // The context is shared with other libraries, so its own way of waiting is not Ketch's to change.
            call!(driver, cuEventCreate(&mut event, EVENT_BLOCKING_SYNC | EVENT_DISABLE_TIMING))?;
            let waited =
                call!(driver, cuEventRecord(event, stream)).and_then(|()| call!(driver, cuEventSynchronize(event)));
            waited.and(call!(driver, cuEventDestroy_v2(event)))
        }
    }

    fn synchronize_event(&self, event: Handle) -> Result<()> {
        let _context = self.enter()?;
        // SAFETY: the event is live.
        unsafe { call!(self.driver, cuEventSynchronize(event)) }
    }

    fn synchronize_all(&self) -> Result<()> {
        let _context = self.enter()?;
        // SAFETY: the context is current.
        unsafe { call!(self.driver, cuCtxSynchronize()) }
    }

    fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration> {
        let _context = self.enter()?;
        let mut milliseconds = 0.0;
        // SAFETY: the events are live, and the call writes one number.
        unsafe {
            call!(self.driver, cuEventSynchronize(end))?;
            call!(self.driver, cuEventElapsedTime(&mut milliseconds, start, end))?;
        }
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }

    fn begin_capture(&self, stream: Handle) -> Result<()> {
        lock(&self.graphs.captures).begin(stream)
    }

    fn last_captured(&self, stream: Handle) -> Result<Handle> {
        lock(&self.graphs.captures).last(stream)
    }

    fn end_capture(&self, stream: Handle) -> Result<Handle> {
        let _context = self.enter()?;
        self.graphs.end_capture(self, stream)
    }

    fn foreign_capture(&self, stream: Handle) -> Result<Option<u64>> {
        let (_context, mut status) = (self.make_current()?, 0);
        // SAFETY: the stream is live, and the call writes one integer.
        unsafe { call!(self.driver, cuStreamIsCapturing(stream, &mut status)) }?;
        (status != STREAM_CAPTURE_STATUS_NONE).then(|| Ok(self.capture_info(stream)?.id)).transpose()
    }

    fn keep_with_capture(&self, stream: Handle, owner: Owner) -> Result<()> {
        let _context = self.enter()?;
        self.give_to_capture(stream, owner)
    }

    fn library_version(&self, library: Library) -> Result<String> {
        vendor::describe(library).1
    }

    fn algorithms(&self, routine: &Routine) -> Result<Vec<Algorithm>> {
        let _context = self.enter()?;
        self.libraries.algorithms(routine)
    }

    fn tensor_map(&self, matrix: &TmaMatrix) -> Result<TensorMap> {
        let _context = self.make_current()?;
        let (sizes, strides) = ([matrix.row_bytes as u64, matrix.rows as u64], [matrix.stride as u64]);
        let (box_sizes, steps, mut map) = ([128, matrix.box_rows as u32], [1, 1], TensorMap::default());
        // SAFETY: the call reads arrays of the rank that it is given, writes one map, and does not touch the matrix.
        unsafe {
            call!(
                self.driver,
                cuTensorMapEncodeTiled(
                    &mut map,
                    TENSOR_MAP_DATA_TYPE_UINT8,
                    2,
                    matrix.address,
                    sizes.as_ptr(),
                    strides.as_ptr(),
                    box_sizes.as_ptr(),
                    steps.as_ptr(),
                    TENSOR_MAP_INTERLEAVE_NONE,
                    TENSOR_MAP_SWIZZLE_128B,
                    TENSOR_MAP_L2_PROMOTION_L2_128B,
                    TENSOR_MAP_FLOAT_OOB_FILL_NONE
                )
            )
        }?;
        Ok(map)
    }

    fn update(&self, graph: Handle, node: Handle, launch: &RawLaunch<'_>) -> Result<()> {
        let _context = self.enter()?;
        self.graphs.update(self, graph, node, launch)
    }
}
