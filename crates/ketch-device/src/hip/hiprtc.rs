//! AMD's run-time compiler.

use std::ffi::{c_char, c_int};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::{search, support};
use crate::child::{self, Tool};
use crate::compiler::Compiler;
use crate::library::function_table;
use crate::rtc::{Answer, Compilation, Refusal, Rtc};
use crate::{Arch, Error, Request, Result};

const PRELUDE: &str = include_str!("prelude.h");
pub const FRAGMENTS: &str = include_str!("fragments.h");

const NO_HEADER: &str = "--hiprtc-no-builtin-header";

/// Makes the compiler name its version, which `hiprtcVersion` does not give.
const VERSION_PROBE: &str = "#define TEXT(x) #x\n#define EXPANDED(x) TEXT(x)\n\
    #pragma message(\"version=\" EXPANDED(HIP_VERSION_MAJOR.HIP_VERSION_MINOR.HIP_VERSION_PATCH))\n#error\n";

function_table! {
    /// As `hiprtc.h` declares them.
    struct Functions {
        fn hiprtcCreateProgram(
            program: *mut usize, source: *const c_char, name: *const c_char, header_count: c_int,
            headers: *const *const c_char, header_names: *const *const c_char
        );
        fn hiprtcDestroyProgram(program: *mut usize);
        fn hiprtcCompileProgram(program: usize, option_count: c_int, options: *const *const c_char);
        fn hiprtcGetProgramLogSize(program: usize, size: *mut usize);
        fn hiprtcGetProgramLog(program: usize, log: *mut c_char);
        fn hiprtcGetCodeSize(program: usize, size: *mut usize);
        fn hiprtcGetCode(program: usize, code: *mut c_char);
    }
}

pub fn library() -> Result<&'static Rtc> {
    first_loaded(|| search::candidates("hiprtc", &[7, 6]))
}

/// The process's one hiprtc, which is looked for among some files if it has none yet.
fn first_loaded(files: impl FnOnce() -> Vec<PathBuf>) -> Result<&'static Rtc> {
    static HIPRTC: OnceLock<Result<Rtc>> = OnceLock::new();
    let find = || {
        // SAFETY: the table follows hiprtc.h, and the library stays loaded.
        let found = search::find_among(files(), |library| unsafe { Functions::load(library) });
        let functions = found.map_err(|broken| {
            Error::Unavailable(format!(
                "hiprtc, AMD's kernel compiler, was not found{broken}: install the HIP runtime of ROCm 6 or 7, \
                 or set ROCM_PATH to it"
            ))
        })?;
        require_comgr(functions.hiprtcCompileProgram as usize)?;
        Ok(Rtc {
            create: functions.hiprtcCreateProgram,
            compile: functions.hiprtcCompileProgram,
            destroy: functions.hiprtcDestroyProgram,
            log: (functions.hiprtcGetProgramLogSize, functions.hiprtcGetProgramLog),
            code: (functions.hiprtcGetCodeSize, functions.hiprtcGetCode),
        })
    };
    HIPRTC.get_or_init(find).as_ref().map_err(Error::clone)
}

/// hiprtc loads the compiler proper only when it first needs it, and dies of a segmentation fault if that fails.
fn require_comgr(function: usize) -> Result<()> {
    let majors: &[u32] = match version_of_file(function) {
        Some(version) if version < [6, 4, 0] => &[2],
        Some(_) => &[3],
        None => &[3, 2],
    };
    search::find("amd_comgr", majors, |_| Ok(())).map_err(|broken| {
        Error::Unavailable(format!(
            "hiprtc needs libamd_comgr.so.{}, which was not found{broken}: install ROCm's package `comgr` \
             (`libamd-comgr{0}` on Debian)",
            majors[0]
        ))
    })
}

/// Compiles in this process.
fn run_here(library: &Rtc, job: &Compilation) -> Answer {
    match library.run(job) {
        // ROCm 6.0 to 6.2 lack the option and always include their header, so an empty one takes its place.
        Err(Refusal { log, .. }) if log.contains(&format!("'{NO_HEADER}'")) => {
            let options = job.options.iter().filter(|option| *option != NO_HEADER).cloned().collect();
            library.run_with(&Compilation { options, ..job.clone() }, Some(c"hiprtc_runtime.h"))
        }
        outcome => outcome,
    }
}

