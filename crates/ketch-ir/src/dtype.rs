//! Element types.

use std::fmt;

macro_rules! dtypes {
    (
        $($(#[$doc:meta])* $variant:ident $name:literal $bytes:literal,)+;
        $($(#[$narrow_doc:meta])* $narrow:ident $narrow_name:literal,)+
    ) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum DType {
            $($(#[$doc])* $variant,)+
            $($(#[$narrow_doc])* $narrow,)+
        }

        impl DType {
            /// Every element type that primitives compute with.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// The types that are only stored, as a code in the low bits of a byte. Primitives can move their
            /// elements, quantise to them and dequantise them, and `Bitcast` gives the codes. They count
            /// as neither floats nor integers.
            pub const NARROW: &[Self] = &[$(Self::$narrow),+];

            /// Bytes that one element takes.
            pub fn bytes(self) -> usize {
                match self { $(Self::$variant => $bytes,)+ $(Self::$narrow)|+ => 1 }
            }

            /// The short name used in text.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ $(Self::$narrow => $narrow_name,)+ }
            }

            /// Whether this is one of [`DType::NARROW`].
            pub fn is_narrow(self) -> bool {
                matches!(self, $(Self::$narrow)|+)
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
    ;
    /// Signed, 2 bits.
    I2 "i2",
    /// Signed, 4 bits.
    I4 "i4",
    /// Unsigned, 2 bits.
    U2 "u2",
    /// Unsigned, 4 bits.
    U4 "u4",
    /// A 4-bit float, up to 6.
    F4E2M1 "f4e2m1",
    /// A 6-bit float, up to 7.5.
    F6E2M3 "f6e2m3",
    /// A 6-bit float, up to 28.
    F6E3M2 "f6e3m2",
    /// An 8-bit float, up to 448, with no infinity.
    F8E4M3Fn "f8e4m3fn",
    /// An 8-bit float, up to 240, with no infinity and no negative zero.
    F8E4M3Fnuz "f8e4m3fnuz",
    /// The upper half of a float16.
    F8E5M2 "f8e5m2",
    /// An 8-bit float, up to 57,344, with no infinity and no negative zero.
    F8E5M2Fnuz "f8e5m2fnuz",
    /// A power of two, in 8 bits.
    F8E8M0 "f8e8m0",
    /// A byte of weights that holds several codes. Like all large narrow constants, it is unpacked only as it is used.
    Packed "packed",
}

impl DType {
    /// The type with this short name.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().chain(Self::NARROW).copied().find(|dtype| dtype.name() == name)
    }

    /// The type of an element in memory: a byte for a narrow type.
    pub fn storage(self) -> Self {
        if self.is_narrow() { Self::U8 } else { self }
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    /// Whether this is a signed or unsigned integer type.
    pub fn is_integer(self) -> bool {
        !self.is_float() && self != Self::Bool && !self.is_narrow()
    }

    /// Whether this is an 8-bit float with a sign. Unlike the other narrow types, those can be multiplied as they are.
    pub fn is_fp8(self) -> bool {
        matches!(self, Self::F8E4M3Fn | Self::F8E4M3Fnuz | Self::F8E5M2 | Self::F8E5M2Fnuz)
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
