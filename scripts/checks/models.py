"""Runs whole models through the command line."""

import re
import shlex
from pathlib import Path

from checks import cases
from checks.detector import find_person
from checks.harness import ROOT, CheckError, Ketch, Tally

DETECTOR_TARGETS = ("cpu", "sim")


def readme_example(tally: Tally, ketch: Ketch) -> None:
    """The arguments are read from the README, so that it cannot go stale."""
    with tally.attempt("the README's example"):
        command = re.search(r"^ *cargo run --release -- (.+)$", (ROOT / "README.md").read_text(), re.MULTILINE)
        if command is None:
            raise CheckError("README.md has no `cargo run --release --` line")
        answer = ketch.json(*shlex.split(command[1], comments=True))
        best = answer["outputs"][0]["top"][0]
        found = f"{best['label']} at {best['score']:.1%} on {answer['target']}"
        if not (best["label"] == "star" and best["score"] > 0.9):
            raise CheckError(f"it should be a star, but is {found}")
        tally.succeed(f"the README's example: {found}")


def minilm(tally: Tally, ketch: Ketch) -> None:
    with tally.attempt("minilm on cpu"):
        tally.succeed(f"minilm on cpu: relative L2 {ketch.test(cases.minilm(), '--target', 'cpu'):.1e}")


def yolox_nano(tally: Tally, ketch: Ketch, models: Path | None) -> None:
    for target in DETECTOR_TARGETS:
        what = f"yolox-nano on {target}"
        if models is None:
            tally.skip(f"{what}, its answer and its detection: give --models or KETCH_MODELS", 2)
            continue
        with tally.attempt(what):
            tally.succeed(f"{what}: relative L2 {ketch.test(cases.yolox_nano(models), '--target', target):.1e}")
        with tally.attempt(f"{what} finds the person"):
            tally.succeed(f"{what} finds the person: {find_person(ketch, models, '--target', target)}")
