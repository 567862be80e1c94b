//! Runs compilers in child processes. hiprtc can kill the one that it runs in, and compiles only one kernel at a time in
//! each. NVRTC parses only one at a time.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::iter;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{self, Command, Stdio};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use crate::lock;
use crate::rtc::{Compilation, Refusal};

const ARGUMENT: &str = "--serve-compiler";
/// A child holds the whole compiler in memory, so it does not stay for long with nothing to do.
const PATIENCE: Duration = Duration::from_secs(5);

/// The program and the arguments that start a child, if children are used.
static COMMAND: OnceLock<Vec<OsString>> = OnceLock::new();
/// The children that wait for work.
static IDLE: Mutex<Vec<Child>> = Mutex::new(Vec::new());

/// The compiler that a child is to use.
pub(crate) enum Tool {
    Hiprtc,
    /// NVRTC at the path that the parent chose.
    Cubin(PathBuf),
    Ptx(PathBuf),
}

impl Tool {
    fn spelled(&self) -> [&[u8]; 2] {
        match self {
            Self::Hiprtc => [b"hiprtc", b""],
            Self::Cubin(path) => [b"cubin", path.as_os_str().as_bytes()],
            Self::Ptx(path) => [b"ptx", path.as_os_str().as_bytes()],
        }
    }

    fn read(name: &[u8], path: Vec<u8>) -> Self {
        match name {
            b"cubin" => Self::Cubin(OsString::from_vec(path).into()),
            b"ptx" => Self::Ptx(OsString::from_vec(path).into()),
            _ => Self::Hiprtc,
        }
    }
}

/// Does a job in a child, or says why there is no compiler.
pub(crate) type Compile = fn(&Tool, &Compilation) -> crate::Result<Result<Vec<u8>, Refusal>>;

/// As [`crate::isolate_compiler`].
pub(crate) fn enable(command: Vec<OsString>, first_argument: Option<&OsStr>, compile: Compile) {
    if first_argument.is_some_and(|argument| argument == ARGUMENT) {
        let failure = serve(compile).err();
        failure.iter().for_each(|why| _ = writeln!(io::stderr(), "{why}"));
        process::exit(failure.is_some().into());
    }
    COMMAND.get_or_init(|| command);
}

fn serve(compile: Compile) -> io::Result<()> {
    let mut parent = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    while let Ok(parts) = receive(&mut parent) {
        let mut parts = parts.into_iter();
        let tool = Tool::read(&parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        let mut parts = parts.map(|part| String::from_utf8_lossy(&part).into_owned());
        let mut next = || parts.next().unwrap_or_default();
        let job = Compilation { file_name: next(), text: next(), options: parts.collect() };
        match compile(&tool, &job).map_err(io::Error::other)? {
            Ok(code) => send(&mut parent, &[&code]),
            Err(Refusal { status, log }) => send(&mut parent, &[&status.to_le_bytes(), log.as_bytes()]),
        }?;
        parent.set_read_timeout(Some(PATIENCE))?;
    }
    Ok(())
}

fn send(socket: &mut UnixStream, parts: &[&[u8]]) -> io::Result<()> {
    socket.write_all(&parts.len().to_le_bytes())?;
    parts.iter().try_for_each(|part| socket.write_all(&part.len().to_le_bytes()).and_then(|()| socket.write_all(part)))
}

fn receive(socket: &mut UnixStream) -> io::Result<Vec<Vec<u8>>> {
    fn number(socket: &mut UnixStream) -> io::Result<usize> {
        let mut bytes = [0; size_of::<usize>()];
        socket.read_exact(&mut bytes).map(|()| usize::from_le_bytes(bytes))
    }
    let count = number(socket)?;
    let part = || {
        let mut bytes = vec![0; number(socket)?];
        socket.read_exact(&mut bytes).map(|()| bytes)
    };
    iter::repeat_with(part).take(count).collect()
}

struct Child {
    process: process::Child,
    socket: UnixStream,
    /// Its standard error.
    errors: File,
}

impl Child {
    fn start((program, arguments): (&OsString, &[OsString])) -> io::Result<Self> {
        let ((socket, other_end), errors) = (UnixStream::pair()?, tempfile::tempfile()?);
        let mut command = Command::new(program);
        command.args(arguments).arg(ARGUMENT);
        command.stdin(OwnedFd::from(other_end)).stdout(Stdio::null()).stderr(errors.try_clone()?);
        let process = command.spawn()?;
        tracing::debug!("started a compiler's process");
        Ok(Self { process, socket, errors })
    }

    fn ask(&mut self, tool: &Tool, job: &Compilation) -> io::Result<Result<Vec<u8>, Refusal>> {
        let parts = [&job.file_name, &job.text].into_iter().chain(&job.options);
        send(&mut self.socket, &tool.spelled().into_iter().chain(parts.map(String::as_bytes)).collect::<Vec<_>>())?;
        let mut answer = receive(&mut self.socket)?;
        let last = answer.pop().unwrap_or_default();
        Ok(match answer.first().and_then(|status| status.first_chunk()) {
            Some(&status) => {
                Err(Refusal { status: i32::from_le_bytes(status), log: String::from_utf8_lossy(&last).into() })
            }
            None => Ok(last),
        })
    }

    /// Waits for one that has stopped answering, and says how it ended.
    fn ending(self) -> String {
        let Self { mut process, socket, mut errors } = self;
        drop(socket);
        let status = process.wait().map_or_else(|why| why.to_string(), |status| status.to_string());
        let mut said = Vec::new();
        let _ = errors.rewind().and_then(|()| errors.read_to_end(&mut said));
        format!("process died ({status})\n{}", String::from_utf8_lossy(&said))
    }
}

/// The compiler's answer, or what became of its process. It is `None` if children are not used.
pub(crate) fn run(tool: &Tool, job: &Compilation) -> Option<Result<Result<Vec<u8>, Refusal>, String>> {
    let command = COMMAND.get()?.split_first()?;
    loop {
        let waiting = lock(&IDLE).pop();
        let is_new = waiting.is_none();
        let mut child = match waiting.map_or_else(|| Child::start(command), Ok) {
            Ok(child) => child,
            Err(why) => return Some(Err(format!("process cannot be started: {why} "))),
        };
        if let Ok(answer) = child.ask(tool, job) {
            lock(&IDLE).push(child);
            return Some(Ok(answer));
        }
        // One that was waiting may just have left.
        let ending = child.ending();
        if is_new {
            return Some(Err(ending));
        }
    }
}
