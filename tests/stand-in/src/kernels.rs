//! Modules and launches.

use std::ffi::{CStr, c_char};

use ketch_device::{Access, Function, Launch, Span};

use crate::rtc::CodeObject;
use crate::state::{CURRENT, State};
use crate::{Failure, Outcome};

/// A function's handle is one more than its module's.
pub struct Module {
    function: Function,
    most_threads: usize,
    pub argument_words: usize,
}

#[derive(Clone)]
pub struct Dispatch {
    pub function: usize,
    grid: [usize; 3],
    threads: usize,
    pub cluster: usize,
    shared_bytes: usize,
    arguments: Vec<u64>,
}

impl Dispatch {
    pub fn new(
        state: &State,
        function: usize,
        sizes: [[u32; 3]; 2],
        shared_bytes: u32,
        arguments: &[u64],
    ) -> Outcome<Self> {
        let [grid, block] = sizes.map(|sizes| sizes.map(|size| size as usize));
        require!(block[1..] == [1, 1], "a block of {block:?}");
        if block[0] > state.get::<Module>(function - 1)?.most_threads {
            return Err(Failure::Status(1));
        }
        let (shared_bytes, arguments) = (shared_bytes as usize, arguments.to_vec());
        Ok(Self { function, grid, threads: block[0], cluster: 1, shared_bytes, arguments })
    }

    /// The kernel may touch the allocations that its arguments point into.
    pub fn bound<T>(&self, state: &State, then: impl FnOnce(&Launch<'_>) -> ketch_device::Result<T>) -> Outcome<T> {
        let Self { grid, threads, cluster, shared_bytes, ref arguments, .. } = *self;
        let reached = arguments.iter().filter_map(|&word| state.allocation(word as usize));
        let reached = reached.filter(|(_, found)| found.device == CURRENT.get());
        let footprint: &Vec<_> =
            &reached.map(|(start, found)| Span::contiguous(Access::Write, start, found.bytes)).collect();
        let function = &state.get::<Module>(self.function - 1)?.function;
        Ok(then(&Launch {
            function,
            grid,
            threads,
            cluster,
            shared_bytes,
            pdl: false,
            arguments,
            footprint,
            streamed: None,
        })?)
    }
}

impl State {
    /// # Safety
    /// A whole code object lies there.
    pub unsafe fn load_module(&mut self, image: *const u8) -> Outcome<usize> {
        self.forbid_capture()?;
        // SAFETY: the caller's promise.
        let object = unsafe { CodeObject::read(image) }.ok_or(Failure::Status(200))?;
        let gpu = self.device().facts().spec;
        if object.arch != gpu.arch && !(object.is_ptx && gpu.restricted_to(object.arch).is_some()) {
            return Err(Failure::Status(209));
        }
        // SAFETY: the stand-in's compiler made the code.
        let function = unsafe { self.device().load(object.code, object.entry, gpu.shared_bytes_per_block) }?;
        let argument_words = function.argument_bytes().unwrap() / 8;
        Ok(self.add(Module { function, most_threads: object.most_threads, argument_words }))
    }

    /// # Safety
    /// The name is a C string.
    pub unsafe fn function_of(&self, module: usize, name: *const c_char) -> Outcome<usize> {
        // SAFETY: the caller's promise.
        let is_named =
            unsafe { CStr::from_ptr(name) }.to_bytes() == self.get::<Module>(module)?.function.entry().as_bytes();
        is_named.then_some(module + 1).ok_or(Failure::Status(500))
    }
}
