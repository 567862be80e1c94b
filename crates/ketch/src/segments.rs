//! Between the importer's segments and the rest of the engine.

use std::collections::HashMap;

use ketch_ir::{Tensor, TensorType};
use ketch_onnx::{Found, History, Section, Segment, Site, Surroundings};

use crate::error::{Cause, Lift, bad_input};
use crate::inputs::Signature;
use crate::{Error, ErrorKind, Model, Options, Result};

/// Lets one of Ketch's errors pass through the importer and the driver.
pub(crate) fn lend<T>(result: Result<T>) -> ketch_onnx::Result<T> {
    result.map_err(ketch_onnx::Error::foreign)
}

/// The reverse of [`lend`].
pub(crate) fn reclaim<T>(result: ketch_onnx::Result<T>) -> Result<T> {
    result.map_err(|error| error.as_foreign::<Error>().cloned().unwrap_or_else(|| error.kind().because(error)))
}

/// A model's inputs, as the surroundings of its first segment.
pub(crate) struct Entry<'a> {
    pub(crate) model: &'a Model,
    pub(crate) types: Vec<TensorType>,
    /// Gives the elements of the input at a position.
    pub(crate) read: &'a dyn Fn(usize) -> ketch_onnx::Result<Tensor>,
}

impl Entry<'_> {
    fn position(&self, name: &str) -> Option<usize> {
        self.model.inputs().iter().position(|port| port.name == name)
    }

    /// Adds to the model's own fault the shapes that the model does not fix, since they may be its cause.
    pub(crate) fn blame(&self, error: Error) -> Error {
        let chosen = self.model.inputs().iter().zip(&self.types);
        let chosen = chosen.filter(|(port, ty)| port.fixed_shape() != Some(ty.shape.hints()));
        let chosen: Vec<_> = chosen.map(|(port, ty)| format!("input {:?} is {ty}", port.name)).collect();
        match error.kind() {
            kind @ ErrorKind::InvalidModel if !chosen.is_empty() => {
                kind.because(format_args!("{error} (when {})", chosen.join(" and ")))
            }
            _ => error,
        }
    }
}

impl Surroundings for Entry<'_> {
    fn find(&self, name: &str) -> Found {
        self.position(name).map_or(Found::Nothing, |position| Found::Tensor(self.types[position].clone()))
    }

    fn read(&self, name: &str) -> ketch_onnx::Result<Tensor> {
        (self.read)(lend(self.position(name).ok_or_else(|| bad_input!("the model has no input {name:?}")))?)
    }
}

/// As much of a run's surroundings as one segment looked at, to import from later.
pub(crate) struct Snapshot {
    found: HashMap<String, Found>,
    elements: HashMap<String, Tensor>,
}

impl Snapshot {
    pub(crate) fn new(segment: &Segment, surroundings: &dyn Surroundings) -> Result<Self> {
        let read = |name: &str| Ok((name.to_owned(), reclaim(surroundings.read(name))?.into_owned()));
        Ok(Self {
            found: segment.inputs().map(|name| (name.to_owned(), surroundings.find(name))).collect(),
            elements: segment.deciding_inputs().map(read).collect::<Result<_>>()?,
        })
    }
}

impl Surroundings for Snapshot {
    fn find(&self, name: &str) -> Found {
        self.found.get(name).cloned().unwrap_or(Found::Other)
    }

    fn read(&self, name: &str) -> ketch_onnx::Result<Tensor> {
        lend(self.elements.get(name).cloned().ok_or_else(|| bad_input!("the elements of {name:?} were not kept")))
    }
}

pub(crate) fn import(
    model: &Model,
    options: &Options,
    site: &Site,
    surroundings: &dyn Surroundings,
    history: &History,
) -> ketch_onnx::Result<Section> {
    ketch_onnx::import_segment(&model.onnx, &crate::custom::rules(&options.operators), site, surroundings, history)
}

/// The first segment for each set of shapes that is known before any run, and one for all the shapes between them.
///
/// There are none if the elements of an input decide something.
pub(crate) fn import_ahead(model: &Model, options: &Options, signature: &Signature) -> Result<Vec<Section>> {
    struct Unknown;
    impl std::fmt::Display for Unknown {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("it depends on an input's elements")
        }
    }
    let import_for = |types: &Vec<TensorType>, history: &History| {
        let entry = Entry { model, types: types.clone(), read: &|_| Err(ketch_onnx::Error::foreign(Unknown)) };
        match import(model, options, &Site::default(), &entry, history) {
            Err(error) if error.as_foreign::<Unknown>().is_some() => {
                tracing::debug!("compiling waits for the first run: {error}");
                Ok(None)
            }
            section => section.map(Some).lift().map_err(|error| entry.blame(error)),
        }
    };
    let (sets, mut sections, mut history) = (signature.known_types(options)?, Vec::new(), History::default());
    for types in &sets {
        sections.extend(import_for(types, &History::default())?);
    }
    sections.iter().for_each(|section| history.extend(section.seen.clone()));
    let largest = sets.iter().max_by_key(|types| types.iter().fold(0, |bytes, ty| ty.bytes().saturating_add(bytes)));
    if let Some(largest) = largest.filter(|_| sections.len() > 1) {
        sections.extend(import_for(largest, &history)?.filter(|section| !section.graph.scope().symbols().is_empty()));
    }
    Ok(sections)
}
