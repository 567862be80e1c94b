//! The host holds a model's weights once, and a target packs them once. It is a program of its own, since it counts
//! all that the process allocates.

use std::alloc::{GlobalAlloc, Layout, System};
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Barrier, Mutex, MutexGuard, PoisonError};
use std::{fs, thread};

use ketch::diagnostics::relative_l2;
use ketch::{Engine, Model, Options, Precision, Session, Target, Tensor};
use ketch_onnx::proto::{OperatorSetIdProto, StringStringEntryProto};
use ketch_onnx::testing::Sketch;

static HELD: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The simulated device's memory is not the host's. Nothing else is aligned as it is.
fn on_host(layout: Layout) -> usize {
    if layout.align() == 256 { 0 } else { layout.size() }
}

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(HELD.fetch_add(on_host(layout), Relaxed) + on_host(layout), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.fetch_sub(on_host(layout), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Counts the bytes that are allocated from now on, in multiples of a model's size.
struct Meter {
    start: usize,
    size: usize,
}

impl Meter {
    fn new(size: usize) -> Self {
        PEAK.store(HELD.load(Relaxed), Relaxed);
        Self { start: HELD.load(Relaxed), size }
    }

    #[track_caller]
    fn check(&self, most_held: f64, highest_peak: f64) {
        let [held, peak] =
            [&HELD, &PEAK].map(|bytes| (bytes.load(Relaxed) as f64 - self.start as f64) / self.size as f64);
        assert!(held <= most_held && peak <= highest_peak, "{held:.2} times the model is held, and {peak:.2} was");
    }
}

/// No other test allocates while this is held.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Four branches of about equal size, with each kind of weights that is rearranged before it is packed: those that a
/// batch norm scales, merged ones, transposed ones and 4-bit codes.
fn sketch(width: usize) -> Sketch {
    let (wide, blocks, columns) = (9 * width, width / 32, 54 * width);
    let (channels, filters) = (width / 4, 4 * width);
    let text = format!(
        "input x f32[n,{width}]; const shape i64[4] 1 {channels} 2 -1
        t = Transpose x; image = Reshape t shape; c = Conv image filters pads=[1,1,1,1]
        normalized = BatchNormalization c gain shift shift variance
        q = MatMul x wq; k = MatMul x wk; v = MatMul x wv; qk = Mul q k; merged = Add qk v
        transposed = Gemm x rows transB=1
        unpacked = com.microsoft.MatMulNBits x codes scales K={width} N={columns} bits=4 block_size=32
        output normalized merged transposed unpacked"
    );
    let (mut sketch, mut random) = (Sketch::new(17, &text), fastrand::Rng::with_seed(0));
    sketch.model.opset_import.push(OperatorSetIdProto { domain: "com.microsoft".into(), version: 1 });
    let floats: [(&str, &[usize], f32); 9] = [
        ("filters", &[filters, channels, 3, 3], -0.5),
        ("gain", &[filters], 1.0),
        ("shift", &[filters], -0.5),
        ("variance", &[filters], 0.5),
        ("wq", &[width, wide / 3], -0.5),
        ("wk", &[width, wide / 3], -0.5),
        ("wv", &[width, wide / 3], -0.5),
        ("rows", &[wide, width], -0.5),
        ("scales", &[columns, blocks], -0.5),
    ];
    for (name, shape, least) in floats {
        let elements: Vec<_> = (0..shape.iter().product()).map(|_| least + random.f32()).collect();
        sketch = sketch.weights(name, &ketch_ir::Tensor::new(shape, &elements).unwrap());
    }
    let mut codes = vec![0; columns * blocks * 16];
    random.fill(&mut codes);
    sketch.weights("codes", &ketch_ir::Tensor::new(&[columns, blocks, 16], &codes).unwrap())
}

/// The width at which the model has 38 MB.
const LARGE: usize = 512;

#[derive(Clone, Copy, PartialEq)]
enum Stored {
    Inside,
    Outside,
    InEngine,
}

/// Writes the large model and opens it, and then removes its files. Opening must hold nothing but the weights.
fn open(stored: Stored) -> (Model, Meter) {
    let (folder, mut sketch) = (tempfile::tempdir().unwrap(), sketch(LARGE));
    let (size, mut path) = (sketch.bytes().len(), folder.path().join("m.onnx"));
    for tensor in sketch.graph.initializer.iter_mut().filter(|_| stored == Stored::Outside) {
        fs::write(folder.path().join(&tensor.name), std::mem::take(&mut tensor.raw_data)).unwrap();
        let location = StringStringEntryProto { key: "location".into(), value: tensor.name.clone().into() };
        (tensor.external_data, tensor.data_location) = (vec![location], 1);
    }
    fs::write(&path, sketch.bytes()).unwrap();
    drop(sketch);
    if stored == Stored::InEngine {
        let engine = Path::with_extension(&path, "ketch");
        ketch::save_engine(&path, &on(Target::Cpu), &engine).unwrap();
        path = engine;
    }
    let meter = Meter::new(size);
    let model = Model::open(path).unwrap();
    meter.check(1.02, 1.05);
    (model, meter)
}

fn on(target: Target) -> Options {
    Options::default().target(target).threads(2)
}

fn run(session: &mut Session, rows: usize, width: usize) -> Vec<Tensor> {
    let elements: Vec<_> = (0..rows * width).map(|i| (i * 37 % 101) as f32 / 101.0 - 0.5).collect();
    session.run([("x", Tensor::new(&[rows, width], &elements).unwrap())]).unwrap().into_tensors()
}

#[test]
fn a_gpus_weights_are_on_the_host_once_and_a_second_shape_packs_nothing() {
    let _alone = alone();
    for (stored, precision) in [(Stored::Inside, Precision::F16), (Stored::Outside, Precision::F32)] {
        let (model, meter) = open(stored);
        let options = on(Target::Sim).precision(precision).prepare([("x", &[20, LARGE][..])]);
        let once = model.compile(&options).unwrap().packed_bytes();
        assert!((meter.size / 2..meter.size * 21 / 20).contains(&once), "{once} bytes were packed");
        // That is one variant for each shape, and one for those between them.
        let engine = model.compile(&options.prepare([("x", &[24, LARGE][..])])).unwrap();
        assert_eq!(engine.packed_bytes(), once);
        meter.check(1.1, 1.5);
    }
}

#[test]
fn a_gpus_integer_weights_are_on_the_host_once() {
    const COLUMNS: usize = 1 << 16;
    let _alone = alone();
    // Unsigned codes with this zero point fit no signed byte, so they are moved into its range.
    let text = format!(
        "input x f32[20,{LARGE}]; const scale f32[] 0.01; const zero u8[] 100
        q = QuantizeLinear x scale zero; a = DequantizeLinear q scale zero; b = DequantizeLinear codes scale zero
        y = MatMul a b; output y"
    );
    let mut codes = vec![0u8; LARGE * COLUMNS];
    fastrand::Rng::with_seed(0).fill(&mut codes);
    let bytes =
        Sketch::new(17, &text).weights("codes", &ketch_ir::Tensor::new(&[LARGE, COLUMNS], &codes).unwrap()).bytes();
    let file = tempfile::Builder::new().suffix(".onnx").tempfile().unwrap();
    fs::write(&file, &bytes).unwrap();
    let meter = Meter::new(bytes.len());
    let engine = Model::open(file.path()).unwrap().compile(&on(Target::Sim)).unwrap();
    assert!((meter.size * 19 / 20..meter.size * 21 / 20).contains(&engine.packed_bytes()));
    meter.check(1.1, 1.5);
}

#[test]
fn the_cpu_packs_once_for_all_shapes_and_threads() {
    let _alone = alone();
    let (model, meter) = open(Stored::InEngine);
    let engine = model.compile(&on(Target::Cpu)).unwrap();
    let mut session = engine.session().unwrap();
    run(&mut session, 2, LARGE);
    let once = engine.packed_bytes();
    assert!((meter.size * 19 / 20..meter.size * 21 / 20).contains(&once), "{once} bytes were packed");
    [3, 4, 3, 1, 2].into_iter().for_each(|rows| drop(run(&mut session, rows, LARGE)));
    assert_eq!(engine.packed_bytes(), once);
    meter.check(2.2, 2.2);
    drop(session);
    meter.check(2.07, 2.2);
    drop(engine);

    // All these threads meet the weights unpacked.
    let (engine, start): (Engine, _) = (model.compile(&on(Target::Cpu)).unwrap(), Barrier::new(4));
    let first_run = |rows| {
        let mut session = engine.session().unwrap();
        start.wait();
        run(&mut session, rows, LARGE);
        session
    };
    let _sessions = thread::scope(|scope| {
        [1, 2, 2, 3].map(|rows| scope.spawn(move || first_run(rows))).map(|thread| thread.join().unwrap())
    });
    assert_eq!(engine.packed_bytes(), once);
    // Each has working memory of an eighth of this small model.
    meter.check(2.6, 2.6);
}

#[test]
fn weights_that_are_derived_as_they_are_packed_give_the_references_results() {
    const WIDTH: usize = 64;
    let _alone = alone();
    let model = Model::from_bytes(sketch(WIDTH).bytes()).unwrap();
    let outputs = |options: Options| run(&mut model.compile(&options).unwrap().session().unwrap(), 20, WIDTH);
    let expected = outputs(on(Target::Ref));
    for (options, tolerance) in [(on(Target::Cpu), 1e-5), (on(Target::Sim).precision(Precision::F16), 2e-3)] {
        for (found, expected) in outputs(options).iter().zip(&expected) {
            assert!(relative_l2(found, expected) < tolerance, "{found:?} is not {expected:?}");
        }
    }
}
