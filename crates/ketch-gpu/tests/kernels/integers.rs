//! Integer products, whose sums must be exact in every way that the tuner could choose.

use ketch_device::Device;
use ketch_gpu::plan::BufferKind;
use ketch_gpu::{Libraries, Precision, Settings, legalized, lower, lower_with_alternatives};
use ketch_ir::{DType, Graph, Op, Tensor};
use ketch_testing::Case;

use crate::{entries, optimized, run_plan, settings};

on_every_device!(
    sums_are_exact,
    a_library_gives_the_same_sums,
    a_quantized_network_stays_in_bytes,
    casts_saturate_at_64_bits_and_then_wrap,
    bytes_are_quantized_and_dequantized_exactly,
    a_function_of_a_byte_is_a_table,
    requantised_slices_are_joined_in_place,
    bytes_move_at_every_alignment,
    only_what_becomes_codes_is_approximated,
    a_constant_index_is_still_checked,
);

const PADDED: &str = "size=[3,3] strides=[1,1] dilations=[1,1] before=[1,1]";

/// A graph whose 8-bit inputs take their whole range. Those whose names start with `w` become weights.
fn case(text: &str) -> Case {
    let mut random = fastrand::Rng::with_seed(text.len() as u64);
    Case::with_inputs(text, |_, ty| {
        let bytes: Vec<_> = (0..ty.bytes()).map(|_| random.u8(..)).collect();
        Tensor::from_bytes(ty.dtype, &ty.shape.hints(), &bytes).unwrap()
    })
}

/// `%name` is the input `name` less a zero point of the shape `zero`, which is a weight if `zero` starts with `w`.
fn centered(name: &str, ty: &str, shape: &str, zero: &str) -> String {
    let (prefix, zero) = zero.split_at(zero.find('[').unwrap());
    format!(
        r#"%{name}0 = input "{name}" : {ty}{shape}
           %{name}1 = input "{prefix}zero of {name}" : {ty}{zero}
           %{name} = dequantize %{name}0, %{name}1 : i16{shape}
        "#
    )
}

pub fn integer_layers() -> Vec<Case> {
    let plain = |name: &str, ty: &str| format!("%{name} = input \"{name}\" : {ty}\n");
    let layers = [
        // Deep enough to be split, with sizes that fill no tile.
        [plain("x", "u8[70,1808]"), plain("w", "i8[1808,72]"), "matmul %x, %w : i32[70,72]".to_owned()],
        [
            centered("x", "i8", "[2,35,144]", "[2,35,1]"),
            centered("w", "u8", "[144,40]", "w[1,40]"),
            "matmul %x, %w : i32[2,35,40]".to_owned(),
        ],
        [
            centered("x", "u8", "[3,20,50]", "[1,1,1]"),
            centered("b", "u8", "[3,50,37]", "[1,1,37]"),
            "matmul %x, %b : i32[3,20,37]".to_owned(),
        ],
        // The padding is a zero point that is data.
        [
            centered("x", "u8", "[2,3,13,11]", "[1,1,1,1]"),
            centered("w", "i8", "[24,3,3,3]", "w[24,1,1,1]"),
            "conv %x, %w size=[3,3] strides=[2,1] dilations=[1,2] before=[1,0] groups=1 : i32[2,24,7,9]".to_owned(),
        ],
        [
            centered("x", "i8", "[1,32,9,7]", "w[1,1,1,1]"),
            centered("w", "u8", "[16,16,3,3]", "w[16,1,1,1]"),
            format!("conv %x, %w {PADDED} groups=2 : i32[1,16,9,7]"),
        ],
    ];
    layers.map(|[x, w, y]| case(&format!("{x}{w}%y = {y}\noutput \"y\" = %y"))).into()
}

