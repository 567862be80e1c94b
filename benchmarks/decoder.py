"""Writes a language model with the shape of SmolLM2-135M in int4 and seeded weights, for the example `generate`.

It has the nodes and files that onnxruntime-genai's builder makes with `-p int4 -e cpu`, but for `accuracy_level`.
Its last product has its own weights, since seeded ones that also embed would repeat a word. What it says is noise.
Needs only onnx and numpy.
"""

import argparse
import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

BLOCK, EPSILON, ROTARY_BASE = 32, 1e-5, 100_000
# The standard deviation of a 4-bit code that is drawn evenly.
CODE_SPREAD = 4.6


@dataclass(frozen=True)
class Size:
    layers: int = 30
    heads: int = 9
    shared_heads: int = 3
    head: int = 64
    inner: int = 1536
    vocabulary: int = 49152
    context: int = 8192

    @property
    def width(self) -> int:
        return self.heads * self.head


class Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.generator = np.random.default_rng(0)

    def constant(self, values: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(values, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def node(self, operator: str, *inputs: str, outputs: object = None, **attributes: object) -> str:
        """Returns the name of its first output."""
        domain, _, name = operator.rpartition(".")
        results = outputs if isinstance(outputs, list) else [f"v{len(self.nodes)}"]
        self.nodes.append(helper.make_node(name, inputs, results, f"{name}_{len(self.nodes)}", domain=domain))
        self.nodes[-1].attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
        return results[0]

    def packed(self, depth: int, columns: int, gain: float) -> tuple[str, str]:
        """Codes and scales of a matrix that makes what it multiplies `gain` times as large."""
        codes = self.generator.integers(0, 256, (columns, depth // BLOCK, BLOCK // 2), np.uint8)
        # Scales of both signs, as the builder's are, cancel the codes' mean of -1/2.
        scales = gain * self.generator.standard_normal(codes.shape[:2]) / (CODE_SPREAD * np.sqrt(depth))
        return self.constant(codes), self.constant(scales.astype(np.float32))

    def product(self, x: str, depth: int, columns: int, gain: float = 1, name: str = "") -> str:
        weights, sizes = self.packed(depth, columns, gain), {"K": depth, "N": columns, "block_size": BLOCK, "bits": 4}
        return self.node("com.microsoft.MatMulNBits", x, *weights, outputs=[name] if name else None, **sizes)

    def gains(self, width: int) -> str:
        return self.constant(self.generator.uniform(0.5, 1.5, width).astype(np.float32))

    def add_and_normalize(self, residual: str, x: str, width: int) -> tuple[str, str]:
        """The normalised sum, and the sum."""
        names = [f"v{len(self.nodes)}", "", "", f"sum{len(self.nodes)}"]
        operator = "com.microsoft.SkipSimplifiedLayerNormalization"
        return self.node(operator, residual, x, self.gains(width), outputs=names, epsilon=EPSILON), names[3]

    def model(self, name: str, inputs: list[ValueInfoProto], outputs: list[ValueInfoProto]) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", 22), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph(self.nodes, name, inputs, outputs, self.weights)
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def lengths_from_mask(b: Builder) -> list[str]:
    """Each sequence's last position, and the mask's length."""
    one = b.constant(np.array([1]))
    last = b.node("Sub", b.node("ReduceSum", "attention_mask", one, keepdims=0), one)
    total = b.node("Gather", b.node("Shape", "attention_mask"), b.constant(np.array(1)), axis=0)
    return [b.node("Cast", length, to=TensorProto.INT32) for length in (last, total)]


def cache_names(prefix: str, layer: int) -> list[str]:
    return [f"{prefix}.{layer}.{kind}" for kind in ("key", "value")]


def add_layers(b: Builder, size: Size) -> None:
    width, lengths = size.width, lengths_from_mask(b)
    angles = np.arange(size.context)[:, None] * ROTARY_BASE ** -(np.arange(0, size.head, 2) / size.head)
    rotary = [b.constant(wave(angles).astype(np.float32)) for wave in (np.cos, np.sin)]
    table = b.packed(width, size.vocabulary, gain=width**0.5)
    rows = b.node("Reshape", table[0], b.constant(np.array([size.vocabulary, width // 2])))
    residual = b.node("com.microsoft.GatherBlockQuantized", rows, "input_ids", table[1], bits=4, block_size=BLOCK)
    x = b.node("SimplifiedLayerNormalization", residual, b.gains(width), epsilon=EPSILON, axis=-1)
    # Larger branches would drown the token, and the model would say one word for ever.
    branch = size.layers**-0.5
    for layer in range(size.layers):
        projected = b.product(x, width, width + 2 * size.shared_heads * size.head)
        attended = b.node(
            "com.microsoft.GroupQueryAttention",
            *(projected, "", "", *cache_names("past_key_values", layer), *lengths, *rotary),
            outputs=[f"attended.{layer}", *cache_names("present", layer)],
            num_heads=size.heads,
            kv_num_heads=size.shared_heads,
            scale=size.head**-0.5,
            do_rotary=1,
        )
        x, residual = b.add_and_normalize(residual, b.product(attended, width, width, branch), width)
        gate, up = b.product(x, width, size.inner), b.product(x, width, size.inner)
        gated = b.node("Mul", b.node("Mul", gate, b.node("Sigmoid", gate)), up)
        x, residual = b.add_and_normalize(residual, b.product(gated, size.inner, width, branch), width)
    b.product(x, width, size.vocabulary, name="logits")


def model(size: Size) -> onnx.ModelProto:
    def caches(prefix: str, length: str) -> list[ValueInfoProto]:
        names = (name for layer in range(size.layers) for name in cache_names(prefix, layer))
        return [declare(name, TensorProto.FLOAT, ["batch", size.shared_heads, length, size.head]) for name in names]

    b, declare = Builder(), helper.make_tensor_value_info
    add_layers(b, size)
    inputs = [
        declare("input_ids", TensorProto.INT64, ["batch", "steps"]),
        declare("attention_mask", TensorProto.INT64, ["batch", "total"]),
        *caches("past_key_values", "past"),
    ]
    outputs = [declare("logits", TensorProto.FLOAT, ["batch", "steps", size.vocabulary]), *caches("present", "total")]
    return b.model("decoder", inputs, outputs)


def byte_vocabulary() -> dict[str, int]:
    """Byte-pair encoding spells a byte that is no visible character with a spare one."""
    spare = map(chr, itertools.count(256))
    letters = [c if c.isprintable() and not c.isspace() else next(spare) for c in map(chr, range(256))]
    return {piece: number for number, piece in enumerate([*letters, "<|im_start|>", "<|im_end|>"])}


def write(folder: Path, size: Size) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model(size), folder / "model.onnx")
    decoder = {"num_hidden_layers": size.layers, "num_key_value_heads": size.shared_heads, "head_size": size.head}
    config = {"decoder": decoder, "vocab_size": size.vocabulary}
    (folder / "genai_config.json").write_text(json.dumps({"model": config}))
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": byte_vocabulary(), "merges": []}}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    small = Size(layers=2, heads=4, shared_heads=2, inner=192, vocabulary=320, context=256)
    large = Size(layers=28, heads=12, shared_heads=2, head=128, inner=8960, vocabulary=151936)
    for flag, size, about in (
        ("--small", small, "two narrow layers, which the simulator runs quickly"),
        ("--large", large, "the shape of Qwen2.5-1.5B"),
    ):
        parser.add_argument(flag, dest="size", action="store_const", const=size, default=Size(), help=about)
    arguments = parser.parse_args()
    write(arguments.folder, arguments.size)
