//! 8-bit floats: their conversions, and their products on each kind of matrix unit.

use ketch_device::{Device, Simulation};
use ketch_gpu::plan::{BufferKind, Plan};
use ketch_gpu::{Precision, lower, lower_with_alternatives};
use ketch_ir::{DType, Graph, Tensor};
use ketch_testing::{Case, tensor_from};

use crate::{entries, optimized, run_plan, settings};

on_every_device!(
    conversions_are_exact,
    every_tile_gives_the_sums,
    a_long_sum_does_not_shrink,
    a_network_stays_in_bytes,
    nan_reaches_only_its_own_sums,
    plain_float32_and_other_types_are_decoded,
    weights_are_judged_by_codes_and_scales_together,
);

const KINDS: [&str; 4] = ["f8e4m3fn", "f8e4m3fnuz", "f8e5m2", "f8e5m2fnuz"];
/// `compare` holds each element to this. The instructions of sm_89 and Hopper add with 13 fractional bits.
const TOLERANCE: f64 = 2e-3;
const PADDED: &str = "size=[3,3] strides=[1,1] dilations=[1,1] before=[1,1]";

fn case_of(text: &str, mut number: impl FnMut() -> f64) -> Case {
    let case = Case::with_inputs(text, |_, ty| tensor_from(ty.dtype, &ty.shape.hints(), &mut number));
    Case { tolerance: TOLERANCE, ..case }
}

/// Its numbers span the type's range, with zeros of both signs and subnormal ones.
fn case(text: &str) -> Case {
    let mut random = fastrand::Rng::with_seed(text.len() as u64);
    case_of(text, || (random.f64() * 2.0 - 1.0).powi(5) * 200.0)
}

/// `%{name}d` is `%name` times a scale.
fn dequantized(name: &str, scale: &str, shape: &str) -> String {
    let ones = vec!["1"; shape.split(',').count()].join(",");
    format!(
        "%{name}z = constant [0] : f32[{ones}]\n%{name}s = constant [{scale}] : f32[{ones}]
         %{name}d = dequantize %{name}, %{name}z, %{name}s : f32{shape}\n"
    )
}

fn layer(kind: &str, [x, w]: [&str; 2], product: &str) -> String {
    let inputs = format!("%x = input \"x\" : {kind}{x}\n%w = input \"w\" : {kind}{w}\n");
    inputs + &dequantized("x", "0.3", x) + &dequantized("w", "0.011", w) + &format!("%y = {product}\noutput \"y\" = %y")
}

/// Deep enough to be split, with sizes that fill no tile.
fn product_of(kind: &str) -> String {
    layer(kind, ["[70,1040]", "[1040,72]"], "matmul %xd, %wd : f32[70,72]")
}

pub fn fp8_layers() -> Vec<Case> {
    let conv = |x, w, groups, y| layer(KINDS[0], [x, w], &format!("conv %xd, %wd {PADDED} groups={groups} : f32{y}"));
    // A is quantised on its way in.
    let from_halves = "%h = input \"h\" : f16[80,256]\n%f = cast %h : f32[80,256]\n%z = constant [0] : f8e4m3fn[1,1]
        %x = quantize %f, %z saturates=true : f8e4m3fn[80,256]";
    let layers = [
        product_of(KINDS[0]),
        conv("[2,32,13,11]", "[24,32,3,3]", 1, "[2,24,13,11]"),
        conv("[1,3,9,7]", "[16,3,3,3]", 1, "[1,16,9,7]"),
        layer(KINDS[0], ["[80,256]", "[256,64]"], "matmul %xd, %wd : f32[80,64]")
            .replace("%x = input \"x\" : f8e4m3fn[80,256]", from_halves),
        layer(KINDS[0], ["[20,144]", "[144,40]"], "matmul %xd, %wd : f32[20,40]"),
        // These two have no tiles.
        layer(KINDS[0], ["[1,144]", "[144,40]"], "matmul %xd, %wd : f32[1,40]"),
        conv("[1,16,9,7]", "[16,1,3,3]", 16, "[1,16,9,7]"),
    ];
    layers.iter().map(|text| case(text)).collect()
}

fn multiplies_fp8(plan: &Plan) -> bool {
    plan.steps.iter().any(|step| step.name.contains(", fp8"))
}

