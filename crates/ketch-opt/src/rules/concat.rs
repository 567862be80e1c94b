//! Concatenations, and slices of them.

use ketch_ir::{Dim, Graph, Node, Op, Value};

use crate::matching::require;
use crate::rewriter::{Rewriter, Rewritten};

/// concat(a, empty, b) = concat(a, b)
pub fn drop_empty(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(let Op::Concat(axis) = node.op);
    let parts: Vec<_> = node.inputs.iter().copied().filter(|&part| r.shape(part)[axis] != 0).collect();
    require!((1..node.inputs.len()).contains(&parts.len()));
    r.with_inputs(node, &parts).map(Some)
}

/// concat(concat(a, b), c) = concat(a, b, c), if nothing else needs the inner one.
pub fn flatten(r: &mut Rewriter, node: &Node) -> Rewritten {
    // Without a limit, a long chain would take quadratic time.
    const MOST_PARTS: usize = 64;
    require!(matches!(node.op, Op::Concat(_)));
    let opens = |part: Value| r[part].op == node.op && !r.is_shared(part) && r[part].inputs.len() < MOST_PARTS;
    require!(node.inputs.iter().any(|&part| opens(part)));
    let open = |&part: &Value| if opens(part) { r[part].inputs.clone() } else { vec![part] };
    let parts: Vec<_> = node.inputs.iter().flat_map(open).collect();
    r.with_inputs(node, &parts).map(Some)
}

/// concat(x[a..b], x[b..c]) = x[a..c]
pub fn join_slices(r: &mut Rewriter, node: &Node) -> Rewritten {
    require!(let Op::Concat(axis) = node.op);
    let runs: Vec<_> = node.inputs.chunk_by(|&a, &b| continues(r, a, b, axis)).collect();
    require!(runs.len() < node.inputs.len());
    let mut parts = Vec::new();
    for run in runs {
        let length: Dim = run.iter().map(|&part| &r.shape(part)[axis]).sum();
        let first = r[run[0]].clone();
        parts.push(match run {
            [only] => *only,
            _ => r.shaped(first.op, &first.inputs, first.ty.shape.with(axis, length))?,
        });
    }
    r.with_inputs(node, &parts).map(Some)
}

/// Whether `b` is the slice of some value that comes right after the slice `a` along `axis`.
fn continues(graph: &Graph, a: Value, b: Value, axis: usize) -> bool {
    let Op::Slice { starts, steps } = &graph[a].op else { return false };
    let mut starts = starts.clone();
    starts[axis] = &starts[axis] + &graph.shape(a)[axis] * steps[axis];
    graph[a].inputs == graph[b].inputs && graph[b].op == Op::Slice { starts, steps: steps.clone() }
}

/// A slice of a concatenation that lies within one part = a slice of that part.
pub fn slice_of_part(r: &mut Rewriter, node: &Node) -> Rewritten {
    // Without a limit, many slices of a wide concatenation would take quadratic time.
    const MOST_PARTS: usize = 256;
    require!(let Op::Slice { starts, steps } = &node.op);
    require!(let Node { op: Op::Concat(axis), inputs: parts, .. } = &r[node.inputs[0]]);
    let (mut starts, axis) = (starts.clone(), *axis);
    let span = (&node.ty.shape[axis] - 1) * steps[axis];
    for &part in parts.iter().take(MOST_PARTS) {
        let (first, last, end) = (&starts[axis], &starts[axis] + &span, &r.shape(part)[axis] - 1);
        let (low, high) = if steps[axis] > 0 { (first, &last) } else { (&last, first) };
        if Dim::fixed(0).is_surely_at_most(low) && high.is_surely_at_most(&end) {
            return r.slice(part, starts, steps.clone(), node.ty.shape.clone()).map(Some);
        }
        starts[axis] = first - end - 1;
    }
    Ok(None)
}
