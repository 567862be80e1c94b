//! Quantisation stays a primitive through the passes, and its expansion gives the reference's very bits.

use ketch_cpu::reference::run;
use ketch_ir::{DType, Graph, Op, Tensor, TensorType};
use ketch_opt::{Abilities, expand, merge_siblings, optimize};
use ketch_testing::{Case, compare, random_tensor, tolerance};

use crate::{GPU, expression};

/// Shapes of the parameters of a `[4,6]`, with their blocks. The last block of five is short.
const LAYOUTS: [(&str, &str); 6] = [
    ("[1,1]", ""),
    ("[4,1]", ""),
    ("[1,6]", ""),
    ("[2,6]", "blocks=(axis=0 size=2)"),
    ("[4,2]", "blocks=(axis=1 size=3)"),
    ("[4,2]", "blocks=(axis=1 size=5)"),
];

/// Codes take all their values. Floats come from `numbers`, or are scales if they are weights.
fn case(text: &str, numbers: &[f64]) -> Case {
    let (mut state, mut numbers) = (text.len() as u32, numbers.iter().cycle());
    let mut scales = [0.5, 0.3, 2.0, 0.011, 1.0].iter().cycle();
    Case::with_inputs(text, |is_weight, TensorType { dtype, shape }| {
        let mut bytes = Vec::new();
        while bytes.len() < shape.count().hint() as usize * dtype.bytes() {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            if dtype.is_float() {
                let number = if is_weight { scales.next() } else { numbers.next() };
                bytes.extend(Tensor::scalar_of(*dtype, *number.unwrap()).bytes());
            } else {
                bytes.push((state >> 24) as u8);
            }
        }
        Tensor::from_bytes(*dtype, &shape.hints(), &bytes).unwrap()
    })
}

/// Gives the optimized graph. Only NaN may differ in its bits.
#[track_caller]
fn assert_expands_exactly(case: &Case) -> Graph {
    let bits = |tensor: &Tensor| -> Vec<_> {
        tensor.to_f64().unwrap().into_iter().map(|x| (!x.is_nan()).then_some(x.to_bits())).collect()
    };
    let optimized = optimize(&case.graph).unwrap();
    for abilities in [Abilities::CPU, GPU] {
        let graph = expand(&optimized, abilities).unwrap();
        assert!(!graph.to_string().contains("quantize") && !graph.to_string().contains("unpack"), "{graph}");
        let actual = &run(&graph, &case.inputs).unwrap()[0];
        assert!(bits(actual) == bits(&case.expected[0]), "{actual:?} is not {:?}:\n{}", case.expected, case.graph);
    }
    optimized
}

fn output(graph: &Graph) -> String {
    expression(graph, graph.outputs()[0].1)
}

#[test]
fn quantising_expands_exactly() {
    let numbers = [0.25, 0.75, -1.25, -0.0, 0.0, 1e-3, 0.45, -3.3, 7.0, 63.75, 232.0, 233.0, -500.0, 6e4];
    let numbers = [&numbers[..], &[f64::INFINITY, f64::NEG_INFINITY, f64::NAN]].concat();
    for codes in ["i8", "u8", "i16", "u16", "i4", "u4", "i2", "f8e4m3fn", "f8e4m3fnuz", "f8e5m2", "f4e2m1"] {
        for (real, saturates) in [("f32", true), ("f32", false), ("f16", true), ("bf16", false), ("f64", true)] {
            for (shape, blocks) in LAYOUTS {
                // A narrow float's zero point is zero.
                let zero = if codes.starts_with('f') {
                    format!("constant [0] : {codes}[1,1]")
                } else {
                    format!("input \"z\" : {codes}{shape}")
                };
                let text = format!(
                    "%x = input \"x\" : {real}[4,6]\n%z = {zero}\n%s = input \"ws\" : {real}{shape}
                     %y = quantize %x, %z, %s {blocks} saturates={saturates} : {codes}[4,6]\noutput \"y\" = %y"
                );
                assert!(output(&assert_expands_exactly(&case(&text, &numbers))).starts_with("quantize(x,"));
            }
        }
    }
}

#[test]
fn dequantising_expands_exactly() {
    for codes in ["i8", "u8", "u16", "i32", "i4", "u4", "u2", "f8e4m3fn", "f8e5m2", "f4e2m1"] {
        for (shape, blocks) in LAYOUTS {
            let text = format!(
                "%x = input \"x\" : {codes}[4,6]\n%z = input \"wz\" : {codes}{shape}\n%s = input \"ws\" : f32{shape}
                 %y = dequantize %x, %z, %s {blocks} : f32[4,6]\noutput \"y\" = %y"
            );
            assert_eq!(output(&assert_expands_exactly(&case(&text, &[]))), "dequantize(x, c, c)");
        }
    }
}

