//! Non-maximum suppression, which must keep exactly the reference's boxes.

use ketch_device::Device;
use ketch_gpu::Precision;
use ketch_ir::{Graph, Tensor};

use crate::{run_plan, settings};

on_every_device!(crowded_boxes);

pub fn suppress_graph([batch, classes, boxes, room]: [usize; 4], has_threshold: bool) -> Graph {
    let text = format!(
        r#"%b = input "boxes" : f32[{batch},{boxes},4]
           %s = input "scores" : f32[{batch},{classes},{boxes}]
           %l = input "limit" : i64[]
           %o = input "overlap" : f32[]
           %t = input "threshold" : f32[]
           %y = suppress %b, %s, %l, %o {} : i64[{batch},{classes},{room}]
           output "y" = %y"#,
        if has_threshold { ", %t" } else { "" }
    );
    text.parse().unwrap()
}

/// Coordinates and scores take few values, so that many overlaps are right at the bound and many scores are equal.
fn crowded_boxes(device: &Device) {
    let mut random = fastrand::Rng::with_seed(1);
    let cases = [
        ([2, 3, 1500, 1500], Some(0.2f32), [i64::MAX, 40, 0, -3]),
        ([1, 2, 14000, 700], None, [i64::MAX, 513, 1, 32]),
        ([1, 5, 33, 33], Some(0.9), [33, 2, 1, 0]),
    ];
    for (sizes @ [batch, classes, count, _], threshold, limits) in cases {
        let graph = suppress_graph(sizes, threshold.is_some());
        let plan = ketch_gpu::lower(&graph, &settings(device, Precision::F32)).unwrap();
        for (limit, overlap) in limits.into_iter().zip([0.5f32, 0.25, 0.0, 1.0]) {
            let corners = |_| {
                let [y, x, height, width] = [20, 20, 7, 7].map(|most| f32::from(random.u8(0..most)) * 0.1);
                [y, x, y + height, if random.u8(..) == 0 { f32::NAN } else { x + width }]
            };
            let boxes: Vec<_> = (0..batch * count).flat_map(corners).collect();
            let scores: Vec<_> = (0..batch * classes * count).map(|_| f32::from(random.i8(..)) / 128.0).collect();
            let inputs = [
                Tensor::new(&[batch, count, 4], &boxes).unwrap(),
                Tensor::new(&[batch, classes, count], &scores).unwrap(),
                Tensor::scalar(limit),
                Tensor::scalar(overlap),
                Tensor::scalar(threshold.unwrap_or_default()),
            ];
            let expected = ketch_cpu::reference::run(&graph, &inputs).unwrap();
            assert!(run_plan(device, plan.clone(), &inputs).unwrap() == expected, "{sizes:?} {limit} {overlap}");
        }
    }
}
