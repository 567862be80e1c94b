//! Launches and graphs, as CUDA's driver takes them. The context is current in each of these.

use std::ffi::{c_int, c_void};
use std::ptr;

use super::driver::*;
use super::{Cuda, vendor};
use crate::backend::Backend;
use crate::error::ensure;
use crate::graph::{GraphDriver, Predecessor, user_object};
use crate::handle::Handle;
use crate::owned_command::{Dispatch, OwnedCommand};
use crate::{Error, Owner, Result};

/// What the driver says of a stream that is being captured.
pub struct CaptureInfo {
    pub id: u64,
    graph: usize,
    /// What the stream's next work would follow.
    last_nodes: Vec<usize>,
}

/// A `CUaccessPolicyWindow`, in words.
fn streaming_window(start: usize, bytes: usize) -> LaunchAttribute {
    let [[start_low, start_high], [bytes_low, bytes_high]] =
        [start, bytes].map(|wide| [wide as u32, (wide >> 32) as u32]);
    let (hit_ratio, policy) = (1f32.to_bits(), ACCESS_PROPERTY_STREAMING);
    let words = [start_low, start_high, bytes_low, bytes_high, hit_ratio, policy, policy];
    LaunchAttribute::new(LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW, &words)
}

fn with_node_params<T>(dispatch: &Dispatch, then: impl FnOnce(&KernelNodeParams) -> T) -> T {
    let parameter: *const c_void = dispatch.parameter().cast();
    then(&KernelNodeParams {
        function: dispatch.function,
        grid: dispatch.grid,
        block: [dispatch.threads, 1, 1],
        shared_bytes: dispatch.shared_bytes,
        parameters: &parameter,
        extra: ptr::null(),
        kernel: 0,
        context: 0,
    })
}

/// The driver wants null for an empty list.
fn start_of<T>(list: &[T]) -> *const T {
    if list.is_empty() { ptr::null() } else { list.as_ptr() }
}

impl Cuda {
    /// Those that a launch and a graph's node have alike.
    fn attributes(&self, dispatch: &Dispatch) -> impl Iterator<Item = LaunchAttribute> {
        let cluster = LaunchAttribute::new(LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &[1, 1, dispatch.cluster]);
        let streamed = dispatch.streamed.filter(|_| self.largest_window > 0);
        let window = streamed.map(|span| streaming_window(span.address, span.run_bytes.min(self.largest_window)));
        (dispatch.cluster > 1).then_some(cluster).into_iter().chain(window)
    }

    /// # Safety
    /// As [`crate::Stream::launch`].
    unsafe fn launch(&self, stream: Handle, dispatch: &Dispatch) -> Result<()> {
        // Without edge data, a capture could not hold a launch with PDL.
        let uses_pdl = dispatch.pdl && self.edges.is_some();
        let pdl = uses_pdl.then(|| LaunchAttribute::new(LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, &[1]));
        let attributes: Vec<_> = self.attributes(dispatch).chain(pdl).collect();
        let config = LaunchConfig {
            grid: dispatch.grid,
            block: [dispatch.threads, 1, 1],
            shared_bytes: dispatch.shared_bytes,
            stream,
            attributes: start_of(&attributes),
            attribute_count: attributes.len() as _,
        };
        let parameter: *const c_void = dispatch.parameter().cast();
        // SAFETY: the driver copies the configuration and the one parameter before it returns.
        let status = unsafe { (self.driver.cuLaunchKernelEx)(&config, dispatch.function, &parameter, ptr::null()) };
        self.driver.check(&dispatch.entry, status)
    }

