//! KV caches that gain a step, by a kernel of their own or by attention's.

use ketch_device::{Device, MemoryKind};
use ketch_gpu::exec::{DeviceSlice, Instance, Options, Program};
use ketch_gpu::plan::Plan;
use ketch_gpu::{Precision, fusion_text, lower, lower_with_alternatives};
use ketch_ir::Tensor;
use ketch_testing::{Case, random_tensor};

use crate::{Outcome, entries, run, run_plan, settings};

on_every_device!(
    a_growing_cache_takes_one_kernel,
    caches_change_in_place,
    attention_appends_to_its_caches,
    attention_changes_its_caches_in_place,
    a_cache_with_another_reader_keeps_its_kernel
);

fn a_growing_cache_takes_one_kernel(device: &Device) {
    let mut case = Case::from_text(
        r#"dim n = 20
           %past = input "past" : f32[2,3,n,8]
           %step = input "step" : f32[2,3,1,8]
           %at = input "at" : i64[2,1,1,1]
           %zero = constant [0] : f32[]
           %room = pad %past, %zero before=[0,0,0,0] mode=constant : f32[2,3,n+1,8]
           %y = scatter %room, %step, %at sources=[axis0,axis1,index0,axis3] combine=replace : f32[2,3,n+1,8]
           output "y" = %y"#,
    );
    assert_eq!(entries(&lower(&case.graph, &settings(device, Precision::F32)).unwrap()), ["kv_append"]);
    case.inputs[2] = Tensor::new(&[2, 1, 1, 1], &[-1i64, 7]).unwrap();
    case.expected = ketch_cpu::reference::run(&case.graph, &case.inputs).unwrap();
    case.check(|case| run(device, &case.graph, case, Precision::F32));
    case.inputs[2] = Tensor::new(&[2, 1, 1, 1], &[0i64, 21]).unwrap();
    assert!(run(device, &case.graph, &case, Precision::F32).unwrap_err().to_string().contains("out of range"));
}

/// Two caches that each take `steps` new steps.
pub fn caches(steps: usize) -> Case {
    let cache = |name: &str| {
        format!(
            r#"%{name} = input "{name}" : f32[2,3,1500,64]
               %{name}1 = input "new {name}" : f32[2,3,{steps},64]
               %{name}2 = scatter %{name}, %{name}1, %at sources=[axis0,axis1,index0,axis3] combine=replace : f32[2,3,1500,64]
            "#
        )
    };
    let (keys, values) = (cache("k"), cache("v"));
    Case::from_text(&format!(
        r#"%first = input "first" : i64[2,1,1,1]
           %firsts = broadcast %first : i64[2,1,{steps},1]
           %i = iota : i64[{steps}]
           %i4 = reshape %i : i64[1,1,{steps},1]
           %later = broadcast %i4 : i64[2,1,{steps},1]
           %at = add %firsts, %later : i64[2,1,{steps},1]
           {keys}{values}
           output "keys" = %k2
           output "values" = %v2"#
    ))
}

fn instance_of(device: &Device, plan: Plan) -> Instance {
    Program::new(device, plan, &Options::default(), &|_, _| ()).unwrap().instance().unwrap()
}