#[test]
fn unpacking_expands_exactly() {
    for (bits, codes) in [(1, "u8"), (2, "u8"), (2, "i8"), (4, "u8"), (4, "i8")] {
        let length = 64 / bits;
        let readers = [
            format!("transpose %c order=[1,0] : {codes}[32,{length}]"),
            format!("cast %c : f32[{length},32]"),
            format!("dequantize %c, %z, %s blocks=(axis=0 size={}) : f32[{length},32]", length / 2),
            format!("dequantize %c, %z, %s blocks=(axis=0 size={}) : f32[{length},32]", length / 2 + 1),
        ];
        for reader in readers {
            let text = format!(
                "%x = input \"x\" : u8[8,32]\n%z = input \"wz\" : u8[2,32]\n%s = input \"ws\" : f32[2,1]
                 %c = unpack %x axis=0 bits={bits} : {codes}[{length},32]\n%y = {reader}\noutput \"y\" = %y"
            );
            assert_expands_exactly(&case(&text, &[]));
        }
    }
}

#[test]
fn unpacking_a_single_byte_needs_no_reshape() {
    let case = case("%x = input \"x\" : u8[9,1]\n%y = unpack %x axis=1 bits=4 : u8[9,2]\noutput \"y\" = %y", &[]);
    let expanded = expand(&assert_expands_exactly(&case), GPU).unwrap();
    assert_eq!(output(&expanded), "and(shift_right(broadcast(x), c), c)");
}

#[test]
fn weights_of_few_bits_share_bytes() {
    let gathered = "%i = constant [5, 0, 100] : i64[3,1]\n%j = input \"j\" : bool[3,1]\n%k = cast %j : i64[3,1]
        %l = add %i, %k : i64[3,1]\n%c = gather %w, %l sources=[index0,axis1] : CODES[3,131]";
    for (codes, bits) in [("i4", 4), ("u4", 4), ("f4e2m1", 4), ("i2", 2)] {
        for (made, shape, scales, blocks) in [
            ("%c = reshape %w : CODES[129,131]", "[129,131]", "[5,131]", "blocks=(axis=0 size=32)"),
            ("%c = reshape %w : CODES[129,131]", "[129,131]", "[129,1]", ""),
            (gathered, "[3,131]", "[3,5]", "blocks=(axis=1 size=32)"),
        ] {
            let text = format!(
                "%w = input \"w\" : CODES[129,131]\n%z = input \"wz\" : CODES[1,1]\n%s = input \"ws\" : f32{scales}
                 {made}\n%y = dequantize %c, %z, %s {blocks} : f32{shape}\noutput \"y\" = %y"
            );
            let graph = assert_expands_exactly(&case(&text.replace("CODES", codes), &[]));
            let largest = graph.values().filter_map(|value| graph.as_constant(value)).max_by_key(|tensor| tensor.len());
            assert!(
                largest.is_some_and(|bytes| bytes.dtype() == DType::Packed && bytes.len() <= 132 * 132 * bits / 8),
                "{graph}"
            );
        }
    }
}

/// `%name` is the product of `%x` and some dequantised weights.
fn product(name: &str, codes: &str, scales: &str) -> String {
    format!(
        "%{name}0 = input \"w\" : {codes}[96,96]\n%{name}1 = input \"wz\" : {codes}{scales}
         %{name}2 = input \"ws\" : f32{scales}\n%{name}3 = dequantize %{name}0, %{name}1, %{name}2 : f32[96,96]
         %{name} = matmul %x, %{name}3 : f32[5,96]\n"
    )
}

const ACTIVATIONS: &str = "%b = input \"b\" : u8[5,96]\n%z = constant [120] : u8[1,1]\n%s = constant [0.125] : f32[1,1]
    %x = dequantize %b, %z, %s : f32[5,96]\n";

#[test]
fn a_product_of_codes_is_summed_as_integers() {
    for (codes, scales, after) in [
        ("i8", "[1,96]", "dequantize(matmul(dequantize(b, c), c), c, c)"),
        ("i4", "[1,96]", "dequantize(matmul(dequantize(b, c), dequantize(unpack(c), c)), c, c)"),
        // A scale that varies along the sum cannot leave it.
        ("i8", "[96,1]", "matmul(dequantize(b, c, c), c)"),
    ] {
        let case = case(&format!("{ACTIVATIONS}{}output \"y\" = %y", product("y", codes, scales)), &[]);
        let graph = optimize(&case.graph).unwrap();
        assert_eq!(output(&graph), after);
        for abilities in [Abilities::CPU, GPU] {
            let expanded = expand(&graph, abilities).unwrap();
            assert_eq!(output(&expanded).contains("dequantize"), abilities.moves_zero_points && scales == "[1,96]");
            compare(&run(&expanded, &case.inputs).unwrap()[0], &case.expected[0], 1e-4).unwrap();
        }
    }
}

