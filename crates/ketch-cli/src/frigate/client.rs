//! One client's conversation, in Frigate's detector protocol.

use std::io;
use std::sync::{Arc, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use ketch::{DType, ErrorKind, Extent, Session, Tensor};
use serde::Deserialize;
use serde_json::json;
use socket2::Socket;

use super::latency::Latency;
use super::models::Served;
use super::zmtp::{Connection, Request};
use super::{Server, log};
use crate::detection::{self, Detection, Filter, Kind};
use crate::files::picture;

pub const MOST_FRAME_BYTES: usize = 64 << 20;
const MOST_HEADER_BYTES: usize = 4096;
/// Frigate gives up on a handshake for good after 30 s, so a slow compilation is reported as loaded before that.
const HANDSHAKE: Duration = Duration::from_secs(20);
/// Far longer than Frigate waits for a frame, after which it shakes hands again.
const TOO_LATE: Duration = Duration::from_secs(2);
/// For a model that loops.
const DEADLINE: Duration = Duration::from_secs(60);
/// An error that recurs is logged this often.
const REPEAT: Duration = Duration::from_secs(60);
const FILTER: Filter = Filter { score: 0.4, overlap: 0.4, most: 20 };

#[derive(Default, Deserialize)]
#[serde(default)]
struct Header {
    model_request: bool,
    model_data: bool,
    model_name: String,
    shape: Vec<usize>,
    dtype: String,
    model_type: String,
}

struct Client<'a> {
    server: &'a Server,
    served: Option<Arc<Served>>,
    session: Option<(ketch::Model, Session)>,
    latency: Latency,
    last_error: Option<(String, Instant)>,
}

pub fn serve(server: &Server, socket: Socket) {
    let mut client = Client { server, served: None, session: None, latency: Latency::new(), last_error: None };
    let outcome = Connection::open(socket).and_then(|connection| client.converse(connection));
    client.attach(None);
    // A health check connects and leaves at once.
    if let Some(error) = outcome.err().filter(|error| error.kind() == io::ErrorKind::InvalidData) {
        log(format_args!("warning: dropped a client: {error}"));
    }
}

