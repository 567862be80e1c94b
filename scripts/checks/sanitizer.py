"""Runs the GPU tests that between them launch every kind of kernel under NVIDIA's compute-sanitizer."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from checks.harness import CheckError, Command, Tally, cargo_executables, output_of

TOOLS = ("memcheck", "racecheck")
KERNELS = (
    "layers",
    "hopper",
    "order",
    "recurrent",
    "suppress",
    "integers",
    "decoding",
    "sizes",
    "transforms",
    "scoring",
    "mlps",
)
# A test program, and one of its modules. The last has the kernels of strided copies and fills.
MODULES = (*(("kernels", module) for module in KERNELS), ("api", "memory"))


def tests_in(program: Path, module: str, timeout_s: float) -> list[str]:
    listed = output_of([program, "--ignored", "--list", f"{module}::cuda"], timeout_s)
    if tests := re.findall(r"^(\S+): test$", listed, re.MULTILINE):
        return tests
    raise CheckError(f"{program.name} has no GPU tests in {module}")


def check(tally: Tally, prebuilt: Path | None, timeout_s: float) -> None:
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if sanitizer is None:
        return tally.skip("sanitizer: compute-sanitizer comes with the CUDA toolkit")
    if prebuilt is None:
        programs = cargo_executables("test", "--workspace", "--no-run", tests=True)
    else:
        programs = {file.name: file for file in prebuilt.resolve().iterdir()}

    def run(tool: str, program: str, test: str) -> None:
        with tally.attempt(f"{tool} of {test}"):
            # Ketch asks the driver about pointers that may be the host's, which it answers with an error.
            options = f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"
            command: Command = [sanitizer, *options, programs[program], "--ignored", "--exact", test]
            printed = output_of(command, timeout_s)
            summary = re.search(r"SUMMARY: 0 .*", printed)
            if "ok. 1 passed" not in printed or summary is None:
                raise CheckError(printed[-2000:])
            tally.succeed(f"{tool} of {test}: {summary[0]}")

    tests = [(program, test) for program, module in MODULES for test in tests_in(programs[program], module, timeout_s)]
    # A process for each test: racecheck can lose track of launches when tests run side by side.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for work in [pool.submit(run, tool, *test) for test in tests for tool in TOOLS]:
            work.result()
