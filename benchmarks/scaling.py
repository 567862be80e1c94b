"""Measures how the time and memory of compiling grow with the number of nodes. Needs NVRTC, but no GPU.

    python3 benchmarks/scaling.py target/release/ketch

The graphs repeat one layer, so a few kernels serve them all, and what is measured is Ketch's own work.
"""

import argparse
import multiprocessing
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

WIDTH, NODES_IN_LAYER = 16, 4
TARGETS = {"sm_90a": ["--target", "cuda", "--arch", "sm_90a", "--fp16"], "cpu": ["--target", "cpu"]}


def graph(kind: str, count: int) -> onnx.ModelProto:
    """In a chain each layer reads the one before it. In a wide graph all read the input, and are added up."""
    random, nodes, weights, last = np.random.default_rng(0), [], [], "x"
    for k in range(count // NODES_IN_LAYER):
        weights.append(numpy_helper.from_array(random.random((WIDTH, WIDTH), np.float32) / WIDTH, f"w{k}"))
        nodes += [
            helper.make_node("MatMul", [last if kind == "chain" else "x", f"w{k}"], [f"a{k}"]),
            helper.make_node("Tanh", [f"a{k}"], [f"b{k}"]),
            helper.make_node("Softmax", [f"b{k}"], [f"c{k}"]),
            helper.make_node("Add", [last, f"c{k}"], [f"d{k}"]),
        ]
        last = f"d{k}"
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [WIDTH, WIDTH]) for name in ("x", last))
    return helper.make_model(
        helper.make_graph(nodes, kind, [x], [y], weights), opset_imports=[helper.make_opsetid("", 21)]
    )


def write(kind: str, count: int, file: Path) -> None:
    onnx.save(graph(kind, count), file)


def measure(command: list[str | Path], folder: str) -> str:
    with tempfile.TemporaryDirectory() as empty:
        start = time.monotonic()
        process = subprocess.Popen(
            command, cwd=folder, stdout=subprocess.DEVNULL, env=os.environ | {"KETCH_CACHE": empty}
        )
        _, status, usage = os.wait4(process.pid, 0)
    return f"{time.monotonic() - start:.2f} s, {usage.ru_maxrss / 1024:.0f} MiB" if status == 0 else "failed"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", type=Path)
    parser.add_argument("counts", type=int, nargs="*", default=[1000, 10_000, 100_000])
    arguments = parser.parse_args()
    print(f"| Graph | Nodes | {' | '.join(TARGETS)} |\n|---|--:|--:|--:|")
    for kind in ("chain", "wide"):
        for count in arguments.counts:
            with tempfile.TemporaryDirectory() as folder:
                # A child's peak memory starts from this process's, so this one must stay small.
                with multiprocessing.Pool(1) as pool:
                    pool.apply(write, (kind, count, Path(folder, "m.onnx")))
                compiling = [arguments.program.resolve(), "compile", "m.onnx", "-o", "m.ketch"]
                cells = [measure([*compiling, *options], folder) for options in TARGETS.values()]
            print(f"| {kind} | {count:,} | {' | '.join(cells)} |", flush=True)
