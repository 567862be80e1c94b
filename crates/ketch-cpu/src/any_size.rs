//! Running a graph that has free dimensions.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ketch_ir::{Dim, Graph, Result, Sizes};

use crate::program::CpuProgram;
use crate::weights::WeightCache;

/// How many sets of sizes stay compiled. Each program is only a list of steps, since they share their weights.
const MOST_PROGRAMS: usize = 32;

/// An optimized graph with free dimensions, which is compiled for each set of sizes that it meets. Threads share it.
pub struct AnySizeProgram {
    graph: Graph,
    weights: Arc<WeightCache>,
    /// All of its sizes that vary. Symbols may change while these do not, as the ends of a slice that moves along do.
    varying: Vec<Dim>,
    /// Each with the values of those. The last that was used comes first.
    recent: Mutex<VecDeque<(Vec<i64>, CpuProgram)>>,
}

impl AnySizeProgram {
    /// Compiles nothing yet.
    #[allow(clippy::mutable_key_type, reason = "a dimension hashes its expression, never its scope")]
    pub fn new(graph: Graph, weights: Arc<WeightCache>) -> Self {
        let dims = graph.values().flat_map(|value| graph.shape(value).iter().chain(graph[value].op.dims()));
        let varying: HashSet<_> = dims.filter(|dim| dim.as_fixed().is_none()).cloned().collect();
        Self { varying: varying.into_iter().collect(), graph, weights, recent: Mutex::default() }
    }

    fn recent(&self) -> MutexGuard<'_, VecDeque<(Vec<i64>, CpuProgram)>> {
        self.recent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The program for some sizes. Compiling a new one takes milliseconds once the weights are packed.
    pub fn at(&self, sizes: &Sizes) -> Result<CpuProgram> {
        let values: Vec<_> = self.varying.iter().map(|dim| sizes.of(dim)).collect();
        let known = self.recent().iter().find(|entry| entry.0 == values).map(|entry| entry.1.clone());
        let program = known.map_or_else(|| CpuProgram::compile(&self.graph.specialized(sizes)?, &self.weights), Ok)?;
        let mut recent = self.recent();
        recent.retain(|entry| entry.0 != values);
        recent.truncate(MOST_PROGRAMS - 1);
        recent.push_front((values, program.clone()));
        Ok(program)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_that_moves_along_is_compiled_once() {
        let text = "dim start = 3\ndim end = 5\n%y = iota : i64[end-start]\noutput \"y\" = %y";
        let any = AnySizeProgram::new(text.parse().unwrap(), Arc::default());
        let programs_after = |(start, end)| {
            any.at(&Sizes(vec![("start".into(), start), ("end".into(), end)])).unwrap();
            any.recent().len()
        };
        assert_eq!([(3, 5), (4, 6), (4, 7)].map(programs_after), [1, 1, 2]);
    }
}
