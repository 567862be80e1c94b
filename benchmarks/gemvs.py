"""Times a chain of GEMVs over 10 MB of int4 weights each, and prints the rate at which they read those.

    python3 benchmarks/gemvs.py target/release/ketch

Together the weights are several times L2, so each comes from memory. The time includes the gaps between the launches.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from decoder import BLOCK, Builder

WIDTH, LAYERS = 4224, 32
# The codes, and their scales in float16.
LAYER_BYTES = WIDTH * WIDTH // 2 + 2 * WIDTH * WIDTH // BLOCK


def model() -> onnx.ModelProto:
    b, x = Builder(), "x"
    for _ in range(LAYERS):
        x = b.product(x, WIDTH, WIDTH)
    first, last = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 1, WIDTH]) for name in ("x", x))
    return b.model("gemvs", [first], [last])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", type=Path)
    program = parser.parse_args().program
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model(), file := Path(folder, "model.onnx"))
        done = subprocess.run([program, "bench", file, "--fp16", "--json"], stdout=subprocess.PIPE, check=True)
    microseconds = 1e3 * json.loads(done.stdout)["median_ms"] / LAYERS
    print(f"A GEMV of {LAYER_BYTES / 1e6:.1f} MB: {microseconds:.2f} us, {LAYER_BYTES / microseconds / 1e6:.2f} TB/s")
