"""Holds ONNX's operator suite to the list of cases that are known not to pass. Uses only the standard library."""

import zlib
from pathlib import Path
from typing import NamedTuple

from checks.harness import ROOT, Ketch, Tally, report_failures

KNOWN_FAILURES = ROOT / "scripts" / "known-failures.txt"
UPDATE = "scripts/test --update-known-failures"
HEADING = f"""\
# Cases of ONNX's operator suite that do not pass: the case, its targets, and why. `cuda` is held to the list of `sim`.
# Each must be refused, unless its reason starts with "Rounding:" or "Random:".
# `{UPDATE}` rewrites the cases and targets, and keeps the reasons.
"""
TARGETS = ("ref", "cpu", "sim")


class Known(NamedTuple):
    targets: set[str]
    reason: str

    def allows(self, error: str) -> bool:
        """Only rounding and randomness excuse a wrong answer. Any other listed case must be refused."""
        return ("but should be" if self.reason.startswith(("Rounding:", "Random:")) else "not supported") in error


def sample(cases: list[Path], one_in: int) -> list[Path]:
    """Chosen by name, so that adding a case moves no other."""
    return [case for case in cases if zlib.crc32(case.name.encode()) % one_in == 0]


def read_list() -> dict[str, Known]:
    rows = (line.split(maxsplit=2) for line in KNOWN_FAILURES.read_text().splitlines() if not line.startswith("#"))
    return {name: Known(set(targets.split(",")), reason) for name, targets, reason in rows}


def known_failures(target: str) -> set[str]:
    return {name for name, known in read_list().items() if target.replace("cuda", "sim") in known.targets}


def check(tally: Tally, ketch: Ketch, cases: list[Path], target: str) -> None:
    failures, known = ketch.failures(cases, target), known_failures(target) & {case.name for case in cases}
    what, passed = f"operators on {target}", len(cases) - len(failures)
    tally.succeed(f"{what}: {passed} of {len(cases)} cases", passed)
    listed = read_list()
    excused = {name for name in known & failures.keys() if listed[name].allows(failures[name])}
    if excused:
        tally.skip(f"{what}: {len(excused)} cases in {KNOWN_FAILURES.relative_to(ROOT)}", len(excused))
    report_failures(tally, {name: error for name, error in failures.items() if name not in excused}, target)
    if fixed := sorted(known - failures.keys()):
        print(f"note {what}: {len(fixed)} listed cases no longer fail, such as {fixed[0]}; run `{UPDATE}`")


def update_known_failures(ketch: Ketch, suite: list[Path], chosen: dict[str, list[Path]]) -> None:
    """Runs the cases chosen for each target, and those listed for it. A new entry's reason is Ketch's message."""
    listed = read_list()
    for target, cases in chosen.items():
        known = known_failures(target)
        cases = sorted({*cases, *(case for case in suite if case.name in listed)})
        failures = ketch.failures(cases, target)
        for name in known - failures.keys():
            listed[name].targets.remove(target)
        for name in sorted(failures.keys() - known):
            reason = " ".join(failures[name].removeprefix("test_data_set_0: ").split())
            listed.setdefault(name, Known(set(), reason)).targets.add(target)
            print(f"added {name} on {target}: {reason}")
        print(
            f"{target}: {len(cases) - len(failures)} of {len(cases)} pass; {len(known - failures.keys())} left the list"
        )
    rows = (
        f"{name} {','.join(target for target in TARGETS if target in targets)} {reason}\n"
        for name, (targets, reason) in sorted(listed.items())
        if targets
    )
    KNOWN_FAILURES.write_text(HEADING + "".join(rows))
