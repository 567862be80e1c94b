//! The device and the toolchain that a target stands for.

use std::ffi::{OsStr, OsString};
use std::sync::{Mutex, PoisonError};

use ketch_device::{Arch, Device, Facts, Simulator, Toolchain};

use crate::error::{Lift, bad_input};
use crate::{Error, ErrorKind, Options, Result, Target};

/// Lets Ketch compile kernels in further processes of this program. That is quicker on many cores, and a crash in AMD's
/// compiler is then only an error.
///
/// Call it first in `main`. In those processes it does that work, and never returns.
pub fn isolate_compiler() {
    // This name works even if the program's file has been replaced.
    isolate_compiler_as(vec!["/proc/self/exe".into()], std::env::args_os().nth(1).as_deref());
}

/// As [`isolate_compiler`], for a program that `command` starts, such as a script with its interpreter.
pub fn isolate_compiler_as(command: Vec<OsString>, first_argument: Option<&OsStr>) {
    ketch_device::isolate_compiler(command, first_argument);
}

/// The target that [`Target::Auto`] is likely to choose, and its number of GPUs. It opens none of them.
pub fn usable_gpus() -> (Target, usize) {
    let usable = |toolchain: Toolchain, count: fn() -> ketch_device::Result<usize>| {
        count()
            .ok()
            .filter(|&count| count > 0 && toolchain.version().is_ok())
            .map(|count| (target_of(toolchain), count))
    };
    let _busy = ketch_process::delay_fork();
    let found = usable(Toolchain::Nvrtc, Device::cuda_count).or_else(|| usable(Toolchain::Hiprtc, Device::hip_count));
    found.unwrap_or((Target::Cpu, 0))
}

/// Opens a GPU of the target `cuda` or `hip` once for the whole process, since starting it is slow.
pub(crate) fn real_device(target: Target, index: usize) -> Result<Device> {
    opened_once((target, index, None), || if target == Target::Hip { Device::hip(index) } else { Device::cuda(index) })
}

/// A target, a GPU's number, and any older architecture that it runs as.
type DeviceKey = (Target, usize, Option<Arch>);

fn opened_once(key: DeviceKey, open: impl FnOnce() -> ketch_device::Result<Device>) -> Result<Device> {
    static OPEN: Mutex<Vec<(DeviceKey, Device)>> = Mutex::new(Vec::new());
    let mut all = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, device)) = all.iter().find(|opened| opened.0 == key) {
        return device.check_process().lift().map(|()| device.clone());
    }
    open().lift().inspect(|device| all.push((key, device.clone())))
}

pub(crate) fn named_arch(options: &Options) -> Result<Option<Arch>> {
    let Some(name) = &options.arch else { return Ok(None) };
    let arch = name.parse().map_err(|error| bad_input!("{error}"))?;
    let target = target_of(toolchain_for(arch));
    if matches!(options.target, Target::Cuda | Target::Hip) && options.target != target {
        return Err(bad_input!("{arch} is an architecture of the target {target}, not of {}", options.target));
    }
    Ok(Some(arch))
}

/// The GPU that the options name. With no vendor named, that is NVIDIA's if it can be used, or else AMD's.
pub(crate) fn open(options: &Options) -> Result<Device> {
    let (wanted, index) = (named_arch(options)?, options.device.unwrap_or(0));
    let real = |target| {
        let device = real_device(target, index)?;
        let Facts { name, spec, .. } = device.facts();
        let Some(wanted) = wanted.filter(|&wanted| wanted != spec.arch) else { return with_compiler(device, options) };
        if spec.restricted_to(wanted).is_none() {
            return Err(bad_input!("the GPU, {name}, is {}, not {wanted}", spec.arch));
        }
        tracing::info!("running the kernels of {wanted} on {name}, which is {}", spec.arch);
        with_compiler(opened_once((target, index, Some(wanted)), || Device::cuda_as(index, wanted))?, options)
    };
    let is_missing = |why: &Error| why.kind() == ErrorKind::Unavailable;
    match (options.target, wanted) {
        (Target::Sim, _) => with_compiler(Simulator::shared(wanted, index).device(), options),
        (Target::Cuda | Target::Hip, _) => real(options.target),
        (_, Some(arch)) => real(target_of(toolchain_for(arch))),
        (_, None) => match real(Target::Cuda) {
            Err(cuda) if is_missing(&cuda) => real(Target::Hip).map_err(|hip| match is_missing(&hip) {
                true => ErrorKind::Unavailable.because(format_args!("{cuda}; and {hip}")),
                false => hip,
            }),
            outcome => outcome,
        },
    }
}

/// A device needs its compiler, unless a saved engine has its kernels.
fn with_compiler(device: Device, options: &Options) -> Result<Device> {
    let facts = device.facts();
    if options.compiled.target != target_name(facts.toolchain, facts.spec.arch) {
        facts.toolchain.require(facts.spec.arch).lift()?;
    }
    Ok(device)
}

/// The architecture that the options name, if compiling for it needs no GPU.
pub(crate) fn absent_gpu(options: &Options) -> Result<Option<Arch>> {
    let needs_none = matches!(options.target, Target::Auto | Target::Cuda | Target::Hip) && !options.tunes();
    Ok(named_arch(options)?.filter(|_| needs_none))
}

/// What compiles for a real GPU of an architecture.
pub(crate) fn toolchain_for(arch: Arch) -> Toolchain {
    if arch.is_amd() { Toolchain::Hiprtc } else { Toolchain::Nvrtc }
}

pub(crate) fn target_of(toolchain: Toolchain) -> Target {
    match toolchain {
        Toolchain::Nvrtc | Toolchain::NvrtcPtx => Target::Cuda,
        Toolchain::Hiprtc => Target::Hip,
        Toolchain::Host => Target::Sim,
    }
}

/// What kernels are compiled for, such as `cuda sm_80`.
pub(crate) fn target_name(toolchain: Toolchain, arch: Arch) -> String {
    format!("{} {arch}{}", target_of(toolchain), if toolchain == Toolchain::NvrtcPtx { " as PTX" } else { "" })
}
