//! One kernel in the making: its arguments, and the memory that it touches.

use ketch_ir::{DType, Dim, Tensor, Value};

use super::arguments::{Arguments, Declared, Fault, Pointer, TensorMap};
use super::config::Field;
use super::{files, print};
use crate::fuse::precision::Arithmetic;
use crate::memory::{MemoryMap, Place};
use crate::plan::{Argument, BufferId, Cost, Kernel, Launch, Matrix, Region, Step, Work};
use crate::weights::Packing;

/// How a kernel is launched.
pub struct Geometry {
    /// Blocks along x, y and z.
    pub grid: [Dim; 3],
    /// Threads in a block.
    pub threads: usize,
    /// Blocks in a cluster.
    pub cluster: usize,
    /// Shared memory for each block.
    pub shared_bytes: usize,
}

impl Geometry {
    /// A row of blocks with no clusters.
    pub fn row(blocks: Dim, threads: usize, shared_bytes: usize) -> Self {
        Self { grid: [blocks, 1.into(), 1.into()], threads, cluster: 1, shared_bytes }
    }
}

/// Hands out the pointers that a kernel's configuration holds, and notes what they reach for the race analysis.
pub struct KernelBuilder<'a, 'g> {
    /// Where values lie.
    pub memory: &'a mut MemoryMap<'g>,
    /// Copies that this kernel reads in place of their values.
    pub(super) copies: Vec<(Value, Place)>,
    arguments: Arguments,
    reads: Vec<Region>,
    writes: Vec<Region>,
    /// Regions that are read at computed positions, and so perhaps only a little.
    tables: Vec<Region>,
}

impl<'a, 'g> KernelBuilder<'a, 'g> {
    /// Starts a kernel that reads these copies in place of their values.
    pub fn new(memory: &'a mut MemoryMap<'g>, copies: &[(Value, Place)]) -> Self {
        let [reads, writes, tables] = Default::default();
        Self { memory, copies: copies.to_vec(), arguments: Arguments::default(), reads, writes, tables }
    }

    /// Whether the kernel may compute its anchor with the hardware's quick functions.
    pub fn may_approximate(&self, anchor: Value) -> bool {
        self.memory.fusion.numerics.arithmetic(anchor) == Arithmetic::Approximate
    }

    /// The start of a buffer, for a kernel that only looks at the address.
    pub fn pointer(&mut self, buffer: BufferId, dtype: DType) -> Pointer {
        self.pointer_at(buffer, 0, dtype)
    }

    /// So many bytes into a buffer. The offset is part of the argument, so that layers of one kind share a kernel.
    fn pointer_at(&mut self, buffer: BufferId, offset: usize, dtype: DType) -> Pointer {
        let slot = self.arguments.slot(Argument::Pointer { buffer, offset }, Declared::Pointer(dtype));
        Pointer { slot: Some(slot), dtype }
    }

    /// The buffer of a region that the kernel reads.
    pub fn read(&mut self, region: Region, dtype: DType) -> Pointer {
        note(&mut self.reads, region);
        self.pointer(region.buffer, dtype)
    }

    /// The table of a node that looks bytes up.
    pub(super) fn table(&mut self, lookup: Value, table: &Tensor) -> Pointer {
        let region = self.memory.constant(lookup, table, Packing::Dense { dtype: DType::U8, inner: 0 });
        self.read(region, DType::U8)
    }

    /// The buffer of a region that the kernel writes.
    pub fn write(&mut self, region: Region, dtype: DType) -> Pointer {
        note(&mut self.writes, region);
        self.pointer(region.buffer, dtype)
    }

    /// Memory for so many elements, which the kernel has to itself while it runs.
    pub fn workspace(&mut self, dtype: DType, count: usize) -> Pointer {
        let region = self.memory.workspace(dtype, count);
        self.write(region, dtype)
    }

