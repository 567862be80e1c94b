//! Inputs for shapes such as `x=1x3x48x_`, in which `_` stands for a size that varies.

use std::error::Error;

use ketch::{DType, Model, Tensor};

/// Mostly ones, and the rest zeros, which are valid as pixels, tokens and masks alike.
pub fn inputs(model: &Model, patterns: &[String], size: usize) -> Result<Vec<(String, Tensor)>, Box<dyn Error>> {
    let input = |pattern: &String| {
        let (name, shape) = pattern.split_once('=').ok_or("a shape is written as x=1x3x48x_")?;
        let shape = shape.split('x').map(|part| if part == "_" { Ok(size) } else { part.parse() });
        let shape = shape.collect::<Result<Vec<usize>, _>>()?;
        let dtype = model.inputs().iter().find(|port| port.name == name).and_then(|port| port.dtype);
        let elements: Vec<_> = (1..=shape.iter().product()).map(|place: usize| !place.is_multiple_of(7)).collect();
        Ok((name.to_owned(), Tensor::new(&shape, &elements)?.cast(dtype.unwrap_or(DType::F32))?))
    };
    patterns.iter().map(input).collect()
}
