//! Loaded kernels, and their launches.

use super::{Device, Owned};
use crate::command::RawLaunch;
use crate::error::ensure;
use crate::handle::Resource;
use crate::{Arch, GpuSpec, Result, Span, TensorMap, TmaMatrix};

/// A kernel that is ready to launch.
pub struct Function {
    pub(super) owned: Owned,
    entry: String,
    shared_bytes: usize,
}

/// A kernel with its grid and arguments.
#[derive(Clone, Copy)]
pub struct Launch<'a> {
    /// What to run.
    pub function: &'a Function,
    /// Blocks along x, y and z.
    pub grid: [usize; 3],
    /// Threads in a block.
    pub threads: usize,
    /// Blocks in a cluster, along z. One means no cluster.
    pub cluster: usize,
    /// Shared memory for each block.
    pub shared_bytes: usize,
    /// Whether it may start before its predecessor on the stream ends, where the GPU allows that.
    pub pdl: bool,
    /// The fields of the kernel's one parameter.
    pub arguments: &'a [u64],
    /// All the global memory that it may touch. The simulator holds it to this.
    pub footprint: &'a [Span],
    /// The position there of a run of bytes that L2 should evict before others, where the GPU takes such hints.
    pub streamed: Option<usize>,
}

impl Device {
    /// Loads a kernel whose launches ask for at most `shared_bytes`.
    ///
    /// # Safety
    /// `code` is what this device's toolchain made, since nothing checks that loading it does no harm.
    pub unsafe fn load(&self, code: &[u8], entry: &str, shared_bytes: usize) -> Result<Function> {
        let GpuSpec { arch, shared_bytes_per_block: most, .. } = self.facts().spec;
        ensure!(shared_bytes <= most, "kernel {entry} wants {shared_bytes} shared bytes, but {arch} has {most}");
        // SAFETY: the caller vouches for the code.
        let handle = unsafe { self.0.load(code, entry, shared_bytes) }?;
        Ok(Function { owned: self.own(Resource::Function, handle), entry: entry.to_owned(), shared_bytes })
    }

    /// The argument through which a kernel fetches a matrix.
    pub fn tensor_map(&self, matrix: &TmaMatrix) -> Result<TensorMap> {
        self.backend().tensor_map(matrix)
    }
}

impl Function {
    /// The kernel's name.
    pub fn entry(&self) -> &str {
        &self.entry
    }

    /// The size of its one parameter, which only the simulator knows.
    pub fn argument_bytes(&self) -> Option<usize> {
        self.owned.device.0.argument_bytes(self.owned.handle)
    }

    /// The most shared memory that a launch may ask for.
    pub fn shared_bytes(&self) -> usize {
        self.shared_bytes
    }

    /// The argument through which it fetches a matrix.
    pub fn tensor_map(&self, matrix: &TmaMatrix) -> Result<TensorMap> {
        self.owned.device.tensor_map(matrix)
    }
}

impl Launch<'_> {
    pub(super) fn raw(&self) -> RawLaunch<'_> {
        let Self { function, grid, threads, cluster, shared_bytes, pdl, arguments, footprint, streamed } = *self;
        let streamed = streamed.and_then(|position| footprint.get(position));
        let (gpu, entry, function) = (&function.owned.device.facts().spec, function.entry(), function.owned.handle);
        RawLaunch { gpu, entry, function, grid, threads, cluster, shared_bytes, pdl, arguments, footprint, streamed }
    }

    /// Holds a launch to the limits that every GPU of an architecture has.
    pub(super) fn check(&self, arch: Arch) -> Result<()> {
        const GRID: [usize; 3] = [i32::MAX as usize, 65535, 65535];
        const THREADS: usize = 1024;
        const ARGUMENTS: usize = 512;
        let Self { grid, threads, cluster, shared_bytes, .. } = *self;
        let name = self.function.entry();
        let grid_fits = grid.iter().zip(GRID).all(|(size, most)| (1..=most).contains(size));
        ensure!(grid_fits, "kernel {name} has a grid of {grid:?}, but sizes run from 1 to {GRID:?}");
        ensure!((1..=THREADS).contains(&threads), "kernel {name} has {threads} threads, not 1 to {THREADS}");
        let is_countable = !arch.is_amd() || grid[0] * threads <= u32::MAX as usize;
        ensure!(
            is_countable,
            "kernel {name} has {} blocks of {threads} threads, but {arch} counts them in 32 bits",
            grid[0]
        );
        let most = if arch.typical().has_clusters { 8 } else { 1 };
        ensure!((1..=most).contains(&cluster), "kernel {name} has clusters of {cluster}, but {arch} allows {most}");
        ensure!(grid[2] % cluster == 0, "kernel {name} has clusters of {cluster}, which do not divide {grid:?}");
        let most = self.function.shared_bytes();
        ensure!(shared_bytes <= most, "kernel {name} wants {shared_bytes} shared bytes, but was loaded for {most}");
        let words = self.arguments.len();
        ensure!(words <= ARGUMENTS, "kernel {name} has {words} arguments, but at most {ARGUMENTS} fit");
        Ok(())
    }
}
