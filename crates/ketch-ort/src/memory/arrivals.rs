//! The inputs of runs that are still on their way to a GPU.
//!
//! ONNX Runtime copies a run's inputs in one call and runs the model in the next. If only Ketch will read them, the copy
//! need not be waited for, and the model's launch then overlaps it.

use std::cell::Cell;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use ketch::memory::Buffer;

thread_local! {
    /// Whether this thread is in a run of a session that has nothing but Ketch's parts.
    static IS_IN_OWN_RUN: Cell<bool> = const { Cell::new(false) };
}

/// Each buffer knows the copy that fills it, and waits for that when it is dropped.
#[derive(Default)]
pub struct Arrivals(Mutex<Vec<(ThreadId, Arc<Buffer>)>>);

impl Arrivals {
    fn all(&self) -> MutexGuard<'_, Vec<(ThreadId, Arc<Buffer>)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets this thread's copies go on after their calls, until [`Self::end_run`].
    pub fn begin_run(&self) {
        IS_IN_OWN_RUN.set(true);
    }

    pub fn end_run(&self) {
        let this = thread::current().id();
        IS_IN_OWN_RUN.set(false);
        self.all().retain(|(thread, _)| *thread != this);
    }

    /// Takes a buffer that a copy has begun to fill. Outside such a run, it waits for the copy.
    pub fn expect(&self, buffer: Buffer) -> ketch::Result<()> {
        if !IS_IN_OWN_RUN.get() {
            return buffer.synchronize();
        }
        self.all().push((thread::current().id(), buffer.into()));
        Ok(())
    }

    /// The buffer through which to use this memory, if a copy may still be filling it.
    pub fn at(&self, start: *mut u8) -> Option<Arc<Buffer>> {
        self.all().iter().rfind(|(_, buffer)| buffer.as_ptr() == start).map(|(_, buffer)| buffer.clone())
    }

    /// Comes before this memory is freed.
    pub fn finish(&self, start: *mut u8) {
        self.all().retain(|(_, buffer)| buffer.as_ptr() != start);
    }
}
