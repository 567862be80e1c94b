//! Operators of the user's own.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use ketch::custom::{self, Attribute, Kernel, Node, Operator, TensorType};
use ketch::diagnostics::relative_l2;
use ketch::{DType, Error, ErrorKind, Options, Precision, Session, Target, Tensor};

use crate::{model, on, on_each_gpu, tensor};

on_each_gpu!(
    host_functions_take_and_give_several_tensors,
    host_functions_are_neither_folded_nor_merged,
    failures_name_the_node,
    a_host_function_may_run_another_model,
    operators_see_plain_tensors_between_convolutions,
    kernels_accumulate_into_filled_outputs,
    wrong_kernels_are_refused,
);

#[test]
fn host_functions_run_on_the_cpu() {
    for options in [Target::Ref, Target::Cpu].map(on) {
        host_functions_take_and_give_several_tensors(options.clone());
        host_functions_are_neither_folded_nor_merged(options.clone());
        failures_name_the_node(options.clone());
        a_host_function_may_run_another_model(options);
    }
}

fn like_inputs(name: &str) -> Operator {
    Operator::new("test", name, |node| Ok(node.inputs().to_vec()))
}

/// Gives each input back, with its elements in reverse.
fn reverse() -> Operator {
    like_inputs("Reverse").on_host(|_, inputs| {
        let reversed = |x: &Tensor| {
            let width = x.bytes().len() / x.shape().iter().product::<usize>().max(1);
            Tensor::from_bytes(x.dtype(), x.shape(), &x.bytes().rchunks(width.max(1)).collect::<Vec<_>>().concat())
        };
        Ok(inputs.iter().map(reversed).collect::<ketch::Result<_>>()?)
    })
}

fn session(text: &str, options: &Options) -> Session {
    model(text).compile(options).unwrap().session().unwrap()
}

fn assert_error(error: &Error, kind: ErrorKind, parts: &[&str]) {
    assert!(error.kind() == kind && parts.iter().all(|part| error.to_string().contains(part)), "{error:?}");
}

fn host_functions_take_and_give_several_tensors(options: Options) {
    let text = "input x f32[n]; input flags bool[3]; const k i64[2] 7 8; const none f16[0] 0
        twice = Add x x; a b c d _ unread = test.Reverse twice flags k none _ x
        again = test.Reverse a; y = Sub a x; both = Concat a again axis=0; output y b c d both b";
    let mut session = session(text, &options.operator(reverse()));
    for (x, y, both) in [("f32[3] 1 2 4", "f32[3] 7 2 -2", "f32[6] 8 4 2 2 4 8"), ("f32[0] 0", "f32[0] 0", "f32[0] 0")]
    {
        let outputs = session.run([("x", tensor(x)), ("flags", tensor("bool[3] 1 0 0"))]).unwrap();
        let expected = [y, "bool[3] 0 0 1", "i64[2] 8 7", "f16[0] 0", both, "bool[3] 0 0 1"];
        assert_eq!(outputs.into_tensors(), expected.map(tensor));
    }
}

fn host_functions_are_neither_folded_nor_merged(options: Options) {
    let calls = Arc::new(AtomicI32::new(0));
    let counter = calls.clone();
    let count = Operator::new("test", "Count", |_| Ok(vec![TensorType { dtype: DType::I32, shape: Vec::new() }]))
        .on_host(move |_, _| Ok(vec![Tensor::new(&[], &[counter.fetch_add(1, Ordering::Relaxed)])?]));
    let text = "input x i32[]; const k i32[] 1; a = test.Count k; b = test.Count k; c = test.Count
        dead = test.Count x; y = Sum a b c x; output y";
    let mut session = session(text, &options.tune(true).operator(count));
    assert_eq!(calls.load(Ordering::Relaxed), 0);
    for sum in ["i32[] 103", "i32[] 112"] {
        assert_eq!(session.run([("x", tensor("i32[] 100"))]).unwrap()[0], tensor(sum));
    }
}

fn failures_name_the_node(options: Options) {
    let moody = like_inputs("Moody").on_host(|_, inputs| match inputs[0].elements::<i32>()?[0] {
        1 => Err("one is too few".into()),
        2 => panic!("two is {}", "worse"),
        3 => Ok(vec![tensor("f32[1] 3")]),
        4 => Ok(vec![tensor("i32[2] 4")]),
        5 => Ok(Vec::new()),
        _ => Ok(inputs.to_vec()),
    });
    let text = "input x i32[1]; a = Neg x; judged = test.Moody a; y = Add judged x; output y";
    let mut session = session(text, &options.operator(moody));
    let promise = "but its shape function promised (i32[1])";
    let causes = ["one is too few", "it panicked: two is worse", "gave (f32[1])", "gave (i32[2])", promise];
    for (x, cause) in (1..).zip(causes) {
        let error = session.run([("x", tensor(&format!("i32[1] -{x}")))]).unwrap_err();
        assert_error(&error, ErrorKind::CustomOperator, &["Moody \"judged\"", cause]);
        assert_eq!(session.run([("x", tensor("i32[1] 9"))]).unwrap()[0], tensor("i32[1] 0"));
    }
}