/// Runs with each output in one of the memories, which hold the inputs and then room like that of each output.
fn run_into(device: &Device, instance: &mut Instance, case: &Case, outputs: &[usize]) -> Outcome<Vec<Tensor>> {
    let mapped = |tensor: &Tensor| {
        let mut memory = device.allocate(MemoryKind::Mapped, tensor.bytes().len()).unwrap();
        memory.host_mut().unwrap().copy_from_slice(tensor.bytes());
        memory
    };
    let types: Vec<_> = case.graph.outputs().iter().map(|output| &case.graph[output.1].ty).collect();
    let spares: Vec<_> = types.iter().map(|ty| Tensor::zeros(ty.dtype, &ty.shape.hints()).unwrap()).collect();
    let memories: Vec<_> = case.inputs.iter().chain(&spares).map(mapped).collect();
    let slice = |at: usize| DeviceSlice { address: memories[at].address(), bytes: memories[at].bytes() };
    let slices: [Vec<_>; 2] =
        [(0..case.inputs.len()).map(slice).collect(), outputs.iter().map(|&at| slice(at)).collect()];
    let stream = device.stream()?;
    // SAFETY: the memories outlive the wait.
    let outcome = unsafe { instance.enqueue_on(&stream, &slices[0], &slices[1]) };
    instance.wait()?;
    outcome?;
    let read =
        |(&at, like): (&usize, &Tensor)| Tensor::from_bytes(like.dtype(), like.shape(), memories[at].host().unwrap());
    Ok(outputs.iter().zip(&spares).map(read).collect::<Result<_, _>>()?)
}

fn caches_change_in_place(device: &Device) {
    for (steps, kernels) in [(1, 1), (5, 4)] {
        let case = caches(steps);
        let plan = lower(&case.graph, &settings(device, Precision::F32)).unwrap();
        assert_eq!(plan.steps.len(), kernels);
        let mut instance = instance_of(device, plan);
        // The memories that the outputs go to: 1 and 3 hold the old caches, and 5 and 6 are spare.
        for outputs in [[1, 3], [1, 6], [5, 6]] {
            let results = run_into(device, &mut instance, &case, &outputs).unwrap();
            assert!(results == case.expected, "{steps} steps into {outputs:?}");
        }
        assert!(run_into(device, &mut instance, &case, &[3, 1]).unwrap_err().to_string().contains("overlap"));
    }
}

/// How a cache of `m` rows becomes one of `n`.
#[derive(Clone, Copy, Debug)]
pub enum Growth {
    /// It has room already.
    None,
    Padded,
    Concatenated,
}

/// A step of two sequences, whose six heads share two of keys and values. The rows past each one's step hold NaN, and are hidden.
pub fn decoding_step(ty: &str, growth: Growth, [key_size, value_size]: [usize; 2], more: &str) -> Case {
    const ROWS: i64 = 150;
    let past = if let Growth::None = growth { "n" } else { "n-1" };
    let cache = |name: &str, size: usize| {
        let (whole, sources) = (format!("{ty}[2,2,n,{size}]"), "sources=[axis0,axis1,index0,axis3] combine=replace");
        let present = match growth {
            Growth::None => format!("%{name}2 = scatter %{name}, %{name}1, %at {sources}"),
            Growth::Padded => format!(
                "%{name}0 = pad %{name}, %zero before=[0,0,0,0] mode=constant : {whole}
                 %{name}2 = scatter %{name}0, %{name}1, %at {sources}"
            ),
            Growth::Concatenated => format!("%{name}2 = concat %{name}, %{name}1 axis=2"),
        };
        format!(
            r#"%{name} = input "past {name}" : {ty}[2,2,{past},{size}]
               %{name}new = input "new {name}" : {ty}[2,2,1,{size}]
               %{name}1 = tanh %{name}new : {ty}[2,2,1,{size}]
               {present} : {whole}"#
        )
    };
    let (keys, values) = (cache("k", key_size), cache("v", value_size));
    let text = format!(
        r#"dim n = {ROWS}
           %at = input "at" : i64[2,1,1,1]
           %zero = constant [0] : {ty}[]
           {keys}
           {values}
           %q = input "q" : {ty}[2,6,1,{key_size}]
           %i = iota : i64[n]
           %i4 = reshape %i : i64[1,1,1,n]
           %row = broadcast %i4 : i64[2,6,1,n]
           %last = broadcast %at : i64[2,6,1,n]
           %hidden = less %last, %row : bool[2,6,1,n]
           %seen = not %hidden : bool[2,6,1,n]
           %one = cast %seen : {ty}[2,6,1,n]
           %bias = log %one : {ty}[2,6,1,n]
           %down = reshape %i : i64[1,1,n,1]
           %rows = broadcast %down : i64[2,2,n,{value_size}]
           %lasts = broadcast %at : i64[2,2,n,{value_size}]
           %unwritten = less %lasts, %rows : bool[2,2,n,{value_size}]
           %z = reshape %zero : {ty}[1,1,1,1]
           %zeros = broadcast %z : {ty}[2,2,n,{value_size}]
           %written = select %unwritten, %zeros, %v2 : {ty}[2,2,n,{value_size}]
           %y = attention %q, %k2, %written, %bias scale=0.4 guard=masked : {ty}[2,6,1,{value_size}]
           {more}
           output "keys" = %k2
           output "values" = %v2
           output "y" = %y"#
    );
    let (places, mut seed) = ([37, ROWS - 1], 0);
    Case::with_inputs(&text, |_, ty| {
        seed += 1;
        let mut tensor = random_tensor(seed, ty.dtype, &ty.shape.hints());
        if ty.shape[2] != 1 {
            let (row_bytes, nan) =
                (ty.shape[3].hint() as usize * ty.dtype.bytes(), Tensor::scalar_of(ty.dtype, f64::NAN));
            let unwritten = (places[0] as usize + 1) * row_bytes..ty.shape[2].hint() as usize * row_bytes;
            tensor.bytes_mut()[unwritten].chunks_mut(ty.dtype.bytes()).for_each(|at| at.copy_from_slice(nan.bytes()));
        }
        if ty.dtype.is_float() { tensor } else { Tensor::new(&[2, 1, 1, 1], &places).unwrap() }
    })
}

