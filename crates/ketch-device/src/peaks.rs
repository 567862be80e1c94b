//! The most that a GPU can do, which a profile compares its steps with.

/// In a second, at the highest clocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Peaks {
    /// Operations in float32, counting a multiply-add as two.
    pub plain: f64,
    /// The same on the matrix units, in 16 bits.
    pub matrix: f64,
    /// Bytes to and from device memory.
    pub bytes: f64,
}

impl Peaks {
    /// `cycles` counts those of all the multiprocessors. `None` for a generation whose rates are not known here.
    pub(crate) fn nvidia(capability: u32, cycles: f64, bytes: f64) -> Option<Self> {
        let (plain, matrix) = match capability {
            70 | 75 => (128.0, 1024.0),
            80 => (128.0, 2048.0),
            86 | 89 | 120 => (256.0, 1024.0),
            87 => (256.0, 2048.0),
            90 => (256.0, 4096.0),
            _ => return None,
        };
        (cycles * bytes > 0.0).then_some(Self { plain: plain * cycles, matrix: matrix * cycles, bytes })
    }
}
