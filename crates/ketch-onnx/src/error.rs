//! Why a model cannot be read or imported.

use std::any::Any;
use std::fmt::Display;
use std::sync::Arc;

/// A failure, with a message that names the file, node or input.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// What sort of failure it is.
    pub kind: ErrorKind,
    /// What went wrong, and where.
    pub message: String,
    pub(crate) signal: Option<Signal>,
}

/// Tells a caller further up what it can do about a failure.
#[derive(Clone, Debug)]
pub(crate) enum Signal {
    /// The node needs what is known only once the nodes before it have run.
    Cut,
    /// The node needs the elements of the graph's input at this position.
    Read(usize),
    /// The failure is a caller's own, on its way back there.
    Foreign(Arc<dyn Any + Send + Sync>),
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
    /// A variable of the environment is wrong.
    Setting,
}

/// The result of reading or importing a model.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string(), signal: None }
    }

    /// Wraps the failure of a [`Machine`](crate::Machine) or of [`Surroundings`](crate::Surroundings).
    pub fn foreign(cause: impl Display + Any + Send + Sync) -> Self {
        Self::new(ErrorKind::Custom, &cause).signalling(Signal::Foreign(Arc::new(cause)))
    }

    /// What [`Self::foreign`] wrapped.
    pub fn as_foreign<E: Any>(&self) -> Option<&E> {
        if let Some(Signal::Foreign(cause)) = &self.signal { cause.downcast_ref() } else { None }
    }

    pub(crate) fn signalling(self, signal: Signal) -> Self {
        Self { signal: Some(signal), ..self }
    }

    /// Says where it happened.
    pub(crate) fn at(self, place: impl Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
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

/// Ends a segment before the node. Where a model cannot be cut, the subject is [`unsupported`].
macro_rules! cut {
    ($($subject:tt)+) => { $crate::error::unsupported!($($subject)+).signalling($crate::error::Signal::Cut) };
}

/// Returns an [`ErrorKind::Invalid`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error::invalid!($($message)+));
        }
    };
}

pub(crate) use {cut, ensure, invalid, unsupported};
