//! The cache, shared by real processes.

use std::os::unix::fs::PermissionsExt;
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
fn the_cache_is_private_and_one_that_others_can_write_to_is_not_used() {
    let folder = Folder::with_model("input x f32[2]; y = Exp x; output y");
    let (cache, compile) = (folder.0.path().join("cache"), "compile m.onnx --target sim -o m.ketch");
    folder.output(compile);
    let entry = entries(&folder).remove(0);
    for path in [&cache, entry.parent().unwrap(), &entry] {
        let private = fs::metadata(path).unwrap().permissions();
        assert_eq!(private.mode() & 0o077, 0, "{path:?}");
        fs::set_permissions(path, fs::Permissions::from_mode(private.mode() | 0o020)).unwrap();
        let before = fs::metadata(&entry).unwrap().modified().unwrap();
        let done = folder.ketch(compile);
        let is_rewritten = fs::metadata(&entry).unwrap().modified().unwrap() != before;
        assert_eq!((done.status, done.errors.matches("others can write").count()), (0, usize::from(*path != entry)));
        assert_eq!(is_rewritten, *path == entry, "{path:?}");
        fs::set_permissions(path, private).unwrap();
    }
}

#[test]
fn the_users_own_cache_is_closed_to_their_group_and_kept() {
    let folder = Folder::with_model("input x f32[2]; y = Exp x; output y");
    let (cache, compile) = (folder.0.path().join("cache"), "compile m.onnx --target sim -o m.ketch");
    folder.output(compile);
    for path in [&cache, entries(&folder)[0].parent().unwrap()] {
        fs::set_permissions(path, fs::Permissions::from_mode(0o775)).unwrap();
    }
    let own = folder.0.path().join("ketch");
    fs::rename(cache, &own).unwrap();
    let done =
        folder.command(compile).env_remove("KETCH_CACHE").env("XDG_CACHE_HOME", folder.0.path()).output().unwrap();
    assert!(done.status.success() && done.stderr.is_empty(), "{done:?}");
    assert_eq!(fs::metadata(own).unwrap().permissions().mode() & 0o777, 0o700);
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

#[test]
fn kernels_compiled_in_further_processes_are_the_same() {
    let compile = |threads: &str| {
        let folder = folder();
        let mut command = folder.command("compile m.onnx --arch sm_80 -o m.ketch");
        let done =
            Finished::from(command.env("RAYON_NUM_THREADS", threads).env("KETCH_LOG", "debug").output().unwrap());
        assert_eq!(done.status, 0, "{}", done.errors);
        (done.errors.contains("started a compiler's process"), folder.read("m.ketch"))
    };
    let ((alone_has_children, alone), (has_children, together)) = (compile("1"), compile("6"));
    assert!(has_children && !alone_has_children && alone == together);
}
