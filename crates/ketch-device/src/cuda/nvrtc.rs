//! NVIDIA's run-time compiler. Several may be installed, and none compiles for every GPU.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use libloading::Library;

use super::driver::Driver;
use super::search;
use crate::child::{self, Tool};
use crate::compiler::Compiler;
use crate::library::{function_table, reason};
use crate::rtc::{Answer, Compilation, Refusal, Rtc};
use crate::{Arch, Error, Request, Result, lock};

const PRELUDE: &str = include_str!("prelude.cuh");
const HOPPER: &str = include_str!("hopper.cuh");
/// The major versions that will do, the best first, each with its package on PyPI.
const VERSIONS: [(c_int, &str); 2] = [(13, "nvidia-cuda-nvrtc"), (12, "nvidia-cuda-nvrtc-cu12")];
/// NVRTC 13 dropped the GPUs before this one.
const OLDEST_FOR_13: u32 = 75;
const ERROR_INVALID_OPTION: c_int = 5;
/// NVRTC parses one kernel at a time in a process, so more compilations than this would mostly wait for each other.
const MOST_IN_PROCESS: usize = 3;

function_table! {
    /// As `nvrtc.h` declares them.
    struct Functions {
        fn nvrtcVersion(major: *mut c_int, minor: *mut c_int);
        fn nvrtcGetNumSupportedArchs(count: *mut c_int);
        fn nvrtcGetSupportedArchs(capabilities: *mut c_int);
        fn nvrtcCreateProgram(
            program: *mut usize, source: *const c_char, name: *const c_char, header_count: c_int,
            headers: *const *const c_char, header_names: *const *const c_char
        );
        fn nvrtcDestroyProgram(program: *mut usize);
        fn nvrtcCompileProgram(program: usize, option_count: c_int, options: *const *const c_char);
        fn nvrtcGetProgramLogSize(program: usize, size: *mut usize);
        fn nvrtcGetProgramLog(program: usize, log: *mut c_char);
        fn nvrtcGetCUBINSize(program: usize, size: *mut usize);
        fn nvrtcGetCUBIN(program: usize, cubin: *mut c_char);
        fn nvrtcGetPTXSize(program: usize, size: *mut usize);
        fn nvrtcGetPTX(program: usize, ptx: *mut c_char);
    }
}

struct Nvrtc {
    rtc: Rtc,
    /// The same, but reading the PTX.
    to_ptx: Rtc,
    version: (c_int, c_int),
    capabilities: Vec<c_int>,
    path: PathBuf,
    _libraries: Vec<Library>,
}

/// What an NVRTC must suit, as far as that is known.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Needs {
    capability: Option<u32>,
    /// The driver's major version of CUDA. It takes cubins from every NVRTC of that version, and from none later.
    driver: Option<c_int>,
}

impl Needs {
    /// Why an NVRTC will not do, if it will not.
    fn objection(self, Nvrtc { version, capabilities, .. }: &Nvrtc) -> Option<String> {
        match (self.driver, self.capability) {
            (Some(driver), _) if driver < version.0 => Some(format!("is too new for a CUDA {driver} driver")),
            (_, Some(capability)) if !capabilities.contains(&(capability as c_int)) => {
                Some(format!("cannot compile for sm_{capability}"))
            }
            // 12.0 lacks `st.async`, and the assemblers of 12.1 and 12.4 do not finish the pipelined product.
            (_, Some(capability @ 90..)) if *version < (12, 6) => {
                Some(format!("cannot compile for sm_{capability}, whose kernels need 12.6 or later"))
            }
            _ => None,
        }
    }

    /// `rejected` says what was wrong with each NVRTC that was found.
    fn unmet(self, rejected: &[String]) -> Error {
        let old_driver = self.driver.filter(|&driver| driver < VERSIONS[0].0);
        let is_old_gpu = self.capability.is_some_and(|capability| capability < OLDEST_FOR_13);
        let (major, package) = VERSIONS[usize::from(old_driver.is_some() || is_old_gpu)];
        let (problem, upgrade) = match rejected {
            [] => ("NVRTC, NVIDIA's kernel compiler, was not found".to_owned(), ""),
            _ => (format!("no NVRTC that was found will do ({})", rejected.join("; ")), " --upgrade"),
        };
        let why = old_driver.map(|driver| format!(" (the driver is for CUDA {driver}, and cannot use a later NVRTC)"));
        Error::Unavailable(format!(
            "{problem}{}: run `pip install {package}{upgrade}`, or set CUDA_HOME to a CUDA {major} toolkit",
            why.unwrap_or_default()
        ))
    }
}

