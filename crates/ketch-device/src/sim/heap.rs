//! The simulated device's memory.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ptr;

use super::POISON;
use crate::{Error, MemoryKind, MemoryUse, Result};

const ALIGNMENT: usize = 256;

pub struct Heap {
    allocations: BTreeMap<usize, (MemoryKind, Layout)>,
    pub usage: MemoryUse,
}

impl Heap {
    pub fn new(total: usize) -> Self {
        Self { allocations: BTreeMap::new(), usage: MemoryUse { free: total, total } }
    }

    pub fn allocate(&mut self, kind: MemoryKind, bytes: usize) -> Option<usize> {
        let free = self.usage.free.checked_sub(if kind == MemoryKind::Device { bytes } else { 0 })?;
        let layout = Layout::from_size_align(bytes.max(1), ALIGNMENT).ok()?;
        // SAFETY: the size is not zero, and only a successful allocation is written.
        let address = unsafe {
            let address = ptr::NonNull::new(alloc::alloc(layout))?;
            address.write_bytes(POISON, bytes);
            address.as_ptr() as usize
        };
        self.usage.free = free;
        self.allocations.insert(address, (kind, layout));
        Some(address)
    }

    pub fn free(&mut self, address: usize) {
        if let Some((kind, layout)) = self.allocations.remove(&address) {
            self.usage.free += if kind == MemoryKind::Device { layout.size() } else { 0 };
            // SAFETY: `allocate` made it with this layout, and work checks that its memory is live before it runs.
            unsafe { alloc::dealloc(address as *mut u8, layout) };
        }
    }

    /// The bytes from `address` to the end of the allocation that holds it.
    fn room(&self, address: usize) -> Option<usize> {
        let (start, (_, layout)) = self.allocations.range(..=address).next_back()?;
        (start + layout.size()).checked_sub(address).filter(|&room| room > 0)
    }

    pub fn holds(&self, address: usize, bytes: usize) -> bool {
        bytes <= self.room(address).unwrap_or(0)
    }

    pub fn require(&self, what: &str, address: usize, bytes: usize) -> Result<()> {
        if self.holds(address, bytes) {
            return Ok(());
        }
        Err(Error::Fault(format!("{what} is out of bounds: {bytes} bytes at {address:#x} are not in one allocation")))
    }

    /// As [`Self::require`], but takes an address in no allocation for the host's own memory.
    pub fn require_unless_host(&self, what: &str, address: usize, bytes: usize) -> Result<()> {
        self.room(address).map_or(Ok(()), |_| self.require(what, address, bytes))
    }
}
