//! ONNX Runtime's allocator for one GPU.

use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::gpus::Gpus;
use super::pool::Pool;
use crate::api::{Exported, OrtAllocator, OrtMemoryInfo, VERSION};

struct Allocator {
    gpus: Arc<Gpus>,
    number: usize,
    pool: Mutex<Pool>,
}

type Handle = Exported<OrtAllocator, Allocator>;

impl Allocator {
    fn pool(&self) -> MutexGuard<'_, Pool> {
        self.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn new_allocator(gpus: Arc<Gpus>, number: usize) -> *mut OrtAllocator {
    let callbacks = OrtAllocator {
        version: VERSION,
        Alloc: Some(allocate),
        Free: Some(free),
        Info: Some(info),
        Reserve: Some(allocate),
        ..OrtAllocator::default()
    };
    Handle::give(callbacks, Allocator { gpus, number, pool: Mutex::default() })
}

/// # Safety
/// It is from [`new_allocator`], and is not used again.
pub unsafe fn release_allocator(allocator: *mut OrtAllocator) {
    // SAFETY: the caller's promise.
    unsafe { Handle::release(allocator) }
}

/// Null is the only way to fail, and ONNX Runtime reports it.
unsafe extern "C" fn allocate(this: *mut OrtAllocator, bytes: usize) -> *mut c_void {
    // SAFETY: ONNX Runtime passes back what it was given.
    let allocator = unsafe { Handle::get(this) };
    let take = || allocator.pool().take(allocator.gpus.device(allocator.number).ok()?, bytes).ok();
    panic::catch_unwind(AssertUnwindSafe(take)).ok().flatten().unwrap_or_default().cast()
}

unsafe extern "C" fn free(this: *mut OrtAllocator, start: *mut c_void) {
    // SAFETY: as above.
    let allocator = unsafe { Handle::get(this) };
    _ = panic::catch_unwind(AssertUnwindSafe(|| {
        allocator.gpus.arrivals.finish(start.cast());
        allocator.pool().give_back(start.cast());
    }));
}

unsafe extern "C" fn info(this: *const OrtAllocator) -> *const OrtMemoryInfo {
    // SAFETY: as above.
    let allocator = unsafe { Handle::get(this) };
    allocator.gpus.memory(allocator.number)
}