/// Tries a few alternatives, or all of them with `KETCH_EXHAUSTIVE` set.
fn sums_are_exact(device: &Device) {
    for (number, case) in integer_layers().into_iter().enumerate() {
        let choices =
            lower_with_alternatives(&optimized(&case.graph), &settings(device, Precision::F32), 1 << 20).unwrap();
        assert!(entries(&choices.plan).iter().any(|entry| entry.starts_with("gemm") && !entry.ends_with("simt")));
        let count = 1 + choices.alternatives.iter().map(Vec::len).max().unwrap();
        let tried = if std::env::var_os("KETCH_EXHAUSTIVE").is_some() { count } else { [6, 2][number.min(1)] };
        for pick in (0..count).step_by(count.div_ceil(tried)) {
            let plan = choices.clone().picked(&vec![pick; choices.alternatives.len()]);
            println!("{:?}", plan.steps.iter().map(|step| &step.name).collect::<Vec<_>>());
            case.check(|case| run_plan(device, plan, &case.inputs));
        }
    }
}

fn a_library_gives_the_same_sums(device: &Device) {
    let settings = Settings { libraries: Libraries::Always, ..settings(device, Precision::F32) };
    for (number, case) in integer_layers().into_iter().enumerate().take(3) {
        let plan = lower(&optimized(&case.graph), &settings).unwrap();
        assert_eq!(entries(&plan).contains(&"library"), number < 2);
        case.check(|case| run_plan(device, plan, &case.inputs));
    }
}

/// Two convolutions and a residual, each between dequantising and quantising. The scales are powers of two, so that
/// the floating-point reference is exact too.
pub fn quantized_network() -> Case {
    const IMAGE: &str = "[1,32,9,7]";
    let parameters = |name: &str, zero: i8, scale: &str| {
        format!("%{name}z = constant [{zero}] : i8[1,1,1,1]\n%{name}s = constant [{scale}] : f32[1,1,1,1]\n")
    };
    let dequantized = |x: &str, scale: &str, shape: &str| {
        parameters(x, if x.starts_with('w') { 0 } else { -100 }, scale)
            + &format!("%{x}d = dequantize %{x}, %{x}z, %{x}s : f32{shape}\n")
    };
    let quantized = |x: &str, y: &str| {
        parameters(x, -100, "0.5") + &format!("%{y} = quantize %{x}, %{x}z, %{x}s saturates=true : i8{IMAGE}\n")
    };
    let conv = |x: &str, y: &str| format!("%{y} = conv %{x}d, %wd {PADDED} groups=1 : f32{IMAGE}\n");
    let parts = [
        format!("%x = input \"x\" : i8{IMAGE}\n%w = input \"w\" : i8[32,32,3,3]\n"),
        dequantized("w", "0.0009765625", "[32,32,3,3]"),
        dequantized("x", "0.25", IMAGE) + &conv("x", "p") + &quantized("p", "a"),
        dequantized("a", "0.5", IMAGE) + &conv("a", "q") + &format!("%r = add %q, %ad : f32{IMAGE}\n"),
        quantized("r", "y") + "output \"y\" = %y",
    ];
    case(&parts.concat())
}

fn a_quantized_network_stays_in_bytes(device: &Device) {
    let case = quantized_network();
    let graph: Graph = optimized(&case.graph);
    let mut products = graph.values().filter(|&value| matches!(graph[value].op, Op::Conv { .. }));
    assert!(products.all(|product| graph.dtype(product) == DType::I32));
    let plan = lower(&graph, &settings(device, Precision::F32)).unwrap();
    let scratch = plan.buffers.iter().filter(|buffer| matches!(buffer.kind, BufferKind::Scratch));
    assert_eq!(scratch.map(|buffer| buffer.name.split(' ').nth(1).unwrap()).collect::<Vec<_>>(), ["i8[1,32,9,7]"]);
    assert_eq!(plan.steps.len(), 2);
    assert!(plan.steps[1].launch().unwrap().kernel.source.contains("SUPPLY = Supply::Copied"));
    case.check(|case| run_plan(device, plan, &case.inputs));
}