impl Nvrtc {
    /// The first that suits the driver, and an architecture if one is given.
    fn get(arch: Option<Arch>) -> Result<&'static Self> {
        static CHOSEN: Mutex<BTreeMap<Needs, Result<&Nvrtc>>> = Mutex::new(BTreeMap::new());
        let capability = match arch {
            Some(Arch::Nvidia { capability, .. }) => Some(capability),
            Some(other) => return Err(Error::Invalid(format!("NVRTC does not compile for {other}"))),
            None => None,
        };
        let needs = Needs { capability, driver: Driver::started_version().map(|(major, _)| major) };
        let choose = || Self::find(needs).map(|nvrtc| &*Box::leak(Box::new(nvrtc)));
        lock(&CHOSEN).entry(needs).or_insert_with(choose).clone()
    }

    fn find(needs: Needs) -> Result<Self> {
        let mut rejected = Vec::new();
        for folder in search::folders("cuda_nvrtc") {
            let by_loader = folder.as_os_str().is_empty();
            let paths = VERSIONS.iter().map(|(major, _)| folder.join(format!("libnvrtc.so.{major}")));
            for path in paths.filter(|path| by_loader || path.exists()) {
                let why = match Self::open(&path).map(|nvrtc| (needs.objection(&nvrtc), nvrtc)) {
                    Ok((None, nvrtc)) => {
                        tracing::debug!("using {} from {}", nvrtc.name(), path.display());
                        return Ok(nvrtc);
                    }
                    Ok((Some(objection), nvrtc)) => format!("{} {objection}", nvrtc.name()),
                    Err(_) if by_loader => continue,
                    Err(why) => why,
                };
                if !rejected.contains(&why) {
                    rejected.push(why);
                }
            }
        }
        Err(needs.unmet(&rejected))
    }

    fn name(&self) -> String {
        format!("NVRTC {}.{}", self.version.0, self.version.1)
    }

    fn open(path: &Path) -> std::result::Result<Self, String> {
        // SAFETY: loading NVIDIA's libraries has no precondition, the table follows nvrtc.h, and they are kept with it.
        unsafe {
            let library = Library::new(path).map_err(|error| reason(&error))?;
            let functions = Functions::load(&library).map_err(|name| format!("{} lacks {name}", path.display()))?;
            let (mut major, mut minor, mut count) = (0, 0, 0);
            (functions.nvrtcVersion)(&mut major, &mut minor);
            (functions.nvrtcGetNumSupportedArchs)(&mut count);
            let mut capabilities = vec![0; count as usize];
            (functions.nvrtcGetSupportedArchs)(capabilities.as_mut_ptr());
            // NVRTC opens this by its bare name, which finds it outside the loader's path only once it is loaded.
            let builtins = Library::new(path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}")));
            let _libraries = builtins.into_iter().chain([library]).collect();
            let rtc = Rtc {
                create: functions.nvrtcCreateProgram,
                compile: functions.nvrtcCompileProgram,
                destroy: functions.nvrtcDestroyProgram,
                log: (functions.nvrtcGetProgramLogSize, functions.nvrtcGetProgramLog),
                code: (functions.nvrtcGetCUBINSize, functions.nvrtcGetCUBIN),
            };
            let to_ptx = Rtc { code: (functions.nvrtcGetPTXSize, functions.nvrtcGetPTX), ..rtc };
            Ok(Self { rtc, to_ptx, version: (major, minor), capabilities, path: path.to_owned(), _libraries })
        }
    }

    fn run_here(&self, stops_at_ptx: bool, job: &Compilation) -> Answer {
        if stops_at_ptx { &self.to_ptx } else { &self.rtc }.run(job)
    }

    /// In a child process, if this one is busy and may have children.
    fn run(&self, stops_at_ptx: bool, job: &Compilation) -> Answer {
        static RUNNING: AtomicUsize = AtomicUsize::new(0);
        let one_more = |count: usize| (count < MOST_IN_PROCESS).then_some(count + 1);
        if RUNNING.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).is_ok() {
            let outcome = self.run_here(stops_at_ptx, job);
            RUNNING.fetch_sub(1, Ordering::Relaxed);
            return outcome;
        }
        let tool = if stops_at_ptx { Tool::Ptx } else { Tool::Cubin };
        // A child is only a quicker way to the same code, and a signal to the whole group ends it.
        let answer = child::run(&tool(self.path.clone()), job);
        let answer = answer.and_then(|answer| answer.inspect_err(|why| tracing::debug!("NVRTC's {why}")).ok());
        answer.unwrap_or_else(|| self.run_here(stops_at_ptx, job))
    }
}

