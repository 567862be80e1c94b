//! Depthwise convolutions and pools in strips, transposed convolutions in phases, and dense blocks.

use ketch_device::Device;
use ketch_gpu::exec::{Options, Program};
use ketch_gpu::{Precision, Settings, lower, lower_with_alternatives};
use ketch_ir::Sizes;
use ketch_testing::Case;
use rayon::prelude::*;

use crate::layers::layer;
use crate::{entries, is_real, optimized, run_plan, settings, storage};

on_every_device!(
    every_strip_is_right,
    strips_serve_other_sizes,
    a_transposed_convolution_multiplies_no_gaps,
    a_dense_block_shares_one_buffer
);

/// An image, its weights if it has any, a node's name and attributes, and its result.
pub type Window = (&'static str, &'static str, &'static str, &'static str);

const STRIPS: &[Window] = &[
    (
        "[2,48,9,19]",
        "[48,1,7,7]",
        "conv size=[7,7] strides=[1,1] dilations=[1,1] before=[3,3] groups=48",
        "[2,48,9,19]",
    ),
    (
        "[1,10,40,21]",
        "[10,1,3,5]",
        "conv size=[3,5] strides=[2,2] dilations=[1,1] before=[0,1] groups=10",
        "[1,10,19,11]",
    ),
    ("[1,8,7,23]", "[8,1,3,3]", "conv size=[3,3] strides=[1,1] dilations=[2,3] before=[2,3] groups=8", "[1,8,7,23]"),
    ("[3,16,5,9]", "[16,4,3,3]", "conv size=[3,3] strides=[1,1] dilations=[1,1] before=[1,1] groups=4", "[3,16,5,9]"),
    ("[2,6,50]", "[6,2,13]", "conv size=[13] strides=[1] dilations=[1] before=[12] groups=3", "[2,6,50]"),
    (
        "[1,4,3,4,6]",
        "[4,1,3,2,3]",
        "conv size=[3,2,3] strides=[1,1,1] dilations=[1,1,1] before=[1,0,1] groups=4",
        "[1,4,3,3,6]",
    ),
    ("[1,24,11,13]", "", "pool kind=max size=[3,3] strides=[2,2] dilations=[1,1] before=[1,1]", "[1,24,6,7]"),
    ("[1,5,6,9]", "", "pool kind=sum size=[2,4] strides=[1,1] dilations=[1,1] before=[0,2]", "[1,5,5,10]"),
];

/// The image and the result lie with their channels last, as they would inside a network, and a residual follows.
pub fn windowed((image, weights, node, result): Window) -> String {
    let (operator, attributes) = node.split_once(' ').unwrap();
    let mut sizes: Vec<_> = image.trim_matches(['[', ']']).split(',').collect();
    let last = sizes.len() - 1;
    sizes[1..].rotate_left(1);
    let order: Vec<_> = [0, last].into_iter().chain(1..last).collect();
    let (declared, operands) = match weights {
        "" => (String::new(), "%x"),
        _ => (format!("%w = input \"w\" : f32{weights}"), "%x, %w"),
    };
    format!(
        r#"%i = input "x" : f32[{}]
        %r = input "r" : f32{result}
        {declared}
        %x = transpose %i order={order:?} : f32{image}
        %c = {operator} {operands} {attributes} : f32{result}
        %y = add %c, %r : f32{result}
        output "y" = %y"#,
        sizes.join(",")
    )
}

/// It has enough results for a large GPU to take them in strips.
pub fn large_depthwise() -> Case {
    let node = "conv size=[3,3] strides=[1,1] dilations=[1,1] before=[1,1] groups=64";
    layer(&windowed(("[2,64,20,40]", "[64,1,3,3]", node, "[2,64,20,40]")))
}

/// With one multiprocessor, small layers get strips too.
fn small_gpu(device: &Device, precision: Precision) -> Settings {
    let mut settings = settings(device, precision);
    settings.gpu.size.multiprocessors = 1;
    settings
}

