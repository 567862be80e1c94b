//! Element types.

use std::fmt;

macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident $name:literal $bytes:literal,)+) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum DType {
            $($(#[$doc])* $variant,)+
        }

        impl DType {
            /// Every element type.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// Bytes that one element takes.
            pub fn bytes(self) -> usize {
                match self { $(Self::$variant => $bytes,)+ }
            }

            /// The short name used in text.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }
        }
    };
}

dtypes! {
    /// One byte, 0 or 1.
    Bool "bool" 1,
    /// Signed, 8 bits.
    I8 "i8" 1,
    /// Signed, 16 bits.
    I16 "i16" 2,
    /// Signed, 32 bits.
    I32 "i32" 4,
    /// Signed, 64 bits.
    I64 "i64" 8,
    /// Unsigned, 8 bits.
    U8 "u8" 1,
    /// Unsigned, 16 bits.
    U16 "u16" 2,
    /// Unsigned, 32 bits.
    U32 "u32" 4,
    /// Unsigned, 64 bits.
    U64 "u64" 8,
    /// IEEE half precision.
    F16 "f16" 2,
    /// The upper half of a float32.
    Bf16 "bf16" 2,
    /// IEEE single precision.
    F32 "f32" 4,
    /// IEEE double precision.
    F64 "f64" 8,
}

impl DType {
    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    /// Whether this is a signed or unsigned integer type.
    pub fn is_integer(self) -> bool {
        !self.is_float() && self != Self::Bool
    }

    /// Whether values can be negative.
    pub fn is_signed(self) -> bool {
        self.is_float() || matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
