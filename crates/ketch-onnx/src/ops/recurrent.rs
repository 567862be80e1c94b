//! Recurrent layers, unrolled: the graph has each step's nodes.

use ketch_ir::{DType, Dim, Reduce, Shape, Unary};

use super::Rule::{self, Many};
use super::activation::{elu, hard_sigmoid, leaky, softplus, softsign};
use super::attention::{join_heads, share_heads, split_heads};
use super::control::{stack, unrolled_steps};
use super::index::reverse_steps;
use crate::Result;
use crate::call::Call;
use crate::error::{ensure, unsupported};
use crate::term::Term;

pub(super) const RULES: &[(&str, Rule)] = &[
    ("GRU", Many(|c| layer(c, &["Sigmoid", "Tanh"], 1, gru))),
    ("LSTM", Many(|c| layer(c, &["Sigmoid", "Tanh", "Tanh"], 2, lstm))),
    ("LinearAttention", Many(linear_attention)),
    ("RNN", Many(|c| layer(c, &["Tanh"], 1, rnn))),
];

/// An activation function by name, with its two parameters.
struct Activation(String, f64, f64);

/// One direction's weights and functions.
struct Cell<'a, 'b> {
    call: &'b Call<'a>,
    hidden: Dim,
    /// `[gates * hidden, hidden]`.
    recurrence: Term<'a>,
    recurrent_bias: Option<Term<'a>>,
    peepholes: Option<Term<'a>>,
    activations: &'b [Activation],
}

