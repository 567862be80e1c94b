//! The ways in which `gemv/codes.cu` can share out its work, and the time that each is expected to take.

use std::fmt;

use crate::settings::Settings;
use crate::weights::STRIP;

/// As in `codes.cuh` and `gemv/rounds.cuh`.
const SET_LANES: usize = 32;
const ROUND_K: usize = 256;
const MOST_SETS: usize = 18;
/// The rows that the kernel takes on any GPU and in any precision.
pub const ALWAYS_FEW: usize = 8;

// Counted from the kernel's instructions.
const LAUNCH_MICROSECONDS: f64 = 1.0;
/// The cycles of a trip to L2, and of one to memory.
const LATENCY: f64 = 550.0;
const FAR_LATENCY: f64 = 1100.0;
/// A warp's instructions for the start and the end.
const FIXED_INSTRUCTIONS: f64 = 120.0;
/// The cycles between a lone warp's instructions.
const LONE_PACE: f64 = 2.2;
/// The registers for a strip's round, and for what does not depend on the share.
const STRIP_REGISTERS: usize = 24;
const FIXED_REGISTERS: usize = 28;

/// How the codes are multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Multiplier {
    /// On tensor cores, with rows of 16-bit floats.
    Direct,
    /// On tensor cores, with floats in three parts.
    Split,
    Simt,
}

impl Multiplier {
    /// With more, a GEMM's tiles are quicker.
    fn most_rows(self) -> usize {
        match self {
            Self::Direct => 32,
            Self::Split => 16,
            Self::Simt => ALWAYS_FEW,
        }
    }

    /// The rows that a block may have.
    fn block_rows(self) -> &'static [usize] {
        match self {
            Self::Direct => &[4, 8, 16],
            Self::Split | Self::Simt => &[1, 2, 4],
        }
    }
}

/// What the choice depends on.
#[derive(Debug)]
pub struct FewRows {
    pub multiplier: Multiplier,
    pub m: usize,
    /// In each of the matrices.
    pub strips: usize,
    pub k: usize,
    pub matrices: usize,
    /// The vectors that are loaded for each one of a row.
    pub operand_loads: usize,
}

/// A block's share. `gemv/codes.cu` explains the terms.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    pub rows: usize,
    pub strips: usize,
    pub sets: usize,
    pub at_once: usize,
}

impl Share {
    pub fn threads(&self) -> usize {
        SET_LANES * self.sets
    }
}

impl FewRows {
    /// The shares that fit this GPU with their microseconds, the quickest first. There are none if it has too many rows.
    pub fn shares(&self, settings: &Settings) -> Vec<(Share, f64)> {
        let (gpu, rounds, mut shares) = (&settings.gpu, self.k.div_ceil(ROUND_K), Vec::new());
        let in_wave = gpu.lanes / SET_LANES;
        let mut all_sets: Vec<_> = (1..=rounds).map(|turns| rounds.div_ceil(turns).next_multiple_of(in_wave)).collect();
        all_sets.retain(|&sets| sets <= MOST_SETS);
        all_sets.dedup();
        let (smallest, is_few) = (self.multiplier.block_rows()[0], self.m <= self.multiplier.most_rows());
        for &rows in
            self.multiplier.block_rows().iter().filter(|&&rows| is_few && (rows < 2 * self.m || rows == smallest))
        {
            for (&sets, strips) in all_sets.iter().flat_map(|sets| [1, 2, 4].map(|strips| (sets, strips))) {
                shares.extend((1..=rounds.div_ceil(sets).min(3)).map(|at_once| Share { rows, strips, sets, at_once }));
            }
        }
        let is_least =
            |share: &Share| (share.rows, share.strips, share.sets, share.at_once) == (smallest, 1, in_wave, 1);
        shares.retain(|share| {
            let fits = self.registers(share) <= gpu.registers_for(share.threads())
                && self.shared_bytes(share) <= gpu.shared_bytes_per_block;
            fits || is_least(share)
        });
        let mut timed: Vec<_> = shares.into_iter().map(|share| (share, self.microseconds(&share, settings))).collect();
        timed.sort_by(|a, b| a.1.total_cmp(&b.1));
        timed
    }

