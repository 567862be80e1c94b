"""On a GPU: checks the zoo's answers, times Ketch and PyTorch on it, and prints the table."""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from checks import onnx_runtime
from checks.harness import ROOT, Ketch, Tally

# The kernels that most GeForce cards get, which a newer GPU runs through PTX.
OLDER_ARCHS = ("sm_86", "sm_75")
# These need no expected outputs.
TIMED_STAGES = ("bench-default", "bench-fp32", "bench", *(f"bench-{arch}" for arch in OLDER_ARCHS))
STAGES = ("default", "fp32", "fp16", *OLDER_ARCHS, *TIMED_STAGES, "tune", "pytorch")
# Each case states its own for float32. Where this is more, PyTorch in float16 is no closer.
FP16_TOLERANCE, FP16_TOLERANCES = 0.005, {"arcface-r50-b1": 0.012, "deeplab-520": 0.012}
PRECISIONS = {"default": "no options", "fp32": "float32", "fp16": "float16"}
# A heading, then the stage and the field that fill the column, and its format.
COLUMNS = (
    ("Error, no options", "default", "default", ".1e"),
    ("Error, float32", "fp32", "fp32", ".1e"),
    ("Error, float16", "fp16", "fp16", ".1e"),
    *((f"Error as {arch}, {name}", arch, key, ".1e") for arch in OLDER_ARCHS for key, name in PRECISIONS.items()),
    *(
        (f"{heading}, {PRECISIONS[precision]}", f"bench-{precision}", key, style)
        for precision in ("default", "fp32")
        for heading, key, style in (
            ("Time in ms", "median_ms", ".3f"),
            ("Times as quick as ONNX Runtime on an H100", "speed_up", ".2f"),
            ("Cold compile in s", "compile_s", ".1f"),
        )
    ),
    ("Ketch, ms", "bench", "median_ms", ".3f"),
    *((f"As {arch}, ms", f"bench-{arch}", "median_ms", ".3f") for arch in OLDER_ARCHS),
    ("Tuned, ms", "tune", "median_ms", ".3f"),
    ("Tuned with no libraries, ms", "tune", "own_ms", ".3f"),
    ("PyTorch, ms", "pytorch", "median_ms", ".3f"),
    ("From host to host, ms", "bench", "host_to_host_ms", ".3f"),
    ("Pinned, ms", "bench", "pinned_ms", ".3f"),
    ("Kernels", "bench", "kernels", "d"),
    ("PyTorch's kernels", "pytorch", "kernels", "d"),
    ("Cold compile, s", "bench", "compile_s", ".1f"),
    ("Warm compile, s", "bench", "warm_s", ".2f"),
    ("Tuning, s", "tune", "compile_s", ".0f"),
    ("Error when tuned", "tune", "relative_l2", ".1e"),
)
# What each stage measured of each case that passed it.
Results = dict[str, dict[str, dict[str, Any]]]


def benchmark_script(tally: Tally, name: str, *arguments: str | Path) -> list[str]:
    """The lines that the script printed, even if it failed for some cases."""
    done = subprocess.run([sys.executable, ROOT / "benchmarks" / name, *arguments], stdout=subprocess.PIPE, text=True)
    if done.returncode != 0:
        tally.fail(f"benchmarks/{name}: exit status {done.returncode}")
    return done.stdout.splitlines()


def export(tally: Tally, folder: Path, *names: str) -> list[Path]:
    """Writes the cases that the folder lacks: those named, or else all."""
    cases = (folder / name for name in benchmark_script(tally, "zoo.py", folder, *names))
    return [case for case in cases if case.is_dir()]


def precision_options(case: Path, precision: str) -> list[str]:
    if precision == "default":
        return ["--relative-l2", str(onnx_runtime.default_tolerance(case.name))]
    tolerance = ["--relative-l2", str(FP16_TOLERANCES.get(case.name, FP16_TOLERANCE))]
    return ["--fp16", *tolerance] if precision == "fp16" else ["--fp32"]


def check_answers(tally: Tally, ketch: Ketch, cases: list[Path], stage: str, results: Results) -> None:
    """The stage is one precision, or an architecture in each."""
    precisions, arch = ([stage], []) if stage in PRECISIONS else (list(PRECISIONS), ["--arch", stage])

    def errors_of(case: Path) -> dict[str, float]:
        return {one: ketch.test(case, "--target", "cuda", *arch, *precision_options(case, one)) for one in precisions}

    # A process for each case, because a fault on the GPU spoils a process's later work.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, work in {case.name: pool.submit(errors_of, case) for case in cases}.items():
            with tally.attempt(f"{stage} {name}"):
                errors = results[stage][name] = work.result()
                tally.succeed(f"{stage} {name}: relative L2 {' and '.join(f'{one:.1e}' for one in errors.values())}")


