//! hiprtc, which compiles with the simulator's prelude in place of AMD's. Programs are independent of one another.

use std::ffi::{CStr, c_char};
use std::{process, ptr, slice, str};

use ketch_device::{Arch, Cache, Request, Toolchain};

const MAGIC: &[u8] = b"\x7fELFhip\0";
const COMPILATION_FAILED: i32 = 6;

/// After [`MAGIC`]: a C string with the architecture, entry, threads and length, and then the simulator's code.
pub struct CodeObject<'a> {
    pub arch: Arch,
    pub entry: &'a str,
    pub most_threads: usize,
    pub code: &'a [u8],
}

impl CodeObject<'_> {
    /// # Safety
    /// A whole code object lies there, of this kind or a real one.
    pub unsafe fn read(image: *const u8) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            (slice::from_raw_parts(image, MAGIC.len()) == MAGIC).then_some(())?;
            let head = CStr::from_ptr(image.add(MAGIC.len()).cast()).to_str().ok()?;
            let [arch, entry, threads, length] = head.split(' ').collect::<Vec<_>>()[..] else { return None };
            let code = slice::from_raw_parts(image.add(MAGIC.len() + head.len() + 1), length.parse().ok()?);
            Some(Self { arch: arch.parse().ok()?, entry, most_threads: threads.parse().ok()?, code })
        }
    }
}

pub struct Program {
    text: String,
    name: String,
    log: String,
    code: Vec<u8>,
}

fn compile(Program { text, name, .. }: &Program, options: &[&str]) -> Result<Vec<u8>, String> {
    let arch = options.iter().find_map(|option| option.strip_prefix("--offload-arch=")?.parse().ok());
    // As the real one does.
    let arch = arch.filter(|_| !crate::is_to_fail("hiprtcCompileProgram")).unwrap_or_else(|| process::abort());
    let Some((_, source)) = text.split_once("#line 1\n") else {
        return Err(if text.contains("HIP_VERSION_MAJOR") { "warning: version=7.0.0" } else { "no prelude" }.to_owned());
    };
    let entry = name.trim_end_matches(".hip");
    let code = Toolchain::Host.compile(&Request { source, entry, arch }, &Cache::default());
    let code = code.map_err(|error| error.to_string())?;
    // The simulator holds a launch to a bound that is not a plain number.
    let bound = source.split("KERNEL(").nth(1).and_then(|rest| rest.split(',').next()?.parse().ok()).unwrap_or(1024);
    Ok([MAGIC, format!("{arch} {entry} {bound} {}\0", code.len()).as_bytes(), &code].concat())
}

/// Exports functions that need no state, and so may run side by side.
macro_rules! stateless {
    ($(fn $name:ident($($argument:ident: $ty:ty),*) $body:block)+) => {
        $(#[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $ty),*) -> i32 {
            // SAFETY: the caller passes pointers as hiprtc.h describes them.
            unsafe { $body };
            0
        })+
    };
}

stateless! {
    fn hiprtcCreateProgram(
        program: *mut *mut Program, text: *const c_char, name: *const c_char, headers: i32, _texts: usize, _names: usize
    ) {
        assert_eq!(headers, 0);
        let [text, name] = [text, name].map(|string| CStr::from_ptr(string).to_str().unwrap().to_owned());
        *program = Box::into_raw(Box::new(Program { text, name, log: String::new(), code: Vec::new() }));
    }
    fn hiprtcDestroyProgram(program: *mut *mut Program) { drop(Box::from_raw(ptr::replace(program, ptr::null_mut()))) }
    fn hiprtcCompileProgram(program: &mut Program, count: i32, options: *const *const c_char) {
        let options = slice::from_raw_parts(options, count as usize).iter();
        match compile(program, &options.map(|&option| CStr::from_ptr(option).to_str().unwrap()).collect::<Vec<_>>()) {
            Ok(code) => program.code = code,
            Err(log) => {
                program.log = log;
                return COMPILATION_FAILED;
            }
        }
    }
    fn hiprtcGetProgramLogSize(program: &Program, size: *mut usize) { *size = program.log.len() }
    fn hiprtcGetProgramLog(program: &Program, log: *mut u8) { log.copy_from(program.log.as_ptr(), program.log.len()) }
    fn hiprtcGetCodeSize(program: &Program, size: *mut usize) { *size = program.code.len() }
    fn hiprtcGetCode(program: &Program, code: *mut u8) { code.copy_from(program.code.as_ptr(), program.code.len()) }
}
