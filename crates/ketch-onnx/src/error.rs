//! Why a model cannot be read or imported.

use std::fmt::Display;

/// A failure, with a message that names the file, node or input.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// What sort of failure it is.
    pub kind: ErrorKind,
    /// What went wrong, and where.
    pub message: String,
}

/// The sorts of failure that callers treat differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A file cannot be read.
    Io,
    /// The model breaks ONNX's rules, or does not fit the given input types.
    Invalid,
    /// The model may be right, but Ketch cannot run it.
    Unsupported,
    /// A shape or a branch depends on an input's elements, which were not given.
    NeedsInput,
    /// A user's rule refused a node.
    Custom,
}

/// The result of reading or importing a model.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// Says where it happened.
    pub(crate) fn at(self, place: impl Display) -> Self {
        Self::new(self.kind, format_args!("{place}: {}", self.message))
    }
}

impl From<ketch_ir::Error> for Error {
    fn from(error: ketch_ir::Error) -> Self {
        let too_large = matches!(error, ketch_ir::Error::TooLarge(_));
        Self::new(if too_large { ErrorKind::Unsupported } else { ErrorKind::Invalid }, error)
    }
}

/// An [`ErrorKind::Invalid`] with a formatted message.
macro_rules! invalid {
    ($($message:tt)+) => { $crate::Error::new($crate::ErrorKind::Invalid, format!($($message)+)) };
}

/// An [`ErrorKind::Unsupported`] that says the formatted subject is not supported.
macro_rules! unsupported {
    ($($subject:tt)+) => {
        $crate::Error::new($crate::ErrorKind::Unsupported, format!($($subject)+) + " is not supported")
    };
}

/// Returns an [`ErrorKind::Invalid`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error::invalid!($($message)+));
        }
    };
}

pub(crate) use {ensure, invalid, unsupported};
