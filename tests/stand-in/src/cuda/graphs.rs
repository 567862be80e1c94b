//! CUDA's modules, launches, captures and graphs.

use std::ffi::c_char;
use std::{ptr, slice};

use crate::Outcome;
use crate::capture::THREAD_MODE;
use crate::graphs::{Enqueued, Executable, Graph, UserObject, list};
use crate::kernels::{Dispatch, Module};
use crate::state::{CURRENT, State};

/// A real one is 128 MiB.
pub const LARGEST_WINDOW: u32 = 4096;
const ACCESS_POLICY_WINDOW: u32 = 1;
const CLUSTER_DIMENSION: u32 = 4;
const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;

/// `CUlaunchConfig`. An attribute is its tag, padding and its value.
#[repr(C)]
pub struct Config {
    sizes: [[u32; 3]; 2],
    shared_bytes: u32,
    stream: usize,
    attributes: *const [u32; 18],
    attribute_count: u32,
}

/// The start of `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
pub struct Parameters {
    function: usize,
    sizes: [[u32; 3]; 2],
    shared_bytes: u32,
    each_argument: *const *const u64,
}

/// `CUDA_MEMSET_NODE_PARAMS`.
#[repr(C)]
pub struct Fill {
    to: usize,
    pitch: usize,
    value: u32,
    element_bytes: u32,
    width: usize,
    height: usize,
}

/// # Safety
/// The kernel's one argument lies where the list says.
unsafe fn dispatch(state: &State, parameters: &Parameters) -> Outcome<Dispatch> {
    let Parameters { function, sizes, shared_bytes, each_argument } = *parameters;
    // SAFETY: the caller's promise.
    let arguments = unsafe { slice::from_raw_parts(*each_argument, state.get::<Module>(function - 1)?.argument_words) };
    Dispatch::new(state, function, sizes, shared_bytes, arguments)
}

/// `CUaccessPolicyWindow` is an address, a size, the share of hits, and the policies for hits and for misses.
fn window(state: &mut State, words: &[u32; 16]) -> Outcome {
    let is_streaming = words[3..7] == [0, 1f32.to_bits(), 1, 1];
    require!(is_streaming && (1..=LARGEST_WINDOW).contains(&words[2]), "a window of {words:x?}");
    state.count("streaming windows", 1);
    Ok(())
}

fn cluster(sizes: &[u32]) -> Outcome<usize> {
    require!(sizes[..2] == [1, 1], "a cluster of {:?}", &sizes[..3]);
    Ok(sizes[2] as usize)
}

