//! A small cache that forgets what has gone unused for longest.

/// At most `CAPACITY` entries, the last used first.
pub(crate) struct Recent<T, const CAPACITY: usize>(Vec<T>);

impl<T, const CAPACITY: usize> Default for Recent<T, CAPACITY> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T, const CAPACITY: usize> Recent<T, CAPACITY> {
    /// The entry that `serves`, which is made if there is none. Room is made first, so that its memory can be reused.
    pub(crate) fn get_or_make<E>(
        &mut self,
        serves: impl Fn(&T) -> bool,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<&mut T, E> {
        if self.get(serves).is_none() {
            self.0.truncate(CAPACITY - 1);
            self.0.insert(0, make()?);
        }
        Ok(&mut self.0[0])
    }

    pub(crate) fn get(&mut self, serves: impl Fn(&T) -> bool) -> Option<&T> {
        let position = self.0.iter().position(serves)?;
        self.0[..=position].rotate_right(1);
        self.0.first()
    }

    pub(crate) fn entries(&mut self) -> &mut Vec<T> {
        &mut self.0
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter()
    }

    pub(crate) fn insert(&mut self, entry: T) {
        self.0.truncate(CAPACITY - 1);
        self.0.insert(0, entry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forgets_what_has_gone_unused_for_longest() {
        let (mut recent, mut made) = (Recent::<u32, 2>::default(), Vec::new());
        for key in [1, 2, 1, 3, 1, 2] {
            let make = || {
                made.push(key);
                Ok::<_, ()>(key)
            };
            assert_eq!(recent.get_or_make(|&entry| entry == key, make).copied(), Ok(key));
        }
        assert_eq!(made, [1, 2, 3, 2]);
    }
}
