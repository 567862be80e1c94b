//! Names from a model stay text, wherever they go.

use std::fs;

use ketch_onnx::testing::Sketch;

use crate::Folder;

/// It would leave a folder, a string, a comment and a line, and would clear a terminal.
const NAME: &str = "../\"];*/\n#error Zq\u{1b}[2J\u{9b}\\";

fn folder() -> Folder {
    let mut sketch = Sketch::new(17, "input x f32[n]; const w f32[2] 1 2; a = Add x w; y = Softmax a; output y");
    let graph = &mut sketch.graph;
    let ports = graph.input.iter_mut().chain(&mut graph.output).map(|port| &mut port.name);
    let nodes = graph.node.iter_mut().flat_map(|node| node.input.iter_mut().chain(&mut node.output));
    let weights = graph.initializer.iter_mut().map(|weights| &mut weights.name);
    ports.chain(nodes).chain(weights).for_each(|name| name.insert_str(0, NAME));
    let size =
        &mut graph.input[0].r#type.as_mut().unwrap().tensor_type.as_mut().unwrap().shape.as_mut().unwrap().dim[0];
    size.dim_param = NAME.to_owned();
    let folder = Folder::with_model("");
    folder.write("m.onnx", sketch.metadata(NAME, NAME).bytes());
    folder.write_tensor("in/input_0.pb", "f32[2] 1");
    folder
}

#[test]
fn names_are_escaped_on_the_terminal_in_json_and_in_drawings() {
    let folder = folder();
    let stages = ["imported", "optimized", "plan --arch sm_80"].map(|stage| format!("inspect --stage {stage}"));
    let others = ["inspect", "run --target cpu", "verify --target cpu"].map(str::to_owned);
    for command in stages.iter().chain(&others) {
        let done = folder.ketch(&format!("{command} m.onnx --input-dir in"));
        let text = done.output + &done.errors;
        let is_plain = !text.contains(|c: char| c.is_control() && c != '\n') && !text.contains("\n#error");
        assert!(done.status == 0 && is_plain, "{command}: {text:?}");
    }
    assert_eq!(folder.json("inspect m.onnx")["outputs"][0]["name"], format!("{NAME}y"));
    for stage in stages {
        let drawing = folder.output(&format!("{stage} m.onnx --input-dir in --dot"));
        let labels: Vec<_> = drawing.lines().filter(|line| line.contains("Zq")).collect();
        let quotes = |line: &str| line.replace("\\\\", "").replace("\\\"", "").matches('"').count();
        assert!(!labels.is_empty() && labels.iter().all(|line| quotes(line) == 2), "{drawing}");
    }
}

#[test]
fn names_enter_no_kernel_and_no_path() {
    let folder = folder();
    folder.output("run m.onnx --input-dir in --target sim --dump out/dump --output-dir out/results");
    let files = |name: &str| fs::read_dir(folder.0.path().join(name)).unwrap().map(|file| file.unwrap().path());
    assert_eq!((files("out").count(), files("out/results").count()), (2, 1));
    let (mut pending, mut kernels): (Vec<_>, _) = (files("out/dump").collect(), 0);
    while let Some(path) = pending.pop() {
        assert!(!path.to_string_lossy().contains("#error"), "{path:?}");
        if path.is_dir() {
            pending.extend(files(path.to_str().unwrap()));
        } else if path.extension().is_some_and(|extension| extension == "cpp") {
            assert!(!fs::read_to_string(&path).unwrap().contains("Zq"), "{path:?}");
            kernels += 1;
        }
    }
    assert!(kernels > 0);
}
