//! NVIDIA's matrix instructions cut their sums off, where ordinary arithmetic would round them.

use half::{bf16, f16};
use ketch_device::{Arch, Device, Simulation};

use crate::harness::{Kernel, WARP};

/// An accumulator and the factors of some products, each with its K.
#[derive(Clone)]
struct Sum {
    start: f32,
    terms: Vec<(usize, f32, f32)>,
    /// Before Hopper, and from Hopper on.
    expected: [f32; 2],
}

fn two(power: i32) -> f32 {
    2f64.powi(power) as f32
}

/// Each gives something else with ordinary arithmetic, or with another rule for cutting off.
fn finite_sums() -> Vec<Sum> {
    let small = |ks: std::ops::Range<usize>, power: i32| ks.map(move |k| (k, two(-13), two(power + 13)));
    let sum = |start, terms, expected| Sum { start, terms, expected };
    let most = 2.0 - two(-10);
    vec![
        // Terms keep 24 or 25 bits below the largest exponent.
        sum(1.0, small(0..16, -24).collect(), [1.0 + two(-20); 2]),
        sum(1.0, small(0..16, -25).collect(), [1.0, 1.0 + two(-21)]),
        sum(1.0, small(0..16, -26).collect(), [1.0; 2]),
        // Both the total and each term go towards zero.
        sum(1.0, small(0..3, -24).collect(), [1.0 + two(-23); 2]),
        sum(-1.0, small(0..1, -25).collect(), [-1.0, -1.0 + two(-24)]),
        sum(-1.0, small(0..8, -26).collect(), [-1.0; 2]),
        // Eight terms are added at once, or sixteen.
        sum(0.0, small(8..9, -26).chain([(0, 1.0, 1.0), (1, -1.0, 1.0)]).collect(), [two(-26), 0.0]),
        // A product of 2.25 has the exponent 0.
        sum(0.0, small(1..5, -24).chain([(0, 1.5, 1.5)]).collect(), [2.25 + two(-22); 2]),
        sum(0.0, small(1..9, -25).chain([(0, 1.5, 1.5)]).collect(), [2.25, 2.25 + two(-22)]),
        // A product with zero has no exponent, and the accumulator is cut off too.
        sum(two(-30), vec![(0, 8.0, 0.0)], [two(-30); 2]),
        sum(two(-30), vec![(0, 1.0, 1.0), (1, -1.0, 1.0)], [0.0; 2]),
        // The largest total, which needs 33 bits on Hopper. bfloat16 lacks these factors.
        sum(1.9375, (0..16).map(|k| (k, most, most)).collect(), [65.875 + two(-17), 65.875 + two(-16)]),
    ]
}

fn special_sums() -> Vec<Sum> {
    let (infinity, sum) = (f32::INFINITY, |start, terms, expected| Sum { start, terms, expected: [expected; 2] });
    vec![
        sum(1.0, vec![(3, infinity, -2.0), (12, 1.0, 1.0)], -infinity),
        sum(infinity, vec![(0, -1.0, 1.0)], infinity),
        sum(infinity, vec![(9, -1.0, infinity)], f32::NAN),
        sum(0.0, vec![(0, infinity, 1.0), (15, infinity, -1.0)], f32::NAN),
        sum(0.0, vec![(5, infinity, 0.0)], f32::NAN),
        sum(0.0, vec![(5, 0.0, f32::NAN)], f32::NAN),
        sum(f32::NAN, vec![], f32::NAN),
        sum(two(-149), vec![], two(-149)),
        sum(f32::MAX, vec![(0, two(15), 2.0)], f32::MAX),
    ]
}

fn sums_of(name: &str) -> Vec<Sum> {
    let (mut sums, sum) = (finite_sums(), |start, terms, expected| Sum { start, terms, expected: [expected; 2] });
    if name == "f16" {
        // A subnormal factor has the least normal one's exponent.
        let terms = vec![(0, two(-24), two(10)), (1, two(-15), two(-15))];
        sums.extend([sum(0.0, terms, two(-14)), sum(0.0, vec![(0, two(-24), two(-24))], two(-48))]);
    } else {
        sums.pop();
        // The rules are the same at the ends of the range.
        for scale in [two(-108), two(123)] {
            let scaled = |Sum { start, terms, expected }: Sum| Sum {
                start: start * scale,
                terms: terms.into_iter().map(|(k, a, b)| (k, a * scale, b)).collect(),
                expected: expected.map(|sum| sum * scale),
            };
            sums.extend(finite_sums().into_iter().take(9).map(scaled));
        }
        sums.extend([
            sum(0.0, vec![(0, two(127), 2.0)], f32::INFINITY),
            sum(0.0, vec![(0, two(127), 4.0), (1, two(127), -3.0)], two(127)),
            sum(0.0, vec![(0, two(-70), two(-70))], two(-140)),
        ]);
    }
    [sums, special_sums()].concat()
}

