//! Tensors whose offsets do not fit in 32 bits.

use ketch::{Options, Target};
use ketch_onnx::testing::Sketch;

use crate::{on, start, tensor};

/// Each element of `x + y` is `row % 7 + column % 5`. The host checks it whole, and through a transpose, a reduction
/// and a gather.
fn check_a_table(options: &Options, rows: usize, columns: usize) {
    let text = format!(
        "input x u8[{rows},1]; input y u8[1,{columns}]; input picks i64[2]
        table = Add x y; turned = Transpose table; most = ReduceMax table axes=[1]; picked = Gather table picks
        output table turned most picked"
    );
    let inputs = [
        ("x", tensor(&format!("u8[{rows},1] 0 1 2 3 4 5 6"))),
        ("y", tensor(&format!("u8[1,{columns}] 0 1 2 3 4"))),
        ("picks", tensor("i64[2] -1 1")),
    ];
    let outputs = start(&Sketch::new(17, &text), options).run(inputs).unwrap();
    let check = |name: &str, length: usize, period: usize, bases: Vec<usize>| {
        let line = |base: usize| (0..length).map(|at| (base + at % period) as u8).collect::<Vec<_>>();
        let (lines, elements) = ((0..11).map(line).collect::<Vec<_>>(), outputs[name].elements::<u8>().unwrap());
        assert_eq!(elements.len(), length * bases.len(), "{name}");
        let wrong = elements.chunks(length).zip(bases).position(|(found, base)| found != lines[base]);
        assert_eq!(wrong, None, "a line of {name} is wrong");
    };
    check("table", columns, 5, (0..rows).map(|row| row % 7).collect());
    check("turned", rows, 7, (0..columns).map(|column| column % 5).collect());
    check("most", rows, 7, vec![4]);
    check("picked", columns, 5, vec![(rows - 1) % 7, 1]);
}

#[test]
fn a_small_table_is_right() {
    check_a_table(&on(Target::Sim), 67, 48);
}

mod cuda {
    #[test]
    #[ignore = "needs a GPU"]
    fn offsets_past_32_bits_are_right() {
        super::check_a_table(&crate::on(ketch::Target::Cuda), (1 << 16) + 3, (1 << 16) + 16);
    }
}
