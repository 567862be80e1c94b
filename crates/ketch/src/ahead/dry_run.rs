//! A machine for the driver that imports each segment that it reaches, and runs none.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use ketch_ir::{Scope, Sizes, Tensor, TensorType};
use ketch_onnx::{Held, History, Machine, Piece, Section, Segment, Site, Surroundings};

use super::scenario::{Inventor, Scenario};
use crate::segments::{import, reclaim};
use crate::{Error, ErrorKind, Model, Options, Result};

/// These bound the work, whatever the model. Real runs compile what lies past them.
const MOST_STEPS: usize = 4096;
const MOST_AT_A_SITE: usize = 12;
const MOST_SEGMENTS: usize = 256;

/// All that a dry run needs of a segment.
pub(crate) struct Outline {
    pub(super) segment: Segment,
    /// It is its graph's, and so gains the guards that compiling adds.
    scope: Scope,
    outputs: Vec<TensorType>,
}

impl Outline {
    pub(crate) fn of(Section { segment, graph, .. }: &Section) -> Rc<Self> {
        let outputs = graph.outputs().iter().map(|(_, value)| graph[*value].ty.clone()).collect();
        Rc::new(Self { segment: segment.clone(), scope: graph.scope().clone(), outputs })
    }
}

#[derive(Default)]
struct Shelf {
    outlines: Vec<Rc<Outline>>,
    history: History,
    /// Whether compiling has failed here, which it is not asked to do twice.
    has_failed: bool,
}

/// What a series of dry runs has imported.
pub(super) struct DryRuns<'a> {
    model: &'a Model,
    options: &'a Options,
    shelves: RefCell<HashMap<Site, Shelf>>,
    imported: Cell<usize>,
}

pub(super) struct Outcome {
    /// How many segments it reached.
    pub steps: usize,
    /// How many counts and conditions it made up.
    pub counts: usize,
    pub choices: usize,
    pub failure: Option<Error>,
}

impl<'a> DryRuns<'a> {
    pub fn new(model: &'a Model, options: &'a Options, first: &[Rc<Outline>]) -> Self {
        let shelves = HashMap::from([(Site::default(), Shelf { outlines: first.to_vec(), ..Shelf::default() })]);
        Self { model, options, shelves: shelves.into(), imported: Cell::new(0) }
    }

    /// Forgets the later segments, but not which of their sizes have changed.
    pub fn with_only_its_history(mut self) -> Self {
        let later = self.shelves.get_mut().iter_mut().filter(|(site, _)| **site != Site::default());
        later.for_each(|(_, shelf)| shelf.outlines.clear());
        Self { imported: Cell::new(0), ..self }
    }

    pub fn run(
        &self,
        types: &[TensorType],
        scenario: Scenario,
        compile: &dyn Fn(&Site, Section) -> Result<()>,
    ) -> Outcome {
        let machine = DryRun { all: self, compile, inventor: Inventor::new(scenario).into(), steps: Cell::new(0) };
        let failure = reclaim(ketch_onnx::drive(&self.model.onnx, &machine, types.iter().map(unknown).collect())).err();
        let Inventor { counts, choices, .. } = machine.inventor.into_inner();
        Outcome { steps: machine.steps.get(), counts, choices, failure }
    }
}

fn unknown(ty: &TensorType) -> Held<()> {
    Held::new(ty.dtype, ty.shape.hints(), ())
}

struct DryRun<'a> {
    all: &'a DryRuns<'a>,
    compile: &'a dyn Fn(&Site, Section) -> Result<()>,
    inventor: RefCell<Inventor>,
    steps: Cell<usize>,
}

struct Reached(Rc<Outline>);

impl AsRef<Segment> for Reached {
    fn as_ref(&self) -> &Segment {
        &self.0.segment
    }
}

impl Machine for DryRun<'_> {
    type Error = Error;
    type Storage = ();
    type Compiled = Reached;
    const IS_DRY: bool = true;

    fn find(&self, site: &Site, surroundings: &dyn Surroundings<Error>) -> Result<(Reached, Sizes)> {
        let DryRuns { model, options, shelves, imported } = self.all;
        let give_up = |why| Err(ErrorKind::Stopped.because(format_args!("{why} at {site:?}")));
        if self.steps.replace(self.steps.get() + 1) == MOST_STEPS {
            return give_up("it has taken too many steps");
        }
        let mut shelves = shelves.borrow_mut();
        let Shelf { outlines, history, has_failed } = shelves.entry(site.clone()).or_default();
        for outline in outlines.iter() {
            let sizes = reclaim(outline.segment.sizes_for(surroundings))?;
            if let Some(sizes) = sizes.filter(|sizes| sizes.meet(&outline.scope.guards())) {
                return Ok((Reached(outline.clone()), sizes));
            }
        }
        // A first segment that is missing is one for which an input's elements decide something.
        if *site == Site::default()
            || *has_failed
            || outlines.len() == MOST_AT_A_SITE
            || imported.get() == MOST_SEGMENTS
        {
            return give_up("nothing more is compiled");
        }
        let section = reclaim(import(model, options, site, surroundings, history))?;
        let outline = Outline::of(&section);
        history.extend(section.seen.clone());
        imported.set(imported.get() + 1);
        (self.compile)(site, section).inspect_err(|_| *has_failed = true)?;
        outlines.push(outline.clone());
        let sizes = Sizes::hinted(&outline.scope);
        Ok((Reached(outline), sizes))
    }

    fn run(&self, Reached(outline): &Reached, sizes: &Sizes, _: &[Held<()>]) -> Result<Vec<Held<()>>> {
        let mut outputs: Vec<_> = outline.outputs.iter().map(|ty| unknown(&sizes.fix(ty))).collect();
        for [count, output, axis] in outline.segment.trimmed() {
            if !outputs[count].is_on_host() {
                let (ty, length) = (outputs[count].ty(), outputs[output].shape[axis]);
                outputs[count] = self.inventor.borrow_mut().count(&ty, length)?.into();
            }
        }
        Ok(outputs)
    }

    fn read(&self, tensor: &Held<()>) -> Result<Tensor> {
        reclaim(tensor.on_host(|()| self.inventor.borrow_mut().elements(&tensor.ty())))
    }

    fn assemble(&self, _: &[Piece<'_, ()>], _: usize) -> Result<()> {
        Ok(())
    }

    fn random_state(&self) -> [u64; 2] {
        [0; 2]
    }
}
