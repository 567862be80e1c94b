//! Tensors of any element type, from numbers.

use ketch_ir::{DType, Element, Tensor, with_element};

/// A tensor of the numbers that `element` gives in turn.
pub fn tensor_from(dtype: DType, shape: &[usize], mut element: impl FnMut() -> f64) -> Tensor {
    let count: usize = shape.iter().product();
    if dtype.is_narrow() {
        let codes: Vec<_> = (0..count).map(|_| dtype.encode(element())).collect();
        return Tensor::from_bytes(dtype, shape, &codes).expect("the codes fill the shape");
    }
    with_element!(dtype, T => Tensor::new(shape, &(0..count).map(|_| <T as Element>::from_f64(element())).collect::<Vec<_>>()))
        .expect("the elements fill the shape")
}
