//! For Ketch's tests: one shared library that stands in for AMD's HIP, hiprtc, rocBLAS, hipBLASLt and MIOpen.
//!
//! It runs everything on the simulator. What the real libraries are sure to refuse, it refuses with their status. Any
//! other wrong use ends the process with a message, so that no test can miss it. It shares no declaration and no
//! constant with the code that calls it.
//!
//! `KETCH_STAND_IN_FAILS` names a function that is to fail.

#![allow(non_snake_case, clippy::too_many_arguments, reason = "the functions are AMD's")]

/// Ends the call as a wrong use unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Failure::WrongUse(format!($($message)+)));
        }
    };
}

/// Exports functions that return a status, each with the state at hand.
macro_rules! exports {
    ($state:ident; $(fn $name:ident($($argument:ident: $ty:ty),* $(,)?) $body:block)+) => {
        $(#[unsafe(no_mangle)]
        #[allow(unused_unsafe, unused_variables)]
        pub(crate) unsafe extern "C" fn $name($($argument: $ty),*) -> i32 {
            $crate::answer(stringify!($name), |$state| {
                // SAFETY: the caller passes pointers as AMD's header describes them.
                unsafe { $body };
                Ok(())
            })
        })+
    };
}

mod blas;
mod graphs;
mod hiprtc;
mod kernels;
mod miopen;
mod runtime;
mod state;

use std::os::unix::fs::symlink;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::{env, fs, process};

use state::State;
use tempfile::TempDir;

/// The architectures of its GPUs, in order.
pub const GPUS: [&str; 3] = ["gfx1103", "gfx90a:sramecc+:xnack-", "gfx1030"];

/// A folder to set `ROCM_PATH` to, in which this library has the names of ROCm 7's.
///
/// # Panics
/// Unless it is called from a test that depends on this crate.
pub fn install() -> TempDir {
    let library = env::current_exe().unwrap().with_file_name("libketch_hip_stand_in.so");
    assert!(library.exists(), "{library:?} has not been built");
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("lib");
    fs::create_dir(&folder).unwrap();
    for name in ["amdhip64.so.7", "hiprtc.so.7", "rocblas.so.5", "hipblaslt.so.1", "MIOpen.so.1"] {
        symlink(&library, folder.join(format!("lib{name}"))).unwrap();
    }
    root
}

enum Failure {
    Status(i32),
    WrongUse(String),
}

type Outcome<T = ()> = Result<T, Failure>;

impl From<ketch_device::Error> for Failure {
    fn from(error: ketch_device::Error) -> Self {
        match error {
            ketch_device::Error::OutOfMemory { .. } => Self::Status(2),
            error => Self::WrongUse(error.to_string()),
        }
    }
}

fn is_to_fail(function: &str) -> bool {
    env::var_os("KETCH_STAND_IN_FAILS").is_some_and(|name| name == function)
}

fn answer(function: &str, work: impl FnOnce(&mut State) -> Outcome) -> i32 {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(|| Mutex::new(State::new()));
    const NOT_SUPPORTED: i32 = 801;
    let mut state = STATE.lock().unwrap_or_else(PoisonError::into_inner);
    if is_to_fail(function) {
        if function == "hipStreamEndCapture" {
            state.take_capture();
        }
        return NOT_SUPPORTED;
    }
    match work(&mut state) {
        Ok(()) => 0,
        Err(Failure::Status(status)) => status,
        Err(Failure::WrongUse(_)) if cfg!(test) => -1,
        Err(Failure::WrongUse(what)) => {
            eprintln!("wrong use of {function}: {what}");
            process::abort()
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::graphs::*;
    use crate::runtime::*;

    #[test]
    fn wrong_use_is_caught() {
        let (mut stream, mut event, mut memory, mut graph, mut time) = (0, 0, 0, 0, 0.0);
        // SAFETY: every pointer is to a local.
        unsafe {
            assert_eq!(hipStreamCreateWithFlags(&mut stream, 1), 0);
            assert_eq!(hipEventCreateWithFlags(&mut event, 2), 0);
            assert_eq!(hipMalloc(&mut memory, 8), 0);
            assert_eq!(hipEventRecord(stream, event), -1, "handles of the wrong kinds");
            assert_eq!(hipHostFree(memory), -1, "the wrong way to free");
            assert_eq!((hipEventRecord(event, stream), hipEventElapsedTime(&mut time, event, event)), (0, -1));
            assert_eq!((hipSetDevice(1), hipMemsetAsync(memory, 0, 8, stream), hipSetDevice(0)), (0, -1, 0));
            assert_eq!((hipMemsetAsync(memory, 0, 9, stream), hipStreamSynchronize(stream)), (0, -1));
            assert_eq!((hipStreamBeginCapture(stream, 1), hipFree(memory)), (0, -1));
            assert_eq!((hipStreamEndCapture(stream, &mut graph), hipFree(memory), hipFree(memory)), (0, 0, -1));
        }
    }
}
