//! Keyword arguments as Ketch's options.

use std::collections::BTreeMap;

use pyo3::prelude::*;

type Shapes = BTreeMap<String, Vec<usize>>;

/// As `ketch._options.Options`.
#[derive(FromPyObject)]
pub struct Options {
    target: String,
    pub device: Option<usize>,
    arch: Option<String>,
    precision: Option<String>,
    tune: Option<bool>,
    libraries: Option<String>,
    streams: Option<usize>,
    spin: bool,
    memory_limit: Option<usize>,
    shapes: Shapes,
    prepare: Vec<Shapes>,
    pub timeout: Option<f64>,
}

impl Options {
    pub fn is_auto(&self) -> bool {
        self.target == "auto"
    }

    /// What is `None` is left open, for a saved engine to fill in.
    pub fn parse(&self) -> ketch::Result<ketch::Options> {
        use ketch::Options as Own;
        let mut own = Own::default().target(self.target.parse()?).spin(self.spin);
        own = self.device.into_iter().fold(own, Own::device);
        own = self.arch.iter().fold(own, Own::arch);
        own = self.precision.as_deref().map(str::parse).transpose()?.into_iter().fold(own, Own::precision);
        own = self.tune.into_iter().fold(own, Own::tune);
        own = self.libraries.as_deref().map(str::parse).transpose()?.into_iter().fold(own, Own::libraries);
        own = self.streams.into_iter().fold(own, Own::streams);
        own = self.memory_limit.into_iter().fold(own, Own::memory_limit);
        own = self.shapes.iter().fold(own, |own, (name, shape)| own.shape(name, shape));
        Ok(self.prepare.iter().fold(own, |own, set| own.prepare(set.iter().map(|(name, shape)| (name, &shape[..])))))
    }
}
