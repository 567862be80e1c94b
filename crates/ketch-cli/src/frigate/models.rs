//! The models that the server has: on disk, compiling, or ready.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use ketch::{DType, Engine, Extent, Model, Options, Tensor};

use super::log;
use crate::files::picture;
use crate::{detection, files};

/// Uploads on disk, and those in memory that no client is using.
const MOST_UPLOADS: usize = 32;
const MOST_IDLE: usize = 2;

/// A model that has been read. It compiles in the background.
pub struct Served {
    pub name: String,
    engine: Mutex<Option<ketch::Result<Engine>>>,
    compiled: Condvar,
}

struct Entry {
    served: Arc<Served>,
    /// When a client last asked for it. One that the command line gave has none, and stays.
    asked: Option<Instant>,
}

pub struct Models {
    folder: PathBuf,
    /// None if uploads are off.
    pub most_bytes: Option<usize>,
    options: Options,
    /// By [`key`].
    entries: Mutex<HashMap<String, Entry>>,
    /// Held by each thread that compiles.
    compiling: Arc<()>,
}

/// A name never becomes a path: its digest does.
fn key(name: &str) -> String {
    format!("{}.onnx", blake3::hash(name.as_bytes()).to_hex())
}

impl Served {
    /// Its engine, unless it is still compiling after this long.
    pub fn engine(&self, patience: Duration) -> Option<ketch::Result<Engine>> {
        let engine = self.engine.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = self.compiled.wait_timeout_while(engine, patience, |engine| engine.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.clone()
    }

    fn has_failed(&self) -> bool {
        matches!(self.engine(Duration::ZERO), Some(Err(_)))
    }
}

impl Models {
    pub fn new(folder: PathBuf, most_bytes: Option<usize>, options: Options) -> Self {
        Self { folder, most_bytes, options, entries: Mutex::default(), compiling: Arc::default() }
    }

    fn entries(&self) -> MutexGuard<'_, HashMap<String, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_compiling(&self) -> bool {
        Arc::strong_count(&self.compiling) > 1
    }

    pub fn serve_own(&self, name: &str, model: Model) -> Result<()> {
        let served = self.start(name, model).with_context(|| format!("cannot serve {name:?}"))?;
        self.entries().insert(key(name), Entry { served, asked: None });
        Ok(())
    }

