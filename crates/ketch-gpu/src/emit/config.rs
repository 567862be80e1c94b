//! The typed contract between Rust and a kernel's files.
//!
//! A configuration is a struct, and each field's type decides how the kernel sees it:
//!
//! | Field | In the kernel |
//! |---|---|
//! | `tile_m: usize`, `along: bool`, `guard:` [`Enumerator`] | The constant `TILE_M`, `ALONG` or `GUARD` |
//! | `rows: Dim` | `args.rows`, an `Offset` that is a constant if the size is fixed |
//! | `totals:` [`Pointer`], `fault:` [`Fault`] | `args.totals`; `args.fault_status` and `args.fault_number` |
//! | `number:` [`Type`], `result:` [`Functor`] | The type `Number` or `Result` |
//! | `epsilon: Tensor` | `epsilon()`, which gives its one element |
//! | [`ChunkAddress`], [`Mapping`], [`Predicate`], [`Pointers`], [`Combiner`], [`Aliased`], [`Spans`] | A function of the field's name |
//! | `multiply:` [`Include`] | The header that `#include MULTIPLY` stands for |
//! | [`WgmmaColumns`] | Nothing. The compiler is spared the other widths of `wgmma`. |
//! | Another configuration | Its fields |
//! | `a:` [`Nested`] | The struct `A`, with those fields as static members. There a pointer is a function of `args`. |
//! | `None` | `Absent` for a functor, and nothing for the rest |
//!
//! None of these is a macro, so a name that is misspelt or missing does not compile.

use ketch_ir::{DType, Dim, Tensor};

use super::arguments::{Fault, Pointer, TensorMap};
use super::tree::{Aliased, ChunkAddress, Combiner, Functor, Mapping, Pointers, Predicate, Spans};

/// Defines a configuration: a struct that can become a [`Field`].
macro_rules! kernel_config {
    ($(#[$about:meta])* $visibility:vis struct $name:ident { $($(#[$doc:meta])* $field:ident: $ty:ty,)+ }) => {
        $(#[$about])*
        $visibility struct $name { $($(#[$doc])* pub $field: $ty,)+ }

        impl From<$name> for $crate::emit::Field {
            fn from(config: $name) -> Self {
                Self::Fields(vec![$((stringify!($field), config.$field.into()),)+])
            }
        }
    };
}
pub(crate) use kernel_config;

/// The C++ type of a number.
#[derive(Clone, Copy, Debug)]
pub enum Type {
    /// As it lies in memory.
    Stored(DType),
    /// As registers hold it.
    Computed(DType),
    /// As matrix instructions take it.
    Multiplied(DType),
}

/// An enum that a kernel's header defines, and one of its values.
#[derive(Clone, Debug)]
pub struct Enumerator(pub(super) &'static str, pub(super) String);

impl Enumerator {
    /// The value that has the same name as a Rust enum's.
    pub fn of(enumeration: &'static str, value: impl std::fmt::Debug) -> Self {
        Self(enumeration, format!("{value:?}"))
    }
}

/// One of the kernels' headers.
#[derive(Clone, Copy, Debug)]
pub struct Include(pub &'static str);

/// The widths of `wgmma` that a kernel uses, which may be none.
pub struct WgmmaColumns(pub Vec<usize>);

/// A configuration that the kernel sees as a struct, so that a template can take it.
pub struct Nested<T>(pub T);

/// A configuration, or one field of it.
pub enum Field {
    Count(usize),
    Flag(bool),
    Enumerator(Enumerator),
    Size(Dim),
    Pointer(Pointer),
    TensorMap(TensorMap),
    Fault(Fault),
    Type(Type),
    Functor(Functor),
    AbsentFunctor,
    Number(Tensor),
    ChunkAddress(ChunkAddress),
    Mapping(Mapping),
    Predicate(Predicate),
    Pointers(Pointers),
    Combiner(Combiner),
    Aliased(Aliased),
    Spans(Spans),
    Include(Include),
    WgmmaColumns(WgmmaColumns),
    Fields(Vec<(&'static str, Field)>),
    Struct(Box<Field>),
}

macro_rules! fields_from {
    ($($variant:ident($ty:ty)),+) => {$(
        impl From<$ty> for Field {
            fn from(value: $ty) -> Self {
                Self::$variant(value)
            }
        }
    )+};
}
fields_from!(Count(usize), Flag(bool), Enumerator(Enumerator), Size(Dim), Type(Type), Number(Tensor), Include(Include));
fields_from!(Pointer(Pointer), TensorMap(TensorMap), Fault(Fault), WgmmaColumns(WgmmaColumns));
fields_from!(Mapping(Mapping), Predicate(Predicate), Pointers(Pointers));
fields_from!(Functor(Functor), ChunkAddress(ChunkAddress), Combiner(Combiner), Aliased(Aliased), Spans(Spans));

impl<T: Into<Field>> From<Option<Nested<T>>> for Field {
    fn from(nested: Option<Nested<T>>) -> Self {
        nested.map_or(Self::Fields(Vec::new()), Into::into)
    }
}

macro_rules! optional_fields {
    ($($ty:ty),+) => {$(
        impl From<Option<$ty>> for Field {
            fn from(value: Option<$ty>) -> Self {
                value.map_or(Self::Fields(Vec::new()), Into::into)
            }
        }
    )+};
}
optional_fields!(Pointer, TensorMap, ChunkAddress);

impl From<Option<Functor>> for Field {
    fn from(functor: Option<Functor>) -> Self {
        functor.map_or(Self::AbsentFunctor, Self::Functor)
    }
}

impl<T: Into<Field>> From<Nested<T>> for Field {
    fn from(nested: Nested<T>) -> Self {
        Self::Struct(Box::new(nested.0.into()))
    }
}

impl Field {
    /// The fields of a configuration, and of those that it is made of, in order.
    pub(super) fn flattened(&self) -> Vec<(&'static str, &Self)> {
        let Self::Fields(fields) = self else { return Vec::new() };
        let each = fields.iter().flat_map(|(name, field)| match field {
            Self::Fields(_) => field.flattened(),
            _ => vec![(*name, field)],
        });
        each.collect()
    }
}
