//! The CPU target against the reference.

use ketch_cpu::Program;
use ketch_ir::{Result, Tensor};
use ketch_testing::{Case, Family, Recipe, check_random_graphs, recurrent_layers};

/// Runs twice, since the second run finds what the first left in memory.
fn on_cpu(case: &Case) -> Result<Vec<Tensor>> {
    let mut instance = Program::compile(&case.graph)?.instance()?;
    let first = instance.run(&case.inputs)?;
    assert_eq!(instance.run(&case.inputs)?, first);
    Ok(first)
}

#[test]
fn random_graphs() {
    check_random_graphs(800, &Recipe::default(), on_cpu);
}

#[test]
fn random_graphs_with_a_free_dimension() {
    check_random_graphs(200, &Recipe { free_dimension: true, ..Recipe::default() }, on_cpu);
}

#[test]
fn layers_that_span_many_tiles() {
    use Family::*;
    let families =
        [View, Elementwise, Concat, Reduce, Softmax, Normalize, Pool, MatMul, Conv, ConvTranspose, Attention];
    check_random_graphs(150, &Recipe { steps: 4, largest: 1 << 17, ..Recipe::of(&families) }, on_cpu);
}

#[test]
fn every_recurrent_cell() {
    recurrent_layers().for_each(|case| case.check(on_cpu));
    let mut case = recurrent_layers().next().unwrap();
    case.inputs[2] = Tensor::new(&[1], &[-1i64]).unwrap();
    assert!(on_cpu(&case).unwrap_err().to_string().contains("length is out of range: 10 of 9 steps"));
}

#[test]
fn long_sums() {
    Case::from_text(
        r#"%x = input "x" : f32[2,1100,70]
           %w = input "w" : f32[1100,1030]
           %t = transpose %x order=[0,2,1] : f32[2,70,1100]
           %p = matmul %t, %w : f32[2,70,1030]
           %a = abs %p : f32[2,70,1030]
           %m = reduce %a kind=mean axes=[0,1,2] : f32[1,1,1]
           %c = reduce %a kind=sum axes=[0,1] : f32[1,1,1030]
           output "p" = %p
           output "m" = %m
           output "c" = %c"#,
    )
    .check(on_cpu);
}

#[test]
fn a_log_probability_near_zero_keeps_its_digits() {
    let case = Case::from_text(
        r#"%x = constant [0, -20] : f32[2]
           %y = softmax %x axis=0 log=true : f32[2]
           output "y" = %y"#,
    );
    let log = on_cpu(&case).unwrap()[0].to_f64().unwrap()[0];
    assert!((log / -(-20f64).exp() - 1.0).abs() < 1e-6, "{log}");
}

#[test]
fn threads_share_a_program() {
    let case = Case::random(3, &Recipe::of(&[Family::Conv]));
    let program = Program::compile(&case.graph).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| case.check(|case| program.instance()?.run(&case.inputs)));
        }
    });
}

#[test]
fn a_failed_run_names_its_cause_and_the_next_one_works() {
    let text = r#"%i = input "i" : i64[1]
                  %table = constant [1.0, 4.0] : f32[2]
                  %g = gather %table, %i sources=[index0] : f32[1] from "Gather \"lookup\""
                  %y = sqrt %g : f32[1]
                  output "y" = %y"#;
    let mut instance = Program::compile(&text.parse().unwrap()).unwrap().instance().unwrap();
    let index = |index: i64| vec![Tensor::new(&[1], &[index]).unwrap()];
    for (inputs, message) in [
        (index(2), "Gather \"lookup\": index 2 is out of range for axis 0 of size 2"),
        (vec![Tensor::scalar(0i64)], "input \"i\" is i64[], not i64[1]"),
        (vec![], "the graph takes 1 inputs, not 0"),
    ] {
        assert_eq!(instance.run(&inputs).unwrap_err().to_string(), message);
    }
    assert_eq!(instance.run(&index(-1)).unwrap(), [Tensor::new(&[1], &[2f32]).unwrap()]);
}
