//! Meanings that ONNX's own cases leave open: older opsets, functions, and forms with a short cut.

use ketch_ir::{Op, Tensor};
use ketch_onnx::proto::FunctionProto;
use ketch_onnx::testing::{Sketch, tensor};
use ketch_onnx::{ErrorKind, Model, operator_names};

use crate::{import_for, open, run};

fn assert_close(actual: &Tensor, expected: &Tensor, case: &str) {
    let pairs = actual.to_f64().unwrap().into_iter().zip(expected.to_f64().unwrap());
    let is_close = pairs.into_iter().all(|(a, b)| (a - b).abs() < 1e-5);
    assert!(actual.ty() == expected.ty() && is_close, "{case}: {actual:?} is not {expected:?}");
}

fn evaluate(opset: i64, text: &str) -> Tensor {
    run(&open(&Sketch::new(opset, &format!("{text}; output y"))), &[]).expect(text).remove(0)
}

#[test]
fn no_operator_has_two_rules() {
    assert!(operator_names().is_sorted_by(|a, b| a < b));
}

#[test]
fn each_opset_has_its_own_meaning() {
    for (opset, text, expected) in [
        (11, "const x f32[1,2,2] 0; y = Softmax x", "f32[1,2,2] 0.25"),
        (13, "const x f32[1,2,2] 0; y = Softmax x", "f32[1,2,2] 0.5"),
        (9, "const x f32[3] -2 0.5 9; y = Clip x min=0.0 max=6.0", "f32[3] 0 0.5 6"),
        (11, "const x f32[3] -2 0.5 9; const high f32[] 6; y = Clip x _ high", "f32[3] -2 0.5 6"),
        (9, "const x i32[4] 1 2 3 4; y = Slice x starts=[1] ends=[-1]", "i32[2] 2 3"),
        (10, "const x f32[1] 5; y = Pad x pads=[1,2] value=7.0", "f32[4] 7 5 7 7"),
        (11, "const x i32[3] 1 2 3; a y = Split x split=[1,2]", "i32[2] 2 3"),
        (11, "const x f32[2,2] 1 2 3 4; y = ReduceSum x axes=[-1] keepdims=0", "f32[2] 3 7"),
        (7, "const x f32[2] 1 2; y = Upsample x scales=[2.0] mode=linear", "f32[4] 1 1.5 2 2"),
        (9, "const x f32[3] 1 3 2; y i = TopK x k=2", "f32[2] 3 2"),
        (9, "const i i64[1] -1; const n i64[] 2; const v i32[2] 0 1; y = OneHot i n v", "i32[1,2] 0 0"),
        (11, "const i i64[1] -1; const n i64[] 2; const v i32[2] 0 1; y = OneHot i n v", "i32[1,2] 0 1"),
        (
            18,
            "const x f32[1,2,1] 1 3; const s f32[1] 2; y = GroupNormalization x s s num_groups=1 epsilon=0.0",
            "f32[1,2,1] 0 4",
        ),
        (17, "const x f32[1,1,2] 3 9; y = AveragePool x kernel_shape=[3] pads=[1,2]", "f32[1,1,3] 6 6 9"),
        (
            17,
            "const x f32[1,2] 3 4; const s f32[2] 1; y = SimplifiedLayerNormalization x s",
            "f32[1,2] 0.848528 1.131370",
        ),
    ] {
        assert_close(&evaluate(opset, text), &tensor(expected), text);
    }
}

/// Some of these become a broadcast, and the others a gather.
#[test]
fn nearest_resize_by_whole_factors_follows_the_definition() {
    for mapping in ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "asymmetric", "tf_half_pixel_for_nn"] {
        for rounding in ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] {
            for factor in [1.0, 2.0, 3.0, 4.0] {
                let resized = |scale: f64| {
                    let method = format!("coordinate_transformation_mode={mapping} nearest_mode={rounding}");
                    evaluate(19, &format!("const x f32[3] 1 2 3; const s f32[1] {scale}; y = Resize x _ s {method}"))
                };
                let position = |i: usize| match mapping {
                    "asymmetric" => i as f64 / factor,
                    "tf_half_pixel_for_nn" => (i as f64 + 0.5) / factor,
                    _ => (i as f64 + 0.5) / factor - 0.5,
                };
                let round = |position: f64| match rounding {
                    "round_prefer_floor" => (position - 0.5).ceil(),
                    "round_prefer_ceil" => (position + 0.5).floor(),
                    "floor" => position.floor(),
                    _ => position.ceil(),
                };
                let expected: Vec<_> =
                    (0..3 * factor as usize).map(|i| round(position(i)).clamp(0.0, 2.0) + 1.0).collect();
                assert_eq!(resized(factor).to_f64().unwrap(), expected, "{mapping}, {rounding}, {factor}");
            }
        }
    }
}

