//! Each mistake gives one error that names its cause.

use ketch::{DType, ErrorKind, Target, Tensor};

use crate::{model, on, session, tensor};

#[test]
fn wrong_inputs_are_named_and_the_session_lives_on() {
    let mut session = session("input a f32[n,3]; input b f32[m,3]; y = Add a b; output y", Target::Cpu);
    let cases: [(&[_], _); 7] = [
        (&[("a", "f32[2,3]")], "input \"b\" is missing; it must be f32[m,3]"),
        (&[("a", "f32[2,3]"), ("c", "f32[2,3]")], "the model has no input \"c\"; its inputs are [\"a\", \"b\"]"),
        (&[("a", "f32[2,3]"), ("a", "f32[2,3]")], "input \"a\" is given twice"),
        (&[("a", "f32[2,4]"), ("b", "f32[2,3]")], "input \"a\" must be f32[n,3], but is f32[2,4]"),
        (&[("a", "f32[3]"), ("b", "f32[2,3]")], "input \"a\" must be f32[n,3], but is f32[3]"),
        (&[("a", "f32[2,3]"), ("b", "f64[2,3]")], "input \"b\" must be f32[m,3], but is f64[2,3]"),
        (
            &[("a", "f32[2,3]"), ("b", "f32[4,3]")],
            "Add \"y\": the shapes [2,3] and [4,3] do not broadcast (when input \"a\" is f32[2,3] and input \"b\" is f32[4,3])",
        ),
    ];
    for (inputs, message) in cases {
        let error = session.run(inputs.iter().map(|(name, ty)| (name, tensor(&format!("{ty} 1"))))).unwrap_err();
        assert_eq!(error.to_string(), message);
    }
    let outputs = session.run([("a", tensor("f32[2,3] 1")), ("b", tensor("f32[1,3] 2"))]).unwrap();
    assert_eq!(outputs[0], tensor("f32[2,3] 3"));
}

#[test]
fn all_unsupported_operators_are_named_before_any_run() {
    let model = model("input x f32[n]; a = Mystery x; b = Relu a; y = com.example.Relu b; output y");
    let error = model.compile(&on(Target::Cpu)).unwrap_err();
    let message = "these operators are not supported: Mystery (node Mystery \"a\"), com.example.Relu (node Relu \"y\")";
    assert_eq!((error.kind(), error.to_string().as_str()), (ErrorKind::Unsupported, message));
}

#[test]
fn an_index_out_of_range_names_its_node_on_every_target() {
    for target in [Target::Ref, Target::Cpu, Target::Sim] {
        let mut session = session("input i i64[2]; const table f32[3] 5 6 7; y = Gather table i; output y", target);
        let error = session.run([("i", tensor("i64[2] 0 3"))]).unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains("Gather \"y\""),
            "{target}: {error}"
        );
        assert_eq!(session.run([("i", tensor("i64[2] 0 -1"))]).unwrap()[0], tensor("f32[2] 5 7"));
    }
}

#[test]
fn wrong_options_are_refused() {
    let model = model("input x f32[n]; y = Relu x; output y");
    for (options, cause) in [
        (on(Target::Cpu).shape("z", &[1]), "no input \"z\""),
        (on(Target::Sim).arch("pentium"), "unknown architecture \"pentium\""),
        (on(Target::Cpu).device(1), "no use for a GPU"),
    ] {
        let error = model.compile(&options).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause), "{error}");
    }
    for target in [Target::Cuda, Target::Auto] {
        assert_eq!(model.compile(&on(target).device(999)).unwrap_err().kind(), ErrorKind::Unavailable);
    }
}

#[test]
fn wrong_tensors_are_refused() {
    assert_eq!(Tensor::new(&[2, 2], &[1.0f32]).unwrap_err().to_string(), "1 elements do not fill the shape [2, 2]");
    assert_eq!(tensor("f32[1] 1").elements::<i32>().unwrap_err().to_string(), "the tensor holds f32, not i32");
    assert_eq!(Tensor::zeros(DType::F32, &[1 << 40, 1 << 40]).unwrap_err().kind(), ErrorKind::OutOfMemory);
}