fn attention_appends_to_its_caches(device: &Device) {
    for (ty, growth, sizes) in [
        ("f32", Growth::Padded, [128, 128]),
        ("f16", Growth::None, [64, 64]),
        ("f32", Growth::Concatenated, [64, 32]),
        ("f16", Growth::Concatenated, [40, 24]),
        ("f32", Growth::None, [7, 30]),
    ] {
        let case = decoding_step(ty, growth, sizes, "");
        let choices = lower_with_alternatives(&case.graph, &settings(device, Precision::F32), 1 << 20).unwrap();
        assert_eq!(entries(&choices.plan), ["attention_simt"], "{growth:?}");
        let count = 1 + choices.alternatives[0].len();
        for pick in (0..count).step_by(count.div_ceil(3)) {
            case.check(|case| run_plan(device, choices.clone().picked(&[pick]), &case.inputs));
        }
    }
    let mut case = decoding_step("f32", Growth::None, [8, 8], "");
    case.inputs[0] = Tensor::new(&[2, 1, 1, 1], &[0i64, 150]).unwrap();
    assert!(run(device, &case.graph, &case, Precision::F32).unwrap_err().to_string().contains("out of range"));
}

fn attention_changes_its_caches_in_place(device: &Device) {
    let case = decoding_step("f32", Growth::None, [64, 64], "");
    let mut instance = instance_of(device, lower(&case.graph, &settings(device, Precision::F32)).unwrap());
    for outputs in [[1, 3, 8], [6, 3, 8], [6, 7, 8]] {
        case.check(|case| run_into(device, &mut instance, case, &outputs));
    }
}

fn a_cache_with_another_reader_keeps_its_kernel(device: &Device) {
    let case =
        decoding_step("f32", Growth::None, [8, 8], "%other = neg %k2 : f32[2,2,n,8]\n output \"other\" = %other");
    let plan = lower(&case.graph, &settings(device, Precision::F32)).unwrap();
    assert!(entries(&plan).contains(&"kv_append"));
    let text = fusion_text(&case.graph, &settings(device, Precision::F32)).unwrap();
    assert!(text.contains("is not appended to by") && text.contains("it has other readers"), "{text}");
    case.check(|case| run_plan(device, plan, &case.inputs));
}