#[test]
fn codes_are_multiplied_in_any_type_of_model() {
    for (codes, real, after) in [
        ("f8e4m3fn", "f32", "mul(matmul(b, c), c)"),
        ("f8e5m2", "f16", "cast(mul(matmul(b, c), c))"),
        ("i8", "f16", "cast(dequantize(matmul(cast(b), c), c, c))"),
    ] {
        let text = format!(
            r#"%b = input "b" : {codes}[5,96]
            %w = input "w" : {codes}[96,96]
            %z = constant [0] : {codes}[1,1]
            %s = constant [0.125] : f32[1,1]
            %t = input "wt" : f32[1,96]
            %xf32 = dequantize %b, %z, %s : f32[5,96]
            %mf32 = dequantize %w, %z, %t : f32[96,96]
            %xf16 = cast %xf32 : f16[5,96]
            %mf16 = cast %mf32 : f16[96,96]
            %y = matmul %x{real}, %m{real} : {real}[5,96]
            output "y" = %y"#
        );
        let mut seeds = 0..;
        let case = Case::with_inputs(&text, |_, ty| random_tensor(seeds.next().unwrap(), ty.dtype, &ty.shape.hints()));
        let case = Case { tolerance: tolerance(DType::named(real).unwrap()), ..case };
        let graph = optimize(&case.graph).unwrap();
        assert_eq!(output(&graph), after);
        for abilities in [Abilities::CPU, Abilities { multiplies: &[DType::F8E4M3Fn], ..GPU }] {
            let expanded = expand(&graph, abilities).unwrap();
            let product = expanded.values().find(|&value| expanded[value].op == Op::MatMul).unwrap();
            let factors = expanded.dtype(expanded[product].inputs[1]);
            assert_eq!(factors.is_fp8(), abilities.multiplies.iter().any(|dtype| dtype.name() == codes));
            case.check(|case| run(&expanded, &case.inputs));
        }
    }
}

#[test]
fn quantised_siblings_merge_with_their_requantising() {
    let layer = |name: &str, scale: f32| {
        product(name, "i8", "[1,96]")
            + &format!(
                "%{name}s = constant [{scale}] : f32[1,1]\n%{name}q = quantize %{name}, %z, %{name}s saturates=true : u8[5,96]
                 output \"{name}\" = %{name}q\n"
            )
    };
    let case = case(&[ACTIVATIONS, &layer("q", 64.0), &layer("k", 100.0)].concat(), &[]);
    let optimized = optimize(&case.graph).unwrap();
    let merged = merge_siblings(&optimized).unwrap();
    assert_eq!(
        merged.values().filter(|&value| matches!(merged[value].op, Op::MatMul | Op::Quantize { .. })).count(),
        2
    );
    assert_eq!(run(&merged, &case.inputs).unwrap(), run(&optimized, &case.inputs).unwrap());
}

#[test]
fn codes_stay_codes_through_what_only_chooses_among_them() {
    let pool = "pool %d kind=max size=[2] strides=[2] dilations=[1] before=[0] : f32[1,4,3]";
    for (moved, shape, scale, after) in [
        (pool, "[1,4,3]", "%s", "pool(x)"),
        ("transpose %d order=[0,2,1] : f32[1,6,4]", "[1,6,4]", "%s", "transpose(x)"),
        ("concat %d, %e axis=1 : f32[1,8,6]", "[1,8,6]", "%s", "concat(x, quantize(dequantize(y, c, c), c, c))"),
        (pool, "[1,4,3]", "%t", "pool(quantize(dequantize(x, c, c), c, c))"),
        // A negative scale turns the order round.
        (pool, "[1,4,3]", "%n", "quantize(pool(dequantize(x, c, c)), c, c)"),
    ] {
        let text = format!(
            r#"%x = input "x" : i8[1,4,6]
            %y = input "y" : i8[1,4,6]
            %z = constant [-7] : i8[1,1,1]
            %s = constant [0.3] : f32[1,1,1]
            %t = constant [0.11] : f32[1,1,1]
            %n = constant [-0.3] : f32[1,1,1]
            %d = dequantize %x, %z, %s : f32[1,4,6]
            %e = dequantize %y, %z, %t : f32[1,4,6]
            %m = {moved}
            %q = quantize %m, %z, {scale} saturates=true : i8{shape}
            output "q" = %q"#
        );
        assert_eq!(output(&assert_expands_exactly(&case(&text, &[]))), after);
    }
}
