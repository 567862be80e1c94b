//! Picks among each step's alternatives by timing them on the device.
//!
//! Every alternative is first checked against the step that it would replace, and timed alone. Alone, its weights and code
//! are always cached and its neighbours are itself, so the best few are then timed again inside the whole plan.
//! A library's call is an alternative like any other, except that it is passed over if it is missing, refuses or is wrong.

mod in_plan;
mod sample;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use ketch_device::{Device, Key, Library};
use ketch_ir::Tensor;

use self::sample::Sample;
use crate::compile::Progress;
use crate::exec::program::{Loaded, load};
use crate::exec::select::Selector;
use crate::exec::stepping::Stepper;
use crate::exec::{Options, Program, select};
use crate::plan::{Choices, Plan, Port, Region, Step, Work};
use crate::{Error, Measurement, Result};

/// A measurement repeats its work for about this long.
const SPAN: Duration = Duration::from_micros(120);
const PLAN_SPAN: Duration = Duration::from_micros(800);

/// The plan with the quickest of each step's choices. The outcome is cached.
pub fn tune(device: &Device, choices: Choices, options: &Options, progress: Progress<'_>) -> Result<Plan> {
    tune_or_recall(device, choices, options, &Tunings::new(), progress).map(|(plan, _)| plan)
}

/// Outcomes of tuning, each under a digest of the GPU and of every candidate.
pub type Tunings = BTreeMap<Key, Arc<[u8]>>;

/// As [`tune`], and gives the outcome to save. If `earlier` has it, nothing is timed and no compiler is needed.
pub fn tune_or_recall(
    device: &Device,
    mut choices: Choices,
    options: &Options,
    earlier: &Tunings,
    progress: Progress<'_>,
) -> Result<(Plan, Tunings)> {
    let key = key(device, &choices);
    let cache_key = device
        .facts()
        .toolchain
        .version_for(device.facts().spec.arch)
        .map(|version| Key::of(&[&key.0, version.as_bytes()]));
    let read = |bytes: &[u8]| {
        serde_json::from_slice(bytes).ok().filter(|(_, libraries): &Outcome| still_holds(device, libraries))
    };
    let cached = || read(&options.cache.get(cache_key.as_ref().ok()?)?);
    let outcome = match earlier.get(&key).and_then(|bytes| read(bytes)).or_else(cached) {
        Some(outcome) => outcome,
        None => {
            let (cache_key, kind_of) = (cache_key?, kinds(&choices));
            let usable = select_algorithms(device, &mut choices, &kind_of)?;
            // The constants that only alternatives read would otherwise stay on the device with those that are picked.
            let apart = Options { streams: 1, constants: Arc::default(), ..options.clone() };
            let mut instance = Program::new(device, roomy(&choices), &apart, &|_, _| ())?.instance()?;
            instance.upload(&choices.plan.inputs.iter().map(plausible_input).collect::<Result<Vec<_>>>()?)?;
            let picks = Tuner::new(instance.stepper()?, &choices, kind_of, usable, progress)?.picks()?;
            let outcome: Outcome = (picks.clone(), assumptions(device, &choices, &picks));
            options.cache.put(&cache_key, &serde_json::to_vec(&outcome).unwrap_or_default());
            outcome
        }
    };
    let mut plan = choices.picked(&outcome.0);
    select(device, &mut plan)?;
    Ok((plan, [(key, serde_json::to_vec(&outcome).unwrap_or_default().into())].into()))
}

/// Each step's pick, and what that assumes of the libraries.
type Outcome = (Vec<usize>, Vec<Assumption>);

/// A position in [`Library::ALL`], and that library's version unless it is missing.
type Assumption = (usize, Option<String>);

/// The libraries that were picked or missing. One that lost is left out, so that it need not be loaded again.
fn assumptions(device: &Device, choices: &Choices, picks: &[usize]) -> Vec<Assumption> {
    let assumption = |(position, library)| {
        let uses = |step: &Step| step.call().is_some_and(|call| call.routine.library() == library);
        let is_offered = (0..picks.len()).any(|step| choices.candidates(step).any(uses));
        let version = is_offered.then(|| device.library_version(library).ok())?;
        let is_picked = picks.iter().enumerate().any(|(step, &pick)| uses(choices.candidate(step, pick)));
        (is_picked || version.is_none()).then_some((position, version))
    };
    Library::ALL.into_iter().enumerate().filter_map(assumption).collect()
}

