//! AMD GPUs, through the HIP runtime and hiprtc, both loaded at run time. None of this has run on AMD's hardware.

mod graph;
mod hiprtc;
mod kernel;
mod runtime;
mod search;
mod support;
mod vendor;

use std::collections::HashMap;
use std::ffi::{CStr, c_int};
use std::sync::Mutex;
use std::time::Duration;

pub(crate) use hiprtc::compile_for_parent;
pub(crate) use hiprtc::{FRAGMENTS, HiprtcCompiler};
use kernel::Loaded;
use runtime::*;
pub(crate) use vendor::describe as describe_libraries;

use crate::backend::Backend;
use crate::command::{Command, RawLaunch};
use crate::error::ensure;
use crate::graph::Graphs;
use crate::handle::{Handle, Resource};
use crate::library::call;
use crate::registry::Registry;
use crate::{
    Algorithm, Error, Facts, Library, MemoryKind, MemoryUse, Owner, Result, Routine, Toolchain, Waiting, lock,
};

/// Declares constants under the names that AMD's headers give them.
macro_rules! constants {
    ($($name:ident: $ty:ty = $value:expr;)+) => {
        $(#[allow(non_upper_case_globals)] pub const $name: $ty = $value;)+
    };
}
use constants;

pub(crate) fn count() -> Result<usize> {
    let (runtime, mut count) = (Runtime::get()?, 0);
    // SAFETY: the call writes one integer.
    unsafe { call!(runtime, hipGetDeviceCount(&mut count)) }?;
    Ok(count as usize)
}

pub(crate) fn version() -> Result<String> {
    Runtime::get()?.version().map(|(major, minor)| format!("{major}.{minor}"))
}

pub(crate) struct Hip {
    runtime: &'static Runtime,
    ordinal: c_int,
    facts: Facts,
    /// The module of each function, and its code, which some versions of HIP go on reading.
    modules: Mutex<HashMap<Handle, (usize, Vec<u8>)>>,
    graphs: Graphs,
    libraries: vendor::Libraries,
}

/// Gives the thread back the device and the capture mode that it had.
struct Entered {
    runtime: &'static Runtime,
    previous: Option<c_int>,
    capture_mode: c_int,
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: the call swaps one integer.
        unsafe { (self.runtime.hipThreadExchangeStreamCaptureMode)(&mut self.capture_mode) };
        if let Some(previous) = self.previous {
            // SAFETY: the device was current on this thread a moment ago.
            unsafe { (self.runtime.hipSetDevice)(previous) };
        }
    }
}

impl Hip {
    pub fn open(ordinal: usize) -> Result<Self> {
        let (runtime, count) = (Runtime::get()?, count()?);
        if ordinal >= count {
            return Err(Error::Unavailable(format!("there is no AMD GPU {ordinal}: the HIP runtime finds {count}")));
        }
        let (ordinal, mut properties) = (ordinal as c_int, DeviceProperties::default());
        // SAFETY: this version of the call writes this version of the struct.
        unsafe { call!(runtime, hipGetDevicePropertiesR0600(&mut properties, ordinal)) }?;
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the call writes one integer.
            unsafe { call!(runtime, hipDeviceGetAttribute(&mut value, attribute, ordinal)) }.map(|()| value as usize)
        };
        let text = |bytes| CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned();
        let (name, arch) = (text(&properties.name), text(&properties.gcn_arch_name));
        let unknown = |_| Error::Unavailable(format!("Ketch cannot use {name}, whose architecture is {arch:?}"));
        let mut spec = arch.parse::<crate::Arch>().map_err(unknown)?.typical();
        spec.size.multiprocessors = attribute(hipDeviceAttributeMultiprocessorCount)?.max(1);
        spec.size.is_integrated = attribute(hipDeviceAttributeIntegrated)? != 0;
        let facts = Facts { name, spec, toolchain: Toolchain::Hiprtc };
        let (modules, graphs, libraries) = Default::default();
        Ok(Self { runtime, ordinal, facts, modules, graphs, libraries })
    }

    /// Makes this device current on the calling thread, and lets that allocate and wait while another library captures.
    fn enter(&self) -> Result<Entered> {
        self.check_process()?;
        let (runtime, mut current, mut capture_mode) = (self.runtime, 0, hipStreamCaptureModeRelaxed);
        // SAFETY: the calls write one integer each, and the device exists.
        unsafe {
            call!(runtime, hipGetDevice(&mut current))?;
            call!(runtime, hipThreadExchangeStreamCaptureMode(&mut capture_mode))?;
            let entered = Entered { runtime, previous: (current != self.ordinal).then_some(current), capture_mode };
            if current != self.ordinal {
                call!(runtime, hipSetDevice(self.ordinal))?;
            }
            Ok(entered)
        }
    }
}

