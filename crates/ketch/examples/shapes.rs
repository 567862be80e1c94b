//! Measures what a new shape costs: one run at each of 200 sizes, in a shuffled order.
//!
//!     cargo run --release --example shapes cuda fp16 reader.onnx 32 1000 x=1x3x48x_
//!
//! The sizes lie between the two numbers, and stand for each `_`. Every input needs a shape.

mod patterns;

use std::error::Error;
use std::time::Instant;

use ketch::{Model, Options};

const SIZES: usize = 200;
/// The first runs are left out of the percentiles: they compile the kernels that the rest share.
const FIRST: usize = 10;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [target, precision, file, least, most, patterns @ ..] = &arguments[..] else {
        return Err("usage: shapes TARGET PRECISION MODEL LEAST MOST NAME=SHAPE...".into());
    };
    let mut sizes: Vec<usize> = (least.parse()?..=most.parse()?).collect();
    fastrand::Rng::with_seed(0).shuffle(&mut sizes);
    sizes.truncate(SIZES);
    if sizes.len() <= FIRST {
        return Err(format!("it takes more than {FIRST} sizes").into());
    }

    let model = Model::open(file)?;
    let engine = model.compile(&Options::default().target(target.parse()?).precision(precision.parse()?).spin(true))?;
    let (mut session, mut times, mut memory) = (engine.session()?, Vec::new(), Vec::new());
    for (done, &size) in (1..).zip(&sizes) {
        let inputs = patterns::inputs(&model, patterns, size)?;
        let start = Instant::now();
        session.run(inputs)?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
        if done == FIRST || done % 50 == 0 {
            memory.push(format!("{:.1} MB after {done}", session.device_bytes() as f64 / 1e6));
        }
    }

    let (first, rest) = times.split_at_mut(FIRST);
    rest.sort_by(f64::total_cmp);
    let [median, p95, worst] = [50, 95, 100].map(|percent| rest[(rest.len() * percent).div_ceil(100) - 1]);
    println!("{} sizes on {}; the first {FIRST} took {first:.1?} ms", sizes.len(), engine.device_name());
    println!("a new size after those: median {median:.2} ms, p95 {p95:.2} ms, worst {worst:.2} ms");
    println!("device memory: {}", memory.join(", "));
    Ok(())
}
