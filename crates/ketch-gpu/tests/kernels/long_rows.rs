//! Reductions, searches and softmaxes with a few very long rows, which are spread over the GPU.

use ketch_device::Device;
use ketch_gpu::exec::{Options, Program};
use ketch_gpu::plan::Plan;
use ketch_gpu::{Precision, lower};
use ketch_ir::{Sizes, Tensor};
use ketch_testing::Case;

use crate::{run_plan, settings};

on_every_device!(each_kind_is_spread_and_right, ties_and_nan_go_as_in_one_stage, one_plan_serves_short_rows_too);

/// No part divides it.
const LENGTH: usize = 140_003;

fn one_node(operand: &str, node: &str, result: &str) -> String {
    let (operator, attributes) = node.split_once(' ').unwrap();
    format!("%x = input \"x\" : {operand}\n%y = {operator} %x {attributes} : {result}\noutput \"y\" = %y")
}

/// It plans for a large card, since a few blocks fill a small one.
fn spread_plan(device: &Device, case: &Case) -> Plan {
    let mut settings = settings(device, Precision::F32);
    settings.gpu.size.multiprocessors = 132;
    let plan = lower(&case.graph, &settings).unwrap();
    let blocks = plan.steps[0].launch().unwrap().grid.iter().map(|size| size.hint()).product::<i64>();
    assert!(plan.steps.len() > 1 && blocks >= 16, "{plan}");
    plan
}

fn each_kind_is_spread_and_right(device: &Device) {
    for (operand, node, result) in [
        ("f32[1,140003]", "reduce kind=mean axes=[1]", "f32[1,1]"),
        ("f16[262144,2]", "reduce kind=mean axes=[0]", "f16[1,2]"),
        ("i32[1,2,401,350]", "reduce kind=sum axes=[2,3]", "i32[1,2,1,1]"),
        ("f32[3,2,50001]", "reduce kind=min axes=[0,2]", "f32[1,2,1]"),
        // These are shorter, but lie side by side.
        ("f32[2,3001,72]", "reduce kind=sum axes=[1]", "f32[2,1,72]"),
        ("f16[5000,64]", "arg_reduce axis=0 largest=true last=true", "i64[1,64]"),
        ("f32[2,140003]", "softmax axis=1 log=false", "f32[2,140003]"),
        ("f16[131072]", "softmax axis=0 log=true", "f16[131072]"),
        ("f32[140003,2]", "arg_reduce axis=0 largest=false last=false", "i64[1,2]"),
    ] {
        let case = Case::from_text(&one_node(operand, node, result));
        case.check(|case| run_plan(device, spread_plan(device, case), &case.inputs));
    }
}

fn ties_and_nan_go_as_in_one_stage(device: &Device) {
    let marks: [&[(usize, f32)]; 4] = [
        &[],
        &[(5, 1.0), (9, 1.0), (70_000, 1.0), (70_001, 1.0)],
        &[(3, 1.0), (LENGTH - 1, 1.0)],
        &[(1, f32::INFINITY), (50_000, f32::NAN), (100_000, f32::NAN)],
    ];
    let mut rows = vec![f32::NEG_INFINITY; marks.len() * LENGTH];
    for (row, marks) in rows.chunks_mut(LENGTH).zip(marks) {
        marks.iter().for_each(|&(position, value)| row[position] = value);
    }
    let (x, ty) = (Tensor::new(&[4, LENGTH], &rows).unwrap(), format!("f32[4,{LENGTH}]"));
    for (node, result) in [
        ("arg_reduce axis=1 largest=true last=false", "i64[4,1]"),
        ("arg_reduce axis=1 largest=true last=true", "i64[4,1]"),
        ("reduce kind=max axes=[1]", "f32[4,1]"),
        ("softmax axis=1 log=false", &ty),
    ] {
        let case = Case::with_inputs(&one_node(&ty, node, result), |_, _| x.clone());
        case.check(|case| run_plan(device, spread_plan(device, case), &case.inputs));
    }
}

fn one_plan_serves_short_rows_too(device: &Device) {
    for (node, result) in [
        ("reduce kind=mean axes=[1]", "f32[1,1]"),
        ("arg_reduce axis=1 largest=true last=true", "i64[1,1]"),
        ("softmax axis=1 log=false", "f32[1,n]"),
    ] {
        let at_size = |size: usize| Case::from_text(&format!("dim n = {size}\n{}", one_node("f32[1,n]", node, result)));
        let planned = at_size(LENGTH);
        let program = Program::new(device, spread_plan(device, &planned), &Options::default(), &|_, _| ()).unwrap();
        let mut instance = program.instance().unwrap();
        for size in [2, 2048, 4097, 200_000] {
            let sizes = Sizes(vec![("n".into(), size as i64)]);
            assert!(sizes.meet(&planned.graph.scope().guards()), "a guard refuses {size} for {node}");
            instance.switch_to(&program, &sizes).unwrap();
            at_size(size).check(|case| instance.run(&case.inputs));
        }
    }
}
