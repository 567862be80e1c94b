//! A saved engine. Its size and checksum are mended first, or no change would get past them.

use std::fs;

use ketch::{Options, Precision, Target, save_engine};

use crate::onnx;

/// Where the header holds the size of the file.
const SIZE: std::ops::Range<usize> = 12..20;

pub fn seeds() -> Vec<Vec<u8>> {
    let folder = tempfile::tempdir().expect("a folder");
    let (model, engine) = (folder.path().join("m.onnx"), folder.path().join("m.ketch"));
    fs::write(&model, &onnx::seeds()[0]).expect("room for a file");
    let (cpu, shape) = (Options::default().target(Target::Cpu), &[2, 2, 5, 5][..]);
    let save = |options: Options| {
        save_engine(&model, &options, &engine).expect("the seed is a model");
        fs::read(&engine).expect("it was saved")
    };
    vec![save(cpu.clone().precision(Precision::F16).shape("x", shape)), save(cpu.streams(2).prepare([("x", shape)]))]
}

pub fn try_out(bytes: &[u8]) -> bool {
    let mut file = bytes.to_vec();
    if let Some(end) = bytes.len().checked_sub(blake3::OUT_LEN).filter(|&end| end >= SIZE.end) {
        file[SIZE].copy_from_slice(&(bytes.len() as u64).to_le_bytes());
        let checksum = blake3::hash(&file[..end]);
        file[end..].copy_from_slice(checksum.as_bytes());
    }
    onnx::try_out(&file)
}
