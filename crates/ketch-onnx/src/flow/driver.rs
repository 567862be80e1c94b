//! Takes a run through a model, segment by segment, on any target.
//!
//! Between segments it applies the control flow that importing could not decide. It reads only the values that decide
//! something, and leaves all others where they are.

use std::cell::RefCell;
use std::ops::Range;

// Each trip of a loop looks dozens of long names up, and a short trip takes the host longer than the GPU.
use foldhash::HashMap;
use ketch_ir::{Sizes, Tensor, byte_count};

use super::formula::{Formula, integers};
use super::held::Held;
use super::segment::{Found, Given, RANDOM_STATE, Segment, Site, Surroundings};
use super::{Flow, Item, Items, apply};
use crate::error::{ensure, invalid, unsupported};
use crate::format::call::Call;
use crate::format::context::{Context, check_outputs};
use crate::format::model::{Body, Model, Port};
use crate::limits::{Limit, check_tensor};
use crate::{Failure, Result};

/// Compiles and runs segments, and keeps tensors between them.
pub trait Machine {
    /// Where it keeps a tensor, other than on the host.
    type Storage;
    /// A segment that is ready to run.
    type Compiled: AsRef<Segment>;
    /// Why it fails.
    type Error;
    /// Whether it makes up the conditions that it is asked for. A true one might keep it in a loop for ever.
    const IS_DRY: bool = false;

    /// Finds or compiles a segment that serves these surroundings, and gives its symbols' values.
    fn find(
        &self,
        site: &Site,
        surroundings: &dyn Surroundings<Self::Error>,
    ) -> Result<(Self::Compiled, Sizes), Self::Error>;

    /// Runs its graph. The outputs need not be ready until they are read.
    fn run(
        &self,
        compiled: &Self::Compiled,
        sizes: &Sizes,
        inputs: &[Kept<Self>],
    ) -> Result<Vec<Kept<Self>>, Self::Error>;

    /// A tensor's elements.
    fn read(&self, tensor: &Kept<Self>) -> Result<Tensor, Self::Error>;

    /// Makes `rows` rows, each of one run from every piece in turn. Not all the pieces are on the host.
    fn assemble(&self, pieces: &[Piece<'_, Self::Storage>], rows: usize) -> Result<Self::Storage, Self::Error>;

    /// The next value of [`RANDOM_STATE`].
    fn random_state(&self) -> [u64; 2];
}

type Kept<M> = Held<<M as Machine>::Storage>;
type Driven<T, M> = Result<T, Failure<<M as Machine>::Error>>;

/// The same bytes of each row of a tensor.
pub struct Piece<'a, M> {
    /// The tensor.
    pub from: &'a Held<M>,
    /// The bytes within a row.
    pub run: Range<usize>,
}

/// Runs a model on inputs that are in its order, and gives its outputs.
pub fn drive<M: Machine>(model: &Model, machine: &M, inputs: Vec<Kept<M>>) -> Driven<Vec<Kept<M>>, M> {
    let inputs = model.inputs.iter().map(|port| port.name.clone()).zip(inputs.into_iter().map(Item::Tensor));
    let values = RefCell::new(inputs.collect());
    let main = Activation { machine, context: Context::main(model), path: Vec::new(), values, enclosing: None };
    let tensor = |(item, port): (Item<_>, &Port)| Ok(item.tensor().map_err(|why| why.at(&port.name))?);
    main.run()?.into_iter().zip(model.outputs()).map(tensor).collect()
}

/// One pass through a body.
struct Activation<'a, M: Machine> {
    machine: &'a M,
    context: Context<'a>,
    path: Vec<(usize, Option<&'static str>)>,
    values: RefCell<HashMap<String, Item<Kept<M>>>>,
    enclosing: Option<&'a Activation<'a, M>>,
}

impl<M: Machine> Activation<'_, M> {
    fn get(&self, name: &str) -> Option<Item<Kept<M>>> {
        self.values.borrow().get(name).cloned().or_else(|| self.enclosing?.get(name))
    }

    fn required(&self, name: &str) -> Driven<Item<Kept<M>>, M> {
        self.get(name).ok_or_else(|| invalid!("{name:?} has no value").into())
    }

    fn elements(&self, tensor: &Kept<M>) -> Driven<Tensor, M> {
        self.machine.read(tensor).map_err(Failure::Caller)
    }

