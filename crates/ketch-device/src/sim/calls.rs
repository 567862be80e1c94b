//! The boundary between a compiled kernel and the simulator. Each type here has its twin in `prelude.h`.

use std::ffi::{CStr, c_char};
use std::io::Write;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use libloading::Library;

use super::thread::{Stop, Thread};
use crate::library::reason;
use crate::{Error, Result};

/// Far longer than any block takes.
const PATIENCE: Duration = Duration::from_secs(60);

/// Something that the threads of a warp, block or cluster do together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[allow(dead_code, reason = "kernels construct these")]
pub enum Meeting {
    Block,
    Warp,
    Shuffle,
    Matrices,
    Transposed,
    ProductF16,
    ProductBf16,
    ProductBytes,
    Arrive,
    Cluster,
}

impl Meeting {
    /// The function of the dialect that leads to it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Block => "sync_block",
            Self::Warp => "sync_warp",
            Self::Shuffle => "a shuffle",
            Self::Matrices => "load_matrices",
            Self::Transposed => "load_matrices_transposed",
            Self::ProductF16 | Self::ProductBf16 | Self::ProductBytes => "multiply_add",
            Self::Arrive => "cluster_arrive",
            Self::Cluster => "cluster_wait",
        }
    }
}

#[repr(C)]
struct Calls {
    read: extern "C" fn(usize, usize, usize),
    write: extern "C" fn(usize, usize, usize),
    fail: unsafe extern "C" fn(*const c_char, u32),
    position: extern "C" fn(u32) -> u32,
    shared_memory: extern "C" fn() -> usize,
    meet: extern "C" fn(Meeting, u32, *mut u32),
    wait_for_previous_kernel: extern "C" fn(),
    copy_async: extern "C" fn(usize, usize, bool),
    commit_copies: extern "C" fn(),
    wait_for_copies: extern "C" fn(u32),
    store_in_cluster: extern "C" fn(usize, u32, &[f32; 4]),
    received_bytes: extern "C" fn() -> u32,
    wait_for_count: extern "C" fn(usize, u32),
}

/// Defines the functions that kernels call, each with the calling thread at hand, and the table of them.
macro_rules! calls {
    ($thread:ident; $(fn $name:ident($($argument:ident: $ty:ty),*) $(-> $result:ty)? $body:block)+) => {
        $(extern "C" fn $name($($argument: $ty),*) $(-> $result)? {
            // SAFETY: only kernels call this, and they run only as a thread's fiber.
            let $thread = unsafe { Thread::current() };
            $body
        })+
        static CALLS: Calls = Calls { fail, $($name),+ };
    };
}

calls! {
    thread;
    fn read(at: usize, bytes: usize, alignment: usize) { thread.access(at, bytes, alignment, false) }
    fn write(at: usize, bytes: usize, alignment: usize) { thread.access(at, bytes, alignment, true) }
    fn position(axis: u32) -> u32 { thread.position[axis as usize % 4] }
    fn shared_memory() -> usize { thread.block().shared.start }
    fn meet(meeting: Meeting, line: u32, words: *mut u32) {
        thread.words.set(words);
        thread.stop(Stop::At(meeting, line))
    }
    fn wait_for_previous_kernel() { thread.waited.set(true) }
    fn copy_async(shared: usize, global: usize, real: bool) { thread.copy_async(shared, real.then_some(global)) }
    fn commit_copies() { thread.commit_copies() }
    fn wait_for_copies(pending: u32) { thread.wait_for_copies(pending) }
    fn store_in_cluster(shared: usize, rank: u32, values: &[f32; 4]) {
        thread.store_in_cluster(shared, rank as usize, *values)
    }
    fn received_bytes() -> u32 { thread.block().received.get() }
    fn wait_for_count(counter: usize, least: u32) {
        thread.access(counter, 4, 4, false);
        // SAFETY: the access was checked, and blocks that run meanwhile change a counter only atomically.
        let (counter, start) = (unsafe { AtomicU32::from_ptr(counter as *mut u32) }, Instant::now());
        // The blocks that it may wait for run on other host threads.
        while counter.load(Ordering::Acquire) < least {
            if start.elapsed() > PATIENCE {
                thread.fail(format!("waits for a count of {least} that does not come"));
            }
            std::thread::yield_now();
        }
    }
}

unsafe extern "C" fn fail(what: *const c_char, line: u32) {
    // SAFETY: only kernels call this, and the prelude passes a string literal.
    unsafe { Thread::current().fail(format!("{} at line {line}", CStr::from_ptr(what).to_string_lossy())) }
}

#[repr(C)]
struct Description {
    run: unsafe extern "C" fn(*const u64),
    argument_bytes: usize,
    most_threads: usize,
    image_start: usize,
    image_end: usize,
}

/// A loaded kernel.
pub struct Module {
    pub entry: String,
    pub run: unsafe extern "C" fn(*const u64),
    pub argument_bytes: usize,
    pub most_threads: usize,
    /// Where its own tables of constants lie.
    pub image: Range<usize>,
    _library: Library,
}

impl Module {
    /// # Safety
    /// `code` is what the host toolchain made.
    pub unsafe fn load(code: &[u8], entry: &str) -> Result<Self> {
        let failure = |why: String| Error::Driver(format!("cannot load kernel {entry}: {why}"));
        // The loader knows libraries by path, so the name must never come round again.
        let file = tempfile::Builder::new().prefix("ketch-").rand_bytes(16).tempfile();
        let file = file.and_then(|mut file| file.write_all(code).map(|()| file));
        let file = file.map_err(|error| failure(error.to_string()))?;
        // SAFETY: the prelude defines this function, and the library is kept for as long as what it gives is.
        let (library, description) = unsafe {
            let library = Library::new(file.path()).map_err(|error| failure(reason(&error)))?;
            let describe = library.get::<unsafe extern "C" fn(&Calls) -> Description>("ketch_module");
            let description = describe.map_err(|error| failure(reason(&error)))?(&CALLS);
            (library, description)
        };
        let Description { run, argument_bytes, most_threads, image_start, image_end } = description;
        let image = image_start..image_end;
        Ok(Self { entry: entry.to_owned(), run, argument_bytes, most_threads, image, _library: library })
    }
}
