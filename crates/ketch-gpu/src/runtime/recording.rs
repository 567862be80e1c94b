//! A program's captured graphs, whose inputs and outputs can move. There is one, unless host steps cut it.

use std::ops::Range;

use ketch_device::{Graph, Node, Stream};

use super::launch::Bound;
use super::{Action, Program, Result, host};
use crate::plan::{Argument, BufferId, BufferKind, Plan, Step, Work};

pub struct Recording {
    stretches: Vec<Stretch>,
    /// By buffer: what the graphs point at. Empty after a move that failed half way.
    addresses: Vec<usize>,
}

/// The device's work up to a host step, or up to the end.
struct Stretch {
    /// Positions among the schedule's actions.
    actions: Range<usize>,
    /// None if there are no actions.
    graph: Option<Graph>,
    /// The steps that take an input or an output, each with its launch in the graph if it is a kernel.
    movable: Vec<(usize, Option<Node>)>,
    host_step: Option<usize>,
}

/// The inputs and outputs that a step points at.
fn ports<'a>(plan: &'a Plan, step: &'a Step) -> impl Iterator<Item = BufferId> + 'a {
    let arguments = step.launch().into_iter().flat_map(|launch| &launch.arguments);
    let pointers = arguments.filter_map(|argument| match *argument {
        Argument::Pointer { buffer, .. } => Some(buffer),
        Argument::Size(_) => None,
    });
    let touched = step.reads.iter().chain(&step.writes).map(|region| region.buffer);
    pointers
        .chain(touched)
        .filter(|buffer| matches!(plan.buffers[buffer.0].kind, BufferKind::Input | BufferKind::Output))
}

fn bind<'a>(program: &'a Program, step: usize, addresses: &[usize]) -> Result<Bound<'a>> {
    Bound::new(program.plan(), &program.plan().steps[step], &program.0.functions[step], addresses)
}

impl Recording {
    /// `addresses` has one entry for each of the plan's buffers.
    pub fn capture(program: &Program, addresses: &[usize]) -> Result<Self> {
        let actions = &program.layout().schedule.actions;
        let cuts = actions.iter().enumerate().filter_map(|(position, &(_, action))| match action {
            Action::Run(step) if program.plan().steps[step].is_on_host() => Some((position, Some(step))),
            _ => None,
        });
        let (mut stretches, mut start) = (Vec::new(), 0);
        for (end, host_step) in cuts.chain([(actions.len(), None)]) {
            let mut stretch = Stretch { actions: start..end, graph: None, movable: Vec::new(), host_step };
            stretch.capture(program, addresses)?;
            stretches.push(stretch);
            start = end + 1;
        }
        Ok(Self { stretches, addresses: addresses.to_vec() })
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
                unsafe { host::call(step, call, &self.addresses) }?;
            }
        }
        Ok(())
    }

    /// Points later replays at other inputs and outputs, changing only the launches whose buffers moved.
    ///
    /// Only a kernel's pointers can be changed, so a graph in which another kind of step moves is captured again.
    pub fn point_at(&mut self, program: &Program, addresses: Vec<usize>) -> Result<()> {
        let (plan, before) = (program.plan(), std::mem::take(&mut self.addresses));
        let moves = |step: usize| ports(plan, &plan.steps[step]).any(|id| before.get(id.0) != Some(&addresses[id.0]));
        for stretch in &mut self.stretches {
            if stretch.movable.iter().any(|&(step, node)| node.is_none() && moves(step)) {
                stretch.capture(program, &addresses)?;
                continue;
            }
            for &(step, node) in stretch.movable.iter().filter(|&&(step, _)| moves(step)) {
                if let (Some(graph), Some(node), Bound::Kernel(kernel)) =
                    (&mut stretch.graph, node, bind(program, step, &addresses)?)
                {
                    // SAFETY: the node was captured from this same step.
                    unsafe { graph.update(node, &kernel.launch()) }?;
                }
            }
        }
        self.addresses = addresses;
        Ok(())
    }
}

impl Stretch {
    /// The streams and events are needed only while capturing.
    fn capture(&mut self, program: &Program, addresses: &[usize]) -> Result<()> {
        let (device, plan, schedule) = (program.device(), program.plan(), &program.layout().schedule);
        let actions = &schedule.actions[self.actions.clone()];
        if actions.is_empty() {
            return Ok(());
        }
        let streams = (0..schedule.streams).map(|_| device.stream()).collect::<ketch_device::Result<Vec<_>>>()?;
        let events = (0..schedule.events).map(|_| device.event()).collect::<ketch_device::Result<Vec<_>>>()?;
        let bind = |&(_, action): &(usize, Action)| match action {
            Action::Run(step) => Some(bind(program, step, addresses)),
            _ => None,
        };
        let mut bound = actions.iter().filter_map(bind).collect::<Result<Vec<_>>>()?.into_iter();
        let mut movable = Vec::new();
        let mut enqueue = |&(stream, action): &(usize, Action)| match action {
            Action::Record(event) => streams[stream].record(&events[event]),
            Action::Wait(event) => streams[stream].wait(&events[event]),
            Action::Run(index) => {
                // SAFETY: a valid plan's regions lie in its buffers, and its schedule orders those that overlap.
                bound.next().map_or(Ok(()), |bound| unsafe { bound.enqueue(&streams[stream]) })?;
                let step = &plan.steps[index];
                if ports(plan, step).next().is_some() {
                    movable.push((index, step.launch().map(|_| streams[stream].last_captured()).transpose()?));
                }
                Ok(())
            }
        };
        self.graph = Some(streams[0].capture(&mut || actions.iter().try_for_each(&mut enqueue))?);
        self.movable = movable;
        Ok(())
    }
}
