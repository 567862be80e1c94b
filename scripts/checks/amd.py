"""Checks the AMD back end with no GPU: on the simulator's models, and with the real hiprtc where there is one.

A sample of the pitfalls and large models takes turns on the architectures. With KETCH_EXHAUSTIVE set, all meet all.
"""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx.parser

from checks import debian, outlines, pitfalls, trained
from checks.code_objects import Inspector
from checks.harness import CACHE, CheckError, Ketch, Tally, output_of

# With the instruction that each multiplies float16, bfloat16, integer bytes and, if it takes them, 8-bit floats with.
# Where it has none, any will do.
INSTRUCTIONS: dict[str, tuple[str, ...]] = {
    "gfx90c": ("v_mad_mix_f32", "", ""),
    "gfx90a": ("v_mfma_f32_16x16x16f16", "v_mfma_f32_16x16x16bf16_1k", "v_mfma_i32_16x16x16i8"),
    "gfx942": (
        "v_mfma_f32_16x16x16_f16",
        "v_mfma_f32_16x16x16_bf16",
        "v_mfma_i32_16x16x32_i8",
        "v_mfma_f32_16x16x32_fp8_fp8",
    ),
    "gfx1030": ("v_dot2", "", "v_dot4"),
    "gfx1103": ("v_wmma_f32_16x16x16_f16", "v_wmma_f32_16x16x16_bf16", "v_wmma_i32_16x16x16_iu8"),
    "gfx1201": (
        "v_wmma_f32_16x16x16_f16",
        "v_wmma_f32_16x16x16_bf16",
        "v_wmma_i32_16x16x16_iu8",
        "v_wmma_f32_16x16x16_fp8_fp8",
    ),
}
ARCHS = list(INSTRUCTIONS)
# The simulator models gfx942 as it does gfx90a.
FAMILIES = [arch for arch in ARCHS if arch != "gfx942"]
# ROCm 7's compiler is comgr 3, which Debian pairs with the hiprtc of ROCm 6.4.
ROCM_7 = ["libhiprtc6", "libhiprtc-builtins6", "libamd-comgr3", "patchelf"]
# These must compile with no spills.
ZOO_SAMPLE = (
    *("minilm-b1", "resnet50-b1", "vit-b16-b1", "yolo-n-320", "bert-base-b1", "bert-base-b32", "efficientnet-b0-b1"),
    *("resnet50-b32", "whisper-tiny-encoder", "yolo-s-640"),
)
FLOAT32_SAMPLE = ("minilm-b1", "resnet50-b1", "whisper-tiny-encoder", "bert-base-b1", "yolo-n-320", "vit-b16-b1")
IS_EXHAUSTIVE = "KETCH_EXHAUSTIVE" in os.environ
SPILLS = ("vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size")
PRODUCTS = """
<ir_version: 10, opset_import: ["" : 23]>
products (float16[1,32,9,7] x, float16[32,32,3,3] w, bfloat16[1,2,40,32] q,
    uint8[40,64] a, int8[64,32] b, float8e4m3fn[40,64] e)
    => (float16[1,32,7,5] c, bfloat16[1,2,40,32] y, int32[40,32] p, float[40,32] f)
    <float zero = {0}, float end = {256}, float step = {0.125}, int64[2] sizes = {64, 32}> {
    c = Conv(x, w)
    y = Attention(q, q, q)
    p = MatMulInteger(a, b)
    numbers = Range(zero, end, step)
    matrix = Reshape(numbers, sizes)
    codes = Cast<to = 17>(matrix)
    weights = DequantizeLinear(codes, step)
    rows = DequantizeLinear(e, step)
    f = MatMul(rows, weights)
}
"""


def turns(archs: Sequence[str], number: int) -> Sequence[str]:
    return archs if IS_EXHAUSTIVE else [archs[number % len(archs)]]


