//! libFuzzer's entry. `scripts/fuzz` builds it, and names the format in `KETCH_FUZZ`.

#![no_main]

use std::sync::LazyLock;
use std::{env, fs};

use fastrand::Rng;
use ketch_fuzz::{FORMATS, Format, mutate_model};

static FORMAT: LazyLock<&Format> = LazyLock::new(|| {
    let name = env::var("KETCH_FUZZ").expect("KETCH_FUZZ names a format");
    FORMATS.iter().find(|format| format.name == name).expect("a format of that name")
});

/// The first argument is the corpus, unless it is a finding to repeat.
fn sow() {
    let Some(corpus) = env::args().nth(1).filter(|path| fs::read_dir(path).is_ok()) else { return };
    for (number, seed) in (FORMAT.seeds)().iter().enumerate() {
        fs::write(format!("{corpus}/seed-{number}"), seed).expect("the corpus can be written");
    }
}

libfuzzer_sys::fuzz_target!(init: sow(), |bytes: &[u8]| {
    (FORMAT.try_out)(bytes);
});

libfuzzer_sys::fuzz_mutator!(|bytes: &mut [u8], size: usize, most: usize, seed: u32| {
    let mut random = Rng::with_seed(seed.into());
    let changed = (0..random.u8(..5)).find_map(|_| mutate_model(&bytes[..size], &mut random));
    match changed.filter(|changed| changed.len() <= most) {
        Some(changed) => {
            bytes[..changed.len()].copy_from_slice(&changed);
            changed.len()
        }
        None => libfuzzer_sys::fuzzer_mutate(bytes, size, most),
    }
});
