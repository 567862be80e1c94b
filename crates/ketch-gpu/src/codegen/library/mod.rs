//! GEMMs, convolutions and pools as calls to vendor libraries. Which algorithm runs is chosen on the device.

mod epilogue;
mod operand;

use epilogue::Ending;
use ketch_device::{Arch, Epilogue, Operands, Operation, Routine, Sliding, Strided};
use ketch_ir::{DType, Graph, Op, Pool, Tensor, Value, Window};
use operand::{Form, Operand};

use super::Codegen;
use crate::codes::Codes;
use crate::fuse::Group;
use crate::fuse::precision::Multiplication;
use crate::index::Index;
use crate::memory::Place;
use crate::plan::{Cost, LibraryCall, Region, Step, Work};
use crate::settings::Libraries;
use crate::weights::Packing;

/// How many of a library's algorithms the tuner tries.
const MOST_ALGORITHMS: usize = 4;
/// The least magnitude that float16 rounds to infinity.
const FLOAT16_OVERFLOW: f32 = 65520.0;

/// A node as a library sees it.
struct Task {
    name: &'static str,
    operation: Operation,
    /// The input, and the weights if there are any.
    operands: Vec<(Value, Form)>,
    result: Form,
    operations: f64,
}

impl Task {
    /// A library's sizes are baked in, so this pins any that could vary.
    fn of(graph: &Graph, root: Value) -> Option<Self> {
        let node = &graph[root];
        let sliding = |Window { size, strides, dilations, before }: &Window, groups| {
            let padding = before.iter().map(|padding| usize::try_from(padding.pin()).ok()).collect::<Option<_>>()?;
            Some(Sliding {
                size: size.clone(),
                strides: strides.clone(),
                dilations: dilations.clone(),
                padding,
                groups,
            })
        };
        let multiplies_bytes = node.ty.dtype == DType::I32 && node.inputs.iter().all(|&x| graph.dtype(x) == DType::I8);
        let (name, mut operation) = match &node.op {
            _ if !node.inputs.iter().all(|&x| graph.dtype(x).is_float()) && !multiplies_bytes => return None,
            Op::MatMul => ("matmul", Operation::Product),
            Op::Conv { window, groups } => ("conv", Operation::Convolution(sliding(window, *groups)?)),
            Op::ConvTranspose { window, groups } => {
                ("deconv", Operation::TransposedConvolution(sliding(window, *groups)?))
            }
            Op::Pool(Pool::Max, window) => ("max pool", Operation::MaxPool(sliding(window, 1)?)),
            Op::Pool(Pool::Sum, window) => ("sum pool", Operation::SumPool(sliding(window, 1)?)),
            _ => return None,
        };
        let image = |value: Value| {
            let sizes: Vec<_> = graph.shape(value).iter().map(|size| size.pin() as usize).collect();
            Form { merged: (0..sizes.len()).map(|axis| vec![axis]).collect(), inner: 1, sizes }
        };
        let (mut result, mut operands): (_, Vec<_>) =
            (image(root), node.inputs.iter().map(|&x| (x, image(x))).collect());
        let terms: usize = match (&operation, &operands[..]) {
            (Operation::Product, [(_, a), _]) => a.sizes[a.sizes.len() - 1],
            (Operation::Convolution(_), [_, (_, filters)]) => filters.sizes[1..].iter().product(),
            (_, [(_, input), ..]) => operation.sliding().map_or(1, |sliding| {
                let channels = if operands.len() == 1 { 1 } else { input.sizes[1] / sliding.groups };
                channels * sliding.size.iter().product::<usize>()
            }),
            _ => return None,
        };
        let operations = (operands.len() * terms) as f64 * node.ty.shape.count().hint() as f64;
        match (&operation, &mut operands[..]) {
            (Operation::Product, [(_, a), (_, b)]) => {
                let stacked = b.sizes.len() - 2;
                for form in [a, &mut *b, &mut result] {
                    form.inner = form.sizes.len() - 1;
                    form.merged = vec![(0..stacked).collect(), (stacked..form.inner).collect(), vec![form.inner]];
                }
                // The matrix units are quickest when both operands run along K.
                b.inner = stacked;
            }
            // As a GEMM, it can read and write some channels of a wider image.
            (Operation::Convolution(sliding), [(_, input), (_, filters)]) if is_pointwise(sliding, input, &result) => {
                let pixels = [0].into_iter().chain(2..input.sizes.len()).collect();
                input.merged = vec![Vec::new(), pixels, vec![1]];
                result.merged = input.merged.clone();
                filters.merged = vec![Vec::new(), vec![1], vec![0]];
                operation = Operation::Product;
            }
            _ => {}
        }
        Some(Self { name, operation, operands, result, operations })
    }

    /// The routine on dense operands of `dtype`, if a library takes it.
    fn routine(&self, arch: Arch, dtype: DType, epilogue: &Epilogue, result: Strided) -> Option<Routine> {
        let mut layouts = self.operands.iter().map(|(_, form)| form.dense(dtype));
        let (input, weights) = (layouts.next()??, layouts.next().flatten());
        let routine = Routine { operation: self.operation.clone(), input, weights, epilogue: epilogue.clone(), result };
        routine.suits(arch).then_some(routine)
    }
}

