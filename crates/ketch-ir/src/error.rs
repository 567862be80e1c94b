//! What can go wrong in building a tensor or a graph.

/// A tensor or node that breaks the IR's rules.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The operands, attributes or result do not fit together.
    #[error("{0}")]
    Invalid(String),
    /// A tensor is too large to address or to allocate.
    #[error("{0}")]
    TooLarge(String),
    /// A user's operator failed.
    #[error("{0}")]
    Custom(String),
}

/// The result of building a tensor or a graph.
pub type Result<T> = std::result::Result<T, Error>;

/// Returns [`Error::Invalid`] with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;
