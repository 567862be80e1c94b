//! Recurrent layers.

use ketch_ir::{Activation, Cell, Curve, DType, Op, Reduce, Shape, Unary};

use super::Rule::{self, Many};
use super::attention::{join_heads, share_heads, split_heads};
use crate::Result;
use crate::call::Call;
use crate::error::{ensure, unsupported};
use crate::term::Term;

pub(super) const RULES: &[(&str, Rule)] = &[
    ("GRU", Many(|c| layer(c, if c.flag("linear_before_reset", false)? { Cell::GruResetLast } else { Cell::Gru }))),
    ("LSTM", Many(|c| layer(c, if c.flag("input_forget", false)? { Cell::LstmCoupled } else { Cell::Lstm }))),
    ("LinearAttention", Many(linear_attention)),
    ("RNN", Many(|c| layer(c, Cell::Plain))),
];

/// Linear attention has nodes for each step.
const MOST_UNROLLED: i64 = 1 << 14;

/// Each with the defaults of the parameters that it takes.
const CURVES: &[(&str, Curve, &[f32])] = &[
    ("Affine", Curve::Affine, &[1.0, 0.0]),
    ("Elu", Curve::Elu, &[1.0]),
    ("HardSigmoid", Curve::HardSigmoid, &[0.2, 0.5]),
    ("LeakyRelu", Curve::LeakyRelu, &[0.01]),
    ("Relu", Curve::Relu, &[]),
    ("ScaledTanh", Curve::ScaledTanh, &[1.0, 1.0]),
    ("Sigmoid", Curve::Sigmoid, &[]),
    ("Softplus", Curve::Softplus, &[]),
    ("Softsign", Curve::Softsign, &[]),
    ("Tanh", Curve::Tanh, &[]),
    ("ThresholdedRelu", Curve::ThresholdedRelu, &[1.0]),
];

/// The lists of parameters have values only for the functions that take them.
fn activations(c: &Call<'_>, cell: Cell, directions: usize) -> Result<Vec<Activation>> {
    let usual = if cell == Cell::Plain { &["Tanh"] } else { &["Sigmoid", "Tanh", "Tanh"][..cell.activations()] };
    let given = c.texts("activations")?.map(|names| names.iter().map(String::as_str).collect());
    let names: Vec<_> = given.unwrap_or_else(|| usual.repeat(directions));
    ensure!(names.len() >= usual.len() * directions, "the activations {names:?} are too few");
    let lists = [c.floats("activation_alpha")?, c.floats("activation_beta")?];
    let mut lists = lists.map(|list| list.unwrap_or_default().iter());
    let activation = |name: &&str| {
        let known = CURVES.iter().find(|known| known.0.eq_ignore_ascii_case(name));
        let &(_, curve, defaults) = known.ok_or_else(|| unsupported!("the activation {name:?}"))?;
        let parameter = |i: usize| defaults.get(i).map_or(0, |default| lists[i].next().unwrap_or(default).to_bits());
        Ok(Activation(curve, [0, 1].map(parameter)))
    };
    names[..usual.len() * directions].iter().map(activation).collect()
}

/// What the inputs and biases add to every gate, from one product, and the cell's extra operand.
fn projected<'a>(c: &Call<'a>, cell: Cell, x: Term<'a>) -> Result<(Term<'a>, Option<Term<'a>>)> {
    let [directions, width, _] = c.input(1)?.dims()?;
    let sums = x.matmul(c.input(1)?.flatten(2)?.transpose(&[1, 0])?, x.dtype())?;
    let mut extra = c.optional(7).filter(|_| cell.states() == 2);
    let bias = |both: Term<'a>| {
        ensure!(both.shape().equals(&[directions.clone(), &width * 2]), "the biases are {}", both.shape());
        let (own, mut recurrent) = (both.narrow(1, 0, &width)?, both.narrow(1, &width, &width)?);
        if cell == Cell::GruResetLast {
            let size = width.floor_div(3);
            extra = Some(recurrent.narrow(1, &size * 2, &size)?);
            recurrent = recurrent.narrow(1, 0, &size * 2)?.pad(1, 0.into(), size, 0.0)?;
        }
        own.add(recurrent)?.reshape([&directions * &width])
    };
    let sums = sums.add_optional(c.optional(3).map(bias).transpose()?)?;
    Ok((sums.replace_axes(2..3, &[directions, width])?, extra))
}