def simulate(tally: Tally, ketch: Ketch, models: Path | None) -> None:
    everything = pitfalls.cases()[:: 1 if IS_EXHAUSTIVE else 2]
    for family in FAMILIES:
        cases = [case for number, case in enumerate(everything) if family in turns(FAMILIES, number)]
        with tally.attempt(f"pitfalls as {family}"):
            for case in cases:
                ketch.test(case, "--target", "sim", "--arch", family)
            tally.succeed(f"pitfalls as {family}: {len(cases)} cases", len(cases))
    if models is None:
        tally.skip("yolox-nano as an AMD GPU: give --models or KETCH_MODELS")
        return
    detector, _ = trained.detectors(models)
    for family in turns(FAMILIES, FAMILIES.index("gfx90a")):
        with tally.attempt(f"yolox-nano as {family}"):
            error = ketch.test(detector, "--target", "sim", "--arch", family, "--fp16", "--relative-l2", "0.005")
            tally.succeed(f"yolox-nano as {family}, in float16: relative L2 {error:.1e}")


def inspect_kernels(ketch: Ketch, inspector: Inspector, model: Path, arch: str, *options: str) -> tuple[int, set[int]]:
    """Gives the number of kernels, and which of the architecture's INSTRUCTIONS some of them had to have."""
    dump, used = model.with_name("".join([arch, *options])), set()
    ketch.json("compile", model, "--target", "hip", "--arch", arch, *options, "--dump", dump)
    launches = {launch["kernel"]: launch for launch in json.loads((dump / "launches.json").read_text())}
    for kernel, launch in launches.items():
        code, source = ((dump / "kernels" / f"{kernel}.{kind}").read_bytes() for kind in ("hsaco", "hip"))
        if any((spills := inspector.facts(code, *SPILLS)).values()):
            raise CheckError(f"{launch['name']} spills: {spills}")
        if launch["entry"] in ("gemm_multistage", "attention_flash") and "(simt" not in launch["name"]:
            is_bfloat = b"typedef bf16 Element;" in source or "split float32" in launch["name"]
            is_fp8 = b"typedef e4m3 Element;" in source
            kind = 3 if is_fp8 else 2 if b"typedef i32 Accumulator;" in source else int(is_bfloat)
            if not any(line.startswith(INSTRUCTIONS[arch][kind]) for line in inspector.instructions(code, arch)):
                raise CheckError(f"{launch['name']} has no {INSTRUCTIONS[arch][kind]}")
            used.add(kind)
    return len(launches), used