    /// A PDL kernel follows other kernels by programmatic edges, where the driver has those.
    fn add_kernel_node(&self, graph: usize, dispatch: &Dispatch, after: &[Predecessor]) -> Result<usize> {
        let (driver, edges, mut node) = (self.driver, self.edges.filter(|_| dispatch.pdl), 0);
        let (overlapped, finished): (Vec<&Predecessor>, _) =
            after.iter().partition(|before| before.is_kernel && edges.is_some());
        let finished: Vec<_> = finished.iter().map(|before| before.node).collect();
        // SAFETY: the nodes are this graph's, each list has the length given, and the driver copies all that it reads.
        unsafe {
            with_node_params(dispatch, |params| {
                call!(driver, cuGraphAddKernelNode_v2(&mut node, graph, start_of(&finished), finished.len(), params))
            })?;
            for attribute in self.attributes(dispatch) {
                call!(driver, cuGraphKernelNodeSetAttribute(node, attribute.id, &attribute.value))?;
            }
            for (before, edges) in overlapped.iter().filter_map(|before| Some((before, edges?))) {
                let status = (edges.cuGraphAddDependencies_v2)(graph, &before.node, &node, &PROGRAMMATIC_EDGE, 1);
                driver.check("cuGraphAddDependencies", status)?;
            }
        }
        Ok(node)
    }

    pub(super) fn capture_info(&self, stream: Handle) -> Result<CaptureInfo> {
        let (mut status, mut id, mut graph, mut count): (c_int, _, _, _) = (0, 0, 0, 0);
        let (mut nodes, mut data) = (ptr::null(), ptr::null());
        // SAFETY: each pointer is to a local. The list of nodes is valid until the next call on the stream.
        unsafe {
            // The older call fails if it would have to leave edge data out.
            let outcome = match self.edges {
                Some(edges) => (edges.cuStreamGetCaptureInfo_v3)(
                    stream,
                    &mut status,
                    &mut id,
                    &mut graph,
                    &mut nodes,
                    &mut data,
                    &mut count,
                ),
                None => {
                    let older = self.driver.cuStreamGetCaptureInfo_v2;
                    older(stream, &mut status, &mut id, &mut graph, &mut nodes, &mut count)
                }
            };
            self.driver.check("cuStreamGetCaptureInfo", outcome)?;
            if status != STREAM_CAPTURE_STATUS_ACTIVE {
                return Err(Error::Driver("the stream's capture was spoilt by an earlier call".to_owned()));
            }
            Ok(CaptureInfo { id, graph, last_nodes: (0..count).map(|index| *nodes.add(index)).collect() })
        }
    }

    pub(super) fn give_to_capture(&self, stream: Handle, owner: Owner) -> Result<()> {
        let (driver, graph, mut object) = (self.driver, self.capture_info(stream)?.graph, 0);
        let (address, release) = user_object(owner);
        // SAFETY: the object's one reference moves to the graph, and whatever is made from that takes its own.
        unsafe {
            call!(driver, cuUserObjectCreate(&mut object, address, release, 1, USER_OBJECT_NO_DESTRUCTOR_SYNC))
                .inspect_err(|_| release(address))?;
            call!(driver, cuGraphRetainUserObject(graph, object, 1, GRAPH_USER_OBJECT_MOVE))
                .inspect_err(|_| _ = (driver.cuUserObjectRelease)(object, 1))
        }
    }
}

impl GraphDriver for Cuda {
    const MOST_UPDATES: Option<usize> = None;
    const MAY_LACK_GRAPHS: bool = false;

    unsafe fn issue(&self, stream: Handle, work: &OwnedCommand) -> Result<()> {
        let driver = self.driver;
        // SAFETY: the handles are live, and the caller vouches for the memory.
        unsafe {
            match *work {
                OwnedCommand::Copy { to, from, bytes } => {
                    let _relaxed = self.relax()?;
                    call!(driver, cuMemcpyAsync(to, from, bytes, stream))
                }
                OwnedCommand::Fill { to, byte, bytes } => call!(driver, cuMemsetD8Async(to, byte, bytes, stream)),
                OwnedCommand::Launch(ref dispatch) => self.launch(stream, dispatch),
                OwnedCommand::Call(ref call) => {
                    let _relaxed = self.relax()?;
                    self.libraries.call(stream, &call.borrowed())
                }
                OwnedCommand::Record(event) => call!(driver, cuEventRecord(event, stream)),
                OwnedCommand::Wait(event) => call!(driver, cuStreamWaitEvent(stream, event, 0)),
                OwnedCommand::Sequence(ref all) => all.iter().try_for_each(|work| self.issue(stream, work)),
            }
        }
    }

