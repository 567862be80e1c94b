//! Which weights L2 should evict first. Where they do not all fit, they would only push out code and activations.

use super::{BufferKind, Plan, Region, Step};

impl Plan {
    /// What one run reads of weights, counting only each step's largest.
    pub(crate) fn weight_bytes_read(&self) -> usize {
        self.steps.iter().filter_map(|step| self.largest_weight(step)).map(|(_, bytes)| bytes).sum()
    }

    /// The position among a step's reads of the weight to evict first. Where a step moves more of anything else, its blocks
    /// may read a weight long after each other.
    pub(crate) fn streamed_weight(&self, step: &Step) -> Option<usize> {
        let (position, bytes) = self.largest_weight(step).filter(|_| self.streams_weights)?;
        (2.0 * bytes as f64 >= step.cost.bytes).then_some(position)
    }

    /// Its position and its size. A table of which the step reads only some rows does not count.
    fn largest_weight(&self, step: &Step) -> Option<(usize, usize)> {
        let is_weight = |region: &Region| {
            matches!(self.buffers[region.buffer.0].kind, BufferKind::Constant(_))
                && region.run_bytes as f64 <= step.cost.bytes
        };
        let weights = step.reads.iter().enumerate().filter(|(_, region)| is_weight(region));
        weights.map(|(position, region)| (position, region.run_bytes)).max_by_key(|&(_, bytes)| bytes)
    }
}
