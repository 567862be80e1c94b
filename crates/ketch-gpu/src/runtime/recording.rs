//! A program's captured graph, whose inputs and outputs can move.

use ketch_device::{Graph, Node, Stream};

use super::launch::Bound;
use super::{Action, Program, Result};
use crate::plan::{Argument, BufferId, BufferKind, Plan, Step, Work};

pub struct Recording {
    pub graph: Graph,
    /// The steps that take an input or an output, each with its launch in the graph.
    movable: Vec<(usize, Node)>,
    /// By buffer: what the graph points at. Empty after a move that failed half way.
    addresses: Vec<usize>,
}

/// The inputs and outputs among a step's arguments.
fn ports<'a>(plan: &'a Plan, step: &'a Step) -> impl Iterator<Item = BufferId> + 'a {
    let Work::Kernel(launch) = &step.work;
    launch.arguments.iter().filter_map(|argument| match *argument {
        Argument::Pointer { buffer, .. } => {
            matches!(plan.buffers[buffer.0].kind, BufferKind::Input | BufferKind::Output).then_some(buffer)
        }
        Argument::Size(_) => None,
    })
}

fn bind<'a>(program: &'a Program, step: usize, addresses: &[usize]) -> Bound<'a> {
    Bound::new(program.plan(), &program.plan().steps[step], &program.0.functions[step], addresses)
}

impl Recording {
    /// `addresses` has one entry for each of the plan's buffers. The other streams are needed only while capturing.
    pub fn capture(program: &Program, origin: &Stream, addresses: &[usize]) -> Result<Self> {
        let (device, plan, schedule) = (program.device(), program.plan(), &program.layout().schedule);
        let others = (1..schedule.streams).map(|_| device.stream()).collect::<ketch_device::Result<Vec<_>>>()?;
        let events = (0..schedule.events).map(|_| device.event()).collect::<ketch_device::Result<Vec<_>>>()?;
        let streams: Vec<_> = [origin].into_iter().chain(&others).collect();
        let mut movable = Vec::new();
        let mut enqueue = |&(stream, action): &(usize, Action)| match action {
            Action::Record(event) => streams[stream].record(&events[event]),
            Action::Wait(event) => streams[stream].wait(&events[event]),
            Action::Run(step) => {
                // SAFETY: a valid plan's regions lie in its buffers, and its schedule orders those that overlap.
                unsafe { streams[stream].launch(&bind(program, step, addresses).launch()) }?;
                if ports(plan, &plan.steps[step]).next().is_some() {
                    movable.push((step, streams[stream].last_captured()?));
                }
                Ok(())
            }
        };
        let graph = origin.capture(&mut || schedule.actions.iter().try_for_each(&mut enqueue))?;
        Ok(Self { graph, movable, addresses: addresses.to_vec() })
    }

    /// Points later replays at other inputs and outputs, changing only the launches whose buffers moved.
    pub fn point_at(&mut self, program: &Program, addresses: Vec<usize>) -> Result<()> {
        let (plan, before) = (program.plan(), std::mem::take(&mut self.addresses));
        for &(step, node) in &self.movable {
            if ports(plan, &plan.steps[step]).any(|port| before.get(port.0) != Some(&addresses[port.0])) {
                // SAFETY: the node was captured from this same step.
                unsafe { self.graph.update(node, &bind(program, step, &addresses).launch()) }?;
            }
        }
        self.addresses = addresses;
        Ok(())
    }
}
