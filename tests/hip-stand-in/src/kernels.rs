//! HIP's modules and launches.

use std::ffi::{CStr, c_char};
use std::slice;

use ketch_device::{Access, Function, Launch, Span};

use crate::graphs::Work;
use crate::hiprtc::CodeObject;
use crate::state::{CURRENT, State};
use crate::{Failure, Outcome};

/// A function's handle is one more than its module's.
struct Module {
    function: Function,
    most_threads: usize,
}

#[derive(Clone)]
pub struct Dispatch {
    pub function: usize,
    grid: [usize; 3],
    threads: usize,
    shared_bytes: usize,
    arguments: Vec<u64>,
}

/// `hipKernelNodeParams`, which also holds all that a direct launch is given.
#[repr(C)]
pub struct Parameters {
    block: [u32; 3],
    extra: *const usize,
    function: usize,
    grid: [u32; 3],
    each_argument: usize,
    shared_bytes: u32,
}

impl Dispatch {
    /// # Safety
    /// `extra` is a list as HIP describes it.
    pub unsafe fn new(state: &State, parameters: &Parameters) -> Outcome<Self> {
        let Parameters { block, extra, function, grid, each_argument, shared_bytes } = *parameters;
        require!(each_argument == 0 && !extra.is_null(), "the arguments are not given as one buffer");
        require!(block[1..] == [1, 1], "a block of {block:?}");
        // SAFETY: the caller's promise.
        let arguments = unsafe {
            let list = extra.cast::<[usize; 5]>().read();
            require!([list[0], list[2], list[4]] == [1, 2, 3], "the list of extras is {list:x?}");
            slice::from_raw_parts(list[1] as *const u64, *(list[3] as *const usize) / 8).to_vec()
        };
        let (grid, threads) = (grid.map(|size| size as usize), block[0] as usize);
        if threads > state.get::<Module>(function - 1)?.most_threads {
            return Err(Failure::Status(1));
        }
        Ok(Self { function, grid, threads, shared_bytes: shared_bytes as usize, arguments })
    }

    /// The kernel may touch the allocations that its arguments point into.
    pub fn bound<T>(&self, state: &State, then: impl FnOnce(&Launch<'_>) -> ketch_device::Result<T>) -> Outcome<T> {
        let Self { grid, threads, shared_bytes, ref arguments, .. } = *self;
        let reached = arguments.iter().filter_map(|&word| state.allocation(word as usize));
        let reached = reached.filter(|(_, found)| found.device == CURRENT.get());
        let footprint: &Vec<_> =
            &reached.map(|(start, found)| Span::contiguous(Access::Write, start, found.bytes)).collect();
        let function = &state.get::<Module>(self.function - 1)?.function;
        Ok(then(&Launch { function, grid, threads, cluster: 1, shared_bytes, early: false, arguments, footprint })?)
    }
}

exports! {
    state;
    fn hipModuleLoadData(module: *mut usize, image: *const u8) {
        state.forbid_capture()?;
        let object = CodeObject::read(image).ok_or(Failure::Status(200))?;
        let arch = state.device().facts().arch;
        if object.arch != arch {
            return Err(Failure::Status(209));
        }
        let function = state.device().load(object.code, object.entry, arch.shared_bytes_per_block())?;
        *module = state.add(Module { function, most_threads: object.most_threads });
    }
    fn hipModuleUnload(module: usize) { state.remove::<Module>(module)? }
    fn hipModuleGetFunction(function: *mut usize, module: usize, name: *const c_char) {
        if CStr::from_ptr(name).to_bytes() != state.get::<Module>(module)?.function.entry().as_bytes() {
            return Err(Failure::Status(500));
        }
        *function = module + 1;
    }
    fn hipModuleLaunchKernel(
        function: usize, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: usize, each_argument: usize, extra: *const usize,
    ) {
        let (block, grid) = ([block_x, block_y, block_z], [grid_x, grid_y, grid_z]);
        let dispatch = Dispatch::new(state, &Parameters { block, extra, function, grid, each_argument, shared_bytes })?;
        state.enqueue(stream, Work::Launch(dispatch))?
    }
}
