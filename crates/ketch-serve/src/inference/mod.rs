//! A server of the Open Inference Protocol, over HTTP.
//!
//! A request passes from `connections` through `routes` to `infer`, which reads it as `protocol` says and hands its
//! tensors to `scheduling`. Connections are served by Tokio. Models run on threads of their own.

mod body;
mod connections;
mod infer;
mod limits;
mod metrics;
mod protocol;
mod refusal;
mod rehearsal;
mod routes;
mod scheduling;
mod state;

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ketch::{Model, Options};
use signal_hook::consts::SIGHUP;
use signal_hook::iterator::Signals;
use tokio::sync::watch;

pub use self::limits::Limits;
pub use self::rehearsal::Rehearsal;
use self::scheduling::deployment::{Deployment, Plant};
use self::state::{Hosted, State};
use crate::log;
use crate::served::Compiler;
use crate::stopping::{Stopper, leave_threads};

/// How long stopping waits for the answers in hand after a failure, and then for the models' threads.
const GRACE: Duration = Duration::from_secs(2);

/// A model to serve.
pub struct Source {
    /// What clients call it.
    pub name: String,
    /// As it is now.
    pub model: Model,
    /// Reads its file again.
    pub reopen: Box<dyn Fn() -> Result<Model> + Send>,
}

/// What to serve, and how.
pub struct Settings {
    /// An address and a port.
    pub listen: String,
    /// At least one.
    pub models: Vec<Source>,
    /// Each device's number, with the options to compile for it. There is at least one.
    pub devices: Vec<(usize, Options)>,
    /// Whether those ask for tuning.
    pub tunes: bool,
    /// The most rows in a batch. With one, nothing is joined.
    pub most_rows: usize,
    /// How long a request waits for others to join it.
    pub most_wait: Duration,
    /// The bearer token that requests must have.
    pub token: Option<String>,
    /// What it takes on.
    pub limits: Limits,
}

/// Serves until a signal comes, a model cannot be loaded, or a device is lost.
pub fn serve(settings: Settings) -> Result<()> {
    let Settings { listen, models, devices, tunes, most_rows, most_wait, token, limits } = settings;
    let (stopper, stopped) = Stopper::new();
    stopper.heed_signals()?;
    // Batches' outputs are large and differ in size, and other threads free them.
    ketch_process::keep_trimming_heap()?;
    let limits = Limits { connections: connections::make_room(limits.connections)?, ..limits };
    let state = Arc::new(State::new(models.iter().map(|source| &source.name[..]), limits, token.as_deref())?);
    let runtime = tokio::runtime::Builder::new_multi_thread().thread_name("ketch-http").enable_all().build()?;
    let listener = runtime.block_on(async { connections::listen(&listen) })?;
    let address = listener.local_addr()?;

    let compiler = |(number, options)| (number, Arc::new(Compiler { options, tunes, stopper: stopper.clone() }));
    let devices = devices.into_iter().map(compiler).collect();
    let plant = Arc::new(Plant { devices, most_waiting: limits.queue, most_rows, most_wait });
    let hangups = models.iter().map(|_| Signals::new([SIGHUP])).collect::<Result<Vec<_>, _>>()?;
    if !address.ip().is_loopback() && token.is_none() {
        log("warning: anyone who can reach this address can use the server; --token-file requires a token");
    }
    log(format_args!("listening on http://{address}"));
    for (source, hangups) in models.into_iter().zip(hangups) {
        let (state, plant, stopper) = (state.clone(), plant.clone(), stopper.clone());
        let keep = move || keep_loaded(&state.models[&source.name], source, &plant, hangups, &stopper);
        thread::Builder::new().name("ketch-load".to_owned()).stack_size(8 << 20).spawn(keep)?;
    }
    let ((stop_accepting, stopping), has_drained) = (watch::channel(()), stopper.clone());
    let accepting = connections::accept(listener, state.clone(), stopping);
    runtime.spawn(async move {
        accepting.await;
        has_drained.stop(Ok(()));
    });

    let first = stopped.recv()?;
    _ = stop_accepting.send(());
    let outcome = drain(first, &stopped);
    runtime.shutdown_timeout(GRACE);
    let start = Instant::now();
    while stopper.is_busy() {
        // Each time, since a model that was loading may have become ready.
        state.models.values().for_each(|hosted| hosted.replace(None));
        if start.elapsed() > GRACE {
            leave_threads();
            break;
        }
        thread::sleep(Duration::from_millis(5));
    }
    outcome.inspect(|()| log("stopped"))
}

/// Waits until the requests in hand are answered, or a second signal comes. Gives the first failure.
fn drain(first: Result<()>, stopped: &mpsc::Receiver<Result<()>>) -> Result<()> {
    let outcome = first.and_then(|()| stopped.recv()?);
    if outcome.is_err() {
        let deadline = Instant::now() + GRACE;
        while let Ok(Err(_)) = stopped.recv_timeout(deadline.saturating_duration_since(Instant::now())) {}
    }
    outcome
}

/// Loads a model, and again from its file at each SIGHUP. The version before serves until the new one is ready.
fn keep_loaded(hosted: &Hosted, source: Source, plant: &Plant, mut hangups: Signals, stopper: &Stopper) {
    let Source { name, model, reopen } = source;
    let load = |model: Model| {
        let _busy = stopper.busy();
        Deployment::start(&name, &model, plant, &hosted.metrics).map(|deployment| hosted.replace(Some(deployment)))
    };
    if let Err(error) = load(model).with_context(|| format!("cannot serve {name:?}")) {
        return stopper.stop(Err(error));
    }
    log(format_args!("{name}: serving"));
    for _ in hangups.forever() {
        match reopen().and_then(load) {
            Ok(()) => log(format_args!("{name}: replaced")),
            Err(error) => log(format_args!("error: {name}: stays as it was, since {error:#}")),
        }
    }
}
