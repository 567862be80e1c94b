//! Failures on demand, which test the paths that a healthy GPU never takes.

use std::env;

use crate::{Error, Result};

/// What a simulated device can be told to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// Making memory, a registration, a stream, an event or a graph.
    Allocation,
    /// A copy or a fill.
    Copy,
    /// A launch, a library's call, a replay, or a change to a captured launch.
    Launch,
    /// Compiling a kernel. It shows when the code is loaded, so that the cache cannot hide it.
    Compile,
    /// A launch that takes the device with it, so that all later work fails too.
    Loss,
}

/// The failure that is to come.
#[derive(Default)]
pub(super) struct Failures {
    /// With the number of such operations that succeed first.
    pending: Option<(Failure, usize)>,
    is_lost: bool,
}

impl Failures {
    /// What `KETCH_SIM_FAIL` asks for, such as `launch=3`.
    pub fn from_environment() -> Self {
        let Some(text) = env::var("KETCH_SIM_FAIL").ok().filter(|text| !text.is_empty()) else {
            return Self::default();
        };
        let parse = |(name, after): (&str, &str)| {
            let all = [Failure::Allocation, Failure::Copy, Failure::Launch, Failure::Compile, Failure::Loss];
            all.into_iter().find(|kind| format!("{kind:?}").eq_ignore_ascii_case(name)).zip(after.parse().ok())
        };
        let pending = text.split_once('=').and_then(parse);
        if pending.is_none() {
            tracing::warn!("KETCH_SIM_FAIL is ignored: expected allocation, copy, launch, compile or loss, then =N");
        }
        Self { pending, is_lost: false }
    }

    /// Says whether the failure before it was still to come.
    pub fn replace(&mut self, next: Option<(Failure, usize)>) -> bool {
        std::mem::replace(&mut self.pending, next).is_some()
    }

    pub fn check_alive(&self) -> Result<()> {
        if self.is_lost { Err(Error::Lost("a simulated loss".to_owned())) } else { Ok(()) }
    }

    /// Counts an operation, and says whether it is the one to fail.
    pub fn strikes(&mut self, kind: Failure) -> Result<bool> {
        self.is_lost |= kind == Failure::Launch && self.is_due(Failure::Loss);
        self.check_alive().map(|()| self.is_due(kind))
    }

    /// As [`Self::strikes`], where the failure is the driver's.
    pub fn pass(&mut self, kind: Failure) -> Result<()> {
        if self.strikes(kind)? { Err(Error::Driver(format!("a simulated failure: {kind:?}"))) } else { Ok(()) }
    }

    fn is_due(&mut self, kind: Failure) -> bool {
        let Some((_, after)) = self.pending.filter(|pending| pending.0 == kind) else { return false };
        self.pending = after.checked_sub(1).map(|after| (kind, after));
        after == 0
    }
}