fn check_layers(device: &Device, tried: usize) {
    let has_fp8 = device.facts().spec.mma.is_some_and(|mma| mma.fp8_type.is_some());
    for (number, case) in fp8_layers().into_iter().enumerate() {
        let choices =
            lower_with_alternatives(&optimized(&case.graph), &settings(device, Precision::Split), 1 << 20).unwrap();
        assert_eq!(multiplies_fp8(&choices.plan), has_fp8 && number < 5, "{}", case.graph);
        let count = 1 + choices.alternatives.iter().map(Vec::len).max().unwrap();
        for pick in (0..count).step_by(count.div_ceil(tried)) {
            let plan = choices.clone().picked(&vec![pick; choices.alternatives.len()]);
            println!("{:?}", plan.steps.iter().map(|step| &step.name).collect::<Vec<_>>());
            case.check(|case| run_plan(device, plan, &case.inputs));
        }
    }
}

/// Tries a few alternatives, or all of them with `KETCH_EXHAUSTIVE` set.
fn every_tile_gives_the_sums(device: &Device) {
    check_layers(device, if std::env::var_os("KETCH_EXHAUSTIVE").is_some() { usize::MAX } else { 3 });
}

#[test]
fn each_other_family_gives_the_sums() {
    for arch in ["sm_75", "sm_89", "sm_120", "gfx942", "gfx1100", "gfx1201"] {
        let device = Device::sim(Simulation::of(arch.parse().unwrap()));
        check_layers(&device, 1);
        a_long_sum_does_not_shrink(&device);
        nan_reaches_only_its_own_sums(&device);
    }
}

#[test]
fn conversions_with_no_instruction_are_exact() {
    conversions_are_exact(&Device::sim(Simulation::of("sm_86".parse().unwrap())));
}

/// If the instruction added all of these up, each would be too small to count long before the end.
fn a_long_sum_does_not_shrink(device: &Device) {
    let mut random = fastrand::Rng::with_seed(1);
    let case = case_of(&layer(KINDS[0], ["[40,8192]", "[8192,32]"], "matmul %xd, %wd : f32[40,32]"), || random.f64());
    let plan = lower(&optimized(&case.graph), &settings(device, Precision::Split)).unwrap();
    case.check(|case| run_plan(device, plan, &case.inputs));
}

fn nan_reaches_only_its_own_sums(device: &Device) {
    let mut numbers = (1..).map(|count| if count % 1999 == 0 { f64::NAN } else { f64::from(count % 7) });
    let text = layer(KINDS[0], ["[70,64]", "[64,40]"], "matmul %xd, %wd : f32[70,40]");
    let case = case_of(&text, || numbers.next().unwrap());
    assert_eq!(case.expected[0].to_f64().unwrap().iter().filter(|sum| sum.is_nan()).count(), 2 * 40 + 70 - 2);
    let plan = lower(&optimized(&case.graph), &settings(device, Precision::Split)).unwrap();
    case.check(|case| run_plan(device, plan, &case.inputs));
}

fn plain_float32_and_other_types_are_decoded(device: &Device) {
    for (kind, precision) in [(KINDS[0], Precision::F32), (KINDS[2], Precision::F32), (KINDS[3], Precision::F16)] {
        let case = Case { tolerance: 1e-5, ..case(&product_of(kind)) };
        let plan = lower(&optimized(&case.graph), &settings(device, precision)).unwrap();
        let weights = plan.buffers.iter().filter(|buffer| matches!(buffer.kind, BufferKind::Constant(_)));
        assert!(!multiplies_fp8(&plan) && weights.map(|buffer| buffer.bytes).sum::<usize>() < 2 * 1040 * 72, "{kind}");
        case.check(|case| run_plan(device, plan, &case.inputs));
    }
}

/// Scales below float16's range are usual, since the codes reach 448.
fn weights_are_judged_by_codes_and_scales_together(device: &Device) {
    let scales = [(2e-6, true), (3.0, true), (2e-9, false), (900.0, false)];
    for ((scale, fits), rows) in scales.into_iter().flat_map(|scale| [(scale, 1), (scale, 64)]) {
        for kind in [KINDS[0], "i8"] {
            let codes: Vec<_> = (0..64 * 64).map(|at| (at * 37 % 127).to_string()).collect();
            let scales: Vec<_> =
                (0..64).map(|column| (scale * (1.0 + f64::from(column) / 128.0)).to_string()).collect();
            let (codes, scales) = (codes.join(", "), scales.join(", "));
            let text = format!(
                "%x = input \"x\" : f32[{rows},64]\n%c = constant [{codes}] : {kind}[64,64]\n%z = constant [0] : {kind}[1,1]
                 %s = constant [{scales}] : f32[1,64]\n%w = dequantize %c, %z, %s : f32[64,64]
                 %y = matmul %x, %w : f32[{rows},64]\noutput \"y\" = %y"
            );
            let mut random = fastrand::Rng::with_seed(1);
            let case = case_of(&text, || random.f64());
            let plan = lower(&case.graph, &settings(device, Precision::F16)).unwrap();
            assert_eq!(plan.promoted.is_empty(), fits, "{kind} times {scale}");
            let found = run_plan(device, plan, &case.inputs).unwrap()[0].to_f64().unwrap();
            let errors =
                found.iter().zip(case.expected[0].to_f64().unwrap()).map(|(found, right)| (found / right - 1.0).abs());
            assert!(errors.fold(0.0, f64::max) < 1e-3, "{rows} rows of {kind} times {scale}");
        }
    }
}

