//! Builds fused code: walks the graph from a value back to memory, or from an anchor through its epilogue to memory.

use std::collections::HashMap;

use ketch_ir::{Binary, Coordinate, DType, Dim, Op, PadMode, Reduce, Tensor, Value};

use super::address::parts;
use super::builder::KernelBuilder;
use super::tree::{
    Address, ComputedIndex, Expr, ExprKind, Functor, Holding, Local, Method, Phases, Statement, any_varies,
};
use crate::fuse::Group;
use crate::fuse::precision::Arithmetic;
use crate::index::tables::are_surely_below;
use crate::index::views::{broadcast_coordinates, operand_coordinates, result_coordinates};
use crate::index::{Index, Kind, Within};
use crate::memory::{Location, MemoryMap};

/// One [`Functor`] in the making.
pub struct Fused<'k, 'a, 'g> {
    pub(super) kernel: &'k mut KernelBuilder<'a, 'g>,
    width: usize,
    /// The type in which float32 constants are kept from now on, if it is narrower.
    pub narrow_constants: Option<DType>,
    /// Whether the kernel passes in raw elements.
    is_transform: bool,
    phases: Phases,
    known: HashMap<(Value, Vec<Index>, Vec<Within>), Expr>,
    locals: usize,
    /// The values whose ranges it watches, each in the slot of its position.
    watched: Vec<Value>,
}

impl<'a, 'g> KernelBuilder<'a, 'g> {
    /// Starts fused code for vectors of `width` elements.
    pub fn fused(&mut self, width: usize) -> Fused<'_, 'a, 'g> {
        let (phases, known, watched) = Default::default();
        Fused { kernel: self, width, narrow_constants: None, is_transform: false, phases, known, locals: 0, watched }
    }
}

