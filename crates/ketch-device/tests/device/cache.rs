//! The disk cache.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ketch_device::{Cache, Key};

/// Each of the cache's 64 folders has room for four small entries.
const SMALL: u64 = 64 * 4 * 4096;

/// Keys that all share a folder.
fn key(number: u8) -> Key {
    Key(std::array::from_fn(|index| if index == 0 { 0 } else { number }))
}

fn files(cache: &Cache) -> Vec<PathBuf> {
    let folders = fs::read_dir(cache.folder().unwrap()).unwrap();
    folders.flat_map(|folder| fs::read_dir(folder.unwrap().path()).unwrap()).map(|file| file.unwrap().path()).collect()
}

fn age(path: &Path, hours: u64) {
    File::open(path).unwrap().set_modified(SystemTime::now() - Duration::from_secs(3600 * hours)).unwrap();
}

#[test]
fn keys_depend_on_where_parts_divide() {
    assert_ne!(Key::of(&[b"ab", b"c"]), Key::of(&[b"a", b"bc"]));
}

#[test]
fn a_damaged_entry_is_absent_until_put_again() {
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::at(folder.path(), SMALL);
    cache.put(&key(2), b"other");
    let other = files(&cache).remove(0);
    let misplaced = fs::read(&other).unwrap();
    fs::remove_file(other).unwrap();
    cache.put(&key(1), b"value");
    let path = files(&cache).remove(0);
    let good = fs::read(&path).unwrap();
    for damaged in [&[], &good[..20], &good[..good.len() - 1], &[&good[..], b"!"].concat(), &misplaced] {
        fs::write(&path, damaged).unwrap();
        assert_eq!(cache.get(&key(1)), None);
        cache.put(&key(1), b"value");
        assert_eq!(cache.get(&key(1)).unwrap(), b"value");
    }
}

#[test]
fn the_least_recently_used_go_first() {
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::at(folder.path(), SMALL);
    for number in 0..4 {
        cache.put(&key(number), &[number]);
        age(files(&cache).iter().max().unwrap(), 10 - u64::from(number));
    }
    let shard = files(&cache)[0].parent().unwrap().to_owned();
    let [left_by_a_killed_writer, foreign] = [".tmp.unfinished", "notes.txt"].map(|name| shard.join(name));
    for path in [&left_by_a_killed_writer, &foreign] {
        fs::write(path, "half").unwrap();
        age(path, 20);
    }
    cache.get(&key(0)).unwrap();
    cache.put(&key(4), &[4]);
    cache.put(&key(5), &[5; 20_000]);
    assert_eq!([0, 1, 2, 3, 4, 5].map(|n| cache.get(&key(n)).is_some()), [true, false, true, true, true, false]);
    assert!(!left_by_a_killed_writer.exists() && foreign.exists());
}

#[test]
fn a_folder_that_cannot_be_written_is_an_empty_cache() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let cache = Cache::at(file.path().join("cache"), SMALL);
    cache.put(&key(0), b"value");
    assert_eq!(cache.get(&key(0)), None);
}

#[test]
fn readers_never_miss_or_see_half_of_an_entry_that_is_being_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let open = || Cache::at(folder.path(), 1 << 30);
    open().put(&key(0), &[0; 100_000]);
    std::thread::scope(|scope| {
        for writer in 0..4 {
            scope.spawn(move || {
                for _ in 0..50 {
                    open().put(&key(0), &[writer; 100_000]);
                    let value = open().get(&key(0)).unwrap();
                    assert_eq!(value, [value[0]; 100_000]);
                }
            });
        }
    });
    assert_eq!(files(&open()).len(), 1);
}