fn every_strip_is_right(device: &Device) {
    for case in STRIPS.iter().map(|&window| layer(&windowed(window))) {
        let choices = lower_with_alternatives(&case.graph, &small_gpu(device, Precision::F32), usize::MAX / 2).unwrap();
        assert_eq!(entries(&choices.plan), ["depthwise"]);
        let stride = if is_real(device) { 5 } else { 17 };
        (0..choices.alternatives[0].len() + 1).into_par_iter().step_by(stride).with_max_len(1).for_each(|pick| {
            println!("{}", choices.candidate(0, pick).name);
            case.check(|case| run_plan(device, choices.clone().picked(&[pick]), &case.inputs));
        });
    }
}

fn strips_serve_other_sizes(device: &Device) {
    let node = "conv size=[3,3] strides=[1,1] dilations=[1,2] before=[1,2] groups=16";
    let text = windowed(("[1,16,n,n]", "[16,1,3,3]", node, "[1,16,n,n]")).replace("f32", "f16");
    let at_size = |size: i64| layer(&format!("dim n = {size}\n{text}"));
    let planned = at_size(24);
    let plan = lower(&planned.graph, &small_gpu(device, Precision::F16)).unwrap();
    assert_eq!(entries(&plan), ["depthwise"]);
    let program = Program::new(device, plan, &Options::default(), &|_, _| ()).unwrap();
    let mut instance = program.instance().unwrap();
    for size in [2, 24, 45] {
        let sizes = Sizes(vec![("n".into(), size)]);
        assert!(sizes.meet(&planned.graph.scope().guards()), "a guard refuses {size}");
        instance.switch_to(&program, &sizes).unwrap();
        at_size(size).check(|case| instance.run(&case.inputs));
    }
}

fn a_transposed_convolution_multiplies_no_gaps(device: &Device) {
    let layers = [
        (
            ("[2,16,5,6]", "[16,24,2,2]", "size=[2,2] strides=[2,2] dilations=[1,1] before=[0,0]", "[2,24,10,12]"),
            "4 of 60x24x16",
        ),
        (
            ("[1,8,5,4]", "[8,9,4,6]", "size=[4,6] strides=[2,3] dilations=[1,1] before=[1,4]", "[1,9,12,9]"),
            "6 of 18x9x32",
        ),
        (("[1,16,9]", "[16,8,16]", "size=[16] strides=[8] dilations=[1] before=[4]", "[1,8,72]"), "8 of 9x8x32"),
    ];
    for ((image, weights, window, result), sizes) in layers {
        let text = windowed((image, weights, format!("conv_transpose {window} groups=1").leak(), result));
        // The weights are an input in the second.
        for (case, precision) in [(layer(&text), Precision::F16), (Case::from_text(&text), Precision::F32)] {
            let plan = lower(&case.graph, &settings(device, precision)).unwrap();
            assert!(plan.steps.iter().any(|step| step.name.contains(sizes)), "{plan}");
            case.stored_as(storage(precision)).check(|case| run_plan(device, plan, &case.inputs));
        }
    }
}

fn a_dense_block_shares_one_buffer(device: &Device) {
    const POINT: &str = "size=[1,1] strides=[1,1] dilations=[1,1] before=[0,0] groups=1";
    let mut text = "%all0 = input \"x\" : f32[1,8,5,5]\n".to_owned();
    for layer in 0..10 {
        let (channels, parts) = (8 * layer.max(1), (0..=layer).map(|part| format!("%p{part}")).collect::<Vec<_>>());
        let read = if layer == 1 { "%p0".to_owned() } else { format!("%all{layer}") };
        text += &format!("%w{layer} = input \"w{layer}\" : f32[8,{channels},1,1]\n");
        text += &format!("%p{layer} = conv {read}, %w{layer} {POINT} : f32[1,8,5,5]\n");
        if layer > 0 {
            text += &format!("%all{} = concat {} axis=1 : f32[1,{},5,5]\n", layer + 1, parts.join(", "), 8 * layer + 8);
        }
    }
    let case = layer(&(text + "output \"y\" = %p9"));
    let plan = lower(&optimized(&case.graph), &settings(device, Precision::F32)).unwrap();
    // Each reads its weights and that buffer.
    assert!(plan.steps.len() == 10 && plan.steps.iter().all(|step| step.reads.len() == 2), "{plan}");
    case.check(|case| run_plan(device, plan, &case.inputs));
}
