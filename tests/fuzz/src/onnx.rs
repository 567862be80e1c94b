//! A model, from its bytes to a run on `ref`, then to one on `cpu` and to a GPU's plan.

use ketch::diagnostics::{Format, Stage, stage};
use ketch::{Error, ErrorKind, Extent, Model, Options, Port, Precision, Result, Target, Tensor};
use ketch_onnx::testing::Sketch;

/// A larger input would only make each try slower.
const MOST_ELEMENTS: usize = 1 << 12;
const MOST_STEPS: usize = 32;

pub fn seeds() -> Vec<Vec<u8>> {
    let classifier = "input x f32[n,2,5,5]; const w f32[3,2,3,3] 1 -2 0.5; const flat i64[2] 0 -1; const m f32[4,3] 1 2
        a = Conv x w pads=[1,1,1,1]; b = Relu a; c = MaxPool b kernel_shape=[5,5]; d = Reshape c flat
        e = Gemm d m transB=1; y = Softmax e axis=1; output y";
    let picker = "input x f32[6]; const k i64[1] 3; const starts i64[1] 1; const steps i64[1] -1
        v i = TopK x k; p = NonZero v; g = Gather x i; y = Slice g k starts _ steps; output y p";
    let looping = Sketch::new(17, "input x i32[2]; const n i64[] 20; y all = Loop n _ x; output y all")
        .subgraph("body", "input i i64[]; input c bool[]; input v i32[2]; w = Add v v; output c w v");
    [Sketch::new(17, classifier), Sketch::new(17, picker), looping].iter().map(Sketch::bytes).collect()
}

/// Small numbers, which also serve as indices and sizes.
fn input_for(port: &Port) -> Option<(String, Tensor)> {
    let size = |extent: &Extent| if let Extent::Fixed(size) = extent { *size } else { 2 };
    let shape: Vec<_> = port.shape.iter().flatten().map(size).collect();
    let count =
        shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size)).filter(|&n| n <= MOST_ELEMENTS)?;
    let numbers: Vec<_> = (1..=count).map(|position| (position % 3) as f32).collect();
    Some((port.name.clone(), Tensor::new(&shape, &numbers).ok()?.cast(port.dtype?).ok()?))
}

fn run(model: &Model, target: Target, inputs: &[(String, Tensor)]) -> Result<()> {
    let (mut session, mut steps) = (model.compile(&Options::default().target(target))?.session()?, 0..MOST_STEPS);
    session.stop_when(move || steps.next().is_none());
    session.run(inputs.iter().cloned()).map(drop)
}

fn check_refusal(error: Error) {
    assert!(error.kind() != ErrorKind::Internal && !error.to_string().contains(char::is_control), "{error:?}");
}

pub fn try_out(bytes: &[u8]) -> bool {
    let Ok(model) = Model::from_bytes(bytes).map_err(check_refusal) else { return false };
    let Some(inputs) = model.inputs().iter().map(input_for).collect::<Option<Vec<_>>>() else { return false };
    if run(&model, Target::Ref, &inputs).map_err(check_refusal).is_err() {
        return false;
    }
    // Planning runs the model on `cpu` with no limit on its steps.
    if run(&model, Target::Cpu, &inputs).map_err(check_refusal).is_ok() {
        let (arch, precision) = [("sm_90a", Precision::F16), ("gfx90a", Precision::F32)][bytes.len() % 2];
        let options = Options::default().arch(arch).precision(precision);
        _ = stage(&model, &options, &inputs, Stage::Plan, Format::Text).map_err(check_refusal);
    }
    true
}
