//! Chooses a stream for each step.
//!
//! The steps are cut into chains, starting with the critical path. Every chain begins on stream 0, and moves only if
//! that shortens the estimated time of the whole.

use crate::plan::Step;
use crate::plan::overlap::conflict;

/// What a dependency costs between streams, over and above one within a stream, in microseconds. PDL hides most of it.
const CROSSING: f64 = 1.5;
const CROSSING_WITH_PDL: f64 = 0.2;
/// No step takes less, whatever its estimate says.
const SHORTEST: f64 = 1.0;
/// The part of a step that leaves the GPU idle however many blocks it has.
const LATENCY: f64 = 1.5;
/// A grid of this many blocks for each multiprocessor leaves no room for another beside it.
const FULL_OCCUPANCY: usize = 2;
/// A move must save this much, since the estimates are rough.
const LEAST_GAIN: f64 = 0.5;
/// A second round lets a chain follow those that moved after it.
const ROUNDS: usize = 2;

/// Streams for some steps, which are named by their position among them.
pub struct Branches {
    /// The order in which to enqueue them.
    pub order: Vec<usize>,
    /// By step.
    pub streams: Vec<usize>,
    /// By step: the steps that it must follow, less those that it follows through them.
    pub needs: Vec<Vec<usize>>,
}

impl Branches {
    pub fn new(steps: &[Step], most_streams: usize, multiprocessors: usize) -> Self {
        let needs = dependencies(steps);
        let times: Vec<_> = steps.iter().map(time).collect();
        // The longest path from the start of each step to the end.
        let mut ranks = times.clone();
        for step in (0..steps.len()).rev() {
            for &need in &needs[step] {
                ranks[need] = ranks[need].max(times[need] + ranks[step]);
            }
        }
        let mut order: Vec<_> = (0..steps.len()).collect();
        order.sort_by(|&a, &b| ranks[b].total_cmp(&ranks[a]));

        let mut branches = Self { order, streams: vec![0; steps.len()], needs };
        let mut chains = branches.chains();
        let length = |chain: &[usize]| chain.iter().map(|&step| times[step]).sum::<f64>();
        chains[1..].sort_by(|a, b| length(b).total_cmp(&length(a)));
        let crowding: Vec<_> = steps.iter().map(|step| crowding(step, multiprocessors)).collect();
        let crossing: Vec<_> = steps.iter().map(|step| crossing(step, multiprocessors)).collect();
        for chain in (0..ROUNDS).flat_map(|_| &chains[1..]) {
            branches.place_chain(chain, most_streams, &|branches| branches.estimate(&times, &crowding, &crossing));
        }
        if branches.streams.iter().all(|&stream| stream == 0) {
            // The plan's own order keeps fewer buffers alive.
            branches.order.sort_unstable();
        }
        branches
    }

    /// Each step continues the chain of a step that it needs, if none more urgent has.
    fn chains(&self) -> Vec<Vec<usize>> {
        let mut chains: Vec<Vec<usize>> = Vec::new();
        let mut chain_of = vec![0; self.order.len()];
        for &step in &self.order {
            let open = self.needs[step].iter().filter(|&need| chains[chain_of[*need]].last() == Some(need));
            chain_of[step] = open.map(|&need| chain_of[need]).min().unwrap_or(chains.len());
            chains.resize_with(chains.len().max(chain_of[step] + 1), Vec::new);
            chains[chain_of[step]].push(step);
        }
        chains
    }

    /// Puts a chain on the stream where the estimate is least, trying those in use and one more.
    fn place_chain(&mut self, chain: &[usize], most_streams: usize, estimate: &dyn Fn(&Self) -> f64) {
        let in_use = self.streams.iter().max().map_or(1, |last| last + 1);
        let mut best = (estimate(self) - LEAST_GAIN, self.streams[chain[0]]);
        for stream in 0..most_streams.min(in_use + 1) {
            chain.iter().for_each(|&step| self.streams[step] = stream);
            let time = estimate(self);
            if time < best.0 {
                best = (time, stream);
            }
        }
        chain.iter().for_each(|&step| self.streams[step] = best.1);
    }

    /// When the last step ends. Work that fills the GPU delays stream 0 as much from beside it as on it.
    fn estimate(&self, times: &[f64], crowding: &[f64], crossing: &[f64]) -> f64 {
        let mut ends = vec![0.0; times.len()];
        let mut free = vec![0.0; self.streams.iter().max().map_or(1, |last| last + 1)];
        let mut delay = 0.0;
        for &step in &self.order {
            let stream = self.streams[step];
            let ready = |&need: &usize| ends[need] + if self.streams[need] == stream { 0.0 } else { crossing[step] };
            ends[step] = self.needs[step].iter().map(ready).fold(free[stream], f64::max) + times[step];
            free[stream] = ends[step];
            delay += if stream == 0 { 0.0 } else { crowding[step] };
        }
        free.into_iter().fold(0.0, f64::max) + delay
    }
}

fn time(step: &Step) -> f64 {
    step.cost.microseconds.max(SHORTEST)
}

/// The share of the GPU that a step takes.
fn share(step: &Step, multiprocessors: usize) -> f64 {
    let full = (FULL_OCCUPANCY * multiprocessors) as f64;
    let blocks = step.launch().map_or(full, |launch| launch.grid.iter().map(|size| size.hint() as f64).product());
    (blocks / full).min(1.0)
}

/// How long a step keeps the whole GPU to itself.
fn crowding(step: &Step, multiprocessors: usize) -> f64 {
    (time(step) - LATENCY).max(0.0) * share(step, multiprocessors)
}

/// What it costs a step to wait for another stream. It starts early only if there is room for it.
fn crossing(step: &Step, multiprocessors: usize) -> f64 {
    let starts_early = step.launch().is_some_and(|launch| launch.pdl) && share(step, multiprocessors) < 1.0;
    if starts_early { CROSSING_WITH_PDL } else { CROSSING }
}

fn dependencies(steps: &[Step]) -> Vec<Vec<usize>> {
    let mut ancestors: Vec<Vec<bool>> = Vec::new();
    let mut needs = vec![Vec::new(); steps.len()];
    for (later, needs) in needs.iter_mut().enumerate() {
        let mut follows = vec![false; later];
        for earlier in (0..later).rev() {
            if !follows[earlier] && conflict(&steps[earlier], &steps[later]).is_some() {
                needs.push(earlier);
                follows[earlier] = true;
                follows.iter_mut().zip(&ancestors[earlier]).for_each(|(follows, through)| *follows |= through);
            }
        }
        ancestors.push(follows);
    }
    needs
}
