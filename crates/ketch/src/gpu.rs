//! The targets `cuda` and `sim`.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use ketch_device::{Arch, Device, Simulation, Toolchain, Waiting};
use ketch_gpu::plan::Plan;
use ketch_gpu::runtime::{self, Code, Compiler, Layout, Program};
use ketch_ir::Graph;

use crate::backend::Dump;
use crate::error::{Lift, bad_input};
use crate::{Options, Precision, Result, Target};

/// A device, with the options to compile for it.
pub(crate) struct Gpu {
    device: Device,
    options: Options,
}

/// Opens a GPU once for the whole process, since starting its context is slow.
pub(crate) fn cuda_device(index: usize) -> Result<Device> {
    static OPEN: Mutex<BTreeMap<usize, Device>> = Mutex::new(BTreeMap::new());
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(device) = open.get(&index) {
        return Ok(device.clone());
    }
    let device = Device::cuda(index).lift()?;
    open.insert(index, device.clone());
    Ok(device)
}

fn named_arch(options: &Options) -> Result<Option<Arch>> {
    options.arch.as_deref().map(str::parse).transpose().map_err(|error| bad_input!("{error}"))
}

impl Gpu {
    pub(crate) fn cuda(options: &Options) -> Result<Self> {
        let (wanted, device) = (named_arch(options)?, cuda_device(options.device.unwrap_or(0))?);
        let facts = device.facts();
        if let Some(wanted) = wanted.filter(|&wanted| wanted != facts.arch) {
            return Err(bad_input!("the GPU, {}, is {}, not {wanted}", facts.name, facts.arch));
        }
        Self::new(device, options)
    }

    pub(crate) fn simulated(options: &Options) -> Result<Self> {
        Self::new(Device::sim(named_arch(options)?.map_or_else(Simulation::default, Simulation::of)), options)
    }

    fn new(device: Device, options: &Options) -> Result<Self> {
        device.facts().toolchain.version().lift()?;
        Ok(Self { device, options: options.clone() })
    }

    pub(crate) fn target(&self) -> Target {
        if self.device.facts().toolchain == Toolchain::Host { Target::Sim } else { Target::Cuda }
    }

    pub(crate) fn name(&self) -> String {
        self.device.facts().name.clone()
    }

    pub(crate) fn compile(&self, graph: &Graph, dump: &Dump) -> Result<Program> {
        let (facts, settings) = (self.device.facts(), runtime_options(&self.options));
        let plan = lower(graph, facts.arch, facts.multiprocessors, self.options.precision)?;
        // Before compiling, so that the source of a kernel that fails is there to read.
        let compiler = Compiler { toolchain: facts.toolchain, arch: facts.arch, cache: settings.cache.clone() };
        dump.write(|folder| {
            let layout = Layout::new(plan.clone(), settings.streams).map_err(std::io::Error::other)?;
            runtime::dump(folder, &layout, &compiler, &Code::new())
        })?;
        let program = Program::new(&self.device, plan, &settings, &*self.options.progress.0).lift()?;
        dump.write(|folder| runtime::dump(folder, program.layout(), &compiler, program.code()))?;
        Ok(program)
    }
}

/// The plan for the GPU that the options name. Given an architecture, this needs no GPU and no compiler.
pub(crate) fn layout(graph: &Graph, options: &Options) -> Result<Layout> {
    let (arch, multiprocessors) = match (options.target, named_arch(options)?) {
        (Target::Ref | Target::Cpu, _) => return Err(bad_input!("the target {} has no plan", options.target)),
        (Target::Auto | Target::Cuda, Some(arch)) => (arch, arch.typical_multiprocessors()),
        (target, arch) => {
            let device = match target {
                Target::Sim => Device::sim(arch.map_or_else(Simulation::default, Simulation::of)),
                _ => cuda_device(options.device.unwrap_or(0)).map_err(|why| {
                    why.kind().because(format_args!("a plan needs a GPU, or an architecture such as sm_80: {why}"))
                })?,
            };
            (device.facts().arch, device.facts().multiprocessors)
        }
    };
    Layout::new(lower(graph, arch, multiprocessors, options.precision)?, runtime_options(options).streams).lift()
}

fn runtime_options(options: &Options) -> runtime::Options {
    let defaults = runtime::Options::default();
    let waiting = if options.spin { Waiting::Spin } else { Waiting::Sleep };
    runtime::Options { streams: options.streams.unwrap_or(defaults.streams), waiting, ..defaults }
}

fn lower(graph: &Graph, arch: Arch, multiprocessors: usize, precision: Precision) -> Result<Plan> {
    let precision = match precision {
        Precision::F32 => ketch_gpu::Precision::F32,
        Precision::F16 => ketch_gpu::Precision::F16,
        Precision::Bf16 => ketch_gpu::Precision::Bf16,
    };
    ketch_gpu::lower(graph, &ketch_gpu::Settings { arch, multiprocessors, precision }).lift()
}
