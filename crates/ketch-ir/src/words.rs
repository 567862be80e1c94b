//! A tensor's own memory, which a later tensor can reuse.

use std::sync::{Arc, Mutex, PoisonError, Weak};

/// For each power of two. A caller often holds one run's outputs during the next.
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
        let class = |words: &Vec<u64>| words.capacity().next_power_of_two();
        let mut alike = shelf.iter().enumerate().filter(|(_, spare)| class(spare) == class(&self.all));
        if let Some((oldest, _)) = alike.nth(MOST_SPARES - 1) {
            shelf.remove(oldest);
        }
        shelf.insert(0, std::mem::take(&mut self.all));
    }
}

impl Spares {
    pub(crate) fn take(&self, count: usize) -> Option<Words> {
        let mut shelf = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let rounded = count.checked_next_power_of_two()?;
        let mut all = match shelf.iter().position(|spare| (count..=rounded).contains(&spare.capacity())) {
            Some(position) => shelf.remove(position),
            // Sizes that keep changing are rounded up. Allocating each afresh would fragment the heap over a long run.
            None if shelf.iter().any(|spare| spare.len() != count) => bytemuck::try_zeroed_vec(rounded).ok()?,
            None => bytemuck::try_zeroed_vec(count).ok()?,
        };
        all.resize(count, 0);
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

    #[test]
    fn changing_sizes_share_a_few_allocations() {
        let spares = Spares::default();
        for count in (0..1000).map(|turn| turn * 37 % 1000 + 1) {
            let words = spares.take(count).unwrap();
            assert!(words.all.len() == count && words.all.capacity() < 2 * count);
        }
        assert_eq!(spares.0.lock().unwrap().len(), 11);
    }
}
