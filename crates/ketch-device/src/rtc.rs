//! What NVRTC and hiprtc have in common: the same calls, under other names.

use std::ffi::{CStr, CString, NulError, c_char, c_int};
use std::ptr;

type Strings = *const *const c_char;
/// The function that gives the size of one of a program's results, and the one that reads it.
type Reader = (unsafe extern "C" fn(usize, *mut usize) -> c_int, unsafe extern "C" fn(usize, *mut c_char) -> c_int);

/// The functions of a library that stays loaded.
pub(crate) struct Rtc {
    pub create: unsafe extern "C" fn(*mut usize, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int,
    pub compile: unsafe extern "C" fn(usize, c_int, Strings) -> c_int,
    pub destroy: unsafe extern "C" fn(*mut usize) -> c_int,
    pub log: Reader,
    pub code: Reader,
}

/// All that one compilation reads.
#[derive(Clone)]
pub(crate) struct Compilation {
    pub file_name: String,
    pub text: String,
    pub options: Vec<String>,
}

/// What a compiler makes of a job.
pub(crate) type Answer = Result<Vec<u8>, Refusal>;

pub(crate) struct Refusal {
    pub status: c_int,
    pub log: String,
}

impl Rtc {
    pub fn run(&self, job: &Compilation) -> Answer {
        self.run_with(job, None)
    }

    /// With an empty header of a given name.
    pub fn run_with(&self, job: &Compilation, header: Option<&CStr>) -> Answer {
        let strings = [&job.text, &job.file_name].into_iter().chain(&job.options);
        let strings: Result<Vec<_>, NulError> = strings.map(|text| CString::new(text.as_str())).collect();
        let strings = strings.map_err(|_| Refusal { status: -1, log: "the source holds a zero byte ".to_owned() })?;
        let strings: Vec<_> = strings.iter().map(|text| text.as_ptr()).collect();
        let (mut program, text, name) = (0, c"\n".as_ptr(), header.map(CStr::as_ptr));
        let (texts, names) = name.as_ref().map_or((ptr::null(), ptr::null()), |name| (&raw const text, name));
        // SAFETY: the strings outlive the program, which is destroyed after its last use.
        unsafe {
            let status = (self.create)(&mut program, strings[0], strings[1], header.is_some().into(), texts, names);
            if status != 0 {
                return Err(Refusal { status, log: String::new() });
            }
            let status = (self.compile)(program, job.options.len() as c_int, strings[2..].as_ptr());
            let code = (status == 0).then(|| fetch(program, self.code)).flatten().ok_or_else(|| {
                let log = fetch(program, self.log).unwrap_or_default();
                Refusal { status, log: String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned() }
            });
            (self.destroy)(&mut program);
            code
        }
    }
}

/// # Safety
/// The program is live.
unsafe fn fetch(program: usize, (size, read): Reader) -> Option<Vec<u8>> {
    let mut length = 0;
    // SAFETY: the caller's promise. There is room for a final zero, whether or not the size counts it.
    unsafe {
        if size(program, &mut length) != 0 || length == 0 {
            return None;
        }
        let mut bytes = vec![0u8; length + 1];
        let status = read(program, bytes.as_mut_ptr().cast());
        bytes.truncate(length);
        (status == 0).then_some(bytes)
    }
}
