"""Holds ONNX's operator suite to the list of cases that are known not to pass."""

from pathlib import Path

from checks.harness import ROOT, CheckError, Ketch, Tally

TARGETS = ("ref", "cpu")
KNOWN_FAILURES = ROOT / "scripts" / "known-failures.txt"
UPDATE = "scripts/test --update-known-failures"
HEADING = f"# Cases of ONNX's operator suite that do not pass yet, and on which targets. Written by\n# `{UPDATE}`.\n"


def run(ketch: Ketch, cases: list[Path], target: str) -> dict[str, str]:
    """Why each case that failed did so."""
    outcomes = ketch.json("test", *cases, "--target", target)["cases"]
    if len(outcomes) != len(cases):
        raise CheckError(f"{len(outcomes)} of {len(cases)} cases ran")
    return {Path(outcome["case"]).name: outcome["error"] for outcome in outcomes if not outcome["passed"]}


def known_failures(target: str) -> set[str]:
    rows = (line.split() for line in KNOWN_FAILURES.read_text().splitlines() if not line.startswith("#"))
    return {row[0] for row in rows if target in row[1:]}


def check(tally: Tally, ketch: Ketch, cases: list[Path], target: str) -> None:
    failures, known = run(ketch, cases, target), known_failures(target)
    what, passed = f"operators on {target}", len(cases) - len(failures)
    tally.succeed(f"{what}: {passed} of {len(cases)} cases", passed)
    if expected := known & failures.keys():
        tally.skip(f"{what}: {len(expected)} cases in {KNOWN_FAILURES.relative_to(ROOT)}", len(expected))
    for name in sorted(failures.keys() - known):
        tally.fail(f"{name} on {target}: {failures[name]}")
    if fixed := sorted(known - failures.keys()):
        print(f"note {what}: {len(fixed)} listed cases no longer fail, such as {fixed[0]}; run `{UPDATE}`")


def update_known_failures(ketch: Ketch, cases: list[Path]) -> None:
    failures = {target: run(ketch, cases, target) for target in TARGETS}
    for target, failed in failures.items():
        known = known_failures(target)
        for name in sorted(failed.keys() - known):
            print(f"added {name} on {target}: {failed[name]}")
        print(f"{target}: {len(cases) - len(failed)} of {len(cases)} pass; {len(known - failed.keys())} left the list")
    names = sorted({name for failed in failures.values() for name in failed})
    rows = (" ".join([name, *(target for target in TARGETS if name in failures[target])]) for name in names)
    KNOWN_FAILURES.write_text(HEADING + "".join(f"{row}\n" for row in rows))
