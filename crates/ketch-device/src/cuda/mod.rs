//! NVIDIA GPUs, through the driver and NVRTC, both loaded at run time.

mod driver;
mod nvrtc;
mod search;
mod vendor;

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_int, c_uint, c_void};
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use driver::*;
pub(crate) use nvrtc::NvrtcCompiler;
pub use nvrtc::nvrtc_ptx;
pub(crate) use vendor::describe as describe_library;

use crate::backend::{Backend, Handle, Resource};
use crate::command::Command;
use crate::error::ensure;
use crate::registry::Registry;
use crate::{
    Algorithm, Arch, BoxedMatrix, Device, Error, Facts, Launch, Library, MemoryKind, MemoryUse, Result, Routine,
    TensorMap, Toolchain, Waiting,
};

pub(crate) const FRAGMENTS: &str = include_str!("fragments.cuh");

pub(crate) fn count() -> Result<usize> {
    let driver = Driver::get()?;
    let mut count = 0;
    // SAFETY: the call writes one integer.
    unsafe { call!(driver, cuDeviceGetCount(&mut count)) }?;
    Ok(count as usize)
}

pub(crate) struct Cuda {
    driver: &'static Driver,
    ordinal: c_int,
    /// Never released, as in CUDA's own runtime: making it again takes a third of a second.
    context: usize,
    facts: Facts,
    device: c_int,
    /// The graph behind each executable one, which must live for as long as its nodes may be updated.
    graphs: Mutex<HashMap<Handle, usize>>,
    libraries: vendor::Handles,
}

/// Gives the thread back the context that it had, if that was another.
struct Entered {
    driver: &'static Driver,
    previous: Option<usize>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            // SAFETY: the context was current on this thread a moment ago.
            unsafe { (self.driver.cuCtxSetCurrent)(previous) };
        }
    }
}