def time_case(ketch: Ketch, case: Path, stage: str, cache: dict[str, str]) -> dict[str, Any]:
    """The first run finds the cache empty, and the others use what it left there."""

    def bench(*options: str) -> dict[str, Any]:
        model, inputs = case / "model.onnx", case / "test_data_set_0"
        precision = {"bench-default": [], "bench-fp32": ["--fp32"]}.get(stage, ["--fp16"])
        options += ("--arch", arch) if (arch := stage.removeprefix("bench-")) in OLDER_ARCHS else ()
        return ketch.json(
            "bench", model, "--input-dir", inputs, "--target", "cuda", *precision, *options, environment=cache
        )

    if stage.startswith("bench-"):
        timed = bench()
        return timed | {"speed_up": onnx_runtime.speed_up(case.name, timed["median_ms"])}
    if stage == "bench":
        return bench() | {"warm_s": bench("--runs", "1")["compile_s"]}
    return bench("--tune") | {
        # Tuning picks other kernels than those already checked.
        "relative_l2": ketch.test(
            case, "--target", "cuda", "--tune", *precision_options(case, "fp16"), environment=cache
        ),
        "own_ms": bench("--tune", "--libraries", "never")["median_ms"],
    }


def time_ketch(tally: Tally, ketch: Ketch, cases: list[Path], stage: str, results: Results) -> None:
    for case in cases:
        with tally.attempt(f"{stage} {case.name}"), tempfile.TemporaryDirectory() as empty:
            result = results[stage][case.name] = time_case(ketch, case, stage, {"KETCH_CACHE": empty})
            cells = (f"{heading} {result[key]:{style}}" for heading, own, key, style in COLUMNS if own == stage)
            tally.succeed(f"{stage} {case.name}: {'; '.join(cells)}")


def time_pytorch(tally: Tally, cases: list[Path], results: Results) -> None:
    lines = benchmark_script(tally, "peers.py", *(case.name for case in cases))
    for result in (json.loads(line) for line in lines if line.startswith("{")):
        results["pytorch"][result["case"]] = result
        tally.succeed(f"pytorch {result['case']}: {result['median_ms']:.3f} ms")


def table(cases: list[Path], stages: list[str], results: Results) -> str:
    columns = [column for column in COLUMNS if column[1] in stages]
    rows = [["Case", *(heading for heading, *_ in columns)], ["---", *["--:"] * len(columns)]]
    for name in (case.name for case in cases):
        cells = (
            format(results[stage][name][key], style) if name in results[stage] else "failed"
            for _, stage, key, style in columns
        )
        rows.append([name, *cells])
    devices = {result["device"] for stage in results.values() for result in stage.values() if "device" in result}
    title = f"\nOn {', '.join(sorted(devices))}\n" if devices else ""
    return "\n".join([title, *(f"| {' | '.join(row)} |" for row in rows)])


def summary(results: Results) -> Iterator[str]:
    """The geometric mean and the worst of each ratio that has a mark."""
    for stage, timed in results.items():
        if stage in ("bench-default", "bench-fp32") and timed:
            gains = [result["speed_up"] for result in timed.values()]
            yield f"{stage}: {geometric_mean(gains):.2f} times as quick as ONNX Runtime, and at least {min(gains):.2f}"
        elif stage in ("tune", *(f"bench-{arch}" for arch in OLDER_ARCHS)):
            own = results.get("bench", {})
            if ratios := [timed[name]["median_ms"] / own[name]["median_ms"] for name in timed if name in own]:
                yield f"{stage}: {geometric_mean(ratios):.2f} times as long as bench, and at most {max(ratios):.2f}"


def check(tally: Tally, ketch: Ketch, cases: list[Path], stages: list[str]) -> None:
    results: Results = defaultdict(dict)
    for stage in stages:
        if stage in (*PRECISIONS, *OLDER_ARCHS):
            check_answers(tally, ketch, cases, stage, results)
        elif stage == "pytorch":
            time_pytorch(tally, cases, results)
        else:
            time_ketch(tally, ketch, cases, stage, results)
    print(table(cases, stages, results), *summary(results), sep="\n")
