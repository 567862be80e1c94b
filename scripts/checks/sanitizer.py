"""Runs the GPU tests that between them launch every kind of kernel under NVIDIA's compute-sanitizer."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from checks.harness import CheckError, Tally, cargo_executables, output_of

TOOLS = ("memcheck", "racecheck")
# A test program, and one of its modules. The last has the kernels of strided copies and fills.
TESTS = (
    *(("kernels", module) for module in ("layers", "order", "recurrent", "suppress", "integers", "decoding", "sizes")),
    ("api", "memory"),
)


def check(tally: Tally, prebuilt: Path | None, timeout_s: float) -> None:
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if sanitizer is None:
        return tally.skip("sanitizer: compute-sanitizer comes with the CUDA toolkit")
    if prebuilt is None:
        programs = cargo_executables("test", "--workspace", "--no-run", tests=True)
    else:
        programs = {file.name: file for file in prebuilt.resolve().iterdir()}

    def run(tool: str, program: str, module: str) -> None:
        with tally.attempt(f"{tool} of {module}"):
            # Ketch asks the driver about pointers that may be the host's, which it answers with an error.
            options = f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"
            # racecheck can lose track of launches when tests run side by side.
            selection = "--ignored", "--test-threads=1", f"{module}::cuda"
            printed = output_of([sanitizer, *options, programs[program], *selection], timeout_s)
            tests, summary = re.search(r"ok\. ([1-9]\d*) passed", printed), re.search(r"SUMMARY: 0 .*", printed)
            if tests is None or summary is None:
                raise CheckError(printed[-2000:])
            tally.succeed(f"{tool} of {module}, {tests[1]} tests: {summary[0]}")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for work in [pool.submit(run, tool, *test) for test in TESTS for tool in TOOLS]:
            work.result()
