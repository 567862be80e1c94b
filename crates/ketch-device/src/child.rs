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
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::{Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ketch_process::PerProcess;

use crate::lock;
use crate::rtc::{Answer, Compilation, Refusal};

const ARGUMENT: &str = "--serve-compiler";
/// What a child says first. The program's files may have been upgraded since the parent started.
const GREETING: &[u8] = concat!("Ketch ", env!("CARGO_PKG_VERSION")).as_bytes();
/// A child holds the whole compiler in memory, so it does not stay for long with nothing to do. It also has this long to start.
const PATIENCE: Duration = Duration::from_secs(5);

/// The program and the arguments that start a child, if children are used.
static COMMAND: OnceLock<Vec<OsString>> = OnceLock::new();
/// The children that wait for work. A forked process must not talk to its parent's.
static IDLE: PerProcess<Mutex<Vec<Child>>> = PerProcess::new(Mutex::default);

/// The compiler that a child is to use, at the path that the parent chose.
pub(crate) enum Tool {
    Hiprtc(PathBuf),
    /// These two are NVRTC.
    Cubin(PathBuf),
    Ptx(PathBuf),
}

impl Tool {
    fn spelled(&self) -> [&[u8]; 2] {
        match self {
            Self::Hiprtc(path) => [b"hiprtc", path.as_os_str().as_bytes()],
            Self::Cubin(path) => [b"cubin", path.as_os_str().as_bytes()],
            Self::Ptx(path) => [b"ptx", path.as_os_str().as_bytes()],
        }
    }

    fn read(name: &[u8], path: Vec<u8>) -> Self {
        let path = OsString::from_vec(path).into();
        match name {
            b"cubin" => Self::Cubin(path),
            b"ptx" => Self::Ptx(path),
            _ => Self::Hiprtc(path),
        }
    }
}

/// Does a job in a child, or says why there is no compiler.
pub(crate) type Compile = fn(&Tool, &Compilation) -> crate::Result<Answer>;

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
    ketch_process::retain_heap();
    send(&mut parent, &[GREETING])?;
    while let Ok(parts) = receive(&mut parent) {
        let mut parts = parts.into_iter();
        let tool = Tool::read(&parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        let mut parts = parts.map(|part| String::from_utf8_lossy(&part).into_owned());
        let mut next = || parts.next().unwrap_or_default();
        let job = Compilation { file_name: next(), text: next(), options: parts.collect() };
        match compile(&tool, &job) {
            Ok(Ok(code)) => send(&mut parent, &[&code]),
            Ok(Err(Refusal { status, log })) => send(&mut parent, &[&status.to_le_bytes(), log.as_bytes()]),
            Err(_) => send(&mut parent, &[]),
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
    id: u32,
    /// Waits for its end, so that it is never left a zombie.
    reaper: JoinHandle<io::Result<ExitStatus>>,
    socket: UnixStream,
    /// Its standard error.
    errors: File,
}

impl Child {
    fn start((program, arguments): (&OsString, &[OsString])) -> io::Result<Self> {
        let ((mut socket, other_end), errors) = (UnixStream::pair()?, tempfile::tempfile()?);
        let mut process = Command::new(program)
            .args(arguments)
            .arg(ARGUMENT)
            .stdin(OwnedFd::from(other_end))
            .stdout(Stdio::null())
            .stderr(errors.try_clone()?)
            .spawn()?;
        let id = process.id();
        let reaper = thread::Builder::new().name("ketch-reaper".to_owned()).spawn(move || {
            let status = process.wait();
            lock(IDLE.get()).retain(|child| child.id != id);
            status
        })?;
        socket.set_read_timeout(Some(PATIENCE))?;
        if receive(&mut socket)? != [GREETING] {
            return Err(io::Error::other("it is of another version"));
        }
        socket.set_read_timeout(None)?;
        tracing::debug!("started a compiler's process");
        Ok(Self { id, reaper, socket, errors })
    }

    /// There is no answer if the child cannot load the compiler.
    fn ask(&mut self, tool: &Tool, job: &Compilation) -> io::Result<Option<Answer>> {
        let parts = [&job.file_name, &job.text].into_iter().chain(&job.options);
        send(&mut self.socket, &tool.spelled().into_iter().chain(parts.map(String::as_bytes)).collect::<Vec<_>>())?;
        let mut answer = receive(&mut self.socket)?;
        Ok(answer.pop().map(|last| match answer.first().and_then(|status| status.first_chunk()) {
            Some(&status) => {
                Err(Refusal { status: i32::from_le_bytes(status), log: String::from_utf8_lossy(&last).into() })
            }
            None => Ok(last),
        }))
    }

    /// Waits for one that has stopped answering, and says how it ended.
    fn ending(self) -> String {
        let Self { reaper, socket, mut errors, .. } = self;
        drop(socket);
        let status = reaper.join().unwrap_or_else(|_| Err(io::ErrorKind::Other.into()));
        let status = status.map_or_else(|why| why.to_string(), |status| status.to_string());
        let mut said = Vec::new();
        let _ = errors.rewind().and_then(|()| errors.read_to_end(&mut said));
        format!("process died ({status})\n{}", String::from_utf8_lossy(&said))
    }
}

/// The compiler's answer, or what became of its process. It is `None` if no child can take the job, which the caller then
/// does itself, with the same result.
pub(crate) fn run(tool: &Tool, job: &Compilation) -> Option<Result<Answer, String>> {
    let command = COMMAND.get()?.split_first()?;
    let start = || Child::start(command).inspect_err(|why| tracing::debug!("no compiler's process starts: {why}")).ok();
    loop {
        let waiting = lock(IDLE.get()).pop();
        let is_new = waiting.is_none();
        let mut child = waiting.or_else(start)?;
        if let Ok(answer) = child.ask(tool, job) {
            lock(IDLE.get()).push(child);
            return answer.map(Ok);
        }
        // One that was waiting may just have left.
        let ending = child.ending();
        if is_new {
            return Some(Err(ending));
        }
    }
}
