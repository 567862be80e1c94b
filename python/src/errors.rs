//! Ketch's errors as the exceptions in `ketch._errors`.

use ketch::ErrorKind;
use pyo3::prelude::*;

pub fn exception(kind: ErrorKind, message: impl ToString) -> PyErr {
    let class = match kind {
        ErrorKind::Io => "FileError",
        ErrorKind::InvalidModel => "InvalidModelError",
        ErrorKind::Unsupported => "UnsupportedError",
        ErrorKind::InvalidInput => "InvalidInputError",
        ErrorKind::Unavailable => "UnavailableError",
        ErrorKind::OutOfMemory => "OutOfMemoryError",
        ErrorKind::Device => "DeviceError",
        ErrorKind::DeviceLost => "DeviceLostError",
        ErrorKind::Stopped => "DeadlineError",
        _ => "KetchError",
    };
    let make =
        |py: Python<'_>| py.import("ketch._errors")?.call_method1(class, (message.to_string(),)).map(PyErr::from_value);
    Python::attach(make).unwrap_or_else(|failure| failure)
}

pub fn bad_input(message: impl ToString) -> PyErr {
    exception(ErrorKind::InvalidInput, message)
}

pub trait Raise<T> {
    fn raise(self) -> PyResult<T>;
}

impl<T> Raise<T> for ketch::Result<T> {
    fn raise(self) -> PyResult<T> {
        self.map_err(|error| exception(error.kind(), error))
    }
}
