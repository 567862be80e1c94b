//! Tensors in files.

pub mod npy;
pub mod picture;

use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail};
use ketch::{DType, Extent, Tensor};

/// Reads a tensor in the format that the content shows. A picture is made to fit the type and shape.
pub fn read_tensor(
    path: &Path,
    dtype: Option<DType>,
    shape: Option<&[Extent]>,
    pixels: &picture::Pixels,
) -> Result<Tensor> {
    let read = || {
        let bytes = fs::read(path)?;
        match path.extension().and_then(|extension| extension.to_str()) {
            _ if bytes.starts_with(npy::MAGIC) => npy::decode(&bytes),
            Some("pb") => Ok(Tensor::from_onnx(bytes)?),
            _ if image::guess_format(&bytes).is_ok() => {
                picture::tensor(&picture::decode(&bytes)?, dtype.unwrap_or(DType::F32), shape, pixels)
            }
            _ => bail!("it is no .npy, .pb, PNG, JPEG or WebP file"),
        }
    };
    read().with_context(|| format!("cannot read {path:?}"))
}

/// Writes a whole file or none of it.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let partial = path.with_added_extension(format!("{}.partial", std::process::id()));
    let written = fs::File::create(&partial).and_then(|mut file| file.write_all(bytes).and(file.sync_all()));
    let written = written.and_then(|()| fs::rename(&partial, path));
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

/// A text file's content: UTF-16 if a byte order mark says so, or else UTF-8, or else Latin-1.
pub fn text(bytes: &[u8]) -> String {
    let wide = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, ..] => wide(u16::from_le_bytes),
        [0xfe, 0xff, ..] => wide(u16::from_be_bytes),
        _ => str::from_utf8(bytes).map_or_else(|_| bytes.iter().copied().map(char::from).collect(), str::to_owned),
    }
}