fn casts_saturate_at_64_bits_and_then_wrap(device: &Device) {
    let edges = [0, 7, 8, 23, 30, 31, 32, 62, 63, 64].map(|power| 2f32.powi(power));
    let near = edges.into_iter().flat_map(|edge| [edge.next_down(), edge, edge.next_up()]);
    let floats: Vec<_> = near.chain([0.0, 1.5, f32::INFINITY, f32::NAN]).flat_map(|x| [x, -x]).collect();
    let (count, bytes) = (floats.len(), Vec::from_iter(i8::MIN..=i8::MAX));
    let mut text =
        format!("%x = input \"x\" : f32[{count}]\n%b = input \"b\" : i8[256]\n%d = cast %x : f64[{count}]\n");
    for (from, to) in [("x", "i8"), ("x", "u8"), ("x", "i16"), ("x", "i32"), ("x", "i64"), ("d", "i8"), ("d", "i64")] {
        text += &format!("%{from}{to} = cast %{from} : {to}[{count}]\noutput \"{from}{to}\" = %{from}{to}\n");
    }
    text += "%f = cast %b : f32[256]\noutput \"f\" = %f";
    let inputs = [Tensor::new(&[count], &floats).unwrap(), Tensor::new(&[256], &bytes).unwrap()];
    let graph: Graph = text.parse().unwrap();
    let found = run_plan(device, lower(&graph, &settings(device, Precision::F32)).unwrap(), &inputs).unwrap();
    assert_eq!(found, ketch_cpu::reference::run(&graph, &inputs).unwrap());
}

/// With ties, both ends of each range, and what is not finite. The scale is a power of two, so its reciprocal is exact.
fn bytes_are_quantized_and_dequantized_exactly(device: &Device) {
    let special = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 3e38, -3e38, 7e6, -7e6, -0.0];
    let floats: Vec<_> = (-600..600).map(|quarters| quarters as f32 / 4.0).chain(special).collect();
    let (count, inputs) = (floats.len(), [Tensor::new(&[floats.len()], &floats).unwrap()]);
    for (codes, zero) in [("i8", -128), ("i8", 5), ("u8", 0), ("u8", 201)] {
        let text = format!(
            r#"%x = input "x" : f32[{count}]
            %zero = constant [{zero}] : {codes}[1]
            %other = constant [17] : {codes}[1]
            %scale = constant [0.5] : f32[1]
            %q = quantize %x, %zero, %scale saturates=true : {codes}[{count}]
            %d = dequantize %q, %other, %scale : f32[{count}]
            %r = quantize %d, %zero, %scale saturates=true : {codes}[{count}]
            output "q" = %q
            output "d" = %d
            output "r" = %r"#
        );
        crate::order::assert_exact(device, &text.parse().unwrap(), &inputs);
    }
}

/// SiLU as ONNX Runtime's quantiser writes it, from codes and from floats. The second codes are an output too.
pub fn quantized_activation(codes: &str) -> Case {
    const SHAPE: &str = "[2,256]";
    let parameters = |name: &str, zero: u8, scale: f32| {
        format!("%{name}z = constant [{zero}] : {codes}[1,1]\n%{name}s = constant [{scale}] : f32[1,1]\n")
    };
    let rounded = |x: &str, name: &str| {
        format!(
            "%{name} = quantize %{x}, %{name}z, %{name}s saturates=true : {codes}{SHAPE}
            %{name}d = dequantize %{name}, %{name}z, %{name}s : f32{SHAPE}\n"
        )
    };
    let zero = if codes.starts_with('f') { 0 } else { 101 };
    let parts = [
        format!("%x = input \"x\" : f32{SHAPE}\n"),
        parameters("a", zero, 0.043) + &parameters("b", 0, 0.0081) + &parameters("y", zero / 9, 0.027),
        rounded("x", "a") + &format!("%s = sigmoid %ad : f32{SHAPE}\n") + &rounded("s", "b"),
        format!("%p = mul %ad, %bd : f32{SHAPE}\n") + &rounded("p", "y"),
        "output \"y\" = %y\noutput \"b\" = %b".to_owned(),
    ];
    let floats: Vec<_> = (-256..256).map(|step| step as f32 * 0.043).collect();
    Case::with_inputs(&parts.concat(), |_, ty| Tensor::new(&ty.shape.hints(), &floats).unwrap())
}

fn a_function_of_a_byte_is_a_table(device: &Device) {
    for codes in ["i8", "u8", "f8e4m3fn"] {
        let case = quantized_activation(codes);
        let graph = legalized(&optimized(&case.graph), &settings(device, Precision::F32)).unwrap();
        let count = |test: fn(&Op) -> bool| graph.values().filter(|&value| test(&graph[value].op)).count();
        assert_eq!([count(|op| matches!(op, Op::Lookup(_))), count(|op| matches!(op, Op::Unary(_)))], [2, 0]);
        crate::order::assert_exact(device, &case.graph, &case.inputs);
    }
}

