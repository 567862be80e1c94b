//! `ketch serve`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use ketch_serve::inference::{self, Limits, Settings, Source};
use serde_json::json;

use crate::files;
use crate::model_file::ModelFile;
use crate::options::{Compiling, several_devices, size};
use crate::report::Report;
use crate::shapes::Shapes;

/// Longer than any process lives, and short enough to add to a clock.
const LONGEST_TIME: Duration = Duration::from_secs(1 << 30);

#[derive(Args)]
#[command(mut_arg("device", |device| {
    device.value_parser(several_devices).value_name("N,...").help("The GPUs to spread requests over, such as 0,1")
}))]
pub struct Serve {
    /// An .onnx file, a saved .ketch engine, or hf:OWNER/REPO/PATH. With no NAME, it is the file's, less the extension.
    #[arg(required = true, value_name = "[NAME=]MODEL")]
    models: Vec<String>,
    /// Where to listen
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:8000")]
    listen: String,
    /// Join waiting requests of like shape, up to this many rows
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=4096))]
    max_batch: u16,
    /// How many microseconds a request waits for others to join it
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_wait_us: u32,
    /// Require the bearer token that is in this file
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Move a limit: body, json or memory in bytes, queue or connections, or idle, stall or time in seconds; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = limit)]
    limit: Vec<String>,
    #[command(flatten)]
    shapes: Shapes,
    #[command(flatten)]
    compiling: Compiling,
}

fn limit(text: &str) -> Result<String, &'static str> {
    with_limit(Limits::default(), text).map(|_| text.to_owned())
}

fn with_limit(limits: Limits, setting: &str) -> Result<Limits, &'static str> {
    let (name, value) = setting.split_once('=').unwrap_or_default();
    let count = || value.parse().ok().filter(|&count| count > 0).ok_or("expected a whole number above 0");
    let seconds = || {
        let time = value.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        time.filter(|time| !time.is_zero())
            .map(|time| time.min(LONGEST_TIME))
            .ok_or("expected a number of seconds above 0")
    };
    Ok(match name {
        "body" => Limits { body: size(value)?, ..limits },
        "json" => Limits { json: size(value)?, ..limits },
        "memory" => Limits { memory: size(value)?, ..limits },
        "queue" => Limits { queue: count()?, ..limits },
        "connections" => Limits { connections: count()?, ..limits },
        "idle" => Limits { idle: seconds()?, ..limits },
        "stall" => Limits { stall: seconds()?, ..limits },
        "time" => Limits { time: seconds()?, ..limits },
        _ => {
            return Err("expected NAME=VALUE, with one of body, json, memory, queue, connections, idle, stall or time");
        }
    })
}

/// A path may have an equals sign too.
fn source(text: &str) -> Result<Source> {
    let named = text.split_once('=').filter(|(name, _)| !name.contains('/') && !Path::new(text).exists());
    let file = ModelFile { model: named.map_or(text, |(_, path)| path).into() };
    let name = named.map(|(name, _)| name).or_else(|| file.model.file_stem()?.to_str()).unwrap_or_default();
    ensure!(!["", ".", ".."].contains(&name), "{text:?} gives no name for a model: write NAME=MODEL");
    Ok(Source { name: name.to_owned(), model: file.open()?, reopen: Box::new(move || file.open()) })
}

fn read_token(path: &Path) -> Result<String> {
    let token = files::read_text(path).with_context(|| format!("cannot read the token in {path:?}"))?.trim().to_owned();
    let is_token = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(is_token, "{path:?} must hold one token, of ASCII letters, digits and punctuation");
    Ok(token)
}

impl Serve {
    pub fn execute(self) -> Result<Report> {
        ensure!(
            self.shapes.is_empty() || self.models.len() == 1,
            "--shape and --prepare are for one model: with several, save each as an engine that has its shapes"
        );
        // Waking from a wait for the GPU can take as long as a small model's run.
        let options = self.shapes.added_to(self.compiling.options()).spin(true);
        let devices = match &self.compiling.device {
            Some(numbers) => numbers.0.iter().map(|&number| (number, options.clone().device(number))).collect(),
            None => vec![(0, options)],
        };
        devices.iter().try_for_each(|(_, options)| ketch_serve::check_target(options, self.compiling.target))?;
        let limits = self.limit.iter().try_fold(Limits::default(), |limits, setting| with_limit(limits, setting));
        let settings = Settings {
            listen: self.listen,
            token: self.token_file.as_deref().map(read_token).transpose()?,
            models: self.models.iter().map(|text| source(text)).collect::<Result<_>>()?,
            devices,
            tunes: self.compiling.tune,
            most_rows: self.max_batch.into(),
            most_wait: Duration::from_micros(self.max_wait_us.into()),
            limits: limits.map_err(anyhow::Error::msg)?,
        };
        inference::serve(settings).map(|()| Report::success(String::new(), json!({ "stopped": true })))
    }
}