impl Backend for Hip {
    fn facts(&self) -> &Facts {
        &self.facts
    }

    fn check_process(&self) -> Result<()> {
        Runtime::get().map(drop)
    }

    fn memory_use(&self) -> Result<MemoryUse> {
        let (_device, mut memory) = (self.enter()?, MemoryUse::default());
        // SAFETY: the call writes two sizes.
        unsafe { call!(self.runtime, hipMemGetInfo(&mut memory.free, &mut memory.total)) }.map(|()| memory)
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Option<Handle>> {
        let (_device, runtime, mut address) = (self.enter()?, self.runtime, 0);
        // Coherent memory bypasses the GPU's caches, so each side sees what the other wrote before an event.
        let flags = hipHostMallocPortable | hipHostMallocMapped | hipHostMallocCoherent;
        // SAFETY: each call writes one address. For host memory, that is the device's too.
        let (function, status) = unsafe {
            match kind {
                MemoryKind::Device => ("hipMalloc", (runtime.hipMalloc)(&mut address, bytes)),
                _ => ("hipHostMalloc", (runtime.hipHostMalloc)(&mut address, bytes, flags)),
            }
        };
        Ok(runtime.succeeded(function, status, &[hipErrorOutOfMemory])?.then_some(address))
    }

    fn locate(&self, address: usize, bytes: usize) -> Result<Option<MemoryKind>> {
        let (_device, runtime) = (self.enter()?, self.runtime);
        let (mut found, mut start, mut size) = (PointerAttributes::default(), 0, 0);
        let known = |function, status| runtime.succeeded(function, status, &[hipErrorInvalidValue, hipErrorNotFound]);
        // SAFETY: the calls write locals, and any address may be asked about.
        let is_reached = unsafe {
            known("hipPointerGetAttributes", (runtime.hipPointerGetAttributes)(&mut found, address))?
                && found.r#type != hipMemoryTypeUnregistered
                && found.device_pointer == address
                && known("hipMemGetAddressRange", (runtime.hipMemGetAddressRange)(&mut start, &mut size, address))?
        };
        let end = address.checked_sub(start).and_then(|offset| offset.checked_add(bytes));
        let inside = is_reached && end.is_some_and(|end| end <= size);
        Ok(match found.r#type == hipMemoryTypeHost {
            true => inside.then_some(MemoryKind::Mapped),
            false => (inside && found.device == self.ordinal).then_some(MemoryKind::Device),
        })
    }

    fn registry(&self) -> &Registry {
        static EVERY_GPU: Registry = Registry::new();
        &EVERY_GPU
    }

    unsafe fn register(&self, address: usize, bytes: usize, _writable: bool) -> Result<()> {
        let (_device, runtime, mut on_device) = (self.enter()?, self.runtime, 0);
        // SAFETY: the caller vouches for the memory, and the second call writes one address.
        unsafe {
            call!(runtime, hipHostRegister(address, bytes, hipHostRegisterPortable | hipHostRegisterMapped))?;
            let mapped = call!(runtime, hipHostGetDevicePointer(&mut on_device, address, 0));
            if on_device != address {
                (runtime.hipHostUnregister)(address);
            }
            mapped?;
        }
        ensure!(on_device == address, "{} cannot reach registered memory at the host's address", self.facts.name);
        Ok(())
    }

    fn create_stream(&self) -> Result<Handle> {
        let (_device, mut stream) = (self.enter()?, 0);
        // SAFETY: the call writes one handle.
        unsafe { call!(self.runtime, hipStreamCreateWithFlags(&mut stream, hipStreamNonBlocking)) }.map(|()| stream)
    }

    fn create_event(&self, timed: bool, waiting: Waiting) -> Result<Handle> {
        let (_device, mut event) = (self.enter()?, 0);
        let flags = match waiting {
            // ROCm sleeps only on an event whose flags equal this one. With any other beside it, the wait spins.
            Waiting::Sleep => hipEventBlockingSync,
            Waiting::Spin if timed => 0,
            Waiting::Spin => hipEventDisableTiming,
        };
        // SAFETY: the call writes one handle.
        unsafe { call!(self.runtime, hipEventCreateWithFlags(&mut event, flags)) }.map(|()| event)
    }

