//! Graphs. Ketch notes the captured work itself, and only then has HIP capture it. So if any of HIP's graph calls
//! fails, the same work can still be launched directly. The device is current in each of these.

use std::collections::HashMap;
use std::ptr;
use std::sync::Once;

use super::Hip;
use super::kernel::Dispatch;
use super::runtime::*;
use crate::backend::{Backend, Handle, Resource};
use crate::command::Command;
use crate::error::ensure;
use crate::library::call;
use crate::{Algorithm, Error, Operands, Result, Routine, Waiting};

/// A command that owns what it needs.
#[derive(Clone)]
pub enum Work {
    Copy {
        to: usize,
        from: usize,
        bytes: usize,
    },
    Fill {
        to: usize,
        byte: u8,
        bytes: usize,
    },
    Launch(Dispatch),
    Call(Box<(Routine, Algorithm, Operands<usize>)>),
    Record(Handle),
    Wait(Handle),
    /// The work of a graph that was replayed during a capture.
    Sequence(Vec<Work>),
}

impl Work {
    pub fn new(hip: &Hip, command: Command<'_>) -> Result<Self> {
        Ok(match command {
            Command::Copy { to, from, bytes } => Self::Copy { to, from, bytes },
            Command::Fill { to, byte, bytes } => Self::Fill { to, byte, bytes },
            Command::Launch(launch) => Self::Launch(Dispatch::new(launch)),
            Command::Call(call) => Self::Call(Box::new((call.routine.clone(), call.algorithm.clone(), call.addresses))),
            Command::Record(event) => Self::Record(event),
            Command::Wait(event) => Self::Wait(event),
            Command::Replay(graph) => {
                hip.with_graph(graph, |graph| Ok(Self::Sequence(graph.in_order().cloned().collect())))?
            }
        })
    }

    /// # Safety
    /// As [`Backend::enqueue`].
    pub unsafe fn issue(&self, hip: &Hip, stream: Handle) -> Result<()> {
        let runtime = hip.runtime;
        // SAFETY: the handles are live, and the caller vouches for the memory.
        unsafe {
            match *self {
                Self::Copy { to, from, bytes } => {
                    call!(runtime, hipMemcpyAsync(to, from, bytes, hipMemcpyDefault, stream))
                }
                Self::Fill { to, byte, bytes } => call!(runtime, hipMemsetAsync(to, byte.into(), bytes, stream)),
                Self::Launch(ref dispatch) => dispatch.launch(runtime, stream),
                Self::Call(ref call) => {
                    let (routine, algorithm, addresses) = (&call.0, &call.1, call.2);
                    hip.libraries.call(hip, stream, &crate::Call { routine, algorithm, addresses })
                }
                Self::Record(event) => call!(runtime, hipEventRecord(event, stream)),
                Self::Wait(event) => call!(runtime, hipStreamWaitEvent(stream, event, 0)),
                Self::Sequence(ref all) => all.iter().try_for_each(|work| work.issue(hip, stream)),
            }
        }
    }
}

pub struct Graph {
    /// In the order given, each with the stream that it was given to.
    work: Vec<(Handle, Work)>,
    /// `None` if the work is launched directly.
    native: Option<Native>,
}

struct Native {
    runtime: &'static Runtime,
    graph: usize,
    executable: usize,
    /// By position in the work.
    launches: HashMap<usize, usize>,
}

impl Drop for Native {
    fn drop(&mut self) {
        // SAFETY: this is their only owner, and one that was never made is zero.
        unsafe {
            if self.executable != 0 {
                let _ = call!(self.runtime, hipGraphExecDestroy(self.executable));
            }
            if self.graph != 0 {
                let _ = call!(self.runtime, hipGraphDestroy(self.graph));
            }
        }
    }
}

/// Says once that graphs do not work, unless the device itself has failed.
fn give_up(error: Error) -> Result<()> {
    static NOTICE: Once = Once::new();
    if matches!(error, Error::Lost(_)) {
        return Err(error);
    }
    NOTICE
        .call_once(|| tracing::warn!("launching steps one by one, which is slower, since HIP's graphs fail: {error}"));
    Ok(())
}

