//! The fuzzers with no guidance: seeded changes to their examples, and all that they have ever found.

use std::panic::catch_unwind;
use std::process::Command;
use std::{env, fs};

use fastrand::Rng;
use ketch_fuzz::{FORMATS, Format, mutate_model};

const ROUNDS: usize = 3000;
const LIMITS: &str = include_str!("../limits.txt").trim_ascii();

fn damaged(original: &[u8], random: &mut Rng) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for _ in 0..random.usize(1..3) {
        if let Some(changed) = mutate_model(&bytes, random).filter(|_| random.bool()) {
            bytes = changed;
            continue;
        }
        let (at, other) = (random.usize(..bytes.len()), random.usize(..bytes.len()));
        match random.u8(..5) {
            0 => _ = bytes.remove(at),
            1 => bytes.insert(at, bytes[other]),
            2 => bytes[at] = bytes[other],
            3 => bytes[at] = random.u8(..8),
            _ => bytes[at] ^= 1 << random.u8(..8),
        }
    }
    bytes
}

fn exercise(Format { name, seeds, try_out }: &Format) {
    let (seeds, mut random) = (seeds(), Rng::with_seed(1));
    assert!(seeds.iter().all(|seed| try_out(seed)), "an example of {name} is refused");
    let accepted = (0..ROUNDS).filter(|round| {
        let bytes = damaged(&seeds[round % seeds.len()], &mut random);
        catch_unwind(|| try_out(&bytes)).unwrap_or_else(|_| panic!("{name} fails on {}", bytes.escape_ascii()))
    });
    let accepted = accepted.count();
    assert!((ROUNDS / 100..ROUNDS).contains(&accepted), "{accepted} damaged examples of {name} are accepted");
    for finding in fs::read_dir(format!("{}/findings/{name}", env!("CARGO_MANIFEST_DIR"))).into_iter().flatten() {
        let path = finding.unwrap().path();
        assert!(catch_unwind(|| try_out(&fs::read(&path).unwrap())).is_ok(), "{path:?}");
    }
}

#[test]
fn no_input_is_mishandled() {
    if env::var("KETCH_LIMITS").is_ok_and(|limits| limits == LIMITS) {
        return FORMATS.iter().for_each(exercise);
    }
    // The limits are read from the environment, which only a new process can safely be given.
    let done = Command::new(env::current_exe().unwrap()).env("KETCH_LIMITS", LIMITS).output().unwrap();
    assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stdout));
}
