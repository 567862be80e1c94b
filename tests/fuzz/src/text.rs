//! The graph's text form. What parses must be valid, read back from its own print, and run or be refused.

use ketch_cpu::reference;
use ketch_ir::{Graph, Tensor, verify};
use ketch_testing::{Case, Recipe};

/// A larger value would only make each try slower.
const MOST_BYTES: usize = 1 << 12;
const LONGEST_SEED: usize = 3000;

pub fn seeds() -> Vec<Vec<u8>> {
    let free =
        "dim n = 3\n%x = input \"x\" : f32[n,2*n+1]\n%y = reshape %x : f32[2*n*n+n]\noutput \"y\" = %y".to_owned();
    let random =
        (0..60).map(|seed| format!("{:#}", Case::random(seed, &Recipe { steps: 3, ..Recipe::default() }).graph));
    random.filter(|text| text.len() <= LONGEST_SEED).chain([free]).map(String::into_bytes).collect()
}

pub fn try_out(bytes: &[u8]) -> bool {
    let Some(graph) = str::from_utf8(bytes).ok().and_then(|text| text.parse::<Graph>().ok()) else { return false };
    verify(&graph).expect("what parses is valid");
    let printed = format!("{graph:#}");
    printed.parse::<Graph>().unwrap_or_else(|error| panic!("{error}, in its own print:\n{printed}"));
    let is_small = |size: &usize| *size <= MOST_BYTES;
    if graph.values().all(|value| is_small(&graph[value].ty.bytes()) && graph.shape(value).hints().iter().all(is_small))
    {
        let zeros = |(_, input): &(String, _)| Tensor::zeros(graph.dtype(*input), &graph.shape(*input).hints());
        let inputs: Vec<_> = graph.inputs().iter().flat_map(zeros).collect();
        _ = reference::run(&graph, &inputs);
        _ = ketch_opt::optimize(&graph);
    }
    true
}
