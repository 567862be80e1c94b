//! Copies and fills of strided tensors, many to a launch.
//!
//! Shapes are arguments, so a few kernels serve them all. Each is compiled when it is first needed.

mod job;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use job::{AXES, Axis, Job, Method, PACKET};

use crate::error::ensure;
use crate::{Cache, Device, Function, Launch, Request, Result, Stream};

const THREADS: usize = 256;
/// Packets that each thread of the strided kernel has in flight.
const TURNS: usize = 4;
/// As many as fit in a kernel's arguments.
const JOBS: usize = 16;
const AXIS_WORDS: usize = 5;
const JOB_WORDS: usize = 5 + AXES * AXIS_WORDS;
/// A launch gives all its jobs the blocks of the largest, so a job of more than this goes alone.
const SHARED_BLOCKS: usize = 256;
/// As much as a block's registers can have in flight, with four blocks on a multiprocessor.
const RAGGED_TILE_BYTES: usize = 32 << 10;

/// A tensor's place in memory that kernels can reach.
#[derive(Clone, Copy, Debug)]
pub struct Placed<'a> {
    /// Of its first element.
    pub address: usize,
    /// In elements, for each axis.
    pub strides: &'a [isize],
}

/// What a transfer writes.
#[derive(Clone, Copy, Debug)]
pub enum Contents<'a> {
    /// Another tensor's elements.
    Tensor(Placed<'a>),
    /// The bits of one element.
    Value(u64),
}

/// A copy or a fill of one tensor.
#[derive(Clone, Copy, Debug)]
pub struct Transfer<'a> {
    /// The size of each axis.
    pub shape: &'a [usize],
    /// 1, 2, 4 or 8, and a divisor of the addresses.
    pub element_bytes: usize,
    /// Where it writes.
    pub to: Placed<'a>,
    /// What it writes.
    pub from: Contents<'a>,
}

/// The kernels of transfers on one device.
pub struct Transfers {
    device: Device,
    cache: Cache,
    loaded: Mutex<HashMap<Kernel, Arc<Function>>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Kernel {
    Strided { unit: usize, pack: usize, fill: bool },
    Transpose(Tile),
}

/// What one block of a transpose turns. The sides are in units, and the source's rows run along the width.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Tile {
    unit: usize,
    pack: usize,
    width: usize,
    height: usize,
    ragged: bool,
}

impl Tile {
    /// Rows have at least 128 bytes where the unit's width allows it.
    fn square(unit: usize, pack: usize) -> Self {
        let side = match (unit, pack) {
            (1, 16) => 128,
            (8.., _) => 32,
            _ => 64,
        };
        Self { unit, pack, width: side, height: side, ragged: false }
    }

    /// As tall as the destination's rows can fill, because each end of a row writes only part of a sector.
    fn ragged(unit: usize, row_units: usize) -> Self {
        let height = if row_units > 128 { 256 } else { 128 };
        Self { unit, pack: PACKET / unit, width: RAGGED_TILE_BYTES / height / unit, height, ragged: true }
    }
}

impl Kernel {
    /// The entry, the source and the shared memory.
    fn describe(self) -> (&'static str, String, usize) {
        let (Self::Strided { unit, pack, .. } | Self::Transpose(Tile { unit, pack, .. })) = self;
        let mut constants = vec![("THREADS", THREADS), ("AXES", AXES), ("UNIT", unit), ("PACK", pack)];
        let (entry, body, shared_bytes) = match self {
            Self::Strided { fill, .. } => {
                constants.extend([("JOBS", JOBS), ("TURNS", TURNS), ("FILL", fill.into())]);
                ("strided", include_str!("strided.cu"), 0)
            }
            Self::Transpose(Tile { width, height, ragged: false, .. }) => {
                constants.extend([("WIDTH", width), ("HEIGHT", height)]);
                ("transpose", concat!(include_str!("tiles.cuh"), include_str!("transpose.cu")), width * height * unit)
            }
            Self::Transpose(Tile { width, height, ragged: true, .. }) => {
                let word = unit.max(4);
                constants.extend([("WIDTH", width), ("HEIGHT", height), ("WORD", word)]);
                // As `row_offset` in the kernel pads them.
                let rows = height * (width * unit + PACKET + word) + height / pack * word;
                ("ragged", concat!(include_str!("tiles.cuh"), include_str!("ragged.cu")), rows)
            }
        };
        let constants: String = constants.iter().map(|(name, value)| format!("#define {name} {value}\n")).collect();
        (entry, format!("{constants}{}{body}", include_str!("axes.cuh")), shared_bytes)
    }
}

