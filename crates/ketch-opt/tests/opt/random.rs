//! Random graphs keep their results.

use std::collections::BTreeSet;

use ketch_cpu::reference::run;
use ketch_ir::{Graph, Result, Tensor};
use ketch_opt::{merge_siblings, optimize};
use ketch_testing::{Case, Family, Recipe, check_random_graphs, compare, seeds};

fn through_all_passes(case: &Case) -> Result<Vec<Tensor>> {
    run(&merge_siblings(&optimize(&case.graph)?)?, &case.inputs)
}

#[test]
fn optimize_keeps_results() {
    check_random_graphs(600, &Recipe::default(), |case| run(&optimize(&case.graph)?, &case.inputs));
}

#[test]
fn long_chains_of_views_keep_results() {
    let families = [Family::View, Family::View, Family::View, Family::Concat, Family::Gather, Family::Elementwise];
    check_random_graphs(600, &Recipe { steps: 16, largest: 1 << 10, ..Recipe::of(&families) }, through_all_passes);
}

#[test]
fn merging_siblings_keeps_results() {
    let mut merged = 0;
    check_random_graphs(300, &Recipe::of(&[Family::MatMul, Family::Conv, Family::Attention]), |case| {
        let optimized = optimize(&case.graph)?;
        let graph = merge_siblings(&optimized)?;
        merged += usize::from(graph.to_string() != optimized.to_string());
        run(&graph, &case.inputs)
    });
    assert!(merged > 0);
}

#[test]
fn text_keeps_graphs_of_every_primitive() {
    let mut primitives = BTreeSet::new();
    check_random_graphs(600, &Recipe { free_dimension: true, ..Recipe::default() }, |case| {
        let text = format!("{:#}", case.graph);
        let graph: Graph = text.parse()?;
        assert_eq!(format!("{graph:#}"), text);
        primitives
            .extend(graph.values().flat_map(|value| graph[value].op.to_string().split(' ').next().map(String::from)));
        run(&graph, &case.inputs)
    });
    let expected = "size iota cast select pad concat gather scatter reduce arg_reduce scan arg_sort softmax normalize \
        matmul conv conv_transpose pool attention";
    assert_eq!(expected.split(' ').find(|name| !primitives.contains(*name)), None);
}

/// A graph optimized for one size must be right for every other size that meets its guards.
#[test]
fn results_hold_for_every_size_that_meets_the_guards() {
    let mut compared = 0;
    for seed in seeds(400) {
        let case = Case::random(seed, &Recipe { free_dimension: true, largest: 1 << 11, ..Recipe::default() });
        // Parsing drops the guards of the steps that the generator tried and undid.
        let before: Graph = format!("{:#}", case.graph).parse().unwrap();
        let after = merge_siblings(&optimize(&before).unwrap()).unwrap();
        case.check(|case| run(&after, &case.inputs));
        let Some(&(_, n)) = before.scope().symbols().first() else { continue };
        for other in [n - 1, n + 1, 2 * n + 3] {
            if !after.scope().guards().iter().all(|guard| guard.holds(&|_| Some(other))) {
                continue;
            }
            let [before, after] = [&before, &after].map(|graph| {
                let text = format!("{graph:#}").replacen(&format!("n = {n}"), &format!("n = {other}"), 1);
                text.parse::<Graph>().unwrap_or_else(|error| panic!("seed {seed}, n = {other}: {error}\n{graph}"))
            });
            let resized = |((_, value), old): (&(String, _), &Tensor)| {
                let mut tensor = Tensor::zeros(old.dtype(), &before.shape(*value).hints()).unwrap();
                tensor.bytes_mut().iter_mut().zip(old.bytes().iter().cycle()).for_each(|(new, old)| *new = *old);
                tensor
            };
            let inputs: Vec<_> = before.inputs().iter().zip(&case.inputs).map(resized).collect();
            // At another size an index may be out of range, or a mask may hide a whole row.
            let Ok(expected) = run(&before, &inputs) else { continue };
            if expected.iter().any(|tensor| tensor.to_f64().unwrap().iter().any(|value| value.is_nan())) {
                continue;
            }
            for (actual, expected) in run(&after, &inputs).unwrap().iter().zip(&expected) {
                compare(actual, expected, case.tolerance)
                    .unwrap_or_else(|fault| panic!("seed {seed}, n = {other}: {fault}\n{before}\n{after}"));
                compared += 1;
            }
        }
    }
    assert!(compared > 0);
}
