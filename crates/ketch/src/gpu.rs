//! The targets `cuda` and `sim`.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use ketch_device::{Arch, Device, Simulation, Toolchain, Waiting};
use ketch_gpu::plan::Plan;
use ketch_gpu::runtime::{self, Budget, Code, Compiler, Layout, Program, Tunings};
use ketch_ir::Graph;

use crate::dump::Dump;
use crate::error::{Lift, bad_input};
use crate::saved::Compiled;
use crate::{Libraries, Options, Precision, Result, Target};

/// How many other ways to compute each step are timed when tuning.
const RIVALS: usize = 48;

/// A device, with the options to compile for it.
pub(crate) struct Gpu {
    pub(crate) device: Device,
    options: Options,
    /// One for all the plans, which therefore share a budget of memory.
    pub(crate) runtime: runtime::Options,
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

/// As with real GPUs, the same options give the same device, so that engines can share buffers.
fn simulated_device(arch: Option<Arch>, index: usize) -> Device {
    static OPEN: Mutex<BTreeMap<(String, usize), Device>> = Mutex::new(BTreeMap::new());
    let simulation = arch.map_or_else(Simulation::default, Simulation::of);
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    open.entry((simulation.arch.to_string(), index)).or_insert_with(|| Device::sim(simulation)).clone()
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
        Self::new(simulated_device(named_arch(options)?, options.device.unwrap_or(0)), options)
    }

    fn new(device: Device, options: &Options) -> Result<Self> {
        let facts = device.facts();
        if options.compiled.target != target_name(facts.toolchain, facts.arch) {
            facts.toolchain.version().lift()?;
        }
        Ok(Self { device, options: options.clone(), runtime: runtime_options(options) })
    }

    pub(crate) fn target(&self) -> Target {
        if self.device.facts().toolchain == Toolchain::Host { Target::Sim } else { Target::Cuda }
    }

    pub(crate) fn name(&self) -> String {
        self.device.facts().name.clone()
    }

    fn plan(&self, graph: &Graph) -> Result<(Plan, Tunings)> {
        let (facts, options) = (self.device.facts(), &self.options);
        let settings = settings(facts.arch, facts.multiprocessors, options);
        if !options.tunes() {
            let mut plan = ketch_gpu::lower(&merged(graph)?, &settings).lift()?;
            return runtime::select(&self.device, &mut plan).map(|()| (plan, Tunings::new())).lift();
        }
        let choices = ketch_gpu::lower_with_rivals(&merged(graph)?, &settings, RIVALS).lift()?;
        runtime::tune_or_recall(&self.device, choices, &self.runtime, &options.compiled.tunings, &*options.progress.0)
            .lift()
    }

    fn compiler(&self) -> Compiler {
        let facts = self.device.facts();
        Compiler { toolchain: facts.toolchain, arch: facts.arch, cache: self.runtime.cache.clone() }
    }

    /// What a saved engine holds of a graph.
    pub(crate) fn precompile(&self, graph: &Graph, dump: &Dump) -> Result<Compiled> {
        let (plan, tunings) = self.plan(graph)?;
        Ok(Compiled { tunings, ..compile_kernels(plan, &self.compiler(), &self.options, dump)? })
    }

    /// Loads a plan, with as many of a saved engine's kernels as suit it.
    fn load(&self, plan: Plan) -> Result<Program> {
        let (saved, progress) = (&self.options.compiled, &*self.options.progress.0);
        let program = match Program::new(&self.device, plan.clone(), &self.runtime, progress) {
            // As when they came from a later NVRTC than this driver takes.
            Err(runtime::Error::Device(ketch_device::Error::Driver(why))) if !saved.code.is_empty() => {
                tracing::info!("compiling again without the saved kernels: {why}");
                let afresh = runtime::Options { code: Code::new(), ..self.runtime.clone() };
                Program::new(&self.device, plan, &afresh, progress)
            }
            program => program,
        }
        .lift()?;
        let new = program.code().keys().filter(|key| !saved.code.contains_key(key)).count();
        if new > 0 && !saved.code.is_empty() {
            tracing::info!(
                "compiled {new} of {} kernels, which the engine saved by {} for {} does not have",
                program.code().len(),
                saved.release.escape_debug(),
                saved.target.escape_debug()
            );
        }
        Ok(program)
    }

