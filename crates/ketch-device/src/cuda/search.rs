//! Where NVIDIA's libraries may be.

use std::iter;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::search::{own_packages, python_packages, python_prefixes, variable};

/// The folders to try in order. An empty one stands for the system loader's own search.
pub fn folders(package: &str) -> impl Iterator<Item = PathBuf> {
    let toolkit = |root: &Path| [root.join("lib64"), root.join("lib")];
    let mut folders = Vec::new();
    for root in ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable) {
        folders.extend(toolkit(&root));
    }
    folders.push(PathBuf::new());
    folders.extend(toolkit(Path::new("/usr/local/cuda")));
    folders.extend(own_packages().into_iter().flat_map(|packages| wheel_folders(&packages, package)));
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

fn pip_folders(prefix: &Path, package: &str) -> Vec<PathBuf> {
    python_packages(prefix).iter().flat_map(|packages| wheel_folders(packages, package)).collect()
}

/// CUDA 13's wheels share a folder, and CUDA 12's have one for each package.
fn wheel_folders(packages: &Path, package: &str) -> [PathBuf; 2] {
    ["cu13", package].map(|name| packages.join("nvidia").join(name).join("lib"))
}
