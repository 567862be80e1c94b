//! Finds the steps from a matrix product to attention's scores, and sums them up as a scale, a bias and a mask.

use std::ops::RangeInclusive;

use ketch_ir::{Binary, Graph, Op, Reduce, Result, Scoring, SoftmaxGuard, Unary, Value};

use crate::matching::{FLOAT16_NORMAL, Matching};
use crate::rewriter::Rewriter;

/// The most steps looked for between the first GEMM and the softmax.
pub const MOST_STEPS: usize = 8;
/// The magnitudes that a head's own factor may have, once the largest is brought to about one. Those keep queries in range.
const ROW_FACTORS: RangeInclusive<f64> = 1.0 / 1024.0..=1.0;

/// Replaces a number by `fill` where the condition is `hides`.
#[derive(Clone, Copy)]
pub struct Mask {
    condition: Value,
    hides: bool,
    pub fill: f64,
}

impl Mask {
    /// Each way to read a value as a masked operand.
    pub fn readings(graph: &Graph, value: Value) -> impl Iterator<Item = (Value, Self)> {
        let ways = |[condition, a, b]: [Value; 3]| [(condition, a, b, false), (condition, b, a, true)];
        let ways = graph.operands(value, &Op::Select).into_iter().flat_map(ways);
        ways.filter_map(|(condition, x, fill, hides)| Some((x, Self { condition, hides, fill: graph.scalar(fill)? })))
    }
}

/// One thing done to the scores before the softmax.
#[derive(Clone, Copy)]
enum Step {
    Reshape,
    Scale(f64),
    /// A constant factor for each head or query, as in cosine attention. None is larger than `unit`, a power of two.
    ScaleRows {
        factors: Value,
        unit: f64,
    },
    Tanh,
    Add(Value),
    Subtract(Value),
    Mask(Mask),
    Floor(f64),
}

impl Step {
    /// Whether [`Scoring`] has these two in this order.
    fn may_follow(self, earlier: Self) -> bool {
        match (earlier, self) {
            (_, Self::Reshape) | (Self::Reshape | Self::Scale(_) | Self::ScaleRows { .. }, _) => true,
            (Self::Floor(_), _) | (_, Self::Tanh) | (Self::Tanh, Self::ScaleRows { .. }) => false,
            _ => true,
        }
    }
}

/// A matrix product, and each step after it with its result.
pub struct Scores {
    pub product: Value,
    steps: Vec<(Step, Value)>,
}

impl Scores {
    /// If a value comes from a product, and has no more than these readers.
    pub fn find(r: &Rewriter, value: Value, readers: usize) -> Option<Self> {
        Self::within(r, value, readers, MOST_STEPS)
    }

    fn within(r: &Rewriter, value: Value, readers: usize, steps_left: usize) -> Option<Self> {
        (r.readers(value) <= readers).then_some(())?;
        let after = |operand: Value, step: Step| {
            let mut scores = Self::within(r, operand, 1, steps_left.checked_sub(1)?)?;
            scores.steps.iter().all(|earlier| step.may_follow(earlier.0)).then_some(())?;
            scores.steps.push((step, value));
            Some(scores)
        };
        match (&r[value].op, &r[value].inputs[..]) {
            (Op::MatMul, _) => Some(Self { product: value, steps: Vec::new() }),
            (Op::Reshape, &[x]) if keeps_matrices(r, value) => after(x, Step::Reshape),
            (Op::Unary(Unary::Tanh), &[x]) => after(x, Step::Tanh),
            (Op::Binary(Binary::Add), &[a, b]) => after(a, Step::Add(b)).or_else(|| after(b, Step::Add(a))),
            (Op::Binary(Binary::Sub), &[a, b]) => after(a, Step::Subtract(b)),
            (Op::Binary(Binary::Max), &[x, floor]) => {
                after(x, Step::Floor(r.scalar(floor).filter(|&floor| is_float32(floor))?))
            }
            (Op::Binary(Binary::Mul), &[x, factors]) if r.scalar(factors).is_none() => {
                after(x, Step::ScaleRows { factors, unit: unit_of_rows(r, factors)? })
            }
            (Op::Select, _) => Mask::readings(r, value).find_map(|(x, mask)| after(x, Step::Mask(mask))),
            _ => scaled(r, value).and_then(|(x, factor)| after(x, Step::Scale(factor))),
        }
    }

