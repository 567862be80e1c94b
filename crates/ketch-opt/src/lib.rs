//! Internal to Ketch: graph rewrites that know no device.
//!
//! A pass copies a graph node by node, offering each node to its rules. A rule is one pattern, and what it builds
//! is offered to the rules in turn, so a rule sees operands that are already as simple as they get.

#![forbid(unsafe_code)]

mod exactness;
mod expand;
mod halves;
mod matching;
mod quantized;
mod rewriter;
mod rules;
mod siblings;
mod spectra;

use ketch_ir::{Error, Graph, Result, verify};

pub use exactness::Exactness;
pub use expand::Abilities;
pub use matching::{Matching, all as all_of};
use rewriter::Rule;
pub use rewriter::{Rewriter, Rewritten, without_dead_code};
use rules::{affine, attention, concat, masks, norms, simplifier};

/// The passes after the first, in order, each with the rules that it adds to the [`simplifier`]'s.
const PASSES: &[(&str, &[Rule])] = &[
    ("find norms and attention", &[norms::normalize, attention::attention, attention::shared_heads, masks::band]),
    ("fold scales", FOLD_SCALES),
];
const FOLD_SCALES: &[Rule] = &[affine::as_scale_or_shift, affine::scale, affine::shift, concat::flatten];

/// Simplifies a graph. Its inputs and outputs stay, and its results change only as `docs/rounding.md` allows.
///
/// Afterwards a constant operand of `Add`, `Mul`, `Max` or `Min` is the second, a `Broadcast` comes after the views
/// and elementwise work that can go before it, and constant weights of a product are a plain `Constant`.
pub fn optimize(graph: &Graph) -> Result<Graph> {
    let mut graph = checked("simplify", &without_dead_code(graph)?, simplify)?;
    for (name, rules) in PASSES {
        graph = checked(name, &graph, |graph| simplifier(graph).with_rules(rules).copy_all())?;
    }
    if graph.values().any(|value| matching::is_half(graph.dtype(value))) {
        graph = checked("round what decides", &graph, halves::round_what_decides)?;
    }
    Ok(graph)
}

/// Applies the exact rules, and the two rewrites that must see constants before those are folded.
fn simplify(old: &Graph) -> Result<Graph> {
    let mut constants = halves::WideConstants::default();
    simplifier(old).copy_with(|r, value| match quantized::product_of_codes(r, old, value)? {
        None => constants.replace(r, old, value),
        product => Ok(product),
    })
}

/// Joins the products that read one value into one wider product followed by slices. It takes an optimized graph.
pub fn merge_siblings(graph: &Graph) -> Result<Graph> {
    checked("merge siblings", graph, siblings::merge)
}

/// Spells out quantisation and attention's masks, as far as a target has no kernels for them. It takes an optimized
/// graph and gives one, whose parameters have been folded into the form that the arithmetic needs.
pub fn expand(graph: &Graph, abilities: Abilities) -> Result<Graph> {
    if !graph.values().any(|value| abilities.lacks(graph, value)) {
        return without_dead_code(graph);
    }
    let spelled = checked("expand", graph, |graph| expand::spell_out(graph, abilities))?;
    let simple = checked("simplify", &spelled, |graph| simplifier(graph).copy_all())?;
    checked("fold scales", &simple, |graph| simplifier(graph).with_rules(FOLD_SCALES).copy_all())
}

/// Runs a pass, drops what it left unused and verifies the rest, naming the pass if it is at fault.
fn checked(name: &str, before: &Graph, pass: impl FnOnce(&Graph) -> Result<Graph>) -> Result<Graph> {
    let run = || {
        let after = without_dead_code(&pass(before)?)?;
        verify(&after)?;
        for ((output, old), (_, new)) in before.outputs().iter().zip(after.outputs()) {
            let (old, new) = (&before[*old].ty, &after[*new].ty);
            if old.dtype != new.dtype || !old.shape.equals(&new.shape) {
                return Err(Error::Invalid(format!("output {output:?} was {old} and is now {new}")));
            }
        }
        tracing::debug!("{name}: {} nodes became {}", before.len(), after.len());
        Ok(after)
    };
    run().map_err(|error| match error {
        Error::Invalid(message) => Error::Invalid(format!("the pass \"{name}\" broke the graph: {message}")),
        Error::TooLarge(_) | Error::Custom(_) => error,
    })
}
