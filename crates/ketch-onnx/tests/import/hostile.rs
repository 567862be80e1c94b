//! Every operator, with seeded operands and attributes that mostly make no sense.

use std::panic::catch_unwind;

use fastrand::Rng;
use ketch_onnx::operator_names;
use ketch_onnx::testing::Sketch;

use crate::{import_for, open};

const INTEGERS: &[i64] = &[0, 1, 1, 1, 2, 2, 3, -1, -2, 1 << 31, 1 << 40, i64::MAX, i64::MIN];
const SCALARS: &str = "axis k to group blocksize size num_groups batch_dims keepdims ceil_mode transA block_size layout \
    num_heads q_num_heads kv_num_heads left_window_size rotary_embedding_dim dilation onesided inverse antialias start";
const LISTS: &str = "axes perm pads strides dilations kernel_shape split output_shape output_padding";
const TEXTS: &str = "mode=linear mode=reflect auto_pad=SAME_LOWER direction=reverse equation=ij,jk equation=...ii->i";

fn integers(random: &mut Rng, count: usize, separator: &str) -> String {
    (0..count).map(|_| INTEGERS[random.usize(..INTEGERS.len())].to_string()).collect::<Vec<_>>().join(separator)
}

fn random_node(operator: &str, random: &mut Rng) -> String {
    let (mut constants, mut node) = (String::new(), format!("{} = {operator}", ["y", "y z"][random.usize(..4) / 3]));
    let (usual_rank, usual_size) = (random.usize(..5), random.usize(1..3));
    for position in 0..random.usize(1..5) {
        let is_list = position > 0 && random.bool();
        let rank = if is_list {
            random.usize(..2)
        } else if random.u8(..4) == 0 {
            random.usize(..5)
        } else {
            usual_rank
        };
        let sizes = (0..rank).map(|_| if random.u8(..4) == 0 { random.usize(..5) } else { usual_size }.to_string());
        let (shape, dtype) = (sizes.collect::<Vec<_>>().join(","), if is_list { "i64" } else { "f32" });
        constants += &format!("const c{position} {dtype}[{shape}] {}\n", integers(random, 4, " "));
        node += &format!(" c{position}");
    }
    for name in SCALARS.split_whitespace().filter(|_| random.bool()).collect::<Vec<_>>() {
        node += &format!(" {name}={}", integers(random, 1, ""));
    }
    for name in LISTS.split(' ').filter(|_| random.u8(..4) == 0).collect::<Vec<_>>() {
        let count = random.usize(1..3);
        node += &format!(" {name}=[{}]", integers(random, count, ","));
    }
    node.extend(TEXTS.split(' ').filter(|_| random.u8(..5) == 0).map(|text| format!(" {text}")));
    format!("{constants}{node}\noutput y")
}

#[test]
fn no_node_makes_the_importer_panic() {
    let mut random = Rng::with_seed(1);
    let (mut accepted, mut panics) = (0, Vec::new());
    for operator in operator_names() {
        for _ in 0..300 {
            let (opset, text) = (random.i64(7..30), random_node(operator, &mut random));
            match catch_unwind(|| import_for(&open(&Sketch::new(opset, &text)), &[]).is_ok()) {
                Ok(imported) => accepted += usize::from(imported),
                Err(_) => panics.push(format!("opset {opset}\n{text}")),
            }
        }
    }
    assert!(panics.is_empty(), "{} panics, the first on:\n{}", panics.len(), panics[0]);
    assert!(accepted > 10_000, "only {accepted} nodes got past the first checks");
}
