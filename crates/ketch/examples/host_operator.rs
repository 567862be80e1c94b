//! A custom operator in Rust, with two outputs, between two that run on the GPU if there is one.
//!
//!     cargo run -p ketch --example host_operator [TARGET]

use ketch::custom::{self, Attribute, Node, Operator, TensorType};
use ketch::{DType, Model, Options, Tensor};
use ketch_onnx::testing::Sketch;

/// Stands in for `Model::open("your.onnx")`.
const MODEL: &str = "input x f32[2,5]
    size = Abs x
    median position = com.example.Quantile size q=0.5
    y = Sub size median
    output y median position";

fn quantile_of(node: &Node) -> custom::Result<f32> {
    match node.attribute("q") {
        Some(&Attribute::Float(q)) if (0.0..=1.0).contains(&q) => Ok(q),
        other => Err(format!("q must be a float from 0 to 1, not {other:?}").into()),
    }
}

/// For each row of a matrix, one element and its position.
fn shapes(node: &Node) -> custom::Result<Vec<TensorType>> {
    quantile_of(node)?;
    let [TensorType { dtype: DType::F32, shape }] = node.inputs() else { return Err("it takes one f32 input".into()) };
    let &[rows, (1..)] = shape.as_slice() else { return Err("its input must be a matrix with columns".into()) };
    Ok([DType::F32, DType::I64].map(|dtype| TensorType { dtype, shape: vec![rows, 1] }).into())
}

fn quantile(node: &Node, inputs: &[Tensor]) -> custom::Result<Vec<Tensor>> {
    let (rows, columns) = (inputs[0].shape()[0], inputs[0].shape()[1]);
    let rank = (quantile_of(node)? * (columns - 1) as f32).round() as usize;
    let pick = |row: &[f32]| {
        let mut entries: Vec<(f32, i64)> = row.iter().copied().zip(0..).collect();
        *entries.select_nth_unstable_by(rank, |a, b| a.0.total_cmp(&b.0)).1
    };
    let (values, positions): (Vec<_>, Vec<_>) = inputs[0].elements()?.chunks(columns).map(pick).unzip();
    Ok(vec![Tensor::new(&[rows, 1], &values)?, Tensor::new(&[rows, 1], &positions)?])
}

fn main() -> ketch::Result<()> {
    let target = std::env::args().nth(1).as_deref().unwrap_or("auto").parse()?;
    let operator = Operator::new("com.example", "Quantile", shapes).on_host(quantile);
    let model = Model::from_bytes(Sketch::new(17, MODEL).bytes())?;
    let engine = model.compile(&Options::default().target(target).operator(operator))?;

    let x = Tensor::new(&[2, 5], &[3.0f32, -1.0, 4.0, -2.0, 5.0, -9.0, 2.0, 6.0, -5.0, 3.0])?;
    println!("on {}: {:?}", engine.target(), engine.session()?.run([("x", x)])?);
    Ok(())
}
