//! NVIDIA's run-time compiler.

use std::ffi::{c_char, c_int};
use std::path::Path;
use std::sync::OnceLock;

use libloading::Library;

use super::driver::Driver;
use super::search;
use crate::library::{function_table, reason};
use crate::rtc::{Job, Refusal, Rtc};
use crate::toolchain::Compiler;
use crate::{Arch, Error, Request, Result};

const PRELUDE: &str = include_str!("prelude.cuh");
/// The major versions that will do, the best first, each with its package on PyPI.
const VERSIONS: [(c_int, &str); 2] = [(13, "nvidia-cuda-nvrtc"), (12, "nvidia-cuda-nvrtc-cu12")];
const ERROR_INVALID_OPTION: c_int = 5;

function_table! {
    /// As `nvrtc.h` declares them.
    struct Functions {
        fn nvrtcVersion(major: *mut c_int, minor: *mut c_int);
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
    version: String,
    _libraries: Vec<Library>,
}

/// `old_driver` is the driver's version of CUDA, if that rules the latest NVRTC out.
fn not_found(old_driver: Option<c_int>, broken: &str) -> Error {
    let (major, package) = VERSIONS[usize::from(old_driver.is_some())];
    let why = old_driver.map(|driver| format!(" (the driver is for CUDA {driver}, and cannot use a later NVRTC)"));
    Error::Unavailable(format!(
        "NVRTC, NVIDIA's kernel compiler, was not found{broken}{}: run `pip install {package}`, \
         or set CUDA_HOME to a CUDA {major} toolkit",
        why.unwrap_or_default()
    ))
}

impl Nvrtc {
    fn get() -> Result<&'static Self> {
        static NVRTC: OnceLock<Result<Nvrtc>> = OnceLock::new();
        NVRTC.get_or_init(Self::find).as_ref().map_err(Error::clone)
    }

    fn find() -> Result<Self> {
        // A driver refuses code from a later major version.
        let old_driver = Driver::started_version().filter(|&driver| driver < VERSIONS[0].0);
        let versions = &VERSIONS[usize::from(old_driver.is_some())..];
        let mut broken = String::new();
        for folder in search::folders("cuda_nvrtc") {
            let by_loader = folder.as_os_str().is_empty();
            let paths = versions.iter().map(|(major, _)| folder.join(format!("libnvrtc.so.{major}")));
            for path in paths.filter(|path| by_loader || path.exists()) {
                match Self::open(&folder, &path) {
                    Ok(nvrtc) => return Ok(nvrtc),
                    Err(_) if by_loader => {}
                    Err(why) => broken += &format!(" ({why})"),
                }
            }
        }
        Err(not_found(old_driver, &broken))
    }

    fn open(folder: &Path, path: &Path) -> std::result::Result<Self, String> {
        // SAFETY: loading NVIDIA's libraries has no precondition, the table follows nvrtc.h, and they are kept with it.
        unsafe {
            let library = Library::new(path).map_err(|error| reason(&error))?;
            let functions = Functions::load(&library).map_err(|name| format!("{} lacks {name}", path.display()))?;
            let (mut major, mut minor) = (0, 0);
            (functions.nvrtcVersion)(&mut major, &mut minor);
            // NVRTC opens this by its bare name, which finds it outside the loader's path only once it is loaded.
            let builtins = Library::new(folder.join(format!("libnvrtc-builtins.so.{major}.{minor}")));
            tracing::debug!("using NVRTC {major}.{minor} from {}", path.display());
            let _libraries = builtins.into_iter().chain([library]).collect();
            let rtc = Rtc {
                create: functions.nvrtcCreateProgram,
                compile: functions.nvrtcCompileProgram,
                destroy: functions.nvrtcDestroyProgram,
                log: (functions.nvrtcGetProgramLogSize, functions.nvrtcGetProgramLog),
                code: (functions.nvrtcGetCUBINSize, functions.nvrtcGetCUBIN),
            };
            let to_ptx = Rtc { code: (functions.nvrtcGetPTXSize, functions.nvrtcGetPTX), ..rtc };
            Ok(Self { rtc, to_ptx, version: format!("NVRTC {major}.{minor}"), _libraries })
        }
    }
}

/// What NVRTC's optimiser makes of a kernel, for tests that check its work.
pub fn nvrtc_ptx(request: &Request<'_>) -> Result<String> {
    // A virtual architecture stops it before the assembler.
    let options =
        NvrtcCompiler.options(request.arch).iter().map(|option| option.replace("=sm_", "=compute_")).collect();
    let job = Job { file_name: format!("{}.cu", request.entry), text: NvrtcCompiler.text(request), options };
    match Nvrtc::get()?.to_ptx.run(&job) {
        Ok(ptx) => Ok(String::from_utf8_lossy(&ptx).into_owned()),
        Err(Refusal { log, .. }) => Err(Error::Compile { entry: request.entry.to_owned(), log }),
    }
}

pub(crate) struct NvrtcCompiler;

impl Compiler for NvrtcCompiler {
    fn version(&self) -> Result<String> {
        Ok(Nvrtc::get()?.version.clone())
    }

    fn text(&self, request: &Request<'_>) -> String {
        format!("{PRELUDE}{}#line 1\n{}", super::FRAGMENTS, request.source)
    }

    fn options(&self, arch: Arch) -> Vec<String> {
        // Generic lambdas cannot be marked as device code.
        vec![
            format!("--gpu-architecture={arch}"),
            "--std=c++17".to_owned(),
            "--device-as-default-execution-space".to_owned(),
        ]
    }

    fn compile(&self, request: &Request<'_>) -> Result<Vec<u8>> {
        let Nvrtc { rtc, version, .. } = Nvrtc::get()?;
        let (entry, options) = (request.entry.to_owned(), self.options(request.arch));
        let job = Job { file_name: format!("{entry}.cu"), text: self.text(request), options };
        rtc.run(&job).map_err(|Refusal { status, log }| match status {
            ERROR_INVALID_OPTION => Error::Unavailable(format!(
                "{version} cannot compile for {}: GPUs before sm_75 need NVRTC 12 \
                 (`pip install nvidia-cuda-nvrtc-cu12`), and the newest need the newest NVRTC",
                request.arch
            )),
            _ => Error::Compile { entry, log: format!("{log}(NVRTC error {status})") },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::not_found;

    #[test]
    fn a_driver_older_than_nvrtc_is_named_with_the_package_that_suits_it() {
        let message = not_found(Some(12), "").to_string();
        assert!(message.contains("the driver is for CUDA 12") && message.contains("nvrtc-cu12"), "{message}");
        assert!(!not_found(None, "").to_string().contains("the driver"));
    }
}
