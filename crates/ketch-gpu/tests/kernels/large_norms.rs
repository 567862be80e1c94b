//! Norms whose groups are too large for one block each.

use ketch_device::Device;
use ketch_gpu::{Precision, lower};
use ketch_ir::DType;
use ketch_testing::{Case, random_tensor};

use crate::layers::layer;
use crate::{entries, optimized, run_plan, settings, storage};

on_every_device!(
    each_layout_is_right,
    a_small_group_norm_is_right_with_channels_last,
    a_large_mean_and_an_outlier_lose_nothing
);

const POINT: &str = "size=[1,1] strides=[1,1] dilations=[1,1] before=[0,0] groups=1";
const KERNELS: [&str; 3] = ["large_norm_partial", "large_norm_statistics", "large_norm_rescale"];

/// One run of memory for each group, of a length that no vector divides.
pub const LONG_ROWS: &str = r#"%x = input "x" : f32[2,17001]
    %y = normalize %x axes=[1] center=false epsilon=1e-5 : f32[2,17001]
    output "y" = %y"#;

/// As PyTorch exports it, between two convolutions.
pub fn group_norm(groups: usize, [height, width]: [usize; 2]) -> String {
    let (image, grouped) =
        (format!("f32[2,24,{height},{width}]"), format!("f32[2,{groups},{}]", 24 / groups * height * width));
    format!(
        r#"%x = input "x" : f32[2,8,{height},{width}]
        %w = input "w" : f32[24,8,1,1]
        %v = input "wv" : f32[8,24,1,1]
        %g = input "wg" : f32[1,24,1,1]
        %c = conv %x, %w {POINT} : {image}
        %r = reshape %c : {grouped}
        %n = normalize %r axes=[2] center=true epsilon=1e-5 : {grouped}
        %b = reshape %n : {image}
        %gain = broadcast %g : {image}
        %m = mul %b, %gain : {image}
        %t = tanh %m : {image}
        %y = conv %t, %v {POINT} : f32[2,8,{height},{width}]
        output "y" = %y"#
    )
}

fn check(device: &Device, case: Case, precision: Precision) {
    let plan = lower(&optimized(&case.graph), &settings(device, precision)).unwrap();
    assert!(entries(&plan).windows(3).any(|three| three == KERNELS), "{plan}");
    case.stored_as(storage(precision)).check(|case| run_plan(device, plan, &case.inputs));
}

fn each_layout_is_right(device: &Device) {
    check(device, layer(LONG_ROWS), Precision::F32);
    check(device, layer(&group_norm(6, [65, 67])), Precision::F16);
    check(device, layer(&group_norm(2, [37, 41])), Precision::F32);
}

fn a_small_group_norm_is_right_with_channels_last(device: &Device) {
    for (groups, precision) in [(3, Precision::F16), (8, Precision::F32)] {
        let case = layer(&group_norm(groups, [9, 7])).stored_as(storage(precision));
        case.check(|case| crate::run(device, &optimized(&case.graph), case, precision));
    }
}

fn a_large_mean_and_an_outlier_lose_nothing(device: &Device) {
    let text = LONG_ROWS.replace("center=false", "center=true").replace("[2,17001]", "[3,20000]");
    let case = Case::with_inputs(&text, |_, ty| {
        let mut tensor = random_tensor(0, DType::F32, &ty.shape.hints());
        let elements = tensor.elements_mut::<f32>().unwrap();
        elements[..20000].iter_mut().for_each(|x| *x += 30.0);
        elements[20000] = 1000.0;
        elements[40000..].fill(0.1);
        tensor
    });
    check(device, case, Precision::F32);
}

#[test]
fn a_group_norm_between_convolutions_keeps_their_layout() {
    let device = Device::sim(Default::default());
    for groups in [6, 24] {
        let plan = lower(&optimized(&layer(&group_norm(groups, [128, 160])).graph), &settings(&device, Precision::F16))
            .unwrap();
        let norm = plan.steps.iter().position(|step| step.name.starts_with("norm")).unwrap();
        assert_eq!(entries(&plan)[norm..].len(), 4, "{plan}");
        // A thread loads and stores eight channels at once.
        let source = &plan.steps[norm + 2].launch().unwrap().kernel.source;
        let fused = &source[source.find("struct Term").unwrap()..source.find("struct Moments").unwrap()];
        assert!(fused.contains("Pack<f16, 8>") && fused.contains("store_pack<8>"), "{fused}");
        assert!(source.contains("CHANNELS = 24"));
    }
}

/// InstanceNormalization adds its own bias of zeros, which a model in float16 keeps.
#[test]
fn a_number_applied_to_the_groups_does_not_undo_that() {
    let (device, grouped) = (Device::sim(Default::default()), "f32[2,6,17420]");
    let added = format!(
        "%number = constant [0.5] : f32[1,1,1]\n%all = broadcast %number : {grouped}
        %less = sub %n, %all : {grouped}\n%b = reshape %less"
    );
    let case = layer(&group_norm(6, [65, 67]).replace("%b = reshape %n", &added));
    let legal = ketch_gpu::legalized(&case.graph, &settings(&device, Precision::F32)).unwrap();
    assert!(!legal.to_string().contains(grouped), "{legal}");
    case.check(|case| ketch_cpu::reference::run(&legal, &case.inputs));
}
