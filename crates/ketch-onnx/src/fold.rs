//! Works out the few values that importing needs: shapes, axes and the like.
//!
//! Nothing is computed until it is asked for, and then only its ancestors are. Integers that come from free
//! dimensions stay symbolic through moves and simple arithmetic; any other use pins them.

use std::collections::{BTreeSet, HashMap};

use ketch_cpu::reference;
use ketch_ir::{Binary, Compare, DType, Dim, Graph, Node, Op, Reduce, Shape, Tensor, TensorType, Unary, Value};

use crate::error::{ensure, invalid, unsupported};
use crate::{Error, ErrorKind, Result};

/// The most elements in a value on the way to a shape.
const MAX_ELEMENTS: i64 = 1 << 22;
/// The most elements in an input that decides a shape. A larger one is data, which would change at each run.
const MAX_DECIDING_ELEMENTS: i64 = 64;

#[derive(Clone)]
enum Known {
    Tensor(Tensor),
    /// Integers in row-major order, some of them symbolic.
    Dims(Vec<Dim>),
}

pub(crate) struct Folder {
    known: HashMap<Value, Known>,
    /// For each node seen so far, whether it depends on an input's elements or on a user's operator.
    varies: Vec<bool>,
    input_values: Vec<Option<Tensor>>,
    deciding_inputs: BTreeSet<usize>,
}

impl Folder {
    pub(crate) fn new(input_values: Vec<Option<Tensor>>) -> Self {
        Self { known: HashMap::new(), varies: Vec::new(), input_values, deciding_inputs: BTreeSet::new() }
    }

    pub(crate) fn deciding_inputs(self) -> Vec<usize> {
        self.deciding_inputs.into_iter().collect()
    }

    pub(crate) fn varies(&mut self, graph: &Graph, value: Value) -> bool {
        let unseen: Vec<_> = graph.values().rev().take(graph.len() - self.varies.len()).collect();
        for node in unseen.into_iter().rev().map(|value| &graph[value]) {
            let varies = matches!(node.op, Op::Input(_) | Op::Custom(_))
                || node.inputs.iter().any(|input| self.varies[input.index()]);
            self.varies.push(varies);
        }
        self.varies[value.index()]
    }

    pub(crate) fn dims(&mut self, graph: &Graph, value: Value) -> Result<Vec<Dim>> {
        self.fold(graph, value)?.dims()
    }

    pub(crate) fn tensor(&mut self, graph: &Graph, value: Value) -> Result<Tensor> {
        self.fold(graph, value)?.pinned(&graph[value].ty)
    }

    fn fold(&mut self, graph: &Graph, value: Value) -> Result<&Known> {
        let (mut needed, mut pending) = (BTreeSet::new(), vec![value]);
        while let Some(value) = pending.pop() {
            if !self.known.contains_key(&value) && needed.insert(value) {
                check_size(graph, value)?;
                pending.extend(&graph[value].inputs);
            }
        }
        for value in needed {
            let known = match &graph[value].op {
                &Op::Input(position) => Known::Tensor(self.read_input(graph, position)?),
                Op::Constant(tensor) => Known::Tensor(tensor.clone()),
                Op::Size(dim) => Known::Dims(vec![dim.clone()]),
                _ => self.evaluate(graph, &graph[value])?,
            };
            self.known.insert(value, known);
        }
        Ok(&self.known[&value])
    }

    fn read_input(&mut self, graph: &Graph, position: usize) -> Result<Tensor> {
        let (name, value) = &graph.inputs()[position];
        let missing =
            || Error::new(ErrorKind::NeedsInput, format_args!("it depends on the elements of input {name:?}"));
        pin_shape(&graph[*value].ty);
        self.deciding_inputs.insert(position);
        self.input_values[position].clone().ok_or_else(missing)
    }

    fn evaluate(&self, graph: &Graph, node: &Node) -> Result<Known> {
        let operands: Vec<_> = node.inputs.iter().map(|input| (&self.known[input], &graph[*input].ty)).collect();
        let ty = pin_shape(&node.ty);
        pin_attributes(&node.op);
        let is_symbolic = operands.iter().any(|operand| matches!(operand.0, Known::Dims(_)));
        if is_symbolic && let Some(known) = symbolic(&node.op, &operands, &ty)? {
            return Ok(known);
        }
        let tensors = operands.iter().map(|(known, ty)| known.pinned(ty)).collect::<Result<Vec<_>>>()?;
        Ok(Known::Tensor(run(&node.op, &tensors, &ty)?))
    }
}

fn check_size(graph: &Graph, value: Value) -> Result<()> {
    let count = graph.shape(value).count();
    match graph[value].op {
        Op::Input(position) if !count.less_than(MAX_DECIDING_ELEMENTS + 1) => {
            Err(unsupported!("a shape or branch that depends on the data in input {:?}", graph.inputs()[position].0))
        }
        Op::Custom(ref custom) => Err(unsupported!("a shape or branch that depends on what {custom:?} gives")),
        Op::Constant(_) => Ok(()),
        _ if count.less_than(MAX_ELEMENTS) => Ok(()),
        _ => Err(unsupported!("a shape or branch that is computed from a tensor of {}", graph[value].ty)),
    }
}