def compile_model(
    tally: Tally, ketch: Ketch, inspector: Inspector, model: onnx.ModelProto, archs: Sequence[str], kinds: set[int]
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.onnx")
        onnx.save(model, file)
        for arch in archs:
            what = f"{model.graph.name} for {arch}"
            with tally.attempt(what):
                count, used = inspect_kernels(ketch, inspector, file, arch, "--fp16")
                if used != kinds & set(range(len(INSTRUCTIONS[arch]))):
                    raise CheckError("some of its products are not made of fragments")
                tally.succeed(f"{what}: {count} kernels, with no spills and the right instructions")


def compile_with_no_options(tally: Tally, ketch: Ketch, inspector: Inspector, name: str, arch: str) -> None:
    """Only the cards for data centres split float32 for their matrix units."""
    with tempfile.TemporaryDirectory() as folder, tally.attempt(what := f"{name} for {arch} with no options"):
        onnx.save(outlines.filled(name), file := Path(folder, "model.onnx"))
        count, used = inspect_kernels(ketch, inspector, file, arch)
        if used != ({1} if arch in ("gfx90a", "gfx942") else set()):
            raise CheckError("it splits float32" if used else "it does not split float32")
        tally.succeed(f"{what}: {count} kernels, with no spills and the right instructions")


def says_there_is_no_gpu(tally: Tally, ketch: Ketch) -> None:
    what = "the real HIP runtime with no GPU"
    if Path("/dev/kfd").exists():
        tally.skip(f"{what}: there is one")
        return
    done = subprocess.run([ketch.binary, "check", "--target", "hip"], capture_output=True, text=True, timeout=60)
    is_right = done.returncode == 1 and "the HIP runtime finds no AMD GPU" in done.stderr
    (tally.succeed if is_right else tally.fail)(f"{what}: {done.stderr.strip()}")


def compile_with_hiprtc(tally: Tally, ketch: Ketch) -> None:
    root = Path(os.environ.get("ROCM_PATH") or "/opt/rocm")
    found = sorted(root.glob("lib/libamd_comgr.so.*")) if any(root.glob("lib/libhiprtc.so.*")) else []
    if not found:
        report = tally.fail if "KETCH_REQUIRE_HIPRTC" in os.environ else tally.skip
        report(f"compiling for AMD GPUs: there is no hiprtc in {root}; docs/amd.md says how to get it")
        return
    inspector = Inspector(found[0])
    says_there_is_no_gpu(tally, ketch)
    compile_model(tally, ketch, inspector, onnx.parser.parse_model(PRODUCTS), ARCHS, {0, 1, 2, 3})
    for number, name in enumerate(ZOO_SAMPLE if IS_EXHAUSTIVE else ZOO_SAMPLE[:4]):
        model = outlines.filled(name)
        model.graph.name = name
        # gfx11's fragments take the most registers, so it is always among the sample.
        compile_model(tally, ketch, inspector, model, sorted({*turns(ARCHS, number), "gfx1103"}), {0})
    for number, name in list(enumerate(FLOAT32_SAMPLE))[:: 1 if IS_EXHAUSTIVE else -2]:
        for arch in turns(ARCHS, number):
            compile_with_no_options(tally, ketch, inspector, name, arch)


def over_rocm_7(ketch: Ketch, folder: Path) -> tuple[Ketch, dict[str, str]]:
    """A copy of the command that runs on Debian unstable's loader, as its ROCm needs, and the variables for it."""
    root = CACHE / "rocm-7"
    if not (root / "complete").exists():
        debian.unpack(ROCM_7, root, with_dependencies=True)
        (root / "complete").touch()
    loader, copy = next(root.glob("usr/lib/*/ld-linux*")), Path(shutil.copy(ketch.binary, folder))
    output_of([loader, "--library-path", loader.parent, root / "usr/bin/patchelf", "--set-interpreter", loader, copy])
    variables = {"LD_LIBRARY_PATH": str(loader.parent), "ROCM_PATH": "", "KETCH_CACHE": str(folder)}
    return Ketch(copy, ketch.timeout_s), variables


def compile_with_rocm_7(tally: Tally, ketch: Ketch) -> None:
    if "KETCH_REQUIRE_HIPRTC" not in os.environ:
        tally.skip("compiling with ROCm 7's compiler: set KETCH_REQUIRE_HIPRTC, and it is fetched from Debian")
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command, variables = over_rocm_7(ketch, folder)
        if "hiprtc 6.4" not in (found := output_of([command.binary, "devices"], environment=variables)):
            raise CheckError(f"the command does not use Debian's hiprtc:\n{found}")
        for label, model, archs in [
            ("products", onnx.parser.parse_model(PRODUCTS), ARCHS),
            ("minilm-b1", outlines.filled("minilm-b1"), ["gfx1201"]),
            ("yolo-n-320", outlines.filled("yolo-n-320"), ["gfx1103"]),
        ]:
            onnx.save(model, file := folder / "model.onnx")
            for arch in archs:
                with tally.attempt(what := f"{label} for {arch}, with ROCm 7's compiler"):
                    options = "--target", "hip", "--arch", arch, "--fp16", "--dump", (dump := folder / label / arch)
                    command.json("compile", file, *options, environment=variables)
                    if not (count := sum(code.read_bytes()[:4] == b"\x7fELF" for code in dump.glob("kernels/*.hsaco"))):
                        raise CheckError("no code object was written")
                    tally.succeed(f"{what}: {count} kernels")
