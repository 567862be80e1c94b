//! Where AMD's libraries may be.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use libloading::Library;

use crate::library::reason;
use crate::search::{entries_starting, own_packages, python_packages, python_prefixes, variable};

/// The files that this process has mapped, each with its addresses. Links are followed.
fn mappings() -> Vec<(Range<usize>, PathBuf)> {
    let parse = |line: &str| {
        let mut bounds = line.split(['-', ' ']).map(|bound| usize::from_str_radix(bound, 16).ok());
        Some((bounds.next()??..bounds.next()??, line[line.find('/')?..].into()))
    };
    String::from_utf8_lossy(&fs::read("/proc/self/maps").unwrap_or_default()).lines().filter_map(parse).collect()
}

/// The copy of a library that this process has loaded already, under any version's name or none.
fn loaded(name: &str) -> Option<PathBuf> {
    let start = format!("lib{name}.so");
    let is_named = |file: &PathBuf| file.file_name().is_some_and(|own| own.to_string_lossy().starts_with(&start));
    mappings().into_iter().map(|(_, file)| file).find(is_named)
}

/// The files to try in order. A bare name is left to the system loader's own search.
///
/// A second runtime would know none of the first one's streams and memory. So what is loaded comes first, as PyTorch's
/// own ROCm is, and then the other libraries beside that. PyTorch's wheels leave the version out of their names.
pub fn candidates(name: &str, versions: &[u32]) -> Vec<PathBuf> {
    let versioned = |folder: &Path| -> Vec<_> {
        versions.iter().map(|major| folder.join(format!("lib{name}.so.{major}"))).collect()
    };
    let in_use = ["hiprtc", "amdhip64"].into_iter().filter_map(|other| Some(loaded(other)?.parent()?.to_owned()));
    let beside = |folder: PathBuf| [versioned(&folder), vec![folder.join(format!("lib{name}.so"))]].concat();
    let mut files: Vec<_> = loaded(name).into_iter().chain(in_use.flat_map(beside)).collect();
    files.extend(variable("ROCM_PATH").iter().flat_map(|root| versioned(&root.join("lib"))));
    // The PyTorch beside Ketch's Python module may yet be imported.
    files.extend(own_packages().into_iter().flat_map(|packages| beside(packages.join("torch/lib"))));
    files.extend(system_folders().iter().flat_map(|folder| versioned(folder)));
    files
}

/// An empty one stands for the system loader's own search.
fn system_folders() -> Vec<PathBuf> {
    let lib = |root: PathBuf| root.join("lib");
    let mut folders = vec![PathBuf::new(), lib("/opt/rocm".into())];
    folders.extend(entries_starting(Path::new("/opt"), "rocm-").into_iter().map(lib));
    folders.extend(variable("CONDA_PREFIX").map(lib));
    // AMD's wheels.
    let packages = python_prefixes().into_iter().flat_map(|prefix| python_packages(&prefix));
    folders.extend(packages.flat_map(|folder| entries_starting(&folder, "_rocm_sdk_")).map(lib));
    folders
}

/// Loads the first `lib{name}.so.N` whose functions `read` finds, and keeps it loaded for good.
///
/// If there is none, the error has what was wrong with each that was found, or else is empty.
pub fn find<T>(name: &str, versions: &[u32], read: impl Fn(&Library) -> Result<T, &'static str>) -> Result<T, String> {
    find_among(candidates(name, versions), read)
}

/// The same, for the first of these files.
pub fn find_among<T>(files: Vec<PathBuf>, read: impl Fn(&Library) -> Result<T, &'static str>) -> Result<T, String> {
    let mut broken = String::new();
    for path in files {
        let by_loader = path.parent() == Some(Path::new(""));
        if by_loader || path.exists() {
            // SAFETY: loading AMD's libraries has no precondition.
            let library = unsafe { Library::new(&path) }.map_err(|error| reason(&error));
            // They start threads and set exit handlers, and so must not be unloaded.
            let library = library.map(|library| &*Box::leak(Box::new(library)));
            let lacks = |function| format!("{} lacks {function}", path.display());
            match library.and_then(|library| read(library).map_err(lacks)) {
                Ok(found) => {
                    tracing::debug!("using {}", path.display());
                    return Ok(found);
                }
                Err(why) if by_loader && why.starts_with(&format!("{}: cannot open", path.display())) => {}
                Err(why) => broken += &format!(" ({why})"),
            }
        }
    }
    Err(broken)
}

/// The file that a function was loaded from, with links followed.
pub fn file_of(function: usize) -> Option<PathBuf> {
    mappings().into_iter().find(|(addresses, _)| addresses.contains(&function)).map(|(_, file)| file)
}
