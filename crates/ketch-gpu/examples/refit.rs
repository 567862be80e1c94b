//! Refits the GEMMs' cost model to times that tuning logged, and judges it on layers that are left out of the fit.
//!
//!     KETCH_LOG=ketch_gpu::tune=trace ketch bench MODEL --fp16 --tune 2>> times.log
//!     cargo run --release --example refit ARCH=times.log... [WORD...]
//!
//! Times of an older architecture's kernels on a newer card have an ARCH such as `sm_86-on-sm_90a`.
//! With words, only the constants whose names have one of them move. It prints new values for `cost/gemm_costs.rs`.

use std::error::Error;
use std::{env, fs};

use ketch_device::Arch;
use ketch_gpu::{GemmCosts, Measurement, Precision, Settings};

/// One layer in so many is left out.
const HELD_OUT: usize = 4;
/// The noise in a plan's time, as a share of it.
const PLAN_NOISE: f64 = 0.003;
/// The error that the model cannot avoid, as a share of a layer's time.
const MODEL_ERROR: f64 = 0.04;
/// Picks depend only on the differences among a layer's candidates, so an error that all share counts for this much.
const SHARED_ERROR_WEIGHT: f64 = 0.05;
/// The loss for making a constant e times as large. It holds those on which the times have no bearing.
const STIFFNESS: f64 = 1.0;
/// Picks that are slower than the best by this share are listed.
const LARGE_MISS: f64 = 0.1;
/// Constants that change by less are not.
const LEAST_MOVE: f64 = 0.02;

struct Layer {
    measured: Measurement,
    settings: Settings,
}

struct Layers<'a> {
    layers: Vec<&'a Layer>,
}

fn noise(layer: &Layer) -> f64 {
    PLAN_NOISE * layer.measured.plan_microseconds / layer.measured.count as f64
}

fn best_time(layer: &Layer) -> f64 {
    layer.measured.candidates.iter().map(|candidate| candidate.2).fold(f64::INFINITY, f64::min)
}

impl Layers<'_> {
    /// Each candidate's predicted and measured time.
    fn times(&self, layer: &Layer, costs: &GemmCosts) -> Vec<(f64, f64)> {
        layer
            .measured
            .candidates
            .iter()
            .map(|(_, tiling, time)| (tiling.microseconds(&layer.settings, costs), *time))
            .collect()
    }

    fn loss(&self, costs: &GemmCosts) -> f64 {
        let of_layer = |layer: &&Layer| {
            let (times, best) = (self.times(layer, costs), best_time(layer));
            let least = times.iter().map(|time| time.0).fold(f64::INFINITY, f64::min);
            // A candidate that is slow, and is known to be, need not be predicted well.
            let weight = |&(predicted, measured): &(f64, f64)| {
                (noise(layer) + MODEL_ERROR * least + 0.25 * (measured - best).min(predicted - least)).recip()
            };
            let shared = times.iter().map(|time| weight(time) * (time.0 - time.1)).sum::<f64>()
                / times.iter().map(weight).sum::<f64>();
            let robust = |error: f64| error.hypot(1.0) - 1.0;
            let of_candidate = |time: &(f64, f64)| {
                robust(weight(time) * (time.0 - time.1 - shared)) + SHARED_ERROR_WEIGHT * robust(weight(time) * shared)
            };
            times.iter().map(of_candidate).sum::<f64>()
        };
        self.layers.iter().map(of_layer).sum()
    }

    /// For each layer, the share by which the model's pick is slower than the best candidate, and that pick's name.
    fn misses(&self, costs: &GemmCosts) -> Vec<(f64, &str)> {
        let misses = self.layers.iter().filter_map(|layer| {
            let timed = self.times(layer, costs).into_iter().zip(&layer.measured.candidates);
            let ((predicted, measured), (name, ..)) = timed.min_by(|a, b| a.0.0.total_cmp(&b.0.0))?;
            Some(((measured - best_time(layer)) / predicted, name.as_str()))
        });
        misses.collect()
    }

    /// The geometric mean of those, in percent.
    fn regret(&self, costs: &GemmCosts) -> f64 {
        let sum: f64 = self.misses(costs).iter().map(|miss| miss.0.ln_1p()).sum();
        100.0 * (sum / self.layers.len() as f64).exp_m1()
    }

    /// Coordinate descent on the logarithms of the constants at these positions.
    fn fit(&self, start: GemmCosts, free: &[usize]) -> GemmCosts {
        let scaled = |logarithms: &[f64]| {
            let mut costs = start;
            free.iter().zip(logarithms).for_each(|(&at, logarithm)| *costs.each()[at].1 *= logarithm.exp());
            costs
        };
        let loss = |moves: &[f64]| self.loss(&scaled(moves)) + STIFFNESS * moves.iter().map(|x| x * x).sum::<f64>();
        let mut best = vec![0.0; free.len()];
        let (mut least, mut stride) = (loss(&best), 0.5);
        while stride > 0.005 {
            let before = least;
            for (position, change) in (0..free.len()).flat_map(|position| [(position, stride), (position, -stride)]) {
                let mut tried = best.clone();
                tried[position] += change;
                if loss(&tried) < least {
                    (least, best) = (loss(&tried), tried);
                }
            }
            stride *= if least < before - 0.01 { 1.0 } else { 0.5 };
        }
        scaled(&best)
    }
}