fn still_holds(device: &Device, assumptions: &[Assumption]) -> bool {
    assumptions.iter().all(|(position, version)| {
        Library::ALL.get(*position).is_some_and(|&library| device.library_version(library).ok() == *version)
    })
}

/// Numbers the steps, in order of first appearance, so that those which differ only in their buffers share a number.
fn kinds(choices: &Choices) -> Vec<usize> {
    let mut known = HashMap::new();
    let kind = |step: usize| {
        let (candidates, next) =
            (choices.candidates(step).map(|step| identity(step).0).collect::<Vec<_>>(), known.len());
        *known.entry(candidates).or_insert(next)
    };
    (0..choices.alternatives.len()).map(kind).collect()
}

/// Finds the algorithm of every library candidate. Gives, for each kind of step, the candidates that are worth trying.
fn select_algorithms(device: &Device, choices: &mut Choices, kind_of: &[usize]) -> Result<Vec<Vec<usize>>> {
    let calls = choices.alternatives.iter().flatten().filter_map(Step::call);
    let mut selector = Selector::new(device, calls.map(|call| call.rank + 1).max().unwrap_or(1));
    let (Plan { steps, buffers, .. }, mut usable) = (&mut choices.plan, Vec::new());
    for ((step, alternatives), &kind) in steps.iter_mut().zip(&mut choices.alternatives).zip(kind_of) {
        selector.choose(step, buffers)?;
        let mut positions = vec![0];
        for (alternative, position) in alternatives.iter_mut().zip(1..) {
            match selector.choose(alternative, buffers) {
                Ok(is_distinct) => positions.extend(is_distinct.then_some(position)),
                Err(lost @ Error::Device(ketch_device::Error::Lost(_))) => return Err(lost),
                Err(why) => tracing::debug!("not trying {}: {why}", alternative.name),
            }
        }
        usable.extend((kind == usable.len()).then_some(positions));
    }
    Ok(usable)
}

/// The plan with room for any candidate: each step also holds what its alternatives touch.
fn roomy(choices: &Choices) -> Plan {
    let mut plan = choices.plan.clone();
    for (step, alternatives) in plan.steps.iter_mut().zip(&choices.alternatives) {
        for alternative in alternatives {
            let is_call = alternative.call().is_some();
            let is_its_own = |region: &&Region| is_call || plan.buffers[region.buffer.0].is_workspace;
            step.reads.extend(alternative.reads.iter().filter(is_its_own));
            step.writes.extend(alternative.writes.iter().filter(is_its_own));
        }
    }
    plan
}

/// Of all that decides the outcome but the compiler: the GPU and every candidate.
fn key(device: &Device, choices: &Choices) -> Key {
    let facts = device.facts();
    let mut parts = vec![format!("tuning {} {}", facts.name, facts.spec.size.multiprocessors).into_bytes()];
    for step in (0..choices.alternatives.len()).flat_map(|step| choices.candidates(step)) {
        parts.push(identity(step).0.to_vec());
    }
    Key::of(&parts.iter().map(Vec::as_slice).collect::<Vec<_>>())
}

/// Equal for steps that differ only in their buffers.
fn identity(step: &Step) -> Key {
    match &step.work {
        Work::Library(call) => Key::of(&[format!("{:?} {}", call.routine, call.rank).as_bytes()]),
        Work::Kernel(launch) => Key::of(&[launch.kernel.source.as_bytes(), format!("{:?}", launch.grid).as_bytes()]),
        work => Key::of(&[work.to_string().as_bytes()]),
    }
}

struct Tuner<'a> {
    choices: &'a Choices,
    instance: Stepper<'a>,
    /// Steps that differ only in their buffers, and so share a pick.
    kinds: Vec<Vec<usize>>,
    /// By step.
    kind_of: Vec<usize>,
    /// By kind: the positions of the candidates to try.
    usable: Vec<Vec<usize>>,
    /// By kind and candidate.
    functions: Vec<Vec<Loaded>>,
}

impl<'a> Tuner<'a> {
    fn new(
        instance: Stepper<'a>,
        choices: &'a Choices,
        kind_of: Vec<usize>,
        usable: Vec<Vec<usize>>,
        progress: Progress<'_>,
    ) -> Result<Self> {
        let mut kinds = vec![Vec::new(); usable.len()];
        kind_of.iter().enumerate().for_each(|(step, &kind)| kinds[kind].push(step));
        let program = instance.program;
        let candidates: Vec<_> = kinds.iter().flat_map(|steps| choices.candidates(steps[0])).collect();
        let (device, cancellation) = (program.device(), ketch_process::Cancellation::current());
        let mut loaded =
            load(device, program.compiler(), &candidates, program.code(), progress, &cancellation)?.1.into_iter();
        let functions = kinds
            .iter()
            .map(|steps| loaded.by_ref().take(1 + choices.alternatives[steps[0]].len()).collect())
            .collect();
        Ok(Self { choices, instance, kinds, kind_of, usable, functions })
    }

