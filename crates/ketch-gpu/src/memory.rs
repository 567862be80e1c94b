//! Gives stored values and constants their buffers, and says where each element lies.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use ketch_ir::{DType, Dim, Graph, Op, Shape, Tensor, TensorType, Value};

use crate::fuse::Fusion;
use crate::fuse::horizontal::appended_axis;
use crate::fuse::layout::{InnerAxes, axis_order, inner_axes};
use crate::index::Index;
use crate::index::views::result_coordinates;
use crate::plan::{Buffer, BufferId, BufferKind, Plan, Port, Region};
use crate::ranges::Watches;
use crate::settings::Settings;
use crate::weights::{Packing, Weights};

/// An element in memory.
#[derive(Clone, Debug)]
pub struct Location {
    /// All the memory of the value that it belongs to.
    pub region: Region,
    /// Its type in memory.
    pub dtype: DType,
    /// Its position in the buffer, in elements.
    pub offset: Index,
    /// Whether no kernel writes it.
    pub constant: bool,
}

/// A buffer that holds one whole tensor densely.
#[derive(Clone, Debug)]
pub struct Place {
    /// The buffer.
    pub buffer: BufferId,
    /// The type of its elements.
    pub dtype: DType,
    /// The tensor's shape.
    pub shape: Shape,
    /// The axis that is moved innermost.
    pub inner: usize,
}

/// What a plan's kernels count elements in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Offsets {
    /// `u32`, and `i32` in addresses.
    Small,
    /// `u32`.
    Large,
    /// `u64`.
    Wide,
}

impl Offsets {
    /// Half of each range is left for the tiles and padding that overhang a tensor.
    fn of(graph: &Graph) -> Self {
        let fit = |bits: u32| graph.values().all(|value| graph.shape(value).count().less_than(1i64 << bits));
        let narrowest = [(30, Self::Small), (31, Self::Large)].into_iter().find(|&(bits, _)| fit(bits));
        narrowest.map_or(Self::Wide, |(_, offsets)| offsets)
    }
}

/// The plan's buffers, as lowering makes them.
pub struct MemoryMap<'g> {
    /// The graph being lowered.
    pub graph: &'g Graph,
    /// Its fusion.
    pub fusion: &'g Fusion,
    /// What it is lowered for.
    pub settings: Settings,
    /// The values whose ranges are checked.
    pub watches: Watches,
    /// Their marks and their findings, once there are any.
    watch_buffers: Option<[BufferId; 2]>,
    /// The value that each scratch buffer was made for.
    holders: HashMap<BufferId, Value>,
    plan: Plan,
    /// By buffer.
    dtypes: Vec<DType>,
    inner_axes: Vec<InnerAxes>,
    places: HashMap<Value, Place>,
    constants: HashMap<(Value, Packing), BufferId>,
    /// Pairs of floats for each row: a folded norm's statistics, and the moments of its operand.
    pairs: HashMap<Value, Place>,
    /// A pair of floats for each value whose range is measured, if any is.
    pub range_ends: Option<BufferId>,
    status: Option<BufferId>,
    pub offsets: Offsets,
    sources: HashSet<Arc<str>>,
}

impl<'g> MemoryMap<'g> {
    /// Makes a buffer for each stored value that needs one.
    pub fn new(graph: &'g Graph, fusion: &'g Fusion, settings: Settings) -> Self {
        let mut memory = Self {
            graph,
            fusion,
            settings,
            watches: Watches::default(),
            watch_buffers: None,
            holders: HashMap::new(),
            plan: Plan::default(),
            dtypes: Vec::new(),
            inner_axes: inner_axes(graph, fusion),
            places: HashMap::new(),
            constants: HashMap::new(),
            pairs: HashMap::new(),
            range_ends: None,
            status: None,
            offsets: Offsets::of(graph),
            sources: HashSet::new(),
        };
        memory.plan.inputs = memory.ports(graph.inputs(), &BufferKind::Input);
        memory.plan.outputs = memory.ports(graph.outputs(), &BufferKind::Output);
        if let pairs @ 1.. = fusion.range_ends.count() {
            let ty = TensorType::new(DType::F32, Shape::of(&[pairs, 2]));
            memory.range_ends = Some(memory.temporary("range ends".to_owned(), &ty, BufferKind::Scratch).buffer);
        }
        for value in graph.values().filter(|value| fusion.stored[value.index()]) {
            if !fusion.enclosures.contains_key(&value) && !memory.places.contains_key(&value) {
                let place = memory.scratch(value, memory.storage_type(value), memory.inner_axis(value));
                memory.places.insert(value, place);
            }
        }
        memory
    }