/// Two convolutions and a residual. The numbers are small and whole and the scales are powers of two, so every sum is exact.
fn a_network_stays_in_bytes(device: &Device) {
    const IMAGE: &str = "[1,32,9,7]";
    let quantized = |x: &str, y: &str| format!("%{y} = quantize %{x}, %z, %s saturates=true : f8e4m3fn{IMAGE}\n");
    let conv = |x: &str, y: &str| format!("%{y} = conv %{x}d, %wd {PADDED} groups=1 : f32{IMAGE}\n");
    let parts = [
        format!("%x = input \"x\" : f8e4m3fn{IMAGE}\n%w = input \"w\" : f8e4m3fn[32,32,3,3]\n"),
        "%z = constant [0] : f8e4m3fn[1,1,1,1]\n%s = constant [0.5] : f32[1,1,1,1]\n".to_owned(),
        dequantized("w", "0.25", "[32,32,3,3]"),
        dequantized("x", "0.5", IMAGE) + &conv("x", "p") + &quantized("p", "a"),
        dequantized("a", "0.5", IMAGE) + &conv("a", "q") + &format!("%r = add %q, %ad : f32{IMAGE}\n"),
        quantized("r", "y") + "output \"y\" = %y",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let case = case_of(&parts.concat(), || random.i8(-1..=1).into());
    let plan = lower(&optimized(&case.graph), &settings(device, Precision::F16)).unwrap();
    let scratch = plan.buffers.iter().filter(|buffer| matches!(buffer.kind, BufferKind::Scratch));
    assert!(scratch.clone().count() > 0 && scratch.clone().all(|buffer| buffer.bytes == 32 * 9 * 7));
    assert_eq!(entries(&plan).iter().filter(|entry| entry.starts_with("gemm")).count(), 2);
    case.check(|case| run_plan(device, plan, &case.inputs));
}

/// Every code, each tie between two, the floats on either side of those, and what is out of range.
fn conversions_are_exact(device: &Device) {
    for (kind, saturates) in KINDS.into_iter().flat_map(|kind| [(kind, true), (kind, false)]) {
        let dtype = DType::named(kind).unwrap();
        let mut sizes: Vec<_> = (0..=127).map(|code| dtype.decode(code) as f32).filter(|x| x.is_finite()).collect();
        sizes.push(2.0 * sizes[sizes.len() - 1] - sizes[sizes.len() - 2]);
        let ties = sizes.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0);
        let near = ties.flat_map(|tie| [tie.next_down(), tie, tie.next_up()]).chain([1e-40, 3e38, f32::INFINITY]);
        let floats: Vec<_> = near.chain(sizes.iter().copied()).flat_map(|x| [x, -x]).chain([f32::NAN]).collect();
        let count = floats.len();
        let text = format!(
            "%x = input \"x\" : f32[{count}]\n%c = input \"c\" : {kind}[256]\n%z = constant [0] : {kind}[1]
             %q = quantize %x, %z saturates={saturates} : {kind}[{count}]\n{}output \"q\" = %q\noutput \"d\" = %cd",
            dequantized("c", "0.5", "[256]")
        );
        let codes = Tensor::from_bytes(dtype, &[256], &Vec::from_iter(0..=255)).unwrap();
        let (graph, inputs): (Graph, _) = (text.parse().unwrap(), [Tensor::new(&[count], &floats).unwrap(), codes]);
        let plan = lower(&graph, &settings(device, Precision::F32)).unwrap();
        assert!(plan.steps.iter().all(|step| step.launch().unwrap().kernel.source.contains(&format!("{dtype:?}::"))));
        let bits = |outputs: Vec<Tensor>| -> Vec<_> {
            outputs
                .iter()
                .flat_map(|output| output.to_f64().unwrap())
                .map(|x| (!x.is_nan()).then_some(x.to_bits()))
                .collect()
        };
        let expected = ketch_cpu::reference::run(&graph, &inputs).unwrap();
        assert!(bits(run_plan(device, plan, &inputs).unwrap()) == bits(expected), "{kind}, saturating: {saturates}");
    }
}
