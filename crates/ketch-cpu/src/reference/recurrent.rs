//! Recurrent layers.

use ketch_ir::{Activation, Cell, Curve, Error, Result, Tensor};

use super::number::{Number, zeros};

/// One direction of a layer.
struct Direction<'a> {
    cell: Cell,
    weights: &'a [f64],
    extra: Option<&'a [f64]>,
    activations: &'a [Activation],
    clip: f64,
}

pub(crate) fn activate(Activation(curve, parameters): Activation, x: f64) -> f64 {
    let [a, b] = parameters.map(|bits| f64::from(f32::from_bits(bits)));
    match curve {
        Curve::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Curve::Tanh => x.tanh(),
        Curve::Relu if x < 0.0 => 0.0,
        Curve::LeakyRelu if x < 0.0 => a * x,
        Curve::Elu if x < 0.0 => a * x.exp_m1(),
        Curve::ThresholdedRelu if x <= a => 0.0,
        Curve::Relu | Curve::LeakyRelu | Curve::Elu | Curve::ThresholdedRelu => x,
        Curve::Affine => a * x + b,
        Curve::ScaledTanh => a * (b * x).tanh(),
        Curve::HardSigmoid => (a * x + b).clamp(0.0, 1.0),
        Curve::Softsign => x / (1.0 + x.abs()),
        Curve::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
    }
}

/// The length of each sequence, if all fit the steps.
pub(crate) fn checked_lengths(lengths: &[i64], steps: usize) -> Result<Vec<usize>> {
    let checked = |&length: &i64| {
        let fitting = usize::try_from(length).ok().filter(|&length| length <= steps);
        fitting.ok_or_else(|| Error::Invalid(format!("a sequence's length is out of range: {length} of {steps} steps")))
    };
    lengths.iter().map(checked).collect()
}

impl Direction<'_> {
    /// Replaces one sequence's states.
    fn step(&self, sums: &[f64], states: &mut [Vec<f64>]) {
        let (h, size) = (states[0].clone(), states[0].len());
        let times = |gate: usize, unit: usize, vector: &[f64]| -> f64 {
            self.weights[(gate * size + unit) * size..].iter().zip(vector).map(|(weight, x)| weight * x).sum()
        };
        let gate = |gate: usize, unit: usize| sums[gate * size + unit] + times(gate, unit, &h);
        let extra = |part: usize, unit: usize| self.extra.map_or(0.0, |extra| extra[part * size + unit]);
        let clipped = |x: f64| if x.abs() > self.clip { self.clip.copysign(x) } else { x };
        let [f, g] = [0, 1].map(|position| move |x: f64| activate(self.activations[position], clipped(x)));
        let reset = (self.cell == Cell::Gru).then(|| (0..size).map(|unit| f(gate(1, unit)) * h[unit]).collect());
        let reset: Vec<f64> = reset.unwrap_or_default();
        for unit in 0..size {
            states[0][unit] = match self.cell {
                Cell::Plain => f(gate(0, unit)),
                Cell::Gru | Cell::GruResetLast => {
                    let recalled = match self.cell {
                        Cell::Gru => times(2, unit, &reset),
                        _ => f(gate(1, unit)) * (times(2, unit, &h) + extra(0, unit)),
                    };
                    let update = f(gate(0, unit));
                    (1.0 - update) * g(sums[2 * size + unit] + recalled) + update * h[unit]
                }
                Cell::Lstm | Cell::LstmCoupled => {
                    let peeped = |part: usize, c: f64| {
                        f(gate(part, unit) + if self.extra.is_some() { extra(part, unit) * c } else { 0.0 })
                    };
                    let c = &mut states[1][unit];
                    let input = peeped(0, *c);
                    let forget = if self.cell == Cell::Lstm { peeped(2, *c) } else { 1.0 - input };
                    *c = forget * *c + input * g(gate(3, unit));
                    peeped(1, *c) * activate(self.activations[2], *c)
                }
            };
        }
    }
}

pub(super) fn recurrent(
    (cell, backward): (Cell, &[bool]),
    activations: &[Activation],
    clip: f32,
    inputs: &[&Tensor],
    out: &mut Tensor,
) -> Result<()> {
    let [steps, batch, directions, width] = [0, 1, 2, 3].map(|axis| inputs[0].shape()[axis]);
    let (size, lengths) = (width / cell.gates(), checked_lengths(inputs[3].elements()?, steps)?);
    let (sums, weights, initial) = (f64::read(inputs[0])?, f64::read(inputs[1])?, f64::read(inputs[2])?);
    let extra = inputs.get(4).map(|extra| f64::read(extra)).transpose()?;
    let mut result = zeros::<f64>(out.len())?;
    for (number, &is_backward) in backward.iter().enumerate() {
        let direction = Direction {
            cell,
            weights: &weights[number * width * size..],
            extra: extra.as_ref().map(|extra| &extra[number * cell.extras() * size..]),
            activations: &activations[number * cell.activations()..],
            clip: clip.into(),
        };
        for (sequence, &length) in lengths.iter().enumerate() {
            let start = |row: usize| ((row * directions + number) * batch + sequence) * size;
            let mut states: Vec<_> = (0..cell.states()).map(|row| initial[start(row)..][..size].to_vec()).collect();
            for time in (0..length).map(|step| if is_backward { length - 1 - step } else { step }) {
                direction.step(&sums[((time * batch + sequence) * directions + number) * width..], &mut states);
                result[start(time)..][..size].copy_from_slice(&states[0]);
            }
            for (row, state) in (steps..).zip(&states) {
                result[start(row)..][..size].copy_from_slice(state);
            }
        }
    }
    f64::write(&result, out)
}
