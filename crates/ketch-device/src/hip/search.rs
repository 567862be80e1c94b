//! Where AMD's libraries may be.

use std::fs;
use std::path::{Path, PathBuf};

use libloading::Library;

use crate::library::reason;
use crate::search::{entries_starting, python_packages, python_prefixes, variable};

/// The folders to try in order. An empty one stands for the system loader's own search.
fn folders() -> Vec<PathBuf> {
    let lib = |root: PathBuf| root.join("lib");
    let mut folders: Vec<_> = variable("ROCM_PATH").map(lib).into_iter().collect();
    folders.extend([PathBuf::new(), lib("/opt/rocm".into())]);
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
    let mut broken = String::new();
    for folder in folders() {
        let by_loader = folder.as_os_str().is_empty();
        let paths = versions.iter().map(|major| folder.join(format!("lib{name}.so.{major}")));
        for path in paths.filter(|path| by_loader || path.exists()) {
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
    let holds_function = |line: &&str| {
        let mut bounds = line.split(['-', ' ']).map(|bound| usize::from_str_radix(bound, 16).unwrap_or(0));
        (bounds.next().unwrap_or(0)..bounds.next().unwrap_or(0)).contains(&function)
    };
    let mappings = fs::read_to_string("/proc/self/maps").ok()?;
    let line = mappings.lines().find(holds_function)?;
    Some(line[line.find('/')?..].into())
}