fn is_pointwise(sliding: &Sliding, input: &Form, result: &Form) -> bool {
    let is_single = sliding.size.iter().chain(&sliding.strides).chain([&sliding.groups]).all(|&number| number == 1);
    is_single && sliding.padding.iter().all(|&padding| padding == 0) && input.sizes[2..] == result.sizes[2..]
}

/// Whether a constant keeps its range as `dtype`. Ketch's kernels leave biases and small filters as they are.
fn fits(tensor: &Tensor, dtype: DType) -> bool {
    let overflows = |found, number: &f32| found | (number.abs() >= FLOAT16_OVERFLOW);
    let mut is_in_range = |part: &Tensor| part.elements().is_ok_and(|wide| !wide.iter().fold(false, overflows));
    tensor.dtype() == dtype
        || (tensor.dtype() == DType::F32 && (dtype != DType::F16 || tensor.all(&mut is_in_range).unwrap_or(false)))
}

impl Codegen<'_> {
    /// With [`Libraries::Always`], lowers a group that a library can take, and says whether it did.
    ///
    /// An epilogue that the library cannot do in full is left whole to a kernel, which moves the same bytes anyway.
    pub(super) fn call_library(&mut self, group: &Group) -> bool {
        let wanted = self.memory.settings.libraries == Libraries::Always;
        let Some(task) = wanted.then(|| Task::of(self.graph, group.root)).flatten() else { return false };
        if let Some(steps) = self.fused_calls(group, &task, true) {
            self.push(group, steps);
            return true;
        }
        let Some((steps, sums)) = self.bare_calls(group.root, &task) else { return false };
        self.push(&Group { root: group.root, epilogue: Vec::new() }, steps);
        let stored = &self.memory.fusion.stored;
        for member in group.members().filter(|member| stored[member.index()]) {
            let step = self.after_library(group.root, &sums, member);
            self.push(group, vec![step]);
        }
        true
    }

    /// With [`Libraries::Auto`], the calls that could do a group in one step, for the tuner to try. A plan whose
    /// sizes can vary gets none, since they would tie it to one shape.
    pub(super) fn library_alternatives(&mut self, group: &Group) -> Vec<Step> {
        let is_fixed = || self.graph.scope().symbols().is_empty();
        let wanted = self.memory.settings.libraries == Libraries::Auto && self.wanted > 1 && is_fixed();
        let wanted = wanted
            && !self.memory.fusion.needs_own_kernel(self.graph, group)
            && Codes::of(self.graph, group.root).is_none();
        let task = wanted.then(|| Task::of(self.graph, group.root)).flatten();
        task.and_then(|task| self.fused_calls(group, &task, false)).unwrap_or_default()
    }

    /// The type in which a library multiplies a GEMM's operands.
    fn factor_type(&self, gemm: Value) -> DType {
        match self.graph.dtype(gemm) {
            DType::I32 => DType::I8,
            declared => match self.memory.fusion.numerics.multiplication(gemm) {
                Multiplication::TensorCores([operand, _]) => operand,
                Multiplication::Simt | Multiplication::SimtOrSplit => widened(declared),
            },
        }
    }

    /// Whether a library that gave a node's result in this type would round it where no kernel can watch its range.
    fn would_narrow_unwatched(&self, node: Value, result: DType) -> bool {
        let watched = self.memory.settings.precision.watched_range();
        self.graph.dtype(node) == DType::F32 && watched.is_some_and(|(narrow, _)| narrow == result)
    }

    /// Calls that do the whole group.
    fn fused_calls(&mut self, group: &Group, task: &Task, may_copy: bool) -> Option<Vec<Step>> {
        let ending = self.fused_ending(group, &task.result)?;
        let (is_pool, only_picks) = (task.operands.len() == 1, matches!(task.operation, Operation::MaxPool(_)));
        if !only_picks && self.would_narrow_unwatched(group.root, ending.result.layout.dtype) {
            return None;
        }
        let dtype = if is_pool { ending.result.layout.dtype } else { self.factor_type(group.root) };
        let routine =
            task.routine(self.memory.settings.gpu.arch, dtype, &ending.epilogue, ending.result.layout.clone())?;
        self.calls(task, routine, ending, may_copy)
    }

    /// Calls that leave the root in a place of its own, as wide as the library can make it.
    fn bare_calls(&mut self, root: Value, task: &Task) -> Option<(Vec<Step>, Place)> {
        let declared = self.graph.dtype(root);
        let (from, to) = match task.operation {
            Operation::Product => (self.factor_type(root), widened(declared)),
            Operation::MaxPool(_) => [self.memory.storage_type(task.operands[0].0); 2].into(),
            Operation::SumPool(_) => [widened(declared); 2].into(),
            _ if declared == DType::I32 => (DType::I8, declared),
            // A convolution's result has its operands' type, and one that needs float32 must stay wide.
            _ if self.memory.fusion.numerics.exactness.needs_fp32(root) => [widened(declared); 2].into(),
            _ if self.would_narrow_unwatched(root, self.factor_type(root)) => [DType::F32; 2].into(),
            _ => [self.factor_type(root); 2].into(),
        };
        let routine =
            task.routine(self.memory.settings.gpu.arch, from, &Epilogue::default(), task.result.dense(to)?)?;
        let sums = self.memory.scratch(root, to, task.result.inner);
        let result = task.result.filling(self.whole(&sums), to)?;
        let ending = Ending { epilogue: Epilogue::default(), bias: None, addend: None, result };
        Some((self.calls(task, routine, ending, true)?, sums))
    }

    fn whole(&self, place: &Place) -> Region {
        self.memory.locate_in(place, &vec![Index::from(0); place.shape.len()]).region
    }

    /// The value where it lies if that will do, or else a copy.
    fn operand(&mut self, task: &Task, position: usize, dtype: DType, may_copy: bool) -> Option<Operand> {
        let (value, form) = (task.operands[position].0, &task.operands[position].1);
        if let Some(tensor) =
            self.graph.as_constant(value).filter(|tensor| [dtype, DType::F32].contains(&tensor.dtype()))
        {
            return form
                .filling(self.memory.constant(value, tensor, Packing::Dense { dtype, inner: form.inner }), dtype);
        }
        let in_place = self.in_place(value, self.graph.shape(value), &<[Index]>::to_vec, form);
        // Only the very layout of a copy is sure to suit a GEMM of bytes.
        let suits = |layout: &Strided| dtype != DType::I8 || form.dense(dtype).as_ref() == Some(layout);
        let is_readable =
            |Operand { layout, .. }: &Operand| layout.dtype == dtype && task.operation.reads(layout) && suits(layout);
        in_place.filter(is_readable).or_else(|| {
            let has_copy = self.copies.contains_key(&(value, dtype, form.inner));
            let place = (may_copy || has_copy).then(|| self.materialize(value, dtype, form.inner).1)?;
            form.filling(self.whole(&place), dtype)
        })
    }

    /// One step for each algorithm that is wanted.
    fn calls(&mut self, task: &Task, mut routine: Routine, ending: Ending, may_copy: bool) -> Option<Vec<Step>> {
        let (graph, dtype, result_type) = (self.graph, routine.input.dtype, routine.result.dtype);
        let bias = ending.bias.and_then(|bias| Some((bias, graph.as_constant(bias)?)));
        let mut constants = task.operands.iter().filter_map(|(value, _)| graph.as_constant(*value));
        let would_overflow = |tensor: &Tensor| tensor.dtype() == DType::F32 && !fits(tensor, dtype);
        if bias.is_some_and(|(_, tensor)| !fits(tensor, result_type)) || constants.any(would_overflow) {
            return None;
        }
        let input = self.operand(task, 0, dtype, may_copy)?;
        let weights = if routine.weights.is_some() { Some(self.operand(task, 1, dtype, may_copy)?) } else { None };
        (routine.input, routine.weights) = (input.layout.clone(), weights.as_ref().map(|found| found.layout.clone()));
        let bias = bias.map(|(bias, tensor)| {
            let packing = Packing::Dense { dtype: result_type, inner: tensor.shape().len().saturating_sub(1) };
            (self.memory.constant(bias, tensor, packing), 0)
        });
        let [input, weights, addend, result] = [Some(input), weights, ending.addend, Some(ending.result)]
            .map(|found| found.map(|at| (at.region, at.offset)));
        let regions = |operands: &[Option<(Region, usize)>]| operands.iter().flatten().map(|at| at.0).collect();
        let operands = Operands { input, weights, bias, addend, result, workspace: None };
        let operands = operands.map(|operand| operand.map(|(region, offset)| (region.buffer, offset)));
        let bytes = routine.extents(0).named().iter().map(|&(_, bytes)| bytes as f64).sum();
        let microseconds = self.library_microseconds(task.operations, bytes, dtype);
        let sizes = routine.result.sizes.iter().map(usize::to_string).collect::<Vec<_>>().join("x");
        let step = |rank| Step {
            tiling: None,
            name: format!("{} into {sizes} (library)", task.name),
            origins: Vec::new(),
            work: Work::Library(Box::new(LibraryCall { routine: routine.clone(), rank, algorithm: None, operands })),
            reads: regions(&[input, weights, bias, addend]),
            writes: regions(&[result]),
            cost: Cost { operations: task.operations, bytes, microseconds },
        };
        Some((0..self.wanted.min(MOST_ALGORITHMS)).map(step).collect())
    }

    /// A rough guess, at half the peak rate, which only the scheduler uses.
    fn library_microseconds(&self, operations: f64, bytes: f64, dtype: DType) -> f64 {
        let settings = self.memory.settings;
        let rate = if dtype.bytes() <= 2 { settings.gpu.f16_rate() } else { settings.gpu.fma_rate };
        settings.streaming_microseconds(bytes) + 2.0 + 1e6 * operations / settings.gpu.operations_per_second(rate / 2.0)
    }
}

/// The type of sums of `dtype`.
fn widened(dtype: DType) -> DType {
    if matches!(dtype, DType::F64 | DType::I32) { dtype } else { DType::F32 }
}
