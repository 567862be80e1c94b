//! A custom operator as a GPU kernel, which accumulates into a zeroed output. With no GPU, give the target `sim`.
//!
//!     cargo run -p ketch --example device_operator [TARGET]

use ketch::custom::{self, Attribute, Kernel, Node, Operator, TensorType};
use ketch::{DType, Model, Options, Tensor};
use ketch_onnx::testing::Sketch;

/// Stands in for `Model::open("your.onnx")`.
const MODEL: &str = "input x f32[n]
    chance = Sigmoid x
    counts = com.example.Histogram chance bins=4
    output counts";

/// The number of elements, and of bins.
fn sizes(node: &Node) -> custom::Result<(usize, usize)> {
    let [TensorType { dtype: DType::F32, shape }] = node.inputs() else { return Err("it takes one f32 input".into()) };
    let Some(&Attribute::Int(bins @ 1..)) = node.attribute("bins") else { return Err("bins must be positive".into()) };
    Ok((shape.iter().product(), bins.try_into()?))
}

fn shapes(node: &Node) -> custom::Result<Vec<TensorType>> {
    Ok(vec![TensorType { dtype: DType::U32, shape: vec![sizes(node)?.1] }])
}

fn kernel(node: &Node) -> custom::Result<Kernel> {
    let (length, bins) = sizes(node)?;
    // SAFETY: the kernel declares these arguments, reads below `length` and writes below `bins`.
    let kernel = unsafe { Kernel::new("histogram", include_str!("histogram.cu"), [length.div_ceil(256), 1, 1], 256) };
    Ok(kernel.argument(length as i64).argument(bins as i64).fill(0, 0u32))
}

fn main() -> ketch::Result<()> {
    let target = std::env::args().nth(1).as_deref().unwrap_or("cuda").parse()?;
    let operator = Operator::new("com.example", "Histogram", shapes).on_device(kernel);
    let model = Model::from_bytes(Sketch::new(17, MODEL).bytes())?;
    let engine = model.compile(&Options::default().target(target).operator(operator))?;

    let x: Vec<_> = (-500..500).map(|step| step as f32 / 100.0).collect();
    let outputs = engine.session()?.run([("x", Tensor::new(&[x.len()], &x)?)])?;
    println!("on {}: {:?}", engine.target(), outputs["counts"]);
    Ok(())
}