impl Graph {
    pub fn new(hip: &Hip, origin: Handle, work: Vec<(Handle, Work)>) -> Result<Self> {
        // A failed capture may leave its streams and events unusable, so it gets ones of its own.
        let (mut streams, mut events) = (HashMap::new(), HashMap::new());
        let mut attempt = || {
            for (stream, work) in [&(origin, Work::Sequence(Vec::new()))].into_iter().chain(&work) {
                if !streams.contains_key(stream) {
                    streams.insert(*stream, hip.create_stream()?);
                }
                if let Work::Record(event) = work
                    && !events.contains_key(event)
                {
                    events.insert(*event, hip.create_event(false, Waiting::Spin)?);
                }
            }
            capture(hip, streams[&origin], &work, &streams, &events)
        };
        let native = attempt();
        let spent = streams.values().map(|&stream| (Resource::Stream, stream));
        for (resource, handle) in spent.chain(events.values().map(|&event| (Resource::Event, event))) {
            // SAFETY: they were made above, and have run nothing.
            let _ = unsafe { hip.destroy(resource, handle) };
        }
        Ok(Self { work, native: native.map(Some).or_else(|error| give_up(error).map(|()| None))? })
    }

    /// On one stream, the order in which the work was given keeps every order that its events ask for.
    fn in_order(&self) -> impl Iterator<Item = &Work> {
        self.work.iter().map(|(_, work)| work).filter(|work| !matches!(work, Work::Record(_) | Work::Wait(_)))
    }

    /// # Safety
    /// As [`crate::Stream::replay`].
    pub unsafe fn replay(&self, hip: &Hip, stream: Handle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.native {
                Some(native) => call!(hip.runtime, hipGraphLaunch(native.executable, stream)),
                None => self.in_order().try_for_each(|work| work.issue(hip, stream)),
            }
        }
    }

    pub fn update(&mut self, position: usize, dispatch: Dispatch) -> Result<()> {
        let Some((_, Work::Launch(launch))) = self.work.get_mut(position) else {
            return Err(Error::Invalid("the graph has no such launch".to_owned()));
        };
        *launch = dispatch;
        let Some(Native { runtime, executable, launches, .. }) = &self.native else { return Ok(()) };
        // SAFETY: the node was captured from this launch.
        unsafe { launch.replace(runtime, *executable, launches[&position]) }.or_else(|error| {
            self.native = None;
            give_up(error)
        })
    }
}

fn capture(
    hip: &Hip,
    origin: Handle,
    work: &[(Handle, Work)],
    streams: &HashMap<Handle, Handle>,
    events: &HashMap<Handle, Handle>,
) -> Result<Native> {
    let runtime = hip.runtime;
    let mut native = Native { runtime, graph: 0, executable: 0, launches: HashMap::new() };
    // SAFETY: captured work does not run, and each call writes one handle.
    unsafe {
        call!(runtime, hipStreamBeginCapture(origin, hipStreamCaptureModeThreadLocal))?;
        let issued = work.iter().enumerate().try_for_each(|(position, (stream, work))| {
            let stream = streams[stream];
            match work {
                Work::Record(event) => Work::Record(events[event]).issue(hip, stream),
                Work::Wait(event) => Work::Wait(events[event]).issue(hip, stream),
                Work::Launch(_) => {
                    work.issue(hip, stream)?;
                    last_node(runtime, stream).map(|node| _ = native.launches.insert(position, node))
                }
                _ => work.issue(hip, stream),
            }
        });
        issued.and(call!(runtime, hipStreamEndCapture(origin, &mut native.graph)))?;
        call!(runtime, hipGraphInstantiateWithFlags(&mut native.executable, native.graph, 0))?;
    }
    Ok(native)
}

fn last_node(runtime: &Runtime, stream: Handle) -> Result<usize> {
    let (mut status, mut id, mut graph, mut nodes, mut count) = (0, 0, 0, ptr::null(), 0);
    // SAFETY: each pointer is to a local. The list of nodes is valid until the next call on the stream.
    unsafe {
        call!(runtime, hipStreamGetCaptureInfo_v2(stream, &mut status, &mut id, &mut graph, &mut nodes, &mut count))?;
        ensure!(count == 1 && !nodes.is_null(), "a captured launch gave {count} nodes");
        Ok(*nodes)
    }
}
