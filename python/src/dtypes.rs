//! The names that NumPy, ONNX and DLPack have for Ketch's element types.

use dlpark::ffi::DLDataTypeCode as Code;
use ketch::DType;
use numpy::PyArrayDescr;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::errors::exception;

pub struct Names {
    pub dtype: DType,
    /// Also PyTorch's and CuPy's, where they have the type.
    pub numpy: &'static str,
    pub onnx: &'static str,
    /// None for those that DLPack packs several to a byte.
    pub dlpack: Option<Code>,
}

const fn names(dtype: DType, numpy: &'static str, onnx: &'static str, dlpack: Option<Code>) -> Names {
    Names { dtype, numpy, onnx, dlpack }
}

/// The types from here on are in the package `ml_dtypes`.
const IN_NUMPY: usize = 12;

pub const ALL: [Names; 25] = [
    names(DType::F32, "float32", "float", Some(Code::FLOAT)),
    names(DType::I64, "int64", "int64", Some(Code::INT)),
    names(DType::U8, "uint8", "uint8", Some(Code::UINT)),
    names(DType::F16, "float16", "float16", Some(Code::FLOAT)),
    names(DType::F64, "float64", "double", Some(Code::FLOAT)),
    names(DType::Bool, "bool", "bool", Some(Code::BOOL)),
    names(DType::I8, "int8", "int8", Some(Code::INT)),
    names(DType::I16, "int16", "int16", Some(Code::INT)),
    names(DType::I32, "int32", "int32", Some(Code::INT)),
    names(DType::U16, "uint16", "uint16", Some(Code::UINT)),
    names(DType::U32, "uint32", "uint32", Some(Code::UINT)),
    names(DType::U64, "uint64", "uint64", Some(Code::UINT)),
    names(DType::Bf16, "bfloat16", "bfloat16", Some(Code::BFLOAT)),
    names(DType::F8E4M3Fn, "float8_e4m3fn", "float8e4m3fn", Some(Code::FLOAT8_E4M3FN)),
    names(DType::F8E4M3Fnuz, "float8_e4m3fnuz", "float8e4m3fnuz", Some(Code::FLOAT8_E4M3FNUZ)),
    names(DType::F8E5M2, "float8_e5m2", "float8e5m2", Some(Code::FLOAT8_E5M2)),
    names(DType::F8E5M2Fnuz, "float8_e5m2fnuz", "float8e5m2fnuz", Some(Code::FLOAT8_E5M2FNUZ)),
    names(DType::F8E8M0, "float8_e8m0fnu", "float8e8m0", Some(Code::FLOAT8_E8M0FNU)),
    names(DType::F6E2M3, "float6_e2m3fn", "float6e2m3", None),
    names(DType::F6E3M2, "float6_e3m2fn", "float6e3m2", None),
    names(DType::F4E2M1, "float4_e2m1fn", "float4e2m1", None),
    names(DType::I4, "int4", "int4", None),
    names(DType::U4, "uint4", "uint4", None),
    names(DType::I2, "int2", "int2", None),
    names(DType::U2, "uint2", "uint2", None),
];

fn position(dtype: DType) -> PyResult<usize> {
    let unknown = || exception(ketch::ErrorKind::Unsupported, format_args!("Python has no type for {dtype}"));
    ALL.iter().position(|names| names.dtype == dtype).ok_or_else(unknown)
}

pub fn of(dtype: DType) -> PyResult<&'static Names> {
    position(dtype).map(|position| &ALL[position])
}

pub fn descriptor(py: Python<'_>, dtype: DType) -> PyResult<&Bound<'_, PyArrayDescr>> {
    static MADE: [PyOnceLock<Py<PyArrayDescr>>; ALL.len()] = [const { PyOnceLock::new() }; ALL.len()];
    let position = position(dtype)?;
    let make = || {
        let package = py.import(if position < IN_NUMPY { "numpy" } else { "ml_dtypes" })?;
        let name = if dtype == DType::Bool { "bool_" } else { ALL[position].numpy };
        PyArrayDescr::new(py, package.getattr(name)?).map(Bound::unbind)
    };
    Ok(MADE[position].get_or_try_init(py, make)?.bind(py))
}
