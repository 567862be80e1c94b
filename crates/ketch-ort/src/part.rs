//! A group of nodes that Ketch runs as one model.

use std::collections::hash_map::{Entry, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use bytes::Bytes;
use ketch::memory::{Buffer, Device, MemoryKind, Stream};
use ketch::{Engine, ErrorKind, Session, Target, Tensor};

use crate::api::{Error, OrtGraph, OrtKernelContext, OrtNode, Result};
use crate::fallback::Fallback;
use crate::memory::{self, Gpus};
use crate::outline::Outline;
use crate::settings::Settings;

pub struct Part {
    outline: Outline,
    gpus: Arc<Gpus>,
    /// `None` if Ketch refused the part before any run.
    compiled: Option<Compiled>,
    /// Once this is set, it takes every run.
    fallback: OnceLock<Fallback>,
}

struct Compiled {
    engine: Engine,
    /// The engine's GPU, if ONNX Runtime keeps the part's tensors there. Otherwise they pass through the host.
    shared_gpu: Option<Device>,
    timeout: Option<Duration>,
    /// There is one for each thread that has run at once.
    idle: Mutex<Vec<Worker>>,
}

struct Worker {
    session: Session,
    /// For a GPU that ONNX Runtime shares.
    lane: Option<Lane>,
}

struct Lane {
    stream: Stream,
    /// The inputs that arrive on the host, by position.
    uploads: HashMap<usize, Buffer>,
}

fn upload(device: &Device, bytes: &[u8], place: Entry<'_, usize, Buffer>) -> ketch::Result<()> {
    let buffer = match place {
        Entry::Occupied(kept) if kept.get().len() >= bytes.len() => kept,
        place => place.insert_entry(device.allocate(MemoryKind::Device, bytes.len().next_power_of_two())?),
    };
    device.write_all(&[(buffer.get(), bytes)])
}

/// Whether ONNX Runtime may be able to do what Ketch could not.
fn is_refusal(error: &ketch::Error) -> bool {
    matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::InvalidModel | ErrorKind::Internal)
}

fn report_refusal(why: &ketch::Error) {
    tracing::warn!("ONNX Runtime runs a part of this model on the CPU, since Ketch cannot: {why}");
}

impl Part {
    /// `gpu` is the number of the one on which ONNX Runtime keeps the session's tensors.
    pub fn new(
        graph: &OrtGraph,
        fused: &OrtNode,
        settings: &Settings,
        gpus: &Arc<Gpus>,
        gpu: Option<usize>,
    ) -> Result<Self> {
        // SAFETY: the weights are copied, and dropped in this call.
        let (outline, weights) = unsafe { Outline::new(graph, fused) }?;
        let mut part = Self { outline, gpus: gpus.clone(), compiled: None, fallback: OnceLock::new() };
        if part.outline.outputs.is_empty() {
            return Ok(part);
        }
        match compile(&part.outline, &weights, settings) {
            Ok(engine) => {
                if engine.target() == Target::Cpu && !settings.names_target {
                    tracing::warn!("no GPU can be used, so Ketch runs on the CPU: `ketch devices` says why");
                }
                let holder = gpu.map(|number| gpus.device(number)).transpose()?;
                let shared_gpu = engine.device().ok().filter(|own| Some(own) == holder);
                let compiled = Compiled { engine, shared_gpu, timeout: settings.timeout, idle: Mutex::default() };
                let first = compiled.worker()?;
                compiled.idle().push(first);
                part.compiled = Some(compiled);
            }
            Err(why) if is_refusal(&why) => {
                part.fallback = Fallback::new(&part.outline, &weights).map_err(|_| why.clone())?.into();
                report_refusal(&why);
            }
            Err(why) => return Err(why.into()),
        }
        Ok(part)
    }

    pub fn run(&self, context: &OrtKernelContext) -> Result<()> {
        let compiled = match (self.fallback.get(), &self.compiled) {
            (Some(fallback), _) => return self.store(context, &fallback.run(&self.load(context)?)?),
            (None, Some(compiled)) => compiled,
            // Nothing reads what it makes.
            (None, None) => return Ok(()),
        };
        let mut worker = compiled.worker()?;
        let outcome = match &mut worker.lane {
            Some(lane) => self.run_in_place(context, &mut worker.session, lane),
            None => self.run_through_host(context, &mut worker.session),
        };
        compiled.idle().push(worker);
        match outcome? {
            Err(why) if is_refusal(&why) => self.fall_back(context, &compiled.engine, why),
            outcome => Ok(outcome?),
        }
    }

    /// The inner error is the engine's.
    fn run_through_host(&self, context: &OrtKernelContext, session: &mut Session) -> Result<ketch::Result<()>> {
        match session.run(self.outline.inputs.iter().zip(self.load(context)?)) {
            Ok(outputs) => self.store(context, &outputs.into_tensors()).map(Ok),
            Err(why) => Ok(Err(why)),
        }
    }

