//! The rules that find and merge layers.

use ketch_ir::{Graph, Op, Result};
use ketch_opt::{merge_siblings, optimize};

use crate::{assert_becomes, trained};

#[test]
fn only_zero_padding_joins_a_convolution() {
    for (padding, after) in [
        ("%x, %zero before=[0,0,1] mode=constant", "conv(x, w)"),
        ("%x, %one before=[0,0,1] mode=constant", "conv(pad(x, c), w)"),
        ("%x before=[0,0,1] mode=reflect", "conv(pad(x), w)"),
    ] {
        let before = format!(
            r#"%x = input "x" : f32[1,2,5]
            %w = input "w" : f32[3,2,3]
            %zero = constant [0] : f32[]
            %one = constant [1] : f32[]
            %p = pad {padding} : f32[1,2,8]
            %y = conv %p, %w size=[3] strides=[1] dilations=[1] before=[0] groups=1 : f32[1,3,6]
            output "y" = %y"#
        );
        assert_becomes(optimize, &before, &[after]);
    }
}

#[test]
fn taps_that_only_meet_padding_are_dropped() {
    // The size, stride, dilation, padding and results, and the taps that stay.
    for (size, stride, dilation, before, results, kept) in
        [(4, 1, 4, 8, 4, 1), (5, 1, 4, 8, 5, 3), (9, 1, 4, 8, 9, 5), (2, 2, 1, 2, 1, 2), (3, 2, 3, 7, 3, 3)]
    {
        let before = format!(
            r#"%x = input "x" : f32[1,2,{size}]
            %w = {} : f32[3,2,5]
            %y = conv %x, %w size=[5] strides=[{stride}] dilations=[{dilation}] before=[{before}] groups=1 : f32[1,3,{results}]
            output "y" = %y"#,
            trained(30)
        );
        let graph = assert_becomes(optimize, &before, &["conv(x, c)"]);
        assert!(graph.to_string().contains(&format!("size=[{kept}]")), "{graph}");
    }
}

#[test]
fn a_batch_norm_folds_into_weights_and_one_bias() {
    for (product, weights) in [("conv", "f32[4,20,1]"), ("conv_transpose", "f32[40,2,1]")] {
        let before = format!(
            r#"%x = input "x" : f32[1,40,3]
            %w = {} : {weights}
            %c = constant [0.5, -2, 3, 1.5] : f32[1,4,1]
            %k = broadcast %c : f32[1,4,3]
            %0 = {product} %x, %w size=[1] strides=[1] dilations=[1] before=[0] groups=2 : f32[1,4,3] from "Conv"
            %1 = mul %0, %k : f32[1,4,3] from "BatchNormalization"
            %2 = sub %1, %k : f32[1,4,3]
            %square = mul %k, %k : f32[1,4,3]
            %3 = div %2, %square : f32[1,4,3]
            %4 = mul %k, %3 : f32[1,4,3]
            %5 = add %4, %k : f32[1,4,3]
            output "y" = %5"#,
            trained(80)
        );
        let graph = assert_becomes(optimize, &before, &[&format!("add({product}(x, c), c)")]);
        assert!(graph.to_string().contains(r#"groups=2 : f32[1,4,3] from "Conv""#), "{graph}");
    }
}

#[test]
fn norms_are_found() {
    for (deviation, center) in [("sub %x, %means", true), ("reshape %x", false)] {
        let before = format!(
            r#"dim n = 3
            %x = input "x" : f32[n,8]
            %epsilon = constant [1e-5] : f32[1,1]
            %epsilons = broadcast %epsilon : f32[n,1]
            %mean = reduce %x kind=mean axes=[1] : f32[n,1]
            %means = broadcast %mean : f32[n,8]
            %d = {deviation} : f32[n,8]
            %square = mul %d, %d : f32[n,8]
            %variance = reduce %square kind=mean axes=[1] : f32[n,1]
            %radicand = add %epsilons, %variance : f32[n,1]
            %root = sqrt %radicand : f32[n,1]
            %roots = broadcast %root : f32[n,8]
            %y = div %d, %roots : f32[n,8]
            output "y" = %y"#
        );
        let graph = assert_becomes(optimize, &before, &["normalize(x)"]);
        assert!(graph.to_string().contains(&format!("axes=[1] center={center} epsilon=1e-5")), "{graph}");
    }
}

fn merged(graph: &Graph) -> Result<Graph> {
    merge_siblings(&optimize(graph)?)
}

const SIBLINGS: &str = r#"%x = input "x" : f32[1,2]
    %u = constant [1, 2, 3, 4] : f32[2,2]
    %v = constant [5, 6, 7, 8] : f32[2,2]
    %bias = constant [-1, 1] : f32[1,2]
    %0 = matmul %x, %u : f32[1,2]
    %1 = add %0, %bias : f32[1,2]
    %2 = matmul %x, %v : f32[1,2]
    %a = tanh %1 : f32[1,2]
    %b = tanh %2 : f32[1,2]
    output "a" = %a
"#;

#[test]
fn siblings_share_a_product_a_bias_and_an_activation() {
    let slice = "slice(tanh(add(matmul(x, c), c)))";
    let graph = assert_becomes(merged, &format!("{SIBLINGS} output \"b\" = %b"), &[slice, slice]);
    assert_eq!(graph.values().filter(|&value| graph[value].op == Op::MatMul).count(), 1);
}

#[test]
fn a_sibling_that_is_scaled_merges_with_one_that_is_not() {
    let before = SIBLINGS.replace("%a = tanh %1", "%scaled = mul %1, %bias : f32[1,2]\n %a = tanh %scaled");
    let slice = "slice(tanh(mul(add(matmul(x, c), c), c)))";
    assert_becomes(merged, &format!("{before} output \"b\" = %b"), &[slice, slice]);
}

#[test]
fn many_siblings_make_several_products() {
    let sibling = |k| {
        format!(
            "%w{k} = constant [{k}, 2, 3, 4] : f32[2,2]\n%y{k} = matmul %x, %w{k} : f32[1,2]\noutput \"y{k}\" = %y{k}\n"
        )
    };
    let before = format!("%x = input \"x\" : f32[1,2]\n{}", (0..40).map(sibling).collect::<String>());
    let graph = assert_becomes(merged, &before, &["slice(matmul(x, c))"; 40]);
    assert_eq!(graph.values().filter(|&value| graph[value].op == Op::MatMul).count(), 3);
}

#[test]
fn siblings_stay_apart_before_a_residual_or_a_concatenation() {
    for (name, rest) in [("add", ": f32[1,2]"), ("concat", "axis=1 : f32[1,4]")] {
        let before = format!("{SIBLINGS} %y = {name} %b, %x {rest}\n output \"y\" = %y");
        assert_becomes(merged, &before, &["tanh(add(matmul(x, c), c))", &format!("{name}(tanh(matmul(x, c)), x)")]);
    }
}
