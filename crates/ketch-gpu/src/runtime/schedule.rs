//! Puts a plan's steps on streams.

use crate::plan::Plan;

/// What to enqueue, and where. Stream 0 starts the run and ends it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    /// The number of streams, at least one.
    pub streams: usize,
    /// The number of events.
    pub events: usize,
    /// Each action with its stream, in the order that the host gives them.
    pub actions: Vec<(usize, Action)>,
}

/// One entry of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Runs a step.
    Run(usize),
    /// Records an event.
    Record(usize),
    /// Waits for an event.
    Wait(usize),
}

impl Schedule {
    /// Every step in order on one stream.
    pub fn serial(steps: usize) -> Self {
        Self { streams: 1, events: 0, actions: (0..steps).map(|step| (0, Action::Run(step))).collect() }
    }

    pub(super) fn new(plan: &Plan, _streams: usize) -> Self {
        Self::serial(plan.steps.len())
    }

    /// Each step as it is enqueued, with its stream and its vector clock: how many steps of each stream are sure to be
    /// done before it starts.
    pub(super) fn clocks(&self) -> Vec<Timed> {
        let mut streams = vec![vec![0; self.streams]; self.streams];
        let mut events = vec![Vec::new(); self.events];
        let mut steps = Vec::new();
        for &(stream, action) in &self.actions {
            let clock = &mut streams[stream];
            match action {
                Action::Run(step) => {
                    steps.push(Timed { step, stream, after: clock.clone() });
                    clock[stream] += 1;
                }
                Action::Record(event) => events[event].clone_from(clock),
                Action::Wait(event) => join(clock, &events[event]),
            }
        }
        steps
    }
}

/// A step's place in a schedule.
pub(super) struct Timed {
    pub step: usize,
    pub stream: usize,
    pub after: Vec<usize>,
}

impl Timed {
    /// How many steps its stream has done once this one is.
    pub fn count(&self) -> usize {
        self.after[self.stream] + 1
    }
}

pub(super) fn join(clock: &mut [usize], other: &[usize]) {
    clock.iter_mut().zip(other).for_each(|(known, &other)| *known = other.max(*known));
}
