//! Compiles a plan's kernels, which needs no GPU.

mod dump;

pub use dump::dump;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use ketch_device::{Arch, Cache, Key, Request, Toolchain};
use ketch_process::{Cancellation, parallel};
use rayon::prelude::*;

use crate::plan::{Kernel, Step, distinct_kernels};
use crate::{Error, Result};

/// Compiled kernels, each under a digest of its text, its options and its architecture.
pub type Code = BTreeMap<Key, Arc<[u8]>>;

/// Is told how many kernels are ready, and how many there are.
pub type Progress<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// Compiles for one kind of device.
#[derive(Clone, Debug)]
pub struct Compiler {
    /// What compiles.
    pub toolchain: Toolchain,
    /// What it compiles for.
    pub arch: Arch,
    /// Where code is kept between processes.
    pub cache: Cache,
}

impl Compiler {
    pub(crate) fn request<'a>(&self, kernel: &'a Kernel) -> Request<'a> {
        Request { source: &kernel.source, entry: &kernel.entry, arch: self.arch }
    }

    pub(crate) fn key(&self, kernel: &Kernel) -> Key {
        self.toolchain.key(&self.request(kernel))
    }

    /// The code of all these steps and no more, compiled in parallel. If `earlier` has it all, no compiler is needed.
    pub fn compile(&self, steps: &[Step], earlier: &Code, progress: Progress<'_>) -> Result<Code> {
        let code = self.compile_each(&distinct_kernels(steps).0, earlier, progress, &Cancellation::current())?;
        Ok(code.into_iter().collect())
    }

    pub(crate) fn compile_each(
        &self,
        kernels: &[&Kernel],
        earlier: &Code,
        progress: Progress<'_>,
        cancellation: &Cancellation,
    ) -> Result<Vec<(Key, Arc<[u8]>)>> {
        let done = Mutex::new(0);
        progress(0, kernels.len());
        let compile = |kernel: &Kernel| {
            if cancellation.is_requested() {
                return Err(Error::Cancelled);
            }
            let key = self.key(kernel);
            let code = match earlier.get(&key) {
                Some(code) => code.clone(),
                None => self.toolchain.compile(&self.request(kernel), &self.cache)?.into(),
            };
            let mut done = done.lock().unwrap_or_else(PoisonError::into_inner);
            *done += 1;
            progress(*done, kernels.len());
            Ok((key, code))
        };
        // The longest start first, so that no thread is left alone with one at the end.
        let mut order: Vec<_> = (0..kernels.len()).collect();
        order.sort_by_key(|&at| Reverse(kernels[at].source.len()));
        let numbered = |&at: &usize| Ok((at, compile(kernels[at])?));
        let codes: Result<BTreeMap<_, _>> = parallel(|| order.iter().par_bridge().map(numbered).collect());
        Ok(codes?.into_values().collect())
    }
}
