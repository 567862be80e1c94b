//! HIP's devices, memory, streams and events.

use std::ffi::c_char;
use std::sync::Arc;
use std::{ptr, slice};

use ketch_device::{Event, Memory, MemoryKind, Registration, Stream, Waiting};

use crate::graphs::Work;
use crate::state::{CURRENT, State};
use crate::{Failure, GPUS, Outcome};

pub struct Allocation {
    pub bytes: usize,
    pub device: usize,
    backing: Backing,
}

enum Backing {
    Device { _memory: Memory },
    Host { _memory: Memory },
    Registered { _registration: Registration },
}

pub struct HipEvent {
    pub event: Event,
    timed: bool,
}

#[repr(C)]
pub struct PointerAttributes {
    kind: i32,
    device: i32,
    addresses: [usize; 2],
    flags: [u32; 2],
}

impl State {
    /// The start of the allocation that holds an address, or that ends there.
    pub fn allocation(&self, address: usize) -> Option<(usize, &Allocation)> {
        let (&start, found) = self.allocations.range(..=address).next_back()?;
        (address <= start + found.bytes).then_some((start, found))
    }

    fn keep(&mut self, address: usize, bytes: usize, backing: Backing) -> Outcome<usize> {
        self.forbid_capture()?;
        require!(bytes > 0, "no bytes are asked for, which gives a null pointer");
        self.allocations.insert(address, Allocation { bytes, device: CURRENT.get(), backing });
        Ok(address)
    }

    fn release(&mut self, address: usize, is_right: fn(&Backing) -> bool) -> Outcome {
        self.forbid_capture()?;
        let found = self.allocations.get(&address);
        require!(found.is_some_and(|found| is_right(&found.backing)), "{address:#x} is not this function's to release");
        self.allocations.remove(&address);
        Ok(())
    }

    /// Zero is the default stream.
    pub fn on_stream<T>(&self, stream: usize, then: impl FnOnce(&Stream) -> Outcome<T>) -> Outcome<T> {
        // SAFETY: the simulator makes no stream with this handle, and takes it as it does any other.
        if stream == 0 { then(&unsafe { self.device().borrow_stream(0) }) } else { then(self.get(stream)?) }
    }
}

fn gpu(device: i32) -> Outcome<usize> {
    usize::try_from(device).ok().filter(|&device| device < GPUS.len()).ok_or(Failure::Status(101))
}

