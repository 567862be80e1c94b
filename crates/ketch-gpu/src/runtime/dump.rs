//! Writes out all that a plan runs, for people and for other tools.

use std::path::Path;
use std::{fs, io};

use serde_json::{Value, json};

use super::text::kernel_names;
use super::{Action, Code, Compiler, Layout};
use crate::plan::Argument;

/// Writes `plan.txt`, `launches.json`, and under `kernels` each kernel's full source and, if `code` has it, its code.
pub fn dump(folder: &Path, layout: &Layout, compiler: &Compiler, code: &Code) -> io::Result<()> {
    let kernels = folder.join("kernels");
    fs::create_dir_all(&kernels)?;
    fs::write(folder.join("plan.txt"), layout.to_string())?;
    let names = kernel_names(&layout.plan);
    let (source_extension, code_extension) = compiler.toolchain.extensions();
    for (kernel, name) in &names {
        let path = kernels.join(name);
        fs::write(path.with_extension(source_extension), compiler.toolchain.text(&compiler.request(kernel)))?;
        if let Some(code) = code.get(&compiler.key(kernel)) {
            fs::write(path.with_extension(code_extension), code)?;
        }
    }
    let argument = |argument: &Argument| match argument {
        Argument::Size(size) => json!({ "size": size.hint() }),
        Argument::Pointer { buffer, offset } => {
            json!({ "buffer": buffer.0, "name": layout.plan.buffers[buffer.0].name, "offset": offset })
        }
        Argument::Boxes(matrix, box_rows) => json!({
            "buffer": matrix.buffer.0,
            "name": layout.plan.buffers[matrix.buffer.0].name,
            "offset": matrix.offset,
            "rows": matrix.rows.hint(),
            "row_bytes": matrix.row_bytes,
            "stride": matrix.stride,
            "box_rows": box_rows,
        }),
    };
    let launch = |&(stream, action): &(usize, Action)| {
        let Action::Run(index) = action else { return None };
        let step = &layout.plan.steps[index];
        let Some(launch) = step.launch() else {
            return Some(json!({ "step": index, "name": step.name, "stream": stream, "work": step.work.to_string() }));
        };
        Some(json!({
            "step": index,
            "name": step.name,
            "stream": stream,
            "kernel": names[&launch.kernel],
            "entry": launch.kernel.entry,
            "grid": launch.grid.each_ref().map(|size| size.hint()),
            "threads": launch.threads,
            "cluster": launch.cluster,
            "shared_bytes": launch.shared_bytes,
            "early": launch.early,
            "arguments": launch.arguments.iter().map(argument).collect::<Value>(),
        }))
    };
    let launches: Value = layout.schedule.actions.iter().filter_map(launch).collect();
    fs::write(folder.join("launches.json"), format!("{launches:#}\n"))
}
