//! A program's captured graphs, whose addresses and sizes can change. There is one, unless host steps cut it.

use std::ops::Range;

use ketch_device::{Graph, Node, Stream};

use super::launch::{Bindings, Bound};
use super::{Program, host};
use crate::Result;
use crate::plan::{Argument, Step, Work};
use crate::schedule::Action;

pub struct Recording {
    stretches: Vec<Stretch>,
    /// What the graphs hold. Empty after a change that failed half way.
    bindings: Bindings,
}

/// The device's work up to a host step, or up to the end.
struct Stretch {
    /// Positions among the schedule's actions.
    actions: Range<usize>,
    /// None if there are no actions.
    graph: Option<Graph>,
    /// Each step, with its launch in the graph if it is a kernel.
    steps: Vec<(usize, Option<Node>)>,
    host_step: Option<usize>,
}

/// Whether a step is different work under other bindings.
fn differs(step: &Step, before: &Bindings, after: &Bindings) -> bool {
    let moves =
        |id: usize| before.addresses.get(id) != Some(&after.addresses[id]) || before.bytes[id] != after.bytes[id];
    let resizes = |size| before.sizes != after.sizes && before.sizes.of(size) != after.sizes.of(size);
    let changes = |argument| match argument {
        &Argument::Pointer { buffer, .. } => moves(buffer.0),
        Argument::Size(size) => resizes(size),
        Argument::TensorMap(matrix, _) => moves(matrix.buffer.0) || resizes(&matrix.rows),
    };
    step.reads.iter().chain(&step.writes).any(|region| moves(region.buffer.0))
        || step.launch().is_some_and(|launch| launch.arguments.iter().any(changes) || launch.grid.iter().any(resizes))
}

fn bind<'a>(program: &'a Program, step: usize, bindings: &Bindings) -> Result<Bound<'a>> {
    Bound::new(program.plan(), &program.plan().steps[step], &program.0.functions[step], bindings)
}

impl Recording {
    pub fn capture(program: &Program, bindings: Bindings) -> Result<Self> {
        let actions = &program.layout().schedule.actions;
        let cuts = actions.iter().enumerate().filter_map(|(position, &(_, action))| match action {
            Action::Run(step) if program.plan().steps[step].is_on_host() => Some((position, Some(step))),
            _ => None,
        });
        let (mut stretches, mut start) = (Vec::new(), 0);
        for (end, host_step) in cuts.chain([(actions.len(), None)]) {
            let mut stretch = Stretch { actions: start..end, graph: None, steps: Vec::new(), host_step };
            stretch.capture(program, &bindings)?;
            stretches.push(stretch);
            start = end + 1;
        }
        Ok(Self { stretches, bindings })
    }

    /// Enqueues one run. Before each host step it waits for the stream, and stops if `check` finds a fault.
    ///
    /// # Safety
    /// All the buffers stay allocated until the run has ended, and nothing races with it.
    pub unsafe fn replay(&self, program: &Program, stream: &Stream, check: &dyn Fn() -> Result<()>) -> Result<()> {
        for stretch in &self.stretches {
            if let Some(graph) = &stretch.graph {
                // SAFETY: the caller's promise.
                unsafe { stream.replay(graph) }?;
            }
            if let Some(step) = stretch.host_step.map(|step| &program.plan().steps[step])
                && let Work::Host(call) = &step.work
            {
                stream.synchronize(program.0.waiting)?;
                check()?;
                // SAFETY: the plan is valid, and all the work enqueued so far is done.
                unsafe { host::call(step, call, &self.bindings.addresses) }?;
            }
        }
        Ok(())
    }

    /// Points later replays at other buffers and sizes, changing only the launches that differ.
    ///
    /// Only a kernel can be changed, so a graph in which another kind of step differs is captured again.
    pub fn point_at(&mut self, program: &Program, bindings: Bindings) -> Result<()> {
        let (plan, before) = (program.plan(), std::mem::take(&mut self.bindings));
        let moves = |step: usize| differs(&plan.steps[step], &before, &bindings);
        tracing::trace!("changing {} steps of a graph", (0..plan.steps.len()).filter(|&step| moves(step)).count());
        for stretch in &mut self.stretches {
            if stretch.steps.iter().any(|&(step, node)| node.is_none() && moves(step)) {
                stretch.capture(program, &bindings)?;
                continue;
            }
            for &(step, node) in stretch.steps.iter().filter(|&&(step, _)| moves(step)) {
                if let (Some(graph), Some(node), Bound::Kernel(kernel)) =
                    (&mut stretch.graph, node, bind(program, step, &bindings)?)
                {
                    // SAFETY: the node was captured from this same step.
                    unsafe { graph.update(node, &kernel.launch()) }?;
                }
            }
        }
        self.bindings = bindings;
        Ok(())
    }
}

impl Stretch {
    /// The streams and events are needed only while capturing.
    fn capture(&mut self, program: &Program, bindings: &Bindings) -> Result<()> {
        let (device, plan, schedule) = (program.device(), program.plan(), &program.layout().schedule);
        let actions = &schedule.actions[self.actions.clone()];
        if actions.is_empty() {
            return Ok(());
        }
        let streams = (0..schedule.streams).map(|_| device.stream()).collect::<ketch_device::Result<Vec<_>>>()?;
        let events = (0..schedule.events).map(|_| device.event()).collect::<ketch_device::Result<Vec<_>>>()?;
        let bind = |&(_, action): &(usize, Action)| match action {
            Action::Run(step) => Some(bind(program, step, bindings)),
            _ => None,
        };
        let mut bound = actions.iter().filter_map(bind).collect::<Result<Vec<_>>>()?.into_iter();
        let mut steps = Vec::new();
        let mut enqueue = |&(stream, action): &(usize, Action)| match action {
            Action::Record(event) => streams[stream].record(&events[event]),
            Action::Wait(event) => streams[stream].wait(&events[event]),
            Action::Run(index) => {
                // SAFETY: a valid plan's regions lie in its buffers, and its schedule orders those that overlap.
                bound.next().map_or(Ok(()), |bound| unsafe { bound.enqueue(&streams[stream]) })?;
                steps.push((index, plan.steps[index].launch().map(|_| streams[stream].last_captured()).transpose()?));
                Ok(())
            }
        };
        self.graph = Some(streams[0].capture(&mut || actions.iter().try_for_each(&mut enqueue))?);
        self.steps = steps;
        Ok(())
    }
}
