//! Picks among each step's rivals by timing them on the device.
//!
//! Every rival is first checked against the step that it would replace, and timed alone. Alone, its weights and code
//! are always cached and its neighbours are itself, so the best few are then timed again inside the whole plan.

use std::collections::HashMap;
use std::time::Duration;

use ketch_device::{Device, Key};
use ketch_ir::Tensor;

use super::program::{Loaded, load};
use super::sample::Sample;
use super::{Error, Instance, Options, Program, Progress, Result};
use crate::plan::{Choices, Plan, Port, Step};

/// Rivals of each kind of step that are timed inside the plan.
const FINALISTS: usize = 8;
/// A measurement repeats its work for about this long.
const SPAN: Duration = Duration::from_micros(120);
const PLAN_SPAN: Duration = Duration::from_micros(800);

/// The plan with the quickest of each step's choices. The outcome is cached.
pub fn tune(device: &Device, choices: Choices, options: &Options, progress: Progress<'_>) -> Result<Plan> {
    let key = key(device, &choices)?;
    let cached = options.cache.get(&key).and_then(|bytes| serde_json::from_slice(&bytes).ok());
    let picks = match cached {
        Some(picks) => picks,
        None => {
            let picks = Tuner::new(device, &choices, options, progress)?.picks()?;
            options.cache.put(&key, &serde_json::to_vec(&picks).unwrap_or_default());
            picks
        }
    };
    Ok(choices.picked(&picks))
}

/// Of all that decides the outcome: the GPU, the compiler and every candidate.
fn key(device: &Device, choices: &Choices) -> Result<Key> {
    let facts = device.facts();
    let mut parts =
        vec![format!("tuning {} {} {}", facts.name, facts.multiprocessors, facts.toolchain.version()?).into_bytes()];
    for step in (0..choices.rivals.len()).flat_map(|step| choices.candidates(step)) {
        parts.push(identity(step).0.to_vec());
    }
    Ok(Key::of(&parts.iter().map(Vec::as_slice).collect::<Vec<_>>()))
}

/// Equal for steps that differ only in their buffers.
fn identity(step: &Step) -> Key {
    match step.launch() {
        Some(launch) => Key::of(&[launch.kernel.source.as_bytes(), format!("{:?}", launch.grid).as_bytes()]),
        None => Key::of(&[step.work.to_string().as_bytes()]),
    }
}

struct Tuner<'a> {
    choices: &'a Choices,
    instance: Instance,
    /// Steps that differ only in their buffers, and so share a pick.
    kinds: Vec<Vec<usize>>,
    /// By step.
    kind_of: Vec<usize>,
    /// By kind and candidate.
    functions: Vec<Vec<Loaded>>,
}

impl<'a> Tuner<'a> {
    fn new(device: &Device, choices: &'a Choices, options: &Options, progress: Progress<'_>) -> Result<Self> {
        let (mut kinds, mut known) = (Vec::<Vec<usize>>::new(), HashMap::new());
        let kind = |step: usize| {
            let launches: Vec<_> = choices.candidates(step).map(|step| identity(step).0).collect();
            let kind = *known.entry(launches).or_insert(kinds.len());
            kinds.resize(kinds.len().max(kind + 1), Vec::new());
            kinds[kind].push(step);
            kind
        };
        let kind_of = (0..choices.rivals.len()).map(kind).collect();

        let program =
            Program::new(device, choices.plan.clone(), &Options { streams: 1, ..options.clone() }, &|_, _| ())?;
        let candidates: Vec<_> = kinds.iter().flat_map(|steps| choices.candidates(steps[0])).collect();
        let mut loaded = load(device, program.compiler(), &candidates, program.code(), progress)?.1.into_iter();
        let functions =
            kinds.iter().map(|steps| loaded.by_ref().take(1 + choices.rivals[steps[0]].len()).collect()).collect();
        let mut instance = program.instance()?;
        instance.upload(&choices.plan.inputs.iter().map(plausible_input).collect::<Result<Vec<_>>>()?)?;
        Ok(Self { choices, instance, kinds, kind_of, functions })
    }

