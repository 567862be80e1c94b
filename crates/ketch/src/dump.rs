//! Writing the stages of a compilation to files.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::{fs, io};

use ketch_ir::Graph;

use crate::program::optimize;
use crate::{ErrorKind, Result};

/// Where the stages of one compilation are written, if anywhere.
#[derive(Default)]
pub(crate) struct Dump(Option<PathBuf>);

impl Dump {
    /// An engine's first compilation goes in the folder itself, and later ones in numbered folders within it.
    pub(crate) fn numbered(folder: Option<&Path>, number: usize) -> Self {
        Self(folder.map(|folder| if number == 0 { folder.to_owned() } else { folder.join(format!("shapes-{number}")) }))
    }

    pub(crate) fn write(&self, write: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
        let Some(folder) = &self.0 else { return Ok(()) };
        let written = fs::create_dir_all(folder).and_then(|()| write(folder));
        written.map_err(|error| ErrorKind::Io.because(format_args!("cannot write to {folder:?}: {error}")))
    }

    /// Optimises a graph, writing it before and after.
    pub(crate) fn optimize(&self, imported: &Graph) -> Result<Graph> {
        self.text("imported.txt", imported)?;
        optimize(imported).and_then(|graph| self.text("optimized.txt", &graph).map(|()| graph))
    }

    pub(crate) fn text(&self, file: &str, content: &dyn Display) -> Result<()> {
        self.write(|folder| fs::write(folder.join(file), content.to_string()))
    }
}
