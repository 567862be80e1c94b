//! The exact rules.

use ketch_ir::{Binary, DType, Graph, Op, Shape, TensorType};
use ketch_opt::optimize;

use crate::assert_becomes;

#[test]
fn folds_shares_and_drops_but_keeps_inputs_and_origins() {
    let before = r#"%unused = input "unused" : i8[]
        %x = input "x" : f32[2]
        %a = constant [1, 2] : f32[2]
        %b = add %a, %a : f32[2] from "Add"
        %c = constant [2, 4] : f32[2]
        %p = mul %b, %x : f32[2] from "Mul"
        %q = mul %x, %c : f32[2]
        %dead = exp %q : f32[2]
        %y = sub %p, %q : f32[2] from "Sub"
        output "y" = %y"#;
    let after = r#"%0 = input "unused" : i8[]
%1 = input "x" : f32[2]
%2 = constant [2.0, 4.0] : f32[2] from "Add"
%3 = mul %1, %2 : f32[2] from "Mul"
%4 = sub %3, %3 : f32[2] from "Sub"
output "y" = %4
"#;
    assert_eq!(optimize(&before.parse().unwrap()).unwrap().to_string(), after);
}

#[test]
fn broadcasts_stay_small() {
    let before = r#"%a = constant [1, 4] : f32[2,1]
        %b = broadcast %a : f32[2,1000000000000]
        %t = transpose %b order=[1,0] : f32[1000000000000,2]
        %r = reshape %t : f32[1000000,1000000,2]
        %y = sqrt %r : f32[1000000,1000000,2]
        output "y" = %y"#;
    let after =
        "%0 = constant [1.0, 2.0] : f32[1,1,2]\n%1 = broadcast %0 : f32[1000000,1000000,2]\noutput \"y\" = %1\n";
    assert_eq!(optimize(&before.parse().unwrap()).unwrap().to_string(), after);
}

#[test]
fn a_large_result_of_small_constants_is_not_folded() {
    let before = r#"%y = iota : i64[1000000000000]
        output "y" = %y"#;
    assert!(optimize(&before.parse().unwrap()).unwrap().to_string().contains("iota"));
}

#[test]
fn folding_a_long_chain_takes_bounded_memory() {
    let mut graph = Graph::default();
    let mut x = graph.iota((1 << 20).into()).unwrap();
    for dtype in [DType::U64, DType::I64].repeat(150) {
        x = graph.push(Op::Bitcast, &[x], TensorType::new(dtype, Shape::of(&[1 << 20]))).unwrap();
    }
    graph.add_output("y", x);
    assert!(optimize(&graph).unwrap().len() > 50);
}

#[test]
fn a_mask_is_made_before_it_is_broadcast() {
    let before = r#"%m = input "m" : bool[1,4]
        %wide = broadcast %m : bool[3,4]
        %f = cast %wide : f32[3,4]
        %y = neg %f : f32[3,4]
        output "y" = %y"#;
    assert_becomes(optimize, before, &["broadcast(neg(cast(m)))"]);
}

#[test]
fn only_exact_identities_go() {
    let before = r#"%x = input "x" : f32[]
        %one = constant [1] : f32[]
        %zero = constant [0] : f32[]
        %a = mul %one, %x : f32[]
        %b = add %x, %zero : f32[]
        %c = mul %x, %zero : f32[]
        %half = cast %x : f16[]
        %d = cast %half : f32[]
        output "a" = %a
        output "b" = %b
        output "c" = %c
        output "d" = %d"#;
    assert_becomes(optimize, before, &["x", "add(x, c)", "mul(x, c)", "cast(cast(x))"]);
}

#[test]
fn slices_and_concatenations_cancel() {
    let before = r#"dim n = 3
        %x = input "x" : f32[n,4]
        %z = input "z" : f32[n,2]
        %front = slice %x starts=[0,0] steps=[1,1] : f32[n,1]
        %back = slice %x starts=[0,1] steps=[1,1] : f32[n,3]
        %none = slice %z starts=[0,0] steps=[1,1] : f32[n,0]
        %inner = concat %back, %z axis=1 : f32[n,5]
        %joined = concat %none, %front, %inner axis=1 : f32[n,6]
        %both = concat %z, %x axis=1 : f32[n,6]
        %part = slice %both starts=[0,2] steps=[1,1] : f32[n,4]
        output "joined" = %joined
        output "part" = %part"#;
    assert_becomes(optimize, before, &["concat(x, z)", "x"]);
}

