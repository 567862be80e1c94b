//! Shape arithmetic, with fixed sizes and with symbols.

use ketch_ir::{DType, Scope, Shape, TensorType};
use ketch_onnx::testing::{Sketch, tensor};
use ketch_onnx::{ErrorKind, Input, import};

use crate::{import_for, open};

const CONSTANTS: &str = "input x f32[n,4,h]; const zero i64[] 0; const one i64[] 1; const two i64[] 2
    const first i64[1] 0; const second i64[1] 1; const rest i64[1] -1; const end i64[1] 9223372036854775807
    s = Shape x; n = Gather s zero; h = Gather s two; n1 = Unsqueeze n first; h1 = Unsqueeze h first";

/// Imports once with symbols, and checks the result against an import for each size that the guards admit.
#[test]
fn free_dimensions_stay_free() {
    for (text, expected, least_served) in [
        ("to = Concat n1 rest axis=0; y = Reshape x to", "[n,4*h]", 64),
        ("m = Mul n1 h1; to = Concat rest m axis=0; y = Reshape x to", "[4,h*n]", 64),
        ("y = Range one h one", "[h-1]", 64),
        ("y = Slice x second end rest", "[n,4,h-1]", 56),
        ("y = Slice x rest first rest rest", "[n,4,h-1]", 56),
        ("const w f32[6,4,3] 1; y = Conv x w pads=[1,1]", "[n,6,h]", 64),
        ("const k f32[3] 1 1 2; y = Resize x _ k mode=linear", "[n,4,2*h]", 64),
        ("const k f32[3] 1 1 1.1; y = Resize x _ k", "[n,4,div(h, 10)+h]", 64),
        ("const k f32[3] 1 1 0.7; y = Resize x _ k", "[n,4,div(7*h, 10)]", 64),
        ("const k i64[1] 4; const w i64[1] 10; to = Concat n1 k w axis=0; y = Resize x _ _ to", "[n,4,10]", 64),
        ("y = AveragePool x kernel_shape=[3] strides=[2] auto_pad=SAME_UPPER", "[n,4,div(h+1, 2)]", 64),
        ("y = AveragePool x kernel_shape=[2] strides=[2] ceil_mode=1", "[n,4,div(h+1, 2)]", 64),
        ("const a f32[] 0; const b f32[] 1; f = Cast h to=1; y = Range a f b", "[h]", 64),
        ("const z i64[2] 0; p = Concat z h1 z n1 axis=0; y = Pad x p", "[n,4,n+2*h]", 64),
        ("r = Concat h1 second n1 axis=0; y = Tile x r", "[h*n,4,h*n]", 64),
        ("c = Cast s to=6; d = Cast c to=7; y = ConstantOfShape d", "[n,4,h]", 64),
        ("e = Equal s rest; to = Where e one s; y = Expand x to", "[n,4,h]", 64),
    ] {
        let model = open(&Sketch::new(17, &format!("{CONSTANTS}; {text}; output y")));
        let scope = Scope::default();
        let shape = Shape(vec![scope.symbol("n", 3), 4.into(), scope.symbol("h", 5)]);
        let graph = import(&model, scope.clone(), &[Input { ty: TensorType::new(DType::F32, shape), value: None }]);
        let graph = graph.expect(text).graph;
        let symbolic = graph.shape(graph.outputs()[0].1);
        assert_eq!(symbolic.to_string(), expected, "{text}");
        let mut served = 0;
        for (n, h) in (1..=8).flat_map(|n| (1..=8).map(move |h| (n, h))) {
            let sizes = |name: &str| Some(if name == "n" { n } else { h });
            if scope.guards().iter().all(|guard| guard.holds(&sizes)) {
                let fixed = import_for(&model, &[tensor(&format!("f32[{n},4,{h}] 0"))]).unwrap().graph;
                let predicted: Shape = symbolic.iter().map(|dim| dim.evaluate(&sizes).unwrap()).collect();
                assert_eq!(*fixed.shape(fixed.outputs()[0].1), predicted, "{text}");
                served += 1;
            }
        }
        assert!(served >= least_served, "{text} serves {served} shapes, under {:?}", scope.guards());
    }
}

#[test]
fn only_inputs_that_decide_are_read() {
    let text = "input x f32[6]; input to i64[2]; input i i64[]; r = Reshape x to; y = Gather r i; output y";
    let (model, tensors) = (open(&Sketch::new(17, text)), ["f32[6] 1", "i64[2] 2 3", "i64[] 1"].map(tensor));
    assert_eq!(import_for(&model, &tensors).unwrap().deciding_inputs, [1]);
    let error = import(&model, Scope::default(), &tensors.map(|tensor| Input { ty: tensor.ty(), value: None }));
    assert_eq!(error.unwrap_err().kind, ErrorKind::NeedsInput);
}

#[test]
fn a_shape_that_data_decides_is_refused() {
    let text = "input x i64[100]; n = ReduceMax x; y = ConstantOfShape n; output y";
    let error = import_for(&open(&Sketch::new(17, text)), &[tensor("i64[100] 1")]).unwrap_err();
    assert!(error.kind == ErrorKind::Unsupported && error.message.contains("the data in input \"x\""), "{error}");
}

#[test]
fn a_long_chain_folds_without_recursion() {
    let chain: String = (0..50_000).map(|step| format!("v{} = Neg v{step}\n", step + 1)).collect();
    let model = open(&Sketch::new(17, &format!("const v0 i64[1] 3; {chain} y = ConstantOfShape v50000; output y")));
    let graph = import_for(&model, &[]).unwrap().graph;
    assert_eq!(graph.shape(graph.outputs()[0].1).hints(), [3]);
}
