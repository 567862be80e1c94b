//! Spells types, literals and elementwise primitives in the kernel dialect. `common.cuh` defines the functions.

use ketch_ir::{Binary, Compare, DType, Op, Reduce, Tensor, Unary};

use crate::fuse::precision::Arithmetic;

/// The type of an element in memory.
pub fn stored_type(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "u8",
        DType::F32 => "float",
        DType::F64 => "double",
        _ => dtype.storage().name(),
    }
}

/// The type of an element in registers.
pub fn computed_type(dtype: DType) -> &'static str {
    match dtype {
        DType::F16 | DType::Bf16 => "float",
        _ => stored_type(dtype),
    }
}

/// The exact value of a tensor's first element.
pub fn literal(tensor: &Tensor) -> String {
    let dtype = tensor.dtype();
    if dtype.is_float() {
        return number(dtype, tensor.to_f64().ok().and_then(|values| values.first().copied()).unwrap_or_default());
    }
    let bits = tensor.bytes().iter().take(dtype.bytes()).rfold(0u64, |bits, &byte| bits << 8 | u64::from(byte));
    format!("({}){bits}ull", computed_type(dtype))
}

fn number(dtype: DType, value: f64) -> String {
    match dtype {
        _ if !value.is_finite() => format!("({})float_of({:#x})", computed_type(dtype), (value as f32).to_bits()),
        DType::F64 => format!("({value:e})"),
        _ => format!("({:e}f)", value as f32),
    }
}

/// The value that a reduction starts from.
pub fn identity(reduce: Reduce, dtype: DType) -> Tensor {
    let value = match reduce {
        Reduce::Sum | Reduce::Mean => 0.0,
        Reduce::Product => 1.0,
        Reduce::Max if dtype == DType::Bool => 0.0,
        Reduce::Max => f64::NEG_INFINITY,
        Reduce::Min => f64::INFINITY,
    };
    Tensor::scalar_of(dtype, value)
}

/// What a reduction combines its terms with.
pub fn combiner(reduce: Reduce) -> Binary {
    match reduce {
        Reduce::Sum | Reduce::Mean => Binary::Add,
        Reduce::Product => Binary::Mul,
        Reduce::Max => Binary::Max,
        Reduce::Min => Binary::Min,
    }
}

/// An elementwise primitive applied to operands of type `from`, giving `to`.
pub fn elementwise(op: &Op, from: DType, to: DType, operands: &[String], arithmetic: Arithmetic) -> String {
    let approximate = arithmetic == Arithmetic::Approximate;
    match (op, operands) {
        (Op::Unary(unary), [x]) => apply_unary(*unary, to, x, approximate),
        (Op::Binary(Binary::Div), [a, b]) => format!("divide({a}, {b}, {approximate})"),
        (Op::Binary(Binary::Mul), [a, b]) if to.is_float() && arithmetic == Arithmetic::Exact => {
            format!("rounded_product({a}, {b})")
        }
        (Op::Binary(binary), [a, b]) => apply_binary(*binary, to, a, b),
        (Op::Compare(Compare::Equal), [a, b]) => format!("{a} == {b}"),
        (Op::Compare(Compare::Less), [a, b]) => format!("{a} < {b}"),
        (Op::Compare(Compare::LessOrEqual), [a, b]) => format!("{a} <= {b}"),
        (Op::Select, [condition, a, b]) => format!("{condition} ? {a} : {b}"),
        (Op::Bitcast, [x]) => format!("widen(reinterpret<{}>(narrow<{}>({x})))", stored_type(to), stored_type(from)),
        (_, operands) => cast(from, to, &operands.concat()),
    }
}

/// A number of type `from`, converted.
pub fn cast(from: DType, to: DType, x: &str) -> String {
    match to {
        DType::Bool => format!("{x} != 0"),
        DType::F16 | DType::Bf16 => format!("widen(narrow<{to}>((float){x}))"),
        DType::F32 if from.is_fp8() => format!("{from:?}::decode({x})"),
        DType::F32 if matches!(from, DType::U8 | DType::I8) => format!("float_of_byte(({from}){x})"),
        DType::U8 | DType::I8 if from.is_float() && from != DType::F64 => format!("({to})truncate_to_byte({x})"),
        DType::U64 if from.is_float() => format!("truncate_unsigned({x})"),
        _ if from.is_float() && to.is_integer() => format!("({to})truncate_signed({x})"),
        _ => format!("({}){x}", computed_type(to)),
    }
}

fn apply_unary(unary: Unary, dtype: DType, x: &str, approximate: bool) -> String {
    let library = |name: &str| format!("{name}{}({x})", if dtype == DType::F64 { "" } else { "f" });
    match unary {
        Unary::Neg => format!("-{x}"),
        Unary::Not if dtype == DType::Bool => format!("!{x}"),
        Unary::Not => format!("~{x}"),
        Unary::Abs if dtype.is_float() => library("fabs"),
        Unary::Abs => format!("{x} < 0 ? -{x} : {x}"),
        Unary::Sign => format!("sign({x})"),
        Unary::Round => library("rint"),
        Unary::Exp => format!("exponential({x}, {approximate})"),
        Unary::Sigmoid => format!("sigmoid({x}, {approximate})"),
        Unary::Erf => format!("error_function({x}, {approximate})"),
        Unary::Tanh => format!("hyperbolic_tangent({x}, {approximate})"),
        // The rest have the names of C's functions.
        _ => library(&format!("{unary:?}").to_lowercase()),
    }
}

/// A binary primitive applied to two operands of type `dtype`.
pub fn apply_binary(binary: Binary, dtype: DType, a: &str, b: &str) -> String {
    let infix = |symbol: &str| match dtype {
        // Signed overflow is undefined in C++, and the primitives wrap.
        _ if dtype.is_integer() => {
            format!("({dtype})(({0}){a} {symbol} ({0}){b})", if dtype.bytes() == 8 { "u64" } else { "u32" })
        }
        _ => format!("{a} {symbol} {b}"),
    };
    let call = |name: &str| format!("{name}({a}, {b})");
    match binary {
        Binary::Add => infix("+"),
        Binary::Sub => infix("-"),
        Binary::Mul => infix("*"),
        Binary::And => infix("&"),
        Binary::Or => infix("|"),
        Binary::Xor => infix("^"),
        Binary::Div => format!("divide({a}, {b}, false)"),
        Binary::Rem => call("truncated_remainder"),
        Binary::Mod => call("floored_remainder"),
        Binary::Pow => call("power"),
        Binary::Max => call("greater"),
        Binary::Min => call("lesser"),
        Binary::ShiftLeft => call("shift_left"),
        Binary::ShiftRight => call("shift_right"),
    }
}
