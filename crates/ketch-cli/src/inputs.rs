//! From the input options to a tensor for each of a model's inputs.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use ketch::{DType, Extent, Model, Options, Port, Tensor};

use crate::files;

/// Where inputs come from.
#[derive(Args)]
#[command(next_help_heading = "Inputs")]
pub struct Inputs {
    /// An input from a .npy, .pb, PNG, JPEG or WebP file; a model with one input needs no NAME=
    #[arg(long, value_name = "NAME=FILE")]
    input: Vec<String>,
    /// A folder with input_K.pb, by position among the inputs, or NAME.npy
    #[arg(long, value_name = "DIR")]
    input_dir: Option<PathBuf>,
    /// Set or override an input's shape, such as images=1x3x320x320
    #[arg(long, value_name = "NAME=SHAPE", value_parser = named_shape)]
    shape: Vec<(String, Vec<usize>)>,
    #[command(flatten)]
    pixels: files::picture::Pixels,
}

pub type Feed = Vec<(String, Tensor)>;

pub fn named_shape(text: &str) -> Result<(String, Vec<usize>), &'static str> {
    const EXPECTED: &str = "expected a name and sizes, such as images=1x3x320x320";
    let (name, sizes) = text.rsplit_once('=').ok_or(EXPECTED)?;
    let sizes = sizes.split_terminator('x').map(str::parse).collect::<Result<_, _>>();
    Ok((name.to_owned(), sizes.map_err(|_| EXPECTED)?))
}

fn find<'a>(model: &'a Model, name: &str) -> Result<&'a Port> {
    let names = || model.inputs().iter().map(|port| &port.name).collect::<Vec<_>>();
    let port = model.inputs().iter().find(|port| port.name == name);
    port.ok_or_else(|| anyhow!("the model has no input {name:?}; its inputs are {:?}", names()))
}

impl Inputs {
    /// The options with the shapes that are set.
    pub fn with_shapes(&self, options: Options) -> Options {
        self.shape.iter().fold(options, |options, (name, shape)| options.shape(name, shape))
    }

    fn shape_of(&self, port: &Port) -> Option<Vec<Extent>> {
        let set = self.shape.iter().rfind(|(name, _)| *name == port.name);
        set.map(|(_, shape)| shape.iter().copied().map(Extent::Fixed).collect()).or(port.shape.clone())
    }

    /// The inputs that files give.
    pub fn read(&self, model: &Model) -> Result<Feed> {
        self.shape.iter().try_for_each(|(name, _)| find(model, name).map(drop))?;
        let mut sources = self.input.iter().map(|text| source(model, text)).collect::<Result<Vec<_>>>()?;
        if let Some(folder) = &self.input_dir {
            let mut found = Vec::new();
            for (position, port) in model.inputs().iter().enumerate() {
                let names = [format!("input_{position}.pb"), format!("{}.npy", files::safe_name(&port.name))];
                found.extend(
                    names.iter().map(|name| folder.join(name)).find(|path| path.exists()).map(|path| (port, path)),
                );
            }
            ensure!(!found.is_empty(), "there is no input_K.pb or NAME.npy for any input in {folder:?}");
            found.retain(|(port, _)| sources.iter().all(|(named, _)| named.name != port.name));
            sources.extend(found);
        }
        let read = |(port, path): (&Port, PathBuf)| {
            let tensor = files::read_tensor(&path, port.dtype, self.shape_of(port).as_deref(), &self.pixels);
            Ok((port.name.clone(), convert(port, tensor.with_context(|| format!("input {:?}", port.name))?)?))
        };
        sources.into_iter().map(read).collect()
    }