    unsafe fn load(&self, code: &[u8], entry: &str, _shared_bytes: usize) -> Result<Handle> {
        let (_device, code) = (self.enter()?, code.to_vec());
        // SAFETY: the caller vouches for the code, which is kept for as long as its module.
        let Loaded { module, function } = unsafe { Loaded::new(self.runtime, &code, entry) }?;
        lock(&self.modules).insert(function, (module, code));
        Ok(function)
    }

    unsafe fn destroy(&self, resource: Resource, handle: Handle) -> Result<()> {
        let (_device, runtime) = (self.enter()?, self.runtime);
        // SAFETY: the handle is of this kind and is not used again.
        unsafe {
            match resource {
                Resource::Memory(MemoryKind::Device) => call!(runtime, hipFree(handle)),
                Resource::Memory(_) => call!(runtime, hipHostFree(handle)),
                Resource::Registration => call!(runtime, hipHostUnregister(handle)),
                Resource::Stream => {
                    self.libraries.release(|series| series.graph.is_none() && series.stream == handle);
                    call!(runtime, hipStreamDestroy(handle))
                }
                Resource::BorrowedStream => Ok(()),
                Resource::Event => call!(runtime, hipEventDestroy(handle)),
                Resource::Function => {
                    let loaded = lock(&self.modules).remove(&handle);
                    loaded.map_or(Ok(()), |(module, _code)| call!(runtime, hipModuleUnload(module)))
                }
                Resource::Graph => {
                    self.libraries.release(|series| series.graph == Some(handle));
                    self.graphs.destroy(self, handle)
                }
            }
        }
    }

    unsafe fn enqueue(&self, stream: Handle, command: Command<'_>) -> Result<()> {
        let _device = self.enter()?;
        // SAFETY: the caller's promise.
        unsafe { self.graphs.enqueue(self, stream, command) }
    }

    fn synchronize(&self, stream: Handle, waiting: Waiting) -> Result<()> {
        lock(&self.graphs.captures).refuse_wait(stream)?;
        let (_device, runtime) = (self.enter()?, self.runtime);
        // SAFETY: the stream is live, and the event lives within this block.
        unsafe {
            if waiting == Waiting::Spin {
                return call!(runtime, hipStreamSynchronize(stream));
            }
            // The device is shared with other libraries, so its own way of waiting is not Ketch's to change.
            let event = self.create_event(false, waiting)?;
            let waited = call!(runtime, hipEventRecord(event, stream)).and_then(|()| self.synchronize_event(event));
            waited.and(call!(runtime, hipEventDestroy(event)))
        }
    }

    fn synchronize_event(&self, event: Handle) -> Result<()> {
        let _device = self.enter()?;
        // SAFETY: the event is live.
        unsafe { call!(self.runtime, hipEventSynchronize(event)) }
    }

    fn synchronize_all(&self) -> Result<()> {
        let _device = self.enter()?;
        // SAFETY: the device is current.
        unsafe { call!(self.runtime, hipDeviceSynchronize()) }
    }

    fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration> {
        let (_device, mut milliseconds) = (self.enter()?, 0.0);
        self.synchronize_event(end)?;
        // SAFETY: the events are live, and the call writes one number.
        unsafe { call!(self.runtime, hipEventElapsedTime(&mut milliseconds, start, end)) }?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }

    fn begin_capture(&self, stream: Handle) -> Result<()> {
        lock(&self.graphs.captures).begin(stream)
    }

    fn last_captured(&self, stream: Handle) -> Result<Handle> {
        lock(&self.graphs.captures).last(stream)
    }

    fn end_capture(&self, stream: Handle) -> Result<Handle> {
        let _device = self.enter()?;
        self.graphs.end_capture(self, stream)
    }

    fn foreign_capture(&self, stream: Handle) -> Result<Option<u64>> {
        let (_device, mut status) = (self.enter()?, 0);
        // SAFETY: the stream is live, and the call writes one integer.
        unsafe { call!(self.runtime, hipStreamIsCapturing(stream, &mut status)) }?;
        (status != hipStreamCaptureStatusNone).then(|| Ok(self.capture_info(stream)?.id)).transpose()
    }

    fn keep_with_capture(&self, stream: Handle, owner: Owner) -> Result<()> {
        let _device = self.enter()?;
        self.give_to_capture(stream, owner)
    }

    fn library_version(&self, library: Library) -> Result<String> {
        vendor::version(library)
    }

    fn algorithms(&self, routine: &Routine) -> Result<Vec<Algorithm>> {
        let _device = self.enter()?;
        self.libraries.algorithms(self, routine)
    }

    fn update(&self, graph: Handle, node: Handle, launch: &RawLaunch<'_>) -> Result<()> {
        let _device = self.enter()?;
        self.graphs.update(self, graph, node, launch)
    }
}
