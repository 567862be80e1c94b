//! The CUDA driver's functions, types and constants, as `cuda.h` declares them. Handles are pointer-sized integers.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use ketch_process::Process;
use libloading::Library;

pub(super) use crate::library::call;
use crate::library::{function_table, reason};
use crate::{Error, Result, TensorMap};

pub const ERROR_OUT_OF_MEMORY: c_int = 2;
pub const ERROR_INVALID_VALUE: c_int = 1;
const ERROR_NOT_INITIALIZED: c_int = 3;
const ERROR_NO_DEVICE: c_int = 100;
/// What a driver says of a cubin that is too new for it: an invalid image, none for the GPU, or a later toolchain's.
pub const CODE_ERRORS: [c_int; 3] = [200, 209, 222];
/// After any of these, the context refuses all work. They are uncorrectable errors of memory and links (214, 220), a
/// fault that the GPU has contained (226), a kernel's faults (700 to 721), the end of an MPS client (810), another
/// device's failure (911), and the driver's own (999).
const STICKY_ERRORS: [c_int; 17] =
    [214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911, 999];

pub const DEVICE_ATTRIBUTE_CLOCK_RATE: c_int = 13;
pub const DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: c_int = 16;
pub const DEVICE_ATTRIBUTE_INTEGRATED: c_int = 18;
pub const DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: c_int = 36;
pub const DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: c_int = 37;
pub const DEVICE_ATTRIBUTE_L2_CACHE_SIZE: c_int = 38;
pub const DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: c_int = 75;
pub const DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: c_int = 76;
pub const DEVICE_ATTRIBUTE_MAX_ACCESS_POLICY_WINDOW_SIZE: c_int = 109;
pub const ACCESS_PROPERTY_STREAMING: c_uint = 1;
pub const FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: c_int = 8;
pub const FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT: c_int = 9;
pub const LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW: c_int = 1;
pub const LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION: c_int = 4;
pub const LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: c_int = 6;
pub const POINTER_ATTRIBUTE_MEMORY_TYPE: c_int = 2;
pub const POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
pub const POINTER_ATTRIBUTE_RANGE_START_ADDR: c_int = 11;
pub const POINTER_ATTRIBUTE_RANGE_SIZE: c_int = 12;
pub const MEMORYTYPE_HOST: c_uint = 1;
const MEMORYTYPE_UNIFIED: c_uint = 4;
pub const MEMHOSTALLOC_DEVICEMAP: c_uint = 2;
pub const MEMHOSTREGISTER_PORTABLE: c_uint = 1;
pub const MEMHOSTREGISTER_DEVICEMAP: c_uint = 2;
pub const MEMHOSTREGISTER_READ_ONLY: c_uint = 8;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const STREAM_CAPTURE_MODE_THREAD_LOCAL: c_int = 1;
pub const STREAM_CAPTURE_MODE_RELAXED: c_int = 2;
pub const STREAM_CAPTURE_STATUS_NONE: c_int = 0;
pub const STREAM_CAPTURE_STATUS_ACTIVE: c_int = 1;
pub const USER_OBJECT_NO_DESTRUCTOR_SYNC: c_uint = 1;
pub const GRAPH_USER_OBJECT_MOVE: c_uint = 1;
pub const EVENT_BLOCKING_SYNC: c_uint = 1;
pub const EVENT_DISABLE_TIMING: c_uint = 2;
pub const TENSOR_MAP_DATA_TYPE_UINT8: c_int = 0;
pub const TENSOR_MAP_INTERLEAVE_NONE: c_int = 0;
pub const TENSOR_MAP_SWIZZLE_128B: c_int = 3;
pub const TENSOR_MAP_L2_PROMOTION_L2_128B: c_int = 2;
pub const TENSOR_MAP_FLOAT_OOB_FILL_NONE: c_int = 0;

/// `CUlaunchAttribute`: a tag, padding, and a union of 64 bytes.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct LaunchAttribute {
    pub id: c_int,
    padding: c_int,
    pub value: [c_uint; 16],
}

impl LaunchAttribute {
    pub fn new(id: c_int, fields: &[c_uint]) -> Self {
        let mut attribute = Self { id, ..Self::default() };
        attribute.value[..fields.len()].copy_from_slice(fields);
        attribute
    }
}

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: usize,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
pub struct KernelNodeParams {
    pub function: usize,
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub parameters: *const *const c_void,
    pub extra: *const *const c_void,
    pub kernel: usize,
    pub context: usize,
}

/// `CUDA_MEMSET_NODE_PARAMS`.
#[repr(C)]
pub struct MemsetNodeParams {
    pub to: usize,
    pub pitch: usize,
    pub value: c_uint,
    pub element_bytes: c_uint,
    pub width: usize,
    pub height: usize,
}

/// `CUDA_MEMCPY3D`.
#[repr(C)]
pub struct Memcpy3d {
    pub from: CopySide,
    pub to: CopySide,
    /// The width in bytes, the height and the depth.
    pub extent: [usize; 3],
}

