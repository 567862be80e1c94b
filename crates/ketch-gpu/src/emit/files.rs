//! The files in `kernels`, and the joining of a kernel's into one text.
//!
//! Includes are resolved here and not by each compiler, so that a kernel's text is all that its code depends on. That text
//! is then its key in the cache, and what `--dump` writes.

use super::config::{Field, Include};

macro_rules! kernel_files {
    ($($path:literal)+) => { &[$(($path, include_str!(concat!("../../kernels/", $path)))),+] };
}

const FILES: &[(&str, &str)] = kernel_files!(
    "atomics.cuh"
    "cluster.cuh"
    "codes.cuh"
    "common.cuh"
    "depthwise.cu"
    "elementwise.cu"
    "fp8.cuh"
    "keys.cuh"
    "kv_append.cu"
    "nms.cu"
    "normalize.cu"
    "quantize.cuh"
    "range.cuh"
    "range_check.cu"
    "range_ends.cuh"
    "reduce.cu"
    "scan.cu"
    "simt_lanes.cuh"
    "split.cuh"
    "team.cuh"
    "wgmma.cuh"
    "attention/attend_mma.cuh"
    "attention/attend_simt.cuh"
    "attention/attend_wgmma.cuh"
    "attention/feed_computed.cuh"
    "attention/feed_copied.cuh"
    "attention/feed_held.cuh"
    "attention/flash.cu"
    "attention/flash_tile.cuh"
    "attention/fragment_rows.cuh"
    "attention/kv_cache.cuh"
    "attention/lane_keys.cuh"
    "attention/lane_part.cuh"
    "attention/loop_in_turn.cuh"
    "attention/loop_overlapped.cuh"
    "attention/online_softmax.cuh"
    "attention/partial_rows.cuh"
    "attention/prepare.cu"
    "attention/row_chunks.cuh"
    "attention/scores.cuh"
    "attention/scoring.cuh"
    "attention/simt.cu"
    "attention/softmax_guard.cuh"
    "attention/stages.cuh"
    "attention/steps.cuh"
    "attention/summary.cu"
    "attention/summary_cells.cuh"
    "attention/weigh_by_softmax.cuh"
    "gemm/accumulators.cuh"
    "gemm/chunks.cuh"
    "gemm/code_rows.cuh"
    "gemm/epilogue.cuh"
    "gemm/fragments.cuh"
    "gemm/halo.cuh"
    "gemm/k_tiles.cuh"
    "gemm/load_halo.cuh"
    "gemm/load_k_tiles.cuh"
    "gemm/multiply_fp8_wgmma.cuh"
    "gemm/multiply_halo_mma.cuh"
    "gemm/multiply_halo_wgmma.cuh"
    "gemm/multiply_mma.cuh"
    "gemm/multiply_mma_ahead.cuh"
    "gemm/multiply_simt.cuh"
    "gemm/multiply_split_mma.cuh"
    "gemm/multiply_split_wgmma.cuh"
    "gemm/multiply_wgmma.cuh"
    "gemm/multistage.cu"
    "gemm/operands.cuh"
    "gemm/pipeline_async.cuh"
    "gemm/pipeline_registers.cuh"
    "gemm/row_norm.cuh"
    "gemm/simt.cu"
    "gemm/split_k.cuh"
    "gemm/split_sums.cuh"
    "gemm/tma_ring.cuh"
    "gemm/warp_specialized.cu"
    "gemm/warps.cuh"
    "gemv/codes.cu"
    "gemv/multiply_mma.cuh"
    "gemv/multiply_simt.cuh"
    "gemv/rounds.cuh"
    "large_norm/moments.cuh"
    "large_norm/partial.cu"
    "large_norm/rescale.cu"
    "large_norm/statistics.cu"
    "large_norm/walk.cuh"
    "mlp/fused.cu"
    "mlp/weigh_by_activation.cuh"
    "recurrent/block.cu"
    "recurrent/cells.cuh"
    "recurrent/layer.cuh"
    "recurrent/spread.cu"
    "sort/entries.cuh"
    "sort/merge.cu"
    "sort/runs.cu"
);

/// The name under which a kernel includes its configuration.
const CONFIG: &str = "config";

/// A file's text with each include put in its place, once.
pub fn expand(path: &str, config: &Field, declarations: &str) -> String {
    let mut expansion =
        Expansion { fields: config.flattened(), declarations, included: Vec::new(), text: String::new() };
    expansion.include(path);
    expansion.text
}

struct Expansion<'a> {
    fields: Vec<(&'static str, &'a Field)>,
    declarations: &'a str,
    included: Vec<&'a str>,
    text: String,
}

impl<'a> Expansion<'a> {
    fn include(&mut self, path: &'a str) {
        if self.included.contains(&path) {
            return;
        }
        self.included.push(path);
        let content = match FILES.iter().find(|(name, _)| *name == path) {
            Some((_, content)) => content,
            None if path == CONFIG => return self.text.push_str(self.declarations),
            None => return self.text.push_str(&format!("#error there is no kernel file {path}\n")),
        };
        for line in content.split_inclusive('\n') {
            match line.strip_prefix("#include ") {
                Some(operand) => self.include(self.path_of(operand.trim_end())),
                None => self.text.push_str(line),
            }
        }
    }

    /// An include names a path in quotes, or else a field of the configuration.
    fn path_of(&self, operand: &'a str) -> &'a str {
        let chosen = self.fields.iter().find_map(|(name, field)| match field {
            Field::Include(Include(path)) if name.eq_ignore_ascii_case(operand) => Some(*path),
            _ => None,
        });
        chosen.unwrap_or(operand.trim_matches('"'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_is_included_once_and_before_its_use() {
        let text = expand("reduce.cu", &Field::Fields(Vec::new()), "CONFIGURATION\n");
        let positions = ["struct Pack", "CONFIGURATION", "struct Team {", "void reduce("].map(|part| {
            assert_eq!(text.matches(part).count(), 1, "{part}");
            text.find(part)
        });
        assert!(positions.is_sorted());
    }

    #[test]
    fn a_missing_header_is_an_error_that_names_it() {
        let text = expand("gemm/multistage.cu", &Field::Fields(Vec::new()), "");
        assert!(text.contains("#error there is no kernel file MULTIPLY"));
    }

    /// The preprocessor takes an unknown name for zero, so it would pass over a constant of the configuration in silence.
    #[test]
    fn no_kernel_asks_the_preprocessor_about_its_configuration() {
        let conditions = FILES.iter().flat_map(|(_, text)| text.lines()).filter(|line| line.starts_with("#if"));
        assert_eq!(conditions.filter(|line| !line.contains("__CUDA_ARCH__")).collect::<Vec<_>>(), [""; 0]);
    }

    #[test]
    fn every_kernel_asserts_what_it_needs() {
        for (path, text) in FILES.iter().filter(|(path, _)| path.ends_with(".cu")) {
            assert!(text.contains("static_assert("), "{path}");
        }
    }
}
