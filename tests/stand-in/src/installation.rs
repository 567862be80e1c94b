//! Folders in which the stand-in has the vendors' names.

use std::ffi::CStr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, mem, thread};

use libloading::Library;
use tempfile::TempDir;

/// The stand-in as a shared library.
///
/// # Panics
/// Unless it is called from a test that depends on this crate.
pub fn library_file() -> PathBuf {
    let library = env::current_exe().unwrap().with_file_name("libketch_stand_in.so");
    assert!(library.exists(), "{library:?} has not been built");
    library
}

/// The version in the name of the file that this code was loaded from, as in `libnvrtc.so.12.9`.
pub(crate) fn own_version() -> Option<(i32, i32)> {
    // SAFETY: the call fills the struct, whose file name lasts as long as this code.
    let file = unsafe {
        let mut info: libc::Dl_info = mem::zeroed();
        libc::dladdr(own_version as *const _, &mut info);
        fs::canonicalize(CStr::from_ptr(info.dli_fname).to_str().ok()?).ok()?
    };
    let mut parts = file.to_str()?.rsplit_once(".so.")?.1.split('.').map(|part| part.parse().ok());
    Some((parts.next()??, parts.next()??))
}

/// A temporary folder with libraries in its `lib`. Its methods panic if they cannot write there.
pub struct Installation(TempDir);

impl Installation {
    /// The stand-in under one name.
    pub fn link_only(name: &str) -> Self {
        let root = Self(tempfile::tempdir().unwrap());
        root.link(name);
        root
    }

    /// ROCm 7.
    pub fn rocm() -> Self {
        let root = Self::link_only("lib/libamdhip64.so.7");
        for name in ["hiprtc.so.7", "amd_comgr.so.3", "rocblas.so.5", "hipblaslt.so.1", "MIOpen.so.1"] {
            root.link(&format!("lib/lib{name}"));
        }
        root
    }

    /// The driver for a version of CUDA, with no NVRTC. One before 12.3 lacks the functions that came then.
    pub fn cuda(version: &str) -> Self {
        let root = Self(tempfile::tempdir().unwrap());
        let file = root.add_version("lib/libcuda.so.1", version);
        if version < "12.3" {
            let mut bytes = fs::read(&file).unwrap();
            for name in [&b"cuStreamGetCaptureInfo_v3\0"[..], b"cuGraphAddDependencies_v2\0"] {
                let places: Vec<_> =
                    (0..bytes.len()).filter(|&at| bytes[at] == b'c' && bytes[at..].starts_with(name)).collect();
                places.into_iter().for_each(|at| bytes[at] = b'_');
            }
            fs::write(file, bytes).unwrap();
        }
        root
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    fn vacant(&self, name: &str) -> PathBuf {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        _ = fs::remove_file(&path);
        path
    }

    /// Gives the stand-in a further name. All such names share one state.
    pub fn link(&self, name: &str) {
        symlink(library_file(), self.vacant(name)).unwrap();
    }

    /// Adds a copy that claims a version, with a link of this name to it, and gives the copy's path.
    pub fn add_version(&self, name: &str, version: &str) -> PathBuf {
        let file = self.vacant(&format!("{}.so.{version}", name.split_once(".so").unwrap().0));
        fs::copy(library_file(), &file).unwrap();
        symlink(&file, self.vacant(name)).unwrap();
        file
    }

    /// Has a program find these libraries before any others, with `failing` as `KETCH_STAND_IN_FAILS`.
    pub fn offer_to<'a>(&self, command: &'a mut Command, failing: &str) -> &'a mut Command {
        command.envs(["ROCM_PATH", "CUDA_HOME", "VIRTUAL_ENV"].map(|name| (name, self.path())));
        // Its code must not be taken for that of a real compiler with the same version.
        command.env("KETCH_CACHE", library_file().with_file_name("stand-in-cache"));
        command.env("LD_LIBRARY_PATH", self.path().join("lib")).env("KETCH_STAND_IN_FAILS", failing)
    }

    /// A process loads only one driver, so this runs the calling test again in another, which finds the stand-in.
    pub fn run_test(install: impl FnOnce() -> Self, failing: &str, test: impl FnOnce()) {
        if let Some(planned) = env::var_os("KETCH_STAND_IN_FAILS") {
            // The test may come here once for each failure.
            return if planned == failing {
                test()
            };
        }
        let (root, mut command) = (install(), Command::new(env::current_exe().unwrap()));
        let done = root.offer_to(&mut command, failing).args(["--exact", thread::current().name().unwrap()]).output();
        let done = done.unwrap();
        let said = String::from_utf8([done.stdout, done.stderr].concat()).unwrap();
        assert!(done.status.success() && said.contains("1 passed"), "{failing}: {said}");
    }
}

/// Lets a test call the stand-in as another library in the process would.
pub struct Neighbour(mem::ManuallyDrop<Library>);

impl Neighbour {
    /// Loads a file, or finds a name on the loader's path.
    pub fn open(name: &str) -> Self {
        // SAFETY: loading the stand-in has no precondition.
        Self(mem::ManuallyDrop::new(unsafe { Library::new(name) }.unwrap()))
    }

    /// Calls a function, and gives its status.
    ///
    /// # Safety
    /// The function takes only integers and pointers, and these are right for it.
    pub unsafe fn call(&self, function: &str, arguments: &[usize]) -> i32 {
        let [a, b, c] = [0, 1, 2].map(|position| arguments.get(position).copied().unwrap_or(0));
        // SAFETY: the caller's promise. Arguments that a function does not take lie in registers that it ignores.
        unsafe { self.0.get::<unsafe extern "C" fn(usize, usize, usize) -> i32>(function).unwrap()(a, b, c) }
    }

    /// The calls of a function so far, or its `live objects`, `spinning waits`, `streaming windows` or `programmatic edges`.
    pub fn count(&self, what: &CStr) -> usize {
        let mut count = 0;
        // SAFETY: the function reads a string and writes one number.
        unsafe { self.call("standInCount", &[what.as_ptr() as usize, &raw mut count as usize]) };
        count
    }
}
