"""Runs commands, and counts what passed. Uses only the standard library."""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / ".cache"
Command = Sequence[str | Path]


class CheckError(Exception):
    """A check did not hold, or could not be made."""


@dataclass
class Tally:
    passed: int = 0
    skipped: int = 0
    failures: list[str] = field(default_factory=list)

    def succeed(self, what: str, count: int = 1) -> None:
        print(f"ok   {what}", flush=True)
        self.passed += count

    def fail(self, what: str) -> None:
        print(f"FAIL {what}", flush=True)
        self.failures.append(what)

    def skip(self, what: str, count: int = 1) -> None:
        print(f"skip {what}", flush=True)
        self.skipped += count

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Counts an error in the block as a failure, and carries on."""
        try:
            yield
        except (CheckError, OSError, subprocess.SubprocessError) as error:
            self.fail(f"{what}: {error}")

    def finish(self) -> int:
        """Prints the totals, and returns the exit status."""
        print()
        for failure in self.failures:
            print(f"FAIL {failure.splitlines()[0]}")
        print(f"{self.passed} passed, {len(self.failures)} failed, {self.skipped} skipped")
        return int(bool(self.failures))


@dataclass(frozen=True)
class Ketch:
    """The command line under test."""

    binary: Path
    timeout_s: float

    def json(self, *arguments: str | Path, environment: Mapping[str, str] | None = None) -> dict[str, Any]:
        """Runs a command with --json. Only `ketch test` may fail, because its answer says which cases did."""
        done = subprocess.run(
            [self.binary, *arguments, "--json"],
            capture_output=True,
            text=True,
            timeout=self.timeout_s,
            env={**os.environ, **(environment or {})},
        )
        try:
            answer = json.loads(done.stdout)
        except ValueError:
            answer = None
        if answer is None or (done.returncode != 0 and not answer.get("failed")):
            raise CheckError(f"exit status {done.returncode}: {done.stderr.strip() or done.stdout.strip()}")
        return answer

    def test(self, case: Path, *options: str, environment: Mapping[str, str] | None = None) -> float:
        """Returns the case's largest relative L2 error, if it passes."""
        (outcome,) = self.json("test", case, *options, environment=environment)["cases"]
        if not outcome["passed"]:
            size = "" if outcome["relative_l2"] is None else f" (relative L2 {outcome['relative_l2']:.1e})"
            raise CheckError(outcome["error"] + size)
        return outcome["relative_l2"]


def cargo_ketch(*arguments: str) -> Path:
    """Builds the command line with `cargo ARGUMENTS`, and returns where Cargo put it."""
    command = ["cargo", *arguments, "--locked", "--message-format=json-render-diagnostics"]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    for message in map(json.loads, done.stdout.splitlines()):
        if message.get("executable") and message["target"]["name"] == "ketch" and not message["profile"]["test"]:
            return Path(message["executable"])
    raise CheckError(f"`cargo {' '.join(arguments)}` built no ketch")


def rust_tests(tally: Tally, command: Command) -> None:
    """Runs `cargo test` or a test binary, showing its output and counting its tests."""
    before = len(tally.failures)
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, errors="replace") as process:
        for line in process.stdout or ():
            sys.stdout.write(line)
            sys.stdout.flush()
            if totals := re.match(r"test result: \w+\. (\d+) passed; \d+ failed; (\d+) ignored", line):
                tally.passed += int(totals[1])
                tally.skipped += int(totals[2])
            elif failure := re.match(r"test (.+) \.\.\. FAILED", line):
                tally.failures.append(failure[1])
    if process.returncode != 0 and len(tally.failures) == before:
        tally.fail(f"{' '.join(map(str, command))}: exit status {process.returncode}")


def add_models_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--models",
        type=lambda text: Path(text).resolve(),
        default=os.environ.get("KETCH_MODELS") or None,
        metavar="DIR",
        help="a folder with yolox_nano.onnx and astronaut.png, or their checks are skipped (default: $KETCH_MODELS)",
    )
