//! Running a session on a caller's buffers and stream.

use std::cell::OnceCell;

use ketch_gpu::runtime::{self, DeviceSlice, Place};
use ketch_ir::{Shape, Sizes, TensorType};
use ketch_onnx::{Held, Site};

use super::order::Usage;
use super::{Buffer, MemoryKind, Stream, View};
use crate::backend::Backend;
use crate::error::{Lift, bad_input};
use crate::program::Program;
use crate::runner::{DeviceMachine, Resident, Runner};
use crate::segments::{Entry, lend};
use crate::{DType, Extent, Port, Result, Session};

impl Session {
    /// Enqueues a run on a stream, from and to row-major tensors in the caller's buffers, and returns without waiting.
    ///
    /// Kernels use device and mapped memory where it is, which must be aligned to 16 bytes. Pinned memory is copied
    /// on the stream, with no staging. Outputs that are not named are discarded. An output may share memory with an
    /// input that the model has finished reading by the time it writes there.
    ///
    /// It waits only to compile or to grow its memory, for a host operator, and where data decides a shape or a branch.
    /// A model of the last kind, or one with random operators, has finished on return. Bad data, such as an index out
    /// of range, is otherwise reported by [`Self::wait`].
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
        if stream.device().0.raw != *self.gpu()? {
            return Err(bad_input!("the stream belongs to another device than the engine"));
        }
        self.on_views(&inputs, &|runner, whole| match whole {
            Some((program, sizes)) => enqueue_whole(runner, program, sizes, stream, &inputs, &wanted),
            None => drive(runner, stream, &inputs, &wanted).map(drop),
        })
    }

    /// The type and shape that each output has for these inputs, to allocate buffers by. It compiles for new shapes,
    /// and runs the model if data decides a shape or a branch.
    pub fn outputs_for<'a, N: AsRef<str>>(
        &mut self,
        inputs: impl IntoIterator<Item = (N, &'a View<'a>)>,
    ) -> Result<Vec<Port>> {
        let inputs = self.engine.0.signature.arrange_by(inputs, |view| (view.dtype(), view.shape()))?;
        let engine = self.engine.clone();
        self.gpu()?;
        let types = self.on_views(&inputs, &|runner, whole| match whole {
            Some((program, sizes)) => Ok(program.plan().outputs.iter().map(|port| sizes.fix(&port.ty)).collect()),
            None => drive(runner, &engine.device()?.stream()?, &inputs, &[]),
        })?;
        let port = |(port, ty): (&Port, TensorType)| Port {
            name: port.name.clone(),
            dtype: Some(DType::from_ir(ty.dtype)),
            shape: Some(ty.shape.hints().into_iter().map(Extent::Fixed).collect()),
        };
        Ok(engine.model().outputs().iter().zip(types).map(port).collect())
    }

    /// Waits for the runs that have been enqueued, and reports their failure.
    pub fn wait(&mut self) -> Result<()> {
        self.runner.wait()
    }

    fn gpu(&self) -> Result<&ketch_device::Device> {
        match &self.runner.variants.backend {
            Backend::Gpu(gpu) => Ok(&gpu.device),
            other => Err(bad_input!("the target {} cannot run on a device's buffers", other.target())),
        }
    }

    /// Gives `work` the program for these inputs, if it is the whole model. Only inputs that decide are read back.
    fn on_views<T>(&mut self, inputs: &[&View<'_>], work: &dyn Fn(&mut Runner, Whole<'_>) -> Result<T>) -> Result<T> {
        let (model, copies) = (self.engine.model().clone(), vec![OnceCell::new(); inputs.len()]);
        let read = |position: usize| lend(copies[position].get_or_init(|| Ok(inputs[position].to_tensor()?.0)).clone());
        let entry = Entry { model: &model, types: inputs.iter().map(|view| type_of(view)).collect(), read: &read };
        self.attempt(&entry, &|runner| {
            let (variant, sizes) = runner.variants.find(&Site::default(), &entry)?;
            match &variant.0.program {
                Some(Program::Gpu(program)) if variant.0.segment.is_whole() => work(runner, Some((program, &sizes))),
                _ => work(runner, None),
            }
        })
    }
}

type Whole<'a> = Option<(&'a runtime::Program, &'a Sizes)>;

fn type_of(view: &View<'_>) -> TensorType {
    TensorType::new(view.dtype().to_ir(), Shape::of(view.shape()))
}

