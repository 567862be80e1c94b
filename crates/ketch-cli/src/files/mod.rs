//! Tensors in files.

pub mod npy;
mod picture;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail};
use ketch::{DType, Extent, Tensor};

/// Reads a tensor in the format that the content shows. A picture is made to fit the type and shape.
pub fn read_tensor(path: &Path, dtype: Option<DType>, shape: Option<&[Extent]>) -> Result<Tensor> {
    let read = || {
        let bytes = fs::read(path)?;
        match path.extension().and_then(|extension| extension.to_str()) {
            _ if bytes.starts_with(npy::MAGIC) => npy::decode(&bytes),
            Some("pb") => Ok(Tensor::from_onnx(bytes)?),
            _ if image::guess_format(&bytes).is_ok() => picture::decode(&bytes, dtype.unwrap_or(DType::F32), shape),
            _ => bail!("it is no .npy, .pb, PNG or JPEG file"),
        }
    };
    read().with_context(|| format!("cannot read {path:?}"))
}

/// Writes a whole file or none of it.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
    let written = fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, path));
    written.inspect_err(|_| drop(fs::remove_file(&partial))).with_context(|| format!("cannot write {path:?}"))
}

/// A name from a model as a plain file name, neither hidden nor too long.
pub fn safe_name(name: &str) -> String {
    let keep = |(position, c): (usize, char)| match c {
        '.' | '-' if position > 0 => c,
        _ if c.is_alphanumeric() => c,
        _ => '_',
    };
    let safe: String = name.char_indices().take_while(|&(position, _)| position < 200).map(keep).collect();
    if safe.is_empty() { "_".to_owned() } else { safe }
}
