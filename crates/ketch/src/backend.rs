//! The targets behind one interface: choosing one, taking a graph through its stages, and running the result.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use ketch_gpu::runtime;
use ketch_ir::{Graph, Tensor};

use crate::custom::{blame_kernel, check_on_host};
use crate::error::{Lift, bad_input};
use crate::gpu::Gpu;
use crate::{ErrorKind, Options, Precision, Result, Target};

/// A target that is ready to compile for.
pub(crate) enum Backend {
    Ref,
    Cpu,
    Gpu(Box<Gpu>),
}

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
    pub(crate) fn open(options: &Options) -> Result<Self> {
        let gpu = |gpu| Self::Gpu(Box::new(gpu));
        let names_a_gpu = options.device.is_some() || options.arch.is_some();
        let backend = match options.target {
            Target::Ref | Target::Cpu if names_a_gpu => {
                return Err(bad_input!("the target {} has no use for a GPU's number or architecture", options.target));
            }
            Target::Ref => Self::Ref,
            Target::Cpu => Self::Cpu,
            Target::Sim => gpu(Gpu::simulated(options)?),
            Target::Cuda => gpu(Gpu::cuda(options)?),
            Target::Auto => match Gpu::cuda(options).map(gpu) {
                Ok(backend) => {
                    tracing::info!("using cuda, since there is a GPU: {}", backend.device_name());
                    backend
                }
                Err(why) if why.kind() == ErrorKind::Unavailable && !names_a_gpu => {
                    tracing::info!("using cpu, since cuda is not available: {why}");
                    Self::Cpu
                }
                Err(error) => return Err(error),
            },
        };
        if let (Self::Cpu, Some(precision @ (Precision::F16 | Precision::Bf16))) = (&backend, options.precision) {
            tracing::info!("the target cpu ignores {precision} and computes in float32");
        }
        if matches!(backend, Self::Cpu) && options.tunes() {
            tracing::info!("the target cpu has nothing to tune");
        }
        if !matches!(backend, Self::Gpu(_)) && options.memory_limit.is_some() {
            tracing::info!("the target {} has no device memory to limit", backend.target());
        }
        Ok(backend)
    }

    pub(crate) fn target(&self) -> Target {
        match self {
            Self::Ref => Target::Ref,
            Self::Cpu => Target::Cpu,
            Self::Gpu(gpu) => gpu.target(),
        }
    }

    pub(crate) fn device_name(&self) -> String {
        match self {
            Self::Gpu(gpu) => gpu.name(),
            _ => processor_name(),
        }
    }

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

pub(crate) fn processor_name() -> String {
    let facts = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = facts.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    name.map_or(std::env::consts::ARCH, |(_, name)| name.trim()).to_owned()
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

/// Where the stages of one compilation are written, if anywhere.
#[derive(Default)]
pub(crate) struct Dump(Option<PathBuf>);

impl Dump {
    /// An engine's first compilation goes in the folder itself, and later ones in numbered folders within it.
    pub(crate) fn numbered(folder: Option<&Path>, number: usize) -> Self {
        Self(folder.map(|folder| if number == 0 { folder.to_owned() } else { folder.join(format!("shapes-{number}")) }))
    }

    pub(crate) fn write(&self, write: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        let Some(folder) = &self.0 else { return Ok(()) };
        let written = fs::create_dir_all(folder).and_then(|()| write(folder));
        written.map_err(|error| ErrorKind::Io.because(format_args!("cannot write to {folder:?}: {error}")))
    }

    /// Optimises a graph, writing it before and after.
    pub(crate) fn optimize(&self, imported: &Graph) -> Result<Graph> {
        self.text("imported.txt", imported)?;
        optimize(imported).and_then(|graph| self.text("optimized.txt", &graph).map(|()| graph))
    }

    fn text(&self, file: &str, content: &dyn Display) -> Result<()> {
        self.write(|folder| fs::write(folder.join(file), content.to_string()))
    }
}