impl Client<'_> {
    fn converse(&mut self, mut connection: Connection) -> io::Result<()> {
        let room = self.server.models.most_bytes.unwrap_or(0).max(MOST_FRAME_BYTES).saturating_add(MOST_HEADER_BYTES);
        while let Some(mut request) = connection.receive(room)? {
            let header = request.frames.first().filter(|header| header.len() <= MOST_HEADER_BYTES);
            let header = header.context("it has no header").and_then(|header| Ok(serde_json::from_slice(header)?));
            match header.context("a request cannot be read") {
                Ok(Header { model_request: true, model_name, .. }) => {
                    let served = self.server.models.find(&model_name).context(model_name);
                    // Unless the client is told that a model is missing, it will not upload a better one.
                    let ready = self.load(served);
                    connection.reply(&request, &[status("model_available", ready, ready)])?;
                }
                Ok(Header { model_data: true, model_name, .. }) => {
                    let served = payload(&mut request).and_then(|file| self.server.models.upload(&model_name, &file));
                    let (saved, served) = (served.is_ok(), served.with_context(|| format!("refused {model_name:?}")));
                    let ready = self.load(served.map(Some));
                    connection.reply(&request, &[status("model_saved", saved, ready)])?;
                }
                header => {
                    let _busy = self.server.busy.read().unwrap_or_else(PoisonError::into_inner);
                    let found = header.and_then(|header| self.detect(&header, payload(&mut request)?));
                    connection.reply(&request, &rows(found.as_ref().map_or(&[], |found| &found.0)))?;
                    match (found, &self.served) {
                        (Ok((_, run)), Some(served)) => self.latency.note(&served.name, request.began.elapsed(), run),
                        (found, _) => found.map(drop).unwrap_or_else(|error| self.complain(error)),
                    }
                }
            }
        }
        Ok(())
    }

    fn complain(&mut self, error: Error) {
        let message = format!("error: {error:#}");
        if error.downcast_ref::<ketch::Error>().is_some_and(|error| error.kind() == ErrorKind::DeviceLost) {
            _ = self.server.stop.send(Err(error));
        } else if self.last_error.as_ref().is_none_or(|(last, at)| *last != message || at.elapsed() > REPEAT) {
            log(&message);
            self.last_error = Some((message, Instant::now()));
        }
    }

    fn attach(&mut self, served: Option<Arc<Served>>) {
        if let Some(earlier) = std::mem::replace(&mut self.served, served) {
            self.latency.report(&earlier.name);
        }
        self.session = None;
    }

    /// Takes a model, and says whether it is ready or can be expected to be.
    fn load(&mut self, served: Result<Option<Arc<Served>>>) -> bool {
        self.attach(served.as_ref().ok().cloned().flatten());
        let outcome = served.and_then(|served| served.map(|_| self.start_session(HANDSHAKE)).transpose());
        outcome.map_err(|error| self.complain(error)).is_ok_and(|started| started.is_some())
    }

    fn start_session(&mut self, patience: Duration) -> Result<()> {
        if let Some(engine) = self.served.as_ref().and_then(|served| served.engine(patience)).transpose()? {
            self.session = Some((engine.model().clone(), engine.session()?));
        }
        Ok(())
    }

    /// ZeroMQ reconnects by itself after a restart, so a frame may come with no handshake before it.
    fn guess_model(&mut self) -> Result<()> {
        match &self.server.models.keys()[..] {
            [] => bail!("a frame came before any model"),
            [only] => self.attach(self.server.models.find_by_key(only, "the only model")?),
            _ => {
                thread::sleep(TOO_LATE);
                bail!("a frame came before a handshake, which the client should now repeat")
            }
        }
        self.start_session(TOO_LATE)
    }

    /// The objects, and how long the model took.
    fn detect(&mut self, header: &Header, frame: Vec<u8>) -> Result<(Vec<Detection>, Duration)> {
        let Header { shape, dtype, model_type, .. } = header;
        let kind = Kind::from_str(model_type, true).map_err(|_| anyhow!("the model_type {model_type:?} is unknown"))?;
        let dtype = match dtype.as_str() {
            "float32" => DType::F32,
            "float16" => DType::F16,
            "uint8" => DType::U8,
            _ => bail!("the dtype {dtype:?} is not float32, float16 or uint8"),
        };
        ensure!(frame.len() <= MOST_FRAME_BYTES, "a frame of {} bytes is too large", frame.len());
        let frame = Tensor::from_owner(dtype, shape, frame)?;
        let size = picture::size_of(Some(&shape.iter().copied().map(Extent::Fixed).collect::<Vec<_>>()))?;
        let size = size.map(Option::unwrap_or_default);
        ensure!(!frame.bytes().is_empty(), "a frame is empty");
        if self.served.is_none() {
            self.guess_model()?;
        }
        if self.session.is_none() {
            self.start_session(Duration::ZERO)?;
        }
        let (model, session) = self.session.as_mut().context("the model is still compiling")?;
        let (feed, start) = (detection::feed(model, &frame, size)?, Instant::now());
        session.stop_when(move || start.elapsed() > DEADLINE);
        let (outputs, run) = (session.run(feed)?.into_tensors(), start.elapsed());
        Ok((detection::decode(kind, &outputs, size, FILTER)?.objects, run))
    }
}

fn payload(request: &mut Request) -> Result<Vec<u8>> {
    ensure!(!request.is_cut, "the request is too large; --max-upload sets the limit for a model");
    ensure!(request.frames.len() == 2, "the request has {} frames, not 2", request.frames.len());
    Ok(request.frames.swap_remove(1))
}

fn status(first: &str, holds: bool, is_loaded: bool) -> Vec<u8> {
    json!({ first: holds, "model_loaded": is_loaded }).to_string().into()
}

/// The header and the table of a reply to a frame.
fn rows(objects: &[Detection]) -> [Vec<u8>; 2] {
    let row = |&Detection { class, score, corners: [left, top, right, bottom] }| {
        [class as f32, score, top, left, bottom, right]
    };
    let mut table: Vec<_> = objects.iter().flat_map(row).flat_map(f32::to_le_bytes).collect();
    table.resize(FILTER.most * 6 * size_of::<f32>(), 0);
    [json!({ "shape": [FILTER.most, 6], "dtype": "float32" }).to_string().into(), table]
}
