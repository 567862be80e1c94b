//! Control flow that is decided while importing.

use super::Rule::{self, Many};
use crate::Result;
use crate::builder::Term;
use crate::call::Call;

pub(super) const RULES: &[(&str, Rule)] = &[("If", Many(branch))];

fn branch<'a>(c: &Call<'a>) -> Result<Vec<Term<'a>>> {
    let taken = if c.input(0)?.to_dim()?.equals(0) { "else_branch" } else { "then_branch" };
    let outputs = c.frame.inline(c.required(taken, Call::graph)?, &[])?;
    Ok(outputs.into_iter().map(|value| c.builder.term(value)).collect())
}