    /// The columns of tensor cores' instructions that a block fills, in eights.
    fn eights(&self, share: &Share) -> usize {
        (share.rows * if self.multiplier == Multiplier::Split { 4 } else { 1 }).div_ceil(8)
    }

    /// The kernel owns the layout, and asserts that this is enough for it.
    pub fn shared_bytes(&self, share: &Share) -> usize {
        let staged_row = match self.multiplier {
            Multiplier::Direct => 2 * (ROUND_K + SET_LANES),
            Multiplier::Split => 6 * (ROUND_K + SET_LANES),
            Multiplier::Simt => 4 * ROUND_K,
        };
        share.sets * (share.rows * (staged_row + 4 * self.matrices * share.strips * STRIP) + 4)
    }

    fn registers(&self, share: &Share) -> usize {
        let (strips, vector) =
            (self.matrices * share.strips, if self.multiplier == Multiplier::Direct { 4 } else { 8 });
        let (totals, staged) = match self.multiplier {
            Multiplier::Simt => (2 * share.rows, 8 * share.rows),
            _ => (4 * self.eights(share), 4 * self.eights(share)),
        };
        let round = strips * STRIP_REGISTERS + share.rows * vector * self.operand_loads.min(2);
        FIXED_REGISTERS + share.at_once * round + strips * totals + staged
    }

    fn blocks(&self, share: &Share) -> usize {
        self.strips.div_ceil(share.strips) * self.m.div_ceil(share.rows)
    }

    /// The blocks that share a multiprocessor.
    pub fn promised_blocks(&self, share: &Share, settings: &Settings) -> usize {
        let room = settings.gpu.occupancy(share.threads(), self.registers(share), self.shared_bytes(share));
        room.min(self.blocks(share).div_ceil(settings.multiprocessors())).max(1)
    }

    fn microseconds(&self, share: &Share, settings: &Settings) -> f64 {
        let (strips, rows, eights) =
            ((self.matrices * share.strips) as f64, share.rows as f64, self.eights(share) as f64);
        let (staging, multiplying) = match self.multiplier {
            Multiplier::Direct => (30.0, 8.0 * (24.0 + 6.0 * eights)),
            Multiplier::Split => (85.0, 8.0 * (26.0 + 6.0 * eights)),
            Multiplier::Simt => (20.0, 8.0 * (52.0 + 18.0 * rows)),
        };
        let (rounds, round) = (self.k.div_ceil(ROUND_K), rows * staging + strips * multiplying + 8.0 * eights);
        let (turns, blocks) =
            (rounds.div_ceil(share.sets), self.blocks(share).div_ceil(settings.multiprocessors()) as f64);
        let waves = (blocks / self.promised_blocks(share, settings) as f64).ceil();
        // Only the first wave's weights arrive while the previous kernel runs.
        let waiting = waves * turns.div_ceil(share.at_once) as f64 * LATENCY + (waves - 1.0) * FAR_LATENCY;
        let alone = waves * LONE_PACE * (turns as f64 * round + 4.0 * share.sets as f64);
        let together = blocks * (rounds as f64 * round + share.sets as f64 * FIXED_INSTRUCTIONS) / 4.0;
        let cycles = if waves > 2.0 { (waiting + alone).hypot(together) } else { waiting + alone.hypot(together) };
        let streaming =
            settings.streaming_microseconds((self.matrices * self.strips * STRIP * self.k) as f64 * 9.0 / 16.0);
        (LAUNCH_MICROSECONDS + settings.microseconds(cycles)).hypot(streaming - LAUNCH_MICROSECONDS)
    }
}

impl fmt::Display for Multiplier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Direct => "mma",
            Self::Split => "mma in three parts",
            Self::Simt => "simt",
        })
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rows, strips, sets, at_once } = self;
        write!(f, "{rows}x{}, {sets} sets, {at_once} rounds at once", strips * STRIP)
    }
}
