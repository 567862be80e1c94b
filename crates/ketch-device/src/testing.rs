//! What the tests of this crate and of those above it share.

use std::io::Write;
use std::{env, io, thread};

use crate::{Arch, Toolchain};

/// One AMD architecture of each kind, or none if there is no hiprtc, in which case it says that the test is skipped.
///
/// # Panics
/// If there is none and `KETCH_REQUIRE_HIPRTC` is set.
pub fn hiprtc_test_archs() -> Vec<Arch> {
    let archs = [0x90c, 0x90a, 0x942, 0x1030, 0x1103, 0x1201].map(|gfx| Arch::Amd { gfx });
    let Err(why) = archs.iter().try_for_each(|&arch| Toolchain::Hiprtc.require(arch)) else { return archs.into() };
    assert!(env::var_os("KETCH_REQUIRE_HIPRTC").is_none(), "{why}");
    // The test harness hides what `eprintln!` writes.
    let _ = writeln!(io::stderr(), "SKIPPED {}: {why}", thread::current().name().unwrap_or_default());
    Vec::new()
}

/// Runs each function, which takes a device, as one test on the simulator and one on a GPU.
#[macro_export]
macro_rules! on_each_device {
    ($($test:ident),+ $(,)?) => {
        /// For a further device to run.
        #[allow(dead_code)]
        pub(crate) const DEVICE_TESTS: &[fn(&$crate::Device)] = &[$($test),+];
        mod sim {
            $(#[test]
            fn $test() {
                super::$test(&$crate::Device::sim(Default::default()));
            })+
        }
        mod cuda {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $test() {
                super::$test(&$crate::Device::cuda(0).unwrap());
            })+
        }
    };
}
