//! Control flow that is decided while importing.

use ketch_ir::{Dim, Reduce};

use super::Rule::{self, Many};
use crate::Result;
use crate::call::Call;
use crate::error::{ensure, unsupported};
use crate::term::{Term, axis_of};

pub(super) const RULES: &[(&str, Rule)] = &[("If", Many(branch)), ("Scan", Many(scan))];

/// Imports a subgraph in place, once.
fn inline<'a>(c: &Call<'a>, attribute: &str, inputs: &[Term<'a>]) -> Result<Vec<Term<'a>>> {
    let inputs: Vec<_> = inputs.iter().copied().map(Some).collect();
    let outputs = c.frame.inline(c.required(attribute, Call::graph)?, &inputs)?;
    Ok(outputs.into_iter().map(|value| c.builder.term(value)).collect())
}

fn branch<'a>(c: &Call<'a>) -> Result<Vec<Term<'a>>> {
    inline(c, if c.input(0)?.to_dim()?.equals(0) { "else_branch" } else { "then_branch" }, &[])
}

/// The number of times to repeat a step's nodes, which is assumed from now on.
pub(super) fn unrolled_steps(steps: &Dim) -> Result<usize> {
    const MOST: i64 = 1 << 14;
    match steps.pin() {
        steps @ ..=MOST => Ok(steps as usize),
        steps => Err(unsupported!("a sequence of {steps} steps, more than {MOST},")),
    }
}

/// Joins the steps' values along a new axis. If there are none, `example` has the type that they would have.
pub(super) fn stack<'a>(c: &Call<'a>, steps: &[Term<'a>], example: Term<'a>, axis: usize) -> Result<Term<'a>> {
    if steps.is_empty() {
        return example.like(0.0).broadcast(&example.unsqueeze(axis)?.shape().with(axis, 0));
    }
    c.builder.concat(&steps.iter().map(|step| step.unsqueeze(axis)).collect::<Result<Vec<_>>>()?, axis)
}

fn scan<'a>(c: &Call<'a>) -> Result<Vec<Term<'a>>> {
    if c.opset < 9 {
        return Err(unsupported!("its form before opset 9"));
    }
    let (mut states, scanned) = (c.all_inputs()?, c.required("num_scan_inputs", Call::int)? as usize);
    ensure!((1..=states.len()).contains(&scanned), "it cannot scan {scanned} of {} inputs", states.len());
    let setting =
        |name, position: usize| c.ints(name).map(|list| list.and_then(|list| list.get(position).copied()).unwrap_or(0));
    let mut sequences = states.split_off(states.len() - scanned);
    for (position, sequence) in sequences.iter_mut().enumerate() {
        *sequence = sequence.move_axis(sequence.axis(setting("scan_input_axes", position)?)?, 0)?;
        if setting("scan_input_directions", position)? != 0 {
            *sequence = sequence.flip(0)?;
        }
    }
    let length = sequences[0].dim(0)?;
    ensure!(sequences.iter().all(|sequence| sequence.shape()[0].equals(&length)), "its sequences differ in length");
    let (steps, mut rows) = (unrolled_steps(&length)?, Vec::new());
    // With no steps, the body is still imported once, only for its outputs' types.
    for time in 0..steps.max(1) {
        let element =
            |x: &Term<'a>| if steps == 0 { x.reduce(Reduce::Max, &[0])?.squeeze(0) } else { x.element(0, time) };
        let inputs = states.iter().map(|&state| Ok(state)).chain(sequences.iter().map(element));
        let mut outputs = inline(c, "body", &inputs.collect::<Result<Vec<_>>>()?)?;
        ensure!(outputs.len() >= states.len(), "its body gives fewer than its {} states", states.len());
        rows.push(outputs.split_off(states.len()));
        if steps > 0 {
            states = outputs;
        }
    }
    for (position, &example) in rows[0].iter().enumerate() {
        let mut column: Vec<_> = rows[..steps].iter().map(|row| row[position]).collect();
        if setting("scan_output_directions", position)? != 0 {
            column.reverse();
        }
        states.push(stack(c, &column, example, axis_of(setting("scan_output_axes", position)?, example.rank() + 1)?)?);
    }
    Ok(states)
}