impl Cuda {
    pub fn open(ordinal: usize) -> Result<Self> {
        let driver = Driver::get()?;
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
        let facts = Facts {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            arch: Arch::Nvidia { capability, specific: false }.native(),
            multiprocessors: attribute(DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            integrated: attribute(DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
            toolchain: Toolchain::Nvrtc,
        };
        Ok(Self {
            driver,
            ordinal,
            context,
            facts,
            device,
            graphs: Mutex::default(),
            libraries: vendor::Handles::default(),
        })
    }

    /// Makes this device's context current on the calling thread.
    fn enter(&self) -> Result<Entered> {
        let mut current = 0;
        // SAFETY: the first call writes one handle, and the context is never released.
        unsafe {
            call!(self.driver, cuCtxGetCurrent(&mut current))?;
            if current != self.context {
                call!(self.driver, cuCtxSetCurrent(self.context))?;
            }
        }
        Ok(Entered { driver: self.driver, previous: (current != self.context && current != 0).then_some(current) })
    }

    fn graphs(&self) -> MutexGuard<'_, HashMap<Handle, usize>> {
        self.graphs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// As [`crate::Stream::launch`], with the context entered.
    unsafe fn launch(&self, stream: Handle, launch: &Launch<'_>) -> Result<()> {
        let cluster = LaunchAttribute::new(LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &[1, 1, launch.cluster as c_uint]);
        let early = LaunchAttribute::new(LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, &[1]);
        let both = [cluster, early];
        let first = if launch.cluster > 1 { 0 } else { 1 };
        let end = if launch.early && self.facts.arch.has_early_launch() { 2 } else { 1 };
        let attributes = &both[first..end];
        let config = LaunchConfig {
            grid: launch.grid.map(|size| size as c_uint),
            block: [launch.threads as c_uint, 1, 1],
            shared_bytes: launch.shared_bytes as c_uint,
            stream,
            attributes: if attributes.is_empty() { ptr::null() } else { attributes.as_ptr() },
            attribute_count: attributes.len() as c_uint,
        };
        let function = launch.function.owned.handle;
        // SAFETY: the driver copies the configuration and the one parameter before it returns.
        let status = unsafe { (self.driver.cuLaunchKernelEx)(&config, function, &parameter(launch), ptr::null()) };
        self.driver.check(launch.function.entry(), status)
    }
}

/// Adds the usual reason that a sound cubin is refused.
fn explain_refusal(entry: &str, error: Error) -> Error {
    match (error, Driver::started_version()) {
        (Error::Driver(message), Some(version)) => Error::Driver(format!(
            "cannot load kernel {entry}: {message}. The driver is for CUDA {version}, \
             and takes no code from a later NVRTC"
        )),
        (other, _) => other,
    }
}

/// The address of the kernel's one parameter. An empty struct still takes a byte.
fn parameter(launch: &Launch<'_>) -> *const c_void {
    ptr::from_ref(launch.arguments.first().unwrap_or(&0)).cast()
}

impl Backend for Cuda {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn peaks(&self) -> Option<crate::Peaks> {
        let (Arch::Nvidia { capability, .. }, driver) = (self.facts.arch, self.driver) else { return None };
        // Not when the device is opened: asking for a clock takes milliseconds.
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the call writes one integer.
            unsafe { call!(driver, cuDeviceGetAttribute(&mut value, attribute, self.device)) }
                .ok()
                .map(|()| f64::from(value))
        };
        let cycles = 1e3 * attribute(DEVICE_ATTRIBUTE_CLOCK_RATE)? * self.facts.multiprocessors as f64;
        let transfers = 2e3 * attribute(DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
        crate::Peaks::nvidia(capability, cycles, transfers * attribute(DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)? / 8.0)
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
        let _context = self.enter()?;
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

    unsafe fn register(&self, address: usize, bytes: usize) -> Result<()> {
        let _context = self.enter()?;
        let (driver, mut on_device) = (self.driver, 0);
        // SAFETY: the caller vouches for the memory, and the second call writes one address.
        unsafe {
            call!(driver, cuMemHostRegister_v2(address, bytes, MEMHOSTREGISTER_PORTABLE | MEMHOSTREGISTER_DEVICEMAP))?;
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
        ensure!(code.starts_with(b"\x7fELF"), "the code of kernel {entry} is not a cubin");
        let name = CString::new(entry).map_err(|_| Error::Invalid(format!("{entry:?} cannot be a kernel's name")))?;
        let _context = self.enter()?;
        let overlaps = self.facts.arch.has_early_launch();
        let (driver, mut module, mut function) = (self.driver, 0, 0);
        // SAFETY: the caller vouches for the cubin, which the driver copies. The module is unloaded only if unused.
        unsafe {
            call!(driver, cuModuleLoadData(&mut module, code.as_ptr().cast()))
                .map_err(|error| explain_refusal(entry, error))?;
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
                Resource::Graph => {
                    let graph = self.graphs().remove(&handle);
                    let destroyed = call!(driver, cuGraphExecDestroy(handle));
                    graph.map_or(Ok(()), |graph| call!(driver, cuGraphDestroy(graph))).and(destroyed)
                }
            }
        }
    }

    unsafe fn enqueue(&self, stream: Handle, command: Command<'_>) -> Result<()> {
        let _context = self.enter()?;
        let driver = self.driver;
        // SAFETY: the handles are live, and the caller vouches for the memory.
        unsafe {
            match command {
                Command::Copy { to, from, bytes } => call!(driver, cuMemcpyAsync(to, from, bytes, stream)),
                Command::Fill { to, byte, bytes } => call!(driver, cuMemsetD8Async(to, byte, bytes, stream)),
                Command::Launch(launch) => self.launch(stream, launch),
                Command::Call(call) => {
                    let mut capturing = 0;
                    call!(driver, cuStreamIsCapturing(stream, &mut capturing))?;
                    self.libraries.call(stream, capturing != 0, call)
                }
                Command::Record(event) => call!(driver, cuEventRecord(event, stream)),
                Command::Wait(event) => call!(driver, cuStreamWaitEvent(stream, event, 0)),
                Command::Replay(graph) => call!(driver, cuGraphLaunch(graph, stream)),
            }
        }
    }

    fn synchronize(&self, stream: Handle, waiting: Waiting) -> Result<()> {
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
        let _context = self.enter()?;
        // SAFETY: the stream is live.
        unsafe { call!(self.driver, cuStreamBeginCapture_v2(stream, STREAM_CAPTURE_MODE_THREAD_LOCAL)) }
    }

    fn last_captured(&self, stream: Handle) -> Result<Handle> {
        let _context = self.enter()?;
        let (mut status, mut id, mut graph, mut nodes, mut edges, mut count) = (0, 0, 0, ptr::null(), ptr::null(), 0);
        // SAFETY: each pointer is to a local. The list of nodes is valid until the next call on the stream.
        unsafe {
            call!(
                self.driver,
                cuStreamGetCaptureInfo_v3(stream, &mut status, &mut id, &mut graph, &mut nodes, &mut edges, &mut count)
            )?;
            ensure!(count == 1 && !nodes.is_null(), "the stream has not just captured a launch");
            Ok(*nodes)
        }
    }

    fn end_capture(&self, stream: Handle) -> Result<Handle> {
        let _turn = vendor::take_kept_turn();
        let _context = self.enter()?;
        let (driver, mut graph, mut executable) = (self.driver, 0, 0);
        // SAFETY: each call writes one handle, and the graph is destroyed only if nothing came of it.
        unsafe {
            call!(driver, cuStreamEndCapture(stream, &mut graph))?;
            call!(driver, cuGraphInstantiateWithFlags(&mut executable, graph, 0))
                .inspect_err(|_| _ = (driver.cuGraphDestroy)(graph))?;
        }
        self.graphs().insert(executable, graph);
        Ok(executable)
    }

    fn library_version(&self, library: Library) -> Result<String> {
        vendor::describe(library).1
    }

    fn algorithms(&self, _device: &Device, routine: &Routine) -> Result<Vec<Algorithm>> {
        let _context = self.enter()?;
        self.libraries.algorithms(routine)
    }

    fn tensor_map(&self, matrix: &BoxedMatrix) -> Result<TensorMap> {
        let _context = self.enter()?;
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

    fn update(&self, graph: Handle, node: Handle, launch: &Launch<'_>) -> Result<()> {
        let _context = self.enter()?;
        let parameter = parameter(launch);
        let parameters = KernelNodeParams {
            function: launch.function.owned.handle,
            grid: launch.grid.map(|size| size as c_uint),
            block: [launch.threads as c_uint, 1, 1],
            shared_bytes: launch.shared_bytes as c_uint,
            parameters: &parameter,
            extra: ptr::null(),
            kernel: 0,
            context: 0,
        };
        // SAFETY: the node is of the graph that was kept for this, and the driver copies the parameters.
        unsafe { call!(self.driver, cuGraphExecKernelNodeSetParams_v2(graph, node, &parameters)) }
    }
}
