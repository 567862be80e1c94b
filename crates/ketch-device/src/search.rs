//! Places where any vendor's libraries may be installed.

use std::path::{Path, PathBuf};
use std::{env, fs};

/// The entries of a folder whose names start so, in reverse order of name.
pub fn entries_starting(folder: &Path, start: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(start))
        .map(|entry| entry.path())
        .collect();
    paths.sort_unstable_by(|a, b| b.cmp(a));
    paths
}

pub fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The roots of the Python installations that the user is likely to mean, found without starting Python.
pub fn python_prefixes() -> Vec<PathBuf> {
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

/// The folder into which pip has put this very code, if it is Ketch's Python module.
pub fn own_packages() -> Option<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let module = maps.lines().find_map(|line| line[line.find('/')?..].strip_suffix("/ketch/_native.abi3.so"))?;
    Some(module.into())
}

/// The folders into which pip installs for a Python installation.
pub fn python_packages(prefix: &Path) -> Vec<PathBuf> {
    let pythons = entries_starting(&prefix.join("lib"), "python3").into_iter();
    pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name))).collect()
}
