//! Running a model.

use std::sync::Arc;
use std::{fmt, ops};

use crate::engine::{VARIANTS, Variant};
use crate::program::Instance;
use crate::recent::Recent;
use crate::{Engine, ErrorKind, Model, Result, Tensor};

/// The memory and streams of one run at a time. To run from several threads at once, give each its own.
pub struct Session {
    pub(crate) engine: Engine,
    pub(crate) instances: Recent<(Arc<Variant>, Instance), VARIANTS>,
}

/// The outputs of a run, in the model's order. Index it by position or by name.
#[derive(Clone)]
pub struct Outputs {
    model: Model,
    tensors: Vec<Tensor>,
}

impl Session {
    pub(crate) fn new(engine: Engine) -> Result<Self> {
        let mut instances = Recent::default();
        if let Some(variant) = &engine.0.only {
            instances.insert((variant.clone(), variant.program.instance()?));
        }
        Ok(Self { engine, instances })
    }

    /// Runs the model on a tensor for each of its inputs, given by name in any order.
    pub fn run<N: AsRef<str>>(&mut self, inputs: impl IntoIterator<Item = (N, Tensor)>) -> Result<Outputs> {
        let inputs = self.engine.0.signature.arrange(inputs)?;
        let tensors = self.instance(&inputs)?.run(&inputs)?.into_iter().map(Tensor).collect();
        Ok(Outputs { model: self.engine.model().clone(), tensors })
    }

    /// The bytes of weights and working memory that [`Options::spill`](crate::Options::spill) has put on the host.
    pub fn spilled_bytes(&self) -> usize {
        let spilled = |instance: &Instance| if let Instance::Gpu(gpu) = instance { gpu.spilled_bytes() } else { 0 };
        self.instances.iter().map(|(_, instance)| spilled(instance)).sum()
    }

    pub(crate) fn instance(&mut self, inputs: &[ketch_ir::Tensor]) -> Result<&mut Instance> {
        if let Err(error) = self.prepare(inputs) {
            if error.kind() != ErrorKind::OutOfMemory || !self.forget_other_shapes() {
                return Err(error);
            }
            tracing::info!("freed what was compiled for other shapes: {error}");
            self.prepare(inputs)?;
        }
        Ok(&mut self.instances.entries()[0].1)
    }

    /// Puts the instance for these inputs first.
    fn prepare(&mut self, inputs: &[ketch_ir::Tensor]) -> Result<()> {
        let make = || {
            let variant = self.engine.0.variant(inputs)?;
            variant.program.instance().map(|instance| (variant, instance))
        };
        self.instances.get_or_make(|(variant, _)| variant.serves(inputs), make).map(drop)
    }

    /// Says whether that freed anything.
    fn forget_other_shapes(&mut self) -> bool {
        let instances = self.instances.entries().drain(..).count();
        self.engine.0.forget_idle_variants() || instances > 0
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("engine", &self.engine).finish_non_exhaustive()
    }
}

impl Outputs {
    /// The output of this name, if there is one.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.iter().find(|output| output.0 == name).map(|output| output.1)
    }

    /// Each output with its name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.model.outputs().iter().map(|port| port.name.as_str()).zip(&self.tensors)
    }

    /// The tensors alone.
    pub fn into_tensors(self) -> Vec<Tensor> {
        self.tensors
    }
}

/// Panics if the model has no output at this position.
impl ops::Index<usize> for Outputs {
    type Output = Tensor;

    fn index(&self, position: usize) -> &Tensor {
        &self.tensors[position]
    }
}

/// Panics if the model has no output of this name.
impl ops::Index<&str> for Outputs {
    type Output = Tensor;

    fn index(&self, name: &str) -> &Tensor {
        self.get(name).unwrap_or_else(|| panic!("the model has no output {name:?}"))
    }
}

impl fmt::Debug for Outputs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
