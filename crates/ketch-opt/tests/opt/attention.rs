//! The forms of attention that become one primitive, and the near misses that do not.

use ketch_cpu::reference::run;
use ketch_opt::optimize;
use ketch_testing::{Case, compare};

use crate::assert_becomes;

/// Attention over `[1,2,3,3]`, with `scores` going from `%q` and `%t` to `%s`, and `weights` from `%p` to `%w`.
fn attention(scores: &str, weights: &str) -> String {
    let typed = |line: &str| if line.contains(':') { format!("{line}\n") } else { format!("{line} : f32[1,2,3,3]\n") };
    let typed = |lines: &str| lines.split(';').map(typed).collect::<String>();
    format!(
        r#"{}
        %m = input "m" : bool[1,2,3,3]
        %other = input "other" : bool[1,2,3,3]
        %heads1 = constant [3, -40] : f32[1,2,1,1]
        %apart1 = constant [1e-3, 40] : f32[1,2,1,1]
        %keys1 = constant [1, 2, 3] : f32[1,1,1,3]
        %lowest1 = constant [-inf] : f32[1,1,1,1]
        %half1 = constant [0.5] : f32[1,1,1,1]
        %zero1 = constant [0] : f32[1,1,1,1]
        %low1 = constant [-1e9] : f32[1,1,1,1]
        {}{}{}
        %number = equal %p, %p : bool[1,2,3,3]
        %nan = not %number : bool[1,2,3,3]
        {}{}
        output "y" = %y"#,
        typed(r#"%q = input "q"; %k = input "k"; %v = input "v"; %b = input "b""#),
        ["half", "zero", "low", "lowest", "heads", "apart", "keys"]
            .map(|name| typed(&format!("%{name} = broadcast %{name}1")))
            .concat(),
        typed(&format!("%t = transpose %k order=[0,1,3,2]; {scores}")),
        typed("%p = softmax %s axis=3 log=false"),
        typed(weights),
        typed("%y = matmul %w, %v"),
    )
}

#[test]
fn attention_is_found_in_each_form() {
    for (scores, after) in [
        ("%s = matmul %q, %t", "attention(q, k, v)"),
        ("%0 = mul %q, %half; %s = matmul %0, %t", "attention(mul(q, c), k, v)"),
        (
            "%2 = neg %q; %3 = neg %t; %0 = mul %2, %half; %1 = mul %half, %3; %s = matmul %0, %1",
            "attention(neg(q), transpose(neg(transpose(k))), v)",
        ),
        ("%0 = matmul %q, %t; %1 = div %0, %half; %s = add %b, %1", "attention(q, k, v, b)"),
        ("%0 = matmul %q, %t; %1 = add %0, %b; %s = mul %1, %half", "attention(q, k, v, mul(b, c))"),
        ("%0 = matmul %q, %t; %s = select %m, %low, %0", "attention(q, k, v, select(m, c, c), not(m))"),
        ("%0 = matmul %q, %t; %s = sub %0, %b", "attention(q, k, v, neg(b))"),
        ("%0 = matmul %q, %t; %1 = add %0, %b; %s = sub %1, %q", "attention(q, k, v, sub(b, q))"),
        ("%0 = matmul %q, %t; %1 = add %0, %b; %s = mul %1, %heads", "attention(mul(q, c), k, v, mul(b, c))"),
        (
            "%0 = matmul %q, %t; %1 = reduce %0 kind=max axes=[3] : f32[1,2,3,1]; %2 = broadcast %1; %s = sub %0, %2",
            "attention(q, k, v)",
        ),
    ] {
        for (weights, guard) in [("%w = reshape %p", "guard=none"), ("%w = select %nan, %zero, %p", "guard=nan")] {
            assert!(assert_becomes(optimize, &attention(scores, weights), &[after]).to_string().contains(guard));
        }
    }
}

#[test]
fn a_soft_cap_and_a_floor_become_attributes() {
    for (scores, attributes) in [
        ("%1 = mul %0, %half; %2 = tanh %1; %3 = div %2, %half; %s = add %3, %b", "scale=0.5 cap=2.0 guard"),
        ("%1 = tanh %0; %2 = add %1, %b; %s = max %2, %half", "scale=1.0 cap=1.0 floor=0.5 guard"),
        ("%1 = add %0, %b; %s = max %low, %1", "scale=1.0 floor=-1000000000.0 guard"),
    ] {
        let before = attention(&format!("%0 = matmul %q, %t; {scores}"), "%w = reshape %p");
        let graph = assert_becomes(optimize, &before, &["attention(q, k, v, b)"]);
        assert!(graph.to_string().contains(attributes), "{graph}");
    }
}

#[test]
fn weights_are_zeroed_by_the_mask_of_their_scores() {
    for (fill, bias) in
        [("%half", "select(m, c, c)"), ("%lowest", "select(broadcast(reduce(not(m))), select(m, c, c), c)")]
    {
        let before = attention(&format!("%0 = matmul %q, %t; %s = select %m, {fill}, %0"), "%w = select %m, %zero, %p");
        let graph = assert_becomes(optimize, &before, &[&format!("attention(q, k, v, {bias}, not(m))")]);
        assert!(graph.to_string().contains("guard=kept"), "{graph}");

        // The first query sees nothing.
        let mut case = Case::from_text(&before);
        case.inputs[4].bytes_mut()[..3].fill(1);
        let [before, after] = [&case.graph, &graph].map(|graph| run(graph, &case.inputs).unwrap().remove(0));
        assert_eq!(after.elements::<f32>().unwrap()[..3], [0.0; 3]);
        compare(&after, &before, case.tolerance).unwrap();
    }
}

#[test]
fn what_attention_cannot_say_stays() {
    for (scores, weights) in [
        ("%1 = add %0, %b; %s = tanh %1", "%w = reshape %p"),
        ("%1 = max %0, %half; %s = add %1, %b", "%w = reshape %p"),
        ("%1 = tanh %0; %s = mul %1, %heads", "%w = reshape %p"),
        ("%s = mul %0, %keys", "%w = reshape %p"),
        ("%s = mul %0, %apart", "%w = reshape %p"),
        ("%s = sub %b, %0", "%w = reshape %p"),
        ("%1 = reduce %0 kind=max axes=[2] : f32[1,2,1,3]; %2 = broadcast %1; %s = sub %0, %2", "%w = reshape %p"),
        ("%s = select %m, %low, %0", "%w = select %other, %zero, %p"),
        ("%s = select %m, %low, %0", "%w = select %m, %p, %zero"),
        ("%s = select %m, %low, %0", "%w = select %m, %half, %p"),
        ("%1 = select %other, %low, %0; %s = select %m, %low, %1", "%w = select %m, %zero, %p"),
        ("%1 = select %m, %low, %0; %s = add %1, %b", "%w = select %m, %zero, %p"),
    ] {
        let case = Case::from_text(&attention(&format!("%0 = matmul %q, %t; {scores}"), weights));
        let graph = optimize(&case.graph).unwrap();
        assert!(!graph.to_string().contains("attention"), "{graph}");
    }
}

#[test]
fn one_matrix_may_serve_every_head() {
    let before = r#"%q = input "q" : f32[1,4,3,2]
        %k = input "k" : f32[1,1,2,5]
        %v = input "v" : f32[1,1,5,6]
        %keys = broadcast %k : f32[1,4,2,5]
        %values = broadcast %v : f32[1,4,5,6]
        %s = matmul %q, %keys : f32[1,4,3,5]
        %p = softmax %s axis=3 log=false : f32[1,4,3,5]
        %y = matmul %p, %values : f32[1,4,3,6]
        output "y" = %y"#;
    assert_becomes(optimize, before, &["attention(q, reshape(transpose(reshape(k))), v)"]);
}

#[test]
fn attention_whose_weights_are_an_output_stays() {
    let before = attention("%s = matmul %q, %t", "%w = reshape %p") + "\n output \"p\" = %p";
    let weights = "softmax(matmul(q, transpose(k)))";
    assert_becomes(optimize, &before, &[&format!("matmul({weights}, v)"), weights]);
}

#[test]
fn repeated_heads_are_read_once() {
    let before = r#"%q = input "q" : f32[1,6,3,4]
        %k = input "k" : f32[1,2,5,4]
        %0 = reshape %k : f32[1,2,1,5,4]
        %1 = broadcast %0 : f32[1,2,3,5,4]
        %2 = reshape %1 : f32[1,6,5,4]
        %y = attention %q, %2, %2 scale=0.5 guard=masked : f32[1,6,3,4]
        output "y" = %y"#;
    assert_becomes(optimize, before, &["attention(q, k, k)"]);
}