    pub(crate) fn compile(&self, graph: &Graph, dump: &Dump) -> Result<Program> {
        let (plan, compiler) = (self.plan(graph)?.0, self.compiler());
        // Before compiling, so that the source of a kernel that fails is there to read.
        dump_plan(dump, &plan, &self.options, &compiler, &Code::new())?;
        let program = self.load(plan)?;
        dump.write(|folder| runtime::dump(folder, program.layout(), &compiler, program.code()))?;
        Ok(program)
    }
}

fn dump_plan(dump: &Dump, plan: &Plan, options: &Options, compiler: &Compiler, code: &Code) -> Result<()> {
    dump.write(|folder| {
        let layout = Layout::new(plan.clone(), runtime_options(options).streams).map_err(std::io::Error::other)?;
        runtime::dump(folder, &layout, compiler, code)
    })
}

/// What kernels are compiled for, such as `cuda sm_80`.
fn target_name(toolchain: Toolchain, arch: Arch) -> String {
    format!("{} {arch}", if toolchain == Toolchain::Host { Target::Sim } else { Target::Cuda })
}

fn compile_kernels(plan: Plan, compiler: &Compiler, options: &Options, dump: &Dump) -> Result<Compiled> {
    dump_plan(dump, &plan, options, compiler, &Code::new())?;
    let code = compiler.compile(&plan.steps, &options.compiled.code, &*options.progress.0).lift()?;
    dump_plan(dump, &plan, options, compiler, &code)?;
    Ok(Compiled { code, ..Compiled::new(target_name(compiler.toolchain, compiler.arch)) })
}

/// The architecture that the options name, if compiling for it needs no GPU.
pub(crate) fn absent_gpu(options: &Options) -> Result<Option<Arch>> {
    let needs_none = matches!(options.target, Target::Auto | Target::Cuda) && !options.tunes();
    Ok(named_arch(options)?.filter(|_| needs_none))
}

fn typical_plan(graph: &Graph, arch: Arch, options: &Options) -> Result<Plan> {
    ketch_gpu::lower(&merged(graph)?, &settings(arch, arch.typical_multiprocessors(), options)).lift()
}

/// As [`Gpu::precompile`], for a typical card of an architecture.
pub(crate) fn precompile_for(arch: Arch, graph: &Graph, options: &Options, dump: &Dump) -> Result<Compiled> {
    let compiler = Compiler { toolchain: Toolchain::Nvrtc, arch: arch.native(), cache: runtime_options(options).cache };
    compile_kernels(typical_plan(graph, compiler.arch, options)?, &compiler, options, dump)
}

/// The plan for the GPU that the options name. Given an architecture, this needs no GPU and no compiler, unless tuning.
pub(crate) fn layout(graph: &Graph, options: &Options) -> Result<Layout> {
    let plan = match (options.target, absent_gpu(options)?) {
        (Target::Ref | Target::Cpu, _) => return Err(bad_input!("the target {} has no plan", options.target)),
        (Target::Sim, _) => Gpu::simulated(options)?.plan(graph)?.0,
        (_, Some(arch)) => typical_plan(graph, arch, options)?,
        _ => {
            let hint = "this plan needs a GPU (an untuned one for an architecture such as sm_80 does not)";
            Gpu::cuda(options).map_err(|why| why.kind().because(format_args!("{hint}: {why}")))?.plan(graph)?.0
        }
    };
    Layout::new(plan, runtime_options(options).streams).lift()
}

/// On a GPU, one wide product is quicker than several narrow ones.
fn merged(graph: &Graph) -> Result<Graph> {
    ketch_opt::merge_siblings(graph).lift()
}

fn runtime_options(options: &Options) -> runtime::Options {
    let defaults = runtime::Options::default();
    let waiting = if options.spin { Waiting::Spin } else { Waiting::Sleep };
    let (budget, code) = (Budget::new(options.memory_limit, options.spill), options.compiled.code.clone());
    runtime::Options { streams: options.streams.unwrap_or(defaults.streams), waiting, budget, code, ..defaults }
}

fn settings(arch: Arch, multiprocessors: usize, options: &Options) -> ketch_gpu::Settings {
    let precision = match options.precision.unwrap_or_default() {
        Precision::F32 => ketch_gpu::Precision::F32,
        Precision::F16 => ketch_gpu::Precision::F16,
        Precision::Bf16 => ketch_gpu::Precision::Bf16,
    };
    let libraries = match options.libraries.unwrap_or_default() {
        Libraries::Auto => ketch_gpu::Libraries::Auto,
        Libraries::Never => ketch_gpu::Libraries::Never,
        Libraries::Always => ketch_gpu::Libraries::Always,
    };
    ketch_gpu::Settings { arch, multiprocessors, precision, libraries }
}
