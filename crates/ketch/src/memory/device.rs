//! A GPU, and the kinds of memory that it can reach.

use std::fmt;
use std::sync::{Arc, Mutex};

use ketch_device::{Transfers, Waiting};
use ketch_gpu::exec::Ferry;

use super::order::Queue;
use crate::backend::Backend;
use crate::error::Lift;
use crate::gpu::transfers;
use crate::{Engine, ErrorKind, Options, Result};

/// A GPU, real or simulated. Clones share it, and any thread may use one.
#[derive(Clone)]
pub struct Device(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub raw: ketch_device::Device,
    pub transfers: Arc<Transfers>,
    pub waiting: Waiting,
    /// For the calls that take no stream.
    pub queue: Queue,
    /// Those that are idle. There is one for each thread that has copied at once.
    pub ferries: Mutex<Vec<(Queue, Ferry)>>,
}

/// Where memory lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// On the GPU.
    Device,
    /// On the host, locked so that copies are quick and asynchronous. A run copies it to or from the GPU.
    Pinned,
    /// On the host, where a run's kernels read or write it directly, across the bus.
    Mapped,
}

/// A GPU's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// What no process has taken.
    pub free: usize,
    /// All of it.
    pub total: usize,
}

impl Engine {
    /// The GPU that it runs on, for making buffers and streams. It is an error if it runs on none.
    pub fn device(&self) -> Result<Device> {
        Device::of(&self.0.variants.backend)
    }
}

impl Device {
    /// The GPU that the options' target, device and architecture choose. It waits as [`Options::spin`] says.
    pub fn open(options: &Options) -> Result<Self> {
        let _busy = ketch_process::delay_fork();
        Self::of(&Backend::open(options)?)
    }

    pub(crate) fn of(backend: &Backend) -> Result<Self> {
        let Backend::Gpu(gpu) = backend else {
            let message = format!("the target {} has no device memory: use cuda or sim", backend.target());
            return Err(ErrorKind::Unavailable.because(message));
        };
        let (raw, waiting) = (gpu.device.clone(), gpu.runtime.waiting);
        let queue = Queue::new(&raw, raw.stream().lift()?, waiting);
        Ok(Self(Arc::new(Shared { transfers: transfers(&raw), raw, waiting, queue, ferries: Mutex::default() })))
    }

    /// Its product name.
    pub fn name(&self) -> &str {
        &self.0.raw.facts().name
    }

    /// Its free and total memory.
    pub fn memory_use(&self) -> Result<MemoryUse> {
        let ketch_device::MemoryUse { free, total } = self.0.raw.memory_use().lift()?;
        Ok(MemoryUse { free, total })
    }

    /// Whether a pointer, from any library, is into this GPU's own memory.
    pub fn is_on_device(&self, pointer: *const u8) -> Result<bool> {
        Ok(self.0.raw.locate(pointer as usize, 1).lift()? == Some(ketch_device::MemoryKind::Device))
    }

    /// Whether a pointer, from any library, is into host memory that is pinned, mapped or registered.
    pub fn is_pinned(&self, pointer: *const u8) -> Result<bool> {
        Ok(self.0.raw.locate(pointer as usize, 1).lift()? == Some(ketch_device::MemoryKind::Mapped))
    }

    /// Waits for the work on every stream, those of other libraries too.
    pub fn synchronize(&self) -> Result<()> {
        self.0.raw.synchronize().lift()
    }
}

/// Whether both are the same GPU, so that their buffers and streams go together.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.0.raw == other.0.raw
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.name()).finish()
    }
}