    fn ports(&mut self, values: &[(String, Value)], kind: &BufferKind) -> Vec<Port> {
        let port = |(name, value): &(String, Value)| {
            let ty = self.graph[*value].ty.clone();
            let buffer = self.buffer(name.clone(), ty.dtype, bytes_of(&ty.shape, ty.dtype), kind.clone());
            let inner = ty.shape.len().saturating_sub(1);
            self.places.insert(*value, Place { buffer, dtype: ty.dtype, shape: ty.shape.clone(), inner });
            Port { name: name.clone(), ty, buffer }
        };
        values.iter().map(port).collect()
    }

    fn buffer(&mut self, name: String, dtype: DType, bytes: impl Into<Dim>, kind: BufferKind) -> BufferId {
        self.dtypes.push(dtype);
        self.plan.buffers.push(Buffer::new(name, bytes, kind));
        BufferId(self.plan.buffers.len() - 1)
    }

    /// Makes room in the arena for the value's elements.
    pub fn scratch(&mut self, value: Value, dtype: DType, inner: usize) -> Place {
        let shape = self.graph.shape(value).clone();
        let buffer =
            self.buffer(format!("{value} {dtype}{shape}"), dtype, bytes_of(&shape, dtype), BufferKind::Scratch);
        self.holders.insert(buffer, value);
        Place { buffer, dtype, shape, inner }
    }

    /// The value that a scratch buffer was made for.
    pub fn holder(&self, buffer: BufferId) -> Option<Value> {
        self.holders.get(&buffer).copied()
    }

    /// Makes room in the arena for so many elements that one step needs while it runs.
    pub fn workspace(&mut self, dtype: DType, count: usize) -> Region {
        self.dtypes.push(dtype);
        self.plan.buffers.push(Buffer::workspace("workspace".to_owned(), count * dtype.bytes()));
        self.whole(BufferId(self.plan.buffers.len() - 1))
    }

    /// Makes so many counters, which a kernel finds at zero and must leave so.
    pub fn counters(&mut self, count: usize) -> BufferId {
        self.buffer("counters".to_owned(), DType::U32, count * size_of::<u32>(), BufferKind::Zeroed)
    }

    /// Where the current group marks a value's range: a buffer, and the bytes from its start.
    pub fn marks(&mut self, value: Value) -> (BufferId, usize) {
        let [marks, findings] = self.watch_buffers.unwrap_or_else(|| {
            [("marks", BufferKind::Zeroed), ("findings", BufferKind::Findings)]
                .map(|(name, kind)| self.buffer(name.to_owned(), DType::U8, 0, kind))
        });
        self.watch_buffers = Some([marks, findings]);
        let offset = self.watches.offset(self.graph, value);
        self.plan.buffers[marks.0].bytes = self.watches.bytes();
        self.plan.buffers[findings.0].bytes = self.watches.all.len();
        (marks, offset)
    }

    /// How many values are watched so far, with the buffers of their marks and their findings, if any is.
    pub fn watched(&self) -> Option<(usize, [BufferId; 2])> {
        self.watch_buffers.map(|buffers| (self.watches.all.len(), buffers))
    }

    /// The graph's outputs.
    pub fn outputs(&self) -> &[Port] {
        &self.plan.outputs
    }

    /// The input that may be the very same memory as an output.
    pub fn changed_in_place(&self, output: BufferId) -> Option<BufferId> {
        self.plan.in_place.iter().find(|pair| pair[1] == output).map(|pair| pair[0])
    }

    /// Makes room, in the arena or on the host, for a row-major tensor that is no value of the graph.
    pub fn temporary(&mut self, name: String, ty: &TensorType, kind: BufferKind) -> Place {
        let buffer = self.buffer(format!("{name} {ty}"), ty.dtype, bytes_of(&ty.shape, ty.dtype), kind);
        Place { buffer, dtype: ty.dtype, shape: ty.shape.clone(), inner: ty.shape.len().saturating_sub(1) }
    }

    /// Makes room for so many pairs of floats for each of a value's rows, unless it has that.
    pub fn make_pairs(&mut self, value: Value, count: usize) {
        if !self.pairs.contains_key(&value) {
            let shape = self.graph.shape(value);
            let ty = TensorType::new(DType::F32, shape.with(shape.len() - 1, 2 * count));
            let place = self.temporary(format!("{value} moments"), &ty, BufferKind::Scratch);
            self.pairs.insert(value, place);
        }
    }

