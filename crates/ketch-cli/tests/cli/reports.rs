//! What each command prints.

use ketch_onnx::testing::Sketch;
use serde_json::json;

use crate::Folder;

const LAYER: &str = "input x f32[n,4]; const w f32[4,3] 0.3 -0.7 0.1 0.9 0.2; m = MatMul x w; y = Relu m; output y";

#[test]
fn run_names_a_classifiers_best_classes() {
    let folder = Folder::with_model("");
    let sketch =
        Sketch::new(17, "input x f32[1,3]; output x").metadata("labels", "\u{feff}cat\r\ndog\r\n\r\nsea lion\r\n");
    folder.write("m.onnx", sketch.bytes());
    folder.write_tensor("x.pb", "f32[1,3] 0.25 0 0.75");
    let done = folder.ketch("run m.onnx --input x.pb");
    let expected = [
        "x: f32[1,3]",
        "  sea lion   75.0%  ######################",
        "  cat        25.0%  #######",
        "  dog         0.0%",
    ];
    assert_eq!(done.output.lines().collect::<Vec<_>>(), expected);
    assert!(done.errors.starts_with("note: using ") && done.errors.contains(", since "), "{}", done.errors);
    let best = &folder.json("run m.onnx --input x.pb")["outputs"][0]["top"][0];
    assert_eq!(*best, json!({ "index": 2, "label": "sea lion", "score": 0.75 }));
}

#[test]
fn run_summarises_other_outputs() {
    let folder = Folder::with_model("const a f32[10] 1 nan 3.5 -2e-6 8; const b i64[1] 9007199254740993; output a b");
    let a = "a: f32[10]\n  1 NaN 3.5 -2.000e-6 8 1 NaN 3.5 ...\n  min -2.000e-6, mean 3.125, max 8, 2 NaN\n";
    assert_eq!(folder.output("run m.onnx --target ref"), format!("{a}b: i64[1]\n  9007199254740993\n"));
}

#[test]
fn bench_has_the_promised_fields_and_a_profile() {
    let report = Folder::with_model(LAYER).json("bench m.onnx --target sim --shape x=2x4 --runs 3 --profile");
    for field in ["median_ms", "p99_ms", "host_to_host_ms", "compile_s", "device_bytes"] {
        assert!(report[field].as_f64().unwrap() > 0.0, "{field}");
    }
    assert_eq!([&report["runs"], &report["kernels"]], [3, 1]);
    assert!(
        report["device"].is_string()
            && report["profile"][0]["nodes"].as_array().unwrap().contains(&json!("MatMul \"m\""))
    );
}

#[test]
fn a_named_size_serves_every_input() {
    let folder = Folder::with_model("input a i64[n,k]; input b i64[n,k]; y = Concat a b axis=0; output y");
    assert!(folder.output("inspect m.onnx --stage imported --shape a=2x5").contains("i64[4,5]"));
}

#[test]
fn verify_names_the_node_that_departs() {
    let folder = Folder::with_model(LAYER);
    assert!(folder.output("verify m.onnx --target sim").ends_with("sim agrees with ref, within 3e-4\n"));
    assert!(folder.output("verify m.onnx --target sim --fp32").ends_with("sim agrees with ref, within 1e-4\n"));
    // Float16 rounds the product's left operand to whole numbers, and then the large part cancels.
    let text = "input x f32[16,32]; const k f32[] 1500; const w f32[32,16] 1; const offset f32[] -48016
        a = Add x k; e = Abs a; m = MatMul e w; y = Add m offset; output y";
    folder.write("m.onnx", Sketch::new(17, text).bytes());
    let done = folder.ketch("verify m.onnx --target sim --fp16");
    assert!(done.status == 1 && done.output.contains("at MatMul \"m\""), "{}{}", done.output, done.errors);
    assert!(done.output.ends_with("It agrees with --keep-fp32 'm'\n"), "{}", done.output);
    folder.output("verify m.onnx --target sim --fp16 --keep-fp32 m");
    // With no GPU, that is the simulator.
    assert_eq!(folder.ketch("verify m.onnx --fp16").status, 1);
}

