//! Keeps a recording for each of a few sets of buffers that take turns, as a loop's states and double buffers do.
//!
//! Changing a graph's launches can take the host longer than a short run takes the GPU.

use std::collections::VecDeque;

use super::DeviceSlice;

/// The inputs', then the outputs'. Without a slice, that one is the instance's own.
pub type Slices = Vec<Option<DeviceSlice>>;

/// Besides the one in use.
const MOST_KEPT: usize = 3;
/// Capturing costs as much as many changes, so a set must come back so often among the latest.
const RETURNS: usize = 6;
const LATEST: usize = RETURNS * (MOST_KEPT + 1);

pub struct Rotation<T> {
    kept: Vec<(Slices, T)>,
    /// The sets that a recording was changed for.
    latest: VecDeque<Slices>,
}

impl<T> Default for Rotation<T> {
    fn default() -> Self {
        Self { kept: Vec::new(), latest: VecDeque::new() }
    }
}

impl<T> Rotation<T> {
    pub fn take(&mut self, slices: &Slices) -> Option<T> {
        self.kept.iter().position(|(own, _)| own == slices).map(|position| self.kept.remove(position).1)
    }

    /// If there are too many, the one that was used longest ago goes.
    pub fn keep(&mut self, slices: Slices, recording: T) {
        self.kept.push((slices, recording));
        self.kept.drain(..self.kept.len().saturating_sub(MOST_KEPT));
    }

    /// Notes that a set has no recording, and says whether to make it one rather than change another's.
    pub fn deserves_its_own(&mut self, slices: &Slices) -> bool {
        self.latest.drain(..self.latest.len().saturating_sub(LATEST - 1));
        self.latest.push_back(slices.clone());
        let deserves = self.latest.iter().filter(|&other| other == slices).count() >= RETURNS;
        self.latest.retain(|other| !deserves || other != slices);
        deserves
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The captures and the changes over 600 runs on so many sets in turn.
    fn work(sets: usize) -> (usize, usize) {
        let set = |run: usize| vec![Some(DeviceSlice { address: 256 * (run % sets), bytes: 4 })];
        let (mut rotation, mut captures, mut changes) = (Rotation::default(), 0, 0);
        for run in 1..600 {
            let is_kept = rotation.take(&set(run)).is_some();
            let captures_now = !is_kept && rotation.deserves_its_own(&set(run));
            if is_kept || captures_now {
                rotation.keep(set(run - 1), ());
            }
            captures += usize::from(captures_now);
            changes += usize::from(!is_kept && !captures_now);
        }
        (captures, changes)
    }

    #[test]
    fn a_few_sets_soon_need_no_change_and_many_are_never_captured() {
        assert_eq!([2, 3, 4, 5].map(work), [(1, 10), (2, 15), (3, 20), (0, 599)]);
    }
}
