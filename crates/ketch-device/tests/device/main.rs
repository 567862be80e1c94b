//! Tests of the device interface. Those that hold for any device run on the simulator and, on request, on a GPU.

/// Runs each function, which takes a device, as one test on the simulator and one on a GPU.
macro_rules! on_each_device {
    ($($test:ident),+ $(,)?) => {
        mod sim {
            $(#[test]
            fn $test() {
                super::$test(&ketch_device::Device::sim(Default::default()));
            })+
        }
        mod cuda {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $test() {
                super::$test(&ketch_device::Device::cuda(0).unwrap());
            })+
        }
    };
}

mod dialect;
mod harness;
mod rules;