    /// The product, and the result of each step.
    pub fn values(&self) -> impl Iterator<Item = Value> {
        self.steps.iter().map(|step| step.1).chain([self.product])
    }

    /// Whether the last thing done to the scores, and their only mask, hides the same keys as this one.
    pub fn end_with(&self, other: Mask) -> bool {
        let mut steps = self.steps.iter().rev().map(|step| step.0).filter(|step| !matches!(step, Step::Reshape));
        let Some(Step::Mask(own)) = steps.next() else { return false };
        (own.condition, own.hides) == (other.condition, other.hides)
            && own.fill < f64::INFINITY
            && !steps.any(|step| matches!(step, Step::Mask(_)))
    }

    /// With a further factor on the product. `None` if float32 cannot hold the factors.
    pub fn scoring(&self, mut scale: f64, guard: SoftmaxGuard) -> Option<Scoring> {
        let (mut cap, mut floor) = (None, None);
        for &(step, _) in &self.steps {
            match step {
                Step::Scale(factor) | Step::ScaleRows { unit: factor, .. } => {
                    *cap.as_mut().unwrap_or(&mut scale) *= factor
                }
                Step::Tanh => cap = Some(1.0),
                Step::Floor(least) => floor = Some(least),
                _ => {}
            }
        }
        let bits = |number: f64| (number as f32).to_bits();
        let scoring = Scoring { scale: bits(scale), cap: cap.map(bits), floor: floor.map(bits), guard };
        [scale].into_iter().chain(cap).all(|factor| (factor as f32).is_normal()).then_some(scoring)
    }

    /// The queries times the factors that differ from row to row.
    pub fn scale_rows(&self, r: &mut Rewriter, mut q: Value) -> Result<Value> {
        for &(step, _) in &self.steps {
            let Step::ScaleRows { factors, unit } = step else { continue };
            let (stored, last, shape) = (r.unbroadcast(factors), r.shape(factors).len() - 1, r.shape(q).clone());
            let inverse = r.filled(&r[stored].ty.clone(), unit.recip())?;
            let stored = r.binary(Binary::Mul, stored, inverse)?;
            let rows = r.shape(factors).with(last, &shape[shape.len() - 1]);
            let (grouped, factors) = (r.reshape(q, &rows)?, r.broadcast(stored, &rows)?);
            let product = r.binary(Binary::Mul, grouped, factors)?;
            q = r.reshape(product, &shape)?;
        }
        Ok(q)
    }

    /// The bias and the mask that attention takes, as far as it has them.
    pub fn masks(&self, r: &mut Rewriter, guard: SoftmaxGuard) -> Result<Vec<Value>> {
        let (bias, keep) = (self.bias(r)?, self.kept(r)?);
        let hides_wholly = |step: &(Step, Value)| matches!(step.0, Step::Mask(Mask { fill: f64::NEG_INFINITY, .. }));
        Ok(match (bias, keep) {
            (Some(bias), Some(keep)) if guard == SoftmaxGuard::Kept && self.steps.iter().any(hides_wholly) => {
                vec![zero_in_hidden_rows(r, bias, keep)?, keep]
            }
            _ => bias.into_iter().chain(keep).collect(),
        })
    }

    /// Where no mask replaces the score, if there are masks.
    fn kept(&self, r: &mut Rewriter) -> Result<Option<Value>> {
        let mut kept = None;
        for &(step, result) in &self.steps {
            let earlier = kept.map(|kept| r.reshape(kept, &r.shape(result).clone())).transpose()?;
            kept = match step {
                Step::Mask(Mask { condition, hides, .. }) => {
                    let ty = r[condition].ty.clone();
                    let own = if hides { r.emit(Op::Unary(Unary::Not), &[condition], ty)? } else { condition };
                    Some(earlier.map_or(Ok(own), |earlier| r.binary(Binary::And, earlier, own))?)
                }
                _ => earlier,
            };
        }
        Ok(kept)
    }

