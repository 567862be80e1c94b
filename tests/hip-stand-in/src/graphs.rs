//! The work that streams take, and HIP's graphs of it.

use std::collections::{HashMap, HashSet};
use std::thread;

use ketch_device::{Algorithm, Call, Event, Node, Operands, Routine, Stream};

use crate::kernels::{Dispatch, Parameters};
use crate::runtime::HipEvent;
use crate::state::State;
use crate::{Failure, Outcome};

pub enum Work {
    Copy { to: usize, from: usize, bytes: usize },
    Fill { to: usize, byte: u8, bytes: usize },
    Launch(Dispatch),
    Call(Box<(Routine, Algorithm, Operands<usize>)>),
    Record(usize),
    Wait(usize),
}

/// A graph, while it is captured and afterwards.
#[derive(Default)]
pub struct Capture {
    origin: usize,
    /// Each with its stream and its node's handle.
    work: Vec<(usize, usize, Work)>,
    /// The streams that have joined, each with the handle of its last node, or zero.
    streams: HashMap<usize, Box<usize>>,
    events: HashSet<usize>,
}

struct Executable {
    graph: ketch_device::Graph,
    source: usize,
    /// By handle, each with its function.
    launches: HashMap<usize, (Node, usize)>,
}

impl Work {
    fn issue<'a>(&self, state: &State, stream: &Stream, event: impl Fn(usize) -> Outcome<&'a Event>) -> Outcome {
        // SAFETY: the simulator checks its own memory, and HIP's caller vouches for the host's.
        unsafe {
            match *self {
                Self::Copy { to, from, bytes } => stream.copy(to, from, bytes)?,
                Self::Fill { to, byte, bytes } => stream.fill(to, byte, bytes)?,
                Self::Launch(ref dispatch) => dispatch.bound(state, |launch| stream.launch(launch))?,
                Self::Call(ref call) => {
                    stream.call(&Call { routine: &call.0, algorithm: &call.1, addresses: call.2 })?
                }
                Self::Record(handle) => stream.record(event(handle)?)?,
                Self::Wait(handle) => stream.wait(event(handle)?)?,
            }
        }
        Ok(())
    }
}

impl State {
    pub fn enqueue(&mut self, stream: usize, work: Work) -> Outcome {
        self.on_stream(stream, |_| Ok(()))?;
        if let Work::Record(event) | Work::Wait(event) = work {
            self.get::<HipEvent>(event)?;
        }
        let node = self.new_handle();
        let Some(capture) = self.captures.get_mut(&thread::current().id()) else {
            return self.on_stream(stream, |on| work.issue(self, on, |event| Ok(&self.get::<HipEvent>(event)?.event)));
        };
        match work {
            Work::Wait(event) => {
                require!(capture.events.contains(&event), "the event is from outside the capture");
                capture.streams.insert(stream, Box::new(0));
            }
            _ if !capture.streams.contains_key(&stream) => require!(false, "the stream has not joined the capture"),
            Work::Record(event) => _ = capture.events.insert(event),
            _ => _ = capture.streams.insert(stream, Box::new(node)),
        }
        capture.work.push((stream, node, work));
        Ok(())
    }

    /// The streams and events that were captured may be gone, so the simulator captures on new ones.
    fn instantiate(&self, source: usize) -> Outcome<Executable> {
        let (capture, device) = (self.get::<Capture>(source)?, self.device());
        let streams: HashMap<_, _> = capture.streams.keys().map(|&handle| (handle, device.stream().unwrap())).collect();
        let events: HashMap<_, _> = capture.events.iter().map(|&handle| (handle, device.event().unwrap())).collect();
        let (mut launches, mut issued) = (HashMap::new(), Ok(()));
        let graph = streams[&capture.origin].capture(&mut || {
            issued = capture.work.iter().try_for_each(|(stream, node, work)| {
                work.issue(self, &streams[stream], |event| Ok(&events[&event]))?;
                if let Work::Launch(dispatch) = work {
                    launches.insert(*node, (streams[stream].last_captured()?, dispatch.function));
                }
                Ok::<_, Failure>(())
            });
            Ok(())
        });
        issued?;
        Ok(Executable { graph: graph?, source, launches })
    }
}

exports! {
    state;
    fn hipStreamBeginCapture(stream: usize, mode: i32) {
        state.forbid_capture()?;
        state.get::<Stream>(stream)?;
        require!(mode == 1, "a mode of {mode}, in which other threads could spoil the capture");
        let capture = Capture { origin: stream, streams: [(stream, Box::new(0))].into(), ..Capture::default() };
        state.captures.insert(thread::current().id(), capture);
    }
    fn hipStreamGetCaptureInfo_v2(
        stream: usize, status: *mut i32, id: *mut u64, graph: *mut usize, nodes: *mut *const usize, count: *mut usize,
    ) {
        let last = state.captures.get(&thread::current().id()).and_then(|capture| capture.streams.get(&stream));
        *status = last.is_some().into();
        if let Some(last) = last {
            (*nodes, *count) = (&raw const **last, usize::from(**last != 0));
        }
    }
    fn hipStreamEndCapture(stream: usize, graph: *mut usize) {
        let capture = state.take_capture().filter(|capture| capture.origin == stream);
        *graph = state.add(capture.ok_or(Failure::WrongUse("the stream began no capture on this thread".to_owned()))?);
    }
    fn hipGraphInstantiateWithFlags(executable: *mut usize, graph: usize, flags: u64) {
        require!(flags == 0, "flags of {flags}");
        *executable = state.add(state.instantiate(graph)?);
    }
    fn hipGraphExecKernelNodeSetParams(executable: usize, node: usize, parameters: *const Parameters) {
        let dispatch = Dispatch::new(state, &*parameters)?;
        let found = state.get::<Executable>(executable)?;
        state.get::<Capture>(found.source)?;
        let launch = found.launches.get(&node).copied().filter(|launch| launch.1 == dispatch.function);
        let (node, _) = launch.ok_or(Failure::WrongUse("the graph has no such launch of this function".to_owned()))?;
        let graph = &raw mut state.get_mut::<Executable>(executable)?.graph;
        dispatch.bound(state, |launch| (*graph).update(node, launch))?
    }
    fn hipGraphLaunch(executable: usize, stream: usize) {
        state.forbid_capture()?;
        state.on_stream(stream, |stream| Ok(stream.replay(&state.get::<Executable>(executable)?.graph)?))?
    }
    fn hipGraphExecDestroy(executable: usize) { state.remove::<Executable>(executable)? }
    fn hipGraphDestroy(graph: usize) { state.remove::<Capture>(graph)? }
}
