//! The `ketch` command on the target `hip`, over the stand-in. `cargo test --workspace` builds the command.

use std::process::Command;
use std::{env, fs};

use ketch_onnx::testing::Sketch;
use tempfile::TempDir;

const BRANCHES: &str = "input x f32[8,40]; input w f32[40,24]; p = MatMul x w; s = Softmax p; t = Tanh x; output s t";

/// An installation of the stand-in, which also holds a model as `m.onnx`.
struct Machine {
    root: TempDir,
    failing: &'static str,
}

impl Machine {
    fn new(failing: &'static str) -> Self {
        let root = ketch_hip_stand_in::install();
        fs::write(root.path().join("m.onnx"), Sketch::new(17, BRANCHES).bytes()).unwrap();
        Self { root, failing }
    }

    /// Its exit status, and all that it printed.
    fn ketch(&self, arguments: &str) -> (Option<i32>, String) {
        let mut command = Command::new(env::current_exe().unwrap().parent().unwrap().with_file_name("ketch"));
        command.current_dir(&self.root).env("ROCM_PATH", self.root.path()).env("KETCH_STAND_IN_FAILS", self.failing);
        if self.failing.starts_with("hiprtc") {
            command.env("KETCH_CACHE", self.root.path().join("cache"));
        }
        let done = command.env("CUDA_VISIBLE_DEVICES", "").env_remove("KETCH_LOG").args(arguments.split(' ')).output();
        let done = done.expect("the ketch command has not been built");
        (done.status.code(), String::from_utf8([done.stdout, done.stderr].concat()).unwrap())
    }

    fn expect(&self, status: i32, arguments: &str, wanted: &[&str]) -> String {
        let (actual, said) = self.ketch(arguments);
        assert!(
            actual == Some(status) && wanted.iter().all(|part| said.contains(part)),
            "{arguments}: {actual:?}\n{said}"
        );
        said
    }
}

#[test]
fn each_gpu_passes_the_check_with_graphs() {
    for device in 0..ketch_hip_stand_in::GPUS.len() {
        let arguments = format!("check --target hip --device {device}");
        let said = Machine::new("").expect(0, &arguments, &[&format!("Stand-in {device}"), " 0 failed"]);
        assert!(!said.contains("one by one"), "{said}");
    }
}

#[test]
fn the_libraries_are_used_only_when_asked_for() {
    let machine = Machine::new("");
    machine.expect(0, "check --target hip --libraries always", &[" 0 failed"]);
    machine.expect(0, "bench m.onnx --target hip --libraries always --runs 1 --profile", &["hipBLASLt 0"]);
    machine.expect(0, "bench m.onnx --target hip --device 2 --libraries always --runs 1 --profile", &["rocBLAS 0"]);
    let refusing = Machine::new("rocblas_create_handle");
    refusing.expect(1, "verify m.onnx --target hip --device 2 --libraries always", &["rocblas_create_handle failed"]);
}

#[test]
fn the_libraries_take_8_bit_integers_and_leave_float64_pools() {
    let machine = Machine::new("");
    let model = "input x i8[1,16,6,6]; input w i8[8,16,3,3]; input a i8[20,32]; input b i8[32,12]; input d f64[1,3,6,6]
        c = ConvInteger x w; p = MatMulInteger a b; m = MaxPool d kernel_shape=[2,2]; output c p m";
    fs::write(machine.root.path().join("m.onnx"), Sketch::new(17, model).bytes()).unwrap();
    for (device, products) in [(1, "hipBLASLt 0"), (2, "rocBLAS 0")] {
        let options = format!("m.onnx --target hip --device {device} --libraries always");
        machine.expect(0, &format!("verify {options}"), &["hip agrees with ref"]);
        let said = machine.expect(0, &format!("bench {options} --runs 1 --profile"), &[products]);
        assert_eq!(said.matches("MIOpen 0").count(), 1, "{said}");
    }
}

#[test]
fn compile_dumps_with_no_engine() {
    let machine = Machine::new("hipInit");
    machine.expect(0, "compile m.onnx --target hip --arch gfx1103 --dump d", &["kernels for hip gfx1103"]);
    for file in ["launches.json", "kernels/000_product_plain.hip", "kernels/000_product_plain.hsaco"] {
        assert!(machine.root.path().join("d").join(file).exists(), "{file}");
    }
    machine.expect(2, "compile m.onnx --arch gfx1103", &["--output"]);
}

#[test]
fn only_a_gpu_with_memory_of_its_own_needs_copies() {
    let machine = Machine::new("hipMemcpyAsync");
    machine.expect(0, "verify m.onnx --target hip --device 0", &["hip agrees with ref"]);
    machine.expect(1, "verify m.onnx --target hip --device 1", &["hipMemcpyAsync"]);
}

#[test]
fn auto_and_devices_know_amd() {
    let machine = Machine::new("");
    machine.expect(0, "verify m.onnx", &["using hip, since there is a GPU: Stand-in 0", "hip agrees with ref"]);
    machine.expect(0, "devices", &["hip 1", "Stand-in 1, gfx90a", "hiprtc 7.0.0", "MIOpen"]);
    machine.expect(1, "verify m.onnx --target hip --device 3", &["there is no AMD GPU 3"]);
    machine.expect(1, "verify m.onnx --arch gfx1201", &["is gfx1103, not gfx1201"]);
    machine.expect(1, "verify m.onnx --target hip --arch sm_80", &["sm_80 is an architecture of the target cuda"]);
}

#[test]
fn a_saved_engine_runs_on_its_own_gpu_and_on_another() {
    let machine = Machine::new("");
    machine.expect(0, "compile m.onnx --arch gfx1103 -o m.ketch", &["kernels for hip gfx1103"]);
    machine.expect(0, "verify m.ketch --target hip --device 1", &["hip agrees with ref"]);
    let without_compiler = Machine { failing: "hiprtcCompileProgram", ..machine };
    without_compiler.expect(0, "verify m.ketch --target hip", &["hip agrees with ref"]);
}

#[test]
fn steps_are_launched_directly_if_graphs_fail() {
    let during = ["hipStreamBeginCapture", "hipStreamGetCaptureInfo_v2", "hipStreamEndCapture"];
    for function in during.into_iter().chain(["hipGraphInstantiateWithFlags"]) {
        let said = Machine::new(function).expect(0, "verify m.onnx --target hip", &[function, "hip agrees with ref"]);
        assert_eq!(said.matches("launching steps one by one").count(), 1, "{said}");
    }
    Machine::new("hipGraphExecKernelNodeSetParams").expect(0, "check --target hip", &["one by one", " 0 failed"]);
}

#[test]
fn a_compiler_that_crashes_is_an_error() {
    Machine::new("hiprtcCompileProgram").expect(1, "verify m.onnx --target hip", &["hiprtc's process died", "SIGABRT"]);
}