fn a_host_function_may_run_another_model(options: Options) {
    let inner = model("input x f32[2]; y = Mul x x; output y").compile(&options).unwrap();
    let nested = like_inputs("Nested")
        .on_host(move |_, inputs| Ok(inner.session()?.run([("x", inputs[0].clone())])?.into_tensors()));
    let mut session = session("input x f32[2]; a = test.Nested x; y = Neg a; output y", &options.operator(nested));
    assert_eq!(session.run([("x", tensor("f32[2] 2 3"))]).unwrap()[0], tensor("f32[2] -4 -9"));
}

/// The GPU keeps such values in 16 bits with the channels last.
fn operators_see_plain_tensors_between_convolutions(options: Options) {
    const SOURCE: &str = "struct Arguments { const float* x; float* y; i64 count; };
        KERNEL(64, 1) void flip(const Arguments args) {
            const i64 at = block_x() * 64 + thread_index();
            if (at < args.count) args.y[at] = args.x[args.count - 1 - at];
        }";
    let with_kernel = reverse().on_device(|node| {
        let count: usize = node.inputs()[0].shape.iter().product();
        // SAFETY: the kernel keeps below `count`.
        Ok(unsafe { Kernel::new("flip", SOURCE, [count.div_ceil(64), 1, 1], 64) }.argument(count as i64))
    });
    let text = "input x f32[1,8,5,6]; const w f32[8,8,3,3] 0.5 -0.25 0.125 1 -1 0.3 0.2
        a = Conv x w pads=[1,1,1,1]; b = test.Reverse a; side = Conv a w pads=[1,1,1,1]
        c = Conv b w pads=[1,1,1,1]; y = Add c side; output y";
    let run = |options: Options| {
        let x = tensor("f32[1,8,5,6] 0.3 -0.9 0.5 0.1 1 -0.2 0.7 0.4 -0.6 0.8 0.25");
        session(text, &options).run([("x", x)]).unwrap().into_tensors().remove(0)
    };
    let expected = run(on(Target::Ref).operator(with_kernel.clone()));
    for operator in [reverse(), with_kernel] {
        for (precision, limit) in [(Precision::F32, 1e-6), (Precision::F16, 5e-3)] {
            let error = relative_l2(&run(options.clone().precision(precision).operator(operator.clone())), &expected);
            assert!(error <= limit, "{precision} is off by {error}");
        }
    }
}

/// Adds ones to the first output and the weights to the second, at the given positions. Both start at `start`.
fn tally(entry: &'static str, threads: usize) -> Operator {
    const SOURCE: &str = "struct Arguments { const i64* at; const u32* weights; u32 *counts, *sums; };
        DEVICE void add(u32* to, u32 amount) {
            for (u32 seen = 0, found; (found = compare_and_swap(to, seen, seen + amount)) != seen;) seen = found;
        }
        KERNEL(1, 1) void tally(const Arguments args) {
            u32* weight = (u32*)shared_memory();
            *weight = args.weights[block_y()];
            add(args.counts + args.at[block_y()], 1);
            add(args.sums + args.at[block_y()], *weight);
        }";
    let kernel = move |node: &Node| {
        let Some(&Attribute::Int(start)) = node.attribute("start") else { return Err("start is missing".into()) };
        // SAFETY: the tests give positions below three.
        let kernel = unsafe { Kernel::new(entry, SOURCE, [1, node.inputs()[0].shape[0], 1], threads) };
        Ok(kernel.shared_bytes(4).fill(0, start as u32).fill(1, start as u32))
    };
    Operator::new("test", "Tally", |_| Ok(vec![TensorType { dtype: DType::U32, shape: vec![3] }; 2])).on_device(kernel)
}

