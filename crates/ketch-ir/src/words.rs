//! A tensor's own memory, which a later tensor can reuse.

use std::sync::{Arc, Mutex, PoisonError, Weak};

/// A caller often holds one run's outputs during the next.
const MOST_SPARES: usize = 3;

type Shelf = Mutex<Vec<Vec<u64>>>;

/// Words, so that every element type is aligned.
#[derive(Clone)]
pub(crate) struct Words {
    pub(crate) all: Vec<u64>,
    home: Weak<Shelf>,
}

/// The memory of the last few tensors of some purpose that were dropped.
#[derive(Default)]
pub struct Spares(Arc<Shelf>);

impl Words {
    pub(crate) fn zeros(count: usize) -> Option<Self> {
        bytemuck::try_zeroed_vec(count).ok().map(Self::from)
    }
}

impl From<Vec<u64>> for Words {
    fn from(all: Vec<u64>) -> Self {
        Self { all, home: Weak::new() }
    }
}

impl Drop for Words {
    fn drop(&mut self) {
        let Some(shelf) = self.home.upgrade() else { return };
        let mut shelf = shelf.lock().unwrap_or_else(PoisonError::into_inner);
        shelf.truncate(MOST_SPARES - 1);
        shelf.insert(0, std::mem::take(&mut self.all));
    }
}

impl Spares {
    pub(crate) fn take(&self, count: usize) -> Option<Words> {
        let mut shelf = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let spare = shelf.iter().position(|spare| spare.len() == count).map(|position| shelf.remove(position));
        let all = spare.or_else(|| bytemuck::try_zeroed_vec(count).ok())?;
        Some(Words { all, home: Arc::downgrade(&self.0) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, Tensor};

    #[test]
    fn memory_is_reused_only_once_nothing_holds_it() {
        let spares = Spares::default();
        let make = || Tensor::recycled(DType::U8, &[64], &spares).unwrap();
        let mut first = make();
        let (address, clone) = (first.bytes_mut().as_ptr(), first.clone());
        drop(first);
        let second = make();
        assert_ne!(second.bytes().as_ptr(), address);
        drop(clone);
        assert_eq!(make().bytes_mut().as_ptr(), address);
    }
}