exports! {
    state;
    fn standInLiveObjects(count: *mut usize) { *count = state.live_objects() }

    fn hipInit(flags: u32) { require!(flags == 0, "flags of {flags}"); }
    fn hipRuntimeGetVersion(version: *mut i32) { *version = 70_000_000 }
    fn hipGetLastError() {}
    fn hipDrvGetErrorString(error: i32, text: *mut *const c_char) { *text = c"the stand-in refuses".as_ptr() }
    fn hipGetDeviceCount(count: *mut i32) { *count = GPUS.len() as i32 }
    fn hipGetDevice(device: *mut i32) { *device = CURRENT.get() as i32 }
    fn hipSetDevice(device: i32) { CURRENT.set(gpu(device)?) }
    fn hipGetDevicePropertiesR0600(properties: *mut u8, device: i32) {
        let (bytes, arch) = (slice::from_raw_parts_mut(properties, 1472), GPUS[gpu(device)?]);
        bytes.fill(0xff);
        for (at, text) in [(0, format!("Stand-in {device}\0")), (1160, format!("{arch}\0"))] {
            bytes[at..][..text.len()].copy_from_slice(text.as_bytes());
        }
    }
    fn hipDeviceGetAttribute(value: *mut i32, attribute: i32, device: i32) {
        let facts = state.devices[gpu(device)?].facts();
        require!([16, 63].contains(&attribute), "attribute {attribute}");
        *value = if attribute == 16 { facts.integrated.into() } else { facts.multiprocessors as i32 };
    }
    fn hipDeviceSynchronize() {
        require!(state.captures.is_empty(), "some thread is capturing");
        state.device().synchronize()?
    }

    fn hipMemGetInfo(free: *mut usize, total: *mut usize) {
        let memory = state.device().memory_use()?;
        (*free, *total) = (memory.free, memory.total);
    }
    fn hipMalloc(address: *mut usize, bytes: usize) {
        let _memory = state.device().allocate(MemoryKind::Device, bytes)?;
        *address = state.keep(_memory.address(), bytes, Backing::Device { _memory })?;
    }
    fn hipHostMalloc(address: *mut usize, bytes: usize, flags: u32) {
        require!(flags & !0x4000_0003 == 0, "flags of {flags:#x}");
        let _memory = state.device().allocate(MemoryKind::Mapped, bytes)?;
        *address = state.keep(_memory.address(), bytes, Backing::Host { _memory })?;
    }
    fn hipHostRegister(address: usize, bytes: usize, flags: u32) {
        require!(flags & !3 == 0, "flags of {flags:#x}");
        if state.allocations.range(..address + bytes).next_back().is_some_and(|(at, found)| at + found.bytes > address) {
            return Err(Failure::Status(712));
        }
        let _registration = state.device().register(address, bytes, Arc::new(()))?;
        state.keep(address, bytes, Backing::Registered { _registration })?;
    }
    fn hipFree(address: usize) { state.release(address, |backing| matches!(backing, Backing::Device { .. }))? }
    fn hipHostFree(address: usize) { state.release(address, |backing| matches!(backing, Backing::Host { .. }))? }
    fn hipHostUnregister(address: usize) {
        state.release(address, |backing| matches!(backing, Backing::Registered { .. }))?
    }
    fn hipHostGetDevicePointer(on_device: *mut usize, on_host: usize, flags: u32) {
        require!(flags == 0 && state.allocation(on_host).is_some(), "flags of {flags} for {on_host:#x}");
        *on_device = on_host;
    }
    fn hipPointerGetAttributes(attributes: *mut PointerAttributes, address: usize) {
        ptr::write_bytes(attributes, 0, 1);
        if let Some((_, found)) = state.allocation(address) {
            let (kind, on_host) = if matches!(found.backing, Backing::Device { .. }) { (2, 0) } else { (1, address) };
            *attributes = PointerAttributes { kind, device: found.device as i32, addresses: [address, on_host], flags: [0; 2] };
        }
    }
    fn hipMemGetAddressRange(start: *mut usize, bytes: *mut usize, address: usize) {
        let (first, found) = state.allocation(address).ok_or(Failure::Status(500))?;
        (*start, *bytes) = (first, found.bytes);
    }
    fn hipMemcpyAsync(to: usize, from: usize, bytes: usize, kind: i32, stream: usize) {
        require!(kind == 4, "a direction of {kind}");
        state.enqueue(stream, Work::Copy { to, from, bytes })?
    }
    fn hipMemsetAsync(to: usize, byte: i32, bytes: usize, stream: usize) {
        state.enqueue(stream, Work::Fill { to, byte: byte as u8, bytes })?
    }

    fn hipStreamCreateWithFlags(stream: *mut usize, flags: u32) {
        require!(flags == 1, "flags of {flags}, with which the default stream would wait for it");
        *stream = state.add(state.device().stream()?);
    }
    fn hipStreamDestroy(stream: usize) {
        state.forbid_capture()?;
        state.remove::<Stream>(stream)?
    }
    fn hipStreamSynchronize(stream: usize) {
        state.forbid_capture()?;
        state.on_stream(stream, |stream| Ok(stream.synchronize(Waiting::Spin)?))?
    }
    fn hipStreamWaitEvent(stream: usize, event: usize, flags: u32) {
        require!(flags == 0, "flags of {flags}");
        state.enqueue(stream, Work::Wait(event))?
    }

    fn hipEventCreateWithFlags(event: *mut usize, flags: u32) {
        require!(flags & !3 == 0, "flags of {flags:#x}");
        *event = state.add(HipEvent { event: state.device().timed_event()?, timed: flags & 2 == 0 });
    }
    fn hipEventDestroy(event: usize) { state.remove::<HipEvent>(event)? }
    fn hipEventRecord(event: usize, stream: usize) { state.enqueue(stream, Work::Record(event))? }
    fn hipEventSynchronize(event: usize) {
        state.forbid_capture()?;
        state.get::<HipEvent>(event)?.event.synchronize()?
    }
    fn hipEventElapsedTime(milliseconds: *mut f32, start: usize, end: usize) {
        let (start, end) = (state.get::<HipEvent>(start)?, state.get::<HipEvent>(end)?);
        require!(start.timed && end.timed, "an event was made without timing");
        *milliseconds = end.event.since(&start.event)?.as_secs_f32() * 1e3;
    }
}
