//! Turns a step into a launch, once its buffers have addresses.

use ketch_device::{Access, Function, Launch, Span};

use crate::plan::{Argument, BufferKind, Plan, Region, Step, Work};

/// A step with real addresses.
pub(super) struct Bound<'a> {
    launch: Launch<'a>,
    arguments: Vec<u64>,
    footprint: Vec<Span>,
}

impl<'a> Bound<'a> {
    /// `addresses` has one entry for each of the plan's buffers.
    pub fn new(plan: &Plan, step: &Step, function: &'a Function, addresses: &[usize]) -> Self {
        let Work::Kernel(launch) = &step.work;
        let span = |access, &Region { buffer, offset, run_bytes, stride, runs }: &Region| Span {
            access,
            address: addresses[buffer.0].wrapping_add(offset),
            run_bytes,
            stride,
            runs,
        };
        let mut footprint = Vec::new();
        for region in &step.reads {
            let constant = matches!(plan.buffers[region.buffer.0].kind, BufferKind::Constant(_));
            footprint.push(span(if constant { Access::Constant } else { Access::Read }, region));
        }
        footprint.extend(step.writes.iter().map(|region| span(Access::Write, region)));
        let mut arguments = Vec::new();
        for argument in &launch.arguments {
            arguments.push(match *argument {
                Argument::Size(ref size) => size.hint() as u64,
                Argument::Pointer { buffer, offset } => {
                    // These cannot race, so a step need not list them.
                    let (address, buffer) = (addresses[buffer.0], &plan.buffers[buffer.0]);
                    match buffer.kind {
                        BufferKind::Constant(_) => {
                            footprint.push(Span::contiguous(Access::Constant, address, buffer.bytes))
                        }
                        BufferKind::Status => {
                            footprint.push(Span::contiguous(Access::Write, address, size_of::<u32>()))
                        }
                        _ => {}
                    }
                    address.wrapping_add(offset) as u64
                }
            });
        }
        let launch = Launch {
            function,
            grid: launch.grid.each_ref().map(|size| size.hint().max(0) as usize),
            threads: launch.threads,
            cluster: launch.cluster,
            shared_bytes: launch.shared_bytes,
            early: launch.early,
            arguments: &[],
            footprint: &[],
        };
        Self { launch, arguments, footprint }
    }

    pub fn launch(&self) -> Launch<'_> {
        Launch { arguments: &self.arguments, footprint: &self.footprint, ..self.launch }
    }
}