/// The fields that `CUDA_MEMCPY3D` has for its source, and again for its destination.
#[derive(Default)]
#[repr(C)]
pub struct CopySide {
    origin: [usize; 3],
    level: usize,
    memory_type: c_uint,
    host: usize,
    device: usize,
    array: usize,
    reserved: usize,
    pitch: usize,
    height: usize,
}

impl CopySide {
    /// In memory of any kind.
    pub fn at(address: usize) -> Self {
        Self { memory_type: MEMORYTYPE_UNIFIED, device: address, ..Self::default() }
    }
}

/// `CUgraphEdgeData`.
#[repr(C)]
pub struct EdgeData {
    from_port: u8,
    to_port: u8,
    kind: u8,
    reserved: [u8; 5],
}

/// The edge of a programmatic dependent launch: its port and its kind are both `PROGRAMMATIC`.
pub const PROGRAMMATIC_EDGE: EdgeData = EdgeData { from_port: 1, to_port: 0, kind: 1, reserved: [0; 5] };

const _: () = assert!(size_of::<MemsetNodeParams>() == 40);
const _: () = assert!(size_of::<Memcpy3d>() == 200);
const _: () = assert!(size_of::<LaunchAttribute>() == 72);
const _: () = assert!(size_of::<LaunchConfig>() == 56);
const _: () = assert!(size_of::<KernelNodeParams>() == 72);

function_table! {
    /// Every driver from 525 (CUDA 12.0) on has these.
    struct Driver {
        fn cuInit(flags: c_uint);
        fn cuDriverGetVersion(version: *mut c_int);
        fn cuGetErrorString(error: c_int, text: *mut *const c_char);
        fn cuDeviceGetCount(count: *mut c_int);
        fn cuDeviceGet(device: *mut c_int, ordinal: c_int);
        fn cuDeviceGetName(name: *mut c_char, capacity: c_int, device: c_int);
        fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int);
        fn cuDevicePrimaryCtxRetain(context: *mut usize, device: c_int);
        fn cuCtxGetCurrent(context: *mut usize);
        fn cuCtxSetCurrent(context: usize);
        fn cuCtxSynchronize();
        fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
        fn cuMemAlloc_v2(address: *mut usize, bytes: usize);
        fn cuMemFree_v2(address: usize);
        fn cuMemHostAlloc(address: *mut usize, bytes: usize, flags: c_uint);
        fn cuMemFreeHost(address: usize);
        fn cuMemHostRegister_v2(address: usize, bytes: usize, flags: c_uint);
        fn cuMemHostUnregister(address: usize);
        fn cuMemHostGetDevicePointer_v2(on_device: *mut usize, on_host: usize, flags: c_uint);
        fn cuPointerGetAttribute(value: *mut c_void, attribute: c_int, address: usize);
        fn cuMemcpyAsync(to: usize, from: usize, bytes: usize, stream: usize);
        fn cuMemsetD8Async(to: usize, byte: u8, bytes: usize, stream: usize);
        fn cuStreamCreate(stream: *mut usize, flags: c_uint);
        fn cuStreamDestroy_v2(stream: usize);
        fn cuStreamSynchronize(stream: usize);
        fn cuStreamWaitEvent(stream: usize, event: usize, flags: c_uint);
        fn cuEventCreate(event: *mut usize, flags: c_uint);
        fn cuEventDestroy_v2(event: usize);
        fn cuEventRecord(event: usize, stream: usize);
        fn cuEventSynchronize(event: usize);
        fn cuEventElapsedTime(milliseconds: *mut f32, start: usize, end: usize);
        fn cuModuleLoadData(module: *mut usize, image: *const c_void);
        fn cuModuleUnload(module: usize);
        fn cuModuleGetFunction(function: *mut usize, module: usize, name: *const c_char);
        fn cuFuncGetModule(module: *mut usize, function: usize);
        fn cuFuncSetAttribute(function: usize, attribute: c_int, value: c_int);
        fn cuLaunchKernelEx(
            config: *const LaunchConfig, function: usize, parameters: *const *const c_void, extra: *const *const c_void
        );
        fn cuTensorMapEncodeTiled(
            map: *mut TensorMap, dtype: c_int, rank: u32, address: usize, sizes: *const u64, strides: *const u64,
            box_sizes: *const u32, steps: *const u32, interleave: c_int, swizzle: c_int, promotion: c_int, fill: c_int
        );
        fn cuStreamBeginCapture_v2(stream: usize, mode: c_int);
        fn cuStreamGetCaptureInfo_v2(
            stream: usize, status: *mut c_int, id: *mut u64, graph: *mut usize, nodes: *mut *const usize,
            count: *mut usize
        );
        fn cuThreadExchangeStreamCaptureMode(mode: *mut c_int);
        fn cuStreamIsCapturing(stream: usize, status: *mut c_int);
        fn cuStreamEndCapture(stream: usize, graph: *mut usize);
        fn cuGraphCreate(graph: *mut usize, flags: c_uint);
        fn cuGraphAddKernelNode_v2(
            node: *mut usize, graph: usize, after: *const usize, count: usize, parameters: *const KernelNodeParams
        );
        fn cuGraphKernelNodeSetAttribute(node: usize, attribute: c_int, value: *const [c_uint; 16]);
        fn cuGraphAddMemcpyNode(
            node: *mut usize, graph: usize, after: *const usize, count: usize, copy: *const Memcpy3d, context: usize
        );
        fn cuGraphAddMemsetNode(
            node: *mut usize, graph: usize, after: *const usize, count: usize, fill: *const MemsetNodeParams,
            context: usize
        );
        fn cuUserObjectCreate(
            object: *mut usize, address: *mut c_void, release: unsafe extern "C" fn(*mut c_void), references: c_uint,
            flags: c_uint
        );
        fn cuUserObjectRelease(object: usize, references: c_uint);
        fn cuGraphRetainUserObject(graph: usize, object: usize, references: c_uint, flags: c_uint);
        fn cuGraphInstantiateWithFlags(executable: *mut usize, graph: usize, flags: u64);
        fn cuGraphExecKernelNodeSetParams_v2(executable: usize, node: usize, parameters: *const KernelNodeParams);
        fn cuGraphLaunch(executable: usize, stream: usize);
        fn cuGraphExecDestroy(executable: usize);
        fn cuGraphDestroy(graph: usize);
    }
}

