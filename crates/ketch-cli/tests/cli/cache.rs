//! The cache, shared by real processes.

use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::time::Duration;
use std::{fs, thread};

use crate::{Finished, Folder};

const KERNELS: usize = 12;

/// Each output has a size, and so a kernel, of its own.
fn folder() -> Folder {
    let nodes = (1..=KERNELS).map(|size| format!("input x{size} f32[{size}]; y{size} = Exp x{size}; output y{size}"));
    Folder::with_model(&nodes.collect::<Vec<_>>().join("; "))
}

/// An engine holds its kernels, so equal files mean that every kernel was right.
fn start(folder: &Folder, engine: &str) -> Child {
    let mut command = folder.command(&format!("compile m.onnx --arch sm_80 -o {engine}"));
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// A damaged entry would be reported.
fn finish_quietly(child: Child) {
    let done = Finished::from(child.wait_with_output().unwrap());
    assert_eq!((done.status, done.errors.as_str()), (0, ""));
}

fn entries(folder: &Folder) -> Vec<PathBuf> {
    let list = |path: PathBuf| fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    let files = list(folder.0.path().join("cache")).flat_map(list);
    files.filter(|path| path.extension().is_some_and(|extension| extension == "entry")).collect()
}

/// What a process alone with an empty cache writes.
fn expected() -> Vec<u8> {
    let alone = folder();
    finish_quietly(start(&alone, "m.ketch"));
    alone.read("m.ketch")
}

#[test]
fn processes_fill_one_cache_together() {
    let (folder, expected) = (folder(), expected());
    let engines = ["a.ketch", "b.ketch", "same.ketch", "same.ketch", "same.ketch"];
    engines.map(|engine| start(&folder, engine)).into_iter().for_each(finish_quietly);
    finish_quietly(start(&folder, "warm.ketch"));
    assert!(engines.iter().chain(&["warm.ketch"]).all(|engine| folder.read(engine) == expected));
    assert_eq!(entries(&folder).len(), KERNELS);
}

#[test]
fn killed_processes_leave_a_cache_that_works() {
    let (folder, expected) = (folder(), expected());
    let mut killed = 0;
    // Each dies as soon as it has added an entry, while its other threads are making theirs.
    while let before @ ..KERNELS = entries(&folder).len() {
        let mut child = start(&folder, "m.ketch");
        while entries(&folder).len() == before && child.try_wait().unwrap().is_none() {
            thread::sleep(Duration::from_micros(200));
        }
        let status = child.kill().and_then(|()| child.wait()).unwrap();
        killed += usize::from(status.code().is_none());
        assert!(entries(&folder).len() > before, "{status}");
        assert!(!folder.0.path().join("m.ketch").exists() || folder.read("m.ketch") == expected);
    }
    assert!(killed > 0);
    finish_quietly(start(&folder, "m.ketch"));
    assert!(folder.read("m.ketch") == expected);

    // A power cut, unlike a kill, can leave an entry short.
    entries(&folder).iter().for_each(|entry| fs::write(entry, &fs::read(entry).unwrap()[..100]).unwrap());
    assert!(Finished::from(start(&folder, "m.ketch").wait_with_output().unwrap()).errors.contains("will be rebuilt"));
    finish_quietly(start(&folder, "again.ketch"));
    assert!(folder.read("m.ketch") == expected && folder.read("again.ketch") == expected);
}
