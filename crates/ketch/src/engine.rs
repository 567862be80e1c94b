//! A compiled model.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use ketch_ir::Tensor;
use ketch_onnx::Imported;

use crate::backend::Backend;
use crate::dump::Dump;
use crate::inputs::{Signature, import_fixed, import_for};
use crate::memory::{Device, View};
use crate::program::Program;
use crate::recent::Recent;
use crate::{Model, Options, Result, Session, Target};

/// How many sets of input shapes stay compiled. Each holds a copy of the weights.
pub(crate) const VARIANTS: usize = 8;

/// A model's weights and kernels on a target. Clones share them, and any thread may use one.
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) model: Model,
    pub(crate) signature: Signature,
    pub(crate) backend: Backend,
    options: Options,
    variants: Mutex<Recent<Arc<Variant>, VARIANTS>>,
    compiled: AtomicUsize,
    /// The variant that serves every run, if the inputs cannot differ in any way that matters.
    pub(crate) only: Option<Arc<Variant>>,
}

/// The model compiled for one set of input shapes.
pub(crate) struct Variant {
    shapes: Vec<Vec<usize>>,
    /// The inputs that decide a shape or a branch, by position, with the elements that it was compiled for.
    deciding: Vec<(usize, Tensor)>,
    pub(crate) program: Program,
}

impl Variant {
    pub(crate) fn serves(&self, inputs: &[Tensor]) -> bool {
        self.shapes.iter().zip(inputs).all(|(shape, input)| shape == input.shape())
            && self.deciding.iter().all(|(position, tensor)| inputs[*position] == *tensor)
    }

    /// As [`Self::serves`], for inputs on the device. Those that decide are read back, and no others.
    pub(crate) fn serves_views(&self, inputs: &[&View<'_>]) -> bool {
        let holds = |view: &View<'_>, tensor: &Tensor| view.to_tensor().is_ok_and(|read| read.0 == *tensor);
        self.shapes.iter().zip(inputs).all(|(shape, input)| shape == input.shape())
            && self.deciding.iter().all(|(position, tensor)| holds(inputs[*position], tensor))
    }
}

impl Engine {
    pub(crate) fn new(model: &Model, options: &Options) -> Result<Self> {
        let options = &model.complete(options);
        let mut shared = Shared {
            model: model.clone(),
            signature: Signature::new(model, options)?,
            backend: Backend::open(options)?,
            options: options.clone(),
            variants: Mutex::default(),
            compiled: AtomicUsize::new(0),
            only: None,
        };
        let imported = import_fixed(model, options, &shared.signature)?;
        shared.only = imported.map(|imported| shared.compile(imported, &[])).transpose()?;
        Ok(Self(Arc::new(shared)))
    }

    /// Makes what one thread needs to run the model.
    pub fn session(&self) -> Result<Session> {
        Session::new(self.clone())
    }

    /// The model that it runs.
    pub fn model(&self) -> &Model {
        &self.0.model
    }

    /// Where it runs, which is never [`Target::Auto`].
    pub fn target(&self) -> Target {
        self.0.backend.target()
    }

    /// The GPU that it runs on, for making buffers and streams. It is an error if it runs on none.
    pub fn device(&self) -> Result<Device> {
        Device::of(&self.0.backend)
    }

    /// The name of the GPU or processor that it runs on.
    pub fn device_name(&self) -> String {
        self.0.backend.device_name()
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("model", self.model()).field("target", &self.target()).finish_non_exhaustive()
    }
}

impl Shared {
    /// Finds or compiles the variant for inputs that fit the signature.
    pub(crate) fn variant(&self, inputs: &[Tensor]) -> Result<Arc<Variant>> {
        let variants = || self.variants.lock().unwrap_or_else(PoisonError::into_inner);
        let serves = |variant: &Arc<Variant>| variant.serves(inputs);
        if let Some(variant) = variants().get(serves) {
            return Ok(variant.clone());
        }
        // No lock is held meanwhile: while it waits for rayon, this thread may take up another run of this engine.
        let variant = self.compile(import_for(&self.model, &self.options, inputs)?, inputs)?;
        variants().get_or_make(serves, || Ok(variant)).cloned()
    }

    /// Frees the variants that no session holds, and says whether there were any.
    pub(crate) fn forget_idle_variants(&self) -> bool {
        let mut variants = self.variants.lock().unwrap_or_else(PoisonError::into_inner);
        variants.entries().extract_if(.., |variant| Arc::strong_count(variant) == 1).count() > 0
    }

    fn compile(&self, imported: Imported, inputs: &[Tensor]) -> Result<Arc<Variant>> {
        let Imported { graph, deciding_inputs, .. } = imported;
        let shapes = graph.inputs().iter().map(|(_, input)| graph.shape(*input).hints()).collect();
        tracing::debug!("compiling {} nodes for inputs of {shapes:?}", graph.len());
        let deciding = deciding_inputs.into_iter().map(|position| (position, inputs[position].clone())).collect();
        let dump = Dump::numbered(self.options.dump.as_deref(), self.compiled.fetch_add(1, Ordering::Relaxed));
        Ok(Arc::new(Variant { shapes, deciding, program: self.backend.compile(graph, &dump)? }))
    }
}