/// An array of `Axis` in `axes.cuh`.
fn axis_words(axes: &[Axis]) -> impl Iterator<Item = u64> {
    let words = axes.iter().flat_map(|&Axis { size, to, from }| {
        let shift = 31 + u64::from(size.next_power_of_two().ilog2());
        [size as u64, (1u64 << shift).div_ceil(size as u64), shift, to as u64, from as u64]
    });
    words.chain(std::iter::repeat(0)).take(AXES * AXIS_WORDS)
}

fn blocks(job: &Job, pack: usize) -> usize {
    (job.units() / pack).div_ceil(THREADS * TURNS)
}

/// A `Job` in `strided.cu`.
fn job_words(job: &Job, pack: usize) -> Vec<u64> {
    let mut axes = job.axes.clone();
    axes[0] = axes[0].grouped(pack);
    // Neighbouring threads then use every byte of the lines that they load, as when pixels are split into planes.
    if let Some(across) = job.across().filter(|_| pack > 1) {
        axes[..=across].rotate_right(1);
    }
    let (from, packets) = (job.fill.unwrap_or(job.from as u64), job.units() / pack);
    let head = [job.to as u64, from, packets as u64, axes.len() as u64, job.axes[0].from as u64];
    head.into_iter().chain(axis_words(&axes)).collect()
}

impl Transfers {
    /// Compiles nothing yet.
    pub fn new(device: &Device, cache: Cache) -> Self {
        Self { device: device.clone(), cache, loaded: Mutex::default() }
    }

