//! `ketch completions`.

use clap::CommandFactory;
use clap_complete::Shell;
use serde_json::json;

use crate::arguments::Arguments;
use crate::report::Report;

pub fn execute(shell: Shell) -> Report {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "ketch", &mut script);
    let script = String::from_utf8_lossy(&script).into_owned();
    Report::success(script.clone(), json!({ "script": script }))
}
