//! Ctrl-C and deadlines, while the GIL is released.

use std::panic::resume_unwind;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use ketch::{ErrorKind, Session};
use pyo3::prelude::*;

use crate::errors::{Raise, exception};

const POLL: Duration = Duration::from_millis(50);

/// Why a run should stop.
#[derive(Clone, Default)]
pub struct Stop(Arc<Mutex<Option<PyErr>>>);

impl Stop {
    fn slot(&self) -> std::sync::MutexGuard<'_, Option<PyErr>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has the session's next run end at a signal or after a time. Python handles signals only in its main thread.
    pub fn watch(&self, session: &mut Session, timeout: Option<Duration>, on_callers_thread: bool) {
        let (stop, start) = (self.clone(), Instant::now());
        let mut polled = start;
        session.stop_when(move || {
            if on_callers_thread && polled.elapsed() > POLL {
                polled = Instant::now();
                let raised = Python::attach(|py| py.check_signals()).err();
                *stop.slot() = raised;
            }
            stop.slot().is_some() || timeout.is_some_and(|timeout| start.elapsed() > timeout)
        });
    }

    pub fn explain<T>(&self, outcome: ketch::Result<T>) -> PyResult<T> {
        match outcome {
            Err(error) if error.kind() == ErrorKind::Stopped => {
                let raised = self.slot().take();
                Err(raised.unwrap_or_else(|| exception(error.kind(), "the run took longer than the session's timeout")))
            }
            outcome => outcome.raise(),
        }
    }

    /// Does work that may compile on another thread. After a signal, that goes on alone until it can stop.
    pub fn aside<T: Send + 'static>(&self, py: Python<'_>, work: impl FnOnce() -> T + Send + 'static) -> PyResult<T> {
        let (sender, mut receiver) = mpsc::channel();
        // As deep as a main thread's.
        let worker = thread::Builder::new().stack_size(8 << 20).spawn(move || _ = sender.send(work()))?;
        loop {
            let waiting = &mut receiver;
            match py.detach(move || waiting.recv_timeout(POLL)) {
                Ok(result) => return Ok(result),
                Err(RecvTimeoutError::Disconnected) => resume_unwind(worker.join().err().unwrap_or(Box::new(()))),
                Err(RecvTimeoutError::Timeout) => {
                    py.check_signals().inspect_err(|signal| *self.slot() = Some(signal.clone_ref(py)))?;
                }
            }
        }
    }
}