    /// So many counters, which the kernel finds at zero and must leave so.
    pub fn counters(&mut self, count: usize) -> Pointer {
        let buffer = self.memory.counters(count);
        self.pointer(buffer, DType::U32)
    }

    /// Where the kernel marks a value's range.
    pub(super) fn marks(&mut self, value: Value) -> Pointer {
        let (buffer, offset) = self.memory.marks(value);
        self.pointer_at(buffer, offset, DType::U8)
    }

    /// The pair of a range's ends at a position among all of them, which the kernel reads and may raise.
    pub(super) fn range_ends(&mut self, position: usize, raises: bool) -> Pointer {
        const PAIR_BYTES: usize = 2 * size_of::<f32>();
        let Some(buffer) = self.memory.range_ends else { return Pointer::null(DType::F32) };
        let offset = position * PAIR_BYTES;
        let region = Region::contiguous(buffer, offset, PAIR_BYTES);
        note(&mut self.reads, region);
        if raises {
            note(&mut self.writes, region);
        }
        self.pointer_at(buffer, offset, DType::F32)
    }

    /// A tensor map for fetching a matrix, which lies in a region, so many rows at a time.
    pub fn read_by_tma(&mut self, region: Region, matrix: Matrix, box_rows: usize) -> TensorMap {
        note(&mut self.reads, region);
        TensorMap(self.arguments.slot(Argument::TensorMap(matrix, box_rows), Declared::TensorMap))
    }

    /// Notes that the kernel reads a region at positions that depend on data.
    pub(super) fn look_up(&mut self, region: Region) {
        self.tables.push(region);
    }

    /// A way to report this message. Its number is an argument, so that layers which differ only in their names share a
    /// kernel.
    pub fn fault(&mut self, message: String) -> Fault {
        let (buffer, number) = self.memory.fault(message);
        Fault {
            status: self.arguments.slot(Argument::Pointer { buffer, offset: 0 }, Declared::Pointer(DType::U32)),
            number: self.arguments.slot(Argument::Size(number.into()), Declared::Integer(DType::U64)),
        }
    }

    /// A step that runs the kernel in a file of `kernels`, which is named for its path: `gemm/simt.cu` defines
    /// `gemm_simt`. The caller gives the step its name and its origins.
    pub fn finish(mut self, file: &str, config: impl Into<Field>, geometry: Geometry, mut cost: Cost) -> Step {
        let (config, settings) = (config.into(), self.memory.settings);
        let Geometry { grid, threads, cluster, shared_bytes } = geometry;
        let launch = format!(
            "typedef {} Offset;\nconstexpr u32 THREADS = {threads}, SHARED_BYTES = {shared_bytes};\n",
            if self.memory.needs_wide_offsets() { "u64" } else { "u32" }
        );
        let declarations = print::declare(&config, &mut self.arguments, self.memory.offsets);
        let source = self.memory.shared_source(&(launch + &files::expand(file, &config, &declarations)));

        let bytes = |region: &Region| (region.runs * region.run_bytes) as f64;
        let written: f64 = self.writes.iter().map(bytes).sum();
        let read =
            |region: &Region| if self.tables.contains(region) { bytes(region).min(written) } else { bytes(region) };
        cost.bytes = written + self.reads.iter().map(read).sum::<f64>();
        if cost.microseconds == 0.0 {
            cost.microseconds = settings.streaming_microseconds(cost.bytes);
        }
        let entry = file.trim_end_matches(".cu").replace('/', "_");
        let launch = Launch {
            kernel: Kernel { entry: entry.clone(), source },
            grid,
            threads,
            cluster,
            shared_bytes,
            arguments: self.arguments.into_launch(),
            pdl: settings.gpu.has_pdl,
        };
        Step {
            tiling: None,
            name: entry,
            origins: Vec::new(),
            work: Work::Kernel(launch),
            reads: self.reads,
            writes: self.writes,
            cost,
        }
    }
}

fn note(regions: &mut Vec<Region>, region: Region) {
    if !regions.contains(&region) {
        regions.push(region);
    }
}
