//! How primitives and their attributes are spelled. Each table serves both writing and reading.

use super::cursor::Cursor;
use crate::{
    Activation, Binary, Blocks, Cell, Combine, Compare, Coordinate, Curve, Dim, Error, KeyMask, Op, PadMode, Pool,
    Reduce, Result, Scoring, SoftmaxGuard, Tail, Tensor, Unary, Window,
};

trait Attribute: Sized {
    fn write(&self) -> String;

    fn read(cursor: &mut Cursor) -> Result<Self>;
}

/// An attribute under its name. One that is optional and absent is left out.
trait Field: Sized {
    /// With a space in front.
    fn write_as(&self, name: &str) -> String;

    fn read_as(name: &str, cursor: &mut Cursor) -> Result<Self>;
}

impl<T: Attribute> Field for T {
    fn write_as(&self, name: &str) -> String {
        format!(" {name}={}", self.write())
    }

    fn read_as(name: &str, cursor: &mut Cursor) -> Result<Self> {
        cursor.expect(&format!("{name}="))?;
        Self::read(cursor)
    }
}

impl<T: Attribute> Field for Option<T> {
    fn write_as(&self, name: &str) -> String {
        self.as_ref().map(|value| value.write_as(name)).unwrap_or_default()
    }

    fn read_as(name: &str, cursor: &mut Cursor) -> Result<Self> {
        cursor.eat(&format!("{name}=")).then(|| T::read(cursor)).transpose()
    }
}

trait Named: Sized {
    fn from_name(name: &str) -> Option<Self>;
}

macro_rules! names {
    ($($kind:ident { $($variant:ident $name:literal),+ })+) => {$(
        impl Named for $kind {
            fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$variant),)+
                    _ => None,
                }
            }
        }

        impl Attribute for $kind {
            fn write(&self) -> String {
                match self { $(Self::$variant => $name,)+ }.to_owned()
            }

            fn read(cursor: &mut Cursor) -> Result<Self> {
                cursor.word(concat!("one of", $(" ", $name),+), Self::from_name)
            }
        }
    )+};
}

names! {
    Unary {
        Neg "neg", Abs "abs", Sign "sign", Not "not", Floor "floor", Ceil "ceil", Round "round", Sqrt "sqrt",
        Exp "exp", Expm1 "expm1", Log "log", Log1p "log1p", Sin "sin", Cos "cos", Tan "tan", Asin "asin",
        Acos "acos", Atan "atan", Sinh "sinh", Cosh "cosh", Tanh "tanh", Asinh "asinh", Acosh "acosh",
        Atanh "atanh", Erf "erf", Sigmoid "sigmoid"
    }
    Binary {
        Add "add", Sub "sub", Mul "mul", Div "div", Rem "rem", Mod "mod", Pow "pow", Max "max", Min "min",
        And "and", Or "or", Xor "xor", ShiftLeft "shift_left", ShiftRight "shift_right"
    }
    Compare { Equal "equal", Less "less", LessOrEqual "less_or_equal" }
    Reduce { Sum "sum", Mean "mean", Product "product", Max "max", Min "min" }
    Pool { Sum "sum", Max "max" }
    SoftmaxGuard { None "none", Nan "nan", Masked "masked", Kept "kept" }
    Tail { Padding "padding", Unwritten "unwritten" }
    PadMode { Constant "constant", Edge "edge", Reflect "reflect", Wrap "wrap" }
    Cell { Plain "plain", Gru "gru", GruResetLast "gru_reset_last", Lstm "lstm", LstmCoupled "lstm_coupled" }
    Curve {
        Sigmoid "sigmoid", Tanh "tanh", Relu "relu", Affine "affine", LeakyRelu "leaky_relu",
        ThresholdedRelu "thresholded_relu", ScaledTanh "scaled_tanh", HardSigmoid "hard_sigmoid", Elu "elu",
        Softsign "softsign", Softplus "softplus"
    }
}

macro_rules! attributes {
    ($($kind:ty: $write:expr, $read:expr;)+) => {$(
        impl Attribute for $kind {
            fn write(&self) -> String {
                let write: fn(&Self) -> String = $write;
                write(self)
            }

            fn read(cursor: &mut Cursor) -> Result<Self> {
                let read: fn(&mut Cursor) -> Result<Self> = $read;
                read(cursor)
            }
        }
    )+};
}

attributes! {
    bool: Self::to_string, |cursor| cursor.literal();
    usize: Self::to_string, |cursor| cursor.literal();
    i64: Self::to_string, |cursor| cursor.literal();
    // The only such attributes are tables of bytes.
    Tensor: |table| format!("{:?}", table.bytes()).replace(' ', ""), |cursor| {
        let bytes: Vec<u8> = cursor.list(Cursor::literal)?;
        Self::new(&[bytes.len()], &bytes)
    };
    Dim: Self::to_string, |cursor| cursor.dim();
    // The only such attributes are the bits of floats.
    u32: |&bits| format!("{:?}", f32::from_bits(bits)), |cursor| cursor.literal().map(f32::to_bits);
    Combine: |combine| match combine {
        Self::Replace => "replace".to_owned(),
        Self::With(binary) => binary.write(),
    }, |cursor| if cursor.eat("replace") { Ok(Self::Replace) } else { Binary::read(cursor).map(Self::With) };
    Activation: |Self(curve, parameters)| match parameters {
        [0, 0] => curve.write(),
        [a, b] => format!("{}({},{})", curve.write(), a.write(), b.write()),
    }, |cursor| {
        let curve = Curve::read(cursor)?;
        if !cursor.eat("(") {
            return Ok(Self(curve, [0, 0]));
        }
        let a = u32::read(cursor)?;
        cursor.expect(",")?;
        let b = u32::read(cursor)?;
        cursor.expect(")")?;
        Ok(Self(curve, [a, b]))
    };
    Coordinate: |source| match source {
        Self::Axis(axis) => format!("axis{axis}"),
        Self::Index(operand) => format!("index{operand}"),
    }, |cursor| match () {
        () if cursor.eat("axis") => cursor.literal().map(Self::Axis),
        () if cursor.eat("index") => cursor.literal().map(Self::Index),
        () => Err(cursor.wanted("`axis` or `index`")),
    };
}

