//! Limits on device memory.

use crate::Folder;

#[test]
fn a_limit_refuses_or_spills_aloud() {
    let folder = Folder::with_model("input x f32[1024]; y = Add x x; output y");
    let bench = |flags: &str| folder.ketch(&format!("bench m.onnx --target sim --runs 1 --json {flags}"));
    let refused = bench("--memory-limit 7.5K");
    assert!(refused.status == 1 && refused.errors.contains("8192 bytes") && refused.errors.contains("limit of 7680"));
    for (flags, spilled) in [("--memory-limit 7.5K --spill", 8192), ("--memory-limit 8KiB --spill", 0)] {
        let done = bench(flags);
        let report: serde_json::Value = serde_json::from_str(&done.output).unwrap();
        assert!(report["spilled_bytes"] == spilled && report["pinned_ms"].as_f64().unwrap() > 0.0, "{report}");
        assert_eq!(done.errors.contains("spilling"), spilled > 0, "{}", done.errors);
    }
    assert_eq!(bench("--memory-limit much").status, 2);
}
