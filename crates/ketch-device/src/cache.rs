//! A bounded store on disk for whatever is slow to make and can be made again.
//!
//! An entry is one file: a checksum, then the value. It appears by rename, so there are no locks to leave behind.
//! Entries are spread over folders that are each trimmed alone, so that no write looks at the whole cache.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{env, fmt};

const SHARDS: u8 = 64;
const DEFAULT_LIMIT: u64 = 1 << 30;
/// What a file takes up is rounded up to this.
const DISK_BLOCK: u64 = 4096;
const ENTRY: &str = ".entry";
const UNFINISHED: &str = ".unfinished";
/// How stale an entry's time of last use may get, so that most reads write nothing.
const TOUCH_AFTER: Duration = Duration::from_secs(3600);

/// A digest of everything that a value depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key(pub [u8; 32]);

impl Key {
    /// Digests a list of parts. Start with one that says what kind of value this is.
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut hasher = blake3::Hasher::new();
        for part in parts {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        Self(hasher.finalize().into())
    }

    /// Covers the key too, so that a file under the wrong name counts as damaged.
    fn checksum(&self, value: &[u8]) -> [u8; 32] {
        blake3::keyed_hash(&self.0, value).into()
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&blake3::Hash::from(self.0).to_hex())
    }
}

/// A folder of values that many processes can share. Trouble with it costs only speed.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: Option<PathBuf>,
    limit: u64,
}

/// `KETCH_CACHE`, or else `ketch` in the user's cache folder.
impl Default for Cache {
    fn default() -> Self {
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let user = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        Self { folder: path("KETCH_CACHE").or_else(|| Some(user()?.join("ketch"))), limit: DEFAULT_LIMIT }
    }
}

impl Cache {
    /// A cache in `folder` of at most `limit` bytes.
    pub fn at(folder: impl Into<PathBuf>, limit: u64) -> Self {
        Self { folder: Some(folder.into()), limit }
    }

    /// A cache that keeps nothing.
    pub fn none() -> Self {
        Self { folder: None, limit: 0 }
    }

    /// Where it is.
    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// The value, unless it is absent or damaged.
    pub fn get(&self, key: &Key) -> Option<Vec<u8>> {
        let path = self.shard(key)?.join(format!("{key}{ENTRY}"));
        let file = File::open(&path).ok()?;
        let mut checksum = [0; 32];
        let mut value = Vec::new();
        let read = (&file).read_exact(&mut checksum).and_then(|()| (&file).take(self.share()).read_to_end(&mut value));
        if read.is_err() || checksum != key.checksum(&value) {
            tracing::info!("{} is damaged, and will be rebuilt", path.display());
            return None;
        }
        let used = file.metadata().and_then(|metadata| metadata.modified());
        if used.is_ok_and(|used| used.elapsed().is_ok_and(|age| age > TOUCH_AFTER)) {
            // On a read-only disk nothing is evicted either.
            let _ = file.set_modified(SystemTime::now());
        }
        Some(value)
    }

    /// Stores a value if it can, evicting those that have gone unused for longest.
    pub fn put(&self, key: &Key, value: &[u8]) {
        if let Some(shard) = self.shard(key)
            && let Err(error) = self.write(&shard, key, value)
        {
            tracing::info!("could not write to the cache in {}: {error}", shard.display());
        }
    }

    fn shard(&self, key: &Key) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(format!("{:02x}", key.0[0] % SHARDS)))
    }

    fn share(&self) -> u64 {
        self.limit / u64::from(SHARDS)
    }

    fn write(&self, shard: &Path, key: &Key, value: &[u8]) -> io::Result<()> {
        let checksum = key.checksum(value);
        let size = ((checksum.len() + value.len()) as u64).next_multiple_of(DISK_BLOCK);
        let room = self.share().checked_sub(size).ok_or(io::ErrorKind::FileTooLarge)?;
        fs::create_dir_all(shard)?;
        trim(shard, room)?;
        let mut file = tempfile::Builder::new().suffix(UNFINISHED).tempfile_in(shard)?;
        file.write_all(&checksum)?;
        file.write_all(value)?;
        file.persist(shard.join(format!("{key}{ENTRY}")))?;
        Ok(())
    }
}

/// Keeps the newest files that fit. What a killed writer left ages out like any entry, and others' files stay.
fn trim(shard: &Path, room: u64) -> io::Result<()> {
    let ours = |name: &str| name.ends_with(ENTRY) || name.ends_with(UNFINISHED);
    let mut files: Vec<_> = fs::read_dir(shard)?
        .flatten()
        .filter(|file| file.file_name().to_str().is_some_and(ours))
        .filter_map(|file| {
            let metadata = file.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len().max(1).next_multiple_of(DISK_BLOCK), file.path()))
        })
        .collect();
    files.sort_unstable();
    let mut kept = 0;
    for (_, size, path) in files.iter().rev() {
        kept += size;
        if kept > room {
            // Another process may have removed it first.
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}