/// Every row of A is the same, and every column of B. `multiply` has `a`, `b`, `words` and `sums`.
fn check(device: &Device, name: &str, multiply: &str) {
    let sums = sums_of(name);
    let narrow = |value| if name == "f16" { f16::from_f32(value).to_bits() } else { bf16::from_f32(value).to_bits() };
    let words = |sum: &Sum| {
        let mut words = [0; 17];
        for &(k, a, b) in &sum.terms {
            words[k / 2] |= u32::from(narrow(a)) << (k % 2 * 16);
            words[8 + k / 2] |= u32::from(narrow(b)) << (k % 2 * 16);
        }
        words[16] = sum.start.to_bits();
        words
    };
    let body = format!(
        "typedef {name} Half; const u32* words = in + 17 * block_x();
        const u32 low = words[t % 4], high = words[4 + t % 4], b[2] = {{words[8 + t % 4], words[12 + t % 4]}};
        const FragmentA a = {{{{low, low, high, high}}}};
        float sums[4][4]; for (int i = 0; i < 16; i++) sums[i / 4][i % 4] = float_of(words[16]);
        {multiply}
        if (t == 77) out[block_x()] = bits_of(sums[0][3]);"
    );
    let input: Vec<_> = sums.iter().flat_map(words).collect();
    let out = Kernel { body: &body, grid: [sums.len(), 1, 1], threads: 128, ..WARP }.run(device, &input, sums.len());
    let arch = device.facts().spec.arch;
    for (Sum { start, terms, expected }, got) in sums.iter().zip(out.unwrap().into_iter().map(f32::from_bits)) {
        let expected = expected[usize::from(matches!(arch, Arch::Nvidia { capability: 90.., .. }))];
        let is_right = got == expected || (got.is_nan() && expected.is_nan());
        assert!(is_right, "{name} on {arch}: {start:e} + {terms:?} is {got:e}, not {expected:e}");
    }
}

/// What becomes of one with 32 small products added to it, for products of 2^-13 and of 2^-14.
fn sums_of_fp8(device: &Device, multiply: &str) -> [f32; 2] {
    let body = format!(
        "const u32 word = in[block_x()], b = 0x02020202; const FragmentA a = {{{{word, word, word, word}}}};
        float sums[4][4]; for (int i = 0; i < 16; i++) sums[i / 4][i % 4] = 1;
        {multiply}
        if (t == 77) out[block_x()] = bits_of(sums[0][3]);"
    );
    // B is 2^-8, and A is 2^-5 and then 2^-6.
    let out = Kernel { body: &body, grid: [2, 1, 1], threads: 128, ..WARP }.run(device, &[0x1010_1010, 0x0808_0808], 2);
    <[u32; 2]>::try_from(out.unwrap()).unwrap().map(f32::from_bits)
}

fn sums_are_cut_off(device: &Device) {
    let gpu = device.facts().spec;
    let Some(mma) = gpu.mma else { return };
    let (all, coarse) = ([1.0 + two(-8), 1.0 + two(-9)], [1.0 + two(-8), 1.0]);
    if mma.has_fp8 {
        let is_ada = matches!(gpu.arch, Arch::Nvidia { capability: 89, .. });
        assert_eq!(
            sums_of_fp8(device, "multiply_add(e4m3{}, sums[0], a.words, b, b);"),
            if is_ada { coarse } else { all }
        );
    }
    if gpu.wgmma_rate.is_some() {
        let multiply = "if (t < 64) shared[t] = b; fence_async_proxy(); sync_block();
            wgmma_fence(); wgmma<32>(e4m3{}, e4m3{}, sums, a, (u64)(shared_address(shared) / 16 | 8 << 16));
            wgmma_commit(); wgmma_wait<0>(sums);";
        assert_eq!(sums_of_fp8(device, multiply), coarse);
    }
    for name in ["f16", "bf16"].into_iter().take(1 + usize::from(mma.bf16_rate.is_some())) {
        check(device, name, "multiply_add(Half{}, sums[0], a.words, b[0], b[1]);");
        if gpu.wgmma_rate.is_some() {
            // With no swizzle and no stride, B is two core matrices, 128 bytes apart.
            let multiply = "if (t < 64) shared[t] = words[8 + t / 32 * 4 + t % 4]; fence_async_proxy(); sync_block();
                wgmma_fence(); wgmma<32>(Half{}, Half{}, sums, a, (u64)(shared_address(shared) / 16 | 8 << 16));
                wgmma_commit(); wgmma_wait<0>(sums);";
            check(device, name, multiply);
        }
    }
}

#[test]
fn each_simulated_generation_cuts_sums_off() {
    for arch in ["sm_75", "sm_86", "sm_89", "sm_90a"] {
        sums_are_cut_off(&Device::sim(Simulation::of(arch.parse().unwrap())));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_cuts_sums_off_in_the_same_way() {
    sums_are_cut_off(&Device::cuda(0).unwrap());
}
