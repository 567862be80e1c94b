//! The tensors that a run keeps between segments.

use std::cell::OnceCell;
use std::rc::Rc;

use ketch_ir::{DType, Shape, Tensor, TensorType};

use crate::error::invalid;
use crate::{Failure, Result};

/// A row-major tensor on the host, in a machine's memory `M`, or both. Clones share each copy, once it is made.
pub struct Held<M> {
    /// Its element type.
    pub dtype: DType,
    /// Its shape.
    pub shape: Vec<usize>,
    copies: Rc<(OnceCell<Tensor>, OnceCell<M>)>,
}

impl<M> Clone for Held<M> {
    fn clone(&self) -> Self {
        Self { dtype: self.dtype, shape: self.shape.clone(), copies: self.copies.clone() }
    }
}

impl<M> From<Tensor> for Held<M> {
    fn from(tensor: Tensor) -> Self {
        Self {
            dtype: tensor.dtype(),
            shape: tensor.shape().to_vec(),
            copies: Rc::new((tensor.into(), OnceCell::new())),
        }
    }
}

impl<M> Held<M> {
    /// A tensor that is only in a machine's memory.
    pub fn new(dtype: DType, shape: Vec<usize>, memory: M) -> Self {
        Self { dtype, shape, copies: Rc::new((OnceCell::new(), memory.into())) }
    }

    /// Its type.
    pub fn ty(&self) -> TensorType {
        TensorType::new(self.dtype, Shape::of(&self.shape))
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bytes()
    }

    /// Whether the host has a copy.
    pub fn is_on_host(&self) -> bool {
        self.copies.0.get().is_some()
    }

    /// Gives it the host's copy, unless it has one.
    pub(crate) fn set_on_host(&self, tensor: Tensor) {
        _ = self.copies.0.set(tensor);
    }

    /// The host's copy, which `download` makes if there is none.
    pub fn on_host<E>(&self, download: impl FnOnce(&M) -> Result<Tensor, E>) -> Result<Tensor, Failure<E>> {
        Ok(copy(&self.copies.0, &self.copies.1, download)?.reshaped(&self.shape)?)
    }

    /// The machine's copy, which `upload` makes if there is none.
    pub fn on_machine<E>(&self, upload: impl FnOnce(&Tensor) -> Result<M, E>) -> Result<&M, Failure<E>> {
        copy(&self.copies.1, &self.copies.0, upload)
    }
}

fn copy<'a, T, U, E>(
    wanted: &'a OnceCell<T>,
    other: &OnceCell<U>,
    make: impl FnOnce(&U) -> Result<T, E>,
) -> Result<&'a T, Failure<E>> {
    if let Some(copy) = wanted.get() {
        return Ok(copy);
    }
    let copy = make(other.get().ok_or_else(|| invalid!("a tensor is nowhere"))?).map_err(Failure::Caller)?;
    Ok(wanted.get_or_init(|| copy))
}