fn run(op: &Op, operands: &[Tensor], ty: &TensorType) -> Result<Tensor> {
    reference::evaluate(op, &operands.iter().collect::<Vec<_>>(), ty).map_err(|error| invalid!("{error}"))
}

fn pin_shape(ty: &TensorType) -> TensorType {
    TensorType::new(ty.dtype, ty.shape.iter().map(Dim::pin).collect())
}

fn pin_attributes(op: &Op) {
    let dims = match op {
        Op::Slice { starts: dims, .. } | Op::Pad { before: dims, .. } => dims,
        Op::Conv { window, .. } | Op::ConvTranspose { window, .. } | Op::Pool(_, window) => &window.before,
        _ => return,
    };
    for dim in dims {
        dim.pin();
    }
}

/// The result, if the primitive can take symbolic integers without pinning them.
fn symbolic(op: &Op, operands: &[(&Known, &TensorType)], ty: &TensorType) -> Result<Option<Known>> {
    let first = || operands[0].0.dims();
    let pairs = || Ok::<_, Error>(first()?.into_iter().zip(operands[1].0.dims()?));
    let dims = match op {
        Op::Compare(compare) => {
            let holds = |(a, b): (Dim, Dim)| match compare {
                Compare::Equal => a.equals(b),
                Compare::Less => a.less_than(b),
                Compare::LessOrEqual => !b.less_than(a),
            };
            return Ok(Some(Known::Tensor(Tensor::new(&ty.shape.hints(), &pairs()?.map(holds).collect::<Vec<_>>())?)));
        }
        Op::Cast if ty.dtype == DType::I64 => Some(first()?),
        Op::Cast if ty.dtype == DType::I32 => {
            let fits = |dim: &Dim| !dim.less_than(i32::MIN) && !Dim::from(i32::MAX).less_than(dim);
            Some(first()?).filter(|dims| dims.iter().all(fits))
        }
        Op::Unary(Unary::Neg) => Some(first()?.iter().map(|dim| dim * -1).collect()),
        Op::Binary(binary) => pairs()?.map(|(a, b)| arithmetic(*binary, &a, &b)).collect(),
        Op::Reduce(Reduce::Product, _) if ty.shape.count() == 1 => Some(vec![first()?.iter().product()]),
        Op::Reduce(Reduce::Sum, _) if ty.shape.count() == 1 => Some(vec![first()?.iter().sum()]),
        Op::Gather(_) => Some(moved(op, operands, 0..1, ty)?),
        Op::Select => Some(moved(op, operands, 1..3, ty)?),
        _ if op.is_view() || matches!(op, Op::Concat(_) | Op::Pad { .. }) => {
            Some(moved(op, operands, 0..operands.len(), ty)?)
        }
        _ => None,
    };
    Ok(dims.map(Known::Dims))
}

fn arithmetic(binary: Binary, a: &Dim, b: &Dim) -> Option<Dim> {
    // Rounding down and rounding towards zero agree here.
    let natural = || !a.less_than(0) && !b.less_than(1);
    match binary {
        Binary::Add => Some(a + b),
        Binary::Sub => Some(a - b),
        Binary::Mul => Some(a * b),
        Binary::Max => Some(a.greater(b)),
        Binary::Min => Some(a.lesser(b)),
        Binary::Div if natural() => Some(a.floor_div(b)),
        Binary::Rem | Binary::Mod if natural() => Some(a.modulo(b)),
        _ => None,
    }
}

/// Applies a primitive that only moves the elements of its `data` operands, by having it move their positions.
fn moved(
    op: &Op,
    operands: &[(&Known, &TensorType)],
    data: std::ops::Range<usize>,
    ty: &TensorType,
) -> Result<Vec<Dim>> {
    let (mut table, mut tensors) = (Vec::new(), Vec::new());
    for (position, (known, ty)) in operands.iter().enumerate() {
        tensors.push(if data.contains(&position) {
            let start = table.len() as i64;
            table.extend(known.dims()?);
            Tensor::new(&ty.shape.hints(), &(start..table.len() as i64).collect::<Vec<_>>())?
        } else {
            known.pinned(ty)?
        });
    }
    let positions = run(op, &tensors, &TensorType::new(DType::I64, ty.shape.clone()))?;
    Ok(positions.elements::<i64>()?.iter().map(|&position| table[position as usize].clone()).collect())
}

fn cast(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    run(&Op::Cast, std::slice::from_ref(tensor), &TensorType::new(dtype, Shape::of(tensor.shape())))
}

impl Known {
    fn dims(&self) -> Result<Vec<Dim>> {
        match self {
            Self::Dims(dims) => Ok(dims.clone()),
            Self::Tensor(tensor) => {
                ensure!(!tensor.dtype().is_float() || tensor.is_empty(), "expected integers, not {}", tensor.ty());
                Ok(cast(tensor, DType::I64)?.elements::<i64>()?.iter().map(|&value| value.into()).collect())
            }
        }
    }

    fn pinned(&self, ty: &TensorType) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor.clone()),
            Self::Dims(dims) => {
                cast(&Tensor::new(&ty.shape.hints(), &dims.iter().map(Dim::pin).collect::<Vec<_>>())?, ty.dtype)
            }
        }
    }
}
