//! Steps that are not kernels: fills, copies and host functions.

use std::sync::Arc;

use ketch_device::{Device, MemoryKind, Waiting, on_each_device};
use ketch_ir::{Custom, Origin, Tensor};

use super::plans::{Builder, FAULT, program, tensor};
use crate::exec::DeviceSlice;
use crate::plan::{BufferKind, Cost, HostCall, Plan, Region, Step, Work};
use crate::schedule::race::{Hazard, check};
use crate::schedule::{Action, Layout, Schedule};

on_each_device!(host_steps_run_between_graphs, copies_follow_a_callers_buffers);

fn add(plan: &mut Builder, name: &str, work: Work, reads: &[Region], writes: &[Region]) {
    let (name, origins, cost) = (name.to_owned(), vec![Origin::new("node")], Cost::default());
    plan.0.steps.push(Step { name, origins, work, reads: reads.to_vec(), writes: writes.to_vec(), tiling: None, cost });
}

/// `y = 3 * reversed(x) + 4 * x + 0x03030303`, where the host reverses and refuses a leading zero.
fn reversing() -> Plan {
    let mut plan = Builder::new();
    let (x, y) = (plan.buffer("x", BufferKind::Input, 4), plan.buffer("y", BufferKind::Output, 4));
    let [down, up] = ["down", "up"].map(|name| plan.buffer(name, BufferKind::Host, 4));
    let [back, ones] = ["back", "ones"].map(|name| plan.buffer(name, BufferKind::Scratch, 4));
    let reverse = |inputs: &[Tensor]| match inputs[0].elements::<u32>().unwrap() {
        [0, ..] => Err("it starts with zero".to_owned()),
        words => Ok(vec![tensor(words.iter().rev().copied())]),
    };
    let types = vec![tensor(0..4).ty()];
    let custom =
        Custom { name: "Flip".to_owned(), outputs: types.clone(), host: Some(Box::new(reverse)), kernel: None };
    add(&mut plan, "download", Work::Copy, &[x], &[down]);
    let side = plan.then("side", x, x, 20.0);
    add(&mut plan, "flip", Work::Host(HostCall { custom: Arc::new(custom), inputs: types }), &[down], &[up]);
    add(&mut plan, "upload", Work::Copy, &[up], &[back]);
    add(&mut plan, "fill", Work::Fill(1), &[], &[ones]);
    let rest = plan.then("rest", ones, side, 20.0);
    plan.mix(y, back, rest, 2.0);
    plan.0
}

fn result(x: [u32; 4]) -> Tensor {
    tensor((0..4).map(|i| 3 * x[3 - i] + 4 * x[i] + 0x03030303))
}

fn host_steps_run_between_graphs(device: &Device) {
    let mut instance = program(device, reversing()).instance().unwrap();
    let mut run = |x: [u32; 4]| instance.run(&[tensor(x)]).map_err(|error| error.to_string());
    assert_eq!(run([1, 2, 3, 4]).unwrap(), [result([1, 2, 3, 4])]);
    assert_eq!(run([0, 2, 3, 4]).unwrap_err(), "node: Flip failed: it starts with zero");
    // An earlier kernel's fault stops the run before the function sees its results.
    assert_eq!(run([0, 0xbad, 3, 4]).unwrap_err(), FAULT);
    assert_eq!(run([9, 7, 5, 3]).unwrap(), [result([9, 7, 5, 3])]);
    assert_eq!(instance.profile().unwrap().len(), 7);
}

fn copies_follow_a_callers_buffers(device: &Device) {
    let (mut instance, stream) = (program(device, reversing()).instance().unwrap(), device.stream().unwrap());
    let mut memory = device.allocate(MemoryKind::Mapped, 64).unwrap();
    for (offset, x) in [(0, [1, 2, 3, 4]), (32, [8, 6, 4, 2])] {
        memory.host_mut().unwrap()[offset..][..16].copy_from_slice(tensor(x).bytes());
        let slice = |offset| [DeviceSlice { address: memory.address() + offset, bytes: 16 }];
        // SAFETY: the memory outlives the wait.
        unsafe { instance.enqueue_on(&stream, &slice(offset), &slice(offset + 16)) }.unwrap();
        stream.synchronize(Waiting::Spin).unwrap();
        assert_eq!(&memory.host().unwrap()[offset + 16..][..16], result(x).bytes());
    }
}

#[test]
fn the_analysis_covers_what_the_host_reads_and_writes() {
    let report = |damage: &dyn Fn(&mut Layout)| {
        let mut layout = Layout::new(reversing(), 1).unwrap();
        damage(&mut layout);
        check(&layout).unwrap_err().describe(&layout.plan)
    };
    // One step goes on a stream that forks at the start and joins at the end.
    let aside = |step: usize| {
        move |layout: &mut Layout| {
            let mut actions = Schedule::serial(7).actions;
            actions[step].0 = 1;
            actions.splice(0..0, [(0, Action::Record(0)), (1, Action::Wait(0))]);
            actions.extend([(1, Action::Record(1)), (0, Action::Wait(1))]);
            layout.schedule = Schedule { streams: 2, events: 2, actions };
        }
    };
    assert_eq!(
        report(&aside(0)),
        r#"step 2 "flip" may read "down" (b3[0..16]) before step 0 "download" has written it"#
    );
    assert_eq!(report(&aside(3)), r#"step 3 "upload" may read "up" (b4[0..16]) before step 2 "flip" has written it"#);
    assert_eq!(report(&|layout| layout.placement.offsets[4] = 8), r#""down" and "up" overlap"#);
}

#[test]
fn only_a_kernel_after_kernels_is_launched_early() {
    let mut layout = Layout::new(reversing(), 1).unwrap();
    let pdl: Vec<_> = layout.plan.steps.iter().filter_map(Step::launch).map(|launch| launch.pdl).collect();
    assert_eq!(pdl, [false, false, true]);
    layout.plan.steps[5] = reversing().steps[5].clone();
    assert_eq!(check(&layout), Err(Hazard::Pdl(5)));

    // The last kernel follows a kernel on its own stream, and the upload through an event.
    use Action::{Record, Run, Wait};
    let mut layout = Layout::new(reversing(), 1).unwrap();
    let fork = [(0, Record(0)), (1, Wait(0)), (1, Run(3)), (1, Record(1)), (0, Run(4)), (0, Run(5)), (0, Wait(1))];
    layout.schedule.actions.splice(3..6, fork);
    (layout.schedule.streams, layout.schedule.events) = (2, 2);
    assert_eq!(check(&layout), Err(Hazard::Pdl(6)));
}
