//! Models in which data decides a branch, a count or a shape.

use ketch::memory::MemoryKind;
use ketch::{ErrorKind, Options};
use ketch_onnx::testing::Sketch;

use crate::{check, on_each_gpu, on_each_target, run, start, tensor};

on_each_target!(
    a_computed_condition_chooses_a_branch_and_its_rank,
    a_loop_runs_for_as_long_as_its_body_says,
    a_loop_has_no_limit_of_ketchs,
    an_endless_loop_can_be_stopped,
    a_carried_value_may_grow,
    a_state_that_never_changes_keeps_its_value,
    a_loop_may_count_in_a_state,
    loops_and_branches_nest_and_capture,
    a_scan_goes_either_way_over_any_length,
    a_loop_fills_a_sequence,
    counted_results_are_exact_and_feed_later_nodes,
    a_fault_within_a_loop_is_an_error_and_the_next_run_works,
);

fn a_computed_condition_chooses_a_branch_and_its_rank(options: Options) {
    let sketch = Sketch::new(17, "input x f32[1,100]; const zero f32[] 0; s = ReduceSum x keepdims=0")
        .then("c = Greater s zero; y = If c")
        .subgraph("then_branch", "q = Squeeze x; output q")
        .subgraph("else_branch", "n = Neg x; output n")
        .then("z = Add y s; output z");
    let mut session = start(&sketch, &options);
    check(&mut session, "x f32[1,100] 1", "f32[100] 101");
    check(&mut session, "x f32[1,100] -1", "f32[1,100] -99");
    check(&mut session, "x f32[1,100] 2", "f32[100] 202");
}

/// Doubles `x` until it reaches `limit`, and gives each value on the way.
fn doubling() -> Sketch {
    let body = "input i i64[]; input c bool[]; input v f32[]; w = Add v v; more = Less w limit; output more w";
    let mut body = Sketch::new(0, body);
    body.graph.output.push(Sketch::new(0, "input w f32[]").graph.input.remove(0));
    Sketch::new(17, "input x f32[]; input limit f32[]; go = Less x limit; last all = Loop _ go x; output last all")
        .nest("body", body)
}

fn a_loop_runs_for_as_long_as_its_body_says(options: Options) {
    let mut session = start(&doubling(), &options);
    check(&mut session, "x f32[] 1; limit f32[] 9", "f32[] 16; f32[4] 2 4 8 16");
    check(&mut session, "x f32[] 3; limit f32[] 5", "f32[] 6; f32[1] 6");
    check(&mut session, "x f32[] 7; limit f32[] 5", "f32[] 7; f32[0]");
}

fn a_loop_has_no_limit_of_ketchs(options: Options) {
    let sketch = Sketch::new(17, "input n i64[]; const zero i64[] 0; sum = Loop n _ zero; output sum")
        .subgraph("body", "input i i64[]; input c bool[]; input s i64[]; t = Add s i; output c t");
    check(&mut start(&sketch, &options), "n i64[] 1500", "i64[] 1124250");
}

fn an_endless_loop_can_be_stopped(options: Options) {
    let (mut session, mut asked) = (start(&doubling(), &options), 0);
    session.stop_when(move || {
        asked += 1;
        asked == 50
    });
    assert_eq!(run(&mut session, "x f32[] 0; limit f32[] 1").unwrap_err().kind(), ErrorKind::Stopped);
    check(&mut session, "x f32[] 3; limit f32[] 5", "f32[] 6; f32[1] 6");
}

fn a_carried_value_may_grow(options: Options) {
    let sketch = Sketch::new(17, "input n i64[]; input x i32[1]; y = Loop n _ x; output y").subgraph(
        "body",
        "input i i64[]; input c bool[]; input v i32[m]; s = ReduceSum v; w = Concat v s axis=0; output c w",
    );
    let mut session = start(&sketch, &options);
    check(&mut session, "n i64[] 6; x i32[1] 1", "i32[7] 1 1 2 4 8 16 32");
    check(&mut session, "n i64[] 2; x i32[1] 5", "i32[3] 5 5 10");
}

