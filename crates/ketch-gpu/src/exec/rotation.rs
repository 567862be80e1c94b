//! Keeps a recording for each of a few sets of buffers that take turns, as a loop's states and double buffers do.
//!
//! Changing a graph's launches can take the host longer than a short run takes the GPU. Any recording serves any buffers
//! once it is changed, so this only finds the one that needs least.

use std::collections::VecDeque;

/// Besides the one in use.
const MOST_KEPT: usize = 3;
/// Capturing costs as much as many changes, so a set must come back so often among the latest.
const RETURNS: usize = 6;
const LATEST: usize = RETURNS * (MOST_KEPT + 1);

pub struct Rotation<Buffer, T> {
    /// The set that the recording in use was last pointed at.
    current: Vec<Buffer>,
    /// The others, with the one that was used longest ago first.
    kept: VecDeque<(Vec<Buffer>, T)>,
    /// The sets that found no recording of their own.
    latest: VecDeque<Vec<Buffer>>,
}

impl<Buffer, T> Default for Rotation<Buffer, T> {
    fn default() -> Self {
        Self { current: Vec::new(), kept: VecDeque::new(), latest: VecDeque::new() }
    }
}

impl<Buffer: Clone + PartialEq, T> Rotation<Buffer, T> {
    /// Leaves the recording to change for this set in `in_use`, or none if a new one is to be captured.
    pub fn turn_to(&mut self, set: &[Buffer], in_use: &mut Option<T>) {
        if self.current == set {
            return;
        }
        let former = std::mem::replace(&mut self.current, set.to_vec());
        let own = self.kept.iter().position(|(other, _)| other == set).and_then(|at| self.kept.remove(at));
        if own.is_some() || self.keeps_returning() {
            let set_aside = std::mem::replace(in_use, own.map(|(_, recording)| recording));
            self.kept.extend(set_aside.map(|recording| (former, recording)));
            self.kept.drain(..self.kept.len().saturating_sub(MOST_KEPT));
        }
    }

    fn keeps_returning(&mut self) -> bool {
        self.latest.drain(..self.latest.len().saturating_sub(LATEST - 1));
        self.latest.push_back(self.current.clone());
        let does = self.latest.iter().filter(|&other| *other == self.current).count() >= RETURNS;
        self.latest.retain(|other| !does || *other != self.current);
        does
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The captures and the changes over 600 runs on so many sets in turn.
    fn work(sets: usize) -> (usize, usize) {
        let (mut rotation, mut in_use, mut captures, mut changes) = (Rotation::default(), None, 0, 0);
        for address in (0..sets).cycle().take(600) {
            rotation.turn_to(&[address], &mut in_use);
            match in_use.replace(address) {
                None => captures += 1,
                Some(before) => changes += usize::from(before != address),
            }
        }
        (captures, changes)
    }

    #[test]
    fn a_few_sets_soon_need_no_change_and_many_share_one_recording() {
        assert_eq!([1, 2, 3, 4, 5].map(work), [(1, 0), (2, 9), (3, 14), (4, 19), (1, 599)]);
    }
}