    /// Enqueues transfers, which run in no particular order among themselves.
    ///
    /// # Safety
    /// Every element lies in memory that kernels can reach. That and `self` stay valid until the transfers have run,
    /// and nothing races with them. No destination overlaps a source.
    pub unsafe fn enqueue(&self, stream: &Stream, transfers: &[Transfer<'_>]) -> Result<()> {
        transfers.iter().try_for_each(check)?;
        let jobs: Vec<_> = transfers.iter().flat_map(job::jobs).collect();
        let mut small = BTreeMap::<_, Vec<_>>::new();
        for job in &jobs {
            let pack = match job.method() {
                Method::Dense if jobs.len() == 1 || blocks(job, 1) > SHARED_BLOCKS => {
                    // SAFETY: the caller's promise.
                    unsafe { stream.copy(job.to, job.from, job.units() * job.unit) }?;
                    continue;
                }
                Method::Transposed { pack, across } => {
                    // SAFETY: the caller's promise.
                    unsafe { self.transpose(stream, job, Tile::square(job.unit, pack), across) }?;
                    continue;
                }
                Method::Ragged { across } => {
                    // SAFETY: the caller's promise.
                    unsafe { self.transpose(stream, job, Tile::ragged(job.unit, job.axes[0].size), across) }?;
                    continue;
                }
                Method::Dense => 1,
                Method::Strided { pack } => pack,
            };
            if blocks(job, pack) > SHARED_BLOCKS {
                // SAFETY: the caller's promise.
                unsafe { self.strided(stream, &[job], pack) }?;
            } else {
                small.entry((pack, job.unit, job.fill.is_some())).or_default().push(job);
            }
        }
        // SAFETY: the caller's promise.
        let launch = |jobs: &[&Job], pack| unsafe { self.strided(stream, jobs, pack) };
        small.iter().try_for_each(|(&(pack, ..), jobs)| jobs.chunks(JOBS).try_for_each(|jobs| launch(jobs, pack)))
    }

    /// # Safety
    /// As [`Self::enqueue`], for jobs of one unit that are all fills or all copies.
    unsafe fn strided(&self, stream: &Stream, jobs: &[&Job], pack: usize) -> Result<()> {
        let kernel = Kernel::Strided { unit: jobs[0].unit, pack, fill: jobs[0].fill.is_some() };
        let mut arguments: Vec<_> = jobs.iter().flat_map(|job| job_words(job, pack)).collect();
        arguments.resize(JOBS * JOB_WORDS, 0);
        let grid = [jobs.iter().map(|job| blocks(job, pack)).max().unwrap_or(1), jobs.len(), 1];
        // SAFETY: the caller's promise.
        unsafe { self.launch(stream, kernel, grid, &arguments, jobs) }
    }

    /// # Safety
    /// As [`Self::enqueue`].
    unsafe fn transpose(&self, stream: &Stream, job: &Job, tile: Tile, across: usize) -> Result<()> {
        let mut axes = job.axes.clone();
        axes[1..=across].rotate_right(1);
        let (y, x) = (axes[0], axes[1]);
        (axes[0], axes[1]) = (y.grouped(tile.height), x.grouped(tile.width));
        let Range { start, end } = job.source_extent();
        let head = [job.to, job.from, start, end, x.size, y.size, x.to as usize, y.from as usize, axes.len()];
        let arguments: Vec<_> = head.into_iter().map(|word| word as u64).chain(axis_words(&axes)).collect();
        let grid = [axes.iter().map(|axis| axis.size).product(), 1, 1];
        // SAFETY: the caller's promise.
        unsafe { self.launch(stream, Kernel::Transpose(tile), grid, &arguments, &[job]) }
    }

    /// # Safety
    /// As [`Self::enqueue`], with the kernel's arguments for these jobs.
    unsafe fn launch(
        &self,
        stream: &Stream,
        kernel: Kernel,
        grid: [usize; 3],
        arguments: &[u64],
        jobs: &[&Job],
    ) -> Result<()> {
        let function = &*self.function(kernel)?;
        let footprint = &jobs.iter().flat_map(|job| job.footprint()).collect::<Vec<_>>();
        let (threads, shared_bytes) = (THREADS, function.shared_bytes());
        let launch = Launch {
            function,
            grid,
            threads,
            cluster: 1,
            shared_bytes,
            pdl: false,
            arguments,
            footprint,
            streamed: None,
        };
        // SAFETY: the caller's promise, and functions stay loaded for as long as `self` lives.
        unsafe { stream.launch(&launch) }
    }

    fn function(&self, kernel: Kernel) -> Result<Arc<Function>> {
        let loaded = || self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(function) = loaded().get(&kernel) {
            return Ok(function.clone());
        }
        let ((entry, source, shared_bytes), facts) = (kernel.describe(), self.device.facts());
        let code = facts.toolchain.compile(&Request { source: &source, entry, arch: facts.spec.arch }, &self.cache)?;
        // SAFETY: the device's own toolchain made the code.
        let function = Arc::new(unsafe { self.device.load(&code, entry, shared_bytes) }?);
        Ok(loaded().entry(kernel).or_insert(function).clone())
    }
}

fn check(&Transfer { shape, element_bytes: bytes, to, from }: &Transfer<'_>) -> Result<()> {
    ensure!([1, 2, 4, 8].contains(&bytes), "an element cannot have {bytes} bytes");
    for Placed { address, strides } in [to, if let Contents::Tensor(from) = from { from } else { to }] {
        ensure!(strides.len() == shape.len(), "the strides {strides:?} do not suit the shape {shape:?}");
        ensure!(address % bytes == 0 || shape.contains(&0), "{address:#x} is misaligned for elements of {bytes} bytes");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Arch, Toolchain};

    #[test]
    fn multiplying_divides_every_index() {
        for size in [1, 2, 3, 7, 640, 65_537, (1 << 29) + 1, (1 << 30) - 1, 1 << 30] {
            let words: Vec<_> = axis_words(&[Axis { size, to: 0, from: 0 }]).collect();
            let (size, top) = (size as u64, (1 << 31) - 1);
            for index in [0, size - 1, size, top / size * size - 1, top / size * size, top] {
                assert_eq!((index * u64::from(words[1] as u32)) >> words[2], index / size, "{index} / {size}");
            }
        }
    }

    #[test]
    fn every_kernel_compiles_for_old_and_new_gpus() {
        let amd = crate::hiprtc_test_archs();
        for (unit, pack) in [1, 2, 4, 8, 16].into_iter().flat_map(|unit| [(unit, 1), (unit, 16 / unit)]) {
            let strided = |pack, fill| Kernel::Strided { unit, pack, fill };
            let ragged = [128, 256].into_iter().filter(|_| pack > 1).map(|row| Tile::ragged(unit, row));
            let transposes = ragged.chain([Tile::square(unit, pack)]).map(Kernel::Transpose);
            for kernel in transposes.chain([strided(pack, false), strided(1, true)]) {
                let (entry, source, _) = kernel.describe();
                for arch in [75, 90].map(|capability| Arch::Nvidia { capability, specific: false }) {
                    Toolchain::Nvrtc.compile(&Request { source: &source, entry, arch }, &Cache::default()).unwrap();
                }
                for &arch in amd.iter().skip(unit.ilog2() as usize % 2).step_by(2) {
                    Toolchain::Hiprtc.compile(&Request { source: &source, entry, arch }, &Cache::default()).unwrap();
                }
            }
        }
    }
}