/// `w` goes round unchanged, and `a` and `b` swap at each trip.
fn a_state_that_never_changes_keeps_its_value(options: Options) {
    let body = "input i i64[]; input c bool[]; input s f32[2]; input w f32[2]; input a f32[2]; input b f32[2]
        p = Mul s w; t = Add p a; same = Identity w; u = Identity b; v = Identity a; output c t same u v";
    let main = "input n i64[]; input x f32[2]; const weights f32[2] 2 3; const zero f32[2] 0
        y kept first second = Loop n _ x weights x zero; output y kept first";
    let mut session = start(&Sketch::new(17, main).subgraph("body", body), &options);
    check(&mut session, "n i64[] 3; x f32[2] 1 2", "f32[2] 13 74; f32[2] 2 3; f32[2] 0 0");
    check(&mut session, "n i64[] 0; x f32[2] 1 2", "f32[2] 1 2; f32[2] 2 3; f32[2] 1 2");
}

/// The host works out such a counter too, and the device must still have it.
fn a_loop_may_count_in_a_state(options: Options) {
    let body = "input i i64[]; input c bool[]; input k i64[]; input s f32[2]; const two i64[] 2
        next = Add k two; more = Less next limit; f = Cast next to=1; t = Add s f; output more next t";
    let main = "input limit i64[]; input x f32[2]; const zero i64[] 0; go = Less zero limit
        count y = Loop _ go zero x; output count y";
    let mut session = start(&Sketch::new(17, main).subgraph("body", body), &options);
    check(&mut session, "limit i64[] 7; x f32[2] 1 2", "i64[] 8; f32[2] 21 22");
    // So many trips that each set of buffers gets a graph of its own.
    check(&mut session, "limit i64[] 200; x f32[2] 1 2", "i64[] 200; f32[2] 10101 10102");
    check(&mut session, "limit i64[] 1; x f32[2] 1 2", "i64[] 2; f32[2] 3 4");
}

fn loops_and_branches_nest_and_capture(options: Options) {
    let step = Sketch::new(0, "input j i64[]; input d bool[]; input u f32[2]; same = Equal i j; next = If same")
        .subgraph("then_branch", "a = Add u x; output a")
        .subgraph("else_branch", "m = Add u weights; output m")
        .then("output d next");
    let row = Sketch::new(0, "input i i64[]; input c bool[]; input v f32[2]; w = Loop n _ v").nest("body", step);
    let sketch = Sketch::new(17, "input n i64[]; input x f32[2]; const weights f32[2] 100 1000; y = Loop n _ x")
        .nest("body", row.then("output c w"))
        .then("output y");
    let mut session = start(&sketch, &options);
    check(&mut session, "n i64[] 3; x f32[2] 1 2", "f32[2] 604 6008");
    check(&mut session, "n i64[] 1; x f32[2] 1 2", "f32[2] 2 4");
}

fn a_scan_goes_either_way_over_any_length(options: Options) {
    let scan = "total sums = Scan zero x num_scan_inputs=1 scan_input_axes=[1] scan_input_directions=[1] \
        scan_output_axes=[1] scan_output_directions=[1]";
    let sketch = Sketch::new(17, &format!("input x i32[2,n]; const zero i32[2] 0; output total sums; {scan}"))
        .subgraph("body", "input s i32[2]; input e i32[2]; t = Add s e; output t t");
    let mut session = start(&sketch, &options);
    check(&mut session, "x i32[2,3] 1 2 3 4 5 6", "i32[2] 6 15; i32[2,3] 6 5 3 15 11 6");
    check(&mut session, "x i32[2,2] 1 2 3 4", "i32[2] 3 7; i32[2,2] 3 2 7 4");
    let remaining: Vec<_> = (1..=40).rev().map(|count: i32| count.to_string()).collect();
    check(&mut session, "x i32[2,40] 1", &format!("i32[2] 40; i32[2,40] {}", remaining.join(" ")));
}

