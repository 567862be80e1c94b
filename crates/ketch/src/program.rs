//! Taking a graph through its stages on any target, and running the result.

use std::sync::Arc;

use ketch_gpu::runtime;
use ketch_ir::{Graph, Tensor};

use crate::backend::Backend;
use crate::custom::{blame_kernel, check_on_host};
use crate::dump::Dump;
use crate::error::Lift;
use crate::{ErrorKind, Result};

/// A compiled graph: what all its runs share.
pub(crate) enum Program {
    Ref(Arc<Graph>),
    Cpu(ketch_cpu::Program),
    Gpu(runtime::Program),
}

/// What one run at a time needs.
pub(crate) enum Instance {
    Ref(Arc<Graph>),
    Cpu(ketch_cpu::Instance),
    Gpu(Box<runtime::Instance>),
}

impl Backend {
    pub(crate) fn compile(&self, imported: Graph, dump: &Dump) -> Result<Program> {
        if !matches!(self, Self::Gpu(_)) {
            check_on_host(&imported)?;
        }
        let optimized = || dump.optimize(&imported);
        Ok(match self {
            Self::Ref => dump.text("imported.txt", &imported).map(|()| Program::Ref(Arc::new(imported)))?,
            Self::Cpu => Program::Cpu(ketch_cpu::Program::compile(&optimized()?).lift()?),
            Self::Gpu(gpu) => {
                Program::Gpu(gpu.compile(&optimized()?, dump).map_err(|why| blame_kernel(&imported, why))?)
            }
        })
    }
}

pub(crate) fn optimize(graph: &Graph) -> Result<Graph> {
    ketch_opt::optimize(graph).map_err(|error| match error {
        ketch_ir::Error::Invalid(_) | ketch_ir::Error::Custom(_) => ErrorKind::Internal.because(error),
        ketch_ir::Error::TooLarge(_) => ErrorKind::OutOfMemory.because(error),
    })
}

impl Program {
    pub(crate) fn instance(&self) -> Result<Instance> {
        Ok(match self {
            Self::Ref(graph) => Instance::Ref(graph.clone()),
            Self::Cpu(program) => Instance::Cpu(program.instance().lift()?),
            Self::Gpu(program) => Instance::Gpu(Box::new(program.instance().lift()?)),
        })
    }
}

impl Instance {
    pub(crate) fn run(&mut self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        match self {
            Self::Ref(graph) => ketch_cpu::reference::run(graph, inputs).lift(),
            Self::Cpu(instance) => instance.run(inputs).lift(),
            Self::Gpu(instance) => instance.run(inputs).lift(),
        }
    }
}