    /// How many those are.
    pub fn pairs_in_row(&self, value: Value) -> usize {
        let place = &self.pairs[&value];
        place.shape[place.inner].hint() as usize / 2
    }

    /// Where one of those floats lies, for the row that has the element at `at`.
    pub fn locate_pair(&self, value: Value, at: &[Index], float: &Index) -> Location {
        self.locate_in(&self.pairs[&value], &[&at[..at.len() - 1], std::slice::from_ref(float)].concat())
    }

    /// A stored value's own buffer.
    pub fn place(&self, value: Value) -> Option<Place> {
        self.places.get(&value).cloned()
    }

    /// The value's own buffer, if that holds it as a caller's would: in row-major order and its declared type.
    pub fn row_major(&self, value: Value) -> Option<Place> {
        let place = self.places.get(&value).filter(|place| place.dtype == self.graph.dtype(value))?;
        place.shape.iter().skip(place.inner + 1).all(|size| *size == 1).then(|| place.clone())
    }

    /// Lets a caller give a scatter's data and its result one buffer, if those are an input that nothing else reads and
    /// an output. The step that copies the one to the other must then allow for that.
    pub fn allow_in_place(&mut self, scatter: Value) -> Option<[BufferId; 2]> {
        let (graph, data) = (self.graph, self.graph[scatter].inputs[0]);
        let pair = [self.places.get(&data)?.buffer, self.places.get(&scatter)?.buffer];
        let kinds = pair.map(|buffer| &self.plan.buffers[buffer.0].kind);
        let readers = graph.values().flat_map(|value| &graph[value].inputs).filter(|&&input| input == data);
        if !matches!(kinds, [BufferKind::Input, BufferKind::Output]) || readers.count() > 1 {
            return None;
        }
        self.plan.in_place.insert(pair);
        self.plan.appends.extend(appended_axis(graph, scatter).map(|_| pair));
        Some(pair)
    }

    /// Whether a place lies in the arena.
    pub fn is_scratch(&self, place: &Place) -> bool {
        matches!(self.plan.buffers[place.buffer.0].kind, BufferKind::Scratch)
    }

    /// The axis along which it is quickest to walk the value.
    pub fn inner_axis(&self, value: Value) -> usize {
        self.inner_axes[value.index()].inner
    }

    /// The axis along which it is quickest to walk the value's operands.
    pub fn natural_axis(&self, value: Value) -> usize {
        self.inner_axes[value.index()].natural
    }

    /// The type that the value has if it is stored.
    pub fn storage_type(&self, value: Value) -> DType {
        self.fusion.numerics.storage_type(value)
    }

    /// The 16-bit type to which a value must be rounded in registers, so that they hold what its other readers see.
    pub fn rounding(&self, value: Value) -> Option<DType> {
        let dtype = match self.places.get(&self.fusion.outermost(value)) {
            Some(place) => place.dtype,
            None => self.fusion.numerics.is_searched(value).then(|| self.storage_type(value))?,
        };
        matches!(dtype, DType::F16 | DType::Bf16).then_some(dtype)
    }

    /// Whether offsets need 64 bits.
    pub fn needs_wide_offsets(&self) -> bool {
        self.offsets == Offsets::Wide
    }

    /// Where a stored value's element lies.
    pub fn locate(&self, value: Value, at: &[Index]) -> Option<Location> {
        if !self.fusion.stored[value.index()] {
            return None;
        }
        let place = self.places.get(&self.fusion.outermost(value))?;
        let mut location = self.locate_in(place, &self.outermost_coordinates(value, at));
        if self.fusion.enclosures.contains_key(&value) && self.plan.buffers[place.buffer.0].varying.is_none() {
            let axes = self.graph.shape(value).iter().enumerate();
            let anywhere: Vec<_> = axes.map(|(axis, size)| Index::coordinate(&format!("i{axis}"), size)).collect();
            location.region =
                covering(place, &self.locate_in(place, &self.outermost_coordinates(value, &anywhere)).offset);
        }
        Some(location)
    }

    fn outermost_coordinates(&self, mut value: Value, at: &[Index]) -> Vec<Index> {
        let mut at = at.to_vec();
        while let Some(enclosure) = self.fusion.enclosures.get(&value) {
            value = enclosure.parent;
            match self.graph[value].op {
                Op::Concat(axis) => at[axis] = at[axis].clone() + &enclosure.start,
                _ => at = result_coordinates(self.graph, value, &at),
            }
        }
        at
    }

