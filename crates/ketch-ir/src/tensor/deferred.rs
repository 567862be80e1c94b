//! Tensors whose elements are computed from other tensors whenever they are read.
//!
//! Transposed, scaled and merged weights are of this kind, so that the host holds only the weights of the model's file.
//! Such a tensor is equal to a stored one with the same elements, and hashes alike.

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::{Storage, Tensor, byte_count};
use crate::error::ensure;
use crate::slices::{Cover, coordinates, copy_strided, search_slices, slice_start, slices, strides};
use crate::{DType, Error, Result};

/// A tensor of up to this many elements is always stored.
pub(super) const ALWAYS_STORED: usize = 1 << 12;

/// How to compute any slice of a deferred tensor.
pub trait Derivation: Any + Send + Sync {
    /// The elements in a range on each axis, none of which is empty.
    fn slice(&self, ranges: &[Range<usize>]) -> Result<Tensor>;

    /// If it only puts all the elements of some tensors in another order, those tensors.
    fn rearranges(&self) -> Option<&[Tensor]>;

    /// How many primitives each element passes through.
    fn steps(&self) -> usize;

    /// Whether a target reads what it is computed from, which is far smaller. Nothing may then be folded into it.
    fn is_encoded(&self) -> bool {
        false
    }

    /// Whether the other does the same to equal tensors.
    fn is_same(&self, other: &dyn Derivation) -> bool;
}

pub(super) struct Deferred {
    derivation: Box<dyn Derivation>,
    /// That of the derivation's result. The tensors that share this may have been reshaped since.
    shape: Vec<usize>,
    sample: OnceLock<Vec<u8>>,
    /// All the elements, if someone has had to borrow them.
    kept: OnceLock<Tensor>,
}

impl Tensor {
    /// A tensor that holds a derivation in place of its elements, unless it is small.
    ///
    /// Read it with [`Self::slice`], [`Self::all`] or [`Self::computed`], which keep nothing. Borrowing its
    /// [bytes](Self::bytes) or [elements](Self::elements) works too, but it then holds them from there on.
    pub fn deferred(dtype: DType, shape: &[usize], derivation: impl Derivation) -> Result<Self> {
        byte_count(dtype, shape)
            .ok_or_else(|| Error::TooLarge(format!("a tensor of {dtype}{shape:?} is too large")))?;
        let (sample, kept) = Default::default();
        let deferred = Deferred { derivation: Box::new(derivation), shape: shape.to_vec(), sample, kept };
        let tensor = Self { dtype, shape: shape.to_vec(), storage: Storage::Deferred(Arc::new(deferred)) };
        if tensor.len() <= ALWAYS_STORED { tensor.computed() } else { Ok(tensor) }
    }

    /// How its elements are computed, if it is deferred.
    pub fn derivation(&self) -> Option<&dyn Derivation> {
        if let Storage::Deferred(deferred) = &self.storage { Some(&*deferred.derivation) } else { None }
    }

    /// The same elements, stored.
    pub fn computed(&self) -> Result<Self> {
        /// What is computed at a time stays in cache, and so does all that it is computed from.
        const AT_A_TIME: usize = 1 << 18;
        let Storage::Deferred(deferred) = &self.storage else { return Ok(self.clone()) };
        let mut whole = Self::zeros(self.dtype, &self.shape)?;
        for ranges in slices(&deferred.shape, AT_A_TIME) {
            let (slice, start) = (deferred.derivation.slice(&ranges)?, slice_start(&deferred.shape, &ranges));
            whole.bytes_mut()[start * self.dtype.bytes()..][..slice.byte_len()].copy_from_slice(slice.bytes());
        }
        Ok(whole)
    }

    /// The elements in a range on each axis, stored.
    pub fn slice(&self, ranges: &[Range<usize>]) -> Result<Self> {
        let fits = |(range, &size): (&Range<usize>, &usize)| range.start <= range.end && range.end <= size;
        let all_fit = ranges.len() == self.shape.len() && ranges.iter().zip(&self.shape).all(fits);
        ensure!(all_fit, "{} has no slice {ranges:?}", self.ty());
        let shape: Vec<_> = ranges.iter().map(Range::len).collect();
        match &self.storage {
            _ if shape.contains(&0) => Self::zeros(self.dtype, &shape),
            Storage::Deferred(deferred) if deferred.shape == self.shape => deferred.derivation.slice(ranges),
            Storage::Deferred(deferred) => {
                let cover = Cover::new(ranges, &self.shape, &deferred.shape);
                let held = deferred.derivation.slice(&cover.ranges)?;
                let is_exact = held.len() == shape.iter().product::<usize>();
                if is_exact { held.reshaped(&shape) } else { held.strided(cover.offset, &cover.axes) }
            }
            _ if shape == self.shape => Ok(self.clone()),
            _ => {
                let axes: Vec<_> = shape.into_iter().zip(strides(&self.shape)).collect();
                self.strided(slice_start(&self.shape, ranges), &axes)
            }
        }
    }