impl<'g> Fused<'_, '_, 'g> {
    /// Where values lie.
    pub fn memory(&self) -> &MemoryMap<'g> {
        self.kernel.memory
    }

    /// Makes this a transform: the kernel itself loads these elements of a value, each of which serves so many neighbours.
    /// It passes zeros where the conditions fail.
    pub fn take_raw(&mut self, value: Value, at: &[Index], conditions: &[Within], repeats: usize) {
        let raw = Expr::new(ExprKind::Raw { repeats }, self.memory().graph.dtype(value));
        self.known.insert((value, at.to_vec(), conditions.to_vec()), Expr { is_zero_outside: true, ..raw });
        self.is_transform = true;
    }

    /// Has these elements stand for a value's at `at`, and gives them as its readers would see them.
    pub fn assume(&mut self, value: Value, at: &[Index], elements: Expr) -> Expr {
        let expr = self.rounded(value, elements);
        self.known.insert((value, at.to_vec(), Vec::new()), expr.clone());
        expr
    }

    /// An index as a number.
    pub fn position(&mut self, index: Index, dtype: DType) -> Expr {
        self.named(Expr::new(ExprKind::Position(index), dtype))
    }

    /// The value's element at `at`. No memory is touched unless the conditions hold.
    pub fn value(&mut self, value: Value, at: &[Index], conditions: &[Within]) -> Expr {
        let (key, dtype) = ((value, at.to_vec(), conditions.to_vec()), self.memory().graph.dtype(value));
        if let Some(expr) = self.known.get(&key) {
            return expr.clone();
        }
        let location = self.kernel.locate(value, at);
        let expr = match &location {
            Some(location) => self.load(location, dtype, conditions),
            None => self.compute(value, at, conditions),
        };
        // A library may have left its sums wider than the value's other readers will see them.
        let is_rounded = location.is_some_and(|location| location.dtype.bytes() <= 2);
        let expr = if is_rounded { expr } else { self.rounded(value, expr) };
        self.known.insert(key, expr.clone());
        expr
    }

    /// The value's element where the conditions hold, and `otherwise` elsewhere.
    pub fn value_or(&mut self, value: Value, at: &[Index], conditions: &[Within], otherwise: &Tensor) -> Expr {
        let inside = self.value(value, at, conditions);
        if inside.is_zero_outside && otherwise.bytes().iter().all(|&byte| byte == 0) {
            return inside;
        }
        self.choose(conditions, inside, Expr::literal(otherwise))
    }

    /// Works out a value that is not in memory from its operands.
    pub fn compute(&mut self, value: Value, at: &[Index], conditions: &[Within]) -> Expr {
        let graph = self.kernel.memory.graph;
        let node = &graph[value];
        let dtype = node.ty.dtype;
        match &node.op {
            Op::Constant(tensor) if tensor.len() == 1 => Expr::literal(tensor),
            Op::Constant(tensor) => {
                let position = Index::ravel(at, &node.ty.shape);
                if tensor.len() <= self.width && conditions.is_empty() && position.is_within_vector() {
                    return self.named(Expr::new(ExprKind::Table(tensor.clone(), position), dtype));
                }
                let stored = self.narrow_constants.filter(|_| dtype == DType::F32).unwrap_or(dtype);
                let location = self.kernel.constant(value, tensor, at, stored);
                self.load(&location, dtype, conditions)
            }
            Op::Iota => self.position(at[0].clone(), dtype),
            Op::Size(size) => Expr::new(ExprKind::Size(size.clone()), dtype),
            Op::Concat(_) | Op::Pad { mode: PadMode::Constant, .. } => {
                let fill = matches!(node.op, Op::Pad { .. }).then(|| self.value(node.inputs[1], &[], conditions));
                let chosen = parts(graph, value, at).into_iter().fold(fill, |others, part| {
                    let inside = self.value(part.value, &part.at, &[conditions, &part.conditions].concat());
                    Some(match others {
                        Some(others) => self.choose(&part.conditions, inside, others),
                        None => inside,
                    })
                });
                let chosen = chosen.unwrap_or_else(|| Expr::literal(&Tensor::scalar_of(dtype, 0.0)));
                Expr { is_zero_outside: false, ..chosen }
            }
            Op::Pad { before, mode } => {
                let from = graph.shape(node.inputs[0]);
                let fold = |axis: usize| self.folded(*mode, at[axis].clone() - &before[axis], &from[axis]);
                let at: Vec<_> = (0..at.len()).map(fold).collect();
                self.value(node.inputs[0], &at, conditions)
            }
            Op::Gather(sources) => {
                let at = self.gathered(value, sources, &node.inputs[1..], &node.ty.shape, at, conditions);
                self.value(node.inputs[0], &at, conditions)
            }
            &Op::Normalize { center, .. } => self.folded_norm(value, center, at, conditions),
            &Op::Reduce(reduce, _) if let Some(pair) = self.memory().fusion.range_ends.pair_with(value) => {
                self.range_end(pair, reduce)
            }
            op if op.is_view() => self.value(node.inputs[0], &operand_coordinates(graph, value, at), conditions),
            _ => {
                let operands = node.inputs.iter().map(|&input| self.value(input, at, conditions)).collect();
                self.apply_node(value, operands)
            }
        }
    }

    /// An element of a norm that has no kernel, from the statistics that a GEMM has stored.
    fn folded_norm(&mut self, norm: Value, center: bool, at: &[Index], conditions: &[Within]) -> Expr {
        let mut element = self.value(self.memory().graph[norm].inputs[0], at, conditions);
        for (position, binary) in [(0, Binary::Sub), (1, Binary::Mul)].into_iter().skip(usize::from(!center)) {
            let location = self.memory().locate_pair(norm, at, &position.into());
            let operands = vec![element, self.load(&location, DType::F32, conditions)];
            element = self.apply(Op::Binary(binary), operands, DType::F32, Arithmetic::Exact);
        }
        element
    }

    /// An extreme of a tensor and zero, from the magnitude that the tensor's own kernel has found.
    fn range_end(&mut self, pair: usize, reduce: Reduce) -> Expr {
        let (local, pointer) = (self.local(Holding::LoadedUniform), self.kernel.range_ends(pair, false));
        let address = Address { pointer, offset: i64::from(reduce == Reduce::Max).into() };
        self.phases.fetch.push(Statement::Load(local, address, Vec::new()));
        let magnitude = Expr::new(ExprKind::Local(local), DType::F32);
        if reduce == Reduce::Max {
            return magnitude;
        }
        let operands = vec![Expr::literal(&Tensor::scalar_of(DType::F32, 0.0)), magnitude];
        self.apply(Op::Binary(Binary::Sub), operands, DType::F32, Arithmetic::Exact)
    }

    /// The value's one rounding: what the readers of its stored copy see.
    fn rounded(&mut self, value: Value, expr: Expr) -> Expr {
        let Some(to) = self.kernel.memory.rounding(value) else { return expr };
        // A value that is stored is watched there.
        if !self.memory().fusion.stored[value.index()] {
            self.watch(value, &expr, to);
        }
        let (dtype, is_zero_outside) = (expr.dtype, expr.is_zero_outside);
        Expr { is_zero_outside, ..self.named(Expr::new(ExprKind::Rounded(expr.into(), to), dtype)) }
    }

    /// Has the run check a value's range, if rounding these elements of it to a type could lose them.
    pub fn watch(&mut self, value: Value, expr: &Expr, to: DType) {
        let watched = self.memory().settings.precision.watched_range();
        let Some((_, range)) =
            watched.filter(|(narrow, _)| (expr.dtype, to) == (DType::F32, *narrow) && !expr.is_narrow)
        else {
            return;
        };
        if !self.watched.contains(&value) {
            self.watched.push(value);
        }
        let (vector, slot) =
            (self.local(Holding::Each), self.watched.iter().take_while(|&&known| known != value).count());
        // The instruction that narrows can do a ReLU too, as long as nothing else needs its result.
        let unrectified = self.operand_of_relu(expr).cloned();
        let is_rectified = unrectified.is_some();
        let watch = Statement::Watch { vector, slot, is_rectified, marks: self.kernel.marks(value), range };
        self.phases.finish.extend([Statement::Let(vector, unrectified.unwrap_or_else(|| expr.clone())), watch]);
    }

    fn operand_of_relu<'e>(&'e self, expr: &'e Expr) -> Option<&'e Expr> {
        let is_zero = |expr: &Expr| matches!(&expr.kind, ExprKind::Literal(zero) if zero.bytes() == [0; 4]);
        match &expr.kind {
            ExprKind::Apply(Op::Binary(Binary::Max), operands, _) if is_zero(&operands[1]) => Some(&operands[0]),
            ExprKind::Local(local) => self.phases.finish.iter().rev().find_map(|statement| match statement {
                Statement::Let(own, definition) if own.number == local.number => self.operand_of_relu(definition),
                _ => None,
            }),
            _ => None,
        }
    }

    /// An elementwise node on these operands.
    fn apply_node(&mut self, value: Value, operands: Vec<Expr>) -> Expr {
        let MemoryMap { graph, fusion, .. } = *self.kernel.memory;
        match (&graph[value].op, &operands[..]) {
            (Op::Quantize { .. }, [x, zero]) => self.quantize(value, x.clone(), zero.clone()),
            (Op::Dequantize { .. }, [code, zero, scale]) => {
                self.dequantize(value, code.clone(), zero.clone(), scale.clone())
            }
            (Op::Lookup(table), [code]) => self.lookup(value, table, code.clone()),
            (op, _) => self.apply(op.clone(), operands, graph.dtype(value), fusion.numerics.arithmetic(value)),
        }
    }

    /// An elementwise primitive that gives `dtype`.
    pub fn apply(&mut self, op: Op, operands: Vec<Expr>, dtype: DType, arithmetic: Arithmetic) -> Expr {
        let is_narrow = op == Op::Cast
            && matches!(operands[0].dtype, DType::Bool | DType::I8 | DType::U8 | DType::I16 | DType::F16);
        Expr { is_narrow, ..self.named(Expr::new(ExprKind::Apply(op, operands, arithmetic), dtype)) }
    }

    /// Converts to a type, as a GEMM's operand is converted to that of its accumulators.
    pub fn convert(&mut self, expr: Expr, to: DType) -> Expr {
        if expr.dtype == to { expr } else { self.apply(Op::Cast, vec![expr], to, Arithmetic::Exact) }
    }

    /// The coordinates in its data, the first operand, that a gather or scatter addresses while at `at` in `walked`.
    pub fn gathered(
        &mut self,
        value: Value,
        sources: &[Coordinate],
        indices: &[Value],
        walked: &[Dim],
        at: &[Index],
        conditions: &[Within],
    ) -> Vec<Index> {
        let graph = self.kernel.memory.graph;
        let coordinate = |(source, size): (&Coordinate, &Dim)| match *source {
            Coordinate::Axis(axis) => at[axis].clone(),
            Coordinate::Index(position) => {
                let indices = indices[position];
                let index = self.value(indices, &broadcast_coordinates(at, graph.shape(indices), walked), conditions);
                let varies = index.varies() || any_varies(conditions);
                if are_surely_below(graph, indices, size) {
                    return self.computed_index(ComputedIndex::Known(index), varies, size);
                }
                let fault = self.kernel.fault(format!("{}: an index is out of range", graph[value].origin));
                let checked =
                    ComputedIndex::Checked { index, size: size.clone(), conditions: conditions.to_vec(), fault };
                self.computed_index(checked, varies, size)
            }
        };
        sources.iter().zip(graph.shape(graph[value].inputs[0]).iter()).map(coordinate).collect()
    }

    /// Brings a coordinate in the padding back inside an axis of `size`.
    fn folded(&mut self, mode: PadMode, at: Index, size: &Dim) -> Index {
        if Within::unless_sure(&at, size).is_none() {
            return at;
        }
        let varies = at.varies();
        self.computed_index(ComputedIndex::Folded { mode, at, size: size.clone() }, varies, size)
    }

    fn computed_index(&mut self, coordinate: ComputedIndex, varies: bool, size: &Dim) -> Index {
        let local = self.local(if varies { Holding::Each } else { Holding::Uniform });
        self.phases.finish.push(Statement::LetIndex(local, coordinate));
        Index::variable(&local.name(), Kind::Computed { varies }, size)
    }

    /// `inside` where the conditions hold, and `outside` elsewhere.
    pub fn choose(&mut self, conditions: &[Within], inside: Expr, outside: Expr) -> Expr {
        if conditions.is_empty() {
            return inside;
        }
        let (dtype, is_narrow) = (inside.dtype, inside.is_narrow && outside.is_narrow);
        Expr {
            is_narrow,
            ..self.named(Expr::new(ExprKind::Choose(conditions.to_vec(), [inside, outside].into()), dtype))
        }
    }

    /// Computes an expression once, however many use it.
    pub(super) fn named(&mut self, expr: Expr) -> Expr {
        let (local, dtype) = (self.local(if expr.varies() { Holding::Each } else { Holding::Uniform }), expr.dtype);
        self.phases.finish.push(Statement::Let(local, expr));
        Expr::new(ExprKind::Local(local), dtype)
    }

    fn local(&mut self, holding: Holding) -> Local {
        self.locals += 1;
        Local { number: self.locals, holding }
    }

    /// Loads a vector in the earliest phase that can, with the widest instructions that its alignment allows.
    pub fn load(&mut self, location: &Location, dtype: DType, conditions: &[Within]) -> Expr {
        let (pointer, width) = (self.kernel.read(location.region, location.dtype), self.width);
        let is_ragged = any_varies(conditions);
        let run = location.offset.run_start().filter(|(_, repeats)| !is_ragged && width.is_multiple_of(*repeats));
        let (offset, holding) = match run.map(|(start, repeats)| (start.alignment(width / repeats), start, repeats)) {
            Some((alignment @ 2.., start, repeats)) => (start, Holding::Packed { alignment, repeats }),
            _ if is_ragged || location.offset.varies() => (location.offset.clone(), Holding::LoadedEach),
            _ => (location.offset.clone(), Holding::LoadedUniform),
        };
        let local = self.local(holding);
        let is_computed = location.offset.is_computed() || conditions.iter().any(|within| within.0.is_computed());
        let phase = if is_computed {
            self.kernel.look_up(location.region);
            &mut self.phases.finish
        } else if location.constant {
            &mut self.phases.locate
        } else {
            let start = location.offset.vector_start();
            self.phases.locate.extend(start.map(|offset| Statement::Settle(Address { pointer, offset })));
            &mut self.phases.fetch
        };
        phase.push(Statement::Load(local, Address { pointer, offset }, conditions.to_vec()));
        Expr {
            is_zero_outside: true,
            is_narrow: location.dtype.bytes() == 2,
            ..Expr::new(ExprKind::Local(local), dtype)
        }
    }

    /// Writes the vector to memory.
    pub fn store(&mut self, location: &Location, expr: Expr) {
        if let Some(value) = self.memory().holder(location.region.buffer) {
            self.watch(value, &expr, location.dtype);
        }
        let pointer = self.kernel.write(location.region, location.dtype);
        let statement = match location.offset.vector_start().map(|start| (start.alignment(self.width), start)) {
            Some((alignment @ 2.., offset)) => {
                let (vector, expr) =
                    (self.local(Holding::Each), if alignment < 4 { expr } else { self.unclamped(expr) });
                self.phases.finish.push(Statement::Let(vector, expr));
                Statement::StorePack(Address { pointer, offset }, vector, alignment)
            }
            _ => Statement::StoreEach(Address { pointer, offset: location.offset.clone() }, expr),
        };
        self.phases.finish.push(statement);
    }

    /// Writes a value's vector where its readers expect it, if it is stored.
    pub fn store_value(&mut self, value: Value, at: &[Index], expr: Expr) {
        if let Some(location) = self.kernel.memory.locate(value, at) {
            self.store(&location, expr);
        }
    }

    /// Combines the vector with what is in memory, atomically.
    pub fn combine(&mut self, location: &Location, binary: Binary, expr: Expr) {
        let (pointer, offset) = (self.kernel.write(location.region, location.dtype), location.offset.clone());
        self.phases.finish.push(Statement::Combine(Address { pointer, offset }, binary, expr));
    }

    /// A functor that gives these vectors one after another, in the type of the first.
    pub fn into_operand(mut self, coordinates: &[&'static str], vectors: Vec<Expr>) -> Functor {
        let (dtype, count) = (vectors[0].dtype, vectors.len() * self.width);
        let outputs = (0..).step_by(self.width).zip(vectors).map(|(first, expr)| Statement::Output(first, expr));
        self.phases.finish.extend(outputs);
        let method = if self.is_transform { Method::Transform(dtype, count) } else { Method::Evaluate(dtype, count) };
        self.into_functor(coordinates, method)
    }

    /// A functor that gives a value's elements at `at`.
    pub fn into_value(mut self, coordinates: &[&'static str], value: Value, at: &[Index]) -> Functor {
        let expr = self.value(value, at, &[]);
        self.into_operand(coordinates, vec![expr])
    }

    /// A functor that does the stores made so far.
    pub fn into_stores(self, coordinates: &[&'static str]) -> Functor {
        self.into_functor(coordinates, Method::Run)
    }

    /// A functor that stores the floats that it is given.
    pub fn into_storing(mut self, coordinates: &[&'static str], location: &Location) -> Functor {
        self.store(location, Expr::new(ExprKind::Given { first: 0, step: 1 }, DType::F32));
        let method = Method::Store(DType::F32, self.width);
        self.into_functor(coordinates, method)
    }

    /// A functor that takes the anchor's elements at `at` through the group's epilogue. Those of its siblings follow them.
    /// If the group pairs its columns, `at` is in the halves, and the kernel gives two elements for each.
    pub fn into_result(mut self, coordinates: &[&'static str], group: &Group, at: Vec<Index>) -> Functor {
        let graph = self.kernel.memory.graph;
        let (sources, apart, step) = match group.paired_columns(graph) {
            Some(halves) => (halves.to_vec(), 1, 2),
            None => (group.anchors(graph), self.width, 1),
        };
        let (count, dtype) = (sources.len() * self.width, graph.dtype(group.root));
        let given = (0..).step_by(apart).map(|first| Expr::new(ExprKind::Given { first, step }, dtype));
        self.store_from(group, &at, sources.into_iter().zip(given));
        self.into_functor(coordinates, Method::Store(dtype, count))
    }

    /// Applies a group's epilogue to the elements that each of its anchors has at `at`, and stores what is read elsewhere.
    pub fn store_group(&mut self, group: &Group, at: &[Index], elements: Vec<Expr>) {
        self.store_from(group, at, group.anchors(self.kernel.memory.graph).into_iter().zip(elements));
    }

    /// The same, from the elements of any members that all the later ones follow.
    fn store_from(&mut self, group: &Group, at: &[Index], sources: impl Iterator<Item = (Value, Expr)>) {
        let graph = self.kernel.memory.graph;
        let mut members: HashMap<_, _> = sources.map(|(source, expr)| (source, (at.to_vec(), expr))).collect();
        for &member in &group.epilogue {
            let node = &graph[member];
            let operand = node.inputs.iter().find_map(|input| members.get(input));
            let Some((at, first)) = operand.filter(|_| !members.contains_key(&member)).cloned() else { continue };
            let expr = if node.op.is_view() {
                self.rounded(node.inputs[0], first)
            } else {
                let operand = |&input: &Value| match members.get(&input) {
                    Some((_, expr)) => self.rounded(input, expr.clone()),
                    None => self.value(input, &at, &[]),
                };
                let operands = node.inputs.iter().map(operand).collect();
                self.apply_node(member, operands)
            };
            members.insert(member, (result_coordinates(graph, member, &at), expr));
        }
        for member in group.members() {
            let Some((at, expr)) = members.get(&member) else { continue };
            self.store_value(member, at, expr.clone());
            if let Some(pair) = self.memory().fusion.range_ends.pair_of(member) {
                let (vector, stored) = (self.local(Holding::Each), self.rounded(member, expr.clone()));
                let span = Statement::Span(self.kernel.range_ends(pair, true), vector);
                self.phases.finish.extend([Statement::Let(vector, stored), span]);
            }
        }
        if let Some(rows) = self.memory().fusion.folded_norms.measured_in(group) {
            let vector = self.local(Holding::Each);
            self.phases.finish.extend([Statement::Let(vector, members[&rows].1.clone()), Statement::Measure(vector)]);
        }
    }

    fn into_functor(self, coordinates: &[&'static str], method: Method) -> Functor {
        Functor { coordinates: coordinates.to_vec(), width: self.width, phases: self.phases, method }
    }
}
