//! CUDA's devices, contexts, memory, streams and events.

use std::ffi::c_char;
use std::fs;

use ketch_device::{MemoryKind, TensorMap, TmaMatrix};

use crate::graphs::Enqueued;
use crate::installation::own_version;
use crate::memory::Backing;
use crate::state::CURRENT;
use crate::streams::DriverEvent;
use crate::{Failure, GPUS, NVIDIA_GPUS, Outcome};

const INVALID_VALUE: Failure = Failure::Status(1);

fn capability(device: i32) -> Outcome<i32> {
    NVIDIA_GPUS.get(device as usize).copied().ok_or(Failure::Status(101))
}

fn require_context() -> Outcome {
    require!(CURRENT.get() >= GPUS.len(), "no context is current");
    Ok(())
}

fn is_writable(address: usize) -> bool {
    fs::read_to_string("/proc/self/maps").unwrap().lines().any(|line| {
        let fields: Vec<_> = line.splitn(4, ['-', ' ']).collect();
        let [start, end] = [0, 1].map(|field| usize::from_str_radix(fields[field], 16).unwrap());
        (start..end).contains(&address) && fields[2].starts_with("rw")
    })
}

exports! {
    state;
    fn cuInit(flags: u32) { require!(flags == 0, "flags of {flags}"); }
    fn cuDriverGetVersion(version: *mut i32) {
        *version = own_version().map_or(13_000, |(major, minor)| 1000 * major + 10 * minor)
    }
    fn cuGetErrorString(error: i32, text: *mut *const c_char) { *text = c"the stand-in refuses".as_ptr() }
    fn cuDeviceGetCount(count: *mut i32) { *count = NVIDIA_GPUS.len() as i32 }
    fn cuDeviceGet(device: *mut i32, ordinal: i32) { *device = capability(ordinal).map(|_| ordinal)? }
    fn cuDeviceGetName(name: *mut u8, room: i32, device: i32) {
        let text = format!("Stand-in sm_{}\0", capability(device)?);
        name.copy_from(text.as_ptr(), text.len().min(room as usize))
    }
    fn cuDeviceGetAttribute(value: *mut i32, attribute: i32, device: i32) {
        *value = match attribute {
            16 => state.devices[GPUS.len() + device as usize].facts().spec.size.multiprocessors as i32,
            18 => 0,
            75 => capability(device)? / 10,
            76 => capability(device)? % 10,
            109 => if capability(device)? >= 80 { super::graphs::LARGEST_WINDOW as i32 } else { 0 },
            _ => return Err(INVALID_VALUE),
        }
    }
    fn cuDevicePrimaryCtxRetain(context: *mut usize, device: i32) { *context = GPUS.len() + device as usize }
    fn cuCtxGetCurrent(context: *mut usize) { *context = CURRENT.get() }
    fn cuCtxSetCurrent(context: usize) { CURRENT.set(context) }
    fn cuCtxSynchronize() { require_context().and_then(|()| state.synchronize_device())? }

    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) {
        let memory = require_context().and_then(|()| Ok(state.device().memory_use()?))?;
        (*free, *total) = (memory.free, memory.total);
    }
    fn cuMemAlloc_v2(address: *mut usize, bytes: usize) {
        require_context()?;
        *address = state.allocate(MemoryKind::Device, bytes)?
    }
    fn cuMemHostAlloc(address: *mut usize, bytes: usize, flags: u32) {
        require_context()?;
        *address = state.allocate(MemoryKind::Mapped, bytes)?
    }
    fn cuMemHostRegister_v2(address: usize, bytes: usize, flags: u32) {
        const READ_ONLY: u32 = 8;
        require!(flags & !READ_ONLY == 3, "flags of {flags:#x}");
        if flags & READ_ONLY == 0 && !is_writable(address) {
            return Err(INVALID_VALUE);
        }
        state.register(address, bytes)?
    }
    fn cuMemFree_v2(address: usize) { state.release(address, Backing::Device)? }
    fn cuMemFreeHost(address: usize) { state.release(address, Backing::Host)? }
    fn cuMemHostUnregister(address: usize) { state.release(address, Backing::Registered)? }
    fn cuMemHostGetDevicePointer_v2(on_device: *mut usize, on_host: usize, flags: u32) {
        *on_device = state.allocation(on_host).map(|_| on_host).ok_or(INVALID_VALUE)?
    }
    fn cuPointerGetAttribute(value: *mut usize, attribute: i32, address: usize) {
        let (start, found) = state.allocation(address).ok_or(INVALID_VALUE)?;
        match attribute {
            2 => *value.cast() = 1 + u32::from(found.backing == Backing::Device),
            9 => *value.cast() = (found.device - GPUS.len()) as i32,
            11 => *value = start,
            12 => *value = found.bytes,
            _ => require!(false, "attribute {attribute}"),
        }
    }
    fn cuMemcpyAsync(to: usize, from: usize, bytes: usize, stream: usize) {
        state.enqueue(stream, Enqueued::Copy { to, from, bytes })?
    }
    fn cuMemsetD8Async(to: usize, byte: u8, bytes: usize, stream: usize) {
        state.enqueue(stream, Enqueued::Fill { to, byte, bytes })?
    }
    fn cuTensorMapEncodeTiled(
        map: *mut TensorMap, dtype: i32, rank: u32, address: usize, sizes: *const [usize; 2], stride: *const usize,
        box_sizes: *const [u32; 2], steps: *const [u32; 2], interleave: i32, swizzle: i32, _promotion: i32, fill: i32
    ) {
        require_context()?;
        let is_simulated = (dtype, rank, interleave, swizzle, fill) == (0, 2, 0, 3, 0);
        require!(is_simulated && (*box_sizes)[0] == 128 && *steps == [1, 1], "a box that is not 128 swizzled bytes wide");
        let ([row_bytes, rows], box_rows) = (*sizes, (*box_sizes)[1] as usize);
        let matrix = TmaMatrix { address, rows, row_bytes, stride: *stride, box_rows };
        *map = state.device().tensor_map(&matrix).map_err(|_| INVALID_VALUE)?
    }

    fn cuStreamCreate(stream: *mut usize, flags: u32) {
        require_context()?;
        *stream = state.create_stream(flags)?
    }
    fn cuStreamDestroy_v2(stream: usize) { state.destroy_stream(stream)? }
    fn cuStreamSynchronize(stream: usize) { state.synchronize_stream(stream)? }
    fn cuStreamWaitEvent(stream: usize, event: usize, flags: u32) { state.wait(stream, event, flags)? }

    fn cuEventCreate(event: *mut usize, flags: u32) {
        require_context()?;
        *event = state.create_event(flags, flags & 1 != 0)?
    }
    fn cuEventDestroy_v2(event: usize) { state.remove::<DriverEvent>(event)? }
    fn cuEventRecord(event: usize, stream: usize) { state.record(event, stream)? }
    fn cuEventSynchronize(event: usize) { state.synchronize_event(event)? }
    fn cuEventElapsedTime(milliseconds: *mut f32, start: usize, end: usize) {
        *milliseconds = state.elapsed(start, end)?
    }
}