pub(crate) fn compile_for_parent(path: &Path, job: &Compilation) -> Result<Answer> {
    Ok(run_here(first_loaded(|| vec![path.to_owned()])?, job))
}

fn run(job: &Compilation) -> Result<Answer> {
    let library = library()?;
    // A child's own search would not find what this process had loaded before, as PyTorch's ROCm is.
    let answer = search::file_of(library.compile as usize).and_then(|file| child::run(&Tool::Hiprtc(file), job));
    let answer = answer.unwrap_or_else(|| Ok(run_here(library, job)));
    Ok(answer.unwrap_or_else(|why| Err(Refusal { status: -1, log: format!("hiprtc's {why}") })))
}

/// The three numbers that follow the first `mark` that has them.
fn numbers_after(text: &str, mark: &str) -> Option<[u32; 3]> {
    text.split(mark).skip(1).find_map(|rest| {
        let mut parts = rest.split(|letter: char| !letter.is_ascii_digit()).map(|part| part.parse().ok());
        Some([parts.next()??, parts.next()??, parts.next()??])
    })
}

/// The name of the file that holds the library's code usually tells, and is quicker to ask than the compiler.
fn version_of_file(function: usize) -> Option<[u32; 3]> {
    numbers_after(search::file_of(function)?.to_str()?, "/libhiprtc.so.")
}

fn version() -> Result<[u32; 3]> {
    static VERSION: OnceLock<Result<[u32; 3]>> = OnceLock::new();
    let find = || {
        if let Some(version) = version_of_file(library()?.compile as usize) {
            return Ok(version);
        }
        let options = HiprtcCompiler.options(Arch::Amd { gfx: 0x900 });
        let probe = Compilation { file_name: "version.hip".to_owned(), text: VERSION_PROBE.to_owned(), options };
        let log = run(&probe)?.err().map(|refusal| refusal.log).unwrap_or_default();
        numbers_after(&log, "version=").ok_or_else(|| Error::Unavailable(format!("hiprtc does not work: {log}")))
    };
    VERSION.get_or_init(find).clone()
}

pub(crate) struct HiprtcCompiler;

impl Compiler for HiprtcCompiler {
    fn version(&self) -> Result<String> {
        version().map(|[major, minor, patch]| format!("hiprtc {major}.{minor}.{patch}"))
    }

    fn version_for(&self, arch: Arch) -> Result<String> {
        let [major, minor, _] = version()?;
        support::require_architecture(arch, (major, minor)).and_then(|()| self.version())
    }

    fn text(&self, request: &Request<'_>) -> String {
        let gfx = if let Arch::Amd { gfx } = request.arch { gfx } else { 0 };
        let guards = support::builtin_guards(request.source, gfx);
        format!("#define GFX {gfx:#x}\n{PRELUDE}{FRAGMENTS}{guards}#line 1\n{}", request.source)
    }

    fn options(&self, arch: Arch) -> Vec<String> {
        // `--hiprtc-no-builtin-header` also drops hiprtc's own `-nogpuinc`, without which clang includes HIP's headers.
        let fixed = ["-std=c++17", "-O3", NO_HEADER, "-nogpuinc", "-fno-strict-aliasing", "-Wno-c++11-narrowing", "-w"];
        [format!("--offload-arch={arch}")].into_iter().chain(fixed.map(str::to_owned)).collect()
    }

    fn compile(&self, request: &Request<'_>) -> Result<Vec<u8>> {
        let (entry, options) = (request.entry.to_owned(), self.options(request.arch));
        let job = Compilation { file_name: format!("{entry}.hip"), text: self.text(request), options };
        run(&job)?
            .map_err(|Refusal { status, log }| Error::Compile { entry, log: format!("{log}(hiprtc error {status})") })
    }
}
