//! Segments: as many of a body's nodes as can be one graph, given what a run has reached.

use ketch_ir::{Sizes, Tensor, TensorType};

use super::Item;
use super::formula::{Formula, Probe};
use crate::{Failure, Result};

/// The name of the input that a graph with random operators has: two `u64`, which differ for each run of it.
pub const RANDOM_STATE: &str = "<random state>";

/// Where a segment starts. The default is the start of the model.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Site {
    /// The way to its body: each node that is entered, with the attribute unless it calls a function.
    pub(crate) path: Vec<(usize, Option<&'static str>)>,
    pub(crate) node: usize,
}

/// What a run has under a name.
#[derive(Clone, Debug)]
pub enum Found {
    /// A tensor of this fixed type.
    Tensor(TensorType),
    /// Something that cannot be an input of a graph.
    Other,
    /// Nothing.
    Nothing,
}

/// All that a run has when it reaches a site. Reading may fail with the caller's own error, `E`.
pub trait Surroundings<E> {
    /// Looks a name up.
    fn find(&self, name: &str) -> Found;

    /// A tensor's elements. They are asked for only if they decide a shape, an attribute or a branch.
    fn read(&self, name: &str) -> Result<Tensor, Failure<E>>;
}

/// What the driver needs to know about a graph: which runs it serves, and what its outputs stand for.
#[derive(Clone, Debug)]
pub struct Segment {
    pub(crate) inputs: Vec<(String, TensorType)>,
    pub(crate) probes: Vec<Probe>,
    /// The first node that it leaves.
    pub(crate) end: usize,
    /// Whether the body's outputs are all there after it.
    pub(crate) is_last: bool,
    pub(crate) is_whole: bool,
    pub(crate) gives: Vec<(String, Item<Given>)>,
}

/// Where a tensor that outlives a segment comes from. Positions are among the graph's inputs or outputs.
#[derive(Clone, Debug)]
pub(crate) enum Given {
    Output(usize),
    /// An output that the host works out too, whenever it has the formula's inputs. So a loop that only counts never waits
    /// for its condition.
    Counted(usize, Formula),
    /// Of an output, only as much along an axis as another one says.
    Trimmed {
        output: usize,
        axis: usize,
        count: usize,
    },
    Input(usize),
    Constant(Tensor),
    /// From sizes alone, so that the host need not wait for it.
    Computed(Formula),
}

impl Segment {
    /// Whether its graph takes just the model's inputs, and gives its outputs.
    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// Whether it reaches the end of its body.
    pub fn is_last(&self) -> bool {
        self.is_last
    }

    /// Whether it gets at least as far as another from the same site.
    pub fn reaches(&self, other: &Self) -> bool {
        self.end >= other.end
    }

    /// The names of its graph's inputs.
    pub fn inputs(&self) -> impl Iterator<Item = &str> {
        self.inputs.iter().map(|(name, _)| name.as_str())
    }

    /// For each output that data cuts short: the position of the output that says where, its own position, and the axis.
    pub fn trimmed(&self) -> impl Iterator<Item = [usize; 3]> {
        self.gives.iter().filter_map(|(_, item)| match *item {
            Item::Tensor(Given::Trimmed { output, axis, count }) => Some([count, output, axis]),
            _ => None,
        })
    }

    /// The names of the inputs whose elements it depends on.
    pub fn deciding_inputs(&self) -> impl Iterator<Item = &str> {
        self.probes.iter().flat_map(|probe| probe.formula.inputs())
    }

    /// Its symbols' values in a run, unless something differs that it has as fixed. The guards are yet to be checked.
    pub fn sizes_for<E>(&self, surroundings: &dyn Surroundings<E>) -> Result<Option<Sizes>, Failure<E>> {
        let mut sizes = Sizes::default();
        for (name, ty) in self.inputs.iter().filter(|(name, _)| name != RANDOM_STATE) {
            let Found::Tensor(found) = surroundings.find(name) else { return Ok(None) };
            let is_alike = found.dtype == ty.dtype && found.shape.len() == ty.shape.len();
            if !is_alike || !ty.shape.iter().zip(found.shape.iter()).all(|(dim, size)| sizes.bind(dim, size.hint())) {
                return Ok(None);
            }
        }
        for probe in &self.probes {
            let inputs = probe.formula.inputs().map(|name| surroundings.read(name)).collect::<Result<Vec<_>, _>>()?;
            if !probe.holds(&mut sizes, &inputs)? {
                return Ok(None);
            }
        }
        Ok(Some(sizes))
    }
}
