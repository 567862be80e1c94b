"""Runs whole models through the command line."""

import re
import shlex
from pathlib import Path

from checks import trained
from checks.detector import find_person
from checks.harness import ROOT, CheckError, Ketch, Tally, check_one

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


def downloaded(tally: Tally, ketch: Ketch) -> None:
    for case in trained.downloaded():
        check_one(tally, ketch, case, "cpu")


def trained_detectors(tally: Tally, ketch: Ketch, models: Path | None) -> None:
    if models is None:
        tally.skip("yunet and yolox-nano: give --models or KETCH_MODELS", 1 + 2 * len(DETECTOR_TARGETS))
        return
    yolox, yunet = trained.detectors(models)
    check_one(tally, ketch, yunet, "cpu")
    for target in DETECTOR_TARGETS:
        check_one(tally, ketch, yolox, target)
        what = f"yolox-nano on {target} finds the person"
        with tally.attempt(what):
            tally.succeed(f"{what}: {find_person(ketch, models, '--target', target)}")