#[test]
fn moves_need_no_gather() {
    let text = "input x f32[1,2,3,3]; const s f32[4] 1 1 2 2; const i i64[] -1; const one i64[] 1
        big = Resize x _ s; j = Add i one; y = Gather big j axis=1; output y";
    let graph = import_for(&open(&Sketch::new(13, text)), &[tensor("f32[1,2,3,3] 0")]).unwrap().graph;
    assert!(graph.values().all(|value| !matches!(graph[value].op, Op::Gather(_))), "{graph}");
}

/// With these weights a step adds its input to the state, so the outputs are running sums.
#[test]
fn a_recurrent_layer_stops_at_each_sequences_length() {
    let text = "const x f32[3,2,1] 1 10 2 20 3 30; const w f32[2,1,1] 1; const lengths i32[2] 3 2
        y last = RNN x w w _ lengths direction=bidirectional; output y last";
    let mut sketch = Sketch::new(14, text);
    let (name, strings) = ("activations".to_owned(), vec![b"Relu".to_vec(); 2]);
    sketch.graph.node[0].attribute.push(ketch_onnx::proto::AttributeProto {
        name,
        strings,
        r#type: 8,
        ..Default::default()
    });
    let expected = [tensor("f32[3,2,2,1] 1 10 6 30  3 30 5 20  6 0 3 0"), tensor("f32[2,2,1] 6 30 6 30")];
    assert_eq!(run(&open(&sketch), &[]).unwrap(), expected);
}

fn with_function(main: &str, body: &str) -> Sketch {
    let mut sketch = Sketch::new(17, main);
    sketch.model.functions.push(FunctionProto {
        name: "Leak".into(),
        domain: "local".into(),
        input: vec!["a".into(), "top".into()],
        output: vec!["b".into()],
        node: Sketch::new(17, body).graph.node,
        ..FunctionProto::default()
    });
    sketch
}

#[test]
fn functions_take_attributes_and_optional_inputs() {
    let main = "const x f32[2] -100 9; const top f32[] 6
        y = local.Leak x top slope=0.5; z = local.Leak x; output y z";
    let sketch = with_function(main, "c = LeakyRelu a alpha=@slope; b = Clip c _ top");
    assert_eq!(run(&open(&sketch), &[]).unwrap(), [tensor("f32[2] -50 6"), tensor("f32[2] -1 9")]);
}

#[test]
fn a_function_that_calls_itself_is_refused() {
    let sketch = with_function("const x f32[] 1; y = local.Leak x; output y", "b = local.Leak a");
    let error = Model::from_bytes(sketch.bytes()).map(drop).unwrap_err();
    assert!(error.kind == ErrorKind::Unsupported && error.message.contains("nesting"), "{error}");
}

#[test]
fn invalid_and_unsupported_differ_and_name_the_node() {
    use ErrorKind::{Invalid, Unsupported};
    for (opset, node, kind, message) in [
        (17, "y = Add x v", Invalid, "Add \"y\": the shapes [2,3] and [4] do not broadcast"),
        (17, "y = Softmax x axis=2", Invalid, "Softmax \"y\": axis 2 is out of range for a rank of 2"),
        (17, "y = Softmax x axis=last", Invalid, "Softmax \"y\": the attribute axis is not an integer"),
        (17, "y = Concat x x", Invalid, "Concat \"y\": the attribute axis is missing"),
        (17, "y = Add x", Invalid, "Add \"y\": its input 1 is missing"),
        (17, "y = Relu z", Invalid, "Relu \"y\": \"z\" is no input, no initializer and no earlier node's output"),
        (17, "y = Cast x to=8", Unsupported, "Cast \"y\": the element type string is not supported"),
        (17, "y = Gelu x approximate=guess", Unsupported, "Gelu \"y\": approximate \"guess\" is not supported"),
        (
            9,
            "y m = BatchNormalization x v v v v",
            Unsupported,
            "BatchNormalization \"y\": training before opset 14 is not supported",
        ),
        (6, "y = Add x x broadcast=1", Unsupported, "Add \"y\": its form in opset 6, before 7, is not supported"),
    ] {
        let sketch = Sketch::new(opset, &format!("const x f32[2,3] 1; const v f32[4] 1; {node}; output y"));
        let error = run(&open(&sketch), &[]).unwrap_err();
        assert_eq!((error.kind, error.message.as_str()), (kind, message));
    }
}
