//! Lets the concatenations of a dense block share one buffer. Each has the parts of the one before, and one more.

use std::collections::HashMap;

use ketch_ir::{Graph, Op, Value};
use ketch_opt::{Rewriter, Rewritten};

/// The concatenations so far that no later one has grown from, by their axis and parts.
#[derive(Default)]
pub struct GrowingConcats<'a>(HashMap<(usize, &'a [Value]), Value>);

impl<'a> GrowingConcats<'a> {
    /// A concatenation as an earlier one and its last part, if there is such a one.
    pub fn nested(&mut self, r: &mut Rewriter, old: &'a Graph, value: Value) -> Rewritten {
        let (&Op::Concat(axis), parts @ [first @ .., last]) = (&old[value].op, &old[value].inputs[..]) else {
            return Ok(None);
        };
        self.0.insert((axis, parts), value);
        let Some(earlier) = self.0.remove(&(axis, first)) else { return Ok(None) };
        let parts = r.copies_of(&[earlier, *last]);
        r.emit(Op::Concat(axis), &parts, old[value].ty.clone()).map(Some)
    }
}
