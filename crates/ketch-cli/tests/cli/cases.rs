//! `ketch test`.

use crate::Folder;

/// A case that negates 3 and 4, and expects these values.
fn add_case(folder: &Folder, name: &str, expected: &str, check: &str) {
    folder.write(&format!("{name}/model.onnx"), folder.read("m.onnx"));
    folder.write(&format!("{name}/data.json"), check);
    folder.write_tensor(&format!("{name}/test_data_set_0/input_0.pb"), "f32[2] 3 4");
    folder.write_tensor(&format!("{name}/test_data_set_0/output_0.pb"), expected);
}

const NEGATE: &str = "input x f32[2]; y = Neg x; output y";

#[test]
fn carries_on_past_failures_and_reports_in_order() {
    let folder = Folder::with_model(NEGATE);
    add_case(&folder, "right", "f32[2] -3 -4", "{}");
    add_case(&folder, "wrong", "f32[2] 0 -4", "{}");
    add_case(&folder, "nan", "f32[2] -3 nan", r#"{"relative_l2": 1}"#);
    add_case(&folder, "shape", "f32[1,2] -3 -4", "{}");
    let done = folder.ketch("test wrong nan shape absent right --target cpu");
    let lines: Vec<_> = done.output.lines().collect();
    let wrong = "FAIL wrong  relative L2 7.50e-1  test_data_set_0: output \"y\": element 0 is -3.0, but should be 0.0";
    assert!(lines[0].starts_with(wrong), "{}", lines[0]);
    assert!(lines[1].starts_with("FAIL nan  relative L2 inf"), "{}", lines[1]);
    assert_eq!(lines[2], "FAIL shape  test_data_set_0: output \"y\" is f32[2], but should be f32[1,2]");
    assert!(lines[3].starts_with("FAIL absent  cannot read"), "{}", lines[3]);
    assert_eq!((&lines[4..], done.status), (&["ok   right  relative L2 0.00e0", "1 passed, 4 failed"][..], 1));
}

#[test]
fn the_tolerance_is_the_cases_unless_the_option_replaces_it() {
    let folder = Folder::with_model(NEGATE);
    add_case(&folder, "tight", "f32[2] -3 -4.04", r#"{"rtol": 0.001}"#);
    add_case(&folder, "loose", "f32[2] -3 -4.04", r#"{"rtol": 0.02}"#);
    add_case(&folder, "l2", "f32[2] -3 -4.04", r#"{"relative_l2": 0.01}"#);
    for (option, last) in
        [("", "2 passed, 1"), (" --relative-l2 0.01", "3 passed, 0"), (" --relative-l2 0.001", "0 passed, 3")]
    {
        let output = folder.ketch(&format!("test tight loose l2 --target ref{option}")).output;
        assert!(output.ends_with(&format!("{last} failed\n")), "{output}");
    }
}

#[test]
fn a_case_can_ask_for_a_precision() {
    let folder = Folder::with_model(NEGATE);
    add_case(&folder, "half", "f32[2] -3 -4", r#"{"precision": "fp16"}"#);
    let done = folder.ketch("test half half --target cpu --json");
    assert_eq!(done.errors, "note: the target cpu ignores fp16 and computes in float32\n");
    assert_eq!(serde_json::from_str::<serde_json::Value>(&done.output).unwrap()["passed"], 2);
}
