//! What the scheduler and placement choose.

use super::plans::{Builder, chain, fan, random};
use super::races::Reach;
use crate::plan::{BufferId, BufferKind, Plan, Work};
use crate::schedule::{Action, Layout, Schedule};

fn steps_by_stream(plan: Plan, streams: usize) -> Vec<usize> {
    let schedule = Layout::new(plan, streams).unwrap().schedule;
    (0..schedule.streams)
        .map(|stream| schedule.clocks().iter().filter(|timed| timed.stream == stream).count())
        .collect()
}

#[test]
fn branches_that_share_only_a_strided_output_run_side_by_side() {
    assert_eq!(steps_by_stream(fan(4, 5, 3.0), 8), [6, 5, 5, 5]);
    assert_eq!(steps_by_stream(fan(4, 5, 3.0), 2), [11, 10]);
    assert_eq!(steps_by_stream(fan(4, 5, 3.0), 1), [21]);
    // One fork that all share, and a join for each.
    assert_eq!(Layout::new(fan(4, 5, 3.0), 4).unwrap().schedule.events, 4);
}

#[test]
fn work_that_would_not_gain_stays_in_order_on_one_stream() {
    let mut crowded = fan(2, 1, 50.0);
    for step in &mut crowded.steps {
        let Work::Kernel(launch) = &mut step.work else { continue };
        launch.grid[0] = 10_000usize.into();
    }
    // Without PDL, crossing to another stream and back takes longer than these steps do.
    let mut short = fan(2, 1, 1.5);
    assert_eq!(steps_by_stream(short.clone(), 4), [2, 1]);
    for step in &mut short.steps {
        let Work::Kernel(launch) = &mut step.work else { continue };
        launch.pdl = false;
    }
    for plan in [chain(1500), short, crowded] {
        let serial = Schedule::serial(plan.steps.len());
        assert_eq!(Layout::new(plan, 4).unwrap().schedule, serial);
    }
}

#[test]
fn every_wait_is_needed() {
    let mut waits = 0;
    for seed in 0..200 {
        let layout = Layout::new(random(seed), 4).unwrap();
        for (index, _) in
            layout.schedule.actions.iter().enumerate().filter(|(_, (_, action))| matches!(action, Action::Wait(_)))
        {
            let mut without = layout.clone();
            without.schedule.actions.remove(index);
            assert!(!Reach::of(&without).is_ordered(&without), "seed {seed}, action {index}:\n{layout}");
            waits += 1;
        }
    }
    assert!(waits > 200);
}

#[test]
fn the_arena_is_reused_only_where_streams_allow() {
    let arena = |plan, streams| Layout::new(plan, streams).unwrap().placement.arena_bytes / 256;
    assert_eq!(arena(chain(100), 4), 2);
    // The stem, and two buffers that take turns in each branch that may be running.
    assert_eq!(arena(fan(4, 9, 5.0), 1), 3);
    assert_eq!(arena(fan(4, 9, 5.0), 4), 9);
}

#[test]
fn a_small_buffer_does_not_split_the_gap_that_a_large_one_needs() {
    let mut plan = Builder::new();
    let mut last = plan.buffer("x", BufferKind::Input, 64);
    for units in [2, 1, 3] {
        let next = plan.buffer(&format!("t{units}"), BufferKind::Scratch, 64 * units);
        plan.mix(next, last, last, 2.0);
        last = next;
    }
    // In order of use they would take 6.
    assert_eq!(Layout::new(plan.0, 1).unwrap().placement.arena_bytes, 4 * 256);
}

#[test]
fn a_plan_that_breaks_its_rules_is_refused() {
    let refusal = |damage: fn(&mut Plan)| {
        let mut plan = chain(1);
        damage(&mut plan);
        Layout::new(plan, 4).unwrap_err().to_string()
    };
    assert!(refusal(|plan| plan.steps[0].reads[0].offset = 4).contains("b1[4..260], which does not fit"));
    assert!(refusal(|plan| plan.steps[0].reads[0].runs = usize::MAX).contains("does not fit"));
    assert!(refusal(|plan| plan.steps[0].writes[0].buffer = BufferId(1)).contains("may only be read"));
    assert!(refusal(|plan| plan.outputs[0].buffer = BufferId(9)).contains("\"y\" has no buffer"));
}