    /// The inputs that files give, and seeded values for the rest.
    pub fn read_or_make(&self, model: &Model) -> Result<Feed> {
        let mut feed = self.read(model)?;
        // A size that is given for a named free dimension serves the other inputs too.
        let mut sizes = HashMap::new();
        let given = feed.iter().map(|(name, tensor)| (name, tensor.shape()));
        for (name, shape) in given.chain(self.shape.iter().map(|(name, shape)| (name, shape.as_slice()))) {
            for (extent, &size) in find(model, name)?.shape.iter().flatten().zip(shape) {
                if let Extent::Free(name) = extent
                    && !["", "?"].contains(&name.as_str())
                {
                    sizes.insert(name, size);
                }
            }
        }
        let mut random = fastrand::Rng::with_seed(0);
        for port in model.inputs() {
            // Compiling says why an input has no type.
            let Some(dtype) = port.dtype.filter(|_| feed.iter().all(|(name, _)| *name != port.name)) else { continue };
            let name = &port.name;
            let unknown =
                || anyhow!("input {name:?} is {port}: give its sizes with --shape {}=AxBx...", name.escape_debug());
            let is_unknown = |extent: &Extent| matches!(extent, Extent::Free(free) if !sizes.contains_key(free));
            let has_other_unknown = port.shape.iter().flatten().skip(1).any(is_unknown);
            let size = |(axis, extent): (usize, &Extent)| match extent {
                Extent::Fixed(size) => Ok(*size),
                Extent::Free(free) if sizes.contains_key(free) => Ok(sizes[free]),
                _ if axis == 0 && !has_other_unknown => {
                    tracing::info!("input {name:?} is {port}: taking 1 for its first axis, which --shape can set");
                    Ok(1)
                }
                _ => Err(unknown()),
            };
            let shape =
                self.shape_of(port).ok_or_else(unknown)?.iter().enumerate().map(size).collect::<Result<Vec<_>>>()?;
            feed.push((name.clone(), seeded(dtype, &shape, &mut random).with_context(|| format!("input {name:?}"))?));
        }
        Ok(feed)
    }
}

/// Names and paths may both hold `=`, so the model's own names decide where to split.
fn source<'a>(model: &'a Model, text: &str) -> Result<(&'a Port, PathBuf)> {
    let named = |port: &'a Port| Some((port, text.strip_prefix(&port.name)?.strip_prefix('=')?.into()));
    if let Some(source) = model.inputs().iter().filter_map(named).max_by_key(|(port, _)| port.name.len()) {
        return Ok(source);
    }
    match (text.split_once('=').filter(|_| !Path::new(text).exists()), model.inputs()) {
        (Some((name, path)), _) => Ok((find(model, name)?, path.into())),
        (None, [only]) => Ok((only, text.into())),
        (None, all) => bail!("the model has {} inputs, so say which this is: --input NAME={text}", all.len()),
    }
}

/// NumPy's default types are often wider than a model's. Floats are rounded; anything else must convert exactly.
fn convert(port: &Port, tensor: Tensor) -> Result<Tensor> {
    let (from, Some(to)) = (tensor.dtype(), port.dtype) else { return Ok(tensor) };
    let converted = tensor.cast(to)?;
    let is_exact = || {
        Ok::<_, ketch::Error>(
            converted.cast(from)? == tensor && converted.cast(DType::F64)? == tensor.cast(DType::F64)?,
        )
    };
    if from != to {
        ensure!(
            from.is_float() && to.is_float() || is_exact()?,
            "input {:?} must be {to}, which cannot hold the {from} values given",
            port.name
        );
        tracing::info!("input {:?} is converted from {from} to {to}", port.name);
    }
    Ok(converted)
}

/// Floats from -1 to 1 and bytes of any value. Other integers are 0 or 1, which suit indices and masks alike.
fn seeded(dtype: DType, shape: &[usize], random: &mut fastrand::Rng) -> Result<Tensor> {
    let mut tensor = Tensor::zeros(DType::F32, shape)?;
    for (position, element) in tensor.elements_mut::<f32>()?.iter_mut().enumerate() {
        *element = match dtype {
            _ if dtype.is_float() => 2.0 * random.f32() - 1.0,
            DType::U8 => random.u8(..).into(),
            _ => f32::from(position == 0 || random.bool()),
        };
    }
    Ok(tensor.cast(dtype)?)
}
