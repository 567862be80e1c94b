"""Runs commands, and counts what passed. Uses only the standard library."""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / ".cache"
CASES_PER_PROCESS = 300
LONGEST_MESSAGE = 4000
Command = Sequence[str | Path]


class CheckError(Exception):
    """A check did not hold, or could not be made."""


@dataclass
class Tally:
    passed: int = 0
    skipped: int = 0
    failures: list[str] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def succeed(self, what: str, count: int = 1) -> None:
        with self.lock:
            print(f"ok   {what}", flush=True)
            self.passed += count

    def fail(self, what: str) -> None:
        with self.lock:
            print(f"FAIL {what}", flush=True)
            self.failures.append(what)

    def skip(self, what: str, count: int = 1) -> None:
        with self.lock:
            print(f"skip {what}", flush=True)
            self.skipped += count

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Counts an error in the block as a failure, and carries on."""
        try:
            yield
        except (CheckError, OSError, subprocess.SubprocessError) as error:
            self.fail(f"{what}: {error}")

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """An attempt that says how long it took."""
        start = time.monotonic()
        with self.attempt(name):
            yield
        with self.lock:
            print(f"     {name} took {time.monotonic() - start:.0f} s", flush=True)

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
    # How many run at once. Each already has a thread for every core, but those share one driver and one compiler.
    processes: int = 1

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

    def failures(self, cases: Sequence[Path], target: str) -> dict[str, str]:
        """Why each case that failed did so, by name."""

        def run(share: Sequence[Path]) -> dict[str, str]:
            try:
                outcomes = self.json("test", *share, "--target", target)["cases"]
            except (CheckError, subprocess.TimeoutExpired) as error:
                return dict.fromkeys((case.name for case in share), f"its process failed: {str(error)[-200:]}")
            if len(outcomes) != len(share):
                raise CheckError(f"{len(outcomes)} of {len(share)} cases ran")
            return {Path(outcome["case"]).name: outcome["error"] for outcome in outcomes if not outcome["passed"]}

        if not cases:
            raise CheckError("there are no cases")
        # The time limit is for each process.
        shares = min(len(cases), max(self.processes, math.ceil(len(cases) / CASES_PER_PROCESS)))
        with ThreadPoolExecutor(self.processes) as pool:
            results = pool.map(run, (cases[first::shares] for first in range(shares)))
            return {name: error for result in results for name, error in result.items()}


def cases_in(folder: Path) -> list[Path]:
    return sorted(model.parent for model in folder.glob("*/model.onnx"))


def report_failures(tally: Tally, failures: Mapping[str, str], target: str) -> None:
    """Cases with one message share a line, since a fault on a GPU fails all that follow in its process."""
    names = defaultdict(list)
    for name, error in sorted(failures.items()):
        names[error].append(name)
    for error, (first, *others) in names.items():
        tally.fail(f"{first}{f' and {len(others)} more' if others else ''} on {target}: {error}")


def check_one(tally: Tally, ketch: Ketch, case: Path, target: str) -> None:
    what = f"{case.name} on {target}"
    with tally.attempt(what):
        tally.succeed(f"{what}: relative L2 {ketch.test(case, '--target', target):.1e}")


def check_all(tally: Tally, ketch: Ketch, what: str, cases: list[Path], target: str) -> None:
    """Runs cases that must all pass."""
    what = f"{what} on {target}"
    with tally.attempt(what):
        failures = ketch.failures(cases, target)
        tally.succeed(f"{what}: {len(cases) - len(failures)} of {len(cases)} cases", len(cases) - len(failures))
        report_failures(tally, failures, target)


def output_of(command: Command, timeout_s: float | None = None, environment: Mapping[str, str] | None = None) -> str:
    """Runs a program that must succeed."""
    variables = {**os.environ, **(environment or {})}
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=timeout_s, env=variables)
    if done.returncode != 0:
        said = (done.stdout + done.stderr).strip()[-LONGEST_MESSAGE:]
        raise CheckError(f"`{' '.join(map(str, command))}` ended with status {done.returncode}:\n{said}")
    return done.stdout


def cargo_executables(*arguments: str, tests: bool) -> dict[str, Path]:
    """Runs `cargo ARGUMENTS`, and returns where it put the test programs, or else the others."""
    command = ["cargo", *arguments, "--locked", "--message-format=json-render-diagnostics"]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    messages = (message for message in map(json.loads, done.stdout.splitlines()) if message.get("executable"))
    return {one["target"]["name"]: Path(one["executable"]) for one in messages if one["profile"]["test"] == tests}


def cargo_build(*arguments: str) -> dict[str, Path]:
    """Runs `cargo ARGUMENTS`, and returns where it put the command line, `ketch`, and each example."""
    built = cargo_executables(*arguments, tests=False)
    if "ketch" not in built:
        raise CheckError(f"`cargo {' '.join(arguments)}` built no ketch")
    return built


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


def stage_list(known: Sequence[str]) -> Callable[[str], list[str]]:
    """Reads an option's list of stages."""

    def read(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(known):
            raise argparse.ArgumentTypeError(f"{', '.join(sorted(unknown))}: the stages are {', '.join(known)}")
        return text.split(",")

    return read


def add_models_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--models",
        type=lambda text: Path(text).resolve(),
        default=os.environ.get("KETCH_MODELS") or None,
        metavar="DIR",
        help="the trained detectors and their photograph, or their checks are skipped (default: $KETCH_MODELS)",
    )
