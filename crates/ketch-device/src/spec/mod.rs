//! A GPU as data: all that the compiler may assume of one. Passes read this, and never ask for a vendor.

mod table;

use ketch_ir::DType;

use crate::Arch;

/// A card. [`Arch::typical`] gives one from the table, and a driver replaces the figures that it knows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GpuSpec {
    /// The instruction set to compile for.
    pub arch: Arch,
    /// The card as a whole.
    pub size: CardSize,
    /// The threads of a warp, which AMD calls a wave.
    pub lanes: usize,
    /// The 32-bit registers that the blocks on one multiprocessor share.
    pub registers: usize,
    /// The most registers that one thread can have.
    pub registers_per_thread: usize,
    /// The most shared memory that one block can ask for.
    pub shared_bytes_per_block: usize,
    /// The float32 multiply-adds that a multiprocessor can do in a cycle.
    pub fma_rate: f64,
    /// How a warp multiplies small matrices, if it can.
    pub mma: Option<Mma>,
    /// The 16-bit multiply-adds that Hopper's `wgmma` can do on a multiprocessor in a cycle, if there is `wgmma`.
    pub wgmma_rate: Option<f64>,
    /// Whether threads can copy to shared memory without waiting or using registers, as with `cp.async`.
    pub has_async_copy: bool,
    /// Whether there is a tensor memory accelerator (TMA), which copies whole tiles.
    pub has_tma: bool,
    /// Whether blocks can form clusters that reach each other's shared memory.
    pub has_clusters: bool,
    /// Whether a kernel can start before its predecessor ends: programmatic dependent launch (PDL).
    pub has_pdl: bool,
    /// What its compiler needs beyond the hardware's own limits.
    pub compiler: CompilerLimits,
}

/// What differs between the cards of one architecture.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CardSize {
    /// From gfx10 on, HIP counts a pair of compute units as one.
    pub multiprocessors: usize,
    /// The highest clock.
    pub clock_mhz: f64,
    /// Bytes a second to and from device memory.
    pub bandwidth: f64,
    /// The last cache before device memory.
    pub l2_bytes: usize,
    /// Whether its memory is the host's own, so that kernels can use mapped memory in place of a copy.
    pub is_integrated: bool,
    /// Whether the clock and the bandwidth are the driver's, and not just those of a typical card.
    pub is_reported: bool,
}

/// A warp's multiply-accumulate on fragments of 16 lines. Rates are multiply-adds on a multiprocessor in a cycle, with
/// 32-bit accumulators.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mma {
    /// Whether matrix units do it. If not, the prelude does it with ordinary arithmetic on packed pairs.
    pub has_matrix_units: bool,
    /// For float16.
    pub f16_rate: f64,
    /// For bfloat16, if it takes that.
    pub bf16_rate: Option<f64>,
    /// For 8-bit integers.
    pub int8_rate: f64,
    /// The kind of E4M3 that fragments can hold, if they can hold 8-bit floats.
    pub fp8_type: Option<DType>,
    /// Whether matrix units take those, at twice the rate of float16. If not, they are widened in registers.
    pub has_fp8: bool,
    /// Whether a product of two elements may become an infinity before it is added. `PRODUCTS_OVERFLOW` is its twin.
    pub products_overflow: bool,
    /// The registers of each lane that a fragment of A and one of B take.
    pub fragment_registers: [usize; 2],
}

/// Found by compiling kernels and looking for spilled registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CompilerLimits {
    /// The accumulators that a thread of a GEMM can keep through any epilogue.
    pub accumulators: usize,
    /// The bits of lane masks that a warp can keep. Each vector that it computes for a K tile needs a mask.
    pub mask_bits: usize,
    /// The result vectors whose operands an epilogue can load together.
    pub epilogue_batch: usize,
    /// The chunks of K over which plain float32's main loop can be unrolled.
    pub unrolled_chunks: usize,
    /// The registers that a thread of flash attention needs beside its queries, scores and accumulators.
    pub attention_overhead: usize,
}

/// Shared memory that each block takes beyond what it asks for.
const RESERVED_SHARED_BYTES: usize = 1024;
/// A cluster stays within one GPC. These are the multiprocessors in each that clusters of more than two blocks can use, as
/// `cuOccupancyMaxActiveClusters` shows them on an H200, which has an H100's chip. Other cards are taken to lose the same shares.
const H100_GPCS: [usize; 8] = [18, 18, 16, 16, 16, 16, 16, 8];
const H100_MULTIPROCESSORS: usize = 132;

impl GpuSpec {
    /// The occupancy: how many blocks fit a multiprocessor's registers and shared memory at once. It may be zero.
    pub fn occupancy(&self, threads: usize, registers_per_thread: usize, shared_bytes: usize) -> usize {
        let by_memory = (self.shared_bytes_per_block + RESERVED_SHARED_BYTES) / (shared_bytes + RESERVED_SHARED_BYTES);
        by_memory.min(self.registers / (registers_per_thread * threads))
    }

    /// The blocks that the busiest multiprocessor gets, out of so many in clusters of a size.
    pub fn busiest_share(&self, blocks: usize, cluster: usize) -> usize {
        let even = blocks.div_ceil(self.size.multiprocessors);
        let room_with = |each: usize| {
            let in_h100: usize = H100_GPCS.iter().map(|size| size * each / cluster * cluster).sum();
            (in_h100 * self.size.multiprocessors).div_ceil(H100_MULTIPROCESSORS)
        };
        (even..).find(|&each| cluster <= 2 || room_with(each) >= blocks).unwrap_or(even)
    }