impl<T: Attribute> Attribute for Vec<T> {
    fn write(&self) -> String {
        format!("[{}]", self.iter().map(T::write).collect::<Vec<_>>().join(","))
    }

    fn read(cursor: &mut Cursor) -> Result<Self> {
        cursor.list(T::read)
    }
}

/// A struct is its fields in parentheses.
macro_rules! records {
    ($($kind:ident { $($field:ident)+ })+) => {$(
        impl Attribute for $kind {
            fn write(&self) -> String {
                format!("({})", [$(self.$field.write_as(stringify!($field))),+].concat().trim_start())
            }

            fn read(cursor: &mut Cursor) -> Result<Self> {
                cursor.expect("(")?;
                let record = Self { $($field: Field::read_as(stringify!($field), cursor)?),+ };
                cursor.expect(")").map(|()| record)
            }
        }
    )+};
}

records! {
    Blocks { axis size }
    KeyMask { behind ahead tail fill replaces }
}

/// Each row is a name, the primitive as both a pattern and an expression, and its attributes in order.
macro_rules! primitives {
    ($($name:literal [$($op:tt)+] $($field:ident)*;)+) => {
        /// A primitive's name, and its attributes with a space before each.
        pub(super) fn write_op(op: &Op) -> (String, String) {
            match op {
                Op::Input(_) => ("input".to_owned(), String::new()),
                Op::Constant(_) => ("constant".to_owned(), String::new()),
                Op::Custom(custom) => ("custom".to_owned(), format!(" name={:?}", custom.name)),
                Op::Unary(unary) => (unary.write(), String::new()),
                Op::Binary(binary) => (binary.write(), String::new()),
                Op::Compare(compare) => (compare.write(), String::new()),
                $($($op)+ => {
                    let attributes: &[String] = &[$($field.write_as(stringify!($field))),*];
                    ($name.to_owned(), attributes.concat())
                })+
            }
        }

        /// Reads the attributes of the primitive called `name`, which is neither an input nor a constant.
        pub(super) fn read_op(name: &str, cursor: &mut Cursor) -> Result<Op> {
            match name {
                $($name => {
                    $(let $field = Field::read_as(stringify!($field), cursor)?;)*
                    Ok($($op)+)
                })+
                "custom" => Err(Error::Invalid("a custom operator's code is not in the text".to_owned())),
                _ => Unary::from_name(name)
                    .map(Op::Unary)
                    .or(Binary::from_name(name).map(Op::Binary))
                    .or(Compare::from_name(name).map(Op::Compare))
                    .ok_or_else(|| Error::Invalid(format!("`{name}` is not a primitive"))),
            }
        }
    };
}

primitives! {
    "iota" [Op::Iota];
    "size" [Op::Size(of)] of;
    "select" [Op::Select];
    "cast" [Op::Cast];
    "bitcast" [Op::Bitcast];
    "lookup" [Op::Lookup(table)] table;
    "quantize" [Op::Quantize { blocks, saturates }] blocks saturates;
    "dequantize" [Op::Dequantize { blocks }] blocks;
    "unpack" [Op::Unpack { axis, bits }] axis bits;
    "reshape" [Op::Reshape];
    "transpose" [Op::Transpose(order)] order;
    "broadcast" [Op::Broadcast];
    "slice" [Op::Slice { starts, steps }] starts steps;
    "pad" [Op::Pad { before, mode }] before mode;
    "concat" [Op::Concat(axis)] axis;
    "gather" [Op::Gather(sources)] sources;
    "scatter" [Op::Scatter(sources, combine)] sources combine;
    "reduce" [Op::Reduce(kind, axes)] kind axes;
    "arg_reduce" [Op::ArgReduce { axis, largest, last }] axis largest last;
    "scan" [Op::Scan(kind, axis)] kind axis;
    "arg_sort" [Op::ArgSort { axis, descending }] axis descending;
    "softmax" [Op::Softmax { axis, log }] axis log;
    "normalize" [Op::Normalize { axes, center, epsilon }] axes center epsilon;
    "matmul" [Op::MatMul];
    "conv" [Op::Conv { window: Window { size, strides, dilations, before }, groups }]
        size strides dilations before groups;
    "conv_transpose" [Op::ConvTranspose { window: Window { size, strides, dilations, before }, groups }]
        size strides dilations before groups;
    "pool" [Op::Pool(kind, Window { size, strides, dilations, before })] kind size strides dilations before;
    "attention" [Op::Attention { scoring: Scoring { scale, cap, floor, guard }, mask }] scale cap floor guard mask;
    "recurrent" [Op::Recurrent { cell, backward, activations, clip }] cell backward activations clip;
    "suppress" [Op::Suppress];
    "part" [Op::Part { output, offset }] output offset;
}
