//! Ketch beside another library that uses the same GPU, as PyTorch does. The test plays that library.

use std::thread;

use ketch::memory::{Buffer, MemoryKind, Stream};
use ketch::{DType, Engine, ErrorKind, Libraries, Model, Options, Session, Target, Tensor};
use ketch_onnx::testing::{Sketch, tensor};
use ketch_stand_in::{Installation, Neighbour};

/// At least two kernels, with memory between them.
const CENTRED: &str =
    "input x f32[n,4]; m = ReduceMean x axes=[1]; c = Sub x m; t = Transpose c; y = MatMul t x; output y";
const GLOBAL_MODE: usize = 0;

#[derive(Clone, Copy, PartialEq)]
enum Vendor {
    Nvidia,
    Amd,
}

struct Gpu {
    vendor: Vendor,
    driver: Neighbour,
}

/// Runs a test on the second GPU of each vendor. No function has the name that tells their processes apart.
fn on_each_vendor(test: impl Fn(&Gpu)) {
    let cuda = || {
        let root = Installation::link_only("lib/libcuda.so.1");
        root.link("lib/libnvrtc.so.13");
        root
    };
    Installation::run_test(cuda, "NVIDIA", || {
        test(&Gpu { vendor: Vendor::Nvidia, driver: Neighbour::open("libcuda.so.1") })
    });
    let amd = || test(&Gpu { vendor: Vendor::Amd, driver: Neighbour::open("libamdhip64.so.7") });
    Installation::run_test(Installation::rocm, "AMD", amd);
}

impl Gpu {
    fn options(&self) -> Options {
        Options::default().target(if self.vendor == Vendor::Amd { Target::Hip } else { Target::Cuda }).device(1)
    }

    fn compile(&self, model: &str) -> Engine {
        compile(model, &self.options())
    }

    /// Calls a function by CUDA's name or by HIP's, with `Self::OUT` standing for a result, which it gives.
    fn call(&self, names: [&str; 2], arguments: &[usize]) -> usize {
        let (name, mut result) = (names[self.vendor as usize], 0);
        let out = &raw mut result as usize;
        let arguments: Vec<_> = arguments.iter().map(|&word| if word == Self::OUT { out } else { word }).collect();
        // SAFETY: each caller passes what the function takes.
        assert_eq!(unsafe { self.driver.call(name, &arguments) }, 0, "{name}");
        result
    }

    const OUT: usize = usize::MAX;

    fn current(&self) -> usize {
        self.call(["cuCtxGetCurrent", "hipGetDevice"], &[Self::OUT])
    }

    fn select(&self, device: usize) {
        let context = || self.call(["cuDevicePrimaryCtxRetain", ""], &[Self::OUT, device]);
        self.call(["cuCtxSetCurrent", "hipSetDevice"], &[if self.vendor == Vendor::Amd { device } else { context() }]);
    }

    /// As `torch.cuda.graph` does. Gives the executable graph.
    fn capture(&self, stream: &Stream, work: impl FnOnce()) -> usize {
        self.select(1);
        self.call(["cuStreamBeginCapture_v2", "hipStreamBeginCapture"], &[stream.as_raw(), GLOBAL_MODE]);
        work();
        let graph = self.call(["cuStreamEndCapture", "hipStreamEndCapture"], &[stream.as_raw(), Self::OUT]);
        let executable =
            self.call(["cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags"], &[Self::OUT, graph, 0]);
        self.call(["cuGraphDestroy", "hipGraphDestroy"], &[graph]);
        executable
    }

    fn replay(&self, executable: usize, stream: &Stream) {
        self.call(["cuGraphLaunch", "hipGraphLaunch"], &[executable, stream.as_raw()]);
        stream.synchronize().unwrap();
    }
}

fn compile(model: &str, options: &Options) -> Engine {
    Model::from_bytes(Sketch::new(17, model).bytes()).unwrap().compile(options).unwrap()
}

fn input(rows: usize, seed: usize) -> Tensor {
    Tensor::new(&[rows, 4], &Vec::from_iter((0..4 * rows).map(|at| ((at * at + seed) % 7) as f32))).unwrap()
}

/// Every number in the model is exact.
fn expected(x: Tensor) -> Vec<u8> {
    let mut reference = compile(CENTRED, &Options::default().target(Target::Ref)).session().unwrap();
    reference.run([("x", x)]).unwrap()[0].bytes().to_vec()
}

fn check_run(session: &mut Session, rows: usize) {
    assert_eq!(session.run([("x", input(rows, 0))]).unwrap()[0].bytes(), expected(input(rows, 0)));
}

fn enqueue(session: &mut Session, stream: &Stream, x: &Buffer, y: &Buffer) -> ketch::Result<()> {
    session.enqueue(stream, [("x", &x.view(DType::F32, &[2, 4])?)], [("y", &y.view(DType::F32, &[4, 4])?)])
}

#[test]
fn a_thread_keeps_its_current_gpu_or_its_lack_of_one() {
    on_each_vendor(|gpu| {
        for selected in [None, Some(2)] {
            selected.into_iter().for_each(|device| gpu.select(device));
            let before = gpu.current();
            check_run(&mut gpu.compile(CENTRED).session().unwrap(), 2);
            assert_eq!(gpu.current(), before);
        }
    });
}