fn a_loop_fills_a_sequence(options: Options) {
    let body = "input i i64[]; input c bool[]; input list f32[]; f = Cast i to=1; v = Mul x f
        longer = SequenceInsert list v; output c longer";
    let sketch = Sketch::new(17, "input n i64[]; input x f32[2]; none = SequenceEmpty; all = Loop n _ none")
        .subgraph("body", body)
        .then("y = ConcatFromSequence all axis=1 new_axis=1; length = SequenceLength all; output y length");
    check(&mut start(&sketch, &options), "n i64[] 3; x f32[2] 1 5", "f32[2,3] 0 1 2 0 5 10; i64[] 3");
}

const POSITIVE: &str = "input x f32[n]; const zero f32[] 0; const first i64[1] 0
    is = Greater x zero; where = NonZero is; at = Squeeze where first; kept = Gather x at; y = Neg kept; output at y";

fn counted_results_are_exact_and_feed_later_nodes(options: Options) {
    let mut session = start(&Sketch::new(17, POSITIVE), &options);
    check(&mut session, "x f32[5] 1 -2 3 0 5", "i64[3] 0 2 4; f32[3] -1 -3 -5");
    check(&mut session, "x f32[5] 1 2 3 0 5", "i64[4] 0 1 2 4; f32[4] -1 -2 -3 -5");
    check(&mut session, "x f32[5] -1", "i64[0]; f32[0]");
    check(&mut session, "x f32[7] 0 0 0 0 0 8 9", "i64[2] 5 6; f32[2] -8 -9");
    check(&mut session, "x f32[2] 0 4", "i64[1] 1; f32[1] -4");
}

fn a_fault_within_a_loop_is_an_error_and_the_next_run_works(options: Options) {
    let body = "input i i64[]; input c bool[]; input s f32[]; e = Gather x i; t = Add s e; output c t";
    let sketch = Sketch::new(17, "input n i64[]; input x f32[100]; const zero f32[] 0; y = Loop n _ zero; output y");
    let mut session = start(&sketch.subgraph("body", body), &options);
    let error = run(&mut session, "n i64[] 101; x f32[100] 1").unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains("Gather"), "{error:?}");
    check(&mut session, "n i64[] 100; x f32[100] 2", "f32[] 200");
}

mod buffers {
    use super::*;

    on_each_gpu!(a_cut_model_runs_on_buffers);

    fn a_cut_model_runs_on_buffers(options: Options) {
        let engine = crate::model(POSITIVE).compile(&options).unwrap();
        let (device, mut session) = (engine.device().unwrap(), engine.session().unwrap());
        let x = tensor("f32[4] 0 2 0 4");
        let (input, output) =
            (device.upload(MemoryKind::Device, &x).unwrap(), device.allocate(MemoryKind::Device, 8).unwrap());
        let input = input.view(x.dtype(), x.shape()).unwrap();
        let ports = session.outputs_for([("x", &input)]).unwrap();
        assert_eq!(ports[1].shape, Some(vec![ketch::Extent::Fixed(2)]));
        let (stream, y) = (device.stream().unwrap(), output.view(x.dtype(), &[2]).unwrap());
        session.enqueue(&stream, [("x", &input)], [("y", &y)]).unwrap();
        assert_eq!(y.to_tensor().unwrap(), tensor("f32[2] -2 -4"));
        let allocate = |position, _, shape: &[usize]| {
            (position == 1).then(|| device.allocate(MemoryKind::Device, 4 * shape[0]).unwrap())
        };
        let made = session.enqueue_with(&stream, [("x", &input)], allocate).unwrap();
        let [None, Some(made)] = &made[..] else { panic!("{made:?}") };
        assert_eq!(made.view(x.dtype(), &[2]).unwrap().to_tensor().unwrap(), tensor("f32[2] -2 -4"));
        let short = output.view(x.dtype(), &[1]).unwrap();
        crate::refusal(session.enqueue(&stream, [("x", &input)], [("y", &short)]), "must be f32[2]");
    }
}
