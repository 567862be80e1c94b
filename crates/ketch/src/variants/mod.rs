//! The compiled forms of a model's segments, and the choice among them.
//!
//! A site's first variant has fixed sizes. When another is needed, the sizes that have changed are left free in it, so
//! that it serves all that meet its guards. Sizes that then recur get a better variant in the background.

mod aside;
mod demand;

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ketch_ir::{Guard, Sizes};
use ketch_onnx::{History, Section, Segment, Site, Surroundings};
use ketch_process::{Task, Threads};

use self::demand::{Demand, Request, distance};
use crate::backend::Backend;
use crate::dump::Dump;
use crate::executable::Executable;
use crate::promotions::Promotions;
use crate::segments::{Snapshot, import, reclaim};
use crate::{Error, ErrorKind, Model, Options, Result};

/// How many variants of a site stay compiled, besides those that were prepared. They share their weights.
const MOST_VARIANTS: usize = 16;

/// A segment, compiled.
pub(crate) struct Variant {
    pub(crate) segment: Segment,
    /// None if it has nothing to compute.
    pub(crate) executable: Option<Executable>,
    /// The sizes that it was built for.
    pub(crate) hints: Sizes,
    guards: Vec<Guard>,
    /// Whether one for other sizes could be quicker. On a GPU it cannot if its symbols only count, as a loop's do.
    may_improve: bool,
    /// That of the promotions which it was compiled with.
    generation: usize,
    /// When it was last used, by its engine's clock. One that was prepared is never forgotten.
    used: AtomicUsize,
}

impl Drop for Variant {
    fn drop(&mut self) {
        if let Some(Executable::Gpu(program)) = &self.executable {
            program.retire();
        }
    }
}

/// A variant, as the driver holds it.
pub(crate) struct Chosen(pub(crate) Arc<Variant>);

impl AsRef<Segment> for Chosen {
    fn as_ref(&self) -> &Segment {
        &self.0.segment
    }
}

/// What is known about one site.
#[derive(Default)]
struct Shelf {
    variants: Vec<Arc<Variant>>,
    history: History,
    demand: Demand,
}

pub(crate) struct Variants {
    pub(crate) model: Model,
    pub(crate) backend: Backend,
    /// As they were given. [`Self::current_options`] adds the promotions.
    pub(crate) options: Options,
    pub(crate) promotions: Promotions,
    pub(crate) threads: Threads,
    shelves: Mutex<HashMap<Site, Shelf>>,
    clock: AtomicUsize,
    compiled: AtomicUsize,
    background: Mutex<Option<Task>>,
}

impl Variants {
    pub(crate) fn new(model: &Model, options: &Options) -> Result<Self> {
        let threads = options.start_threads()?;
        Ok(Self::on(Backend::open(options)?, model, options.clone(), threads))
    }

    fn on(backend: Backend, model: &Model, options: Options, threads: Threads) -> Self {
        let (promotions, shelves, clock, compiled, background) = Default::default();
        Self { model: model.clone(), backend, options, promotions, threads, shelves, clock, compiled, background }
    }

    /// The options to import with, and the generation of their promotions.
    pub(crate) fn current_options(&self) -> (Options, usize) {
        self.promotions.applied_to(&self.options)
    }

    pub(crate) fn compilations(&self) -> usize {
        self.compiled.load(Ordering::Relaxed)
    }

    /// The same model, in a precision that finds which values float16 does not suit. Only a GPU has one.
    pub(crate) fn for_probing(&self) -> Option<Self> {
        let Backend::Gpu(gpu) = &self.backend else { return None };
        let options = Options { dump: None, ..self.current_options().0 };
        Some(Self::on(Backend::Gpu(Box::new(gpu.for_probing())), &self.model, options, self.threads.clone()))
    }

    /// No lock is held for long: while it waits for rayon, a thread may take up another run of this engine.
    fn shelves(&self) -> MutexGuard<'_, HashMap<Site, Shelf>> {
        self.shelves.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Compiles a segment that stays until nodes are promoted. It comes before any run.
    pub(crate) fn prepare(&self, site: &Site, section: Section) -> Result<()> {
        self.add(site, (section, 0), true)?.used.store(usize::MAX, Ordering::Relaxed);
        Ok(())
    }

    /// The first segments among those.
    pub(crate) fn prepared(&self) -> Vec<Arc<Variant>> {
        let mut all = self.up_to_date(&Site::default());
        all.retain(|variant| variant.used.load(Ordering::Relaxed) == usize::MAX);
        all
    }

    /// A site's variants, less those from before the last promotion, which are dropped.
    fn up_to_date(&self, site: &Site) -> Vec<Arc<Variant>> {
        let (generation, mut shelves) = (self.promotions.generation(), self.shelves());
        let Some(Shelf { variants, .. }) = shelves.get_mut(site) else { return Vec::new() };
        variants.retain(|variant| variant.generation >= generation);
        variants.clone()
    }

    /// Imports a segment with the promotions so far, and gives their generation.
    fn import(
        &self,
        site: &Site,
        surroundings: &dyn Surroundings<Error>,
        history: &History,
    ) -> Result<(Section, usize)> {
        let (options, generation) = self.current_options();
        Ok((reclaim(import(&self.model, &options, site, surroundings, history))?, generation))
    }

