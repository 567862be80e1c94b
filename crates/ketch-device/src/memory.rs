//! Allocations.

use std::fmt;

use crate::backend::{Owned, Resource};
use crate::{Device, Error, Result};

/// Where memory lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryKind {
    /// On the device.
    Device,
    /// On the host, locked so that copies are quick and asynchronous.
    Pinned,
    /// On the host, where kernels can reach it too.
    Mapped,
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Device => "device",
            Self::Pinned => "pinned host",
            Self::Mapped => "mapped host",
        })
    }
}

/// An allocation, aligned to 256 bytes. Host memory has the same address on the host and on the device.
pub struct Memory {
    owned: Owned,
    kind: MemoryKind,
    bytes: usize,
}

impl Device {
    /// Allocates any number of bytes, zero too. What they hold is unspecified.
    pub fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Memory> {
        match self.backend().allocate(kind, bytes.max(1))? {
            Some(address) => Ok(Memory { owned: self.own(Resource::Memory(kind), address), kind, bytes }),
            None => Err(Error::OutOfMemory { kind, wanted: bytes, device: self.memory_use()? }),
        }
    }
}

impl Memory {
    /// Where it starts.
    pub fn address(&self) -> usize {
        self.owned.handle
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Where it lies.
    pub fn kind(&self) -> MemoryKind {
        self.kind
    }

    /// The bytes, unless they are on the device. Whoever enqueues work on them keeps it from racing with this.
    pub fn host(&self) -> Option<&[u8]> {
        // SAFETY: the allocation is on the host, is this long, and lives as long as `self`.
        (self.kind != MemoryKind::Device)
            .then(|| unsafe { std::slice::from_raw_parts(self.address() as _, self.bytes) })
    }

    /// As [`Self::host`], for writing.
    pub fn host_mut(&mut self) -> Option<&mut [u8]> {
        let on_host = self.kind != MemoryKind::Device;
        // SAFETY: as in `host`, and `self` is borrowed exclusively.
        on_host.then(|| unsafe { std::slice::from_raw_parts_mut(self.address() as _, self.bytes) })
    }
}