/// YOLO splits a layer's codes, and concatenates the halves with another scale.
fn requantised_slices_are_joined_in_place(device: &Device) {
    let half = |name: &str, start: usize| {
        format!(
            "%{name} = slice %c starts=[0,{start}] steps=[1,1] : i8[40,32]
            %{name}d = dequantize %{name}, %z, %s : f32[40,32]\n"
        )
    };
    let text = format!(
        r#"%x = input "x" : i8[40,64]
        %w = input "w" : i8[64,64]
        %z = constant [3] : i8[1,1]
        %s = constant [512.0] : f32[1,1]
        %t = constant [1024.0] : f32[1,1]
        %p = matmul %x, %w : i32[40,64]
        %f = cast %p : f32[40,64]
        %c = quantize %f, %z, %s saturates=true : i8[40,64]
        {}{}%j = concat %ad, %bd axis=1 : f32[40,64]
        %q = quantize %j, %z, %t saturates=true : i8[40,64]
        %y = matmul %q, %w : i32[40,64]
        output "y" = %y"#,
        half("a", 0),
        half("b", 32),
    );
    let case = case(&text);
    let plan = lower(&optimized(&case.graph), &settings(device, Precision::F32)).unwrap();
    assert_eq!(plan.steps.len(), 2);
    assert!(!plan.steps[1].launch().unwrap().kernel.source.contains("SUPPLY = Supply::Computed"));
    case.check(|case| run_plan(device, plan, &case.inputs));
}

/// Plain float32 never is, and neither is a value that is an output too.
fn only_what_becomes_codes_is_approximated(device: &Device) {
    let is_approximated = |precision, more: &str| {
        let case = Case::with_weights(&format!(
            r#"%x = input "x" : i8[40,64]
            %w = input "w" : i8[64,64]
            %z = constant [3] : i8[1,1]
            %s = constant [0.01] : f32[1,1]
            %p = matmul %x, %w : i32[40,64]
            %f = cast %p : f32[40,64]
            %g = sigmoid %f : f32[40,64]
            %y = quantize %g, %z, %s saturates=true : i8[40,64]
            output "y" = %y
            {more}"#
        ));
        let plan = lower(&optimized(&case.graph), &settings(device, precision)).unwrap();
        let call = plan.steps[0].launch().unwrap().kernel.source.lines().find(|line| line.contains("] = sigmoid("));
        call.unwrap().contains("true")
    };
    assert!(is_approximated(Precision::Split, ""));
    assert!(!is_approximated(Precision::F32, ""));
    assert!(!is_approximated(Precision::Split, "output \"g\" = %g"));
}

/// Enough of them that each thread has a vector, which is aligned to eight bytes, four, two or one.
fn bytes_move_at_every_alignment(device: &Device) {
    for (codes, start) in [("i8", 8), ("u8", 4), ("i8", 2), ("u8", 1)] {
        let width = 256 + start;
        let case = case(&format!(
            r#"%x = input "x" : {codes}[600,{width}]
            %s = slice %x starts=[0,{start}] steps=[1,1] : {codes}[600,256]
            %y = cast %s : i16[600,256]
            output "y" = %y"#
        ));
        crate::order::assert_exact(device, &case.graph, &case.inputs);
    }
}

/// A table that is surely within its axis needs no check, but one that is not must keep it.
fn a_constant_index_is_still_checked(device: &Device) {
    for (last, picked) in [(3, Some(4)), (-1, Some(4)), (4, None), (1 << 32, None::<i32>), (-5i64, None)] {
        let text = format!(
            "%x = input \"x\" : i32[4]\n%i = constant [2, {last}] : i64[2]
            %y = gather %x, %i sources=[index0] : i32[2]\noutput \"y\" = %y"
        );
        let plan = lower(&text.parse().unwrap(), &settings(device, Precision::F32)).unwrap();
        let found = run_plan(device, plan, &[Tensor::new(&[4], &[1, 2, 3, 4]).unwrap()]).ok();
        assert_eq!(found, picked.map(|picked| vec![Tensor::new(&[2], &[3, picked]).unwrap()]), "{last}");
    }
}
