"""Holds what the example `shapes` measures to its limits: a new shape is quick, and memory levels off."""

import re
import tempfile
from pathlib import Path

from checks.harness import CheckError, Command, Tally, output_of

READER, ENCODER = "ocr-read", "minilm-free"
# The least and the greatest size, and the inputs' shapes.
SIZES = {READER: ("32", "1000", "x=1x3x48x_"), ENCODER: ("4", "512", "input_ids=1x_", "attention_mask=1x_")}
SLOWEST_P95_MS = 50
# Over the second half of the sizes. The arena still grows if the largest comes late.
MOST_GROWTH = 1.1


def check(tally: Tally, example: Path, case: Path, timeout_s: float) -> None:
    if not (case / "model.onnx").exists():
        tally.skip(f"shapes of {case.name}: {case} is missing")
        return
    # Kernels from an earlier run would hide the compiles.
    with tempfile.TemporaryDirectory() as empty:
        command: Command = [example, "cuda", "fp16", case / "model.onnx", *SIZES[case.name]]
        printed = output_of(command, timeout_s, {"KETCH_CACHE": empty})
    print(printed, end="", flush=True)
    slow = re.search(r"p95 ([\d.]+) ms", printed)
    memory = re.search(r"([\d.]+) MB after 100,.* ([\d.]+) MB after 200", printed)
    if slow is None or memory is None:
        raise CheckError("the example gave no figures")
    if float(slow[1]) > SLOWEST_P95_MS:
        raise CheckError(f"a new shape takes {slow[1]} ms at the 95th percentile, more than {SLOWEST_P95_MS}")
    if float(memory[2]) > MOST_GROWTH * float(memory[1]):
        raise CheckError(f"device memory still grows, from {memory[1]} to {memory[2]} MB")
    tally.succeed(f"shapes of {case.name}: {slow[1]} ms at the 95th percentile, in {memory[2]} MB")