    fn uploads(&self) -> Vec<String> {
        let names = fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|file| file.file_name());
        let is_key = |name: &String| name.strip_suffix(".onnx").is_some_and(|hex| blake3::Hash::from_hex(hex).is_ok());
        names.filter_map(|name| name.into_string().ok()).filter(is_key).collect()
    }

    /// The keys of all that it could serve.
    pub fn keys(&self) -> Vec<String> {
        let (mut keys, entries) = (self.uploads(), self.entries());
        keys.retain(|key| !entries.contains_key(key));
        keys.into_iter().chain(entries.keys().cloned()).collect()
    }

    pub fn find(&self, name: &str) -> Result<Option<Arc<Served>>> {
        self.find_by_key(&key(name), name)
    }

    /// An upload that failed to compile is tried again, since memory may have been short.
    pub fn find_by_key(&self, key: &str, name: &str) -> Result<Option<Arc<Served>>> {
        let mut entries = self.entries();
        if let Some(entry) = entries.get_mut(key).filter(|entry| entry.asked.is_none() || !entry.served.has_failed()) {
            entry.asked = entry.asked.map(|_| Instant::now());
            return Ok(Some(entry.served.clone()));
        }
        let path = self.folder.join(key);
        let open = || Ok(keep(&mut entries, key, self.start(name, read_upload(fs::read(&path)?)?)?));
        path.exists().then(open).transpose()
    }

    pub fn upload(&self, name: &str, content: &[u8]) -> Result<Arc<Served>> {
        let (key, most_bytes) = (key(name), self.most_bytes.context("uploads are turned off")?);
        ensure!(content.len() <= most_bytes, "it is larger than --max-upload");
        let (model, mut entries, uploads) = (read_upload(content.to_vec())?, self.entries(), self.uploads());
        ensure!(entries.get(&key).is_none_or(|entry| entry.asked.is_some()), "that name belongs to a --model");
        let has_room = uploads.len() < MOST_UPLOADS || uploads.contains(&key);
        ensure!(has_room, "{:?} already holds {MOST_UPLOADS} models: remove some", self.folder);
        fs::create_dir_all(&self.folder).with_context(|| format!("cannot create {:?}", self.folder))?;
        files::write(&self.folder.join(&key), content)?;
        log(format_args!("{name}: saved as {:?}", self.folder.join(&key)));
        Ok(keep(&mut entries, &key, self.start(name, model)?))
    }

    fn start(&self, name: &str, model: Model) -> Result<Arc<Served>> {
        let blank = blank_inputs(&model)?;
        let served = Arc::new(Served { name: name.to_owned(), engine: Mutex::default(), compiled: Condvar::new() });
        let (own, options, compiling, start) =
            (served.clone(), self.options.clone(), self.compiling.clone(), Instant::now());
        let compile = move || {
            // A run compiles what only data reveals, such as the part after a NonMaxSuppression.
            let warm =
                |engine: Engine| blank.map_or(Ok(()), |blank| engine.session()?.run(blank).map(drop)).map(|()| engine);
            let engine = model.compile(&options).and_then(warm);
            match &engine {
                Ok(engine) => {
                    log(format_args!("{}: ready on {} after {:.1?}", own.name, engine.device_name(), start.elapsed()))
                }
                Err(error) => log(format_args!("error: {}: {error}", own.name)),
            }
            *own.engine.lock().unwrap_or_else(PoisonError::into_inner) = Some(engine);
            own.compiled.notify_all();
            drop((own, compiling));
        };
        thread::Builder::new().name("frigate-compile".to_owned()).stack_size(8 << 20).spawn(compile)?;
        Ok(served)
    }
}

/// Adds an upload, and frees the idle ones that were asked for longest ago.
fn keep(entries: &mut HashMap<String, Entry>, key: &str, served: Arc<Served>) -> Arc<Served> {
    entries.insert(key.to_owned(), Entry { served: served.clone(), asked: Some(Instant::now()) });
    let idle = entries.iter().filter(|(_, entry)| Arc::strong_count(&entry.served) == 1);
    let mut idle: Vec<_> = idle.filter_map(|(key, entry)| Some((entry.asked?, key.clone()))).collect();
    idle.sort_unstable();
    idle.iter().rev().skip(MOST_IDLE).for_each(|(_, key)| drop(entries.remove(key)));
    served
}

/// From bytes, a model cannot refer to other files. Reading a saved engine loads none of its code.
fn read_upload(content: Vec<u8>) -> Result<Model> {
    let model = Model::from_bytes(content)?;
    ensure!(model.saved_options().is_none(), "it is a saved engine, which holds code: upload the ONNX file");
    detection::picture_input(&model)?;
    Ok(model)
}

/// A black frame, unless the model leaves its size free.
fn blank_inputs(model: &Model) -> Result<Option<Vec<(String, Tensor)>>> {
    let declared = detection::picture_input(model)?.shape.as_deref();
    let (Some(shape), [Some(width), Some(height)]) = (declared, picture::size_of(declared)?) else { return Ok(None) };
    let shape: Vec<_> = shape.iter().map(|extent| if let Extent::Fixed(size) = extent { *size } else { 1 }).collect();
    let bytes = shape.iter().fold(1, |count: usize, &size| count.saturating_mul(size));
    ensure!(bytes <= super::client::MOST_FRAME_BYTES, "its input, of {shape:?}, is larger than any frame");
    detection::feed(model, &Tensor::zeros(DType::U8, &shape)?, [width, height]).map(Some)
}