    fn create_graph(&self) -> Result<usize> {
        let mut graph = 0;
        // SAFETY: the call writes one handle.
        unsafe { call!(self.driver, cuGraphCreate(&mut graph, 0)) }.map(|()| graph)
    }

    fn add_node(&self, graph: usize, work: &OwnedCommand, after: &[Predecessor]) -> Result<usize> {
        let nodes: Vec<_> = after.iter().map(|before| before.node).collect();
        let (driver, first, count, mut node) = (self.driver, start_of(&nodes), nodes.len(), 0);
        // SAFETY: the nodes are this graph's, and each call copies its parameters and writes one handle.
        unsafe {
            match *work {
                OwnedCommand::Launch(ref dispatch) => return self.add_kernel_node(graph, dispatch, after),
                OwnedCommand::Copy { to, from, bytes } => {
                    let copy = Memcpy3d { from: CopySide::at(from), to: CopySide::at(to), extent: [bytes, 1, 1] };
                    call!(driver, cuGraphAddMemcpyNode(&mut node, graph, first, count, &copy, self.context))
                }
                OwnedCommand::Fill { to, byte, bytes } => {
                    let value = byte.into();
                    let fill = MemsetNodeParams { to, pitch: 0, value, element_bytes: 1, width: bytes, height: 1 };
                    call!(driver, cuGraphAddMemsetNode(&mut node, graph, first, count, &fill, self.context))
                }
                _ => Err(Error::Invalid(format!("{} has no node for such work", self.facts().name))),
            }
        }
        .map(|()| node)
    }

    fn capture_stream(&self, origin: Handle, work: &mut dyn FnMut() -> Result<()>) -> Result<usize> {
        let (driver, mut graph) = (self.driver, 0);
        // SAFETY: the stream is live, and the graph is destroyed only if it is not returned.
        vendor::in_turn(|| unsafe {
            call!(driver, cuStreamBeginCapture_v2(origin, STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
            let (issued, ended) = (work(), call!(driver, cuStreamEndCapture(origin, &mut graph)));
            if issued.is_err() && ended.is_ok() {
                (driver.cuGraphDestroy)(graph);
            }
            issued.and(ended).map(|()| graph)
        })
    }

    fn captured_node(&self, stream: Handle) -> Result<usize> {
        let nodes = self.capture_info(stream)?.last_nodes;
        ensure!(nodes.len() == 1, "a captured launch gave {} nodes", nodes.len());
        Ok(nodes[0])
    }

    fn instantiate(&self, graph: usize) -> Result<usize> {
        let mut executable = 0;
        // SAFETY: the call writes one handle.
        unsafe { call!(self.driver, cuGraphInstantiateWithFlags(&mut executable, graph, 0)) }.map(|()| executable)
    }

    fn update_node(&self, executable: usize, node: usize, dispatch: &Dispatch) -> Result<()> {
        // SAFETY: the node is of the graph that was kept for this, and the driver copies the parameters.
        with_node_params(dispatch, |params| unsafe {
            call!(self.driver, cuGraphExecKernelNodeSetParams_v2(executable, node, params))
        })
    }

    unsafe fn launch_graph(&self, executable: usize, stream: Handle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.driver, cuGraphLaunch(executable, stream)) }
    }

    unsafe fn destroy_graph(&self, graph: usize, executable: Option<usize>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let destroyed = executable.map_or(Ok(()), |executable| call!(self.driver, cuGraphExecDestroy(executable)));
            destroyed.and(call!(self.driver, cuGraphDestroy(graph)))
        }
    }
}