function_table! {
    /// Drivers from 545 (CUDA 12.3) on have these too. Without them, no kernel starts before its predecessor ends.
    struct Edges {
        fn cuGraphAddDependencies_v2(
            graph: usize, from: *const usize, to: *const usize, data: *const EdgeData, count: usize
        );
        fn cuStreamGetCaptureInfo_v3(
            stream: usize, status: *mut c_int, id: *mut u64, graph: *mut usize, nodes: *mut *const usize,
            data: *mut *const EdgeData, count: *mut usize
        );
    }
}

/// The driver, once it has started.
pub struct Started {
    pub driver: Driver,
    pub edges: Option<Edges>,
    process: Process,
    _library: Library,
}

static STARTED: OnceLock<Result<Started>> = OnceLock::new();

impl Started {
    /// Loads and starts the driver, once for the process.
    pub fn get() -> Result<&'static Self> {
        let started = STARTED.get_or_init(Driver::start).as_ref().map_err(Error::clone)?;
        if started.process.is_current() { Ok(started) } else { Err(Error::forked("CUDA")) }
    }
}

impl Driver {
    /// The major and minor version of CUDA that the driver is for, if it has been started.
    pub fn started_version() -> Option<(c_int, c_int)> {
        let (Started { driver, .. }, mut version) = (STARTED.get()?.as_ref().ok()?, 0);
        // SAFETY: the call writes one integer.
        (unsafe { (driver.cuDriverGetVersion)(&mut version) } == 0).then_some((version / 1000, version % 1000 / 10))
    }

    fn start() -> Result<Started> {
        // SAFETY: loading NVIDIA's driver has no precondition.
        let library = unsafe { Library::new("libcuda.so.1") }.map_err(|error| {
            Error::Unavailable(format!(
                "no NVIDIA driver was found ({}): install it, or start the container with `--gpus all`",
                reason(&error)
            ))
        })?;
        // SAFETY: the table follows cuda.h, and the library is kept beside it.
        let driver = unsafe { Self::load(&library) }.map_err(|missing| {
            Error::Unavailable(format!("the NVIDIA driver lacks {missing}: install version 535 or later"))
        })?;
        // SAFETY: as above.
        let (edges, process) = (unsafe { Edges::load(&library) }.ok(), Process::current());
        // SAFETY: zero is the only valid flag.
        match unsafe { (driver.cuInit)(0) } {
            ERROR_NO_DEVICE => Err(Error::Unavailable(
                "the NVIDIA driver finds no GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES".to_owned(),
            )),
            // Another library in the parent had started it.
            ERROR_NOT_INITIALIZED if process.is_forked() => Err(Error::forked("CUDA")),
            ERROR_NOT_INITIALIZED => Err(Error::Unavailable(
                "the NVIDIA driver does not start (CUDA error 3): if this process was forked from one that had used \
                 CUDA, start it with `spawn` instead"
                    .to_owned(),
            )),
            status => match driver.check("cuInit", status) {
                Ok(()) => Ok(Started { driver, edges, process, _library: library }),
                Err(error) => Err(Error::Unavailable(format!("the NVIDIA driver does not start: {error}"))),
            },
        }
    }

    pub fn check(&self, function: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut text = ptr::null();
        // SAFETY: the driver gives a static string, or null for a code that it does not know.
        let text = unsafe {
            (self.cuGetErrorString)(status, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        let message = format!("{function} failed: {} (CUDA error {status})", text.to_string_lossy());
        Err(if STICKY_ERRORS.contains(&status) { Error::Lost(message) } else { Error::Driver(message) })
    }
}
