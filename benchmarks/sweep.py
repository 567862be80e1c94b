"""Times some hundreds of single layers in float16, each against its roofline, and lists the worst first.

    python3 benchmarks/sweep.py target/release/ketch [WORD...] [--arch ARCH]

With words, only the layers whose family or name has one of them run. The clock is that of `bench --profile`.
It exits with 1 if a layer takes longer than its allowance: three times its roofline, and 4 us for each pass.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx.parser

from layers import products, streaming, windows
from layers.layer import Layer

ROOFLINES, PASS_US = 3, 4
# Independent layers share a model, since starting a process takes longer than timing one.
LAYERS_IN_MODEL = 32


@dataclass(frozen=True)
class Timing:
    layer: Layer
    roofline_us: float
    # Each step's name and microseconds.
    steps: list[tuple[str, float]]

    def us(self) -> float:
        return sum(us for _, us in self.steps)

    def share_of_allowance(self) -> float:
        return self.us() / (ROOFLINES * self.roofline_us + PASS_US * self.layer.passes)


def all_layers() -> list[Layer]:
    kinds = windows.convolutions, windows.pools, windows.resampling, products.gemms, products.attentions
    return [layer for kind in (*kinds, streaming.norms, streaming.reductions, streaming.moves) for layer in kind()]


def model_of(layers: list[Layer]) -> onnx.ModelProto:
    """The names of a layer's nodes start with its number, by which its steps are found."""
    whole, generator = onnx.helper.make_graph([], "sweep", [], []), np.random.default_rng(0)
    for number, layer in enumerate(layers):
        inputs = ", ".join(f"float16{list(shape)} {name}" for name, shape in layer.inputs.items())
        graph = onnx.parser.parse_graph(f"g ({inputs}) => (float16{list(layer.result)} y) {{ {layer.nodes} }}")
        noise = {name: generator.random(shape, np.float32) - 0.5 for name, shape in layer.weights.items()}
        constants = {name: (values / 8).astype(np.float16) for name, values in noise.items()}
        graph.initializer.extend(
            onnx.numpy_helper.from_array(values, name) for name, values in {**constants, **layer.constants}.items()
        )
        for node in graph.node:
            node.name = node.output[0]
        whole.MergeFrom(onnx.compose.add_prefix_graph(graph, f"{number}/"))
    return onnx.helper.make_model(whole, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=9)


def ketch(arguments: argparse.Namespace, *words: str | Path) -> str:
    options = ["--fp16", *([f"--arch={arguments.arch}"] if arguments.arch else [])]
    done = subprocess.run([arguments.program, *words, *options], capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return done.stdout


def compile_layers(layers: list[Layer], model: Path, arguments: argparse.Namespace) -> Path:
    onnx.save(model_of(layers), model)
    ketch(arguments, "compile", model, "-o", engine := model.with_suffix(".ketch"))
    return engine


def time_layers(layers: list[Layer], engine: Path, arguments: argparse.Namespace) -> list[Timing]:
    steps = defaultdict(list)
    for step in json.loads(ketch(arguments, "bench", engine, "--profile", "--runs=1", "--json"))["profile"]:
        for number in set(re.findall(r'"(\d+)/', " ".join(step["nodes"]))):
            steps[int(number)].append((step["name"], 1e3 * step["ms"]))
    if missing := [layer.name for number, layer in enumerate(layers) if number not in steps]:
        sys.exit(f"no step on a GPU computes {missing[0]}")

    def roofline_us(layer: Layer) -> float:
        return float(max(layer.operations / arguments.tflops, layer.bytes_moved() / arguments.terabytes) / 1e6)

    return [Timing(layer, roofline_us(layer), steps[number]) for number, layer in enumerate(layers)]


def report(timings: list[Timing]) -> None:
    print("| Share of allowance | us | Roofline, us | Layer | Steps | The slowest |\n|--:|--:|--:|---|--:|---|")
    families = defaultdict(list)
    for timing in sorted(timings, key=Timing.share_of_allowance, reverse=True):
        layer, slowest = timing.layer, max(timing.steps, key=lambda step: step[1])[0]
        figures = f"{timing.share_of_allowance():.2f} | {timing.us():.1f} | {timing.roofline_us:.1f}"
        print(f"| {figures} | {layer.family}: {layer.name} | {len(timing.steps)} | {slowest} |")
        families[layer.family].append(timing.share_of_allowance())
    print("\n| Family | Layers | Over their allowance | Median share | Largest share |\n|---|--:|--:|--:|--:|")
    for family, shares in families.items():
        over = sum(share > 1 for share in shares)
        print(f"| {family} | {len(shares)} | {over} | {statistics.median(shares):.2f} | {max(shares):.2f} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", type=Path)
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--arch", help="run an older architecture's kernels")
    parser.add_argument("--tflops", type=float, default=800, help="the card's peak in float16 (default: an H100's)")
    parser.add_argument("--terabytes", type=float, default=3, help="what it moves in a second (default: an H100's)")
    arguments = parser.parse_args()
    words = arguments.words or [""]
    layers = [layer for layer in all_layers() if any(word in f"{layer.family}: {layer.name}" for word in words)]
    if not layers:
        parser.error("no layer has any of those words")
    groups = [layers[first : first + LAYERS_IN_MODEL] for first in range(0, len(layers), LAYERS_IN_MODEL)]
    # They are compiled side by side, and then timed one at a time.
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        models = [Path(folder, f"{number}.onnx") for number in range(len(groups))]
        engines = list(pool.map(partial(compile_layers, arguments=arguments), groups, models))
        timings = [timing for pair in zip(groups, engines, strict=True) for timing in time_layers(*pair, arguments)]
    report(timings)
    return int(any(timing.share_of_allowance() > 1 for timing in timings))


if __name__ == "__main__":
    sys.exit(main())