    /// The shared memory that each of so many blocks on one multiprocessor can have.
    pub fn shared_bytes_for(&self, blocks: usize) -> usize {
        (self.shared_bytes_per_block + RESERVED_SHARED_BYTES) / blocks - RESERVED_SHARED_BYTES
    }

    /// The registers that each of so many threads on one multiprocessor can have.
    pub fn registers_for(&self, threads: usize) -> usize {
        (self.registers / threads).min(self.registers_per_thread)
    }

    /// The most 16-bit multiply-adds that a multiprocessor can do in a cycle, by any means.
    pub fn f16_rate(&self) -> f64 {
        self.wgmma_rate.or(self.mma.map(|mma| mma.f16_rate)).unwrap_or(self.fma_rate)
    }

    /// The operations in a second, counting a multiply-add as two, if every multiprocessor keeps up a rate.
    pub fn operations_per_second(&self, rate: f64) -> f64 {
        2e6 * rate * self.size.clock_mhz * self.size.multiprocessors as f64
    }

    /// This card with only what an older architecture has, if it can run that one's PTX.
    pub fn restricted_to(&self, arch: Arch) -> Option<Self> {
        let (Arch::Nvidia { capability: own, .. }, Arch::Nvidia { capability, specific: false }) = (self.arch, arch)
        else {
            return None;
        };
        let older = arch.typical();
        // Turing's instructions have half the K of later ones, and take as long.
        let pace = if capability < 80 && own >= 80 { 0.5 } else { 1.0 };
        let mma = self.mma.zip(older.mma).map(|(own, older)| Mma {
            f16_rate: pace * own.f16_rate,
            int8_rate: pace * own.int8_rate,
            bf16_rate: older.bf16_rate.and(own.bf16_rate),
            has_fp8: older.has_fp8 && own.has_fp8,
            ..own
        });
        let shared_bytes_per_block = self.shared_bytes_per_block.min(older.shared_bytes_per_block);
        (capability <= own).then_some(Self {
            size: self.size,
            fma_rate: self.fma_rate,
            mma,
            shared_bytes_per_block,
            ..older
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_cluster_more_than_the_driver_has_room_for_doubles_up() {
        let gpu = "sm_90a".parse::<Arch>().unwrap().typical();
        for (cluster, fitting) in [(1, 132), (2, 66), (3, 39), (4, 30), (6, 17), (8, 15)] {
            assert_eq!([fitting, fitting + 1].map(|count| gpu.busiest_share(count * cluster, cluster)), [1, 2]);
        }
    }

    fn typical(name: &str) -> GpuSpec {
        name.parse::<Arch>().unwrap().typical()
    }

    #[test]
    fn peaks_are_those_of_the_makers_data_sheets() {
        // The TFLOPS in float32, and in float16 with float32 accumulators, of the card that each row describes.
        for (arch, plain, matrix) in [("sm_80", 19.5, 312.0), ("sm_86", 20.3, 40.6), ("sm_89", 29.1, 58.3)] {
            let gpu = typical(arch);
            for (rate, teraflops) in [(gpu.fma_rate, plain), (gpu.f16_rate(), matrix)] {
                assert!((gpu.operations_per_second(rate) / 1e12 / teraflops - 1.0).abs() < 0.01, "{arch}");
            }
        }
    }

    #[test]
    fn a_name_tells_which_cards_have_slower_matrix_units_or_none() {
        let rate = |arch, name| typical(arch).named(name).mma.map(|mma| mma.f16_rate);
        for name in ["NVIDIA GeForce GTX 1660 SUPER", "NVIDIA GeForce MX450", "NVIDIA T400 4GB", "Quadro T2000"] {
            assert_eq!(rate("sm_75", name), None, "{name}");
        }
        assert_eq!([rate("sm_75", "NVIDIA GeForce RTX 2060"), rate("sm_75", "Tesla T4")], [Some(256.0), Some(512.0)]);
        assert_eq!([rate("sm_89", "NVIDIA GeForce RTX 4090"), rate("sm_89", "NVIDIA L4")], [Some(256.0), Some(512.0)]);
        assert!(!typical("gfx1030").mma.unwrap().has_matrix_units && typical("gfx1100").mma.unwrap().has_matrix_units);
    }

    #[test]
    fn a_card_runs_only_older_architectures_and_only_with_what_both_have() {
        let restricted = |card, arch: &str| typical(card).restricted_to(arch.parse().unwrap());
        for (card, arch) in [("sm_86", "sm_89"), ("sm_120", "sm_90a"), ("gfx1201", "gfx1100"), ("sm_90a", "gfx90a")] {
            assert_eq!(restricted(card, arch), None, "{arch} on {card}");
        }
        let turing = restricted("sm_90a", "sm_75").unwrap();
        assert!(!turing.has_async_copy && !turing.has_pdl && turing.wgmma_rate.is_none());
        assert_eq!((turing.size.multiprocessors, turing.mma.unwrap().bf16_rate), (132, None));
        assert_eq!(restricted("sm_86", "sm_80").unwrap().shared_bytes_per_block, 99 << 10);
    }
}
