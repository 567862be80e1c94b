//! Runs one engine from 8 threads over mixed shapes while other engines compile, and checks that nothing drifts.
//!
//!     cargo run --release --example soak cuda fp16 encoder.onnx 200000 ids=1x_ mask=1x_
//!
//! Every result must have the bits of the first for its shape. Memory is printed after each tenth of the runs.

mod patterns;

use std::error::Error;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;
use std::{fs, thread};

use ketch::{Model, Options, Session, Tensor};

const THREADS: usize = 8;
const ROUNDS: usize = 10;
const SIZES: [usize; 4] = [16, 33, 64, 100];

/// Inputs, and the outputs that they first gave.
type Case = (Vec<(String, Tensor)>, Vec<Tensor>);

/// How many of the runs gave other bits.
fn hammer(session: &mut Session, cases: &[Case], runs: usize) -> ketch::Result<usize> {
    let differs = |(inputs, expected): &Case| Ok(usize::from(session.run(inputs.clone())?.into_tensors() != *expected));
    (0..runs).map(|_| &cases[fastrand::usize(..cases.len())]).map(differs).sum()
}

/// Makes, runs and drops one engine after another, and counts them.
fn churn(model: &Model, options: &Options, cases: &[Case], is_over: &AtomicBool) -> ketch::Result<usize> {
    let wanted = cases.iter().cycle().take_while(|_| !is_over.load(Ordering::Relaxed));
    wanted.map(|case| model.compile(options)?.session()?.run(case.0.clone()).map(|_| 1)).sum()
}

fn resident_megabytes() -> Option<f64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes: f64 = status.split_once("VmRSS:")?.1.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes * 1024.0 / 1e6)
}

/// What is allocated and not freed. Resident memory also has the free pages that the allocator keeps, which can hide a leak.
fn heap_megabytes() -> Option<f64> {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        // SAFETY: it only reads the allocator's counts, under their locks.
        let counts = unsafe { libc::mallinfo2() };
        Some((counts.uordblks + counts.hblkhd) as f64 / 1e6)
    }
    #[cfg(not(all(target_os = "linux", target_env = "gnu")))]
    None
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [target, precision, file, runs, patterns @ ..] = &arguments[..] else {
        return Err("usage: soak TARGET PRECISION MODEL RUNS NAME=SHAPE...".into());
    };
    let (model, options) =
        (Model::open(file)?, Options::default().target(target.parse()?).precision(precision.parse()?));
    let inputs = SIZES.iter().map(|&size| patterns::inputs(&model, patterns, size)).collect::<Result<Vec<_>, _>>()?;
    // Prepared, so that a shape keeps one plan throughout.
    let prepare =
        |all: Options, set: &Vec<(String, Tensor)>| all.prepare(set.iter().map(|(name, x)| (name, x.shape())));
    let engine = model.compile(&inputs.iter().fold(options.clone(), prepare))?;
    let mut sessions = (0..THREADS).map(|_| engine.session()).collect::<ketch::Result<Vec<_>>>()?;
    let case = |inputs: Vec<_>| sessions[0].run(inputs.clone()).map(|outputs| (inputs, outputs.into_tensors()));
    let cases = inputs.into_iter().map(case).collect::<ketch::Result<Vec<_>>>()?;

    let (share, start) = (runs.parse::<usize>()?.div_ceil(ROUNDS * THREADS), Instant::now());
    for round in 1..=ROUNDS {
        let is_over = AtomicBool::new(false);
        let (differing, engines) = thread::scope(|scope| {
            let compiler = scope.spawn(|| churn(&model, &options, &cases, &is_over));
            let runners: Vec<_> =
                sessions.iter_mut().map(|session| scope.spawn(|| hammer(session, &cases, share))).collect();
            let differing: Vec<_> = runners.into_iter().map(|runner| runner.join()).collect();
            is_over.store(true, Ordering::Relaxed);
            (differing, compiler.join())
        });
        let differing =
            differing.into_iter().map(|count| count.expect("no thread panics")).sum::<ketch::Result<usize>>()?;
        if differing > 0 {
            return Err(format!("{differing} runs gave other bits than the first for their shape").into());
        }
        let (engines, device) = (engines.expect("no thread panics")?, engine.device()?.memory_use()?);
        println!(
            "{} runs alike after {:.1?}, beside {engines} more engines: host {:.1} MB, heap {}, device {:.0} MB",
            round * share * THREADS,
            start.elapsed(),
            resident_megabytes().ok_or("the host's memory cannot be read")?,
            heap_megabytes().map_or("unknown".to_owned(), |heap| format!("{heap:.2} MB")),
            (device.total - device.free) as f64 / 1e6,
        );
    }
    Ok(())
}
