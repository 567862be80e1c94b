//! Running a session on a caller's buffers and stream.

use ketch_gpu::plan;
use ketch_gpu::runtime::{self, DeviceSlice, Place};

use super::order::Usage;
use super::{MemoryKind, Stream, View};
use crate::error::{Lift, bad_input};
use crate::program::Instance;
use crate::{DType, Extent, Port, Result, Session};

impl Session {
    /// Enqueues a run on a stream, from and to row-major tensors in the caller's buffers, and returns without waiting.
    ///
    /// Kernels use device and mapped memory where it is, which must be aligned to 16 bytes. Pinned memory is copied
    /// on the stream, with no staging. Outputs that are not named are discarded. An output may share memory with an
    /// input that the model has finished reading by the time it writes there.
    ///
    /// Only new shapes, an input that decides a shape, or a host operator make it wait. Bad data, such as an index
    /// out of range, is reported by [`Self::wait`].
    pub fn enqueue<'a, N: AsRef<str>>(
        &mut self,
        stream: &Stream,
        inputs: impl IntoIterator<Item = (N, &'a View<'a>)>,
        outputs: impl IntoIterator<Item = (N, &'a View<'a>)>,
    ) -> Result<()> {
        let inputs = self.engine.0.signature.arrange_by(inputs, |view| (view.dtype(), view.shape()))?;
        let ports = self.engine.model().outputs();
        let mut wanted = vec![None; ports.len()];
        for (name, view) in outputs {
            place_output(ports, &mut wanted, name.as_ref(), view)?;
        }
        self.enqueue_arranged(stream, &inputs, &wanted)
    }

    /// The type and shape that each output has for these inputs, to allocate buffers by. It compiles for new shapes.
    pub fn outputs_for<'a, N: AsRef<str>>(
        &mut self,
        inputs: impl IntoIterator<Item = (N, &'a View<'a>)>,
    ) -> Result<Vec<Port>> {
        let inputs = self.engine.0.signature.arrange_by(inputs, |view| (view.dtype(), view.shape()))?;
        let port = |port: &plan::Port| Port {
            name: port.name.clone(),
            dtype: Some(DType::from_ir(port.ty.dtype)),
            shape: Some(port.ty.shape.hints().into_iter().map(Extent::Fixed).collect()),
        };
        Ok(self.instance_for(&inputs)?.program().plan().outputs.iter().map(port).collect())
    }

    /// Waits for the runs that have been enqueued, and reports their failure.
    pub fn wait(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        for (_, instance) in self.instances.entries() {
            if let Instance::Gpu(gpu) = instance {
                outcome = outcome.and(gpu.wait());
            }
        }
        outcome.lift()
    }

    fn instance_for(&mut self, inputs: &[&View<'_>]) -> Result<&mut runtime::Instance> {
        let target = self.engine.target();
        if self.instances.get(|(variant, _)| variant.serves_views(inputs)).is_none() {
            let tensors = inputs.iter().map(|view| Ok(view.to_tensor()?.0)).collect::<Result<Vec<_>>>()?;
            self.instance(&tensors)?;
        }
        match &mut self.instances.entries()[0].1 {
            Instance::Gpu(gpu) => Ok(gpu),
            _ => Err(bad_input!("the target {target} cannot run on a device's buffers")),
        }
    }

    fn enqueue_arranged(&mut self, stream: &Stream, inputs: &[&View<'_>], outputs: &[Option<&View<'_>>]) -> Result<()> {
        let instance = self.instance_for(inputs)?;
        if *instance.program().device() != stream.device().0.raw {
            return Err(bad_input!("the stream belongs to another device than the engine"));
        }
        let plan = instance.program().plan();
        let views = inputs.iter().copied().map(Some).chain(outputs.iter().copied());
        let places = plan.inputs.iter().chain(&plan.outputs).zip(views).map(|(port, view)| place(port, view));
        let places = places.collect::<Result<Vec<_>>>()?;
        check_copied_apart(&plan.outputs, outputs)?;
        let reads = inputs.iter().map(|view| (view.buffer, Usage::Read));
        let uses = reads.chain(outputs.iter().flatten().map(|view| (view.buffer, Usage::Write))).collect();
        // SAFETY: each view has its port's type and lies in its buffer, which the queue keeps alive and ordered.
        stream.queue.enqueue(uses, &mut |stream| unsafe { instance.enqueue_at(stream, &places) }.lift())
    }
}

/// A model may list one name among its outputs more than once.
fn place_output<'a>(ports: &[Port], wanted: &mut [Option<&'a View<'a>>], name: &str, view: &'a View<'a>) -> Result<()> {
    match ports.iter().zip(wanted).find(|(port, slot)| port.name == name && slot.is_none()) {
        Some((_, slot)) => *slot = Some(view),
        None if ports.iter().any(|port| port.name == name) => return Err(bad_input!("output {name:?} is given twice")),
        None => {
            let names: Vec<_> = ports.iter().map(|port| &port.name).collect();
            return Err(bad_input!("the model has no output {name:?}; its outputs are {names:?}"));
        }
    }
    Ok(())
}

fn place(plan::Port { name, ty, .. }: &plan::Port, view: Option<&View<'_>>) -> Result<Place> {
    let Some(view) = view else { return Ok(Place::Unwanted) };
    if view.dtype().to_ir() != ty.dtype || view.shape() != ty.shape.hints() {
        return Err(bad_input!("the buffer for {name:?} must be {ty}, but is {view}"));
    } else if !view.is_dense() {
        return Err(bad_input!("the buffer for {name:?} is not row-major: copy it with `Stream::copy`"));
    }
    Ok(match view.buffer.kind() {
        MemoryKind::Pinned => Place::Copied(view.address),
        _ => Place::InPlace(DeviceSlice { address: view.address, bytes: view.extent.len() }),
    })
}

/// The runtime checks only the memory that kernels use.
fn check_copied_apart(ports: &[plan::Port], views: &[Option<&View<'_>>]) -> Result<()> {
    let given = ports.iter().zip(views).filter_map(|(port, view)| Some((&port.name, (*view)?)));
    let mut copied: Vec<_> = given.filter(|(_, view)| view.buffer.kind() == MemoryKind::Pinned).collect();
    copied.sort_unstable_by_key(|(_, view)| view.extent.start);
    match copied.array_windows().find(|[first, second]| second.1.extent.start < first.1.extent.end) {
        Some([first, second]) => Err(bad_input!("the buffers for {:?} and {:?} overlap", first.0, second.0)),
        None => Ok(()),
    }
}
