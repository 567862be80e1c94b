//! Loading and launching kernels. The device is current in each of these.

use std::ffi::{CString, c_uint};
use std::ptr;

use super::runtime::*;
use crate::backend::Handle;
use crate::error::ensure;
use crate::library::call;
use crate::{Error, Launch, Result};

/// A kernel with the module that it has to itself.
#[derive(Clone, Copy)]
pub struct Loaded {
    pub module: usize,
    pub function: Handle,
}

impl Loaded {
    /// # Safety
    /// As [`crate::Device::load`].
    pub unsafe fn new(runtime: &Runtime, code: &[u8], entry: &str) -> Result<Self> {
        ensure!(code.starts_with(b"\x7fELF"), "the code of kernel {entry} is not a code object");
        let name = CString::new(entry).map_err(|_| Error::Invalid(format!("{entry:?} cannot be a kernel's name")))?;
        let (mut module, mut function) = (0, 0);
        // SAFETY: the caller vouches for the code. The module is unloaded only if unused.
        unsafe {
            call!(runtime, hipModuleLoadData(&mut module, code.as_ptr().cast()))?;
            call!(runtime, hipModuleGetFunction(&mut function, module, name.as_ptr()))
                .inspect_err(|_| _ = (runtime.hipModuleUnload)(module))?;
        }
        Ok(Self { module, function })
    }
}

/// A launch that owns what it needs.
#[derive(Clone)]
pub struct Dispatch {
    pub entry: String,
    pub function: Handle,
    pub grid: [c_uint; 3],
    pub threads: c_uint,
    pub shared_bytes: c_uint,
    pub arguments: Vec<u64>,
}

impl Dispatch {
    pub fn new(launch: &Launch<'_>) -> Self {
        Self {
            entry: launch.function.entry().to_owned(),
            function: launch.function.owned.handle,
            grid: launch.grid.map(|size| size as c_uint),
            threads: launch.threads as c_uint,
            shared_bytes: launch.shared_bytes as c_uint,
            arguments: launch.arguments.to_vec(),
        }
    }

    /// Gives HIP's list that points at the arguments. An empty struct still takes a byte.
    fn with_extra<T>(&self, then: impl FnOnce(*const usize) -> T) -> T {
        let (first, bytes) = (self.arguments.first().unwrap_or(&0), size_of_val(&self.arguments[..]).max(1));
        let (first, bytes) = (ptr::from_ref(first) as usize, &raw const bytes as usize);
        then(
            [HIP_LAUNCH_PARAM_BUFFER_POINTER, first, HIP_LAUNCH_PARAM_BUFFER_SIZE, bytes, HIP_LAUNCH_PARAM_END]
                .as_ptr(),
        )
    }

    /// # Safety
    /// As [`crate::Stream::launch`].
    pub unsafe fn launch(&self, runtime: &Runtime, stream: Handle) -> Result<()> {
        let Self { function, grid: [x, y, z], threads, shared_bytes, .. } = *self;
        // SAFETY: the runtime copies the arguments before it returns.
        let status = self.with_extra(|extra| unsafe {
            (runtime.hipModuleLaunchKernel)(function, x, y, z, threads, 1, 1, shared_bytes, stream, ptr::null(), extra)
        });
        runtime.check(&self.entry, status)
    }

    /// # Safety
    /// The node is a launch of this function, in the graph that the executable one was made from.
    pub unsafe fn replace(&self, runtime: &Runtime, executable: usize, node: usize) -> Result<()> {
        self.with_extra(|extra| {
            let parameters = KernelNodeParams {
                block_dim: [self.threads, 1, 1],
                extra,
                func: self.function,
                grid_dim: self.grid,
                kernel_params: ptr::null(),
                shared_mem_bytes: self.shared_bytes,
            };
            // SAFETY: the caller's promise, and the runtime copies the parameters.
            unsafe { call!(runtime, hipGraphExecKernelNodeSetParams(executable, node, &parameters)) }
        })
    }
}
