//! Device memory for the tensors that pass from one program to the next.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

use ketch_device::{Device, MemoryKind};

use super::Budget;
use super::budget::Budgeted;
use crate::Result;

/// By size and address. The lowest goes out first, so that a loop's trips soon repeat their addresses.
type Spares = Arc<Mutex<HashMap<usize, BTreeMap<usize, Budgeted>>>>;

/// Hands out blocks and takes them back, so that steady runs allocate nothing.
///
/// A block is handed out again at once, so all the work on a pool's blocks must be on one stream.
pub struct Pool {
    device: Device,
    budget: Arc<Budget>,
    spares: Spares,
}

/// Memory that returns to its pool when dropped.
pub struct Block {
    /// Absent only while it is dropped.
    allocation: Option<Budgeted>,
    spares: Spares,
}

impl Pool {
    /// Allocates nothing yet.
    pub fn new(device: &Device, budget: &Arc<Budget>) -> Self {
        Self { device: device.clone(), budget: budget.clone(), spares: Spares::default() }
    }

    /// At least so many bytes. Sizes are powers of two, so that there are few kinds of block however shapes vary.
    pub fn take(&self, bytes: usize) -> Result<Block> {
        let bytes = bytes.max(256).checked_next_power_of_two().unwrap_or(bytes);
        let spare =
            self.spares.lock().unwrap_or_else(PoisonError::into_inner).get_mut(&bytes).and_then(BTreeMap::pop_first);
        let allocate = || self.budget.allocate(&self.device, "a tensor between segments", bytes);
        Ok(Block {
            allocation: Some(spare.map_or_else(allocate, |(_, spare)| Ok(spare))?),
            spares: self.spares.clone(),
        })
    }

    /// The memory of some kind in the blocks that are not in use.
    pub fn bytes_in(&self, kind: MemoryKind) -> usize {
        let spares = self.spares.lock().unwrap_or_else(PoisonError::into_inner);
        spares.values().flat_map(BTreeMap::values).map(|spare| spare.bytes_in(kind)).sum()
    }
}

impl Block {
    /// Where it starts.
    pub fn address(&self) -> usize {
        self.allocation.as_ref().map_or(0, Budgeted::address)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(allocation) = self.allocation.take() {
            let mut spares = self.spares.lock().unwrap_or_else(PoisonError::into_inner);
            spares.entry(allocation.memory.bytes()).or_default().insert(allocation.address(), allocation);
        }
    }
}
