//! The table of GPUs. Figures are from the makers' data sheets and programming guides, unless a comment says otherwise.

use ketch_ir::DType;

use super::{CardSize, CompilerLimits, GpuSpec, Mma};
use crate::Arch;
use crate::arch::AmdMatrices;

const NVRTC: CompilerLimits = CompilerLimits {
    accumulators: usize::MAX,
    mask_bits: usize::MAX,
    epilogue_batch: 4,
    unrolled_chunks: 4,
    attention_overhead: 40,
};
/// A wave keeps its masks in about a hundred scalar registers.
const HIPRTC: CompilerLimits = CompilerLimits {
    accumulators: 32,
    mask_bits: 32 * 32,
    epilogue_batch: 2,
    unrolled_chunks: 2,
    attention_overhead: 72,
};

/// Words in the names of Turing cards that have no tensor cores. `mma` works there, but is slower than plain arithmetic.
const TURING_WITHOUT_TENSOR_CORES: [&str; 11] =
    ["GTX", "MX450", "MX550", "30HX", "T400", "T500", "T550", "T600", "T1000", "T1200", "T2000"];

/// Multiprocessors, MHz, GB/s and MiB of L2.
fn card(multiprocessors: usize, clock_mhz: u32, gigabytes: u32, l2_mebibytes: usize) -> CardSize {
    CardSize {
        multiprocessors,
        clock_mhz: clock_mhz.into(),
        bandwidth: 1e9 * f64::from(gigabytes),
        l2_bytes: l2_mebibytes << 20,
        is_integrated: false,
        is_reported: false,
    }
}

fn nvidia(arch: Arch, capability: u32) -> GpuSpec {
    // A typical card; KiB of shared memory; and the rates of float32, of `mma` in float16 and of `mma` in int8.
    #[rustfmt::skip]
    let (size, shared_kibibytes, fma_rate, mma_rates) = match capability {
        ..70            => (card( 15, 1683,  256,  2),  48, 128.0, None),                     // GTX 1070
        70..75          => (card( 80, 1530,  900,  6),  96,  64.0, None),                     // V100
        75..80          => (card( 36, 1620,  448,  4),  64,  64.0, Some(( 256.0, 1024.0))),   // RTX 2070
        80..86          => (card(108, 1410, 1555, 40), 163,  64.0, Some((1024.0, 2048.0))),   // A100
        87              => (card( 16, 1300,  205,  4), 163, 128.0, Some((1024.0, 2048.0))),   // AGX Orin
        86 | 88         => (card( 46, 1725,  448,  4),  99, 128.0, Some(( 256.0, 1024.0))),   // RTX 3070
        89              => (card( 46, 2475,  504, 36),  99, 128.0, Some(( 256.0, 1024.0))),   // RTX 4070
        // On an H100, `mma` is measured to reach two thirds of `wgmma`'s rate. Its successors are taken to be alike.
        90..=110        => (card(132, 1980, 3352, 50), 227, 128.0, Some((1365.3, 2730.7))),   // H100
        111..           => (card( 48, 2512,  672, 48),  99, 128.0, Some(( 256.0, 1024.0))),   // RTX 5070
    };
    let mma = |(f16_rate, int8_rate)| Mma {
        has_matrix_units: true,
        f16_rate,
        bf16_rate: (capability >= 80).then_some(f16_rate),
        int8_rate,
        fp8_type: Some(DType::F8E4M3Fn),
        has_fp8: capability >= 89,
        products_overflow: false,
        fragment_registers: [4, 4],
    };
    GpuSpec {
        arch,
        size: CardSize { is_integrated: capability == 87, ..size },
        lanes: 32,
        registers: 1 << 16,
        registers_per_thread: 255,
        shared_bytes_per_block: shared_kibibytes << 10,
        fma_rate,
        mma: mma_rates.map(mma),
        wgmma_rate: (arch == Arch::Nvidia { capability: 90, specific: true }).then_some(2048.0),
        has_async_copy: capability >= 80,
        has_tma: capability >= 90,
        has_clusters: capability >= 90,
        has_pdl: capability >= 90,
        compiler: NVRTC,
    }
}

