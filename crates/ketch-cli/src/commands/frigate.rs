//! `ketch frigate`.

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use serde_json::json;

use crate::arguments::{Compiling, size};
use crate::frigate::{self, Endpoint, Models};
use crate::model_file::ModelFile;
use crate::report::Report;

#[derive(Args)]
pub struct Frigate {
    /// Where to listen: tcp://ADDRESS:PORT or ipc://PATH. The protocol has no authentication.
    #[arg(long, value_name = "URL", default_value = "tcp://127.0.0.1:5555")]
    endpoint: Endpoint,
    /// Serve a model of this machine's, under the file name in Frigate's configuration; may be repeated
    #[arg(long, value_name = "NAME=MODEL", value_parser = named_model)]
    model: Vec<(String, PathBuf)>,
    /// Where uploads are kept [default: ~/.local/share/ketch/frigate]
    #[arg(long, value_name = "DIR")]
    upload_dir: Option<PathBuf>,
    /// The largest upload
    #[arg(long, value_name = "SIZE", default_value = "512M", value_parser = size)]
    max_upload: usize,
    /// Refuse new uploads
    #[arg(long, conflicts_with = "max_upload")]
    no_uploads: bool,
    #[command(flatten)]
    compiling: Compiling,
}

fn named_model(text: &str) -> Result<(String, PathBuf), &'static str> {
    let split = text.split_once('=').map(|(name, path)| (name.to_owned(), path.into()));
    split.ok_or("expected a name and a model, such as yolo.onnx=models/yolo.ketch")
}

impl Frigate {
    pub fn execute(self) -> Result<Report> {
        let data = env::var_os("XDG_DATA_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
        let data = data.or_else(|| Some(env::home_dir()?.join(".local/share")));
        let folder = self.upload_dir.or_else(|| Some(data?.join("ketch/frigate")));
        let options = self.compiling.options();
        frigate::check_target(&options, self.compiling.target)?;
        let most_bytes = (!self.no_uploads).then_some(self.max_upload);
        let models = Models::new(folder.context("there is no home folder: give --upload-dir")?, most_bytes, options);
        for (name, model) in self.model {
            models.serve_own(&name, ModelFile { model }.open()?)?;
        }
        frigate::serve(&self.endpoint, models).map(|()| Report::success(String::new(), json!({ "stopped": true })))
    }
}
