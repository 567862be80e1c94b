//! A user's operators: a kernel, or a host function between copies. Both take dense row-major tensors.

use std::sync::Arc;

use ketch_ir::{Custom, CustomKernel, Op, Tensor, TensorType, Value};

use super::elementwise::Target;
use super::{Codegen, Result};
use crate::emit::Expr;
use crate::memory::Place;
use crate::plan::{Argument, BufferKind, HostCall, Kernel, Launch, Region, Step, Work};
use crate::weights::Packing;

/// What every GPU allows.
const MOST_BLOCKS: [usize; 3] = [i32::MAX as usize, 65535, 65535];
const MOST_THREADS: usize = 1024;
const MOST_ARGUMENTS: usize = 512;

impl Codegen<'_> {
    /// Adds all the operator's steps.
    pub(super) fn custom(&mut self, value: Value, custom: &Arc<Custom>) -> Result<()> {
        let inputs: Vec<_> = self.graph[value].inputs.iter().map(|&input| self.dense_operand(input)).collect();
        let outputs: Vec<_> =
            (0..custom.outputs.len()).map(|output| self.dense_result(value, custom, output)).collect();
        let steps = match &custom.kernel {
            Some(kernel) => {
                self.check_launch(kernel, inputs.len() + outputs.len()).map_err(|why| self.unsupported(value, why))?;
                self.custom_kernel(&custom.name, kernel, inputs, &outputs)
            }
            None => {
                self.check_ranges_of(&inputs);
                self.host_function(value, custom, &inputs, &outputs)
            }
        };
        let origins = vec![self.graph[value].origin.clone()];
        self.choices.extend(steps.into_iter().map(|step| vec![Step { origins: origins.clone(), ..step }]));
        Ok(())
    }

    /// Moves an output to where its readers expect it, unless the operator wrote it there.
    pub(super) fn part(&mut self, value: Value) -> Option<Step> {
        let ty = &self.graph[value].ty;
        let written = self.copies.get(&(value, ty.dtype, last_axis(ty)))?.clone();
        Some(self.copy(value, Some(&written), Target::Own(value)))
    }

    fn dense_operand(&mut self, value: Value) -> Region {
        let ty = &self.graph[value].ty;
        let (dtype, inner) = (ty.dtype, last_axis(ty));
        let place = match (self.graph.as_constant(value), self.memory.row_major(value)) {
            (_, Some(place)) => place,
            _ if ty.bytes() == 0 => self.memory.scratch(value, dtype, inner),
            (Some(tensor), _) => return self.memory.constant(value, tensor, Packing::Dense { dtype, inner }),
            _ => self.materialize(value, dtype, inner).1,
        };
        self.memory.whole(place.buffer)
    }

    fn dense_result(&mut self, all: Value, custom: &Custom, output: usize) -> Place {
        let (graph, ty) = (self.graph, &custom.outputs[output]);
        let wanted = Op::Part { output, offset: custom.offset(output) };
        let Some(part) = graph.values().find(|&part| graph[part].inputs == [all] && graph[part].op == wanted) else {
            return self.memory.temporary(format!("{all} unread output {output}"), ty, BufferKind::Scratch);
        };
        self.memory.row_major(part).unwrap_or_else(|| {
            let place = self.memory.scratch(part, ty.dtype, last_axis(ty));
            self.copies.insert((part, ty.dtype, place.inner), place.clone());
            place
        })
    }

    fn check_launch(&self, kernel: &CustomKernel, tensors: usize) -> std::result::Result<(), String> {
        let CustomKernel { entry, grid, threads, shared_bytes, words, .. } = kernel;
        let (gpu, arguments) = (self.memory.settings.gpu, tensors + words.len());
        let (arch, most_shared) = (gpu.arch, gpu.shared_bytes_per_block);
        let fault = if grid.iter().zip(MOST_BLOCKS).any(|(&size, most)| size > most) {
            format!("a grid of {grid:?}, but the most is {MOST_BLOCKS:?}")
        } else if !(1..=MOST_THREADS).contains(threads) {
            format!("{threads} threads, not 1 to {MOST_THREADS}")
        } else if *shared_bytes > most_shared {
            format!("{shared_bytes} shared bytes, but {arch} has {most_shared}")
        } else if arguments > MOST_ARGUMENTS {
            format!("{arguments} arguments, but at most {MOST_ARGUMENTS} fit")
        } else {
            return Ok(());
        };
        Err(format!("kernel {entry} has {fault}"))
    }

    fn custom_kernel(&mut self, name: &str, kernel: &CustomKernel, reads: Vec<Region>, outputs: &[Place]) -> Vec<Step> {
        let fills = outputs.iter().zip(&kernel.fills).filter(|(place, _)| place.shape.count() != 0);
        let mut steps: Vec<_> = fills.filter_map(|(place, value)| Some(self.fill(place, value.as_ref()?))).collect();
        if kernel.grid.contains(&0) {
            return steps;
        }
        let writes: Vec<_> = outputs.iter().map(|place| self.memory.whole(place.buffer)).collect();
        let pointers = reads.iter().chain(&writes).map(|region| Argument::Pointer { buffer: region.buffer, offset: 0 });
        let launch = Launch {
            kernel: Kernel { entry: kernel.entry.clone(), source: kernel.source.clone() },
            grid: kernel.grid.map(Into::into),
            threads: kernel.threads,
            cluster: 1,
            shared_bytes: kernel.shared_bytes,
            arguments: pointers.chain(kernel.words.iter().map(|&word| Argument::Size(word.into()))).collect(),
            // A user's kernel need not know of PDL.
            pdl: false,
        };
        steps.push(self.plain_step(name.to_owned(), Work::Kernel(launch), reads, writes));
        steps
    }

    /// The device's own fill sets bytes, and a captured one cannot follow a caller's buffer. A kernel does the rest.
    fn fill(&mut self, place: &Place, value: &Tensor) -> Step {
        match value.bytes() {
            &[byte, ref rest @ ..] if rest.iter().all(|&other| other == byte) && self.memory.is_scratch(place) => {
                let writes = vec![self.memory.whole(place.buffer)];
                self.plain_step(format!("fill {}", place.shape), Work::Fill(byte), Vec::new(), writes)
            }
            _ => {
                let ty = TensorType::new(place.dtype, place.shape.clone());
                self.store_each("fill", &ty, place.inner, &[], Target::Place(place), &|_, _| Expr::literal(value))
            }
        }
    }

    fn host_function(&mut self, value: Value, custom: &Arc<Custom>, inputs: &[Region], outputs: &[Place]) -> Vec<Step> {
        let types: Vec<_> = self.graph[value].inputs.iter().map(|&input| self.graph[input].ty.clone()).collect();
        let mut on_host = |role: &str, types: &[TensorType]| -> Vec<Region> {
            let region = |(position, ty)| {
                let place = self.memory.temporary(format!("{value} {role} {position}"), ty, BufferKind::Host);
                self.memory.whole(place.buffer)
            };
            types.iter().enumerate().map(region).collect()
        };
        let (reads, writes) = (on_host("input", &types), on_host("output", &custom.outputs));
        let copy = |name: &str, from: Region, to: Region| {
            (to.run_bytes > 0).then(|| self.plain_step(name.to_owned(), Work::Copy, vec![from], vec![to]))
        };
        let downloads = inputs.iter().zip(&reads).filter_map(|(&from, &to)| copy("download", from, to));
        let uploads = writes.iter().zip(outputs);
        let uploads = uploads.filter_map(|(&from, to)| copy("upload", from, self.memory.whole(to.buffer)));
        let work = Work::Host(HostCall { custom: custom.clone(), inputs: types });
        let call = self.plain_step(custom.name.clone(), work, reads.clone(), writes.clone());
        downloads.chain([call]).chain(uploads).collect()
    }
}

fn last_axis(ty: &TensorType) -> usize {
    ty.shape.len().saturating_sub(1)
}