fn amd(arch: Arch, gfx: u32) -> GpuSpec {
    let integrated = |size| CardSize { is_integrated: true, ..size };
    // A typical card, and the rates of float32, float16 and int8. From gfx11 on, float32 counts dual issue.
    #[rustfmt::skip]
    let (size, fma_rate, f16_rate, int8_rate) = match gfx {
        0x902 | 0x909 | 0x90c    => (integrated(card( 8, 2000,  51, 1)),  64.0,   64.0,   64.0),   // Ryzen 5700G
        0x908 | 0x90a            => (card(104, 1700, 1638,  8),           64.0,  512.0,  512.0),   // MI210
        0x940..0x1000            => (card(304, 2100, 5300, 256),          64.0, 1024.0, 2048.0),   // MI300X
        ..0x1000                 => (card( 60, 1750, 1024,  4),           64.0,   64.0,   64.0),   // Radeon VII
        0x1033 | 0x1035 | 0x1036 => (integrated(card( 6, 2200,  77, 2)), 128.0,  256.0,  512.0),   // Radeon 680M
        0x1000..0x1100           => (card( 30, 2105,  512, 128),         128.0,  256.0,  512.0),   // RX 6800
        0x1151                   => (integrated(card(20, 2900, 256, 32)), 256.0, 512.0,  512.0),   // Radeon 8060S
        0x1103 | 0x1150..=0x1153 => (integrated(card( 6, 2700,  90, 2)), 256.0,  512.0,  512.0),   // Radeon 780M
        0x1100..0x1200           => (card( 30, 2430,  624, 64),          256.0,  512.0,  512.0),   // RX 7800 XT
        0x1200..                 => (card( 32, 2970,  640, 64),          256.0, 1024.0, 2048.0),   // RX 9070 XT
    };
    let (matrices, lanes) = (AmdMatrices::of(gfx), if gfx < 0x1000 { 64 } else { 32 });
    let fragment_registers = match matrices {
        AmdMatrices::Packed => [512 / lanes, 32],
        AmdMatrices::Mfma => [2, 2],
        AmdMatrices::Wmma11 => [8, 8],
        AmdMatrices::Wmma12 => [4, 4],
    };
    let has_matrix_units = matrices != AmdMatrices::Packed;
    let fp8_type = match gfx {
        0x940..0x950 => Some(DType::F8E4M3Fnuz),
        0x950..0x1000 | 0x1200.. => Some(DType::F8E4M3Fn),
        _ => None,
    };
    let has_fp8 = fp8_type.is_some();
    let bf16_rate = (gfx != 0x908).then_some(if has_matrix_units { f16_rate } else { fma_rate });
    GpuSpec {
        arch,
        size,
        lanes,
        // The least that any of them has.
        registers: 1 << 16,
        registers_per_thread: 255,
        shared_bytes_per_block: 64 << 10,
        fma_rate,
        mma: Some(Mma {
            has_matrix_units,
            f16_rate,
            bf16_rate,
            int8_rate,
            fp8_type,
            has_fp8,
            products_overflow: true,
            fragment_registers,
        }),
        wgmma_rate: None,
        has_async_copy: false,
        has_tma: false,
        has_clusters: false,
        has_pdl: false,
        compiler: HIPRTC,
    }
}

impl Arch {
    /// A common card of this architecture, for compiling with no GPU at hand.
    pub fn typical(self) -> GpuSpec {
        match self {
            Self::Nvidia { capability, .. } => nvidia(self, capability),
            Self::Amd { gfx } => amd(self, gfx),
        }
    }
}

impl GpuSpec {
    /// Applies what only an NVIDIA card's name tells.
    pub(crate) fn named(self, name: &str) -> Self {
        let has_word = |words: &[&str]| name.split(' ').any(|word| words.contains(&word));
        let mma =
            match self.arch {
                Arch::Nvidia { capability: 75, .. } if has_word(&TURING_WITHOUT_TENSOR_CORES) => None,
                // GeForce cards, which the table has, accumulate in float32 at half the rate of their professional twins.
                Arch::Nvidia { capability: 75 | 86 | 89 | 120, .. } if !has_word(&["GeForce"]) => self.mma.map(|mma| {
                    Mma { f16_rate: 2.0 * mma.f16_rate, bf16_rate: mma.bf16_rate.map(|rate| 2.0 * rate), ..mma }
                }),
                _ => self.mma,
            };
        Self { mma, ..self }
    }
}