fn uses<'a>(inputs: &[&View<'a>], outputs: &[Option<&View<'a>>]) -> Vec<(&'a Buffer, Usage)> {
    let reads = inputs.iter().map(|view| (view.buffer, Usage::Read));
    reads.chain(outputs.iter().flatten().map(|view| (view.buffer, Usage::Write))).collect()
}

fn enqueue_whole(
    runner: &mut Runner,
    program: &runtime::Program,
    sizes: &Sizes,
    stream: &Stream,
    inputs: &[&View<'_>],
    outputs: &[Option<&View<'_>>],
) -> Result<()> {
    let (plan, views) = (program.plan(), inputs.iter().copied().map(Some).chain(outputs.iter().copied()));
    let ports = plan.inputs.iter().chain(&plan.outputs);
    let places = ports.zip(views).map(|(port, view)| place(&port.name, &sizes.fix(&port.ty), view));
    let places = places.collect::<Result<Vec<_>>>()?;
    // The runtime checks only the memory that kernels use.
    check_apart(runner.variants.model.outputs(), outputs, |view| view.buffer.kind() == MemoryKind::Pinned)?;
    let instance = runner.gpu(program, sizes)?;
    // SAFETY: each view has its port's type and lies in its buffer, which the queue keeps alive and ordered.
    stream.queue.enqueue(uses(inputs, outputs), &mut |stream| unsafe { instance.enqueue_at(stream, &places) }.lift())
}

/// Runs a model of several segments to its end, and gives the types of its outputs.
fn drive(
    runner: &mut Runner,
    stream: &Stream,
    inputs: &[&View<'_>],
    outputs: &[Option<&View<'_>>],
) -> Result<Vec<TensorType>> {
    let (model, mut types) = (runner.variants.model.clone(), Vec::new());
    check_apart(model.outputs(), outputs, |_| true)?;
    let is_overwritten = |input: &View<'_>| {
        let mut extents = outputs.iter().flatten().map(|output| &output.extent);
        extents.any(|extent| extent.start < input.extent.end && input.extent.start < extent.end)
    };
    let mut run = |machine: &DeviceMachine<'_>, stream: &ketch_device::Stream| {
        let hold = |(port, view): (&Port, &&View<'_>)| {
            let resident = match place(&port.name, &type_of(view), Some(view))? {
                // An input may itself be one of the results, which are stored one after another.
                Place::InPlace(_) if !is_overwritten(view) => Resident::Borrowed(view.address),
                // SAFETY: the view is dense and lies in its buffer, which the queue keeps alive and ordered.
                _ => unsafe { machine.copy_in(view.address, view.extent.len()) }?,
            };
            Ok(Held::new(view.dtype().to_ir(), view.shape().to_vec(), resident))
        };
        let results = machine.drive(model.inputs().iter().zip(inputs).map(hold).collect::<Result<_>>()?)?;
        types = results.iter().map(Held::ty).collect();
        let wanted = || model.outputs().iter().zip(&results).zip(outputs);
        wanted().try_for_each(|((port, result), view)| place(&port.name, &result.ty(), *view).map(drop))?;
        wanted().filter_map(|((_, result), view)| Some((result, (*view)?))).try_for_each(|(result, view)| {
            // SAFETY: as above, and the view has the result's type.
            unsafe { stream.copy(view.address, machine.address(result)?, result.bytes()) }.lift()
        })
    };
    stream.queue.enqueue(uses(inputs, outputs), &mut |stream| {
        DeviceMachine::with(runner, Some(stream), |machine| run(machine, stream))
    })?;
    Ok(types)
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

fn place(name: &str, ty: &TensorType, view: Option<&View<'_>>) -> Result<Place> {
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

/// Fails if two of the outputs that are copied overlap.
fn check_apart(ports: &[Port], views: &[Option<&View<'_>>], is_copied: fn(&View<'_>) -> bool) -> Result<()> {
    let given = ports.iter().zip(views).filter_map(|(port, view)| Some((&port.name, (*view)?)));
    let mut copied: Vec<_> = given.filter(|(_, view)| is_copied(view) && !view.extent.is_empty()).collect();
    copied.sort_unstable_by_key(|(_, view)| view.extent.start);
    match copied.array_windows().find(|[first, second]| second.1.extent.start < first.1.extent.end) {
        Some([first, second]) => Err(bad_input!("the buffers for {:?} and {:?} overlap", first.0, second.0)),
        None => Ok(()),
    }
}
