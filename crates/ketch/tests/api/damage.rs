//! Files that are damaged, or no models at all.

use ketch::{ErrorKind, Model, Outputs, Result, Target};
use ketch_onnx::testing::Sketch;

use crate::{CLASSIFIER, on, tensor};

fn run(bytes: &[u8], target: Target) -> Result<Outputs> {
    Model::from_bytes(bytes)?.compile(&on(target))?.session()?.run([("image", tensor("f32[1,2,6,6] 1 -2 3"))])
}

#[test]
fn other_files_are_named_for_what_they_are() {
    let files: [(&[u8], _); 7] = [
        (b"", "an empty file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "a Git LFS pointer"),
        (b"\n\n<!DOCTYPE html>\n<html lang=\"en\">", "an HTML page"),
        (
            b"PK\x03\x04\0\0\x08\x08\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x10\0\x12\0archive/data.pklFB",
            "a PyTorch checkpoint",
        ),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", "a PyTorch checkpoint"),
        (b"\x10\0\0\0\0\0\0\0{\"__metadata__\":", "a safetensors file"),
        (b"some notes", "not an ONNX model, or it is damaged"),
    ];
    for (bytes, what) in files {
        let error = Model::from_bytes(bytes).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidModel && error.to_string().contains(what), "{error}");
    }
}

#[test]
fn a_model_cut_short_anywhere_is_refused() {
    let bytes = Sketch::new(17, CLASSIFIER).bytes();
    run(&bytes, Target::Ref).unwrap();
    for length in 0..bytes.len() {
        assert_eq!(run(&bytes[..length], Target::Ref).unwrap_err().kind(), ErrorKind::InvalidModel, "{length} bytes");
    }
}

#[test]
fn damaged_bytes_give_an_error_or_a_result() {
    let original = Sketch::new(17, CLASSIFIER).bytes();
    let (mut random, mut ran) = (fastrand::Rng::with_seed(1), 0);
    for round in 0..20_000 {
        let mut bytes = original.clone();
        for _ in 0..random.usize(1..3) {
            let byte = &mut bytes[random.usize(..original.len())];
            *byte = if random.bool() { *byte ^ (1 << random.u8(..7)) } else { random.u8(..8) };
        }
        match run(&bytes, if round % 4 == 0 { Target::Cpu } else { Target::Ref }) {
            Ok(_) => ran += 1,
            Err(error) => {
                let is_clear = error.kind() != ErrorKind::Internal && !error.to_string().contains(char::is_control);
                assert!(is_clear, "round {round}: {error:?}");
            }
        }
    }
    assert!((1000..19_000).contains(&ran), "{ran} of the damaged models ran");
}
