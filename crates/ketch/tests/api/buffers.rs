//! Sessions on a caller's buffers, their staging, and their limits on memory.

use ketch::memory::{Device, MemoryKind};
use ketch::{DType, ErrorKind, Options, Tensor};

use crate::{model, on_each_gpu, refusal, tensor};

const TWO_WAYS: &str = "input x f32[n]; input unused f32[1]; sum = Add x x; less = Neg x; output sum less";

on_each_gpu!(
    a_session_runs_on_every_kind_of_buffer,
    runs_chain_on_the_device_across_streams,
    an_input_on_the_device_may_decide_a_shape,
    wrong_buffers_are_refused,
    bad_data_is_reported_by_the_wait,
    outputs_that_are_held_are_never_reused,
    the_limit_covers_every_shape_and_session,
);

fn a_session_runs_on_every_kind_of_buffer(options: Options) {
    let (device, mut session) =
        (Device::open(&options).unwrap(), model(TWO_WAYS).compile(&options).unwrap().session().unwrap());
    let (stream, unused) = (device.stream().unwrap(), device.allocate(MemoryKind::Pinned, 4).unwrap());
    let unused = unused.view(DType::F32, &[1]).unwrap();
    let kinds = [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Mapped];
    for (step, (from, to)) in kinds.into_iter().flat_map(|from| kinds.map(|to| (from, to))).enumerate() {
        let values = tensor(&format!("f32[3] 1 2 {step}"));
        let (x, sum) = (device.upload(from, &values).unwrap(), device.allocate(to, 12).unwrap());
        let [x, sum] = [&x, &sum].map(|buffer| buffer.view(DType::F32, &[3]).unwrap());
        let inputs = [("x", &x), ("unused", &unused)];
        assert_eq!(session.outputs_for(inputs).unwrap()[1].to_string(), "f32[3]");
        session.enqueue(&stream, inputs, [("sum", &sum)]).unwrap();
        let outputs = session.run([("x", tensor("f32[3] 5")), ("unused", tensor("f32[1] 0"))]).unwrap();
        assert_eq!(outputs["less"], tensor("f32[3] -5"));
        assert_eq!(sum.to_tensor().unwrap(), tensor(&format!("f32[3] 2 4 {}", 2 * step)), "{from:?} to {to:?}");
    }
}

fn runs_chain_on_the_device_across_streams(options: Options) {
    let engine = model("input x f32[4]; y = Add x x; output y").compile(&options).unwrap();
    let (device, mut sessions) = (engine.device().unwrap(), [(); 2].map(|()| engine.session().unwrap()));
    let streams = [(); 3].map(|()| device.stream().unwrap());
    let buffers = [(); 2].map(|()| device.upload(MemoryKind::Device, &tensor("f32[4] 1 2 3 4")).unwrap());
    let views = buffers.each_ref().map(|buffer| buffer.view(DType::F32, &[4]).unwrap());
    for step in 0..10 {
        let (input, output) = ([("x", &views[step % 2])], [("y", &views[1 - step % 2])]);
        sessions[step / 3 % 2].enqueue(&streams[step % 3], input, output).unwrap();
    }
    assert_eq!(views[0].to_tensor().unwrap(), tensor("f32[4] 1024 2048 3072 4096"));
}

fn an_input_on_the_device_may_decide_a_shape(options: Options) {
    let engine = model("input x f32[4]; input shape i64[2]; y = Reshape x shape; output y").compile(&options).unwrap();
    let (device, mut session) = (engine.device().unwrap(), engine.session().unwrap());
    let x = device.allocate(MemoryKind::Device, 16).unwrap();
    for (sizes, expected) in [("2 2", "f32[2,2]"), ("4 1", "f32[4,1]"), ("2 2", "f32[2,2]")] {
        let shape = device.upload(MemoryKind::Device, &tensor(&format!("i64[2] {sizes}"))).unwrap();
        let inputs = [("x", &x.view(DType::F32, &[4]).unwrap()), ("shape", &shape.view(DType::I64, &[2]).unwrap())];
        assert_eq!(session.outputs_for(inputs).unwrap()[0].to_string(), expected);
    }
}