    /// For each step, the position of its best candidate.
    fn picks(&mut self) -> Result<Vec<usize>> {
        // In order, so that each step finds its real operands in the arena.
        let mut rankings = vec![Vec::new(); self.kinds.len()];
        for (step, &kind) in self.kind_of.iter().enumerate() {
            if self.kinds[kind][0] == step {
                rankings[kind] = self.ranked(step)?;
            }
            let step = &self.choices.plan.steps[step];
            // A user's function is not to see made-up inputs, so zeros stand in for its outputs.
            if step.is_on_host() {
                self.instance.clear(step)?;
            } else {
                self.instance.run_step(step, &self.functions[kind][0])?;
            }
        }
        let mut picks: Vec<_> = rankings.iter().map(|ranking| ranking[0]).collect();
        let copies = copies_for(self.time_plan(&picks, 1)?, PLAN_SPAN);
        for (kind, ranking) in rankings.iter().enumerate().filter(|(_, ranking)| ranking.len() > 1) {
            let mut best = (Duration::MAX, 0);
            for &candidate in ranking.iter().take(FINALISTS) {
                picks[kind] = candidate;
                let time = self.time_plan(&picks, copies)?;
                let step = self.choices.candidate(self.kinds[kind][0], candidate);
                tracing::trace!(
                    "in the plan: {:.2} us with {} of {}",
                    time.as_secs_f64() * 1e6,
                    self.kinds[kind].len(),
                    step.name
                );
                best = best.min((time, candidate));
            }
            picks[kind] = best.1;
        }
        Ok(self.kind_of.iter().map(|&kind| picks[kind]).collect())
    }

    /// A step's candidates, the quickest first.
    fn ranked(&self, step: usize) -> Result<Vec<usize>> {
        let (instance, functions) = (&self.instance, &self.functions[self.kind_of[step]]);
        if functions.len() == 1 {
            return Ok(vec![0]);
        }
        let first = &self.choices.plan.steps[step];
        let expected = Sample::of_run(instance, first, &functions[0], &self.choices.dtypes)?;
        let copies = copies_for(instance.measure(std::slice::from_ref(first), &functions[..1], 1)?, SPAN).max(2);
        let mut times = Vec::new();
        for (position, candidate) in self.choices.candidates(step).enumerate() {
            if !Sample::of_run(instance, candidate, &functions[position], &self.choices.dtypes)?.agrees_with(&expected)
            {
                return Err(Error::Plan(format!("{:?} and {:?} give different results", candidate.name, first.name)));
            }
            let time = instance.measure(std::slice::from_ref(candidate), &functions[position..=position], copies)?;
            tracing::trace!(
                "alone: {:.2} us, predicted {:.2}, for {}",
                time.as_secs_f64() * 1e6,
                candidate.cost.microseconds,
                candidate.name
            );
            times.push((time, position));
        }
        times.sort();
        Ok(times.into_iter().map(|(_, position)| position).collect())
    }

    fn time_plan(&self, picks: &[usize], copies: usize) -> Result<Duration> {
        let picked = |(step, &kind): (usize, &usize)| {
            (self.choices.candidate(step, picks[kind]).clone(), self.functions[kind][picks[kind]].clone())
        };
        let (steps, functions): (Vec<_>, Vec<_>) = self.kind_of.iter().enumerate().map(picked).unzip();
        self.instance.measure(&steps, &functions, copies)
    }
}

fn copies_for(once: Duration, span: Duration) -> usize {
    span.as_nanos().div_ceil(once.as_nanos().max(1)).min(24) as usize
}

/// Floats between zero and one, and otherwise ones: a valid index, and a mask that hides nothing.
fn plausible_input(port: &Port) -> Result<Tensor> {
    let (dtype, shape) = (port.ty.dtype, port.ty.shape.hints());
    let value = |position: usize| if dtype.is_float() { (position * 7919 % 1009) as f64 / 1009.0 } else { 1.0 };
    let pattern: Vec<_> =
        (0..1009).flat_map(|position| Tensor::scalar_of(dtype, value(position)).bytes().to_vec()).collect();
    let mut tensor = Tensor::zeros(dtype, &shape)?;
    tensor.bytes_mut().chunks_mut(pattern.len()).for_each(|chunk| chunk.copy_from_slice(&pattern[..chunk.len()]));
    Ok(tensor)
}