    /// As [`Self::run_through_host`], on ONNX Runtime's own buffers.
    fn run_in_place(
        &self,
        context: &OrtKernelContext,
        session: &mut Session,
        lane: &mut Lane,
    ) -> Result<ketch::Result<()>> {
        let Lane { stream, uploads } = lane;
        // SAFETY: a run's values outlive this call, which waits for its work, and nothing else uses them meanwhile.
        let borrow = |value| unsafe { memory::borrow(stream.device(), value) };
        let values = (0..self.outline.inputs.len()).map(|at| context.input(at)).collect::<Result<Vec<_>>>()?;
        let mut borrowed = Vec::with_capacity(values.len());
        for (at, value) in values.iter().enumerate() {
            // What one of ONNX Runtime's own nodes has made may still be on the host.
            let is_on_host = self.gpus.holder(value)?.is_none();
            if is_on_host {
                // SAFETY: as above.
                upload(stream.device(), unsafe { value.span()?.lend() }.as_ref(), uploads.entry(at))?;
            }
            // SAFETY: as above.
            borrowed.push((!is_on_host).then(|| unsafe { self.gpus.source(stream.device(), value) }).transpose()?);
        }
        let views = values.iter().zip(&borrowed).enumerate().map(|(at, (value, buffer))| {
            let (dtype, shape) = value.dtype_and_shape()?;
            Ok(buffer.as_deref().unwrap_or_else(|| &uploads[&at]).view(dtype, &shape)?)
        });
        let (views, mut failure) = (views.collect::<Result<Vec<_>>>()?, None);
        let outcome = session.run_with(stream, self.outline.inputs.iter().zip(&views), |position, dtype, shape| {
            context.output(position, dtype, shape).and_then(borrow).map_err(|why| failure = Some(why)).ok()
        });
        failure.map_or(Ok(outcome.map(drop)), Err)
    }

    /// If ONNX Runtime fails too, the inputs are at fault, and Ketch keeps the part.
    fn fall_back(&self, context: &OrtKernelContext, engine: &Engine, why: ketch::Error) -> Result<()> {
        let attempt = || {
            let weight = |name: &String| engine.model().weight_bytes(name).map(Bytes::from);
            let weights: Option<Vec<_>> = self.outline.weights.iter().map(weight).collect();
            let fallback =
                Fallback::new(&self.outline, &weights.ok_or_else(|| Error::failure("a weight is missing"))?)?;
            fallback.run(&self.load(context)?).map(|outputs| (fallback, outputs))
        };
        let (fallback, outputs) = attempt().map_err(|_| why.clone())?;
        if self.fallback.set(fallback).is_ok() {
            report_refusal(&why);
        }
        self.store(context, &outputs)
    }

    fn load(&self, context: &OrtKernelContext) -> Result<Vec<Tensor>> {
        // SAFETY: the inputs outlive the run, and Ketch copies whatever it keeps of them.
        (0..self.outline.inputs.len()).map(|at| unsafe { self.gpus.load(context.input(at)?) }).collect()
    }

    fn store(&self, context: &OrtKernelContext, outputs: &[Tensor]) -> Result<()> {
        let store = |(at, tensor): (_, &Tensor)| {
            self.gpus.store(context.output(at, tensor.dtype(), tensor.shape())?, tensor.bytes())
        };
        outputs.iter().enumerate().try_for_each(store)
    }
}

fn compile(outline: &Outline, weights: &[Bytes], settings: &Settings) -> ketch::Result<Engine> {
    let model = outline.model(weights)?;
    match model.compile(&settings.ahead(&outline.inputs, &outline.inferred)) {
        // ONNX Runtime infers from what the file declares, which may be wrong. The first run will show.
        Err(why) if why.kind() == ErrorKind::InvalidModel => model.compile(settings.options()),
        outcome => outcome,
    }
}

impl Compiled {
    fn idle(&self) -> MutexGuard<'_, Vec<Worker>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// One that is ready for a run that starts now.
    fn worker(&self) -> ketch::Result<Worker> {
        let idle = self.idle().pop();
        let mut worker = match idle {
            Some(worker) => worker,
            None => {
                let stream = self.shared_gpu.as_ref().map(Device::stream).transpose()?;
                Worker {
                    session: self.engine.session()?,
                    lane: stream.map(|stream| Lane { stream, uploads: HashMap::new() }),
                }
            }
        };
        if let Some(deadline) = self.timeout.and_then(|timeout| Instant::now().checked_add(timeout)) {
            worker.session.stop_when(move || Instant::now() > deadline);
        }
        Ok(worker)
    }
}
