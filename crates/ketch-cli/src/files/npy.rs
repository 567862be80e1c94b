//! NumPy's `.npy` files.

use anyhow::{Context, Result, bail};
use ketch::{DType, Tensor};
use npyz::{NpyHeader, Order};

pub const MAGIC: &[u8] = b"\x93NUMPY";

/// NumPy's name for each type, without the byte order. The digit is the size.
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

/// Takes any version, byte order and axis order.
pub fn decode(mut bytes: &[u8]) -> Result<Tensor> {
    let header = NpyHeader::from_reader(&mut bytes).context("its header is damaged")?;
    let npyz::DType::Plain(code) = header.dtype() else { bail!("it holds records, not numbers") };
    let code = code.to_string();
    let (_, dtype) = *TYPES
        .iter()
        .find(|(name, _)| code.get(1..) == Some(name))
        .with_context(|| format!("NumPy's type {code} is not supported"))?;
    let shape: Vec<_> = header.shape().iter().map(|&size| size as usize).collect();
    let stored = Tensor::from_bytes(dtype, &shape, bytes).context("it is cut short or damaged")?;
    let (is_big_endian, is_column_major) = (code.starts_with('>'), header.order() == Order::Fortran);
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