exports! {
    state;
    fn cuModuleLoadData(module: *mut usize, image: *const u8) { *module = state.load_module(image)? }
    fn cuModuleUnload(module: usize) { state.remove::<Module>(module)? }
    fn cuModuleGetFunction(function: *mut usize, module: usize, name: *const c_char) {
        *function = state.function_of(module, name)?
    }
    fn cuFuncGetModule(module: *mut usize, function: usize) { *module = function - 1 }
    fn cuFuncSetAttribute(function: usize, attribute: i32, value: i32) { state.get::<Module>(function - 1)? }
    fn cuLaunchKernelEx(config: &Config, function: usize, each_argument: *const *const u64, extra: usize) {
        let Config { sizes, shared_bytes, stream, attributes, attribute_count } = *config;
        let mut launch = dispatch(state, &Parameters { function, sizes, shared_bytes, each_argument })?;
        let mut uses_pdl = false;
        for [tag, _, value @ ..] in (0..attribute_count as usize).map(|index| *attributes.add(index)) {
            match tag {
                ACCESS_POLICY_WINDOW => window(state, &value)?,
                CLUSTER_DIMENSION => launch.cluster = cluster(&value)?,
                PROGRAMMATIC_STREAM_SERIALIZATION => uses_pdl = value[0] != 0,
                _ => require!(false, "attribute {tag}"),
            }
        }
        state.enqueue_kernel(stream, Enqueued::Launch(launch), uses_pdl)?
    }

    fn cuThreadExchangeStreamCaptureMode(mode: *mut i32) { *mode = THREAD_MODE.replace(*mode) }
    fn cuStreamBeginCapture_v2(stream: usize, mode: i32) { state.begin_capture(stream, mode)? }
    fn cuStreamIsCapturing(stream: usize, status: *mut i32) { *status = state.capture_status(stream) }
    fn cuStreamGetCaptureInfo_v2(
        stream: usize, status: *mut i32, id: *mut u64, graph: *mut usize, nodes: *mut *const usize, count: *mut usize,
    ) {
        state.describe_capture(stream, (status, id, graph, nodes, count))
    }
    fn cuStreamGetCaptureInfo_v3(
        stream: usize, status: *mut i32, id: *mut u64, graph: *mut usize, nodes: *mut *const usize,
        edges: *mut *const u8, count: *mut usize,
    ) {
        *edges = ptr::null();
        state.describe_capture(stream, (status, id, graph, nodes, count))
    }
    fn cuStreamEndCapture(stream: usize, graph: *mut usize) { *graph = state.end_capture(stream)? }

    fn cuGraphCreate(graph: *mut usize, flags: u32) { *graph = state.add(Graph::default()) }
    fn cuGraphAddKernelNode_v2(node: *mut usize, graph: usize, after: *const usize, count: usize, launch: &Parameters) {
        *node = state.add_node(graph, Enqueued::Launch(dispatch(state, launch)?), list(after, count)?)?
    }
    fn cuGraphKernelNodeSetAttribute(node: usize, attribute: u32, value: &[u32; 16]) {
        match attribute {
            ACCESS_POLICY_WINDOW => window(state, value)?,
            CLUSTER_DIMENSION => state.kernel_node(node)?.cluster = cluster(value)?,
            _ => require!(false, "attribute {attribute}"),
        }
    }
    fn cuGraphAddDependencies_v2(graph: usize, from: &usize, to: &usize, data: &[u8; 8], count: usize) {
        require!((count, data) == (1, &[1, 0, 1, 0, 0, 0, 0, 0]), "{count} edges with {data:?}");
        state.add_programmatic_edge(graph, *from, *to)?
    }
    // `CUDA_MEMCPY3D` is eleven words for each side, and then the extent.
    fn cuGraphAddMemcpyNode(
        node: *mut usize, graph: usize, after: *const usize, count: usize, copy: &[usize; 25], context: usize,
    ) {
        let is_unified = [copy[4], copy[15]].map(|word| word as u32) == [4, 4];
        require!(is_unified && copy[23..] == [1, 1] && context == CURRENT.get(), "a copy of {copy:x?} in {context}");
        *node = state.add_node(graph, Enqueued::Copy { to: copy[17], from: copy[6], bytes: copy[22] }, list(after, count)?)?
    }
    fn cuGraphAddMemsetNode(
        node: *mut usize, graph: usize, after: *const usize, count: usize, fill: &Fill, context: usize,
    ) {
        require!((fill.element_bytes, fill.height, context) == (1, 1, CURRENT.get()), "not one row of bytes");
        let work = Enqueued::Fill { to: fill.to, byte: fill.value as u8, bytes: fill.width };
        *node = state.add_node(graph, work, list(after, count)?)?
    }
    fn cuGraphInstantiateWithFlags(executable: *mut usize, graph: usize, flags: u64) {
        *executable = state.instantiate(graph, flags)?
    }
    fn cuGraphExecKernelNodeSetParams_v2(executable: usize, node: usize, launch: &Parameters) {
        state.update_node(executable, node, dispatch(state, launch)?)?
    }
    fn cuGraphLaunch(executable: usize, stream: usize) { state.launch_graph(executable, stream)? }
    fn cuGraphExecDestroy(executable: usize) { state.remove::<Executable>(executable)? }
    fn cuGraphDestroy(graph: usize) { state.remove::<Graph>(graph)? }

    fn cuUserObjectCreate(
        object: *mut usize, address: usize, release: unsafe extern "C" fn(usize), count: u32, flags: u32,
    ) {
        require!((count, flags) == (1, 1), "{count} references with flags of {flags}");
        *object = state.add(UserObject(address, release))
    }
    fn cuUserObjectRelease(object: usize, count: u32) { state.remove::<UserObject>(object)? }
    fn cuGraphRetainUserObject(graph: usize, object: usize, count: u32, flags: u32) {
        require!((count, flags) == (1, 1), "{count} references with flags of {flags}");
        state.give_user_object(graph, object)?
    }
}
