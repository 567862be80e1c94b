//! Runs small kernels over mapped memory.

use ketch_device::{
    Access, Allocation, Cache, Device, Function, Launch, MemoryKind, Request, Result, Span, Stream, Waiting,
};

/// A kernel's body, which has `in`, `out`, `t` and `shared`, and how to launch it.
#[derive(Clone, Copy)]
pub struct Kernel<'a> {
    pub body: &'a str,
    pub grid: [usize; 3],
    pub threads: usize,
    pub cluster: usize,
    pub shared_bytes: usize,
    pub pdl: bool,
    /// The blocks that must fit a multiprocessor.
    pub blocks: usize,
}

pub const WARP: Kernel =
    Kernel { body: "", grid: [1, 1, 1], threads: 32, cluster: 1, shared_bytes: 1024, pdl: false, blocks: 1 };

pub fn source(body: &str) -> String {
    bounded_source(body, 1)
}

fn bounded_source(body: &str, blocks: usize) -> String {
    format!(
        "struct Arguments {{ const u32* in; u32* out; }}; struct alignas(16) Four {{ u32 v[4]; }}; \
         KERNEL(256, {blocks}) void test(const Arguments args) {{ const u32* in = args.in; u32* out = args.out; \
         const u32 t = thread_index(); u32* shared = (u32*)shared_memory(); {body} }}"
    )
}

pub fn mapped(device: &Device, words: &[u32]) -> Allocation {
    let mut memory = device.allocate(MemoryKind::Mapped, size_of_val(words)).unwrap();
    let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    memory.host_mut().unwrap().copy_from_slice(&bytes);
    memory
}

pub fn words(memory: &Allocation) -> Vec<u32> {
    memory.host().unwrap().as_chunks().0.iter().map(|bytes| u32::from_le_bytes(*bytes)).collect()
}

impl Kernel<'_> {
    pub fn load(&self, device: &Device) -> Result<Function> {
        let request =
            Request { source: &bounded_source(self.body, self.blocks), entry: "test", arch: device.facts().spec.arch };
        let code = device.facts().toolchain.compile(&request, &Cache::default())?;
        // SAFETY: the device's own toolchain made the code.
        unsafe { device.load(&code, "test", self.shared_bytes) }
    }

    pub fn bound<R>(
        &self,
        function: &Function,
        input: &Allocation,
        output: &Allocation,
        then: impl FnOnce(&Launch) -> R,
    ) -> R {
        let Self { grid, threads, cluster, shared_bytes, pdl, .. } = *self;
        let arguments = &[input.address() as u64, output.address() as u64];
        let footprint = &[
            Span::contiguous(Access::Read, input.address(), input.bytes()),
            Span::contiguous(Access::Write, output.address(), output.bytes()),
        ];
        then(&Launch { function, grid, threads, cluster, shared_bytes, pdl, arguments, footprint, streamed: None })
    }

    pub fn enqueue(&self, stream: &Stream, function: &Function, input: &Allocation, output: &Allocation) -> Result<()> {
        // SAFETY: tests wait before they free, and run kernels that break the rules only on the simulator.
        self.bound(function, input, output, |launch| unsafe { stream.launch(launch) })
    }

    pub fn run(&self, device: &Device, input: &[u32], outputs: usize) -> Result<Vec<u32>> {
        self.run_loaded(device, &self.load(device)?, &mapped(device, input), outputs)
    }

    pub fn run_loaded(
        &self,
        device: &Device,
        function: &Function,
        input: &Allocation,
        outputs: usize,
    ) -> Result<Vec<u32>> {
        let (stream, output) = (device.stream()?, mapped(device, &vec![0; outputs]));
        self.enqueue(&stream, function, input, &output)?;
        stream.synchronize(Waiting::Spin)?;
        Ok(words(&output))
    }
}