/// From a step's input, already multiplied by its weights, and the states, to the next states. The first is the output.
type Step = for<'a> fn(&Cell<'a, '_>, Term<'a>, &[Term<'a>]) -> Result<Vec<Term<'a>>>;

impl<'a> Cell<'a, '_> {
    /// The share of `count` gates from `first` on, along an axis that has all of them.
    fn gates(&self, x: Term<'a>, axis: usize, first: i64, count: i64) -> Result<Term<'a>> {
        x.narrow(axis, &self.hidden * first, &self.hidden * count)
    }

    /// What a state adds to some gates.
    fn recur(&self, state: Term<'a>, first: i64, count: i64) -> Result<Term<'a>> {
        let bias = self.recurrent_bias.map(|bias| self.gates(bias, 0, first, count)).transpose()?;
        state
            .matmul(self.gates(self.recurrence, 0, first, count)?.transpose(&[1, 0])?, state.dtype())?
            .add_optional(bias)
    }

    fn activate(&self, position: usize, x: Term<'a>) -> Result<Term<'a>> {
        let clipped = self.call.float("clip")?.map_or(Ok(x), |limit| x.max(-limit)?.min(limit))?;
        self.activations[position].apply(clipped)
    }
}

impl Activation {
    /// The lists of parameters have values only for the functions that take them.
    fn read(c: &Call<'_>, defaults: &[&str], directions: usize) -> Result<Vec<Self>> {
        let given = c.texts("activations")?.map(|names| names.iter().map(String::as_str).collect());
        let names: Vec<_> = given.unwrap_or_else(|| defaults.repeat(directions));
        ensure!(names.len() >= defaults.len() * directions, "the activations {names:?} are too few");
        let mut alphas = c.floats("activation_alpha")?.unwrap_or_default().iter();
        let mut betas = c.floats("activation_beta")?.unwrap_or_default().iter();
        let activation = |name: &str| {
            let name = name.to_lowercase();
            let (alpha, beta) = match name.as_str() {
                "affine" => (alphas.next().unwrap_or(&1.0), betas.next().unwrap_or(&0.0)),
                "scaledtanh" => (alphas.next().unwrap_or(&1.0), betas.next().unwrap_or(&1.0)),
                "hardsigmoid" => (alphas.next().unwrap_or(&0.2), betas.next().unwrap_or(&0.5)),
                "leakyrelu" => (alphas.next().unwrap_or(&0.01), &0.0),
                "elu" | "thresholdedrelu" => (alphas.next().unwrap_or(&1.0), &0.0),
                _ => (&0.0, &0.0),
            };
            Self(name, f64::from(*alpha), f64::from(*beta))
        };
        Ok(names.into_iter().map(activation).collect())
    }

    fn apply<'a>(&self, x: Term<'a>) -> Result<Term<'a>> {
        let &Self(ref name, alpha, beta) = self;
        match name.as_str() {
            "affine" => x.mul(alpha)?.add(beta),
            "elu" => elu(x, alpha),
            "hardsigmoid" => hard_sigmoid(x, alpha, beta),
            "leakyrelu" => leaky(x, x.like(alpha)),
            "relu" => x.max(0.0),
            "scaledtanh" => x.mul(beta)?.unary(Unary::Tanh)?.mul(alpha),
            "sigmoid" => x.unary(Unary::Sigmoid),
            "softplus" => softplus(x),
            "softsign" => softsign(x),
            "tanh" => x.unary(Unary::Tanh),
            "thresholdedrelu" => x.greater(alpha)?.select(x, 0.0),
            _ => Err(unsupported!("the activation {name:?}")),
        }
    }
}

fn rnn<'a>(cell: &Cell<'a, '_>, x: Term<'a>, states: &[Term<'a>]) -> Result<Vec<Term<'a>>> {
    Ok(vec![cell.activate(0, x.add(cell.recur(states[0], 0, 1)?)?)?])
}

/// The gates are update, reset and candidate.
fn gru<'a>(cell: &Cell<'a, '_>, x: Term<'a>, states: &[Term<'a>]) -> Result<Vec<Term<'a>>> {
    let state = states[0];
    let both = cell.activate(0, cell.gates(x, 1, 0, 2)?.add(cell.recur(state, 0, 2)?)?)?;
    let (update, reset) = (cell.gates(both, 1, 0, 1)?, cell.gates(both, 1, 1, 1)?);
    let recalled = match cell.call.flag("linear_before_reset", false)? {
        true => cell.recur(state, 2, 1)?.mul(reset)?,
        false => cell.recur(state.mul(reset)?, 2, 1)?,
    };
    let candidate = cell.activate(1, cell.gates(x, 1, 2, 1)?.add(recalled)?)?;
    Ok(vec![update.like(1.0).sub(update)?.mul(candidate)?.add(update.mul(state)?)?])
}

/// The gates are input, output, forget and candidate.
fn lstm<'a>(cell: &Cell<'a, '_>, x: Term<'a>, states: &[Term<'a>]) -> Result<Vec<Term<'a>>> {
    let sums = x.add(cell.recur(states[0], 0, 4)?)?;
    let gate = |position, memory: Term<'a>| {
        let peeped = cell.peepholes.map(|weights| memory.mul(cell.gates(weights, 0, position, 1)?)).transpose()?;
        cell.activate(0, cell.gates(sums, 1, position, 1)?.add_optional(peeped)?)
    };
    let input = gate(0, states[1])?;
    let forget = if cell.call.flag("input_forget", false)? { input.like(1.0).sub(input)? } else { gate(2, states[1])? };
    let memory = forget.mul(states[1])?.add(input.mul(cell.activate(1, cell.gates(sums, 1, 3, 1)?)?)?)?;
    Ok(vec![gate(1, memory)?.mul(cell.activations[2].apply(memory)?)?, memory])
}

/// Gives every step's output, and then the last value of each of the `state_count` states.
fn layer<'a>(c: &Call<'a>, activations: &[&str], state_count: usize, step: Step) -> Result<Vec<Term<'a>>> {
    let choices: [(_, &[bool]); 3] = [("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])];
    let (directions, batch_first) = (c.choice("direction", &choices)?, c.flag("layout", false)?);
    let batch_second = |x: Term<'a>| if batch_first { x.move_axis(0, 1) } else { Ok(x) };
    let (x, hidden) = (batch_second(c.input(0)?)?, c.input(2)?.dim(2)?);
    let [steps, batch, _] = x.dims()?;
    let state_shape = Shape(vec![batch, hidden.clone()]);
    let lengths = c.optional(4).map(|lengths| lengths.cast(DType::I64)?.along(0, 2)).transpose()?;
    let reversed =
        |x: Term<'a>| lengths.map_or_else(|| x.flip(0), |lengths| reverse_steps(c, x, 0, lengths.unsqueeze(0)?));
    let functions = Activation::read(c, activations, directions.len())?;
    let mut results = vec![Vec::new(); 1 + state_count];
    for (direction, &is_reverse) in directions.iter().enumerate() {
        let own = |x: Term<'a>| x.element(0, direction);
        let (weights, biases) = (own(c.input(1)?)?, c.optional(3).map(own).transpose()?);
        let width = weights.dim(0)?;
        let bias = |half: i64| biases.map(|biases| biases.narrow(0, &width * half, &width)).transpose();
        let cell = Cell {
            call: c,
            hidden: hidden.clone(),
            recurrence: own(c.input(2)?)?,
            recurrent_bias: bias(1)?,
            peepholes: c.optional(7).map(own).transpose()?,
            activations: &functions[direction * activations.len()..],
        };
        let ordered = if is_reverse { reversed(x)? } else { x };
        let projected = ordered.matmul(weights.transpose(&[1, 0])?, x.dtype())?.add_optional(bias(0)?)?;
        let initial = |state: usize| c.optional(5 + state).map_or(Ok(x.like(0.0)), |given| own(batch_second(given)?));
        let states = (0..state_count).map(|state| initial(state)?.broadcast(&state_shape));
        let (mut states, mut outputs) = (states.collect::<Result<Vec<_>>>()?, Vec::new());
        for time in 0..unrolled_steps(&steps)? {
            let next = step(&cell, projected.element(0, time)?, &states)?;
            // Past its length, a sequence keeps its states and gives zeros.
            let is_live = lengths.map(|lengths| lengths.greater(time as f64)).transpose()?;
            let if_live = |new, old: Term<'a>| is_live.map_or(Ok(new), |is_live| is_live.select(new, old));
            outputs.push(if_live(next[0], x.like(0.0))?);
            states = next.into_iter().zip(states).map(|(new, old)| if_live(new, old)).collect::<Result<_>>()?;
        }
        let y = stack(c, &outputs, states[0], 0)?;
        let y = if is_reverse { reversed(y)? } else { y };
        results[0].push(if batch_first { y.move_axis(1, 0)?.unsqueeze(2)? } else { y.unsqueeze(1)? });
        for (result, state) in results[1..].iter_mut().zip(states) {
            result.push(state.unsqueeze(batch_first.into())?);
        }
    }
    let join = |(output, parts): (usize, &Vec<_>)| {
        c.builder.concat(parts, usize::from(output == 0) + usize::from(batch_first))
    };
    results.iter().enumerate().map(join).collect()
}

/// Attention whose keys and values are summed into one matrix for each head, which may decay and be corrected.
fn linear_attention<'a>(c: &Call<'a>) -> Result<Vec<Term<'a>>> {
    let rules =
        [("gated_delta", (true, true)), ("gated", (true, false)), ("delta", (false, true)), ("linear", (false, false))];
    let ((decays, corrects), dtype) = (c.choice("update_rule", &rules)?, c.input(0)?.dtype());
    let key_heads = c.required("kv_num_heads", Call::int)?;
    let heads = c.int("v_num_heads")?.filter(|&heads| heads != 0).unwrap_or(key_heads);
    let headed = |position, heads| split_heads(c.input(position)?.widened()?, heads);
    let q = headed(0, c.required("q_num_heads", Call::int)?)?;
    let q = share_heads(q, &q.dim(1)?.greater(heads))?;
    let (k, v) = (share_heads(headed(1, key_heads)?, &heads.into())?, headed(2, heads)?);
    let decay = decays.then(|| headed(4, heads)?.unary(Unary::Exp)).transpose()?;
    let rate = corrects.then(|| headed(5, c.input(5)?.dim(2)?.pin())).transpose()?;
    let [batch, _, steps, size] = k.dims()?;
    let scale = c.float("scale")?.filter(|&scale| scale != 0.0).unwrap_or_else(|| (size.pin() as f64).sqrt().recip());
    let state_shape = Shape(vec![batch, heads.into(), size, v.dim(3)?]);
    let mut state = c.optional(3).map_or(Ok(q.like(0.0)), |past| past.cast(q.dtype()))?.broadcast(&state_shape)?;
    let read = |state: Term<'a>, column: Term<'a>| state.mul(column)?.reduce(Reduce::Sum, &[2]);
    let (mut outputs, mut states) = (Vec::new(), Vec::new());
    for time in 0..unrolled_steps(&steps)? {
        let row = |x: Term<'a>| x.narrow(2, time, 1);
        let column = |x: Term<'a>| row(x)?.move_axis(3, 2);
        state = decay.map_or(Ok(state), |decay| state.mul(column(decay)?))?;
        let value = rate.map_or(row(v), |rate| row(v)?.sub(read(state, column(k)?)?)?.mul(row(rate)?))?;
        state = state.add(column(k)?.mul(value)?)?;
        outputs.push(read(share_heads(state, &q.dim(1)?)?, column(q)?)?.squeeze(2)?);
        states.push(state);
    }
    let output = q.like(0.0).broadcast(&[q.dim(0)?, q.dim(1)?, v.dim(3)?].into_iter().collect())?;
    let y = join_heads(stack(c, &outputs, output, 2)?.mul(scale)?)?.cast(dtype)?;
    let state_type = c.optional(3).map_or(dtype, Term::dtype);
    Ok(vec![y, state.cast(state_type)?, stack(c, &states, state, 1)?.cast(state_type)?])
}