    /// Where an element of a place lies.
    pub fn locate_in(&self, place: &Place, at: &[Index]) -> Location {
        let order = axis_order(at.len(), place.inner);
        let (at, shape): (Vec<_>, Vec<_>) =
            order.iter().map(|&axis| (at[axis].clone(), place.shape[axis].clone())).unzip();
        let constant = matches!(self.plan.buffers[place.buffer.0].kind, BufferKind::Constant(_));
        Location { region: self.whole(place.buffer), dtype: place.dtype, offset: Index::ravel(&at, &shape), constant }
    }

    /// All of a buffer.
    pub fn whole(&self, buffer: BufferId) -> Region {
        Region::contiguous(buffer, 0, self.plan.buffers[buffer.0].bytes)
    }

    /// Where a constant's element lies, in a copy of type `dtype` laid out for the vector that `at` describes.
    pub fn locate_constant(&mut self, value: Value, tensor: &Tensor, at: &[Index], dtype: DType) -> Location {
        let trails = |axis: &usize| tensor.shape()[axis + 1..].iter().all(|&size| size == 1);
        let moved = at.iter().position(|index| index.vector_start().is_some()).filter(|axis| !trails(axis));
        let inner = moved.unwrap_or(at.len().saturating_sub(1));
        let buffer = self.constant(value, tensor, Packing::Dense { dtype, inner }).buffer;
        self.locate_in(&Place { buffer, dtype, shape: self.graph.shape(value).clone(), inner }, at)
    }

    /// The memory of a constant, which has a buffer for each way in which it is read.
    pub fn constant(&mut self, value: Value, tensor: &Tensor, packing: Packing) -> Region {
        let key = (value, packing);
        let buffer = self.constants.get(&key).copied().unwrap_or_else(|| {
            let weights = Weights { tensor: tensor.clone(), packing: key.1.clone() };
            let name = format!("{value} {}", tensor.ty());
            let buffer = self.buffer(name, weights.dtype(), weights.bytes(), BufferKind::Constant(weights));
            self.constants.insert(key, buffer);
            buffer
        });
        self.whole(buffer)
    }

    /// One copy of a kernel's text for all the steps that have it, since it is far larger than the rest of a step.
    pub fn shared_source(&mut self, text: &str) -> Arc<str> {
        self.sources.get(text).cloned().unwrap_or_else(|| {
            let source: Arc<str> = text.into();
            self.sources.insert(source.clone());
            source
        })
    }

    /// The status word, and the number that reports this message in it.
    pub fn fault(&mut self, message: String) -> (BufferId, usize) {
        let status = self.status.unwrap_or_else(|| self.buffer("status".to_owned(), DType::U32, 4, BufferKind::Status));
        self.status = Some(status);
        if !self.plan.faults.contains(&message) {
            self.plan.faults.push(message.clone());
        }
        (status, self.plan.faults.iter().take_while(|known| **known != message).count() + 1)
    }

    /// Gives the plan with no steps yet, and each buffer's element type.
    pub fn finish(self) -> (Plan, Vec<DType>) {
        (Plan { watches: self.watches.all, ..self.plan }, self.dtypes)
    }
}

fn bytes_of(shape: &Shape, dtype: DType) -> Dim {
    shape.count() * dtype.bytes()
}

/// The smallest evenly spaced runs that hold every value of `offset`.
fn covering(place: &Place, offset: &Index) -> Region {
    let (low, high) = offset.bounds();
    let (low, high) = (low.hint().max(0), Dim::hint(&high).min(place.shape.count().hint() - 1));
    let runs_at = |stride: i64| {
        let reach = |divides: bool| {
            offset
                .strides()
                .filter(move |(scale, _)| (scale % stride == 0) == divides)
                .map(|(scale, most)| scale * most)
        };
        let (run, runs) = (reach(false).sum::<i64>() + 1, reach(true).sum::<i64>() / stride + 1);
        (run < stride && low + (runs - 1) * stride + run - 1 == high).then_some((run, stride, runs))
    };
    let whole = (high - low + 1, high - low + 1, 1);
    let choices = offset.strides().filter(|(scale, _)| *scale > 0).filter_map(|(scale, _)| runs_at(scale));
    let (run, stride, runs) = choices.chain([whole]).min_by_key(|(run, _, runs)| run * runs).unwrap_or(whole);
    let bytes = |elements: i64| elements as usize * place.dtype.bytes();
    Region {
        buffer: place.buffer,
        offset: bytes(low),
        run_bytes: bytes(run),
        stride: bytes(stride),
        runs: runs as usize,
    }
}