fn kernels_accumulate_into_filled_outputs(options: Options) {
    let text = "input at i64[n]; input w u32[n]; counts sums = test.Tally at w start=0
        _ more = test.Tally at w start=5; y = Add sums more; output counts y";
    let mut session = session(text, &options.operator(tally("tally", 1)));
    let some = (["i64[4] 2 0 2 2", "u32[4] 1 20 300 4000"], ["u32[3] 1 0 3", "u32[3] 45 5 8607"]);
    for ([at, weights], expected) in [some, some, (["i64[0] 0", "u32[0] 0"], ["u32[3] 0", "u32[3] 5"])] {
        let outputs = session.run([("at", tensor(at)), ("w", tensor(weights))]).unwrap();
        assert_eq!(outputs.into_tensors(), expected.map(tensor));
    }
}

const TALLY: &str = "input at i64[2]; input w u32[2]; counts sums = test.Tally at w start=0; output counts sums";

fn wrong_kernels_are_refused(options: Options) {
    let error = |operator| model(TALLY).compile(&options.clone().operator(operator)).unwrap_err();
    let node = "Tally \"counts\"";
    assert_error(&error(tally("tally", 2000)), ErrorKind::Unsupported, &[node, "2000 threads"]);
    assert_error(&error(tally("a b", 1)), ErrorKind::CustomOperator, &[node, "cannot be a kernel's name"]);
    let broken = |fill: fn(Kernel) -> Kernel| {
        // SAFETY: it never runs.
        tally("tally", 1).on_device(move |_| Ok(fill(unsafe { Kernel::new("tally", "not a kernel", [1; 3], 1) })))
    };
    assert_error(&error(broken(|kernel| kernel)), ErrorKind::CustomOperator, &[node, "does not compile"]);
    assert_error(&error(broken(|kernel| kernel.fill(2, 0u32))), ErrorKind::CustomOperator, &[node, "no output 2"]);
    assert_error(&error(broken(|kernel| kernel.fill(0, 0i8))), ErrorKind::CustomOperator, &[node, "u32[3]", "i8"]);
}

#[test]
fn a_kernel_alone_needs_a_gpu() {
    for target in [Target::Ref, Target::Cpu] {
        let error = model(TALLY).compile(&on(target).operator(tally("tally", 1))).unwrap_err();
        assert_error(&error, ErrorKind::Unsupported, &["Tally \"counts\"", "has only a kernel"]);
    }
}

#[test]
fn shape_functions_see_the_node_and_may_refuse_it() {
    let text = "input x f32[2]; y z = test.Odd x k=3 scale=0.5 mode=fast axes=[1,2]; output y z";
    let error = |shapes: fn(&Node) -> custom::Result<Vec<TensorType>>| {
        let operator = Operator::new("test", "Odd", shapes).on_host(|_, inputs| Ok(inputs.to_vec()));
        model(text).compile(&on(Target::Cpu).operator(operator)).unwrap_err()
    };
    let describe = error(|node| {
        let attributes = ["k", "scale", "mode", "axes", "other"].map(|name| node.attribute(name));
        Err(format!("{} {attributes:?}", node.output_count()).into())
    });
    let seen = r#"2 [Some(Int(3)), Some(Float(0.5)), Some(Text("fast")), Some(Ints([1, 2])), None]"#;
    assert_error(&describe, ErrorKind::CustomOperator, &["Odd \"y\"", seen]);
    assert_error(&error(|node| Ok(vec![node.inputs()[1].clone()])), ErrorKind::CustomOperator, &["panicked"]);
    assert_error(&error(|node| Ok(node.inputs().to_vec())), ErrorKind::InvalidModel, &["\"z\"", "gives 1"]);
    let huge = error(|_| Ok(vec![TensorType { dtype: DType::U8, shape: vec![usize::MAX, 2] }; 2]));
    assert_error(&huge, ErrorKind::CustomOperator, &["too large"]);
    let bare = model(text).compile(&on(Target::Cpu).operator(like_inputs("Odd"))).unwrap_err();
    assert_error(&bare, ErrorKind::CustomOperator, &["neither a host function nor a kernel"]);
}

#[test]
fn an_operator_may_decide_a_shape() {
    let text = "input x f32[2,3]; const s i64[2] 2 3; r = test.Reverse s; y = Reshape x r; output y";
    for target in [Target::Cpu, Target::Sim] {
        crate::check(&mut session(text, &on(target).operator(reverse())), "x f32[2,3] 1 2", "f32[3,2] 1 2");
    }
}

#[test]
fn an_operator_replaces_ketchs_own() {
    let same = Operator::new("ai.onnx", "Neg", |node| Ok(node.inputs().to_vec())).on_host(|_, x| Ok(x.to_vec()));
    let mut session = session("input x f32[1]; y = Neg x; output y", &on(Target::Cpu).operator(same));
    assert_eq!(session.run([("x", tensor("f32[1] 2"))]).unwrap()[0], tensor("f32[1] 2"));
}