    fn run(&self) -> Driven<Vec<Item<Kept<M>>>, M> {
        let (body, mut site) = (self.context.body, Site { path: self.path.clone(), node: 0 });
        loop {
            let (compiled, sizes) = self.machine.find(&site, self).map_err(Failure::Caller)?;
            self.run_segment(&compiled, &sizes)?;
            let &Segment { end, is_last, .. } = compiled.as_ref();
            if is_last {
                return body.outputs.iter().map(|port| self.required(&port.name)).collect();
            } else if end == site.node {
                self.step(end).map_err(|error| error.at(&body.nodes[end].origin))?;
            }
            site.node = end.max(site.node + 1);
            self.values.borrow_mut().retain(|name, _| body.names.is_needed_from(name, site.node));
        }
    }

    fn run_segment(&self, compiled: &M::Compiled, sizes: &Sizes) -> Driven<(), M> {
        let input = |name| match name {
            RANDOM_STATE => Ok(Tensor::new(&[2], &self.machine.random_state())?.into()),
            _ => Ok(self.required(name)?.tensor()?),
        };
        let inputs = compiled.as_ref().inputs().map(input).collect::<Driven<Vec<_>, M>>()?;
        let outputs = self.machine.run(compiled, sizes, &inputs).map_err(Failure::Caller)?;
        let tensor = |given: &Given| match *given {
            Given::Output(position) => Ok(outputs[position].clone()),
            Given::Counted(position, ref formula) => {
                self.count_on_host(formula, sizes, &outputs[position])?;
                Ok(outputs[position].clone())
            }
            Given::Trimmed { output, axis, count } => {
                let count = integers(&self.elements(&outputs[count])?)?.into_iter().sum::<i64>();
                self.part(&outputs[output], axis, 0..count as usize)
            }
            Given::Input(position) => Ok(inputs[position].clone()),
            Given::Constant(ref tensor) => Ok(tensor.clone().into()),
            Given::Computed(ref formula) => Ok(formula.evaluate(sizes, &[])?.into()),
        };
        self.values.borrow_mut().reserve(compiled.as_ref().gives.len());
        for (name, given) in &compiled.as_ref().gives {
            let item = given.try_map(tensor)?;
            self.values.borrow_mut().insert(name.clone(), item);
        }
        Ok(())
    }

    fn count_on_host(&self, formula: &Formula, sizes: &Sizes, output: &Kept<M>) -> Driven<(), M> {
        let inputs = formula.inputs().map(|name| Ok(self.required(name)?.tensor()?)).collect::<Driven<Vec<_>, M>>()?;
        if !M::IS_DRY && !output.is_on_host() && inputs.iter().all(Held::is_on_host) {
            let inputs = inputs.iter().map(|input| self.elements(input)).collect::<Driven<Vec<_>, M>>()?;
            output.set_on_host(formula.evaluate(sizes, &inputs)?);
        }
        Ok(())
    }

    /// Applies a node that no segment could take.
    fn step(&self, position: usize) -> Driven<(), M> {
        let (context, node) = (&self.context, &self.context.body.nodes[position]);
        let (frame, inputs) = (&Driving(self, position), node.inputs.iter().map(|name| self.get(name)).collect());
        let outputs = if context.model.functions.contains_key(&node.operator) {
            self.enter(position, None, inputs)?
        } else {
            let (opset, attributes) = (context.opset(), context.attributes(node));
            apply(&node.operator, &Call { builder: (), frame, opset, inputs, attributes, outputs: &node.outputs })?
        };
        check_outputs(node, outputs.len())?;
        let named = node.outputs.iter().cloned().zip(outputs).filter(|(name, _)| !name.is_empty());
        self.values.borrow_mut().extend(named);
        Ok(())
    }

    fn enter(
        &self,
        node: usize,
        attribute: Option<&'static str>,
        inputs: Vec<Option<Item<Kept<M>>>>,
    ) -> Driven<Vec<Item<Kept<M>>>, M> {
        let context = self.context.inner(&self.context.body.nodes[node], attribute)?;
        let values = RefCell::new(context.parameters(inputs)?.map(|(name, item)| (name.to_owned(), item)).collect());
        let path = [self.path.as_slice(), &[(node, attribute)]].concat();
        Activation { machine: self.machine, context, path, values, enclosing: attribute.map(|_| self) }.run()
    }

    fn part(&self, x: &Kept<M>, axis: usize, range: Range<usize>) -> Driven<Kept<M>, M> {
        let fits = x.shape.get(axis).is_some_and(|&length| range.end <= length);
        ensure!(fits, "{} has no positions {range:?} on axis {axis}", x.ty());
        self.assemble(&[(x, range)], axis)
    }