fn wrong_buffers_are_refused(options: Options) {
    let engine = model(TWO_WAYS).compile(&options).unwrap();
    let (device, mut session) = (engine.device().unwrap(), engine.session().unwrap());
    let stream = device.stream().unwrap();
    let [own, pinned] = [MemoryKind::Device, MemoryKind::Pinned].map(|kind| device.allocate(kind, 256).unwrap());
    let at = |size, stride, offset| own.strided(DType::F32, &[size], &[stride], offset).unwrap();
    let (inputs, host) = ([("x", &at(4, 1, 0)), ("unused", &at(1, 1, 0))], pinned.view(DType::F32, &[4]).unwrap());
    let mut refuses = |outputs: &[_], words| refusal(session.enqueue(&stream, inputs, outputs.to_vec()), words);
    let views = [at(4, 1, 8), at(5, 1, 8), at(4, 2, 8), at(4, 1, 9)];
    refuses(&[("total", &views[0])], "no output \"total\"");
    refuses(&[("sum", &views[0]), ("sum", &views[0])], "given twice");
    refuses(&[("sum", &views[1])], "must be f32[4], but is f32[5]");
    refuses(&[("sum", &views[2])], "not row-major");
    refuses(&[("sum", &views[3])], "not a multiple of 16");
    refuses(&[("sum", &views[0]), ("less", &views[0])], "overlap");
    refuses(&[("sum", &host), ("less", &host)], "overlap");
    session.enqueue(&stream, inputs, [("sum", &views[0]), ("less", &host)]).and_then(|()| session.wait()).unwrap();
}

fn bad_data_is_reported_by_the_wait(options: Options) {
    let engine = model("input at i64[100]; const t f32[3] 1 2 3; y = Gather t at; output y").compile(&options).unwrap();
    let (device, mut session) = (engine.device().unwrap(), engine.session().unwrap());
    let (stream, at) = (device.stream().unwrap(), device.allocate(MemoryKind::Device, 800).unwrap());
    for (index, is_valid) in [(3i64, false), (2, true)] {
        at.fill(index).unwrap();
        session.enqueue(&stream, [("at", &at.view(DType::I64, &[100]).unwrap())], []).unwrap();
        assert_eq!(session.wait().is_ok(), is_valid);
    }
}

/// Large enough to be staged in several pieces, the last of them short.
fn outputs_that_are_held_are_never_reused(options: Options) {
    const COUNT: usize = 70_001;
    let ramp = |scale: f32| {
        Tensor::new(&[COUNT], &(1..=COUNT).map(|position| position as f32 * scale).collect::<Vec<_>>()).unwrap()
    };
    let mut session = model(TWO_WAYS).compile(&options).unwrap().session().unwrap();
    let mut run = |scale| session.run([("x", ramp(scale)), ("unused", tensor("f32[1] 0"))]).unwrap();
    let (held, dropped) = (run(1.0), run(2.0)["sum"].bytes().as_ptr());
    let later = run(3.0);
    assert_eq!(later["sum"].bytes().as_ptr(), dropped);
    assert!([&held["sum"], &held["less"]] == [&ramp(2.0), &ramp(-1.0)]);
    assert!([&later["sum"], &later["less"]] == [&ramp(6.0), &ramp(-3.0)]);
}

fn the_limit_covers_every_shape_and_session(options: Options) {
    let (model, options) = (model("input x f32[n]; y = Add x x; output y"), options.memory_limit(10_000));
    let input = |count: usize| [("x", tensor(&format!("f32[{count}] 1")))];
    let engine = model.compile(&options).unwrap();
    let [mut first, mut second] = [(); 2].map(|()| engine.session().unwrap());
    // Each needs 8 kB, so the session frees one shape's memory to run another.
    first.run(input(1024)).and_then(|_| first.run(input(1000))).unwrap();
    let error = second.run(input(1024)).unwrap_err();
    assert!(error.kind() == ErrorKind::OutOfMemory && error.to_string().contains("limit of 10000"), "{error}");

    let engine = model.compile(&options.spill(true)).unwrap();
    let [mut first, mut second] = [(); 2].map(|()| engine.session().unwrap());
    assert_eq!(first.run(input(1024)).and(second.run(input(1024))).unwrap()[0], tensor("f32[1024] 2"));
    assert_eq!((first.spilled_bytes(), second.spilled_bytes()), (0, 8192));
}
