//! One step of decoding. The caches and the mask have room for the whole answer from the start, so every token has the
//! same shapes and none needs a compile.

use ketch::memory::{Buffer, MemoryKind, Stream};
use ketch::{DType, Engine, Options, Session, Target, Tensor};
use serde_json::Value;

use crate::Result;

/// Each layer's keys and values, which are float32.
pub struct Caches {
    /// The input that takes each, and the output that gives it back.
    names: Vec<(String, String)>,
    shape: [usize; 4],
    vocabulary: usize,
}

impl Caches {
    pub fn new(config: &Value, room: usize) -> Result<Self> {
        let read = |part: &Value, name: &str| {
            part[name].as_u64().map(|size| size as usize).ok_or(format!("the configuration has no {name}"))
        };
        let size = |name| read(&config["decoder"], name);
        let kinds = (0..size("num_hidden_layers")?).flat_map(|layer| ["key", "value"].map(|kind| (layer, kind)));
        let names = kinds.map(|(n, kind)| (format!("past_key_values.{n}.{kind}"), format!("present.{n}.{kind}")));
        let shape = [1, size("num_key_value_heads")?, room, size("head_size")?];
        Ok(Self { names: names.collect(), shape, vocabulary: read(config, "vocab_size")? })
    }

    /// Has the plan for one token compiled with the engine.
    pub fn prepared_for_tokens(&self, options: Options) -> Options {
        let (pasts, mask) = (self.names.iter().map(|(past, _)| (past.as_str(), &self.shape[..])), [1, self.room()]);
        options.prepare(pasts.chain([("input_ids", &[1, 1][..]), ("attention_mask", &mask)]))
    }

    fn room(&self) -> usize {
        self.shape[2]
    }

    /// The likeliest token to follow the last of `steps`.
    fn likeliest(&self, logits: &[f32], steps: usize) -> Result<i64> {
        let last = logits.chunks_exact(self.vocabulary).nth(steps - 1).ok_or("there are too few logits")?;
        let best = last.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        Ok(last.iter().position(|&logit| logit == best).ok_or("the logits are not numbers")? as i64)
    }
}

pub trait Decoder {
    /// Appends tokens, and gives the likeliest one to follow them.
    fn next(&mut self, tokens: &[i64]) -> Result<i64>;
}

/// A decoder that takes up to `longest` tokens at a time.
pub fn start(engine: &Engine, caches: Caches, longest: usize) -> Result<Box<dyn Decoder>> {
    let session = engine.session()?;
    if matches!(engine.target(), Target::Cpu | Target::Ref) {
        let contents = vec![Tensor::zeros(DType::F32, &caches.shape)?; caches.names.len()];
        let mask = Tensor::zeros(DType::I64, &[1, caches.room()])?;
        return Ok(Box::new(OnHost { session, caches, contents, mask, length: 0 }));
    }
    let device = engine.device()?;
    let cache_bytes = size_of::<f32>() * caches.shape.iter().product::<usize>();
    let contents = caches.names.iter().map(|_| device.allocate(MemoryKind::Device, cache_bytes));
    Ok(Box::new(OnDevice {
        session,
        stream: device.stream()?,
        contents: contents.collect::<ketch::Result<_>>()?,
        tokens: device.allocate(MemoryKind::Pinned, size_of::<i64>() * longest)?,
        mask: device.allocate(MemoryKind::Pinned, size_of::<i64>() * caches.room())?,
        logits: device.allocate(MemoryKind::Pinned, size_of::<f32>() * longest * caches.vocabulary)?,
        caches,
        length: 0,
    }))
}

/// Each run's present caches become the next one's past.
struct OnHost {
    session: Session,
    caches: Caches,
    contents: Vec<Tensor>,
    /// Ones for the tokens so far.
    mask: Tensor,
    length: usize,
}

impl Decoder for OnHost {
    fn next(&mut self, tokens: &[i64]) -> Result<i64> {
        self.length += tokens.len();
        self.mask.elements_mut::<i64>()?[..self.length].fill(1);
        let new = [("input_ids", Tensor::new(&[1, tokens.len()], tokens)?), ("attention_mask", self.mask.clone())];
        let pasts = self.caches.names.iter().map(|(past, _)| past.as_str()).zip(self.contents.drain(..));
        let outputs = self.session.run(pasts.chain(new))?;
        let output = |name: &str| outputs.get(name).ok_or(format!("the model has no output {name}"));
        for (_, present) in &self.caches.names {
            self.contents.push(output(present)?.clone());
        }
        self.caches.likeliest(output("logits")?.elements()?, tokens.len())
    }
}

/// One buffer on the GPU is both a cache's past and its present. Only tokens, the mask and logits cross the bus.
struct OnDevice {
    session: Session,
    stream: Stream,
    caches: Caches,
    contents: Vec<Buffer>,
    tokens: Buffer,
    mask: Buffer,
    logits: Buffer,
    length: usize,
}

impl Decoder for OnDevice {
    fn next(&mut self, tokens: &[i64]) -> Result<i64> {
        let (caches, steps) = (&self.caches, tokens.len());
        self.length += steps;
        self.tokens.elements_mut()?[..steps].copy_from_slice(tokens);
        self.mask.elements_mut::<i64>()?[..self.length].fill(1);

        let views = self.contents.iter().map(|cache| cache.view(DType::F32, &caches.shape));
        let views = views.collect::<ketch::Result<Vec<_>>>()?;
        let pasts = caches.names.iter().map(|(past, _)| past.as_str()).zip(&views);
        let presents = caches.names.iter().map(|(_, present)| present.as_str()).zip(&views);
        let ids = self.tokens.view(DType::I64, &[1, steps])?;
        let mask = self.mask.view(DType::I64, &[1, caches.room()])?;
        let logits = self.logits.view(DType::F32, &[1, steps, caches.vocabulary])?;
        let inputs = pasts.chain([("input_ids", &ids), ("attention_mask", &mask)]);
        self.session.enqueue(&self.stream, inputs, presents.chain([("logits", &logits)]))?;
        self.session.wait()?;
        caches.likeliest(self.logits.elements()?, steps)
    }
}