    /// Joins a range of an axis from each of some tensors, which are alike in all else.
    fn assemble(&self, parts: &[(&Kept<M>, Range<usize>)], axis: usize) -> Driven<Kept<M>, M> {
        let (first, mut shape) = (parts[0].0, parts[0].0.shape.clone());
        shape[axis] = parts.iter().fold(0, |length, part| part.1.len().saturating_add(length));
        check_tensor(first.dtype, &shape)?;
        let bytes = byte_count(first.dtype, &shape).ok_or_else(|| unsupported!("a tensor of {shape:?}"))?;
        if parts.len() == 1 && shape == first.shape {
            return Ok(first.clone());
        } else if bytes == 0 {
            return Ok(Tensor::zeros(first.dtype, &shape)?.into());
        }
        let rows: usize = shape[..axis].iter().product();
        let unit = bytes / rows / shape[axis];
        let filled = parts.iter().filter(|part| !part.1.is_empty());
        let pieces: Vec<_> = filled.map(|(from, at)| Piece { from, run: at.start * unit..at.end * unit }).collect();
        if !pieces.iter().all(|piece| piece.from.is_on_host()) {
            return Ok(Held::new(first.dtype, shape, self.machine.assemble(&pieces, rows).map_err(Failure::Caller)?));
        }
        let (mut joined, mut start) = (Tensor::zeros(first.dtype, &shape)?, 0);
        for Piece { from, run } in pieces {
            let from = self.elements(from)?;
            let from = from.bytes().chunks(from.bytes().len() / rows);
            for (to, from) in joined.bytes_mut().chunks_mut(bytes / rows).zip(from) {
                to[start..][..run.len()].copy_from_slice(&from[run.clone()]);
            }
            start += run.len();
        }
        Ok(joined.into())
    }
}

impl<M: Machine> Surroundings<M::Error> for Activation<'_, M> {
    fn find(&self, name: &str) -> Found {
        match self.values.borrow().get(name) {
            Some(Item::Tensor(tensor)) => Found::Tensor(tensor.ty()),
            Some(_) => Found::Other,
            None => self.enclosing.map_or(Found::Nothing, |enclosing| enclosing.find(name)),
        }
    }

    fn read(&self, name: &str) -> Driven<Tensor, M> {
        self.elements(&self.required(name)?.tensor()?)
    }
}

/// The node at a position, as the driver applies it.
struct Driving<'a, M: Machine>(&'a Activation<'a, M>, usize);

impl<M: Machine> Flow for Driving<'_, M> {
    type Tensor = Kept<M>;
    type Error = Failure<M::Error>;

    fn rank(&self, x: &Kept<M>) -> usize {
        x.shape.len()
    }

    fn length(&self, x: &Kept<M>, axis: usize) -> Driven<usize, M> {
        x.shape.get(axis).copied().ok_or_else(|| invalid!("{} has no axis {axis}", x.ty()).into())
    }

    fn integers(&self, x: &Kept<M>) -> Driven<Vec<i64>, M> {
        Ok(integers(&self.0.elements(x)?)?)
    }

    fn constant(&self, tensor: Tensor) -> Kept<M> {
        tensor.into()
    }

    fn part(&self, x: &Kept<M>, axis: usize, range: Range<usize>, keep_axis: bool) -> Driven<Kept<M>, M> {
        let mut part = self.0.part(x, axis, range)?;
        if !keep_axis {
            part.shape.remove(axis);
        }
        Ok(part)
    }

    fn join(&self, parts: &[Kept<M>], axis: usize, new_axis: bool) -> Driven<Kept<M>, M> {
        let (first, mut parts) = (&parts[0], parts.to_vec());
        for part in &mut parts {
            let differs = |other: usize| (new_axis || other != axis) && part.shape[other] != first.shape[other];
            let is_alike = (part.dtype, part.shape.len()) == (first.dtype, first.shape.len());
            ensure!(is_alike && !(0..part.shape.len()).any(differs), "cannot join {} and {}", first.ty(), part.ty());
            if new_axis {
                part.shape.insert(axis, 1);
            }
        }
        self.0.assemble(&parts.iter().map(|part| (part, 0..part.shape[axis])).collect::<Vec<_>>(), axis)
    }

    fn enter(&self, attribute: &'static str, inputs: Items<Self>) -> Driven<Items<Self>, M> {
        self.0.enter(self.1, Some(attribute), inputs.into_iter().map(Some).collect())
    }

    fn repeat(&self, _: &Body, _: u64) -> Driven<(), M> {
        Ok(())
    }

    /// An axis of a tensor with no elements could be cut into any number of parts.
    fn split_into(&self, parts: usize) -> Driven<(), M> {
        Ok(Limit::Nodes.check(parts, "the number of parts")?)
    }
}