    /// For each step, the position of its best candidate.
    fn picks(&mut self) -> Result<Vec<usize>> {
        // In order, so that each step finds its real operands in the arena.
        let (mut rankings, mut alone) = (vec![Vec::new(); self.kinds.len()], vec![Duration::ZERO; self.kinds.len()]);
        for (step, &kind) in self.kind_of.iter().enumerate() {
            if self.kinds[kind][0] == step {
                let times = self.ranked(step)?;
                alone[kind] = times.iter().find(|timed| timed.1 == 0).map_or(Duration::ZERO, |timed| timed.0);
                rankings[kind] = times.into_iter().map(|(_, position)| position).collect();
            }
            let step = &self.choices.plan.steps[step];
            // A user's function is not to see made-up inputs, so zeros stand in for its outputs.
            if step.is_on_host() {
                self.instance.clear(step)?;
            } else {
                self.instance.run_step(step, &self.functions[kind][0])?;
            }
        }
        let copies = copies_for(self.time_plan(&vec![0; rankings.len()], 1)?, PLAN_SPAN);
        let report = |kind: usize, finalists: &[_]| self.report(kind, alone[kind], finalists);
        let picks = in_plan::winners(&rankings, &|picks| self.time_plan(picks, copies), &report)?;
        Ok(self.kind_of.iter().map(|&kind| picks[kind]).collect())
    }

    /// A step's candidates with their times alone, the quickest first.
    fn ranked(&self, step: usize) -> Result<Vec<(Duration, usize)>> {
        let (instance, functions) = (&self.instance, &self.functions[self.kind_of[step]]);
        let usable = &self.usable[self.kind_of[step]];
        if usable.len() == 1 {
            return Ok(vec![(Duration::ZERO, 0)]);
        }
        let first = &self.choices.plan.steps[step];
        let expected = Sample::of_run(instance, first, &functions[0], &self.choices.dtypes)?;
        let copies = copies_for(instance.measure(std::slice::from_ref(first), &functions[..1], 1)?, SPAN).max(2);
        let mut times = Vec::new();
        for (position, candidate) in usable.iter().map(|&position| (position, self.choices.candidate(step, position))) {
            let sample = Sample::of_run(instance, candidate, &functions[position], &self.choices.dtypes)?;
            if let Some(how) = sample.departure_from(&expected) {
                let difference = format!("{:?} and {:?} give different results ({how})", candidate.name, first.name);
                if position == 0 || candidate.call().is_none() {
                    return Err(Error::Plan(difference));
                }
                tracing::warn!("{difference}, so the former is not used");
                continue;
            }
            if self.choices.is_float32 && !sample.is_as_exact_as(&expected) {
                tracing::debug!(
                    "not trying {:?}, which differs from {:?} by more than float32 allows",
                    candidate.name,
                    first.name
                );
                continue;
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
        Ok(times)
    }

    /// Logs the plan's time with each finalist. A GEMM's own time is the first candidate's `alone`, and what it adds to the plan's.
    fn report(&self, kind: usize, alone: Duration, finalists: &[(usize, Duration)]) {
        let (count, microseconds) = (self.kinds[kind].len(), |time: Duration| time.as_secs_f64() * 1e6);
        let first = finalists.iter().find(|timed| timed.0 == 0).map_or(0.0, |timed| microseconds(timed.1));
        let mut measurement = Measurement { candidates: Vec::new(), count, plan_microseconds: first };
        for &(position, time) in finalists {
            let Step { name, tiling, .. } = self.choices.candidate(self.kinds[kind][0], position);
            tracing::trace!("in the plan: {:.2} us with {count} of {name}", microseconds(time));
            let own = microseconds(alone) + (microseconds(time) - first) / count as f64;
            measurement.candidates.extend(tiling.as_deref().map(|tiling| (name.clone(), tiling.clone(), own)));
        }
        if measurement.candidates.len() > 1 {
            tracing::trace!("measured: {}", serde_json::to_string(&measurement).unwrap_or_default());
        }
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
