//! Gives the child processes each vendor's compiler.

use std::ffi::{OsStr, OsString};

use crate::child::{self, Tool};
use crate::{cuda, hip};

/// Lets compilers run in further processes of this program, which `command` starts. In such a process, this does that
/// work and never returns, so it must be the first thing that `main` does.
pub fn isolate_compiler(command: Vec<OsString>, first_argument: Option<&OsStr>) {
    child::enable(command, first_argument, |tool, job| match tool {
        Tool::Hiprtc(path) => hip::compile_for_parent(path, job),
        Tool::Cubin(path) => cuda::compile_for_parent(path, false, job),
        Tool::Ptx(path) => cuda::compile_for_parent(path, true, job),
    });
}