pub(crate) fn compile_for_parent(path: &Path, stops_at_ptx: bool, job: &Compilation) -> Result<Answer> {
    static OPENED: Mutex<Option<Nvrtc>> = Mutex::new(None);
    let mut opened = lock(&OPENED);
    let nvrtc = match opened.take().filter(|nvrtc| nvrtc.path == path) {
        Some(nvrtc) => nvrtc,
        None => Nvrtc::open(path).map_err(Error::Unavailable)?,
    };
    Ok(opened.insert(nvrtc).run_here(stops_at_ptx, job))
}

pub(crate) enum NvrtcCompiler {
    Cubin,
    Ptx,
}

impl Compiler for NvrtcCompiler {
    fn version(&self) -> Result<String> {
        Nvrtc::get(None).map(Nvrtc::name)
    }

    fn version_for(&self, arch: Arch) -> Result<String> {
        Nvrtc::get(Some(arch)).map(Nvrtc::name)
    }

    fn text(&self, request: &Request<'_>) -> String {
        let hopper = if request.arch.typical().wgmma_rate.is_some() { HOPPER } else { "" };
        let wgmma = if hopper.is_empty() { String::new() } else { super::wgmma::spellings_for(request.source) };
        format!("{PRELUDE}{}{hopper}{wgmma}#line 1\n{}", super::FRAGMENTS, request.source)
    }

    fn options(&self, arch: Arch) -> Vec<String> {
        // A virtual architecture stops it before the assembler.
        let target = arch.to_string().replace("sm_", if matches!(self, Self::Ptx) { "compute_" } else { "sm_" });
        vec![
            format!("--gpu-architecture={target}"),
            "--std=c++17".to_owned(),
            // Generic lambdas cannot be marked as device code.
            "--device-as-default-execution-space".to_owned(),
        ]
    }

    fn compile(&self, request: &Request<'_>) -> Result<Vec<u8>> {
        let nvrtc = Nvrtc::get(Some(request.arch))?;
        let (entry, mut options) = (request.entry.to_owned(), self.options(request.arch));
        // This spares parsing textures and CUDA's runtime, which a user's kernel might name.
        let is_minimal = nvrtc.version >= (12, 4) && super::wgmma::hint_in(request.source).is_some();
        options.extend(is_minimal.then(|| "--minimal".to_owned()));
        // Its own cache would hold all of Ketch's again, and would start the driver in every child.
        options.extend((nvrtc.version >= (12, 9)).then(|| "--no-cache".to_owned()));
        let job = Compilation { file_name: format!("{entry}.cu"), text: self.text(request), options };
        nvrtc.run(matches!(self, Self::Ptx), &job).map_err(|Refusal { status, log }| match status {
            ERROR_INVALID_OPTION => Error::Unavailable(format!("{} cannot compile for {}", nvrtc.name(), request.arch)),
            _ => Error::Compile { entry, log: format!("{log}(NVRTC error {status})") },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Needs;

    #[test]
    fn a_driver_older_than_nvrtc_is_named_with_the_package_that_suits_it() {
        let message = |driver| Needs { capability: None, driver }.unmet(&[]).to_string();
        let old = message(Some(12));
        assert!(old.contains("the driver is for CUDA 12") && old.contains("nvrtc-cu12"), "{old}");
        assert!(!message(None).contains("the driver"));
    }
}