/// The layers in a log, which is given as `ARCH=LOG`.
fn read((arch, log): (&str, &str)) -> Result<Vec<Layer>, Box<dyn Error>> {
    let gpu = match arch.split_once("-on-") {
        Some((older, card)) => {
            card.parse::<Arch>()?.typical().restricted_to(older.parse()?).ok_or("that card cannot run those kernels")?
        }
        None => arch.parse::<Arch>()?.typical(),
    };
    let settings = Settings { gpu, precision: Precision::F16, libraries: Default::default() };
    let log = fs::read_to_string(log)?;
    let lines = log.lines().filter_map(|line| line.split_once("measured: "));
    lines.map(|(_, json)| Ok(Layer { measured: serde_json::from_str(json)?, settings })).collect()
}

fn main() -> Result<(), Box<dyn Error>> {
    let (logs, words): (Vec<_>, Vec<_>) = env::args().skip(1).partition(|argument| argument.contains('='));
    let logs = logs.iter().filter_map(|log| log.split_once('=')).map(read).collect::<Result<Vec<_>, _>>()?;
    let mut all: Vec<_> = logs.into_iter().flatten().collect();
    let mut old = GemmCosts::of(&all.first().ok_or("usage: refit ARCH=LOG... [WORD...]")?.settings.gpu);
    all.retain(|layer| best_time(layer) > 4.0 * noise(layer));

    // Layers of one size differ only in their epilogues, so they stay on one side.
    let size = |layer: &Layer| layer.measured.candidates[0].0.split('(').next().unwrap_or_default().to_owned();
    let mut sizes: Vec<_> = all.iter().map(size).collect();
    sizes.sort();
    sizes.dedup();
    if sizes.len() < HELD_OUT {
        return Err(format!("the log has the times of {} sizes of layer, which is too few", sizes.len()).into());
    }
    let is_held_out = |layer: &&Layer| sizes.binary_search(&size(layer)).is_ok_and(|rank| rank % HELD_OUT == 0);
    let (held_out, fitted) = all.iter().partition(is_held_out);
    let [held_out, fitted] = [held_out, fitted].map(|layers| Layers { layers });

    let names: Vec<_> = old.each().into_iter().map(|(name, _)| name).collect();
    let is_free = |&at: &usize| words.is_empty() || words.iter().any(|word| names[at].contains(word));
    let free: Vec<_> = (0..names.len()).filter(is_free).collect();
    let new = fitted.fit(old, &free);
    for (title, set) in [("fitted", &fitted), ("left out", &held_out)] {
        let (count, before, after) = (set.layers.len(), set.regret(&old), set.regret(&new));
        println!("{count} layers {title}: picks were {before:.1}% slower than the best, and are {after:.1}%");
        let misses = set.misses(&new).into_iter().filter(|miss| miss.0 > LARGE_MISS);
        misses.for_each(|(share, name)| println!("  {:.0}%: {name}", 100.0 * share));
    }
    let moved = free.iter().filter(|&&at| (*new.clone().each()[at].1 / *old.each()[at].1).ln().abs() > LEAST_MOVE);
    moved.for_each(|&at| println!("{}: {:.3},", names[at], new.clone().each()[at].1));
    Ok(())
}
