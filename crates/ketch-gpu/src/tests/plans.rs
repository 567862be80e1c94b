//! Builds plans of `mix.cu`.

use fastrand::Rng;
use ketch_device::Device;
use ketch_ir::{DType, Shape, Tensor, TensorType};

use crate::exec::{Options, Program};
use crate::plan::{Argument, Buffer, BufferId, BufferKind, Cost, Kernel, Launch, Plan, Port, Region, Step, Work};

const STATUS: BufferId = BufferId(0);
pub const FAULT: &str = "the data is bad";

pub struct Builder(pub Plan);

impl Builder {
    pub fn new() -> Self {
        let status = Buffer::new("status".to_owned(), 4, BufferKind::Status);
        Self(Plan { buffers: vec![status], faults: vec![FAULT.to_owned()], multiprocessors: 132, ..Plan::default() })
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
        self.0.buffers.push(Buffer::new(name.to_owned(), 4 * words, kind));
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
            pdl: true,
        };
        self.0.steps.push(Step {
            tiling: None,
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
    let packing = crate::plan::Packing::Dense { dtype: ketch_ir::DType::U32, inner: 0 };
    let one = plan.buffer("one", BufferKind::Constant(crate::plan::Weights { tensor: tensor([1]), packing }), 1);
    let last = (0..length).fold(x, |last, link| plan.then(&format!("t{link}"), last, one, 2.0));
    let y = plan.buffer("y", BufferKind::Output, 64);
    plan.mix(y, last, x, 2.0);
    plan.0
}

pub fn chain_result(length: usize, x: u32) -> u32 {
    3 * (0..length).fold(x, |value, _| 3 * value + 1) + x
}

/// A stem, then independent branches whose steps each take `microseconds`, each ending in its columns of the output.
pub fn fan(branches: usize, length: usize, microseconds: f64) -> Plan {
    let mut plan = Builder::new();
    let x = plan.buffer("x", BufferKind::Input, 8);
    let y = plan.buffer("y", BufferKind::Output, 8 * branches);
    let stem = plan.then("stem", x, x, microseconds);
    for branch in 0..branches {
        let last = (1..length).fold(stem, |last, link| plan.then(&format!("t{branch}.{link}"), last, x, microseconds));
        plan.mix(
            Region { offset: 8 * branch, run_bytes: 8, stride: 8 * branches, runs: 4, ..y },
            last,
            x,
            microseconds,
        );
    }
    plan.0
}

/// Steps that read and overwrite strided parts of buffers, and never read what is unwritten.
pub fn random(seed: u64) -> Plan {
    let random = &mut Rng::with_seed(seed);
    let mut plan = Builder::new();
    let mut buffers = vec![plan.buffer("x", BufferKind::Input, 24)];
    for step in 0..random.usize(2..30) {
        let microseconds = [0.0, 3.0, 10.0, 40.0][random.usize(..4)];
        let (to, fresh) = match random.usize(..buffers.len() + 6) {
            old if (1..buffers.len()).contains(&old) && random.bool() => (part(buffers[old], random), false),
            _ if random.u8(..4) == 0 => (plan.buffer(&format!("y{step}"), BufferKind::Output, 24), true),
            _ => (plan.buffer(&format!("t{step}"), BufferKind::Scratch, random.usize(24..200)), true),
        };
        let others: Vec<_> = buffers.iter().filter(|other| other.buffer != to.buffer).collect();
        let [first, second] = [(); 2].map(|()| part(*others[random.usize(..others.len())], random));
        plan.mix(to, first, second, microseconds);
        buffers.extend(fresh.then_some(to));
    }
    plan.0
}

/// Some of the first 24 words of a buffer.
fn part(whole: Region, random: &mut Rng) -> Region {
    let (offset, run) = (random.usize(..12), random.usize(1..4));
    let stride = run + random.usize(..5);
    let runs = random.usize(1..=(24 - offset - run) / stride + 1);
    Region { offset: 4 * offset, run_bytes: 4 * run, stride: 4 * stride, runs, ..whole }
}

pub fn random_inputs(plan: &Plan, seed: u64) -> Vec<Tensor> {
    let mut random = Rng::with_seed(seed);
    plan.inputs.iter().map(|port| tensor((0..port.ty.bytes() / 4).map(|_| random.u32(..)))).collect()
}

pub fn bytes(region: &Region) -> impl Iterator<Item = usize> + Clone + '_ {
    (0..region.runs).flat_map(|run| (region.offset + run * region.stride..).take(region.run_bytes))
}

/// What a plan without constants gives, run in order with every buffer apart.
pub fn evaluate(plan: &Plan, inputs: &[Tensor]) -> Vec<Tensor> {
    let mut memory: Vec<_> = plan.buffers.iter().map(|buffer| vec![0u32; buffer.bytes / 4]).collect();
    for (port, input) in plan.inputs.iter().zip(inputs) {
        memory[port.buffer.0] = input.elements().unwrap().to_vec();
    }
    for step in &plan.steps {
        let words = |region| bytes(region).step_by(4).map(|byte| byte / 4);
        let (to, first, second) = (&step.writes[0], &step.reads[0], &step.reads[1]);
        for ((at, a), b) in words(to).zip(words(first).cycle()).zip(words(second).cycle()) {
            memory[to.buffer.0][at] =
                memory[first.buffer.0][a].wrapping_mul(3).wrapping_add(memory[second.buffer.0][b]);
        }
    }
    plan.outputs.iter().map(|port| tensor(memory[port.buffer.0].clone())).collect()
}

pub fn program(device: &Device, plan: Plan) -> Program {
    Program::new(device, plan, &Options::default(), &|_, _| ()).unwrap()
}
