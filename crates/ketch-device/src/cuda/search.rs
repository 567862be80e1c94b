//! Where NVIDIA's libraries may be.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, iter};

/// The folders to try in order. An empty one stands for the system loader's own search.
pub fn folders(package: &str) -> impl Iterator<Item = PathBuf> {
    let toolkit = |root: &Path| [root.join("lib64"), root.join("lib")];
    let mut folders = Vec::new();
    for root in ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable) {
        folders.extend(toolkit(&root));
    }
    folders.push(PathBuf::new());
    folders.extend(toolkit(Path::new("/usr/local/cuda")));
    for prefix in python_prefixes() {
        folders.extend(pip_folders(&prefix, package));
    }
    folders.extend(variable("CONDA_PREFIX").map(|prefix| prefix.join("lib")));
    let last_resort = iter::once_with(ask_python).flatten().flat_map(|prefix| pip_folders(&prefix, package));
    folders.into_iter().chain(last_resort)
}

/// The root of the `python3` on the path, which only it knows when it is a version manager's script.
fn ask_python() -> Option<PathBuf> {
    let output = Command::new("python3").args(["-I", "-c", "import sys; print(sys.prefix)"]).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim_end().into())
}

/// The entries of a folder whose names start so, in reverse order of name.
fn entries_starting(folder: &Path, start: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(start))
        .map(|entry| entry.path())
        .collect();
    paths.sort_unstable_by(|a, b| b.cmp(a));
    paths
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The roots of the Python installations that the user is likely to mean, found without starting Python.
fn python_prefixes() -> Vec<PathBuf> {
    let mut prefixes: Vec<_> = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable).collect();
    let executable = env::current_exe().ok();
    for start in env::current_dir().iter().chain(&executable) {
        prefixes.extend(start.ancestors().map(|folder| folder.join(".venv")));
    }
    let path = env::var_os("PATH").unwrap_or_default();
    let pythons = env::split_paths(&path).map(|folder| folder.join("python3")).filter(|python| python.is_file());
    // A virtual environment's interpreter is a link to the one that it was made from, and both have packages.
    for program in executable.into_iter().chain(pythons) {
        let target = program.canonicalize().ok();
        prefixes
            .extend([Some(program), target].iter().flatten().filter_map(|file| Some(file.parent()?.parent()?.into())));
    }
    prefixes.extend(env::home_dir().map(|home| home.join(".local")));
    prefixes.push("/usr/local".into());
    prefixes
}

/// CUDA 13's wheels share a folder, and CUDA 12's have one for each package.
fn pip_folders(prefix: &Path, package: &str) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for python in entries_starting(&prefix.join("lib"), "python3") {
        for packages in ["site-packages", "dist-packages"] {
            folders.extend(["cu13", package].map(|name| python.join(packages).join("nvidia").join(name).join("lib")));
        }
    }
    folders
}
