//! What each version of hiprtc takes. Anything else may kill its process instead of being refused.

use std::collections::BTreeSet;

use crate::arch::AmdMatrices;
use crate::{Arch, Error, Result};

/// The major and minor version of ROCm.
type Version = (u32, u32);

/// Each version, with the architectures that it adds.
const ARCHITECTURES: [(Version, &[u32]); 6] = [
    ((6, 0), &[0x900, 0x902, 0x904, 0x906, 0x908, 0x909, 0x90a, 0x90c, 0x942, 0x1010, 0x1011, 0x1012, 0x1013]),
    ((6, 0), &[0x1030, 0x1031, 0x1032, 0x1033, 0x1034, 0x1035, 0x1036, 0x1100, 0x1101, 0x1102, 0x1103]),
    ((6, 1), &[0x1150, 0x1151]),
    ((6, 3), &[0x1152, 0x1200, 0x1201]),
    ((7, 0), &[0x950]),
    ((7, 1), &[0x1153]),
];

const BUILTIN: &str = "__builtin_amdgcn_";
const MATRIX_BUILTINS: [&str; 4] = ["mfma_", "smfmac_", "wmma_", "swmmac_"];

pub fn require_architecture(arch: Arch, version: Version) -> Result<()> {
    let Arch::Amd { gfx } = arch else { return Err(Error::Invalid(format!("hiprtc does not compile for {arch}"))) };
    let remedy = match ARCHITECTURES.iter().find(|(_, added)| added.contains(&gfx)) {
        Some(&(first, _)) if first <= version => return Ok(()),
        Some(((major, minor), _)) => format!("that needs ROCm {major}.{minor} or later"),
        None => "this release of Ketch knows no ROCm that does".to_owned(),
    };
    Err(Error::Unavailable(format!("hiprtc {}.{} cannot compile for {arch}: {remedy}", version.0, version.1)))
}

/// The matrix builtins that every version which takes an architecture has for it.
fn matrix_builtins(gfx: u32) -> &'static [&'static str] {
    match AmdMatrices::of(gfx) {
        AmdMatrices::Packed => &[],
        AmdMatrices::Mfma if gfx == 0x908 => &["mfma_f32_16x16x16f16", "mfma_i32_16x16x16i8"],
        AmdMatrices::Mfma if gfx == 0x90a => {
            &["mfma_f32_16x16x16f16", "mfma_f32_16x16x16bf16_1k", "mfma_i32_16x16x16i8"]
        }
        AmdMatrices::Mfma => {
            &["mfma_f32_16x16x16f16", "mfma_f32_16x16x16bf16_1k", "mfma_i32_16x16x32_i8", "mfma_f32_16x16x32_fp8_fp8"]
        }
        AmdMatrices::Wmma11 => {
            &["wmma_f32_16x16x16_f16_w32", "wmma_f32_16x16x16_bf16_w32", "wmma_i32_16x16x16_iu8_w32"]
        }
        AmdMatrices::Wmma12 => &[
            "wmma_f32_16x16x16_f16_w32_gfx12",
            "wmma_f32_16x16x16_bf16_w32_gfx12",
            "wmma_i32_16x16x16_iu8_w32_gfx12",
            "wmma_f32_16x16x16_fp8_fp8_w32_gfx12",
        ],
    }
}

/// Macros that make an error of each other matrix builtin that a source names, unless an `#if` leaves it out.
pub fn builtin_guards(source: &str, gfx: u32) -> String {
    let words = source.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    let is_matrix = |name: &&str| MATRIX_BUILTINS.iter().any(|start| name.starts_with(start));
    let named: BTreeSet<_> = words.filter_map(|word| word.strip_prefix(BUILTIN)).filter(is_matrix).collect();
    let guard = |name: &str| {
        let complaint = format!("Ketch does not allow {BUILTIN}{name} on gfx{gfx:x}");
        format!("#define {BUILTIN}{name}(...) _Pragma(\"GCC error \\\"{complaint}\\\"\") {{}}\n")
    };
    named.into_iter().filter(|name| !matrix_builtins(gfx).contains(name)).map(guard).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_architecture_needs_a_version_that_knows_it() {
        let verdict =
            |arch: &str, version| require_architecture(arch.parse().unwrap(), version).map_err(|why| why.to_string());
        assert_eq!(verdict("gfx90a:sramecc+:xnack-", (6, 0)), Ok(()));
        assert_eq!(verdict("gfx1201", (7, 0)), Ok(()));
        assert_eq!(
            verdict("gfx950", (6, 3)).unwrap_err(),
            "hiprtc 6.3 cannot compile for gfx950: that needs ROCm 7.0 or later"
        );
        assert!(verdict("gfx1299", (7, 9)).unwrap_err().contains("knows no ROCm that does"));
        assert!(verdict("sm_80", (7, 0)).is_err());
    }
}