#[test]
fn reshapes_around_a_function_cancel() {
    for (shape, after) in [("3,2,1", "neg(x)"), ("3,1,2", "reshape(neg(reshape(x)))")] {
        let before = format!(
            r#"%x = input "x" : f32[3,2,1]
            %squeezed = reshape %x : f32[3,2]
            %negated = neg %squeezed : f32[3,2]
            %y = reshape %negated : f32[{shape}]
            output "y" = %y"#
        );
        assert_becomes(optimize, &before, &[after]);
    }
}

#[test]
fn even_gathers_are_views() {
    let before = r#"%x = input "x" : f32[4]
        %all = iota : i64[4]
        %even = constant [-1, -3] : i64[2]
        %uneven = constant [0, 1, 3] : i64[3]
        %a = gather %x, %all sources=[index0] : f32[4]
        %b = gather %x, %even sources=[index0] : f32[2]
        %c = gather %x, %uneven sources=[index0] : f32[3]
        output "a" = %a
        output "b" = %b
        output "c" = %c"#;
    assert_becomes(optimize, before, &["x", "slice(x)", "gather(x, c)"]);
}

#[test]
fn scatters_into_slices_are_selections() {
    let selects = |updated: &str| format!("select(c, {updated}, neg(x))");
    for (rows, sources, combine, after) in [
        ("1, 2, 3", "index0,axis1", "replace", selects("pad(u, c)")),
        ("-3, -2, -1", "index0,axis1", "add", selects("add(neg(x), pad(u, c))")),
        ("0, 2, 4", "index0,axis1", "replace", selects("slice(reshape(pad(reshape(u), c)))")),
        ("2, 3, 4", "axis1,index0", "replace", selects("pad(transpose(u), c)")),
        ("0, 1, 3", "index0,axis1", "replace", "scatter(neg(x), u, c)".to_owned()),
        ("3, 2, 1", "index0,axis1", "replace", "scatter(neg(x), u, c)".to_owned()),
        ("2, 2, 2", "index0,axis1", "add", "scatter(neg(x), u, c)".to_owned()),
    ] {
        let before = format!(
            r#"%x = input "x" : f32[5,5]
            %u = input "u" : f32[3,5]
            %rows = constant [{rows}] : i64[3,1]
            %data = neg %x : f32[5,5]
            %y = scatter %data, %u, %rows sources=[{sources}] combine={combine} : f32[5,5]
            %in_place = scatter %x, %u, %rows sources=[{sources}] combine={combine} : f32[5,5]
            output "y" = %y
            output "in_place" = %in_place"#
        );
        assert_becomes(optimize, &before, &[&after, "scatter(x, u, c)"]);
    }
}

#[test]
fn a_constant_index_out_of_range_is_still_an_error_when_run() {
    let before = r#"%x = constant [1, 2] : f32[2]
        %i = constant [1, 2] : i64[2]
        %y = gather %x, %i sources=[index0] : f32[2]
        output "y" = %y"#;
    let error = ketch_cpu::reference::run(&optimize(&before.parse().unwrap()).unwrap(), &[]).unwrap_err();
    assert!(error.to_string().contains("index 2 is out of range"));
}

#[test]
fn long_chains_need_no_deep_stack() {
    let mut graph = Graph::default();
    let x = graph.add_input("x", TensorType::new(DType::F32, Shape::of(&[1]))).unwrap();
    let (mut sum, mut joined) = (x, x);
    for _ in 0..20_000 {
        sum = graph.binary(Binary::Add, sum, x).unwrap();
        joined = graph.concat(&[sum, joined], 0).unwrap();
    }
    let last = graph.slice(joined, 0, 20_000.into(), 1, 1.into()).unwrap();
    graph.add_output("last", last);
    graph.add_output("joined", joined);
    assert!(optimize(&graph).unwrap().len() < 22_000);
}
