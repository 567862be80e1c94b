//! Internal to Ketch: the command's arguments, files and reports. Use the `ketch` crate; this one changes freely.

#![forbid(unsafe_code)]

mod arguments;
mod commands;
mod detection;
mod files;
mod frigate;
#[cfg(feature = "hub")]
mod hub;
mod inputs;
mod model_file;
mod report;
mod terminal;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use serde_json::json;

use arguments::Arguments;
pub use frigate::Rehearsal;
use report::Report;

/// Carries out the process's command line.
pub fn main() -> ExitCode {
    ketch::isolate_compiler();
    let arguments = Arguments::parse();
    terminal::start_log();
    let report = arguments.command.execute(arguments.json).unwrap_or_else(|error| {
        let message = format!("{error:#}");
        terminal::say(&format!("error: {message}"));
        Report { text: String::new(), json: json!({ "error": message }), succeeded: false }
    });
    let text = if arguments.json { format!("{}\n", report.json) } else { report.text };
    let mut output = io::stdout();
    match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
        // A reader such as `head` may leave early.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            terminal::say(&format!("error: cannot write to standard output: {error}"));
            ExitCode::FAILURE
        }
        _ if report.succeeded => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    }
}
