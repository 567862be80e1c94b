//! Questions that patterns ask of a graph.

use ketch_ir::{Binary, DType, Element, Graph, Op, Shape, Tensor, Value, with_element};

/// The magnitudes that float16 holds with all its precision.
pub const FLOAT16_NORMAL: std::ops::RangeInclusive<f64> = 1.0 / 16384.0..=65504.0;

pub fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::Bf16)
}

/// Binds a pattern, or leaves the rule as one that does not match.
macro_rules! require {
    (let $pattern:pat = $value:expr) => {
        let $pattern = $value else { return Ok(None) };
    };
    ($condition:expr) => {
        let true = ($condition) else { return Ok(None) };
    };
}
pub(crate) use require;

/// What rewrites ask of a graph when they look for a pattern.
pub trait Matching {
    /// The operands, if the value is this primitive with `N` of them.
    fn operands<const N: usize>(&self, value: Value, op: &Op) -> Option<[Value; N]>;

    /// The same, for this binary operation.
    fn as_binary(&self, value: Value, binary: Binary) -> Option<[Value; 2]> {
        self.operands(value, &Op::Binary(binary))
    }

    /// What the value is a broadcast of, or else the value.
    fn unbroadcast(&self, value: Value) -> Value {
        self.operands(value, &Op::Broadcast).map_or(value, |[source]| source)
    }

    /// For each axis, whether the value is a broadcast along it.
    fn repeats(&self, value: Value) -> Vec<bool>;

    /// The stored elements of a constant or of a broadcast one.
    fn stored(&self, value: Value) -> Option<&Tensor>;

    /// The one value of all the elements of a constant, as the nearest float64.
    fn scalar(&self, value: Value) -> Option<f64> {
        Some(self.stored(value).filter(|tensor| tensor.len() == 1)?.to_f64().ok()?[0])
    }

    /// The stored elements of a constant that varies along `axis` at most.
    fn per_channel(&self, value: Value, axis: usize) -> Option<&Tensor> {
        self.stored(value).filter(|tensor| tensor.len() == tensor.shape()[axis])
    }

    /// The axis of a product's result that its weights' output channels lie along.
    fn channel_axis(&self, value: Value) -> Option<usize>;
}

impl Matching for Graph {
    fn operands<const N: usize>(&self, value: Value, op: &Op) -> Option<[Value; N]> {
        (self[value].op == *op).then(|| self[value].inputs.as_slice().try_into().ok())?
    }

    fn repeats(&self, value: Value) -> Vec<bool> {
        let sizes = self.shape(self.unbroadcast(value)).iter().zip(self.shape(value).iter());
        sizes.map(|(from, to)| from != to && (*from == 1 || !from.equals(to))).collect()
    }

    fn stored(&self, value: Value) -> Option<&Tensor> {
        self.as_constant(self.unbroadcast(value))
    }

    fn channel_axis(&self, value: Value) -> Option<usize> {
        match self[value].op {
            Op::MatMul => Some(self.shape(value).len() - 1),
            Op::Conv { .. } | Op::ConvTranspose { .. } => Some(1),
            _ => None,
        }
    }
}

/// The number of elements, if no size varies.
pub fn fixed_count(shape: &Shape) -> Option<usize> {
    shape.iter().try_fold(1usize, |count, size| count.checked_mul(size.as_fixed()?.try_into().ok()?))
}

/// The shape with size one on the chosen axes.
pub fn collapsed(shape: &Shape, axes: &[bool]) -> Shape {
    shape.iter().zip(axes).map(|(size, &chosen)| if chosen { 1.into() } else { size.clone() }).collect()
}

/// The constant that a value is a view of, perhaps in another type of float.
pub fn viewed_constant(graph: &Graph, value: Value) -> Option<&Tensor> {
    const LONGEST: usize = 8;
    let operand =
        |&value: &Value| (graph[value].op.is_view() || graph[value].op == Op::Cast).then(|| graph[value].inputs[0]);
    let tensor = graph.as_constant(std::iter::successors(Some(value), operand).take(LONGEST).last()?)?;
    Some(tensor).filter(|tensor| tensor.dtype().is_float())
}

/// Whether the test holds for each element. It stops at the first for which it does not.
pub fn all(tensor: &Tensor, mut test: impl FnMut(f64) -> bool) -> bool {
    let mut holds = |part: &Tensor| with_element!(part.dtype(), T => part.elements::<T>().is_ok_and(|all| all.iter().all(|x| test(x.to_f64()))));
    tensor.all(&mut holds).unwrap_or(false)
}
