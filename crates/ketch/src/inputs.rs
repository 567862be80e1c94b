//! Checks a caller's inputs against what the model takes.

use ketch_ir::{Scope, Shape, TensorType};
use ketch_onnx::{Imported, Input};

use crate::error::{Cause, Lift, bad_input};
use crate::{DType, Extent, Model, Options, Port, Result, Tensor};

/// A model's inputs, with the shapes that the options fix.
pub(crate) struct Signature(Vec<Port>);

impl Signature {
    pub(crate) fn new(model: &Model, options: &Options) -> Result<Self> {
        model.check_operators(options)?;
        for port in model.onnx.inputs() {
            port.dtype.as_ref().map_err(|why| why.kind().because(format_args!("input {:?}: {why}", port.name)))?;
        }
        let mut signature = Self(model.inputs().to_vec());
        for (name, shape) in &options.shapes {
            let position = signature.position(name)?;
            signature.0[position].shape = Some(shape.iter().copied().map(Extent::Fixed).collect());
        }
        Ok(signature)
    }

    fn position(&self, name: &str) -> Result<usize> {
        self.0.iter().position(|port| port.name == name).ok_or_else(|| {
            let names: Vec<_> = self.0.iter().map(|port| &port.name).collect();
            bad_input!("the model has no input {name:?}; its inputs are {names:?}")
        })
    }

    /// What to import for before any run, if every shape is fixed.
    fn fixed_inputs(&self) -> Option<Vec<Input>> {
        let ty = |port: &Port| Some(TensorType::new(port.dtype?.to_ir(), Shape::of(&port.fixed_shape()?)));
        self.0.iter().map(|port| Some(Input { ty: ty(port)?, value: None })).collect()
    }

    /// The tensors in the model's order.
    pub(crate) fn arrange<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Tensor)>,
    ) -> Result<Vec<ketch_ir::Tensor>> {
        let tensors = self.arrange_by(inputs, |tensor| (tensor.dtype(), tensor.shape()))?;
        Ok(tensors.into_iter().map(|tensor| tensor.0).collect())
    }

    /// As [`Self::arrange`], for anything that has a type and a shape.
    pub(crate) fn arrange_by<N: AsRef<str>, T: Clone>(
        &self,
        inputs: impl IntoIterator<Item = (N, T)>,
        ty: fn(&T) -> (DType, &[usize]),
    ) -> Result<Vec<T>> {
        let mut given = vec![None; self.0.len()];
        for (name, input) in inputs {
            if given[self.position(name.as_ref())?].replace(input).is_some() {
                return Err(bad_input!("input {:?} is given twice", name.as_ref()));
            }
        }
        let checked = |(port, input): (&Port, Option<T>)| {
            let input = input.ok_or_else(|| bad_input!("input {:?} is missing; it must be {port}", port.name))?;
            let (dtype, shape) = ty(&input);
            if !takes(port, dtype, shape) {
                let ty = TensorType::new(dtype.to_ir(), Shape::of(shape));
                return Err(bad_input!("input {:?} must be {port}, but is {ty}", port.name));
            }
            Ok(input)
        };
        self.0.iter().zip(given).map(checked).collect()
    }
}

fn takes(port: &Port, dtype: DType, shape: &[usize]) -> bool {
    let allows = |(extent, size): (&Extent, &usize)| !matches!(extent, Extent::Fixed(fixed) if fixed != size);
    let fits = |declared: &Vec<Extent>| declared.len() == shape.len() && declared.iter().zip(shape).all(allows);
    port.dtype == Some(dtype) && port.shape.as_ref().is_none_or(fits)
}

/// Imports a model for these very inputs. A failure gives their shapes, since they may be the cause.
pub(crate) fn import_for(model: &Model, options: &Options, tensors: &[ketch_ir::Tensor]) -> Result<Imported> {
    let inputs: Vec<_> = tensors.iter().map(|tensor| Input { ty: tensor.ty(), value: Some(tensor.clone()) }).collect();
    import(model, options, &inputs).map_err(|error| blame_shapes(model, &inputs, error)).lift()
}

/// Imports a model before any run, unless its inputs can differ in some way that matters.
pub(crate) fn import_fixed(model: &Model, options: &Options, signature: &Signature) -> Result<Option<Imported>> {
    let Some(inputs) = signature.fixed_inputs() else { return Ok(None) };
    match import(model, options, &inputs) {
        Err(error) if error.kind == ketch_onnx::ErrorKind::NeedsInput => {
            tracing::debug!("compiling waits for the first run: {error}");
            Ok(None)
        }
        imported => imported.map(Some).map_err(|error| blame_shapes(model, &inputs, error)).lift(),
    }
}

fn import(model: &Model, options: &Options, inputs: &[Input]) -> ketch_onnx::Result<Imported> {
    ketch_onnx::import_with(&model.onnx, Scope::default(), inputs, &crate::custom::rules(&options.operators))
}

/// Adds to an error the shapes that the model itself does not fix.
fn blame_shapes(model: &Model, inputs: &[Input], mut error: ketch_onnx::Error) -> ketch_onnx::Error {
    let chosen =
        model.inputs().iter().zip(inputs).filter(|(port, input)| port.fixed_shape() != Some(input.ty.shape.hints()));
    let chosen: Vec<_> = chosen.map(|(port, input)| format!("input {:?} is {}", port.name, input.ty)).collect();
    if error.kind == ketch_onnx::ErrorKind::Invalid && !chosen.is_empty() {
        error.message += &format!(" (when {})", chosen.join(" and "));
    }
    error
}
