//! Gives the system back the holes in the heap. glibc returns only what lies at its top.

use std::time::Duration;
use std::{io, thread};

const PERIOD: Duration = Duration::from_secs(1);

/// Starts a thread that does so for as long as the process lives.
pub fn keep_trimming_heap() -> io::Result<()> {
    let trim = || {
        loop {
            thread::sleep(PERIOD);
            // SAFETY: it touches only memory that is free.
            unsafe { libc::malloc_trim(0) };
        }
    };
    thread::Builder::new().name("ketch-trim".to_owned()).spawn(trim).map(drop)
}

/// The opposite, for a process that does one job after another and then ends. Each job would otherwise fault its pages in again.
pub fn retain_heap() {
    const MOST_IN_HEAP: libc::c_int = 32 << 20;
    // SAFETY: these only tune the allocator.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, libc::c_int::MAX);
        libc::mallopt(libc::M_MMAP_THRESHOLD, MOST_IN_HEAP);
    }
}
