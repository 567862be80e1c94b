//! Inputs and outputs in files.

use std::io::Cursor;

use image::{ImageFormat, Rgb, RgbImage};
use ketch_onnx::decode_tensor;
use ketch_onnx::testing::tensor;

use crate::Folder;

/// Passes a file through a model that only gives back an input of this type, and checks what comes out.
fn assert_reads(ty: &str, content: &[u8], expected: &str) -> String {
    let folder = Folder::with_model(&format!("input x {ty}; output x"));
    folder.write("file", content);
    let done = folder.ketch("run m.onnx --target ref --input file --output-dir out --output-format pb");
    assert_eq!(done.status, 0, "{}", done.errors);
    assert_eq!(decode_tensor(folder.read("out/output_0.pb")).unwrap(), tensor(expected));
    done.errors
}

fn npy(version: u8, code: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{code}', 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
    let length = &(header.len() as u32).to_le_bytes()[..if version == 1 { 2 } else { 4 }];
    [b"\x93NUMPY", &[version, 0][..], length, header.as_bytes(), data].concat()
}

#[test]
fn npy_files_of_any_version_and_order_are_read() {
    for version in 1..=3 {
        assert_reads("i16[2]", &npy(version, "<i2", "False", "(2,)", &[1, 0, 0, 1]), "i16[2] 1 256");
    }
    assert_reads("i16[2]", &npy(1, ">i2", "False", "(2,)", &[1, 0, 0, 1]), "i16[2] 256 1");
    assert_reads("bool[]", &npy(1, "|b1", "False", "()", &[1]), "bool[] 1");
    let counting: Vec<u8> = (0..12).collect();
    assert_reads("u8[2,3,2]", &npy(1, "|u1", "True", "(2, 3, 2)", &counting), "u8[2,3,2] 0 6 2 8 4 10 1 7 3 9 5 11");
}

#[test]
fn float64_is_converted_with_a_notice() {
    let notice = assert_reads("f32[1]", &npy(1, "<f8", "False", "(1,)", &0.1f64.to_le_bytes()), "f32[1] 0.1");
    assert_eq!(notice, "note: input \"x\" is converted from f64 to f32\n");
}

#[test]
fn a_damaged_npy_file_is_an_error() {
    let folder = Folder::with_model("input x u8[n]; output x");
    let huge = "(4294967296, 4294967296, 4294967296)";
    for content in [
        npy(1, "|u1", "False", "(3,)", &[1]),
        npy(1, "|u1", "True", huge, &[1]),
        npy(1, "<U1", "False", "()", &[0; 4]),
        b"\x93NUMPY\x01".to_vec(),
    ] {
        folder.write("x.npy", content);
        let done = folder.ketch("run m.onnx --target ref --input x=x.npy");
        assert!(
            done.status == 1 && done.errors.starts_with("error: input \"x\": cannot read \"x.npy\""),
            "{}",
            done.errors
        );
    }
}

fn picture(width: u32, format: ImageFormat, pixel: fn(u32) -> [u8; 3]) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    RgbImage::from_fn(width, width / 2, |x, _| Rgb(pixel(x))).write_to(&mut file, format).unwrap();
    file.into_inner()
}

#[test]
fn pictures_take_the_inputs_layout_and_size() {
    let red_and_cyan = picture(2, ImageFormat::Png, |x| if x == 0 { [255, 0, 0] } else { [0, 255, 255] });
    assert_reads("f32[n,3,h,w]", &red_and_cyan, "f32[1,3,1,2] 1 0 0 1 0 1");
    assert_reads("u8[n,h,w,3]", &red_and_cyan, "u8[1,1,2,3] 255 0 0 0 255 255");
    assert_reads("u8[2,3,2,2]", &red_and_cyan, "u8[2,3,2,2] 255 0 255 0 0 255 0 255 0 255 0 255");
    assert_reads("u8[1,1,5,5]", &picture(32, ImageFormat::Jpeg, |_| [128; 3]), "u8[1,1,5,5] 128");
}

#[test]
fn written_outputs_have_safe_names_and_can_be_read_back() {
    let folder = Folder::with_model("input x f16[2]; ../y = Neg x; _./y = Abs x; output ../y _./y");
    folder.write_tensor("in/input_0.pb", "f16[2] 1 -2");
    let report = folder.json("run m.onnx --target cpu --input-dir in --output-dir a/b");
    assert_eq!([0, 1].map(|output| report["outputs"][output]["file"].clone()), ["a/b/_._y.npy", "a/b/_._y_1.npy"]);
    folder.write("again/x.npy", folder.read("a/b/_._y.npy"));
    let output = folder.output("run m.onnx --target cpu --input-dir again");
    assert_eq!(output, "../y: f16[2]\n  1 -2\n_./y: f16[2]\n  1 2\n");
}