    /// A stored copy whose axis `i` is this tensor's axis `order[i]`.
    pub fn transposed(&self, order: &[usize]) -> Result<Self> {
        let is_permutation = order.len() == self.shape.len() && (0..order.len()).all(|axis| order.contains(&axis));
        ensure!(is_permutation, "{order:?} is no order for the axes of {}", self.ty());
        let strides = strides(&self.shape);
        let axes: Vec<_> = order.iter().map(|&axis| (self.shape[axis], strides[axis])).collect();
        if order.iter().filter(|&&axis| self.shape[axis] > 1).is_sorted() || self.is_empty() {
            return self.computed()?.reshaped(&axes.iter().map(|axis| axis.0).collect::<Vec<_>>());
        }
        self.computed()?.strided(0, &axes)
    }

    /// Copies elements from an offset on, along axes that each have a size and a stride.
    fn strided(&self, offset: usize, axes: &[(usize, usize)]) -> Result<Self> {
        let mut copy = Self::zeros(self.dtype, &axes.iter().map(|axis| axis.0).collect::<Vec<_>>())?;
        copy_strided(&self.bytes()[offset * self.dtype.bytes()..], axes, self.dtype.bytes(), copy.bytes_mut());
        Ok(copy)
    }

    /// Whether a test holds for each of some stored tensors, which between them have every element and no other, in any
    /// order and perhaps twice. It stops at the first for which it does not.
    pub fn all(&self, test: &mut dyn FnMut(&Self) -> bool) -> Result<bool> {
        let Storage::Deferred(deferred) = &self.storage else { return Ok(test(self)) };
        match deferred.derivation.rearranges() {
            Some(sources) => try_all(sources, |source| source.all(test)),
            None => try_all(search_slices(&deferred.shape), |ranges| Ok(test(&deferred.derivation.slice(&ranges)?))),
        }
    }

    /// The first elements in row-major order, so many at most, as a vector.
    pub fn head(&self, count: usize) -> Result<Self> {
        self.reshaped(&[self.len()])?.slice(std::slice::from_ref(&(0..count.min(self.len()))))
    }

    /// A stored tensor with the same bytes, which lives as long as this one.
    pub(super) fn kept(&self) -> Result<&Self> {
        let Storage::Deferred(deferred) = &self.storage else { return Ok(self) };
        if let Some(kept) = deferred.kept.get() {
            return Ok(kept);
        }
        self.computed().map(|computed| deferred.kept.get_or_init(|| computed))
    }

    /// The bytes of a few elements from all over a large tensor.
    pub(super) fn sample(&self) -> Vec<u8> {
        const ELEMENTS: usize = 16;
        // The odd step keeps them from all lying in one column.
        let offsets = (0..ELEMENTS).map(|i| i * (self.len() / ELEMENTS) + i * 7);
        let Storage::Deferred(deferred) = &self.storage else {
            let width = self.dtype.bytes();
            return offsets.flat_map(|offset| &self.bytes()[offset * width..][..width]).copied().collect();
        };
        let element = |offset| {
            let ranges: Vec<_> = coordinates(&deferred.shape, offset).into_iter().map(|at| at..at + 1).collect();
            deferred.derivation.slice(&ranges).map_or(Vec::new(), |element| element.bytes().to_vec())
        };
        deferred.sample.get_or_init(|| offsets.flat_map(element).collect()).clone()
    }

    /// Whether a tensor of the same type and shape has the same bits.
    pub(super) fn has_elements_of(&self, other: &Self) -> bool {
        match (&self.storage, &other.storage) {
            _ if self.address() == other.address() => true,
            (Storage::Deferred(a), Storage::Deferred(b))
                if a.shape == b.shape && a.derivation.is_same(&*b.derivation) =>
            {
                true
            }
            (Storage::Deferred(_), _) | (_, Storage::Deferred(_)) => {
                let agree = |ranges: Vec<_>| Ok(self.slice(&ranges)? == other.slice(&ranges)?);
                try_all(search_slices(&self.shape), agree).unwrap_or(false)
            }
            _ => self.bytes() == other.bytes(),
        }
    }
}

fn try_all<T>(items: impl IntoIterator<Item = T>, test: impl FnMut(T) -> Result<bool>) -> Result<bool> {
    items.into_iter().map(test).find(|outcome| *outcome != Ok(true)).unwrap_or(Ok(true))
}
