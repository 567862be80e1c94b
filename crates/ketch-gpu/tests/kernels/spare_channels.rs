//! Images whose channels fill no whole chunks.

use ketch_device::Device;
use ketch_gpu::{Precision, legalized};
use ketch_ir::{Op, Tensor};
use ketch_testing::Case;

use crate::{optimized, run, settings, storage};

on_every_device!(a_block_gets_whole_chunks, an_image_that_others_read_keeps_its_channels, an_infinity_stays_one);

const POINT: &str = "size=[1,1] strides=[1,1] dilations=[1,1] before=[0,0] groups=1";

/// An inverted bottleneck of 27 channels, with a gate and a residual. `more` may read `%r`.
fn block(more: &str) -> Case {
    Case::with_weights(&format!(
        r#"%x = input "x" : f32[2,16,9,7]
        %w1 = input "w1" : f32[27,16,1,1]
        %wb = input "wb" : f32[1,27,1,1]
        %w2 = input "w2" : f32[27,1,3,3]
        %w3 = input "w3" : f32[27,27,1,1]
        %w4 = input "w4" : f32[24,27,1,1]
        %a = conv %x, %w1 {POINT} : f32[2,27,9,7]
        %bias = broadcast %wb : f32[2,27,9,7]
        %b = add %a, %bias : f32[2,27,9,7]
        %d = conv %b, %w2 size=[3,3] strides=[1,1] dilations=[1,1] before=[1,1] groups=27 : f32[2,27,9,7]
        %m = reduce %d kind=mean axes=[2,3] : f32[2,27,1,1]
        %e = conv %m, %w3 {POINT} : f32[2,27,1,1]
        %s = sigmoid %e : f32[2,27,1,1]
        %gate = broadcast %s : f32[2,27,9,7]
        %g = mul %d, %gate : f32[2,27,9,7]
        %r = add %g, %b : f32[2,27,9,7]
        %y = conv %r, %w4 {POINT} : f32[2,24,9,7]
        output "y" = %y
        {more}"#
    ))
}

fn channels_of_convolutions(device: &Device, case: &Case, precision: Precision) -> Vec<i64> {
    let graph = legalized(&optimized(&case.graph), &settings(device, precision)).unwrap();
    let convolutions = graph.values().filter(|&value| matches!(graph[value].op, Op::Conv { .. }));
    convolutions.map(|value| graph.shape(value)[1].hint()).collect()
}

fn a_block_gets_whole_chunks(device: &Device) {
    for (precision, wide) in [(Precision::F32, 28), (Precision::F16, 32)] {
        let case = block("").stored_as(storage(precision));
        assert_eq!(channels_of_convolutions(device, &case, precision), [wide, wide, wide, 24]);
        case.check(|case| run(device, &optimized(&case.graph), case, precision));
    }
}

fn an_image_that_others_read_keeps_its_channels(device: &Device) {
    for more in ["output \"r\" = %r", "%p = softmax %r axis=1 log=false : f32[2,27,9,7]\noutput \"p\" = %p"] {
        assert_eq!(channels_of_convolutions(device, &block(more), Precision::F32), [27, 27, 27, 24]);
    }
}

/// Weights of zero for the spare channels would make it NaN.
fn an_infinity_stays_one(device: &Device) {
    let text = format!(
        r#"%x = input "x" : f32[1,8,4,4]
        %w1 = input "w1" : f32[21,8,1,1]
        %w2 = input "w2" : f32[8,21,1,1]
        %a = conv %x, %w1 {POINT} : f32[1,21,4,4]
        %y = conv %a, %w2 {POINT} : f32[1,8,4,4]
        output "y" = %y"#
    );
    let case = Case::with_inputs(&text, |is_weight, ty| {
        let number = |at: i64| if at == 5 && !is_weight { f32::INFINITY } else { 0.1 + at as f32 / 997.0 };
        Tensor::new(&ty.shape.hints(), &Vec::from_iter((0..ty.shape.count().hint()).map(number))).unwrap()
    });
    assert_eq!(channels_of_convolutions(device, &case, Precision::F32), [24, 8]);
    let found = run(device, &optimized(&case.graph), &case, Precision::F32).unwrap()[0].to_f64().unwrap();
    assert!(found.iter().enumerate().all(|(at, &y)| if at % 16 == 5 { y == f64::INFINITY } else { y.is_finite() }));
}
