//! The provider in one session: it claims nodes, compiles them, and runs what it has compiled.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::api::*;
use crate::claim::claim;
use crate::log::Log;
use crate::memory::Gpus;
use crate::part::Part;
use crate::report::Report;
use crate::settings::Settings;

pub const NAME: &CStr = c"KetchExecutionProvider";

pub struct Provider {
    settings: Settings,
    gpus: Arc<Gpus>,
    /// The one on which ONNX Runtime keeps the tensors of Ketch's parts. Without one, they are on the host.
    gpu: Option<usize>,
    log: Log,
    report: Mutex<Report>,
    has_compiled: AtomicBool,
    /// Whether another provider may read what is copied to the GPU.
    is_shared: AtomicBool,
}

type Handle = Exported<OrtEp, Provider>;
type PartHandle = Exported<OrtNodeComputeInfo, (Part, Log)>;

impl Provider {
    pub fn export(settings: Settings, gpus: Arc<Gpus>, gpu: Option<usize>, log: Log) -> *mut OrtEp {
        let callbacks = OrtEp {
            version: VERSION,
            GetName: Some(name),
            GetCapability: Some(capability),
            Compile: Some(compile),
            ReleaseNodeComputeInfos: Some(release_parts),
            OnRunStart: Some(start_run),
            OnRunEnd: Some(end_run),
            ..OrtEp::default()
        };
        let (report, has_compiled, is_shared) = Default::default();
        Handle::give(callbacks, Self { settings, gpus, gpu, log, report, has_compiled, is_shared })
    }

    /// # Safety
    /// It is from [`Self::export`], and is not used again.
    pub unsafe fn release(provider: *mut OrtEp) {
        // SAFETY: the caller's promise.
        unsafe { Handle::release(provider) }
    }

    fn report(&self) -> MutexGuard<'_, Report> {
        self.report.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

unsafe extern "C" fn name(_: *const OrtEp) -> *const c_char {
    NAME.as_ptr()
}

unsafe extern "C" fn capability(
    this: *mut OrtEp,
    graph: *const OrtGraph,
    support: *mut OrtEpGraphSupportInfo,
) -> Status {
    // SAFETY: ONNX Runtime passes back what it was given, and a graph.
    let (provider, graph) = unsafe { (Handle::get(this), &*graph) };
    // The engine has its own copy of the weights, so ONNX Runtime can free them.
    let options = OrtNodeFusionOptions { ort_version_supported: VERSION, drop_constant_initializers: true };
    answer(|| {
        let claim = claim(graph, NAME, provider.has_compiled.load(Ordering::Relaxed))?;
        provider.is_shared.fetch_or(claim.is_shared, Ordering::Relaxed);
        provider.report().note(graph.outputs()?.into_iter().map(OrtValueInfo::name).collect::<Result<_>>()?, &claim);
        let fuse = runtime().ep.EpGraphSupportInfo_AddNodesToFuse();
        // SAFETY: the nodes are the graph's, and a reference is a pointer.
        claim
            .parts
            .iter()
            .try_for_each(|nodes| unsafe { check(fuse(support, nodes.as_ptr().cast(), nodes.len(), &options)) })
    })
}

unsafe extern "C" fn compile(
    this: *mut OrtEp,
    graphs: *mut *const OrtGraph,
    fused: *mut *const OrtNode,
    count: usize,
    parts: *mut *mut OrtNodeComputeInfo,
    _contexts: *mut *mut OrtNode,
) -> Status {
    // SAFETY: ONNX Runtime passes back what it was given.
    let provider @ Provider { settings, gpus, gpu, log, .. } = unsafe { Handle::get(this) };
    let compile_one = |at: usize| {
        // SAFETY: each array has `count` entries.
        let (graph, node) = unsafe { (&**graphs.add(at), &**fused.add(at)) };
        let part = log.during(|| Part::new(graph, node, settings, gpus, *gpu))?;
        let callbacks = OrtNodeComputeInfo {
            version: VERSION,
            CreateState: Some(create_state),
            Compute: Some(compute),
            ReleaseState: Some(release_state),
            ..OrtNodeComputeInfo::default()
        };
        // SAFETY: as above. ONNX Runtime releases those that are made before a failure too.
        unsafe { parts.add(at).write(PartHandle::give(callbacks, (part, log.clone()))) };
        Ok(())
    };
    answer(|| {
        provider.has_compiled.store(true, Ordering::Relaxed);
        log.during(|| provider.report().say_latest());
        (0..count).try_for_each(compile_one)
    })
}

unsafe extern "C" fn start_run(this: *mut OrtEp, _: *const OrtRunOptions) -> Status {
    // SAFETY: ONNX Runtime passes back what it was given.
    let provider = unsafe { Handle::get(this) };
    provider.log.during(|| provider.report().say_all());
    if !provider.is_shared.load(Ordering::Relaxed) {
        provider.gpus.arrivals.begin_run();
    }
    Status::default()
}

unsafe extern "C" fn end_run(this: *mut OrtEp, _: *const OrtRunOptions, _synchronizes: bool) -> Status {
    // SAFETY: ONNX Runtime passes back what it was given.
    unsafe { Handle::get(this) }.gpus.arrivals.end_run();
    Status::default()
}

unsafe extern "C" fn release_parts(_: *mut OrtEp, parts: *mut *mut OrtNodeComputeInfo, count: usize) {
    // SAFETY: ONNX Runtime passes back what it was given, once.
    unsafe { array(parts, count).iter().for_each(|&part| PartHandle::release(part)) }
}

/// A part has all its state already.
unsafe extern "C" fn create_state(
    _: *mut OrtNodeComputeInfo,
    _: *mut OrtNodeComputeContext,
    state: *mut *mut c_void,
) -> Status {
    // SAFETY: it is for this.
    unsafe { state.write(ptr::null_mut()) };
    Status::default()
}

unsafe extern "C" fn release_state(_: *mut OrtNodeComputeInfo, _: *mut c_void) {}

unsafe extern "C" fn compute(this: *mut OrtNodeComputeInfo, _: *mut c_void, context: *mut OrtKernelContext) -> Status {
    // SAFETY: ONNX Runtime passes back what it was given, and a run.
    let ((part, log), context) = unsafe { (PartHandle::get(this), &*context) };
    answer(|| log.during(|| part.run(context)))
}
