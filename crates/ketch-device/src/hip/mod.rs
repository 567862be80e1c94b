//! AMD GPUs, through the HIP runtime and hiprtc, both loaded at run time. None of this has run on AMD's hardware.

mod child;
mod graph;
mod hiprtc;
mod kernel;
mod runtime;
mod search;
mod support;
mod vendor;

use std::collections::HashMap;
use std::ffi::{CStr, c_int};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use child::isolate_compiler;
use graph::{Graph, Work};
pub(crate) use hiprtc::{FRAGMENTS, HiprtcCompiler};
use kernel::{Dispatch, Loaded};
use runtime::*;
pub(crate) use vendor::describe as describe_libraries;

use crate::backend::{Backend, Handle, Resource};
use crate::capture::Captures;
use crate::command::Command;
use crate::error::ensure;
use crate::library::call;
use crate::registry::Registry;
use crate::{
    Algorithm, Device, Error, Facts, Launch, Library, MemoryKind, MemoryUse, Result, Routine, Toolchain, Waiting,
};

/// Declares constants under the names that AMD's headers give them.
macro_rules! constants {
    ($($name:ident: $ty:ty = $value:expr;)+) => {
        $(#[allow(non_upper_case_globals)] pub const $name: $ty = $value;)+
    };
}
use constants;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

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
    captures: Mutex<Captures<Work>>,
    graphs: Mutex<HashMap<Handle, Arc<Mutex<Graph>>>>,
    libraries: vendor::Libraries,
}

/// Gives the thread back the device that it had, if that was another.
struct Entered {
    runtime: &'static Runtime,
    previous: Option<c_int>,
}

impl Drop for Entered {
    fn drop(&mut self) {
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
        let facts = Facts {
            arch: arch.parse().map_err(unknown)?,
            name,
            multiprocessors: attribute(hipDeviceAttributeMultiprocessorCount)?.max(1),
            integrated: attribute(hipDeviceAttributeIntegrated)? != 0,
            toolchain: Toolchain::Hiprtc,
        };
        let (modules, captures, graphs, libraries) = Default::default();
        Ok(Self { runtime, ordinal, facts, modules, captures, graphs, libraries })
    }

    /// Makes this device current on the calling thread.
    fn enter(&self) -> Result<Entered> {
        let mut current = 0;
        // SAFETY: the first call writes one integer, and the device exists.
        unsafe {
            call!(self.runtime, hipGetDevice(&mut current))?;
            if current != self.ordinal {
                call!(self.runtime, hipSetDevice(self.ordinal))?;
            }
        }
        Ok(Entered { runtime: self.runtime, previous: (current != self.ordinal).then_some(current) })
    }

    fn with_graph<T>(&self, graph: Handle, then: impl FnOnce(&mut Graph) -> Result<T>) -> Result<T> {
        let graph = lock(&self.graphs).get(&graph).cloned();
        let graph = graph.ok_or_else(|| Error::Invalid("the device has no such graph".to_owned()))?;
        then(&mut lock(&graph))
    }
}

impl Backend for Hip {
    fn facts(&self) -> &Facts {
        &self.facts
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

    unsafe fn register(&self, address: usize, bytes: usize) -> Result<()> {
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
        let timing = if timed { 0 } else { hipEventDisableTiming };
        let blocking = if waiting == Waiting::Sleep { hipEventBlockingSync } else { 0 };
        // SAFETY: the call writes one handle.
        unsafe { call!(self.runtime, hipEventCreateWithFlags(&mut event, timing | blocking)) }.map(|()| event)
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
                Resource::Stream => call!(runtime, hipStreamDestroy(handle)),
                Resource::BorrowedStream => Ok(()),
                Resource::Event => call!(runtime, hipEventDestroy(handle)),
                Resource::Function => {
                    let loaded = lock(&self.modules).remove(&handle);
                    loaded.map_or(Ok(()), |(module, _code)| call!(runtime, hipModuleUnload(module)))
                }
                Resource::Graph => {
                    let _graph = lock(&self.graphs).remove(&handle);
                    Ok(())
                }
            }
        }
    }

    unsafe fn enqueue(&self, stream: Handle, command: Command<'_>) -> Result<()> {
        if lock(&self.captures).takes(stream, command) {
            let work = Work::new(self, command)?;
            return lock(&self.captures).push(stream, command, work);
        }
        let _device = self.enter()?;
        // SAFETY: the caller's promise.
        unsafe {
            match command {
                Command::Replay(graph) => self.with_graph(graph, |graph| graph.replay(self, stream)),
                _ => Work::new(self, command)?.issue(self, stream),
            }
        }
    }

    fn synchronize(&self, stream: Handle, waiting: Waiting) -> Result<()> {
        lock(&self.captures).refuse_wait(stream)?;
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
        lock(&self.captures).begin(stream)
    }

    fn last_captured(&self, stream: Handle) -> Result<Handle> {
        lock(&self.captures).last(stream)
    }

    fn end_capture(&self, stream: Handle) -> Result<Handle> {
        static LAST_HANDLE: AtomicUsize = AtomicUsize::new(0);
        let work = lock(&self.captures).end(stream)?;
        let _device = self.enter()?;
        let (graph, handle) = (Graph::new(self, stream, work)?, LAST_HANDLE.fetch_add(1, Ordering::Relaxed));
        lock(&self.graphs).insert(handle, Arc::new(Mutex::new(graph)));
        Ok(handle)
    }

    fn library_version(&self, library: Library) -> Result<String> {
        vendor::version(library)
    }

    fn algorithms(&self, device: &Device, routine: &Routine) -> Result<Vec<Algorithm>> {
        let _device = self.enter()?;
        self.libraries.algorithms(device, routine)
    }

    fn update(&self, graph: Handle, node: Handle, launch: &Launch<'_>) -> Result<()> {
        let _device = self.enter()?;
        self.with_graph(graph, |graph| graph.update(node, Dispatch::new(launch)))
    }
}