/// A capture is all that another thread's wait for the whole device could spoil, or be refused for.
#[test]
fn graphs_are_made_with_no_capture() {
    on_each_vendor(|gpu| {
        let mut session = gpu.compile(CENTRED).session().unwrap();
        [2, 3, 5].into_iter().for_each(|rows| check_run(&mut session, rows));
        let count = |names: [_; 2]| gpu.driver.count(names[gpu.vendor as usize]);
        assert_eq!(count([c"cuGraphLaunch", c"hipGraphLaunch"]), 3);
        assert_eq!(count([c"cuStreamBeginCapture_v2", c"hipStreamBeginCapture"]), 0);
    });
}

#[test]
fn a_run_becomes_part_of_the_callers_graph_which_keeps_it_alive() {
    on_each_vendor(|gpu| {
        let device = ketch::memory::Device::open(&gpu.options()).unwrap();
        let (stream, x) = (device.stream().unwrap(), device.upload(MemoryKind::Device, &input(2, 0)).unwrap());
        let results = [(); 2].map(|()| device.allocate(MemoryKind::Device, 64).unwrap());
        let (live, mut session) = (gpu.driver.count(c"live objects"), gpu.compile(CENTRED).session().unwrap());
        let graph =
            gpu.capture(&stream, || results.iter().for_each(|y| enqueue(&mut session, &stream, &x, y).unwrap()));
        let replay = |seed| {
            x.write(0, input(2, seed).bytes()).unwrap();
            gpu.replay(graph, &stream);
            for y in &results {
                assert_eq!(y.view(DType::F32, &[4, 4]).unwrap().to_tensor().unwrap().bytes(), expected(input(2, seed)));
            }
        };
        replay(1);
        check_run(&mut session, 200);
        replay(2);
        drop(session);
        replay(3);
        let with_graph = gpu.driver.count(c"live objects");
        gpu.call(["cuGraphExecDestroy", "hipGraphExecDestroy"], &[graph]);
        drop(gpu.compile(CENTRED).session());
        // The device's own stream has kept an event or two for reuse.
        let left = gpu.driver.count(c"live objects");
        assert!(left <= live + 2 && with_graph > live + 6, "{live} objects, then {with_graph}, then {left}");
    });
}

#[test]
fn a_fault_in_the_callers_graph_is_reported() {
    on_each_vendor(|gpu| {
        let engine = gpu.compile("input x f32[3]; input i i64[1]; y = Gather x i; output y");
        let (device, mut session) = (engine.device().unwrap(), engine.session().unwrap());
        let [x, i, y] = [12, 8, 4].map(|bytes| device.allocate(MemoryKind::Device, bytes).unwrap());
        let views = [x.view(DType::F32, &[3]), i.view(DType::I64, &[1]), y.view(DType::F32, &[1])].map(Result::unwrap);
        let (stream, inputs) = (device.stream().unwrap(), [("x", &views[0]), ("i", &views[1])]);
        let graph = gpu.capture(&stream, || session.enqueue(&stream, inputs, [("y", &views[2])]).unwrap());
        i.write(0, &3i64.to_le_bytes()).unwrap();
        gpu.replay(graph, &stream);
        assert!(session.wait().unwrap_err().to_string().contains("Gather"));
    });
}

#[test]
fn a_capture_outlives_a_refused_model_and_runs_on_other_threads() {
    on_each_vendor(|gpu| {
        let engine = gpu.compile("input x f32[2,4]; y = NonZero x; output y");
        let (device, mut session) = (engine.device().unwrap(), engine.session().unwrap());
        let (stream, x) = (device.stream().unwrap(), device.allocate(MemoryKind::Device, 64).unwrap());
        gpu.capture(&stream, || {
            let refusal = enqueue(&mut session, &stream, &x, &x).unwrap_err();
            assert!(refusal.kind() == ErrorKind::Unsupported && refusal.to_string().contains("being captured"));
            thread::scope(|scope| _ = scope.spawn(|| check_run(&mut gpu.compile(CENTRED).session().unwrap(), 2)));
        });
    });
}

/// The stand-in ends the process if a handle has two users.
#[test]
fn no_hipblaslt_handle_serves_two_sessions() {
    Installation::run_test(Installation::rocm, "", || {
        let gpu = Gpu { vendor: Vendor::Amd, driver: Neighbour::open("libamdhip64.so.7") };
        let engine = compile(CENTRED, &gpu.options().libraries(Libraries::Always).shape("x", &[2, 4]));
        let handles = [(); 3].map(|()| {
            let mut sessions = [(); 2].map(|()| engine.session().unwrap());
            sessions.iter_mut().for_each(|session| check_run(session, 2));
            gpu.driver.count(c"hipblasLtCreate")
        });
        assert!(handles[0] > 2 && handles == [handles[0]; 3], "those of dropped sessions are not reused: {handles:?}");
    });
}

#[test]
fn weights_that_l2_cannot_keep_are_evicted_first() {
    on_each_vendor(|gpu| {
        if gpu.vendor == Vendor::Amd {
            return;
        }
        // The first GPU is an sm_86, with a few MiB of L2.
        for (columns, windows) in [(96, 0), (1536, 1)] {
            let weights = tensor(&format!("f32[1024,{columns}] {}", "1 2 3 ".repeat(1024 * columns / 3)));
            let sketch = Sketch::new(17, "input x f32[1,1024]; y = MatMul x w; output y").weights("w", &weights);
            let engine = Model::from_bytes(sketch.bytes()).unwrap().compile(&gpu.options().device(0)).unwrap();
            let x = Tensor::zeros(DType::F32, &[1, 1024]).unwrap();
            engine.session().unwrap().run([("x", x)]).unwrap();
            assert_eq!(gpu.driver.count(c"streaming windows"), windows);
        }
    });
}
