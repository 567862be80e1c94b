//! Notices the sizes that are common enough to deserve a variant of their own.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use ketch_ir::Sizes;

use super::Variant;

/// A wish is acted on once it comes up this often within one round of runs. So a round has room for only a few, and
/// sizes that never repeat soon, as in a growing cache, have none.
const OFTEN: usize = 32;
const ROUND: usize = 256;
/// A variant's tiles suit sizes that are within this many doublings of its own.
const NEAR: u32 = 1;
/// How many wishes are remembered as granted, so that one which failed or was forgotten is not soon tried again.
const REMEMBERED: usize = 64;

/// A variant that would be quicker than the one at some address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Wish {
    /// With these sizes as constants.
    Exact(usize, Sizes),
    /// With free sizes still, but built for ones of about these magnitudes.
    Nearer(usize, Vec<u32>),
}

impl Wish {
    pub(super) fn is_exact(&self) -> bool {
        matches!(self, Self::Exact(..))
    }
}

#[derive(Default)]
pub(super) struct Demand {
    runs: usize,
    counts: HashMap<Wish, usize>,
    granted: VecDeque<Wish>,
}

/// How many whole doublings lie between two sets of sizes, over all their symbols.
pub(super) fn distance(built_for: &Sizes, live: &Sizes) -> u32 {
    let doublings = |(name, value): &(Arc<str>, i64)| {
        let (value, other) = (*value, live.0.iter().find(|symbol| symbol.0 == *name)?.1);
        value.max(other).checked_div(value.min(other))?.checked_ilog2()
    };
    built_for.0.iter().filter_map(doublings).sum()
}

impl Demand {
    /// Counts a run of a variant with free sizes. Only with `has_tiles` does it matter what it was built for.
    pub(super) fn note(&mut self, variant: &Arc<Variant>, sizes: &Sizes, has_tiles: bool) -> Option<Wish> {
        self.runs += 1;
        if self.runs.is_multiple_of(ROUND) {
            self.counts.clear();
        }
        let address = Arc::as_ptr(variant) as usize;
        let magnitudes = || sizes.0.iter().map(|symbol| symbol.1.max(1).ilog2()).collect();
        let nearer = (has_tiles && distance(&variant.hints, sizes) > NEAR).then(|| Wish::Nearer(address, magnitudes()));
        [Wish::Exact(address, sizes.clone())].into_iter().chain(nearer).find(|wish| {
            let count = self.counts.entry(wish.clone()).or_default();
            *count += 1;
            count.is_multiple_of(OFTEN) && !self.granted.contains(wish)
        })
    }

    pub(super) fn grant(&mut self, wish: Wish) {
        self.granted.truncate(REMEMBERED - 1);
        self.granted.push_front(wish);
    }
}