    /// What the steps before a floor make of products that are all zero, if anything.
    fn bias(&self, r: &mut Rewriter) -> Result<Option<Value>> {
        let mut bias = None;
        for &(step, result) in &self.steps {
            let node = r[result].clone();
            bias = Some(match (step, bias) {
                (Step::Reshape | Step::Scale(_) | Step::ScaleRows { .. }, None) | (Step::Tanh | Step::Floor(_), _) => {
                    continue;
                }
                (Step::Reshape | Step::Scale(_) | Step::ScaleRows { .. } | Step::Subtract(_), Some(bias)) => {
                    r.with_inputs(&node, &[&[bias], &node.inputs[1..]].concat())?
                }
                (Step::Add(term), None) => term,
                (Step::Add(term), Some(bias)) => r.binary(Binary::Add, bias, term)?,
                (Step::Subtract(term), None) => r.emit(Op::Unary(Unary::Neg), &[term], node.ty)?,
                (Step::Mask(Mask { condition, hides, fill }), _) => {
                    let (kept, fill) = (bias.map_or_else(|| r.filled(&node.ty, 0.0), Ok)?, r.filled(&node.ty, fill)?);
                    r.with_inputs(&node, &if hides { [condition, fill, kept] } else { [condition, kept, fill] })?
                }
            });
        }
        Ok(bias)
    }
}

fn is_float32(number: f64) -> bool {
    f64::from(number as f32) == number
}

/// The power of two that the factors reach up to, if they are constants of one order that do not differ from key to key.
fn unit_of_rows(graph: &Graph, factors: Value) -> Option<f64> {
    let stored = graph.stored(factors).filter(|stored| stored.shape().last() == Some(&1))?.to_f64().ok()?;
    let unit = stored.iter().fold(0.0, |most: f64, factor| most.max(factor.abs())).log2().ceil().exp2();
    let is_ordinary = FLOAT16_NORMAL.contains(&unit.recip());
    (is_ordinary && stored.iter().all(|factor| ROW_FACTORS.contains(&(factor.abs() / unit)))).then_some(unit)
}

/// A row of minus infinity would have weights of NaN, which outlast a multiplication by zero, though not the Where that it stands for.
fn zero_in_hidden_rows(r: &mut Rewriter, bias: Value, keep: Value) -> Result<Value> {
    let (ty, stored) = (r[bias].ty.clone(), r.unbroadcast(keep));
    let last = ty.shape.len() - 1;
    let sees_any = r.shaped(Op::Reduce(Reduce::Max, vec![last]), &[stored], r.shape(stored).with(last, 1))?;
    let (sees_any, zero) = (r.broadcast(sees_any, &ty.shape)?, r.filled(&ty, 0.0)?);
    r.emit(Op::Select, &[sees_any, bias, zero], ty)
}

/// Whether a reshape leaves the last two axes alone.
pub fn keeps_matrices(graph: &Graph, reshaped: Value) -> bool {
    let (from, to) = (graph.shape(graph[reshaped].inputs[0]), graph.shape(reshaped));
    from.len() >= 2 && to.len() >= 2 && from[from.len() - 2..] == to[to.len() - 2..]
}

/// `x` and a positive factor, if the value is their product.
pub fn scaled(graph: &Graph, value: Value) -> Option<(Value, f64)> {
    let (x, factor) = match (&graph[value].op, &graph[value].inputs[..]) {
        (Op::Binary(Binary::Mul), &[x, factor]) => (x, graph.scalar(factor)?),
        (Op::Binary(Binary::Div), &[x, divisor]) => (x, graph.scalar(divisor)?.recip()),
        _ => return None,
    };
    (factor > 0.0 && factor.is_finite()).then_some((x, factor))
}
