//! NumPy's arrays as Ketch's tensors and back, with no copy.

use std::slice;

use ketch::{DType, Tensor};
use numpy::ndarray::ArrayView1;
use numpy::{PyArray1, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::dtypes;
use crate::errors::Raise;

/// An array's bytes, and the reference that keeps NumPy from freeing or resizing them.
struct Lent {
    _array: Py<PyUntypedArray>,
    address: usize,
    len: usize,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the array is contiguous and alive. As with NumPy's own functions, the caller must not have another
        // thread write to it during the call, and Ketch keeps no lent tensor beyond that.
        if self.len == 0 { &[] } else { unsafe { slice::from_raw_parts(self.address as *const u8, self.len) } }
    }
}

/// Anything but a row-major array of the right type goes through `ketch._arrays.convert` first.
pub fn tensor(name: &str, value: &Bound<'_, PyAny>, dtype: DType) -> PyResult<Tensor> {
    let (py, descriptor) = (value.py(), dtypes::descriptor(value.py(), dtype)?);
    let array = match value.cast::<PyUntypedArray>() {
        Ok(array) if array.is_c_contiguous() && array.dtype().is_equiv_to(descriptor) => array.clone(),
        _ => py.import("ketch._arrays")?.call_method1("convert", (name, value, descriptor))?.cast_into()?,
    };
    // SAFETY: the pointer is to a live array.
    let address = unsafe { (*numpy::npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data } as usize;
    let lent = Lent { address, len: array.len() * dtype.bytes(), _array: array.clone().unbind() };
    Tensor::from_owner(dtype, array.shape(), lent).raise()
}

/// The base of an output's array.
#[pyclass(frozen, module = "ketch._native")]
struct Elements {
    _tensor: Tensor,
}

/// A writable array. The tensor is copied only if something else can see its elements.
pub fn array(py: Python<'_>, mut tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    let (descriptor, shape) = (dtypes::descriptor(py, tensor.dtype())?, PyTuple::new(py, tensor.shape())?);
    let (start, len) = (tensor.bytes_mut().as_mut_ptr(), tensor.bytes().len());
    let base = Bound::new(py, Elements { _tensor: tensor })?;
    // SAFETY: the bytes are the tensor's alone, and nothing uses or moves them until the array drops its base.
    let bytes = unsafe { PyArray1::borrow_from_array(&ArrayView1::from_shape_ptr(len, start), base.into_any()) };
    bytes.call_method1(intern!(py, "view"), (descriptor,))?.call_method1(intern!(py, "reshape"), (shape,))
}
