//! The `ketch` command, as a user runs it.

mod cache;
mod cases;
mod engines;
mod formats;
mod limits;
mod memory;
mod mistakes;
mod names;
mod reports;

use std::fs;
use std::process::{Command, Output};

use ketch_onnx::encode_tensor;
use ketch_onnx::testing::{Sketch, tensor};
use serde_json::Value;
use tempfile::TempDir;

/// An empty working folder, with a space and an accent in its name.
struct Folder(TempDir);

struct Finished {
    status: i32,
    output: String,
    errors: String,
}

impl From<Output> for Finished {
    fn from(done: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { status: done.status.code().unwrap(), output: text(done.stdout), errors: text(done.stderr) }
    }
}

impl Folder {
    /// The folder holds the model as `m.onnx`.
    fn with_model(text: &str) -> Self {
        let folder = Self(tempfile::Builder::new().prefix("café ").tempdir().unwrap());
        folder.write("m.onnx", Sketch::new(17, text).bytes());
        folder
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and(fs::write(path, content)).unwrap();
    }

    fn write_tensor(&self, name: &str, text: &str) {
        self.write(name, encode_tensor("", &tensor(text)));
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).expect(name)
    }

    /// With its cache in the folder `cache`.
    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ketch"));
        command.current_dir(self.0.path()).env("KETCH_CACHE", self.0.path().join("cache")).env_remove("KETCH_LOG");
        command.args(arguments.split(' '));
        command
    }

    fn ketch(&self, arguments: &str) -> Finished {
        self.command(arguments).output().unwrap().into()
    }

    /// The standard output of a command that must succeed.
    fn output(&self, arguments: &str) -> String {
        let done = self.ketch(arguments);
        assert_eq!(done.status, 0, "{arguments}: {}{}", done.output, done.errors);
        done.output
    }

    fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.output(&format!("{arguments} --json"))).unwrap()
    }
}