/// Gives every step's output, and then the last value of each state.
fn layer<'a>(c: &Call<'a>, cell: Cell) -> Result<Vec<Term<'a>>> {
    let choices: [(_, &[bool]); 3] = [("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])];
    let (backward, batch_first) = (c.choice("direction", &choices)?.to_vec(), c.flag("layout", false)?);
    let swapped = |x: Term<'a>| if batch_first { x.move_axis(0, 1) } else { Ok(x) };
    let (x, weights) = (swapped(c.input(0)?)?, c.input(2)?);
    let ([steps, batch, _], [directions, width, size]) = (x.dims()?, weights.dims()?);
    let fits = directions.equals(backward.len()) && width.equals(&size * cell.gates());
    ensure!(fits, "recurrent weights of {} do not fit its direction and gates", weights.shape());
    let plane = Shape(vec![1.into(), directions, batch.clone(), size]);
    let initial = |state: usize| c.optional(5 + state).map_or(Ok(x.like(0.0)), swapped)?.broadcast(&plane);
    let initial = c.builder.concat(&(0..cell.states()).map(initial).collect::<Result<Vec<_>>>()?, 0)?;
    let given_lengths = c.optional(4).map(|lengths| lengths.cast(DType::I64)).transpose()?;
    let lengths =
        given_lengths.map_or_else(|| c.builder.size(&steps, DType::I64)?.broadcast(&Shape(vec![batch])), Ok)?;

    let mut all = initial;
    if !steps.less_than(1) {
        let ((sums, extra), clip) = (projected(c, cell, x)?, c.float_or("clip", f32::INFINITY)? as f32);
        ensure!((0.0..=f32::INFINITY).contains(&clip), "clip is {clip}");
        let activations = activations(c, cell, backward.len())?;
        let op = Op::Recurrent { cell, backward, activations, clip: clip.to_bits() };
        let operands: Vec<_> = [sums, weights, initial, lengths].into_iter().chain(extra).collect();
        all = c.builder.push(op, &operands, x.dtype(), plane.with(0, &steps + cell.states()))?;
    }
    let y = all.narrow(0, 0, &steps)?;
    let last = |state: usize| {
        let last = all.narrow(0, &steps + state, 1)?.squeeze(0)?;
        // As in ONNX Runtime, a sequence of length zero ends with zeros, not with its initial states.
        swapped(given_lengths.map_or(Ok(last), |lengths| lengths.greater(0.0)?.unsqueeze(1)?.select(last, 0.0))?)
    };
    [if batch_first { y.move_axis(2, 0) } else { Ok(y) }].into_iter().chain((0..cell.states()).map(last)).collect()
}

/// Joins the steps' values along a new axis. If there are none, `example` has the type that they would have.
fn stack<'a>(c: &Call<'a>, steps: &[Term<'a>], example: Term<'a>, axis: usize) -> Result<Term<'a>> {
    let none = example.like(0.0).broadcast(&example.unsqueeze(axis)?.shape().with(axis, 0));
    let parts = [none].into_iter().chain(steps.iter().map(|step| step.unsqueeze(axis)));
    c.builder.concat(&parts.collect::<Result<Vec<_>>>()?, axis)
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
    if steps.pin() > MOST_UNROLLED {
        return Err(unsupported!("a sequence of {steps} steps, more than {MOST_UNROLLED},"));
    }
    for time in 0..steps.pin() {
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
