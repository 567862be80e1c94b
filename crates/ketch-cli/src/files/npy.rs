//! NumPy's `.npy` files.

use anyhow::{Context, Result};
use ketch::{DType, Tensor};

pub const MAGIC: &[u8] = b"\x93NUMPY";

/// NumPy's name for each type, without the byte order.
const TYPES: [(&str, DType); 12] = [
    ("b1", DType::Bool),
    ("i1", DType::I8),
    ("i2", DType::I16),
    ("i4", DType::I32),
    ("i8", DType::I64),
    ("u1", DType::U8),
    ("u2", DType::U16),
    ("u4", DType::U32),
    ("u8", DType::U64),
    ("f2", DType::F16),
    ("f4", DType::F32),
    ("f8", DType::F64),
];

/// What a file's header says, and the bytes that follow it.
struct Parts<'a> {
    /// The byte order and the type, such as `<f4`.
    code: &'a str,
    is_column_major: bool,
    shape: Vec<usize>,
    bytes: &'a [u8],
}

/// The header is a Python dictionary with three known keys. A list of fields as the type is not understood.
fn split(file: &[u8]) -> Option<Parts<'_>> {
    let (length, rest) = match *file.strip_prefix(MAGIC)? {
        [1, _, a, b, ref rest @ ..] => (u32::from_le_bytes([a, b, 0, 0]), rest),
        [2 | 3, _, a, b, c, d, ref rest @ ..] => (u32::from_le_bytes([a, b, c, d]), rest),
        _ => return None,
    };
    let (header, bytes) = rest.split_at_checked(length as usize)?;
    let header = str::from_utf8(header).ok()?;
    let value = |key: &str| Some(header.split_once(key)?.1.split_once(':')?.1.trim_start());
    let code = value("descr")?.strip_prefix(['\'', '"'])?.split(['\'', '"']).next()?;
    let sizes = value("shape")?.strip_prefix('(')?.split_once(')')?.0.split(',').map(str::trim);
    let shape = sizes.filter(|size| !size.is_empty()).map(|size| size.trim_end_matches('L').parse().ok());
    let is_column_major = value("fortran_order")?.starts_with("True");
    Some(Parts { code, is_column_major, shape: shape.collect::<Option<_>>()?, bytes })
}

/// Takes any version, byte order and axis order.
pub fn decode(file: &[u8]) -> Result<Tensor> {
    let Parts { code, is_column_major, shape, bytes } =
        split(file).context("its header is damaged, or is not that of a plain array")?;
    let known = TYPES.iter().find(|(name, _)| code.trim_start_matches(['<', '>', '|', '=']) == *name);
    let (_, dtype) = *known.with_context(|| format!("NumPy's type {code:?} is not supported"))?;
    let stored = Tensor::from_bytes(dtype, &shape, bytes).context("it is cut short or damaged")?;
    let is_big_endian = code.starts_with('>');
    if bytes.is_empty() || !(is_big_endian || is_column_major) {
        return Ok(stored);
    }
    let count: usize = shape.iter().product();
    let width = bytes.len() / count;
    let mut arranged = Vec::with_capacity(bytes.len());
    for position in 0..count {
        // The digits of a position, reversed, give its place with the first axis varying fastest.
        let reversed = || {
            shape.iter().rev().fold((0, position), |(place, rest), size| (place * size + rest % size, rest / size)).0
        };
        let element = &bytes[if is_column_major { reversed() } else { position } * width..][..width];
        if is_big_endian { arranged.extend(element.iter().rev()) } else { arranged.extend(element) }
    }
    Ok(Tensor::from_bytes(dtype, &shape, &arranged)?)
}

/// NumPy has no bfloat16, so that is written as float32, which holds it exactly.
pub fn encode(tensor: &Tensor) -> Result<Vec<u8>> {
    const ALIGNMENT: usize = 64;
    let Some((code, _)) = TYPES.iter().find(|(_, dtype)| *dtype == tensor.dtype()) else {
        tracing::info!("{} is written as f32, since NumPy has no such type", tensor.dtype());
        return encode(&tensor.cast(DType::F32)?);
    };
    let sizes: String = tensor.shape().iter().map(|size| format!("{size},")).collect();
    let header = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({sizes})}}");
    let preamble = MAGIC.len() + 4;
    let length = (preamble + header.len() + 1).next_multiple_of(ALIGNMENT) - preamble;
    let header = format!("{header:0$}\n", length - 1);
    Ok([MAGIC, &[1, 0], &u16::try_from(length)?.to_le_bytes(), header.as_bytes(), tensor.bytes()].concat())
}
