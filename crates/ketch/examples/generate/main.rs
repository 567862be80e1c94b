//! Answers a question with SmolLM2 in int4, by always taking the likeliest token. `docs/operators.md` says how to make
//! the model's folder.
//!
//!     cargo run --release -p ketch --example generate FOLDER "Why is the sky blue?" [MOST_TOKENS] [TARGET]

mod decoder;
mod tokenizer;

use std::error::Error;
use std::io::{self, Write};
use std::path::Path;
use std::time::Instant;

use ketch::{Model, Options};
use serde_json::Value;

use decoder::Caches;
use tokenizer::Tokenizer;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The prompt compiles its plan and the first token captures its own, so the rate leaves them out.
const WARM_UP: usize = 2;

fn read_json(path: &Path) -> Result<Value> {
    let bytes = std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    Ok(serde_json::from_slice(&bytes)?)
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [folder, question, rest @ ..] = arguments.as_slice() else {
        return Err("usage: generate FOLDER QUESTION [MOST_TOKENS] [TARGET]".into());
    };
    let (folder, most) = (Path::new(folder), rest.first().map_or(Ok(48), |most| most.parse())?);
    let target = rest.get(1).map_or("auto", String::as_str).parse()?;
    let config = &read_json(&folder.join("genai_config.json"))?["model"];
    let tokenizer = Tokenizer::new(&read_json(&folder.join("tokenizer.json"))?)?;
    let prompt = tokenizer.chat(question)?;

    let caches = Caches::new(config, prompt.len().saturating_add(most))?;
    let options = caches.prepared_for_tokens(Options::default().target(target).spin(true));
    let engine = Model::open(folder.join("model.onnx"))?.compile(&options)?;
    let mut decoder = decoder::start(&engine, caches, prompt.len())?;

    let (mut answer, mut finished) = (Vec::new(), Vec::new());
    while answer.len() < most && answer.last().is_none_or(|last| config["eos_token_id"] != *last) {
        let token = decoder.next(answer.last().map_or(&prompt, std::slice::from_ref))?;
        answer.push(token);
        io::stdout().write_all(&tokenizer.bytes(token))?;
        io::stdout().flush()?;
        finished.push(Instant::now());
    }
    println!("\n\nprompt: {prompt:?}\nanswer: {answer:?}");
    if let Some(steady @ [first, .., last]) = finished.get(WARM_UP - 1..) {
        let rate = (steady.len() - 1) as f64 / (*last - *first).as_secs_f64();
        println!("{rate:.1} tokens a second on {}", engine.device_name());
    }
    Ok(())
}