#[test]
fn inspect_lists_all_that_is_unsupported() {
    let folder = Folder::with_model("input x f32[n,3]; a = Odd x; b = Odd a; c = Relu b; y = Even c; output y");
    let report = folder.json("inspect m.onnx");
    assert_eq!(report["inputs"], json!([{ "name": "x", "dtype": "f32", "shape": ["n", 3] }]));
    assert_eq!(report["operators"][1], json!({ "name": "Odd", "count": 2, "supported": false }));
    assert!(folder.output("inspect m.onnx").ends_with("for want of Even, Odd\n"));
}

#[test]
fn inspect_shows_and_draws_a_plan_with_no_gpu() {
    let folder = Folder::with_model(LAYER);
    assert!(folder.output("inspect m.onnx --stage plan --arch sm_80").contains("output \"y\": f32[1,3]"));
    for (stage, label) in [("optimized", r#"MatMul \"m\""#), ("plan", "label=\"0: ")] {
        let drawing = folder.output(&format!("inspect m.onnx --stage {stage} --arch sm_80 --dot"));
        assert!(drawing.starts_with("strict digraph") && drawing.contains(label), "{drawing}");
    }
}

#[test]
fn dump_writes_every_stage() {
    let folder = Folder::with_model(LAYER);
    folder.output("inspect m.onnx --target sim --dump stages");
    for file in ["imported.txt", "optimized.txt", "plan.txt", "launches.json"] {
        assert!(!folder.read(&format!("stages/{file}")).is_empty(), "{file}");
    }
    assert_eq!(folder.0.path().join("stages/kernels").read_dir().unwrap().count(), 2);
}

#[test]
fn devices_says_what_it_finds() {
    let report = Folder::with_model("").json("devices");
    let software = report["software"].as_array().unwrap();
    for name in ["NVRTC", "cuBLASLt", "cuDNN"] {
        assert!(software.iter().any(|component| component["name"] == name && component["detail"] != ""), "{report}");
    }
}

#[test]
fn the_libraries_option_decides_who_multiplies() {
    let folder = Folder::with_model("input x f32[8,8]; y = MatMul x x; output y");
    for (when, calls) in [("auto", 0), ("never", 0), ("always", 1)] {
        let plan = folder.output(&format!("inspect m.onnx --stage plan --target sim --libraries {when}"));
        assert_eq!(plan.matches("(stand-in 0)\", about").count(), calls, "{plan}");
    }
}

#[test]
fn a_trace_has_every_step() {
    let folder = Folder::with_model("input x f32[4,8]; a = Softmax x axis=0; y = Softmax a axis=1; output y");
    let report = folder.json("bench m.onnx --target sim --runs 1 --profile --trace t.json");
    let trace: serde_json::Value = serde_json::from_slice(&folder.read("t.json")).unwrap();
    let spans: Vec<_> = trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X").collect();
    assert_eq!((spans.len(), report["profile"].as_array().unwrap().len()), (2, 2));
    assert_eq!(spans[1]["ts"], spans[0]["dur"]);
}

#[test]
fn completions_know_the_commands() {
    assert!(Folder::with_model("").output("completions bash").contains("--upload-dir"));
}

#[test]
fn the_number_of_threads_can_be_set() {
    let folder = Folder::with_model("input x f32[64,64]; y = MatMul x x; output y");
    for count in [1, 5] {
        assert_eq!(folder.json(&format!("bench m.onnx --target cpu --runs 1 --threads {count}"))["threads"], count);
    }
    assert_eq!(folder.ketch("run m.onnx --threads 0").status, 2);
}

#[test]
fn grid_sample_is_one_kernel() {
    let folder = Folder::with_model("input x f32[2,32,20,20]; input g f32[2,30,4,2]; y = GridSample x g; output y");
    let plan = folder.output("inspect m.onnx --stage plan --arch sm_80");
    assert_eq!(plan.matches(": step ").count(), 1, "{plan}");
}
