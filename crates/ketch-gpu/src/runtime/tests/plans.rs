//! Builds plans of `mix.cu`.

use ketch_ir::{DType, Shape, Tensor, TensorType};

use crate::plan::{Argument, Buffer, BufferId, BufferKind, Cost, Kernel, Launch, Plan, Port, Region, Step, Work};

const STATUS: BufferId = BufferId(0);
pub const FAULT: &str = "the data is bad";

pub struct Builder(pub Plan);

impl Builder {
    pub fn new() -> Self {
        let status = Buffer { name: "status".to_owned(), bytes: 4, kind: BufferKind::Status };
        Self(Plan { buffers: vec![status], faults: vec![FAULT.to_owned()], ..Plan::default() })
    }

    /// A new buffer, and a port for it if it needs one.
    pub fn buffer(&mut self, name: &str, kind: BufferKind, words: usize) -> Region {
        let buffer = BufferId(self.0.buffers.len());
        let port = Port { name: name.to_owned(), ty: TensorType::new(DType::U32, Shape::of(&[words])), buffer };
        match kind {
            BufferKind::Input => self.0.inputs.push(port),
            BufferKind::Output => self.0.outputs.push(port),
            _ => {}
        }
        self.0.buffers.push(Buffer { name: name.to_owned(), bytes: 4 * words, kind });
        Region::contiguous(buffer, 0, 4 * words)
    }

    /// Adds a step that sets `to` to `3 * first + second`.
    pub fn mix(&mut self, to: Region, first: Region, second: Region, microseconds: f64) {
        let words = |region: Region| {
            let size = |bytes: usize| Argument::Size((bytes / 4).into());
            let start = Argument::Pointer { buffer: region.buffer, offset: region.offset };
            [start, size(region.run_bytes), size(region.stride), size(region.run_bytes * region.runs)]
        };
        let status = Argument::Pointer { buffer: STATUS, offset: 0 };
        let launch = Launch {
            kernel: Kernel { entry: "mix".to_owned(), source: include_str!("mix.cu").into() },
            grid: [1usize; 3].map(Into::into),
            threads: 32,
            cluster: 1,
            shared_bytes: 0,
            arguments: [to, first, second].into_iter().flat_map(words).chain([status]).collect(),
            early: true,
        };
        self.0.steps.push(Step {
            name: format!("make {}", self.0.buffers[to.buffer.0].name),
            origins: Vec::new(),
            work: Work::Kernel(launch),
            reads: vec![first, second],
            writes: vec![to],
            cost: Cost { microseconds, ..Cost::default() },
        });
    }

    /// As [`Self::mix`], into new scratch of the first operand's size.
    pub fn then(&mut self, name: &str, first: Region, second: Region, microseconds: f64) -> Region {
        let to = self.buffer(name, BufferKind::Scratch, first.run_bytes * first.runs / 4);
        self.mix(to, first, second, microseconds);
        to
    }
}

pub fn tensor(words: impl IntoIterator<Item = u32>) -> Tensor {
    let words: Vec<_> = words.into_iter().collect();
    Tensor::new(&[words.len()], &words).unwrap()
}

/// From an input `x` of 64 words, `length` steps that each triple and add one, then `y = 3 * that + x`.
pub fn chain(length: usize) -> Plan {
    let mut plan = Builder::new();
    let x = plan.buffer("x", BufferKind::Input, 64);
    let one = plan.buffer("one", BufferKind::Constant(tensor([1])), 1);
    let last = (0..length).fold(x, |last, link| plan.then(&format!("t{link}"), last, one, 2.0));
    let y = plan.buffer("y", BufferKind::Output, 64);
    plan.mix(y, last, x, 2.0);
    plan.0
}

pub fn chain_result(length: usize, x: u32) -> u32 {
    3 * (0..length).fold(x, |value, _| 3 * value + 1) + x
}