    /// The variant that suits a run best, which is compiled if there is none.
    pub(crate) fn find(
        self: &Arc<Self>,
        site: &Site,
        surroundings: &dyn Surroundings<Error>,
        may_compile: bool,
    ) -> Result<(Chosen, Sizes)> {
        let known = self.up_to_date(site);
        let (is_first, mut candidates) = (known.is_empty(), Vec::new());
        for variant in known {
            if let Some(sizes) = reclaim(variant.segment.sizes_for(surroundings))? {
                let is_exact = sizes.0.is_empty();
                candidates.push((variant, sizes));
                if is_exact {
                    break;
                }
            }
        }
        candidates.sort_by_key(|(variant, sizes)| (distance(&variant.hints, sizes), sizes.0.len()));
        let Some((variant, sizes)) = candidates.into_iter().find(|(variant, sizes)| sizes.meet(&variant.guards)) else {
            if !may_compile {
                return Err(Error::no_plan());
            }
            let variant = self.compile_for(site, surroundings, is_first)?;
            let sizes = variant.hints.clone();
            return Ok((Chosen(variant), sizes));
        };
        variant.used.fetch_max(self.clock.fetch_add(1, Ordering::Relaxed), Ordering::Relaxed);
        if !sizes.0.is_empty() && variant.may_improve {
            let is_on_gpu = matches!(self.backend, Backend::Gpu(_));
            // Only a GPU's tiles depend on the sizes that a variant was built for.
            let (address, tiled_for) = (Arc::as_ptr(&variant) as usize, is_on_gpu.then_some(&variant.hints));
            let request = self.shelves().get_mut(site).and_then(|shelf| shelf.demand.note(address, &sizes, tiled_for));
            request.map_or(Ok(()), |request| self.start_improving(site, &variant, surroundings, request))?;
        }
        Ok((Chosen(variant), sizes))
    }

    /// The reference takes each shape by itself, so that it can check the others.
    fn history(&self, site: &Site) -> History {
        let shelves = self.shelves();
        let shelf = shelves.get(site).filter(|_| !matches!(self.backend, Backend::Ref));
        shelf.map(|shelf| shelf.history.clone()).unwrap_or_default()
    }

    fn add(&self, site: &Site, (section, generation): (Section, usize), may_tune: bool) -> Result<Arc<Variant>> {
        let Section { segment, graph, seen, .. } = section;
        let scope = graph.scope().clone();
        let compile = || {
            let types: Vec<_> = graph.inputs().iter().map(|(_, input)| graph[*input].ty.to_string()).collect();
            tracing::debug!("compiling {} nodes at {site:?} for {types:?}, where {:?}", graph.len(), scope.symbols());
            let dump = Dump::numbered(&self.model, &self.options, self.compiled.fetch_add(1, Ordering::Relaxed));
            self.backend.compile(graph.clone(), &dump, may_tune)
        };
        let executable = (!graph.outputs().is_empty()).then(compile).transpose()?;
        if let Some(Executable::Gpu(program)) = &executable {
            self.promotions.announce("float16 cannot hold some weights", &program.plan().promoted);
        }
        // Only now has every pass said what it assumes.
        let (hints, guards, used) = (Sizes::hinted(&scope), scope.guards(), self.clock.load(Ordering::Relaxed).into());
        tracing::trace!("assuming {}", guards.iter().map(Guard::to_string).collect::<Vec<_>>().join(", "));
        let may_improve = match &executable {
            Some(Executable::Gpu(program)) => program.plan().buffers.iter().any(|buffer| buffer.varying.is_some()),
            other => other.is_some(),
        };
        let variant = Arc::new(Variant { segment, executable, hints, guards, may_improve, generation, used });

        let mut shelves = self.shelves();
        let Shelf { variants, history, .. } = shelves.entry(site.clone()).or_default();
        history.extend(seen);
        let ages = variants.iter().map(|variant| variant.used.load(Ordering::Relaxed)).zip(0..);
        let ages: Vec<_> = ages.filter(|&(used, _)| used < usize::MAX).collect();
        if let Some(&(_, oldest)) = ages.iter().min().filter(|_| ages.len() >= MOST_VARIANTS) {
            variants.remove(oldest);
        }
        variants.push(variant.clone());
        Ok(variant)
    }

    /// Starts compiling for a request, unless something else is being compiled in the background.
    fn start_improving(
        self: &Arc<Self>,
        site: &Site,
        serving: &Arc<Variant>,
        surroundings: &dyn Surroundings<Error>,
        request: Request,
    ) -> Result<()> {
        let snapshot = Snapshot::new(&serving.segment, surroundings)?;
        let mut background = self.background.lock().unwrap_or_else(PoisonError::into_inner);
        if background.as_ref().is_some_and(|thread| !thread.is_finished()) {
            return Ok(());
        }
        self.shelves().entry(site.clone()).or_default().demand.grant(request.clone());
        let (all, site, serving) = (self.clone(), site.clone(), serving.clone());
        let improve = move || {
            let history = if request.is_exact() { History::default() } else { all.history(&site) };
            let outcome = all.import(&site, &snapshot, &history).and_then(|imported| {
                match imported.0.segment.reaches(&serving.segment) {
                    true => all.add(&site, imported, false),
                    false => Err(ErrorKind::Unsupported.because("the segment would be shorter")),
                }
            });
            // Runs go on with the variant that they have.
            _ = outcome.inspect_err(|why| tracing::debug!("not compiling for recurring sizes: {why}"));
        };
        *background = Task::spawn(improve).ok();
        Ok(())
    }

    /// Stops the background, which must not be inside a compiler or a driver when the process ends.
    pub(crate) fn finish(&self) {
        let background = self.background.lock().unwrap_or_else(PoisonError::into_inner).take();
        _ = background.map(Task::stop);
    }

    /// Frees the variants that were not prepared, and says whether there were any.
    pub(crate) fn forget(&self) -> bool {
        let is_spare = |variant: &mut Arc<Variant>| variant.used.load(Ordering::Relaxed) < usize::MAX;
        let forget = |shelf: &mut Shelf| shelf.variants.extract_if(.., is_spare).count();
        self.shelves().values_mut().map(forget).sum::<usize>() > 0
    }
}
